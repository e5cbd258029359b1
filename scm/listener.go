package scm

import (
	"context"
	"net"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/adapter"
	"github.com/purerdma/purerdma/internal/route"
	"github.com/purerdma/purerdma/rc"
)

// Listener yields the connection requests, RC and UD, that come to a TCP
// port. It is safe for concurrent use.
type Listener struct {
	adapter *Adapter
	inner   *cr.Listener
	child   *adapter.Child
}

// Listen listens on a TCP address. An empty host means every address, and port
// 0 any free one.
func (a *Adapter) Listen(address string) (*Listener, error) {
	l, err := adapter.Do(context.Background(), a.base, func(ctx context.Context) (*Listener, error) {
		addrs, err := route.Resolve(ctx, address)
		if err != nil {
			return nil, err
		}
		inner, err := a.base.Poller.Listen(addrs[0])
		if err != nil {
			return nil, route.ExplainSocket(addrs[0], err)
		}
		l := &Listener{a, inner, a.base.NewChild()}
		l.child.Own(l)
		return l, nil
	})
	return l, opError("listen on "+address, err)
}

// ListenStream listens for [Adapter.DialStream], and gives an *rc.Conn for each.
// Handshakes run concurrently, and one that fails is only logged: Accept fails
// only once the listener is closed. Up to 128 streams wait for Accept.
func (a *Adapter) ListenStream(address string, cfg *rc.StreamConfig) (net.Listener, error) {
	l, err := adapter.ListenStream(a.base, cfg, func() (adapter.Listener[*Request], error) { return a.Listen(address) })
	if err != nil {
		return nil, adapter.NetError("listen", err)
	}
	return l, nil
}

// Addr returns the *net.TCPAddr that the listener is bound to.
func (l *Listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.inner.Addr()) }

// Next waits for a valid request. It fails only with ctx's error or
// net.ErrClosed. No queue pair exists until the request is accepted.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	record, err := l.inner.Next(ctx)
	if err != nil {
		return nil, opError("next request", err)
	}
	return &Request{adapter: l.adapter, record: record, told: record.Peer()}, nil
}

// Close frees the port and drops the requests that Next has not returned. Those
// that it has can still be answered, and connections live on. It is idempotent.
func (l *Listener) Close() error {
	defer l.child.Disown()
	return opError("close a listener", l.inner.Close())
}
