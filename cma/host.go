package cma

import (
	"net"
	"net/netip"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/sys"
)

// deviceName returns the name of the device that has the kernel's index.
func deviceName(index uint32) string {
	devices, _ := sys.AskRDMANetlink(abi.NetlinkGetDevices, nil) // only the name is lost
	for _, device := range devices {
		if device.Number(abi.NetlinkDeviceIndex) == uint64(index) {
			return device.Text(abi.NetlinkDeviceName)
		}
	}
	return "a device that netlink does not list"
}

// interfaceAddresses returns the host's addresses, but for loopback ones.
func interfaceAddresses() (all []abi.Sockaddr, _ error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	for _, i := range interfaces {
		prefixes, err := i.Addrs()
		if err != nil {
			return nil, err
		}
		for _, p := range prefixes {
			if prefix, err := netip.ParsePrefix(p.String()); err == nil && !prefix.Addr().IsLoopback() {
				all = append(all, abi.NewSockaddr(netip.AddrPortFrom(prefix.Addr(), 0), uint32(i.Index)))
			}
		}
	}
	return all, nil
}
