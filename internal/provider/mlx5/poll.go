package mlx5

import "github.com/purerdma/purerdma/internal/provider"

// Poll drops an entry that matches no outstanding request of a QP on this CQ.
func (c *cq) Poll(dst []provider.Completion) int {
	n := 0
	for {
		// Finding the entries first lets one barrier serve them all.
		want := len(dst) - n
		found := c.ring.filled(c.consumer, want)
		if found == 0 {
			return n
		}
		acquire()
		for range found {
			if c.complete(c.ring.at(c.consumer), &dst[n]) {
				n++
			}
			c.consumer++
		}
		c.publishConsumer()
		if n == len(dst) || found < want {
			return n
		}
	}
}

// complete ends the request that e names and describes it in out, or reports false.
func (c *cq) complete(e *cqe, out *provider.Completion) bool {
	number := e.qpn()
	q := c.recent
	if q == nil || q.number != number {
		q = c.qps[number]
		if q == nil {
			return false
		}
		c.recent = q
	}
	kind := e.kind()
	if kind == kindSend || kind == kindSendError {
		if q.sends != c {
			return false
		}
		slot := q.send.complete(e.counter())
		if slot == nil {
			return false
		}
		*out = provider.Completion{}
		out.ID, out.QPN, out.Op = slot.id, number, provider.CompletionOp(slot.op)
		if kind == kindSendError {
			e.describeError(out)
		} else {
			out.Flags, out.Length = provider.CompletionFlags(slot.flags), int(slot.length)
		}
		return true
	}
	if !e.isRecv() || q.recvs != c {
		return false
	}
	var id uint64
	var posted bool
	if q.shared == nil {
		id, posted = q.recv.complete()
	} else {
		id, posted = q.shared.complete(e.counter())
	}
	if !posted {
		return false
	}
	*out = provider.Completion{}
	out.ID, out.QPN, out.Op = id, number, provider.CompletedRecv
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
