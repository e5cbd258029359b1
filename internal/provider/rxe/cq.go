package rxe

import (
	"fmt"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

type cq struct {
	conn   *abi.Conn
	handle abi.Handle
	ring   ring
	lost   error // why a resize left the ring unmapped, and so always empty

	// Laid out at first use: many CQs are never armed.
	armAny, armSolicited *abi.Trigger
}

func (c context) CreateCQ(init abi.CQInit) (provider.CQ, abi.CQInfo, error) {
	var at mapInfo
	info, err := c.conn.CreateCQ(init, abi.DriverData{Out: abi.Bytes(&at)})
	if err != nil {
		return nil, info, err
	}
	q := &cq{conn: c.conn, handle: info.Handle}
	if err := q.ring.open(c.conn, at); err != nil {
		return nil, info, c.abandon(abi.ObjectCQ, info.Handle, err)
	}
	return q, info, nil
}

func (q *cq) Pending() bool {
	return q.ring.header != nil && q.ring.producer() != q.ring.consumed
}

func (q *cq) at(index uint32) *completion { return (*completion)(q.ring.slot(index)) }

func (q *cq) Poll(wcs []abi.WC) int {
	r := &q.ring
	if r.header == nil {
		return 0
	}
	n, end := 0, r.producer()
	for ; n < len(wcs) && r.consumed != end; n++ {
		wcs[n] = *q.at(r.consumed)
		r.consumed = (r.consumed + 1) & r.mask
	}
	if n > 0 {
		atomic.StoreUint32(&r.header.Consumer, r.consumed)
	}
	return n
}

// Forget closes the gaps towards the producer, because the kernel may be
// writing beyond it and only the consumer index is ours to move.
func (q *cq) Forget(qpn uint32) {
	r := &q.ring
	if !q.Pending() {
		return
	}
	to := r.producer()
	for from := to; from != r.consumed; {
		from = (from - 1) & r.mask
		if q.at(from).QPN != qpn {
			to = (to - 1) & r.mask
			*q.at(to) = *q.at(from)
		}
	}
	r.consumed = to
	atomic.StoreUint32(&r.header.Consumer, to)
}

func (q *cq) Arm(solicitedOnly bool) error {
	if q.lost != nil {
		return fmt.Errorf("the last resize failed to %w", q.lost)
	}
	trigger := &q.armAny
	if solicitedOnly {
		trigger = &q.armSolicited
	}
	if *trigger == nil {
		*trigger = q.conn.Arm(q.handle, solicitedOnly)
	}
	return (*trigger).Fire(true)
}

// EventReceived has nothing to do: rxe keeps no arm sequence number.
func (*cq) EventReceived() {}

func (q *cq) Resize(size uint32) (uint32, error) {
	var at mapInfo
	size, err := q.conn.ResizeCQ(q.handle, size, abi.DriverData{Out: abi.Bytes(&at)})
	if err != nil {
		return 0, err
	}
	q.ring.close()
	q.lost = q.ring.open(q.conn, at)
	return size, q.lost
}

func (q *cq) Release() {
	q.ring.close()
	q.armAny.Release()
	q.armSolicited.Release()
}
