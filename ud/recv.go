package ud

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// Message describes a received datagram.
type Message struct {
	_ [0]func()
	// Len is the number of bytes put in the caller's buffer.
	Len int
	// From is the sender, and can be given to SendTo.
	From Addr
	// Imm is the sender's immediate data, if HasImm is set.
	Imm    uint32
	HasImm bool
}

// postReceives posts every buffer that is free, unless a repair will.
func (e *Endpoint) postReceives() {
	if e.repairing || e.failure != nil {
		return
	}
	if err := e.q.Receives.Post(e.q.QP); err != nil {
		e.fail(err)
	}
}

// RecvFrom waits for a datagram, copies its payload into p and returns the
// length and the sender. If p is too short it gets the start, the rest is lost,
// and the error wraps [io.ErrShortBuffer]. A call that is waiting when the link
// goes down fails with [uverbs.ErrPortDown]. Later calls work after either.
func (e *Endpoint) RecvFrom(ctx context.Context, p []byte) (n int, from Addr, err error) {
	m, err := e.RecvMessage(ctx, p)
	return m.Len, m.From, err
}

// RecvMessage is [Endpoint.RecvFrom] that also tells of immediate data.
func (e *Endpoint) RecvMessage(ctx context.Context, p []byte) (Message, error) {
	m, err := e.receive(ctx, p, false)
	return m, opError("receive", err)
}

// receive takes the lock. With patient set, it waits on when the port goes down.
func (e *Endpoint) receive(ctx context.Context, p []byte, patient bool) (m Message, err error) {
	if err := ctx.Err(); err != nil {
		return m, err
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	q, portDowns := &e.q.Receives, e.portDowns
	for found := false; !found; {
		if q.Oldest() == nil {
			e.progress()
		}
		if q.Oldest() == nil {
			err = e.await(ctx, &e.q.Receivers, func() bool { return q.Oldest() != nil || !patient && e.portDowns != portDowns })
		}
		if e.failure != nil || err != nil {
			return m, cmp.Or(e.failure, err)
		}
		if q.Oldest() == nil {
			return m, e.portDown()
		}
		m, found, err = e.take(p)
		if !found || err != nil {
			e.drop()
		}
		q.Recycle()
		e.postReceives()
	}
	return m, err
}

// source is what the completion of a receive says of its sender.
type source struct {
	qpn          uint32
	lid          uint16
	serviceLevel uint8
	hasGRH       bool
}

// source returns that of receive number n.
func (e *Endpoint) source(n uint64) *source { return &e.sources[n%uint64(len(e.sources))] }

// take copies the oldest datagram to p, unless it is unreadable.
func (e *Endpoint) take(p []byte) (m Message, found bool, err error) {
	r, buf := e.q.Receives.Oldest(), e.q.Receives.OldestBuffer()
	if r.Length < uverbs.GRHSize || int(r.Length) > len(buf) {
		return m, false, nil
	}
	s := e.source(e.q.Receives.Taken)
	from, how := Addr{qpn: s.qpn, qkey: e.cfg.QKey, lid: s.lid}, arrival{serviceLevel: s.serviceLevel}
	if s.hasGRH {
		header, ok := verbs.ParseHeader((*[uverbs.GRHSize]byte)(buf))
		if !ok {
			return m, false, nil
		}
		const ecn = 3
		from.gid, how.local, how.trafficClass = header.Source, header.Destination, header.TrafficClass&^ecn
		if how.local.Addr().IsMulticast() { // no reply can come from a group
			how.local = uverbs.GID{}
		}
	}
	e.peers.noteArrival(from, how)
	payload := buf[uverbs.GRHSize:r.Length]
	m = Message{Len: copy(p, payload), From: from, Imm: r.Imm, HasImm: r.HasImm}
	e.stats.MessagesReceived++
	e.stats.BytesReceived += uint64(m.Len)
	if m.Len < len(payload) {
		err = fmt.Errorf("%w: the datagram had %d bytes, and the buffer %d", io.ErrShortBuffer, len(payload), len(p))
	}
	return m, true, err
}
