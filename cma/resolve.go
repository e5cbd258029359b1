package cma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/route"
	"github.com/purerdma/purerdma/uverbs"
)

// resolveTimeout bounds the search for a neighbour, and for a path. The kernel
// sits all of it out even though its three ARP requests fail in 3 s.
const resolveTimeout = 5 * time.Second

// call is a dialer's handshake with one address.
type call struct {
	*id
	route    abi.CMRoute
	deadline time.Time
}

// resolve returns a call that has a path to addr from the adapter's port.
func (a *Adapter) resolve(ctx context.Context, space abi.PortSpace, addr netip.AddrPort) (*call, error) {
	deadline := time.Now().Add(a.cfg.HandshakeTimeout)
	from, to, err := a.ends(addr)
	if err != nil {
		return nil, err
	}
	c, err := a.resolveFrom(ctx, space, from, to, deadline)
	if err != nil {
		return nil, a.explainResolve(err)
	}
	if a.carries(&c.route) {
		return c, nil
	}

	// The routing table prefers another device. Ours may lead there too, as when
	// both are on one network, unless the address is that device's own.
	preferred := c.route.Local.AddrPort().Addr()
	elsewhere := fmt.Errorf("the route leaves from %v, which is not on %s (OpenFor finds its device)", preferred, a.where())
	c.destroy(nil)
	source, err := a.base.GIDs.Pick(route.Want{Peer: addr.Addr().As16()})
	if err != nil || preferred == addr.Addr().WithZone("") {
		return nil, fmt.Errorf("%w: %w", elsewhere, unix.ENETUNREACH)
	}
	if c, err = a.resolveFrom(ctx, space, gidSockaddr(source, 0), to, deadline); err != nil {
		return nil, fmt.Errorf("%w, and from %v: %w", elsewhere, source.GID, err)
	}
	if !a.carries(&c.route) {
		c.destroy(elsewhere)
		return nil, fmt.Errorf("%w: %w", elsewhere, unix.ENETUNREACH)
	}
	return c, nil
}

// ends returns what to resolve. A zero from leaves the choice to the kernel.
func (a *Adapter) ends(addr netip.AddrPort) (from, to abi.Sockaddr, err error) {
	// RoCE has no loopback interface, but a port can reach its own address.
	if addr.Addr().IsLoopback() {
		own, err := a.base.GIDs.Pick(route.Want{})
		if err == nil && !route.Owned(own) {
			err = cmp.Or(a.base.GIDs.CheckPort(), a.otherNamespace(own.GID))
		}
		return gidSockaddr(own, 0), gidSockaddr(own, addr.Port()), err
	}
	if a.base.GIDs.Index != nil {
		source, err := a.base.GIDs.Pick(route.Want{Peer: addr.Addr().As16()})
		if err != nil {
			return from, to, err
		}
		from = gidSockaddr(source, 0)
	}
	to, err = sockaddr(addr)
	return from, to, err
}

func (a *Adapter) resolveFrom(ctx context.Context, space abi.PortSpace, from, to abi.Sockaddr, deadline time.Time) (_ *call, err error) {
	c := &call{deadline: deadline}
	if c.id, err = a.channel.newID(space, cr.StateConnPending); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			c.destroy(err)
		}
	}()
	if err := c.do(func(cm *abi.CM, h abi.CMID) error { return cm.ResolveAddr(h, from, to, resolveTimeout) }); err != nil {
		return nil, addressError(err)
	}
	if _, err := c.expect(ctx, abi.CMRouteResolved, "the neighbour"); err != nil {
		return nil, err
	}
	if c.route, err = c.id.route(); err != nil {
		return nil, err
	}
	return c, nil
}

// explainResolve blames a port that is down, which has lost its routes too.
func (a *Adapter) explainResolve(err error) error {
	if _, fromKernel := errors.AsType[unix.Errno](err); fromKernel {
		if port, portErr := a.base.Device.Port(a.base.Port); portErr == nil && port.State != uverbs.PortActive {
			return fmt.Errorf("%w: %w (%s)", err, uverbs.ErrPortDown, a.where())
		}
	}
	return err
}

// expect waits for the next event, which must be of the wanted type.
func (c *call) expect(ctx context.Context, want abi.CMEventType, awaited string) (*abi.CMEvent, error) {
	event, err := c.next(ctx, c.deadline, awaited)
	if err == nil && event.Type != want {
		return nil, eventError(event)
	}
	return event, err
}
