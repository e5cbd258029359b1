package mlx5

import (
	"unsafe"

	"github.com/purerdma/purerdma/internal/provider"
)

// The device's opcodes.
const (
	opcodeSendInvalidate = 0x01
	opcodeWrite          = 0x08
	opcodeWriteImm       = 0x09
	opcodeSend           = 0x0a
	opcodeSendImm        = 0x0b
	opcodeRead           = 0x10
	opcodeCompareSwap    = 0x11
	opcodeFetchAdd       = 0x12
	opcodeUMR            = 0x25
)

// The flags of a control segment.
const (
	controlSolicited  = 1 << 1
	controlSignaled   = 2 << 2
	controlSmallFence = 1 << 5 // waits for an earlier change of a key
	controlFence      = 4 << 5 // also waits for earlier reads and atomics
)

// operations has a power of two of entries, so that a mask bounds its index.
var operations = [16]struct{ opcode, completed, flags uint8 }{
	provider.OpSend:            {opcodeSend, uint8(provider.CompletedSend), 0},
	provider.OpSendImm:         {opcodeSendImm, uint8(provider.CompletedSend), uint8(provider.HasImm)},
	provider.OpWrite:           {opcodeWrite, uint8(provider.CompletedWrite), 0},
	provider.OpWriteImm:        {opcodeWriteImm, uint8(provider.CompletedWrite), uint8(provider.HasImm)},
	provider.OpRead:            {opcodeRead, uint8(provider.CompletedRead), 0},
	provider.OpCompareSwap:     {opcodeCompareSwap, uint8(provider.CompletedCompareSwap), 0},
	provider.OpFetchAdd:        {opcodeFetchAdd, uint8(provider.CompletedFetchAdd), 0},
	provider.OpBindMW:          {opcodeUMR, uint8(provider.CompletedBindMW), 0},
	provider.OpLocalInvalidate: {opcodeUMR, uint8(provider.CompletedLocalInvalidate), 0},
	provider.OpSendInvalidate:  {opcodeSendInvalidate, uint8(provider.CompletedSend), 0},
}

// controlFlags is indexed by provider.SendFlags.
var controlFlags = [8]uint8{
	0, controlFence, controlSignaled, controlSignaled | controlFence,
	controlSolicited, controlSolicited | controlFence,
	controlSolicited | controlSignaled, controlSolicited | controlSignaled | controlFence,
}

var errSplitAtomic = invalid("this device needs an atomic's 8 bytes in one SGE")

type sendQueue struct {
	ring     unsafe.Pointer
	mask     uintptr // the ring's bytes, less one
	record   *uint32
	register *register
	slots    []sendSlot // by request, a power of two

	// head, tail and signaled count requests: those posted, those known to be
	// finished, and those up to the last signalled one.
	head, tail, signaled uint32
	depth                uint32
	always               provider.SendFlags
	// blocks is the device's counter of the blocks posted.
	blocks uint16
	// fence is controlSmallFence if the last request changed a key.
	fence uint8
}

// sendSlot is what a completion reports of a request.
type sendSlot struct {
	id        uint64
	length    uint32
	block     uint16 // the value of blocks when it was posted
	op, flags uint8
}

// at returns the address of an offset, which wraps at the ring's end.
func (s *sendQueue) at(offset uintptr) unsafe.Pointer { return unsafe.Add(s.ring, offset&s.mask) }

