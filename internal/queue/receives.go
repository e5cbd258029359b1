package queue

import (
	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/verbs"
)

// ReceiveID is the id of every receive, which no send has.
const ReceiveID = 1 << 63

// Receives mirrors a QP's receive queue. Receives are numbered from 0, and are
// added, posted, completed and taken by a caller in that order.
type Receives struct {
	Added, Posted, Completed, Taken uint64
	// Memory holds the buffers, unless the user supplies them.
	Memory Memory

	// Each has a power of two of entries.
	buffers [][1]provider.SGE
	slots   []Receive
}

// Receive is what provider.Completion said of a receive.
type Receive struct {
	Length, Imm     uint32
	HasImm, IsWrite bool
}

// Init sizes the queue, and adds depth buffers of size bytes unless memory is
// empty. If it holds only one, all receives share that.
func (q *Receives) Init(depth, size int, memory Memory) {
	distinct := ringSize(depth)
	if len(memory.Bytes) == size {
		distinct = 1
	}
	q.Memory, q.buffers, q.slots = memory, make([][1]provider.SGE, distinct), make([]Receive, ringSize(depth))
	for i := 0; i < depth && len(memory.Bytes) > 0; i++ {
		q.Add(memory.SGE(i%distinct*size, size))
	}
}

// At returns receive number n.
func (q *Receives) At(n uint64) *Receive { return &q.slots[n&uint64(len(q.slots)-1)] }

func (q *Receives) sges(n uint64) *[1]provider.SGE { return &q.buffers[n&uint64(len(q.buffers)-1)] }

// Capacity returns the size of the buffer of receive number n.
func (q *Receives) Capacity(n uint64) uint32 { return q.sges(n)[0].Length }

// OldestBuffer returns the whole buffer of the first receive that was not taken, which lies in Memory.
func (q *Receives) OldestBuffer() []byte { return q.Memory.At(q.sges(q.Taken)[0]) }

// Ready reports whether a receive has completed and was not taken.
func (q *Receives) Ready() bool { return q.Taken != q.Completed }

// Oldest returns the first completed receive that was not taken, or nil.
func (q *Receives) Oldest() *Receive {
	if q.Taken == q.Completed {
		return nil
	}
	return q.At(q.Taken)
}

// Complete records a successful completion.
func (q *Receives) Complete(c *provider.Completion) {
	r := q.At(q.Completed)
	q.Completed++
	r.Length, r.Imm, r.HasImm, r.IsWrite = uint32(c.Length), c.Imm, c.Flags&provider.HasImm != 0, c.Op == provider.CompletedRecvWrite
}

// Add queues a buffer for Post. Fewer than depth must be added and not taken.
func (q *Receives) Add(sge provider.SGE) {
	q.sges(q.Added)[0] = sge
	q.Added++
}

// Recycle takes the oldest receive and adds its buffer again.
func (q *Receives) Recycle() {
	q.Add(q.sges(q.Taken)[0])
	q.Taken++
}

// Post posts the buffers that were added.
func (q *Receives) Post(qp *verbs.QP) error {
	if q.Added-q.Posted != 1 || q.Capacity(q.Posted) == 0 {
		return q.postAll(qp)
	}
	var one [1]provider.Recv // which spares clearing a whole batch
	one[0].ID, one[0].SGEs = ReceiveID, q.sges(q.Posted)[:]
	err := qp.PostRecv(one[:])
	if err == nil {
		q.Posted++
	}
	return err
}

func (q *Receives) postAll(qp *verbs.QP) error {
	var batch [32]provider.Recv
	for q.Added != q.Posted {
		if err := q.post(qp, batch[:min(q.Added-q.Posted, uint64(len(batch)))]); err != nil {
			return err
		}
	}
	return nil
}

// PostScatter adds and posts one receive of several buffers, whose lengths Capacity then
// adds up. All that were added before must have been posted.
func (q *Receives) PostScatter(qp *verbs.QP, sges []provider.SGE) error {
	var whole provider.SGE
	for _, sge := range sges {
		whole.Length += sge.Length
	}
	q.Add(whole)
	q.Posted++
	return qp.PostRecv([]provider.Recv{{ID: ReceiveID, SGEs: sges}})
}

func (q *Receives) post(qp *verbs.QP, batch []provider.Recv) error {
	for i := range batch {
		sges := q.sges(q.Posted + uint64(i))[:]
		if sges[0].Length == 0 {
			sges = nil
		}
		batch[i] = provider.Recv{ID: ReceiveID, SGEs: sges}
	}
	err := qp.PostRecv(batch)
	if err == nil {
		q.Posted += uint64(len(batch))
	}
	return err
}
