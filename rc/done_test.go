package rc_test

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/uverbs"
)

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func awaitClosed(t testing.TB, ctx context.Context, c <-chan struct{}) {
	t.Helper()
	select {
	case <-c:
	case <-ctx.Done():
		t.Fatal("the channel stays open")
	}
}

// aloneAndInAGroup runs test for an endpoint a of each kind. Its peer has one receive buffer.
func aloneAndInAGroup(t *testing.T, test func(t *testing.T, ctx context.Context, a, b *rc.Endpoint)) {
	for _, kind := range []string{"alone", "member"} {
		t.Run(kind, func(t *testing.T) {
			ctx, h := oneHost(t)
			cfg := new(rc.Config)
			if kind == "member" {
				cfg.Group = newGroup(t, h, nil)
			}
			a, b := h.Pair(t, cfg, &rc.Config{RecvDepth: 1})
			test(t, ctx, a, b)
		})
	}
}

// holdUp leaves a with a send in flight that b, with one receive buffer, takes
// only when resume is called.
func holdUp(t *testing.T, ctx context.Context, a, b *rc.Endpoint) (resume func()) {
	require.NoError(t, postAndWait(ctx, a, rc.Op{}))
	require.NoError(t, errOf(a.Post(ctx, rc.Op{})))
	return func() {
		wantMessage(t, ctx, b, nil)
		wantMessage(t, ctx, b, nil)
	}
}

func TestDoneAndErrTellOfTheEndWithNoGoroutine(t *testing.T) {
	eachManager(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		h.Pair(t, nil, nil) // which starts what the manager needs
		before := runtime.NumGoroutine()
		a, b := h.Pair(t, nil, nil)
		doneA, doneB := a.Done(), b.Done()
		cmtest.Eventually(t, "no goroutine is left", func() bool { return runtime.NumGoroutine() <= before })
		require.NoError(t, errors.Join(a.Err(), b.Err(), a.Send(ctx, []byte("last"))))
		require.False(t, isClosed(doneA) || isClosed(doneB))

		require.NoError(t, a.Close())
		assert.True(t, isClosed(doneA))
		assert.Equal(t, net.ErrClosed, a.Err())
		awaitClosed(t, ctx, doneB)
		wantMessage(t, ctx, b, []byte("last"))
		assert.Equal(t, io.EOF, errOf(b.Recv(ctx, nil)))
		require.NoError(t, b.Close())
		assert.Equal(t, rc.ErrPeerClosed, b.Err())
		assert.True(t, isClosed(b.Done()))
	})
}

func TestDoneTellsOfAFailedOperationThatNobodyWaitsFor(t *testing.T) {
	aloneAndInAGroup(t, func(t *testing.T, ctx context.Context, a, _ *rc.Endpoint) {
		done := a.Done()
		ticket, err := a.Post(ctx, rc.ReadOp(register(t, a, make([]byte, 8)), forge(t, 4096, 1, 8), 0))
		require.NoError(t, err)
		awaitClosed(t, ctx, done)
		assert.ErrorIs(t, a.Err(), uverbs.StatusRemoteAccess)
		awaitClosed(t, ctx, ticket.Done())
		finished, err := ticket.Finished()
		assert.True(t, finished)
		assert.ErrorIs(t, err, uverbs.StatusRemoteAccess)
		_, _, err = a.TryPost(rc.Op{})
		assert.ErrorIs(t, err, uverbs.StatusRemoteAccess)
		assert.ErrorIs(t, errOf(a.TrySend(nil)), uverbs.StatusRemoteAccess)
	})
}

func TestTryPostTakesWhatFits(t *testing.T) {
	aloneAndInAGroup(t, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		const count, size = 100, 300
		source := noise(1, count*size)
		remote, buf := share(t, b, source, rc.RemoteRead), register(t, a, make([]byte, len(source)))
		var ops []rc.Op
		for i := range count {
			ops = append(ops, rc.ReadOp(slice(t, buf, i*size, size), remote, i*size))
		}
		_, _, err := a.TryPost(ops[0], rc.ReadOp(buf, remote, 1))
		cmtest.WantError(t, err, rc.ErrRange, "operation 2 of 2")
		assert.ErrorIs(t, errOf(a.TrySend(make([]byte, 4097))), rc.ErrTooLarge)

		resume := holdUp(t, ctx, a, b)
		n, first, err := a.TryPost(ops...)
		require.NoError(t, err)
		require.Equal(t, 14, n)
		none, same, err := a.TryPost(ops[n:]...)
		require.NoError(t, err)
		assert.Zero(t, none)
		assert.Equal(t, first, same)
		sent, err := a.TrySend(nil)
		require.NoError(t, err)
		assert.False(t, sent)

		resume()
		for ticket := first; ; {
			require.NoError(t, a.Wait(ctx, ticket))
			if ops = ops[n:]; len(ops) == 0 {
				break
			}
			n, ticket, err = a.TryPost(ops...)
			require.NoError(t, err)
			require.Equal(t, min(15, len(ops)), n)
		}
		wantBytes(t, buf.Bytes(), source)
		sent, err = a.TrySend(source[:4096])
		require.True(t, sent, err)
		wantMessage(t, ctx, b, source[:4096])
	})
}

func TestAReadThatIsGivenUpLeavesTheOthersAndTellsWhenItsBufferIsFree(t *testing.T) {
	aloneAndInAGroup(t, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		source := noise(2, 9*1000)
		remote, buf := share(t, b, source, rc.RemoteRead), register(t, a, make([]byte, len(source)))
		resume := holdUp(t, ctx, a, b)
		ticket, err := a.Post(ctx, rc.ReadOp(slice(t, buf, 0, 1000), remote, 0))
		require.NoError(t, err)
		require.ErrorIs(t, a.Wait(briefly(t), ticket), context.DeadlineExceeded)
		free := ticket.Done()
		finished, err := ticket.Finished()
		require.NoError(t, err)
		require.False(t, finished || isClosed(free))
		others, err := a.Post(ctx, slices.Collect(func(yield func(rc.Op) bool) {
			for at := 1000; at < len(source); at += 1000 {
				yield(rc.ReadOp(slice(t, buf, at, 1000), remote, at))
			}
		})...)
		require.NoError(t, err)

		resume()
		awaitClosed(t, ctx, free)
		wantBytes(t, buf.Bytes()[:1000], source[:1000])
		require.NoError(t, a.Wait(ctx, others))
		wantBytes(t, buf.Bytes(), source)
		require.NoError(t, a.Err())

		holdUp(t, ctx, a, b)
		_, stuck, err := a.TryPost()
		require.NoError(t, err)
		free = stuck.Done()
		a.Abort(os.ErrDeadlineExceeded)
		awaitClosed(t, ctx, free)
		assert.ErrorIs(t, errOf(stuck.Finished()), rc.ErrAborted)
	})
}

func TestCallsThatDoNotBlockAllocateNothing(t *testing.T) {
	aloneAndInAGroup(t, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		buf, p := register(t, a, make([]byte, 2000)), make([]byte, 1000)
		op := rc.WriteOp(rc.Join(slice(t, buf, 1000, 1000), slice(t, buf, 0, 500)), share(t, b, make([]byte, 1500), anyAccess), 0)
		wantNoAllocs(t, "TryPost, TrySend and Finished", func() error {
			_, ticket, err := a.TryPost(op)
			for finished := false; !finished && err == nil; runtime.Gosched() {
				finished, err = ticket.Finished()
			}
			return errors.Join(err, errOf(a.TrySend(p)), errOf(b.Recv(ctx, p)))
		})
	})
}
