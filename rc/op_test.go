package rc_test

import (
	"context"
	"encoding/binary"
	"errors"
	"runtime"
	"slices"
	"testing"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/uverbs"
)

func postAndWait(ctx context.Context, e *rc.Endpoint, ops ...rc.Op) error {
	ticket, err := e.Post(ctx, ops...)
	if err != nil {
		return err
	}
	return e.Wait(ctx, ticket)
}

func TestABatchKeepsTheOrderingRules(t *testing.T) {
	eachPair(t, nil, nil, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		const size = 40_000
		theirs := make([]byte, 8+size)
		remote := share(t, b, theirs, anyAccess)
		first, second := register(t, a, noise(1, size)), register(t, a, noise(2, size))
		readBack, olds := register(t, a, make([]byte, size)), register(t, a, make([]byte, 16))
		ticket, err := a.Post(ctx,
			rc.WriteOp(first, remote, 8),
			rc.ReadOp(readBack, remote, 8),
			rc.WriteOp(second, remote, 8).Fenced(),
			rc.FetchAddOp(slice(t, olds, 0, 8), remote, 0, 5),
			rc.CompareSwapOp(slice(t, olds, 8, 8), remote, 0, 5, 9),
			rc.SendOp(slice(t, first, 0, 300)).WithImm(42),
		)
		require.NoError(t, err)
		p := make([]byte, 300)
		m, err := b.RecvMessage(ctx, p)
		require.NoError(t, err)
		wantBytes(t, theirs, slices.Concat(binary.NativeEndian.AppendUint64(nil, 9), second.Bytes()))
		require.Equal(t, rc.Message{Len: 300, Imm: 42, HasImm: true}, m)
		wantBytes(t, p, first.Bytes()[:300])

		require.NoError(t, a.Wait(ctx, ticket))
		wantBytes(t, readBack.Bytes(), first.Bytes())
		wantBytes(t, olds.Bytes(), binary.NativeEndian.AppendUint64(make([]byte, 8), 5))
		require.NoError(t, a.Wait(ctx, ticket))
		require.NoError(t, postAndWait(ctx, a))
	})
}

func TestAFencedOperationCarriesWhatAnEarlierReadBrought(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, nil)
	for _, size := range []int{3000, 257, 256, 8} { // on both sides of the inline limit
		theirs, buf := append(noise(size, size), make([]byte, size)...), register(t, a, make([]byte, size))
		remote := share(t, b, theirs, anyAccess)
		require.NoError(t, postAndWait(ctx, a, rc.ReadOp(buf, remote, 0), rc.WriteOp(buf, remote, size).Fenced(), rc.SendOp(buf).Fenced()))
		wantBytes(t, theirs[size:], noise(size, size))
		wantMessage(t, ctx, b, noise(size, size))
	}
}

func TestABatchMayBeLongerThanTheQueue(t *testing.T) {
	device.Logic(t)
	const count, size = 50, 300
	ctx, h := oneHost(t)
	for _, depth := range []int{1, 2, 7, count} {
		a, b := h.Pair(t, &rc.Config{SendDepth: depth}, nil)
		theirs, ours := make([]byte, count*size), register(t, a, noise(depth, count*size))
		remote := share(t, b, theirs, rc.RemoteWrite)
		var ops []rc.Op
		for i := range count {
			ops = append(ops, rc.WriteOp(slice(t, ours, i*size, size), remote, i*size))
		}
		require.NoError(t, postAndWait(ctx, a, ops...))
		wantBytes(t, theirs, ours.Bytes())
	}
}

func TestOneSidedOperationsAllocateNothing(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, nil)
	remote, buf := share(t, b, make([]byte, 512), anyAccess), register(t, a, make([]byte, 512))
	batch := []rc.Op{rc.WriteOp(buf, remote, 0), rc.ReadOp(buf, remote, 0), rc.FetchAddOp(slice(t, buf, 0, 8), remote, 0, 1)}
	wantNoAllocs(t, "a batch", func() error { return postAndWait(ctx, a, batch...) })
	wantNoAllocs(t, "Read", func() error { return a.Read(ctx, buf, remote, 0) })
	wantNoAllocs(t, "Write", func() error { return a.Write(ctx, buf, remote, 0) })
	wantNoAllocs(t, "FetchAdd", func() error { return errOf(a.FetchAdd(ctx, remote, 0, 1)) })
}

