package ud_test

import (
	"context"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime/pprof"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

// askForNeighbours makes a dummy interface ask for its neighbours, of which it then
// never hears.
func askForNeighbours(t *testing.T, link device.Link) {
	netdev, err := netlink.LinkByName(link.Netdev)
	require.NoError(t, err)
	require.NoError(t, netlink.LinkSetARPOn(netdev))
}

func TestSendsToSilentAddressesTakeFewThreadsAndDisplaceNoPeer(t *testing.T) {
	device.OneKernel(t, "the kernel takes a second over each try")
	device.CheckLeaks(t)
	link := device.Require(t)
	if !device.OnModel() {
		link = rxe.NewLink(t, nil).Link
		askForNeighbours(t, link)
	}
	ctx, h := cmtest.Context(t), cmtest.SCM.NewHostOn(t, link, link.Addr, cmtest.Options{})
	a, b := newUD(t, h, &ud.Config{MaxPeers: 2}), newUD(t, h, nil)
	wantExchange(t, ctx, a, b, b.LocalAddr())
	if device.OnModel() {
		require.NoError(t, model.Hold("CREATE_AH"))
		defer func() { require.NoError(t, model.Release("CREATE_AH")) }()
	}
	threads := pprof.Lookup("threadcreate")
	before := threads.Count()
	var senders sync.WaitGroup
	for sender := range uint32(8) {
		senders.Go(func() {
			for i := range uint32(25) {
				ctx, cancel := context.WithTimeout(ctx, 5*time.Millisecond)
				assert.Error(t, a.SendTo(ctx, nil, at(b, link.Addr.Next()).WithQPN(100+sender*25+i)))
				cancel()
			}
		})
	}
	senders.Wait()
	require.Less(t, threads.Count()-before, 20)
	wantExchange(t, ctx, a, b, b.LocalAddr())
	assert.Zero(t, a.Stats().Evicted)
	assert.LessOrEqual(t, a.Stats().Peers, 1+4, "the healthy peer, and those that workers are trying")
}

func TestCloseWaitsForAnAHThatIsBeingMade(t *testing.T) {
	device.OnlyModel(t, "it holds a command")
	device.CheckLeaks(t)
	ctx, h := cmtest.Context(t), cmtest.SCM.NewHost(t)
	u := newUD(t, h, nil)
	require.NoError(t, model.Hold("CREATE_AH"))
	release := sync.OnceFunc(func() { require.NoError(t, model.Release("CREATE_AH")) })
	defer release()
	sent, closed := make(chan error, 1), make(chan error, 1)
	go func() { sent <- u.SendTo(ctx, nil, u.LocalAddr()) }()
	require.NoError(t, model.AwaitHeld("CREATE_AH", 1, cmtest.Patience))

	go func() { closed <- u.Close() }()
	require.ErrorIs(t, <-sent, net.ErrClosed)
	cmtest.Eventually(t, "the peer's record is reaped", func() bool { return h.Stats().Handshakes.Reaped == 1 })
	require.Never(t, func() bool { return len(closed) > 0 }, 200*time.Millisecond, 10*time.Millisecond, "Close has returned")
	release()
	require.NoError(t, <-closed)
	assert.Zero(t, h.Device().Stats().AHs)
}

func TestASendDoesNotWaitForTheEventOfThePortsReturn(t *testing.T) {
	device.CheckLeaks(t)
	ctx, h := cmtest.Context(t), cmtest.SCM.NewHost(t)
	a, b := newUD(t, h, nil), newUD(t, h, nil)
	wantExchange(t, ctx, a, b, b.LocalAddr())
	a.AsIfPortWereDown()
	wantExchange(t, ctx, a, b, b.LocalAddr())
}

func TestPortEventsMayBeHandledOutOfOrder(t *testing.T) {
	device.OnlyModel(t, "it sets a port's state")
	device.CheckLeaks(t)
	u, name := newUD(t, cmtest.SCM.NewHost(t), nil), device.Require(t).Name
	u.Handle(uverbs.EventPortError)
	assert.False(t, u.PortIsDown(), "the port is back")

	require.NoError(t, model.SetPort(name, 1, false))
	defer func() { require.NoError(t, model.SetPort(name, 1, true)) }()
	cmtest.Eventually(t, "the endpoint has heard of it", u.PortIsDown)
	u.Handle(uverbs.EventPortActive)
	assert.True(t, u.PortIsDown(), "the port has gone down again")
}

func TestAPeerWhoseHostDiesStopsNoOtherDatagram(t *testing.T) {
	device.OnlyRXE(t, "its packets wait in the kernel for the neighbour")
	for _, name := range []string{"on the link", "behind a gateway"} {
		t.Run(name, func(t *testing.T) {
			device.CheckLeaks(t)
			link, ctx := rxe.NewLink(t, nil).Link, cmtest.Context(t)
			askForNeighbours(t, link)
			netdev, err := netlink.LinkByName(link.Netdev)
			require.NoError(t, err)
			index, ip := netdev.Attrs().Index, link.Addr.Next()
			neighbour := &netlink.Neigh{LinkIndex: index, IP: ip.AsSlice(), State: netlink.NUD_PERMANENT, HardwareAddr: []byte{2, 0, 0, 0, 0, 1}}
			require.NoError(t, netlink.NeighAdd(neighbour))
			if name == "behind a gateway" {
				device.OneKernel(t, "it differs only in our own look-up")
				ip = netip.MustParseAddr("203.0.113.9")
				require.NoError(t, netlink.RouteAdd(&netlink.Route{LinkIndex: index, Dst: netlink.NewIPNet(ip.AsSlice()), Gw: neighbour.IP}))
			}
			h := cmtest.SCM.NewHostOn(t, link, link.Addr, cmtest.Options{})
			a, b := newUD(t, h, nil), newUD(t, h, nil)
			sent := func() string {
				text, err := os.ReadFile(filepath.Join("/sys/class/infiniband", link.Name, "ports/1/hw_counters/sent_pkts"))
				require.NoError(t, err)
				return string(text)
			}
			dying := at(b, ip)
			require.NoError(t, a.SendTo(ctx, nil, dying))

			require.NoError(t, netlink.NeighDel(neighbour))
			cmtest.Eventually(t, "the endpoint has heard of it", func() bool { return a.IsSilent(dying) })
			before := sent()
			for range 100 { // more than the 64 that stop a QP
				require.NoError(t, a.SendTo(ctx, nil, dying))
			}
			assert.Equal(t, before, sent(), "datagrams were given to the kernel")
			wantExchange(t, ctx, a, b, b.LocalAddr())

			require.NoError(t, netlink.NeighSet(neighbour))
			before = sent()
			cmtest.Eventually(t, "datagrams leave again", func() bool {
				require.NoError(t, a.SendTo(ctx, nil, dying))
				return sent() != before
			})
		})
	}
}

// twoAddresses returns a host whose port has a second address in the subnet of the first.
func twoAddresses(t *testing.T, m cmtest.Manager) (h *cmtest.Host, second netip.Addr) {
	link := device.Require(t)
	if device.OnModel() {
		second = link.Addr.Next().Next()
		require.NoError(t, model.AddAddress(link.Name, 1, netip.PrefixFrom(second, 24)))
		t.Cleanup(func() { require.NoError(t, model.RemoveAddress(link.Name, 1, netip.PrefixFrom(second, 24))) })
	} else {
		addrs := []netip.Prefix{netip.MustParsePrefix("10.1.0.1/24"), netip.MustParsePrefix("10.1.0.101/24")}
		link, second = rxe.NewLink(t, &rxe.LinkConfig{Addrs: addrs}).Link, addrs[1].Addr()
	}
	return m.NewHostOn(t, link, link.Addr, cmtest.Options{}), second
}

// newOnFirstAddress returns an endpoint that, unlike an adapter's, sends from one
// address whatever the destination.
func newOnFirstAddress(t *testing.T, h *cmtest.Host, peer *ud.Endpoint, pathMTU func(uverbs.GID, int) uverbs.MTU) *ud.Endpoint {
	poller, err := cr.NewPoller(nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, poller.Close()) })
	gids, err := h.Device().GIDs(1)
	require.NoError(t, err)
	first := gids[slices.IndexFunc(gids, func(e uverbs.GIDEntry) bool { return e.GID.Addr() == h.Link.Addr && e.Type == uverbs.GIDTypeRoCEv2 })]
	u, err := ud.New(ud.Host{
		PD: h.PD(), Port: 1, Poller: poller, QKey: peer.LocalAddr().QKey(), PathMTU: pathMTU,
		SourceGID: func(uverbs.GID) (int, error) { return first.Index, nil },
	}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, u.Close()) })
	return u
}

