package cr

import (
	"bytes"
	"context"
	"fmt"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/record"
)

// Accept answers a request from Listener.Next with reply, whose Type must be
// the request's, and waits for the dialer's confirmation. It succeeds even if
// the dialer disconnects straight after confirming. An RC record keeps its
// socket. A UD record closes it, and stays until Destroy.
//
// If Accept fails the record is destroyed, unless the failure is that the
// record had no request to answer.
func (r *Record) Accept(ctx context.Context, reply Message) error {
	if err := r.conn().sendReply(ctx, reply); err != nil {
		return err
	}
	return r.describe(r.base().Await(ctx, record.Connected))
}

func (c *conn) sendReply(ctx context.Context, reply Message) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.expect(record.AcceptingData, "Accept"); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return c.abort(err)
	}
	if asked := QPType(c.peer.Type); reply.Type != asked {
		return c.abort(fmt.Errorf("cannot accept a request for %v with a reply for %v", asked, reply.Type))
	}
	b, err := dcm.EncodeFrame(dcm.OpReply, reply.wire(), c.local, c.peer.Version)
	if err != nil {
		return c.abort(err)
	}
	if err := c.send(b); err != nil {
		return err
	}
	c.request, c.heartbeats = nil, reply.wire().Heartbeats
	c.Advance(record.Accepted)
	if len(c.in) > 0 {
		c.p.records.Post(func() { c.locked(c.consume) })
	}
	return nil
}

// Reject turns a request down on the application's behalf and destroys the
// record. The dialer gets privateData in a RejectError. More than
// MaxPrivateData bytes are an error that leaves the request unanswered.
func (r *Record) Reject(privateData []byte) error {
	if err := dcm.CheckPrivateData(len(privateData)); err != nil {
		return fmt.Errorf("cr: Reject: %w", err)
	}
	return r.conn().sendRejection(dcm.OpReject, privateData, "Reject")
}

// Refuse turns a request down on the connection manager's behalf, as when no
// queue pair can be had, and destroys the record. The dialer gets a
// RejectError with ByManager set.
func (r *Record) Refuse() error { return r.conn().sendRejection(dcm.OpRefuse, nil, "Refuse") }

// RefuseWith is Refuse with as much of a reason as fits. Package scm reaches it through the record.
func (c *conn) RefuseWith(reason string) error {
	return c.sendRejection(dcm.OpRefuse, []byte(reason[:min(len(reason), MaxPrivateData)]), "Refuse")
}

func (c *conn) sendRejection(op dcm.Op, privateData []byte, call string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.expect(record.AcceptingData, call); err != nil {
		return err
	}
	if err := c.sendLast(dcm.RejectFrame(op, c.request, privateData)); err != nil {
		c.lost(err)
		return c.public().Err()
	}
	c.Mark(record.ErrRejected)
	return nil
}

func (c *conn) takeRequest() error {
	raw := c.in
	f, err := c.take(dcm.OpRequest)
	if f.Size == 0 {
		return err
	}
	c.request, c.peer = raw[:f.Size], f
	c.Advance(record.AcceptingData)
	c.limit(record.Connected, c.p.cfg.HandshakeTimeout)
	return c.listener.requests.Push(c.Record)
}

// checkEarlyInput bounds what a dialer sends before it has the reply. A
// confirmation and a disconnect may wait for Accept, and nothing else.
func (c *conn) checkEarlyInput() error {
	if len(c.in) > len(dcm.ReadyWord+dcm.DisconnectWord) {
		return protocolErrorf("%d bytes follow the request", len(c.in))
	}
	return c.checkConfirmation()
}

func (c *conn) checkConfirmation() error {
	if bytes.HasPrefix(c.in, []byte(dcm.DisconnectWord)) {
		return record.ErrPeerLeft
	}
	if _, err := dcm.DecodeFrame(c.in, dcm.OpReady); err != nil {
		return protocolErrorf("%w", err)
	}
	return nil
}

func (c *conn) takeConfirmation() error {
	if err := c.checkConfirmation(); err != nil || len(c.in) < len(dcm.ReadyWord) {
		return err
	}
	c.in = c.in[len(dcm.ReadyWord):]
	c.establish()
	return nil
}
