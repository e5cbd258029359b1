package uverbs_test

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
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
		assert.Equal(r, a.Number(), c.SourceQPN, "the sender")
		assert.Equal(r, uverbs.HasGRH|uverbs.HasImm, c.Flags&(uverbs.HasGRH|uverbs.HasImm), "the flags")
		assert.EqualValues(r, 0x01020304, c.Imm, "the immediate")
		assert.Equal(r, src.Bytes(), dst.Bytes()[uverbs.GRHSize:c.Length])
		assert.Equal(r, r.link.Addr.AsSlice(), dst.Bytes()[32:36])
	})
}

func TestTrafficOverIPv6(t *testing.T) {
	device.RequireIsolated(t)
	onRoutes(t, func(r *rig) {
		for _, addr := range []netip.Addr{r.link.Addr6, r.link.LinkLocal} {
			r.self = pathTo(r.dev, addr, addr)
			a, b := r.rc()
			a.sendTo(b, 3000)
			c, d := r.ud()
			dst := r.sink(uverbs.GRHSize + 2)
			d.receive(0, whole(dst))
			c.post(uverbs.SendRequest{Inline: []byte("v6"), AH: keep(r, must(r.pd.NewAH(r.self))), QPN: d.Number(), QKey: qkey})
			d.expect(uverbs.CompletedRecv)
			assert.Equal(r, append(addr.AsSlice(), "v6"...), dst.Bytes()[24:])
		}
	})
}

func TestWriteAndRead(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		src, remote, back := r.source(5000), r.sink(5100), r.sink(5000)
		a.post(uverbs.SendRequest{Op: uverbs.OpWrite, SGEs: whole(src), RemoteAddr: remote.Addr() + 33, RKey: remote.RKey()})
		a.expect(uverbs.CompletedWrite)
		assert.Equal(r, slices.Concat(make([]byte, 33), src.Bytes(), make([]byte, 67)), remote.Bytes())
		a.post(uverbs.SendRequest{Op: uverbs.OpRead, SGEs: whole(back), RemoteAddr: remote.Addr() + 33, RKey: remote.RKey()})
		assert.EqualValues(r, 5000, a.expect(uverbs.CompletedRead).Length, "the read's length")
		assert.Equal(r, src.Bytes(), back.Bytes())
		a.post(uverbs.SendRequest{Op: uverbs.OpWrite}) // an empty one needs no key
		a.expect(uverbs.CompletedWrite)
		b.expectNothing()
	})
}

func TestImmediateData(t *testing.T) {
	onRoutes(t, func(r *rig) {
		for _, kind := range []uverbs.QPType{uverbs.RC, uverbs.UC} {
			a, b := r.pair(uverbs.QPConfig{Type: kind})
			src, received, written := r.source(2000), r.sink(2000), r.sink(2000)
			b.receive(1, whole(received))
			b.receive(2, nil)
			b.receive(3, nil)
			require.NoError(r, a.PostSend(
				uverbs.SendRequest{Op: uverbs.OpSendImm, Imm: 0xa1b2c3d4, SGEs: whole(src)},
				uverbs.SendRequest{Op: uverbs.OpWriteImm, Imm: 5, SGEs: whole(src), RemoteAddr: written.Addr(), RKey: written.RKey()},
				uverbs.SendRequest{Op: uverbs.OpSend, Imm: 6},
			))
			assert.Equal(r, arrival{1, 2000, 0xa1b2c3d4, true}, essence(b.expect(uverbs.CompletedRecv)), "the send's completion")
			assert.Equal(r, arrival{2, 2000, 5, true}, essence(b.expect(uverbs.CompletedRecvWrite)), "the write's completion")
			assert.Equal(r, arrival{id: 3}, essence(b.expect(uverbs.CompletedRecv)), "the plain completion")
			assert.Equal(r, src.Bytes(), received.Bytes())
			assert.Equal(r, src.Bytes(), written.Bytes())
		}
	})
}

type arrival struct {
	id     uint64
	length int
	imm    uint32
	hasImm bool
}

func essence(c uverbs.Completion) arrival {
	return arrival{c.ID, c.Length, c.Imm, c.Flags&uverbs.HasImm != 0}
}

func TestAtomics(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, _ := r.rc()
		remote, old := r.sink(16), r.sink(8)
		for _, step := range []struct {
			op                         uverbs.Op
			done                       uverbs.CompletionOp
			compare, operand, was, now uint64
		}{
			{uverbs.OpFetchAdd, uverbs.CompletedFetchAdd, 0, 1<<40 + 2, 0, 1<<40 + 2},
			{uverbs.OpCompareSwap, uverbs.CompletedCompareSwap, 2, 9, 1<<40 + 2, 1<<40 + 2},
			{uverbs.OpCompareSwap, uverbs.CompletedCompareSwap, 1<<40 + 2, 9, 1<<40 + 2, 9},
			{uverbs.OpFetchAdd, uverbs.CompletedFetchAdd, 0, 1<<64 - 1, 9, 8},
		} {
			a.post(uverbs.SendRequest{
				Op: step.op, Compare: step.compare, Operand: step.operand,
				SGEs: whole(old), RemoteAddr: remote.Addr() + 8, RKey: remote.RKey(),
			})
			a.expect(step.done)
			assert.Equal(r, step.was, binary.NativeEndian.Uint64(old.Bytes()), "the old value")
			assert.Equal(r, binary.NativeEndian.AppendUint64(make([]byte, 8), step.now), remote.Bytes())
		}
	})
}

