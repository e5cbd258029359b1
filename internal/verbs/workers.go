package verbs

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// The limits on kernel calls in progress, each of which holds an OS thread. A
// peer's first call may take any worker. Its further ones run only while fewer
// than half are busy, so that a few silent peers leave room for the others.
const (
	MaxWorkers        = 32
	maxWorkersForPeer = 4
)

// The kernel waits a second for a neighbour that does not answer. For slowFor after a call of
// slowCall, even a peer's first call runs only while fewer than half of the workers are busy.
const (
	slowCall = 900 * time.Millisecond
	slowFor  = time.Minute
	maxSlow  = 4096
)

// Peer is what a kernel call may wait for: the GID at the far end of its path.
type Peer = [16]byte

// Workers runs the process's kernel calls that can sleep for seconds: the move to
// RTR, the creation of an AH and the destruction of a QP. Peers take turns, and
// one peer's calls start in order. A worker ends when nothing is queued.
var Workers Pool

// Pool is a bounded set of workers. Its zero value is ready.
type Pool struct {
	mu      sync.Mutex
	running int
	peers   map[Peer]*peerCalls // those with a call queued or running
	slow    map[Peer]time.Time  // when a peer's last slow call ended
	// The peers that may start a call, oldest first: those with none running that are not slow, and the rest.
	idle, busy []*peerCalls
	// Every other turn is the newest idle peer's, so that it need not wait for a whole burst of silent ones.
	newestsTurn bool
}

type peerCalls struct {
	peer    Peer
	queued  []func()
	running int
	listed  bool // in idle or busy
}

// Go queues call, and returns at once, so a lane may be locked. The caller bounds
// how many it queues. A call must not wait for another.
func (w *Pool) Go(peer Peer, call func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	p := w.peers[peer]
	if p == nil {
		if w.peers == nil {
			w.peers = map[Peer]*peerCalls{}
		}
		p = &peerCalls{peer: peer}
		w.peers[peer] = p
	}
	p.queued = append(p.queued, call)
	w.list(p)
	if p, call := w.next(); p != nil {
		go w.work(p, call)
	}
}

// Do runs call on a worker and returns its error, or ctx's as soon as that ends.
// Then call either never starts, or is followed on the worker by undo, which may
// be nil, with call's error.
func (w *Pool) Do(ctx context.Context, peer Peer, call func() error, undo func(error)) error {
	return w.Await(ctx, peer, call, undo, func() {})
}

// Await is Do that ends with last on the worker, whether call has run or not.
func (w *Pool) Await(ctx context.Context, peer Peer, call func() error, undo func(error), last func()) error {
	var settled atomic.Bool // by the result or by ctx, whichever is first
	result := make(chan error, 1)
	w.Go(peer, func() {
		defer last()
		if settled.Load() {
			return
		}
		err := call()
		if !settled.Swap(true) {
			result <- err
		} else if undo != nil {
			undo(err)
		}
	})
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		if settled.Swap(true) {
			return <-result
		}
		return ctx.Err()
	}
}

// cleanUpTime is how long a call whose context has ended still waits for its
// objects to be freed. After it they are freed in the background.
const cleanUpTime = 50 * time.Millisecond

// AwaitCleanUp waits for done, but only briefly once ctx has ended.
func AwaitCleanUp(ctx context.Context, done <-chan struct{}) {
	select {
	case <-done:
	case <-ctx.Done():
		select {
		case <-done:
		case <-time.After(cleanUpTime):
		}
	}
}

// list puts p in line if it could start a call. It needs w.mu.
func (w *Pool) list(p *peerCalls) {
	if p.listed || len(p.queued) == 0 || p.running >= maxWorkersForPeer {
		return
	}
	p.listed = true
	if p.running == 0 && time.Since(w.slow[p.peer]) > slowFor {
		w.idle = append(w.idle, p)
	} else {
		w.busy = append(w.busy, p)
	}
}

// next takes a call that may start now, or returns nil. It needs w.mu.
func (w *Pool) next() (p *peerCalls, call func()) {
	switch {
	case len(w.idle) > 0 && w.running < MaxWorkers:
		if last := len(w.idle) - 1; w.newestsTurn {
			p, w.idle = w.idle[last], w.idle[:last]
		} else {
			p, w.idle = w.idle[0], w.idle[1:]
		}
		w.newestsTurn = !w.newestsTurn
	case len(w.busy) > 0 && w.running < MaxWorkers/2:
		p, w.busy = w.busy[0], w.busy[1:]
	default:
		return nil, nil
	}
	call, p.queued[0] = p.queued[0], nil
	p.queued, p.listed = p.queued[1:], false
	p.running++
	w.running++
	w.list(p)
	return p, call
}

// growStack gives a new goroutine the stack that a command needs, while that is empty.
// Doubling it on the way down would copy every frame, more than once.
//
//go:noinline
func growStack(touch bool) {
	if touch {
		var frame [10 << 10]byte
		keep(frame[:])
	}
}

//go:noinline
func keep([]byte) {}

func (w *Pool) work(p *peerCalls, call func()) {
	growStack(false)
	for p != nil {
		began := time.Now()
		call()
		w.mu.Lock()
		if time.Since(began) >= slowCall && p.peer != (Peer{}) {
			if w.slow == nil || len(w.slow) >= maxSlow {
				w.slow = map[Peer]time.Time{}
			}
			w.slow[p.peer] = time.Now()
		}
		w.running--
		p.running--
		if p.running == 0 && p.listed {
			w.busy = slices.DeleteFunc(w.busy, func(other *peerCalls) bool { return other == p })
			p.listed = false
		}
		w.list(p)
		if p.running == 0 && !p.listed {
			delete(w.peers, p.peer)
		}
		p, call = w.next()
		w.mu.Unlock()
	}
}
