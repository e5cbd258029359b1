package mlx5_test

import (
	"encoding/binary"
	"slices"

	"github.com/purerdma/purerdma/uverbs"
)

// A span is a part of a host's memory.
type span struct{ offset, length int }

// A request is a send, in terms of offsets in the hosts' memories.
type request struct {
	op     uverbs.Op
	flags  uverbs.SendFlags
	local  []span
	inline bool
	// target is the offset at the peer that address and rkey name.
	target           int
	address          uint64
	rkey, imm        uint32
	compare, operand uint64
	bind             struct {
		newKey uint32
		length int
		access uverbs.Access
	}

	wrongLKey bool
	status    uverbs.Status // with which it completes
}

var completedOps = [...]uverbs.CompletionOp{
	uverbs.CompletedSend, uverbs.CompletedSend, uverbs.CompletedWrite, uverbs.CompletedWrite, uverbs.CompletedRead,
	uverbs.CompletedCompareSwap, uverbs.CompletedFetchAdd, uverbs.CompletedBindMW, uverbs.CompletedLocalInvalidate,
	uverbs.CompletedSend,
}

func (r *request) hasImm() bool { return r.op == uverbs.OpSendImm || r.op == uverbs.OpWriteImm }

func (r *request) needsReceive() bool {
	return r.status == 0 && (r.hasImm() || r.op == uverbs.OpSend || r.op == uverbs.OpSendInvalidate)
}

func totalLength(spans []span) (length int) {
	for _, s := range spans {
		length += s.length
	}
	return length
}

func (h *host) gather(spans []span) (data []byte) {
	for _, s := range spans {
		data = append(data, h.memory[s.offset:][:s.length]...)
	}
	return data
}

func (h *host) scatter(spans []span, data []byte) {
	for _, s := range spans {
		data = data[copy(h.memory[s.offset:][:s.length], data):]
	}
}

func (h *host) sges(spans []span, lkey uint32) []uint64 {
	operands := []uint64{uint64(len(spans))}
	for _, s := range spans {
		operands = append(operands, h.address+uint64(s.offset), uint64(s.length), uint64(lkey))
	}
	return operands
}

// randomSpans cuts length bytes into at most the given number of spans, some empty.
func (p *program) randomSpans(length, most int) (spans []span) {
	for count := p.between(min(length, 1), most); count > 0; count-- {
		n := length
		if count > 1 {
			n = pick(p, 0, p.between(0, length), p.between(0, length))
		}
		spans, length = append(spans, span{p.between(constantSize, checkedSize-n), n}), length-n
	}
	return spans
}

// randomRequest fills in every field, also those that its operation must ignore.
func (e *endpoint) randomRequest(op uverbs.Op) request {
	p := e.program
	length := pick(p, 0, p.between(1, 40), p.between(1, 300), p.between(1, 1024))
	r := request{
		op: op, flags: uverbs.SendFlags(p.random.IntN(8)), target: p.between(constantSize, checkedSize-1024),
		rkey: e.peer.rkey, imm: p.random.Uint32(), compare: p.random.Uint64(), operand: p.random.Uint64(),
	}
	switch op {
	case uverbs.OpBindMW, uverbs.OpLocalInvalidate:
	case uverbs.OpCompareSwap, uverbs.OpFetchAdd:
		r.target &^= 7
		r.local = []span{{p.between(constantSize, checkedSize-8), 8}}
		if p.oneIn(2) {
			r.compare = binary.LittleEndian.Uint64(e.peer.memory[r.target:])
		}
	default:
		r.local = p.randomSpans(length, e.sendSGEs)
		if op != uverbs.OpRead && p.oneIn(2) {
			length = pick(p, e.inline, p.between(1, e.inline), p.between(1, e.inline))
			r.inline, r.local = true, []span{{p.between(0, constantSize-length), length}}
		}
	}
	r.address = e.peer.address + uint64(r.target)
	return r
}

// transfer posts at most largestBatch requests at once, and at the peer the
// receives that they need. It predicts their completions and their effects.
func (e *endpoint) transfer(requests ...request) {
	p, peer := e.program, e.peer
	if p.unpolled+len(requests) > smallestCQ/2 || e.sends.used+len(requests) > e.sends.depth ||
		peer.recvs.used+len(requests) > peer.recvs.depth {
		p.settle()
	}
	p.unpolled += len(requests)
	receives := 0
	for _, r := range requests {
		var buffers []span
		if r.needsReceive() {
			buffers = e.stageReceiveFor(&r)
			receives++
		}
		e.stageSend(&r)
		if r.status == 0 {
			e.apply(&r, buffers)
		}
	}
	// A reliable message waits for a receive that comes late.
	late := e.kind == uverbs.RC && p.oneIn(8)
	if receives > 0 && !late {
		peer.post("post_recvs")
	}
	e.post("post_sends")
	if receives > 0 && late {
		peer.post("post_recvs")
	}
}

