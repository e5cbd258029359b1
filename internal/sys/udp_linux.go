package sys

import (
	"encoding/binary"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// DestinationSize is the room that a datagram's control data needs.
const DestinationSize = 64

// ReportDestinations is a net.ListenConfig's Control that has a UDP socket tell
// the address that each datagram came to. An IPv6 socket tells of IPv4 too.
func ReportDestinations(network, _ string, c syscall.RawConn) (err error) {
	level, option := unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO
	if network == "udp4" {
		level, option = unix.IPPROTO_IP, unix.IP_PKTINFO
	}
	if controlErr := c.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, 1) }); controlErr != nil {
		return controlErr
	}
	return os.NewSyscallError("setsockopt", err)
}

// ReplyFrom returns the address that a datagram came to, and the control data that
// sends from that address. The route chooses the interface, unless it is link-local.
func ReplyFrom(control []byte) (local netip.Addr, reply []byte) {
	if len(control) < unix.SizeofCmsghdr {
		return local, nil
	}
	header, data, _, err := unix.ParseOneSocketControlMessage(control)
	switch {
	case err != nil:
	case header.Level == unix.IPPROTO_IP && len(data) >= unix.SizeofInet4Pktinfo:
		info := unix.Inet4Pktinfo{Spec_dst: [4]byte(data[4:])}
		return netip.AddrFrom4(info.Spec_dst), unix.PktInfo4(&info)
	case header.Level == unix.IPPROTO_IPV6 && len(data) >= unix.SizeofInet6Pktinfo:
		info := unix.Inet6Pktinfo{Addr: [16]byte(data)}
		if local = netip.AddrFrom16(info.Addr).Unmap(); local.Is6() && local.IsLinkLocalUnicast() {
			info.Ifindex = binary.NativeEndian.Uint32(data[16:])
			local = local.WithZone(strconv.Itoa(int(info.Ifindex)))
		}
		return local, unix.PktInfo6(&info)
	}
	return local, nil
}

// SendOrLose sends a datagram if the socket has room for it now. Datagrams for a
// neighbour that does not answer fill the send buffer, and waiting would let one
// such peer stall a server.
func SendOrLose(conn *net.UDPConn, b, control []byte, to netip.AddrPort) {
	var address unix.Sockaddr
	if ip := to.Addr(); ip.Is4() {
		address = &unix.SockaddrInet4{Addr: ip.As4(), Port: int(to.Port())}
	} else {
		address = &unix.SockaddrInet6{Addr: ip.As16(), Port: int(to.Port())} // control has the interface
	}
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.Sendmsg(int(fd), b, control, address, unix.MSG_DONTWAIT) })
	}
}

// EmptySocket returns a socket that has neither a name nor a peer, so that no byte can
// enter or leave it: every read gives EAGAIN, and every write ENOTCONN.
func EmptySocket() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	return os.NewFile(uintptr(fd), "empty socket"), nil
}
