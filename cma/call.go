package cma

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/abi"
)

// resolveTimeout bounds the search for a neighbour, and for a path. The kernel
// sits all of it out even though its three ARP requests fail in 3 s.
const resolveTimeout = 5 * time.Second

// attempt says what a call is to do.
type attempt struct {
	space    abi.PortSpace
	from, to abi.Sockaddr
	request  *abi.CMConnParam
	deadline time.Time
	// last tells that no other source will be tried if the route strays.
	last bool
}

// call is a dialer's handshake with one address, from one source.
type call struct {
	*id
	adapter *Adapter
	request *abi.CMConnParam

	// The reader sets route, and then sent.
	route abi.CMEnds
	sent  atomic.Bool
	reply *abi.CMEvent
}

// strayError tells of a route that leaves by another device or port.
type strayError struct{ from netip.Addr }

func (e strayError) Error() string { return fmt.Sprintf("the route leaves from %v", e.from) }

// place resolves the address and the route, sends the request, and waits for the reply.
// With an error the call, if there is one, tells only how far it got.
func (a *Adapter) place(ctx context.Context, try *attempt) (c *call, err error) {
	c = &call{adapter: a, request: try.request}
	if c.id, err = a.channel.newID(try.space, cr.StateConnPending); err != nil {
		return nil, err
	}
	if err = c.run(ctx, try); err == nil {
		c.setState(cr.StateRTUPending)
		return c, nil
	}
	if _, strayed := errors.AsType[strayError](err); strayed && !try.last {
		c.destroy(nil)
		return c, err
	}
	if c.destroy(err); !c.sent.Load() {
		err = a.explainResolve(err)
	}
	return c, err
}

func (c *call) run(ctx context.Context, try *attempt) (err error) {
	c.mu.Lock()
	c.advance = c.step
	c.mu.Unlock()
	c.after(time.Until(try.deadline), c.expire)
	if err := c.do(func(cm *abi.CM, h abi.CMID) error { return cm.ResolveAddr(h, try.from, try.to, resolveTimeout) }); err != nil {
		return addressError(err)
	}
	want := abi.CMConnectResponse
	if try.space == abi.PortSpaceUDP {
		want = abi.CMEstablished
	}
	if c.reply, err = c.next(ctx); err == nil && c.reply.Type != want {
		return eventError(c.reply)
	}
	return err
}

// step runs on the reader. None of its commands waits, and taking them there spares
// the dialer two wake-ups.
func (c *call) step(event *abi.CMEvent) (taken bool, err error) {
	switch event.Type {
	case abi.CMAddrResolved:
		err := c.do(func(cm *abi.CM, h abi.CMID) error { return cm.ResolveRoute(h, resolveTimeout) })
		if errno, failed := errors.AsType[unix.Errno](err); failed {
			event.Type, event.Status = abi.CMRouteError, -int32(errno)
			return false, nil
		}
		return true, err
	case abi.CMRouteResolved:
		if c.route, err = c.id.route(); err != nil {
			return true, err
		}
		if !c.adapter.carries(&c.route) {
			return true, strayError{c.route.Local.AddrPort().Addr()}
		}
		c.sent.Store(true)
		c.setState(cr.StateRepPending)
		return true, c.do(func(cm *abi.CM, h abi.CMID) error { return cm.Connect(h, c.request) })
	}
	return false, nil
}

func (c *call) expire() {
	awaited := "the neighbour"
	if c.sent.Load() {
		awaited = "a reply (the listener is slow, or a firewall is blocking RoCE's UDP port 4791)"
	}
	c.fail(timedOut(awaited))
}
