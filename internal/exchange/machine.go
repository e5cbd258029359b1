// Package exchange is the handshake of uDAPL's ucm as a state machine. It has no
// queue pair, goroutine, lock or clock: its caller feeds it datagrams and the
// time, one call after another. docs/ucm.md describes the protocol.
//
// Whoever waits for an answer repeats its message. A side that has forgotten a
// connection still answers a reply, with a refusal, and a DREQ, with a DREP. So
// whatever is lost, the side that remembers learns that the other has gone.
package exchange

import (
	"container/heap"
	"iter"
	"math"
	"time"

	"github.com/purerdma/purerdma/internal/dcm"
)

const (
	// A message is repeated after firstInterval, and then after twice as long each time.
	firstInterval   = 200 * time.Millisecond
	longestInterval = 2 * time.Second
	// With many handshakes the longest interval is this much for each, up to a quarter of the timeout.
	crowdedInterval = 10 * time.Millisecond
	// hurriedInterval is for a caller that can wait only briefly.
	hurriedInterval = 100 * time.Millisecond

	// TimeWait is the least time for which an ended handshake is remembered.
	TimeWait = time.Minute
	// MaxRemembered caps the handshakes in time-wait. The oldest makes room.
	MaxRemembered = 16384
	// MaxClosing caps the DREQs that are being repeated. Further ones are sent once.
	MaxClosing = 16384
)

// Peer is another adapter's handshake QP, as the network names a datagram's
// sender: by GID on RoCE, and by LID within an InfiniBand subnet.
type Peer struct {
	GID [16]byte
	LID uint16
	QPN uint32
}

// Route is the way to a Peer. The machine keeps Via for its Env, and never reads it.
type Route struct {
	Peer Peer
	Via  Via
}

// Via is the pair of GIDs that datagrams carry.
type Via struct {
	Local, Remote [16]byte
	RoCEv1        bool
}

// Env is what a machine acts on. Its methods must not call the machine.
type Env interface {
	Now() time.Time
	// Send sends d, or loses it. again tells that it, or what it answers, is a repetition.
	Send(to Route, d *dcm.Datagram, again bool)
	// Admit is told of a new request that is about to enter its listener's queue.
	// It returns the request's owner, or nil to drop it.
	Admit(*Conn) Owner
}

// Config is fixed for the life of a machine.
type Config struct {
	// QPN is the number of the handshake QP.
	QPN uint32
	// FirstID should be random, so that a process is not taken for an earlier one.
	FirstID uint32
	// Timeout bounds a handshake, and the repeating of a DREQ.
	Timeout time.Duration
	// MaxPending caps each listener's queue.
	MaxPending int
}

// Stats holds a machine's counts.
type Stats struct {
	// Dropped counts datagrams that were malformed, were for no record of their
	// sender's, or were requests beyond Config.MaxPending.
	Dropped uint64
	// Repeated counts the messages that were sent again.
	Repeated uint64
	// Open counts handshakes and RC connections, Closing those of them that wait
	// for a DREP, and Remembered the ended handshakes in time-wait.
	Open, Closing, Remembered int
}

// Machine holds the handshakes and connections of one handshake QP.
type Machine struct {
	cfg Config
	env Env

	nextID    uint32
	byID      map[uint32]*Conn
	byPort    map[dialerPort]*Conn // the dialers
	byRequest map[origin]*Conn     // the others
	listeners map[uint32]*Listener
	timers    timers
	timeWait  timeWait
	stats     Stats
}

// dialerPort is what uDAPL tells our dialers apart by. It compares only 16 bits.
type dialerPort struct {
	peer Peer
	port uint32
}

// origin is the sender of a request or a reply, and is the same in its repetitions.
// The data QP is part of it because uDAPL's ids wrap around within a few thousand.
type origin struct {
	peer          Peer
	port, id, qpn uint32
	op            dcm.Op
}

func originOf(peer Peer, from *dcm.End, op dcm.Op) origin {
	return origin{peer, from.Port, from.ID, from.QPN, op}
}

// New returns a machine with no listener and no connection.
func New(cfg Config, env Env) *Machine {
	return &Machine{
		cfg: cfg, env: env, nextID: cfg.FirstID,
		byID: map[uint32]*Conn{}, byPort: map[dialerPort]*Conn{}, byRequest: map[origin]*Conn{},
		listeners: map[uint32]*Listener{},
	}
}

// Stats returns the current counts.
func (m *Machine) Stats() Stats {
	s := m.stats
	s.Open, s.Remembered = len(m.byID), len(m.timeWait.order)
	return s
}

// newID returns an id that no record has, and whose low 16 bits can be a port.
func (m *Machine) newID() uint32 {
	for {
		id := m.nextID
		m.nextID++
		if id&math.MaxUint16 != 0 && m.byID[id] == nil {
			return id
		}
	}
}

// Handshakes yields the owners of the handshakes in progress, with their routes.
func (m *Machine) Handshakes() iter.Seq2[Route, Owner] {
	return func(yield func(Route, Owner) bool) {
		for _, c := range m.byID {
			if c.state < connected && !yield(c.route, c.owner) {
				return
			}
		}
	}
}

// Due returns when Tick is next needed, or the zero time.
func (m *Machine) Due() time.Time {
	due := m.timeWait.due()
	if len(m.timers) > 0 && (due.IsZero() || m.timers[0].due.Before(due)) {
		return m.timers[0].due
	}
	return due
}

// Tick repeats and ends what is due.
func (m *Machine) Tick() {
	now := m.env.Now()
	m.timeWait.expire(now)
	for len(m.timers) > 0 && !m.timers[0].due.After(now) {
		switch c := m.timers[0]; {
		case now.Before(c.deadline):
			c.repeat()
			c.schedule()
		case c.state == closing:
			c.finish(TimedOut)
		default:
			c.Abort()
			c.owner.Notify(TimedOut)
		}
	}
}

// Hurry repeats the unanswered DREQs at short intervals from now on, for a caller
// that is about to stop.
func (m *Machine) Hurry() {
	for _, c := range m.byID {
		if c.state == closing {
			c.hurried = true
			c.schedule()
		}
	}
}

// timers is a heap of the records that have a deadline, the first due on top.
type timers []*Conn

func (t timers) Len() int           { return len(t) }
func (t timers) Less(i, j int) bool { return t[i].due.Before(t[j].due) }

func (t timers) Swap(i, j int) {
	t[i], t[j] = t[j], t[i]
	t[i].timer, t[j].timer = i, j
}

func (t *timers) Push(x any) {
	c := x.(*Conn)
	c.timer, *t = len(*t), append(*t, c)
}

func (t *timers) Pop() any {
	last := len(*t) - 1
	c := (*t)[last]
	(*t)[last], *t = nil, (*t)[:last]
	return c
}

// set makes c due at the given time, or never if that is zero.
func (t *timers) set(c *Conn, due time.Time) {
	if !c.due.IsZero() {
		heap.Remove(t, c.timer)
	}
	if c.due = due; !due.IsZero() {
		heap.Push(t, c)
	}
}
