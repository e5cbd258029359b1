package scm_test

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
)

func TestMain(m *testing.M) { rxe.Main(m) }

var check = cmtest.Check

// host is an adapter with a listener, closed when the test ends.
type host struct {
	*scm.Adapter
	ctx      context.Context
	link     rxe.Link
	listener *scm.Listener
	address  string
}

func newHost(t *testing.T, cfg scm.Config) host {
	t.Helper()
	link := rxe.Require(t)
	return newHostOn(t, link, link.Addr, cfg)
}

func newHostOn(t *testing.T, link rxe.Link, ip netip.Addr, cfg scm.Config) host {
	t.Helper()
	if cfg.HandshakeTimeout == 0 {
		cfg.HandshakeTimeout = 2 * cmtest.Patience // so that no time-out can stand in for a prompt answer
	}
	a, err := scm.Open(link.Name, &cfg)
	check(t, err)
	t.Cleanup(func() { check(t, a.Close()) })
	l, err := a.Listen(cmtest.AnyPort(ip))
	check(t, err)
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
	check(t, err)
	dialer, err = dialed()
	check(t, err)
	message := strings.Repeat("more than a packet", 100)
	for from, to := range map[*rc.Endpoint]*rc.Endpoint{dialer: accepted, accepted: dialer} {
		check(t, from.Send(h.ctx, []byte(message)))
		wantMessage(t, to, message)
	}
	return dialer, accepted
}

func wantMessage(t *testing.T, ep *rc.Endpoint, want string) {
	t.Helper()
	got := make([]byte, 4096)
	n, err := ep.Recv(cmtest.Context(t), got)
	check(t, err)
	wantEqual(t, "the message", string(got[:n]), want)
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: %v; want %v", what, got, want)
	}
}

// wantError checks that err has text in its message, and wraps target unless that is nil.
func wantError(t *testing.T, err, target error, text string) {
	t.Helper()
	if err == nil || target != nil && !errors.Is(err, target) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v; want %v, with %q", err, target, text)
	}
}

func errOf[T any](_ T, err error) error { return err }

// wantIdle waits until a has no record, and then checks that it has no QP.
func wantIdle(t *testing.T, a *scm.Adapter) {
	t.Helper()
	cmtest.Eventually(t, "no record is left", func() bool { return len(a.Stats().Handshakes.Records) == 0 })
	wantEqual(t, "QPs", a.Stats().Objects.QPs, 0)
}
