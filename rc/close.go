package rc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/purerdma/purerdma/uverbs"
)

// ackGrace is how long an acknowledgement or a refusal may trail the news that
// its sender has gone, which travels by another path.
const ackGrace = time.Second

// end destroys the QP and records why. It needs e.mu.
//
// Destroying is the only step after which the device is sure to have let go
// of every buffer: the move to ERR just starts that. It also lets the kernel
// finish acknowledging the message that the caller may be reacting to.
func (e *Endpoint) end(cause error, clean bool) {
	if e.failure != nil {
		return
	}
	e.failure = cause
	if e.grace != nil {
		e.grace.Stop()
	}
	if e.idle != nil {
		e.idle.Stop()
	}
	_ = e.drain()    // for the messages in it; the cause is settled
	_ = e.qp.Close() // free tries again, and reports
	if e.peer.OnEnd != nil {
		e.peer.OnEnd(clean)
	}
	e.cq.Wake()
}

// Abort breaks the connection at once. Calls fail with an error that wraps
// ErrAborted and cause, and the peer sees a failure, as far as its connection
// manager can tell one: see [ErrPeerLost]. Close is still needed.
func (e *Endpoint) Abort(cause error) {
	if cause == nil {
		e.fail(ErrAborted)
		return
	}
	e.fail(fmt.Errorf("%w: %w", ErrAborted, cause))
}

// fail ends the connection, unless a completion has an earlier cause.
func (e *Endpoint) fail(cause error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.progress()
	e.end(cause, false)
}

// onEvent runs on the device's reader, which must not wait for e.mu.
func (e *Endpoint) onEvent(event uverbs.Event) {
	switch event.Type {
	case uverbs.EventPortError:
		// Linux 6.1 leaves the QP as it is, and its callers would sleep on.
		go e.fail(e.portDown())
	case uverbs.EventCQError, uverbs.EventQPFatal, uverbs.EventQPRequestError, uverbs.EventQPAccessError,
		uverbs.EventDeviceFatal:
		go e.fail(fmt.Errorf("the device reports %v", event))
	}
}

// NotifyPeerGone is the connection manager's way to tell that the peer has gone:
// in good order if cause is nil. Messages that have arrived are still
// delivered. It does not block.
func (e *Endpoint) NotifyPeerGone(cause error) {
	gone := ErrPeerClosed
	if cause != nil {
		gone = fmt.Errorf("%w: %w", ErrPeerLost, cause)
	}
	go func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.failure != nil || e.peerGone != nil {
			return
		}
		e.peerGone = gone
		if e.progress(); e.failure == nil {
			e.grace = time.AfterFunc(ackGrace, func() { e.fail(gone) })
			e.cq.Wake()
		}
	}()
}

// Flush waits until the peer's device has acknowledged everything that was
// posted before the call. Cancelling it is harmless.
func (e *Endpoint) Flush(ctx context.Context) error {
	e.mu.Lock()
	last, closing := e.sq.posted, e.closing
	e.mu.Unlock()
	if closing {
		return opError("flush", net.ErrClosed)
	}
	return opError("flush", e.wait(ctx, last))
}

// Close waits, for [Config.Linger] at most, until what was sent has arrived,
// tells the peer, and frees the endpoint with the Regions and Grants that it
// made. Blocked and later calls fail with [net.ErrClosed].
//
// It returns an error if accepted messages did not arrive and no call has said
// so, unless the peer closed first; the peer then sees what it does after
// [Endpoint.Abort]. Later calls of Close wait for the first, and return nil.
func (e *Endpoint) Close() (err error) {
	e.closeOnce.Do(func() {
		err = opError("close", errors.Join(e.linger(), e.free()))
		if e.peer.OnClose != nil {
			e.peer.OnClose()
		}
	})
	return err
}

func (e *Endpoint) linger() (lost error) {
	e.mu.Lock()
	e.progress()
	if c := e.stream; c != nil && c.greeted && c.canPost() {
		_ = c.sendFIN() // a failure leaves it unacknowledged, which is reported below
	}
	e.closing = true
	settled := func() bool { return e.failure != nil || e.peerGone != nil || e.sq.idle() }
	if !settled() && e.cfg.Linger > 0 {
		e.mu.Unlock()
		e.cq.Wake()
		ctx, cancel := context.WithTimeout(context.Background(), e.cfg.Linger)
		_ = e.await(ctx, nil, settled) // the state tells what came of it
		cancel()
		e.mu.Lock()
	}
	defer e.mu.Unlock()

	switch {
	case e.sq.idle() || e.reported || e.peerGone == ErrPeerClosed:
	case e.sq.posted == e.idleOp: // nothing of the caller's is in flight
	case e.failure != nil:
		lost = e.failure
	case e.peerGone != nil:
		lost = e.peerGone
	default:
		lost = fmt.Errorf("the peer is not receiving: %w", os.ErrDeadlineExceeded)
	}
	if lost != nil {
		lost = fmt.Errorf("%d operations were not acknowledged: %w", e.sq.posted-e.sq.completed, lost)
	}
	e.end(net.ErrClosed, e.sq.idle())
	return lost
}

// free frees what build made, however far that got.
func (e *Endpoint) free() error {
	e.registering.Lock()
	defer e.registering.Unlock()
	e.mu.Lock()
	if e.qp != nil {
		e.end(net.ErrClosed, false)
	}
	owned := e.owned
	e.owned = nil
	e.mu.Unlock()

	var errs []error
	if e.qp != nil {
		errs = append(errs, e.qp.Close())
	}
	if e.cq != nil {
		errs = append(errs, e.cq.Close())
	}
	for r := range owned {
		errs = append(errs, r.close())
	}
	if e.slab != nil {
		errs = append(errs, e.slab.Close())
	}
	if e.stream != nil {
		errs = append(errs, e.stream.release())
	}
	if e.ownPD != nil {
		errs = append(errs, e.ownPD.Close())
	}
	return errors.Join(errs...)
}
