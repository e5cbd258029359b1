package cr

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/abi/sockcall"
)

// retryInterval is how often a listener that can take no connection looks again.
const retryInterval = 50 * time.Millisecond

// Listener takes TCP connections and yields those that send a valid request.
// Its methods are safe for concurrent use.
type Listener struct {
	p       *Poller
	id      uint64
	fd      int
	addr    netip.AddrPort
	ready   chan struct{} // holds a token when requests may be waiting
	done    chan struct{}
	failing bool // the last accept failed; the poller's goroutine owns this

	// mu is held over an accept and over Close, so no record joins a closed
	// listener.
	mu     sync.Mutex
	closed bool // written under Poller.mu as well

	// Poller.mu guards these queues of *Record, which are oldest first.
	silent   list.List // in StateAccepting
	requests list.List // in StateAcceptingData, for Next
}

// Listen listens on addr. A zero IP address means every address, IPv6 and IPv4
// or IPv4 alone on a host without IPv6, and a zero port means any free one.
func (p *Poller) Listen(addr netip.AddrPort) (*Listener, error) {
	fd, bound, err := listenSocket(unmapped(addr), p.cfg.KeepAlive)
	if err == nil {
		l := &Listener{p: p, fd: fd, addr: bound, ready: make(chan struct{}, 1), done: make(chan struct{})}
		if err = p.addListener(l); err == nil {
			return l, nil
		}
		_ = unix.Close(fd)
	}
	if !addr.IsValid() {
		return nil, fmt.Errorf("cr: listen on :%d: %w", addr.Port(), err)
	}
	return nil, fmt.Errorf("cr: listen on %v: %w", addr, err)
}

func (p *Poller) addListener(l *Listener) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed != nil {
		return p.closed
	}
	p.lastID++
	l.id = p.lastID
	if err := p.watch(unix.EPOLL_CTL_ADD, l.fd, l.id, unix.EPOLLIN); err != nil {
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
	err := ctx.Err()
	for err == nil {
		if r := l.pop(); r != nil {
			return r, nil
		}
		select {
		case <-l.ready:
		case <-l.done:
			err = errListenerClosed
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return nil, fmt.Errorf("cr: wait for a request on %v: %w", l.addr, err)
}

func (l *Listener) pop() *Record {
	l.p.mu.Lock()
	defer l.p.mu.Unlock()
	if l.closed {
		return nil
	}
	r := oldest(&l.requests)
	if r != nil {
		r.leaveListener()
	}
	if l.requests.Len() > 0 {
		l.signal() // one token may have stood for several requests
	}
	return r
}

func (l *Listener) signal() {
	select {
	case l.ready <- struct{}{}:
	default:
	}
}

// Close frees the port and drops the connections that Next has not returned.
// Records that it has returned can still be answered. Close is idempotent.
func (l *Listener) Close() error {
	p := l.p
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil
	}
	var pending []*Record
	p.mu.Lock()
	l.closed = true
	delete(p.paused, l)
	for _, q := range []*list.List{&l.silent, &l.requests} {
		for e := q.Front(); e != nil; e = e.Next() {
			pending = append(pending, e.Value.(*Record))
		}
	}
	p.mu.Unlock()

	// A child between fork and exec shares the socket, and would keep the
	// port if it were only closed.
	_ = unix.Shutdown(l.fd, unix.SHUT_RDWR)
	err := unix.Close(l.fd)
	for _, r := range pending {
		r.destroy(errListenerClosed)
	}
	close(l.done)

	// Last, so that a Poller.Close that comes now still waits for the above.
	p.mu.Lock()
	delete(p.listeners, l.id)
	p.mu.Unlock()
	return os.NewSyscallError("close", err)
}

// socketReady runs on the poller when the backlog holds a connection.
func (l *Listener) socketReady() {
	l.p.mu.Lock()
	full := l.full()
	l.p.mu.Unlock()
	if full {
		l.makeRoom()
		return
	}
	err := l.accept()
	if err != nil && !l.failing {
		l.p.cfg.Logger.Warn("cannot accept connections for now", "local", l.addr.String(), "err", err)
	}
	l.failing = err != nil
	switch {
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE):
		l.makeRoom()
	case err != nil:
		l.pause()
	}
}

