package cma

import (
	"bytes"
	"container/list"
	"context"
	"fmt"
	"net"
	"sync"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/adapter"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ud"
)

// Listener yields the requests that come to a port number: for connections in
// rdma_cm's TCP port space, and for UD in its UDP one. It is safe for concurrent
// use.
type Listener struct {
	adapter   *Adapter
	rc, ud    *id
	addr      *net.TCPAddr
	child     *adapter.Child
	closeOnce sync.Once

	arrived chan struct{} // holds a token while pending may not be empty, or err is set

	mu      sync.Mutex
	pending list.List // of *Request, the oldest first
	err     error
}

// Listen listens on an address of the adapter's device. Port 0 means any free
// one. An empty host means every address, and takes the port on all devices, but
// requests that come by another are refused. rdma_cm has no loopback address.
func (a *Adapter) Listen(address string) (*Listener, error) {
	l, err := adapter.Do(context.Background(), a.base, func(ctx context.Context) (*Listener, error) {
		addrs, err := route.Resolve(ctx, address)
		if err != nil {
			return nil, err
		}
		a.watchDevice()
		l := &Listener{adapter: a, child: a.base.NewChild(), arrived: make(chan struct{}, 1)}
		var bound abi.Sockaddr
		if l.rc, l.ud, bound, err = a.bindPair(addrs[0]); err != nil {
			return nil, err
		}
		l.addr = tcpAddr(bound, bound.Scope)
		for _, c := range []*id{l.rc, l.ud} {
			c.handleWith(func(event *abi.CMEvent) { l.handle(event, c == l.ud) })
			c.onFailure(l.fail)
			if err := c.do((*abi.CM).Listen); err != nil {
				_ = l.Close() // it never fails
				return nil, err
			}
		}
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

// handle runs on the reader.
func (l *Listener) handle(event *abi.CMEvent, isUD bool) {
	ch := l.adapter.channel
	switch event.Type {
	case abi.CMConnectRequest:
		c := ch.adopt(event.ID)
		if err := l.admit(c, event, isUD); err != nil {
			ch.later(func() { c.refuse(err) })
		}
	case abi.CMDeviceRemoval, abi.CMAddrChange:
		l.fail(eventError(event))
	}
}

func (l *Listener) admit(c *id, event *abi.CMEvent, isUD bool) (err error) {
	a := l.adapter
	r := &Request{listener: l, id: c, isUD: isUD}
	if r.route, err = c.route(); err != nil {
		return err
	}
	if !a.carries(&r.route) {
		return fmt.Errorf("the listener serves only %s, and %v is on another", a.where(), r.route.Local.AddrPort().Addr())
	}
	if isUD {
		r.privateData = bytes.Clone(event.UD.Private.Bytes())
		r.dialer = takeTrailer(r.privateData, ud.NewAddr(r.route.Remote.AddrPort().Addr().As16(), 0, abi.CMUDQKey))
	} else {
		told := event.Conn()
		r.readsIn, r.readsOut = told.ResponderResources, told.InitiatorDepth
		r.privateData = bytes.Clone(told.Private.Bytes())
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return l.err
	}
	if l.pending.Len() >= a.cfg.MaxPending {
		return errBacklog
	}
	r.place = l.pending.PushBack(r)
	c.after(a.cfg.HandshakeTimeout, r.expire)
	signal(l.arrived)
	return nil
}

// Addr returns the *net.TCPAddr that the listener is bound to.
func (l *Listener) Addr() net.Addr { return l.addr }

// Next waits for a request. It fails only with ctx's error or net.ErrClosed,
// which comes with the cause if the device or the address has gone. No queue
// pair exists until the request is accepted.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	for ctx.Err() == nil {
		if r, err := l.take(); r != nil || err != nil {
			return r, opError("next request", err)
		}
		select {
		case <-l.arrived:
		case <-ctx.Done():
		}
	}
	signal(l.arrived) // in case this caller has taken the token
	return nil, opError("next request", ctx.Err())
}

func (l *Listener) take() (*Request, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil || l.pending.Len() > 1 {
		signal(l.arrived) // for the next caller
	}
	if l.err != nil || l.pending.Len() == 0 {
		return nil, l.err
	}
	return l.pending.Remove(l.pending.Front()).(*Request), nil
}

// withdraw takes r out of the queue, if it is still there.
func (l *Listener) withdraw(r *Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pending.Remove(r.place)
}

// fail ends the listener for a cause from outside. Close is still needed.
func (l *Listener) fail(cause error) { l.end(fmt.Errorf("%w (%w)", cause, net.ErrClosed)) }

// end makes Next fail, and new requests be refused. It does not block.
func (l *Listener) end(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err == nil {
		l.err = cause
		signal(l.arrived)
	}
}

// Close frees the port and refuses the requests that Next has not returned. Those
// that it has can still be answered, and connections live on. It is idempotent.
func (l *Listener) Close() error {
	l.closeOnce.Do(func() {
		defer l.child.Disown()
		l.end(errListenerClosed)
		l.rc.destroy(nil)
		l.ud.destroy(nil)
		var waiting []*Request
		l.mu.Lock()
		for e := l.pending.Front(); e != nil; e = e.Next() {
			waiting = append(waiting, e.Value.(*Request))
		}
		l.mu.Unlock()
		for _, r := range waiting {
			r.drop(errListenerClosed)
		}
	})
	return nil
}
