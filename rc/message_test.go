package rc_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/uverbs"
)

func TestMessagesOfEverySizeArriveInEveryWaitMode(t *testing.T) {
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		for _, mode := range []uverbs.WaitMode{uverbs.WaitAuto, uverbs.WaitPoll, uverbs.WaitSleep} {
			cfg := &rc.Config{Wait: mode, MaxMessage: 70001}
			a, b := h.Pair(t, cfg, cfg)
			for _, size := range []int{0, 1, 255, 256, 257, 1023, 1024, 1025, 70001, 4096, 0} {
				p := noise(size, size)
				require.NoError(t, a.Send(ctx, p))
				clear(p) // Send has its copy
				wantMessage(t, ctx, b, noise(size, size))
				a, b = b, a
			}
		}
	})
}

func TestImmediateDataTravelsWithAMessage(t *testing.T) {
	eachPair(t, nil, nil, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		require.NoError(t, a.SendImm(ctx, []byte("one"), 0x01020304))
		require.NoError(t, a.SendImm(ctx, nil, 0))
		require.NoError(t, a.Send(ctx, []byte("x")))
		for _, want := range []rc.Message{{Len: 3, Imm: 0x01020304, HasImm: true}, {HasImm: true}, {Len: 1}} {
			got, err := b.RecvMessage(ctx, make([]byte, 8))
			require.NoError(t, err)
			require.Equal(t, want, got)
		}
	})
}

func TestEachMessageOfManySendersReachesOneOfManyReceivers(t *testing.T) {
	device.Logic(t)
	const workers = 8
	each := cmtest.Scale(60, 2000)
	message := func(id int) []byte {
		return append(binary.BigEndian.AppendUint32(nil, uint32(id)), noise(id, id*131%4000)...)
	}
	eachPair(t, &rc.Config{SendDepth: 3, RecvDepth: 2}, nil, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		ends := []*rc.Endpoint{a, b}
		seen := make([]atomic.Bool, workers*each)
		sent := start(func() error {
			return together(workers, func(w int) (err error) {
				for i := 0; i < each && err == nil; i++ {
					err = ends[w%2].Send(ctx, message(w*each+i))
				}
				return err
			})
		})
		require.NoError(t, together(workers, func(w int) error {
			p, next := make([]byte, 4096), make([]int, workers)
			for range each {
				n, err := ends[w%2].Recv(ctx, p)
				if err != nil {
					return err
				}
				id := int(binary.BigEndian.Uint32(p))
				if !bytes.Equal(p[:n], message(id)) || seen[id].Swap(true) || id < next[id/each] {
					return fmt.Errorf("message %d is corrupt, repeated or out of order", id)
				}
				next[id/each] = id + 1
			}
			return nil
		}))
		require.NoError(t, sent())
	})
}

func TestAFullQueueBlocksSendAndCancellingItSendsNothing(t *testing.T) {
	eachPair(t, &rc.Config{SendDepth: 3}, &rc.Config{RecvDepth: 2}, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		for i := range 3 + 2 {
			require.NoError(t, a.Send(ctx, noise(i, 1000)))
		}
		require.ErrorIs(t, a.Send(briefly(t), []byte("timed out")), context.DeadlineExceeded)
		require.ErrorIs(t, a.Flush(briefly(t)), context.DeadlineExceeded)
		blocked := start(func() error { return a.Send(ctx, noise(5, 1000)) })
		for i := range 6 {
			wantMessage(t, ctx, b, noise(i, 1000))
		}
		require.NoError(t, blocked())
		require.ErrorIs(t, a.Send(cancelled(), []byte("cancelled")), context.Canceled)
		require.NoError(t, a.Flush(ctx))
		wantAlive(t, ctx, a, b)
	})
}

func TestRecvThatIsCancelledOrShortLosesNoMessage(t *testing.T) {
	device.Logic(t)
	eachPair(t, nil, nil, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		patient := cmtest.Go(func() (int, error) { return b.Recv(ctx, make([]byte, 8)) })
		for range 2 {
			require.ErrorIs(t, errOf(b.Recv(briefly(t), nil)), context.DeadlineExceeded)
		}
		require.NoError(t, a.Send(ctx, []byte("first")))
		n, err := patient()
		require.NoError(t, err)
		require.Equal(t, 5, n)
		require.NoError(t, a.Send(ctx, []byte("second")))
		require.ErrorIs(t, errOf(b.Recv(cancelled(), make([]byte, 8))), context.Canceled)
		cmtest.WantError(t, errOf(b.Recv(ctx, make([]byte, 5))), io.ErrShortBuffer, "6 bytes")
		wantMessage(t, ctx, b, []byte("second"))
	})
}

func TestATooLargeMessageSaysSo(t *testing.T) {
	eachPair(t, nil, &rc.Config{MaxMessage: 100}, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		cmtest.WantError(t, a.Send(ctx, make([]byte, 4097)), rc.ErrTooLarge, "4097", "4096")
		require.NoError(t, a.Send(ctx, noise(1, 100)))

		cmtest.WantError(t, a.Send(ctx, make([]byte, 101)), rc.ErrTooLarge, "101 bytes", "peer")
		require.ErrorIs(t, a.Send(ctx, nil), rc.ErrTooLarge)
		wantMessage(t, ctx, b, noise(1, 100))
		cmtest.WantError(t, errOf(b.Recv(ctx, make([]byte, 200))), rc.ErrTooLarge, "100 bytes")
	})
}

