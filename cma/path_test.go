package cma_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
)

func TestTheDialersTrafficClassHoldsBothWays(t *testing.T) {
	r := newRig(t, nil)
	wait := cmtest.Go(func() (*rc.Endpoint, error) { return r.Dial(r.ctx, r.address, nil, &rc.Config{TrafficClass: 0x68}) })
	accepted, err := r.next().Accept(r.ctx, nil, nil)
	require.NoError(t, err)
	dialer, err := wait()
	require.NoError(t, err)
	assert.EqualValues(t, 0x68, dialer.Info().Path.TrafficClass)
	assert.EqualValues(t, 0x68, accepted.Info().Path.TrafficClass)
	r.checkTraffic(dialer, accepted)
}

func netdev(t *testing.T, name string) netlink.Link {
	t.Helper()
	link, err := netlink.LinkByName(name)
	require.NoError(t, err)
	return link
}

func hostRoute(ip netip.Addr) *net.IPNet {
	return &net.IPNet{IP: ip.AsSlice(), Mask: net.CIDRMask(32, 32)}
}

// Both interfaces are dummies, so the request that leaves goes nowhere.
func TestADialFollowsARuleOnItsSourceAddress(t *testing.T) {
	requireLink(t)
	rail, management, peer := rxe.NewLink(t, nil), rxe.NewLink(t, nil), netip.MustParseAddr("10.200.0.9")
	require.NoError(t, management.DeleteDevice())
	require.NoError(t, netlink.RouteAdd(&netlink.Route{Dst: hostRoute(peer), LinkIndex: netdev(t, management.Netdev).Attrs().Index}))
	require.NoError(t, netlink.RouteAdd(&netlink.Route{Dst: hostRoute(peer), LinkIndex: netdev(t, rail.Netdev).Attrs().Index, Table: 20}))
	rule := netlink.NewRule()
	rule.Src, rule.Table = hostRoute(rail.Addr), 20
	require.NoError(t, netlink.RuleAdd(rule))
	defer func() { assert.NoError(t, netlink.RuleDel(rule)) }()

	rxe.CheckLeaks(t)
	r := newRigOn(t, rail.Link, nil)
	ctx, cancel := context.WithCancel(r.ctx)
	wait := cmtest.Go(func() (*rc.Endpoint, error) { return r.Dial(ctx, netip.AddrPortFrom(peer, 7).String(), nil, nil) })
	cmtest.Eventually(t, "the request is sent, or the dial has failed", func() bool {
		s := r.Stats().Handshakes
		return s.Records[cr.StateRepPending] == 1 || s.HandshakesFailed > 0
	})
	cancel()
	assert.ErrorIs(t, errorOf(wait()), context.Canceled)
}

// A soft-RoCE device makes its GUID from its interface's MAC address.
func TestDevicesThatShareAGUIDAreToldApart(t *testing.T) {
	requireLink(t)
	one, other := rxe.NewLink(t, nil), rxe.NewLink(t, nil)
	require.NoError(t, other.DeleteDevice())
	require.NoError(t, netlink.LinkSetHardwareAddr(netdev(t, other.Netdev), netdev(t, one.Netdev).Attrs().HardwareAddr))
	require.NoError(t, other.Down())
	require.NoError(t, other.Up())
	rxe.CheckLeaks(t)
	r, twin := newRigOn(t, one.Link, nil), newRigOn(t, other.Link, nil)
	require.Equal(t, r.Device().Attr().NodeGUID, twin.Device().Attr().NodeGUID)
	checkError(t, errorOf(r.Listen(cmtest.AnyPort(other.Addr))), syscall.EADDRNOTAVAIL, "not an address")
	require.NoError(t, errorOf(twin.Listen(cmtest.AnyPort(other.Addr))))
}

func TestAWildcardThatAnotherDeviceRefusesServesEachOwnAddress(t *testing.T) {
	for after := range 2 {
		t.Run(fmt.Sprint(after, " port spaces listen on the wildcard"), func(t *testing.T) {
			r := newRig(t, nil)
			r.checkSettles()
			r.RefuseWildcards(after)
			var err error
			r.listener, err = r.Listen(":0")
			require.NoError(t, err)
			defer r.listener.Close()
			checkError(t, errorOf(r.Listen(":"+portOf(r.listener))), syscall.EADDRINUSE, "listen")
			for _, ip := range []netip.Addr{r.link.Addr, r.link.Addr6, r.link.LinkLocal} {
				r.address = r.at(ip.String())
				dialer, accepted := r.pair(r.address)
				u := r.newUD(nil)
				wait := r.startDialUD(u, nil)
				require.NoError(t, errorOf(r.next().AcceptUD(r.ctx, u, nil)))
				require.NoError(t, errors.Join(errorOf(wait()), u.Close(), dialer.Close(), accepted.Close()))
			}
		})
	}
}
