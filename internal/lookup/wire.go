// Package lookup finds the handshake QP of ucm behind an IP address and port, by
// one UDP query. docs/ucm.md has the format.
//
// The package has no verb, so it works on a host with no RDMA, and an [Answer]
// also tells that the peer has some.
package lookup

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strings"
)

const (
	magic   = "UCM?"
	version = 1

	// QuerySize is the size of a query, which is padded so that no answer is larger.
	QuerySize  = 256
	headerSize = 40
	maxGIDs    = 1 + (QuerySize-headerSize)/16
	// MaxTicket caps Answer.Ticket.
	MaxTicket = 64

	offVersion = 4
	offKind    = 5
	offLink    = 6
	offNonce   = 8
	offGID     = 16
	offQPN     = 32
	offLID     = 36
	offPort    = 38

	maxQPN, maxLID = 1<<24 - 2, 0xbfff // the higher ones are for multicast
)

type kind uint8

const (
	kindQuery kind = 1 + iota
	kindFound
	kindRefused
)

// Link is the network under an RDMA port, numbered as uverbs.LinkLayer is.
type Link uint8

// The link layers.
const (
	InfiniBand Link = 1 + iota
	Ethernet
)

// Question describes the dialer's port, so that the listener can choose a GID
// that reaches it. Either field may be zero.
type Question struct {
	Link Link
	// GIDs are those that the dialer can send from, the best first. None is zero,
	// and those that do not fit a query are not sent.
	GIDs [][16]byte
	// From is the query's source address. The server sets it, and it is not on the wire.
	From netip.Addr
}

// Answer is where a listener takes requests.
type Answer struct {
	Link Link
	GID  [16]byte
	LID  uint16
	// QPN is the handshake QP's number, and Port the listener's port on that QP.
	QPN  uint32
	Port uint16
	// Ticket is opaque to the dialer. Package rdmanet's listener wants it back as
	// the request's private data. It has MaxTicket bytes at most.
	Ticket string
}

// Refusal is the answer of a listener that cannot serve the dialer by RDMA.
type Refusal struct{ Reason string }

// Error quotes the reason, which is the peer's text.
func (r *Refusal) Error() string { return fmt.Sprintf("the listener refuses: %q", r.Reason) }

type nonce [8]byte

// message is a query, with only the Link of its Answer, or either kind of answer.
type message struct {
	version uint8
	kind    kind
	nonce   nonce
	Answer
	gids   [][16]byte
	reason string
}

// gidOffset returns the place of a query's GID number i.
func gidOffset(i int) int {
	if i == 0 {
		return offGID
	}
	return headerSize + 16*(i-1)
}

func (m *message) encode() []byte {
	b := make([]byte, headerSize, QuerySize)
	copy(b, magic)
	b[offVersion], b[offKind], b[offLink] = version, byte(m.kind), byte(m.Link)
	copy(b[offNonce:], m.nonce[:])
	copy(b[offGID:], m.GID[:])
	binary.BigEndian.PutUint32(b[offQPN:], m.QPN)
	binary.BigEndian.PutUint16(b[offLID:], m.LID)
	binary.BigEndian.PutUint16(b[offPort:], m.Port)
	if m.kind == kindFound {
		return append(b, m.Ticket...)
	}
	if m.kind == kindQuery {
		b = b[:QuerySize]
		for i, gid := range m.gids[:min(len(m.gids), maxGIDs)] {
			copy(b[gidOffset(i):], gid[:])
		}
		return b
	}
	if room := QuerySize - headerSize; len(m.reason) > room {
		return append(b, strings.ToValidUTF8(m.reason[:room], "")...)
	}
	return append(b, m.reason...)
}

// decode reads a message of any version by the fields of version 1, which later
// ones keep. A listener answers in the lower of the two versions.
func decode(b []byte) (m message, err error) {
	if len(b) < headerSize || !bytes.HasPrefix(b, []byte(magic)) {
		return m, errors.New("it is no message of the look-up")
	}
	m = message{version: b[offVersion], kind: kind(b[offKind]), nonce: nonce(b[offNonce:])}
	m.Link = Link(b[offLink])
	switch {
	case m.version == 0:
		err = errors.New("its version is 0")
	case m.kind == kindQuery && len(b) < QuerySize:
		err = fmt.Errorf("the query has %d bytes and not %d", len(b), QuerySize)
	case m.kind == kindQuery:
		for i := 0; i < maxGIDs && [16]byte(b[gidOffset(i):]) != [16]byte{}; i++ {
			m.gids = append(m.gids, [16]byte(b[gidOffset(i):]))
		}
	case m.version > version:
		err = fmt.Errorf("the answer has version %d, and the query had %d", m.version, version)
	case m.kind == kindRefused:
		m.reason = string(b[headerSize:min(len(b), QuerySize)])
	case m.kind == kindFound:
		m.GID, m.QPN = [16]byte(b[offGID:]), binary.BigEndian.Uint32(b[offQPN:])
		m.LID, m.Port = binary.BigEndian.Uint16(b[offLID:]), binary.BigEndian.Uint16(b[offPort:])
		m.Ticket = string(b[headerSize:min(len(b), headerSize+MaxTicket)])
		err = m.check()
	default:
		err = fmt.Errorf("its kind is %d", m.kind)
	}
	if err != nil {
		return message{}, err
	}
	return m, nil
}

func (a *Answer) check() error {
	switch {
	case a.Link != InfiniBand && a.Link != Ethernet:
		return fmt.Errorf("its link layer is %d", a.Link)
	case a.QPN == 0 || a.QPN > maxQPN || a.Port == 0 || a.GID == [16]byte{}:
		return fmt.Errorf("QP number %d, port %d or its GID is not valid", a.QPN, a.Port)
	case a.LID > maxLID || a.Link == InfiniBand && a.LID == 0:
		return fmt.Errorf("LID %#x is not a unicast one", a.LID)
	}
	return nil
}
