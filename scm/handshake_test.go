package scm_test

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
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
	device.CheckLeaks(t)
	h := newHost(t, scm.Config{})
	u, err := h.NewUD(nil)
	require.NoError(t, err)
	for _, sizes := range [][2]int{{0, 0}, {0, 68}, {68, 0}, {68, 68}, {1, 67}} {
		asked, answered := counting(0, sizes[0]), counting(100, sizes[1])
		want := func(what string, got, want []byte) {
			t.Helper()
			if !bytes.Equal(got, want) {
				t.Errorf("sizes %v: %s has %x; want %x", sizes, what, got, want)
			}
		}

		req, dialed := h.startDial(t, h.Adapter, asked, nil)
		assert.Equal(t, false, req.IsUD(), "IsUD")
		want("the request", req.PrivateData(), asked)
		accepted, err := req.Accept(h.ctx, answered, nil)
		require.NoError(t, err)
		dialer, err := dialed()
		require.NoError(t, err)
		require.NoError(t, errors.Join(dialer.Close(), accepted.Close()))
		want("the accepted endpoint", accepted.PrivateData(), asked)
		want("the dialer's endpoint", dialer.PrivateData(), answered)

		found := cmtest.Go(func() (*ud.Peer, error) { return h.DialUD(h.ctx, u, h.address, asked) })
		req, err = h.listener.Next(h.ctx)
		require.NoError(t, err)
		assert.Equal(t, true, req.IsUD(), "IsUD")
		byListener, err := req.AcceptUD(h.ctx, u, answered)
		require.NoError(t, err)
		byDialer, err := found()
		require.NoError(t, err)
		want("the listener's peer", byListener.PrivateData, asked)
		want("the dialer's peer", byDialer.PrivateData, answered)

		req, dialed = h.startDial(t, h.Adapter, asked, nil)
		require.NoError(t, req.Reject(answered))
		reject, ok := errors.AsType[*scm.RejectError](errOf(dialed()))
		if !ok || reject.ByManager {
			t.Fatalf("a rejected dial gave %v", errOf(dialed()))
		}
		want("the rejection", reject.PrivateData, answered)
		cmtest.WantError(t, errOf(req.Accept(h.ctx, nil, nil)), net.ErrClosed, "has been answered")
	}
	require.NoError(t, u.Close())
	wantIdle(t, h.Adapter)
}

func TestTheSmallerMTUAndReadDepthAreAgreed(t *testing.T) {
	device.CheckLeaks(t)
	h := newHost(t, scm.Config{})
	small, large := &rc.Config{MTU: 256, ReadDepth: 7}, &rc.Config{MTU: 1024, ReadDepth: 2}
	for _, cfgs := range [][2]*rc.Config{{small, large}, {large, small}} {
		dialer, accepted := h.connect(t, h.Adapter, cfgs[0], cfgs[1])
		for ep, peer := range map[*rc.Endpoint]*rc.Endpoint{dialer: accepted, accepted: dialer} {
			assert.EqualValues(t, 256, ep.Info().MTU, "MTU")
			assert.EqualValues(t, 2, ep.Info().ReadDepth, "read depth")
			assert.Equal(t, peer.Info().QPN, ep.Info().RemoteQPN, "remote QPN")

			// More reads than either side serves at once, each of several packets.
			memory := counting(1, 1000)
			grant, err := peer.Share(memory, rc.RemoteRead)
			require.NoError(t, err)
			region, err := ep.Register(make([]byte, 12*len(memory)))
			require.NoError(t, err)
			var reads []rc.Op
			for i := range 12 {
				buf, err := region.Slice(i*len(memory), len(memory))
				require.NoError(t, err)
				reads = append(reads, rc.ReadOp(buf, grant.Remote(), 0))
			}
			ticket, err := ep.Post(h.ctx, reads...)
			require.NoError(t, err)
			require.NoError(t, ep.Wait(h.ctx, ticket))
			assert.Equal(t, true, bytes.Equal(region.Buffer().Bytes(), bytes.Repeat(memory, 12)), "the reads are whole")
		}
	}
}

func TestReceivesArePostedBeforeThePeerCanSend(t *testing.T) {
	device.CheckLeaks(t)
	h := newHost(t, scm.Config{})
	const depth = 15
	// The listener's Accept has not returned: it still waits for the confirmation.
	wire := newRelay(t, h.link, h.address, beforeConfirmation)
	dialed := cmtest.Go(func() (*rc.Endpoint, error) { return h.Dial(h.ctx, wire.address, nil, nil) })
	req, err := h.listener.Next(h.ctx)
	require.NoError(t, err)
	answered := cmtest.Go(func() (*rc.Endpoint, error) { return req.Accept(h.ctx, nil, nil) })
	dialer, err := dialed()
	require.NoError(t, err)
	fill := func(ep *rc.Endpoint) {
		for i := range depth {
			require.NoError(t, ep.Send(h.ctx, fmt.Append(nil, i)))
		}
		require.NoError(t, ep.Flush(h.ctx)) // which needs a receive for each, and no call by the peer
	}
	fill(dialer)
	wire.resume()
	accepted, err := answered()
	require.NoError(t, err)
	fill(accepted)
	for i := range depth {
		wantMessage(t, accepted, fmt.Sprint(i))
		wantMessage(t, dialer, fmt.Sprint(i))
	}
}

