package ud

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// errBystander is the outcome of a send that was flushed for another's fault.
var errBystander = errors.New("flushed behind a failed send")

// sendNote goes with a send while it is in flight.
type sendNote struct {
	peer      *peer // whose reference keeps the AH
	abandoned bool  // its call has returned
}

// finishSends records the status of the sends in flight up to last. A device may
// report even the send at fault as flushed, so the first to fail counts as that.
func (e *Endpoint) finishSends(last uint64, status uverbs.Status) {
	for id := e.q.Sends.Completed + 1; id <= last; id++ {
		note := e.q.Sends.Note(id)
		if status != uverbs.StatusSuccess {
			err := errBystander
			if !e.sendFailed {
				err, e.sendFailed = status, true
				e.peers.retire(note.peer) // its AH may name a source GID that has gone or moved
			}
			if !note.abandoned {
				e.sendErrs[id] = err
			}
		}
		e.peers.release(note.peer)
		note.peer = nil
	}
	e.q.Sends.Complete(last)
}

// SendTo copies p and sends it as one datagram. It returns when the datagram
// has left, which says nothing of its arrival. If to has no record yet, SendTo
// resolves it first; that fails after a second if the peer's host does not
// answer, and delays no other call. Datagrams to a peer whose host has stopped
// answering since are lost. If SendTo returns ctx's error, nothing was sent.
func (e *Endpoint) SendTo(ctx context.Context, p []byte, to Addr) error {
	return opError("send", e.send(ctx, p, to, provider.OpSend, 0))
}

// SendToImm is [Endpoint.SendTo] with immediate data, which the peer finds in
// its [Message].
func (e *Endpoint) SendToImm(ctx context.Context, p []byte, to Addr, imm uint32) error {
	return opError("send", e.send(ctx, p, to, provider.OpSendImm, imm))
}

// send takes the lock.
func (e *Endpoint) send(ctx context.Context, p []byte, to Addr, op provider.Op, imm uint32) error {
	err := e.trySend(ctx, p, to, op, imm)
	if err == nil || ctx.Err() != nil || errors.Is(err, net.ErrClosed) {
		return err
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if errors.Is(err, ErrTooLarge) {
		e.stats.TooLarge++
	} else {
		e.stats.SendsFailed++
	}
	return err
}

// trySend takes the lock.
func (e *Endpoint) trySend(ctx context.Context, p []byte, to Addr, op provider.Op, imm uint32) error {
	if len(p) > e.MaxPayload() {
		return fmt.Errorf("%w: it has %d bytes, and the MTU is %d", ErrTooLarge, len(p), e.MaxPayload())
	}
	if !to.IsValid() {
		return fmt.Errorf("%v is no valid address: %w", to, os.ErrInvalid)
	}
	// A send that fails gets one more try, with a new AH on a repaired QP.
	for retried := false; ; {
		if err := ctx.Err(); err != nil {
			return err
		}
		e.q.Lane.Lock()
		peer, err := e.sendOnce(ctx, p, to, op, imm)
		hasWorked := e.hasWorked
		e.q.Lane.Unlock()
		status, failed := err.(uverbs.Status)
		switch {
		case err == errBystander:
		case !failed:
			return err
		case !retried:
			retried = true
		default:
			return e.explainSend(peer, len(p), status, hasWorked)
		}
	}
}

// explainSend names a cause only if it finds one. It runs without the lock.
func (e *Endpoint) explainSend(to *peer, length int, status uverbs.Status, hasWorked bool) error {
	if port, err := e.Device().Port(e.host.Port); err == nil && port.State != uverbs.PortActive {
		return fmt.Errorf("to %v: %w (%w)", to.addr, e.portDown(), status)
	}
	var fault string
	if to.source.Type == uverbs.GIDTypeRoCEv2 {
		fault = queue.Path{
			From: to.source.GID.Addr(), To: to.addr.gid.Addr(), Ifindex: to.source.Ifindex,
			Payload: length, Quirks: e.caps.Quirks, HasWorked: hasWorked,
		}.Fault()
	}
	return fmt.Errorf("to %v: the device could not send %d bytes from GID %v%s (%w)", to.addr, length, to.source.GID, fault, status)
}

// sendOnce returns the peer that it has tried, with its reference released.
func (e *Endpoint) sendOnce(ctx context.Context, p []byte, to Addr, op provider.Op, imm uint32) (*peer, error) {
	peer, err := e.acquire(ctx, to)
	if peer == nil {
		return nil, err
	}
	if len(p) > int(peer.mtu) {
		e.peers.release(peer)
		return nil, fmt.Errorf("%w: it has %d bytes, and the MTU of the path to %v is %d", ErrTooLarge, len(p), to, peer.mtu)
	}
	q := &e.q.Sends
	fits := func() bool { return e.failure == nil && !e.repairing && q.Room() > 0 && q.CanCopy(len(p)) }
	if !e.q.Senders.Empty() || !fits() {
		if err := e.await(ctx, &e.q.Senders, fits); err != nil {
			e.peers.release(peer)
			return nil, err
		}
	}
	r := [1]provider.Send{{
		Op: op, Flags: provider.SendSignaled, Imm: imm, Inline: p, AH: verbs.AHOf(peer.ah), QPN: to.qpn, QKey: to.qkey,
	}}
	note := q.Enter(&r[0], provider.SGE{})
	*note = sendNote{peer: peer}
	if err := e.q.QP.PostSend(r[:]); err != nil {
		e.fail(err) // the request may be in the ring all the same
		return nil, err
	}
	id := r[0].ID
	if e.await(ctx, nil, func() bool { return q.Completed >= id }) != nil {
		note.abandoned = true
		return nil, e.failure // which is nil after ctx's end: the datagram is on its way
	}
	err, failed := e.sendErrs[id]
	if failed {
		delete(e.sendErrs, id)
	} else {
		e.hasWorked = true
		e.stats.MessagesSent++
		e.stats.BytesSent += uint64(len(p))
	}
	return peer, err
}
