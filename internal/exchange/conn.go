package exchange

import (
	"bytes"
	"errors"
	"math"
	"time"

	"github.com/purerdma/purerdma/internal/dcm"
)

// Event is what the peer, or the time, has done to a Conn.
type Event uint8

// After any event but the first two the Conn needs no further call.
const (
	Replied        Event = 1 + iota // the dialer has the reply, and must Confirm or Abort
	Established                     // the listener has the dialer's confirmation
	Rejected                        // by the listener's application
	Refused                         // by the listener's manager, which had taken the request
	NoListener                      // nothing listens on the port
	Displaced                       // another peer's request needed the place in the queue
	ListenerClosed                  // before Take had returned the request
	TimedOut                        // the handshake, or the wait for a DREP
	PeerLeft                        // during the handshake
	PeerClosed                      // an RC connection, in good order
	PeerAborted                     // an RC connection
	Acknowledged                    // the peer has answered a DREQ
)

// Owner hears of a Conn's events. Notify must not call the machine.
type Owner interface{ Notify(Event) }

type state uint8

const (
	requesting state = iota // dialer: repeats the request
	replied                 // dialer: has the reply
	queued                  // listener: waits for Take
	taken                   // listener: waits for the application's answer
	replying                // listener: repeats the reply
	connected               // RC only
	closing                 // repeats the DREQ
	ended                   // is in no table
)

// ErrNoPort means that one peer has as many of our dialers as there are ports.
var ErrNoPort = errors.New("all 65535 ports are in use for connections to this peer")

// Conn is one handshake, and then the RC connection that it made.
type Conn struct {
	m        *Machine
	owner    Owner
	route    Route
	listener *Listener // nil for a dialer
	state    state

	// ours is the last message sent, and theirs the peer's request or answer.
	ours, theirs dcm.Datagram

	deadline time.Time
	due      time.Time // zero unless it is in m.timers
	timer    int       // its place there
	waits    int       // the intervals that have passed since the first send
	hurried  bool
}

// Route returns the way to the peer.
func (c *Conn) Route() Route { return c.route }

// Owner returns what was given to Dial, or returned by Env.Admit.
func (c *Conn) Owner() Owner { return c.owner }

// Listener returns the listener that the request came to, or nil for a dialer.
func (c *Conn) Listener() *Listener { return c.listener }

// Local returns this side as the peer is told of it.
func (c *Conn) Local() dcm.End { return c.ours.From }

// Told returns the peer's request, reply or rejection. It never changes once it is there.
func (c *Conn) Told() *dcm.Datagram { return &c.theirs }

// Dial sends a request for offer's queue pair to a port of the peer. to has that
// port, and the GID and LID that the peer is known by. The handshake times out at deadline.
func (m *Machine) Dial(route Route, to dcm.End, offer dcm.Message, deadline time.Time, owner Owner) (*Conn, error) {
	c, err := m.newDialer(route, owner)
	if err != nil {
		return nil, err
	}
	c.ours.To = dcm.End{
		HandshakeQPN: route.Peer.QPN, Port: to.Port, Family: dcm.FamilyIPv6, LID: to.LID, GID: to.GID, Type: dcm.UD,
	}
	c.ours.From.LID = offer.LID
	c.describe(offer)
	c.start(requesting, dcm.OpRequest, deadline)
	return c, nil
}

// Ping finds out whether a handshake QP of this package is still there, by a DREQ
// for no connection. The owner hears Acknowledged or TimedOut.
func (m *Machine) Ping(route Route, deadline time.Time, owner Owner) error {
	c, err := m.newDialer(route, owner)
	if err == nil {
		c.ours.To.HandshakeQPN, c.hurried = route.Peer.QPN, true
		m.stats.Closing++
		c.start(closing, dcm.OpDisconnect, deadline)
	}
	return err
}

func (m *Machine) newDialer(route Route, owner Owner) (*Conn, error) {
	for range math.MaxUint16 {
		id := m.newID()
		if key := (dialerPort{route.Peer, id & math.MaxUint16}); m.byPort[key] == nil {
			c := &Conn{m: m, owner: owner, route: route}
			c.ours.From = dcm.End{HandshakeQPN: m.cfg.QPN, Port: key.port, ID: id}
			m.byID[id], m.byPort[key] = c, c
			return c, nil
		}
	}
	return nil, ErrNoPort
}

func (c *Conn) describe(offer dcm.Message) {
	d := &c.ours
	d.From.QPN, d.From.GID, d.From.Type = offer.QPN, offer.GID, offer.Type
	d.MTU, d.ReadDepth, d.NeedsGRH, d.PrivateData = offer.MTU, offer.ReadDepth, offer.NeedsGRH, bytes.Clone(offer.PrivateData)
}

// Confirm tells the listener that the dialer's queue pair is ready. It reports
// false if the handshake has ended.
func (c *Conn) Confirm() bool {
	if c.state != replied {
		return false
	}
	c.send(dcm.OpReady)
	c.establish()
	return true
}