func TestTheSourceGIDFollowsTheAddress(t *testing.T) {
	device.CheckLeaks(t)
	link := device.RequireIsolated(t)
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
			require.NoError(t, err)
			defer a.Close()
			dialer, accepted := h.connect(t, a, nil, nil)
			assert.Equal(t, c.gid, dialer.Info().Path.GID.Addr(), "the listener's GID")
			assert.Equal(t, c.gid, accepted.Info().Path.GID.Addr(), "the dialer's GID")
			assert.Equal(t, dialer.LocalAddr().String(), accepted.RemoteAddr().String(), "the dialer's address")
			assert.Equal(t, accepted.LocalAddr().String(), dialer.RemoteAddr().String(), "the listener's address")
		})
	}
}

func TestAFixedGIDIndexIsObeyed(t *testing.T) {
	device.CheckLeaks(t)
	linkLocal := device.RequireIsolated(t).LinkLocal.WithZone("")
	free := newHost(t, scm.Config{})
	entries, err := free.Device().GIDs(free.Port())
	require.NoError(t, err)
	i := slices.IndexFunc(entries, func(e uverbs.GIDEntry) bool { return e.GID.Addr() == linkLocal && e.Type == uverbs.GIDTypeRoCEv2 })
	fixed := newHost(t, scm.Config{GIDIndex: &entries[i].Index})
	dialer, accepted := free.connect(t, fixed.Adapter, nil, nil)
	assert.Equal(t, linkLocal, accepted.Info().Path.GID.Addr(), "the dialer's GID")
	assert.Equal(t, linkLocal, dialer.Info().Path.GID.Addr(), "the GID that the listener answers with")

	req, dialed := fixed.startDial(t, free.Adapter, nil, nil)
	cmtest.WantError(t, errOf(req.Accept(fixed.ctx, nil, nil)), uverbs.ErrNoGID, "is IPv4")
	assert.ErrorContains(t, errOf(dialed()), "rejected by the peer's connection manager")
}

func TestBadArgumentsAreNamed(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	h, other := newHost(t, scm.Config{}), newHost(t, scm.Config{})
	open := func(cfg scm.Config) error { return errOf(scm.Open(h.link.Name, &cfg)) }
	dial := func(address string) error { return errOf(h.Dial(h.ctx, address, nil, nil)) }
	foreignUD, err := other.NewUD(nil)
	require.NoError(t, err)
	foreign, err := rc.Prepare(other.PD(), other.Port(), nil)
	require.NoError(t, err)
	require.NoError(t, other.listener.Close())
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
		err := c.err
		assert.ErrorContains(t, err, c.text)
		if c.target != nil {
			assert.ErrorIs(t, err, c.target)
		}
	}
	wantIdle(t, h.Adapter)
	assert.EqualValues(t, 1, h.Stats().Handshakes.Reaped, "handshakes begun") // the one that was refused
}

func TestAMistakenAnswerLeavesTheRequestOpen(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	h := newHost(t, scm.Config{})
	req, dialed := h.startDial(t, h.Adapter, nil, nil)
	cmtest.WantError(t, errOf(req.AcceptUD(h.ctx, nil, nil)), os.ErrInvalid, "see IsUD")
	cmtest.WantError(t, errOf(req.Accept(h.ctx, make([]byte, 69), nil)), os.ErrInvalid, "69 bytes")
	cmtest.WantError(t, req.Reject(make([]byte, 69)), os.ErrInvalid, "69 bytes")
	require.NoError(t, h.listener.Close()) // nor does this end it
	require.NoError(t, errOf(req.Accept(h.ctx, nil, nil)))
	require.NoError(t, errOf(dialed()))
}

func TestAnAnswerThatFailsTurnsTheDialerAway(t *testing.T) {
	device.CheckLeaks(t)
	h := newHost(t, scm.Config{})
	req, dialed := h.startDial(t, h.Adapter, nil, nil)
	cmtest.WantError(t, errOf(req.Accept(h.ctx, nil, &rc.Config{RecvDepth: -1})), os.ErrInvalid, "RecvDepth")
	if reject, ok := errors.AsType[*scm.RejectError](errOf(dialed())); !ok || !reject.ByManager {
		t.Errorf("the dialer got %v; want a rejection by the manager", errOf(dialed()))
	}
	wantIdle(t, h.Adapter)
}
