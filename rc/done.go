package rc

import (
	"context"
	"fmt"
	"os"
	"slices"
)

// signals holds the channels that the endpoint has handed out.
type signals struct {
	done    chan struct{}
	tickets []ticketSignal // those that are still open
}

type ticketSignal struct {
	last uint64
	done chan struct{}
}

// closedChannel stands for a channel that need not be made.
var closedChannel = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

// Done returns a channel that is closed when the connection has ended, from
// either side. No call has to be in progress for that, and no goroutine waits.
// Messages that had arrived can still be received, and Close is still needed.
func (e *Endpoint) Done() <-chan struct{} {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if e.failure != nil {
		return closedChannel
	}
	if e.signals.done == nil {
		e.signals.done = make(chan struct{})
	}
	return e.signals.done
}

// Err returns nil until [Endpoint.Done] is closed, and then why the connection
// ended: [ErrPeerClosed], [net.ErrClosed] after this side's Close, or a failure.
func (e *Endpoint) Err() error {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	return e.failure
}

// changed tells all who wait for the endpoint to look again.
func (e *Endpoint) changed() {
	if m := e.member; m != nil {
		m.g.wake(&m.sleepers)
		m.announce()
	} else {
		e.q.Lane.Broadcast()
	}
	if s := &e.signals; e.failure != nil && s.done != nil {
		close(s.done)
		s.done = nil
	}
	e.signalTickets()
}

func (e *Endpoint) signalTickets() {
	if len(e.signals.tickets) == 0 {
		return
	}
	e.signals.tickets = slices.DeleteFunc(e.signals.tickets, func(t ticketSignal) bool {
		if !e.finished(t.last) {
			return false
		}
		close(t.done)
		e.watcher.urgent.Add(-1)
		return true
	})
}

// finished reports whether request id has completed, or the connection has ended
// and the device has given the request back.
func (e *Endpoint) finished(id uint64) bool {
	return e.q.Sends.Completed >= id || e.failure != nil && e.sendsReturned >= id
}

// Ticket stands for the operations of one [Endpoint.Post] or [Endpoint.TryPost],
// and all before them. The zero Ticket stands for none. It is finished when they
// have all succeeded, or the connection has ended and the device has given them
// back. Either way their buffers are then the caller's again.
type Ticket struct {
	e    *Endpoint
	last uint64
}

// Finished reports whether the ticket is finished, and if so, what
// [Endpoint.Wait] would return. It neither blocks nor allocates.
func (t Ticket) Finished() (bool, error) {
	e := t.e
	if e == nil {
		return true, nil
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if !e.finished(t.last) {
		e.progress()
	}
	finished := e.finished(t.last)
	if finished && e.q.Sends.Completed < t.last {
		return true, opError("wait", e.report())
	}
	return finished, nil
}

// Done returns a channel that is closed when the ticket is finished. No call has
// to be in progress for that, so it tells a caller who has stopped waiting when
// the buffers are free. [Endpoint.Wait] is quicker, and allocates nothing.
func (t Ticket) Done() <-chan struct{} {
	e := t.e
	if e == nil {
		return closedChannel
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if !e.finished(t.last) {
		e.progress()
	}
	if e.finished(t.last) {
		return closedChannel
	}
	s := &e.signals
	if i := slices.IndexFunc(s.tickets, func(s ticketSignal) bool { return s.last == t.last }); i >= 0 {
		return s.tickets[i].done
	}
	done := make(chan struct{})
	s.tickets = append(s.tickets, ticketSignal{t.last, done})
	e.watcher.hurry()
	return done
}

// Wait waits until the ticket is finished. Cancelling it leaves the connection
// up, and the buffers with the device.
func (e *Endpoint) Wait(ctx context.Context, t Ticket) error {
	if t.e != e && t.e != nil {
		return opError("wait", fmt.Errorf("the ticket is another endpoint's: %w", os.ErrInvalid))
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	return opError("wait", e.awaitSend(ctx, t.last))
}
