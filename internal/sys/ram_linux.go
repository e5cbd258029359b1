package sys

import (
	"math"

	"golang.org/x/sys/unix"
)

// PhysicalMemory returns the host's memory in bytes, or the largest number where it cannot tell.
func PhysicalMemory() uint64 {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil {
		return math.MaxUint64
	}
	return uint64(info.Totalram) * uint64(info.Unit) //nolint:unconvert // it has 32 bits on some architectures
}
