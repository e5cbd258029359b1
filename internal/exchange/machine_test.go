package exchange_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/exchange"
)

type events = []exchange.Event

const (
	req, rep, rtu  = dcm.OpRequest, dcm.OpReply, dcm.OpReady
	reject, refuse = dcm.OpReject, dcm.OpRefuse
	dreq, drep     = dcm.OpDisconnect, dcm.OpDisconnected
)

func TestRequestIsRepeatedWithBackoffUntilTheTimeout(t *testing.T) {
	p := newPair(t)
	p.lose(req, math.MaxInt)
	start, dialer := p.now, p.client.dial(p.server, dcm.RC, "")
	p.run(2 * timeout)
	assert.Equal(t, events{exchange.TimedOut}, dialer.events)

	requests, withdrawal := p.sent[:len(p.sent)-1], p.sent[len(p.sent)-1]
	assert.Equal(t, refuse, withdrawal.Op)
	assert.Equal(t, timeout, withdrawal.at.Sub(start))
	require.GreaterOrEqual(t, len(requests), 11)
	for i, want := 1, 200*time.Millisecond; i < len(requests); i, want = i+1, min(2*want, 2*time.Second) {
		assert.EqualValues(t, i, requests[i].Retries, "uDAPL takes a request with no count for a new one")
		assert.WithinRange(t, requests[i].at, requests[i-1].at.Add(want), requests[i-1].at.Add(want*5/4))
	}
}

func TestCrowdOfRequestsIsRepeatedLessOften(t *testing.T) {
	p := newPair(t)
	p.lose(req, math.MaxInt)
	for range 1000 {
		p.client.dial(p.server, dcm.RC, "")
	}
	p.run(time.Second)
	assert.Len(t, p.takeOps(), 3000, "a burst that overran the peer's queue is soon made up for")
	p.run(timeout - 2*time.Second)
	assert.InDelta(t, 4500, len(p.takeOps()), 500)
}

func TestAnyOneLostMessageIsMadeUpFor(t *testing.T) {
	for lost, want := range map[dcm.Op][]dcm.Op{
		req:  {req, req, rep, rtu, dreq, drep},
		rtu:  {req, rep, rtu, rep, rtu, dreq, drep},
		dreq: {req, rep, rtu, dreq, rtu, dreq, drep},
		drep: {req, rep, rtu, dreq, drep, rtu, dreq, drep},
		rep:  nil, // either side's timer may be first
	} {
		p := newPair(t)
		p.lose(lost, 1)
		var accepted *side
		p.server.onRequest = func() {
			accepted = p.listener.Take().Owner().(*side)
			accepted.Accept(p.server.offer(dcm.RC, ""))
		}
		dialer := p.client.dial(p.server, dcm.RC, "")
		dialer.onEvent = func(exchange.Event) { dialer.Confirm() }
		p.run(time.Second)
		dialer.Close()
		p.run(time.Second)
		assert.Equal(t, events{exchange.Replied, exchange.Acknowledged}, dialer.events, "op %d lost", lost)
		assert.Equal(t, events{exchange.Established, exchange.PeerClosed}, accepted.events, "op %d lost", lost)
		if want != nil {
			assert.Equal(t, want, p.takeOps(), "op %d lost", lost)
		}
	}
}

func TestRejectionIsRemembered(t *testing.T) {
	p := newPair(t)
	p.lose(reject, 1)
	dialer := p.client.dial(p.server, dcm.RC, "hello")
	require.True(t, p.take().Reject([]byte("busy")))
	p.run(time.Second)
	assert.Equal(t, []dcm.Op{req, reject, req, reject}, p.takeOps())
	assert.Equal(t, events{exchange.Rejected}, dialer.events)
	assert.Equal(t, "busy", string(dialer.Told().PrivateData))
	assert.Nil(t, p.listener.Take())
}

func TestCopyOfTheFirstRequestIsNeverNew(t *testing.T) {
	for _, kind := range []dcm.QPType{dcm.RC, dcm.UD} {
		p := newPair(t)
		dialer, _ := p.connect(kind)
		first := p.sent[0].bytes
		p.server.Receive(p.server.route(p.client), first)
		dialer.Close()
		p.run(exchange.TimeWait - time.Second)
		p.server.Receive(p.server.route(p.client), first)
		assert.Nil(t, p.listener.Take())
	}
}

func TestReusedIDWithAnotherQueuePairIsNew(t *testing.T) {
	p := newPair(t)
	p.client.dial(p.server, dcm.RC, "")
	p.take().Reject(nil)
	second := p.sent[0].Datagram
	second.From.QPN++
	p.server.Receive(p.server.route(p.client), second.Encode())
	assert.NotNil(t, p.listener.Take())
}

