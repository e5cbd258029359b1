package cr

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi/sockcall"
	"github.com/purerdma/purerdma/internal/zone"
)

// Calls that return an address go through package syscall, because package
// unix spends a getsockopt on each to tell TCP from L2TP.

const (
	noSocket    = -1
	socketFlags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC
)

// openSocket makes a TCP socket of addr's family and converts addr for it.
func openSocket(addr netip.AddrPort) (int, syscall.Sockaddr, error) {
	ip, port := addr.Addr(), int(addr.Port())
	family := unix.AF_INET6
	if ip.Is4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|socketFlags, unix.IPPROTO_TCP)
	if err != nil {
		return noSocket, nil, os.NewSyscallError("socket", err)
	}
	if ip.Is4() {
		return fd, &syscall.SockaddrInet4{Addr: ip.As4(), Port: port}, nil
	}
	index, err := zone.IndexBy(fd, ip.Zone())
	if err != nil {
		_ = unix.Close(fd)
		return noSocket, nil, err
	}
	return fd, &syscall.SockaddrInet6{Addr: ip.As16(), Port: port, ZoneId: uint32(index)}, nil
}

// dialSocket starts a connection, and returns the local address that the
// kernel's routing chose for it.
func dialSocket(remote netip.AddrPort) (fd int, local netip.AddrPort, err error) {
	if !remote.IsValid() {
		return noSocket, local, fmt.Errorf("no IP address to connect to: %w", unix.EINVAL)
	}
	fd, sa, err := openSocket(remote)
	if err != nil {
		return noSocket, local, err
	}
	_ = setOptions(fd, delayAcks) // the handshake works without
	if err = sockcall.Connect(fd, sa); err == nil || err == unix.EINPROGRESS {
		local, err = localAddr(fd)
	} else {
		err = os.NewSyscallError("connect", err)
	}
	if err == nil && local == remote {
		// Nobody listens, and the kernel drew that very port as the source.
		err = os.NewSyscallError("connect", unix.ECONNREFUSED)
	}
	if err != nil {
		_ = unix.Close(fd)
		return noSocket, local, err
	}
	return fd, local, nil
}

// listenSocket binds and listens. Accepted sockets inherit keepalive from it,
// which saves four system calls on each.
func listenSocket(addr netip.AddrPort, keepAlive time.Duration) (_ int, bound netip.AddrPort, err error) {
	if !addr.Addr().IsValid() {
		fd, bound, err := listenSocket(netip.AddrPortFrom(netip.IPv6Unspecified(), addr.Port()), keepAlive)
		if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EADDRNOTAVAIL) {
			return listenSocket(netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port()), keepAlive)
		}
		return fd, bound, err
	}
	fd, sa, err := openSocket(addr)
	if err != nil {
		return noSocket, bound, err
	}
	defer func() {
		if err != nil {
			_ = unix.Close(fd)
		}
	}()
	options := append(keepAliveOptions(keepAlive), option{unix.SOL_SOCKET, unix.SO_REUSEADDR, 1})
	if addr.Addr().Is6() {
		options = append(options, option{unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0})
	}
	if err := setOptions(fd, options...); err != nil {
		return noSocket, bound, err
	}
	if err := syscall.Bind(fd, sa); err != nil {
		return noSocket, bound, os.NewSyscallError("bind", err)
	}
	// The kernel lowers the backlog to net.core.somaxconn.
	if err := unix.Listen(fd, math.MaxUint16); err != nil {
		return noSocket, bound, os.NewSyscallError("listen", err)
	}
	_ = setOptions(fd, delayAcks) // after listen, which resets it
	bound, err = localAddr(fd)
	return fd, bound, err
}

type option struct{ level, name, value int }

// delayAcks lets each message of a handshake carry the acknowledgement of the one
// before, in place of a segment of its own.
var delayAcks = option{unix.IPPROTO_TCP, unix.TCP_QUICKACK, 0}

func setOptions(fd int, options ...option) error {
	for _, o := range options {
		if err := sockcall.SetOption(fd, o.level, o.name, o.value); err != nil {
			return os.NewSyscallError("setsockopt", err)
		}
	}
	return nil
}

// keepAliveOptions probes three times in the second half of limit. The user
// timeout stands in for a probe count, since it also covers a last message
// that is never acknowledged, during which TCP sends no probes.
func keepAliveOptions(limit time.Duration) []option {
	if limit < 0 {
		return nil
	}
	const maxSeconds = 32767 // MAX_TCP_KEEPIDLE
	seconds := int(min(max(limit/time.Second, 2), 2*maxSeconds))
	return []option{
		{unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, seconds / 2},
		{unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, max(seconds/6, 1)},
		{unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, seconds * 1000},
		{unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1},
	}
}

// send writes a message whole, as uDAPL needs. All that a record ever sends
// fits the smallest socket buffer, so EAGAIN means that TCP is still
// connecting.
func send(fd int, b []byte) error {
	n, err := sockcall.Send(fd, b)
	if err == nil && n < len(b) {
		return io.ErrShortWrite
	}
	return err
}

// discardInput empties the receive queue. Closing a socket with unread input
// sends a reset and abandons whatever the peer has not yet acknowledged.
func discardInput(fd int) {
	var buf [4096]byte
	for range 64 { // a peer that keeps sending must not hold the poller
		if n, _ := unix.Read(fd, buf[:]); n < len(buf) {
			return
		}
	}
}

// quietFor returns how long the peer has sent nothing, including the time that
// the connection spent in the backlog. It is zero if the kernel does not say.
func quietFor(fd int) time.Duration {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return 0
	}
	return time.Duration(info.Last_data_recv) * time.Millisecond
}

func localAddr(fd int) (netip.AddrPort, error) {
	sa, err := syscall.Getsockname(fd)
	if err != nil {
		return netip.AddrPort{}, os.NewSyscallError("getsockname", err)
	}
	return addrPortOf(fd, sa), nil
}

func addrPortOf(fd int, sa syscall.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *syscall.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *syscall.SockaddrInet6:
		ip := netip.AddrFrom16(sa.Addr).Unmap().WithZone(zoneName(fd, sa.ZoneId))
		return netip.AddrPortFrom(ip, uint16(sa.Port))
	}
	return netip.AddrPort{}
}

func unmapped(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

func zoneName(fd int, index uint32) string {
	if index == 0 {
		return ""
	}
	var ifr unix.Ifreq
	ifr.SetUint32(index)
	if err := unix.IoctlIfreq(fd, unix.SIOCGIFNAME, &ifr); err != nil {
		return strconv.FormatUint(uint64(index), 10)
	}
	return ifr.Name()
}