func (l *Listener) accept() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil
	}
	fd, sa, err := sockcall.Accept(l.fd, socketFlags)
	switch err {
	case nil:
	case unix.EAGAIN, unix.EINTR, unix.ECONNABORTED:
		return nil
	default:
		return os.NewSyscallError("accept4", err)
	}
	r := &Record{fd: fd, local: l.addr, remote: addrPortOf(fd, sa), listener: l}
	if l.addr.Addr().IsUnspecified() {
		if r.local, err = localAddr(fd); err != nil {
			_ = unix.Close(fd)
			return err
		}
	}
	if l.p.adopt(r, StateAccepting) != nil {
		return nil // the poller is closing
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := l.p.watch(unix.EPOLL_CTL_ADD, fd, r.id, unix.EPOLLIN); err != nil {
		r.mark(err)
	}
	r.socketReady() // the request mostly comes with the connection
	return nil
}

// makeRoom evicts the oldest silent connection, or pauses if none has had its
// grace yet. The backlog's event comes again, and finds the room.
func (l *Listener) makeRoom() {
	l.p.mu.Lock()
	r := oldest(&l.silent)
	l.p.mu.Unlock()
	if r == nil || !r.evict() {
		l.pause()
	}
}

// evict reports whether the record has left the silent queue.
func (r *Record) evict() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.socketReady() // its request may have arrived just now
	if r.state != StateAccepting {
		return true
	}
	// Time in the backlog counts, so a crowd of silent clients uses up its
	// grace all at once and not one queueful after another.
	held := r.timer.queue.limit - time.Until(r.timer.deadline)
	if held < grace && quietFor(r.fd) < grace {
		return false
	}
	r.mark(errEvicted)
	return true
}

// pause stops the events of a backlog that cannot be served, which would
// otherwise spin the poller. They resume when a record leaves the listener, or
// after retryInterval.
func (l *Listener) pause() {
	p := l.p
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.closed || !l.failing && !l.full() {
		return
	}
	if len(p.paused) == 0 {
		p.resumeAt = time.Now().Add(retryInterval)
		p.wakeBy(p.resumeAt)
	}
	p.paused[l] = struct{}{}
	l.setEvents(0)
}

// full needs Poller.mu, as does all below.
func (l *Listener) full() bool {
	return l.silent.Len()+l.requests.Len() >= l.p.cfg.MaxPending
}

func (l *Listener) resume() {
	if _, paused := l.p.paused[l]; paused {
		delete(l.p.paused, l)
		l.setEvents(unix.EPOLLIN)
	}
}

func (l *Listener) setEvents(events uint32) {
	// Changing the events of a descriptor that is in the set cannot fail.
	_ = l.p.watch(unix.EPOLL_CTL_MOD, l.fd, l.id, events)
}

func (p *Poller) resumeListeners(now time.Time) {
	if len(p.paused) > 0 && p.resumeAt.After(now) {
		p.wakeBy(p.resumeAt)
		return
	}
	for l := range p.paused {
		l.resume()
	}
}

func oldest(q *list.List) *Record {
	if e := q.Front(); e != nil {
		return e.Value.(*Record)
	}
	return nil
}

func (r *Record) joinQueue(q *list.List) {
	if r.queue != nil {
		r.queue.Remove(r.place)
	}
	r.queue, r.place = q, q.PushBack(r)
}

func (r *Record) leaveListener() {
	if r.listener == nil {
		return
	}
	r.queue.Remove(r.place)
	r.listener.resume()
	r.listener, r.queue, r.place = nil, nil, nil
}
