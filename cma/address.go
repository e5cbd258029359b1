package cma

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/uverbs"
)

// sockaddr encodes addr for the kernel.
func sockaddr(addr netip.AddrPort) (abi.Sockaddr, error) {
	zone := addr.Addr().Zone()
	index, err := strconv.ParseUint(zone, 10, 32)
	if zone != "" && err != nil {
		link, err := net.InterfaceByName(zone)
		if err != nil {
			return abi.Sockaddr{}, fmt.Errorf("the zone of %v: %w", addr.Addr(), err)
		}
		index = uint64(link.Index)
	}
	return abi.NewSockaddr(addr, uint32(index)), nil
}

// gidSockaddr returns the address that a GID of ours stands for.
func gidSockaddr(entry uverbs.GIDEntry, port uint16) abi.Sockaddr {
	return abi.NewSockaddr(netip.AddrPortFrom(entry.GID.Addr(), port), uint32(entry.Ifindex))
}

// addresses returns both ends of a cm_id.
func (a *Adapter) addresses(r *abi.CMEnds) (local, remote *net.TCPAddr) {
	// The kernel leaves the scope out of one, and for a wildcard listener of both.
	scope := max(r.Local.Scope, r.Remote.Scope)
	if ip := r.Local.AddrPort().Addr(); scope == 0 && ip.IsLinkLocalUnicast() {
		entry, _ := a.base.GIDs.Pick(route.Want{Local: ip}) // without it there is no zone
		scope = uint32(entry.Ifindex)
	}
	return tcpAddr(r.Local, scope), tcpAddr(r.Remote, scope)
}

func tcpAddr(s abi.Sockaddr, scope uint32) *net.TCPAddr {
	addr := net.TCPAddrFromAddrPort(s.AddrPort())
	if scope != 0 && addr.IP.To4() == nil && addr.IP.IsLinkLocalUnicast() {
		addr.Zone = strconv.Itoa(int(scope))
		if link, err := net.InterfaceByIndex(int(scope)); err == nil {
			addr.Zone = link.Name
		}
	}
	return addr
}
