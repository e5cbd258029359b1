package rc

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/uverbs"
)

// Op is an operation on registered memory, for [Endpoint.Post]. It is a value,
// and may be posted any number of times. The zero Op sends an empty message.
type Op struct {
	kind             provider.Op
	flags            provider.SendFlags
	imm              uint32
	hasImm, hasTag   bool
	tag              uint64
	local            Buffer
	remote           Remote
	offset           int
	compare, operand uint64
}

// SendOp sends buf as one message.
func SendOp(buf Buffer) Op { return Op{kind: provider.OpSend, local: buf} }

// ReadOp fills buf from the peer's memory, from offset on.
func ReadOp(buf Buffer, remote Remote, offset int) Op {
	return Op{kind: provider.OpRead, local: buf, remote: remote, offset: offset}
}

// WriteOp writes buf to the peer's memory, from offset on.
func WriteOp(buf Buffer, remote Remote, offset int) Op {
	return Op{kind: provider.OpWrite, local: buf, remote: remote, offset: offset}
}

// FetchAddOp is [Endpoint.FetchAdd]. The old value lands in the 8 bytes of old,
// in host order.
func FetchAddOp(old Buffer, remote Remote, offset int, delta uint64) Op {
	return Op{kind: provider.OpFetchAdd, local: old, remote: remote, offset: offset, operand: delta}
}

// CompareSwapOp is [Endpoint.CompareSwap]. The old value lands in the 8 bytes
// of old, in host order.
func CompareSwapOp(old Buffer, remote Remote, offset int, expected, replacement uint64) Op {
	return Op{kind: provider.OpCompareSwap, local: old, remote: remote, offset: offset, compare: expected, operand: replacement}
}

// WithImm returns a send or write that carries immediate data, and so takes
// one of the peer's receives. Posting any other operation with it fails.
func (op Op) WithImm(imm uint32) Op {
	op.imm, op.hasImm = imm, true
	return op
}

// WithTag returns an operation for a member of a [Group], whose result
// [Group.Wait] gives with the tag, as an [EventOperation].
func (op Op) WithTag(tag uint64) Op {
	op.tag, op.hasTag = tag, true
	op.flags |= provider.SendSignaled // or a later operation could hold its result back
	return op
}

// Fenced returns an operation that starts only when all reads and atomics
// before it are done.
func (op Op) Fenced() Op {
	op.flags |= provider.SendFenced
	return op
}

func (op *Op) isAtomic() bool {
	return op.kind == provider.OpFetchAdd || op.kind == provider.OpCompareSwap
}

// incoming tells that the operation's data comes from the peer.
func (op *Op) incoming() bool { return op.kind == provider.OpRead || op.isAtomic() }

// check refuses what would otherwise fail the connection, or hang it. It needs no lock.
func (e *Endpoint) check(op *Op) error {
	if err := e.checkBuffer(op.local, op.incoming()); err != nil {
		return err
	}
	switch {
	case op.hasTag && e.member == nil:
		return fmt.Errorf("it has a tag, and the endpoint is in no Group: %w", os.ErrInvalid)
	case op.kind == provider.OpSend:
		return nil
	case op.kind == provider.OpWrite:
		return op.remote.allows(RemoteWrite, op.offset, op.local.length)
	case op.hasImm:
		return fmt.Errorf("a %v carries no immediate data: %w", uverbs.Op(op.kind), os.ErrInvalid)
	case e.peer.ReadDepth == 0:
		return fmt.Errorf("the peer serves no reads or atomics: %w", os.ErrPermission)
	case op.kind == provider.OpRead:
		return op.remote.allows(RemoteRead, op.offset, op.local.length)
	case op.local.length != cellSize:
		return fmt.Errorf("an atomic's old value needs 8 bytes, not %d: %w", op.local.length, os.ErrInvalid)
	case op.local.isJoined():
		return fmt.Errorf("an atomic's old value needs a buffer that is not from Join: %w", os.ErrInvalid)
	case !e.caps.Ops.Has(op.kind):
		return fmt.Errorf("%s has no atomics: %w", e.pd.Device().Name(), errors.ErrUnsupported)
	case (op.remote.addr+uint64(op.offset))%cellSize != 0:
		return fmt.Errorf("an atomic needs an address aligned to 8 bytes, not %#x: %w", op.remote.addr+uint64(op.offset), os.ErrInvalid)
	}
	return op.remote.allows(RemoteAtomic, op.offset, cellSize)
}

