package rc

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"

	"github.com/purerdma/purerdma/uverbs"
)

// do posts op and waits for it. Calls from several goroutines overlap.
func (e *Endpoint) do(ctx context.Context, op Op) error {
	id, err := e.post(ctx, []Op{op})
	if err != nil {
		return err
	}
	return e.finish(ctx, id)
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
// there. The peer's program is not told.
func (e *Endpoint) Write(ctx context.Context, buf Buffer, remote Remote, offset int) error {
	return opError("write", e.do(ctx, WriteOp(buf, remote, offset)))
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

// atomic runs op with a cell of the slab for its result.
func (e *Endpoint) atomic(ctx context.Context, op Op) (old uint64, err error) {
	op.local = e.sq.cells.at(0, cellSize) // as good as any, for the check
	if err := e.check(&op); err != nil {
		return 0, err
	}
	var r uverbs.SendRequest
	err = e.whenSendable(ctx, func() (bool, error) {
		if !e.sq.hasCell() {
			return false, nil
		}
		op.local = e.sq.takeCell()
		e.sq.enterOp(&r, &op)
		return true, e.ring(r)
	})
	if err != nil {
		return 0, err // a cell that was taken went with the connection
	}
	if err := e.finish(ctx, r.ID); err != nil {
		return 0, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.sq.hasCell() {
		e.cq.Wake()
	}
	e.sq.freeCell(op.local)
	return binary.NativeEndian.Uint64(op.local.Bytes()), nil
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
	err := e.do(limited, emptyWrite())
	if err != nil && limited.Err() != nil && ctx.Err() == nil {
		err = fmt.Errorf("%w (%w after %v)", e.unreachable(), os.ErrDeadlineExceeded, e.cfg.ProbeTimeout)
	}
	return opError("probe", err)
}

// emptyWrite needs no key and no receive, and the peer's device acknowledges it.
func emptyWrite() Op { return Op{kind: uverbs.OpWrite, remote: Remote{access: RemoteWrite}} }

// keepAlive keeps something in flight now and then, so that a dead path fails
// the connection. It does not wait: the completion wakes whoever does.
func (e *Endpoint) keepAlive() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.progress(); e.failure != nil || e.peerGone != nil || e.closing {
		return
	}
	e.idle.Reset(e.peer.KeepAlive)
	if e.sq.idle() {
		var r uverbs.SendRequest
		e.sq.enterOp(&r, new(emptyWrite()))
		e.idleOp = r.ID
		_ = e.ring(r) // a failure has ended the connection, and the next call reports it
	}
}
