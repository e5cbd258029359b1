// Package softroce finds, makes and breaks soft-RoCE links on the machine that it runs on.
package softroce

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// patience bounds every wait for the kernel. It is long because an emulated guest can be starved.
const patience = 30 * time.Second

// A Spec describes an rxe device and the interface under it.
type Spec struct {
	Name   string
	Netdev string
	MTU    int
	Addrs  []netip.Prefix
}

// Dummy describes the nth device on a dummy interface. A guest boots with the 0th.
func Dummy(n int) Spec {
	return Spec{
		Name:   fmt.Sprintf("rxe%d", n),
		Netdev: fmt.Sprintf("soft%d", n),
		MTU:    1500,
		Addrs: []netip.Prefix{
			netip.MustParsePrefix(fmt.Sprintf("10.71.%d.1/24", n)),
			netip.MustParsePrefix(fmt.Sprintf("fd71:%x::1/64", n)),
		},
	}
}

// AddDummy creates a dummy interface and the device on it.
func (s Spec) AddDummy() error {
	if err := netlink.LinkAdd(&netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Name: s.Netdev, TxQLen: -1}}); err != nil {
		return fmt.Errorf("creating %s: %w", s.Netdev, err)
	}
	if err := s.Up(); err != nil {
		return errors.Join(err, s.DeleteNetdev())
	}
	return nil
}

// Up brings the interface up with its MTU and addresses, adds the device if it is missing, and
// waits for an active port with a GID for every address.
func (s Spec) Up() error {
	link, err := netlink.LinkByName(s.Netdev)
	if err != nil {
		return fmt.Errorf("interface %s: %w", s.Netdev, err)
	}
	if err := netlink.LinkSetMTU(link, s.MTU); err != nil {
		return fmt.Errorf("setting the MTU of %s to %d: %w", s.Netdev, s.MTU, err)
	}
	if s.MTU >= minIPv6MTU {
		// An interface may be older than the guest's default for this.
		if err := os.WriteFile("/proc/sys/net/ipv6/conf/"+s.Netdev+"/accept_dad", []byte("0"), 0); err != nil {
			return err
		}
	}
	// Before the interface has addresses. A link-local one that arrives while the device is being
	// registered gets a second entry beside the default GID, and shifts every later index.
	if !s.exists() {
		if err := netlink.RdmaLinkAdd(s.Name, "rxe", s.Netdev); err != nil {
			return fmt.Errorf("adding %s on %s: %w", s.Name, s.Netdev, err)
		}
	}
	if err := netlink.LinkSetUp(link); err != nil {
		return fmt.Errorf("bringing %s up: %w", s.Netdev, err)
	}
	var want []netip.Addr
	for _, prefix := range s.Addrs {
		addr := prefix.Addr()
		if addr.Is6() && s.MTU < minIPv6MTU {
			continue
		}
		want = append(want, addr)
		err := netlink.AddrReplace(link, &netlink.Addr{
			IPNet: &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(prefix.Bits(), addr.BitLen())},
			Flags: unix.IFA_F_NODAD,
		})
		if err != nil {
			return fmt.Errorf("adding %s to %s: %w", prefix, s.Netdev, err)
		}
	}
	return await(fmt.Sprintf("%s to be active with GIDs for %v", s.Name, want), func() bool {
		have := gids(s.Name)
		missing := slices.ContainsFunc(want, func(a netip.Addr) bool { return !slices.Contains(have, a) })
		return !missing && active(s.Name) && (s.MTU < minIPv6MTU || ipv6Settled(link))
	})
}

// ipv6Settled reports whether the link-local address has come and every address can be bound.
func ipv6Settled(link netlink.Link) bool {
	addrs, err := netlink.AddrList(link, netlink.FAMILY_V6)
	return err == nil &&
		slices.ContainsFunc(addrs, func(a netlink.Addr) bool { return a.IP.IsLinkLocalUnicast() }) &&
		!slices.ContainsFunc(addrs, func(a netlink.Addr) bool { return a.Flags&unix.IFA_F_TENTATIVE != 0 })
}

// minIPv6MTU is the MTU below which the kernel takes IPv6 off an interface.
const minIPv6MTU = 1280

// Down takes the interface down and waits for the port to follow.
func (s Spec) Down() error {
	if err := netlink.LinkSetDown(s.byName()); err != nil {
		return fmt.Errorf("taking %s down: %w", s.Netdev, err)
	}
	return await(s.Name+" to go down", func() bool { return !active(s.Name) })
}

// DeleteDevice removes the device, if it is there.
func (s Spec) DeleteDevice() error {
	if !s.exists() {
		return nil
	}
	return unlessHeld(s.Name, func() error { return netlink.RdmaLinkDel(s.Name) })
}

// DeleteNetdev removes the interface, if it is there, and the device with it.
func (s Spec) DeleteNetdev() error {
	if _, err := net.InterfaceByName(s.Netdev); err == nil {
		if err := unlessHeld(s.Netdev, func() error { return netlink.LinkDel(s.byName()) }); err != nil {
			return err
		}
	}
	return await(s.Name+" to go away", func() bool { return !s.exists() })
}

func (s Spec) byName() netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: s.Netdev}}
}

func (s Spec) exists() bool {
	_, err := os.Stat(sysfs(s.Name))
	return err == nil
}

// unlessHeld bounds a removal, which the kernel blocks for as long as the device is in use.
func unlessHeld(name string, remove func() error) error {
	done := make(chan error, 1)
	go func() { done <- remove() }()
	select {
	case err := <-done:
		if err != nil {
			return fmt.Errorf("deleting %s: %w", name, err)
		}
		return nil
	case <-time.After(patience):
		return fmt.Errorf("deleting %s: blocked for %v: a process has the device open or one of its rings mapped", name, patience)
	}
}

func await(what string, done func() bool) error {
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			return fmt.Errorf("waited %v for %s", patience, what)
		}
	}
	return nil
}
