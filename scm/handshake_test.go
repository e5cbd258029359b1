package scm_test

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
	"github.com/purerdma/purerdma/uverbs"
)

func TestExampleRuns(t *testing.T) { cmtest.RunExample(t, Example, "hello, client: ping\n") }

func counting(first byte, n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = first + byte(i)
	}
	return b
}

func TestPrivateDataGoesBothWays(t *testing.T) {
	rxe.CheckLeaks(t)
	h := newHost(t, scm.Config{})
	u, err := h.NewUD(nil)
	check(t, err)
	for _, sizes := range [][2]int{{0, 0}, {0, 68}, {68, 0}, {68, 68}, {1, 67}} {
		asked, answered := counting(0, sizes[0]), counting(100, sizes[1])
		want := func(what string, got, want []byte) {
			t.Helper()
			if !bytes.Equal(got, want) {
				t.Errorf("sizes %v: %s has %x; want %x", sizes, what, got, want)
			}
		}

		req, dialed := h.startDial(t, h.Adapter, asked, nil)
		wantEqual(t, "IsUD", req.IsUD(), false)
		want("the request", req.PrivateData(), asked)
		accepted, err := req.Accept(h.ctx, answered, nil)
		check(t, err)
		dialer, err := dialed()
		check(t, err)
		check(t, errors.Join(dialer.Close(), accepted.Close()))
		want("the accepted endpoint", accepted.PrivateData(), asked)
		want("the dialer's endpoint", dialer.PrivateData(), answered)

		found := cmtest.Go(func() (*ud.Peer, error) { return h.DialUD(h.ctx, u, h.address, asked) })
		req, err = h.listener.Next(h.ctx)
		check(t, err)
		wantEqual(t, "IsUD", req.IsUD(), true)
		byListener, err := req.AcceptUD(h.ctx, u, answered)
		check(t, err)
		byDialer, err := found()
		check(t, err)
		want("the listener's peer", byListener.PrivateData, asked)
		want("the dialer's peer", byDialer.PrivateData, answered)

		req, dialed = h.startDial(t, h.Adapter, asked, nil)
		check(t, req.Reject(answered))
		reject, ok := errors.AsType[*scm.RejectError](errOf(dialed()))
		if !ok || reject.ByManager {
			t.Fatalf("a rejected dial gave %v", errOf(dialed()))
		}
		want("the rejection", reject.PrivateData, answered)
		wantError(t, errOf(req.Accept(h.ctx, nil, nil)), net.ErrClosed, "has been answered")
	}
	check(t, u.Close())
	wantIdle(t, h.Adapter)
}

func TestTheSmallerMTUAndReadDepthAreAgreed(t *testing.T) {
	rxe.CheckLeaks(t)
	h := newHost(t, scm.Config{})
	small, large := &rc.Config{MTU: 256, ReadDepth: 7}, &rc.Config{MTU: 1024, ReadDepth: 2}
	for _, cfgs := range [][2]*rc.Config{{small, large}, {large, small}} {
		dialer, accepted := h.connect(t, h.Adapter, cfgs[0], cfgs[1])
		for ep, peer := range map[*rc.Endpoint]*rc.Endpoint{dialer: accepted, accepted: dialer} {
			wantEqual(t, "MTU", ep.Info().MTU, 256)
			wantEqual(t, "read depth", ep.Info().ReadDepth, 2)
			wantEqual(t, "remote QPN", ep.Info().RemoteQPN, peer.Info().QPN)

			// More reads than either side serves at once, each of several packets.
			memory := counting(1, 1000)
			grant, err := peer.Share(memory, rc.RemoteRead)
			check(t, err)
			region, err := ep.Register(make([]byte, 12*len(memory)))
			check(t, err)
			var reads []rc.Op
			for i := range 12 {
				buf, err := region.Slice(i*len(memory), len(memory))
				check(t, err)
				reads = append(reads, rc.ReadOp(buf, grant.Remote(), 0))
			}
			ticket, err := ep.Post(h.ctx, reads...)
			check(t, err)
			check(t, ep.Wait(h.ctx, ticket))
			wantEqual(t, "the reads are whole", bytes.Equal(region.Buffer().Bytes(), bytes.Repeat(memory, 12)), true)
		}
	}
}

