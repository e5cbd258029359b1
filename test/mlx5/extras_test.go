package mlx5_test

import (
	"slices"

	"github.com/purerdma/purerdma/uverbs"
)

// useEveryRate sends a datagram at each static rate.
func (p *program) useEveryRate() {
	e := p.endpoints[slices.IndexFunc(p.endpoints, func(e *endpoint) bool { return e.kind == uverbs.UD })]
	for e.path.rate = range 25 {
		e.do("close_ah", e.slot)
		e.do("ah", e.slot, e.path)
		e.transfer(e.randomRequest(uverbs.OpSend))
	}
}

// useEveryRegistration has the peer write through a region of each kind, and read it back.
func (e *endpoint) useEveryRegistration() {
	const (
		size, offset = 1024, constantSize + 0x123
		access       = uverbs.AccessLocalWrite | uverbs.AccessRemoteWrite | uverbs.AccessRemoteRead
		// A dma-buf's bytes are predicted in a part of the memory that is not checked.
		shadow = checkedSize + size
		// enum ibv_rereg_mr_flags
		newMemory, newPD, newAccess = 1, 2, 4
	)
	p := e.program
	use := func(keys []uint64, address uint64, target int) {
		for _, op := range []uverbs.Op{uverbs.OpWrite, uverbs.OpRead} {
			r := e.peer.randomRequest(op)
			r.inline, r.local = false, []span{{p.between(checkedSize/2, checkedSize-size), size}}
			r.rkey, r.address, r.target = uint32(keys[1]), address, target
			e.peer.transfer(r)
		}
		p.settle()
	}
	for _, c := range []struct {
		how     string
		address uint64
		more    uverbs.Access
		target  int
	}{
		{"register", 0x123, 0, offset},
		{"register", e.address + offset, uverbs.AccessOnDemand, offset},
		{"register", e.address + offset, uverbs.AccessRelaxedOrdering, offset},
		{"dmabuf", 0x7_0000_0123, 0, shadow},
	} {
		use(e.do(c.how, offset, size, c.address, access|c.more), c.address, c.target)
		e.do("close_region")
	}

	e.do("register", offset, size, e.address+offset, uverbs.AccessLocalWrite)
	use(e.do("reregister", newAccess, false, offset, size, access), e.address+offset, offset)
	use(e.do("reregister", newMemory, false, 2*offset, size, access), e.address+2*offset, 2*offset)
	e.do("reregister", newPD, true, 2*offset, size, access)
	use(e.do("reregister", newMemory|newPD|newAccess, false, offset, size, access|remoteAccess), e.address+offset, offset)
	e.do("close_region")
}
