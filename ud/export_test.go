package ud

import (
	"context"
	"net/netip"

	"github.com/purerdma/purerdma/uverbs"
)

// WithHeader waits for a datagram, and lets edit at the area that the device put
// before it. The datagram stays for the next receive.
func (e *Endpoint) WithHeader(ctx context.Context, edit func(area *[uverbs.GRHSize]byte)) error {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	q := &e.q.Receives
	err := e.await(ctx, nil, func() bool { return q.Oldest() != nil })
	if err == nil {
		edit((*[uverbs.GRHSize]byte)(q.OldestBuffer()))
	}
	return err
}

// IsSilent reports whether datagrams to addr are dropped.
func (e *Endpoint) IsSilent(addr Addr) bool {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	p := e.peers.find(addr)
	return p != nil && p.silent
}

// AsIfPortWereDown leaves the endpoint as a link that was down does, until the event
// of its return is handled.
func (e *Endpoint) AsIfPortWereDown() {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	e.portIsDown = true
	for p := range e.peers.listed {
		p.silent = true
	}
}

// Handle acts on an event, as a worker does.
func (e *Endpoint) Handle(event uverbs.EventType) { e.handle(uverbs.Event{Type: event}) }

// PortIsDown reports what the endpoint takes its port for.
func (e *Endpoint) PortIsDown() bool {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	return e.portIsDown
}

// NeighborChanged acts as the kernel's report of a neighbour's new address does.
func (e *Endpoint) NeighborChanged(ip netip.Addr) { e.neighborChanged(ip, true) }
