package exchange

import (
	"slices"

	"github.com/purerdma/purerdma/internal/dcm"
)

// Listener queues the requests that come to a port. Each peer has a queue of its
// own and they take turns, so that one peer's flood delays no other.
type Listener struct {
	m       *Machine
	port    uint32
	queues  map[Peer][]*Conn // none is empty
	turns   []Peer
	pending int
}

// Listen listens on a port, and returns nil if that is taken.
func (m *Machine) Listen(port uint16) *Listener {
	if m.listeners[uint32(port)] != nil {
		return nil
	}
	l := &Listener{m: m, port: uint32(port), queues: map[Peer][]*Conn{}}
	m.listeners[l.port] = l
	return l
}

// Len returns the number of requests that wait.
func (l *Listener) Len() int { return l.pending }

// Take returns the next request, or nil.
func (l *Listener) Take() *Conn {
	if l.pending == 0 {
		return nil
	}
	peer := l.turns[0]
	c := l.queues[peer][0]
	l.turns = append(l.turns[1:], peer)
	l.remove(c)
	c.state = taken
	return c
}

// Close frees the port, and refuses the requests that wait as it will later ones.
func (l *Listener) Close() {
	if l.m.listeners[l.port] != l {
		return
	}
	delete(l.m.listeners, l.port)
	for c := l.Take(); c != nil; c = l.Take() {
		l.m.answer(c.route, &c.theirs, dcm.OpRefuse)
		c.forget()
		c.owner.Notify(ListenerClosed)
	}
}

func (l *Listener) remove(c *Conn) {
	peer := c.route.Peer
	l.pending--
	if queue := l.queues[peer]; len(queue) > 1 {
		i := slices.Index(queue, c)
		l.queues[peer] = slices.Delete(queue, i, i+1)
		return
	}
	delete(l.queues, peer)
	i := slices.Index(l.turns, peer)
	l.turns = slices.Delete(l.turns, i, i+1)
}

// makeRoom reports whether a request of peer's may be queued. At the cap it takes
// the newest place of the peer that has the most, whose dialer will ask again.
func (l *Listener) makeRoom(peer Peer) bool {
	if l.pending < l.m.cfg.MaxPending {
		return true
	}
	l.m.stats.Dropped++
	has := len(l.queues[peer])
	if has*len(l.queues) >= l.pending {
		return false // it has its share
	}
	var longest []*Conn
	for _, other := range l.turns {
		if queue := l.queues[other]; len(queue) > len(longest) {
			longest = queue
		}
	}
	if len(longest) <= has+1 {
		return false
	}
	c := longest[len(longest)-1]
	c.forget()
	c.owner.Notify(Displaced)
	return true
}

// admit queues a request that is no repetition.
func (m *Machine) admit(from Route, d *dcm.Datagram) {
	l := m.listeners[d.To.Port]
	if l == nil {
		m.answer(from, d, dcm.OpRefuse)
		return
	}
	if !l.makeRoom(from.Peer) {
		return
	}
	c := &Conn{m: m, route: from, listener: l, state: queued, theirs: *d, deadline: m.env.Now().Add(m.cfg.Timeout)}
	c.ours = dcm.Datagram{
		From: dcm.End{HandshakeQPN: m.cfg.QPN, Port: l.port, ID: m.newID(), LID: d.To.LID, GID: from.Via.Local, Type: d.From.Type},
		To:   d.From, MTU: d.MTU, ReadDepth: d.ReadDepth,
	}
	if c.owner = m.env.Admit(c); c.owner == nil {
		m.stats.Dropped++
		return
	}
	m.byID[c.ours.From.ID], m.byRequest[originOf(from.Peer, &d.From, d.Op)] = c, c
	m.timers.set(c, c.deadline)
	if len(l.queues[from.Peer]) == 0 {
		l.turns = append(l.turns, from.Peer)
	}
	l.queues[from.Peer] = append(l.queues[from.Peer], c)
	l.pending++
}
