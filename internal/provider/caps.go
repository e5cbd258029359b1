package provider

// Caps is what a provider says of its device, beyond the kernel's attributes.
type Caps struct {
	// Ops holds the operations that the device has on some transport.
	Ops OpSet
	// NotOnUC holds those that it lacks on UC, although the standard has them there.
	NotOnUC OpSet
	// Inline is the inline size that endpoints ask for.
	Inline int
	// MaxMessage is the most bytes in one request.
	MaxMessage uint64
	// MaxRetries is the largest retry count with which a dead path still fails.
	MaxRetries uint8
	// SafePackets, unless it is zero, is the most packets in a send or write that loses
	// no connection on a lossy path. In a longer one, retries that make progress run out.
	SafePackets int
	Quirks      Quirks
}

// OpSet is a set of operations: bit n stands for Op n.
type OpSet uint16

// The operations by the feature that they need.
const (
	BasicOps  OpSet = 1<<OpSend | 1<<OpSendImm | 1<<OpWrite | 1<<OpWriteImm | 1<<OpRead
	AtomicOps OpSet = 1<<OpCompareSwap | 1<<OpFetchAdd
	WindowOps OpSet = 1<<OpBindMW | 1<<OpLocalInvalidate | 1<<OpSendInvalidate
)

// Has reports whether op is in the set.
func (s OpSet) Has(op Op) bool { return s>>op&1 != 0 }

// Quirks is a set of behaviours that the packages above must allow for.
type Quirks uint32

const (
	// YieldWhileSpinning says that the host's CPUs move the data, so a thread
	// that spins must let the kernel run.
	YieldWhileSpinning Quirks = 1 << iota
	// FailOnPortDown says that a connected QP cannot be relied on after its port
	// was down, and that it may stay in RTS with its receives unflushed.
	FailOnPortDown
	// SerialCMDestroy says that destroying several cm_ids at once can hang in the
	// kernel when their last messages cannot be sent.
	SerialCMDestroy
	// InitialNamespaceOnly says that the device routes through the initial
	// network namespace, wherever its interface is.
	InitialNamespaceOnly
	// VagueLocalErrors says that a request that fails on this side may complete
	// as flushed or as a local operation error, whatever the cause.
	VagueLocalErrors
	// NeighborStallsQP says that packets which wait for one silent neighbour's
	// address stop all the sends of their QP, once there are 64 of them.
	NeighborStallsQP
	// LosesSharedReceive says that a QP which ends in the middle of a message may
	// keep the receive that it took from an SRQ, with no completion.
	LosesSharedReceive
	// EarlyFirstRetry says that a packet's first wait for its acknowledgement may be cut
	// short, by a timer that an earlier packet has left running.
	EarlyFirstRetry
	// RepeatsBind says that resending a request also repeats the window binds behind
	// it. A repeated bind fails the QP, unless it leaves the window's key as it is.
	RepeatsBind
)

// Has reports whether q is in the set.
func (s Quirks) Has(q Quirks) bool { return s&q != 0 }
