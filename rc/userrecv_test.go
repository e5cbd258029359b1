package rc_test

import (
	"context"
	"errors"
	"io"
	"os"
	"testing"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/uverbs"
)

var userReceives = &rc.Config{UserReceives: true, RecvDepth: 3}

func TestSendFromAndRecvIntoMoveMoreThanMaxMessage(t *testing.T) {
	eachPair(t, nil, userReceives, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		const size = 200_000
		from, into := register(t, a, noise(1, size)), register(t, b, make([]byte, size+2))
		sent := start(func() error { return errors.Join(a.SendFrom(ctx, from), a.SendFrom(ctx, rc.Buffer{}), a.Close()) })
		m, err := b.RecvInto(ctx, slice(t, into, 1, size+1))
		check(t, err)
		wantDescribed(t, m, rc.Message{Len: size})
		wantBytes(t, into.Bytes(), append(append([]byte{0}, noise(1, size)...), 0))
		m, err = b.RecvInto(ctx, rc.Buffer{})
		check(t, err)
		wantDescribed(t, m, rc.Message{})
		for range 2 {
			if _, err := b.RecvInto(ctx, into); err != io.EOF {
				t.Fatalf("got %v, want a bare io.EOF", err)
			}
		}
		check(t, sent())
	})
}

func TestCallersOfRecvIntoTakeTurns(t *testing.T) {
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
			check(t, a.Send(ctx, []byte{1 << i}))
		}
		check(t, received())
		var union byte
		for _, got := range all.Bytes() {
			union |= got
		}
		if union != 1<<callers-1 {
			t.Fatalf("the callers got %v, want one bit each", all.Bytes())
		}
	})
}

func TestPostedBuffersFillInOrder(t *testing.T) {
	eachPair(t, nil, userReceives, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		all := register(t, b, make([]byte, 3000))
		for i := range 3 {
			check(t, b.PostRecv(slice(t, all, i*1000, 1000)))
		}
		wantErr(t, b.PostRecv(all), uverbs.ErrQueueFull)
		wantErr(t, errOf(b.RecvInto(ctx, all)), os.ErrInvalid, "NextRecv")
		_, _, err := b.NextRecv(briefly(t))
		wantErr(t, err, context.DeadlineExceeded)
		for i := range 10 {
			check(t, a.Send(ctx, noise(i, 1000-i)))
			buf, m, err := b.NextRecv(ctx)
			check(t, err)
			if buf != slice(t, all, i%3*1000, 1000) {
				t.Fatalf("message %d is not in buffer %d", i, i%3)
			}
			wantBytes(t, buf.Bytes()[:m.Len], noise(i, 1000-i))
			check(t, b.PostRecv(buf))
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
		check(t, b.PostRecv(slice(t, all, 0, 2000)))
		wantErr(t, a.SendFrom(ctx, register(t, a, noise(1, 5000))), rc.ErrTooLarge, "5000 bytes")
		_, _, err := b.NextRecv(ctx)
		wantErr(t, err, rc.ErrTooLarge, "2000 bytes")
		wantErr(t, b.PostRecv(all), rc.ErrTooLarge)
		wantBytes(t, all.Bytes()[2000:], make([]byte, 3000))
	})
}

func TestTheTwoWaysOfReceivingDoNotMix(t *testing.T) {
	ctx, h := oneHost(t)
	copying, direct := h.Pair(t, nil, userReceives)
	wantErr(t, errOf(direct.Recv(ctx, nil)), os.ErrInvalid, "UserReceives")
	wantErr(t, copying.PostRecv(rc.Buffer{}), os.ErrInvalid, "UserReceives")
	wantErr(t, errOf(copying.RecvInto(ctx, rc.Buffer{})), os.ErrInvalid, "UserReceives")
	_, _, err := copying.NextRecv(ctx)
	wantErr(t, err, os.ErrInvalid, "UserReceives")
	wantAlive(t, ctx, direct, copying)
}

func TestCancellingRecvIntoBreaksTheConnection(t *testing.T) {
	eachPair(t, nil, userReceives, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		buf := register(t, b, make([]byte, 8))
		wantErr(t, errOf(b.RecvInto(cancelled(), buf)), context.Canceled)
		wantAlive(t, ctx, b, a) // nothing was posted

		waiting, cancel := context.WithCancel(ctx)
		defer cancel()
		received := start(func() error { return errOf(b.RecvInto(waiting, buf)) })
		cmtest.Eventually(t, "the buffer is posted", func() bool { return b.PostedReceives() == 1 })
		wantErr(t, b.PostRecv(buf), os.ErrInvalid, "RecvInto")
		cancel()
		err := received()
		wantErr(t, err, rc.ErrAborted)
		wantErr(t, err, context.Canceled)
		wantLost(t, a.Send(ctx, []byte("too late")))
		wantBytes(t, buf.Bytes(), make([]byte, 8))
	})
}
