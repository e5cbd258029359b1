package cr

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
)

// retryInterval is how often a listener that can take no connection looks again.
const retryInterval = 50 * time.Millisecond

// Listener takes TCP connections and yields those that send a valid request.
// Its methods are safe for concurrent use.
type Listener struct {
	p        *Poller
	id       uint64
	socket   sys.Socket
	addr     netip.AddrPort
	silent   *record.Queue[*conn] // in StateAccepting
	requests *record.Queue[*conn] // in StateAcceptingData, for Next
	failing  bool                 // the last accept failed; the poller's goroutine owns this

	// mu is held over every system call on the socket.
	mu     sync.Mutex
	closed bool
	paused *time.Timer // nil while epoll reports the backlog
}

// Listen listens on addr. A zero IP address means every address, IPv6 and IPv4
// or IPv4 alone on a host without IPv6, and a zero port means any free one.
func (p *Poller) Listen(addr netip.AddrPort) (*Listener, error) {
	l := &Listener{p: p, silent: record.NewQueue[*conn](p.records), requests: record.NewQueue[*conn](p.records)}
	err := l.start(unmapped(addr))
	switch {
	case err == nil:
		return l, nil
	case !addr.IsValid():
		return nil, fmt.Errorf("cr: listen on :%d: %w", addr.Port(), err)
	}
	return nil, fmt.Errorf("cr: listen on %v: %w", addr, err)
}

func (l *Listener) start(addr netip.AddrPort) (err error) {
	p := l.p
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.records.Err(); err != nil {
		return err
	}
	if l.socket, l.addr, err = sys.ListenTCP(addr, p.cfg.KeepAlive); err != nil {
		return err
	}
	p.lastListener++
	l.id = p.lastListener
	if err := p.epoll.Add(l.socket, l.id, sys.Readable); err != nil {
		l.socket.Close()
		return err
	}
	p.listeners[l.id] = l
	return nil
}

// Addr returns the address that the listener is bound to.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Next waits for the oldest valid request whose dialer is still there. The
// caller owns the record, and must answer it within Config.HandshakeTimeout of
// the request's arrival. An error wraps ctx.Err() or net.ErrClosed.
func (l *Listener) Next(ctx context.Context) (*Record, error) {
	c, err := l.requests.Next(ctx)
	if err != nil {
		return nil, fmt.Errorf("cr: wait for a request on %v: %w", l.addr, err)
	}
	l.resume()
	return c.public(), nil
}

// Close frees the port and drops the connections that Next has not returned.
// Records that it has returned can still be answered. Close is idempotent.
func (l *Listener) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil
	}
	l.closed = true
	// A child between fork and exec shares the socket, and would keep the
	// port if it were only closed.
	l.socket.Shutdown()
	l.socket.Close()
	for _, c := range append(l.silent.Close(record.ErrListenerClosed), l.requests.Close(record.ErrListenerClosed)...) {
		c.Mark(record.ErrListenerClosed)
	}
	// Last, so that a Poller.Close that comes now still waits for the above.
	l.p.mu.Lock()
	defer l.p.mu.Unlock()
	delete(l.p.listeners, l.id)
	return nil
}

func (l *Listener) full() bool { return l.silent.Len()+l.requests.Len() >= l.p.cfg.MaxPending }

// serveBacklog runs on the poller when the backlog holds a connection.
func (l *Listener) serveBacklog() {
	if l.full() {
		l.makeRoom()
		return
	}
	err := l.accept()
	if err != nil && !l.failing {
		l.p.cfg.Logger.Warn("cannot accept connections for now", "local", l.addr.String(), "err", err)
	}
	l.failing = err != nil
	switch {
	case errors.Is(err, sys.EMFILE), errors.Is(err, sys.ENFILE):
		l.makeRoom()
	case err != nil:
		l.pause()
	}
}

func (l *Listener) accept() (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil
	}
	c := &conn{listener: l, local: l.addr, accepted: time.Now()}
	switch c.socket, c.remote, err = l.socket.Accept(); err {
	case nil:
	case sys.EAGAIN, sys.EINTR, sys.ECONNABORTED:
		return nil
	default:
		return os.NewSyscallError("accept4", err)
	}
	if l.addr.Addr().IsUnspecified() {
		if c.local, err = c.socket.LocalAddr(); err != nil {
			c.socket.Close()
			return err
		}
	}
	if l.p.add(c, record.Accepting) != nil {
		return nil // the poller is closing
	}
	if err := errors.Join(l.silent.Push(c.Record), l.p.epoll.Add(c.socket, c.ID(), sys.Readable)); err != nil {
		c.Mark(err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receive() // the request mostly comes with the connection
	if c.State() == record.Accepting {
		c.limit(record.AcceptingData, l.p.cfg.HandshakeTimeout/2)
	}
	return nil
}

// makeRoom evicts the oldest silent connection, or pauses if none has had its
// grace yet. The backlog's event comes again, and finds the room.
func (l *Listener) makeRoom() {
	if c, found := l.silent.Oldest(); !found || !c.evict() {
		l.pause()
	}
}

// evict takes c.mu, and reports whether the record has left the silent queue.
func (c *conn) evict() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receive() // its request may have arrived just now
	if c.State() != record.Accepting {
		return true
	}
	// Time in the backlog counts, so a crowd of silent clients uses up its
	// grace all at once and not one queueful after another.
	if time.Since(c.accepted) < grace && c.socket.QuietFor() < grace {
		return false
	}
	c.Mark(errEvicted)
	return true
}

// pause stops the events of a backlog that cannot be served, which would
// otherwise spin the poller. They resume when a record leaves the listener, or
// after retryInterval.
func (l *Listener) pause() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed && l.paused == nil && (l.failing || l.full()) {
		l.paused = time.AfterFunc(retryInterval, l.resume)
		_ = l.p.epoll.Change(l.socket, l.id, sys.Nothing) // cannot fail for a socket in the set
	}
}

func (l *Listener) resume() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed && l.paused != nil {
		l.paused.Stop()
		l.paused = nil
		_ = l.p.epoll.Change(l.socket, l.id, sys.Readable)
	}
}
