package rc

import (
	"context"
	"fmt"
	"net"
	"os"

	"github.com/purerdma/purerdma/uverbs"
)

// PostRecv gives the device a buffer for one message, on an endpoint with
// [Config.UserReceives]. Messages fill the buffers in the order of posting.
// The device owns each until [Endpoint.NextRecv] returns it, or Close returns.
// More than [Config.RecvDepth] at once give [uverbs.ErrQueueFull].
func (e *Endpoint) PostRecv(buf Buffer) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	err := e.postUserReceive(buf)
	return opError("post a receive", err)
}

func (e *Endpoint) postUserReceive(buf Buffer) error {
	switch {
	case !e.cfg.UserReceives:
		return fmt.Errorf("it needs Config.UserReceives: %w", os.ErrInvalid)
	case e.closing:
		return net.ErrClosed
	case e.failure != nil:
		return e.report()
	case e.rq.reserved:
		return fmt.Errorf("a RecvInto is waiting: %w", os.ErrInvalid)
	case int(e.rq.posted-e.rq.taken) == len(e.rq.slots):
		return uverbs.ErrQueueFull
	}
	if err := buf.usable(e.pd, true); err != nil {
		return err
	}
	e.rq.slot(e.rq.posted).use(buf)
	return e.postReceive()
}

// NextRecv waits for a message in the oldest buffer given to
// [Endpoint.PostRecv], and hands that buffer back. Cancelling it is harmless.
// It ends as [Endpoint.Recv] does.
func (e *Endpoint) NextRecv(ctx context.Context) (buf Buffer, m Message, err error) {
	if !e.cfg.UserReceives {
		return buf, m, opError("receive", fmt.Errorf("NextRecv needs Config.UserReceives: %w", os.ErrInvalid))
	}
	err = e.receive(ctx, func(slot *recvSlot) error {
		buf, m = e.rq.handBack(slot)
		return nil
	})
	return buf, m, recvError(err)
}

func (q *recvQueue) handBack(slot *recvSlot) (Buffer, Message) {
	buf := slot.buf
	slot.buf = Buffer{}
	q.taken++
	return buf, slot.message
}

// RecvInto receives one message straight into buf, on an endpoint with
// [Config.UserReceives] that has no buffer from PostRecv. Callers take turns,
// and the peer is held back in between, so a stream of messages is quicker by
// PostRecv. Cancelling it once its turn has come breaks the connection.
func (e *Endpoint) RecvInto(ctx context.Context, buf Buffer) (Message, error) {
	m, err := e.recvInto(ctx, buf)
	return m, recvError(err)
}

func (e *Endpoint) recvInto(ctx context.Context, buf Buffer) (m Message, err error) {
	if err := ctx.Err(); err != nil {
		return m, err
	}
	if err := e.recvGate.Enter(ctx); err != nil {
		return m, err
	}
	defer e.recvGate.Leave()
	if err := e.reserveReceive(buf); err != nil {
		return m, err
	}
	arrived := func() bool {
		slot := e.rq.oldest()
		if slot != nil {
			_, m = e.rq.handBack(slot)
			e.rq.reserved = false
		}
		return slot != nil
	}
	if waitErr := e.await(ctx, nil, func() bool {
		if arrived() {
			return true
		}
		if e.failure != nil { // and not before: until then the buffer is posted
			err = e.recvEnded()
		}
		return err != nil
	}); waitErr != nil {
		err = e.abandon(waitErr, arrived)
	}
	return m, err
}

func (e *Endpoint) reserveReceive(buf Buffer) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.cfg.UserReceives && !e.closing {
		if err := e.recvEnded(); err != nil {
			return err
		}
		if e.rq.posted != e.rq.taken {
			return fmt.Errorf("buffers from PostRecv come first; use NextRecv: %w", os.ErrInvalid)
		}
	}
	err := e.postUserReceive(buf)
	if err == nil {
		e.rq.reserved = true
	}
	return err
}
