package connectx

import "golang.org/x/sys/unix"

// An access is a set of enum ib_access_flags.
type access uint32

const (
	localRead       access = 0
	localWrite      access = 1 << 0
	remoteWrite     access = 1 << 1
	remoteRead      access = 1 << 2
	remoteAtomic    access = 1 << 3
	windowBind      access = 1 << 4
	onDemand        access = 1 << 6
	flushAccess     access = 3 << 8
	relaxedOrdering access = 1 << 20

	basicAccess        = localWrite | remoteWrite | remoteRead | remoteAtomic
	knownAccess access = 0x3ff | 0x3ff<<20
)

const anyQP = 0xffffff

type pd struct{ object }

func allocPD(c *call, _ *responseOnly, resp *handleOnly) error {
	err := c.needDriverRoom(4)
	if err != nil {
		return err
	}
	c.dev.lastPDN++
	err = c.driverResponse(c.dev.lastPDN)
	if err != nil {
		return err
	}
	p := new(pd)
	resp.Handle = c.add(&p.object, kindPD, p)
	return nil
}

// An mkey is the device's entry for a region or a window.
type mkey struct {
	object
	pd            *pd
	key           uint32
	start, length uint64
	access        access
	memory        *umem // of a region

	free        bool
	invalidates bool    // a peer may invalidate it, as it may a window of type 2
	qpn         uint32  // the only QP that may use it, or anyQP
	target      segment // the part of a region behind a window
}

func (c *call) addKey(k *mkey, kind Kind) uint32 {
	d := c.dev
	d.renewKey(k)
	k.qpn = anyQP
	k.object.free = func() {
		delete(d.keys, k.key>>8)
		k.memory.unpin()
	}
	return c.add(&k.object, kind, k, &k.pd.object)
}

// renewKey gives k a key that has not been used lately, in place of any that it has.
func (d *device) renewKey(k *mkey) {
	delete(d.keys, k.key>>8)
	index := nextNumber(&d.lastKey, d.keys)
	k.key, d.keys[index] = index<<8|index*7&0xff, k
}

type (
	mwRequest struct {
		_    uint64
		PD   uint32
		Type uint8
		_    [3]byte
	}
	mwResponse struct{ Handle, RKey uint32 }
)

// allocMW follows mlx5_ib_alloc_mw.
func allocMW(c *call, req *mwRequest, resp *mwResponse) error {
	p, err := lookup[pd](c, kindPD, req.PD)
	if err != nil {
		return err
	}
	if req.Type != 1 && req.Type != 2 {
		return unix.EINVAL
	}
	var driver struct {
		CompMask uint32
		KLMs     uint8
		Reserved [3]byte
	}
	if !c.driverRequest(&driver) || driver.CompMask != 0 || driver.Reserved != [3]byte{} {
		return c.refuse(unix.EOPNOTSUPP, "reserved fields are set")
	}
	err = c.driverResponse([2]uint32{0, uint32(min(8, c.driverOut.length))})
	if err != nil {
		return err
	}
	k := &mkey{pd: p, free: true, invalidates: req.Type == 2}
	resp.Handle = c.addKey(k, kindMW)
	resp.RKey = k.key
	return nil
}

// A segment is memory as a WQE or a peer names it.
type segment struct {
	key          uint32
	addr, length uint64
}

// A span is memory that the device may use, or inline bytes.
type span struct {
	memory *umem
	extent
	inline []byte
}

// translate checks a use of memory by q within a protection domain.
func (q *qp) translate(p *pd, s segment, need access) (span, bool) {
	k := q.ctx.dev.keys[s.key>>8]
	switch {
	case k == nil, k.key != s.key, k.free, k.pd != p, k.access&need != need, k.qpn != anyQP && k.qpn != q.number:
		return span{}, false
	case s.addr < k.start, s.length > k.length, s.addr-k.start > k.length-s.length:
		return span{}, false
	case k.memory != nil:
		at := extent{k.memory.addr + s.addr - k.start, s.length}
		return span{memory: k.memory, extent: at}, !k.memory.onDemand || k.memory.faultIn(q.kind, at, need&^remoteRead != localRead)
	}
	// The device checks the region behind a window at each use, and not at the bind.
	offset, region := s.addr-k.start, q.ctx.dev.keys[k.target.key>>8]
	if region == nil || region.memory == nil || offset+s.length > k.target.length {
		return span{}, false
	}
	if need &^= remoteRead; need != localRead {
		need = localWrite
	}
	return q.translate(p, segment{k.target.key, k.target.addr + offset, s.length}, need)
}

// translateAll translates the first length bytes of the segments.
func (q *qp) translateAll(p *pd, segments []segment, length uint64, need access) (spans []span, ok bool) {
	for _, s := range segments {
		if length == 0 {
			break
		}
		s.length = min(s.length, length)
		length -= s.length
		translated, ok := q.translate(p, s, need)
		if !ok {
			return nil, false
		}
		spans = append(spans, translated)
	}
	return spans, true
}

func inlineSpan(b []byte) []span { return []span{{extent: extent{length: uint64(len(b))}, inline: b}} }

// move transfers len(b) bytes to or from the front of the spans, and returns the rest of them.
func move(write bool, b []byte, spans []span) []span {
	for len(b) > 0 {
		s := spans[0]
		n := min(uint64(len(b)), s.length)
		switch {
		case s.memory != nil:
			s.memory.dma(write, b[:n], extent{s.addr, n})
		case write:
			copy(s.inline[s.addr:], b[:n])
		default:
			copy(b[:n], s.inline[s.addr:])
		}
		b, spans = b[n:], spans[1:]
		if n < s.length {
			s.extent = extent{s.addr + n, s.length - n}
			spans = append([]span{s}, spans...)
		}
	}
	return spans
}

func (m *model) copyPayload(to, from []span, length uint64) {
	for length > 0 {
		chunk := m.buffer[:min(length, uint64(len(m.buffer)))]
		from = move(false, chunk, from)
		to = move(true, chunk, to)
		length -= uint64(len(chunk))
	}
}
