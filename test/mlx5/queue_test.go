package mlx5_test

import (
	"bytes"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/internal/connectx"
	"github.com/purerdma/purerdma/uverbs"
)

func TestANeverSignalledQueueSaysSo(t *testing.T) {
	if !underModel(t, model.Config{}) {
		return
	}
	l := newLoopback(t)
	cq := l.newCQ(16)
	qp := l.newQP(uverbs.RC, cq, nil, uverbs.QPCaps{SendDepth: 8})
	signalled, quiet := l.write(0, nil), l.write(0, nil)
	quiet.Flags = 0
	fill := func() error {
		for range qp.Caps().SendDepth {
			if err := qp.PostSend(quiet); err != nil {
				return err
			}
		}
		return qp.PostSend(quiet)
	}

	require.NoError(t, qp.PostSend(signalled))
	err := fill()
	require.ErrorIs(t, err, uverbs.ErrQueueFull)
	assert.NotContains(t, err.Error(), "signalled", "a poll would make room")

	succeeded(t, cq)
	err = fill()
	require.ErrorIs(t, err, uverbs.ErrQueueFull)
	assert.ErrorContains(t, err, "none of the requests in it is signalled")
	assert.ErrorContains(t, err, "set SendSignaled")
}

func TestARefusedBatchPostsNothing(t *testing.T) {
	if !underModel(t, model.Config{}) {
		return
	}
	l := newLoopback(t)
	cq := l.newCQ(16)
	qp := l.newQP(uverbs.RC, cq, nil, uverbs.QPCaps{SendSGEs: 2})
	split := uverbs.SendRequest{
		Op: uverbs.OpFetchAdd, SGEs: append(l.sges(8, 4), l.sges(16, 4)...), RemoteAddr: l.mr.Addr(), RKey: l.mr.RKey(),
	}
	wqes := traced(t, connectx.EventSendWQE, func() {
		err := qp.PostSend(l.write(100, []byte("refused")), split)
		assert.ErrorIs(t, err, os.ErrInvalid)
		assert.ErrorContains(t, err, "an atomic's 8 bytes in one SGE")
		require.NoError(t, qp.PostSend(l.write(200, []byte("posted"))))
	})
	assert.Len(t, wqes, 1)
	succeeded(t, cq)
	assert.Equal(t, "\x00p", string([]byte{l.mr.Bytes()[100], l.mr.Bytes()[200]}))
}

func TestTheReportedLimitsCanBeReached(t *testing.T) {
	if !underModel(t, model.Config{NoMemlock: true}) {
		return
	}
	l := newLoopback(t)
	attr, cq := l.dev.Attr(), l.newCQ(16)
	ah, err := l.pd.NewAH(l.path)
	require.NoError(t, err)
	deep := l.newQP(uverbs.RC, cq, nil, uverbs.QPCaps{SendDepth: attr.MaxQPDepth, RecvDepth: attr.MaxQPDepth})
	assert.GreaterOrEqual(t, deep.Caps().SendDepth, attr.MaxQPDepth)
	srq, err := l.pd.NewSRQ(&uverbs.SRQConfig{Depth: attr.MaxSRQDepth})
	require.NoError(t, err)
	assert.Equal(t, attr.MaxSRQDepth, srq.Depth())
	_, err = l.pd.NewSRQ(&uverbs.SRQConfig{SGEs: attr.MaxSRQSGE})
	assert.NoError(t, err)

	for kind, inline := range map[uverbs.QPType]int{uverbs.RC: 828, uverbs.UD: 940} {
		qp := l.newQP(kind, cq, nil, uverbs.QPCaps{SendSGEs: attr.MaxSGE, RecvSGEs: attr.MaxSGE, Inline: inline})
		message, gathered := bytes.Repeat([]byte{byte(kind)}, inline), []uverbs.SGE(nil)
		copy(l.mr.Bytes()[2048:], message)
		for i := range attr.MaxSGE {
			gathered = append(gathered, l.sges(2048+i, 1)...)
		}
		for _, r := range []uverbs.SendRequest{{Inline: message}, {SGEs: gathered}} {
			clear(l.mr.Bytes()[:2048])
			r.AH, r.QPN = ah, qp.Number()
			require.NoError(t, qp.PostRecv(uverbs.RecvRequest{SGEs: l.sges(0, 2048)}))
			require.NoError(t, qp.PostSend(r))
			end, length := succeeded(t, cq).Length, len(r.Inline)+len(r.SGEs)
			require.GreaterOrEqual(t, end, length)
			assert.Equal(t, message[:length], l.mr.Bytes()[end-length:end], kind)
		}
	}
}

func TestSizesBeyondTheDeviceAreRefusedWithItsLimit(t *testing.T) {
	if !underModel(t, model.Config{}) {
		return
	}
	l := newLoopback(t)
	cq := l.newCQ(16)
	for complaint, caps := range map[string]uverbs.QPCaps{
		"829 inline bytes, and the device takes 828":                                       {Inline: 829},
		"a send depth of 4682, and with 1 SGEs and 220 inline bytes the device takes 4681": {SendDepth: 4682, Inline: 220},
	} {
		_, err := l.pd.NewQP(&uverbs.QPConfig{Type: uverbs.RC, SendCQ: cq, RecvCQ: cq, Caps: caps})
		assert.ErrorIs(t, err, os.ErrInvalid)
		assert.ErrorContains(t, err, complaint)
	}

	qp := l.newQP(uverbs.RC, cq, nil, uverbs.QPCaps{})
	require.NoError(t, qp.PostSend(l.write(0, nil), l.write(0, nil), l.write(0, nil)))
	require.NoError(t, model.Sync())
	assert.ErrorContains(t, cq.Resize(2), "3 completions are queued")
	require.NoError(t, cq.Resize(3))
	n, err := cq.Poll(make([]uverbs.Completion, 4))
	require.NoError(t, err)
	assert.Equal(t, 3, n)
}

func TestAVirtualFunctionNeedsAGIDInEveryAddress(t *testing.T) {
	if !underModel(t, model.Config{Devices: []model.LinkLayer{model.InfiniBand}, VirtualFunction: true}) {
		return
	}
	l := newLoopback(t)
	_, err := l.pd.NewAH(uverbs.Path{LID: l.path.LID})
	assert.ErrorIs(t, err, os.ErrInvalid)
	assert.ErrorContains(t, err, "port 1 needs a GID")
}
