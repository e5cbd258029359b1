package uverbs_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"

	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

func TestOpenChoosesTheOnlyDeviceOrListsThem(t *testing.T) {
	link := rxe.RequireGuest(t)
	device.CheckLeaks(t)
	dev := must(uverbs.Open("", nil))
	assert.Equal(t, link.Name+" rxe", dev.Name()+" "+dev.Driver(), "the device")
	require.NoError(t, dev.Close())
	wantError(t, errOf(uverbs.Open("mlx5_0", nil)), uverbs.ErrNoDevice, `"mlx5_0"`, link.Name)
	assert.NotErrorIs(t, errOf(uverbs.Open("mlx5_0", nil)), uverbs.ErrUnavailable)

	other := rxe.NewLink(t, nil)
	wantError(t, errOf(uverbs.Open("", nil)), os.ErrInvalid, link.Name, other.Name)
	infos := must(uverbs.Devices())
	assert.EqualValues(t, 2, len(infos), "the number of devices")
	node := infos[slices.IndexFunc(infos, func(d uverbs.DeviceInfo) bool { return d.Name == other.Name })].Node

	// A container may be given the node under another name, or not at all.
	require.NoError(t, os.Rename(node, node+"0"))
	require.NoError(t, briefly(uverbs.Open(other.Name, nil)))
	require.NoError(t, os.Rename(node+"0", "/dev/hidden"))
	defer func() { require.NoError(t, os.Rename("/dev/hidden", node)) }()
	wantError(t, errOf(uverbs.Open(other.Name, nil)), uverbs.ErrNoNode, "--device "+node, "mknod")
	require.NoError(t, briefly(uverbs.Open("", nil)))
}

func TestPortAndGIDsDescribeTheLink(t *testing.T) {
	rxe.RequireGuest(t)
	onRoutes(t, func(r *rig) {
		port := must(r.dev.Port(1))
		assert.Equal(r, "ACTIVE Ethernet 1024 4096", fmt.Sprint(port.State, port.LinkLayer, port.ActiveMTU, port.MaxMTU), "the port")
		var addrs []netip.Addr
		for _, entry := range must(r.dev.GIDs(1)) {
			addrs = append(addrs, entry.GID.Addr())
			assert.Equal(r, uverbs.GIDTypeRoCEv2, entry.Type, "the type")
			assert.Equal(r, must(net.InterfaceByName(r.link.Netdev)).Index, entry.Ifindex, "the interface")
			assert.Equal(r, fmt.Sprint(entry), fmt.Sprint(must(r.dev.GID(1, entry.Index))), "the entry by index")
		}
		slices.SortFunc(addrs, netip.Addr.Compare)
		assert.Equal(r, fmt.Sprint([]netip.Addr{r.link.Addr, r.link.Addr6, r.link.LinkLocal.WithZone("")}), fmt.Sprint(addrs), "the GIDs")
		wantError(r, errOf(r.dev.GID(1, 200)), uverbs.ErrNoGID, "index 200")
		require.ErrorIs(r, errOf(r.dev.GID(1, port.GIDTableLen)), uverbs.ErrNoGID)
	})
}

func TestLongGIDTableIsReadWhole(t *testing.T) {
	device.CheckLeaks(t)
	var addrs []netip.Prefix
	for i := range byte(40) {
		addrs = append(addrs, netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 70, 0, i + 1}), 24))
	}
	r := newRig(t, rxe.NewLink(t, &rxe.LinkConfig{Addrs: addrs}).Link, uverbs.RouteAuto)
	assert.Equal(t, len(addrs)+1, len(must(r.dev.GIDs(1))), "the number of GIDs")
}

func TestLinkLossRaisesEvents(t *testing.T) {
	device.CheckLeaks(t)
	link := rxe.NewLink(t, nil)
	told := make(chan uverbs.EventType, 256)
	var rigs []*rig
	for _, route := range routes() {
		r := newRig(t, link.Link, route)
		r.pair(uverbs.QPConfig{Type: uverbs.UD, OnEvent: func(e uverbs.Event) {
			if e.Type == uverbs.EventPortError {
				told <- e.Type
			}
		}})
		rigs = append(rigs, r)
	}
	require.NoError(t, link.Down())
	for _, r := range rigs {
		assert.Equal(t, "PORT_ERR on port 1", r.event(uverbs.EventPortError).String(), "the event")
		wantError(t, errOf(r.pd.NewAH(r.self)), uverbs.ErrPortDown, "DOWN")
	}
	assert.GreaterOrEqual(t, len(told), 2*len(rigs), "the QPs that were told")
	require.NoError(t, link.Up())
	for _, r := range rigs {
		assert.EqualValues(t, 1, r.event(uverbs.EventPortActive).Port, "the port")
		r.self = pathTo(r.dev, link.Addr, link.Addr)
		a, b := r.rc()
		a.sendTo(b, 8)
	}
}

func TestEventsThatNobodyReadsAreDropped(t *testing.T) {
	link := device.Require(t)
	device.CheckLeaks(t)
	r := newRig(t, link, uverbs.RouteAuto)
	told := make(chan struct{}, 1)
	srq := keep(r, must(r.pd.NewSRQ(nil)))
	a, b := r.pair(uverbs.QPConfig{Type: uverbs.RC, SRQ: srq})
	r.newEnd(uverbs.QPConfig{Type: uverbs.RC, SRQ: srq, OnEvent: func(uverbs.Event) { told <- struct{}{} }})
	for range 256 + 3 {
		require.NoError(r, srq.PostRecv(uverbs.RecvRequest{}))
		require.NoError(r, srq.SetLimit(1))
		a.post(uverbs.SendRequest{})
		a.expect(uverbs.CompletedSend)
		b.expect(uverbs.CompletedRecv)
		<-told
	}
	r.eventually("three events are dropped", func() bool { return r.dev.Stats().EventsDropped == 3 })
	for range 256 {
		r.event(uverbs.EventSRQLimit)
	}
	ctx, cancel := context.WithCancel(r.ctx)
	cancel()
	require.ErrorIs(t, errOf(r.dev.NextEvent(ctx)), context.Canceled)
}

func TestPackageExampleRuns(t *testing.T) {
	device.RequireIsolated(t)
	device.CheckLeaks(t, device.AllowOpenAtClose())
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	assert.NoError(t, loopDatagram(ctx))
}
