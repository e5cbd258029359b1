package lifetime

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
)

func pinnedBytes(t *testing.T) (pinned int64) {
	if device.OnModel() {
		counts, err := model.Count()
		require.NoError(t, err)
		return counts.Total.PinnedBytes
	}
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(t, err)
	_, rest, _ := strings.Cut(string(status), "\nVmPin:")
	require.NoError(t, second(fmt.Sscan(rest, &pinned)))
	return pinned << 10
}

func TestLiveCountsAgreeWithTheKernel(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		link := device.RequireIsolated(t)
		_, chargedBefore := cmtest.Charged(t, link.Name)
		pinnedBefore := pinnedBytes(t)
		h := newHost(t, m)
		want := func(when string, qps, ahs int) {
			t.Helper()
			if m.HandshakeQP && when != "closed" {
				qps, ahs = qps+1, ahs+1
			}
			all, charged := census(t, h)
			s := all.Objects
			assert.Equal(t, [2]int{qps, ahs}, [2]int{s.QPs, s.AHs}, when+": QPs and AHs")
			assert.Equal(t, charged-chargedBefore, s.PDs+s.MRs+s.CQs+s.QPs+s.AHs, when+": objects")
			if device.OnModel() && qps > 0 {
				// PinnedBytes counts MRs, and mlx5 pins its queues too.
				assert.Less(t, s.PinnedBytes, pinnedBytes(t)-pinnedBefore, when+": pinned bytes")
				return
			}
			assert.Equal(t, pinnedBytes(t)-pinnedBefore, s.PinnedBytes, when+": pinned bytes")
		}
		want("open", 0, 0)
		idle := h.Stats().Objects
		dialer, _ := h.Pair(t, nil, nil)
		require.NoError(t, second(dialer.Register(make([]byte, 10_000)[100:])))
		want("with RC", 2, 0)
		u := cmtest.NewSide(t, h).Datagrams
		h.Introduce(t, u, u)
		want("with UD", 3, 2)
		h.StreamPair(t, nil)
		want("with a stream", 5, 2)
		require.NoError(t, errors.Join(u.Close(), dialer.Close()))
		// The dialer's peer gives its QP up too, when it hears.
		cmtest.Eventually(t, "only the stream's QPs are left", func() bool { return h.Stats().Objects.QPs == idle.QPs+2 })
		want("with a stream alone", 2, 0)
		require.NoError(t, h.Close())
		want("closed", 0, 0)
	})
}

func TestDroppedDatagramsAreCountedBeyondTheirEndpoint(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		ctx, h := cmtest.Context(t), newHost(t, m)
		for dropped := range uint64(2) {
			u := cmtest.NewSide(t, h).Datagrams
			for _, room := range []int{2, 1} {
				require.NoError(t, u.SendTo(ctx, []byte("ab"), u.LocalAddr()))
				_, err := u.RecvMessage(ctx, make([]byte, room))
				require.Equal(t, room == 1, errors.Is(err, io.ErrShortBuffer))
			}
			require.NoError(t, u.Close())
			assert.Equal(t, uint64(1), u.Stats().Dropped, "the endpoint's count")
			assert.Equal(t, dropped+1, h.Stats().DatagramsDropped, "the adapter's count")
		}
	})
}

func TestHandshakesAreCountedAndLogged(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		var book cmtest.Logbook
		ctx, link := cmtest.Context(t), device.Require(t)
		h := m.NewHostOn(t, link, link.Addr, cmtest.Options{Logger: book.Logger()})
		h.Pair(t, nil, nil)
		assert.Zero(t, h.Stats().Handshakes.HandshakesFailed, "failed handshakes")
		assert.Equal(t, 2, h.Stats().Handshakes.Records[cr.StateConnected], "connected records")

		dialed := cmtest.Go(func() (io.Closer, error) { return h.Dial(ctx, h.Address, nil, nil) })
		req, err := h.Listener.Next(ctx)
		require.NoError(t, err)
		require.NoError(t, req.Reject(nil))
		_, rejected := errors.AsType[*cr.RejectError](second(dialed()))
		require.True(t, rejected, "the dial was not rejected")
		require.NoError(t, h.Close())
		assert.Equal(t, uint64(2), h.Stats().Handshakes.HandshakesFailed, "failed handshakes") // once on each side

		for msg, want := range map[string]struct {
			level slog.Level
			lines int
		}{"connected": {slog.LevelDebug, 2}, "handshake failed": {slog.LevelInfo, 2}, "adapter closed": {slog.LevelDebug, 1}} {
			lines := book.Find(msg)
			assert.Equal(t, want.lines, len(lines), "lines that say "+msg)
			for _, line := range lines {
				assert.Equal(t, want.level, line.Level)
				assert.Equal(t, link.Name, line.Device)
				if msg == "handshake failed" {
					assert.Contains(t, line.Err, "rejected")
				}
			}
		}
	})
}
