package cr

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// Values that the protocol fixes.
const (
	// MaxPrivateData is the most private data, in bytes, that a request, a
	// reply or a rejection carries.
	MaxPrivateData = 68
	// UDQKey is the Q_Key of both sides' UD queue pairs.
	UDQKey = 0x78654321
	// StartPSN is both sides' first packet sequence number.
	StartPSN = 1
)

// QPType is a queue pair's transport, numbered as in the verbs.
type QPType uint8

// The transports that the handshake connects.
const (
	RC QPType = 2 // reliable connection
	UD QPType = 4 // unreliable datagram
)

// String returns "RC" or "UD".
func (t QPType) String() string {
	switch t {
	case RC:
		return "RC"
	case UD:
		return "UD"
	}
	return fmt.Sprintf("QPType(%d)", uint8(t))
}

// Message is what a request or a reply says about its sender's queue pair.
// Calls that take a Message do not keep its PrivateData.
type Message struct {
	Type QPType
	// QPN is the queue pair's number: 24 bits, not zero.
	QPN uint32
	// GID is the sender's source GID, which must not be zero.
	GID [16]byte
	// LID is the port's InfiniBand LID, zero on RoCE.
	LID uint16
	// MTU is the path MTU in bytes, a power of two from 256 to 4096. Peers
	// older than version 9 state none and mean 2048.
	MTU int
	// ReadDepth is the number of RDMA reads that the sender accepts at once.
	// A version 6 peer states no limit, which reads as 255, so take the
	// smaller of this and your own.
	ReadDepth uint8
	// PrivateData is at most MaxPrivateData bytes for the application.
	PrivateData []byte

	_ [0]func()
}

type op uint16

const (
	opRequest op = 1 + iota
	opReply
	opReject // by the application
	opRefuse // by the connection manager
	opReady
)

// Protocol versions, named for what each introduced.
const (
	versionOldest      = 6
	versionReadDepth   = 7
	versionShortHeader = 8
	versionMTU         = 9
	versionCurrent     = 9
)

// Offsets in the header.
const (
	offVersion   = 0
	offOp        = 2
	offLength    = 16
	offReadDepth = 28
	offMTU       = 32
	offLID       = 38
	offQPN       = 40
	offGID       = 44
	offType      = 63
	offSockaddr  = 64
)

const (
	headerSize     = 148
	longHeaderSize = 150 // before versionShortHeader
	readySize      = 4

	minMTU, maxMTU, unstatedMTU = 256, 4096, 2048
	maxQPN                      = 1<<24 - 1
)

var (
	readyWord      = []byte{0, versionCurrent, 0, byte(opReady)}
	disconnectWord = []byte{0, 0, 0xde, 0xad}
)

// frame is one decoded message. A rejection fills only Message.PrivateData,
// and RTU nothing of Message.
type frame struct {
	Message
	version uint16
	op      op
	size    int // bytes on the wire; zero while the message is incomplete
}

func headerSizeOf(version uint16, o op) int {
	if version < versionShortHeader && (o == opRequest || o == opReply) {
		return longHeaderSize
	}
	return headerSize
}

func checkPrivateData(n int) error {
	if n > MaxPrivateData {
		return fmt.Errorf("%d bytes of private data, and the limit is %d", n, MaxPrivateData)
	}
	return nil
}

// check holds both what is sent and what is received to the same rules.
func (m *Message) check() error {
	switch {
	case m.Type != RC && m.Type != UD:
		return fmt.Errorf("QP type %d is neither RC nor UD", m.Type)
	case m.QPN == 0 || m.QPN > maxQPN:
		return fmt.Errorf("QP number %#x is not between 1 and %#x", m.QPN, maxQPN)
	case m.GID == [16]byte{}:
		return errors.New("GID is zero")
	case m.MTU < minMTU || m.MTU > maxMTU || m.MTU&(m.MTU-1) != 0:
		return fmt.Errorf("MTU %d is not 256, 512, 1024, 2048 or 4096", m.MTU)
	}
	return checkPrivateData(len(m.PrivateData))
}

