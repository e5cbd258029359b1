package rc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
)

var (
	// smallStream is the setting that docs/stream.md gives for many connections.
	smallStream = &rc.StreamConfig{ReadBuffer: 16 << 10, WriteBuffer: 8 << 10}
	tinyStream  = &rc.StreamConfig{ReadBuffer: 4 << 10, WriteBuffer: 4 << 10}
)

func streamPair(t testing.TB, h *cmtest.Host, cfg *rc.StreamConfig) (a, b *rc.Conn) {
	t.Helper()
	dialer, accepted := h.StreamPair(t, cfg)
	// A hang then fails its own test, and not the whole run.
	limit := time.Now().Add(cmtest.Patience)
	require.NoError(t, errors.Join(dialer.SetDeadline(limit), accepted.SetDeadline(limit)))
	return dialer.(*rc.Conn), accepted.(*rc.Conn)
}

func eachStream(t *testing.T, cfg *rc.StreamConfig, test func(t *testing.T, a, b *rc.Conn)) {
	eachHost(t, func(t *testing.T, _ context.Context, h *cmtest.Host) {
		a, b := streamPair(t, h, cfg)
		test(t, a, b)
	})
}

func listenStream(t testing.TB, h *cmtest.Host, cfg *rc.StreamConfig) net.Listener {
	t.Helper()
	l, err := h.ListenStream(cmtest.AnyPort(h.Link.Addr), cfg)
	require.NoError(t, err)
	return l
}

func wantRead(t testing.TB, r io.Reader, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	require.NoError(t, errOf(io.ReadFull(r, got)))
	wantBytes(t, got, want)
}

func wantEOF(t testing.TB, r io.Reader) {
	t.Helper()
	n, err := r.Read(make([]byte, 1))
	require.Zero(t, n)
	require.Same(t, io.EOF, err)
}

// wantOpError wants the error that package net would give.
func wantOpError(t *testing.T, err error, op string, target error) {
	t.Helper()
	require.ErrorIs(t, err, target)
	e, ok := err.(*net.OpError)
	require.True(t, ok, "%#v is no *net.OpError", err)
	require.Equal(t, []any{op, "rdma", target == os.ErrDeadlineExceeded}, []any{e.Op, e.Net, e.Timeout()})
	require.NotNil(t, e.Addr)
}

func TestConnPassesNettest(t *testing.T) {
	device.Logic(t)
	eachHost(t, func(t *testing.T, _ context.Context, h *cmtest.Host) {
		for round := range cmtest.Scale(2, 30) {
			nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
				a, b := h.StreamPair(t, []*rc.StreamConfig{nil, smallStream}[round%2])
				return a, b, func() { a.Close(); b.Close() }, nil
			})
		}
	})
}

func TestADialThatTimesOutSaysSoAsPackageNetDoes(t *testing.T) {
	eachManager(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		_, err := h.DialStream(briefly(t), h.Address, nil) // nobody answers
		require.Implements(t, (*net.Error)(nil), err)
		assert.True(t, os.IsTimeout(err), err)
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		_, err = h.DialStream(ctx, "no port", nil)
		require.Error(t, err)
		assert.False(t, os.IsTimeout(err), err)
	})
}

func TestConnKnowsItsAddresses(t *testing.T) {
	eachManager(t, func(t *testing.T, _ context.Context, h *cmtest.Host) {
		a, b := streamPair(t, h, nil)
		assert.Equal(t, a.LocalAddr().String(), b.RemoteAddr().String())
		assert.Equal(t, a.RemoteAddr().String(), b.LocalAddr().String())
		assert.True(t, a.Info().MTU.IsValid())
		assert.Equal(t, b.Info().QPN, a.Info().RemoteQPN)
	})
}

