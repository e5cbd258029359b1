package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/ud"
)

const (
	// A reply is given up after one to two ticks, until replies prove to be slower.
	lossTick = 100 * time.Millisecond
	// At the end of a run, the replies that were given up get this long to come.
	lastCall = time.Second
	// UD has no disconnect, so a datagram with this immediate data says goodbye.
	// It is repeated in case it is lost.
	goodbye       = 0x62796521
	goodbyeCopies = 5
)

func (p plan) newUD(a *adapter) (*ud.Endpoint, error) {
	return a.NewUD(&ud.Config{MTU: p.mtu, Wait: p.wait})
}

// pingDatagrams times datagrams that the server sends back.
func (c *client) pingDatagrams(ctx context.Context) error {
	u, err := c.plan.newUD(c.adapter)
	if err != nil {
		return err
	}
	defer u.Close()
	if c.plan.size > u.MaxPayload() {
		return fmt.Errorf("a datagram of %d bytes is too large: the MTU is %d", c.plan.size, u.MaxPayload())
	}
	var peer *ud.Peer
	if err := c.handshake(ctx, func(ctx context.Context) (err error) {
		peer, err = c.adapter.DialUD(ctx, u, c.address, c.plan.encode())
		return err
	}); err != nil {
		return err
	}
	c.announce(endInfo{GID: u.LocalAddr().GID().String(), QPN: u.LocalAddr().QPN(), MTU: u.MaxPayload()},
		endInfo{Address: c.address, GID: peer.Addr.GID().String(), QPN: peer.Addr.QPN()})
	if _, err := decodeWelcome(peer.PrivateData); err == nil {
		defer sayGoodbye(u, peer.Addr)
	}
	p := &pinger{client: c, endpoint: u, server: peer.Addr, reply: make([]byte, u.MaxPayload())}
	return c.measure(ctx, p.run)
}

func sayGoodbye(u *ud.Endpoint, to ud.Addr) {
	ctx, cancel := context.WithTimeout(context.Background(), interruptGrace)
	defer cancel()
	for range goodbyeCopies {
		_ = u.SendToImm(ctx, nil, to, goodbye) // the server also has a timeout
	}
}

// pinger is a client's state over UD, where a reply may come late or never.
type pinger struct {
	*client
	endpoint *ud.Endpoint
	server   ud.Addr
	reply    []byte
	missing  [patternPeriod]bool // by iteration: counted as lost
	alarm    lossAlarm
}

func (p *pinger) run(ctx context.Context) error {
	waiting := p.alarm.arm(ctx)
	defer p.alarm.start()()
	i := 0
	for ; p.goesOn(i); i++ {
		p.alarm.iteration.Store(int64(i))
		p.missing[i%patternPeriod] = false
		if err := p.endpoint.SendTo(ctx, p.pattern.at(i), p.server); err != nil {
			return err
		}
		err := p.await(waiting, i)
		for errors.Is(err, context.Canceled) && ctx.Err() == nil {
			overdue := context.Cause(waiting) == overdueError(i)
			if waiting = p.alarm.arm(ctx); overdue {
				err = overdueError(i)
			} else { // the alarm was for a reply that came just in time
				err = p.await(waiting, i)
			}
		}
		switch err {
		case nil:
			p.lap()
		case overdueError(i):
			p.missing[i%patternPeriod] = true
			p.lost++
			p.skip()
		default:
			return err
		}
	}
	return p.awaitStragglers(ctx, i)
}

// await waits for the reply of iteration i.
func (p *pinger) await(ctx context.Context, i int) error {
	for {
		if current, err := p.receive(ctx, i); current || err != nil {
			return err
		}
	}
}

// receive takes one datagram: the reply of iteration i, or an earlier one.
func (p *pinger) receive(ctx context.Context, i int) (current bool, err error) {
	n, _, err := p.endpoint.RecvFrom(ctx, p.reply)
	if err != nil {
		return false, err
	}
	if err = p.pattern.check(i, p.reply[:n]); err == nil {
		return true, nil
	}
	j, ok := p.pattern.earlier(i, p.reply[:n])
	if !ok {
		return false, err
	}
	if missing := &p.missing[j%patternPeriod]; *missing {
		*missing = false
		p.lost--
		p.late++
		p.done.Add(1)
		p.alarm.patience.Add(1)
	}
	return false, nil
}

func (p *pinger) awaitStragglers(ctx context.Context, sent int) error {
	if p.lost == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, lastCall)
	defer cancel()
	for p.lost > 0 && ctx.Err() == nil {
		if _, err := p.receive(ctx, sent); err != nil && ctx.Err() == nil {
			return err
		}
	}
	if p.lost == sent {
		return fmt.Errorf("all %d datagrams were lost; the path must pass UDP port 4791 and %d bytes of payload", sent, p.plan.size)
	}
	return nil
}

// overdueError names the iteration whose reply is given up.
type overdueError int

func (e overdueError) Error() string { return fmt.Sprintf("no reply in iteration %d", int(e)) }

// lossAlarm cancels a context when an iteration takes too long. So a new context
// is needed for each loss, and not for each datagram.
type lossAlarm struct {
	iteration atomic.Int64
	patience  atomic.Int64 // in ticks, beyond the first

	mu     sync.Mutex
	cancel context.CancelCauseFunc
}

func (a *lossAlarm) arm(parent context.Context) (ctx context.Context) {
	a.mu.Lock()
	defer a.mu.Unlock()
	ctx, a.cancel = context.WithCancelCause(parent)
	return ctx
}

func (a *lossAlarm) start() (stop func()) {
	seen, ticks := int64(-1), int64(0)
	return every(lossTick, func() {
		if now := a.iteration.Load(); now != seen {
			seen, ticks = now, 0
		} else if ticks++; ticks > a.patience.Load() {
			a.mu.Lock()
			defer a.mu.Unlock()
			a.cancel(overdueError(now))
		}
	})
}

// echoDatagrams gives the client an endpoint of its own.
func (s *session) echoDatagrams(ctx context.Context) error {
	u, err := s.plan.newUD(s.adapter)
	if err != nil {
		return s.refuse("it cannot make a UD endpoint", err)
	}
	defer u.Close()
	var reply []byte
	if !s.foreign {
		if reply = (welcome{}).encode(); s.plan.size > u.MaxPayload() {
			return s.refuse(fmt.Sprintf("the datagram is too large for its MTU of %d", u.MaxPayload()), ud.ErrTooLarge)
		}
	}
	if _, err := s.request.AcceptUD(ctx, u, reply); err != nil {
		return err
	}
	buf := make([]byte, u.MaxPayload())
	err = s.watch(ctx, func(ctx context.Context) error {
		for {
			m, err := u.RecvMessage(ctx, buf)
			if err != nil || m.HasImm && m.Imm == goodbye {
				return err
			}
			if err := u.SendTo(ctx, buf[:m.Len], m.From); err != nil {
				return err
			}
			s.done.Add(1)
		}
	})
	if _, silent := errors.AsType[timeoutError](err); silent && s.foreign {
		return nil // it has no other way to leave
	}
	return err
}
