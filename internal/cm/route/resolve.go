// Package route leads from what a user types to what the device needs: from a
// host:port to addresses, from an address to a device, and to a source GID.
package route

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/purerdma/purerdma/internal/sys"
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
	// Multicast DNS gives a name its link-local addresses beside the others.
	first := addrs[0].Addr()
	if addrs = slices.DeleteFunc(addrs, lacksZone); len(addrs) == 0 {
		return nil, fmt.Errorf("the link-local address %v needs its interface, as in [%[1]v%%eth0]:%d: %w",
			first, port, os.ErrInvalid)
	}
	slices.SortStableFunc(addrs, func(a, b netip.AddrPort) int { return a.Addr().BitLen() - b.Addr().BitLen() })
	return addrs, nil
}

func lacksZone(addr netip.AddrPort) bool {
	ip := addr.Addr()
	return ip.Is6() && ip.IsLinkLocalUnicast() && ip.Zone() == ""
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
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil && ctx.Err() == nil {
		// Without the file, package net asks this host and blames it for not answering.
		if _, statErr := os.Stat("/etc/resolv.conf"); errors.Is(statErr, fs.ErrNotExist) {
			err = fmt.Errorf("%w; there is no /etc/resolv.conf, so provide that or /etc/hosts, or use an IP address", err)
		}
	}
	return ips, err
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
		}
	}
	return addrs, err
}

// sourceOf returns the local address that the route to addr leaves from.
func sourceOf(addr netip.AddrPort) (netip.Addr, error) {
	source, err := sys.RouteSource(netip.Addr{}, addr)
	if err != nil {
		err = fmt.Errorf("find the route to %v: %w", addr.Addr(), ExplainSocket(addr, err))
	}
	return source, err
}

// ExplainSocket adds the cause to a failure to bind or connect to addr, where
// the errno leaves it open. Any other error, and nil, passes through.
func ExplainSocket(addr netip.AddrPort, err error) error {
	call, ok := errors.AsType[*os.SyscallError](err)
	switch {
	case !ok:
		return err
	case addr.Addr() == loopbacks[0] && (call.Err == sys.ENETUNREACH || call.Syscall == "bind" && call.Err == sys.EADDRNOTAVAIL):
		return fmt.Errorf("%w; this network namespace's loopback interface is down: run `ip link set lo up` in it", err)
	case call.Syscall == "bind" && call.Err == sys.EADDRNOTAVAIL:
		return fmt.Errorf("%w; no interface of this network namespace has the address %v", err, addr.Addr())
	}
	return err
}
