package mlx5

import "github.com/purerdma/purerdma/internal/abi"

// The bytes of a send WQE that are set aside before its data: a window bind on a
// connected QP, and the control segment and the address on a UD one.
const (
	connectedHeader = 3 * blockSize
	datagramHeader  = blockSize
	inlineHeader    = 4
)

// limits bounds the rings. The kernel leaves their sizes to the provider.
type limits struct {
	sendWQE, recvWQE        uint64 // bytes
	sendBlocks, recvs, srqs uint64 // entries of one ring
}

func limitsOf(resp *contextResp) limits {
	return limits{
		sendWQE: uint64(resp.MaxSQDescSz), recvWQE: uint64(resp.MaxRQDescSz),
		sendBlocks: uint64(min(resp.MaxSendWQEBB, maxEntries)),
		recvs:      uint64(min(resp.MaxRecvWR, maxEntries)),
		srqs:       uint64(min(resp.MaxSRQRecvWR, maxEntries)),
	}
}

// narrow lowers the device's limits to those that a connected QP can reach, each
// with the others at their least.
func (l limits) narrow(attr abi.DeviceAttr) abi.DeviceAttr {
	smallest := alignUp(connectedHeader+segmentSize, blockSize)
	sendRoom := min(max(l.sendWQE, connectedHeader), maxSegments*segmentSize) - connectedHeader
	attr.MaxQPWR = min(attr.MaxQPWR, uint32(min(l.sendBlocks*blockSize/smallest, l.recvs)))
	attr.MaxSGE = min(attr.MaxSGE, uint32(min(sendRoom, l.recvWQE)/segmentSize))
	attr.MaxSRQWR = min(attr.MaxSRQWR, uint32(max(l.srqs, 1)-1))
	return attr
}

// shape is the layout of a QP's memory: the receive ring, and then the send ring.
type shape struct {
	abi.QPCap
	recvStride, sendBlocks uint64
}

func (s shape) recvBytes() uint64 { return uint64(s.RecvWR) * s.recvStride }

// shapeOf needs depths of at least one, except for the receives of a QP with an SRQ.
func (l limits) shapeOf(init abi.QPInit) (s shape, err error) {
	err = l.sizeSends(&s, init.Cap, init.Type == qpTypeUD)
	if err == nil && !init.HasSRQ {
		err = l.sizeRecvs(&s, init.Cap)
	}
	return s, err
}

// sizeSends gives every request room for the largest WQE.
func (l limits) sizeSends(s *shape, want abi.QPCap, datagram bool) error {
	header := uint64(connectedHeader)
	if datagram {
		header = datagramHeader
	}
	room := max(l.sendWQE, header+segmentSize) - header
	if datagram { // on a connected QP the data starts well before the header's end
		room = min(room, maxSegments*segmentSize-header)
	}
	data := uint64(want.SendSGE) * segmentSize
	if data > room {
		return invalid("%d send SGEs, and the device takes %d", want.SendSGE, room/segmentSize)
	}
	if uint64(want.Inline) > room-inlineHeader {
		return invalid("%d inline bytes, and the device takes %d", want.Inline, room-inlineHeader)
	}
	wqe := alignUp(header+max(data, inlineHeader+uint64(want.Inline)), blockSize)
	s.sendBlocks = powerOfTwo(uint64(want.SendWR)*wqe) / blockSize
	if s.sendBlocks > l.sendBlocks {
		return invalid("a send depth of %d, and with %d SGEs and %d inline bytes the device takes %d",
			want.SendWR, want.SendSGE, want.Inline, l.sendBlocks*blockSize/wqe)
	}
	s.SendWR, s.SendSGE = uint32(s.sendBlocks*blockSize/wqe), want.SendSGE
	s.Inline = uint32(min(wqe-header, room) - inlineHeader)
	return nil
}

func (l limits) sizeRecvs(s *shape, want abi.QPCap) error {
	s.recvStride = powerOfTwo(uint64(max(want.RecvSGE, 1)) * segmentSize)
	if s.recvStride > l.recvWQE {
		return invalid("%d receive SGEs, and the device takes %d", want.RecvSGE, l.recvWQE/segmentSize)
	}
	if uint64(want.RecvWR) > l.recvs {
		return invalid("a receive depth of %d, and the device takes %d", want.RecvWR, l.recvs)
	}
	// The send ring that follows must start at a block.
	s.RecvWR = uint32(max(powerOfTwo(uint64(want.RecvWR)), blockSize/s.recvStride))
	s.RecvSGE = uint32(s.recvStride / segmentSize)
	return nil
}
