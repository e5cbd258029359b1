package rc

import (
	"encoding/binary"
	"fmt"
)

// The stream's wire format; docs/stream.md describes it.

const (
	helloMagic   = "PRDS"
	helloVersion = 1
	helloSize    = 24
	// helloRoom is the receive buffer, which leaves later versions room to grow.
	helloRoom = 256

	minReceives, maxReceives = 8, 255
	minRing, maxRing         = 4 << 10, 4 << 20
)

// role keeps a peer that echoes from passing for a stream.
type role uint8

const (
	roleClient role = 1
	roleServer role = 2
)

// hello is each side's first message: where to write, and how many frames.
type hello struct {
	role     role
	receives int
	size     int
	key      uint32
	addr     uint64
}

func (h hello) encode() []byte {
	b := append(make([]byte, 0, helloSize), helloMagic...)
	b = append(b, helloVersion, byte(h.role))
	b = binary.BigEndian.AppendUint16(b, uint16(h.receives))
	b = binary.BigEndian.AppendUint32(b, uint32(h.size))
	b = binary.BigEndian.AppendUint32(b, h.key)
	return binary.BigEndian.AppendUint64(b, h.addr)
}

// decodeHello takes any version from 1 on: both sides speak the lower of theirs.
func decodeHello(b []byte, want role) (hello, error) {
	if len(b) < helloSize || string(b[:4]) != helloMagic || b[4] == 0 {
		return hello{}, fmt.Errorf("%w: its first message is no hello", ErrFraming)
	}
	be := binary.BigEndian
	h := hello{role(b[5]), int(be.Uint16(b[6:])), int(be.Uint32(b[8:])), be.Uint32(b[12:]), be.Uint64(b[16:])}
	switch {
	case h.role != want:
		return h, fmt.Errorf("%w: its hello has role %d, not %d", ErrFraming, h.role, want)
	case h.receives < minReceives || h.receives > maxReceives || h.size < minRing || h.size > maxRing:
		return h, fmt.Errorf("%w: its hello offers %d frames and %d bytes", ErrFraming, h.receives, h.size)
	}
	return h, nil
}

// header is the immediate data of a frame, which is an RDMA write into the
// peer's ring. It returns credits, for frames and for bytes.
type header uint32

const (
	headerFIN       header = 1 << 31
	headerFrameBits        = 8
	headerByteBits         = 23
)

func makeHeader(frames, bytes int) header { return header(frames<<headerByteBits | bytes) }

func (h header) frames() int { return int(h>>headerByteBits) & (1<<headerFrameBits - 1) }
func (h header) bytes() int  { return int(h) & (1<<headerByteBits - 1) }