func TestReceivesArePostedBeforeThePeerCanSend(t *testing.T) {
	rxe.CheckLeaks(t)
	h := newHost(t, scm.Config{})
	const depth = 15
	// The listener's Accept has not returned: it still waits for the confirmation.
	wire := newRelay(t, h.link, h.address, beforeConfirmation)
	dialed := cmtest.Go(func() (*rc.Endpoint, error) { return h.Dial(h.ctx, wire.address, nil, nil) })
	req, err := h.listener.Next(h.ctx)
	check(t, err)
	answered := cmtest.Go(func() (*rc.Endpoint, error) { return req.Accept(h.ctx, nil, nil) })
	dialer, err := dialed()
	check(t, err)
	fill := func(ep *rc.Endpoint) {
		for i := range depth {
			check(t, ep.Send(h.ctx, fmt.Append(nil, i)))
		}
		check(t, ep.Flush(h.ctx)) // which needs a receive for each, and no call by the peer
	}
	fill(dialer)
	wire.resume()
	accepted, err := answered()
	check(t, err)
	fill(accepted)
	for i := range depth {
		wantMessage(t, accepted, fmt.Sprint(i))
		wantMessage(t, dialer, fmt.Sprint(i))
	}
}

func TestTheSourceGIDFollowsTheAddress(t *testing.T) {
	rxe.CheckLeaks(t)
	link := rxe.RequireGuest(t)
	for _, c := range []struct {
		name   string
		listen netip.Addr
		dial   string
		gid    netip.Addr
	}{
		{"IPv4", link.Addr, link.Addr.String(), link.Addr},
		{"IPv6", link.Addr6, link.Addr6.String(), link.Addr6},
		{"link-local", link.LinkLocal, link.LinkLocal.String(), link.LinkLocal.WithZone("")},
		{"wildcard by IPv4", netip.IPv6Unspecified(), link.Addr.String(), link.Addr},
		{"wildcard by link-local", netip.IPv6Unspecified(), link.LinkLocal.String(), link.LinkLocal.WithZone("")},
		{"localhost", netip.IPv4Unspecified(), "localhost", link.Addr},
		{"localhost by IPv6 alone", netip.IPv6Loopback(), "localhost", link.Addr},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := newHostOn(t, link, c.listen, scm.Config{})
			h.address = net.JoinHostPort(c.dial, fmt.Sprint(h.listener.Addr().(*net.TCPAddr).Port))
			a, err := scm.OpenFor(h.ctx, h.address, nil)
			check(t, err)
			defer a.Close()
			dialer, accepted := h.connect(t, a, nil, nil)
			wantEqual(t, "the listener's GID", dialer.Info().Path.GID.Addr(), c.gid)
			wantEqual(t, "the dialer's GID", accepted.Info().Path.GID.Addr(), c.gid)
			wantEqual(t, "the dialer's address", accepted.RemoteAddr().String(), dialer.LocalAddr().String())
			wantEqual(t, "the listener's address", dialer.RemoteAddr().String(), accepted.LocalAddr().String())
		})
	}
}

func TestAFixedGIDIndexIsObeyed(t *testing.T) {
	rxe.CheckLeaks(t)
	linkLocal := rxe.RequireGuest(t).LinkLocal.WithZone("")
	fixed, free := newHost(t, scm.Config{GIDIndex: new(0)}), newHost(t, scm.Config{})
	dialer, accepted := free.connect(t, fixed.Adapter, nil, nil)
	wantEqual(t, "the dialer's GID", accepted.Info().Path.GID.Addr(), linkLocal)
	wantEqual(t, "the GID that the listener answers with", dialer.Info().Path.GID.Addr(), linkLocal)

	req, dialed := fixed.startDial(t, free.Adapter, nil, nil)
	wantError(t, errOf(req.Accept(fixed.ctx, nil, nil)), uverbs.ErrNoGID, "is IPv4")
	wantError(t, errOf(dialed()), nil, "no GID that reaches ours")
}

