package mlx5_test

import (
	"bufio"
	"math/rand/v2"
	"net"
	"os"

	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/internal/connectx"
	"github.com/purerdma/purerdma/uverbs"
)

const (
	cqsPerHost   = 2
	smallestCQ   = 31
	largestBatch = 4
)

// A plan says which program to run, on what, and through which interpreters.
type plan struct {
	Config model.Config
	Seed   uint64
	Rounds int
	// Wrap starts the counters of one pair of QPs just below 65,536.
	Wrap bool
	// Extras adds what random rounds would not cover: each static rate and each way to register.
	Extras bool
	// Steps ends the program after that many steps, unless it is zero.
	Steps        int
	Interpreters [2][]string
}

// A transcript is what a program did. Failure says why it ended early, if it did.
type transcript struct {
	Steps   []*step
	Failure string
}

// A program gives two hosts random instructions that follow from a seed. It
// predicts every completion and the memory of both, and fails if they differ.
type program struct {
	plan
	random  *rand.Rand
	steps   []*step
	control *bufio.ReadWriter // the model's socket

	port      int
	hosts     [2]*host
	endpoints []*endpoint
	lastID    uint64
	// unpolled counts the requests since all CQs were last empty.
	unpolled int
}

func (p *program) between(least, most int) int { return least + p.random.IntN(most-least+1) }
func (p *program) oneIn(n int) bool            { return p.random.IntN(n) == 0 }
func pick[T any](p *program, choices ...T) T   { return choices[p.random.IntN(len(choices))] }

// newIDs returns the first of count ids, which use all 64 bits.
func (p *program) newIDs(count int) uint64 {
	p.lastID += uint64(count)
	return 0xfedc<<48 + p.lastID - uint64(count)
}

// runProgram must be called under the model.
func runProgram(plan plan) (t transcript) {
	p := &program{plan: plan, random: rand.New(rand.NewPCG(plan.Seed, 0)), port: 1}
	defer func() {
		t.Steps = p.steps
		switch cause := recover().(type) {
		case nil:
		case failure:
			t.Failure = string(cause)
		default:
			panic(cause)
		}
	}()
	if plan.Wrap {
		p.start(512, uverbs.RC)
		p.approachWrap()
	} else {
		// Seven QPs take the four private registers and some shared ones.
		p.start(largestBatch, uverbs.RC, uverbs.UD, uverbs.RC, uverbs.UC, uverbs.UD, uverbs.RC, uverbs.RC)
	}
	for round := range plan.Rounds {
		e := pick(p, p.endpoints...)
		switch {
		case plan.Wrap:
			e.exchange()
		case round%8 == 2:
			p.reliable().useWindow(round / 8)
		case round%8 == 5:
			p.breakConnection(round / 8)
		case round%16 == 3:
			e.do("resize", e.recvCQ, p.between(smallestCQ, 200))
			e.do("limit", p.between(1, e.shared.depth-1))
		case round%32 == 7:
			for range 5 { // an arming's sequence number has two bits
				e.wakePeer(p.oneIn(2))
			}
		case round%16 == 11:
			p.reliable().writeInline(round / 16)
		default:
			e.exchange()
		}
	}
	if plan.Extras {
		p.useEveryRate()
		p.reliable().useEveryRegistration()
	}
	p.finish()
	return t
}

// start makes a pair of QPs of each type. Every other pair has an SRQ at one end.
func (p *program) start(depth int, kinds ...uverbs.QPType) {
	conn, err := net.Dial("unix", os.Getenv(connectx.SocketEnv))
	must(err)
	p.control = bufio.NewReadWriter(bufio.NewReader(conn), bufio.NewWriter(conn))
	must(model.SetMode(model.Stepped))
	must(model.SetTrace(true))
	devices, err := model.Devices()
	must(err)
	p.port = len(devices[0].Ports)
	for i := range p.hosts {
		h := p.startHost(i, p.Interpreters[i])
		p.hosts[i], h.port, h.sharedSGEs = h, devices[i].Ports[p.port-1], p.between(2, 5)
		for cq := range cqsPerHost {
			h.do("cq", cq, max(smallestCQ, 2*depth))
		}
		h.shared.depth = int(h.do("srq", p.between(depth, depth+12), h.sharedSGEs)[0])
	}
	for slot, kind := range kinds {
		a := &endpoint{host: p.hosts[slot/2%2], slot: slot, kind: kind, usesSRQ: slot%2 == 0}
		a.peer = &endpoint{host: p.hosts[1-a.index], slot: slot, kind: kind, peer: a}
		for _, e := range a.both() {
			e.create(depth)
		}
		a.connect()
		p.endpoints = append(p.endpoints, a.both()...)
	}
}

