package uverbs

import (
	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/verbs"
)

type laneRef = verbs.LaneRef

// CQ is a completion queue. It must have room for every completion that can be
// outstanding, flushed requests included; one too many is lost, and raises
// [EventCQError].
type CQ struct {
	laneRef
	obj  object
	ring provider.CQ // for the making of QPs
	size int         // guarded by the lane
}

func (cq *CQ) lane() *verbs.Lane { return verbs.LaneOf(&cq.laneRef) }

// NewCQ makes a completion queue with room for at least size completions. The
// queues take the device's completion vectors in turn.
func (d *Device) NewCQ(size int) (*CQ, error) {
	cq := new(CQ)
	err := d.create(&cq.obj, cq, abi.ObjectCQ, nil, func() error {
		if err := checkRange("size", size, 1, d.attr.MaxCQSize); err != nil {
			return err
		}
		ring, info, err := d.provider.NewCQ(abi.CQInit{
			UserHandle: cq.obj.id, Size: uint32(size), Channel: d.completions.fd,
			Vector: d.nextVector.Add(1) % uint32(max(d.attr.CompletionVectors, 1)),
		})
		cq.ring, cq.obj.handle, cq.size = ring, info.Handle, int(info.Size)
		cq.lane().Init(d.shared(), cq.obj.id, ring)
		return err
	})
	if err != nil {
		return nil, err
	}
	return cq, nil
}

// Size returns how many completions the queue can hold.
func (cq *CQ) Size() int {
	cq.lane().Lock()
	defer cq.lane().Unlock()
	return cq.size
}

// Poll moves the oldest completions into dst and returns their number. It
// neither blocks nor allocates. After [EventDeviceFatal] an empty queue gives an
// error that wraps EIO.
func (cq *CQ) Poll(dst []Completion) (int, error) {
	lane := cq.lane()
	lane.Lock()
	n, err := lane.Poll(provider.Completions(dst))
	lane.Unlock()
	if err != nil {
		return 0, cq.obj.failure("poll CQ", err)
	}
	return n, nil
}

// Resize gives the queue room for at least size completions, and keeps those
// that it holds. It fails if they would not fit. If the new ring cannot be
// mapped, the queue looks empty and cannot be slept on until a Resize succeeds.
// Posts to its QPs wait meanwhile.
func (cq *CQ) Resize(size int) error {
	return cq.obj.command("resize CQ", func() error {
		if err := checkRange("size", size, 1, cq.obj.dev.attr.MaxCQSize); err != nil {
			return err
		}
		cq.lane().Lock()
		defer cq.lane().Unlock()
		got, err := cq.lane().Resize(uint32(size))
		if err == nil {
			cq.size = int(got)
		}
		return err
	})
}

// Close frees the queue and wakes its waiters. It fails with EBUSY while a QP
// uses it.
func (cq *CQ) Close() error { return cq.obj.Close() }

// destroy holds the lock so that no Arm can name the handle once it is free. No
// work queue is left on the lane to wait for it.
func (cq *CQ) destroy() error {
	cq.lane().Lock()
	defer cq.lane().Unlock()
	err := cq.obj.destroyHandle()
	if err == nil {
		cq.lane().Release()
	}
	return err
}

func (cq *CQ) release() {
	cq.lane().Lock()
	defer cq.lane().Unlock()
	cq.lane().Release()
}
