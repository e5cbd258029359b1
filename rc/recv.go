package rc

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"

	"github.com/purerdma/purerdma/internal/queue"
)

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

func messageOf(r *queue.Receive) Message {
	if r.IsWrite {
		return Message{Imm: r.Imm, HasImm: r.HasImm, IsWrite: true, Written: int(r.Length)}
	}
	return Message{Len: int(r.Length), Imm: r.Imm, HasImm: r.HasImm}
}

// hasFreeReceive reports whether the peer's next message has a buffer.
func (e *Endpoint) hasFreeReceive() bool { return e.q.Receives.Posted > e.q.Receives.Completed }

// postReceives posts the buffers that were added. A failure ends the connection.
func (e *Endpoint) postReceives() {
	if e.ended {
		return
	}
	if err := e.q.Receives.Post(e.q.QP); err != nil {
		e.end(err)
	} else if e.timers.longRNR && e.q.Receives.Oldest() == nil {
		e.setLongRNR(false)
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
	if err := ctx.Err(); err != nil {
		return m, recvError(err)
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	r, err := e.awaitMessage(ctx)
	if err != nil {
		return m, recvError(err)
	}
	m = messageOf(r)
	if m.Len > len(p) {
		return Message{}, recvError(e.refuse(fmt.Errorf("%w: the message has %d bytes, and the buffer %d", io.ErrShortBuffer, m.Len, len(p))))
	}
	copy(p, e.q.Receives.Memory.At(r.SGE[0])[:m.Len])
	e.q.Receives.Recycle()
	e.postReceives()
	return m, nil
}

// awaitMessage returns the oldest completed receive, for the caller to take.
func (e *Endpoint) awaitMessage(ctx context.Context) (*queue.Receive, error) {
	q := &e.q.Receives
	if q.Oldest() == nil {
		e.progress()
	}
	if q.Oldest() != nil && !e.closing && !e.recvInto && !e.streaming {
		return q.Oldest(), nil
	}
	if e.streaming && !e.closing {
		return nil, errStreaming
	}
	err := e.await(ctx, &e.q.Receivers, func() bool { return e.closing || q.Oldest() != nil || e.recvErr() != nil })
	switch {
	case err != nil:
		return nil, err
	case e.closing:
		return nil, net.ErrClosed
	case q.Oldest() == nil:
		return nil, e.recvErr()
	}
	return q.Oldest(), nil
}

// recvError leaves io.EOF bare, as callers compare it with ==.
func recvError(err error) error {
	if err == io.EOF {
		return err
	}
	return opError("receive", err)
}
