package uverbs_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/uverbs"
)

// flush puts completions with the ids into the CQ of e, which must be in ERR.
func (e end) flush(ids ...uint64) {
	e.r.Helper()
	for _, id := range ids {
		e.receive(id, nil)
	}
	e.moveTo(uverbs.StateError)
}

// failed returns a QP in ERR that completes on cq.
func (r *rig) failed(cq *uverbs.CQ, onEvent func(uverbs.Event)) end {
	e := r.newEnd(uverbs.QPConfig{Type: uverbs.UD, SendCQ: cq, OnEvent: onEvent})
	require.NoError(r, bringUp(e.QP, attrFor(r.self, 0), uverbs.StateRTS))
	e.moveTo(uverbs.StateError)
	return e
}

// deliver leaves completions with the ids in the CQ of b, in order. A completed
// send proves that its receive has completed.
func (e end) deliver(b end, ids ...uint64) {
	e.r.Helper()
	for _, id := range ids {
		b.receive(id, nil)
		e.post(uverbs.SendRequest{})
		e.expect(uverbs.CompletedSend)
	}
}

func (r *rig) feeding(cq *uverbs.CQ) (a, b end) {
	a, b = r.newEnd(uverbs.QPConfig{Type: uverbs.RC}), r.newEnd(uverbs.QPConfig{Type: uverbs.RC, SendCQ: cq})
	r.connect(a, b)
	return a, b
}

func (r *rig) expectQueued(cq *uverbs.CQ, ids ...uint64) {
	r.Helper()
	got := make([]uverbs.Completion, len(ids)+1)
	assert.Equal(r, len(ids), must(cq.Poll(got)), "the number of completions")
	for i, id := range ids {
		assert.Equal(r, id, got[i].ID, "the id")
	}
}

func TestResizeKeepsCompletions(t *testing.T) {
	onRoutes(t, func(r *rig) {
		cq := keep(r, must(r.dev.NewCQ(3)))
		a, b := r.feeding(cq)
		a.deliver(b, 1, 2, 3)
		r.expectQueued(cq, 1, 2, 3)
		a.deliver(b, 4, 5, 6) // across the end of the ring
		wantError(r, cq.Resize(1), unix.EINVAL, "resize CQ")
		assert.EqualValues(r, 3, cq.Size(), "the size")

		require.NoError(r, cq.Resize(12))
		assert.EqualValues(r, 15, cq.Size(), "the size")
		a.deliver(b, 7, 8, 9, 10, 11, 12, 13)
		r.expectQueued(cq, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13)
		a.deliver(b, 14)
		require.NoError(r, cq.Resize(1))
		r.expectQueued(cq, 14)
		a.sendTo(b, 8)
	})
}

func TestClosingAQPDropsOnlyItsCompletions(t *testing.T) {
	onRoutes(t, func(r *rig) {
		cq := keep(r, must(r.dev.NewCQ(7)))
		a, stays := r.feeding(cq)
		b, goes := r.feeding(cq)
		a.deliver(stays, 1, 2, 3, 4, 5)
		r.expectQueued(cq, 1, 2, 3, 4, 5)
		for id := range uint64(3) { // across the end of the ring
			a.deliver(stays, id)
			b.deliver(goes, 99)
		}
		require.NoError(r, goes.Close())
		a.deliver(stays, 3, 4, 5, 6)
		r.expectQueued(cq, 0, 1, 2, 3, 4, 5, 6)
	})
}

func TestOverrunRaisesAnEvent(t *testing.T) {
	onRoutes(t, func(r *rig) {
		cq := keep(r, must(r.dev.NewCQ(3)))
		told := make(chan uverbs.Event, 16)
		r.failed(nil, func(e uverbs.Event) { r.Errorf("a QP on another CQ was told of %v", e) })
		ids := []uint64{1, 2, 3, 4, 5}[:pick(4, 5)] // mlx5's ring has one entry more than its size
		r.failed(cq, func(e uverbs.Event) { told <- e }).flush(ids...)
		assert.Same(r, cq, r.event(uverbs.EventCQError).CQ, "the event's CQ")
		assert.Equal(r, uverbs.EventCQError, (<-told).Type, "the event that the QP was told")
		r.expectQueued(cq, ids[:len(ids)-1]...)
	})
}
