package sys

import (
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// Unlike package net, these need no dump of every interface, and work where
// netlink is refused.

// askInterface runs ioctls in order on one request.
func askInterface(request *unix.Ifreq, ioctls ...uint) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer Socket(fd).Close()
	for _, ioctl := range ioctls {
		if err := unix.IoctlIfreq(fd, ioctl, request); err != nil {
			return err
		}
	}
	return nil
}

func interfaceAt(index int) *unix.Ifreq {
	var request unix.Ifreq
	request.SetUint32(uint32(index))
	return &request
}

// InterfaceIndex returns the index of the interface that an IPv6 zone names or
// numbers, and zero for no zone.
func InterfaceIndex(zone string) (int, error) {
	if zone == "" {
		return 0, nil
	}
	if index, err := strconv.ParseUint(zone, 10, 31); err == nil {
		return int(index), nil
	}
	request, err := unix.NewIfreq(zone)
	if err == nil {
		err = askInterface(request, unix.SIOCGIFINDEX)
	}
	if err != nil {
		return 0, fmt.Errorf("zone %q names no interface of this network namespace: %w", zone, err)
	}
	return int(request.Uint32()), nil
}

// InterfaceName returns the zone of an interface: its name, or else its number. It
// is empty for index zero.
func InterfaceName(index int) string {
	if index == 0 {
		return ""
	}
	request := interfaceAt(index)
	if askInterface(request, unix.SIOCGIFNAME) != nil {
		return strconv.Itoa(index)
	}
	return request.Name()
}

// InterfaceIsDown reports whether an interface is set down, and false where it
// cannot tell. Unlike a query of an RDMA port, it does not wait for the RTNL lock.
func InterfaceIsDown(index int) bool {
	request := interfaceAt(index)
	return askInterface(request, unix.SIOCGIFNAME, unix.SIOCGIFFLAGS) == nil && request.Uint16()&unix.IFF_UP == 0
}

// RouteSource returns the local address that the route to an address leaves from.
// With a valid from, it fails unless this network namespace has that address and a
// route from it. It connects a UDP socket, which sends nothing.
func RouteSource(from netip.Addr, to netip.AddrPort) (netip.Addr, error) {
	s, destination, err := openSocket(unix.SOCK_DGRAM, to)
	if err != nil {
		return netip.Addr{}, err
	}
	defer s.Close()
	if from.IsValid() {
		source, err := socketAddress(netip.AddrPortFrom(from, 0))
		if err == nil {
			err = os.NewSyscallError("bind", syscall.Bind(int(s), source))
		}
		if err != nil {
			return netip.Addr{}, err
		}
	}
	if err := syscall.Connect(int(s), destination); err != nil {
		return netip.Addr{}, os.NewSyscallError("connect", err)
	}
	local, err := s.LocalAddr()
	return local.Addr(), err
}
