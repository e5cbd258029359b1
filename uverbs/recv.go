package uverbs

import (
	"net"
	"sync"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

// GRHSize is the size of the header area that every UD receive starts with.
const GRHSize = 40

// RecvRequest is a work request for a receive queue.
type RecvRequest struct {
	_ [0]func()
	// ID comes back in the completion.
	ID uint64
	// SGEs names memory with AccessLocalWrite. A write with immediate needs none.
	SGEs []SGE
}

// receiver is the receive queue of a QP or an SRQ.
type receiver struct {
	mu    sync.Mutex
	queue provider.RecvQueue // nil once closed
	sges  []abi.SGE
}

func (r *receiver) init(queue provider.RecvQueue, maxSGEs int) {
	r.queue, r.sges = queue, make([]abi.SGE, maxSGEs)
}

// post needs r.mu held.
func (r *receiver) post(requests []RecvRequest) error {
	if r.queue == nil {
		return net.ErrClosed
	}
	for i := range requests {
		if n := len(requests[i].SGEs); n > len(r.sges) {
			return invalid("request %d has %d SGEs, and the queue takes %d", i, n, len(r.sges))
		}
		if n := totalLength(requests[i].SGEs); n > maxMessage {
			return invalid("request %d has %d bytes, and a message takes %d", i, n, maxMessage)
		}
	}
	if r.queue.RecvRoom(len(requests)) < len(requests) {
		return ErrQueueFull
	}
	for i := range requests {
		r.queue.StageRecv(requests[i].ID, convertSGEs(r.sges, requests[i].SGEs))
	}
	r.queue.PublishRecvs()
	return nil
}

// PostRecv posts the requests, and allocates nothing. If one is invalid, or
// they do not all fit ([ErrQueueFull]), it posts none.
func (qp *QP) PostRecv(requests ...RecvRequest) (err error) {
	qp.recv.mu.Lock()
	switch {
	case qp.recv.queue == nil:
		err = net.ErrClosed
	case qp.srq != nil:
		err = invalid("the QP takes its receives from an SRQ")
	case QPState(qp.state.Load()) == StateReset:
		err = invalid("the QP is in RESET")
	default:
		err = qp.recv.post(requests)
	}
	qp.recv.mu.Unlock()
	return qp.obj.failure("post a receive", err)
}