// stall posts a message for which the peer, with UserReceives, has no buffer.
// Whatever is posted next waits behind it.
func stall(t *testing.T, ctx context.Context, e *rc.Endpoint) rc.Ticket {
	t.Helper()
	ticket, err := e.Post(ctx, rc.Op{})
	require.NoError(t, err)
	return ticket
}

func awaitPosted(t *testing.T, e *rc.Endpoint, count uint64) {
	t.Helper()
	cmtest.Eventually(t, "the operations are posted", func() bool { return e.PostedOps() == count })
}

func TestEveryCallerGetsTheFirstCauseAndNoFlush(t *testing.T) {
	eachPair(t, nil, userReceives, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		theirs, buf := make([]byte, 600), register(t, a, noise(1, 300))
		remote := share(t, b, theirs, anyAccess)
		stalled := stall(t, ctx, a)
		good, err := a.Post(ctx, rc.WriteOp(buf, remote, 0))
		require.NoError(t, err)
		bad, err := a.Post(ctx, rc.WriteOp(slice(t, buf, 0, 77), forge(t, remote.Addr(), remote.Key()^1, 600), 0), rc.WriteOp(buf, remote, 300))
		require.NoError(t, err)

		// Enough callers that some are in flight and some wait for room.
		errs, full := make([]error, 20), a.PostedOps()+11
		failed := start(func() error {
			return together(len(errs), func(i int) error {
				errs[i] = a.Write(ctx, buf, remote, 300)
				return nil
			})
		})
		awaitPosted(t, a, full)
		require.NoError(t, b.PostRecv(rc.Buffer{}))
		require.NoError(t, failed())
		for _, err := range append(errs, a.Wait(ctx, bad), a.Flush(ctx), a.Send(ctx, nil), errOf(a.Recv(ctx, nil))) {
			cmtest.WantError(t, err, uverbs.StatusRemoteAccess, "77 bytes")
			require.NotErrorIs(t, err, uverbs.StatusFlushed)
		}
		require.NoError(t, errors.Join(a.Wait(ctx, stalled), a.Wait(ctx, good)))
		wantBytes(t, theirs, slices.Concat(buf.Bytes(), make([]byte, 300)))
		require.NoError(t, a.Close())
	})
}

func TestCancellingBeforeAnOperationIsPostedIsHarmless(t *testing.T) {
	device.Logic(t)
	eachPair(t, &rc.Config{SendDepth: 1}, userReceives, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		theirs, buf := make([]byte, 8), register(t, a, noise(1, 8))
		remote := share(t, b, theirs, anyAccess)
		stalled := stall(t, ctx, a)
		require.ErrorIs(t, a.Wait(briefly(t), stalled), context.DeadlineExceeded)
		require.ErrorIs(t, a.Write(briefly(t), buf, remote, 0), context.DeadlineExceeded)
		require.ErrorIs(t, errOf(a.FetchAdd(briefly(t), remote, 0, 1)), context.DeadlineExceeded)
		require.NoError(t, b.PostRecv(rc.Buffer{}))
		require.NoError(t, a.Read(ctx, buf, remote, 0))
		wantBytes(t, buf.Bytes(), make([]byte, 8))
	})
}

