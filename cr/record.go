package cr

import (
	"bytes"
	"container/list"
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// Record is one connection, from the start of its handshake until it is
// reaped. Whoever is handed one must end it with Destroy, Disconnect, Reject
// or Refuse. The poller itself destroys a record whose handshake fails, and
// later calls give the cause. All methods are safe for concurrent use.
type Record struct {
	p             *Poller
	id            uint64
	local, remote netip.AddrPort
	settled       chan struct{} // what Connect or Accept waits on
	reaped        chan struct{}

	// mu is held over every system call on fd, so that no call can meet a
	// descriptor that has been closed and reused.
	mu          sync.Mutex
	fd          int
	state       State // written under Poller.mu as well
	timer       timer
	in          []byte // received and not yet consumed
	request     []byte // a dialer's until it is sent, a listener's until it is answered
	dialed      QPType // what a dialer asked for
	peer        Message
	peerVersion uint16
	isSettled   bool
	established bool  // has been in StateConnected
	saidGoodbye bool  // a last message must survive the close
	err         error // why the record was marked
	attached    []func()

	disconnected  bool
	disconnectErr error
	onDisconnect  func(error)

	// Until Next returns it, a listener's record waits in one of that
	// listener's queues. Poller.mu guards these.
	listener *Listener
	queue    *list.List
	place    *list.Element
}

// NewRecord returns a connected record that has no socket, addresses or peer
// message. It lets a UD peer that is known by its address, or through another
// connection manager, be counted and reaped like any other.
func (p *Poller) NewRecord() (*Record, error) {
	r := &Record{fd: noSocket, established: true, isSettled: true}
	if err := p.adopt(r, StateConnected); err != nil {
		return nil, fmt.Errorf("cr: new record: %w", err)
	}
	return r, nil
}

// adopt enters a new record in the poller's tables. The record's socket is the
// poller's from here on, even if adopt fails.
func (p *Poller) adopt(r *Record, s State) error {
	r.p, r.reaped = p, make(chan struct{})
	if !r.isSettled {
		r.settled = make(chan struct{})
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed != nil {
		r.closeSocket()
		return p.closed
	}
	p.lastID++
	r.id = p.lastID
	p.records[r.id] = r
	r.enter(s)
	return nil
}

// setState needs r.mu.
func (r *Record) setState(s State) {
	r.p.mu.Lock()
	r.p.counts[r.state]--
	r.enter(s)
	r.p.mu.Unlock()
}

// enter keeps the counts, timers and queues in step with the state. It needs
// r.mu and Poller.mu.
func (r *Record) enter(s State) {
	p := r.p
	r.state = s
	p.counts[s]++
	switch s {
	case StateConnPending:
		p.startTimer(r, &p.handshakeTimers)
	case StateAccepting:
		p.startTimer(r, &p.requestTimers)
		r.joinQueue(&r.listener.silent)
	case StateAcceptingData:
		p.startTimer(r, &p.handshakeTimers)
		r.joinQueue(&r.listener.requests)
		r.listener.signal()
	case StateAccepted:
		if len(r.in) > 0 {
			p.buffered = append(p.buffered, r)
			p.wakeBy(atOnce)
		}
	case StateConnected, StateDisconnected:
		r.timer.stop()
	case StateDestroy:
		r.timer.stop()
		r.leaveListener()
		if !r.established {
			p.failed++
		}
		p.marked = append(p.marked, r)
		p.wakeBy(atOnce)
	}
}

// Peer returns the request or the reply that the peer sent. Its PrivateData is
// a copy that belongs to the caller and outlives the record.
func (r *Record) Peer() Message {
	r.mu.Lock()
	defer r.mu.Unlock()
	m := r.peer
	m.PrivateData = bytes.Clone(m.PrivateData)
	return m
}

// LocalAddr returns this end of the TCP connection. An IPv4 address is never
// in mapped form, and a link-local IPv6 address has its zone.
func (r *Record) LocalAddr() netip.AddrPort { return r.local }

// RemoteAddr returns the other end of the TCP connection, in the form that
// LocalAddr has. It is never taken from the peer's message.
func (r *Record) RemoteAddr() netip.AddrPort { return r.remote }

// State returns the record's current state.
func (r *Record) State() State {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.state
}

// Err returns nil until the record is in StateDestroy, and then the cause: why
// the handshake failed, or an error that wraps net.ErrClosed if this side
// ended it. A peer's leaving after the handshake is told by OnDisconnect.
func (r *Record) Err() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.failure()
}

// failure needs r.mu.
func (r *Record) failure() error {
	switch {
	case r.err == nil:
		return nil
	case r.established:
		return fmt.Errorf("cr: %w", r.err)
	}
	return handshakeError(r.remote, r.err)
}

func handshakeError(remote netip.AddrPort, cause error) error {
	return fmt.Errorf("cr: handshake with %v: %w", remote, cause)
}

// Attach has release run exactly once, when the record is reaped. It runs on
// the poller's goroutine with no lock held, and holds up every handshake while
// it does; it must not wait for the poller. Several attachments run last
// first. If the record is already marked, Attach fails and release never runs.
func (r *Record) Attach(release func()) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.err == nil && release != nil {
		r.attached = append(r.attached, release)
	}
	return r.failure()
}