func TestCloseThatOvertakesTheRTUStillConnects(t *testing.T) {
	p := newPair(t)
	p.lose(rtu, math.MaxInt)
	dialer, accepted := p.connect(dcm.RC)
	dialer.Close()
	p.run(0)
	assert.Equal(t, events{exchange.Established, exchange.PeerClosed}, accepted.events)
}

func TestAbortIsNotAClose(t *testing.T) {
	p := newPair(t)
	dialer, accepted := p.connect(dcm.RC)
	accepted.Abort()
	p.run(0)
	assert.Equal(t, events{exchange.Replied, exchange.PeerAborted}, dialer.events)
}

func TestCrossedDisconnectsBothGetAnAnswer(t *testing.T) {
	p := newPair(t)
	dialer, accepted := p.connect(dcm.RC)
	p.takeOps()
	dialer.Close()
	accepted.Close()
	p.run(timeout)
	assert.Equal(t, []dcm.Op{dreq, dreq, drep, drep}, p.takeOps())
}

func TestUDDialerRepeatsALostRTU(t *testing.T) {
	p := newPair(t)
	p.lose(rtu, 1)
	dialer, accepted := p.connect(dcm.UD)
	dialer.Abort() // its endpoint is closed
	p.run(timeout)
	assert.Equal(t, []dcm.Op{req, rep, rtu, rep, rtu}, p.takeOps())
	assert.Equal(t, events{exchange.Established}, accepted.events)
}

func TestDialerThatGivesUpEndsTheRequest(t *testing.T) {
	for _, lost := range []int{0, 1} {
		p := newPair(t)
		p.lose(refuse, lost)
		dialer, accepted := p.reply(dcm.RC)
		dialer.Abort()
		p.run(time.Second)
		assert.Equal(t, events{exchange.PeerLeft}, accepted.events)
	}
}

func TestUnansweredRequestIsRefusedAtTheTimeout(t *testing.T) {
	p := newPair(t)
	dialer := &side{}
	_, err := p.client.Dial(p.client.route(p.server), dcm.End{Port: port}, p.client.offer(dcm.RC, ""), p.now.Add(time.Hour), dialer)
	require.NoError(t, err)
	request := p.take()
	p.run(timeout)
	assert.Equal(t, events{exchange.Refused}, dialer.events)
	assert.Equal(t, events{exchange.TimedOut}, request.events)
	assert.False(t, request.Accept(p.server.offer(dcm.RC, "")))
}

func TestClosedListenerRefusesWhatWaitsAndKeepsWhatWasTaken(t *testing.T) {
	p := newPair(t)
	first, second := p.client.dial(p.server, dcm.RC, ""), p.client.dial(p.server, dcm.RC, "")
	taken := p.take()
	require.Nil(t, p.server.listen(), "the port is taken")
	p.listener.Close()
	third := p.client.dial(p.server, dcm.RC, "")
	p.run(time.Second)
	taken.Accept(p.server.offer(dcm.RC, ""))
	p.run(0)
	assert.Equal(t, []events{{exchange.Replied}, {exchange.NoListener}, {exchange.NoListener}}, []events{first.events, second.events, third.events})
	assert.NotNil(t, p.server.listen())
}

// Each message of a whole exchange is also delivered, first, with one thing wrong.
func TestMessageActsOnlyOnARecordOfItsSender(t *testing.T) {
	for name, change := range map[string]func(*exchange.Peer, *dcm.Datagram){
		"another GID":           func(p *exchange.Peer, _ *dcm.Datagram) { p.GID[0]++ },
		"another LID":           func(p *exchange.Peer, _ *dcm.Datagram) { p.LID++ },
		"another QP":            func(p *exchange.Peer, d *dcm.Datagram) { p.QPN++; d.From.HandshakeQPN++ },
		"a QP that lies":        func(p *exchange.Peer, _ *dcm.Datagram) { p.QPN++ },
		"another receiver":      func(_ *exchange.Peer, d *dcm.Datagram) { d.To.HandshakeQPN++ },
		"a source port's third": func(_ *exchange.Peer, d *dcm.Datagram) { d.From.Port += 1 << 16 },
		"our port's third":      func(_ *exchange.Peer, d *dcm.Datagram) { d.To.Port += 1 << 16 },
		"an id beyond all":      func(_ *exchange.Peer, d *dcm.Datagram) { d.To.ID = math.MaxUint32 },
	} {
		p := newPair(t)
		forge := func(from, to *node, like dcm.Datagram, ops ...dcm.Op) {
			for _, op := range ops {
				route, d, before := to.route(from), like, to.Stats()
				d.Op = op
				change(&route.Peer, &d)
				to.Receive(route, d.Encode())
				before.Dropped++
				assert.Equal(t, before, to.Stats(), "op %d from %s", op, name)
			}
		}
		p.fate = func(d *dcm.Datagram) []time.Duration {
			if d.Op == refuse || d.Op == drep {
				return nil // the answers to the forgeries
			}
			return []time.Duration{0}
		}
		dialer := p.client.dial(p.server, dcm.RC, "")
		accepted := p.take()
		accepted.Accept(p.server.offer(dcm.RC, ""))
		forge(p.server, p.client, p.sent[len(p.sent)-1].Datagram, rep, reject, refuse, dreq)
		p.run(0)
		dialer.Confirm()
		ready := p.sent[len(p.sent)-1].Datagram
		forge(p.client, p.server, ready, rtu, refuse, dreq)
		p.run(0)
		forge(p.client, p.server, ready, dreq)
		assert.Equal(t, events{exchange.Replied}, dialer.events, name)
		assert.Equal(t, events{exchange.Established}, accepted.events, name)
	}
}

