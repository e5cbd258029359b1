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

	slots []Receive // a power of two
}

// Receive is a buffer and, once it has completed, what provider.Completion said of it.
type Receive struct {
	SGE [1]provider.SGE

	Length, Imm, SourceQPN  uint32
	SourceLID               uint16
	HasImm, HasGRH, IsWrite bool
	ServiceLevel            uint8
}

// Init sizes the queue, and adds depth buffers of size bytes unless memory is
// empty. If it holds fewer, they are used several times.
func (q *Receives) Init(depth, size int, memory Memory) {
	q.Memory, q.slots = memory, make([]Receive, ringSize(depth))
	for i := 0; i < depth && len(memory.Bytes) > 0; i++ {
		q.Add(memory.SGE(i*size%len(memory.Bytes), size))
	}
}

// At returns receive number n.
func (q *Receives) At(n uint64) *Receive { return &q.slots[n&uint64(len(q.slots)-1)] }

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
	r.Length, r.Imm, r.SourceQPN, r.SourceLID, r.ServiceLevel = uint32(c.Length), c.Imm, c.SourceQPN, c.SourceLID, c.ServiceLevel
	r.HasImm, r.HasGRH, r.IsWrite = c.Flags&provider.HasImm != 0, c.Flags&provider.HasGRH != 0, c.Op == provider.CompletedRecvWrite
}

// Add queues a buffer for Post. Fewer than depth must be added and not taken.
func (q *Receives) Add(sge provider.SGE) {
	q.At(q.Added).SGE[0] = sge
	q.Added++
}

// Recycle takes the oldest receive and adds its buffer again.
func (q *Receives) Recycle() {
	q.Add(q.At(q.Taken).SGE[0])
	q.Taken++
}

// Post posts the buffers that were added.
func (q *Receives) Post(qp *verbs.QP) error {
	if q.Added-q.Posted != 1 || q.At(q.Posted).SGE[0].Length == 0 {
		return q.postAll(qp)
	}
	var one [1]provider.Recv // which spares clearing a whole batch
	one[0].ID, one[0].SGEs = ReceiveID, q.At(q.Posted).SGE[:]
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

// PostScatter adds and posts one receive of several buffers, which At then shows as
// one with their length. All that were added before must have been posted.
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
		sges := q.At(q.Posted + uint64(i)).SGE[:]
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
