package cr

import (
	"fmt"

	"github.com/purerdma/purerdma/internal/dcm"
)

// Values that the protocol fixes.
const (
	// MaxPrivateData is the most private data, in bytes, that a request, a
	// reply or a rejection carries: 68.
	MaxPrivateData = dcm.MaxPrivateData
	// UDQKey is the Q_Key of both sides' UD queue pairs: 0x78654321.
	UDQKey = dcm.UDQKey
	// StartPSN is both sides' first packet sequence number: 1.
	StartPSN = dcm.StartPSN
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

	extension //nolint:unused // dcm.ExtensionOf calls its method
	_         [0]func()
}

// extension lets package scm add what only Go ends tell each other.
type extension = dcm.Carrier //nolint:unused // Message embeds it

func (m Message) wire() dcm.Message {
	return dcm.Message{
		Type: dcm.QPType(m.Type), QPN: m.QPN, GID: m.GID, LID: m.LID, MTU: m.MTU, ReadDepth: m.ReadDepth, PrivateData: m.PrivateData,
		Extension: *dcm.ExtensionOf(&m),
	}
}

func messageOf(m dcm.Message) Message {
	public := Message{
		Type: QPType(m.Type), QPN: m.QPN, GID: m.GID, LID: m.LID, MTU: m.MTU, ReadDepth: m.ReadDepth, PrivateData: m.PrivateData,
	}
	*dcm.ExtensionOf(&public) = m.Extension
	return public
}