func TestFloodNeitherExceedsTheCapNorDelaysAnotherPeer(t *testing.T) {
	const limit, flood = 16, 1000
	n := newNetwork(t)
	server, bad, good := n.add(exchange.Config{MaxPending: limit}), n.add(exchange.Config{}), n.add(exchange.Config{})
	l := server.listen()
	for range flood {
		bad.dial(server, dcm.RC, "bad")
	}
	good.dial(server, dcm.RC, "good")
	n.run(0)
	assert.Equal(t, exchange.Stats{Dropped: flood + 1 - limit, Open: limit}, server.Stats())
	assert.Equal(t, limit, l.Len())
	l.Take()
	assert.Equal(t, "good", string(l.Take().Told().PrivateData))
}

func TestTimeWaitIsBounded(t *testing.T) {
	p := newPair(t)
	for range exchange.MaxRemembered + 10 {
		p.client.dial(p.server, dcm.RC, "")
		p.take().Reject(nil)
		p.sent = nil
	}
	assert.Equal(t, exchange.MaxRemembered, p.server.Stats().Remembered)
	p.run(exchange.TimeWait + time.Second)
	assert.Zero(t, p.server.Stats().Remembered)
}

func TestUnansweredDisconnectsAreBounded(t *testing.T) {
	p := newPair(t)
	p.lose(dreq, math.MaxInt)
	for range exchange.MaxClosing + 10 {
		dialer, _ := p.connect(dcm.RC)
		dialer.Close()
		p.sent = nil
	}
	assert.Equal(t, exchange.Stats{Open: exchange.MaxClosing, Closing: exchange.MaxClosing}, p.client.Stats())
	p.fate = func(*dcm.Datagram) []time.Duration { p.sent = nil; return nil }
	p.run(timeout)
	assert.Zero(t, p.client.Stats().Open)
}

func TestDialersOfOnePeerNeverShareAPort(t *testing.T) {
	p := newPair(t)
	p.lose(req, math.MaxInt)
	ports := map[uint32]*side{}
	for range math.MaxUint16 {
		dialer := p.client.dial(p.server, dcm.RC, "")
		ports[dialer.Local().Port], p.sent = dialer, nil
	}
	require.Len(t, ports, math.MaxUint16)
	require.Nil(t, ports[0])
	_, err := p.client.Dial(p.client.route(p.server), dcm.End{Port: port}, p.client.offer(dcm.RC, ""), p.now, &side{})
	require.ErrorIs(t, err, exchange.ErrNoPort)
	ports[99].Abort()
	assert.EqualValues(t, 99, p.client.dial(p.server, dcm.RC, "").Local().Port)
}

func TestPingTellsWhetherTheHandshakeQPIsThere(t *testing.T) {
	for lost, want := range map[int]exchange.Event{3: exchange.Acknowledged, math.MaxInt: exchange.TimedOut} {
		p := newPair(t)
		p.lose(dreq, lost)
		var asker side
		require.NoError(t, p.client.Ping(p.client.route(p.server), p.now.Add(time.Second/2), &asker))
		p.run(time.Second / 2)
		assert.Equal(t, events{want}, asker.events)
		assert.Zero(t, p.client.Stats().Open)
		assert.Zero(t, p.server.Stats())
	}
}

func TestHurryRepeatsADisconnectTenTimesASecond(t *testing.T) {
	p := newPair(t)
	p.lose(dreq, 7)
	_, accepted := p.connect(dcm.RC)
	accepted.Close()
	p.server.Hurry()
	p.run(time.Second)
	assert.Zero(t, p.server.Stats().Closing)
}
