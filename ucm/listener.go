package ucm

import (
	"context"
	"net"

	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
)

// Listener yields the connection requests, RC and UD, that come to a port of
// the handshake QP. It is safe for concurrent use.
type Listener struct{ core manager.Listener }

// Listen listens on a port of the handshake QP, and answers the look-up on the UDP
// address of the same number. An empty host means every address, and port 0 any
// free one.
//
// The host limits only the look-up. Whoever reaches the device's port can dial
// the literal address, and an adapter has one listener for each port number.
func (a *Adapter) Listen(address string) (*Listener, error) {
	core, err := a.core.Listen(address)
	if err != nil {
		return nil, err
	}
	return &Listener{core}, nil
}

// ListenStream listens for [Adapter.DialStream], and gives an *rc.Conn for each.
// Handshakes run concurrently, and one that fails is only logged: Accept fails
// only once the listener is closed. Up to 128 streams wait for Accept.
func (a *Adapter) ListenStream(address string, cfg *rc.StreamConfig) (net.Listener, error) {
	return a.core.ListenStream(address, cfg)
}

// Addr returns the listener's [Addr], whose String is the literal form.
func (l *Listener) Addr() net.Addr { return l.core.Addr() }

// Next waits for a valid request. It fails only with ctx's error or
// net.ErrClosed, which comes with the cause if the device has failed. No queue pair
// exists until the request is accepted.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	core, err := l.core.Next(ctx)
	if err != nil {
		return nil, err
	}
	return &Request{core: core}, nil
}

// Close frees the port and refuses the requests that Next has not returned. Those
// that it has can still be answered, and connections live on. It is idempotent.
func (l *Listener) Close() error { return l.core.Close() }

// Request is a dialer that waits for an answer. It takes one, within
// [Config.HandshakeTimeout]; one that gets none is refused and leaks nothing.
// It is safe for concurrent use.
//
// An answer of the wrong kind, or with too much private data, fails and leaves
// the request open. Any other failure turns the dialer away.
type Request struct{ core manager.Request }

// PrivateData returns what the dialer sent. It belongs to the caller.
func (r *Request) PrivateData() []byte { return r.core.PrivateData() }

// RemoteAddr returns the dialer's [Addr].
func (r *Request) RemoteAddr() net.Addr { return r.core.RemoteAddr() }

// IsUD reports whether the request is for [Request.AcceptUD].
func (r *Request) IsUD() bool { return r.core.IsUD() }

// Accept makes an endpoint, replies with privateData and waits for the dialer
// to confirm. ctx bounds the handshake, not the connection.
func (r *Request) Accept(ctx context.Context, privateData []byte, cfg *rc.Config) (*rc.Endpoint, error) {
	return r.core.Accept(ctx, privateData, cfg)
}

// AcceptPrepared is [Request.Accept] for an endpoint that rc.Prepare has made
// ahead of time on the adapter's device and port. It takes p over, even if it fails.
func (r *Request) AcceptPrepared(ctx context.Context, p *rc.Prepared, privateData []byte) (*rc.Endpoint, error) {
	return r.core.AcceptPrepared(ctx, p, privateData)
}

// AcceptUD answers with the address of u, and makes the dialer's endpoint a peer
// of it.
func (r *Request) AcceptUD(ctx context.Context, u *ud.Endpoint, privateData []byte) (*ud.Peer, error) {
	return r.core.AcceptUD(ctx, u, privateData)
}

// Reject turns the dialer away, who finds privateData in a [RejectError].
func (r *Request) Reject(privateData []byte) error { return r.core.Reject(privateData) }
