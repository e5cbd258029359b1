package cmtest

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
)

// Patience bounds every wait of a test. Only a hang should reach it.
const Patience = 2 * time.Minute

// Context returns a context that ends with the test, or after Patience.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(cancel)
	return ctx
}

// Check ends the test if err is not nil.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// WantError ends the test unless err wraps target and mentions the words.
func WantError(t testing.TB, err, target error, words ...string) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Fatalf("got error %v, want %v", err, target)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Fatalf("error %q does not mention %q", err, word)
		}
	}
}

// Eventually waits until condition holds, and ends the test if it never does.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for start := time.Now(); !condition(); time.Sleep(2 * time.Millisecond) {
		if time.Since(start) > Patience {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

// Go runs f on a goroutine, and returns the function that waits for its result.
func Go[T any](f func() (T, error)) (wait func() (T, error)) {
	var value T
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		value, err = f()
	}()
	return func() (T, error) {
		<-done
		return value, err
	}
}

// AnyPort returns the address that listens on a free port of ip.
func AnyPort(ip netip.Addr) string { return netip.AddrPortFrom(ip, 0).String() }

// Host is an adapter with a listener, both closed when the test ends, and with
// them every endpoint that its methods make.
type Host struct {
	Adapter
	Link     rxe.Link
	Listener Listener
	// Address is the listener's.
	Address string
}

// NewHost opens the shared link, and listens on its IPv4 address.
func (m Manager) NewHost(t testing.TB) *Host {
	t.Helper()
	link := rxe.Require(t)
	return m.NewHostOn(t, link, link.Addr, Options{})
}

// NewHostOn opens link, and listens on ip.
func (m Manager) NewHostOn(t testing.TB, link rxe.Link, ip netip.Addr, opts Options) *Host {
	t.Helper()
	a, err := m.Open(link.Name, opts)
	Check(t, err)
	t.Cleanup(func() {
		if err := a.Close(); err != nil {
			t.Error(err)
		}
	})
	l, err := a.Listen(AnyPort(ip))
	Check(t, err)
	return &Host{a, link, l, l.Addr().String()}
}

// Pair connects two endpoints through the host's listener.
func (h *Host) Pair(t testing.TB, dialerCfg, listenerCfg *rc.Config) (dialer, accepted *rc.Endpoint) {
	t.Helper()
	ctx := Context(t)
	wait := Go(func() (*rc.Endpoint, error) {
		req, err := h.Listener.Next(ctx)
		if err != nil {
			return nil, err
		}
		return req.Accept(ctx, nil, listenerCfg)
	})
	dialer, err := h.Dial(ctx, h.Address, nil, dialerCfg)
	Check(t, err)
	accepted, err = wait()
	Check(t, err)
	return dialer, accepted
}

// Introduce runs a UD handshake from dialer to accepter, and returns what each found.
func (h *Host) Introduce(t testing.TB, dialer, accepter *ud.Endpoint) (byDialer, byAccepter *ud.Peer) {
	t.Helper()
	ctx := Context(t)
	wait := Go(func() (*ud.Peer, error) {
		req, err := h.Listener.Next(ctx)
		if err != nil {
			return nil, err
		}
		return req.AcceptUD(ctx, accepter, nil)
	})
	byDialer, err := h.DialUD(ctx, dialer, h.Address, nil)
	Check(t, err)
	byAccepter, err = wait()
	Check(t, err)
	return byDialer, byAccepter
}

// StreamPair connects two streams.
func (h *Host) StreamPair(t testing.TB, cfg *rc.StreamConfig) (dialer, accepted net.Conn) {
	t.Helper()
	l, err := h.ListenStream(AnyPort(h.Link.Addr), cfg)
	Check(t, err)
	defer l.Close()
	dialer, err = h.DialStream(Context(t), l.Addr().String(), cfg)
	Check(t, err)
	accepted, err = l.Accept()
	Check(t, err)
	return dialer, accepted
}
