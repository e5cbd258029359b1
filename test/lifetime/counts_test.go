package lifetime

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"testing"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
)

func pinnedBytes(t *testing.T) (pinned int64) {
	status, err := os.ReadFile("/proc/self/status")
	check(t, err)
	_, rest, _ := strings.Cut(string(status), "\nVmPin:")
	check(t, second(fmt.Sscan(rest, &pinned)))
	return pinned << 10
}

func TestLiveCountsAgreeWithTheKernel(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		link := rxe.RequireGuest(t)
		_, chargedBefore := cmtest.Charged(t, link.Name)
		pinnedBefore := pinnedBytes(t)
		h := newHost(t, m)
		want := func(when string, qps, ahs int) {
			t.Helper()
			s := objects(h)
			_, charged := cmtest.Charged(t, link.Name)
			wantEqual(t, when+": QPs and AHs", [2]int{s.QPs, s.AHs}, [2]int{qps, ahs})
			wantEqual(t, when+": objects", s.PDs+s.MRs+s.CQs+s.QPs+s.AHs, charged-chargedBefore)
			wantEqual(t, when+": pinned bytes", s.PinnedBytes, pinnedBytes(t)-pinnedBefore)
		}
		want("open", 0, 0)
		dialer, _ := h.Pair(t, nil, nil)
		check(t, second(dialer.Register(make([]byte, 10_000)[100:])))
		want("with RC", 2, 0)
		u := cmtest.NewSide(t, h).Datagrams
		h.Introduce(t, u, u)
		want("with UD", 3, 2)
		h.StreamPair(t, nil)
		want("with a stream", 5, 2)
		check(t, errors.Join(u.Close(), dialer.Close()))
		// The dialer's peer gives its QP up too, when it hears.
		cmtest.Eventually(t, "only the stream's QPs are left", func() bool { return objects(h).QPs == 2 })
		want("with a stream alone", 2, 0)
		check(t, h.Close())
		want("closed", 0, 0)
	})
}

func TestDroppedDatagramsAreCountedBeyondTheirEndpoint(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		ctx, h := cmtest.Context(t), newHost(t, m)
		for dropped := range uint64(2) {
			u := cmtest.NewSide(t, h).Datagrams
			for _, room := range []int{2, 1} {
				check(t, u.SendTo(ctx, []byte("ab"), u.LocalAddr()))
				if _, err := u.RecvMessage(ctx, make([]byte, room)); errors.Is(err, io.ErrShortBuffer) != (room == 1) {
					t.Fatalf("2 bytes into a buffer of %d: %v", room, err)
				}
			}
			check(t, u.Close())
			wantEqual(t, "the endpoint's count", u.Stats().Dropped, 1)
			wantEqual(t, "the adapter's count", h.Stats().DatagramsDropped, dropped+1)
		}
	})
}

func TestHandshakesAreCountedAndLogged(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		var book cmtest.Logbook
		ctx, link := cmtest.Context(t), rxe.Require(t)
		h := m.NewHostOn(t, link, link.Addr, cmtest.Options{Logger: book.Logger()})
		h.Pair(t, nil, nil)
		wantEqual(t, "failed handshakes", h.Stats().Handshakes.HandshakesFailed, 0)
		wantEqual(t, "connected records", h.Stats().Handshakes.Records[cr.StateConnected], 2)

		dialed := cmtest.Go(func() (io.Closer, error) { return h.Dial(ctx, h.Address, nil, nil) })
		req, err := h.Listener.Next(ctx)
		check(t, err)
		check(t, req.Reject(nil))
		if _, rejected := errors.AsType[*cr.RejectError](second(dialed())); !rejected {
			t.Fatal("the dial was not rejected")
		}
		check(t, h.Close())
		wantEqual(t, "failed handshakes", h.Stats().Handshakes.HandshakesFailed, 2) // once on each side

		for msg, want := range map[string]struct {
			level slog.Level
			lines int
		}{"connected": {slog.LevelDebug, 2}, "handshake failed": {slog.LevelInfo, 2}, "adapter closed": {slog.LevelDebug, 1}} {
			lines := book.Find(msg)
			wantEqual(t, "lines that say "+msg, len(lines), want.lines)
			for _, line := range lines {
				if line.Level != want.level || line.Device != link.Name || msg == "handshake failed" && !strings.Contains(line.Err, "rejected") {
					t.Errorf("%+v; want level %v, the device, and the cause of a failure", line, want.level)
				}
			}
		}
	})
}
