package uverbs

import (
	"cmp"
	"errors"
	"net"
	"sync"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

// SRQConfig describes a new SRQ. Nil means the defaults.
type SRQConfig struct {
	_ [0]func()
	// Depth is the least number of receives that it must hold; zero means 15.
	Depth int
	// SGEs is the most SGEs in one receive; zero means 1.
	SGEs int
}

// SRQ is a receive queue that several QPs share.
type SRQ struct {
	obj   object
	depth int
	ring  provider.SRQ
	sges  int

	mu     sync.Mutex // guards the ring's contents and closed
	closed bool
}

// NewSRQ makes a shared receive queue.
func (pd *PD) NewSRQ(cfg *SRQConfig) (*SRQ, error) {
	cfg = cmp.Or(cfg, &SRQConfig{})
	d, srq := pd.obj.dev, new(SRQ)
	err := pd.create(&srq.obj, srq, abi.ObjectSRQ, func() error {
		if err := errors.Join(
			checkRange("depth", cfg.Depth, 0, d.attr.MaxSRQDepth),
			checkRange("SGE count", cfg.SGEs, 0, d.attr.MaxSRQSGE),
		); err != nil {
			return err
		}
		ring, info, err := d.provider.NewSRQ(abi.SRQInit{
			UserHandle: srq.obj.id, PD: pd.obj.handle,
			MaxWR: uint32(cmp.Or(cfg.Depth, defaultDepth)), MaxSGE: uint32(cmp.Or(cfg.SGEs, 1)),
		}, &srq.mu)
		if err != nil {
			return err
		}
		srq.obj.handle, srq.ring, srq.depth, srq.sges = info.Handle, ring, int(info.MaxWR), int(info.MaxSGE)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return srq, nil
}

// Depth returns how many receives the queue holds.
func (srq *SRQ) Depth() int { return srq.depth }

// PostRecv is [QP.PostRecv] for every QP that shares the queue.
func (srq *SRQ) PostRecv(requests ...RecvRequest) error {
	err := cmp.Or(srq.obj.dev.shared().Err(), checkRecvs(requests, srq.sges))
	srq.mu.Lock()
	if srq.closed {
		err = net.ErrClosed
	} else if err == nil && len(requests) > 0 {
		err = srq.ring.PostRecv(provider.Recvs(requests))
	}
	srq.mu.Unlock()
	return srq.obj.failure("post a receive", err)
}

// SetLimit asks for one [EventSRQLimit] when fewer than limit receives are left.
func (srq *SRQ) SetLimit(limit int) error {
	return srq.obj.command("set an SRQ's limit", func() error {
		if err := checkRange("limit", limit, 0, srq.depth); err != nil {
			return err
		}
		return srq.ring.SetLimit(uint32(limit))
	})
}

// Limit returns the limit that is set, which is zero again after its event.
func (srq *SRQ) Limit() (limit int, err error) {
	err = srq.obj.command("query SRQ", func() error {
		state, err := srq.obj.dev.conn.QuerySRQ(srq.obj.handle)
		limit = int(state.Limit)
		return err
	})
	return limit, err
}

// Close frees the queue. It fails with EBUSY while a QP uses it.
func (srq *SRQ) Close() error { return srq.obj.Close() }

func (srq *SRQ) destroy() error { return srq.obj.destroyHandle() }

func (srq *SRQ) release() {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	srq.ring.Release()
	srq.closed = true
}