// PostSend also posts none if it returns EINVAL, for a request that is valid on
// other devices.
func (q *qp) PostSend(requests []provider.Send) error {
	s := &q.send
	if len(requests) > int(s.depth-(s.head-s.tail)) {
		return s.whyFull(len(requests))
	}
	// The queue's state changes only once every request is written.
	head, signaled, blocks, fence := s.head, s.signaled, s.blocks, s.fence
	var start, size uintptr
	for i := range requests {
		r := &requests[i]
		start = uintptr(blocks) * blockSize & s.mask
		wqe := unsafe.Add(s.ring, start)
		flags := controlFlags[(r.Flags|s.always)&7]
		if flags&controlFence == 0 {
			flags |= fence
		}
		fence = 0

		// The segments before the data fit the first block, so they do not wrap.
		var imm, length uint32
		size = segmentSize
		switch r.Op {
		case provider.OpSend:
		case provider.OpSendImm:
			imm = r.Imm
		case provider.OpSendInvalidate:
			imm = r.RKey
		case provider.OpWriteImm:
			imm = r.Imm
			fallthrough
		case provider.OpWrite, provider.OpRead:
			putSegment(unsafe.Add(wqe, segmentSize), r.RemoteAddr, uint64(r.RKey)<<32)
			size = 2 * segmentSize
		case provider.OpCompareSwap, provider.OpFetchAdd:
			if !putAtomic(wqe, r) {
				return errSplitAtomic
			}
			size = 3 * segmentSize
		default:
			imm, size = s.putKeyChange(start, q.number, r)
			if size == 0 {
				return errLongWindow
			}
			fence = controlSmallFence
		}
		if q.datagram {
			putAddress(unsafe.Add(wqe, segmentSize), r)
			size = datagramHeader
		}

		switch {
		case fence != 0: // a change of a key has no data
		case len(r.Inline) > 0:
			length = uint32(len(r.Inline))
			size += s.putInline(start+size, r.Inline)
		default:
			for j := range r.SGEs {
				if sge := &r.SGEs[j]; sge.Length != 0 {
					putBuffer(s.at(start+size), sge)
					length += sge.Length
					size += segmentSize
				}
			}
		}

		op := &operations[r.Op&15]
		putSegment(wqe,
			uint64(blocks)<<40|uint64(op.opcode)<<32|uint64(q.number)<<8|uint64(size/segmentSize),
			uint64(flags)<<32|uint64(imm))
		slot := &s.slots[int(head)&(len(s.slots)-1)]
		slot.id, slot.length, slot.block, slot.op, slot.flags = r.ID, length, blocks, op.completed, op.flags
		head++
		if flags&controlSignaled != 0 {
			signaled = head
		}
		blocks += uint16((size + blockSize - 1) / blockSize)
	}
	s.head, s.signaled, s.blocks, s.fence = head, signaled, blocks, fence

	reg := s.register
	if reg.shared {
		reg.mu.Lock()
	}
	// BlueFlame hands the device a lone WQE, which saves it a read of the ring.
	if len(requests) == 1 && size > segmentSize && size <= reg.half {
		ringBlueFlame(s.record, be32(uint32(blocks)), reg.address, s.ring, start, s.mask, size)
	} else {
		ringDoorbell(s.record, be32(uint32(blocks)), reg.address, *(*uint64)(unsafe.Add(s.ring, start)))
	}
	if reg.half != 0 {
		reg.address ^= reg.half
	}
	if reg.shared {
		reg.mu.Unlock()
	}
	return nil
}

func (s *sendQueue) whyFull(requests int) error {
	if requests <= int(s.depth) && int32(s.signaled-s.tail) <= 0 {
		return provider.ErrNeverSignaled
	}
	return provider.ErrFull
}

// putAtomic reports false if the result is not to go to one SGE.
func putAtomic(wqe unsafe.Pointer, r *provider.Send) bool {
	var compare uint64
	if r.Op == provider.OpCompareSwap {
		compare = r.Compare
	}
	putSegment(unsafe.Add(wqe, segmentSize), r.RemoteAddr, uint64(r.RKey)<<32)
	putSegment(unsafe.Add(wqe, 2*segmentSize), r.Operand, compare)
	for i := range r.SGEs {
		if r.SGEs[i].Length == 8 {
			return true
		}
	}
	return false
}

func putAddress(p unsafe.Pointer, r *provider.Send) {
	*(*[48]byte)(p) = r.AH.Vector
	*(*uint32)(unsafe.Add(p, avQKey)) = be32(r.QKey)
	*(*uint32)(unsafe.Add(p, avQPN)) = be32(r.QPN&qpnMask | avExtended)
}

// putInline writes a count and the data, and returns the size of their segments.
func (s *sendQueue) putInline(offset uintptr, data []byte) uintptr {
	*(*uint32)(s.at(offset)) = be32(uint32(len(data)) | inlineFlag)
	ring := unsafe.Slice((*byte)(s.ring), s.mask+1)
	n := copy(ring[offset&s.mask+inlineHeader:], data)
	if n < len(data) {
		copy(ring, data[n:])
	}
	return (inlineHeader + uintptr(len(data)) + segmentSize - 1) &^ (segmentSize - 1)
}

// complete returns the request that starts at a CQE's counter, or nil if no such
// request is outstanding. The unsignalled requests before it are finished too.
func (s *sendQueue) complete(counter uint16) *sendSlot {
	for n := s.tail; n != s.head; n++ {
		if slot := &s.slots[int(n)&(len(s.slots)-1)]; uintptr(slot.block^counter)*blockSize&s.mask == 0 {
			s.tail = n + 1
			return slot
		}
	}
	return nil
}
