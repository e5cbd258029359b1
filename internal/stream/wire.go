// Package stream is the byte stream's wire format and flow control, as state
// that posts nothing and takes no lock. docs/stream.md describes the protocol.
package stream

import (
	"encoding/binary"
	"errors"
	"fmt"
)

const (
	helloMagic   = "PRDS"
	helloVersion = 1
	helloSize    = 24
	// HelloRoom is the receive buffer, which leaves later versions room to grow.
	HelloRoom = 256

	minFrames, maxFrames = 8, 255
	// MinRing and MaxRing bound the size of a ring.
	MinRing, MaxRing = 4 << 10, 4 << 20
)

// Role keeps a peer that echoes from passing for a stream.
type Role uint8

// The roles.
const Client, Server Role = 1, 2

// Hello is each side's first message: where to write, and how many frames.
type Hello struct {
	Role         Role
	Frames, Size int
	Key          uint32
	Addr         uint64
}

// Encode returns the message.
func (h Hello) Encode() []byte {
	b := append(make([]byte, 0, helloSize), helloMagic...)
	b = append(b, helloVersion, byte(h.Role))
	b = binary.BigEndian.AppendUint16(b, uint16(h.Frames))
	b = binary.BigEndian.AppendUint32(b, uint32(h.Size))
	b = binary.BigEndian.AppendUint32(b, h.Key)
	return binary.BigEndian.AppendUint64(b, h.Addr)
}

// DecodeHello takes any version from 1 on: both sides speak the lower of theirs.
func DecodeHello(b []byte, want Role) (Hello, error) {
	if len(b) < helloSize || string(b[:4]) != helloMagic || b[4] == 0 {
		return Hello{}, errors.New("its first message is no hello")
	}
	be := binary.BigEndian
	h := Hello{Role(b[5]), int(be.Uint16(b[6:])), int(be.Uint32(b[8:])), be.Uint32(b[12:]), be.Uint64(b[16:])}
	switch {
	case h.Role != want:
		return h, fmt.Errorf("its hello has role %d, not %d", h.Role, want)
	case h.Frames < minFrames || h.Frames > maxFrames || h.Size < MinRing || h.Size > MaxRing:
		return h, fmt.Errorf("its hello offers %d frames and %d bytes", h.Frames, uint32(h.Size))
	}
	return h, nil
}

// Header is the immediate data of a frame, which is an RDMA write into the
// peer's ring. It returns credits, for frames and for bytes.
type Header uint32

const (
	headerFIN       Header = 1 << 31
	headerFrameBits        = 8
	headerByteBits         = 23
)

func makeHeader(frames, bytes int) Header { return Header(frames<<headerByteBits | bytes) }

func (h Header) frames() int { return int(h>>headerByteBits) & (1<<headerFrameBits - 1) }
func (h Header) bytes() int  { return int(h & (1<<headerByteBits - 1)) }
