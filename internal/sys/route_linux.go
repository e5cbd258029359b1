package sys

import (
	"errors"
	"net/netip"
	"os"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

func askRoute(from Origin, to netip.Addr, flags uint32) ([][]byte, error) {
	header := unix.RtMsg{Family: unix.AF_INET6, Dst_len: uint8(to.BitLen()), Src_len: uint8(from.Addr.BitLen()), Flags: flags}
	if to.Is4() {
		header.Family = unix.AF_INET
	}
	request := nl.NewNetlinkRequest(unix.RTM_GETROUTE, 0)
	request.AddData(&nl.RtMsg{RtMsg: header})
	request.AddData(nl.NewRtAttr(unix.RTA_DST, to.AsSlice()))
	if from.Addr.IsValid() {
		request.AddData(nl.NewRtAttr(unix.RTA_SRC, from.Addr.AsSlice()))
	}
	request.AddData(nl.NewRtAttr(unix.RTA_OIF, nl.Uint32Attr(uint32(from.Ifindex))))
	return request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWROUTE)
}

// NextHop returns the neighbour that packets from an address on an interface to
// another address go to: the route's gateway, and otherwise the address itself.
func NextHop(from, to netip.Addr, ifindex int) netip.Addr {
	if replies, _ := askRoute(Origin{from, ifindex}, to, 0); len(replies) > 0 {
		if gateway, ok := addressAttr(replies[0], unix.SizeofRtMsg, unix.RTA_GATEWAY); ok {
			return gateway
		}
	}
	return to
}

// FindRoute asks for the route that a packet from an origin takes, as the RDMA core does for a GID. Rules on
// the source and the interface's VRF apply. It returns false if there is none, and an error if it cannot ask.
func FindRoute(from Origin, to netip.Addr) (Route, bool, error) {
	messages, err := askRoute(from, to, unix.RTM_F_FIB_MATCH)
	if errors.Is(err, ENETUNREACH) || errors.Is(err, EHOSTUNREACH) || errors.Is(err, EINVAL) || errors.Is(err, unix.EACCES) {
		// The last two are a blackhole's and a prohibit route's.
		return Route{}, false, nil
	} else if err != nil || len(messages) == 0 {
		return Route{}, false, err
	}
	attrs, err := ParseNetlink([][]byte{messages[0][unix.SizeofRtMsg:]})
	if err != nil {
		return Route{}, false, err
	}
	metrics, err := ParseNetlink([][]byte{attrs[0][unix.RTA_METRICS]})
	if err != nil {
		return Route{}, false, err
	}
	route := Route{int(nl.DeserializeRtMsg(messages[0]).Dst_len), int(metrics[0].Number(unix.RTAX_MTU)), int(attrs[0].Number(unix.RTA_OIF))}
	// For IPv6 the interface is only a preference.
	return route, route.Ifindex == from.Ifindex || route.Ifindex == 0 || from.Ifindex == 0, nil
}

// Bind makes a socket that is not yet connected leave from o.
func (o Origin) Bind(fd uintptr) error {
	if !o.Addr.IsValid() {
		return nil
	}
	// Only a VRF needs the interface, for which kernels before 5.7 want a privilege.
	_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, o.Ifindex)
	_ = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1) // peers may share a local port
	addr, err := socketAddress(netip.AddrPortFrom(o.Addr, 0))
	if err != nil {
		return err
	}
	return os.NewSyscallError("bind", syscall.Bind(int(fd), addr))
}

// InterfaceMTU returns an interface's MTU, and zero where it cannot tell.
func InterfaceMTU(index int) int {
	request := interfaceAt(index)
	if askInterface(request, unix.SIOCGIFNAME, unix.SIOCGIFMTU) != nil {
		return 0
	}
	return int(request.Uint32())
}

// HasAddress reports whether this network namespace has an address, in the default
// VRF or in that of the interface.
//
// It connects a UDP socket from the address to itself, which sends nothing and
// works where netlink is refused. Binding alone succeeds for any IPv4 address
// under ip_nonlocal_bind, and in a namespace that has none.
func HasAddress(ip netip.Addr, index int) bool {
	connects := func(index int) bool {
		s, addr, err := openSocket(unix.SOCK_DGRAM, netip.AddrPortFrom(ip, 0))
		if err != nil {
			return false
		}
		defer s.Close()
		return (index == 0 || unix.SetsockoptInt(int(s), unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, index) == nil) &&
			syscall.Bind(int(s), addr) == nil && syscall.Connect(int(s), addr) == nil
	}
	return connects(0) || index != 0 && connects(index)
}
