package connectx

import (
	"bytes"
	"slices"
	"time"
)

const (
	blockSize   = 64 // of the send queue
	segmentSize = 16
	invalidKey  = 0x100 // ends a scatter list
)

// The opcodes of a send WQE.
const (
	opNop            = 0x00
	opSendInvalidate = 0x01
	opWrite          = 0x08
	opWriteImmediate = 0x09
	opSend           = 0x0a
	opSendImmediate  = 0x0b
	opRead           = 0x10
	opCompareSwap    = 0x11
	opFetchAdd       = 0x12
	opUMR            = 0x25
)

// A syndrome is the status in an error CQE.
type syndrome uint8

const (
	success            syndrome = 0
	errLocalLength     syndrome = 0x01
	errLocalOperation  syndrome = 0x02
	errLocalProtection syndrome = 0x04
	errFlushed         syndrome = 0x05
	errBind            syndrome = 0x06
	errRemoteRequest   syndrome = 0x12
	errRemoteAccess    syndrome = 0x13
	errRemoteOperation syndrome = 0x14
	errRetries         syndrome = 0x15
	errRNRRetries      syndrome = 0x16

	// These are not in CQEs: the request is still to be done.
	notReady syndrome = 0xfe // the responder has no receive
	noAnswer syndrome = 0xff
)

type sendQueue struct {
	blocks  uint32
	fetched uint16 // the record as last read
	retired uint16 // the block after the last WQE that had a CQE
	posted  []*sendWQE
}

type sendWQE struct {
	bytes     []byte
	index     uint16
	opcode    uint8
	signalled bool
	solicited bool
	immediate uint32
	broken    bool // its control segment is

	// These are set by parse.
	remote        segment
	swap, compare uint64
	address       []byte // of a datagram
	inline        []byte
	segments      []segment
	length        uint64

	timeouts, rnrNaks uint8
	firstTry          time.Time
}

func (w *sendWQE) blocks() uint16 { return uint16((len(w.bytes) + blockSize - 1) / blockSize) }

// fetchSends copies the WQEs up to the record. doorbell is nil if the QP's own
// may have been overwritten.
func (q *qp) fetchSends(doorbell []byte) {
	sq := &q.sq
	word, ok := q.record.load(sendWord)
	if !ok {
		return
	}
	counter := uint16(word)
	// A doorbell can lag the record by two rings, which 16 bits show only for small ones.
	if doorbell != nil && sq.blocks < maxQueueEntries && be.Uint16(doorbell[1:])-counter < blockSize {
		q.violation("the doorbell for WQE %d came with the record at %d", be.Uint16(doorbell[1:]), counter)
	}
	if counter == sq.fetched {
		return
	}
	if word > 0xffff || uint32(counter-sq.retired) > sq.blocks || counter-sq.fetched > counter-sq.retired {
		q.violation("the send record went from %d to %d, in a ring of %d blocks with completions up to %d", sq.fetched, word, sq.blocks, sq.retired)
		sq.fetched, sq.retired = counter, counter
		q.fail()
		return
	}
	b, ok := q.ring.readRing(q.rq.bytes(), uint64(sq.blocks)*blockSize, uint64(sq.fetched)*blockSize, uint64(counter-sq.fetched)*blockSize)
	for ok && len(b) > 0 {
		w := q.cutWQE(b)
		if doorbell != nil && be.Uint16(doorbell[1:]) == w.index && !bytes.Equal(doorbell, w.bytes[:8]) {
			q.violation("the doorbell %x is not the start of its WQE, %x", doorbell, w.bytes[:8])
		}
		q.ctx.trace(Event{Kind: EventSendWQE, Number: q.number, Index: uint32(w.index), Data: w.bytes})
		sq.posted = append(sq.posted, w)
		sq.fetched += w.blocks()
		b = b[int(w.blocks())*blockSize:]
	}
	q.schedule()
}

// cutWQE reads the control segment at the start of b.
func (q *qp) cutWQE(b []byte) *sendWQE {
	const completionMode, signalled, solicited = 3 << 2, 2 << 2, 1 << 1
	w := &sendWQE{
		index: q.sq.fetched, opcode: b[3], immediate: be.Uint32(b[12:]),
		signalled: b[11]&completionMode == signalled, solicited: b[11]&solicited != 0,
	}
	size, fence := int(b[7])*segmentSize, b[11]>>5
	var fault string
	switch {
	case size == 0 || size >= maxSendWQEBytes || size > len(b):
		fault = "its size is zero, too large or beyond the record"
	case be.Uint16(b[1:]) != w.index:
		fault = "its index is not its place in the queue"
	case be.Uint32(b[4:])>>8 != q.number:
		fault = "it names another QP"
	case b[0] != 0 || b[8] != 0 && !q.signatures || b[9] != 0 || b[10] != 0 || b[11]&(1<<4|1<<2|1) != 0 || fence > 4:
		fault = "reserved bits of its control segment are set"
	}
	if fault != "" {
		w.bytes, w.broken = b, true // the rest cannot be told apart
		q.malformed(w, fault)
		return w
	}
	w.bytes = b[:size]
	return w
}

func (q *qp) malformed(w *sendWQE, fault string) syndrome {
	q.violation("WQE %d: %s: %x", w.index, fault, w.bytes[:min(len(w.bytes), 2*blockSize)])
	return errLocalOperation
}

