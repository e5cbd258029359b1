package uverbs

import (
	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/verbs"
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

func checkRecvs(requests []RecvRequest, maxSGEs int) error {
	for i := range requests {
		if n := len(requests[i].SGEs); n > maxSGEs {
			return invalid("request %d has %d SGEs, and the queue takes %d", i, n, maxSGEs)
		}
		if n := totalLength(requests[i].SGEs); n > maxMessage {
			return invalid("request %d has %d bytes, and a message takes %d", i, n, maxMessage)
		}
	}
	return nil
}

// PostRecv posts the requests, and allocates nothing. If one is invalid, or
// they do not all fit ([ErrQueueFull]), it posts none.
func (qp *QP) PostRecv(requests ...RecvRequest) error {
	lane := qp.path().Recvs
	for {
		lane.Lock()
		err := qp.postRecv(requests)
		lane.Unlock()
		if err == nil {
			return nil
		} else if err != verbs.ErrPaused {
			return qp.obj.failure("post a receive", err)
		}
		qp.obj.awaitCommand()
	}
}

func (qp *QP) postRecv(requests []RecvRequest) error {
	switch err := qp.path().Err(); {
	case err != nil:
		return err
	case qp.srq != nil:
		return invalid("the QP takes its receives from an SRQ")
	case QPState(qp.state.Load()) == StateReset:
		return invalid("the QP is in RESET")
	case len(requests) == 0:
		return nil
	}
	if err := checkRecvs(requests, qp.caps.RecvSGEs); err != nil {
		return err
	}
	return qp.rings.PostRecv(provider.Recvs(requests))
}
