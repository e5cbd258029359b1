//go:build !linux

package sys

import "net/netip"

// These stand in for route_linux.go.

func RouteThrough(int, netip.Addr, netip.Addr) (Route, bool, error) {
	return Route{}, false, ErrUnsupported
}
func InterfaceMTU(int) int            { return 0 }
func HasAddress(netip.Addr, int) bool { return false }
