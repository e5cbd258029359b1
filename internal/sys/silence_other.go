//go:build !linux

package sys

import "net/netip"

// NeighborIsSilent knows no neighbours.
func NeighborIsSilent(netip.Addr, int) bool { return false }
