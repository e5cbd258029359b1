package verbs

import (
	"fmt"
	"net"

	"github.com/purerdma/purerdma/internal/provider"
)

// ErrPaused is the error of a post while the QP is being reset or destroyed.
var ErrPaused = fmt.Errorf("the QP is being reset or destroyed: %w", net.ErrClosed)

// QP is the data path of a queue pair.
type QP struct {
	// The lanes that complete its sends and its receives. They may be one.
	Sends, Recvs *Lane

	// These change under the locks of both lanes.
	rings   provider.QP
	refusal error // of every post
	// BeforeDetach, if set, runs under them when the kernel's QP is gone, just
	// before the completions that it has left are dropped.
	BeforeDetach func()
}

// Attach gives a new QP its rings and lanes.
func (q *QP) Attach(rings provider.QP, sends, recvs *Lane) {
	q.rings, q.Sends, q.Recvs = rings, sends, recvs
	q.underBothLanes(rings.Attach)
}

// Err returns why nothing can be posted: [ErrPaused], [net.ErrClosed] or the
// device's failure. It needs the lock of either lane.
func (q *QP) Err() error {
	if q.refusal != nil {
		return q.refusal
	}
	return q.Sends.device.Err()
}

// PostSend posts at least one request, as provider.QP does. It checks nothing of
// them: one that does not fit the QP's type and uverbs.QPCaps corrupts the ring.
// The requests may be on the stack. It needs the lock of q.Sends, and a QP that
// has reached RTS.
func (q *QP) PostSend(requests []provider.Send) error {
	if err := q.Err(); err != nil {
		return err
	}
	return q.rings.PostSend(provider.Sends(requests))
}

// PostRecv is PostSend for receives. It needs the lock of q.Recvs, and a QP that
// has left RESET and has no SRQ.
func (q *QP) PostRecv(requests []provider.Recv) error {
	if err := q.Err(); err != nil {
		return err
	}
	return q.rings.PostRecv(provider.Recvs(requests))
}

// Reset runs command, which moves the QP to RESET, and then empties its rings.
// Like Destroy, it takes the lanes' locks itself, and holds none during command.
func (q *QP) Reset(command func() error) error {
	return q.paused(command, q.rings.Reset)
}

// Destroy runs command, which frees the kernel's QP, and then frees its rings.
// No doorbell names the handle meanwhile, which the kernel may reuse at once.
func (q *QP) Destroy(command func() error) error {
	rings := q.rings
	if rings == nil {
		return nil
	}
	err := q.paused(command, func() {
		if q.BeforeDetach != nil {
			q.BeforeDetach()
		}
		rings.Detach()
		q.rings, q.refusal = nil, net.ErrClosed
	})
	if err == nil {
		rings.Release()
	}
	return err
}

func (q *QP) paused(command func() error, succeeded func()) error {
	q.underBothLanes(func() { q.refusal = ErrPaused })
	err := command()
	q.underBothLanes(func() {
		q.refusal = nil
		if err == nil {
			succeeded()
		}
		// Dropping completions moves the word that a spinning waiter reads.
		q.Sends.Broadcast()
		q.Recvs.Broadcast()
	})
	return err
}

func (q *QP) underBothLanes(f func()) {
	first, second := q.Sends, q.Recvs
	if first.id > second.id {
		first, second = second, first
	}
	first.Lock()
	defer first.Unlock()
	if second != first {
		second.Lock()
		defer second.Unlock()
	}
	f()
}
