package sys

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Calls that return an address go through package syscall, because package
// unix spends a getsockopt on each to tell TCP from L2TP.

const socketFlags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC

// openSocket makes a socket of addr's family and converts addr for it.
func openSocket(kind int, addr netip.AddrPort) (Socket, syscall.Sockaddr, error) {
	sa, err := socketAddress(addr)
	if err != nil {
		return NoSocket, nil, err
	}
	family := unix.AF_INET6
	if addr.Addr().Is4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, kind|socketFlags, 0)
	return Socket(fd), sa, os.NewSyscallError("socket", err)
}

func socketAddress(addr netip.AddrPort) (syscall.Sockaddr, error) {
	ip, port := addr.Addr(), int(addr.Port())
	if ip.Is4() {
		return &syscall.SockaddrInet4{Addr: ip.As4(), Port: port}, nil
	}
	index, err := InterfaceIndex(ip.Zone())
	return &syscall.SockaddrInet6{Addr: ip.As16(), Port: port, ZoneId: uint32(index)}, err
}

func addrPortOf(sa syscall.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *syscall.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *syscall.SockaddrInet6:
		ip := netip.AddrFrom16(sa.Addr).Unmap().WithZone(InterfaceName(int(sa.ZoneId)))
		return netip.AddrPortFrom(ip, uint16(sa.Port))
	}
	return netip.AddrPort{}
}

// DialTCP starts a connection, and returns the local address that the kernel's
// routing chose for it.
func DialTCP(from Origin, remote netip.AddrPort) (s Socket, local netip.AddrPort, err error) {
	if !remote.IsValid() {
		return NoSocket, local, fmt.Errorf("no IP address to connect to: %w", EINVAL)
	}
	s, sa, err := openSocket(unix.SOCK_STREAM, remote)
	if err != nil {
		return NoSocket, local, err
	}
	if err = from.Bind(uintptr(s)); err != nil {
		s.Close()
		return NoSocket, local, err
	}
	_ = s.set(delayAcks) // the handshake works without
	if err = syscall.Connect(int(s), sa); err == nil || err == EINPROGRESS {
		local, err = s.LocalAddr()
	} else {
		err = os.NewSyscallError("connect", err)
	}
	if err == nil && local == remote {
		// Nobody listens, and the kernel drew that very port as the source.
		err = os.NewSyscallError("connect", ECONNREFUSED)
	}
	if err != nil {
		s.Close()
		return NoSocket, local, err
	}
	return s, local, nil
}

// ListenTCP binds and listens. A zero IP address means every address. Accepted
// sockets inherit keepalive, which saves four system calls on each.
func ListenTCP(addr netip.AddrPort, keepAlive time.Duration) (s Socket, bound netip.AddrPort, err error) {
	if !addr.Addr().IsValid() {
		s, bound, err = ListenTCP(netip.AddrPortFrom(netip.IPv6Unspecified(), addr.Port()), keepAlive)
		if errors.Is(err, EAFNOSUPPORT) || errors.Is(err, EADDRNOTAVAIL) {
			return ListenTCP(netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port()), keepAlive)
		}
		return s, bound, err
	}
	s, sa, err := openSocket(unix.SOCK_STREAM, addr)
	if err != nil {
		return NoSocket, bound, err
	}
	err = errors.Join(s.SetKeepAlive(keepAlive), s.set(socketOption{unix.SOL_SOCKET, unix.SO_REUSEADDR, 1}))
	if err == nil && addr.Addr().Is6() {
		err = s.set(socketOption{unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0})
	}
	if err == nil {
		err = os.NewSyscallError("bind", syscall.Bind(int(s), sa))
	}
	if err == nil {
		// The kernel lowers the backlog to net.core.somaxconn.
		err = os.NewSyscallError("listen", unix.Listen(int(s), math.MaxUint16))
	}
	if err == nil {
		_ = s.set(delayAcks) // after listen, which resets it
		bound, err = s.LocalAddr()
	}
	if err != nil {
		s.Close()
		return NoSocket, bound, err
	}
	return s, bound, nil
}

// Accept takes a connection from the backlog. Its error is a bare Errno.
func (s Socket) Accept() (Socket, netip.AddrPort, error) {
	fd, sa, err := syscall.Accept4(int(s), socketFlags)
	return Socket(fd), addrPortOf(sa), err
}

// LocalAddr returns the socket's address, unmapped and with its zone.
func (s Socket) LocalAddr() (netip.AddrPort, error) {
	sa, err := syscall.Getsockname(int(s))
	return addrPortOf(sa), os.NewSyscallError("getsockname", err)
}

type socketOption struct{ level, name, value int }

// delayAcks lets each message of a handshake carry the acknowledgement of the one
// before, in place of a segment of its own.
var delayAcks = socketOption{unix.IPPROTO_TCP, unix.TCP_QUICKACK, 0}

func (s Socket) set(options ...socketOption) error {
	for _, o := range options {
		if err := unix.SetsockoptInt(int(s), o.level, o.name, o.value); err != nil {
			return os.NewSyscallError("setsockopt", err)
		}
	}
	return nil
}

// SetKeepAlive probes three times in the second half of limit, unless that is
// negative. The user timeout stands in for a probe count, since it also covers a
// last message that is never acknowledged, during which TCP sends no probes.
func (s Socket) SetKeepAlive(limit time.Duration) error {
	if limit < 0 {
		return nil
	}
	const maxSeconds = 32767 // MAX_TCP_KEEPIDLE
	seconds := int(min(max(limit/time.Second, 2), 2*maxSeconds))
	return s.set(
		socketOption{unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, seconds / 2},
		socketOption{unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, max(seconds/6, 1)},
		socketOption{unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, seconds * 1000},
		socketOption{unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1},
	)
}

// SetNoDelay turns Nagle's algorithm off.
func (s Socket) SetNoDelay() error { return s.set(socketOption{unix.IPPROTO_TCP, unix.TCP_NODELAY, 1}) }

// Send writes b whole or fails, and raises no SIGPIPE.
func (s Socket) Send(b []byte) error {
	n, err := unix.SendmsgN(int(s), b, nil, nil, unix.MSG_NOSIGNAL)
	if err == nil && n < len(b) {
		return io.ErrShortWrite
	}
	return err
}

// Read is read(2).
func (s Socket) Read(b []byte) (int, error) { return unix.Read(int(s), b) }

// QuietFor returns how long the peer has sent nothing, including the time that
// the connection spent in the backlog. It is zero if the kernel does not say.
func (s Socket) QuietFor() time.Duration {
	info, err := unix.GetsockoptTCPInfo(int(s), unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return 0
	}
	return time.Duration(info.Last_data_recv) * time.Millisecond
}

// Shutdown ends the socket for every process that shares it.
func (s Socket) Shutdown() { _ = unix.Shutdown(int(s), unix.SHUT_RDWR) }

// Close frees the descriptor, which is gone whatever close(2) says.
func (s Socket) Close() { _ = unix.Close(int(s)) }