func TestCloseDeliversEveryMessageBeforeEOF(t *testing.T) {
	eachManager(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		const count = 12
		for _, dialerCloses := range []bool{true, false} {
			cfg := &rc.Config{RecvDepth: 3, Linger: cmtest.Patience}
			a, b := h.Pair(t, cfg, cfg)
			if !dialerCloses {
				a, b = b, a
			}
			for i := range count {
				require.NoError(t, a.Send(ctx, noise(i, 200)))
			}
			closed := start(a.Close)
			for i := range count {
				wantMessage(t, ctx, b, noise(i, 200))
			}
			for range 2 {
				require.Same(t, io.EOF, errOf(b.Recv(ctx, nil)))
			}
			require.NoError(t, closed())
			require.ErrorIs(t, b.Send(ctx, nil), rc.ErrPeerClosed)
			require.ErrorIs(t, a.Send(ctx, nil), net.ErrClosed)
			require.ErrorIs(t, a.Flush(ctx), net.ErrClosed)
			require.ErrorIs(t, errOf(a.Recv(ctx, nil)), net.ErrClosed)
			require.ErrorIs(t, errOf(a.Register(make([]byte, 1))), net.ErrClosed)
			require.NoError(t, b.Close())
		}
	})
}

func TestCloseReportsMessagesThatThePeerNeverTook(t *testing.T) {
	device.Logic(t)
	eachPair(t, &rc.Config{Linger: 30 * time.Millisecond}, &rc.Config{RecvDepth: 1}, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		for i := range 3 {
			require.NoError(t, a.Send(ctx, noise(i, 10)))
		}
		cmtest.WantError(t, a.Close(), os.ErrDeadlineExceeded, "2 operations")
		wantMessage(t, ctx, b, noise(0, 10))
		wantLost(t, errOf(b.Recv(ctx, nil)))
	})
}

func TestAbortGivesItsCauseHereAndAFailureThere(t *testing.T) {
	eachManager(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		a, b := h.Pair(t, nil, nil)
		blocked := start(func() error { return errOf(a.Recv(ctx, nil)) })
		cause := errors.New("enough")
		a.Abort(cause)
		a.Abort(nil)
		require.ErrorIs(t, blocked(), cause)
		cmtest.WantError(t, a.Send(ctx, nil), rc.ErrAborted, "enough")
		wantLost(t, errOf(b.Recv(ctx, nil)))
	})
}

func init() {
	device.RegisterRole("send and stay", func(link device.Link, args []string) error {
		a, err := cmtest.Named(args[0]).Open(link.Name, cmtest.Options{})
		if err != nil {
			return err
		}
		ctx := context.Background()
		e, err := a.Dial(ctx, args[1], nil, nil)
		if err != nil {
			return err
		}
		if err := errors.Join(e.Send(ctx, []byte("last words")), e.Flush(ctx)); err != nil {
			return err
		}
		fmt.Println("sent")
		return errOf(e.Recv(ctx, nil))
	})
}

func TestAKilledPeerIsAnErrorAfterItsLastMessage(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		ctx, h := cmtest.Context(t), m.NewHost(t)
		peer := device.Start(t, "send and stay", m.Name, h.Address)
		req, err := h.Listener.Next(ctx)
		require.NoError(t, err)
		e, err := req.Accept(ctx, nil, nil)
		require.NoError(t, err)
		peer.ReadLine()
		peer.Kill()
		wantMessage(t, ctx, e, []byte("last words"))
		wantLost(t, errOf(e.Recv(ctx, nil)))
		wantLost(t, e.Send(ctx, nil))
	})
}

func TestSendAndRecvAllocateNothing(t *testing.T) {
	device.OneKernel(t, "it is slow")
	ctx, h := oneHost(t)
	for _, mode := range []uverbs.WaitMode{uverbs.WaitAuto, uverbs.WaitSleep} {
		a, b := h.Pair(t, &rc.Config{Wait: mode}, &rc.Config{Wait: mode})
		echoed := start(func() error { return echoMessages(ctx, b) })
		for _, size := range []int{64, 4096} {
			p := make([]byte, size)
			wantNoAllocs(t, fmt.Sprintf("a round trip of %d bytes in mode %v", size, mode), func() error {
				return errors.Join(a.Send(ctx, p), errOf(a.Recv(ctx, p)))
			})
		}
		require.NoError(t, a.Close())
		require.NoError(t, echoed())
	}
}

func echoMessages(ctx context.Context, e *rc.Endpoint) error {
	for p := make([]byte, e.Info().MaxMessage); ; {
		n, err := e.Recv(ctx, p)
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		if err := e.Send(ctx, p[:n]); err != nil {
			return err
		}
	}
}
