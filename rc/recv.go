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

func newMessage(length int, imm uint32, hasImm, isWrite bool) Message {
	if isWrite {
		return Message{Imm: imm, HasImm: hasImm, IsWrite: true, Written: length}
	}
	return Message{Len: length, Imm: imm, HasImm: hasImm}
}

func messageOf(r *queue.Receive) Message {
	return newMessage(int(r.Length), r.Imm, r.HasImm, r.IsWrite)
}

// hasFreeReceive reports whether the peer's next message has a buffer, or gets one
// with no Recv on this endpoint.
func (e *Endpoint) hasFreeReceive() bool {
	return e.q.Receives.Posted > e.q.Receives.Completed || e.member != nil
}

// postReceives posts the buffers that were added. A failure ends the connection.
func (e *Endpoint) postReceives() {
	if e.ended {
		return
	}
	if err := e.q.Receives.Post(e.q.QP); err != nil {
		e.end(err)
	} else if !e.q.Receives.Ready() {
		e.setRNRTimer(shortRNRTimer)
	}
}

// Recv waits for the next message, copies it into p and returns its length.
// After the peer's clean close, and its last message, it returns [io.EOF].
//
// If p is too short, the error wraps [io.ErrShortBuffer] and the message stays
// for the next call. A write with immediate data counts as an empty message.
func (e *Endpoint) Recv(ctx context.Context, p []byte) (int, error) {
	return e.recv(ctx, p, nil)
}

// RecvMessage is [Endpoint.Recv] that also tells of immediate data.
func (e *Endpoint) RecvMessage(ctx context.Context, p []byte) (m Message, err error) {
	_, err = e.recv(ctx, p, &m)
	return m, err
}

// recv fills m, unless that is nil. It takes the lock.
func (e *Endpoint) recv(ctx context.Context, p []byte, m *Message) (int, error) {
	if e.cfg.UserReceives {
		return 0, opError("receive", fmt.Errorf("with Config.UserReceives, use RecvInto or PostRecv: %w", os.ErrInvalid))
	}
	if err := ctx.Err(); err != nil {
		return 0, recvError(err)
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	q := &e.q.Receives
	if !q.Ready() {
		e.progress()
	}
	if !e.hasMessage() {
		if err := e.awaitMessage(ctx); err != nil {
			return 0, recvError(err)
		}
	}
	if e.member != nil {
		got, err := e.member.receive(p)
		if m != nil {
			*m = got
		}
		return got.Len, err
	}
	r := q.At(q.Taken)
	n := int(r.Length)
	if r.IsWrite {
		n = 0
	} else if n > len(p) {
		return 0, e.shortBuffer(n, len(p))
	}
	if m != nil {
		*m = messageOf(r)
	}
	copy(p, q.OldestBuffer()[:n])
	q.Recycle()
	e.postReceives()
	return n, nil
}

func (e *Endpoint) shortBuffer(message, buffer int) error {
	return recvError(e.refuse(fmt.Errorf("%w: the message has %d bytes, and the buffer %d", io.ErrShortBuffer, message, buffer)))
}

// hasMessage reports whether the caller can take a message that has been polled.
func (e *Endpoint) hasMessage() bool {
	return e.q.Receives.Ready() && !e.closing && !e.recvInto && !e.streaming
}

// awaitMessage returns nil when there is a message for the caller to take.
func (e *Endpoint) awaitMessage(ctx context.Context) error {
	q := &e.q.Receives
	if e.streaming && !e.closing {
		return errStreaming
	}
	err := e.await(ctx, &e.q.Receivers, func() bool { return e.closing || q.Ready() || e.recvErr() != nil })
	switch {
	case err != nil:
		return err
	case e.closing:
		return net.ErrClosed
	case !q.Ready():
		return e.recvErr()
	}
	return nil
}

// recvError leaves io.EOF bare, as callers compare it with ==.
func recvError(err error) error {
	if err == io.EOF {
		return err
	}
	return opError("receive", err)
}
