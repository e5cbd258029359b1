package uverbs_test

import (
	"fmt"
	"math"
	"net"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/uverbs"
)

// localFault holds what a fault that the sender detects ends with: Linux 6.12
// reports it as a flush.
var localFault = []uverbs.Status{uverbs.StatusLocalOperation, uverbs.StatusLocalProtection, uverbs.StatusFlushed}

func TestRemoteFaultsTouchNothing(t *testing.T) {
	onRoutes(t, func(r *rig) {
		otherPD := keep(r, must(r.dev.NewPD()))
		for op, needs := range map[uverbs.Op]uverbs.Access{
			uverbs.OpWrite: uverbs.AccessRemoteWrite, uverbs.OpWriteImm: uverbs.AccessRemoteWrite, uverbs.OpRead: uverbs.AccessRemoteRead,
			uverbs.OpCompareSwap: uverbs.AccessRemoteAtomic, uverbs.OpFetchAdd: uverbs.AccessRemoteAtomic,
		} {
			r.run(op.String(), func(r *rig) {
				a, b := r.rc()
				local, memory := r.source(8), noise(24)
				open, closed := r.register(memory[:12], fullAccess), r.register(memory, fullAccess)
				require.NoError(r, closed.Close())
				before := slices.Concat(local.Bytes(), memory)
				for _, fault := range []struct {
					name   string
					offset uint64
					key    uint32
					qp     uverbs.Access
				}{
					{"a bad key", 0, open.RKey() ^ 1, remoteAccess},
					{"a closed MR", 0, closed.RKey(), remoteAccess},
					{"a range past the end", 8, open.RKey(), remoteAccess},
					{"an MR without the access", 0, r.register(memory, fullAccess&^needs).RKey(), remoteAccess},
					{"an MR of another PD", 0, keep(r, must(otherPD.Register(memory, fullAccess))).RKey(), remoteAccess},
					{"a QP without the access", 0, open.RKey(), remoteAccess &^ needs},
				} {
					require.NoError(r, b.Modify(uverbs.QPAttr{Access: fault.qp}, uverbs.AttrAccess))
					b.receive(0, nil)
					a.post(uverbs.SendRequest{Op: op, Operand: 1, SGEs: whole(local), RemoteAddr: open.Addr() + fault.offset, RKey: fault.key})
					want := uverbs.StatusRemoteAccess
					if fault.qp != remoteAccess {
						want = uverbs.StatusRemoteInvalidRequest
					}
					assert.Equal(r, want, a.next().Status, "the status for "+fault.name)
					assert.Equal(r, before, slices.Concat(local.Bytes(), memory))
					r.reconnect(a, b)
				}
			})
		}
	})
}

// reconnect revives two QPs that have failed.
func (r *rig) reconnect(a, b end) {
	r.Helper()
	a.moveTo(uverbs.StateReset)
	b.moveTo(uverbs.StateReset)
	r.connect(a, b)
}

func TestLocalFaultsFailTheQP(t *testing.T) {
	onRoutes(t, func(r *rig) {
		src, readOnly := r.source(8), r.register(make([]byte, 8), 0)
		for name, request := range map[string]uverbs.SendRequest{
			"bad key":            {SGEs: []uverbs.SGE{{Addr: src.Addr(), Length: 8, LKey: src.LKey() ^ 1}}},
			"out of range":       {SGEs: []uverbs.SGE{{Addr: src.Addr() + 1, Length: 8, LKey: src.LKey()}}},
			"read, not writable": {Op: uverbs.OpRead, SGEs: whole(readOnly), RemoteAddr: src.Addr(), RKey: src.RKey()},
		} {
			r.run(name, func(r *rig) {
				a, b := r.rc()
				b.receive(0, whole(r.sink(8)))
				require.NoError(r, a.PostSend(request)) // unsignalled
				a.expectFailure(localFault...)
				a.post(uverbs.SendRequest{ID: 2})
				assert.EqualValues(r, 2, a.expectFailure(uverbs.StatusFlushed).ID, "the flushed request")
				assert.Equal(r, uverbs.StateError, must(a.Query()).State, "the state")
				b.expectNothing()
				assert.Equal(r, make([]byte, 8), readOnly.Bytes())
			})
		}
	})
}

