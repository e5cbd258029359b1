package cma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/uverbs"
)

// reach returns a call to addr that has left by the adapter's port and has its reply.
func (a *Adapter) reach(ctx context.Context, try attempt, addr netip.AddrPort) (c *call, err error) {
	if try.from, try.to, err = a.ends(addr); err != nil {
		return nil, err
	}
	if c, err = a.place(ctx, &try); err == nil {
		return c, nil
	}
	preferred, strayed := errors.AsType[strayError](err)
	if !strayed {
		return nil, err
	}

	// The routing table prefers another device. Ours may lead there too, as when
	// both are on one network, unless the address is that device's own.
	elsewhere := fmt.Errorf("%w, which is not on %s (OpenFor finds its device)", err, a.where())
	source, err := a.base.GIDs.Pick(route.Want{Peer: addr.Addr().As16()})
	if err != nil || preferred.from == addr.Addr().WithZone("") {
		return nil, fmt.Errorf("%w: %w", elsewhere, unix.ENETUNREACH)
	}
	try.from, try.last = gidSockaddr(source.GIDEntry, 0), true
	c, err = a.place(ctx, &try)
	switch _, strayed = errors.AsType[strayError](err); {
	case err == nil:
		return c, nil
	case strayed:
		err = fmt.Errorf("%w: %w", elsewhere, unix.ENETUNREACH)
	case c != nil && !c.sent.Load():
		err = fmt.Errorf("%w, and from %v: %w", elsewhere, source.GID, err)
	}
	return nil, err
}

// ends returns what to resolve. A zero from leaves the choice to the kernel.
func (a *Adapter) ends(addr netip.AddrPort) (from, to abi.Sockaddr, err error) {
	// RoCE has no loopback interface, but a port can reach its own address.
	if addr.Addr().IsLoopback() {
		own, err := a.base.GIDs.Pick(route.Want{})
		if err == nil && !route.Owned(own.GIDEntry) {
			err = cmp.Or(a.base.GIDs.CheckPort(), a.otherNamespace(own.GID))
		}
		return gidSockaddr(own.GIDEntry, 0), gidSockaddr(own.GIDEntry, addr.Port()), err
	}
	if a.base.GIDs.Index != nil {
		source, err := a.base.GIDs.Pick(route.Want{Peer: addr.Addr().As16()})
		if err != nil {
			return from, to, err
		}
		from = gidSockaddr(source.GIDEntry, 0)
	}
	to, err = sockaddr(addr)
	return from, to, err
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
