package ud

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/purerdma/purerdma/uverbs"
)

// errBystander is the outcome of a send that was flushed for another's fault.
var errBystander = errors.New("flushed behind a failed send")

// sendQueue holds a slot for each send in flight. A request's id is its slot's.
type sendQueue struct {
	slots  []sendSlot
	free   []*sendSlot
	posted uint64
	blamed bool // a send has been given the present failure
}

type sendSlot struct {
	id  uint64
	buf []byte
	sge [1]uverbs.SGE

	peer      *peer  // set while in flight, which keeps its AH
	order     uint64 // of posting
	outcome   error
	abandoned bool // nobody waits for the outcome
}

func (q *sendQueue) init(slab *uverbs.MR, offset, depth, size int) {
	q.slots = make([]sendSlot, depth)
	for i := range q.slots {
		slot, at := &q.slots[i], offset+i*size
		slot.id, slot.buf = uint64(i), slab.Bytes()[at:at+size]
		slot.sge[0] = uverbs.SGE{Addr: slab.Addr() + uint64(at), LKey: slab.LKey()}
		q.free = append(q.free, slot)
	}
}

func (q *sendQueue) oldestInFlight() (oldest *sendSlot) {
	for i := range q.slots {
		if slot := &q.slots[i]; slot.peer != nil && (oldest == nil || slot.order < oldest.order) {
			oldest = slot
		}
	}
	return oldest
}

// finishSend records a send's outcome. Linux 6.12 reports even the send at
// fault as flushed, so the first to fail takes the blame. It needs e.mu.
func (e *Endpoint) finishSend(slot *sendSlot, status uverbs.Status) {
	switch {
	case status == uverbs.StatusSuccess:
		slot.outcome = nil
	case e.sq.blamed:
		slot.outcome = errBystander
	default:
		slot.outcome, e.sq.blamed = status, true
		// Its AH may name a source GID that has gone or moved.
		e.peers.retire(slot.peer)
	}
	e.peers.release(slot.peer)
	if slot.peer = nil; slot.abandoned {
		e.freeSlot(slot)
	}
}

func (e *Endpoint) freeSlot(slot *sendSlot) {
	if len(e.sq.free) == 0 {
		e.cq.Wake()
	}
	e.sq.free = append(e.sq.free, slot)
}

// SendTo copies p and sends it as one datagram. It returns when the datagram
// has left, which says nothing of its arrival. If to has no record yet, SendTo
// resolves it first; that fails after a second if the peer's host does not
// answer, and delays no other call. If it returns ctx's error, nothing was sent.
func (e *Endpoint) SendTo(ctx context.Context, p []byte, to Addr) error {
	return opError("send", e.send(ctx, p, to, uverbs.OpSend, 0))
}

// SendToImm is [Endpoint.SendTo] with immediate data, which the peer finds in
// its [Message].
func (e *Endpoint) SendToImm(ctx context.Context, p []byte, to Addr, imm uint32) error {
	return opError("send", e.send(ctx, p, to, uverbs.OpSendImm, imm))
}

func (e *Endpoint) send(ctx context.Context, p []byte, to Addr, op uverbs.Op, imm uint32) error {
	if len(p) > e.MaxPayload() {
		return fmt.Errorf("%w: it has %d bytes, and the MTU is %d", ErrTooLarge, len(p), e.MaxPayload())
	}
	if !to.IsValid() {
		return fmt.Errorf("%v is no valid address: %w", to, os.ErrInvalid)
	}
	// A send that fails gets one more try, with a new AH on a repaired QP.
	for retried := false; ; {
		err := e.sendOnce(ctx, p, to, op, imm)
		status, refused := err.(uverbs.Status)
		switch {
		case err == errBystander:
		case !refused:
			return err
		case !retried:
			retried = true
		default:
			return e.explainSend(to, status)
		}
	}
}

func (e *Endpoint) explainSend(to Addr, status uverbs.Status) error {
	if port, err := e.Device().Port(e.host.Port); err == nil && port.State != uverbs.PortActive {
		return fmt.Errorf("to %v: %w (%w)", to, e.portDown(), status)
	}
	return fmt.Errorf("to %v: the device could not send it, as when there is no route, or a software device "+
		"was added in a container's network namespace and not in the host's (%w)", to, status)
}

func (e *Endpoint) sendOnce(ctx context.Context, p []byte, to Addr, op uverbs.Op, imm uint32) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	peer, err := e.acquire(ctx, to)
	if err != nil {
		return err
	}
	var slot *sendSlot
	if waitErr := e.await(ctx, e.sendGate, func() bool {
		if err = e.failure; err == nil && len(e.sq.free) > 0 {
			slot, err = e.post(p, peer, op, imm)
		}
		return slot != nil || err != nil
	}); waitErr != nil {
		err = waitErr
	}
	if err != nil {
		e.peers.release(peer)
		return err
	}
	return e.awaitSend(ctx, slot)
}

// post hands peer's reference to a slot, unless it fails. It needs e.mu.
func (e *Endpoint) post(p []byte, peer *peer, op uverbs.Op, imm uint32) (*sendSlot, error) {
	q := &e.sq
	slot := q.free[len(q.free)-1]
	r := uverbs.SendRequest{
		ID: slot.id, Op: op, Flags: uverbs.SendSignaled, Imm: imm,
		AH: peer.ah, QPN: peer.addr.qpn, QKey: peer.addr.qkey,
	}
	if len(p) <= inlineSize {
		r.Inline = p
	} else {
		slot.sge[0].Length = uint32(copy(slot.buf, p))
		r.SGEs = slot.sge[:]
	}
	if err := e.qp.PostSend(r); err != nil {
		e.fail(err) // the request may be in the ring all the same
		return nil, err
	}
	q.free = q.free[:len(q.free)-1]
	q.posted++
	slot.peer, slot.order, slot.abandoned = peer, q.posted, false
	return slot, nil
}

func (e *Endpoint) awaitSend(ctx context.Context, slot *sendSlot) (outcome error) {
	settled := func() bool {
		if slot.peer != nil {
			outcome = e.failure
			return outcome != nil
		}
		outcome = slot.outcome
		e.freeSlot(slot)
		return true
	}
	if e.await(ctx, nil, settled) != nil {
		// It is on its way, and whoever polls next will free the slot.
		e.mu.Lock()
		defer e.mu.Unlock()
		if !settled() {
			slot.abandoned = true
		}
	}
	return outcome
}
