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

	"golang.org/x/net/nettest"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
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
	check(t, errors.Join(dialer.SetDeadline(limit), accepted.SetDeadline(limit)))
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
	check(t, err)
	return l
}

func wantRead(t testing.TB, r io.Reader, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	check(t, errOf(io.ReadFull(r, got)))
	wantBytes(t, got, want)
}

func wantEOF(t testing.TB, r io.Reader) {
	t.Helper()
	if n, err := r.Read(make([]byte, 1)); n != 0 || err != io.EOF {
		t.Fatalf("got %d, %v, want a bare io.EOF", n, err)
	}
}

// wantOpError wants the error that package net would give.
func wantOpError(t *testing.T, err error, op string, target error) {
	t.Helper()
	wantErr(t, err, target)
	e, ok := err.(*net.OpError)
	if !ok || e.Op != op || e.Net != "rdma" || e.Addr == nil || e.Timeout() != (target == os.ErrDeadlineExceeded) {
		t.Fatalf("got %#v, want a *net.OpError of %q", err, op)
	}
}

func TestConnPassesNettest(t *testing.T) {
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
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		_, err := h.DialStream(briefly(t), h.Address, nil) // nobody answers
		if e, ok := err.(net.Error); !ok || !e.Timeout() || !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v, want a timeout", err)
		}
		if _, err = h.DialStream(ctx, "no port", nil); err == nil || os.IsTimeout(err) {
			t.Errorf("got %v, want an error that is no timeout", err)
		}
	})
}

func TestConnKnowsItsAddresses(t *testing.T) {
	eachHost(t, func(t *testing.T, _ context.Context, h *cmtest.Host) {
		a, b := streamPair(t, h, nil)
		if a.LocalAddr().String() != b.RemoteAddr().String() || a.RemoteAddr().String() != b.LocalAddr().String() {
			t.Errorf("one side has %v to %v, the other %v to %v", a.LocalAddr(), a.RemoteAddr(), b.LocalAddr(), b.RemoteAddr())
		}
		if info := a.Info(); !info.MTU.IsValid() || info.RemoteQPN != b.Info().QPN {
			t.Errorf("got %+v", info)
		}
	})
}

func TestDeadlinesInterruptBlockedCallsAndLeaveTheStreamWhole(t *testing.T) {
	eachStream(t, tinyStream, func(t *testing.T, a, b *rc.Conn) {
		data := noise(1, 20_000)
		read := start(func() error { return errOf(a.Read(make([]byte, 1))) })
		written := cmtest.Go(func() (int, error) { return a.Write(data) })
		cmtest.Eventually(t, "the peer's ring is full", func() bool {
			_, readable, err := b.Look(nil)
			return err != nil || readable == tinyStream.ReadBuffer
		})
		check(t, a.SetReadDeadline(time.Now().Add(-time.Hour)))
		wantOpError(t, read(), "read", os.ErrDeadlineExceeded)
		check(t, a.SetWriteDeadline(time.Now().Add(10*time.Millisecond)))
		n, err := written()
		if wantOpError(t, err, "write", os.ErrDeadlineExceeded); n != tinyStream.ReadBuffer {
			t.Fatalf("wrote %d bytes, want the %d that the peer has room for", n, tinyStream.ReadBuffer)
		}

		check(t, errOf(b.Write([]byte("reply"))))
		wantOpError(t, errOf(a.Read(make([]byte, 1))), "read", os.ErrDeadlineExceeded)
		check(t, a.SetDeadline(time.Time{}))
		wantRead(t, a, []byte("reply"))
		rest := start(func() error { return errOf(a.Write(data[n:])) })
		wantRead(t, b, data)
		check(t, rest())
	})
}

func TestCloseWriteEndsOneDirection(t *testing.T) {
	eachStream(t, tinyStream, func(t *testing.T, a, b *rc.Conn) {
		// The FIN must get through although the peer's ring is full.
		check(t, errOf(a.Write(noise(1, 4096))))
		blocked := start(func() error { return errOf(a.Write([]byte{1})) })
		check(t, errors.Join(a.CloseWrite(), a.CloseWrite()))
		wantOpError(t, blocked(), "write", syscall.EPIPE)
		wantRead(t, b, noise(1, 4096))
		wantEOF(t, b)
		wantEOF(t, b)

		// More credit frames than the peer has receives follow the FIN.
		answer := noise(2, 700_000)
		answered := start(func() error { return errors.Join(errOf(b.Write(answer)), b.CloseWrite()) })
		wantRead(t, a, answer)
		wantEOF(t, a)
		check(t, errors.Join(answered(), a.Close(), b.Close()))
	})
}

func TestCloseLosesNothingToAReaderThatStartsAfterIt(t *testing.T) {
	eachStream(t, nil, func(t *testing.T, a, b *rc.Conn) {
		data := noise(1, 96<<10)
		check(t, errOf(a.Write(data)))
		check(t, a.Close())
		var err error
		cmtest.Eventually(t, "the peer hears of it", func() bool {
			_, err = b.Write(nil)
			return err != nil
		})
		wantOpError(t, err, "write", syscall.EPIPE)
		wantRead(t, b, data)
		wantEOF(t, b)
		check(t, errors.Join(b.CloseWrite(), b.Close()))
	})
}

