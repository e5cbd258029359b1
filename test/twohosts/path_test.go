package twohosts

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

func TestHostsAgreeOnTheSmallerMTU(t *testing.T) {
	device.OneKernel(t, "it tests the handshake")
	for _, c := range []struct {
		dialer, listener int
		want             uverbs.MTU
	}{{9000, 1500, 1024}, {1500, 9000, 1024}, {9000, 2200, 2048}} {
		t.Run(fmt.Sprintf("%d to %d", c.dialer, c.listener), func(t *testing.T) {
			rxe.CheckLeaks(t)
			peer := rxe.RequirePeer(t)
			peer.SetMTU(c.dialer, c.listener)
			s, host := startServer(peer, cmtest.SCM), openWire(t, peer, cmtest.SCM)

			ep, remote := s.dialShared(t, host, nil)
			assert.Equal(t, c.want, ep.Info().MTU)
			checkEcho(t, ep)
			checkRead(t, ep, remote, 64<<10)
			checkStreamEcho(t, s.dialStream(t, host, echo, nil))
			u, to := s.dialUD(t, host)
			checkDatagramEcho(t, u, to, int(c.want))
		})
	}
}

func TestDialExplainsThatRoCEIsBlocked(t *testing.T) {
	device.OneKernel(t, "it tests the handshake")
	rxe.CheckLeaks(t)
	peer := rxe.RequirePeer(t)
	s, host, ctx := startServer(peer, cmtest.SCM), openWire(t, peer, cmtest.SCM), cmtest.Context(t)
	peer.BlockRoCE()

	const soon, never = 100 * time.Millisecond, time.Minute
	for _, c := range []struct {
		name  string
		err   error
		cause error
	}{
		{"Dial", errorOf(host.Dial(ctx, s.address, nil, &rc.Config{ProbeTimeout: never, AckTimeout: quickAck})), uverbs.StatusRetryExceeded},
		{"Dial in a hurry", errorOf(host.Dial(ctx, s.address, nil, &rc.Config{ProbeTimeout: soon, AckTimeout: never})), os.ErrDeadlineExceeded},
		{"DialStream", errorOf(host.DialStream(ctx, s.streamAddress, &rc.StreamConfig{ProbeTimeout: soon})), rc.ErrUnreachable},
	} {
		checkCause(t, c.name, c.err, c.cause)
		for _, want := range []string{
			rc.ErrUnreachable.Error(), "from GID " + peer.Local.Addr.String(), "to GID " + peer.Remote.Addr.String(),
			"firewall", "UDP port 4791",
		} {
			assert.Contains(t, fmt.Sprint(c.err), want, "the error of %s lacks %q: %v", c.name, want, c.err)
		}
	}

	// Without the probe the handshake succeeds, which shows that TCP is open.
	unproven := s.dial(t, host, echo, &rc.Config{ProbeTimeout: -1})
	peer.Restore()
	checkEcho(t, unproven)
	checkEcho(t, s.dial(t, host, echo, nil))
}
