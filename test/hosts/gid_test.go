package hosts_test

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

func linkWith(t *testing.T, prefixes ...string) *rxe.ExtraLink {
	config := rxe.LinkConfig{Addrs: []netip.Prefix{}}
	for _, prefix := range prefixes {
		config.Addrs = append(config.Addrs, netip.MustParsePrefix(prefix))
	}
	return rxe.NewLink(t, &config)
}

func indexOf(t *testing.T, dev *uverbs.Device, addr netip.Addr) int {
	t.Helper()
	entries, err := dev.GIDs(1)
	require.NoError(t, err)
	if i := slices.IndexFunc(entries, func(e uverbs.GIDEntry) bool { return e.GID == addr.As16() }); i >= 0 {
		return entries[i].Index
	}
	return -1
}

// awaitGID waits for the kernel, which fills the table in the background.
func awaitGID(t *testing.T, link rxe.Link, addrs ...netip.Addr) {
	t.Helper()
	dev, err := uverbs.Open(link.Name, nil)
	require.NoError(t, err)
	defer dev.Close()
	for _, addr := range addrs {
		cmtest.Eventually(t, fmt.Sprintf("%s has the GID %v", link.Name, addr), func() bool { return indexOf(t, dev, addr) >= 0 })
	}
}

func awaitNoGID(t *testing.T, a *scm.Adapter, addr netip.Addr) {
	t.Helper()
	cmtest.Eventually(t, fmt.Sprintf("the GID %v has gone", addr), func() bool { return indexOf(t, a.Device(), addr) < 0 })
}

func expectGID(t *testing.T, a *scm.Adapter, want netip.Addr) {
	t.Helper()
	entry, err := a.DefaultGID()
	require.NoError(t, err)
	assert.Equal(t, uverbs.GID(want.As16()), entry.GID, "the GID that %s chose", a.Device().Name())
}

// expectSource checks the GIDs that both sides of a handshake by way of host tell.
func expectSource(t *testing.T, a *scm.Adapter, host netip.Addr) {
	t.Helper()
	_, _, dialed, accepted, err := introduce(t, a, a, host.String())
	require.NoError(t, err)
	assert.Equal(t, uverbs.GID(host.As16()), dialed.Addr.GID())
	assert.Equal(t, uverbs.GID(host.As16()), accepted.Addr.GID())
	require.NoError(t, exchange(t, a, a, host.String()))
}

func TestEachOfSeveralAddressesIsItsOwnSource(t *testing.T) {
	rxe.CheckLeaks(t)
	link := linkWith(t, "10.73.0.1/24", "10.73.1.1/24", "10.73.2.1/24", "fd73::1/64", "fd73:1::1/64")
	a := open(t, link.Name, nil)
	for _, host := range []string{"10.73.1.1", "fd73:1::1", link.LinkLocal.String()} {
		expectSource(t, a, netip.MustParseAddr(host))
	}

	gone := netip.MustParseAddr("10.73.1.1")
	hole := indexOf(t, a.Device(), gone)
	require.NoError(t, netlink.AddrDel(netdev(t, link.Netdev), subnet(gone)))
	awaitNoGID(t, a, gone)
	expectSource(t, a, netip.MustParseAddr("10.73.2.1"))
	_, err := scm.Open(link.Name, &scm.Config{GIDIndex: &hole})
	expect(t, err, uverbs.ErrNoGID, fmt.Sprintf("index %d", hole), "10.73.2.1 (index ", "leave the index out")
}

func TestWithOnlyIPv6(t *testing.T) {
	for name, prefixes := range map[string][]string{"routable": {"fd74::1/64"}, "link-local": nil} {
		t.Run(name, func(t *testing.T) {
			rxe.CheckLeaks(t)
			link := linkWith(t, prefixes...)
			want := link.LinkLocal
			if prefixes != nil {
				want = link.Addr6
			}
			a := open(t, link.Name, nil)
			expectGID(t, a, want)
			require.NoError(t, exchange(t, a, a, "127.0.0.1"))
			expectSource(t, a, want)
		})
	}
}

func TestAnIndexThatMovesInAFlapIsFollowed(t *testing.T) {
	rxe.CheckLeaks(t)
	link := linkWith(t)
	iface, first, second := netdev(t, link.Netdev), netip.MustParseAddr("10.75.1.1"), netip.MustParseAddr("10.75.2.1")
	add := func(addrs ...netip.Addr) {
		for _, addr := range addrs {
			require.NoError(t, netlink.AddrAdd(iface, subnet(addr)))
			awaitGID(t, link.Link, addr)
		}
	}
	add(first, second)
	a := open(t, link.Name, nil)
	before := indexOf(t, a.Device(), first)
	expectSource(t, a, second)

	// A network manager drops the addresses with the link, and they return in another order.
	require.NoError(t, errors.Join(link.Down(), netlink.AddrDel(iface, subnet(first)), netlink.AddrDel(iface, subnet(second))))
	awaitNoGID(t, a, second)
	require.NoError(t, link.Up())
	add(second, first)
	got := indexOf(t, a.Device(), second)
	require.Equal(t, before, got, "%v is at index %d, and has not taken over %d", second, got, before)
	expectSource(t, a, first)
	expectSource(t, a, second)
}

func TestAPeerOfAnotherFamilyIsNamedWithOurGID(t *testing.T) {
	rxe.CheckLeaks(t)
	shared, link := rxe.RequireGuest(t), linkWith(t, "fd76::1/64")
	client := open(t, shared.Name, nil)
	servers := []*scm.Adapter{open(t, link.Name, nil), open(t, link.Name, &scm.Config{GIDIndex: new(1)})}
	for _, server := range servers {
		for _, connect := range transports {
			_, err := connect(t, client, server, shared.Addr.String())
			expect(t, err, uverbs.ErrNoGID, "the peer's GID 10.71.0.1 is IPv4", "fd76::1", "our GID was 10.71.0.1")
		}
	}
}

func TestAPortThatIsDownIsNamed(t *testing.T) {
	rxe.CheckLeaks(t)
	shared, link := rxe.RequireGuest(t), linkWith(t, "10.77.0.1/24")
	const neighbour = "10.77.0.2:1"
	port := "port 1 of " + link.Name
	up, down := open(t, shared.Name, nil), open(t, link.Name, nil)
	early, err := down.NewUD(nil)
	require.NoError(t, err)
	require.NoError(t, link.Down())

	_, err = down.DefaultGID()
	expect(t, err, uverbs.ErrPortDown, port)
	_, err = down.Dial(cmtest.Context(t), neighbour, nil, nil)
	expect(t, err, uverbs.ErrPortDown, port)
	_, err = down.DialUD(cmtest.Context(t), early, neighbour, nil)
	expect(t, err, uverbs.ErrPortDown, port)
	_, err = scm.OpenFor(cmtest.Context(t), neighbour, nil)
	expect(t, err, uverbs.ErrPortDown, "route to 10.77.0.2", port)
	for _, connect := range transports {
		_, err = connect(t, up, down, "localhost")
		expect(t, err, uverbs.ErrPortDown, port)
	}
	assert.Equal(t, shared.Name, openFor(t, "localhost").Device().Name())

	require.NoError(t, link.Up())
	expectSource(t, down, link.Addr)
}
