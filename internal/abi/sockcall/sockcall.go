// Package sockcall makes calls on non-blocking sockets without telling the Go
// scheduler.
//
// None of them can wait. But on loopback one can take long enough for the
// runtime to hand its P to another thread, and with many handshakes at once
// those hand-offs cost more than the calls.
package sockcall

import (
	"math/bits"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

func result(r uintptr, errno unix.Errno) (int, error) {
	if errno != 0 {
		return -1, errno
	}
	return int(r), nil
}

// swapPort converts to and from network order on a little-endian machine.
func swapPort(port uint16) uint16 { return bits.ReverseBytes16(port) }

// Connect starts a connection to an IPv4 or IPv6 address.
func Connect(fd int, to syscall.Sockaddr) error {
	var raw unix.RawSockaddrInet6
	size := unix.SizeofSockaddrInet6
	switch to := to.(type) {
	case *syscall.SockaddrInet4:
		*(*unix.RawSockaddrInet4)(unsafe.Pointer(&raw)) = unix.RawSockaddrInet4{
			Family: unix.AF_INET, Port: swapPort(uint16(to.Port)), Addr: to.Addr,
		}
		size = unix.SizeofSockaddrInet4
	case *syscall.SockaddrInet6:
		raw = unix.RawSockaddrInet6{Family: unix.AF_INET6, Port: swapPort(uint16(to.Port)), Addr: to.Addr, Scope_id: to.ZoneId}
	}
	r, _, errno := unix.RawSyscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&raw)), uintptr(size))
	_, err := result(r, errno)
	return err
}

// Accept is accept4(2) on an IPv4 or IPv6 socket.
func Accept(fd, flags int) (int, syscall.Sockaddr, error) {
	var raw unix.RawSockaddrInet6
	size := uint32(unix.SizeofSockaddrInet6)
	r, _, errno := unix.RawSyscall6(unix.SYS_ACCEPT4, uintptr(fd), uintptr(unsafe.Pointer(&raw)),
		uintptr(unsafe.Pointer(&size)), uintptr(flags), 0, 0)
	if errno != 0 {
		return -1, nil, errno
	}
	port := int(swapPort(raw.Port))
	if raw.Family == unix.AF_INET {
		return int(r), &syscall.SockaddrInet4{Port: port, Addr: (*unix.RawSockaddrInet4)(unsafe.Pointer(&raw)).Addr}, nil
	}
	return int(r), &syscall.SockaddrInet6{Port: port, Addr: raw.Addr, ZoneId: raw.Scope_id}, nil
}

// Send is send(2) that raises no SIGPIPE.
func Send(fd int, b []byte) (int, error) {
	r, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(b))),
		uintptr(len(b)), unix.MSG_NOSIGNAL, 0, 0)
	return result(r, errno)
}

// Read is read(2).
func Read(fd int, b []byte) (int, error) {
	r, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b)))
	return result(r, errno)
}

// SetOption is setsockopt(2) for an integer.
func SetOption(fd, level, name, value int) error {
	v := int32(value)
	r, _, errno := unix.RawSyscall6(unix.SYS_SETSOCKOPT, uintptr(fd), uintptr(level), uintptr(name),
		uintptr(unsafe.Pointer(&v)), unsafe.Sizeof(v), 0)
	_, err := result(r, errno)
	return err
}

// Ready returns the events that an epoll descriptor has now.
func Ready(epfd int, events []unix.EpollEvent) (int, error) {
	r, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epfd), uintptr(unsafe.Pointer(unsafe.SliceData(events))),
		uintptr(len(events)), 0, 0, 0)
	return result(r, errno)
}
