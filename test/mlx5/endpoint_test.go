package mlx5_test

import (
	"maps"

	"github.com/purerdma/purerdma/uverbs"
)

// A ring counts the requests in a queue whose slots may still be taken.
type ring struct{ depth, used int }

// An endpoint is a QP of a program, which talks to one peer.
type endpoint struct {
	*host
	peer *endpoint
	slot int // of the QP and of its AH
	kind uverbs.QPType

	usesSRQ, signalAll         bool
	sendCQ, recvCQ             int
	sendSGEs, recvSGEs, inline int
	sends                      ring
	recvs                      *ring
	// unsignalled counts the last sends, whose slots polling does not free.
	unsignalled int

	qpn, qkey uint32
	path      path
}

// A path has the operands of that name.
type path struct {
	port                                           int
	gidHigh, gidLow                                uint64
	gidIndex, lid, hops, trafficClass, flow, level int
	pathBits, rate                                 int
}

// create makes the QP with random sizes, and at least the given depth.
func (e *endpoint) create(depth int) {
	p := e.program
	e.signalAll, e.sendCQ, e.recvCQ, e.qkey = p.oneIn(6), p.random.IntN(cqsPerHost), p.random.IntN(cqsPerHost), p.random.Uint32N(1<<31)
	e.sends, e.sendSGEs, e.unsignalled = ring{depth: p.between(depth, depth+6)}, p.between(1, 6), 0
	recvDepth, recvSGEs := p.between(depth, depth+12), p.between(1, 6)
	if e.kind == uverbs.UD { // one more for the network header
		recvSGEs++
	}
	if e.usesSRQ {
		recvDepth, recvSGEs = 0, 0
	}
	made := e.do("qp", e.slot, e.kind, e.sendCQ, e.recvCQ, e.usesSRQ, e.signalAll,
		e.sends.depth, recvDepth, e.sendSGEs, recvSGEs, pick(p, 0, 28, 100, 220, 220, 500, 828))
	e.qpn, e.recvs, e.recvSGEs, e.inline = uint32(made[0]), &ring{depth: int(made[1])}, int(made[2]), int(made[3])
	if e.usesSRQ {
		e.recvs, e.recvSGEs = &e.shared, e.sharedSGEs
	}
}

// connect takes both ends from RESET to RTS, over random paths.
func (e *endpoint) connect() {
	p := e.program
	psn, gidIndex, global := p.random.IntN(1<<24), 0, p.Config.VirtualFunction || p.oneIn(2)
	if e.port.LID == 0 { // RoCE v1 and v2, each with a link-local, an IPv4 and an IPv6 address
		gidIndex, global = p.random.IntN(6), true
	}
	for _, e := range e.both() {
		e.path = path{port: p.port, lid: int(e.peer.port.LID), level: p.random.IntN(8), hops: p.between(1, 255)}
		if e.port.LID != 0 {
			e.path.level, e.path.pathBits = p.random.IntN(16), p.random.IntN(128)
		}
		e.path.rate = pick(p, 0, p.between(2, 22))
		if global {
			gid := e.peer.do("gid", p.port, gidIndex)
			e.path.gidHigh, e.path.gidLow, e.path.gidIndex = gid[0], gid[1], gidIndex
			e.path.trafficClass, e.path.flow = p.random.IntN(256), pick(p, 0, p.between(1, 1<<20-1), p.between(1, 1<<20-1))
		}
		for i, mask := range masksToRTS(e.kind) {
			e.modify(uverbs.StateInit+uverbs.QPState(i), mask, psn)
		}
		if e.kind == uverbs.UD {
			e.do("ah", e.slot, e.path)
		}
	}
}

func (e *endpoint) both() []*endpoint { return []*endpoint{e, e.peer} }

func (e *endpoint) modify(state uverbs.QPState, mask uverbs.QPMask, psn int) {
	e.do("modify", e.slot, mask|uverbs.AttrState, state, remoteAccess, e.qkey, e.peer.qpn, psn, e.path)
}

// disconnect resets or closes the QP, either of which drops its completions.
func (e *endpoint) disconnect(reset bool) {
	if reset {
		e.modify(uverbs.StateReset, 0, 0)
	} else {
		e.do("close_qp", e.slot)
	}
	if e.kind == uverbs.UD {
		e.do("close_ah", e.slot)
	}
	e.unsignalled = 0
	maps.DeleteFunc(e.want, func(_ uint64, c completion) bool { return c.qpn == uint64(e.qpn) })
}
