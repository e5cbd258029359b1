package rc

import (
	"math/bits"

	"github.com/purerdma/purerdma/uverbs"
)

// An atomic's result lands in a cell of the slab, which its caller holds until
// it has read it.
const (
	cellCount = 64
	cellSize  = 8
)

// sendQueue mirrors the QP's send queue. Operations are numbered from 1 in the
// order of posting, which is also their order of completion.
type sendQueue struct {
	slots             []sendSlot
	posted, completed uint64
	failed            bool // a completion has failed, so completed stays
	// proven is the length of the longest message that the peer has taken.
	proven int

	staging   stagingRing
	cells     Buffer
	busyCells uint64

	// Reused by Post.
	batch []uverbs.SendRequest
}

type sendSlot struct {
	op        uverbs.Op
	length    int
	stagedEnd uint64 // the staging ring is free up to here when it completes
	sge       [1]uverbs.SGE
}

func (q *sendQueue) init(depth int, cells, staging Buffer) {
	q.slots, q.cells, q.staging.buf = make([]sendSlot, depth), cells, staging
}

func (q *sendQueue) slot(id uint64) *sendSlot { return &q.slots[id%uint64(len(q.slots))] }
func (q *sendQueue) room() int                { return len(q.slots) - int(q.posted-q.completed) }
func (q *sendQueue) idle() bool               { return q.posted == q.completed }

// enter numbers r as the next operation, on the memory local. There must be room.
func (q *sendQueue) enter(r *uverbs.SendRequest, local Buffer) {
	q.posted++
	slot := q.slot(q.posted)
	slot.op, slot.length, slot.stagedEnd = r.Op, len(r.Inline)+local.length, q.staging.taken
	r.ID = q.posted
	if local.length > 0 {
		slot.sge[0] = local.sge()
		r.SGEs = slot.sge[:]
	}
}

// enterCopy is enter for a copy of p, for which the staging ring must have room.
func (q *sendQueue) enterCopy(r *uverbs.SendRequest, p []byte) {
	staged := q.staging.take(len(p))
	copy(staged.Bytes(), p)
	q.enter(r, staged)
}

// complete records a completion, which also vouches for the unsignalled
// operations before it: had one failed, it would have had its own.
func (q *sendQueue) complete(c *uverbs.Completion) {
	if q.failed {
		return
	}
	last := c.ID
	if c.Status != uverbs.StatusSuccess {
		q.failed = true
		last--
	}
	if last > q.completed {
		q.completed = last
		q.staging.freed = max(q.staging.freed, q.slot(last).stagedEnd)
	}
}

func (q *sendQueue) hasCell() bool { return ^q.busyCells != 0 }

func (q *sendQueue) takeCell() Buffer {
	i := bits.TrailingZeros64(^q.busyCells)
	q.busyCells |= 1 << i
	return q.cells.at(i*cellSize, cellSize)
}

func (q *sendQueue) freeCell(cell Buffer) {
	q.busyCells &^= 1 << ((cell.offset - q.cells.offset) / cellSize)
}

// stagingRing holds the copies that are in flight, each in one piece. Its
// counters only grow, and include the ends that were skipped.
type stagingRing struct {
	buf          Buffer
	taken, freed uint64
}

// largest returns the size of the largest piece that take could give.
func (r *stagingRing) largest() int {
	if r.taken == r.freed {
		return r.buf.length
	}
	free := r.buf.length - int(r.taken-r.freed)
	toEnd := r.buf.length - int(r.taken%uint64(r.buf.length))
	return max(min(free, toEnd), free-toEnd)
}

func (r *stagingRing) take(n int) Buffer {
	size := uint64(r.buf.length)
	at := r.taken % size
	if empty := r.taken == r.freed; at > 0 && (empty || at+uint64(n) > size) {
		if r.taken, at = r.taken+size-at, 0; empty {
			r.freed = r.taken
		}
	}
	r.taken += uint64(n)
	return r.buf.at(int(at), n)
}

// ring posts requests that have been entered, with one doorbell and one
// completion. It needs e.mu. A failure ends the connection; whoever passes it
// on to a caller must report it.
func (e *Endpoint) ring(requests ...uverbs.SendRequest) error {
	requests[len(requests)-1].Flags |= uverbs.SendSignaled
	if err := e.qp.PostSend(requests...); err != nil {
		e.end(err, false)
		return e.failure
	}
	return nil
}
