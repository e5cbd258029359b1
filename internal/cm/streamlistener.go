package cm

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/rc"
)

// admissionInterval is how often requests that wait are looked at again.
const admissionInterval = 20 * time.Millisecond

var (
	errStalled = errors.New("the dialer stalled, and its place was needed")
	errShed    = errors.New("too many requests wait behind dialers that have stalled")
)

// streamListener starts each stream on a goroutine of its own, so that no
// client can hold up another. Only its closing fails Accept.
type streamListener struct {
	Binding
	adapter *adapter
	prepare preparer
	ready   chan *rc.Conn

	ctx       context.Context
	stop      context.CancelFunc
	workers   sync.WaitGroup
	closeOnce sync.Once

	mu    sync.Mutex
	queue admission
	timer *time.Timer // runs update
}

func (a *adapter) ListenStream(address string, cfg *rc.StreamConfig) (net.Listener, error) {
	l, err := a.listenStream(cfg, func(ctx context.Context) (Binding, error) { return a.transport.Listen(ctx, address) })
	if err != nil {
		return nil, netError("listen", a.manager.describe(err, "listen on ", address))
	}
	return l, nil
}

func (a *adapter) listenStream(cfg *rc.StreamConfig, bind func(context.Context) (Binding, error)) (*streamListener, error) {
	return run(context.Background(), a, func(ctx context.Context) (*streamListener, error) {
		l := &streamListener{adapter: a, prepare: preparing(a, (*adapter).prepareStream, cfg), ready: make(chan *rc.Conn, streamBacklog)}
		// Accept cannot report a bad configuration or memlock limit, so try one now.
		p, err := l.prepare(ctx)
		if err == nil {
			err = p.Close()
		}
		if err == nil {
			l.Binding, err = bind(ctx)
		}
		if err != nil {
			return nil, err
		}
		l.ctx, l.stop = context.WithCancel(a.closing)
		l.timer = time.AfterFunc(time.Hour, func() { l.update(func() {}) })
		l.workers.Go(l.receive)
		a.own(l)
		return l, nil
	})
}

// receive moves requests from the transport to the queue, while that has room.
func (l *streamListener) receive() {
	defer l.stop()
	for l.awaitRoom() {
		h, err := l.Next(l.ctx)
		if err != nil {
			return // it fails only when it is closed
		}
		s := &start{request: &request{Ref: l.adapter.Ref, adapter: l.adapter, h: h}, arrived: time.Now()}
		if h.IsUD() {
			_ = s.request.Reject([]byte("this port serves streams"))
			continue
		}
		if addr, ok := h.RemoteAddr().(interface{ AddrPort() netip.AddrPort }); ok {
			s.host = addr.AddrPort().Addr()
		}
		l.update(func() { l.queue.pending = append(l.queue.pending, s) })
	}
}

func (l *streamListener) awaitRoom() bool {
	for l.ctx.Err() == nil {
		l.mu.Lock()
		full := len(l.queue.pending) >= l.adapter.host.Config.MaxPending
		var shed *start
		if full {
			shed = l.queue.shed(time.Now())
		}
		l.mu.Unlock()
		switch {
		case !full:
			return true
		case shed != nil:
			shed.request.h.Fail(errShed)
		default:
			time.Sleep(admissionInterval)
		}
	}
	return false
}

// update runs change under l.mu, and then starts the requests that may start.
func (l *streamListener) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	for l.ctx.Err() == nil {
		s, evict := l.queue.next(time.Now(), len(l.ready))
		if evict != nil {
			evict.cancel(errStalled)
			evict.cancel = nil
		}
		if s == nil {
			break
		}
		if s.request.h.Record().Err() != nil { // its dialer has left
			l.queue.preparing--
			l.queue.end(s)
			continue
		}
		ctx, cancel := context.WithCancelCause(l.ctx)
		s.cancel = cancel
		l.workers.Go(func() {
			defer cancel(nil)
			l.start(ctx, s)
		})
	}
	if len(l.queue.pending) > 0 && len(l.queue.starting) > 0 && l.ctx.Err() == nil {
		l.timer.Reset(admissionInterval)
	}
}

func (l *streamListener) start(ctx context.Context, s *start) {
	a, retried := l.adapter, false
	p, err := run(ctx, a, l.prepare)
	l.update(func() {
		l.queue.preparing--
		retried = err != nil && l.queue.retry(s)
	})
	if retried {
		return
	}
	var conn *rc.Conn
	if err == nil {
		conn, err = l.accept(ctx, s.request, p)
	} else if ctx.Err() == nil {
		a.host.Log.Warn("no endpoint for a stream", "err", err)
		_ = s.request.Reject([]byte("the listener could not make an endpoint"))
	}
	if err != nil {
		if context.Cause(ctx) == errStalled {
			err = errStalled
		}
		s.request.h.Fail(err)
	}
	l.update(func() {
		l.queue.end(s)
		if err == nil {
			l.queue.progress = time.Now()
			l.ready <- conn
		}
	})
}

func (l *streamListener) accept(ctx context.Context, r *request, p *rc.Prepared) (*rc.Conn, error) {
	ep, err := r.AcceptPrepared(ctx, p, nil)
	if err != nil {
		return nil, err
	}
	return rc.StreamServer(ctx, ep)
}

// Accept returns the next stream that has started.
func (l *streamListener) Accept() (net.Conn, error) {
	if l.ctx.Err() == nil {
		select {
		case conn := <-l.ready:
			l.update(func() {})
			return conn, nil
		case <-l.ctx.Done():
		}
	}
	return nil, &net.OpError{Op: "accept", Net: "rdma", Addr: l.Addr(), Err: net.ErrClosed}
}

// Close stops listening, and closes the streams that Accept has not returned.
func (l *streamListener) Close() (err error) {
	l.closeOnce.Do(func() {
		l.update(l.stop) // under l.mu, so that no worker starts afterwards
		err = l.adapter.manager.describe(l.Binding.Close(), "close a listener")
		l.workers.Wait()
		l.timer.Stop()
		for _, s := range l.queue.pending {
			s.request.h.Fail(record.ErrListenerClosed)
		}
		_ = closeAll(l.unaccepted()) // nobody has written to them
		l.adapter.disown(l)
	})
	return err
}

// unaccepted empties the backlog, which a late Accept may be taking from too.
func (l *streamListener) unaccepted() (conns []*rc.Conn) {
	for {
		select {
		case conn := <-l.ready:
			conns = append(conns, conn)
		default:
			return conns
		}
	}
}