func TestCloseWakesEveryoneAndFailsLaterCalls(t *testing.T) {
	eachStream(t, tinyStream, func(t *testing.T, a, b *rc.Conn) {
		check(t, errOf(a.Write(noise(1, 4096))))
		var reads, writes []func() error
		for range 3 {
			reads = append(reads, start(func() error { return errOf(a.Read(make([]byte, 1))) }))
			writes = append(writes, start(func() error { return errOf(a.Write([]byte{1})) }))
		}
		<-briefly(t).Done() // they fail alike if they have not blocked yet
		check(t, errors.Join(a.Close(), a.Close()))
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
	eachHost(t, func(t *testing.T, _ context.Context, h *cmtest.Host) {
		for range cmtest.Scale(10, 500) {
			a, b := streamPair(t, h, tinyStream)
			check(t, together(2, func(i int) error { return []*rc.Conn{a, b}[i].Close() }))
		}
	})
}

func TestConcurrentWritesStayInOnePiece(t *testing.T) {
	const writers, size = 6, 10_000
	eachStream(t, tinyStream, func(t *testing.T, a, b *rc.Conn) {
		written := start(func() error {
			return together(writers, func(w int) error { return errOf(a.Write(bytes.Repeat([]byte{byte(w)}, size))) })
		})
		p := make([]byte, size)
		for range writers {
			check(t, errOf(io.ReadFull(b, p)))
			wantBytes(t, p, bytes.Repeat(p[:1], size))
		}
		check(t, written())
	})
}

func init() {
	rxe.RegisterRole("write and stay", func(link rxe.Link, args []string) error {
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
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		l := listenStream(t, m.NewHost(t), tinyStream)
		peer := rxe.Start(t, "write and stay", m.Name, l.Addr().String())
		conn, err := l.Accept()
		check(t, err)
		wantRead(t, conn, noise(1, 5000)[:2000])
		peer.ReadLine()
		blocked := start(func() error { return errOf(conn.Write(make([]byte, 1<<20))) })
		peer.Kill()
		wantRead(t, conn, noise(1, 5000)[2000:])
		for _, err := range []error{errOf(conn.Read(make([]byte, 1))), blocked()} {
			if _, ok := err.(*net.OpError); !ok || errors.Is(err, io.EOF) {
				t.Errorf("got %v, want a *net.OpError that is no io.EOF", err)
			}
		}
	})
}

func TestCopyMovesAStreamInBothDirections(t *testing.T) {
	eachStream(t, smallStream, func(t *testing.T, a, b *rc.Conn) {
		data := noise(1, 500_000)
		echoed := start(func() error { return errors.Join(errOf(io.Copy(b, b)), b.Close()) })
		sent := cmtest.Go(func() (int64, error) {
			n, err := io.Copy(a, struct{ io.Reader }{bytes.NewReader(data)})
			return n, errors.Join(err, a.CloseWrite())
		})
		var got bytes.Buffer
		received, err := io.Copy(&got, a)
		check(t, err)
		wantBytes(t, got.Bytes(), data)
		if n, err := sent(); err != nil || n != int64(len(data)) || received != n {
			t.Errorf("copied %d bytes in and %d out: %v", n, received, err)
		}
		check(t, echoed())
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestWriteToConsumesOnlyWhatItsWriterTook(t *testing.T) {
	_, h := oneHost(t)
	a, b := streamPair(t, h, nil)
	check(t, errOf(a.Write([]byte("abcdefgh"))))
	refusal := errors.New("full")
	wantErr(t, errOf(b.WriteTo(writerFunc(func([]byte) (int, error) { return 2, refusal }))), refusal)
	wantErr(t, errOf(b.WriteTo(writerFunc(func([]byte) (int, error) { return 1, nil }))), io.ErrShortWrite)
	wantErr(t, errOf(b.WriteTo(writerFunc(func([]byte) (int, error) { return -1, nil }))), io.ErrShortWrite)
	func() {
		defer func() { _ = recover() }()
		_, _ = b.WriteTo(writerFunc(func([]byte) (int, error) { panic("aborted") }))
	}()
	wantRead(t, b, []byte("defgh"))
}

func TestReadAndWriteAllocateNothing(t *testing.T) {
	_, h := oneHost(t)
	a, b := streamPair(t, h, nil)
	echoed := start(func() error { return errOf(io.Copy(b, b)) })
	for _, size := range []int{64, 20_000} {
		p := make([]byte, size)
		wantNoAllocs(t, fmt.Sprintf("a round trip of %d bytes", size), func() error {
			return errors.Join(a.SetDeadline(time.Now().Add(cmtest.Patience)), errOf(a.Write(p)), errOf(io.ReadFull(a, p)))
		})
	}
	check(t, a.Close())
	check(t, echoed())
}

func TestCloseTellsOfAFINThatCouldNotBePosted(t *testing.T) {
	eachStream(t, nil, func(t *testing.T, a, b *rc.Conn) {
		check(t, b.Endpoint().Flush(cmtest.Context(t))) // its hello needs a's QP
		check(t, a.Endpoint().LoseQP())
		wantErr(t, a.Close(), net.ErrClosed, "not acknowledged")
		if _, err := b.Read(make([]byte, 1)); err == nil || err == io.EOF {
			t.Errorf("the peer read %v, want a failure", err)
		}
	})
}
