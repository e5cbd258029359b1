package dcm

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
)

// The two messages that scm sends without a header.
const (
	ReadyWord      = "\x00\x09\x00\x05" // the version and OpReady
	DisconnectWord = "\x00\x00\xde\xad"
)

const (
	offSockaddr    = 64
	longHeaderSize = 150 // before versionShortHeader

	afInet, afInet6 = 2, 10 // Linux's address families
)

// Frame is one message from a TCP stream. A rejection fills only
// Message.PrivateData, and OpReady nothing of Message.
type Frame struct {
	Message
	Version uint16
	Op      Op
	Size    int // bytes on the wire; zero while the message is incomplete
}

func headerSizeOf(version uint16, op Op) int {
	if version < versionShortHeader && (op == OpRequest || op == OpReply) {
		return longHeaderSize
	}
	return HeaderSize
}

// DecodeFrame reads the message at the start of b, which must have one of the
// wanted ops. The version, op and length are checked as soon as they are there,
// so that a client of another protocol need not fill a header to be dropped.
func DecodeFrame(b []byte, want ...Op) (Frame, error) {
	if len(b) < offOp {
		return Frame{}, nil
	}
	f := Frame{Version: binary.BigEndian.Uint16(b[offVersion:])}
	if f.Version < versionOldest || f.Version > Version {
		return Frame{}, fmt.Errorf("version %d is not between %d and %d (the message starts with %q)",
			f.Version, versionOldest, Version, b[:min(len(b), 16)])
	}
	if len(b) < len(ReadyWord) {
		return Frame{}, nil
	}
	f.Op = Op(binary.BigEndian.Uint16(b[offOp:]))
	if !slices.Contains(want, f.Op) {
		return Frame{}, fmt.Errorf("unexpected op %d", f.Op)
	}
	if f.Op == OpReady {
		f.Size = len(ReadyWord)
		return f, nil
	}

	if len(b) < offLength+2 {
		return Frame{}, nil
	}
	n := int(binary.BigEndian.Uint16(b[offLength:]))
	if err := CheckPrivateData(n); err != nil {
		return Frame{}, err
	}
	f.Size = headerSizeOf(f.Version, f.Op) + n
	if len(b) < f.Size {
		return Frame{}, nil
	}
	if f.Op == OpRequest && f.Version >= versionShortHeader && isPaddedRetry(b, n) {
		f.Size = len(b)
	}
	if n > 0 {
		f.PrivateData = bytes.Clone(b[f.Size-n : f.Size])
	}
	if f.Op == OpReject || f.Op == OpRefuse {
		return f, nil
	}
	if err := f.decodeQueuePair(b, f.Version); err != nil {
		return Frame{}, err
	}
	f.Choices, f.Heartbeats = decodeChoices(b), b[offFlags]&flagHeartbeats != 0
	return f, nil
}

// isPaddedRetry recognises the request of a uDAPL dialer's first retry, which
// has the long header under a current version number. It comes in one write,
// and its two extra bytes repeat the start of the n bytes of private data.
func isPaddedRetry(b []byte, n int) bool {
	if len(b) != longHeaderSize+n {
		return false
	}
	var start [longHeaderSize - HeaderSize]byte
	copy(start[:], b[longHeaderSize:])
	return bytes.Equal(b[HeaderSize:longHeaderSize], start[:])
}

// EncodeFrame builds a request or a reply that is sent from local. It always
// states the current version, but has the header size that peerVersion reads.
func EncodeFrame(op Op, m Message, local netip.AddrPort, peerVersion uint16) ([]byte, error) {
	if err := m.check(); err != nil {
		return nil, err
	}
	size := headerSizeOf(peerVersion, op)
	b := make([]byte, size, size+len(m.PrivateData))
	m.putQueuePair(b)
	putSockaddr(b[offSockaddr:], local)
	putChoices(b, m.Choices)
	if m.Heartbeats {
		b[offFlags] |= flagHeartbeats
	}
	return finish(b, op, m.PrivateData), nil
}

// RejectFrame answers the bytes of a request with their own header.
func RejectFrame(op Op, request, privateData []byte) []byte {
	return finish(bytes.Clone(request[:HeaderSize]), op, privateData)
}

// putSockaddr writes a C sockaddr_in or sockaddr_in6. The scope is left zero,
// since an interface index means nothing on another host.
func putSockaddr(b []byte, addr netip.AddrPort) {
	family, offAddr := afInet6, 8
	if addr.Addr().Is4() {
		family, offAddr = afInet, 4
	}
	binary.NativeEndian.PutUint16(b, uint16(family))
	binary.BigEndian.PutUint16(b[2:], addr.Port())
	copy(b[offAddr:], addr.Addr().AsSlice())
}
