package rdmanet

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/lookup"
	"github.com/purerdma/purerdma/rc"
)

// offerLifetime is how long a listener keeps a port that has no connection, for a
// dialer that has had its answer.
const offerLifetime = 2 * time.Second

// offer is a listener's presence on one port, from the first look-up that leads there
// until the port is idle. It is the cm.Binding of its stream listener.
type offer struct {
	cm.UnlistedBinding
	l       *listener
	port    *port
	streams net.Listener
	timer   *time.Timer

	// l.mu guards these.
	used    time.Time
	holding bool // a stream waits for Accept
}

// offerAt returns the offer on the port that has the address local.
func (l *listener) offerAt(local netip.Addr) (*offer, error) {
	p, err := usePort(local, l.options)
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	o := l.offers[p]
	if o != nil {
		o.used = time.Now()
	}
	l.mu.Unlock()
	if o != nil {
		p.release()
		return o, nil
	}
	o = &offer{l: l, port: p, used: time.Now()}
	o.streams, err = cm.ListenUnlisted(p.Adapter, l.cfg, func(b cm.UnlistedBinding) cm.Binding {
		o.UnlistedBinding = b
		return o
	})
	if err != nil {
		p.release()
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.offers[p], o.timer = o, time.AfterFunc(offerLifetime, o.expire)
	l.forwarders.Go(o.forward)
	return o, nil
}

// answer lets an offer that does not work expire, however often dialers ask, so that
// the port is opened anew.
func (o *offer) answer(q lookup.Question, local netip.Addr) (lookup.Answer, error) {
	a, err := o.Answer(q, local)
	if err != nil {
		o.l.mu.Lock()
		defer o.l.mu.Unlock()
		o.used = time.Time{}
	}
	return a, err
}

// Next returns the next request that has a ticket.
func (o *offer) Next(ctx context.Context) (cm.Handshake, error) {
	for {
		h, err := o.UnlistedBinding.Next(ctx)
		if err != nil {
			return nil, err
		}
		if local, remote, ok := o.l.key.read(h.PrivateData()); ok {
			o.touch(func() {})
			return renamed{h, withPortOf(local, o.l.Addr()), withPortOf(remote, h.RemoteAddr())}, nil
		}
		_ = h.Reject([]byte("the request has no valid ticket")) // unless the dialer has left
	}
}

// touch runs change under l.mu, and starts the offer's lifetime again.
func (o *offer) touch(change func()) {
	o.l.mu.Lock()
	defer o.l.mu.Unlock()
	change()
	o.used = time.Now()
}

// forward has the offer's use of the port, and releases it when the streams end.
func (o *offer) forward() {
	defer o.port.release()
	for {
		c, err := o.streams.Accept()
		if err != nil {
			_ = o.streams.Close() // this waits for the call that ended Accept
			return
		}
		o.port.useAgain()
		o.touch(func() { o.holding = true })
		o.l.forward(newConn(c.(*rc.Conn), o.port), nil)
		o.touch(func() { o.holding = false })
	}
}

func (o *offer) expire() {
	busy := o.port.isBusy()
	o.l.mu.Lock()
	current := o.l.offers[o.port] == o
	idle := current && !busy && !o.holding && time.Since(o.used) >= offerLifetime
	if idle {
		delete(o.l.offers, o.port)
	} else if current {
		o.timer.Reset(offerLifetime / 2)
	}
	o.l.mu.Unlock()
	if idle {
		o.close()
	}
}

func (o *offer) close() {
	o.timer.Stop()
	_ = o.streams.Close() // it has no socket to fail
}
