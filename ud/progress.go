package ud

import (
	"fmt"

	"github.com/purerdma/purerdma/uverbs"
)

// progress records the completions, and repairs the QP if one has failed. Like
// all in this file but the event handler, it needs e.mu.
func (e *Endpoint) progress() {
	if e.failure == nil && !e.drain() {
		e.repair()
	}
}

// drain empties the CQ, and reports whether all was well.
func (e *Endpoint) drain() (healthy bool) {
	healthy = true
	for {
		n, err := e.cq.Poll(e.polled[:])
		if err != nil {
			e.fail(err)
			return true // there is nothing left to repair
		}
		for i := range n {
			c := &e.polled[i]
			healthy = healthy && c.Status == uverbs.StatusSuccess
			switch {
			case c.ID&recvID == 0:
				e.finishSend(&e.sq.slots[c.ID], c.Status)
			case c.Status == uverbs.StatusSuccess:
				e.rq.complete(c)
			case c.Status != uverbs.StatusFlushed:
				e.drop()
			}
		}
		if n < len(e.polled) {
			return healthy
		}
	}
}

// repair restarts a QP that is in the error state. It keeps its number, and
// the datagrams that have arrived.
func (e *Endpoint) repair() {
	err := e.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState)
	if err == nil {
		e.drain()
		err = e.qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState)
	}
	if err == nil {
		for slot := e.sq.oldestInFlight(); slot != nil; slot = e.sq.oldestInFlight() {
			e.finishSend(slot, uverbs.StatusFlushed)
		}
		e.sq.blamed, e.rq.posted = false, e.rq.completed
		err = e.start()
	}
	if err != nil {
		e.fail(fmt.Errorf("restart the queue pair: %w", err))
	}
	e.cq.Wake() // RESET has disposed of completions that others wait for
}

func (e *Endpoint) fail(cause error) {
	if e.failure == nil {
		e.failure = cause
		e.cq.Wake()
	}
}

func (e *Endpoint) portDown() error {
	return fmt.Errorf("%w (port %d of %s)", uverbs.ErrPortDown, e.host.Port, e.Device().Name())
}

// onEvent runs on the device's reader, which must not wait for e.mu.
func (e *Endpoint) onEvent(event uverbs.Event) {
	switch event.Type {
	case uverbs.EventPortError, uverbs.EventQPFatal, uverbs.EventCQError, uverbs.EventDeviceFatal:
		go e.handle(event)
	}
}

func (e *Endpoint) handle(event uverbs.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.failure != nil:
	case event.Type == uverbs.EventPortError:
		e.portDowns++
		e.progress()
		e.cq.Wake()
	case event.Type == uverbs.EventQPFatal:
		e.repair()
	default:
		e.fail(fmt.Errorf("the device reports %v", event))
	}
}

// Abort fails every blocked and later call with an error that wraps [ErrAborted]
// and cause, which may be nil. It is the connection manager's way to tell that the
// device or its address has gone. Close is still needed.
func (e *Endpoint) Abort(cause error) {
	err := ErrAborted
	if cause != nil {
		err = fmt.Errorf("%w: %w", err, cause)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.fail(err)
}
