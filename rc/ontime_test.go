package rc_test

import (
	"bytes"
	"context"
	"errors"
	"runtime/pprof"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/rxe"
)

// holdCommand makes the model keep such commands waiting, until release is called
// or the test ends.
func holdCommand(t *testing.T, name model.CommandName) (release func()) {
	require.NoError(t, model.Hold(name))
	release = sync.OnceFunc(func() { require.NoError(t, model.Release(name)) })
	t.Cleanup(release)
	return release
}

func TestNoCallWaitsForTheDestructionOfItsQP(t *testing.T) {
	device.OnlyModel(t, "it holds a command")
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, userReceives)
	conn, far := streamPair(t, h, nil)
	defer far.Endpoint().Abort(nil) // or its Close may send a FIN before it hears of conn's end
	remote, buf := share(t, b, noise(1, 8), anyAccess), register(t, a, make([]byte, 8))
	stall(t, ctx, a)
	posted := a.PostedOps()
	holdCommand(t, "DESTROY_QP")

	done := make(chan struct{})
	go func() {
		defer close(done)
		reading, cancel := context.WithCancel(ctx)
		defer cancel()
		read := start(func() error { return a.Read(reading, buf, remote, 0) })
		received := start(func() error { return errOf(a.Recv(ctx, nil)) })
		for a.PostedOps() == posted {
			time.Sleep(time.Millisecond)
		}
		cancel()
		assert.ErrorIs(t, read(), context.Canceled)
		assert.ErrorIs(t, received(), rc.ErrAborted)

		into := start(func() error { return errOf(b.RecvInto(ctx, rc.Buffer{})) })
		conn.Endpoint().Abort(nil)
		assert.NoError(t, conn.SetDeadline(time.Time{}))
		assert.ErrorIs(t, errOf(conn.Read(make([]byte, 1))), rc.ErrAborted)
		b.Abort(nil)
		assert.ErrorIs(t, into(), rc.ErrAborted)
	}()
	select {
	case <-done:
	case <-time.After(20 * time.Second):
		require.Fail(t, "a call waits for DESTROY_QP")
	}
	require.NoError(t, model.AwaitHeld("DESTROY_QP", 3, cmtest.Patience))
}

func TestEndpointsThatFailAndCloseAtOnceTakeFewThreads(t *testing.T) {
	device.OnlyModel(t, "it holds a command")
	dev := openBare(t)
	var ends []*rc.Endpoint
	for range 100 {
		p := dev.prepare(t, &rc.Config{MaxMessage: 1})
		e, err := p.Connect(dev.peer(p))
		require.NoError(t, err)
		ends = append(ends, e)
	}
	threads := pprof.Lookup("threadcreate")
	before, release := threads.Count(), holdCommand(t, "DESTROY_QP")
	closed := start(func() error {
		return together(len(ends), func(i int) error {
			if i%2 == 0 {
				ends[i].Abort(nil)
			}
			return ends[i].Close()
		})
	})
	require.NoError(t, model.AwaitHeld("DESTROY_QP", 4, cmtest.Patience))
	assert.Error(t, model.AwaitHeld("DESTROY_QP", 5, 200*time.Millisecond), "one peer has more than four workers")
	release()
	require.NoError(t, closed())
	assert.Less(t, threads.Count()-before, 20)
}

func TestACancelledWriteDoesNotWaitForASilentNeighbour(t *testing.T) {
	device.OnlyRXE(t, "its packets wait in the kernel for the neighbour")
	device.OneKernel(t, "the neighbour takes 3 s to fail")
	device.CheckLeaks(t)
	link := rxe.NewLink(t, nil)
	dev := openBareOn(t, link.Link)
	p := dev.prepare(t, nil)
	peer, destroyed := dev.peer(p), make(chan struct{})
	peer.Path.GID, peer.OnEnd = link.Addr.Next().As16(), func(bool) { close(destroyed) }
	onLink(t, link.Link, addNeighbour)
	e, err := p.Connect(peer)
	require.NoError(t, err)
	defer e.Close()
	onLink(t, link.Link, silenceNeighbour)

	buf := register(t, e, make([]byte, 1000))
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, e.Write(ctx, buf, forge(t, 0, 1, 1000), 0), rc.ErrAborted)
	select {
	case <-destroyed:
		assert.Fail(t, "Write returned only when the QP was destroyed")
	default:
	}
}

func TestACancelledBulkTransferStopsBeforeItsCallReturns(t *testing.T) {
	device.OnlyRXE(t, "the model moves a message in one step")
	const size = 32 << 20
	_, h := oneHost(t)
	a, b := h.Pair(t, nil, nil)
	ours := make([]byte, size)
	remote, buf := share(t, b, bytes.Repeat([]byte{1}, size), rc.RemoteRead), register(t, a, ours)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	read := start(func() error { return a.Read(ctx, buf, remote, 0) })
	cmtest.Eventually(t, "the first bytes have come", func() bool { return ours[0] == 1 })
	cancel()
	require.ErrorIs(t, read(), rc.ErrAborted)
	came := bytes.IndexByte(ours, 0)
	require.Positive(t, came, "the whole transfer was carried out")
	require.NoError(t, errors.Join(a.Close(), b.Close()))
	assert.Equal(t, came, bytes.IndexByte(ours, 0), "bytes came after Read had returned")
}
