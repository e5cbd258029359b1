package uverbs_test

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/uverbs"
)

func TestSRQServesSeveralQPsAndTellsWhenItRunsLow(t *testing.T) {
	onRoutes(t, func(r *rig) {
		srq := keep(r, must(r.pd.NewSRQ(&uverbs.SRQConfig{Depth: 5, SGEs: 2})))
		equal(r, "the depth", srq.Depth(), 7)
		a, b := r.pair(uverbs.QPConfig{Type: uverbs.RC, SRQ: srq})
		wantError(r, a.PostRecv(uverbs.RecvRequest{}), unix.EINVAL, "SRQ")
		wantError(r, srq.Close(), unix.EBUSY)

		dst := r.sink(14)
		for i := range 7 {
			r.ok(srq.PostRecv(uverbs.RecvRequest{ID: uint64(i), SGEs: append(part(dst, i, 1), part(dst, 7+i, 1)...)}))
		}
		wantError(r, srq.PostRecv(uverbs.RecvRequest{}), uverbs.ErrQueueFull)
		wantError(r, srq.SetLimit(8), unix.EINVAL, "limit 8")
		r.ok(srq.SetLimit(4))

		for i, text := range []string{"aA", "bB", "cC", "dD"} {
			equal(r, "the limit", must(srq.Limit()), 4)
			r.ok(a.PostSend(uverbs.SendRequest{Inline: []byte(text)}))
			equal(r, "the id", b.expect(uverbs.CompletedRecv).ID, uint64(i))
			a, b = b, a
		}
		sameBytes(r, dst.Bytes(), []byte("abcd\x00\x00\x00ABCD\x00\x00\x00"))
		equal(r, "the event's SRQ", r.event(uverbs.EventSRQLimit).SRQ, srq)
		equal(r, "the limit after its event", must(srq.Limit()), 0)
		r.ok(srq.PostRecv(make([]uverbs.RecvRequest, 4)...))
	})
}
