package connectx

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const noAutomaticAddress = 1 // IN6_ADDR_GEN_MODE_NONE

// addInterface makes an interface that is up and has no address. Kernels are
// built without either of the two types, but hardly without both.
func addInterface(name string, mac net.HardwareAddr, mtu int) (netlink.Link, error) {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr, attrs.MTU = name, mac, mtu
	err := netlink.LinkAdd(&netlink.Dummy{LinkAttrs: attrs})
	if errors.Is(err, unix.EOPNOTSUPP) {
		veth := netlink.NewVeth(attrs)
		veth.PeerName = name + "-peer"
		err = netlink.LinkAdd(veth)
		if err == nil {
			_, err = raise(veth.PeerName)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("add a dummy or veth interface: %w", err)
	}
	return raise(name)
}

func raise(name string) (netlink.Link, error) {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = errors.Join(netlink.LinkSetIP6AddrGenMode(link, noAutomaticAddress), netlink.LinkSetMulticastOn(link), netlink.LinkSetUp(link))
	}
	if err != nil {
		return nil, fmt.Errorf("bring %s up: %w", name, err)
	}
	return link, nil
}

func netlinkAddress(prefix netip.Prefix) *netlink.Addr {
	mask := net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())
	return &netlink.Addr{IPNet: &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: mask}, Flags: unix.IFA_F_NODAD}
}