// Destroy marks the record StateDestroy and returns without waiting for the
// poller to reap it. It tells the peer nothing, so a connected one sees a
// crash. Destroy is idempotent.
func (r *Record) Destroy() { r.destroy(errDestroyed) }

// Reaped returns a channel that is closed when the socket is closed, the
// attachments have run and the poller has dropped the record.
func (r *Record) Reaped() <-chan struct{} { return r.reaped }

func (r *Record) destroy(cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.mark(cause)
}

// mark is the only way into StateDestroy. The first cause stays. It needs r.mu.
func (r *Record) mark(cause error) {
	if r.state == StateDestroy {
		return
	}
	r.err = cause
	r.in, r.request = nil, nil
	r.setState(StateDestroy)
	r.settle()
}

// abort marks the record and returns the error for the caller. It needs r.mu.
func (r *Record) abort(cause error) error {
	r.mark(cause)
	return r.failure()
}

// settle wakes Connect or Accept. It needs r.mu.
func (r *Record) settle() {
	if !r.isSettled {
		r.isSettled = true
		close(r.settled)
	}
}

// await waits for the peer's next message. When ctx ends first, so does the
// handshake.
func (r *Record) await(ctx context.Context) {
	select {
	case <-r.settled:
	case <-ctx.Done():
		r.mu.Lock()
		defer r.mu.Unlock()
		if !r.isSettled {
			r.mark(fmt.Errorf("%s: %w", awaited[r.state], ctx.Err()))
		}
	}
}

// closeSocket also takes the socket out of the epoll set. It needs r.mu.
func (r *Record) closeSocket() {
	if r.fd == noSocket {
		return
	}
	if r.saidGoodbye {
		discardInput(r.fd)
	}
	_ = unix.Close(r.fd) // the descriptor is gone whatever close says
	r.fd = noSocket
}

// reap runs on the poller, once for each record.
func (r *Record) reap() {
	p := r.p
	r.mu.Lock()
	r.closeSocket()
	attached, established, cause := r.attached, r.established, r.err
	r.attached, r.onDisconnect = nil, nil
	r.mu.Unlock()

	for _, release := range slices.Backward(attached) {
		release()
	}
	if established {
		r.log(slog.LevelDebug, "record reaped", nil)
	} else {
		r.log(slog.LevelInfo, "handshake failed", cause)
	}

	p.mu.Lock()
	delete(p.records, r.id)
	p.counts[StateDestroy]--
	p.reaped++
	p.mu.Unlock()
	close(r.reaped)
}

func (r *Record) log(level slog.Level, msg string, err error) {
	ctx, logger := context.Background(), r.p.cfg.Logger
	if !logger.Enabled(ctx, level) {
		return
	}
	attrs := []slog.Attr{slog.Uint64("record", r.id)}
	if r.remote.IsValid() {
		attrs = append(attrs, slog.String("local", r.local.String()), slog.String("remote", r.remote.String()))
	}
	if err != nil {
		attrs = append(attrs, slog.Any("err", err))
	}
	logger.LogAttrs(ctx, level, msg, attrs...)
}
