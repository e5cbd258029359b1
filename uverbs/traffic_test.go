package uverbs_test

import (
	"testing"

	"github.com/purerdma/purerdma/uverbs"
)

func TestSendsArriveWhole(t *testing.T) {
	onRoutes(t, func(r *rig) {
		for _, kind := range []uverbs.QPType{uverbs.RC, uverbs.UC} {
			a, b := r.pair(uverbs.QPConfig{Type: kind})
			for _, size := range []int{1, 1023, 1024, 1025, 40_000} {
				a.sendTo(b, size)
				b.sendTo(a, size)
			}
		}
	})
}

func TestDatagramsArriveWithTheirSender(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.ud()
		ah := keep(r, must(r.pd.NewAH(r.self)))
		src, dst := r.source(1024), r.sink(uverbs.GRHSize+1024)
		b.receive(1, whole(dst))
		a.post(uverbs.SendRequest{Op: uverbs.OpSendImm, Imm: 0x01020304, SGEs: whole(src), AH: ah, QPN: b.Number(), QKey: qkey})
		a.expect(uverbs.CompletedSend)
		c := b.expect(uverbs.CompletedRecv)
		equal(r, "the sender", c.SourceQPN, a.Number())
		equal(r, "the flags", c.Flags&(uverbs.HasGRH|uverbs.HasImm), uverbs.HasGRH|uverbs.HasImm)
		equal(r, "the immediate", c.Imm, 0x01020304)
		sameBytes(r, dst.Bytes()[uverbs.GRHSize:c.Length], src.Bytes())
		sameBytes(r, dst.Bytes()[32:36], r.link.Addr.AsSlice())
	})
}
