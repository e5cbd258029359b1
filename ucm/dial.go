package ucm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"time"

	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/exchange"
	"github.com/purerdma/purerdma/internal/lookup"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/uverbs"
)

const (
	// A dial that has had no answer checks the look-up's after firstCheck, and then
	// after twice as long each time.
	firstCheck, longestCheck = 250 * time.Millisecond, 2 * time.Second
	// pingTime is how long a handshake QP has to show that it is there.
	pingTime = 300 * time.Millisecond
)

// attempt is a dial to one address.
type attempt struct {
	*handshake
	offer           cm.Offer
	began, deadline time.Time
	// silent is set while the listener's handshake QP leaves pings unanswered.
	silent bool

	// t.mu guards these. waiting ends with the answer to the current request.
	waiting    context.Context
	answered   context.CancelFunc
	noListener bool
}

func (d *attempt) wake() {
	if d != nil && d.answered != nil {
		d.answered()
	}
}

func (t *transport) Dial(ctx context.Context, address string, local cm.Offer) (cm.Handshake, error) {
	if !isLiteral(address) {
		return cm.TryEach(ctx, address, func(addr netip.AddrPort) (cm.Handshake, error) {
			to := Addr{gid: addr.Addr().As16(), port: uint32(addr.Port())}
			return t.try(ctx, to, local, func(d *attempt) error { return d.dialFound(ctx, addr) })
		})
	}
	to, name, err := parseLiteral(address)
	if err != nil {
		return nil, err
	}
	dial := func(addr netip.AddrPort) (cm.Handshake, error) {
		to.gid = addr.Addr().As16()
		if t.qp.infiniBand && to.lid != 0 && (name != "" || addr.Addr().Is4()) {
			to.gid = uverbs.GID{} // an address of IPoIB is no GID, and the LID is enough
		}
		return t.try(ctx, to, local, func(d *attempt) error { return d.dialLiteral(ctx, to) })
	}
	if name == "" {
		return dial(to.AddrPort())
	}
	return cm.TryEach(ctx, name, dial)
}

// try runs dial with a new record.
func (t *transport) try(ctx context.Context, to Addr, local cm.Offer, dial func(*attempt) error) (cm.Handshake, error) {
	h, now := &handshake{t: t, remote: to}, time.Now()
	d := &attempt{handshake: h, offer: local, began: now, deadline: now.Add(t.Config.HandshakeTimeout)}
	h.dial = d
	if err := t.Records.Add(&h.record, record.ConnPending, h); err != nil {
		return nil, err
	}
	err := dial(d)
	t.mu.Lock()
	if err != nil {
		h.failLocked(err)
	}
	h.dial = nil
	t.unlock()
	if err != nil {
		verbs.AwaitCleanUp(ctx, h.record.Reaped())
		return nil, err
	}
	return h, nil
}

func (d *attempt) dialLiteral(ctx context.Context, to Addr) error {
	t := d.t
	if ip := to.gid.Addr(); ip.IsLoopback() || ip.IsUnspecified() && (!t.qp.infiniBand || to.lid == 0) {
		own, err := t.GIDs.Pick(route.Want{})
		if err != nil {
			return err
		}
		if to.gid = own.GID; to.lid == 0 {
			to.lid = own.LID
		}
	}
	if t.qp.infiniBand && to.lid == 0 {
		return fmt.Errorf("port %d of %s is InfiniBand, so the address needs its LID, as in %v/513: %w",
			t.Port, t.Device.Name(), to, os.ErrInvalid)
	}
	if err := d.request(ctx, to, netip.Addr{}); err != nil {
		return err
	}
	<-d.waiting.Done()
	return d.outcome(ctx)
}

// dialFound dials the listener that the look-up finds at addr. If that has moved,
// as it does when its process restarts, it follows.
func (d *attempt) dialFound(ctx context.Context, addr netip.AddrPort) error {
	bounded, cancel := context.WithDeadlineCause(ctx, d.deadline, os.ErrDeadlineExceeded)
	defer cancel()
	found, err := d.t.find(bounded, addr, lookup.Lifetime)
	hasData := len(d.offer.PrivateData) > 0
	for err == nil {
		if !hasData {
			d.offer.PrivateData = []byte(found.Ticket) // only a listener of package rdmanet gives one
		}
		if err = d.request(ctx, addrOf(found.Answer), found.Local); err != nil {
			break
		}
		if found, err = d.watch(addr, found); err != nil || addrOf(found.Answer) != d.remote {
			continue
		}
		if !d.hasNoListener() {
			err = d.outcome(ctx)
			if _, answered := errors.AsType[*RejectError](err); err != nil && !answered {
				d.t.answers.Forget(addr) // ctx may have ended before watch could check it
			}
			return err
		}
		d.t.answers.Forget(addr)
		if found, err = d.t.find(bounded, addr, lookup.Lifetime); err == nil && addrOf(found.Answer) == d.remote {
			return d.outcome(ctx)
		}
	}
	return err
}

// watch waits for the answer to the request, and then returns found. Meanwhile it
// asks the look-up again, and returns sooner if the listener has moved or gone.
func (d *attempt) watch(addr netip.AddrPort, found lookup.Result) (lookup.Result, error) {
	for interval := firstCheck; ; interval = min(2*interval, longestCheck) {
		select {
		case <-d.waiting.Done():
			return found, nil
		case <-time.After(interval):
		}
		// If only the look-up's port is closed, the request may still be answered.
		limited, cancel := context.WithTimeout(d.waiting, longestCheck)
		now, err := d.t.find(limited, addr, interval)
		cancel()
		if err == nil && addrOf(now.Answer) != d.remote && d.withdraw() {
			return now, nil
		}
		gone := errors.Is(err, sys.ECONNREFUSED)
		if gone || interval > firstCheck {
			d.ping(gone)
		}
		if gone && d.silent && d.withdraw() {
			return found, err
		}
	}
}