// Accept replies to a request that Take has returned. The offer's LID is not
// used: uDAPL matches a reply by the LID that it sent the request to. Accept
// reports false if the handshake has ended.
func (c *Conn) Accept(offer dcm.Message) bool {
	if c.state != taken {
		return false
	}
	offer.MTU = min(offer.MTU, c.theirs.MTU)
	c.describe(offer)
	c.start(replying, dcm.OpReply, c.deadline)
	return true
}

// Reject turns down a request that Take has returned, and reports false if the
// handshake has ended.
func (c *Conn) Reject(privateData []byte) bool {
	if c.state != taken {
		return false
	}
	c.ours.PrivateData = bytes.Clone(privateData)
	c.send(dcm.OpReject)
	c.end(new(c.ours))
	return true
}

// Close ends an RC connection in good order. In any other state it does nothing.
func (c *Conn) Close() {
	if c.state == connected {
		c.disconnect()
	}
}

// Abort ends the handshake or the connection in any state, and tells the peer.
// It does not disturb a DREQ that Close has sent.
func (c *Conn) Abort() {
	switch c.state {
	case requesting, replied:
		// Once is enough: a listener that misses it will reply, and be refused then.
		c.ours.PrivateData = nil
		c.send(dcm.OpRefuse)
		c.end(nil)
	case queued, taken:
		c.send(dcm.OpRefuse)
		c.end(new(c.ours))
	case replying, connected:
		// A DREQ that names no queue pair is an abort. uDAPL does not read the field.
		c.ours.From.QPN = 0
		c.disconnect()
	}
}

// IsClosing reports whether a DREQ is being repeated. Acknowledged or TimedOut ends that.
func (c *Conn) IsClosing() bool { return c.state == closing }

func (c *Conn) disconnect() {
	c.ours.PrivateData = nil
	c.m.stats.Closing++
	c.start(closing, dcm.OpDisconnect, c.m.env.Now().Add(c.m.cfg.Timeout))
	if c.m.stats.Closing > MaxClosing {
		c.end(nil)
	}
}

// establish ends the handshake well. UD has no connection to keep.
func (c *Conn) establish() {
	c.ours.PrivateData = nil
	switch {
	case c.ours.From.Type == dcm.RC:
		c.state = connected
		c.m.timers.set(c, time.Time{})
	case c.listener == nil:
		c.end(new(c.ours))
	default:
		c.end(nil)
	}
}

// end takes c out of the tables. answer, if not nil, is for repetitions of the
// peer's request or reply.
func (c *Conn) end(answer *dcm.Datagram) {
	m, o := c.m, originOf(c.route.Peer, &c.theirs.From, c.theirs.Op)
	if c.listener != nil || answer != nil {
		m.timeWait.add(o, answer, m.env.Now().Add(max(TimeWait, m.cfg.Timeout)))
	}
	c.forget()
}

// forget is end without time-wait.
func (c *Conn) forget() {
	m := c.m
	switch c.state {
	case queued:
		c.listener.remove(c)
	case closing:
		m.stats.Closing--
	}
	c.state = ended
	m.timers.set(c, time.Time{})
	delete(m.byID, c.ours.From.ID)
	if c.listener == nil {
		delete(m.byPort, dialerPort{c.route.Peer, c.ours.From.Port})
	} else {
		delete(m.byRequest, originOf(c.route.Peer, &c.theirs.From, dcm.OpRequest))
	}
}

// start enters a state in which op is repeated.
func (c *Conn) start(s state, op dcm.Op, deadline time.Time) {
	c.state, c.deadline, c.waits = s, deadline, 0
	c.send(op)
	c.schedule()
}

func (c *Conn) send(op dcm.Op) {
	c.ours.Op, c.ours.Retries = op, 0
	c.m.env.Send(c.route, &c.ours, false)
}

// repeat sends the last message again. A dialer's RTU goes before its DREQ, since
// a uDAPL listener that has missed the first ignores the second.
func (c *Conn) repeat() {
	if c.state == closing && c.theirs.Op == dcm.OpReply {
		ready := c.ours
		ready.Op = dcm.OpReady
		c.m.sendAgain(c.route, &ready)
	}
	c.m.sendAgain(c.route, &c.ours)
}

func (m *Machine) sendAgain(to Route, d *dcm.Datagram) {
	if d.Retries < math.MaxUint8 {
		d.Retries++
	}
	m.stats.Repeated++
	m.env.Send(to, d, true)
}

// schedule sets the timer for the next repetition, or for the deadline.
func (c *Conn) schedule() {
	interval := hurriedInterval
	if !c.hurried {
		// Requests that only wait for a busy application must not add much to its load.
		longest := max(longestInterval, min(time.Duration(len(c.m.timers))*crowdedInterval, c.m.cfg.Timeout/4))
		interval = min(firstInterval<<min(c.waits, 8), longest)
	}
	c.waits++
	// Up to a quarter more, by a hash of the id, spreads out a burst that overran the peer's queue.
	const golden = 0x9e3779b9
	interval += interval / 1024 * time.Duration(c.ours.From.ID*golden>>24)
	due := c.m.env.Now().Add(interval)
	if c.deadline.Before(due) {
		due = c.deadline
	}
	c.m.timers.set(c, due)
}
