package cma

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// sockaddr encodes addr for the kernel.
func sockaddr(addr netip.AddrPort) (abi.Sockaddr, error) {
	index, err := sys.InterfaceIndex(addr.Addr().Zone())
	return abi.NewSockaddr(addr, uint32(index)), err
}

// gidSockaddr returns the address that a RoCE GID of ours stands for.
func gidSockaddr(entry uverbs.GIDEntry) abi.Sockaddr {
	return abi.NewSockaddr(netip.AddrPortFrom(entry.GID.Addr(), 0), uint32(entry.Ifindex))
}

func tcpAddr(s abi.Sockaddr) *net.TCPAddr {
	addr := net.TCPAddrFromAddrPort(s.AddrPort())
	if addr.IP.To4() == nil && addr.IP.IsLinkLocalUnicast() {
		addr.Zone = sys.InterfaceName(int(s.Scope))
	}
	return addr
}

// carries reports whether the kernel has bound a cm_id to the adapter's port. The
// functions of one NIC can share a GUID, and then only the index tells them apart.
func (t *transport) carries(ends *abi.CMEnds) bool {
	index := verbs.DeviceOf(t.Device).Index
	return binary.BigEndian.Uint64(ends.NodeGUID[:]) == t.Device.Attr().NodeGUID && int(ends.Port) == t.Port &&
		(index < 0 || ends.DeviceIndex == abi.NoDeviceIndex || int64(ends.DeviceIndex) == int64(index))
}

// where names the adapter's port.
func (t *transport) where() string { return fmt.Sprintf("port %d of %s", t.Port, t.Device.Name()) }

// ownAddress returns the address of the default GID, or on InfiniBand an IPoIB address.
func (t *transport) ownAddress() (abi.Sockaddr, error) {
	own, err := t.GIDs.Pick(route.Want{})
	if err == nil && own.Type == uverbs.GIDTypeIB {
		ip, err := t.GIDs.IPoIBAddress(own.GID)
		if err != nil {
			return abi.Sockaddr{}, err
		}
		return sockaddr(netip.AddrPortFrom(ip, 0))
	}
	if err == nil && !route.Owned(own.GIDEntry) {
		err = cmp.Or(t.GIDs.CheckPort(), t.otherNamespace(own.GID))
	}
	return gidSockaddr(own.GIDEntry), err
}

// chooseEnds returns what to resolve. A zero from leaves the choice to the kernel.
// routed is the source that the routing table prefers, if from overrides it.
func (t *transport) chooseEnds(addr netip.AddrPort) (from, to abi.Sockaddr, routed netip.Addr, err error) {
	ip := addr.Addr()
	if ip.IsLoopback() { // RoCE has no loopback interface, but a port can reach its own address
		from, err = t.ownAddress()
		return from, from.WithPort(addr.Port()), routed, err
	}
	if to, err = sockaddr(addr); err != nil {
		return from, to, routed, err
	}
	preferred, _ := sys.RouteSource(netip.Addr{}, addr) // without a route, the kernel will say so
	source, err := t.GIDs.Pick(route.Want{Local: preferred, Peer: ip.As16()})
	switch own := source.GID.Addr(); {
	case source.Type == uverbs.GIDTypeIB && err == nil: // IPoIB's addresses are not GIDs
	case t.GIDs.Index != nil:
		return gidSockaddr(source.GIDEntry), to, routed, err
	case err != nil || own == preferred.WithZone("") || preferred == ip:
	default:
		// The main route leaves by another interface. Ours may lead there too, as when
		// both are on one network, by a rule on its source address, or in its VRF.
		ours := gidSockaddr(source.GIDEntry)
		if _, err := sys.RouteSource(tcpAddr(ours).AddrPort().Addr().Unmap(), addr); err == nil || source.IsRouted() {
			from, routed = ours, preferred
		}
	}
	return from, to, routed, nil
}

// checkEthernet returns an error for a device on an interface such as lo or tun, where rdma_cm finds no GID.
func (t *transport) checkEthernet() error {
	own, err := t.GIDs.Pick(route.Want{})
	if err != nil || !route.Owned(own.GIDEntry) {
		return nil
	}
	if link, err := net.InterfaceByIndex(own.Ifindex); err == nil && len(link.HardwareAddr) == 0 {
		return fmt.Errorf("rdma_cm needs an Ethernet interface, and %s is on %s; use scm or ucm: %w", t.where(), link.Name, errors.ErrUnsupported)
	}
	return nil
}

func (t *transport) otherNamespace(gid uverbs.GID) error {
	return fmt.Errorf("%s has the GID %v, but this network namespace lacks that address, which rdma_cm needs; "+
		"use the host's network (`--network host`), or scm: %w", t.where(), gid, sys.EADDRNOTAVAIL)
}
