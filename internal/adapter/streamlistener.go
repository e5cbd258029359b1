package adapter

import (
	"container/list"
	"context"
	"io"
	"net"
	"sync"
	"time"

	"github.com/purerdma/purerdma/rc"
)

const (
	// streamBacklog caps the streams that are starting or wait for Accept.
	streamBacklog = 128
	// At the cap, a start that has taken this long makes room.
	stalledAfter = 5 * time.Second
)

// Request is what a stream listener needs of a manager's request.
type Request interface {
	IsUD() bool
	RemoteAddr() net.Addr
	AcceptPrepared(ctx context.Context, p *rc.Prepared, privateData []byte) (*rc.Endpoint, error)
	Reject(privateData []byte) error
}

// Listener is what a stream listener needs of a manager's listener.
type Listener[R Request] interface {
	Next(context.Context) (R, error)
	Addr() net.Addr
	Close() error
}

// streamListener starts each stream on a goroutine of its own, so that no
// client can hold up another. Only its closing fails Accept.
type streamListener[R Request] struct {
	base  *Base
	inner Listener[R]
	cfg   rc.StreamConfig
	child *Child

	ctx       context.Context
	stop      context.CancelFunc
	workers   sync.WaitGroup
	closeOnce sync.Once

	places chan struct{} // one for each stream in the backlog
	ready  chan *rc.Conn

	mu       sync.Mutex
	starting list.List // of start, the oldest first
}

type start struct {
	since  time.Time
	cancel context.CancelFunc
}

// ListenStream serves streams from the listener that listen makes.
func ListenStream[R Request](b *Base, cfg *rc.StreamConfig, listen func() (Listener[R], error)) (net.Listener, error) {
	return Do(context.Background(), b, func(context.Context) (net.Listener, error) {
		// Accept cannot report a bad configuration or memlock limit, so try one now.
		p, err := rc.PrepareStream(b.PD, b.Port, cfg)
		if err != nil {
			return nil, err
		}
		if err := p.Close(); err != nil {
			return nil, err
		}
		inner, err := listen()
		if err != nil {
			return nil, err
		}
		l := &streamListener[R]{
			base: b, inner: inner, child: b.NewChild(),
			places: make(chan struct{}, streamBacklog), ready: make(chan *rc.Conn, streamBacklog),
		}
		if cfg != nil {
			l.cfg = *cfg
		}
		l.ctx, l.stop = context.WithCancel(b.closing)
		l.child.Own(l)
		l.workers.Go(l.serve)
		return l, nil
	})
}

func (l *streamListener[R]) serve() {
	defer l.stop()
	for {
		req, err := l.inner.Next(l.ctx)
		if err != nil {
			return // it fails only when it is closed
		}
		switch {
		case req.IsUD():
			_ = req.Reject([]byte("this port serves streams"))
		case l.takePlace():
			ctx, cancel := context.WithCancel(l.ctx)
			l.mu.Lock()
			entry := l.starting.PushBack(start{time.Now(), cancel})
			l.mu.Unlock()
			l.workers.Go(func() { l.handle(ctx, req, entry) })
		default:
			_ = req.Reject([]byte("the listener is closed"))
		}
	}
}

func (l *streamListener[R]) takePlace() bool {
	for {
		select {
		case l.places <- struct{}{}:
			return true
		default:
		}
		l.mu.Lock()
		if oldest := l.starting.Front(); oldest != nil && time.Since(oldest.Value.(start).since) > stalledAfter {
			oldest.Value.(start).cancel()
		}
		l.mu.Unlock()
		select {
		case l.places <- struct{}{}:
			return true
		case <-l.ctx.Done():
			return false
		case <-time.After(stalledAfter / 10):
		}
	}
}

func (l *streamListener[R]) handle(ctx context.Context, req R, entry *list.Element) {
	conn, err := Do(ctx, l.base, func(ctx context.Context) (*rc.Conn, error) {
		p, err := rc.PrepareStream(l.base.PD, l.base.Port, &l.cfg)
		if err != nil {
			l.base.Log.Warn("no endpoint for a stream", "err", err)
			return nil, err
		}
		ep, err := req.AcceptPrepared(ctx, p, nil)
		if err != nil {
			return nil, err
		}
		return rc.StreamServer(ctx, ep)
	})
	l.mu.Lock()
	l.starting.Remove(entry).(start).cancel()
	l.mu.Unlock()
	if err != nil {
		_ = req.Reject([]byte("the listener could not make an endpoint")) // unless it was answered
		l.base.Log.Info("stream not started", "peer", req.RemoteAddr(), "err", err)
		<-l.places
		return
	}
	l.ready <- conn
}

// Accept returns the next stream that has started.
func (l *streamListener[R]) Accept() (net.Conn, error) {
	if l.ctx.Err() == nil {
		select {
		case conn := <-l.ready:
			<-l.places
			return conn, nil
		case <-l.ctx.Done():
		}
	}
	return nil, &net.OpError{Op: "accept", Net: "rdma", Addr: l.Addr(), Err: net.ErrClosed}
}

// Addr returns the address that the manager listens on.
func (l *streamListener[R]) Addr() net.Addr { return l.inner.Addr() }

// Close stops listening, and closes the streams that Accept has not returned.
func (l *streamListener[R]) Close() (err error) {
	l.closeOnce.Do(func() {
		l.stop()
		err = l.inner.Close()
		l.workers.Wait()
		_ = closeAll(l.unaccepted()) // nobody has written to them
		l.child.Disown()
	})
	return err
}

// unaccepted empties the backlog, which a late Accept may be taking from too.
func (l *streamListener[R]) unaccepted() (conns []io.Closer) {
	for {
		select {
		case conn := <-l.ready:
			conns = append(conns, conn)
		default:
			return conns
		}
	}
}
