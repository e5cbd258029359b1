package mlx5

import (
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/provider"
)

// Poll drops an entry that matches no outstanding request of a QP on this CQ.
func (c *cq) Poll(dst []provider.Completion) (n int) {
	first := c.consumer
	for n < len(dst) {
		e := c.ring.at(c.consumer)
		if !c.ring.isFilled(c.consumer, atomic.LoadUint32(&e.Last)) {
			break
		}
		acquire()
		c.consumer++
		q := c.recent
		if q == nil || q.number != e.qpn() {
			q = c.find(e.qpn())
			if q == nil {
				continue
			}
		}
		// The two most common entries need no call.
		switch kind, out := e.kind(), &dst[n]; {
		case kind == kindSend && q.sends == c:
			if slot := q.send.complete(e.counter()); slot != nil {
				*out = provider.Completion{}
				out.ID, out.QPN, out.Op = slot.id, q.number, provider.CompletionOp(slot.op)
				out.Flags, out.Length = provider.CompletionFlags(slot.flags), int(slot.length)
				n++
			}
		case kind == kindRecv && q.plainRecvs == c:
			if id, posted := q.recv.complete(); posted {
				*out = provider.Completion{}
				out.ID, out.QPN, out.Op, out.Length = id, q.number, provider.CompletedRecv, int(be32(e.Length))
				n++
			}
		case c.complete(q, e, out):
			n++
		}
	}
	if c.consumer != first {
		c.publishConsumer()
	}
	return n
}

//go:noinline
func (c *cq) find(number uint32) *qp {
	c.recent = c.qps[number]
	return c.recent
}

// complete ends the receive or the failed send that e names and describes it in out,
// or reports false.
func (c *cq) complete(q *qp, e *cqe, out *provider.Completion) bool {
	kind := e.kind()
	if kind == kindSendError && q.sends == c {
		slot := q.send.complete(e.counter())
		if slot != nil {
			*out = provider.Completion{ID: slot.id, QPN: q.number, Op: provider.CompletionOp(slot.op)}
			e.describeError(out)
		}
		return slot != nil
	}
	if !e.isRecv() || q.recvs != c {
		return false
	}
	var id uint64
	var posted bool
	switch {
	case q.shared == nil:
		id, posted = q.recv.complete()
	case e.isPageFault():
		q.shared.repost(e.counter())
	default:
		id, posted = q.shared.complete(e.counter())
	}
	if !posted {
		return false
	}
	*out = provider.Completion{}
	out.ID, out.QPN, out.Op = id, q.number, provider.CompletedRecv
	switch kind {
	case kindRecv:
	case kindRecvError:
		e.describeError(out)
		return true
	case kindRecvWriteImm:
		out.Op = provider.CompletedRecvWrite
		fallthrough
	case kindRecvImm:
		out.Flags, out.Imm = provider.HasImm, be32(e.Imm)
	case kindRecvInvalidate:
		out.Flags, out.InvalidatedKey = provider.HasInvalidatedKey, be32(e.Imm)
	}
	out.Length = int(be32(e.Length))
	if q.datagram {
		e.describeSender(out, q.roce.Load())
	}
	return true
}
