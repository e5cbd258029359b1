package cr

import (
	"bytes"
	"context"
	"fmt"
)

// Accept answers a request from Listener.Next with reply, whose Type must be
// the request's, and waits for the dialer's confirmation. It succeeds even if
// the dialer disconnects straight after confirming. An RC record keeps its
// socket. A UD record closes it, and stays until Destroy.
//
// If Accept fails the record is destroyed, unless the failure is that the
// record had no request to answer.
func (r *Record) Accept(ctx context.Context, reply Message) error {
	if err := r.sendReply(ctx, reply); err != nil {
		return err
	}
	r.await(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.established {
		return nil
	}
	return r.failure()
}

func (r *Record) sendReply(ctx context.Context, reply Message) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.expect(StateAcceptingData, "Accept"); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return r.abort(err)
	}
	if reply.Type != r.peer.Type {
		return r.abort(fmt.Errorf("cannot accept a request for %v with a reply for %v", r.peer.Type, reply.Type))
	}
	b, err := encode(opReply, reply, r.local, r.peerVersion)
	if err != nil {
		return r.abort(err)
	}
	if err := r.transmit(b); err != nil {
		return err
	}
	r.request = nil
	r.setState(StateAccepted)
	return nil
}

// Reject turns a request down on the application's behalf and destroys the
// record. The dialer gets privateData in a RejectError. More than
// MaxPrivateData bytes are an error that leaves the request unanswered.
func (r *Record) Reject(privateData []byte) error {
	if err := checkPrivateData(len(privateData)); err != nil {
		return fmt.Errorf("cr: Reject: %w", err)
	}
	return r.turnDown(opReject, privateData, "Reject")
}

// Refuse turns a request down on the connection manager's behalf, as when no
// queue pair can be had, and destroys the record. The dialer gets a
// RejectError with ByManager set.
func (r *Record) Refuse() error { return r.turnDown(opRefuse, nil, "Refuse") }

func (r *Record) turnDown(o op, privateData []byte, call string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.expect(StateAcceptingData, call); err != nil {
		return err
	}
	if err := r.transmit(encodeRejection(o, r.request, privateData)); err != nil {
		return err
	}
	r.saidGoodbye = true
	r.mark(errAnswered)
	return nil
}

// takeRequest needs r.mu, as does all below.
func (r *Record) takeRequest() error {
	raw := r.in
	f, ok, err := r.take(opRequest)
	if ok {
		r.request, r.peer, r.peerVersion = raw[:f.size], f.Message, f.version
		r.setState(StateAcceptingData)
	}
	return err
}

// checkEarlyInput bounds what a dialer sends before it has the reply. A
// confirmation and a disconnect may wait for Accept, and nothing else.
func (r *Record) checkEarlyInput() error {
	if len(r.in) > readySize+len(disconnectWord) {
		return protocolErrorf("%d bytes follow the request", len(r.in))
	}
	return r.checkConfirmation()
}

func (r *Record) checkConfirmation() error {
	if bytes.HasPrefix(r.in, disconnectWord) {
		return errPeerLeft
	}
	_, err := decode(r.in, opReady)
	return err
}

func (r *Record) takeConfirmation() error {
	if err := r.checkConfirmation(); err != nil || len(r.in) < readySize {
		return err
	}
	r.in = r.in[readySize:]
	r.establish()
	return nil
}
