package ud_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

func BenchmarkRoundTrip(b *testing.B) {
	for _, mode := range []uverbs.WaitMode{uverbs.WaitAuto, uverbs.WaitPoll, uverbs.WaitSleep} {
		b.Run(mode.String(), func(b *testing.B) {
			ctx, h, p := b.Context(), cmtest.SCM.NewHost(b), make([]byte, 64)
			near, far := newUD(b, h, &ud.Config{Wait: mode}), newUD(b, h, &ud.Config{Wait: mode})
			echo(ctx, far)
			b.ReportAllocs()
			for b.Loop() {
				if err := errors.Join(near.SendTo(ctx, p, far.LocalAddr()), errOf(near.RecvMessage(ctx, p))); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

// BenchmarkSendToManyPeers takes its peers in turn, so each send looks one up.
func BenchmarkSendToManyPeers(b *testing.B) {
	ctx, h, p := b.Context(), cmtest.SCM.NewHost(b), make([]byte, 64)
	near, far := newUD(b, h, nil), newUD(b, h, nil)
	peers := make([]ud.Addr, 1000)
	for i := range peers {
		peers[i] = far.LocalAddr().WithQKey(uint32(i + 1))
		require.NoError(b, near.SendTo(ctx, p, peers[i]))
	}
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		if err := near.SendTo(ctx, p, peers[i%len(peers)]); err != nil {
			b.Fatal(err)
		}
	}
}
