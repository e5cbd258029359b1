package rc

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"

	"github.com/purerdma/purerdma/uverbs"
)

// recvID marks the ids of receives, which share a CQ with the sends.
const recvID = 1 << 63

// Message describes what a receive brought.
type Message struct {
	_ [0]func()
	// Len is the number of bytes put in the receive buffer.
	Len int
	// Imm is the peer's immediate data, if HasImm is set.
	Imm    uint32
	HasImm bool
	// IsWrite tells of a write with immediate data. Its Written bytes went to
	// shared memory, and Len is zero.
	IsWrite bool
	Written int
}

// recvQueue mirrors the QP's receive queue. Receives are numbered from 0, and
// posted, completed and taken by a caller in that order.
type recvQueue struct {
	slots                    []recvSlot
	posted, completed, taken uint64
	reserved                 bool // the one receive that is posted is a RecvInto's
}

type recvSlot struct {
	buf     Buffer
	sge     [1]uverbs.SGE
	message Message
}

func (s *recvSlot) use(buf Buffer) { s.buf, s.sge[0] = buf, buf.sge() }

func (q *recvQueue) slot(id uint64) *recvSlot { return &q.slots[id%uint64(len(q.slots))] }

// oldest returns the first completed receive that was not taken yet, or nil.
func (q *recvQueue) oldest() *recvSlot {
	if q.taken == q.completed {
		return nil
	}
	return q.slot(q.taken)
}

func (q *recvQueue) complete(c *uverbs.Completion) {
	m := &q.slot(q.completed).message
	q.completed++
	*m = Message{Len: c.Length, Imm: c.Imm, HasImm: c.Flags&uverbs.HasImm != 0}
	if c.Op == uverbs.CompletedRecvWrite {
		m.Len, m.IsWrite, m.Written = 0, true, c.Length
	}
}

// postReceive posts the next slot as it stands. It needs e.mu.
func (e *Endpoint) postReceive() error {
	r := uverbs.RecvRequest{ID: recvID | e.rq.posted}
	if slot := e.rq.slot(e.rq.posted); slot.buf.length > 0 {
		r.SGEs = slot.sge[:]
	}
	err := e.qp.PostRecv(r)
	if err == nil {
		e.rq.posted++
	}
	return err
}

// recycle takes the oldest receive and posts its buffer again.
func (e *Endpoint) recycle() {
	e.rq.taken++
	if e.failure == nil {
		if err := e.postReceive(); err != nil {
			e.end(err, false)
		}
	}
}

// Recv waits for the next message, copies it into p and returns its length.
// After the peer's clean close, and its last message, it returns [io.EOF].
//
// If p is too short, the error wraps [io.ErrShortBuffer] and the message stays
// for the next call. A write with immediate data counts as an empty message.
func (e *Endpoint) Recv(ctx context.Context, p []byte) (int, error) {
	m, err := e.RecvMessage(ctx, p)
	return m.Len, err
}

// RecvMessage is [Endpoint.Recv] that also tells of immediate data.
func (e *Endpoint) RecvMessage(ctx context.Context, p []byte) (m Message, err error) {
	if e.cfg.UserReceives {
		return m, opError("receive", fmt.Errorf("with Config.UserReceives, use RecvInto or PostRecv: %w", os.ErrInvalid))
	}
	err = e.receive(ctx, func(slot *recvSlot) error {
		if slot.message.Len > len(p) {
			return fmt.Errorf("%w: the message has %d bytes, and the buffer %d", io.ErrShortBuffer, slot.message.Len, len(p))
		}
		m = slot.message
		copy(p, slot.buf.Bytes()[:m.Len])
		e.recycle()
		return nil
	})
	return m, recvError(err)
}

// receive waits for a completed receive and hands it to take, under e.mu.
func (e *Endpoint) receive(ctx context.Context, take func(*recvSlot) error) (err error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	if waitErr := e.await(ctx, e.recvGate, func() bool {
		if e.closing {
			err = net.ErrClosed
		} else if slot := e.rq.oldest(); slot != nil && !e.rq.reserved {
			err = take(slot)
			return true
		} else {
			err = e.recvEnded()
		}
		return err != nil
	}); waitErr != nil {
		return waitErr
	}
	return err
}

// recvError leaves io.EOF bare, as callers compare it with ==.
func recvError(err error) error {
	if err == io.EOF {
		return err
	}
	return opError("receive", err)
}
