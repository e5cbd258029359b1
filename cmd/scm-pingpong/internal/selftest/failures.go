package selftest

import (
	"errors"
	"time"

	"github.com/purerdma/purerdma/uverbs"
)

// Where a step allows several statuses, the first is the InfiniBand
// specification's, and the others are what some drivers give in its place.

// mustFail posts t unsignalled, since a failure completes all the same. Its
// target stays zero, which the end of the step checks.
func (p *pair) mustFail(t transfer, statuses ...uverbs.Status) error {
	if err := p.local.qp.PostSend(t.request); err != nil {
		return err
	}
	_, err := p.next(p.local.sendCQ, t.request.ID, statuses...)
	p.local.remove(t.local)
	return err
}

func lateReceive(p *pair) error {
	t := p.prepare(message{op: uverbs.OpSend, size: 64})
	posted := make(chan error, 1)
	time.AfterFunc(settle, func() { posted <- p.postReceive(t) })
	err := p.execute(p.local, t.request)
	if err := errors.Join(<-posted, err); err != nil {
		return err
	}
	return p.verify(t)
}

func noReceive(p *pair) error {
	return p.mustFail(p.prepare(message{op: uverbs.OpSend, size: 64}), uverbs.StatusRNRRetryExceeded)
}

func noAcknowledgement(p *pair) error {
	if err := p.remote.qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState); err != nil {
		return err
	}
	return p.mustFail(p.prepare(message{op: uverbs.OpWrite, size: 64}), uverbs.StatusRetryExceeded)
}

// forbiddenWrite names the target by an MR that the peer may only read.
func forbiddenWrite(p *pair) error {
	readable, err := p.pd.Register(p.remote.mr.Bytes(), uverbs.AccessLocalWrite|uverbs.AccessRemoteRead)
	if err := p.own(readable, err); err != nil {
		return err
	}
	return p.mustFail(p.prepare(message{op: uverbs.OpWrite, size: 64, key: readable.RKey()}), uverbs.StatusRemoteAccess)
}

func wrongLocalKey(p *pair) error {
	t := p.prepare(message{op: uverbs.OpWrite, size: 64})
	t.request.SGEs[0].LKey = uverbs.NextKey(p.local.mr.LKey())
	return p.mustFail(t, uverbs.StatusLocalProtection, uverbs.StatusLocalOperation, uverbs.StatusFlushed)
}

func shortReceive(p *pair) error {
	t := p.prepare(message{op: uverbs.OpSend, size: 200})
	t.remote[0].Length = 100
	if err := p.postReceive(t); err != nil {
		return err
	}
	if err := p.mustFail(t, uverbs.StatusRemoteInvalidRequest, uverbs.StatusRemoteOperation); err != nil {
		return err
	}
	_, err := p.next(p.remote.recvCQ, t.request.ID, uverbs.StatusLocalLength, uverbs.StatusLocalOperation)
	p.remote.remove(t.remote) // the part that fits may have been written
	return err
}

// flush moves a QP with receives to the error state, and then sends on it.
func flush(p *pair) error {
	p.remote = p.local
	transfers := []transfer{p.prepare(message{op: uverbs.OpSend, size: 8, inline: true}), p.prepare(message{op: uverbs.OpSend})}
	err := errors.Join(p.postReceive(transfers[0]), p.postReceive(transfers[1]),
		p.local.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
	for _, t := range transfers {
		if err == nil {
			_, err = p.next(p.local.recvCQ, t.request.ID, uverbs.StatusFlushed)
		}
	}
	if err != nil {
		return err
	}
	return p.mustFail(transfers[0], uverbs.StatusFlushed)
}
