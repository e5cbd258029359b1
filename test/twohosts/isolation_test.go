package twohosts

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
)

func TestUnreachablePeerDelaysNoOther(t *testing.T) {
	device.OneKernel(t, "it waits for neighbours that do not answer")
	rxe.CheckLeaks(t)
	peer := rxe.RequirePeer(t)
	s, host := startServer(peer, cmtest.SCM), openWire(t, peer, cmtest.SCM)
	u, err := host.NewUD(nil)
	require.NoError(t, err)
	near, err := host.NewUD(nil)
	require.NoError(t, err)
	far := ud.NewAddr(peer.Remote.Addr.As16(), 17, cr.UDQKey)
	small := &rc.Config{MaxMessage: 64, AckTimeout: time.Minute, ProbeTimeout: time.Minute}

	// These use the adapter, listener and UD endpoint that the stuck call is on.
	handshake := func(t *testing.T) {
		dialed, accepted := host.Pair(t, small, small)
		require.NoError(t, dialed.Close())
		require.NoError(t, accepted.Close())
	}
	datagram := func(t *testing.T) {
		ctx := cmtest.Context(t)
		u.Forget(near.LocalAddr())
		require.NoError(t, u.SendTo(ctx, nil, near.LocalAddr()))
		require.NoError(t, errorOf(near.RecvMessage(ctx, nil)))
	}
	others := func(t *testing.T) {
		handshake(t)
		datagram(t)
		host.Introduce(t, near, u)
	}
	others(t)

	peer.BlockRoCE()
	t.Run("Dial at its probe", func(t *testing.T) {
		checkOvertaken(t, "rc.(*Endpoint).Probe(", others, func(ctx context.Context) error {
			return errorOf(host.Dial(ctx, s.address, nil, small))
		})
	})

	peer.Cut()
	forgetNeighbours(t, peer.Local)
	t.Run("Dial at TCP", func(t *testing.T) {
		checkOvertaken(t, "cr.(*Poller).Connect(", others, func(ctx context.Context) error {
			return errorOf(host.Dial(ctx, s.address, nil, small))
		})
	})
	t.Run("SendTo at its address handle", func(t *testing.T) {
		checkOvertaken(t, "uverbs.(*PD).NewAH(", others, func(context.Context) error {
			return u.SendTo(t.Context(), nil, far)
		})
	})
	t.Run("Accept at its move to RTR", func(t *testing.T) {
		poller, err := cr.NewPoller(nil)
		require.NoError(t, err)
		defer poller.Close()
		checkOvertaken(t, "uverbs.(*QP).Modify(", others, func(ctx context.Context) error {
			// The request comes by loopback, and names the GID that is cut off.
			refused := cmtest.Go(func() (*cr.Record, error) {
				return poller.Connect(ctx, netip.MustParseAddrPort(host.Address), func(netip.AddrPort) (cr.Message, error) {
					return cr.Message{Type: cr.RC, QPN: far.QPN(), GID: far.GID(), MTU: 1024}, nil
				})
			})
			defer func() { _, _ = refused() }()
			req, err := host.Listener.Next(ctx)
			if err != nil {
				return err
			}
			return errorOf(req.Accept(ctx, nil, small))
		})
	})
}

// checkOvertaken checks that others can run from start to end while stuck is
// inside function. The kernel gives a silent neighbour up after a second, which
// a loaded machine may need for others; but calls that wait for each other
// would not overtake in any number of rounds.
func checkOvertaken(t *testing.T, function string, others func(*testing.T), stuck func(context.Context) error) {
	for range 20 {
		ctx, cancel := context.WithCancel(cmtest.Context(t))
		result := make(chan error, 1)
		go func() { result <- stuck(ctx) }()
		cmtest.Eventually(t, "the call is stuck", func() bool { return goroutinesIn(function) > 0 || len(result) > 0 })
		others(t)
		overtaken := goroutinesIn(function) > 0
		cancel()
		err := <-result
		require.Error(t, err, "a call to the unreachable peer succeeded")
		if t.Log(err); overtaken {
			return
		}
	}
	t.Fatalf("the other calls never finished while one was in %s", function)
}

// forgetNeighbours makes the kernel ask for the other host's hardware address again.
func forgetNeighbours(t *testing.T, link rxe.Link) {
	netdev, err := netlink.LinkByName(link.Netdev)
	require.NoError(t, err)
	neighbours, err := netlink.NeighList(netdev.Attrs().Index, netlink.FAMILY_V4)
	require.NoError(t, err)
	for _, neighbour := range neighbours {
		require.NoError(t, netlink.NeighDel(&neighbour))
	}
}
