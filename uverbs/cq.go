package uverbs

import (
	"net"
	"sync"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

// CQ is a completion queue. It must have room for every completion that can be
// outstanding, flushed requests included; one too many is lost, and raises
// [EventCQError].
type CQ struct {
	obj object

	// changes moves whenever a waiter should look again though the ring may be
	// empty: somebody polled, an event came, or Wake was called.
	changes atomic.Uint64
	spin    spinHistory

	mu       sync.Mutex
	ring     provider.CQ // nil once closed
	size     int
	armed    armState
	sleepers []chan struct{}
	spare    []chan struct{}
	batch    [8]abi.WC
}

// NewCQ makes a completion queue with room for at least size completions.
func (d *Device) NewCQ(size int) (*CQ, error) {
	cq := new(CQ)
	err := d.create(&cq.obj, cq, abi.ObjectCQ, nil, func() error {
		if err := checkRange("size", size, 1, d.attr.MaxCQSize); err != nil {
			return err
		}
		ring, info, err := d.provider.CreateCQ(abi.CQInit{UserHandle: cq.obj.id, Size: uint32(size), Channel: d.completions.fd})
		cq.ring, cq.obj.handle, cq.size = ring, info.Handle, int(info.Size)
		return err
	})
	if err != nil {
		return nil, err
	}
	return cq, nil
}

// Size returns how many completions the queue can hold.
func (cq *CQ) Size() int {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.size
}

// Poll moves the oldest completions into dst and returns their number. It
// neither blocks nor allocates.
func (cq *CQ) Poll(dst []Completion) (int, error) {
	cq.mu.Lock()
	if cq.ring == nil {
		cq.mu.Unlock()
		return 0, cq.obj.failure("poll CQ", net.ErrClosed)
	}
	n := 0
	for n < len(dst) {
		batch := cq.batch[:min(len(cq.batch), len(dst)-n)]
		got := cq.ring.Poll(batch)
		for i := range got {
			dst[n+i].decode(&batch[i])
		}
		if n += got; got < len(batch) {
			break
		}
	}
	if n > 0 {
		cq.changes.Add(1)
	}
	cq.mu.Unlock()
	return n, nil
}

// Resize gives the queue room for at least size completions, and keeps those
// that it holds. It fails if they would not fit. If the new ring cannot be
// mapped, the queue looks empty and cannot be slept on until a Resize succeeds.
func (cq *CQ) Resize(size int) error {
	return cq.obj.command("resize CQ", func() error {
		if err := checkRange("size", size, 1, cq.obj.dev.attr.MaxCQSize); err != nil {
			return err
		}
		cq.mu.Lock()
		defer cq.mu.Unlock()
		got, err := cq.ring.Resize(uint32(size))
		if err == nil {
			cq.size = int(got)
		}
		return err
	})
}

// forget drops the completions of a QP that is going or was reset.
func (cq *CQ) forget(qpn uint32) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.ring != nil {
		cq.ring.Forget(qpn)
	}
}

// Close frees the queue and wakes its waiters. It fails with EBUSY while a QP
// uses it.
func (cq *CQ) Close() error { return cq.obj.Close() }

// destroy holds the lock so that no Arm can name the handle once it is free.
func (cq *CQ) destroy() error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	err := cq.obj.destroyHandle()
	if err == nil {
		cq.releaseLocked()
	}
	return err
}

func (cq *CQ) release() {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.releaseLocked()
}

func (cq *CQ) releaseLocked() {
	if cq.ring != nil {
		cq.ring.Release()
		cq.ring = nil
		cq.wakeLocked()
	}
}
