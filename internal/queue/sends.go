package queue

import (
	"math/bits"

	"github.com/purerdma/purerdma/internal/provider"
)

// Sends mirrors a QP's send queue. Requests are numbered from 1 in the order of
// posting, which is also their order of completion.
type Sends[T any] struct {
	Posted, Completed uint64
	// Depth is how many requests can be in flight, and Inline how many bytes one
	// can carry in itself.
	Depth, Inline int

	slots   []sendSlot[T] // a power of two
	staging stagingRing
}

type sendSlot[T any] struct {
	note      T
	sge       [1]provider.SGE
	stagedEnd uint64 // the staging ring is free up to here when it completes
}

// ringSize returns the least power of two that reaches depth.
func ringSize(depth int) int { return 1 << bits.Len(uint(depth-1)) }

// Init sizes the queue. Data that is too long to be inline is copied to staging.
func (q *Sends[T]) Init(depth, inline int, staging Memory) {
	q.Depth, q.Inline, q.staging.Memory = depth, inline, staging
	q.slots = make([]sendSlot[T], ringSize(depth))
}

func (q *Sends[T]) slot(id uint64) *sendSlot[T] { return &q.slots[id&uint64(len(q.slots)-1)] }

// Note returns the endpoint's note of a request. It holds until the queue next
// enters one after the request's completion.
func (q *Sends[T]) Note(id uint64) *T { return &q.slot(id).note }

// Room returns how many more requests can be entered.
func (q *Sends[T]) Room() int { return q.Depth - int(q.Posted-q.Completed) }

// Idle reports whether every request has completed.
func (q *Sends[T]) Idle() bool { return q.Posted == q.Completed }

// CanCopy reports whether the data of a request could now be n bytes that are not registered.
func (q *Sends[T]) CanCopy(n int) bool { return n <= q.Inline || n <= q.staging.largest() }

// Enter numbers r as the next request, which the caller then posts, and returns
// its note. Its data is either sge, or r.Inline, which is staged if it is too long.
// Room and CanCopy must allow it.
func (q *Sends[T]) Enter(r *provider.Send, sge provider.SGE) *T {
	q.Posted++
	r.ID = q.Posted
	slot := q.slot(r.ID)
	if n := len(r.Inline); n > q.Inline {
		at := q.staging.take(n)
		copy(q.staging.Bytes[at:], r.Inline)
		r.Inline, sge = nil, q.staging.SGE(at, n)
	}
	if sge.Length > 0 {
		slot.sge[0], r.SGEs = sge, slot.sge[:]
	}
	slot.stagedEnd = q.staging.taken
	return &slot.note
}

// EnterInline is Enter for a request whose data fits into it. The compiler inlines it.
func (q *Sends[T]) EnterInline(r *provider.Send) *T {
	q.Posted++
	r.ID = q.Posted
	slot := &q.slots[r.ID&uint64(len(q.slots)-1)]
	slot.stagedEnd = q.staging.taken
	return &slot.note
}

// Complete records that every request up to id has completed.
func (q *Sends[T]) Complete(id uint64) {
	if id > q.Completed {
		q.Completed = id
		q.staging.freed = max(q.staging.freed, q.slot(id).stagedEnd)
	}
}

// stagingRing holds the copies that are in flight, each contiguous. Its counters
// only grow, and include the bytes that were skipped at the ring's end.
type stagingRing struct {
	Memory
	taken, freed uint64
	next         int // taken modulo the ring's size, or the size
}

// largest returns the most bytes that take could give.
func (r *stagingRing) largest() int {
	if r.taken == r.freed {
		return len(r.Bytes)
	}
	free, toEnd := len(r.Bytes)-int(r.taken-r.freed), len(r.Bytes)-r.next
	return max(min(free, toEnd), free-toEnd)
}

// take returns the offset of n free bytes.
func (r *stagingRing) take(n int) (offset int) {
	if r.taken == r.freed {
		r.next = 0
	} else if toEnd := len(r.Bytes) - r.next; n > toEnd {
		r.taken, r.next = r.taken+uint64(toEnd), 0
	}
	offset = r.next
	r.taken, r.next = r.taken+uint64(n), offset+n
	return offset
}
