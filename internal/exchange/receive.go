package exchange

import "github.com/purerdma/purerdma/internal/dcm"

// Receive acts on a datagram. from is what the network says of its sender.
func (m *Machine) Receive(from Route, b []byte) {
	d, err := dcm.DecodeDatagram(b)
	if err != nil || d.From.HandshakeQPN != from.Peer.QPN || d.To.HandshakeQPN != m.cfg.QPN {
		m.stats.Dropped++
		return
	}
	if c := m.find(from.Peer, &d); c != nil {
		c.receive(&d)
		return
	}
	if answer, known := m.timeWait.answers[originOf(from.Peer, &d.From, d.Op)]; known {
		if answer != nil {
			m.sendAgain(from, answer)
		}
		return
	}
	switch d.Op {
	case dcm.OpRequest:
		m.admit(from, &d)
		return
	case dcm.OpReply:
		m.answer(from, &d, dcm.OpRefuse)
	case dcm.OpDisconnect:
		m.answer(from, &d, dcm.OpDisconnected)
		if d.To.Port == 0 && d.To.ID == 0 {
			return // it is a Ping
		}
	}
	m.stats.Dropped++
}

// find returns the record that d is for, if that record's peer has sent it.
func (m *Machine) find(peer Peer, d *dcm.Datagram) (c *Conn) {
	switch {
	case d.Op == dcm.OpRequest, d.Op == dcm.OpRefuse && d.To.ID == 0 && d.From.ID != 0:
		// Until the reply, a dialer does not know our id.
		c = m.byRequest[originOf(peer, &d.From, dcm.OpRequest)]
	case d.Op == dcm.OpRefuse && d.To.ID == 0:
		// A manager with no listener sends no id at all.
		c = m.byPort[dialerPort{peer, d.To.Port}]
		if c != nil && c.ours.From.QPN != d.To.QPN {
			return nil
		}
	default:
		c = m.byID[d.To.ID]
	}
	if c == nil || c.route.Peer != peer || c.ours.From.Port != d.To.Port || c.ours.To.Port != d.From.Port ||
		c.state != requesting && c.ours.To.ID != d.From.ID {
		return nil
	}
	return c
}

// answer answers d with no record, by its own addresses.
func (m *Machine) answer(to Route, d *dcm.Datagram, op dcm.Op) {
	answer := dcm.Datagram{Op: op, From: d.To, To: d.From}
	if d.Op == dcm.OpRequest {
		answer.From.ID, answer.To.ID = 0, 0
	}
	m.env.Send(to, &answer, d.Retries > 0)
}

// receive acts on a message of c's peer. One that means nothing in c's state is a
// late copy, and is ignored.
func (c *Conn) receive(d *dcm.Datagram) {
	switch s := c.state; {
	case d.Op == dcm.OpDisconnect:
		c.receiveDisconnect(d)
	case s == requesting:
		c.receiveAnswer(d)
	case d.Op == dcm.OpRefuse && c.listener != nil && s < connected:
		c.finish(PeerLeft)
	case d.Op == dcm.OpReady && s == replying:
		c.establish()
		c.owner.Notify(Established)
	case d.Op == dcm.OpDisconnected && s == closing:
		c.finish(Acknowledged)
	case d.Op == c.theirs.Op && (s == replying || s == closing || s == connected && c.listener == nil):
		c.repeat() // the peer has missed our answer
	}
}

func (c *Conn) receiveAnswer(d *dcm.Datagram) {
	switch {
	case d.Op == dcm.OpReply && d.From.Type == c.ours.From.Type:
		c.state, c.theirs = replied, *d
		c.ours.To, c.ours.MTU, c.ours.PrivateData = d.From, min(c.ours.MTU, d.MTU), nil
		c.m.timers.set(c, c.deadline)
		c.owner.Notify(Replied)
	case d.Op == dcm.OpReject:
		c.theirs = *d
		c.finish(Rejected)
	case d.Op == dcm.OpRefuse && d.From.ID == 0:
		c.finish(NoListener)
	case d.Op == dcm.OpRefuse:
		c.finish(Refused)
	default:
		c.m.stats.Dropped++
	}
}

func (c *Conn) receiveDisconnect(d *dcm.Datagram) {
	answer := c.ours
	answer.Op, answer.Retries, answer.PrivateData = dcm.OpDisconnected, 0, nil
	answer.To.ID = d.From.ID
	c.m.env.Send(c.route, &answer, d.Retries > 0)

	clean := d.From.QPN != 0
	if clean && c.state == replying && c.ours.From.Type == dcm.RC {
		// It has overtaken the RTU, and what the dialer sent has arrived.
		c.establish()
		c.owner.Notify(Established)
	}
	switch {
	case c.state == closing:
		c.finish(Acknowledged)
	case c.state != connected:
		c.finish(PeerLeft)
	case clean:
		c.finish(PeerClosed)
	default:
		c.finish(PeerAborted)
	}
}

func (c *Conn) finish(e Event) {
	c.end(nil)
	c.owner.Notify(e)
}
