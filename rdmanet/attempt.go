package rdmanet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/lookup"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/ucm"
	"github.com/purerdma/purerdma/uverbs"
)

// attempt is one try to connect by RDMA.
type attempt struct {
	options
	to      peerKey
	cfg     *rc.StreamConfig
	reached atomic.Int32 // a stage

	// These are set before peers knows of the attempt.
	began    time.Time
	patience time.Duration
	timer    *time.Timer
}

type stage int32

const (
	beforeLookUp stage = iota
	lookingUp
	opening    // the device and the endpoint
	connecting // the request is on its way
)

func (a *attempt) stage() stage  { return stage(a.reached.Load()) }
func (a *attempt) enter(s stage) { a.reached.Store(int32(s)) }

// queries has dials to one address share a look-up. No answer is used twice, since
// it is the look-up that has the listener open its device.
var queries lookup.Cache

// run returns on time, and leaves a step that blocks to undo itself. If TCP may
// follow, it takes no more than half of the time that ctx has after the name's look-up.
func (a *attempt) run(ctx context.Context, patience time.Duration, tcpFollows bool) (net.Conn, error) {
	a.began, a.patience = time.Now(), patience
	if err := checkHost(); err != nil {
		return nil, err
	}
	addrs, err := a.resolve(ctx)
	if err != nil {
		return nil, err
	}
	limited, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	giveUp := func() { cancel(a.interrupted(os.ErrDeadlineExceeded, addrs[0].Port())) }
	if deadline, ok := ctx.Deadline(); ok && tcpFollows {
		defer time.AfterFunc(time.Until(deadline)/2, giveUp).Stop()
	}
	a.timer = time.AfterFunc(patience, giveUp)
	defer a.timer.Stop()
	defer peers.join(a)()

	done := make(chan accepted)
	go a.connect(limited, addrs, func(c net.Conn, err error) {
		select {
		case done <- accepted{c, err}:
		case <-limited.Done():
			if err == nil {
				_ = c.Close() // nothing was written to it
			}
		}
	})
	select {
	case result := <-done:
		if result.err == nil {
			peers.connected(a)
		}
		if result.err == nil || limited.Err() == nil {
			return result.conn, result.err
		}
	case <-limited.Done():
	}
	if ctx.Err() != nil {
		return nil, a.interrupted(ctx.Err(), addrs[0].Port())
	}
	return nil, context.Cause(limited)
}

func (a *attempt) resolve(ctx context.Context) ([]netip.AddrPort, error) {
	addrs, err := route.ResolveDial(ctx, a.to.address)
	addrs = slices.DeleteFunc(addrs, func(addr netip.AddrPort) bool {
		return a.to.network == "tcp4" && !addr.Addr().Is4() || a.to.network == "tcp6" && addr.Addr().Is4()
	})
	if err == nil && len(addrs) == 0 {
		err = &net.AddrError{Err: "no suitable address found", Addr: a.to.address}
	}
	return addrs, err
}

// interrupted says what the attempt was waiting for.
func (a *attempt) interrupted(cause error, udpPort uint16) error {
	switch a.stage() {
	case opening:
		return fmt.Errorf("the device was not ready in time: %w", cause)
	case connecting:
		return fmt.Errorf("the listener answered the look-up, but the RDMA handshake did not complete "+
			"(RoCE v2 needs UDP port 4791 open both ways): %w", cause)
	}
	return fmt.Errorf("no answer to the look-up on UDP port %d: %w", udpPort, cause)
}

// connect reports before it releases the port, since closing a device takes time.
//
// Each answer of the listener's starts the timer again, so that a slow host is not taken
// for a blocked path. Only the wait for the first RDMA packet tells of that, and it ends
// when the attempt was first due, unless that leaves it less than half of the patience.
func (a *attempt) connect(ctx context.Context, addrs []netip.AddrPort, report func(net.Conn, error)) {
	due := time.Now().Add(a.patience)
	a.enter(lookingUp)
	path, err := find(ctx, addrs)
	if err != nil {
		report(nil, err)
		return
	}
	a.enter(opening)
	a.timer.Reset(a.patience)
	p, err := usePort(path.toward(), a.options)
	if err != nil {
		report(nil, err)
		return
	}
	c, err := a.dial(ctx, p, path, due)
	if err != nil {
		report(nil, err)
		p.release()
		return
	}
	report(newConn(c, p), nil)
}

// found is a listener's answer, and the address that gave it.
type found struct {
	lookup.Result
	addr netip.AddrPort
}

// find asks each address in turn. If none has a listener, it returns the first error.
func find(ctx context.Context, addrs []netip.AddrPort) (_ found, first error) {
	for _, addr := range addrs {
		result, err := queries.Find(ctx, addr, 0, func(netip.Addr) (lookup.Question, error) { return lookup.Question{}, nil })
		if _, refused := errors.AsType[*lookup.Refusal](err); err == nil || refused {
			return found{result, addr}, err
		}
		if first == nil {
			first = err
		}
	}
	return found{}, first
}

// literal returns the listener's address in the form of ucm's that needs no look-up.
func (f *found) literal() string {
	return fmt.Sprintf("%v/%d/%d", netip.AddrPortFrom(uverbs.GID(f.GID).Addr(), f.Port), f.QPN, f.LID)
}

// toward returns the address whose route chooses the device. On RoCE that is the
// listener's GID, which may be on another network than the look-up took.
func (f *found) toward() netip.Addr {
	gid := uverbs.GID(f.GID).Addr()
	if f.Link == lookup.Ethernet && gid.IsGlobalUnicast() {
		return gid
	}
	return f.addr.Addr()
}

func (a *attempt) dial(ctx context.Context, p *port, path found, due time.Time) (*rc.Conn, error) {
	attr, err := p.Device().Port(p.Port())
	if err != nil {
		return nil, err
	}
	if theirs := uverbs.LinkLayer(path.Link); attr.LinkLayer != theirs {
		return nil, fmt.Errorf("port %d of %s is %v, and the listener's port is %v", p.Port(), p.Device().Name(), attr.LinkLayer, theirs)
	}
	return cm.DialStream(ctx, p.Adapter, a.cfg, func(ctx context.Context, t cm.Transport, local cm.Offer) (cm.Handshake, error) {
		a.enter(connecting)
		a.timer.Reset(max(time.Until(due), a.patience/2))
		local.PrivateData = []byte(path.Ticket)
		h, err := t.Dial(ctx, path.literal(), local)
		if err != nil {
			return nil, err
		}
		a.timer.Reset(a.patience)
		return renamed{h, withPortOf(path.Local, h.LocalAddr()), path.addr}, nil
	})
}

// reason classifies an error of run's.
func (a *attempt) reason(err error) reason {
	_, refusal := errors.AsType[*lookup.Refusal](err)
	_, rejection := errors.AsType[*ucm.RejectError](err)
	is := func(targets ...error) bool {
		return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
	}
	switch s := a.stage(); {
	case refusal || rejection:
		return refused
	case s == lookingUp && is(sys.ECONNREFUSED):
		return notOffered
	case s == lookingUp:
		return noAnswer
	case s == connecting:
		return unreachable
	case !is(uverbs.ErrUnavailable) && is(sys.ENOMEM, sys.EPERM, sys.EAGAIN, sys.ENOSPC, sys.EMFILE, sys.ENFILE):
		return noResources
	}
	return noDevice
}