func TestCancellingAPostedOperationBreaksTheConnection(t *testing.T) {
	calls := map[string]func(context.Context, *rc.Endpoint, rc.Buffer, rc.Remote) error{
		"read": func(ctx context.Context, e *rc.Endpoint, buf rc.Buffer, r rc.Remote) error {
			return e.Read(ctx, buf, r, 0)
		},
		"atomic": func(ctx context.Context, e *rc.Endpoint, _ rc.Buffer, r rc.Remote) error {
			return errOf(e.FetchAdd(ctx, r, 0, 1))
		},
		"part of a batch": func(ctx context.Context, e *rc.Endpoint, buf rc.Buffer, r rc.Remote) error {
			return errOf(e.Post(ctx, slices.Repeat([]rc.Op{rc.ReadOp(buf, r, 0)}, 5)...))
		},
	}
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		for name, call := range calls {
			t.Run(name, func(t *testing.T) {
				a, b := h.Pair(t, &rc.Config{SendDepth: 2}, userReceives)
				remote, buf := share(t, b, noise(1, 8), anyAccess), register(t, a, make([]byte, 8))
				stalled, posted := stall(t, ctx, a), a.PostedOps()
				waiting, cancel := context.WithCancel(ctx)
				defer cancel()
				result := start(func() error { return call(waiting, a, buf, remote) })
				awaitPosted(t, a, posted+1)
				cancel()
				err := result()
				require.ErrorIs(t, err, rc.ErrAborted)
				require.ErrorIs(t, err, context.Canceled)

				err = a.Wait(ctx, stalled)
				require.ErrorIs(t, err, rc.ErrAborted)
				assert.NotErrorIs(t, err, context.Canceled, "a bystander takes it for the end of its own context")
				wantLost(t, errOf(b.RecvInto(ctx, rc.Buffer{})))
				wantBytes(t, buf.Bytes(), make([]byte, 8))
			})
		}
	})
}

func TestClosingARegionUnderAnOperationFailsItsConnection(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, userReceives)
	ours := make([]byte, 1000)
	region, err := a.Register(ours)
	require.NoError(t, err)
	stall(t, ctx, a)
	ticket, err := a.Post(ctx, rc.ReadOp(region.Buffer(), share(t, b, noise(1, 1000), rc.RemoteRead), 0))
	require.NoError(t, err)
	require.NoError(t, region.Close())
	require.NoError(t, b.PostRecv(rc.Buffer{}))
	err = a.Wait(ctx, ticket)
	status, _ := errors.AsType[uverbs.Status](err)
	cmtest.WantError(t, err, status, "1000 bytes", "Region was closed")
	wantBytes(t, ours, make([]byte, 1000))
}

func TestAClosedRegionLeavesTheHeap(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, nil)
	remote := share(t, b, make([]byte, 4096), anyAccess)
	for _, size := range []int{8, 4096} { // inline, and not
		memory := new([1 << 20]byte)
		held := weak.Make(memory)
		region, err := a.Register(memory[:])
		require.NoError(t, err)
		op := rc.WriteOp(slice(t, region.Buffer(), 0, size), remote, 0)
		require.NoError(t, postAndWait(ctx, a, op, op, op))
		require.NoError(t, region.Close())
		runtime.GC()
		assert.True(t, held.Value() == nil, "after writes of %d bytes", size)
	}
}

func TestABatchThatWaitsForRoomIsNotOvertaken(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, userReceives)
	remote, buf := share(t, b, make([]byte, 8), anyAccess), register(t, a, make([]byte, 8))
	stall(t, ctx, a)
	posted, write := a.PostedOps(), rc.WriteOp(buf, remote, 0)
	batch := start(func() error { return postAndWait(ctx, a, slices.Repeat([]rc.Op{write}, 15)...) })
	cmtest.Eventually(t, "the batch waits", func() bool { return a.Sleepers() == 1 })
	require.ErrorIs(t, errOf(a.Post(briefly(t), write)), context.DeadlineExceeded)
	assert.Equal(t, posted, a.PostedOps())
	require.NoError(t, b.PostRecv(rc.Buffer{}))
	require.NoError(t, batch())
	require.NoError(t, postAndWait(ctx, a, write))
}

func TestAFailedBatchNamesItsOperationAndThePeer(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, nil)
	remote, buf := share(t, b, make([]byte, 8), anyAccess), register(t, a, make([]byte, 8))
	good := rc.WriteOp(buf, remote, 0)
	cmtest.WantError(t, postAndWait(ctx, a, good, rc.ReadOp(buf, remote, 1), good), rc.ErrRange, "operation 2 of 3")
	bad := rc.ReadOp(buf, forge(t, remote.Addr(), remote.Key()^1, 8), 0)
	cmtest.WantError(t, postAndWait(ctx, a, good, good, bad, good), uverbs.StatusRemoteAccess,
		"operation 3 of 4", "read of 8 bytes", a.RemoteAddr().String())
}
