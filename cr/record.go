package cr

import (
	"bytes"
	"fmt"
	"net/netip"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
)

// Record is one connection, from the start of its handshake until it is
// reaped. Whoever is handed one must end it with Destroy, Disconnect, Reject
// or Refuse. The poller itself destroys a record whose handshake fails, and
// later calls give the cause. All methods are safe for concurrent use.
type Record record.Record

func (r *Record) base() *record.Record { return (*record.Record)(r) }

// NewRecord returns a connected record that has no socket, addresses or peer
// message. It lets a UD peer that is known by its address, or through another
// connection manager, be counted and reaped like any other.
func (p *Poller) NewRecord() (*Record, error) {
	r := new(Record)
	if err := p.records.Add(r.base(), record.Connected, nil); err != nil {
		return nil, fmt.Errorf("cr: new record: %w", err)
	}
	return r, nil
}

// conn returns the record's TCP side. A record that has none gets an empty one.
func (r *Record) conn() *conn {
	if c, ok := r.base().Conn().(*conn); ok {
		return c
	}
	return &conn{Record: r.base(), socket: sys.NoSocket}
}

// Peer returns the request or the reply that the peer sent. Its PrivateData is
// a copy that belongs to the caller and outlives the record.
func (r *Record) Peer() Message {
	c := r.conn()
	c.mu.Lock()
	defer c.mu.Unlock()
	m := messageOf(c.peer.Message)
	m.PrivateData = bytes.Clone(m.PrivateData)
	return m
}

// LocalAddr returns this end of the TCP connection. An IPv4 address is never
// in mapped form, and a link-local IPv6 address has its zone.
func (r *Record) LocalAddr() netip.AddrPort { return r.conn().local }

// RemoteAddr returns the other end of the TCP connection, in the form that
// LocalAddr has. It is never taken from the peer's message.
func (r *Record) RemoteAddr() netip.AddrPort { return r.conn().remote }

// State returns the record's current state.
func (r *Record) State() State { return State(r.base().State()) }

// Err returns nil until the record is in StateDestroy, and then the cause: why
// the handshake failed, or an error that wraps net.ErrClosed if this side
// ended it. A peer's leaving after the handshake is told by OnDisconnect.
func (r *Record) Err() error { return r.describe(r.base().Err()) }

// describe adds the context to the cause that the record was marked with.
func (r *Record) describe(cause error) error {
	switch {
	case cause == nil:
		return nil
	case r.base().Established():
		return fmt.Errorf("cr: %w", cause)
	}
	return handshakeError(r.RemoteAddr(), cause)
}

// Attach has release run exactly once, when the record is reaped. It runs on
// the poller's goroutine with no lock held, and holds up every handshake while
// it does; it must not wait for the poller. Several attachments run last
// first. If the record is already marked, Attach fails and release never runs.
func (r *Record) Attach(release func()) error { return r.describe(r.base().Attach(release)) }

// OnDisconnect has f called when the peer of a connected RC record goes. err
// is nil if the peer disconnected cleanly. Otherwise (a crash, a reset, a
// keepalive timeout, stray bytes) it is an error that does not wrap io.EOF.
// The socket is closed by then, and the record stays until Destroy.
//
// f runs at most once, with no lock held: on the poller's goroutine, which it
// must not wait for, or before OnDisconnect returns if the peer has already
// gone. It is not called when this side ends the connection, though a call that
// is under way may end after Destroy returns and before Reaped is closed. A
// later f replaces one that has not run.
func (r *Record) OnDisconnect(f func(err error)) { r.base().OnDisconnect(f) }

// Disconnect tells a connected RC peer that this is a clean close, and
// destroys the record. On any other record it is the same as Destroy.
func (r *Record) Disconnect() {
	c := r.conn()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.State() == record.Connected && c.socket != sys.NoSocket {
		// Only this message can follow one that is not yet acknowledged, so
		// only here could Nagle's algorithm hold anything back.
		_ = c.socket.SetNoDelay()
		_ = c.sendLast([]byte(dcm.DisconnectWord)) // fails only if the peer is gone already
	}
	r.Destroy()
}

// Destroy marks the record StateDestroy and returns without waiting for the
// poller to reap it. It tells the peer nothing, so a connected one sees a
// crash. Destroy is idempotent.
func (r *Record) Destroy() { r.base().Mark(record.ErrDestroyed) }

// Reaped returns a channel that is closed when the socket is closed, the
// attachments have run and the poller has dropped the record.
func (r *Record) Reaped() <-chan struct{} { return r.base().Reaped() }
