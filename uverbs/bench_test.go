package uverbs_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"

	"github.com/purerdma/purerdma/uverbs"
)

// benchmarkPair returns two RC QPs that complete on one CQ, and a buffer.
func benchmarkPair(b *testing.B) (from, to end, mr *uverbs.MR) {
	r := newRig(b, device.Require(b), uverbs.RouteAuto)
	from, to = r.pair(uverbs.QPConfig{Type: uverbs.RC, SendCQ: keep(r, must(r.dev.NewCQ(63))), Caps: uverbs.QPCaps{SendDepth: 63}})
	b.ReportAllocs()
	return from, to, r.sink(128)
}

func BenchmarkPollEmpty(b *testing.B) {
	e, _, _ := benchmarkPair(b)
	var got [8]uverbs.Completion
	for b.Loop() {
		must(e.cq.Poll(got[:]))
	}
}

// BenchmarkSend times one message of 64 bytes from its post to its arrival.
func BenchmarkSend(b *testing.B) {
	for _, mode := range waitModes[:3] {
		b.Run(mode.String(), func(b *testing.B) {
			from, to, mr := benchmarkPair(b)
			send, receive := uverbs.SendRequest{SGEs: part(mr, 0, 64)}, uverbs.RecvRequest{SGEs: part(mr, 64, 64)}
			var got [1]uverbs.Completion
			for i := 0; b.Loop(); i++ {
				require.NoError(b, to.PostRecv(receive))
				// A completion now and then keeps the send queue from filling.
				completions := 1
				if send.Flags = 0; i%32 == 0 {
					send.Flags, completions = uverbs.SendSignaled, 2
				}
				require.NoError(b, from.PostSend(send))
				for range completions {
					must(to.cq.Wait(b.Context(), mode, got[:]))
				}
			}
		})
	}
}

// BenchmarkWriteBatch times 32 writes of 64 bytes with one doorbell.
func BenchmarkWriteBatch(b *testing.B) {
	from, _, mr := benchmarkPair(b)
	batch := make([]uverbs.SendRequest, 32)
	for i := range batch {
		batch[i] = uverbs.SendRequest{Op: uverbs.OpWrite, SGEs: part(mr, 0, 64), RemoteAddr: mr.Addr() + 64, RKey: mr.RKey()}
	}
	batch[len(batch)-1].Flags = uverbs.SendSignaled
	b.SetBytes(int64(64 * len(batch)))
	var got [1]uverbs.Completion
	for b.Loop() {
		require.NoError(b, from.PostSend(batch...))
		must(from.cq.Wait(b.Context(), uverbs.WaitPoll, got[:]))
	}
}
