package paths_test

import (
	"errors"
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

func TestTheDialersGIDThatReachesTheListenerIsUsed(t *testing.T) {
	device.OneKernel(t, logic)
	twoHosts(t, "1500", "addr add 10.71.200.2/24 dev c0", "addr add 10.71.201.2/24 dev c0", vlan("7", "1500", "1500"))
	eachWithSocket(t, func(t *testing.T, m cmtest.Manager) {
		server, client := open(t, m, "srv", "10.7.0.1"), open(t, m, "cli", "10.71.200.2", "10.71.201.2", "10.7.0.2")
		everything(t, client, server, "127.0.0.1", "10.7.0.2", "10.7.0.1")
		// A handshake by another device, and by the dialer's untagged address.
		for _, host := range []string{rxe.Require(t).Addr.String(), "10.71.200.2"} {
			_, accepted := connect(t, client, server, host)
			assert.Equal(t, "10.7.0.2", accepted.Path.GID.String(), host)
		}
	})
}

func TestADatagramsSourceFollowsTheRoutes(t *testing.T) {
	device.OneKernel(t, logic)
	// The peer's address is most like the untagged one, and is routed through the VLAN.
	twoHosts(t, "1500", "addr add 10.1.0.2/24 dev c0", vlan("20", "1500", "1500"), "addr add 10.1.1.1/32 dev s0.20",
		"route add 10.1.1.0/24 via 10.20.0.1 dev c0.20 table 500")
	server, client := open(t, cmtest.SCM, "srv", "10.1.1.1"), open(t, cmtest.SCM, "cli", "10.1.0.2", "10.20.0.2")
	from, to := newUD(t, client), newUD(t, server)
	assert.Equal(t, "10.20.0.2", datagram(t, from, to, addrOf(to, "10.1.1.1"), 8))
}

func TestARailBehindARuleOnItsSourceAddress(t *testing.T) {
	device.OneKernel(t, logic)
	// The main route leaves by the management interface, from which nothing comes back.
	management := rxe.RequireGuest(t)
	twoHosts(t, "1500", "addr add 10.1.0.1/24 dev s0", "addr add 10.2.0.2/24 dev c0", "route add 10.2.0.2 dev s0 table 500",
		"route add 10.2.0.2 dev s0", "route add 10.1.0.1 dev c0 table 20")
	change(t, "rule del pref 400", "rule add pref 400 from 10.2.0.2 iif lo lookup 20")
	change(t, "route del 10.1.0.1 table 500", "route add 10.1.0.1 dev "+management.Netdev+" src "+management.Addr.String()+" table 500")
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		everything(t, open(t, m, "cli", "10.2.0.2"), open(t, m, "srv", "10.1.0.1"), "10.1.0.1", "10.2.0.2", "10.1.0.1")
	})
}

// Soft-RoCE drops a packet that arrives in a VRF, so only a handshake can be shown.
func TestAHandshakeBetweenVRFs(t *testing.T) {
	device.OneKernel(t, logic)
	rxe.RequireGuest(t)
	change(t, "link del red\nlink del blue", "link add red up type vrf table 30", "link add blue up type vrf table 31")
	twoHosts(t, "1500", "link set s0 master red", "link set c0 master blue", "addr add 10.1.0.1/24 dev s0", "addr add 10.1.0.2/24 dev c0",
		"route add 10.9.0.0/24 via 10.1.0.1 table 31")
	server, client := open(t, cmtest.SCM, "srv", "10.1.0.1"), open(t, cmtest.SCM, "cli", "10.1.0.2")
	assert.Equal(t, "cli", deviceFor(t, "10.9.0.9"))
	for _, host := range []string{"10.1.0.1", "127.0.0.1"} {
		toServer, toClient := introduce(t, client, server, newUD(t, client), newUD(t, server), host)
		assert.Equal(t, "10.1.0.1 10.1.0.2", toServer.GID().String()+" "+toClient.GID().String(), host)
	}
}

func TestADeviceIsFoundByARuleOnItsAddress(t *testing.T) {
	device.OneKernel(t, logic)
	link := rxe.NewLink(t, nil)
	device.CheckLeaks(t)
	for from, peer := range map[netip.Addr]string{link.Addr: "198.51.100.9", link.Addr6: "2001:db8::9"} {
		ip(t, "route add "+peer+" dev "+link.Netdev+" table 20")
		rule := netlink.NewRule()
		rule.Src, rule.Table = &net.IPNet{IP: from.AsSlice(), Mask: net.CIDRMask(from.BitLen(), from.BitLen())}, 20
		require.NoError(t, netlink.RuleAdd(rule))
		t.Cleanup(func() { assert.NoError(t, netlink.RuleDel(rule)) })
		assert.Equal(t, link.Name, deviceFor(t, peer), peer)
	}
}

func TestADialToAnotherDevicesAddressNamesBoth(t *testing.T) {
	device.OneKernel(t, logic)
	dialed, other := rxe.RequireGuest(t), rxe.NewLink(t, nil)
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		err, _ := refused(t, open(t, m, dialed.Name), open(t, m, other.Name), dialed.Addr.String())
		refusal, ok := errors.AsType[*scm.RejectError](err)
		require.True(t, ok, err)
		assert.Contains(t, refusal.Reason, dialed.Name)
		assert.Contains(t, refusal.Reason, other.Name)
	})
}