// dataSegment decodes struct mlx5_wqe_data_seg, in which a count of zero stands for 2 GiB.
func dataSegment(b []byte) segment {
	s := segment{length: uint64(be.Uint32(b)), key: be.Uint32(b[4:]), addr: be.Uint64(b[8:])}
	if s.length == 0 {
		s.length = 1 << 31
	}
	return s
}

var opcodesOf = map[qpType][]uint8{
	typeUD: {opSend, opSendImmediate},
	typeUC: {opSend, opSendImmediate, opSendInvalidate, opWrite, opWriteImmediate},
	typeRC: {opSend, opSendImmediate, opSendInvalidate, opWrite, opWriteImmediate, opRead, opCompareSwap, opFetchAdd},
}

func (w *sendWQE) atomic() bool { return w.opcode == opCompareSwap || w.opcode == opFetchAdd }

// fetches reports whether the request brings data back.
func (w *sendWQE) fetches() bool { return w.opcode == opRead || w.atomic() }

// parse decodes the segments that follow the control segment.
func (q *qp) parse(w *sendWQE) syndrome {
	if !slices.Contains(opcodesOf[q.kind], w.opcode) {
		return errLocalOperation // libmlx5 posts it if the program asks
	}
	header := 0
	switch {
	case q.kind == typeUD:
		header = 3 * segmentSize
	case w.atomic():
		header = 2 * segmentSize
	case w.opcode == opRead || w.opcode == opWrite || w.opcode == opWriteImmediate:
		header = segmentSize
	}
	b := w.bytes[segmentSize:]
	if len(b) < header {
		return q.malformed(w, "it ends before its address")
	}
	if q.kind == typeUD {
		w.address = b[:header]
	} else if header > 0 {
		w.remote = segment{addr: be.Uint64(b), key: be.Uint32(b[8:])}
		if be.Uint32(b[12:]) != 0 {
			return q.malformed(w, "the reserved word of its remote address is set")
		}
	}
	if w.atomic() {
		w.swap, w.compare = be.Uint64(b[16:]), be.Uint64(b[24:])
	}
	w.segments, w.length = nil, 0
	for b = b[header:]; len(b) > 0; b = b[segmentSize:] {
		const inlineFlag = 1 << 31
		if count := be.Uint32(b); count&inlineFlag != 0 {
			w.length = uint64(count &^ inlineFlag)
			if w.segments != nil || (w.length+4+segmentSize-1)&^(segmentSize-1) != uint64(len(b)) {
				return q.malformed(w, "its inline data does not fill the rest of it")
			}
			w.inline = b[4:][:w.length]
			break
		}
		s := dataSegment(b)
		w.segments = append(w.segments, s)
		w.length += s.length
	}
	w.remote.length = w.length
	switch {
	case w.inline != nil && w.fetches():
		return errLocalOperation
	case w.length > maxMessage, w.atomic() && w.length != 8, q.kind == typeUD && w.length > mtuBytes(q.port.mtu):
		return errLocalLength
	}
	return success
}

type recvQueue struct {
	entries, stride uint32
	fetched         uint16 // the record as last read
	posted          []recvWQE
}

func (rq *recvQueue) bytes() uint64 { return uint64(rq.entries) * uint64(rq.stride) }

type recvWQE struct {
	index    uint16
	segments []segment
}

func scatterList(b []byte) (segments []segment) {
	for ; len(b) > 0 && be.Uint32(b[4:]) != invalidKey; b = b[segmentSize:] {
		segments = append(segments, dataSegment(b))
	}
	return segments
}

// fetchReceives copies the WQEs up to the record. A receive needs no doorbell.
func (q *qp) fetchReceives() {
	rq := &q.rq
	if rq.entries == 0 {
		return
	}
	word, ok := q.record.load(recvWord)
	count := uint16(word) - rq.fetched
	if !ok || count == 0 {
		return
	}
	if word > 0xffff || int(count)+len(rq.posted) > int(rq.entries) {
		q.violation("the receive record went from %d to %d, in a ring of %d entries of which %d were in use", rq.fetched, word, rq.entries, len(rq.posted))
		rq.fetched = uint16(word)
		return
	}
	b, ok := q.ring.readRing(0, rq.bytes(), uint64(rq.fetched)*uint64(rq.stride), uint64(count)*uint64(rq.stride))
	if !ok {
		return
	}
	for entry := range slices.Chunk(b, int(rq.stride)) {
		q.ctx.trace(Event{Kind: EventRecvWQE, Number: q.number, Index: uint32(rq.fetched), Data: entry})
		if q.signatures {
			entry = entry[segmentSize:]
		}
		rq.posted = append(rq.posted, recvWQE{rq.fetched, scatterList(entry)})
		rq.fetched++
	}
}

// takeReceive also returns the protection domain of the receive's keys.
func (q *qp) takeReceive() (w recvWQE, p *pd, ok bool) {
	if q.srq != nil {
		w, ok = q.srq.take()
		return w, q.srq.pd, ok
	}
	if len(q.rq.posted) == 0 {
		q.fetchReceives()
	}
	if len(q.rq.posted) == 0 {
		return w, nil, false
	}
	w, q.rq.posted = q.rq.posted[0], q.rq.posted[1:]
	return w, q.pd, true
}
