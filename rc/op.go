package rc

import (
	"context"
	"fmt"
	"os"

	"github.com/purerdma/purerdma/uverbs"
)

// Op is an operation on registered memory, for [Endpoint.Post]. It is a value,
// and may be posted any number of times. The zero Op sends an empty message.
type Op struct {
	kind             uverbs.Op
	flags            uverbs.SendFlags
	imm              uint32
	hasImm           bool
	local            Buffer
	remote           Remote
	offset           int
	compare, operand uint64
}

// SendOp sends buf as one message.
func SendOp(buf Buffer) Op { return Op{kind: uverbs.OpSend, local: buf} }

// ReadOp fills buf from the peer's memory, from offset on.
func ReadOp(buf Buffer, remote Remote, offset int) Op {
	return Op{kind: uverbs.OpRead, local: buf, remote: remote, offset: offset}
}

// WriteOp writes buf to the peer's memory, from offset on.
func WriteOp(buf Buffer, remote Remote, offset int) Op {
	return Op{kind: uverbs.OpWrite, local: buf, remote: remote, offset: offset}
}

// FetchAddOp is [Endpoint.FetchAdd]. The old value lands in the 8 bytes of old,
// in host order.
func FetchAddOp(old Buffer, remote Remote, offset int, delta uint64) Op {
	return Op{kind: uverbs.OpFetchAdd, local: old, remote: remote, offset: offset, operand: delta}
}

// CompareSwapOp is [Endpoint.CompareSwap]. The old value lands in the 8 bytes
// of old, in host order.
func CompareSwapOp(old Buffer, remote Remote, offset int, expected, replacement uint64) Op {
	return Op{kind: uverbs.OpCompareSwap, local: old, remote: remote, offset: offset, compare: expected, operand: replacement}
}

// WithImm returns a send or write that carries immediate data, and so takes
// one of the peer's receives. Posting any other operation with it fails.
func (op Op) WithImm(imm uint32) Op {
	op.imm, op.hasImm = imm, true
	return op
}

// Fenced returns an operation that starts only when all reads and atomics
// before it are done.
func (op Op) Fenced() Op {
	op.flags |= uverbs.SendFenced
	return op
}

func (op *Op) isAtomic() bool { return op.kind == uverbs.OpFetchAdd || op.kind == uverbs.OpCompareSwap }

// incoming tells that the operation's data comes from the peer.
func (op *Op) incoming() bool { return op.kind == uverbs.OpRead || op.isAtomic() }

// check refuses what would otherwise fail the connection, or hang it.
func (e *Endpoint) check(op *Op) error {
	if err := op.local.usable(e.pd, op.incoming()); err != nil {
		return err
	}
	switch {
	case op.kind == uverbs.OpSend:
		return nil
	case op.kind == uverbs.OpWrite:
		return op.remote.allows(RemoteWrite, op.offset, op.local.length)
	case op.hasImm:
		return fmt.Errorf("a %v carries no immediate data: %w", op.kind, os.ErrInvalid)
	case e.peer.ReadDepth == 0:
		return fmt.Errorf("the peer serves no reads or atomics: %w", os.ErrPermission)
	case op.kind == uverbs.OpRead:
		return op.remote.allows(RemoteRead, op.offset, op.local.length)
	case op.local.length != cellSize:
		return fmt.Errorf("an atomic's old value needs 8 bytes, not %d: %w", op.local.length, os.ErrInvalid)
	case (op.remote.addr+uint64(op.offset))%cellSize != 0:
		return fmt.Errorf("an atomic needs an address aligned to 8 bytes, not %#x: %w", op.remote.addr+uint64(op.offset), os.ErrInvalid)
	}
	return op.remote.allows(RemoteAtomic, op.offset, cellSize)
}

// enterOp fills r, and enters it in the send queue.
func (q *sendQueue) enterOp(r *uverbs.SendRequest, op *Op) {
	r.Op, r.Flags, r.Imm, r.Compare, r.Operand = op.kind, op.flags, op.imm, op.compare, op.operand
	r.RemoteAddr, r.RKey, r.SGEs, r.Inline = op.remote.addr+uint64(op.offset), op.remote.key, nil, nil
	if op.hasImm {
		if r.Op = uverbs.OpSendImm; op.kind == uverbs.OpWrite {
			r.Op = uverbs.OpWriteImm
		}
	}
	local := op.local
	// Inline data is copied now, but a fenced operation may be waiting for its data.
	if local.length <= inlineSize && !op.incoming() && op.flags&uverbs.SendFenced == 0 {
		r.Inline, local = local.Bytes(), Buffer{}
	}
	q.enter(r, local)
}

// Ticket stands for the operations of one [Endpoint.Post], and all before them.
// The zero Ticket stands for none.
type Ticket struct {
	e    *Endpoint
	last uint64
}

// Post starts the operations, in order and with one doorbell if they fit the
// send queue; else it blocks for room. It allocates nothing. If one is invalid
// it posts none. Cancelling it when only some are posted breaks the connection.
//
// After an error the buffers are the caller's. Otherwise the device owns them
// until [Endpoint.Wait] on this ticket or a later one has returned something
// other than its context's error, or Close has returned.
func (e *Endpoint) Post(ctx context.Context, ops ...Op) (Ticket, error) {
	last, err := e.post(ctx, ops)
	if err != nil {
		return Ticket{}, opError("post", err)
	}
	return Ticket{e, last}, nil
}

func (e *Endpoint) post(ctx context.Context, ops []Op) (last uint64, err error) {
	for i := range ops {
		if err := e.check(&ops[i]); err != nil {
			return 0, err
		}
	}
	if len(ops) == 0 {
		return 0, nil
	}
	err = e.whenSendable(ctx, func() (bool, error) {
		q := &e.sq
		n := min(len(ops), len(q.slots))
		if q.room() < n {
			// Half a queue at a time keeps the device busy through a long batch.
			if n = q.room(); len(ops) <= len(q.slots) || n < len(q.slots)/2 {
				return false, nil
			}
		}
		if len(q.batch) < n {
			q.batch = make([]uverbs.SendRequest, min(2*n, len(q.slots)))
		}
		for i := range n {
			q.enterOp(&q.batch[i], &ops[i])
		}
		ops, last = ops[n:], q.posted
		err := e.ring(q.batch[:n]...)
		return len(ops) == 0 || err != nil, err
	})
	if err != nil && last != 0 {
		err = e.abandon(err, func() bool { return false })
	}
	return last, err
}

// Wait waits until the ticket's operations have completed. Cancelling it is
// harmless, and leaves their buffers with the device.
func (e *Endpoint) Wait(ctx context.Context, t Ticket) error {
	if t.e != e && t.e != nil {
		return opError("wait", fmt.Errorf("the ticket is another endpoint's: %w", os.ErrInvalid))
	}
	return opError("wait", e.wait(ctx, t.last))
}
