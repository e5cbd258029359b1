//go:build !linux

package sys

import "net/netip"

// NextHop knows no routes, and returns to.
func NextHop(_, to netip.Addr, _ int) netip.Addr { return to }

// WatchNeighbors never calls changed.
func WatchNeighbors(func(netip.Addr, bool)) (stop func()) { return func() {} }
