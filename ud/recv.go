package ud

import (
	"context"
	"fmt"
	"io"

	"github.com/purerdma/purerdma/uverbs"
)

// recvID marks the ids of receives, which share a CQ with the sends.
const recvID = 1 << 63

// Message describes a received datagram.
type Message struct {
	_ [0]func()
	// Len is the number of bytes put in the caller's buffer.
	Len int
	// From is the sender, and can be given to SendTo.
	From Addr
	// Imm is the sender's immediate data, if HasImm is set.
	Imm    uint32
	HasImm bool
}

// recvQueue mirrors the QP's receive queue. Receives are posted, completed and
// taken by a caller in the order of their numbers.
type recvQueue struct {
	slots                    []recvSlot
	posted, completed, taken uint64
}

type recvSlot struct {
	buf        []byte
	sge        [1]uverbs.SGE
	completion uverbs.Completion
}

func (q *recvQueue) init(slab *uverbs.MR, depth, size int) {
	q.slots = make([]recvSlot, depth)
	for i := range q.slots {
		q.slots[i].buf = slab.Bytes()[i*size:][:size]
		q.slots[i].sge[0] = uverbs.SGE{Addr: slab.Addr() + uint64(i*size), Length: uint32(size), LKey: slab.LKey()}
	}
}

func (q *recvQueue) slot(n uint64) *recvSlot { return &q.slots[n%uint64(len(q.slots))] }

func (q *recvQueue) complete(c *uverbs.Completion) {
	q.slot(q.completed).completion = *c
	q.completed++
}

// postReceives posts every buffer that is free. It needs e.mu.
func (e *Endpoint) postReceives() error {
	for q := &e.rq; int(q.posted-q.taken) < len(q.slots); q.posted++ {
		if err := e.qp.PostRecv(uverbs.RecvRequest{ID: recvID, SGEs: q.slot(q.posted).sge[:]}); err != nil {
			return err
		}
	}
	return nil
}

// RecvFrom waits for a datagram, copies its payload into p and returns the
// length and the sender. If p is too short it gets the start, the rest is lost,
// and the error wraps [io.ErrShortBuffer]. A call that is waiting when the link
// goes down fails with [uverbs.ErrPortDown]. Later calls work after either.
func (e *Endpoint) RecvFrom(ctx context.Context, p []byte) (n int, from Addr, err error) {
	m, err := e.RecvMessage(ctx, p)
	return m.Len, m.From, err
}

// RecvMessage is [Endpoint.RecvFrom] that also tells of immediate data.
func (e *Endpoint) RecvMessage(ctx context.Context, p []byte) (Message, error) {
	m, err := e.receive(ctx, p)
	return m, opError("receive", err)
}

func (e *Endpoint) receive(ctx context.Context, p []byte) (m Message, err error) {
	if err := ctx.Err(); err != nil {
		return m, err
	}
	var portDowns uint64
	var waiting bool
	if waitErr := e.await(ctx, e.recvGate, func() (found bool) {
		for err = e.failure; err == nil && !found && e.rq.taken < e.rq.completed; {
			m, found, err = e.take(p)
		}
		if !waiting {
			waiting, portDowns = true, e.portDowns
		} else if !found && err == nil && portDowns != e.portDowns {
			err = e.portDown()
		}
		return found || err != nil
	}); waitErr != nil {
		return m, waitErr
	}
	return m, err
}

// take delivers or drops the oldest datagram, and posts its buffer again.
func (e *Endpoint) take(p []byte) (m Message, found bool, err error) {
	slot := e.rq.slot(e.rq.taken)
	c := &slot.completion
	from := Addr{qpn: c.SourceQPN, qkey: e.cfg.QKey, lid: c.SourceLID}
	found = c.Length >= uverbs.GRHSize && c.Length <= len(slot.buf)
	if found && c.Flags&uverbs.HasGRH != 0 {
		from.gid, found = sourceGID((*[uverbs.GRHSize]byte)(slot.buf))
	}
	if found {
		payload := slot.buf[uverbs.GRHSize:c.Length]
		m = Message{Len: copy(p, payload), From: from, Imm: c.Imm, HasImm: c.Flags&uverbs.HasImm != 0}
		if m.Len < len(payload) {
			err = fmt.Errorf("%w: the datagram had %d bytes, and the buffer %d", io.ErrShortBuffer, len(payload), len(p))
		}
	}
	if !found || err != nil {
		e.drop()
	}
	e.rq.taken++
	if postErr := e.postReceives(); postErr != nil {
		e.fail(postErr)
	}
	return m, found, err
}
