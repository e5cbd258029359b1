package scm_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

var transports = []cmtest.Transport{cmtest.RC, cmtest.UD}

// party is one side of a handshake, in this process.
type party struct {
	*cmtest.Host
	side cmtest.Side
}

func newParty(t *testing.T) party {
	link := device.Require(t)
	h := cmtest.SCM.NewHostOn(t, link, link.Addr, cmtest.Options{HandshakeTimeout: 2 * cmtest.Patience})
	return party{h, cmtest.NewSide(t, h)}
}

type outcome func() (cmtest.Line, error)

func (p party) dial(ctx context.Context, transport cmtest.Transport, wire relay) outcome {
	return cmtest.Go(func() (cmtest.Line, error) { return p.side.Call(ctx, transport, wire.address, nil) })
}

// answer returns nil if no request gets through by that step.
func (p party) answer(ctx context.Context, at step) outcome {
	if at < beforeReply {
		return nil
	}
	return cmtest.Go(func() (cmtest.Line, error) {
		req, err := p.Listener.Next(ctx)
		if err != nil {
			return cmtest.Line{}, err
		}
		return p.side.Answer(ctx, req)
	})
}

func (p party) wantIdle(t *testing.T) {
	t.Helper()
	cmtest.Eventually(t, "no record is left", func() bool { return len(p.Stats().Handshakes.Records) == 0 })
	cmtest.Eventually(t, "only the UD endpoint's objects are left", func() bool {
		s := p.Stats().Objects
		return [4]int{s.QPs, s.CQs, s.MRs, s.AHs} == [4]int{1, 1, 1, 0}
	})
}

// wantDialerLeft checks what the listener's side made of it.
func wantDialerLeft(t *testing.T, answered outcome) {
	t.Helper()
	if answered != nil {
		assert.ErrorContains(t, errOf(answered()), "peer left before the handshake was complete")
	}
}

// wantListenerLeft checks what the dialer made of it. Its dial is done once it
// has confirmed.
func wantListenerLeft(t *testing.T, dialed outcome, transport cmtest.Transport, at step) {
	t.Helper()
	line, err := dialed()
	if at < beforeConfirmation {
		cmtest.WantError(t, err, cr.ErrNoReply, "dial")
		return
	}
	require.NoError(t, err)
	if transport == cmtest.RC {
		assert.ErrorIs(t, errOf(line.Read(nil)), rc.ErrPeerLost)
	}
	require.NoError(t, line.Close())
}

func atEveryStep(t *testing.T, test func(t *testing.T, transport cmtest.Transport, at step)) {
	for _, transport := range transports {
		for name, at := range steps {
			t.Run(fmt.Sprint(transport, " ", name), func(t *testing.T) { test(t, transport, at) })
		}
	}
}

func TestTheDialerCancelsAtEveryStep(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	dialer, listener := newParty(t), newParty(t)
	atEveryStep(t, func(t *testing.T, transport cmtest.Transport, at step) {
		ctx, cancel := context.WithCancel(cmtest.Context(t))
		defer cancel()
		wire := newRelay(t, listener.Link, listener.Address, at)
		dialed, answered := dialer.dial(ctx, transport, wire), listener.answer(cmtest.Context(t), at)
		wire.awaitStop(t)
		cancel()
		if line, err := dialed(); at < beforeConfirmation {
			cmtest.WantError(t, err, context.Canceled, "no reply")
			wantDialerLeft(t, answered)
		} else {
			// The context bounds the handshake, and not the connection.
			require.NoError(t, err)
			wire.resume()
			accepted, err := answered()
			require.NoError(t, err)
			require.NoError(t, errOf(line.Write([]byte("x"))))
			require.NoError(t, errOf(io.ReadFull(accepted, make([]byte, 1))))
			require.NoError(t, errors.Join(line.Close(), accepted.Close()))
		}
		dialer.wantIdle(t)
		listener.wantIdle(t)
	})
}

func TestTheListenerCancelsAtEveryStep(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	dialer, listener := newParty(t), newParty(t)
	atEveryStep(t, func(t *testing.T, transport cmtest.Transport, at step) {
		ctx, cancel := context.WithCancel(cmtest.Context(t))
		defer cancel()
		l, err := listener.Listen(cmtest.AnyPort(listener.Link.Addr))
		require.NoError(t, err)
		defer l.Close()
		listener.Listener = l
		wire := newRelay(t, listener.Link, l.Addr().String(), at)
		dialed, answered := dialer.dial(cmtest.Context(t), transport, wire), listener.answer(ctx, at)
		wire.awaitStop(t)
		if cancel(); answered != nil {
			cmtest.WantError(t, errOf(answered()), context.Canceled, "no confirmation")
		} else {
			require.NoError(t, l.Close()) // there is no call to cancel yet
		}
		wantListenerLeft(t, dialed, transport, at)
		dialer.wantIdle(t)
		listener.wantIdle(t)
	})
}

// One process is at every step of some handshake, on both sides, when it dies.
func TestEitherSideIsKilledAtEveryStep(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	ctx, survivor, victim := cmtest.Context(t), newParty(t), cmtest.SCM.StartAgent(t)
	var checks []func()
	for _, transport := range transports {
		for _, at := range steps {
			outgoing := newRelay(t, survivor.Link, victim.Address(transport), at)
			dialed := survivor.dial(ctx, transport, outgoing)
			outgoing.awaitStop(t)

			incoming := newRelay(t, survivor.Link, survivor.Address, at)
			victim.Call(t, transport, incoming.address)
			answered := survivor.answer(ctx, at)
			incoming.awaitStop(t)
			checks = append(checks, func() {
				wantListenerLeft(t, dialed, transport, at)
				if at >= beforeConfirmation {
					incoming.cut()
				}
				wantDialerLeft(t, answered)
			})
		}
	}
	victim.Kill()
	for _, check := range checks {
		check()
	}
	survivor.wantIdle(t)
}

func TestADialEndsWhenTheListenerLeavesDuringTheProbe(t *testing.T) {
	device.CheckLeaks(t)
	h := newHostWithFixedGID(t)
	l, err := net.Listen("tcp", cmtest.AnyPort(h.link.Addr))
	require.NoError(t, err)
	defer l.Close()
	dialed := cmtest.Go(func() (*rc.Endpoint, error) {
		return h.Dial(h.ctx, l.Addr().String(), nil, &rc.Config{AckTimeout: time.Hour, ProbeTimeout: time.Hour})
	})
	conn, err := l.Accept()
	require.NoError(t, err)
	require.NoError(t, errOf(io.ReadFull(conn, make([]byte, headerSize))))
	require.NoError(t, errOf(conn.Write(with(request(h.link), offOp+1, opReply)))) // for a QP that does not exist
	cmtest.Eventually(t, "the reply is in", func() bool { return h.Stats().Handshakes.Records[cr.StateRTUPending] == 1 })
	require.NoError(t, conn.Close())
	assert.ErrorContains(t, errOf(dialed()), "peer left before the handshake was complete")
	wantIdle(t, h.Adapter)
}