func TestADatagramBeyondThePathsMTUIsRefused(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	b := newUD(t, h, nil)
	a, to := newOnFirstAddress(t, h, b, func(uverbs.GID, int) uverbs.MTU { return 512 }), at(b, h.Link.Addr)
	cmtest.WantError(t, a.SendTo(ctx, payload(1, 513), to), ud.ErrTooLarge, to.String(), "512")
	require.NoError(t, a.SendTo(ctx, payload(1, 512), to))
	wantDatagram(t, ctx, b, payload(1, 512))
}

func TestAReplyComesFromTheAddressThatWasSentTo(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		h, second := twoAddresses(t, m)
		ctx, server := cmtest.Context(t), newUD(t, h, nil)
		client := newOnFirstAddress(t, h, server, nil)
		for _, ip := range []netip.Addr{second, h.Link.Addr, second} {
			require.NoError(t, client.SendTo(ctx, []byte("ping"), at(server, ip)))
			require.NoError(t, server.SendTo(ctx, []byte("pong"), wantDatagram(t, ctx, server, []byte("ping"))))
			assert.Equal(t, at(server, ip), wantDatagram(t, ctx, client, []byte("pong")))
		}
	})
}

func TestAnAHIsMadeAgainAfterItsNeighbourOrItsPortChanges(t *testing.T) {
	link := device.OnlyModel(t, "a NIC's AH holds the MAC address")
	device.CheckLeaks(t)
	h, second := twoAddresses(t, cmtest.SCM)
	ctx, a, b := cmtest.Context(t), newUD(t, h, nil), newUD(t, h, nil)
	netdev, err := netlink.LinkByName(link.Netdev)
	require.NoError(t, err)
	mac, other := netdev.Attrs().HardwareAddr, net.HardwareAddr{2, 0, 0, 0, 9, 9}
	defer func() { require.NoError(t, model.SetMAC(link.Name, 1, mac)) }()
	extra := netip.PrefixFrom(second.Next(), 24)
	defer func() { require.NoError(t, model.RemoveAddress(link.Name, 1, extra)) }()

	to := at(b, second)
	require.NoError(t, a.SendTo(ctx, []byte("first"), to))
	wantDatagram(t, ctx, b, []byte("first"))
	for _, change := range []struct {
		mac  net.HardwareAddr
		tell func()
	}{
		{other, func() { a.NeighborChanged(second) }},
		{mac, func() { require.NoError(t, model.AddAddress(link.Name, 1, extra)) }},
	} {
		require.NoError(t, model.SetMAC(link.Name, 1, change.mac))
		change.tell()
		cmtest.Eventually(t, "a datagram arrives", func() bool {
			require.NoError(t, a.SendTo(ctx, nil, to))
			return errOf(b.RecvMessage(briefly(t), nil)) == nil
		})
		require.NoError(t, model.Sync())
		for errOf(b.RecvMessage(briefly(t), nil)) == nil {
		}
	}
	cmtest.Eventually(t, "the old AHs are gone", func() bool { return h.Stats().Objects.AHs == 1 })
}

