package rc

import (
	"context"
	"fmt"

	"github.com/purerdma/purerdma/uverbs"
)

// Send copies p and sends it as one message. It blocks while the send queue is
// full, and otherwise returns without waiting for the peer, so a failure may
// show only in a later call, in [Endpoint.Flush] or in Close.
//
// A message that is longer than any before it does wait for its
// acknowledgement, so that it is this call that fails with [ErrTooLarge] if the
// peer cannot take it. If Send returns ctx's error, nothing was sent.
func (e *Endpoint) Send(ctx context.Context, p []byte) error {
	return opError("send", e.send(ctx, p, uverbs.OpSend, 0))
}

// SendImm is [Endpoint.Send] with immediate data, which the peer finds in its
// [Message].
func (e *Endpoint) SendImm(ctx context.Context, p []byte, imm uint32) error {
	return opError("send", e.send(ctx, p, uverbs.OpSendImm, imm))
}

func (e *Endpoint) send(ctx context.Context, p []byte, op uverbs.Op, imm uint32) error {
	if len(p) > e.cfg.MaxMessage {
		return fmt.Errorf("%w: it has %d bytes, and Config.MaxMessage is %d", ErrTooLarge, len(p), e.cfg.MaxMessage)
	}
	var unproven uint64
	err := e.whenSendable(ctx, func() (bool, error) {
		r := uverbs.SendRequest{Op: op, Imm: imm}
		switch {
		case len(p) <= inlineSize:
			r.Inline = p
			e.sq.enter(&r, Buffer{})
		case len(p) <= e.sq.staging.largest():
			e.sq.enterCopy(&r, p)
		default:
			return false, nil
		}
		if len(p) > e.sq.proven {
			unproven = r.ID
		}
		return true, e.ring(r)
	})
	if unproven == 0 || err != nil {
		return err
	}
	return e.prove(ctx, unproven, len(p))
}

// prove waits to see whether the peer takes a message of a new length. The
// message is accepted already, so only the device's verdict is an error.
func (e *Endpoint) prove(ctx context.Context, id uint64, length int) (err error) {
	_ = e.await(ctx, nil, func() bool {
		switch {
		case e.sq.completed >= id:
			e.sq.proven = max(e.sq.proven, length)
		case e.closing:
		case e.failure != nil:
			err = e.report()
		default:
			return false
		}
		return true
	})
	return err
}

// whenSendable calls post, under e.mu, whenever the connection is up and the
// send queue has room, until post returns true.
func (e *Endpoint) whenSendable(ctx context.Context, post func() (bool, error)) (err error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	if waitErr := e.await(ctx, e.sendGate, func() (done bool) {
		if done, err = e.sendBlocked(); done {
			return err != nil
		}
		if e.sq.room() > 0 {
			if done, err = post(); err != nil {
				err = e.report()
			}
		}
		return done
	}); waitErr != nil {
		return waitErr
	}
	return err
}

// wait waits until operation id has completed or the connection has ended.
func (e *Endpoint) wait(ctx context.Context, id uint64) (err error) {
	if waitErr := e.await(ctx, nil, func() bool {
		if e.sq.completed < id && e.failure != nil {
			err = e.report()
		}
		return e.sq.completed >= id || err != nil
	}); waitErr != nil {
		return waitErr
	}
	return err
}

// finish is wait for an operation that cannot be recalled: if the wait is
// given up, the connection goes too.
func (e *Endpoint) finish(ctx context.Context, id uint64) error {
	err := e.wait(ctx, id)
	if err == nil {
		return nil
	}
	return e.abandon(err, func() bool { return e.sq.completed >= id })
}

// abandon ends the connection for a caller that stops waiting, unless its
// operation turns out to be done after all.
func (e *Endpoint) abandon(cause error, done func() bool) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.progress(); done() {
		return nil
	}
	if e.failure != nil {
		return e.report()
	}
	// The cause is only quoted, or other callers would take the error for
	// that of their own contexts.
	e.end(fmt.Errorf("%w: an operation in flight was given up (%v)", ErrAborted, cause), false)
	e.reported = true
	return fmt.Errorf("%w: %w", ErrAborted, cause)
}
