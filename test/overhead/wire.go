package main

import (
	"encoding/binary"
	"fmt"
	"log"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/internal/connectx"
)

// The device's opcodes and kinds of CQE that the rows cause.
const (
	opcodeWrite, opcodeWriteImm, opcodeSend, opcodeSendImm = 0x08, 0x09, 0x0a, 0x0b

	kindSend, kindRecvWriteImm, kindRecv, kindRecvImm = 0, 1, 2, 3

	controlSignaled = 8
	inlineFlag      = 1 << 31
	neverArmed      = 1<<32 - 1 // what the model puts in a new CQ's record
)

// An end stands in for the device on one QP, while the model is idle. It reads the
// WQEs and writes the CQEs, and moves no payload. testdata/libmlx5.c does the same.
type end struct {
	sends, recvs *completions
	shared       *sharedReceives // nil unless the QP has an SRQ
	ring         [][16]uint32    // the send ring's blocks
	record       *[2]uint32
	number       uint32
	// The counters of the blocks that were read, and of the receives that were used.
	fetched, received uint16

	_ [128]byte // two goroutines must not share a cache line
}

type completions struct {
	ring     [][16]uint32
	produced uint32

	// concurrent is set if another goroutine polls the ring.
	concurrent bool
	record     *[2]uint32
	answered   uint32 // the last arming that got its event
	channel    int    // the descriptor that the library reads events from
	userHandle uint64 // what an event says

	_ [128]byte
}

// sharedReceives is an SRQ, whose entries form a list.
type sharedReceives struct {
	ring        [][16]uint16 // entries of one SGE
	record      *uint32
	next, taken uint16
}

func be32(v uint32) uint32 { return bits.ReverseBytes32(v) }

func (c *completions) put(kind, opcodeAndQP uint32, counter uint16, length, imm uint32) {
	size := uint32(len(c.ring))
	last := kind<<28 | uint32(bits.ReverseBytes16(counter))
	if c.produced&size != 0 {
		last |= 1 << 24
	}
	e := &c.ring[c.produced&(size-1)]
	e[9], e[11], e[14] = imm, be32(length), be32(opcodeAndQP)
	if c.concurrent {
		atomic.StoreUint32(&e[15], last)
	} else {
		e[15] = last
	}
	c.produced++
}

// takeEvent reports whether the CQ is armed and has a completion from after that.
func (c *completions) takeEvent() bool {
	const indexMask = 1<<24 - 1
	arming := atomic.LoadUint32(&c.record[1])
	if arming == c.answered || (be32(arming)^c.produced)&indexMask == 0 {
		return false
	}
	c.answered = arming
	return true
}

// deliver gives the QP a message of messageSize, in its next receive or its SRQ's.
func (e *end) deliver() {
	q := e.shared
	if q == nil {
		e.arrive(kindRecv, messageSize, 0)
		return
	}
	if q.taken == uint16(be32(atomic.LoadUint32(q.record))) {
		log.Fatal("a message has found no shared receive")
	}
	index := q.next
	q.next, q.taken = bits.ReverseBytes16(q.ring[index][1]), q.taken+1
	e.recvs.put(kindRecv, e.number, index, messageSize, 0)
}

func (e *end) hasSends() bool { return e.fetched != uint16(be32(atomic.LoadUint32(&e.record[1]))) }

// arrive completes the oldest receive.
func (e *end) arrive(kind, length, imm uint32) {
	if e.received == uint16(be32(atomic.LoadUint32(&e.record[0]))) {
		log.Fatal("a message has found no receive")
	}
	e.recvs.put(kind, e.number, e.received, length, imm)
	e.received++
}

// carry completes the sends that were posted, and their receives if to is not nil.
// It knows sends and writes whose data is inline or in one SGE.
func (e *end) carry(to *end) {
	for posted := uint16(be32(atomic.LoadUint32(&e.record[1]))); e.fetched != posted; {
		wqe := &e.ring[int(e.fetched)&(len(e.ring)-1)]
		opcode, segments := wqe[0]>>24, wqe[1]>>24&63
		if to != nil && opcode != opcodeWrite {
			kind, data := uint32(kindRecv+opcode-opcodeSend), uint32(1)
			if opcode == opcodeWriteImm {
				kind, data = kindRecvWriteImm, 2
			}
			var length uint32
			if segments > data {
				length = be32(wqe[4*data]) &^ inlineFlag
			}
			to.arrive(kind, length, wqe[3])
		}
		if wqe[2]>>24&controlSignaled != 0 {
			e.sends.put(kindSend, opcode<<24|e.number, e.fetched, 0, 0)
		}
		e.fetched += uint16((segments + 3) / 4)
	}
}

// takeEnds returns the QPs that were made since the last call, in that order. The
// model's trace says where their rings are, and how far it has worked through them.
func takeEnds() (ends []*end, err error) {
	err = model.Sync()
	if err != nil {
		return nil, err
	}
	events, err := model.TakeTrace()
	if err != nil {
		return nil, err
	}
	le := binary.LittleEndian
	address := func(data []byte) unsafe.Pointer { return unsafe.Add(nil, le.Uint64(data)) }
	byHandle, byNumber, qps := map[uint64]*completions{}, map[uint32]*completions{}, map[uint32]*end{}
	srqs := map[uint64]*sharedReceives{}
	for _, event := range events {
		switch data := event.Data; {
		case event.Name == "CREATE_CQ":
			entries := 1 << bits.Len64(event.Attrs["Resp.Entries"])
			c := &completions{
				ring: unsafe.Slice((*[16]uint32)(address(data)), entries), record: (*[2]uint32)(address(data[8:])),
				answered: neverArmed, channel: int(event.Attrs["Channel"]), userHandle: event.Attrs["UserHandle"],
			}
			byHandle[event.Attrs["Resp.Handle"]], byNumber[le.Uint32(event.Out)] = c, c
		case event.Name == "CREATE_SRQ":
			srqs[event.Attrs["Resp.Handle"]] = &sharedReceives{
				ring: unsafe.Slice((*[16]uint16)(address(data)), event.Attrs["Resp.MaxWR"]+1), record: (*uint32)(address(data[8:])),
			}
		case event.Name == "CREATE_QP":
			sendRing := unsafe.Add(address(data), le.Uint32(data[20:])<<le.Uint32(data[24:]))
			e := &end{
				sends: byHandle[event.Attrs["SendCQ"]], recvs: byHandle[event.Attrs["RecvCQ"]],
				ring:   unsafe.Slice((*[16]uint32)(sendRing), le.Uint32(data[16:])),
				record: (*[2]uint32)(address(data[8:])), number: uint32(event.Attrs["Resp.QPN"]),
			}
			if event.Attrs["HasSRQ"] != 0 {
				e.shared = srqs[event.Attrs["SRQ"]]
			}
			if e.sends == nil || e.recvs == nil {
				return nil, fmt.Errorf("the CQ of QP %d is not in the trace", e.number)
			}
			ends, qps[e.number] = append(ends, e), e
		case event.Kind == connectx.EventCQE:
			byNumber[event.Number].produced++
			if data[63]>>4 != kindSend {
				qps[binary.BigEndian.Uint32(data[56:])&(1<<24-1)].received++
			}
		}
	}
	for _, e := range ends {
		e.fetched = uint16(be32(e.record[1]))
	}
	return ends, nil
}