func (e *endpoint) post(instruction string) {
	expect(e.do(instruction, e.slot)[0] == 1, "the queue is full")
}

func (e *endpoint) stageSend(r *request) {
	id, lkey := e.program.newIDs(1), e.lkey
	if r.wrongLKey {
		lkey++
	}
	e.sends.used++
	e.unsignalled++
	if e.unsignalled+largestBatch > e.sends.depth {
		r.flags |= uverbs.SendSignaled
	}
	if r.flags&uverbs.SendSignaled != 0 || e.signalAll || r.status != 0 {
		e.unsignalled, e.want[id] = 0, e.sendCompletion(id, r)
	}
	operands := []any{1, id, r.op, r.flags, r.address, r.rkey, r.imm, r.compare, r.operand, r.inline, e.sges(r.local, lkey)}
	if r.op == uverbs.OpBindMW {
		operands = append(operands, r.bind)
	} else if e.kind == uverbs.UD {
		operands = append(operands, e.slot, e.peer.qpn, e.peer.qkey)
	}
	e.stage("send", operands...)
}

func (e *endpoint) sendCompletion(id uint64, r *request) completion {
	c := completion{id: id, status: uint64(r.status), qpn: uint64(e.qpn)}
	if r.status != 0 {
		return c
	}
	c.op = uint64(completedOps[r.op])
	if r.hasImm() {
		c.flags = uint64(uverbs.HasImm)
	}
	if r.op >= uverbs.OpRead && r.op <= uverbs.OpFetchAdd {
		c.length = uint64(totalLength(r.local))
	}
	return c
}

// stageReceiveFor stages a receive at the peer, and returns where its payload goes.
func (e *endpoint) stageReceiveFor(r *request) []span {
	p, peer, length := e.program, e.peer, totalLength(r.local)
	c := completion{id: p.newIDs(1), qpn: uint64(peer.qpn), op: uint64(uverbs.CompletedRecv), length: uint64(length)}
	var header []span
	if e.kind == uverbs.UD {
		header, c.length = []span{{checkedSize, uverbs.GRHSize}}, c.length+uverbs.GRHSize
		c.sourceQPN, c.sourceLID = uint64(e.qpn), uint64(e.port.LID)
		if e.path.gidLow != 0 {
			c.flags = uint64(uverbs.HasGRH)
		}
		if e.port.LID != 0 {
			c.level = uint64(e.path.level)
		}
	}
	if r.hasImm() {
		c.flags, c.imm = c.flags|uint64(uverbs.HasImm), uint64(r.imm)
	}
	switch r.op {
	case uverbs.OpWriteImm:
		c.op, length = uint64(uverbs.CompletedRecvWrite), 0
	case uverbs.OpSendInvalidate:
		c.flags, c.invalidated = uint64(uverbs.HasInvalidatedKey), uint64(r.rkey)
	}
	buffers := p.randomSpans(length+pick(p, 0, 50), peer.recvSGEs-len(header))
	if peer.usesSRQ { // there libmlx5 passes an empty SGE on, which the device takes for 2 GiB
		buffers = slices.DeleteFunc(buffers, func(s span) bool { return s.length == 0 })
	}
	peer.stage("recv", 1, c.id, peer.sges(append(header, buffers...), peer.lkey))
	peer.want[c.id] = c
	peer.recvs.used++
	return buffers
}

// apply does to the predicted memories what a request does to the real ones.
func (e *endpoint) apply(r *request, buffers []span) {
	remote := e.peer.memory[r.target:]
	switch r.op {
	case uverbs.OpSend, uverbs.OpSendImm, uverbs.OpSendInvalidate:
		e.peer.scatter(buffers, e.gather(r.local))
	case uverbs.OpWrite, uverbs.OpWriteImm:
		copy(remote, e.gather(r.local))
	case uverbs.OpRead:
		e.scatter(r.local, remote)
	case uverbs.OpCompareSwap, uverbs.OpFetchAdd:
		e.scatter(r.local, remote)
		if old := binary.LittleEndian.Uint64(remote); r.op == uverbs.OpFetchAdd {
			binary.LittleEndian.PutUint64(remote, old+r.operand)
		} else if old == r.compare {
			binary.LittleEndian.PutUint64(remote, r.operand)
		}
	}
}
