//go:build !linux

package sys

import "math"

// PhysicalMemory cannot tell, and so returns the largest number.
func PhysicalMemory() uint64 { return math.MaxUint64 }
