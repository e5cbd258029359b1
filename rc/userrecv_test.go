package rc_test

import (
	"context"
	"errors"
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/uverbs"
)

var userReceives = &rc.Config{UserReceives: true, RecvDepth: 3}

func TestSendFromAndRecvIntoMoveMoreThanMaxMessage(t *testing.T) {
	eachPair(t, nil, userReceives, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		const size = 200_000
		from, into := register(t, a, noise(1, size)), register(t, b, make([]byte, size+2))
		sent := start(func() error { return errors.Join(a.SendFrom(ctx, from), a.SendFrom(ctx, rc.Buffer{}), a.Close()) })
		m, err := b.RecvInto(ctx, slice(t, into, 1, size+1))
		require.NoError(t, err)
		require.Equal(t, rc.Message{Len: size}, m)
		wantBytes(t, into.Bytes(), append(append([]byte{0}, noise(1, size)...), 0))
		m, err = b.RecvInto(ctx, rc.Buffer{})
		require.NoError(t, err)
		require.Equal(t, rc.Message{}, m)
		for range 2 {
			require.Same(t, io.EOF, errOf(b.RecvInto(ctx, into)))
		}
		require.NoError(t, sent())
	})
}

func TestCallersOfRecvIntoTakeTurns(t *testing.T) {
	device.Logic(t)
	eachPair(t, nil, userReceives, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		const callers = 6
		all := register(t, b, make([]byte, callers))
		received := start(func() error {
			return together(callers, func(i int) error {
				buf, err := all.Slice(i, 1)
				return errors.Join(err, errOf(b.RecvInto(ctx, buf)))
			})
		})
		for i := range callers {
			require.NoError(t, a.Send(ctx, []byte{1 << i}))
		}
		require.NoError(t, received())
		var union byte
		for _, got := range all.Bytes() {
			union |= got
		}
		require.EqualValues(t, 1<<callers-1, union, "the callers got %v, not one bit each", all.Bytes())
	})
}

func TestPostedBuffersFillInOrder(t *testing.T) {
	eachPair(t, nil, userReceives, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		all := register(t, b, make([]byte, 3000))
		for i := range 3 {
			require.NoError(t, b.PostRecv(slice(t, all, i*1000, 1000)))
		}
		require.ErrorIs(t, b.PostRecv(all), uverbs.ErrQueueFull)
		cmtest.WantError(t, errOf(b.RecvInto(ctx, all)), os.ErrInvalid, "NextRecv")
		_, _, err := b.NextRecv(briefly(t))
		require.ErrorIs(t, err, context.DeadlineExceeded)
		for i := range 10 {
			require.NoError(t, a.Send(ctx, noise(i, 1000-i)))
			buf, m, err := b.NextRecv(ctx)
			require.NoError(t, err)
			require.True(t, buf == slice(t, all, i%3*1000, 1000), "message %d is not in buffer %d", i, i%3)
			wantBytes(t, buf.Bytes()[:m.Len], noise(i, 1000-i))
			require.NoError(t, b.PostRecv(buf))
		}
		from := register(t, a, make([]byte, 1000))
		wantNoAllocs(t, "a message without a copy", func() error {
			sendErr := a.SendFrom(ctx, from)
			buf, _, err := b.NextRecv(ctx)
			return errors.Join(sendErr, err, b.PostRecv(buf))
		})
	})
}

func TestAMessageTooLargeForAPostedBufferStaysWithinIt(t *testing.T) {
	eachPair(t, nil, userReceives, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		all := register(t, b, make([]byte, 5000))
		require.NoError(t, b.PostRecv(slice(t, all, 0, 2000)))
		cmtest.WantError(t, a.SendFrom(ctx, register(t, a, noise(1, 5000))), rc.ErrTooLarge, "5000 bytes")
		_, _, err := b.NextRecv(ctx)
		cmtest.WantError(t, err, rc.ErrTooLarge, "2000 bytes")
		require.ErrorIs(t, b.PostRecv(all), rc.ErrTooLarge)
		wantBytes(t, all.Bytes()[2000:], make([]byte, 3000))
	})
}

func TestAClosedReceiveBufferIsNotCalledTooSmall(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, userReceives)
	region, err := b.Register(make([]byte, 2000))
	require.NoError(t, err)
	require.NoError(t, b.PostRecv(region.Buffer()))
	require.NoError(t, region.Close())
	require.ErrorContains(t, a.SendFrom(ctx, register(t, a, noise(1, 1000))), "no longer registered")
	_, _, err = b.NextRecv(ctx)
	require.ErrorContains(t, err, "its Region was closed")
	require.NotErrorIs(t, err, rc.ErrTooLarge)
}

func TestTheTwoWaysOfReceivingDoNotMix(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	copying, direct := h.Pair(t, nil, userReceives)
	cmtest.WantError(t, errOf(direct.Recv(ctx, nil)), os.ErrInvalid, "UserReceives")
	cmtest.WantError(t, copying.PostRecv(rc.Buffer{}), os.ErrInvalid, "UserReceives")
	cmtest.WantError(t, errOf(copying.RecvInto(ctx, rc.Buffer{})), os.ErrInvalid, "UserReceives")
	_, _, err := copying.NextRecv(ctx)
	cmtest.WantError(t, err, os.ErrInvalid, "UserReceives")
	wantAlive(t, ctx, direct, copying)
}

func TestCancellingRecvIntoBreaksTheConnection(t *testing.T) {
	device.Logic(t)
	eachPair(t, nil, userReceives, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		buf := register(t, b, make([]byte, 8))
		require.ErrorIs(t, errOf(b.RecvInto(cancelled(), buf)), context.Canceled)
		wantAlive(t, ctx, b, a) // nothing was posted

		waiting, cancel := context.WithCancel(ctx)
		defer cancel()
		received := start(func() error { return errOf(b.RecvInto(waiting, buf)) })
		cmtest.Eventually(t, "the buffer is posted", func() bool { return b.PostedReceives() == 1 })
		cmtest.WantError(t, b.PostRecv(buf), os.ErrInvalid, "RecvInto")
		cancel()
		err := received()
		require.ErrorIs(t, err, rc.ErrAborted)
		require.ErrorIs(t, err, context.Canceled)
		wantLost(t, a.Send(ctx, []byte("too late")))
		wantBytes(t, buf.Bytes(), make([]byte, 8))
	})
}

func TestFirstSendsDoNotWaitForEachOther(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	// With a copying side, the wait for the acknowledgement must end by itself.
	for _, cfg := range []*rc.Config{userReceives, nil} {
		a, b := h.Pair(t, cfg, userReceives)
		limited, cancel := context.WithTimeout(ctx, 20*time.Second)
		defer cancel()
		for size := range 3 {
			require.NoError(t, errors.Join(a.Send(limited, noise(1, size+1)), b.Send(limited, []byte{1})))
		}
		require.NoError(t, limited.Err(), "a Send waited until its context ended")
		buf := register(t, b, make([]byte, 8))
		for size := range 3 {
			m, err := b.RecvInto(ctx, buf)
			require.NoError(t, err)
			wantBytes(t, buf.Bytes()[:m.Len], noise(1, size+1))
			if cfg != nil {
				require.NoError(t, errOf(a.RecvInto(ctx, buf)))
			}
		}
		require.NoError(t, errors.Join(a.Flush(ctx), b.Flush(ctx)))
	}
}
