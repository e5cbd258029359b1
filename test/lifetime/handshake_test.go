package lifetime

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// wantIdle waits until an adapter holds what it did before some handshakes.
func wantIdle(t *testing.T, a cmtest.Adapter, before cmtest.Stats) {
	t.Helper()
	cmtest.Eventually(t, "the adapter is as it was", func() bool {
		now := a.Stats()
		return len(now.Handshakes.Records) == 0 && fmt.Sprint(now.Objects) == fmt.Sprint(before.Objects)
	})
}

// The steps of a handshake differ between managers, so this cuts it at times
// spread over its length. Package scm also stops it at each message.
func TestEitherSideCanCancelAtAnyMoment(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		for _, transport := range handshakes {
			for _, who := range []string{"dialer", "listener"} {
				t.Run(fmt.Sprint(transport, "/", who), func(t *testing.T) {
					h := newHost(t, m)
					side := cmtest.NewSide(t, h)
					idle := stats(t, h)
					device.CheckLeaks(t)
					start := time.Now()
					require.True(t, cutHandshake(t, h, side, transport, who, cmtest.Patience), "a handshake that nobody cancelled failed")
					length, cuts, completed := time.Since(start), cmtest.Scale(8, 100), 0
					for i := range cuts {
						if cutHandshake(t, h, side, transport, who, length*time.Duration(i)/time.Duration(cuts)) {
							completed++
						}
					}
					wantIdle(t, h, idle)
					assert.NotEqual(t, cuts, completed, "no handshake was cut short")
					t.Logf("%d cancellations, %d of them too late", cuts, completed)
				})
			}
		}
	})
}

// cutHandshake cancels one side after a while, and reports whether both had finished.
func cutHandshake(t *testing.T, h *cmtest.Host, side cmtest.Side, transport cmtest.Transport, who string, after time.Duration) bool {
	t.Helper()
	// A listener of its own keeps an abandoned request from the next round.
	l, err := h.Listen(cmtest.AnyPort(h.Link.Addr))
	require.NoError(t, err)
	defer l.Close()
	whole := cmtest.Context(t)
	waiting, stopWaiting := context.WithCancel(whole)
	defer stopWaiting()
	cut, cancel := context.WithCancel(whole)
	defer cancel()
	dialCtx, answerCtx := cut, whole
	if who == "listener" {
		dialCtx, answerCtx = whole, cut
	}
	if after == 0 {
		cancel()
	}
	answered := cmtest.Go(func() (cmtest.Line, error) {
		req, err := l.Next(waiting)
		if err != nil {
			return cmtest.Line{}, err
		}
		return side.Answer(answerCtx, req)
	})
	dialed := cmtest.Go(func() (cmtest.Line, error) {
		defer stopWaiting()
		return side.Call(dialCtx, transport, l.Addr().String(), nil)
	})
	// A timer can be later than a whole handshake.
	for start := time.Now(); time.Since(start) < after && waiting.Err() == nil; {
		runtime.Gosched()
	}
	if waiting.Err() == nil {
		cancel()
	}

	completed := true
	for name, wait := range map[string]func() (cmtest.Line, error){"dialer": dialed, "listener": answered} {
		line, err := wait()
		switch {
		case err == nil:
			defer line.Close()
		case whole.Err() != nil:
			t.Fatalf("the %s hung: %v", name, err)
		case name == who && !errors.Is(err, context.Canceled):
			t.Errorf("the %s that was cancelled got: %v", name, err)
		}
		completed = completed && err == nil
	}
	return completed
}

func TestEitherSideCanBeKilled(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		ctx, link := cmtest.Context(t), device.Require(t)
		h := m.NewHostOn(t, link, link.Addr, cmtest.Options{HandshakeTimeout: cmtest.Patience, KeepAlive: 3 * time.Second})
		h.CacheAH(t)
		side := cmtest.NewSide(t, h)
		idle := stats(t, h)
		agent := m.StartAgent(t)

		// One death ends all of these.
		var established []cmtest.Line
		for _, transport := range []cmtest.Transport{cmtest.RC, cmtest.Stream} {
			line, err := side.Call(ctx, transport, agent.Address(transport), nil)
			require.NoError(t, err)
			require.NoError(t, line.Ping())
			established = append(established, line)
		}
		held := cmtest.Go(func() (cmtest.Line, error) {
			return side.Call(ctx, cmtest.RC, cmtest.HostPort(agent.Address(cmtest.RC)), []byte(cmtest.Hold))
		})
		assert.Equal(t, cmtest.Hold, agent.ReadLine(), "the agent's word")
		agent.Call(t, cmtest.RC, h.Address)
		req, err := h.Listener.Next(ctx)
		require.NoError(t, err)

		agent.Kill()
		assert.Error(t, second(held()), "the dial to a dead listener")
		answering := ctx
		if m.HandshakeQP {
			// Only a timeout ends the wait for its confirmation.
			var cancel context.CancelFunc
			answering, cancel = context.WithTimeout(ctx, time.Second)
			defer cancel()
		}
		assert.Error(t, second(side.Answer(answering, req)), "the answer to a dead dialer")
		assert.NoError(t, ctx.Err())
		for _, line := range established {
			assert.Error(t, second(line.Read(make([]byte, 1))), "a read from a dead peer")
			require.NoError(t, line.Close())
		}
		wantIdle(t, h, idle)
	})
}
