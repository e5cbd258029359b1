package provider

// Status is enum ib_wc_status, whose values package uverbs names.
type Status uint32

// The statuses that the packages between a provider and uverbs test for.
const (
	StatusSuccess Status = 0
	StatusFlushed Status = 5
)

// CompletionOp is enum ib_wc_opcode.
type CompletionOp uint32

// The operations that a completion reports.
const (
	CompletedSend CompletionOp = iota
	CompletedWrite
	CompletedRead
	CompletedCompareSwap
	CompletedFetchAdd
	CompletedBindMW
	CompletedLocalInvalidate

	CompletedRecv      CompletionOp = 128
	CompletedRecvWrite CompletionOp = 129
)

// CompletionFlags is enum ib_wc_flags.
type CompletionFlags uint32

// The optional parts of a completion.
const (
	HasGRH CompletionFlags = 1 << iota
	HasImm
	HasInvalidatedKey
)

// Completion reports a finished request.
type Completion struct {
	ID             uint64
	Status         Status
	QPN            uint32
	Op             CompletionOp
	Flags          CompletionFlags
	Length         int
	Imm            uint32 // in host order
	InvalidatedKey uint32
	SourceQPN      uint32
	SourceLID      uint16 // zero on RoCE
	ServiceLevel   uint8
	PathBits       uint8 // of the LID that a datagram came to
	VendorError    uint32
	PKeyIndex      uint16
}
