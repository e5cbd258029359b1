package rc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"slices"
	"time"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// ackGrace is how long an acknowledgement or a refusal may trail the connection
// manager's report of a disconnect, which travels by another path.
const ackGrace = time.Second

// markEnded stops all posting, and reports whether the connection had not ended
// before. The caller then sees to failure and to the QP.
func (e *Endpoint) markEnded(failure error) bool {
	if e.ended {
		return false
	}
	e.up, e.ended, e.failure = false, true, failure
	e.stopTimers()
	e.changed()
	return true
}

// end ends the connection, unless it has ended.
func (e *Endpoint) end(cause error) {
	if e.markEnded(cause) && e.connected {
		e.stopQP(nil)
	}
}

// endAfter is end for a completion that has failed.
func (e *Endpoint) endAfter(failed *failedRequest) {
	switch {
	// A peer that has disconnected acknowledges nothing, so that is the cause.
	case e.disconnectErr != nil && (failed.status == uverbs.StatusRetryExceeded || failed.status == uverbs.StatusFlushed):
		e.end(e.disconnectErr)
	case !e.connected:
		e.end(fmt.Errorf("a receive failed before the QP was connected: %w", failed.status))
	case e.markEnded(nil):
		if e.member != nil {
			e.member.failedID = failed.id
		}
		e.stopQP(func() error { return e.explain(failed) })
	}
}

// stopQP has workers stop and destroy the QP of a connection that has ended, and
// set failure to what explain returns, if that is not nil.
//
// Destroying a QP can take seconds. So one that may hold a caller's buffers first
// moves to the error state, in which the device soon gives every request back.
// Any other is spared that, since it may still have to acknowledge a message.
func (e *Endpoint) stopQP(explain func() error) {
	flush := !e.q.Sends.Idle() || e.cfg.UserReceives && e.hasFreeReceive()
	queue.Go(func() {
		if flush {
			_ = e.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState) // destroying stops it too
		}
		if explain != nil {
			failure := explain()
			e.q.Lane.Lock()
			e.failure = failure
			e.changed()
			e.q.Lane.Unlock()
		}
		verbs.Workers.Go(e.peer.Path.GID, func() { e.destroyQP(false) })
	})
}

// destroyQP runs once, on a worker. It takes the lock.
func (e *Endpoint) destroyQP(clean bool) {
	if e.member != nil && e.connected {
		e.member.flushReceive()
	}
	_ = e.qp.Close() // free tries again, and reports
	e.q.Lane.Lock()
	e.sendsReturned, e.receivesReturned = math.MaxUint64, math.MaxUint64
	if e.member != nil {
		e.member.releaseSends()
	}
	cause := e.cause()
	e.counters.lost = cause // or the FIN of a later Close would hide it
	e.changed()
	e.q.Lane.Unlock()
	if e.peer.OnEnd != nil {
		e.peer.OnEnd(clean)
	}
	if cause != nil && e.peer.OnFailure != nil {
		e.peer.OnFailure(cause)
	}
	close(e.destroyed)
}

// awaitFailure waits for failure to be set, if the connection has ended.
func (e *Endpoint) awaitFailure() {
	if e.ended {
		_ = e.await(context.Background(), nil, func() bool { return e.failure != nil })
	}
}

// abandon ends the connection for a caller that stops waiting because of cause,
// and waits until returned says that the device has given its buffers back.
func (e *Endpoint) abandon(cause error, returned func() bool) error {
	first := !e.ended
	// The cause is only quoted, or other callers would take the error for
	// that of their own contexts.
	e.end(fmt.Errorf("%w: an operation in flight was given up (%v)", ErrAborted, cause))
	_ = e.await(context.Background(), nil, func() bool { return e.failure != nil && returned() })
	if failure := e.report(); !first {
		return failure
	}
	return fmt.Errorf("%w: %w", ErrAborted, cause)
}

// Abort breaks the connection at once. Calls fail with an error that wraps
// ErrAborted and cause, and the peer sees a failure, as far as its connection
// manager can tell one: see [ErrPeerLost]. It does not block. Close is still needed.
func (e *Endpoint) Abort(cause error) {
	if cause == nil {
		e.fail(ErrAborted)
		return
	}
	e.fail(fmt.Errorf("%w: %w", ErrAborted, cause))
}

// fail ends the connection, unless a completion has an earlier cause. It takes the lock.
func (e *Endpoint) fail(cause error) {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	e.progress()
	e.end(cause)
}

