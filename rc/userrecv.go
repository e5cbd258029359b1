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
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	return opError("post a receive", e.postUserReceive(buf))
}

func (e *Endpoint) postUserReceive(buf Buffer) error {
	q := &e.q.Receives
	e.awaitFailure()
	switch {
	case !e.cfg.UserReceives:
		return fmt.Errorf("it needs Config.UserReceives: %w", os.ErrInvalid)
	case e.closing:
		return net.ErrClosed
	case e.ended:
		return e.report()
	case e.recvInto:
		return fmt.Errorf("a RecvInto is waiting: %w", os.ErrInvalid)
	case int(q.Added-q.Taken) == len(e.buffers):
		return uverbs.ErrQueueFull
	}
	if err := e.checkBuffer(buf, true); err != nil {
		return err
	}
	e.buffers[q.Added%uint64(len(e.buffers))] = buf
	if !buf.isJoined() {
		q.Add(buf.sge())
	} else if err := q.PostScatter(e.q.QP, e.joinedSGEs(buf)); err != nil {
		e.end(err)
	}
	e.sges = e.sges[:0]
	e.postReceives()
	if e.ended {
		return e.report()
	}
	return nil
}

// NextRecv waits for a message in the oldest buffer given to
// [Endpoint.PostRecv], and hands that buffer back. Cancelling it is harmless.
// It ends as [Endpoint.Recv] does.
func (e *Endpoint) NextRecv(ctx context.Context) (buf Buffer, m Message, err error) {
	if !e.cfg.UserReceives {
		return buf, m, opError("receive", fmt.Errorf("NextRecv needs Config.UserReceives: %w", os.ErrInvalid))
	}
	if err := ctx.Err(); err != nil {
		return buf, m, recvError(err)
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if !e.hasMessage() {
		if err := e.awaitMessage(ctx); err != nil {
			return buf, m, recvError(err)
		}
	}
	buf, m = e.takeUserReceive()
	return buf, m, nil
}

func (e *Endpoint) takeUserReceive() (buf Buffer, m Message) {
	q := &e.q.Receives
	held := &e.buffers[q.Taken%uint64(len(e.buffers))]
	buf, m, *held = *held, messageOf(q.Oldest()), Buffer{}
	q.Taken++
	return buf, m
}

// RecvInto receives one message straight into buf, on an endpoint with
// [Config.UserReceives] that has no buffer from PostRecv. Callers take turns,
// and the peer is held back in between, so a stream of messages is quicker by
// PostRecv. Cancelling it once its turn has come breaks the connection.
func (e *Endpoint) RecvInto(ctx context.Context, buf Buffer) (Message, error) {
	if err := ctx.Err(); err != nil {
		return Message{}, recvError(err)
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	m, err := e.receiveInto(ctx, buf)
	return m, recvError(err)
}

func (e *Endpoint) receiveInto(ctx context.Context, buf Buffer) (m Message, err error) {
	if !e.cfg.UserReceives {
		return m, fmt.Errorf("RecvInto needs Config.UserReceives: %w", os.ErrInvalid)
	}
	if err := e.q.Receivers.Enter(ctx, e.q.Lane); err != nil {
		return m, err
	}
	defer e.q.Receivers.Leave()
	q := &e.q.Receives
	e.awaitFailure()
	if !e.closing {
		if err := e.recvErr(); err != nil {
			return m, err
		}
		if q.Added != q.Taken {
			return m, fmt.Errorf("buffers from PostRecv come first; use NextRecv: %w", os.ErrInvalid)
		}
	}
	if err := e.postUserReceive(buf); err != nil {
		return m, err
	}
	e.recvInto = true
	returned := func() bool { return e.receivesReturned >= q.Posted }
	err = e.await(ctx, nil, func() bool { return q.Oldest() != nil || e.failure != nil && returned() })
	switch {
	case q.Oldest() != nil:
		_, m = e.takeUserReceive()
		e.recvInto = false
		return m, nil
	case err != nil:
		return m, e.abandon(err, returned)
	}
	return m, e.recvErr()
}
