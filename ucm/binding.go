package ucm

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"

	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/exchange"
	"github.com/purerdma/purerdma/internal/lookup"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/uverbs"
)

// binding is a port on the handshake QP, and the UDP port of the same number that
// answers the look-up. It implements cm.UnlistedBinding.
type binding struct {
	t        *transport
	listener *exchange.Listener
	bound    netip.AddrPort
	server   *lookup.Server // nil if the owner answers the look-up
	serving  sync.WaitGroup

	arrived   chan struct{} // holds a token when Next may have something to return
	closed    chan struct{}
	closeOnce sync.Once
}

func (t *transport) Listen(ctx context.Context, address string) (cm.Binding, error) {
	addrs, err := route.Resolve(ctx, address)
	if err != nil {
		return nil, err
	}
	for {
		server, err := lookup.Listen(addrs[0])
		if err != nil {
			return nil, route.ExplainSocket(addrs[0], err)
		}
		b, err := t.bind(server.Addr())
		if err == nil {
			b.server = server
			b.serving.Go(func() { server.Serve(b.Answer, func() { t.badQueries.Add(1) }) })
			return b, nil
		}
		// The kernel may have chosen a port that a listener on another address has. While
		// the socket is open, it chooses another.
		defer server.Close()
		if addrs[0].Port() != 0 || t.failure() != nil {
			return nil, err
		}
	}
}

// ListenUnlisted starts at a random port, so that an old answer seldom leads to a new listener.
func (t *transport) ListenUnlisted() (_ cm.UnlistedBinding, err error) {
	first := rand.N(math.MaxUint16)
	for i := range math.MaxUint16 {
		var b *binding
		if b, err = t.bind(netip.AddrPortFrom(netip.IPv6Unspecified(), uint16(1+(first+i)%math.MaxUint16))); err == nil {
			return b, nil
		} else if !errors.Is(err, sys.EADDRINUSE) {
			break
		}
	}
	return nil, err
}

func (t *transport) failure() error {
	t.mu.Lock()
	defer t.unlock()
	return t.err
}

func (t *transport) bind(addr netip.AddrPort) (*binding, error) {
	t.mu.Lock()
	defer t.unlock()
	if t.err != nil {
		return nil, t.err
	}
	port := addr.Port()
	b := &binding{t: t, listener: t.machine.Listen(port), bound: addr, arrived: make(chan struct{}, 1), closed: make(chan struct{})}
	if b.listener == nil {
		return nil, fmt.Errorf("this adapter listens on port %d already, and its addresses share one handshake QP: %w", port, sys.EADDRINUSE)
	}
	t.bindings[b.listener] = b
	return b, nil
}

// Answer tells a dialer where to send its request. local is the address that it has asked.
func (b *binding) Answer(q lookup.Question, local netip.Addr) (lookup.Answer, error) {
	t := b.t
	if err := t.failure(); err != nil {
		return lookup.Answer{}, err
	}
	if q.Link != 0 && q.Link != t.link() {
		return lookup.Answer{}, fmt.Errorf("port %d of %s is %v, and the dialer's port is %v",
			t.Port, t.Device.Name(), uverbs.LinkLayer(t.link()), uverbs.LinkLayer(q.Link))
	}
	var peers []uverbs.GID
	for _, gid := range q.GIDs {
		peers = append(peers, gid)
	}
	source, _, err := t.GIDs.Answer(local, uverbs.GID{}, peers)
	if errors.Is(err, uverbs.ErrNoGID) {
		source, err = t.GIDs.Pick(route.Want{Local: local}) // the dialer may have a GID of another family too
	}
	return lookup.Answer{Link: t.link(), GID: source.GID, LID: source.LID, QPN: t.qp.qp.Number(), Port: b.bound.Port()}, err
}

// Addr has the port's GID and LID as they are now. A port that is down has none.
func (b *binding) Addr() net.Addr {
	bound, want := b.bound, route.Want{}
	a := Addr{port: uint32(bound.Port()), qpn: b.t.qp.qp.Number()}
	if !bound.Addr().IsUnspecified() {
		want.Local, a.gid = bound.Addr(), bound.Addr().As16()
	}
	if source, err := b.t.GIDs.Pick(want); err == nil {
		a.gid, a.lid = source.GID, source.LID
	}
	return a
}

// Admit runs under t.mu.
func (t *transport) Admit(c *exchange.Conn) exchange.Owner {
	own := c.Local()
	h := &handshake{t: t, conn: c, remote: t.sender(c.Route(), c.Told()), local: Addr{gid: own.GID, port: own.Port, qpn: own.HandshakeQPN}}
	if t.Records.Add(&h.record, record.AcceptingData, h) != nil {
		return nil
	}
	t.bindings[c.Listener()].signal()
	return h
}

func (b *binding) signal() {
	select {
	case b.arrived <- struct{}{}:
	default:
	}
}

func (b *binding) Next(ctx context.Context) (cm.Handshake, error) {
	for ctx.Err() == nil {
		if c := b.take(); c != nil {
			return c.Owner().(*handshake), nil
		}
		select {
		case <-b.arrived:
		case <-b.closed:
			return nil, record.ErrListenerClosed
		case <-b.t.failed:
			return nil, fmt.Errorf("%w: %w", record.ErrListenerClosed, b.t.failure())
		case <-ctx.Done():
		}
	}
	b.signal() // in case this caller has taken the token
	return nil, ctx.Err()
}

func (b *binding) take() *exchange.Conn {
	b.t.mu.Lock()
	defer b.t.unlock()
	c := b.listener.Take()
	if b.listener.Len() > 0 {
		b.signal() // one token may have stood for several callers
	}
	return c
}

// Close closes the UDP port first, so that a dialer that is refused finds it closed.
func (b *binding) Close() (err error) {
	b.closeOnce.Do(func() {
		if b.server != nil {
			err = b.server.Close()
		}
		b.serving.Wait()
		b.t.mu.Lock()
		defer b.t.unlock()
		b.listener.Close()
		delete(b.t.bindings, b.listener)
		close(b.closed)
	})
	return err
}