func (p *program) finish() {
	p.settle()
	for _, e := range p.endpoints {
		e.disconnect(false)
	}
	for _, h := range p.hosts {
		for cq := range cqsPerHost {
			h.do("close_cq", cq)
		}
		h.stop()
	}
	leaks, err := model.TakeLeaks()
	must(err)
	expect(len(leaks) == 0, "objects were left: %v", leaks)
}

// settle empties the CQs, and checks that nothing is missing and the memory.
func (p *program) settle() {
	for _, h := range p.hosts {
		for cq := range cqsPerHost {
			most := max(p.between(1, 24), len(h.want)/2)
			for h.check(h.do("poll", cq, most)) == most {
			}
		}
		expect(len(h.want) == 0, "completions are missing: %+v", h.want)
		expect(h.do("digest", checkedSize)[0] == digest(h.memory[:checkedSize]), "the memory is not as predicted")
	}
	for _, e := range p.endpoints {
		e.sends.used, e.recvs.used = e.unsignalled, 0
	}
	p.unpolled = 0
}

func (p *program) reliable() *endpoint {
	for {
		if e := pick(p, p.endpoints...); e.kind == uverbs.RC {
			return e
		}
	}
}

// exchange posts some batches of random requests, and may poll some completions.
func (e *endpoint) exchange() {
	p := e.program
	last := map[uverbs.QPType]uverbs.Op{uverbs.RC: uverbs.OpFetchAdd, uverbs.UC: uverbs.OpWriteImm, uverbs.UD: uverbs.OpSendImm}[e.kind]
	for range p.between(1, 3) {
		requests := make([]request, pick(p, 1, 1, p.between(2, largestBatch)))
		for i := range requests {
			requests[i] = e.randomRequest(uverbs.Op(p.between(0, int(last))))
		}
		e.transfer(requests...)
	}
	if p.oneIn(2) {
		e.check(e.do("poll", e.sendCQ, p.between(1, 4)))
	}
}

// writeInline goes round the ring in lone WQEs of several blocks, so that one most
// likely crosses its end. On odd turns they are short enough for BlueFlame.
func (e *endpoint) writeInline(turn int) {
	p := e.program
	if e.peer.inline > e.inline {
		e = e.peer
	}
	for range 4 * e.sends.depth {
		r, length := e.randomRequest(uverbs.OpWrite), min(e.inline, []int{e.inline, 156}[turn%2])
		r.inline, r.local = true, []span{{p.between(0, constantSize-length), length}}
		e.transfer(r)
	}
}

// useWindow binds a window twice. Each time the peer writes through it, and then
// it is withdrawn in the way that the turn chooses.
func (e *endpoint) useWindow(turn int) {
	p, kind := e.program, []uverbs.MWType{uverbs.MWType1, uverbs.MWType2, uverbs.MWType2}[turn%3]
	key := uint32(e.do("mw", kind)[0])
	for range 2 {
		bind, write := e.randomRequest(uverbs.OpBindMW), e.peer.randomRequest(uverbs.OpWrite)
		before := p.between(0, 100)
		bind.address, bind.rkey = write.address-uint64(before), key
		bind.bind.newKey, bind.bind.length = uverbs.NextKey(key), before+1024
		bind.bind.access = uverbs.AccessRemoteWrite | remoteAccess&uverbs.Access(p.random.Uint32())
		if kind == uverbs.MWType2 && p.oneIn(2) {
			bind.bind.access, write.address = bind.bind.access|uverbs.AccessZeroBased, uint64(before)
		}
		// The request after a bind is fenced, in the same post or in the next.
		e.transfer(pick(p, []request{bind}, []request{bind, e.randomRequest(uverbs.OpSend)})...)
		key, write.rkey = bind.bind.newKey, bind.bind.newKey
		e.peer.transfer(write)

		from := []*endpoint{e, e, e.peer}[turn%3]
		end := from.randomRequest([]uverbs.Op{uverbs.OpBindMW, uverbs.OpLocalInvalidate, uverbs.OpSendInvalidate}[turn%3])
		end.address, end.rkey, end.bind.newKey = e.address, key, key
		from.transfer(end)
	}
	e.do("close_mw")
}

// wakePeer has the peer sleep until a message comes.
func (e *endpoint) wakePeer(solicited bool) {
	e.program.settle()
	e.peer.do("sleep", e.peer.recvCQ, solicited)
	r := e.randomRequest(uverbs.OpSend)
	if solicited {
		r.flags |= uverbs.SendSolicited
	}
	// The receive is posted first, so that the send's post is the last step before the event.
	e.apply(&r, e.stageReceiveFor(&r))
	e.peer.post("post_recvs")
	e.stageSend(&r)
	e.post("post_sends")
	e.program.unpolled++
	expect(e.peer.check(e.peer.do("wake")) == 1, "the sleeper found no completion")
}

