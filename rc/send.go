package rc

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"time"

	"github.com/purerdma/purerdma/internal/provider"
)

// Send copies p and sends it as one message. It blocks while the send queue is
// full, and otherwise returns without waiting for the peer, so a failure may
// show only in a later call, in [Endpoint.Flush] or in Close.
//
// A message that is longer than any before it waits for its acknowledgement, so
// that it is this call that fails with [ErrTooLarge] if the peer cannot take it.
// That wait lasts a second at most, and is left out while this side has no free
// receive buffer. If Send returns ctx's error, nothing was sent.
func (e *Endpoint) Send(ctx context.Context, p []byte) error {
	return opError("send", e.send(ctx, p, provider.OpSend, 0))
}

// SendImm is [Endpoint.Send] with immediate data, which the peer finds in its
// [Message].
func (e *Endpoint) SendImm(ctx context.Context, p []byte, imm uint32) error {
	return opError("send", e.send(ctx, p, provider.OpSendImm, imm))
}

// TrySend is [Endpoint.Send] that never waits: neither for room, in which case it
// sends nothing and returns false, nor for the acknowledgement of a long message.
func (e *Endpoint) TrySend(p []byte) (sent bool, err error) {
	if len(p) > e.cfg.MaxMessage {
		return false, opError("send", e.tooLarge(p))
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	room, err := e.roomNow()
	if room == 0 || !e.fits(1, len(p)) {
		e.wantRoom(len(p))
		return false, opError("send", err)
	}
	r := [1]provider.Send{{Op: provider.OpSend, Inline: p}}
	err = e.postCopy(&r)
	return err == nil, opError("send", err)
}

// tooLarge needs no lock.
func (e *Endpoint) tooLarge(p []byte) error {
	return e.refuse(fmt.Errorf("%w: it has %d bytes, and Config.MaxMessage is %d", ErrTooLarge, len(p), e.cfg.MaxMessage))
}

// send takes the lock.
func (e *Endpoint) send(ctx context.Context, p []byte, op provider.Op, imm uint32) error {
	if len(p) > e.cfg.MaxMessage {
		return e.tooLarge(p)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if !e.mayPostUnpolled() || !e.q.Sends.CanCopy(len(p)) {
		if err := e.awaitRoom(ctx, 1, len(p)); err != nil {
			return err
		}
	}
	var r [1]provider.Send
	r[0].Op, r[0].Imm, r[0].Inline = op, imm, p
	if err := e.postCopy(&r); err != nil || len(p) <= e.sizes.accepted {
		return err
	}
	return e.awaitAck(ctx, r[0].ID, len(p))
}

// maxUnpolled is how many requests may be in flight before Send polls. One poll of many
// completions costs much less than one of each. A failure among them shows to a later
// call, and to the watcher.
const maxUnpolled = 8

// mayPostUnpolled reports whether a request can be entered with no look at the CQ.
func (e *Endpoint) mayPostUnpolled() bool {
	q := &e.q.Sends
	return e.up && !e.streaming && e.member == nil && e.q.Senders.Empty() && q.Posted-q.Completed < uint64(min(q.Depth, maxUnpolled))
}

// postCopy enters and posts a request whose data is r.Inline.
func (e *Endpoint) postCopy(r *[1]provider.Send) error {
	q, s := &e.q.Sends, &r[0]
	if len(s.Inline) > q.Inline || e.member != nil {
		e.enter(s, provider.SGE{})
		return e.post(r[:])
	}
	length := uint32(len(s.Inline))
	e.counters.posted[s.Op].add(length)
	*q.EnterInline(s) = sendNote{op: s.Op, length: length}
	s.Flags = provider.SendSignaled
	if err := e.q.QP.PostSend(r[:]); err != nil {
		e.end(err)
		return e.report()
	}
	return nil
}

// sizeCheck is what Send knows of the peer's receive buffers.
type sizeCheck struct {
	accepted int // the length of the longest message that was acknowledged
	// overdue is the last message for which awaitAck gave up. Later ones are behind it.
	overdue uint64
}

const maxAckWait = time.Second

// awaitAck waits for the acknowledgement of the largest message so far, so that
// its Send returns ErrTooLarge. It ignores cancellation: the message is posted.
//
// While this side has no free receive, the peer may be in here too, waiting for one.
func (e *Endpoint) awaitAck(ctx context.Context, id uint64, length int) error {
	q := &e.q
	done := func() bool {
		return q.Sends.Completed >= id || e.failure != nil || e.closing || !e.ended && !e.hasFreeReceive()
	}
	if q.Sends.Completed < e.sizes.overdue || done() {
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, maxAckWait)
	defer cancel()
	err := e.await(limited, nil, done)
	if err != nil && !e.up { // the failure follows within ackGrace
		err = e.await(ctx, nil, done)
	}
	switch {
	case q.Sends.Completed >= id:
		e.sizes.accepted = max(e.sizes.accepted, length)
	case e.failure != nil && !e.closing:
		return e.report()
	case err != nil:
		e.sizes.overdue = id
	}
	return nil
}

// roomNow returns how many requests a caller that does not wait may enter, or why
// none can be posted any more.
func (e *Endpoint) roomNow() (int, error) {
	e.progress()
	e.awaitFailure()
	switch {
	case e.streaming:
		return 0, errStreaming
	case !e.up:
		return 0, cmp.Or(e.sendErr(), e.disconnectErr)
	case !e.q.Senders.Empty():
		return 0, nil
	}
	return e.room(), nil
}

// room returns how many more requests can be entered.
func (e *Endpoint) room() int {
	if e.member != nil {
		return min(e.q.Sends.Room(), e.member.room())
	}
	return e.q.Sends.Room()
}

// fits reports whether so many requests can be entered, of which one has copied
// bytes that are not registered. A member may have room for only the first of them.
func (e *Endpoint) fits(requests, copied int) bool {
	q := &e.q.Sends
	if m := e.member; m != nil {
		return q.Room() >= requests && m.room() > 0 && (copied <= q.Inline || m.wantBuffer())
	}
	return q.Room() >= requests && q.CanCopy(copied)
}

// awaitRoom returns when it is the caller's turn, and its requests fit.
func (e *Endpoint) awaitRoom(ctx context.Context, requests, copied int) error {
	e.progress()
	if e.up && !e.streaming && e.q.Senders.Empty() && e.fits(requests, copied) {
		return nil
	}
	return e.awaitTurn(ctx, func() bool { return e.fits(requests, copied) })
}

// awaitTurn returns when the connection is up, no earlier call is waiting to post,
// and fits returns true.
func (e *Endpoint) awaitTurn(ctx context.Context, fits func() bool) error {
	if e.streaming {
		return errStreaming
	}
	err := e.await(ctx, &e.q.Senders, func() bool { return e.up && fits() || e.sendErr() != nil })
	return cmp.Or(err, e.sendErr())
}

// enter is Sends.Enter that notes what an error would say of the request.
func (e *Endpoint) enter(r *provider.Send, sge provider.SGE) *sendNote {
	length := uint32(len(r.Inline)) + sge.Length
	e.counters.posted[r.Op].add(length)
	if e.member != nil && len(r.Inline) > e.q.Sends.Inline {
		sge, r.Inline = e.member.stage(r.Inline), nil
	}
	note := e.q.Sends.Enter(r, sge)
	*note = sendNote{op: r.Op, length: length}
	return note
}

// post posts requests that were entered, with one doorbell and one completion. A
// failure ends the connection, and counts as reported.
func (e *Endpoint) post(requests []provider.Send) error {
	requests[len(requests)-1].Flags |= provider.SendSignaled
	e.sges = e.sges[:0]
	if e.member != nil {
		e.member.chargeSlots()
	}
	if err := e.q.QP.PostSend(requests); err != nil {
		e.end(err)
		return e.report()
	}
	return nil
}

// postUnreported is post for a request that no caller has asked for.
func (e *Endpoint) postUnreported(r provider.Send) {
	requests := [1]provider.Send{r}
	e.enter(&requests[0], provider.SGE{})
	e.counters.uncount(r.Op, len(r.Inline))
	if e.post(requests[:]) != nil {
		e.reported = false // the failure is new, since the connection was up
	}
}

// postUpkeep is postUnreported for a hello, credits or a keep-alive, whose loss
// costs the caller nothing that Close would have to report.
func (e *Endpoint) postUpkeep(r provider.Send) {
	e.upkeep.after = e.lastForCaller()
	e.postUnreported(r)
	e.upkeep.last = e.q.Sends.Posted
}

// lastForCaller returns the last request that postUpkeep did not post.
func (e *Endpoint) lastForCaller() uint64 {
	if e.q.Sends.Posted == e.upkeep.last {
		return e.upkeep.after
	}
	return e.q.Sends.Posted
}

// awaitSend waits until request id is finished.
func (e *Endpoint) awaitSend(ctx context.Context, id uint64) error {
	err := e.await(ctx, nil, func() bool { return e.finished(id) })
	if err == nil && e.q.Sends.Completed < id {
		return e.report()
	}
	return err
}

// Flush waits until the peer's device has acknowledged everything that was
// posted before the call. Cancelling it is harmless.
func (e *Endpoint) Flush(ctx context.Context) error {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if e.closing {
		return opError("flush", net.ErrClosed)
	}
	return opError("flush", e.awaitSend(ctx, e.q.Sends.Posted))
}
