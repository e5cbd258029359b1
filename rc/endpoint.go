package rc

import (
	"context"
	"io"
	"net"
	"slices"
	"sync"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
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
	safeWrite int // the most bytes that a write should have, if it can be split
	caps      *provider.Caps
	pd, ownPD *uverbs.PD
	cq        *uverbs.CQ
	qp        *uverbs.QP
	piece     piece
	pool      *pool   // of the PD that Prepare was given
	stream    *Conn   // nil unless it is from PrepareStream
	member    *member // nil unless it is in a Group

	// destroyed is closed when the QP is destroyed and OnEnd has returned.
	destroyed chan struct{}
	closeOnce sync.Once
	// registering is read-held while a Region or Grant is made. It comes before the lane.
	registering sync.RWMutex

	// The lock of q.Lane guards the rest, and a stream's state. Methods that are not
	// exported need it, unless they say otherwise. No kernel call that can sleep
	// runs under it.
	q queue.Pair[sendNote]

	// up is set while requests may be posted: from connected on, until the first
	// of closing, ended and disconnectErr.
	up, connected, closing, ended bool
	// failure is why the connection ended. It is set after ended if finding the
	// cause takes queries, and callers wait for it.
	failure  error
	reported bool // a caller has been given failure
	// disconnectErr is set when the connection manager reports a disconnect. It
	// becomes failure when the send queue drains, or after ackGrace.
	disconnectErr error
	// The last send and the number of receives that the device has given back,
	// with any status. Unlike q's counts, these go on after the end.
	sendsReturned, receivesReturned uint64
	freed                           bool           // the CQ and the buffers may be another endpoint's
	sendFailed                      bool           // a send has completed with an error
	failed                          *failedRequest // from recordFailure until settle
	// The last request of postUpkeep, and the caller's last one before it.
	upkeep struct{ last, after uint64 }

	sizes     sizeCheck
	cells     cells
	batch     []provider.Send // reused by Post
	sges      []provider.SGE  // of the joined buffers that are about to be posted
	buffers   []Buffer        // those of q.Receives, with UserReceives
	recvInto  bool            // the one receive that is posted is a RecvInto's
	streaming bool            // the hellos are through, and only the stream may post and receive
	timers    timers
	counters  counters
	signals   signals
	watcher   *watcher
	owned     map[*registration]bool // closed with the endpoint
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

// await returns once done has returned true, or with ctx's error. done runs with
// all completions recorded, and must return true when the QP is destroyed. line
// may be nil.
func (e *Endpoint) await(ctx context.Context, line *queue.Line, done func() bool) error {
	look := func() bool {
		e.progress()
		return done()
	}
	for {
		var err error
		if e.member != nil {
			err = e.member.await(ctx, line, look)
		} else {
			err = e.q.Await(ctx, line, look)
		}
		if err == nil || err == ctx.Err() {
			return err
		}
		// The device has failed, so the lane wakes nobody any more.
		e.end(err)
		e.q.Lane.Unlock()
		<-e.destroyed
		e.q.Lane.Lock()
	}
}

// progress records the completions, and acts on them.
func (e *Endpoint) progress() {
	if e.member != nil {
		e.member.g.progress()
		e.settle()
		return
	}
	if e.freed {
		return
	}
	for polled := e.q.Polled[:]; len(polled) == len(e.q.Polled); {
		n, err := e.q.Lane.Poll(polled)
		if err != nil {
			e.end(err)
			return
		}
		polled = polled[:n]
		for i := range polled {
			c := &polled[i]
			if c.ID != queue.ReceiveID {
				e.completeSend(c)
				continue
			}
			e.receivesReturned++
			switch {
			case e.ended:
			case c.Status != provider.StatusSuccess:
				e.recordFailure(c)
			default:
				e.q.Receives.Complete(c)
				e.counters.receivedBytes += uint64(c.Length)
			}
		}
	}
	if e.failed != nil || e.disconnectErr != nil || len(e.signals.tickets) > 0 {
		e.settle()
	}
}

func (e *Endpoint) completeSend(c *provider.Completion) {
	e.sendsReturned = c.ID
	switch {
	case e.ended:
	case c.Status != provider.StatusSuccess:
		e.recordFailure(c)
	default:
		// The unsignalled sends before it succeeded, or they would have had their own.
		e.q.Sends.Complete(c.ID)
	}
}

// settle ends the connection if a completion has failed, or if the peer has
// disconnected and nothing is in flight. It signals the tickets that are finished.
func (e *Endpoint) settle() {
	if failed := e.failed; failed != nil {
		e.failed = nil
		e.endAfter(failed)
	} else if e.disconnectErr != nil && e.q.Sends.Idle() {
		e.end(e.disconnectErr)
	}
	e.signalTickets()
}

// report returns the failure, for a caller.
func (e *Endpoint) report() error {
	e.reported = true
	return e.failure
}

// sendErr returns why nothing more can be posted. It is nil while the connection
// is up, and while the cause of its end is not known yet.
func (e *Endpoint) sendErr() error {
	switch {
	case e.closing:
		return net.ErrClosed
	case e.failure != nil:
		return e.report()
	case e.disconnectErr == ErrPeerClosed:
		return ErrPeerClosed
	}
	return nil
}

// recvErr returns why no more messages will come, or nil.
func (e *Endpoint) recvErr() error {
	switch {
	case e.disconnectErr == ErrPeerClosed && (!e.ended || e.failure == ErrPeerClosed):
		return io.EOF
	case e.failure != nil:
		return e.report()
	}
	return nil
}
