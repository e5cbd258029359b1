package ucm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/exchange"
	"github.com/purerdma/purerdma/internal/record"
)

// closeWait is how long an endpoint's Close waits for the DREP, in case the process
// ends next. It covers one repetition of the DREQ.
const closeWait = 300 * time.Millisecond

var (
	errDisplaced   = errors.New("the request's place was needed for another peer's")
	errPeerAborted = errors.New("peer gave the connection up")
)

// handshake joins a record of the machine's to one of the poller's. It implements
// cm.Handshake, record.Conn and exchange.Owner.
type handshake struct {
	t      *transport
	record record.Record

	// These change only until Dial returns or Accept replies, and under t.mu.
	conn          *exchange.Conn // nil until a dialer's request is sent
	local, remote Addr
	source        route.Source

	// t.mu guards the rest.
	dial *attempt // a dialer's, until Dial returns
	// disconnected is made by a clean close, and closed by its DREP or timeout.
	disconnected chan struct{}
	overdue      bool
}

func (h *handshake) Record() *record.Record { return &h.record }
func (h *handshake) IsUD() bool             { return h.conn.Told().From.Type == dcm.UD }
func (h *handshake) PrivateData() []byte    { return h.conn.Told().PrivateData }

func (h *handshake) LocalAddr() net.Addr {
	h.t.mu.Lock()
	defer h.t.unlock()
	return h.local
}

func (h *handshake) RemoteAddr() net.Addr {
	h.t.mu.Lock()
	defer h.t.unlock()
	return h.remote
}

// sender returns the address of whoever has sent d. The network's word for its GID
// or LID counts, and not the message's.
func (t *transport) sender(from exchange.Route, d *dcm.Datagram) Addr {
	a := Addr{gid: from.Peer.GID, port: d.From.Port, qpn: from.Peer.QPN, lid: from.Peer.LID}
	if t.qp.infiniBand {
		a.gid = d.From.GID
	}
	return a
}

func (h *handshake) Resolve(local cm.Offer) (_ cm.Remote, err error) {
	t, told := h.t, h.conn.Told()
	if h.conn.Listener() != nil {
		source, err := t.qp.source(h.conn.Route().Via)
		if err != nil {
			return cm.Remote{}, err
		}
		t.mu.Lock()
		h.source, h.local.gid, h.local.lid = source, source.GID, source.LID
		t.unlock()
	}
	peer := t.sender(h.conn.Route(), told)
	remote, err := t.Remote(dcm.Message{
		Type: told.From.Type, QPN: told.From.QPN, GID: peer.gid, LID: peer.lid, MTU: told.MTU, ReadDepth: told.ReadDepth,
		Extension: dcm.Extension{NeedsGRH: told.NeedsGRH},
	}, h.source, local)
	// A peer that dies just after one write is found out when the next has timed out.
	remote.KeepAlive, remote.KeepAliveTimeout = t.Config.KeepAlive/2, t.Config.KeepAlive/2
	return remote, err
}

// step runs a call of the machine's and moves the record on, unless either has ended.
func (h *handshake) step(call func() bool, to record.State) error {
	h.t.mu.Lock()
	defer h.t.unlock()
	if h.record.Err() == nil && call() && h.record.Advance(to) {
		return nil
	}
	return h.record.Err()
}

func (h *handshake) Confirm() error { return h.step(h.conn.Confirm, record.Connected) }

func (h *handshake) Accept(ctx context.Context, local cm.Offer) error {
	reply := h.t.Message(local, h.source)
	if err := h.step(func() bool { return h.conn.Accept(reply) }, record.Accepted); err != nil {
		return err
	}
	return h.record.Await(ctx, record.Connected)
}

func (h *handshake) Reject(privateData []byte) error {
	h.t.mu.Lock()
	defer h.t.unlock()
	if h.record.Err() == nil && h.conn.Reject(privateData) {
		h.record.Mark(record.ErrRejected)
		return nil
	}
	return h.record.Err()
}

func (h *handshake) Fail(cause error) {
	h.t.mu.Lock()
	defer h.t.unlock()
	h.failLocked(cause)
}

func (h *handshake) failLocked(cause error) {
	h.record.Mark(cause)
	if h.conn != nil {
		h.conn.Abort()
	}
	h.dial.wake()
}

// Retire ends the exchange of a record that its UD endpoint or a context has marked.
func (h *handshake) Retire() { h.Fail(record.ErrDestroyed) }

func (h *handshake) End(clean bool) {
	t := h.t
	t.mu.Lock()
	defer t.unlock()
	if clean && !h.conn.IsClosing() {
		h.conn.Close()
		if h.conn.IsClosing() {
			h.disconnected = make(chan struct{})
			t.cleanCloses++
		}
	}
	h.failLocked(record.ErrDestroyed)
}

// Release waits for the DREP, but not from a peer that already owes one.
func (h *handshake) Release() {
	t, peer := h.t, h.conn.Route().Peer
	t.mu.Lock()
	disconnected, hopeless := h.disconnected, t.overdue[peer] > 0 || t.err != nil
	t.unlock()
	if disconnected == nil || hopeless {
		return
	}
	select {
	case <-disconnected:
	case <-time.After(closeWait):
		t.mu.Lock()
		defer t.unlock()
		if h.disconnected != nil && !h.overdue {
			h.overdue = true
			t.overdue[peer]++
		}
	}
}

func (h *handshake) finishClose() {
	if h.disconnected == nil {
		return
	}
	t, peer := h.t, h.conn.Route().Peer
	close(h.disconnected)
	h.disconnected = nil
	t.cleanCloses--
	if h.overdue {
		t.overdue[peer]--
	}
	if t.overdue[peer] == 0 {
		delete(t.overdue, peer)
	}
}

// Notify runs under t.mu.
func (h *handshake) Notify(e exchange.Event) {
	switch r := &h.record; e {
	case exchange.Replied:
		h.t.lastAlive, h.t.lastAliveAt = h.conn.Route().Peer, time.Now()
		r.Advance(record.RTUPending)
	case exchange.Established:
		r.Advance(record.Connected)
	case exchange.Rejected:
		r.Mark(&RejectError{PrivateData: h.conn.Told().PrivateData})
	case exchange.Refused:
		r.Mark(fmt.Errorf("%w (ucm carries no reason, so see the listener's error)", &RejectError{ByManager: true}))
	case exchange.NoListener:
		if h.dial != nil {
			h.dial.noListener = true // the dial decides, since the listener may have moved
		}
	case exchange.Displaced:
		r.Mark(errDisplaced)
	case exchange.ListenerClosed:
		r.Mark(record.ErrListenerClosed)
	case exchange.PeerLeft:
		r.Mark(record.ErrPeerLeft)
	case exchange.PeerClosed:
		r.Disconnect(nil)
	case exchange.PeerAborted:
		r.Disconnect(errPeerAborted)
	case exchange.TimedOut:
		r.Expire(record.Connected, h.t.Config.HandshakeTimeout)
		h.finishClose()
	case exchange.Acknowledged:
		h.finishClose()
	}
	h.dial.wake()
}