// onEvent runs on the device's reader, which must not wait for the lock.
func (e *Endpoint) onEvent(event uverbs.Event) {
	switch event.Type {
	case uverbs.EventPortError:
		// Without the quirk, the QP's retries outlast a short loss of carrier.
		if e.caps.Quirks.Has(provider.FailOnPortDown) {
			go e.fail(e.portDown())
		}
	case uverbs.EventQPRequestError, uverbs.EventQPAccessError:
		go e.fail(fmt.Errorf("the device refused a request of the peer's, and reports %v (%w)", event, uverbs.StatusFlushed))
	case uverbs.EventQPLastRequest:
		if m := e.member; m != nil && len(m.lastRequest) == 0 { // events come one at a time
			m.lastRequest <- struct{}{}
		}
	case uverbs.EventCQError, uverbs.EventSRQError, uverbs.EventQPFatal, uverbs.EventDeviceFatal:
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
		e.q.Lane.Lock()
		defer e.q.Lane.Unlock()
		if e.ended || e.disconnectErr != nil {
			return
		}
		e.up, e.disconnectErr = false, gone
		e.progress()
		if !e.ended {
			e.timers.grace = time.AfterFunc(ackGrace, func() { e.fail(gone) })
			e.changed()
		}
	}()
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
		err = opError("close", e.close())
		if e.peer.OnClose != nil {
			e.peer.OnClose()
		}
	})
	return err
}

// close takes the lock. Workers make its kernel calls, so that any number of
// endpoints can close at once on a few threads.
func (e *Endpoint) close() error {
	e.q.Lane.Lock()
	e.linger()
	e.awaitFailure()
	lost := e.undelivered()
	if !e.ended {
		e.counters.lost = lost
	}
	clean := e.q.Sends.Idle() && e.markEnded(net.ErrClosed)
	e.end(net.ErrClosed)
	connected := e.connected
	e.q.Lane.Unlock()

	if clean || !connected {
		return verbs.Workers.Do(context.Background(), e.peer.Path.GID, func() error {
			e.destroyQP(clean)
			return e.free()
		}, nil)
	}
	<-e.destroyed
	return errors.Join(lost, verbs.Workers.Do(context.Background(), verbs.Peer{}, e.free, nil))
}

// linger refuses new calls, and waits for what is in flight.
func (e *Endpoint) linger() {
	e.progress()
	if e.stream != nil {
		e.stream.closing()
	}
	e.up, e.closing = false, true
	if e.member != nil {
		e.member.discardMessages()
	}
	e.changed()
	settled := func() bool { return e.ended || e.disconnectErr != nil || e.q.Sends.Idle() }
	if !settled() && e.cfg.Linger > 0 {
		ctx, cancel := context.WithTimeout(context.Background(), e.cfg.Linger)
		defer cancel()
		_ = e.await(ctx, nil, settled) // the state tells what came of it
	}
}

// undelivered returns Close's error for operations that were accepted and did not
// arrive.
func (e *Endpoint) undelivered() error {
	last, completed := e.lastForCaller(), e.q.Sends.Completed
	if last <= completed || e.reported || e.disconnectErr == ErrPeerClosed {
		return nil
	}
	cause := cmp.Or(e.failure, e.disconnectErr, os.ErrDeadlineExceeded)
	return fmt.Errorf("%d operations were not acknowledged by %v: %w", last-completed, e.peer.RemoteAddr, cause)
}

// free frees what build made, however far that got. It needs no lock.
func (e *Endpoint) free() error {
	e.registering.Lock()
	defer e.registering.Unlock()
	if e.member != nil {
		return e.member.free()
	}
	var owned map[*registration]bool
	var sound bool // no error has been seen that could be the CQ's
	if e.cq != nil {
		e.q.Lane.Lock()
		owned, e.owned = e.owned, nil
		clear(e.buffers)
		e.freed, sound = true, e.failure == net.ErrClosed || e.failure == ErrPeerClosed
		if e.cells.busy != 0 { // an atomic that has completed may not have read its result yet
			e.cells.Bytes = slices.Clone(e.cells.Bytes)
		}
		e.q.Lane.Unlock()
	}

	var stuck error // the QP could still write to the CQ and the buffers, so they stay with the device
	if e.qp != nil {
		stuck = e.qp.Close()
	}
	errs := []error{stuck}
	if e.cq != nil && stuck == nil {
		errs = append(errs, e.pool.putCQ(e.cq, e.cfg.cqSize(), sound))
	}
	for r := range owned {
		errs = append(errs, r.close())
	}
	switch {
	case e.piece.slab == nil || stuck != nil:
	case e.ownPD != nil:
		errs = append(errs, e.piece.slab.mr.Close())
	default:
		errs = append(errs, e.pool.putBuffers(e.piece))
	}
	if e.stream != nil && e.stream.mr != nil {
		errs = append(errs, e.stream.mr.Close())
	}
	if e.ownPD != nil {
		errs = append(errs, e.ownPD.Close())
	}
	return errors.Join(errs...)
}
