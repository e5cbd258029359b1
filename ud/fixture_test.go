package ud_test

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/ud"
)

func TestMain(m *testing.M) { device.Main(m) }

// oneHost is for a test in which the connection manager plays no part.
func oneHost(t *testing.T) (context.Context, *cmtest.Host) {
	device.CheckLeaks(t)
	return cmtest.Context(t), cmtest.SCM.NewHost(t)
}

func newUD(t testing.TB, h *cmtest.Host, cfg *ud.Config) *ud.Endpoint {
	t.Helper()
	u, err := h.NewUD(cfg)
	require.NoError(t, err)
	return u
}

// at returns the address of u on another GID.
func at(u *ud.Endpoint, ip netip.Addr) ud.Addr {
	return ud.NewAddr(ip.As16(), u.LocalAddr().QPN(), u.LocalAddr().QKey())
}

// briefly returns a context for a call that is meant to block until it ends.
func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func payload(seed, n int) []byte {
	p := make([]byte, n)
	for i := range p {
		p[i] = byte(seed*31 + i + i>>8)
	}
	return p
}

func errOf[T any](_ T, err error) error { return err }

// wantDatagram returns its sender. Datagrams within one device are neither
// lost nor reordered, so this also shows that no other came before it.
func wantDatagram(t *testing.T, ctx context.Context, u *ud.Endpoint, want []byte) ud.Addr {
	t.Helper()
	p := make([]byte, len(want)+41)
	n, from, err := u.RecvFrom(ctx, p)
	require.NoError(t, err)
	require.Equal(t, string(want), string(p[:n]))
	return from
}

// wantExchange sends from a to the address of b, and replies to the sender.
func wantExchange(t *testing.T, ctx context.Context, a, b *ud.Endpoint, to ud.Addr) (sender ud.Addr) {
	t.Helper()
	require.NoError(t, a.SendTo(ctx, []byte("ping"), to))
	sender = wantDatagram(t, ctx, b, []byte("ping"))
	require.NoError(t, b.SendTo(ctx, []byte("pong"), sender))
	require.Equal(t, to, wantDatagram(t, ctx, a, []byte("pong")), "the sender of the reply")
	return sender
}

// echo returns datagrams to their senders, until u is closed.
func echo(ctx context.Context, u *ud.Endpoint) (wait func() (int, error)) {
	return cmtest.Go(func() (count int, err error) {
		for p := make([]byte, u.MaxPayload()); ; count++ {
			n, from, err := u.RecvFrom(ctx, p)
			if err == nil {
				err = u.SendTo(ctx, p[:n], from)
			}
			if err != nil {
				return count, err
			}
		}
	})
}