func TestReceiveThatIsTooSmallFailsBothSides(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		dst := r.sink(16)
		b.receive(0, part(dst, 0, 8))
		a.post(uverbs.SendRequest{SGEs: whole(r.source(9))})
		a.expectFailure(uverbs.StatusRemoteOperation, uverbs.StatusRemoteInvalidRequest)
		b.expectFailure(uverbs.StatusLocalOperation, uverbs.StatusLocalLength)
		assert.Equal(r, make([]byte, 8), dst.Bytes()[8:])
	})
}

func TestRetriesRunOut(t *testing.T) {
	onRoutes(t, func(r *rig) {
		for _, want := range []uverbs.Status{uverbs.StatusRNRRetryExceeded, uverbs.StatusRetryExceeded} {
			a, b := r.newEnd(uverbs.QPConfig{Type: uverbs.RC}), r.newEnd(uverbs.QPConfig{Type: uverbs.RC})
			attr := attrFor(r.self, b.Number())
			attr.Retries, attr.RNRRetries = 1, 1
			if want == uverbs.StatusRetryExceeded {
				attr.Timeout = 10 // and b never answers
			} else {
				require.NoError(r, bringUp(b.QP, attrFor(r.self, a.Number()), uverbs.StateRTR))
			}
			require.NoError(r, bringUp(a.QP, attr, uverbs.StateRTS))
			a.post(uverbs.SendRequest{})
			a.expectFailure(want)
		}
	})
}

func TestUnreliableTransportsDropWhatIsWrong(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.ud()
		ah := keep(r, must(r.pd.NewAH(r.self)))
		mtu := int(must(r.dev.Port(1)).ActiveMTU)
		dst := r.sink(uverbs.GRHSize + 2*mtu)
		b.receive(0, whole(dst))
		a.post(uverbs.SendRequest{SGEs: whole(r.source(mtu + 1)), AH: ah, QPN: b.Number(), QKey: qkey})
		assert.Equal(r, pick(uverbs.StatusSuccess, uverbs.StatusLocalLength), a.next().Status, "a datagram above the MTU")
		a, _ = r.ud()
		for _, request := range []uverbs.SendRequest{{Inline: []byte("wrong key"), QKey: qkey + 1}, {Inline: []byte("right"), QKey: qkey}} {
			request.AH, request.QPN = ah, b.Number()
			a.post(request)
			a.expect(uverbs.CompletedSend)
		}
		assert.Equal(r, []byte("right"), dst.Bytes()[uverbs.GRHSize:b.expect(uverbs.CompletedRecv).Length])

		c, d := r.pair(uverbs.QPConfig{Type: uverbs.UC})
		dst = r.sink(2)
		d.receive(0, nil)
		c.post(uverbs.SendRequest{Op: uverbs.OpWrite, Inline: []byte("x"), RemoteAddr: dst.Addr(), RKey: dst.RKey() ^ 1})
		c.post(uverbs.SendRequest{Op: uverbs.OpWriteImm, Inline: []byte("y"), RemoteAddr: dst.Addr() + 1, RKey: dst.RKey()})
		d.expect(uverbs.CompletedRecvWrite)
		assert.Equal(r, []byte("\x00y"), dst.Bytes())
	})
}

