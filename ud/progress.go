package ud

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/uverbs"
)

// progress records the completions, and starts a repair if one has failed.
func (e *Endpoint) progress() {
	for polled := e.q.Polled[:]; len(polled) == len(e.q.Polled) && e.failure == nil; {
		n, err := e.q.Lane.Poll(polled)
		if err != nil {
			e.fail(err)
		}
		polled = polled[:n]
		for i := range polled {
			c := &polled[i]
			e.broken = e.broken || c.Status != provider.StatusSuccess
			switch {
			case c.ID != queue.ReceiveID:
				e.finishSends(c.ID, uverbs.Status(c.Status))
			case c.Status == provider.StatusSuccess:
				*e.source(e.q.Receives.Completed) = source{c.SourceQPN, c.SourceLID, c.ServiceLevel, c.Flags&provider.HasGRH != 0}
				e.q.Receives.Complete(c)
			case c.Status != provider.StatusFlushed:
				e.drop()
			}
		}
	}
	if e.broken && !e.repairing && e.failure == nil {
		e.repairing = true
		queue.Go(e.repair)
	}
}

// repair restarts a QP that is in the error state. It keeps its number, and
// the datagrams that have arrived. It takes the lock.
func (e *Endpoint) repair() {
	locked := func(f func()) {
		e.q.Lane.Lock()
		defer e.q.Lane.Unlock()
		f()
	}
	err := e.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState)
	if err == nil {
		locked(e.progress)
		err = e.qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState)
	}
	if err == nil {
		locked(func() { // RESET has dropped the requests and their completions
			e.finishSends(e.q.Sends.Posted, uverbs.StatusFlushed)
			e.broken, e.sendFailed, e.q.Receives.Posted = false, false, e.q.Receives.Completed
		})
		err = e.start()
	}
	if err != nil {
		locked(func() { e.fail(fmt.Errorf("restart the queue pair: %w", err)) })
	}
}

func (e *Endpoint) fail(cause error) {
	if e.failure == nil {
		e.failure = cause
		close(e.failed)
		e.q.Lane.Broadcast()
	}
}

// portDown needs no lock.
func (e *Endpoint) portDown() error {
	return fmt.Errorf("%w (port %d of %s)", uverbs.ErrPortDown, e.host.Port, e.Device().Name())
}

// onEvent runs on the device's reader, which must not wait for the lock.
func (e *Endpoint) onEvent(event uverbs.Event) { queue.Go(func() { e.handle(event) }) }

// refreshAddr keeps the address if the port has none now. It runs without the lock.
func (e *Endpoint) refreshAddr() {
	e.refreshing.Lock()
	defer e.refreshing.Unlock()
	addr := e.LocalAddr()
	if port, err := e.Device().Port(e.host.Port); err == nil {
		addr.lid = port.LID
	}
	if source, err := e.sourceFor(uverbs.GID{}, e.firstGID); err == nil {
		addr.gid = source.GID
	}
	e.addr.Store(&addr)
}

// handle takes the lock.
func (e *Endpoint) handle(event uverbs.Event) {
	var pkeyIndex uint16
	var pkeyErr error
	switch event.Type {
	case uverbs.EventLIDChange, uverbs.EventGIDChange, uverbs.EventPortActive:
		e.refreshAddr()
	case uverbs.EventPKeyChange:
		pkeyIndex, pkeyErr = e.host.PKeyIndex()
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	switch event.Type {
	case uverbs.EventPortError:
		e.portDowns++
		e.portIsDown = true
		e.q.Lane.Broadcast()
		e.checkPortIsBack()
	case uverbs.EventPortActive:
		e.checkPortIsBack()
	case uverbs.EventQPFatal:
		e.broken = true
	case uverbs.EventPKeyChange:
		if pkeyErr != nil { // its place in the table may be another partition's now
			e.fail(pkeyErr)
		}
		e.broken = e.broken || uint32(pkeyIndex) != e.pkeyIndex.Load()
	case uverbs.EventCQError, uverbs.EventDeviceFatal:
		e.fail(fmt.Errorf("the device reports %v", event))
	case uverbs.EventGIDChange, uverbs.EventLIDChange, uverbs.EventSMChange, uverbs.EventClientReregister:
		for p := range e.peers.listed {
			p.stale = true
		}
	}
	e.progress()
}

// checkPortIsBack clears portIsDown if the kernel says that the port is active. Events
// cannot tell: they are handled later than a caller can see the port, and several at
// once. It releases the lock meanwhile.
func (e *Endpoint) checkPortIsBack() {
	downs := e.portDowns
	e.q.Lane.Unlock()
	port, err := e.Device().Port(e.host.Port)
	e.q.Lane.Lock()
	if err != nil || port.State != uverbs.PortActive || e.portDowns != downs {
		return
	}
	e.portIsDown = false
	// Every neighbour was silent while the link was down, which says nothing of it now.
	for p := range e.peers.listed {
		p.silent, p.waitUntil = false, time.Time{}
	}
}

// neighborChanged marks the AHs that lead through a neighbour, or with the zero
// address through any. A NIC keeps the MAC address in the AH, so any change counts.
// It takes the lock.
func (e *Endpoint) neighborChanged(ip netip.Addr, reachable bool) {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	stalls := e.caps.Quirks.Has(provider.NeighborStallsQP)
	for p := range e.peers.listed {
		if p.ah != nil && (p.nextHop == ip || !ip.IsValid()) {
			p.stale, p.silent = p.stale || !stalls || !reachable, stalls && !reachable
		}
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
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	e.fail(err)
}
