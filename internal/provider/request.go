package provider

import "github.com/purerdma/purerdma/internal/abi"

// Send, Recv, Bind and Completion have the layouts of the types that package
// uverbs exports, where their fields are described, so that a request is not
// converted on its way to the ring; see Sends.

// Op is an operation of a send queue.
type Op uint8

// The operations, numbered as in package uverbs.
const (
	OpSend Op = iota
	OpSendImm
	OpWrite
	OpWriteImm
	OpRead
	OpCompareSwap
	OpFetchAdd
	OpBindMW
	OpLocalInvalidate
	OpSendInvalidate
)

// SendFlags modifies a Send.
type SendFlags uint32

// The flags, with the numbers of enum ib_send_flags.
const (
	SendFenced SendFlags = 1 << iota
	SendSignaled
	SendSolicited
)

// SGE names registered memory.
type SGE = abi.SGE

// Send is a valid request for a send queue. Only the fields that its operation
// and the QP's type use mean anything. It is inline if Inline is not empty.
type Send struct {
	ID               uint64
	Op               Op
	Flags            SendFlags
	SGEs             []SGE
	Inline           []byte
	RemoteAddr       uint64
	RKey             uint32 // also the key to invalidate
	Imm              uint32 // in host order
	Compare, Operand uint64
	AH               *AH
	QPN, QKey        uint32
	Bind             *Bind
}

// Recv is a valid request for a receive queue.
type Recv struct {
	ID   uint64
	SGEs []SGE
}

// AH is an address handle.
type AH struct {
	// Vector is what the provider copies into a request.
	Vector [48]byte
	// Handle is the kernel's object, if InKernel is set.
	Handle   abi.Handle
	InKernel bool
}

// MR is what a request needs of a memory region.
type MR struct {
	Addr uint64
	LKey uint32
}

// MW is what a request needs of a memory window.
type MW struct{ Type uint8 }

// Bind is the operand of OpBindMW.
type Bind struct {
	MW             *MW
	MR             *MR // may be nil if Length is zero
	Offset, Length int
	Access         uint32
	Key, NewKey    uint32
}
