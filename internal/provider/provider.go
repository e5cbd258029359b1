// Package provider is the seam between the verbs objects and a driver's data
// path. A provider adds its driver's data to the commands that make queues,
// owns their mapped memory, and posts and polls on it.
//
// Package uverbs validates every request and serialises the calls on each
// queue, so a provider needs no locks. It also destroys the kernel's CQs, QPs
// and SRQs, and calls Release afterwards.
package provider

import "github.com/purerdma/purerdma/internal/abi"

// Drivers holds the providers by the kernel's driver id. Each adds itself
// when its package is initialised.
var Drivers = map[abi.DriverID]Open{}

// Open makes the context on an open node, and returns its async event fd.
type Open func(conn *abi.Conn) (ctx Context, asyncFD int, err error)

// Context makes a device's queues. A method that fails leaves nothing behind.
type Context interface {
	AllocPD() (abi.Handle, error)
	CreateCQ(abi.CQInit) (CQ, abi.CQInfo, error)
	CreateQP(abi.QPInit) (QP, abi.QPInfo, error)
	CreateSRQ(abi.SRQInit) (SRQ, abi.SRQInfo, error)
	CreateAH(pd abi.Handle, attr abi.AHAttr) (AH, error)
	// Release frees what the context mapped, before its node is closed.
	Release()
}

// CQ is a completion ring.
type CQ interface {
	// Pending reports whether Poll would find a completion.
	Pending() bool
	// Poll moves completions into wcs and returns their number.
	Poll(wcs []abi.WC) int
	// Arm asks for one event on the completion channel.
	Arm(solicitedOnly bool) error
	// EventReceived tells of an event read from the channel.
	EventReceived()
	// Forget drops the completions of a QP that was destroyed or reset.
	Forget(qpn uint32)
	// Resize keeps the completions that are queued, and returns the new size.
	// If it loses the ring, Arm fails until another Resize succeeds.
	Resize(size uint32) (uint32, error)
	Release()
}

// RecvQueue is a ring of receives.
type RecvQueue interface {
	// RecvRoom returns how many receives can be staged, if that is below want,
	// and otherwise at least want.
	RecvRoom(want int) int
	// StageRecv writes a receive that the device does not see yet.
	StageRecv(id uint64, sges []abi.SGE)
	// PublishRecvs hands the staged receives to the device.
	PublishRecvs()
}

// QP is a send ring and, unless the QP uses an SRQ, a receive ring.
type QP interface {
	RecvQueue
	// SendRoom is RecvRoom's twin.
	SendRoom(want int) int
	// StageSend writes a request that the device does not see yet. For an
	// inline one it returns the place that the caller must copy the data to.
	StageSend(*Send) (inline []byte)
	// PublishSends hands the staged requests over with one doorbell.
	PublishSends() error
	// Reset tells that the QP has moved to RESET.
	Reset()
	Release()
}

// SRQ is a shared ring of receives.
type SRQ interface {
	RecvQueue
	SetLimit(limit uint32) error
	Release()
}

// AH is an address handle, which need not be a kernel object.
type AH interface{ Destroy() error }

// Opcode is enum ib_uverbs_wr_opcode.
type Opcode uint32

// The operations of a send queue.
const (
	OpWrite Opcode = iota
	OpWriteImm
	OpSend
	OpSendImm
	OpRead
	OpCompareSwap
	OpFetchAdd
	OpLocalInvalidate
	OpBindMW
	OpSendInvalidate
)

// SendFlags is enum ib_send_flags.
type SendFlags uint32

// SendInline says that the data stands in the request itself.
const SendInline SendFlags = 1 << 3

// Send is one validated request for a send queue. Only the fields that its
// opcode and QP type use are current.
type Send struct {
	ID     uint64
	Opcode Opcode
	Flags  SendFlags
	Length uint32
	SGEs   []abi.SGE

	Imm              uint32 // in host order
	InvalidateKey    uint32
	RemoteAddr       uint64
	RKey             uint32
	CompareAdd, Swap uint64

	AH        AH // nil unless the QP is UD
	QPN, QKey uint32

	Bind Bind
}

// Bind describes the binding of a memory window.
type Bind struct {
	Addr, Length         uint64
	LKey, OldKey, NewKey uint32
	Access               uint32
}