func TestFullQueuesPostNothing(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.pair(uverbs.QPConfig{Type: uverbs.RC, SignalAll: true, Caps: uverbs.QPCaps{SendDepth: pick(2, 3), RecvDepth: pick(2, 3)}})
		depth := pick(3, 4)
		require.Equal(r, [2]int{depth, depth}, [2]int{a.Caps().SendDepth, a.Caps().RecvDepth})
		var sends []uverbs.SendRequest
		var receives []uverbs.RecvRequest
		for id := range uint64(depth) {
			sends, receives = append(sends, uverbs.SendRequest{ID: id + 1}), append(receives, uverbs.RecvRequest{ID: id + 1})
		}
		require.NoError(r, a.PostSend(sends[:depth-1]...)) // they wait for receives
		require.ErrorIs(r, a.PostSend(make([]uverbs.SendRequest, 2)...), uverbs.ErrQueueFull)
		require.NoError(r, a.PostSend(sends[depth-1]))
		require.ErrorIs(r, a.PostSend(uverbs.SendRequest{}), uverbs.ErrQueueFull)

		require.ErrorIs(r, b.PostRecv(make([]uverbs.RecvRequest, depth+1)...), uverbs.ErrQueueFull)
		require.NoError(r, b.PostRecv(receives...))
		for _, send := range sends {
			assert.Equal(r, send.ID, a.expect(uverbs.CompletedSend).ID, "the send's id")
			assert.Equal(r, send.ID, b.expect(uverbs.CompletedRecv).ID, "the receive's id")
		}
		a.sendTo(b, 1)
	})
}

func TestInvalidRequestsPostNothing(t *testing.T) {
	onRoutes(t, func(r *rig) {
		type request = uverbs.SendRequest
		rc, peer := r.rc()
		uc, _ := r.pair(uverbs.QPConfig{Type: uverbs.UC})
		ud, _ := r.ud()
		mr, mw := r.sink(16), keep(r, must(r.pd.NewMW(uverbs.MWType1)))
		ah, key := keep(r, must(r.pd.NewAH(r.self))), mw.RKey()
		foreign := keep(r, must(keep(r, must(r.dev.NewPD())).NewAH(r.self)))
		huge := []uverbs.SGE{{Length: math.MaxUint32}}
		for _, c := range []struct {
			end  end
			bad  request
			says string
		}{
			{rc, request{Op: 99}, "no Op(99)"},
			{uc, request{Op: uverbs.OpRead}, "UC QP has no read"},
			{ud, request{Op: uverbs.OpWrite, AH: ah}, "UD QP has no write"},
			{rc, request{Flags: 1 << 3}, "unknown flags"},
			{rc, request{SGEs: make([]uverbs.SGE, 2)}, "2 SGEs"},
			{rc, request{SGEs: huge}, "a message takes"},
			{rc, request{Inline: make([]byte, rc.Caps().Inline+1)}, "inline bytes"},
			{rc, request{Inline: []byte{1}, SGEs: whole(mr)}, "both"},
			{rc, request{Op: uverbs.OpRead, Inline: []byte{1}}, "cannot be inline"},
			{rc, request{Op: uverbs.OpFetchAdd, SGEs: whole(mr)}, "needs 8 bytes"},
			{rc, request{Op: uverbs.OpFetchAdd, SGEs: part(mr, 0, 8), RemoteAddr: mr.Addr() + 4}, "not aligned"},
			{rc, request{Op: uverbs.OpCompareSwap, SGEs: part(mr, 0, 8), RemoteAddr: mr.Addr() + 1}, "not aligned"},
			{rc, request{Op: uverbs.OpBindMW}, "needs a window"},
			{rc, request{Op: uverbs.OpBindMW, Bind: &uverbs.Bind{MW: mw, Key: key, NewKey: key + 256}}, "not both of window"},
			{rc, request{Op: uverbs.OpBindMW, Bind: &uverbs.Bind{MW: mw, Key: key, NewKey: key, Length: 1}}, "needs an MR"},
			{rc, request{Op: uverbs.OpBindMW, Bind: &uverbs.Bind{MW: mw, Key: key, NewKey: key, MR: mr, Offset: 9, Length: 8}}, "do not fit"},
			{ud, request{}, "needs an AH"},
			{ud, request{AH: foreign}, "another PD"},
		} {
			good := request{Flags: uverbs.SendSignaled, AH: ah}
			wantError(r, c.end.PostSend(good, c.bad), unix.EINVAL, "request 1", c.says)
		}
		wantError(r, peer.PostRecv(uverbs.RecvRequest{}, uverbs.RecvRequest{SGEs: make([]uverbs.SGE, 2)}), unix.EINVAL, "2 SGEs")
		wantError(r, peer.PostRecv(uverbs.RecvRequest{}, uverbs.RecvRequest{SGEs: huge}), unix.EINVAL, "a message takes")
		require.NoError(r, ah.Close())
		wantError(r, ud.PostSend(request{AH: ah}), net.ErrClosed, "its AH")
		require.NoError(r, mw.Close())
		wantError(r, rc.PostSend(request{Op: uverbs.OpBindMW, Bind: &uverbs.Bind{MW: mw}}), net.ErrClosed, "its window")
		rc.sendTo(peer, 1)
	})
}