func TestBadArgumentsAreNamed(t *testing.T) {
	rxe.CheckLeaks(t)
	h, other := newHost(t, scm.Config{}), newHost(t, scm.Config{})
	open := func(cfg scm.Config) error { return errOf(scm.Open(h.link.Name, &cfg)) }
	dial := func(address string) error { return errOf(h.Dial(h.ctx, address, nil, nil)) }
	foreignUD, err := other.NewUD(nil)
	check(t, err)
	foreign, err := rc.Prepare(other.PD(), other.Port(), nil)
	check(t, err)
	check(t, other.listener.Close())
	for _, c := range []struct {
		err, target error
		text        string
	}{
		{errOf(scm.Open("nonesuch", nil)), uverbs.ErrNoDevice, "nonesuch"},
		{open(scm.Config{Port: 9}), os.ErrInvalid, "port"},
		{open(scm.Config{Port: -1}), os.ErrInvalid, "port"},
		{open(scm.Config{GIDIndex: new(200)}), uverbs.ErrNoGID, "200"},
		{open(scm.Config{GIDIndex: new(-1)}), nil, "-1"},
		{open(scm.Config{CommandRoute: 9}), nil, "Route"},
		{open(scm.Config{HandshakeTimeout: -time.Second}), nil, "HandshakeTimeout"},
		{open(scm.Config{MaxPending: -1}), nil, "MaxPending"},
		{errOf(scm.OpenFor(h.ctx, "7000", nil)), nil, "host:port"},
		{errOf(h.Listen("7000")), nil, "host:port"},
		{errOf(h.Listen(":70000")), nil, "invalid port"},
		{errOf(h.Listen(h.address)), syscall.EADDRINUSE, h.address},
		{errOf(h.ListenStream(":0", &rc.StreamConfig{ReadBuffer: 1})), os.ErrInvalid, "ReadBuffer"},
		{dial(""), nil, "host:port"},
		{dial("[fe80::1]:7000"), nil, "needs its interface"},
		{dial(other.address), syscall.ECONNREFUSED, other.address},
		{errOf(h.Dial(h.ctx, h.address, make([]byte, 69), nil)), os.ErrInvalid, "69 bytes of private data"},
		{errOf(h.Dial(h.ctx, h.address, nil, &rc.Config{MTU: 1000})), os.ErrInvalid, "MTU"},
		{errOf(h.DialPrepared(h.ctx, nil, h.address, nil)), os.ErrInvalid, "not prepared on this adapter"},
		{errOf(h.DialPrepared(h.ctx, foreign, h.address, nil)), os.ErrInvalid, "not prepared on this adapter"},
		{errOf(h.DialStream(h.ctx, h.address, &rc.StreamConfig{WriteBuffer: -1})), os.ErrInvalid, "WriteBuffer"},
		{errOf(h.NewUD(&ud.Config{MaxPeers: -1})), os.ErrInvalid, "MaxPeers"},
		{errOf(h.DialUD(h.ctx, nil, h.address, nil)), os.ErrInvalid, "not from this adapter"},
		{errOf(h.DialUD(h.ctx, foreignUD, h.address, nil)), os.ErrInvalid, "not from this adapter"},
	} {
		wantError(t, c.err, c.target, c.text)
	}
	wantIdle(t, h.Adapter)
	wantEqual(t, "handshakes begun", h.Stats().Handshakes.Reaped, 1) // the one that was refused
}

func TestAMistakenAnswerLeavesTheRequestOpen(t *testing.T) {
	rxe.CheckLeaks(t)
	h := newHost(t, scm.Config{})
	req, dialed := h.startDial(t, h.Adapter, nil, nil)
	wantError(t, errOf(req.AcceptUD(h.ctx, nil, nil)), os.ErrInvalid, "see IsUD")
	wantError(t, errOf(req.Accept(h.ctx, make([]byte, 69), nil)), os.ErrInvalid, "69 bytes")
	wantError(t, req.Reject(make([]byte, 69)), os.ErrInvalid, "69 bytes")
	check(t, h.listener.Close()) // nor does this end it
	check(t, errOf(req.Accept(h.ctx, nil, nil)))
	check(t, errOf(dialed()))
}

func TestAnAnswerThatFailsTurnsTheDialerAway(t *testing.T) {
	rxe.CheckLeaks(t)
	h := newHost(t, scm.Config{})
	req, dialed := h.startDial(t, h.Adapter, nil, nil)
	wantError(t, errOf(req.Accept(h.ctx, nil, &rc.Config{RecvDepth: -1})), os.ErrInvalid, "RecvDepth")
	if reject, ok := errors.AsType[*scm.RejectError](errOf(dialed())); !ok || !reject.ByManager {
		t.Errorf("the dialer got %v; want a rejection by the manager", errOf(dialed()))
	}
	wantIdle(t, h.Adapter)
}
