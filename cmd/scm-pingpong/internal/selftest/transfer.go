package selftest

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/purerdma/purerdma/uverbs"
)

// message describes a send, a write or a read.
type message struct {
	op     uverbs.Op
	size   int
	split  bool // over several SGEs
	inline bool
	key    uint32 // a window's, in place of the MR's
}

// transfer is a message that is ready to be posted.
type transfer struct {
	request       uverbs.SendRequest
	payload       []byte
	local, remote []uverbs.SGE
	header        int  // the bytes before the payload in remote
	received      bool // it takes a receive
}

// prepare fills the source, and posts no request.
func (p *pair) prepare(m message) transfer {
	p.sequence++
	t := transfer{payload: newPayload(p.sequence, m.size), received: m.op != uverbs.OpWrite && m.op != uverbs.OpRead}
	t.request = uverbs.SendRequest{ID: uint64(p.sequence) << 20, Op: m.op, Imm: 0x01020304 + p.sequence, RKey: cmp.Or(m.key, p.remote.mr.RKey())}
	if p.ah != nil {
		t.header, t.request.AH, t.request.QPN, t.request.QKey = uverbs.GRHSize, p.ah, p.remote.qp.Number(), qkey
	}
	pieces := 1
	if m.split {
		pieces = maxSGEs
	}
	if m.inline {
		t.request.Inline = t.payload
	} else {
		t.local = p.local.allocate(m.size, pieces)
		t.request.SGEs = t.local
	}
	if t.isSend() {
		t.remote = p.remote.allocate(t.header+m.size, max(1, pieces-1)) // cut at other places than the source
	} else {
		t.request.RemoteAddr = p.remote.mr.Addr()
		t.remote = p.remote.allocate(m.size, 1)
		if m.size > 0 {
			t.request.RemoteAddr = t.remote[0].Addr
		}
	}
	if m.op == uverbs.OpRead {
		p.remote.store(t.remote, t.payload)
	} else {
		p.local.store(t.local, t.payload)
	}
	return t
}

func (t transfer) isSend() bool { return completedOps[t.request.Op] == uverbs.CompletedSend }

func (p *pair) postReceive(t transfer) error {
	request := uverbs.RecvRequest{ID: t.request.ID}
	if t.isSend() {
		request.SGEs = t.remote
	}
	if p.srq != nil {
		return p.srq.PostRecv(request)
	}
	return p.remote.qp.PostRecv(request)
}

// exchange moves the messages with one doorbell, and verifies them.
func (p *pair) exchange(messages ...message) error {
	transfers, err := p.send(messages...)
	if err != nil {
		return err
	}
	return p.verify(transfers...)
}

// send returns once the sender has its completion.
func (p *pair) send(messages ...message) (transfers []transfer, err error) {
	var requests []uverbs.SendRequest
	for _, m := range messages {
		t := p.prepare(m)
		if t.received {
			if err := p.postReceive(t); err != nil {
				return nil, err
			}
		}
		transfers, requests = append(transfers, t), append(requests, t.request)
	}
	if err := p.execute(p.local, requests...); err != nil {
		return nil, err
	}
	if messages[len(messages)-1].op == uverbs.OpWrite {
		// Only a later receive completion proves that a write is in the target's memory.
		return transfers, p.exchange(message{op: uverbs.OpSend})
	}
	return transfers, nil
}

// verify takes the receive completions, and compares the payloads.
func (p *pair) verify(transfers ...transfer) error {
	for _, t := range transfers {
		var c uverbs.Completion
		var err error
		if t.received {
			c, err = p.next(p.remote.recvCQ, t.request.ID, uverbs.StatusSuccess)
		}
		if err == nil {
			err = p.checkArrival(t, c)
		}
		if err != nil {
			return fmt.Errorf("%v of %d bytes, at the receiver: %w", t.request.Op, len(t.payload), err)
		}
	}
	return nil
}

// checkArrival ignores c for a transfer that takes no receive.
func (p *pair) checkArrival(t transfer, c uverbs.Completion) error {
	source, arrived := p.local.remove(t.local), p.remote.remove(t.remote)[t.header:]
	if t.request.Op == uverbs.OpRead {
		arrived = source
	}
	if !t.received {
		return compare(arrived, t.payload)
	}
	want := uverbs.Completion{ID: t.request.ID, QPN: p.remote.qp.Number(), Op: uverbs.CompletedRecv, Length: t.header + len(t.payload)}
	var detail error
	switch t.request.Op {
	case uverbs.OpWriteImm:
		want.Op = uverbs.CompletedRecvWrite
		fallthrough
	case uverbs.OpSendImm:
		want.Flags, detail = uverbs.HasImm, same("the immediate data", c.Imm, t.request.Imm)
	case uverbs.OpSendInvalidate:
		want.Flags, detail = uverbs.HasInvalidatedKey, same("the invalidated key", c.InvalidatedKey, t.request.RKey)
	}
	if p.ah != nil {
		detail = errors.Join(detail, same("the source QP", c.SourceQPN, p.local.qp.Number()), same("the GRH flag", c.Flags&uverbs.HasGRH, uverbs.HasGRH))
	}
	return errors.Join(
		same("the completion's ID", c.ID, want.ID), same("the status", c.Status, want.Status), same("the QP", c.QPN, want.QPN),
		same("the operation", c.Op, want.Op), same("the length", c.Length, want.Length),
		same("the set of flags", c.Flags&(uverbs.HasImm|uverbs.HasInvalidatedKey), want.Flags), detail, compare(arrived, t.payload))
}
