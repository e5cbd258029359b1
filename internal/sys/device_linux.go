package sys

import "golang.org/x/sys/unix"

// ENODATA is the kernel's answer for an empty GID entry.
const ENODATA = unix.ENODATA

// Close closes a descriptor.
func Close(fd int) error { return unix.Close(fd) }

// SetNonblock makes a descriptor non-blocking.
func SetNonblock(fd int) error { return unix.SetNonblock(fd, true) }

// Ioctl sends a request whose argument, at address, is pinned. With brief set the
// Go scheduler is not told, which is quicker, but holds up this P and the
// collector until the kernel returns.
func Ioctl(fd int, request uint32, address uint64, brief bool) Errno {
	return call(brief, unix.SYS_IOCTL, uintptr(fd), uintptr(request), uintptr(address))
}

// WritePinned writes length pinned bytes at address. See [Ioctl] for brief.
func WritePinned(fd int, address uint64, length int, brief bool) Errno {
	return call(brief, unix.SYS_WRITE, uintptr(fd), uintptr(address), uintptr(length))
}

func call(brief bool, trap, a1, a2, a3 uintptr) (errno Errno) {
	for {
		if brief {
			_, _, errno = unix.RawSyscall(trap, a1, a2, a3)
		} else {
			_, _, errno = unix.Syscall(trap, a1, a2, a3)
		}
		if errno != EINTR {
			return errno
		}
	}
}

// MapShared maps a part of a device node for reading and writing.
func MapShared(fd int, offset uint64, size int) ([]byte, error) {
	return mmap(fd, offset, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

// mmap makes every mapping of the library.
func mmap(fd int, offset uint64, size, protection, flags int) ([]byte, error) {
	if err := reserveMapping(); err != nil {
		return nil, err
	}
	return unix.Mmap(fd, int64(offset), size, protection, flags)
}

// Unmap removes a whole mapping that this package made.
func Unmap(mapping []byte) {
	if unix.Munmap(mapping) == nil { // it fails only for another slice
		returnMapping()
	}
}

// Yield lets the kernel run another thread on this CPU.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// MemlockLimit returns RLIMIT_MEMLOCK in bytes, and whether it binds this process.
func MemlockLimit() (bytes uint64, binds bool) {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	return limit.Cur, err == nil && limit.Cur != unix.RLIM_INFINITY && !mayLockMemory()
}

// mayLockMemory reports CAP_IPC_LOCK, which counts only in the initial user namespace.
func mayLockMemory() bool {
	const initialUserNamespace = 0xeffffffd // PROC_USER_INIT_INO
	var namespace unix.Stat_t
	if unix.Stat("/proc/self/ns/user", &namespace) == nil && namespace.Ino != initialUserNamespace {
		return false
	}
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}
