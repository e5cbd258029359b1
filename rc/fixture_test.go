package rc_test

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

func TestMain(m *testing.M) { device.Main(m) }

const anyAccess = rc.RemoteRead | rc.RemoteWrite | rc.RemoteAtomic

// eachHost runs test once for each connection manager. The manager plays little
// part once connected, so on rxe the short matrix has scm alone.
func eachHost(t *testing.T, test func(t *testing.T, ctx context.Context, h *cmtest.Host)) {
	for _, m := range cmtest.Managers {
		t.Run(m.Name, func(t *testing.T) {
			if m.Name != cmtest.SCM.Name {
				device.Logic(t)
			}
			device.CheckLeaks(t)
			test(t, cmtest.Context(t), m.NewHost(t))
		})
	}
}

// eachManager is eachHost for a test of what the managers do differently.
func eachManager(t *testing.T, test func(t *testing.T, ctx context.Context, h *cmtest.Host)) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) { test(t, cmtest.Context(t), m.NewHost(t)) })
}

// eachPair is eachHost with a connection, of which a is the dialer.
func eachPair(t *testing.T, cfgA, cfgB *rc.Config, test func(t *testing.T, ctx context.Context, a, b *rc.Endpoint)) {
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		a, b := h.Pair(t, cfgA, cfgB)
		test(t, ctx, a, b)
	})
}

// oneHost is for a test in which the connection manager plays no part.
func oneHost(t testing.TB) (context.Context, *cmtest.Host) {
	device.CheckLeaks(t)
	return cmtest.Context(t), cmtest.SCM.NewHost(t)
}

// noise returns n bytes that depend on seed.
func noise(seed, n int) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(p)
	return p
}

// briefly returns a context for a call that is meant to block until it ends.
func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func cancelled() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

// start runs f on a goroutine, and returns the function that waits for it.
func start(f func() error) (wait func() error) {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return func() error { return <-result }
}

// together runs n calls of f at once, and joins their errors.
func together(n int, f func(i int) error) error {
	errs := make([]error, n)
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { errs[i] = f(i) })
	}
	all.Wait()
	return errors.Join(errs...)
}

func errOf[T any](_ T, err error) error { return err }

// isLost tells whether err is an endpoint's news of a peer that did not close in
// good order. rdma_cm has only one kind of disconnect, so over cma it reads as a close.
func isLost(t *testing.T, err error) bool {
	if slices.Contains(strings.Split(t.Name(), "/"), cmtest.CMA.Name) {
		return err == io.EOF || errors.Is(err, rc.ErrPeerClosed)
	}
	return errors.Is(err, rc.ErrPeerLost) && !errors.Is(err, io.EOF)
}

func wantLost(t *testing.T, err error) {
	t.Helper()
	require.True(t, isLost(t, err), "got %v, want the loss of the peer", err)
}

func wantBytes(t testing.TB, got, want []byte) {
	t.Helper()
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	// Only the start of a difference, since the whole may be megabytes.
	part := func(p []byte) string { return string(p[at:min(at+32, len(p))]) }
	require.Equal(t, part(want), part(got), "at offset %d of %d bytes, with %d wanted", at, len(got), len(want))
}

func wantMessage(t testing.TB, ctx context.Context, e *rc.Endpoint, want []byte) {
	t.Helper()
	p := make([]byte, len(want)+1)
	n, err := e.Recv(ctx, p)
	require.NoError(t, err)
	wantBytes(t, p[:n], want)
}

// wantAlive wants a message to pass from a to b.
func wantAlive(t testing.TB, ctx context.Context, a, b *rc.Endpoint) {
	t.Helper()
	require.NoError(t, a.Send(ctx, []byte("alive")))
	wantMessage(t, ctx, b, []byte("alive"))
}

func wantNoAllocs(t *testing.T, what string, f func() error) {
	t.Helper()
	// The result is rounded down, which leaves out the runtime's rare allocations.
	assert.Zero(t, testing.AllocsPerRun(100, func() { require.NoError(t, f()) }), "allocations of %s", what)
}

func register(t testing.TB, e *rc.Endpoint, p []byte) rc.Buffer {
	t.Helper()
	region, err := e.Register(p)
	require.NoError(t, err)
	return region.Buffer()
}

func share(t testing.TB, e *rc.Endpoint, p []byte, access rc.Access) rc.Remote {
	t.Helper()
	grant, err := e.Share(p, access)
	require.NoError(t, err)
	return grant.Remote()
}

func slice(t testing.TB, buf rc.Buffer, offset, length int) rc.Buffer {
	t.Helper()
	part, err := buf.Slice(offset, length)
	require.NoError(t, err)
	return part
}

// forge makes a handle that passes this side's checks, whatever the peer granted.
func forge(t testing.TB, addr uint64, key uint32, length int) rc.Remote {
	t.Helper()
	remote, err := rc.NewRemote(addr, key, length, anyAccess)
	require.NoError(t, err)
	return remote
}