func TestDeadlinesInterruptBlockedCallsAndLeaveTheStreamWhole(t *testing.T) {
	device.Logic(t)
	eachStream(t, tinyStream, func(t *testing.T, a, b *rc.Conn) {
		data := noise(1, 20_000)
		read := start(func() error { return errOf(a.Read(make([]byte, 1))) })
		written := cmtest.Go(func() (int, error) { return a.Write(data) })
		cmtest.Eventually(t, "the peer's ring is full", func() bool {
			_, readable, err := b.Look(nil)
			return err != nil || readable == tinyStream.ReadBuffer
		})
		require.NoError(t, a.SetReadDeadline(time.Now().Add(-time.Hour)))
		wantOpError(t, read(), "read", os.ErrDeadlineExceeded)
		require.NoError(t, a.SetWriteDeadline(time.Now().Add(10*time.Millisecond)))
		n, err := written()
		wantOpError(t, err, "write", os.ErrDeadlineExceeded)
		require.Equal(t, tinyStream.ReadBuffer, n, "what the peer has room for")

		require.NoError(t, errOf(b.Write([]byte("reply"))))
		wantOpError(t, errOf(a.Read(make([]byte, 1))), "read", os.ErrDeadlineExceeded)
		require.NoError(t, a.SetDeadline(time.Time{}))
		wantRead(t, a, []byte("reply"))
		rest := start(func() error { return errOf(a.Write(data[n:])) })
		wantRead(t, b, data)
		require.NoError(t, rest())
	})
}

func TestCloseWriteEndsOneDirection(t *testing.T) {
	device.Logic(t)
	eachStream(t, tinyStream, func(t *testing.T, a, b *rc.Conn) {
		// The FIN must get through although the peer's ring is full.
		require.NoError(t, errOf(a.Write(noise(1, 4096))))
		blocked := start(func() error { return errOf(a.Write([]byte{1})) })
		require.NoError(t, errors.Join(a.CloseWrite(), a.CloseWrite()))
		wantOpError(t, blocked(), "write", syscall.EPIPE)
		wantRead(t, b, noise(1, 4096))
		wantEOF(t, b)
		wantEOF(t, b)

		// More credit frames than the peer has receives follow the FIN.
		answer := noise(2, 700_000)
		answered := start(func() error { return errors.Join(errOf(b.Write(answer)), b.CloseWrite()) })
		wantRead(t, a, answer)
		wantEOF(t, a)
		require.NoError(t, errors.Join(answered(), a.Close(), b.Close()))
	})
}

func TestCloseLosesNothingToAReaderThatStartsAfterIt(t *testing.T) {
	eachStream(t, nil, func(t *testing.T, a, b *rc.Conn) {
		data := noise(1, 96<<10)
		require.NoError(t, errOf(a.Write(data)))
		require.NoError(t, a.Close())
		var err error
		cmtest.Eventually(t, "the peer hears of it", func() bool {
			_, err = b.Write(nil)
			return err != nil
		})
		wantOpError(t, err, "write", syscall.EPIPE)
		wantRead(t, b, data)
		wantEOF(t, b)
		require.NoError(t, errors.Join(b.CloseWrite(), b.Close()))
	})
}

func TestCloseWakesEveryoneAndFailsLaterCalls(t *testing.T) {
	device.Logic(t)
	eachStream(t, tinyStream, func(t *testing.T, a, b *rc.Conn) {
		require.NoError(t, errOf(a.Write(noise(1, 4096))))
		var reads, writes []func() error
		for range 3 {
			reads = append(reads, start(func() error { return errOf(a.Read(make([]byte, 1))) }))
			writes = append(writes, start(func() error { return errOf(a.Write([]byte{1})) }))
		}
		<-briefly(t).Done() // they fail alike if they have not blocked yet
		require.NoError(t, errors.Join(a.Close(), a.Close()))
		for i := range reads {
			wantOpError(t, reads[i](), "read", net.ErrClosed)
			wantOpError(t, writes[i](), "write", net.ErrClosed)
		}
		wantOpError(t, errOf(a.Read(nil)), "read", net.ErrClosed)
		wantOpError(t, errOf(a.WriteTo(io.Discard)), "read", net.ErrClosed)
		wantOpError(t, a.CloseWrite(), "close", net.ErrClosed)
		wantOpError(t, a.SetDeadline(time.Time{}), "set", net.ErrClosed)
		wantRead(t, b, noise(1, 4096))
		wantEOF(t, b)
	})
}