// enterOp fills r from op, and enters it in the send queue.
func (e *Endpoint) enterOp(r *provider.Send, op *Op) *sendNote {
	r.Op, r.Flags, r.Imm, r.Compare, r.Operand = op.kind, op.flags, op.imm, op.compare, op.operand
	r.RemoteAddr, r.RKey, r.SGEs = op.remote.addr+uint64(op.offset), op.remote.key, nil
	if op.hasImm && op.kind == provider.OpWrite {
		r.Op = provider.OpWriteImm
	} else if op.hasImm {
		r.Op = provider.OpSendImm
	}
	if op.local.isJoined() {
		note := e.enter(r, provider.SGE{})
		r.SGEs, note.length = e.joinedSGEs(op.local), uint32(op.local.length)
		e.counters.posted[r.Op].bytes += uint64(note.length)
		return note
	}
	// Inline data is copied now, but a fenced operation may be waiting for its data.
	if op.local.length <= e.q.Sends.Inline && !op.incoming() && op.flags&provider.SendFenced == 0 {
		if r.Inline = op.local.Bytes(); r.Inline != nil { // else the CPU must not touch it
			return e.enter(r, provider.SGE{})
		}
	}
	note := e.enter(r, op.local.sge())
	if op.local.region != nil {
		note.regionClosed = op.local.region.closed
	}
	return note
}

// checkAll checks the first n operations. It needs no lock.
func (e *Endpoint) checkAll(ops []Op, n int) error {
	for i := range n {
		if err := e.check(&ops[i]); err != nil {
			return opError("post", fmt.Errorf("operation %d of %d: %w", i+1, len(ops), e.refuse(err)))
		}
	}
	return nil
}

// Post starts the operations, in order and with one doorbell if they fit the
// send queue; else it blocks for room. It allocates nothing. If one is invalid
// it posts none. Cancelling it when only some are posted breaks the connection.
//
// After an error the buffers are the caller's. Otherwise the device owns them
// until the [Ticket] is finished, or Close has returned.
func (e *Endpoint) Post(ctx context.Context, ops ...Op) (Ticket, error) {
	if err := e.checkAll(ops, len(ops)); err != nil {
		return Ticket{}, err
	}
	if len(ops) == 0 {
		return Ticket{e: e}, nil
	}
	if err := ctx.Err(); err != nil {
		return Ticket{}, opError("post", err)
	}
	e.q.Lane.Lock()
	last, err := e.postOps(ctx, ops)
	if err != nil && last != 0 {
		err = e.abandon(err, func() bool { return e.sendsReturned >= last })
	}
	e.q.Lane.Unlock()
	if err != nil {
		return Ticket{}, opError("post", err)
	}
	return Ticket{e, last}, nil
}

// postOps returns the id of the last operation that it has posted, also with an error.
func (e *Endpoint) postOps(ctx context.Context, ops []Op) (last uint64, err error) {
	q := &e.q.Sends
	err = e.checkUntold()
	for next := 0; next < len(ops) && err == nil; {
		// Half a queue at a time keeps the device busy through a long batch.
		least := len(ops) - next
		if least > q.Depth {
			least = max(q.Depth/2, 1)
		}
		if err := e.awaitRoom(ctx, least, 0); err != nil {
			return last, err
		}
		n := min(len(ops)-next, e.room())
		err = e.postBatch(ops, next, n)
		last, next = q.Posted, next+n
	}
	return last, err
}

// postBatch posts n operations from first on, for which there is room.
func (e *Endpoint) postBatch(ops []Op, first, n int) error {
	if len(e.batch) < n {
		e.batch = make([]provider.Send, min(2*n, e.q.Sends.Depth))
	}
	batch := e.batch[:n]
	for i := range batch {
		note := e.enterOp(&batch[i], &ops[first+i])
		note.position, note.batchSize = uint32(first+i+1), uint32(len(ops))
		if op := &ops[first+i]; op.hasTag {
			e.member.tags = append(e.member.tags, taggedOp{batch[i].ID, op.tag})
		}
	}
	err := e.post(batch)
	for i := range batch {
		batch[i].Inline = nil // or it would keep a closed Region's memory in the heap
	}
	return err
}

// TryPost is [Endpoint.Post] that does not wait for room. It posts the first n
// operations, as many as fit, and none while a blocked call is waiting for room.
// The ticket stands for those and all before them, also if n is zero, so there is
// room again when it is finished. With an error, n is zero, and the call may
// wait as long as it takes to find the cause of a failure.
func (e *Endpoint) TryPost(ops ...Op) (n int, t Ticket, err error) {
	n = min(len(ops), e.cfg.SendDepth)
	if err := e.checkAll(ops, n); err != nil {
		return 0, t, err
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	room, err := e.roomNow()
	if err == nil {
		err = e.checkUntold()
	}
	if n = min(n, room); n > 0 && err == nil {
		if err = e.postBatch(ops, 0, n); err != nil { // a doorbell that fails leaves them queued
			err = e.abandon(err, func() bool { return e.sendsReturned >= e.q.Sends.Posted })
		}
	}
	if err != nil {
		return 0, t, opError("post", err)
	}
	if n < len(ops) {
		e.wantRoom(0)
	}
	return n, Ticket{e, e.q.Sends.Posted}, nil
}
