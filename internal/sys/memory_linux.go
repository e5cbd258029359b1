package sys

import (
	"math"

	"golang.org/x/sys/unix"
)

// MapForDevice maps zeroed private memory for the kernel to pin. A forked child
// does not get it: on kernels before 5.12 a write after the fork would move the
// parent to a copy, and leave the device with the old page.
func MapForDevice(size int) ([]byte, error) {
	b, err := mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	err = unix.Madvise(b, unix.MADV_DONTFORK)
	if err != nil {
		Unmap(b)
		return nil, err
	}
	return b, nil
}

// MapRegisters maps a device's registers, which are only to be written.
func MapRegisters(fd int, offset uint64, size int) ([]byte, error) {
	return mmap(fd, offset, size, unix.PROT_WRITE, unix.MAP_SHARED)
}

// PhysicalMemory returns the host's memory in bytes, or the largest number where it cannot tell.
func PhysicalMemory() uint64 {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil {
		return math.MaxUint64
	}
	return uint64(info.Totalram) * uint64(info.Unit) //nolint:unconvert // it has 32 bits on some architectures
}