func TestBothSidesMayCloseAtOnce(t *testing.T) {
	device.Logic(t)
	eachHost(t, func(t *testing.T, _ context.Context, h *cmtest.Host) {
		for range cmtest.Scale(10, 500) {
			a, b := streamPair(t, h, tinyStream)
			require.NoError(t, together(2, func(i int) error { return []*rc.Conn{a, b}[i].Close() }))
		}
	})
}

func TestConcurrentWritesStayInOnePiece(t *testing.T) {
	device.Logic(t)
	const writers, size = 6, 10_000
	eachStream(t, tinyStream, func(t *testing.T, a, b *rc.Conn) {
		written := start(func() error {
			return together(writers, func(w int) error { return errOf(a.Write(bytes.Repeat([]byte{byte(w)}, size))) })
		})
		p := make([]byte, size)
		for range writers {
			require.NoError(t, errOf(io.ReadFull(b, p)))
			wantBytes(t, p, bytes.Repeat(p[:1], size))
		}
		require.NoError(t, written())
	})
}

func init() {
	device.RegisterRole("write and stay", func(link device.Link, args []string) error {
		a, err := cmtest.Named(args[0]).Open(link.Name, cmtest.Options{})
		if err != nil {
			return err
		}
		ctx := context.Background()
		conn, err := a.DialStream(ctx, args[1], nil)
		if err != nil {
			return err
		}
		if err := errors.Join(errOf(conn.Write(noise(1, 5000))), conn.(*rc.Conn).Endpoint().Flush(ctx)); err != nil {
			return err
		}
		fmt.Println("written")
		<-time.After(cmtest.Patience)
		return conn.Close()
	})
}

func TestAKilledPeerIsNeverACleanEOF(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		l := listenStream(t, m.NewHost(t), tinyStream)
		peer := device.Start(t, "write and stay", m.Name, l.Addr().String())
		conn, err := l.Accept()
		require.NoError(t, err)
		wantRead(t, conn, noise(1, 5000)[:2000])
		peer.ReadLine()
		blocked := start(func() error { return errOf(conn.Write(make([]byte, 1<<20))) })
		peer.Kill()
		wantRead(t, conn, noise(1, 5000)[2000:])
		for _, err := range []error{errOf(conn.Read(make([]byte, 1))), blocked()} {
			assert.IsType(t, &net.OpError{}, err)
			assert.NotErrorIs(t, err, io.EOF)
		}
	})
}

