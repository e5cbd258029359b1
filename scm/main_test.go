package scm_test

import (
	"context"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

func TestMain(m *testing.M) { device.Main(m) }

// host is an adapter with a listener, closed when the test ends.
type host struct {
	*scm.Adapter
	ctx      context.Context
	link     device.Link
	listener *scm.Listener
	address  string
}

func newHost(t *testing.T, cfg scm.Config) host {
	t.Helper()
	link := device.Require(t)
	return newHostOn(t, link, link.Addr, cfg)
}

// newHostWithFixedGID is for a test that plays a listener which does not choose among a dialer's GIDs.
func newHostWithFixedGID(t *testing.T) host {
	t.Helper()
	source, err := newHost(t, scm.Config{}).DefaultGID()
	require.NoError(t, err)
	return newHost(t, scm.Config{GIDIndex: &source.Index})
}

func newHostOn(t *testing.T, link device.Link, ip netip.Addr, cfg scm.Config) host {
	t.Helper()
	if cfg.HandshakeTimeout == 0 {
		cfg.HandshakeTimeout = 2 * cmtest.Patience // so that no time-out can stand in for a prompt answer
	}
	a, err := scm.Open(link.Name, &cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, a.Close()) })
	l, err := a.Listen(cmtest.AnyPort(ip))
	require.NoError(t, err)
	return host{a, cmtest.Context(t), link, l, l.Addr().String()}
}

// startDial dials h from a, and returns the request and the dial's outcome.
func (h host) startDial(t *testing.T, a *scm.Adapter, privateData []byte, cfg *rc.Config) (*scm.Request, func() (*rc.Endpoint, error)) {
	t.Helper()
	waiting, failed := context.WithCancelCause(h.ctx)
	defer failed(nil)
	dialed := cmtest.Go(func() (*rc.Endpoint, error) {
		ep, err := a.Dial(h.ctx, h.address, privateData, cfg)
		failed(err)
		return ep, err
	})
	req, err := h.listener.Next(waiting)
	if err != nil {
		t.Fatal(err, context.Cause(waiting))
	}
	return req, dialed
}

// connect dials h from a, and sends a message each way.
func (h host) connect(t *testing.T, a *scm.Adapter, dialerCfg, listenerCfg *rc.Config) (dialer, accepted *rc.Endpoint) {
	t.Helper()
	req, dialed := h.startDial(t, a, nil, dialerCfg)
	accepted, err := req.Accept(h.ctx, nil, listenerCfg)
	require.NoError(t, err)
	dialer, err = dialed()
	require.NoError(t, err)
	message := strings.Repeat("more than a packet", 100)
	for from, to := range map[*rc.Endpoint]*rc.Endpoint{dialer: accepted, accepted: dialer} {
		require.NoError(t, from.Send(h.ctx, []byte(message)))
		wantMessage(t, to, message)
	}
	return dialer, accepted
}

func wantMessage(t *testing.T, ep *rc.Endpoint, want string) {
	t.Helper()
	got := make([]byte, 4096)
	n, err := ep.Recv(cmtest.Context(t), got)
	require.NoError(t, err)
	assert.Equal(t, want, string(got[:n]), "the message")
}

func errOf[T any](_ T, err error) error { return err }

// wantIdle waits until a has no record and no QP.
func wantIdle(t *testing.T, a *scm.Adapter) {
	t.Helper()
	cmtest.Eventually(t, "no record is left", func() bool { return len(a.Stats().Handshakes.Records) == 0 })
	cmtest.Eventually(t, "no QP is left", func() bool { return a.Stats().Objects.QPs == 0 })
}
