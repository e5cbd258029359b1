package rc

import (
	"context"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/purerdma/purerdma/internal/gate"
	"github.com/purerdma/purerdma/uverbs"
)

// Endpoint is one side of a reliable connection. All its methods are safe for
// concurrent use. It has no goroutine: its callers do the posting and polling.
// It must be closed, even after a failure or the peer's close.
type Endpoint struct {
	// Fixed once it is connected.
	cfg       Config
	peer      Peer
	port      int
	pd, ownPD *uverbs.PD
	cq        *uverbs.CQ
	qp        *uverbs.QP
	slab      *uverbs.MR
	stream    *Conn // nil unless it carries one

	// Callers that wait for room to send, and for a message, queue here.
	sendGate, recvGate *gate.Gate

	closeOnce sync.Once
	// registering is read-held while a Region or Grant is made. It comes before mu.
	registering sync.RWMutex

	// mu guards the rest, and a stream's state. It is held across polling,
	// posting and the doorbell, but never while waiting.
	mu sync.Mutex
	sq sendQueue
	rq recvQueue
	// failure is why the connection ended. The QP is destroyed before mu is
	// released, so whoever sees it set knows that the device has let go.
	failure  error
	reported bool // a caller has been given failure
	// peerGone is the connection manager's news. It becomes the failure once
	// no acknowledgement can be on its way any more; see NotifyPeerGone.
	peerGone error
	grace    *time.Timer
	idle     *time.Timer // runs keepAlive
	idleOp   uint64      // the last write that keepAlive has posted
	closing  bool
	owned    map[*registration]bool // closed with the endpoint
	polled   [8]uverbs.Completion
}

// PrivateData returns what the peer sent with its request or reply. It belongs
// to the caller, and outlives the endpoint.
func (e *Endpoint) PrivateData() []byte { return slices.Clone(e.peer.PrivateData) }

// LocalAddr returns this side's address at the connection manager.
func (e *Endpoint) LocalAddr() net.Addr { return e.peer.LocalAddr }

// RemoteAddr returns the peer's address at the connection manager.
func (e *Endpoint) RemoteAddr() net.Addr { return e.peer.RemoteAddr }

// Info describes a connection as it was agreed.
type Info struct {
	_              [0]func()
	QPN, RemoteQPN uint32
	// Path has the peer's GID, and the index of ours.
	Path uverbs.Path
	MTU  uverbs.MTU
	// ReadDepth is how many of our reads and atomics the peer serves at once.
	ReadDepth int
	// MaxMessage is this side's limit for Send and Recv.
	MaxMessage int
}

// Info describes the connection.
func (e *Endpoint) Info() Info {
	return Info{
		QPN: e.qp.Number(), RemoteQPN: e.peer.QPN, Path: e.peer.Path, MTU: e.peer.MTU,
		ReadDepth: e.peer.ReadDepth, MaxMessage: e.cfg.MaxMessage,
	}
}

// await returns once try has returned true, or with ctx's error. try runs under
// e.mu with all completions recorded, and must return true if e.failure is set.
func (e *Endpoint) await(ctx context.Context, queue *gate.Gate, try func() bool) error {
	return queue.Wait(ctx, e.cq, e.cfg.Wait, func() bool {
		e.mu.Lock()
		e.progress()
		done := try()
		e.mu.Unlock()
		return done
	})
}

// progress records the completions, and ends the connection if its time has come.
func (e *Endpoint) progress() {
	if e.failure != nil {
		return
	}
	if err := e.drain(); err != nil {
		e.end(err, false)
	} else if e.peerGone != nil && e.sq.idle() {
		e.end(e.peerGone, false)
	}
}

// drain empties the CQ. Of the failures in it, it reports the first that is
// more than a flush.
func (e *Endpoint) drain() (err error) {
	var failed uverbs.Completion
	for n := len(e.polled); n == len(e.polled); {
		if n, err = e.cq.Poll(e.polled[:]); err != nil {
			return err
		}
		for i := range n {
			c := &e.polled[i]
			if c.ID&recvID == 0 {
				e.sq.complete(c)
			} else if c.Status == uverbs.StatusSuccess {
				e.rq.complete(c)
			}
			if c.Status != uverbs.StatusSuccess && (failed.Status == uverbs.StatusSuccess || failed.Status == uverbs.StatusFlushed && c.Status != uverbs.StatusFlushed) {
				failed = *c
			}
		}
	}
	switch {
	case failed.Status == uverbs.StatusSuccess:
		return nil
	// Silence and flushes are only the echo of a peer that is known to be gone.
	case e.peerGone != nil && (failed.Status == uverbs.StatusRetryExceeded || failed.Status == uverbs.StatusFlushed):
		return e.peerGone
	}
	return e.explain(&failed)
}

// report returns the failure, for a caller.
func (e *Endpoint) report() error {
	e.reported = true
	return e.failure
}

// sendBlocked tells whether nothing more may be posted. Its error is nil while
// the cause is still to be settled, and the caller should wait.
func (e *Endpoint) sendBlocked() (bool, error) {
	switch {
	case e.closing:
		return true, net.ErrClosed
	case e.failure != nil:
		return true, e.report()
	case e.peerGone == ErrPeerClosed:
		return true, ErrPeerClosed
	}
	return e.peerGone != nil, nil
}

// recvEnded returns why no more messages will come, or nil.
func (e *Endpoint) recvEnded() error {
	switch {
	case e.peerGone == ErrPeerClosed && (e.failure == nil || e.failure == ErrPeerClosed):
		return io.EOF
	case e.failure != nil:
		return e.report()
	}
	return nil
}
