package model_test

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
)

func TestASendWithNoAnswerIsBlamedOnlyOnWhatTheHostShows(t *testing.T) {
	device.Logic(t)
	if !model.Enter(t, roce.on(model.Config{})) {
		return
	}
	h, ctx := first.host(t, cmtest.SCM), cmtest.Context(t)
	_, port := first.describe(t)
	netdev, err := netlink.LinkByName(port.Netdev)
	require.NoError(t, err)
	neighbour := func(state int) func() error {
		return func() error {
			return netlink.NeighSet(&netlink.Neigh{
				LinkIndex: netdev.Attrs().Index, IP: port.Addr.AsSlice(), State: state, HardwareAddr: net.HardwareAddr{2, 0, 0, 0, 0, 1},
			})
		}
	}
	for _, c := range []struct {
		change func() error
		says   string
	}{
		{neighbour(netlink.NUD_STALE), "has carried nothing yet ("},
		{neighbour(netlink.NUD_FAILED), "the neighbour " + port.Addr.String() + " does not answer"},
		{func() error { return netlink.LinkSetMTU(netdev, 576) }, port.Netdev + " has an MTU of 576"},
	} {
		_, accepted := h.Pair(t, nil, &rc.Config{AckTimeout: time.Millisecond})
		require.NoError(t, model.Cut(true))
		require.NoError(t, c.change())
		_ = accepted.Send(ctx, make([]byte, 1000)) // Flush has the error in any case
		err := accepted.Flush(ctx)
		cmtest.WantError(t, err, rc.ErrUnreachable, c.says)
		assert.NotContains(t, err.Error(), "firewall", "the dialer's probe has passed")
		require.NoError(t, model.Cut(false))
	}
}