func TestAPeerIsAnsweredInItsTrafficClass(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		ctx, h := cmtest.Context(t), m.NewHost(t)
		client, server := newUD(t, h, &ud.Config{TrafficClass: 0x68}), newUD(t, h, nil)
		peer, _ := h.Introduce(t, client, server)
		require.NoError(t, client.SendTo(ctx, nil, peer.Addr))
		from := wantDatagram(t, ctx, server, nil)
		cmtest.Eventually(t, "a reply has the class", func() (has bool) {
			require.NoError(t, server.SendTo(ctx, nil, from))
			require.NoError(t, client.WithHeader(ctx, func(area *[uverbs.GRHSize]byte) { has = area[21] == 0x68 }))
			wantDatagram(t, ctx, client, nil)
			return has
		})
	})
}

func TestTheLocalAddressFollowsThePortsGIDs(t *testing.T) {
	device.CheckLeaks(t)
	link := device.Require(t)
	change := func(add bool) error {
		if add {
			return model.AddAddress(link.Name, 1, netip.PrefixFrom(link.Addr, 24))
		}
		return model.RemoveAddress(link.Name, 1, netip.PrefixFrom(link.Addr, 24))
	}
	if !device.OnModel() {
		link = rxe.NewLink(t, nil).Link
		netdev, err := netlink.LinkByName(link.Netdev)
		require.NoError(t, err)
		change = func(add bool) error {
			addr := &netlink.Addr{IPNet: &net.IPNet{IP: link.Addr.AsSlice(), Mask: net.CIDRMask(24, 32)}}
			if add {
				return netlink.AddrAdd(netdev, addr)
			}
			return netlink.AddrDel(netdev, addr)
		}
	}
	h := cmtest.SCM.NewHostOn(t, link, link.Addr, cmtest.Options{})
	a, b := newUD(t, h, nil), newUD(t, h, nil)
	for _, add := range []bool{false, true} {
		require.NoError(t, change(add))
		cmtest.Eventually(t, "the address has changed", func() bool { return (b.LocalAddr().GID().Addr() == link.Addr) == add })
		wantExchange(t, cmtest.Context(t), a, b, b.LocalAddr())
	}
}
