package ucm_test

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/lookup"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/ucm"
)

// answerWith runs a look-up server that gives one answer, and returns its address.
func answerWith(t *testing.T, link device.Link, addr ucm.Addr, qpn uint32) (*lookup.Server, string) {
	s, err := lookup.Listen(netip.AddrPortFrom(link.Addr, 0))
	require.NoError(t, err)
	var serving sync.WaitGroup
	serving.Go(func() {
		s.Serve(func(lookup.Question, netip.Addr) (lookup.Answer, error) {
			return lookup.Answer{Link: lookup.Ethernet, GID: addr.GID(), QPN: qpn, Port: uint16(addr.Port())}, nil
		}, func() {})
	})
	t.Cleanup(func() { s.Close(); serving.Wait() })
	return s, s.Addr().String()
}

func TestAnswerIsCached(t *testing.T) {
	_, link := start(t)
	device.Logic(t)
	s, client := serve(t, link, ucm.Config{}), open(t, link.Name, ucm.Config{})
	responder, address := answerWith(t, link, s.addr, s.addr.QPN())
	s.connect(t, client, address)

	// A socket that never answers takes the responder's place.
	require.NoError(t, responder.Close())
	silent, err := net.ListenPacket("udp", address)
	require.NoError(t, err)
	defer silent.Close()
	s.connect(t, client, address)
}

func TestRestartedServerIsFoundAgain(t *testing.T) {
	_, link := start(t)
	s, client := serve(t, link, ucm.Config{}), open(t, link.Name, ucm.Config{})
	s.connect(t, client, s.hostPort)
	at := netip.MustParseAddrPort(s.hostPort)

	// The old handshake QP is still there, and refuses.
	require.NoError(t, s.listener.Close())
	s = serveAt(t, link.Name, at, ucm.Config{})
	s.connect(t, client, s.hostPort)

	// The old one is gone, and silent. The new one is made first, so that its number differs.
	next := open(t, link.Name, ucm.Config{})
	require.NoError(t, s.Close())
	l, err := next.Listen(s.hostPort)
	require.NoError(t, err)
	server{Adapter: next, listener: l}.connect(t, client, s.hostPort)
	assert.Zero(t, client.Stats().Handshakes.HandshakesFailed)
}

func TestDialThatHadNoAnswerDropsTheCachedOne(t *testing.T) {
	ctx, link := start(t)
	device.Logic(t)
	s, client := serve(t, link, ucm.Config{}), open(t, link.Name, ucm.Config{})
	responder, address := answerWith(t, link, s.addr, s.addr.QPN())
	s.connect(t, client, address)
	require.NoError(t, responder.Close())
	hasty, cancel := context.WithCancel(ctx)
	dialed := cmtest.Go(func() (*rc.Endpoint, error) { return client.Dial(hasty, address, nil, nil) })
	require.NoError(t, errOf(s.listener.Next(ctx)))
	cancel()
	require.ErrorIs(t, errOf(dialed()), context.Canceled)
	assert.ErrorIs(t, errOf(client.Dial(ctx, address, nil, nil)), syscall.ECONNREFUSED, "it must ask the closed port")
}

func TestCachedServerThatHasGoneIsRefused(t *testing.T) {
	ctx, link := start(t)
	device.Logic(t)
	s, client := serve(t, link, ucm.Config{}), open(t, link.Name, ucm.Config{})
	s.connect(t, client, s.hostPort)
	require.NoError(t, s.Close())
	assert.ErrorIs(t, errOf(client.Dial(ctx, s.hostPort, nil, nil)), syscall.ECONNREFUSED)
}

func TestRequestOutlivesItsListenersUDPPort(t *testing.T) {
	ctx, link := start(t)
	device.Logic(t)
	s, client := serve(t, link, ucm.Config{}), open(t, link.Name, ucm.Config{})
	req, dialed := s.request(t, client, s.hostPort, nil)
	require.NoError(t, s.listener.Close())
	// By the third repetition the dialer has found the port closed twice.
	cmtest.Eventually(t, "the request is repeated", func() bool { return client.Stats().HandshakeMessagesRepeated >= 3 })
	require.NoError(t, errOf(req.Accept(ctx, nil, nil)))
	assert.NoError(t, errOf(dialed()))
}

func TestSilentHandshakeQPIsToldFromASlowApplication(t *testing.T) {
	ctx, link := start(t)
	device.Logic(t)
	s, client := serve(t, link, ucm.Config{}), open(t, link.Name, ucm.Config{HandshakeTimeout: 3 * time.Second})
	_, nowhere := answerWith(t, link, s.addr, 0xfffff0)
	slow := cmtest.Go(func() (*rc.Endpoint, error) { return client.Dial(ctx, s.hostPort, nil, nil) })
	cmtest.WantError(t, errOf(client.Dial(ctx, nowhere, nil, nil)), rc.ErrUnreachable, "UDP port 4791")
	require.ErrorContains(t, errOf(slow()), "no reply")
	assert.NotErrorIs(t, errOf(slow()), rc.ErrUnreachable)
}

func TestListenerCountsAndOutlivesBadQueries(t *testing.T) {
	_, link := start(t)
	device.Logic(t)
	s := serve(t, link, ucm.Config{})
	conn, err := net.Dial("udp", s.hostPort)
	require.NoError(t, err)
	defer conn.Close()
	for _, size := range []int{0, 1, lookup.QuerySize, 1400} {
		require.NoError(t, errOf(conn.Write(make([]byte, size))))
	}
	s.connect(t, s.Adapter, s.hostPort)
	assert.EqualValues(t, 4, s.Stats().QueriesDropped)
}