func TestCopyMovesAStreamInBothDirections(t *testing.T) {
	device.Logic(t)
	eachStream(t, smallStream, func(t *testing.T, a, b *rc.Conn) {
		data := noise(1, 500_000)
		echoed := start(func() error { return errors.Join(errOf(io.Copy(b, b)), b.Close()) })
		sent := cmtest.Go(func() (int64, error) {
			n, err := io.Copy(a, struct{ io.Reader }{bytes.NewReader(data)})
			return n, errors.Join(err, a.CloseWrite())
		})
		var got bytes.Buffer
		received, err := io.Copy(&got, a)
		require.NoError(t, err)
		wantBytes(t, got.Bytes(), data)
		n, err := sent()
		require.NoError(t, err)
		assert.EqualValues(t, len(data), n)
		assert.Equal(t, n, received)
		require.NoError(t, echoed())
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestWriteToConsumesOnlyWhatItsWriterTook(t *testing.T) {
	device.Logic(t)
	_, h := oneHost(t)
	a, b := streamPair(t, h, nil)
	require.NoError(t, errOf(a.Write([]byte("abcdefgh"))))
	refusal := errors.New("full")
	require.ErrorIs(t, errOf(b.WriteTo(writerFunc(func([]byte) (int, error) { return 2, refusal }))), refusal)
	require.ErrorIs(t, errOf(b.WriteTo(writerFunc(func([]byte) (int, error) { return 1, nil }))), io.ErrShortWrite)
	require.ErrorIs(t, errOf(b.WriteTo(writerFunc(func([]byte) (int, error) { return -1, nil }))), io.ErrShortWrite)
	func() {
		defer func() { _ = recover() }()
		_, _ = b.WriteTo(writerFunc(func([]byte) (int, error) { panic("aborted") }))
	}()
	wantRead(t, b, []byte("defgh"))
}

func TestReadAndWriteAllocateNothing(t *testing.T) {
	device.Logic(t)
	_, h := oneHost(t)
	a, b := streamPair(t, h, nil)
	echoed := start(func() error { return errOf(io.Copy(b, b)) })
	for _, size := range []int{64, 20_000} {
		p := make([]byte, size)
		wantNoAllocs(t, fmt.Sprintf("a round trip of %d bytes", size), func() error {
			return errors.Join(a.SetDeadline(time.Now().Add(cmtest.Patience)), errOf(a.Write(p)), errOf(io.ReadFull(a, p)))
		})
	}
	require.NoError(t, a.Close())
	require.NoError(t, echoed())
}

func TestCloseTellsOfAFINThatCouldNotBePosted(t *testing.T) {
	device.Logic(t)
	eachStream(t, nil, func(t *testing.T, a, b *rc.Conn) {
		require.NoError(t, b.Endpoint().Flush(cmtest.Context(t))) // its hello needs a's QP
		require.NoError(t, a.Endpoint().LoseQP())
		cmtest.WantError(t, a.Close(), net.ErrClosed, "not acknowledged")
		_, err := b.Read(make([]byte, 1))
		require.Error(t, err)
		assert.NotErrorIs(t, err, io.EOF)
	})
}

func TestCloseTellsOfLostWritesAndNotOfLostCredits(t *testing.T) {
	device.OnlyModel(t, "it cuts the fabric")
	for name, written := range map[string]int{"credits alone": 0, "a write before them": 1} {
		t.Run(name, func(t *testing.T) {
			ctx, h := oneHost(t)
			a, b := streamPair(t, h, nil)
			defer a.Endpoint().Abort(nil)
			data := noise(1, 64<<10)
			require.NoError(t, errOf(a.Write(data)))
			require.NoError(t, errors.Join(a.Endpoint().Flush(ctx), b.Endpoint().Flush(ctx)))
			require.NoError(t, model.Cut(true))
			defer func() { assert.NoError(t, model.Cut(false)) }()

			require.NoError(t, errOf(b.Write(data[:written])))
			posted := b.Endpoint().PostedOps()
			wantRead(t, b, data)
			require.Greater(t, b.Endpoint().PostedOps(), posted, "reading returns credits")
			b.Endpoint().Abort(nil)
			if written == 0 {
				assert.NoError(t, b.Close())
			} else {
				cmtest.WantError(t, b.Close(), rc.ErrAborted, "1 operations were not acknowledged")
			}
		})
	}
}

func TestAStreamsErrorsMatchTheErrnosOfTCP(t *testing.T) {
	eachManager(t, func(t *testing.T, _ context.Context, h *cmtest.Host) {
		a, b := streamPair(t, h, nil)
		a.Endpoint().Abort(nil)
		wantOpError(t, errOf(b.Read(make([]byte, 1))), "read", syscall.ECONNRESET)
		err := errOf(b.Write([]byte{1}))
		wantOpError(t, err, "write", syscall.EPIPE)
		wantLost(t, err)
		assert.Equal(t, errors.Is(err, rc.ErrPeerLost), errors.Is(err, syscall.ECONNRESET))
	})
}

func TestARefusedCallLeavesAStreamAlone(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	a, b := streamPair(t, h, nil)
	e := a.Endpoint()
	for _, err := range []error{
		errOf(rc.StreamClient(ctx, e)), errOf(rc.StreamServer(ctx, e)),
		e.Send(ctx, nil), errOf(e.Post(ctx, rc.Op{})), errOf(e.Recv(ctx, nil)),
	} {
		require.ErrorIs(t, err, os.ErrInvalid)
	}
	require.NoError(t, errOf(a.Write([]byte("alive"))))
	wantRead(t, b, []byte("alive"))

	plain, peer := h.Pair(t, nil, nil)
	require.ErrorIs(t, errOf(rc.StreamClient(ctx, plain)), os.ErrInvalid)
	wantAlive(t, ctx, plain, peer)
}
