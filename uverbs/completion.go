package uverbs

// Status is the outcome of a work request. Like syscall.Errno it is an error,
// so errors.Is and errors.As find it in the errors of the packages above.
type Status uint32

// The statuses, with the kernel's numbers.
const (
	StatusSuccess              Status = 0
	StatusLocalLength          Status = 1
	StatusLocalOperation       Status = 2
	StatusLocalProtection      Status = 4
	StatusFlushed              Status = 5
	StatusBindError            Status = 6
	StatusBadResponse          Status = 7
	StatusLocalAccess          Status = 8
	StatusRemoteInvalidRequest Status = 9
	StatusRemoteAccess         Status = 10
	StatusRemoteOperation      Status = 11
	StatusRetryExceeded        Status = 12
	StatusRNRRetryExceeded     Status = 13
	StatusRemoteAbort          Status = 16
	StatusFatal                Status = 19
	StatusResponseTimeout      Status = 20
	StatusGeneral              Status = 21
)

var statusNames = []string{
	StatusSuccess:              "success",
	StatusLocalLength:          "local length error",
	StatusLocalOperation:       "local QP operation error",
	StatusLocalProtection:      "local protection error",
	StatusFlushed:              "work request flushed",
	StatusBindError:            "memory window bind error",
	StatusBadResponse:          "bad response",
	StatusLocalAccess:          "local access error",
	StatusRemoteInvalidRequest: "remote invalid request",
	StatusRemoteAccess:         "remote access error",
	StatusRemoteOperation:      "remote operation error",
	StatusRetryExceeded:        "transport retries exceeded",
	StatusRNRRetryExceeded:     "receiver-not-ready retries exceeded",
	StatusRemoteAbort:          "remote abort",
	StatusFatal:                "fatal error",
	StatusResponseTimeout:      "response timeout",
	StatusGeneral:              "general error",
}

// Error describes the status.
func (s Status) Error() string { return enumName("Status", statusNames, int(s)) }

// CompletionOp is the operation that a completion reports.
type CompletionOp uint32

// The operations, with the kernel's numbers.
const (
	CompletedSend CompletionOp = iota
	CompletedWrite
	CompletedRead
	CompletedCompareSwap
	CompletedFetchAdd
	CompletedBindMW
	CompletedLocalInvalidate

	CompletedRecv      CompletionOp = 128
	CompletedRecvWrite CompletionOp = 129 // the peer's write with immediate
)

// CompletionFlags says which optional parts a completion has.
type CompletionFlags uint32

// The completion flags, with the kernel's numbers.
const (
	// HasGRH says that the 40 bytes before a datagram hold its network header.
	HasGRH CompletionFlags = 1 << 0
	// HasImm says that Imm is set.
	HasImm CompletionFlags = 1 << 1
	// HasInvalidatedKey says that InvalidatedKey is set.
	HasInvalidatedKey CompletionFlags = 1 << 2
)

// Completion reports a finished work request. Unless Status is StatusSuccess,
// only ID, Status, QPN and VendorError mean anything.
type Completion struct {
	_      [0]func()
	ID     uint64
	Status Status
	QPN    uint32
	Op     CompletionOp
	Flags  CompletionFlags
	// Length counts the bytes moved. A datagram's includes the 40 before it.
	Length int
	// Imm is the peer's immediate data. It is big-endian on the wire, so it
	// equals a C program's ntohl(imm_data).
	Imm            uint32
	InvalidatedKey uint32
	// The sender of a datagram.
	SourceQPN    uint32
	SourceLID    uint16
	ServiceLevel uint8
	// PathBits are the low bits of the LID that a datagram came to.
	PathBits uint8
	// VendorError is the device's own code for a failure, for its maker to read.
	VendorError uint32

	_ uint16 // the rest of provider.Completion
}
