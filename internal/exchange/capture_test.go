package exchange_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/exchange"
	"github.com/purerdma/purerdma/test/fixture/ucmwire"
)

func offerIn(d dcm.Datagram) dcm.Message {
	return dcm.Message{
		Type: d.From.Type, QPN: d.From.QPN, GID: d.From.GID, LID: d.From.LID,
		MTU: d.MTU, ReadDepth: d.ReadDepth, PrivateData: d.PrivateData,
	}
}

// A machine plays one side of each exchange in which nothing was lost. It is given the other
// side's bytes, and must send exactly its own side's, but for the stale length that uDAPL leaves.
func TestMachineSendsTheCapturedBytes(t *testing.T) {
	captures := ucmwire.Captures()
	for _, capture := range append(captures[:7:7], captures[10]) {
		t.Run(capture.Title+"/dialer", func(t *testing.T) { replay(t, capture, true) })
		t.Run(capture.Title+"/listener", func(t *testing.T) { replay(t, capture, false) })
	}
}

func replay(t *testing.T, capture ucmwire.Capture, asDialer bool) {
	var all []dcm.Datagram
	for _, m := range capture.Messages {
		d, err := dcm.DecodeDatagram(m.Bytes)
		require.NoError(t, err)
		all = append(all, d)
	}
	ours, theirs := all[0].From, all[1].From
	if !asDialer {
		ours, theirs = theirs, ours
	}
	n := newNetwork(t)
	at := n.add(exchange.Config{QPN: ours.HandshakeQPN, FirstID: ours.ID})
	route := exchange.Route{Peer: exchange.Peer{GID: theirs.GID, QPN: theirs.HandshakeQPN}, Via: exchange.Via{Local: ours.GID}}
	l := at.Listen(uint16(all[0].To.Port))
	if all[1].Op == dcm.OpRefuse {
		l.Close()
	}

	var c *exchange.Conn
	var want, got [][]byte
	for i, m := range capture.Messages {
		if m.FromDialer != asDialer {
			at.Receive(route, m.Bytes)
			continue
		}
		want = append(want, m.WithTrueLength())
		switch d := all[i]; d.Op {
		case dcm.OpRequest:
			var err error
			c, err = at.Dial(route, d.To, offerIn(d), n.now.Add(timeout), &side{})
			require.NoError(t, err)
		case dcm.OpReply:
			l.Take().Accept(offerIn(d))
		case dcm.OpReject:
			l.Take().Reject(d.PrivateData)
		case dcm.OpReady:
			c.Confirm()
		case dcm.OpDisconnect:
			c.Close()
		}
	}
	for _, p := range n.sent {
		got = append(got, p.bytes)
	}
	assert.Equal(t, want, got)
	assert.Zero(t, at.Stats().Open)
	assert.Zero(t, at.Stats().Dropped)
}
