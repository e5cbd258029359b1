package uverbs_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"

	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

func TestOpenChoosesTheOnlyDeviceOrListsThem(t *testing.T) {
	link := rxe.RequireGuest(t)
	rxe.CheckLeaks(t)
	dev := must(uverbs.Open("", nil))
	equal(t, "the device", dev.Name()+" "+dev.Driver(), link.Name+" rxe")
	check(dev.Close())
	wantError(t, errOf(uverbs.Open("mlx5_0", nil)), uverbs.ErrNoDevice, `"mlx5_0"`, link.Name)

	other := rxe.NewLink(t, nil)
	wantError(t, errOf(uverbs.Open("", nil)), os.ErrInvalid, link.Name, other.Name)
	infos := must(uverbs.Devices())
	equal(t, "the number of devices", len(infos), 2)
	node := infos[slices.IndexFunc(infos, func(d uverbs.DeviceInfo) bool { return d.Name == other.Name })].Node

	// A container may be given the node under another name, or not at all.
	check(os.Rename(node, node+"0"))
	check(briefly(uverbs.Open(other.Name, nil)))
	check(os.Rename(node+"0", "/dev/hidden"))
	defer func() { check(os.Rename("/dev/hidden", node)) }()
	wantError(t, errOf(uverbs.Open(other.Name, nil)), uverbs.ErrNoNode, "--device "+node, "mknod")
	check(briefly(uverbs.Open("", nil)))
}

func TestPortAndGIDsDescribeTheLink(t *testing.T) {
	rxe.RequireGuest(t)
	onRoutes(t, func(r *rig) {
		port := must(r.dev.Port(1))
		equal(r, "the port", fmt.Sprint(port.State, port.LinkLayer, port.ActiveMTU, port.MaxMTU), "ACTIVE Ethernet 1024 4096")
		var addrs []netip.Addr
		for _, entry := range must(r.dev.GIDs(1)) {
			addrs = append(addrs, entry.GID.Addr())
			equal(r, "the type", entry.Type, uverbs.GIDTypeRoCEv2)
			equal(r, "the interface", entry.Ifindex, must(net.InterfaceByName(r.link.Netdev)).Index)
			equal(r, "the entry by index", fmt.Sprint(must(r.dev.GID(1, entry.Index))), fmt.Sprint(entry))
		}
		slices.SortFunc(addrs, netip.Addr.Compare)
		equal(r, "the GIDs", fmt.Sprint(addrs), fmt.Sprint([]netip.Addr{r.link.Addr, r.link.Addr6, r.link.LinkLocal.WithZone("")}))
		wantError(r, errOf(r.dev.GID(1, 200)), uverbs.ErrNoGID, "index 200")
		wantError(r, errOf(r.dev.GID(1, port.GIDTableLen)), uverbs.ErrNoGID)
	})
}

func TestLongGIDTableIsReadWhole(t *testing.T) {
	rxe.CheckLeaks(t)
	var addrs []netip.Prefix
	for i := range byte(40) {
		addrs = append(addrs, netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 70, 0, i + 1}), 24))
	}
	r := newRig(t, rxe.NewLink(t, &rxe.LinkConfig{Addrs: addrs}).Link, uverbs.RouteAuto)
	equal(t, "the number of GIDs", len(must(r.dev.GIDs(1))), len(addrs)+1)
}

func TestLinkLossRaisesEvents(t *testing.T) {
	rxe.CheckLeaks(t)
	link := rxe.NewLink(t, nil)
	told := make(chan uverbs.EventType, 256)
	var rigs []*rig
	for _, route := range routes {
		r := newRig(t, link.Link, route)
		r.pair(uverbs.QPConfig{Type: uverbs.UD, OnEvent: func(e uverbs.Event) {
			if e.Type == uverbs.EventPortError {
				told <- e.Type
			}
		}})
		rigs = append(rigs, r)
	}
	check(link.Down())
	for _, r := range rigs {
		equal(t, "the event", r.event(uverbs.EventPortError).String(), "PORT_ERR on port 1")
		wantError(t, errOf(r.pd.NewAH(r.self)), uverbs.ErrPortDown, "DOWN")
	}
	if len(told) < 2*len(rigs) {
		t.Errorf("only %d QPs were told", len(told))
	}
	check(link.Up())
	for _, r := range rigs {
		equal(t, "the port", r.event(uverbs.EventPortActive).Port, 1)
		r.self = pathTo(r.dev, link.Addr, link.Addr)
		a, b := r.rc()
		a.sendTo(b, 8)
	}
}

func TestEventsThatNobodyReadsAreDropped(t *testing.T) {
	link := rxe.Require(t)
	rxe.CheckLeaks(t)
	r := newRig(t, link, uverbs.RouteAuto)
	told := make(chan struct{}, 1)
	srq := keep(r, must(r.pd.NewSRQ(nil)))
	a, b := r.pair(uverbs.QPConfig{Type: uverbs.RC, SRQ: srq})
	r.newEnd(uverbs.QPConfig{Type: uverbs.RC, SRQ: srq, OnEvent: func(uverbs.Event) { told <- struct{}{} }})
	for range 256 + 3 {
		r.ok(srq.PostRecv(uverbs.RecvRequest{}))
		r.ok(srq.SetLimit(1))
		r.ok(a.PostSend(uverbs.SendRequest{}))
		b.expect(uverbs.CompletedRecv)
		<-told
	}
	r.eventually("three events are dropped", func() bool { return r.dev.Stats().EventsDropped == 3 })
	for range 256 {
		r.event(uverbs.EventSRQLimit)
	}
	ctx, cancel := context.WithCancel(r.ctx)
	cancel()
	wantError(t, errOf(r.dev.NextEvent(ctx)), context.Canceled)
}

func TestPackageExampleRuns(t *testing.T) {
	rxe.RequireGuest(t)
	rxe.CheckLeaks(t, rxe.AllowOpenAtClose())
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	if err := loopDatagram(ctx); err != nil {
		t.Error(err)
	}
}
