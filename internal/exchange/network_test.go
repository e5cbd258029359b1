package exchange_test

import (
	"bytes"
	"slices"
	"sort"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/exchange"
)

const (
	port    = 7001
	timeout = 20 * time.Second
)

// A network carries datagrams between machines in simulated time.
type network struct {
	t     testing.TB
	now   time.Time
	nodes []*node
	steps []step // by time
	// fate returns the delay of each copy of a datagram that arrives. By default there is one.
	fate func(*dcm.Datagram) []time.Duration
	sent []packet
}

type step struct {
	at  time.Time
	run func()
}

type packet struct {
	dcm.Datagram
	at    time.Time
	from  *node
	bytes []byte
}

func newNetwork(t testing.TB) *network { return &network{t: t, now: time.Unix(1e9, 0)} }

func (n *network) after(d time.Duration, run func()) {
	at := n.now.Add(d)
	i := sort.Search(len(n.steps), func(i int) bool { return n.steps[i].at.After(at) })
	n.steps = slices.Insert(n.steps, i, step{at, run})
}

// run lets d pass.
func (n *network) run(d time.Duration) {
	for end := n.now.Add(d); ; {
		at, run := end.Add(1), func() {}
		if len(n.steps) > 0 && n.steps[0].at.Before(at) {
			first := n.steps[0]
			at, run = first.at, func() { n.steps = n.steps[1:]; first.run() }
		}
		for _, node := range n.nodes {
			if due := node.Due(); !due.IsZero() && due.Before(at) {
				at, run = due, node.Tick
			}
		}
		if at.After(end) {
			n.now = end
			return
		}
		n.now = at
		run()
	}
}

// lose drops the first count datagrams that have op.
func (n *network) lose(op dcm.Op, count int) {
	n.fate = func(d *dcm.Datagram) []time.Duration {
		if d.Op == op && count > 0 {
			count--
			return nil
		}
		return []time.Duration{0}
	}
}

// takeOps returns the ops that were sent since the last call, lost ones included.
func (n *network) takeOps() (ops []dcm.Op) {
	for _, p := range n.sent {
		ops = append(ops, p.Op)
	}
	n.sent = nil
	return ops
}

// A node is a machine with its Env.
type node struct {
	*exchange.Machine
	net     *network
	peer    exchange.Peer
	nextQPN uint32
	// onRequest, if set, runs after a request has been queued.
	onRequest func()
}

func (n *network) add(cfg exchange.Config) *node {
	number := byte(len(n.nodes) + 1)
	if cfg.QPN == 0 {
		cfg.QPN, cfg.FirstID = 17, 1000*uint32(number)
	}
	if cfg.MaxPending == 0 {
		cfg.MaxPending = 1024
	}
	cfg.Timeout = timeout
	added := &node{net: n, peer: exchange.Peer{GID: [16]byte{15: number}, QPN: cfg.QPN}, nextQPN: 100}
	added.Machine = exchange.New(cfg, added)
	n.nodes = append(n.nodes, added)
	return added
}

func (a *node) Now() time.Time { return a.net.now }

func (a *node) route(to *node) exchange.Route {
	return exchange.Route{Peer: to.peer, Via: exchange.Via{Local: a.peer.GID, Remote: to.peer.GID}}
}

func (a *node) Send(to exchange.Route, d *dcm.Datagram, _ bool) {
	n, b := a.net, d.Encode()
	n.sent = append(n.sent, packet{*d, n.now, a, b})
	delays := []time.Duration{0}
	if n.fate != nil {
		delays = n.fate(d)
	}
	for _, delay := range delays {
		n.after(delay, func() {
			for _, receiver := range n.nodes {
				if receiver.peer == to.Peer {
					receiver.Receive(receiver.route(a), bytes.Clone(b))
				}
			}
		})
	}
}

func (a *node) Admit(c *exchange.Conn) exchange.Owner {
	if a.onRequest != nil {
		a.net.after(0, a.onRequest)
	}
	return &side{Conn: c, net: a.net}
}

// A side is one end of a handshake, with what it has heard.
type side struct {
	*exchange.Conn
	net    *network
	events []exchange.Event
	// onEvent, if set, runs after the call that brought the event.
	onEvent func(exchange.Event)
}

func (s *side) Notify(e exchange.Event) {
	s.events = append(s.events, e)
	if s.onEvent != nil {
		s.net.after(0, func() { s.onEvent(e) })
	}
}

func (s *side) heard(events ...exchange.Event) bool {
	return slices.ContainsFunc(s.events, func(e exchange.Event) bool { return slices.Contains(events, e) })
}

func (a *node) offer(kind dcm.QPType, privateData string) dcm.Message {
	a.nextQPN++
	return dcm.Message{Type: kind, QPN: a.nextQPN, GID: a.peer.GID, MTU: 1024, ReadDepth: 4, PrivateData: []byte(privateData)}
}

func (a *node) listen() *exchange.Listener {
	return a.Listen(port)
}

func (a *node) dial(to *node, kind dcm.QPType, privateData string) *side {
	s := &side{net: a.net}
	var err error
	s.Conn, err = a.Dial(a.route(to), dcm.End{Port: port, GID: to.peer.GID}, a.offer(kind, privateData), a.net.now.Add(timeout), s)
	require.NoError(a.net.t, err)
	return s
}

// A pair is a dialer's node, and another that listens.
type pair struct {
	*network
	client, server *node
	listener       *exchange.Listener
}

func newPair(t testing.TB) pair {
	n := newNetwork(t)
	client, server := n.add(exchange.Config{}), n.add(exchange.Config{})
	return pair{n, client, server, server.listen()}
}

func (p pair) take() *side {
	p.run(0)
	c := p.listener.Take()
	require.NotNil(p.t, c, "a request")
	return c.Owner().(*side)
}

// reply takes a handshake as far as the dialer's Confirm.
func (p pair) reply(kind dcm.QPType) (dialer, accepted *side) {
	dialer = p.client.dial(p.server, kind, "hello")
	accepted = p.take()
	require.True(p.t, accepted.Accept(p.server.offer(kind, "welcome")))
	p.run(0)
	return dialer, accepted
}

func (p pair) connect(kind dcm.QPType) (dialer, accepted *side) {
	dialer, accepted = p.reply(kind)
	require.True(p.t, dialer.Confirm())
	p.run(0)
	return dialer, accepted
}
