package uverbs_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/uverbs"
)

func TestSRQServesSeveralQPsAndTellsWhenItRunsLow(t *testing.T) {
	onRoutes(t, func(r *rig) {
		srq := keep(r, must(r.pd.NewSRQ(&uverbs.SRQConfig{Depth: 5, SGEs: 2})))
		assert.EqualValues(r, 7, srq.Depth(), "the depth")
		a, b := r.pair(uverbs.QPConfig{Type: uverbs.RC, SRQ: srq})
		wantError(r, a.PostRecv(uverbs.RecvRequest{}), unix.EINVAL, "SRQ")
		require.ErrorIs(r, srq.Close(), unix.EBUSY)

		dst := r.sink(14)
		for i := range 7 {
			require.NoError(r, srq.PostRecv(uverbs.RecvRequest{ID: uint64(i), SGEs: append(part(dst, i, 1), part(dst, 7+i, 1)...)}))
		}
		require.ErrorIs(r, srq.PostRecv(uverbs.RecvRequest{}), uverbs.ErrQueueFull)
		wantError(r, srq.SetLimit(8), unix.EINVAL, "limit 8")
		require.NoError(r, srq.SetLimit(4))

		for i, text := range []string{"aA", "bB", "cC", "dD"} {
			assert.EqualValues(r, 4, must(srq.Limit()), "the limit")
			require.NoError(r, a.PostSend(uverbs.SendRequest{Inline: []byte(text)}))
			assert.Equal(r, uint64(i), b.expect(uverbs.CompletedRecv).ID, "the id")
			a, b = b, a
		}
		assert.Equal(r, []byte("abcd\x00\x00\x00ABCD\x00\x00\x00"), dst.Bytes())
		assert.Same(r, srq, r.event(uverbs.EventSRQLimit).SRQ, "the event's SRQ")
		assert.Zero(r, must(srq.Limit()), "the limit after its event")
		require.NoError(r, srq.PostRecv(make([]uverbs.RecvRequest, 4)...))
	})
}