// decode reads the message at the start of b, which must have one of the
// wanted ops. The version, op and length are judged as soon as they are there,
// so that a client of another protocol need not fill a header to be dropped.
func decode(b []byte, want ...op) (frame, error) {
	if len(b) < offOp {
		return frame{}, nil
	}
	f := frame{version: binary.BigEndian.Uint16(b[offVersion:])}
	if f.version < versionOldest || f.version > versionCurrent {
		return frame{}, protocolErrorf("version %d is not between %d and %d (the message starts with %q)",
			f.version, versionOldest, versionCurrent, b[:min(len(b), 16)])
	}
	if len(b) < readySize {
		return frame{}, nil
	}
	f.op = op(binary.BigEndian.Uint16(b[offOp:]))
	if !slices.Contains(want, f.op) {
		return frame{}, protocolErrorf("unexpected op %d", f.op)
	}
	if f.op == opReady {
		f.size = readySize
		return f, nil
	}

	if len(b) < offLength+2 {
		return frame{}, nil
	}
	n := int(binary.BigEndian.Uint16(b[offLength:]))
	if err := checkPrivateData(n); err != nil {
		return frame{}, protocolErrorf("%w", err)
	}
	f.size = headerSizeOf(f.version, f.op) + n
	if len(b) < f.size {
		return frame{}, nil
	}
	if f.op == opRequest && f.version >= versionShortHeader && isPaddedRetry(b, n) {
		f.size = len(b)
	}
	if n > 0 {
		f.PrivateData = bytes.Clone(b[f.size-n : f.size])
	}
	if f.op == opReject || f.op == opRefuse {
		return f, nil
	}
	if err := f.decodeQueuePair(b); err != nil {
		return frame{}, protocolErrorf("%w", err)
	}
	return f, nil
}

func (f *frame) decodeQueuePair(header []byte) error {
	f.Type = QPType(header[offType])
	f.QPN = binary.BigEndian.Uint32(header[offQPN:])
	f.GID = [16]byte(header[offGID:])
	f.LID = binary.BigEndian.Uint16(header[offLID:])
	f.ReadDepth, f.MTU = math.MaxUint8, unstatedMTU
	if f.version >= versionReadDepth {
		f.ReadDepth = header[offReadDepth]
	}
	if f.version >= versionMTU {
		code := header[offMTU]
		if code < mtuCode(minMTU) || code > mtuCode(maxMTU) {
			return fmt.Errorf("unknown MTU code %d", code)
		}
		f.MTU = minMTU << (code - 1)
	}
	return f.check()
}

// isPaddedRetry recognises the request of a uDAPL dialer's first retry, which
// has the long header under a current version number. It comes in one write,
// and its two extra bytes repeat the start of the n bytes of private data.
func isPaddedRetry(b []byte, n int) bool {
	if len(b) != longHeaderSize+n {
		return false
	}
	var start [longHeaderSize - headerSize]byte
	copy(start[:], b[longHeaderSize:])
	return bytes.Equal(b[headerSize:longHeaderSize], start[:])
}

// mtuCode gives the verbs' enum value: 1 for 256 bytes up to 5 for 4096.
func mtuCode(mtu int) byte { return byte(bits.Len(uint(mtu / minMTU))) }

// encode builds a request or a reply. It always states the current version,
// but with the size of header that a peer of peerVersion reads.
func encode(o op, m Message, local netip.AddrPort, peerVersion uint16) ([]byte, error) {
	if err := m.check(); err != nil {
		return nil, err
	}
	size := headerSizeOf(peerVersion, o)
	b := make([]byte, size, size+len(m.PrivateData))
	binary.BigEndian.PutUint16(b[offVersion:], versionCurrent)
	b[offReadDepth] = m.ReadDepth
	b[offMTU] = mtuCode(m.MTU)
	binary.BigEndian.PutUint16(b[offLID:], m.LID)
	binary.BigEndian.PutUint32(b[offQPN:], m.QPN)
	copy(b[offGID:], m.GID[:])
	b[offType] = byte(m.Type)
	putSockaddr(b[offSockaddr:], local)
	return finish(b, o, m.PrivateData), nil
}

// encodeRejection answers a request with its own header.
func encodeRejection(o op, request, privateData []byte) []byte {
	return finish(bytes.Clone(request[:headerSize]), o, privateData)
}

func finish(header []byte, o op, privateData []byte) []byte {
	binary.BigEndian.PutUint16(header[offOp:], uint16(o))
	binary.BigEndian.PutUint16(header[offLength:], uint16(len(privateData)))
	return append(header, privateData...)
}

// putSockaddr writes a C sockaddr_in or sockaddr_in6. The scope is left zero,
// since an interface index means nothing on another host.
func putSockaddr(b []byte, addr netip.AddrPort) {
	family, offAddr := unix.AF_INET6, 8
	if addr.Addr().Is4() {
		family, offAddr = unix.AF_INET, 4
	}
	binary.NativeEndian.PutUint16(b, uint16(family))
	binary.BigEndian.PutUint16(b[2:], addr.Port())
	copy(b[offAddr:], addr.Addr().AsSlice())
}
