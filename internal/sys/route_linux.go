package sys

import (
	"errors"
	"net/netip"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// RouteThrough asks for the route that the RDMA core would use: from a local address,
// through the interface that has it. Rules on the source and the interface's VRF apply.
// It returns false if the kernel has none, and an error if it cannot be asked.
func RouteThrough(index int, from, to netip.Addr) (Route, bool, error) {
	header := unix.RtMsg{Family: unix.AF_INET6, Dst_len: uint8(to.BitLen()), Src_len: uint8(from.BitLen()), Flags: unix.RTM_F_FIB_MATCH}
	if to.Is4() {
		header.Family = unix.AF_INET
	}
	request := nl.NewNetlinkRequest(unix.RTM_GETROUTE, 0)
	request.AddData(&nl.RtMsg{RtMsg: header})
	request.AddData(nl.NewRtAttr(unix.RTA_DST, to.AsSlice()))
	request.AddData(nl.NewRtAttr(unix.RTA_SRC, from.AsSlice()))
	request.AddData(nl.NewRtAttr(unix.RTA_OIF, nl.Uint32Attr(uint32(index))))
	messages, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWROUTE)
	if errors.Is(err, ENETUNREACH) || errors.Is(err, EHOSTUNREACH) || errors.Is(err, EINVAL) { // the last for a blackhole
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
	// For IPv6 the interface is only a preference. A route with several next hops names none.
	leaves := int(attrs[0].Number(unix.RTA_OIF))
	route := Route{Bits: int(nl.DeserializeRtMsg(messages[0]).Dst_len), MTU: int(metrics[0].Number(unix.RTAX_MTU))}
	return route, leaves == index || leaves == 0, nil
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