func TestInvalidObjectsAreRefused(t *testing.T) {
	onRoutes(t, func(r *rig) {
		cq, mr := keep(r, must(r.dev.NewCQ(1))), r.sink(8)
		foreign := keep(r, must(newRig(r.TB, r.link, uverbs.RouteAuto).dev.NewCQ(1)))
		tooLarge, tooLong := r.dev.Attr().MaxCQSize+1, pick(513, 2048)
		withCaps := func(caps uverbs.QPCaps) error {
			return errOf(r.pd.NewQP(&uverbs.QPConfig{Type: uverbs.RC, SendCQ: cq, RecvCQ: cq, Caps: caps}))
		}
		for says, err := range map[string]error{
			"unknown CommandRoute(9)":            errOf(uverbs.Open("", &uverbs.Config{CommandRoute: 9})),
			"port 2 is outside":                  errOf(r.dev.Port(2)),
			"port 0 is outside":                  errOf(r.dev.GIDs(0)),
			"size 0 is outside":                  errOf(r.dev.NewCQ(0)),
			fmt.Sprint("size ", tooLarge):        cq.Resize(tooLarge),
			"needs a send CQ":                    errOf(r.pd.NewQP(nil)),
			"unknown QPType(0)":                  errOf(r.pd.NewQP(&uverbs.QPConfig{SendCQ: cq, RecvCQ: cq})),
			"another device":                     errOf(r.pd.NewQP(&uverbs.QPConfig{Type: uverbs.RC, SendCQ: cq, RecvCQ: foreign})),
			"send depth -1":                      withCaps(uverbs.QPCaps{SendDepth: -1}),
			"receive SGE count 33":               withCaps(uverbs.QPCaps{RecvSGEs: 33}),
			fmt.Sprint(tooLong, " inline bytes"): withCaps(uverbs.QPCaps{Inline: tooLong}),
			"SGE count 99":                       errOf(r.pd.NewSRQ(&uverbs.SRQConfig{SGEs: 99})),
			"window type 3":                      errOf(r.pd.NewMW(3)),
			"buffer is empty":                    errOf(r.pd.Register(nil, 0)),
			"needs LocalWrite":                   errOf(r.pd.Register(mr.Bytes(), uverbs.AccessRemoteWrite)),
			"ZeroBased is not for":               errOf(r.pd.Register(mr.Bytes(), uverbs.AccessZeroBased)),
			"8 bytes at offset 1":                errOf(mr.SGE(1, 8)),
			"0 bytes at offset 9":                errOf(mr.SGE(9, 0)),
			"neither a GID nor":                  errOf(r.pd.NewAH(uverbs.Path{})),
			"GID index 256":                      errOf(r.pd.NewAH(uverbs.Path{GID: r.self.GID, GIDIndex: 256})),
			"no room for a complet":              errOf(cq.Wait(r.ctx, uverbs.WaitAuto, nil)),
			"unknown WaitMode(9)":                errOf(cq.Wait(r.ctx, 9, make([]uverbs.Completion, 1))),
		} {
			wantError(r, err, unix.EINVAL, says)
		}
		wantError(r, errOf(r.dev.NewCQ(0)), os.ErrInvalid, "size 0")
	})
}

func errOf[T any](_ T, err error) error { return err }
