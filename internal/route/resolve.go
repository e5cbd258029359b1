// Package route leads from what a user types to what the device needs: from a
// host:port to addresses, from an address to a device, and to a source GID.
package route

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
)

var loopbacks = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}

// Resolve returns the addresses of a host:port, at least one, IPv4 first. An
// empty host gives one with the zero IP address.
func Resolve(ctx context.Context, address string) ([]netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, fmt.Errorf("%w; write host:port, or [v6]:port", err)
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return nil, err
	}
	ips, err := resolveHost(ctx, host)
	if err != nil {
		return nil, err
	}
	addrs := make([]netip.AddrPort, len(ips))
	for i, ip := range ips {
		addrs[i] = netip.AddrPortFrom(ip.Unmap(), uint16(port))
	}
	slices.SortStableFunc(addrs, func(a, b netip.AddrPort) int { return a.Addr().BitLen() - b.Addr().BitLen() })
	return addrs, nil
}

func resolveHost(ctx context.Context, host string) ([]netip.Addr, error) {
	if host == "" {
		return []netip.Addr{{}}, nil
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{ip}, nil
	}
	// A minimal host has no /etc/hosts, and no name server to ask.
	if strings.EqualFold(strings.TrimSuffix(host, "."), "localhost") {
		return loopbacks, nil
	}
	return net.DefaultResolver.LookupNetIP(ctx, "ip", host)
}

// ResolveDial is Resolve for a dialer, to whom an empty or unspecified host
// means this one.
func ResolveDial(ctx context.Context, address string) ([]netip.AddrPort, error) {
	addrs, err := Resolve(ctx, address)
	for i, a := range addrs {
		switch ip := a.Addr(); {
		case ip == netip.IPv6Unspecified():
			addrs[i] = netip.AddrPortFrom(loopbacks[1], a.Port())
		case !ip.IsValid() || ip.IsUnspecified():
			addrs[i] = netip.AddrPortFrom(loopbacks[0], a.Port())
		case ip.Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == "":
			return nil, fmt.Errorf("the link-local address %v needs its interface, as in [%v%%eth0]:%d", ip, ip, a.Port())
		}
	}
	return addrs, err
}

// Source returns the local address that the route to addr leaves from.
// Connecting a UDP socket sends nothing, and works where netlink is refused.
func Source(addr netip.AddrPort) (netip.Addr, error) {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr.Addr(), max(addr.Port(), 1))))
	if err != nil {
		return netip.Addr{}, fmt.Errorf("find the route to %v: %w", addr.Addr(), err)
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), nil
}
