package cma

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/uverbs"
)

// bindPair binds a cm_id of each port space to one port number.
func (a *Adapter) bindPair(addr netip.AddrPort) (rc, ud *id, bound abi.Sockaddr, err error) {
	// The kernel would take it for the wildcard, and open the port to the network.
	if addr.Addr().IsLoopback() {
		return nil, nil, bound, fmt.Errorf("rdma_cm cannot listen on loopback alone; give an address of %s, or no host: %w",
			a.where(), os.ErrInvalid)
	}
	if !addr.Addr().IsValid() {
		addr = netip.AddrPortFrom(netip.IPv6Unspecified(), addr.Port())
	}
	wanted, err := sockaddr(addr)
	if err != nil {
		return nil, nil, bound, err
	}
	// A port that is free in one space may be taken in the other.
	const attempts = 16
	for range attempts {
		if rc, bound, err = a.bind(abi.PortSpaceTCP, wanted); err != nil {
			break
		}
		if ud, _, err = a.bind(abi.PortSpaceUDP, bound); err == nil {
			return rc, ud, bound, nil
		}
		if rc.destroy(nil); addr.Port() != 0 || !errors.Is(err, unix.EADDRINUSE) {
			break
		}
	}
	return nil, nil, bound, err
}

func (a *Adapter) bind(space abi.PortSpace, addr abi.Sockaddr) (*id, abi.Sockaddr, error) {
	c, err := a.channel.newID(space, uncounted)
	if err != nil {
		return nil, addr, err
	}
	ip := addr.AddrPort().Addr()
	var route abi.CMEnds
	err = c.do(func(cm *abi.CM, h abi.CMID) (err error) {
		if ip == netip.IPv6Unspecified() {
			if err := cm.AllowBothFamilies(h); err != nil {
				return err
			}
		}
		if err := cm.Bind(h, addr); err != nil {
			return a.explainBind(addr.AddrPort(), err)
		}
		route, err = cm.QueryRoute(h)
		return err
	})
	if err == nil && !ip.IsUnspecified() && !a.carries(&route) {
		err = a.notOurs(ip)
	}
	if err != nil {
		c.destroy(nil)
		return nil, addr, err
	}
	return c, route.Local, nil
}

func (a *Adapter) explainBind(addr netip.AddrPort, err error) error {
	ip := addr.Addr()
	switch {
	case errors.Is(err, unix.EACCES) && addr.Port() != 0 && addr.Port() < 1024:
		return fmt.Errorf("%w: a port below 1024 needs CAP_NET_BIND_SERVICE", unix.EACCES)
	case err != unix.EADDRNOTAVAIL && err != unix.ENODEV:
		return err
	}
	// The kernel says "not available" also when a wildcard is in the way.
	entries, _ := a.base.Device.GIDs(a.base.Port) // without them, no address is ours
	i := slices.IndexFunc(entries, func(e uverbs.GIDEntry) bool { return e.GID == ip.As16() })
	if i >= 0 && !route.Owned(entries[i]) {
		return a.otherNamespace(entries[i].GID)
	}
	if (ip.IsUnspecified() || i >= 0) && err == unix.EADDRNOTAVAIL {
		return unix.EADDRINUSE
	}
	return a.notOurs(ip)
}

func (a *Adapter) otherNamespace(gid uverbs.GID) error {
	return fmt.Errorf("%s has the GID %v, but this network namespace lacks that address, which rdma_cm needs; "+
		"use the host's network (`--network host`), or scm: %w", a.where(), gid, unix.EADDRNOTAVAIL)
}

func (a *Adapter) notOurs(ip netip.Addr) error {
	return fmt.Errorf("%v is not an address of %s: %w", ip, a.where(), unix.EADDRNOTAVAIL)
}
