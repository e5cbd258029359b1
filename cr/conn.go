package cr

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
)

// grace is how long a peer may take over bytes that are due at once: its request
// when the listener is full, or the rest of the disconnect word.
const grace = time.Second

// conn is a record's TCP socket and the state of the exchange on it.
type conn struct {
	*record.Record
	p             *Poller
	listener      *Listener // nil for a dialer
	local, remote netip.AddrPort
	accepted      time.Time

	// mu is held over every system call on the socket, so that no call can meet a
	// descriptor that has been closed and reused. Methods of conn need it, unless
	// they take it.
	mu          sync.Mutex
	socket      sys.Socket
	in          []byte // received and not yet consumed
	request     []byte // a dialer's until it is sent, a listener's until it is answered
	dialed      dcm.QPType
	peer        dcm.Frame
	sentRequest bool
	heartbeats  bool // our message has announced them, and once connected the peer's too
	sentLast    bool // a last message must survive the close
}

// add enters c in the poller's table. It takes the socket over, even if it fails.
func (p *Poller) add(c *conn, s record.State) error {
	c.p, c.Record = p, new(record.Record)
	err := p.records.Add(c.Record, s, c)
	if err != nil {
		c.socket.Close()
	}
	return err
}

func (c *conn) public() *Record      { return (*Record)(c.Record) }
func (c *conn) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(c.local) }
func (c *conn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.remote) }

// Retire closes the socket, which may make room at the listener.
func (c *conn) Retire() {
	c.locked(c.closeSocket)
	if c.listener != nil {
		c.listener.resume()
	}
}

func (c *conn) locked(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}

// limit fails the handshake unless it reaches s within d.
func (c *conn) limit(s record.State, d time.Duration) {
	c.After(d, func() { c.locked(func() { c.Expire(s, d) }) })
}

// closeSocket also takes the socket out of the epoll set.
func (c *conn) closeSocket() {
	if c.socket == sys.NoSocket {
		return
	}
	// Closing with unread input sends a reset, and abandons what the peer has not
	// yet acknowledged. A peer that keeps sending must not hold the poller.
	for i := 0; c.sentLast && i < 1024; i++ {
		if n, _ := c.socket.Read(c.p.buffer[:]); n < len(c.p.buffer) {
			break
		}
	}
	c.socket.Close()
	c.socket, c.in, c.request = sys.NoSocket, nil, nil
}

// receive ignores which events epoll gave: read returns the bytes that came before
// a reset first, and those tell a clean close from a crash. It runs on the poller.
func (c *conn) receive() {
	switch state := c.State(); {
	case c.socket == sys.NoSocket || state == record.Destroy:
		return
	case state == record.ConnPending:
		c.sendRequest(c.p.epoll.Change)
		return
	}
	n, err := c.socket.Read(c.p.buffer[:])
	switch {
	case n > 0:
		c.in = append(c.in, c.p.buffer[:n]...)
		c.consume()
	case err != sys.EAGAIN && err != sys.EINTR:
		c.lost(err)
	}
}

// consume acts on every whole message that the record's state can use.
func (c *conn) consume() {
	for len(c.in) > 0 {
		before := c.State()
		var err error
		switch before {
		case record.RepPending:
			err = c.takeReply()
		case record.RTUPending:
			err = record.ErrPeerLeft // any byte is a disconnect
		case record.Accepting:
			err = c.takeRequest()
		case record.AcceptingData:
			err = c.checkEarlyInput()
		case record.Accepted:
			err = c.takeConfirmation()
		case record.Connected:
			c.takeDisconnect()
		}
		if err != nil {
			c.Mark(err)
		}
		if c.State() == before {
			return
		}
	}
	c.in = nil
}

// take removes the next message from the input. Its Size is zero until all of it
// is there.
func (c *conn) take(want ...dcm.Op) (dcm.Frame, error) {
	f, err := dcm.DecodeFrame(c.in, want...)
	if err != nil {
		return f, protocolErrorf("%w", err)
	}
	c.in = c.in[f.Size:]
	return f, nil
}

// lost handles the end of the TCP connection. errno is nil for end of file.
func (c *conn) lost(errno error) {
	state, cause := c.State(), record.ErrPeerLeft
	switch {
	case state == record.Connected:
		cause = errPeerCrashed
	case state == record.Accepting && len(c.in) == 0:
		c.Mark(record.ErrHealthCheck)
		return
	case errno != nil && errno != sys.ECONNRESET && errno != sys.EPIPE:
		c.Mark(errno)
		return
	case state <= record.RepPending:
		cause = ErrNoReply
	}
	if errno != nil {
		cause = fmt.Errorf("%w: %w", cause, errno)
	}
	if state == record.Connected {
		c.peerGone(cause)
	} else {
		c.Mark(cause)
	}
}

// send sends a step of the handshake in one write, as uDAPL needs. All that a
// record ever sends fits the smallest socket buffer.
func (c *conn) send(b []byte) error {
	if err := c.socket.Send(b); err != nil {
		c.lost(err)
	}
	return c.public().Err()
}

func (c *conn) sendLast(b []byte) error {
	c.sentLast = true
	return c.socket.Send(b)
}

// expect returns the error for a call that the record's state does not allow.
func (c *conn) expect(want record.State, call string) error {
	if s := c.State(); s != want && s != record.Destroy {
		return fmt.Errorf("cr: %s needs a record in state %v, and this one is in %v", call, want, s)
	}
	return c.public().Err()
}

// abort marks the record and returns the error for the caller.
func (c *conn) abort(cause error) error {
	c.Mark(cause)
	return c.public().Err()
}

// establish completes the handshake. UD has no use for the socket after it.
func (c *conn) establish() {
	if c.peer.Type == dcm.UD {
		c.closeSocket()
	}
	c.Advance(record.Connected)
	c.heartbeats = c.heartbeats && c.peer.Heartbeats && c.peer.Type == dcm.RC
	if c.heartbeats && c.p.cfg.KeepAlive > 0 {
		c.After(c.heartbeatInterval(), c.firstHeartbeat)
	}
}

func (c *conn) takeDisconnect() {
	if c.heartbeats {
		c.in = bytes.TrimLeft(c.in, dcm.Heartbeat)
	}
	switch in := string(c.in); {
	case in == "":
		c.in = nil
	case strings.HasPrefix(in, dcm.DisconnectWord):
		_ = c.sendLast([]byte(dcm.DisconnectWord))
		c.peerGone(nil)
	case strings.HasPrefix(dcm.DisconnectWord, in):
		c.After(grace, func() { c.locked(c.strayBytes) })
	default:
		c.strayBytes()
	}
}

// strayBytes follows uDAPL, which takes any byte for a disconnect and answers.
func (c *conn) strayBytes() {
	if c.State() == record.Connected {
		_ = c.sendLast([]byte(dcm.DisconnectWord))
		c.peerGone(protocolErrorf("bytes %x on a connected socket", c.in[:min(len(c.in), 16)]))
	}
}

func (c *conn) peerGone(cause error) {
	if cause != nil {
		cause = fmt.Errorf("cr: connection with %v: %w", c.remote, cause)
	}
	c.closeSocket()
	c.Disconnect(cause)
}