func TestScatterAndGather(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.pair(uverbs.QPConfig{Type: uverbs.RC, Caps: uverbs.QPCaps{SendSGEs: 3, RecvSGEs: 2}})
		one, two, dst, back := r.source(2000), r.source(10), r.sink(3000), r.sink(12)
		b.receive(0, slices.Concat(part(dst, 2000, 1000), part(dst, 0, 1000)))
		a.post(uverbs.SendRequest{SGEs: slices.Concat(part(one, 500, 1500), whole(two), part(one, 0, 7))})
		a.expect(uverbs.CompletedSend)
		want := slices.Concat(one.Bytes()[500:], two.Bytes(), one.Bytes()[:7])
		assert.Equal(r, len(want), b.expect(uverbs.CompletedRecv).Length, "the length")
		assert.Equal(r, slices.Concat(want[1000:], make([]byte, 1483), want[:1000]), dst.Bytes())

		a.post(uverbs.SendRequest{
			Op: uverbs.OpRead, SGEs: slices.Concat(part(back, 8, 4), part(back, 0, 6)), RemoteAddr: two.Addr(), RKey: two.RKey(),
		})
		a.expect(uverbs.CompletedRead)
		assert.Equal(r, slices.Concat(two.Bytes()[4:], make([]byte, 2), two.Bytes()[:4]), back.Bytes())
	})
}

func TestInlineDataIsCopiedByThePost(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.pair(uverbs.QPConfig{Type: uverbs.RC, Caps: uverbs.QPCaps{Inline: 512}})
		size := a.Caps().Inline
		dst, want := r.sink(2*size), noise(2*size)
		data := bytes.Clone(want)
		require.NoError(r, a.PostSend( // they wait for the receive
			uverbs.SendRequest{Inline: data[:size]},
			uverbs.SendRequest{
				Op: uverbs.OpWrite, Flags: uverbs.SendSignaled, Inline: data[size:], RemoteAddr: dst.Addr() + uint64(size), RKey: dst.RKey(),
			},
		))
		clear(data)
		b.receive(0, part(dst, 0, size))
		a.expect(uverbs.CompletedWrite)
		assert.Equal(r, want, dst.Bytes())
	})
}

func TestOnlySignalledSendsComplete(t *testing.T) {
	onRoutes(t, func(r *rig) {
		for all, ids := range map[bool][]uint64{false: {2}, true: {1, 2}} {
			a, _ := r.pair(uverbs.QPConfig{Type: uverbs.RC, SignalAll: all})
			dst := r.sink(2)
			require.NoError(r, a.PostSend(uverbs.SendRequest{ID: 1, Op: uverbs.OpWrite, Inline: []byte("a"), RemoteAddr: dst.Addr(), RKey: dst.RKey()}))
			a.post(uverbs.SendRequest{ID: 2, Op: uverbs.OpWrite, Inline: []byte("b"), RemoteAddr: dst.Addr() + 1, RKey: dst.RKey()})
			for _, id := range ids {
				assert.Equal(r, id, a.expect(uverbs.CompletedWrite).ID, "the id")
			}
			a.expectNothing()
			assert.Equal(r, []byte("ab"), dst.Bytes())
		}
	})
}

func TestFenceHoldsASendUntilTheReadIsDone(t *testing.T) {
	onRoutes(t, func(r *rig) {
		const size = 32 << 10
		a, b := r.rc()
		remote, relay, dst := r.source(size), r.sink(size), r.sink(64)
		b.receive(0, whole(dst))
		require.NoError(r, a.PostSend(
			uverbs.SendRequest{Op: uverbs.OpRead, SGEs: whole(relay), RemoteAddr: remote.Addr(), RKey: remote.RKey()},
			uverbs.SendRequest{Flags: uverbs.SendFenced, SGEs: part(relay, size-64, 64)},
		))
		b.expect(uverbs.CompletedRecv)
		assert.Equal(r, remote.Bytes()[size-64:], dst.Bytes())
	})
}

func TestRingsWrapInOrder(t *testing.T) {
	onRoutes(t, func(r *rig) {
		const batch = 5 // so that batches straddle the end of rings of 8
		small := func() end {
			caps := uverbs.QPCaps{SendDepth: 7, RecvDepth: 7}
			return r.newEnd(uverbs.QPConfig{Type: uverbs.RC, SendCQ: keep(r, must(r.dev.NewCQ(7))), Caps: caps, SignalAll: true})
		}
		a, b := small(), small()
		r.connect(a, b)
		src, dst := r.source(8*batch), r.sink(8*batch)
		for first := 0; first < 8*batch; first += batch {
			var sends []uverbs.SendRequest
			var receives []uverbs.RecvRequest
			for i := first; i < first+batch; i++ {
				sends = append(sends, uverbs.SendRequest{ID: uint64(i), SGEs: part(src, i, 1)})
				receives = append(receives, uverbs.RecvRequest{ID: uint64(i), SGEs: part(dst, i, 1)})
			}
			require.NoError(r, b.PostRecv(receives...))
			require.NoError(r, a.PostSend(sends...))
			for _, send := range sends {
				assert.Equal(r, send.ID, a.expect(uverbs.CompletedSend).ID, "the send's id")
				assert.Equal(r, send.ID, b.expect(uverbs.CompletedRecv).ID, "the receive's id")
			}
		}
		assert.Equal(r, src.Bytes(), dst.Bytes())
	})
}