// withdraw takes the request back, and reports false if it has been answered.
func (d *attempt) withdraw() bool {
	d.t.mu.Lock()
	defer d.t.unlock()
	if d.waiting.Err() != nil {
		return false
	}
	d.conn.Abort()
	d.answered()
	return true
}

// ping sets d.silent. Unless fresh is set, any answer since the dial began will do.
func (d *attempt) ping(fresh bool) {
	t, to := d.t, d.conn.Route()
	p := pinger{t, to.Peer, make(chan bool, 1)}
	t.mu.Lock()
	alive := !fresh && t.lastAlive == to.Peer && t.lastAliveAt.After(d.began)
	sent := !alive && t.machine.Ping(to, time.Now().Add(pingTime), p) == nil
	t.unlock()
	if !sent {
		d.silent = false
		return
	}
	select {
	case alive := <-p.alive:
		d.silent = !alive
	case <-d.waiting.Done():
	}
}

type pinger struct {
	t     *transport
	peer  exchange.Peer
	alive chan bool
}

func (p pinger) Notify(e exchange.Event) {
	if e == exchange.Acknowledged {
		p.t.lastAlive, p.t.lastAliveAt = p.peer, time.Now()
	}
	p.alive <- e == exchange.Acknowledged
}

func addrOf(a lookup.Answer) Addr { return Addr{a.GID, uint32(a.Port), a.QPN, a.LID} }

func (t *transport) link() lookup.Link {
	if t.qp.infiniBand {
		return lookup.InfiniBand
	}
	return lookup.Ethernet
}

func (t *transport) find(ctx context.Context, addr netip.AddrPort, maxAge time.Duration) (lookup.Result, error) {
	found, err := t.answers.Find(t.GIDs.Via(ctx, addr.Addr()), addr, maxAge, func(local netip.Addr) (lookup.Question, error) {
		offer, err := t.GIDs.Offer(local, addr.Addr())
		if offer.Choices == nil {
			offer.Choices = []route.Source{offer.Plain}
		}
		question := lookup.Question{Link: t.link()}
		for _, source := range offer.Choices {
			question.GIDs = append(question.GIDs, source.GID)
		}
		return question, err
	})
	if refusal, ok := errors.AsType[*lookup.Refusal](err); ok {
		return found, &RejectError{ByManager: true, Reason: strconv.Quote(refusal.Reason)}
	}
	if errors.Is(err, sys.ENETUNREACH) {
		// A link that goes down takes its routes along.
		if portErr := t.GIDs.CheckPort(); portErr != nil {
			return found, fmt.Errorf("%w: %w", err, portErr)
		}
	}
	return found, err
}

// request sends a request. local is the address that the look-up left from, if there was one.
func (d *attempt) request(ctx context.Context, to Addr, local netip.Addr) error {
	t := d.t
	source, err := t.GIDs.Pick(route.Want{Local: local, Peer: to.gid})
	if err != nil {
		return err
	}
	// On InfiniBand the request has a GRH if the GID is known, since the peer's port may need one.
	way := t.qp.route(source.GID, to.gid, source.Type == uverbs.GIDTypeRoCEv1, to.lid, to.qpn)
	offer := t.Message(d.offer, source)

	t.mu.Lock()
	defer t.unlock()
	if err := errors.Join(t.err, d.record.Err()); err != nil {
		return err
	}
	conn, err := t.machine.Dial(way, dcm.End{Port: to.port, GID: to.gid, LID: to.lid}, offer, d.deadline, d.handshake)
	if err != nil {
		return err
	}
	d.conn, d.source, d.remote, d.noListener, d.silent = conn, source, to, false, false
	d.local = Addr{source.GID, conn.Local().Port, conn.Local().HandshakeQPN, source.LID}
	d.waiting, d.answered = context.WithCancel(ctx)
	d.record.Advance(record.RepPending)
	return nil
}

func (d *attempt) hasNoListener() bool {
	d.t.mu.Lock()
	defer d.t.unlock()
	return d.noListener
}

// outcome returns nil if the reply is in. d.waiting must have ended.
func (d *attempt) outcome(ctx context.Context) error {
	to := d.remote
	if d.hasNoListener() {
		reason := fmt.Sprintf("nothing listens on port %d of handshake QP %d", to.port, to.qpn)
		return fmt.Errorf("%w: %w", &RejectError{ByManager: true, Reason: reason}, sys.ECONNREFUSED)
	}
	err := d.record.Await(ctx, record.RTUPending)
	if !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	needs := "RoCE v2 needs UDP port 4791 open both ways"
	if d.source.Type != uverbs.GIDTypeRoCEv2 {
		needs = "both ports must be on one subnet"
	}
	switch sendErr := d.t.qp.sendError(d.conn.Route()); {
	case sendErr != nil:
		return fmt.Errorf("%w (the request could not be sent: %w)", err, sendErr)
	case d.silent:
		return fmt.Errorf("%w (%w: the look-up found %v, and that handshake QP does not answer GID %v; %s)",
			err, rc.ErrUnreachable, to, d.source.GID, needs)
	}
	return fmt.Errorf("%w (the request went from GID %v to %v)", err, d.source.GID, to)
}
