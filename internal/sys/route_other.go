//go:build !linux

package sys

import "net/netip"

// These stand in for route_linux.go.

func FindRoute(Origin, netip.Addr) (Route, bool, error) { return Route{}, false, ErrUnsupported }
func (Origin) Bind(uintptr) error                       { return nil }
func InterfaceMTU(int) int                              { return 0 }
func HasAddress(netip.Addr, int) bool                   { return false }
