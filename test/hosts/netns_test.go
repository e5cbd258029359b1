package hosts_test

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

// inEmptyNetns gives the box a network namespace in which even lo is down.
func inEmptyNetns(b *box) {
	require.NoError(b.t, onSpareThread(func() (err error) {
		if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
			b.netns, err = os.Open("/proc/thread-self/ns/net")
		}
		return err
	}))
	b.t.Cleanup(func() { require.NoError(b.t, b.netns.Close()) })
}

func inNetns(b *box) {
	inEmptyNetns(b)
	b.atNetns(func() error { return netlink.LinkSetUp(dummy("lo")) })
}

// atNetns runs f in the box's network namespace.
func (b *box) atNetns(f func() error) {
	b.t.Helper()
	require.NoError(b.t, onSpareThread(func() error {
		if b.netns != nil {
			if err := unix.Setns(int(b.netns.Fd()), unix.CLONE_NEWNET); err != nil {
				return err
			}
		}
		return f()
	}))
}

func dummy(name string) netlink.Link {
	return &netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Name: name, TxQLen: -1}}
}

func netdev(t *testing.T, name string) netlink.Link {
	t.Helper()
	link, err := netlink.LinkByName(name)
	require.NoError(t, err)
	return link
}

func subnet(addr netip.Addr) *netlink.Addr {
	return &netlink.Addr{IPNet: &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(24, 32)}}
}

func addInterface(link netlink.Link, addr netip.Addr) error {
	return errors.Join(netlink.LinkAdd(link), configure(link, addr))
}

func configure(link netlink.Link, addr netip.Addr) error {
	return errors.Join(netlink.LinkSetUp(link), netlink.AddrAdd(link, subnet(addr)))
}

// containerAddr is that of a box's own interface.
var containerAddr = netip.MustParseAddr("10.72.0.2")

func withOwnInterface(b *box) {
	b.atNetns(func() error { return addInterface(dummy("eth0"), containerAddr) })
}

func withNonlocalBind(b *box) {
	b.atNetns(func() error { return os.WriteFile("/proc/sys/net/ipv4/ip_nonlocal_bind", []byte("1"), 0) })
}

// withMacvlan gives the box an interface on top of its last link's. Its address
// shows in the device's GID table, in every namespace.
func withMacvlan(b *box) {
	link := b.links[len(b.links)-1]
	require.NoError(b.t, netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: netlink.LinkAttrs{
		Name: "macvlan0", TxQLen: -1, ParentIndex: netdev(b.t, link.Netdev).Attrs().Index, Namespace: netlink.NsFd(b.netns.Fd()),
	}}))
	b.t.Cleanup(func() { b.atNetns(func() error { return netlink.LinkDel(dummy("macvlan0")) }) })
	b.atNetns(func() error { return configure(dummy("macvlan0"), containerAddr) })
	awaitGID(b.t, link, containerAddr)
}

// withOwnDevice adds a device on the box's own interface.
func withOwnDevice(b *box) {
	link := rxe.Link{Name: "inner0"}
	b.atNetns(func() error { return netlink.RdmaLinkAdd(link.Name, "rxe", "eth0") })
	b.t.Cleanup(func() { require.NoError(b.t, netlink.RdmaLinkDel(link.Name)) })
	awaitGID(b.t, link, containerAddr)
	b.pass(link, "")
}

func TestInAnotherNetworkNamespace(t *testing.T) {
	usesTheHostsGID := func(t *testing.T, links []rxe.Link) {
		works(t, links)
		a := openFor(t, containerAddr.String())
		expectGID(t, a, links[0].Addr)
		require.NoError(t, exchange(t, a, a, containerAddr.String()))
	}
	runSituations(t, []situation{
		{"with the host's device", []fitting{asNobody, inNetns, withOwnInterface}, usesTheHostsGID},
		{"with a macvlan on the host's device", []fitting{asNobody, inNetns, withMacvlan}, usesTheHostsGID},
		{"where any address can be bound", []fitting{asNobody, inNetns, withOwnInterface, withNonlocalBind}, usesTheHostsGID},
		{"with a device of its own", []fitting{asNobody, inNetns, withOwnInterface, withOwnDevice},
			func(t *testing.T, _ []rxe.Link) {
				a := open(t, "inner0", nil)
				for _, connect := range transports {
					run, err := connect(t, a, a, containerAddr.String())
					if err == nil {
						err = run()
					}
					expectType[uverbs.Status](t, err, "no route", containerAddr.String(), "network namespace and not in the host's")
				}
			}},
		{"with lo down", []fitting{asNobody, inEmptyNetns}, func(t *testing.T, links []rxe.Link) {
			const fix = "`ip link set lo up`"
			_, err := scm.OpenFor(t.Context(), "localhost:1", nil)
			expect(t, err, unix.ENETUNREACH, fix)
			a := open(t, "", nil)
			expectGID(t, a, links[0].Addr)
			expect(t, exchange(t, a, a, "localhost"), unix.ENETUNREACH, fix)
		}},
	})
}

func TestTheHostPassesOverAContainersGID(t *testing.T) {
	b := newBox(t, inNetns)
	own := netip.MustParsePrefix("fd72::1/64")
	link := b.addLink(&rxe.LinkConfig{Addrs: []netip.Prefix{own}}).Link
	withMacvlan(b)
	a := open(t, link.Name, nil)
	expectGID(t, a, own.Addr())
	require.NoError(t, exchange(t, a, a, "localhost"))
	require.NoError(t, exchange(t, a, a, b.links[0].Addr.String()))
}

func TestDevicesKeptFromOtherNamespaces(t *testing.T) {
	exclusive := func(b *box) {
		// The kernel changes the mode only while it has one namespace, and frees others late.
		set := func(mode string) {
			cmtest.Eventually(b.t, "the mode is "+mode, func() bool {
				err := netlink.RdmaSystemSetNetnsMode(mode)
				if !errors.Is(err, unix.EBUSY) {
					require.NoError(b.t, err)
				}
				return err == nil
			})
		}
		set("exclusive")
		b.t.Cleanup(func() { set("shared") })
	}
	inBox(t, []fitting{exclusive, inNetns},
		openFails(uverbs.ErrNoDevice, "in this network namespace", "`rdma system set netns shared`"))
}
