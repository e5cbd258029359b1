package rc_test

import (
	"bytes"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

// onLink runs a script in which $0 is the link's interface, and $1 an address next to its own.
func onLink(t *testing.T, link device.Link, script string) {
	out, err := exec.Command("sh", "-ec", script, link.Netdev, link.Addr.Next().String()).CombinedOutput()
	require.NoError(t, err, string(out))
}

func onLinux61(t *testing.T) bool {
	release, err := os.ReadFile("/proc/sys/kernel/osrelease")
	require.NoError(t, err)
	return bytes.HasPrefix(release, []byte("6.1."))
}

const (
	// Without a MAC address of the neighbour's own, soft-RoCE would loop its packets back.
	addNeighbour = "ip neigh replace $1 dev $0 lladdr 02:00:00:00:00:99"
	// A dummy interface that asks for its neighbours never hears from one.
	silenceNeighbour = "ip link set $0 arp on; ip neigh flush dev $0 nud all"
)

func TestASendThatThisHostRefusesIsBlamedOnlyOnWhatItShows(t *testing.T) {
	device.OnlyRXE(t, "the kernel's network refuses the packets")
	device.OnlyFull(t, "it waits for a neighbour to fail, and test/model has the same errors")
	device.CheckLeaks(t)
	link := rxe.NewLink(t, nil).Link
	dev, ctx := openBareOn(t, link), cmtest.Context(t)
	for _, c := range []struct {
		spoil, mend, want string
		refused           bool // by this host's IP layer
	}{
		{"true", "true", "has carried nothing yet (", false},
		{"tc qdisc add dev $0 clsact; tc filter add dev $0 egress matchall action drop", "tc qdisc del dev $0 clsact", "failed on this side", true},
		{silenceNeighbour, "ip link set $0 arp off", link.Addr.Next().String() + " does not answer", false},
		{"ip link set $0 mtu 576", "true", "has an MTU of 576", true},
	} {
		if c.refused && onLinux61(t) {
			continue // that kernel never completes the send, as test/interop shows
		}
		onLink(t, link, addNeighbour)
		p := dev.prepare(t, &rc.Config{AckTimeout: time.Millisecond})
		peer := dev.peer(p)
		peer.Path.GID = link.Addr.Next().As16()
		e, err := p.Connect(peer)
		require.NoError(t, err)
		onLink(t, link, c.spoil)
		err = e.SendFrom(ctx, register(t, e, make([]byte, 1000)))
		onLink(t, link, c.mend)
		assert.ErrorContains(t, err, c.want)
		assert.NotRegexp(t, "container|firewall|Region", err)
		assert.NoError(t, e.Close())
	}
}
