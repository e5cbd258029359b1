package main

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/ud"
)

const (
	// A datagram with no reply after this long is lost. Each late reply adds as much again.
	lossTimeout = 100 * time.Millisecond
	// lateReplyWait is how long the end of a run waits for replies counted as lost.
	lateReplyWait = time.Second
	// UD has no disconnect, so a datagram with this immediate data ends a run.
	// It is repeated in case it is lost.
	endOfRunImm    = 0x62796521
	endOfRunCopies = 5
)

// pingDatagrams times datagrams that the server sends back.
func (c *client) pingDatagrams(ctx context.Context) error {
	u, err := c.adapter.NewUD(&ud.Config{MTU: c.plan.mtu, Wait: c.plan.wait})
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
	c.recordEnds(endInfo{GID: u.LocalAddr().GID().String(), QPN: u.LocalAddr().QPN(), MTU: u.MaxPayload()},
		endInfo{Address: c.address, GID: peer.Addr.GID().String(), LID: peer.Addr.LID(), QPN: peer.Addr.QPN()})
	if _, err := decodeAcceptData(peer.PrivateData); err == nil {
		defer sendEndOfRun(u, peer.Addr)
	}
	p := &pinger{client: c, endpoint: u, server: peer.Addr, reply: make([]byte, u.MaxPayload())}
	return c.measure(ctx, p.run)
}

func sendEndOfRun(u *ud.Endpoint, to ud.Addr) {
	ctx, cancel := context.WithTimeout(context.Background(), interruptGrace)
	defer cancel()
	for range endOfRunCopies {
		_ = u.SendToImm(ctx, nil, to, endOfRunImm) // the server also has a timeout
	}
}

// pinger is a client's state over UD, where a reply may come late or never.
type pinger struct {
	*client
	endpoint *ud.Endpoint
	server   ud.Addr
	reply    []byte
	sent     atomic.Int64
	awaiting bool                // the last datagram has no reply yet, and is not counted as lost
	missing  [patternPeriod]bool // by iteration: counted as lost
}

// run needs a new context after each loss or late reply, and not for each datagram.
func (p *pinger) run(ctx context.Context) error {
	for p.awaiting || p.shouldRun(int(p.sent.Load())) {
		err := withStallTimeout(ctx, time.Duration(1+p.late)*lossTimeout, &p.sent, func(recvCtx context.Context) error {
			return p.exchange(ctx, recvCtx)
		})
		stall, stalled := errors.AsType[stallError](err)
		if err != nil && (!stalled || ctx.Err() != nil) {
			return err
		}
		if stalled && stall.progress == p.sent.Load() { // else the timeout was for an earlier datagram
			p.missing[(stall.progress-1)%patternPeriod], p.awaiting = true, false
			p.lost++
			p.readClock()
		}
	}
	return p.awaitLateReplies(ctx, int(p.sent.Load()))
}

// exchange runs round trips until the run ends or a late reply raises the timeout.
func (p *pinger) exchange(sendCtx, recvCtx context.Context) error {
	for late := p.late; p.late == late; {
		sent := int(p.sent.Load())
		if p.awaiting {
			current, err := p.receive(recvCtx, sent-1)
			if err != nil {
				return err
			}
			if current {
				p.awaiting = false
				p.recordOne()
			}
			continue
		}
		if !p.shouldRun(sent) {
			break
		}
		if err := p.endpoint.SendTo(sendCtx, p.pattern.at(sent), p.server); err != nil {
			return err
		}
		p.missing[sent%patternPeriod], p.awaiting = false, true
		p.sent.Add(1)
	}
	return nil
}

// receive takes one datagram: the reply of iteration i, or an earlier one.
func (p *pinger) receive(ctx context.Context, i int) (current bool, err error) {
	n, _, err := p.endpoint.RecvFrom(ctx, p.reply)
	if err != nil {
		return false, err
	}
	err = p.pattern.check(i, p.reply[:n])
	if err == nil {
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
	}
	return false, nil
}

func (p *pinger) awaitLateReplies(ctx context.Context, sent int) error {
	ctx, cancel := context.WithTimeout(ctx, lateReplyWait)
	defer cancel()
	for p.lost > 0 && ctx.Err() == nil {
		if _, err := p.receive(ctx, sent); err != nil && ctx.Err() == nil {
			return err
		}
	}
	if sent > 0 && p.lost == sent {
		return fmt.Errorf("all %d datagrams were lost; the path must pass %d bytes of payload and, on RoCE, UDP port 4791", sent, p.plan.size)
	}
	return nil
}

// echoDatagrams gives the client an endpoint of its own.
func (s *session) echoDatagrams(ctx context.Context) error {
	u, err := s.adapter.NewUD(&ud.Config{MTU: s.plan.mtu, Wait: s.plan.wait})
	if err != nil {
		return s.refuse("it cannot make a UD endpoint", err)
	}
	defer u.Close()
	var reply []byte
	if !s.foreign {
		reply = acceptData{}.encode()
		if s.plan.size > u.MaxPayload() {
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
			if err != nil || m.HasImm && m.Imm == endOfRunImm {
				return err
			}
			if err := u.SendTo(ctx, buf[:m.Len], m.From); err != nil {
				return err
			}
			s.done.Add(1)
		}
	})
	if _, silent := errors.AsType[stallError](err); silent && s.foreign {
		return nil // a foreign client sends no end of run
	}
	return err
}
