package rc

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"math/bits"
	"os"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
)

// do posts op and waits for it. Calls from several goroutines overlap. It takes the lock.
func (e *Endpoint) do(ctx context.Context, op Op) error {
	if err := cmp.Or(e.refuse(e.check(&op)), ctx.Err()); err != nil {
		return err
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if err := e.awaitRoom(ctx, 1, 0); err != nil {
		return err
	}
	var r [1]provider.Send
	e.enterOp(&r[0], &op)
	return e.postAndAwait(ctx, r[:])
}

// postAndAwait posts a request that was entered and cannot be recalled: if the
// wait for it is given up, the connection ends.
func (e *Endpoint) postAndAwait(ctx context.Context, r []provider.Send) error {
	return e.awaitOrAbandon(ctx, r[0].ID, e.post(r))
}

// awaitOrAbandon is the second half of postAndAwait. err is the result of posting request id.
func (e *Endpoint) awaitOrAbandon(ctx context.Context, id uint64, err error) error {
	if err == nil {
		err = e.awaitSend(ctx, id)
	}
	if err == nil || e.q.Sends.Completed >= id {
		return nil
	}
	return e.abandon(err, func() bool { return e.sendsReturned >= id })
}

// SendFrom sends buf as one message without copying it, and waits until the
// peer has it. [Config.MaxMessage] does not limit it; the peer's buffer does.
func (e *Endpoint) SendFrom(ctx context.Context, buf Buffer) error {
	return opError("send", e.do(ctx, SendOp(buf)))
}

// Read fills buf from the peer's memory, from offset on. The peer's program
// takes no part.
func (e *Endpoint) Read(ctx context.Context, buf Buffer, remote Remote, offset int) error {
	return opError("read", e.do(ctx, ReadOp(buf, remote, offset)))
}

// Write writes buf to the peer's memory, from offset on, and waits until it is
// there. The peer's program is not told. After an error, any part may be there.
func (e *Endpoint) Write(ctx context.Context, buf Buffer, remote Remote, offset int) error {
	if buf.length > e.safeWrite {
		return opError("write", e.writeInParts(ctx, WriteOp(buf, remote, offset)))
	}
	return opError("write", e.do(ctx, WriteOp(buf, remote, offset)))
}

// writeInParts is do with a request for each safeWrite bytes. It keeps its turn until
// it has posted the last, so that no other operation comes between them. It takes the lock.
func (e *Endpoint) writeInParts(ctx context.Context, op Op) error {
	if err := cmp.Or(e.refuse(e.check(&op)), ctx.Err()); err != nil {
		return err
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	var r [1]provider.Send
	whole, left := op.local.length, op.local.length
	err := e.awaitTurn(ctx, func() bool {
		for left > 0 && e.up && e.room() > 0 {
			op.local.length = min(left, e.safeWrite)
			r[0] = provider.Send{}
			e.enterOp(&r[0], &op).length = uint32(whole)
			if left < whole {
				e.counters.uncount(provider.OpWrite, 0)
			}
			_ = e.post(r[:]) // a failure ends the connection, and so awaitTurn returns it
			op.local.offset, op.offset, left = op.local.offset+op.local.length, op.offset+op.local.length, left-op.local.length
		}
		return left == 0
	})
	switch last := r[0].ID; {
	case left == whole:
		return err
	case err != nil && err == ctx.Err():
		return e.abandon(err, func() bool { return e.sendsReturned >= last })
	default: // a close, on either side, is no reason to break the connection
		return cmp.Or(e.awaitOrAbandon(ctx, last, nil), err)
	}
}

// WriteImm is [Endpoint.Write] that also gives the peer a [Message] with imm.
func (e *Endpoint) WriteImm(ctx context.Context, buf Buffer, remote Remote, offset int, imm uint32) error {
	return opError("write", e.do(ctx, WriteOp(buf, remote, offset).WithImm(imm)))
}

// FetchAdd adds delta to the peer's 64-bit number at offset, and returns what it
// was. The number is in the peer's host order, at an address aligned to 8. The
// step is atomic among the peer device's own atomics, but not with its CPU's.
func (e *Endpoint) FetchAdd(ctx context.Context, remote Remote, offset int, delta uint64) (old uint64, err error) {
	old, err = e.atomic(ctx, FetchAddOp(Buffer{}, remote, offset, delta))
	return old, opError("fetch-and-add", err)
}

// CompareSwap replaces the peer's 64-bit number at offset if it equals expected,
// and returns what it was. The rules of [Endpoint.FetchAdd] hold.
func (e *Endpoint) CompareSwap(ctx context.Context, remote Remote, offset int, expected, replacement uint64) (old uint64, err error) {
	old, err = e.atomic(ctx, CompareSwapOp(Buffer{}, remote, offset, expected, replacement))
	return old, opError("compare-and-swap", err)
}

const (
	cellCount = 64
	cellSize  = 8
)

// cells is where the results of atomics land. A call holds one until it has read it.
type cells struct {
	queue.Memory
	busy uint64 // a bit for each
}

// atomic runs op with a cell for its result. It takes the lock.
func (e *Endpoint) atomic(ctx context.Context, op Op) (old uint64, err error) {
	op.local.length = cellSize
	if err := cmp.Or(e.refuse(e.check(&op)), ctx.Err()); err != nil {
		return 0, err
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if e.member != nil {
		return e.member.atomic(ctx, &op)
	}
	if err := e.awaitTurn(ctx, func() bool { return e.q.Sends.Room() > 0 && ^e.cells.busy != 0 }); err != nil {
		return 0, err
	}
	cell := bits.TrailingZeros64(^e.cells.busy)
	e.cells.busy |= 1 << cell
	sge := e.cells.SGE(cell*cellSize, cellSize)
	if err := e.runAtomic(ctx, &op, sge); err != nil {
		return 0, err // the connection has ended, and needs no cell again
	}
	if ^e.cells.busy == 0 {
		e.changed()
	}
	e.cells.busy &^= 1 << cell
	return binary.NativeEndian.Uint64(e.cells.At(sge)), nil
}

// atomic takes one of the group's buffers for the cell.
func (m *member) atomic(ctx context.Context, op *Op) (old uint64, err error) {
	if err := m.e.awaitTurn(ctx, func() bool { return m.e.room() > 0 && m.wantBuffer() }); err != nil {
		return 0, err
	}
	cell := m.takeBuffer()
	if err = m.e.runAtomic(ctx, op, cell.prefix(cellSize)); err == nil {
		old = binary.NativeEndian.Uint64(cell.bytes)
	}
	m.returnBuffer(cell)
	m.e.changed()
	return old, err
}

func (e *Endpoint) runAtomic(ctx context.Context, op *Op, cell provider.SGE) error {
	r := [1]provider.Send{{
		Op: op.kind, Compare: op.compare, Operand: op.operand, RemoteAddr: op.remote.addr + uint64(op.offset), RKey: op.remote.key,
	}}
	e.enter(&r[0], cell)
	return e.postAndAwait(ctx, r[:])
}

// Probe proves the RDMA path with an empty write, which the peer's program does
// not see. A dialing connection manager calls it, since a handshake by another
// path proves nothing. It does nothing if [Config.ProbeTimeout] is negative.
// Failing or cancelling it ends the connection.
func (e *Endpoint) Probe(ctx context.Context) error {
	if e.cfg.ProbeTimeout < 0 {
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, e.cfg.ProbeTimeout)
	defer cancel()
	// An empty write needs no key and no receive, and the peer's device acknowledges it.
	err := e.do(limited, WriteOp(Buffer{}, Remote{access: RemoteWrite}, 0))
	if err == nil {
		e.q.Lane.Lock()
		e.counters.uncount(provider.OpWrite, 0)
		e.q.Lane.Unlock()
	}
	if err != nil && limited.Err() != nil && ctx.Err() == nil {
		err = fmt.Errorf("%w (%w after %v)", e.unreachable(&failedRequest{sendNote: sendNote{op: provider.OpWrite}}), os.ErrDeadlineExceeded, e.cfg.ProbeTimeout)
	}
	return opError("probe", err)
}
