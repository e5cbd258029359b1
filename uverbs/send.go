package uverbs

import (
	"errors"
	"fmt"
	"net"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/verbs"
)

// Op is an operation of a send queue.
type Op uint8

// The operations. UD has only the first two, and UC lacks reads, atomics and
// OpSendInvalidate. One that the device lacks gives [errors.ErrUnsupported].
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

var opNames = []string{
	"send", "send with immediate", "write", "write with immediate", "read", "compare-and-swap",
	"fetch-and-add", "window bind", "local invalidate", "send with invalidate",
}

// String describes the operation.
func (op Op) String() string { return enumName("Op", opNames, int(op)) }

const (
	udOps provider.OpSet = 1<<OpSend | 1<<OpSendImm
	ucOps                = udOps | 1<<OpWrite | 1<<OpWriteImm | 1<<OpBindMW | 1<<OpLocalInvalidate
	rcOps                = ucOps | 1<<OpRead | provider.AtomicOps | 1<<OpSendInvalidate

	// outgoingOps are those whose data leaves this side, and so can be inline.
	outgoingOps = udOps | 1<<OpWrite | 1<<OpWriteImm | 1<<OpSendInvalidate
)

var transportOps = [...]provider.OpSet{RC: rcOps, UC: ucOps, UD: udOps}

// SendFlags modifies a [SendRequest].
type SendFlags uint32

const (
	// SendFenced holds the request until earlier reads and atomics are done.
	SendFenced SendFlags = 1 << iota
	// SendSignaled asks for a completion. Without it only a failure has one.
	SendSignaled
	// SendSolicited wakes a receiver that waits with WaitSolicited.
	SendSolicited

	everySendFlag = SendFenced | SendSignaled | SendSolicited
)

const (
	maxMessage uint64 = 1 << 31
	atomicSize        = 8
)

// SendRequest is a work request for a send queue.
type SendRequest struct {
	_ [0]func()
	// ID comes back in the completion.
	ID    uint64
	Op    Op
	Flags SendFlags

	// SGEs names the local memory. An atomic needs 8 bytes for the old value,
	// which it stores in host order.
	SGEs []SGE
	// Inline is data to copy into the request, in the place of SGEs. It need
	// not be registered.
	Inline []byte

	// The peer's memory, for writes, reads and atomics. RKey is also the key
	// that OpLocalInvalidate and OpSendInvalidate withdraw.
	RemoteAddr uint64
	RKey       uint32
	// Imm is the immediate data; see [Completion].
	Imm uint32
	// Compare is the value that OpCompareSwap expects.
	Compare uint64
	// Operand is what OpCompareSwap stores and OpFetchAdd adds.
	Operand uint64

	// The destination of a datagram. One that is larger than the port's MTU
	// is never sent, and on some devices completes as a success.
	AH        *AH
	QPN, QKey uint32

	Bind *Bind
}

// PostSend posts the requests with one doorbell, and allocates nothing. If one
// is invalid, or they do not all fit ([ErrQueueFull]), it posts none. If the
// doorbell itself fails they stay queued, and the QP is best closed.
//
// A device may free a request's place only when a completion for it or a later
// one is polled, so set SendSignaled at least once in every SendDepth requests.
func (qp *QP) PostSend(requests ...SendRequest) error {
	lane := qp.path().Sends
	for {
		lane.Lock()
		err := qp.postSend(requests)
		lane.Unlock()
		if err == nil {
			return nil
		} else if err != verbs.ErrPaused {
			return qp.obj.failure("post a send", err)
		}
		qp.obj.awaitCommand() // a reset or a Close, which may fail
	}
}

func (qp *QP) postSend(requests []SendRequest) error {
	if err := qp.path().Err(); err != nil {
		return err
	}
	// The kernel would refuse the doorbell, but send them after the next one.
	if state := QPState(qp.state.Load()); state < StateRTS {
		return invalid("the QP is in %v, not RTS", state)
	}
	if len(requests) == 0 {
		return nil
	}
	for i := range requests {
		if err := qp.checkSend(&requests[i]); err != nil {
			return fmt.Errorf("request %d: %w", i, err)
		}
	}
	err := qp.rings.PostSend(provider.Sends(requests))
	if err == provider.ErrNeverSignaled {
		return fmt.Errorf("%w: %w", ErrQueueFull, err)
	}
	return err
}

func totalLength(sges []SGE) (n uint64) {
	for i := range sges {
		n += uint64(sges[i].Length)
	}
	return n
}

func (qp *QP) checkSend(r *SendRequest) error {
	switch length := totalLength(r.SGEs); {
	case !qp.ops.Has(provider.Op(r.Op)):
		if transportOps[qp.kind].Has(provider.Op(r.Op)) {
			return fmt.Errorf("%w: this device has no %v on a %v QP", errors.ErrUnsupported, r.Op, qp.kind)
		}
		return invalid("a %v QP has no %v", qp.kind, r.Op)
	case r.Flags&^everySendFlag != 0:
		return invalid("unknown flags %#x", uint32(r.Flags&^everySendFlag))
	case len(r.SGEs) > qp.caps.SendSGEs:
		return invalid("%d SGEs, and the QP takes %d", len(r.SGEs), qp.caps.SendSGEs)
	case length > qp.maxMessage:
		return invalid("%d bytes, and a message takes %d", length, qp.maxMessage)
	case len(r.Inline) > qp.caps.Inline:
		return invalid("%d inline bytes, and the QP takes %d", len(r.Inline), qp.caps.Inline)
	case len(r.Inline) > 0 && len(r.SGEs) > 0:
		return invalid("both inline data and SGEs")
	case len(r.Inline) > 0 && !outgoingOps.Has(provider.Op(r.Op)):
		return invalid("a %v cannot be inline", r.Op)
	case r.Op == OpCompareSwap || r.Op == OpFetchAdd:
		if length != atomicSize {
			return invalid("an atomic needs 8 bytes for its result, not %d", length)
		}
		if r.RemoteAddr%atomicSize != 0 {
			return invalid("remote address %#x is not aligned to 8 bytes, as an atomic needs", r.RemoteAddr)
		}
	case r.Op == OpBindMW:
		return qp.checkBind(r.Bind)
	case qp.kind != UD:
	case r.AH == nil:
		return invalid("a datagram needs an AH")
	case r.AH.pd != qp.pd:
		return invalid("its AH belongs to another PD")
	case r.AH.obj.closed.Load():
		return fmt.Errorf("its AH: %w", net.ErrClosed)
	}
	return nil
}

func (qp *QP) checkBind(b *Bind) error {
	switch {
	case b == nil || b.MW == nil:
		return invalid("a bind needs a window")
	case b.MW.obj.dev != qp.obj.dev || b.MR != nil && b.MR.obj.dev != qp.obj.dev:
		return invalid("its window or MR belongs to another device")
	case b.MW.obj.closed.Load() || b.MR != nil && b.MR.obj.closed.Load():
		return fmt.Errorf("its window or MR: %w", net.ErrClosed)
	case b.Key>>8 != b.MW.rkey>>8 || b.NewKey>>8 != b.MW.rkey>>8:
		return invalid("keys %#x and %#x are not both of window %#x", b.Key, b.NewKey, b.MW.rkey)
	case b.MR == nil && b.Length != 0:
		return invalid("a bind of %d bytes needs an MR", b.Length)
	case b.MR != nil && (b.Offset < 0 || b.Length < 0 || b.Length > b.MR.size-b.Offset):
		return invalid("%d bytes at offset %d do not fit an MR of %d", b.Length, b.Offset, b.MR.size)
	}
	return nil
}
