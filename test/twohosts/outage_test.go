package twohosts

import (
	"errors"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

// Mending the wire takes a varying time, so the outage that ends is well within the
// 6 s. The second one does not end, and shows how long the connections keep trying.
func TestTheDefaultsOutlastSixSecondsOfLoss(t *testing.T) {
	device.OnlyFull(t, "it waits through two outages")
	rxe.CheckLeaks(t)
	peer, ctx := rxe.RequirePeer(t), cmtest.Context(t)
	echoes := map[string]func() error{}
	for _, m := range cmtest.Managers {
		s, host := startServer(peer, m), openWire(t, peer, m)
		ep, conn := s.dial(t, host, echo, nil), s.dialStream(t, host, echo, nil)
		checkEcho(t, ep)
		checkStreamEcho(t, conn)
		echoes[m.Name+" endpoint"] = func() error { return errors.Join(ep.Send(ctx, nil), errorOf(ep.Recv(ctx, nil))) }
		echoes[m.Name+" stream"] = func() error {
			return errors.Join(errorOf(conn.Write([]byte{1})), errorOf(io.ReadFull(conn, make([]byte, 1))))
		}
	}
	duringOutage := func(check func(name string, took time.Duration, err error)) *sync.WaitGroup {
		peer.Cut()
		var all sync.WaitGroup
		for name, echo := range echoes {
			all.Go(func() {
				start := time.Now()
				err := echo()
				t.Logf("%s: %v after %v", name, err, time.Since(start).Round(time.Millisecond))
				check(name, time.Since(start), err)
			})
		}
		return &all
	}

	echoed := duringOutage(func(name string, took time.Duration, err error) {
		assert.NoError(t, err, name)
		assert.Greater(t, took, 3*time.Second, "%s: the wire lost nothing", name)
	})
	time.Sleep(4 * time.Second)
	peer.Restore()
	echoed.Wait()
	require.False(t, t.Failed())

	// The last try comes one AckTimeout before the failure.
	const ackTimeout = 2148 * time.Millisecond
	duringOutage(func(name string, took time.Duration, err error) {
		assert.ErrorIs(t, err, rc.ErrUnreachable, name)
		assert.Greater(t, took, 6*time.Second+ackTimeout, name)
	}).Wait()
	peer.Restore()
}