// breakConnection ends a connection in the way that the turn chooses, while the CQs
// hold completions of its own and of others. Then it makes the connection again.
func (p *program) breakConnection(turn int) {
	p.settle()
	e := p.reliable()
	if turn%5 == 4 {
		e = pick(p, p.endpoints...)
	}
	for _, from := range []*endpoint{pick(p, p.endpoints...), e, e.peer, pick(p, p.endpoints...)} {
		from.transfer(from.randomRequest(uverbs.OpSendImm))
	}
	bad, flushed := e.randomRequest(uverbs.OpWrite), e.randomRequest(uverbs.OpSend)
	bad.inline, bad.local, flushed.status = false, []span{{0, 8}}, uverbs.StatusFlushed
	switch turn % 5 {
	case 0:
		bad.rkey, bad.status = bad.rkey+1, uverbs.StatusRemoteAccess
		e.transfer(bad, flushed)
	case 1:
		bad.wrongLKey, bad.status = true, uverbs.StatusLocalProtection
		e.transfer(bad, flushed)
	case 2:
		bad.op, bad.status = uverbs.OpSend, uverbs.StatusRemoteInvalidRequest
		e.peer.postEmptyReceive(uverbs.StatusLocalLength)
		e.transfer(bad, flushed)
	case 3:
		e.fillQueues()
	case 4:
		if !e.usesSRQ {
			e.postEmptyReceive(uverbs.StatusFlushed)
		}
		e.modify(uverbs.StateError, 0, 0)
		e.transfer(flushed)
	}
	// The first five turns see their errors, and later ones may drop them.
	if turn < 5 && turn != 3 || p.oneIn(3) && turn%5 != 3 {
		p.settle()
	}
	reset := turn%2 == 0
	for _, e := range e.both() {
		e.disconnect(reset)
		if !reset {
			e.create(largestBatch)
		}
	}
	e.connect()
	p.settle()
}

func (e *endpoint) postEmptyReceive(status uverbs.Status) {
	id := e.program.newIDs(1)
	e.want[id] = completion{id: id, status: uint64(status), qpn: uint64(e.qpn)}
	e.stage("recv", 1, id, 0)
	e.post("post_recvs")
}

// fillQueues posts until the queues refuse, so that the transcript shows their depths.
func (e *endpoint) fillQueues() {
	const most = 100
	fill := func(post string, stage func()) {
		for count := 0; ; count++ {
			expect(count < most, "the queue takes more than %d requests", most)
			stage()
			if e.do(post, e.slot)[0] == 0 {
				return
			}
		}
	}
	if !e.signalAll {
		fill("post_sends", func() { e.stageEmpty(1, uverbs.OpWrite, 0) })
	}
	if !e.usesSRQ {
		fill("post_recvs", func() { e.stage("recv", 1, e.program.newIDs(1), 0) })
	}
}

// stageEmpty stages requests without data, which take one block each.
func (e *endpoint) stageEmpty(count int, op uverbs.Op, flags uverbs.SendFlags) (firstID uint64) {
	firstID = e.program.newIDs(count)
	e.stage("send", count, firstID, op, flags, e.peer.address, e.peer.rkey, 0, 0, 0, false, 0)
	return firstID
}

// approachWrap sends empty messages both ways, without a trace, until the 16-bit
// counters of the send queues, the receive queue and the SRQ are about to wrap.
func (p *program) approachWrap() {
	must(model.SetTrace(false))
	for left := 1<<16 - 20; left > 0; left -= 512 {
		count := min(left, 512)
		for _, e := range p.endpoints {
			recvID := p.newIDs(count)
			e.peer.stage("recv", count, recvID, 0)
			e.peer.post("post_recvs")
			sendID := e.stageEmpty(count-1, uverbs.OpSend, 0)
			e.stageEmpty(1, uverbs.OpSend, uverbs.SendSignaled)
			e.post("post_sends")
			for i := range uint64(count) {
				e.peer.want[recvID+i] = completion{id: recvID + i, qpn: uint64(e.peer.qpn), op: uint64(uverbs.CompletedRecv)}
				if e.signalAll || i == uint64(count-1) {
					e.want[sendID+i] = completion{id: sendID + i, qpn: uint64(e.qpn)}
				}
			}
		}
		kept := len(p.steps)
		p.settle()
		p.steps = p.steps[:kept] // settle has checked these long answers
	}
	must(model.SetTrace(true))
}
