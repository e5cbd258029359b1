package cr

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/dcm"
)

func TestConfigDefaultsAndErrors(t *testing.T) {
	p, err := NewPoller(nil)
	require.NoError(t, err)
	defer p.Close()
	if c := p.cfg; c.HandshakeTimeout != 20*time.Second || c.MaxPending != 1024 {
		t.Errorf("defaults differ from the documented ones: %+v", c)
	}
	for field, cfg := range map[string]*Config{"HandshakeTimeout": {HandshakeTimeout: -1}, "MaxPending": {MaxPending: -1}} {
		if _, err := NewPoller(cfg); err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("negative %s gives %v", field, err)
		}
	}
}

func TestEachRecordIsReapedOnceAndOthersStay(t *testing.T) {
	const n = 1000
	p := newPoller(t, Config{})
	var records [2 * n]*Record
	var released [2 * n]int
	for i := range records {
		r, err := p.NewRecord()
		require.NoError(t, err)
		records[i] = r
		require.NoError(t, r.Attach(func() {
			// These would deadlock if a lock were held.
			r.Destroy()
			released[i] += min(p.Stats().Records[StateDestroy], 1)
		}))
	}
	resume := stall(t, p)
	for _, r := range records[:n] {
		r.Destroy()
		r.Disconnect()
		require.ErrorIs(t, r.Attach(func() { t.Error("a refused attachment ran") }), net.ErrClosed)
	}
	awaitCount(t, p, StateDestroy, n+1)
	resume()
	for _, r := range records[:n] {
		receive(t, r.Reaped())
	}
	if s := p.Stats(); s.Reaped != n+1 || s.Records[StateConnected] != n || slices.Max(released[n:]) != 0 {
		t.Fatalf("after destroying half: %+v", s)
	}
	require.NoError(t, p.Close())
	if slices.Min(released[:]) != 1 || slices.Max(released[:]) != 1 {
		t.Error("an attachment did not run exactly once")
	}
}

func TestAttachmentsRunLastFirst(t *testing.T) {
	r, err := newPoller(t, Config{}).NewRecord()
	require.NoError(t, err)
	var order []int
	for i := range 3 {
		require.NoError(t, r.Attach(func() { order = append(order, i) }))
	}
	r.Destroy()
	receive(t, r.Reaped())
	if !slices.Equal(order, []int{2, 1, 0}) {
		t.Errorf("ran in order %v", order)
	}
}

func TestEndlessReapingDoesNotStarveHandshakes(t *testing.T) {
	p, l := newListener(t, Config{})
	var another func()
	another = func() {
		if r, err := p.NewRecord(); err == nil {
			_ = r.Attach(another) // fails only once the poller closes
			r.Destroy()
		}
	}
	another()
	connectPair(t, p, l, l.Addr(), RC)
}

func TestCloseWakesEveryCaller(t *testing.T) {
	p, l := newListener(t, Config{})
	ctx, m := bounded(t), message(RC, 1, "")
	connectedPeer, connected := connectRaw(t, l)
	gone := watchDisconnect(connected)
	_, unanswered := requestRaw(t, l, RC)
	_, _, accepted := acceptRaw(ctx, t, l)
	_, _, dialed := dialRaw(ctx, t, p, m)
	waiting := inBackground(func() error { _, err := l.Next(ctx); return err })

	require.NoError(t, errors.Join(p.Close(), p.Close(), l.Close()))
	_, listenErr := p.Listen(loopback4)
	_, recordErr := p.NewRecord()
	_, dialErr := p.Connect(ctx, l.Addr(), offering(m))
	for _, err := range []error{
		receive(t, accepted), receive(t, dialed).err, receive(t, waiting),
		unanswered.Accept(ctx, m), connected.Err(), listenErr, recordErr, dialErr,
	} {
		require.ErrorIs(t, err, net.ErrClosed)
	}
	connectedPeer.expectClose(nil)
	if len(gone) != 0 {
		t.Error("OnDisconnect ran for a local close")
	}
}

func TestCloseRacingEveryMethod(t *testing.T) {
	// Dials go on after the listener has closed, so the port stays reserved.
	fd, addr := boundPort(t)
	require.NoError(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
	for round := range uint64(60) {
		p := newPoller(t, Config{MaxPending: 2})
		l, err := p.Listen(addr)
		require.NoError(t, err)
		ctx, m := bounded(t), message([]QPType{RC, UD}[round%2], 1, "x")
		var held atomic.Int64
		var wg sync.WaitGroup
		use := func(r *Record, answer func() error) {
			r.OnDisconnect(func(error) { r.Destroy() })
			if r.Attach(func() { held.Add(-1) }) == nil {
				held.Add(1)
			}
			if r.base().ID()%3 == 0 {
				wg.Go(r.Destroy)
			}
			_, _, _ = answer(), r.Peer(), r.State() // any outcome is legal
			r.Disconnect()
		}
		for range 3 {
			wg.Go(func() {
				for r, err := l.Next(ctx); err == nil; r, err = l.Next(ctx) {
					wg.Go(func() { use(r, func() error { return r.Accept(ctx, m) }) })
					if r.base().ID()%4 == 0 {
						_ = r.Refuse()
					}
				}
			})
			wg.Go(func() {
				for r, err := p.NewRecord(); err == nil; r, err = p.NewRecord() {
					use(r, r.Err)
					if r, err := p.Connect(ctx, l.Addr(), offering(m)); err == nil {
						use(r, r.Confirm)
					}
				}
			})
		}
		eventually(t, "handshakes are under way", func() bool { return p.Stats().Reaped >= round })
		wg.Go(func() { _ = l.Close() })
		wg.Go(func() { _ = p.Close() })
		require.NoError(t, p.Close())
		wg.Wait()
		require.NoError(t, ctx.Err())
		if n := held.Load(); n != 0 {
			t.Fatalf("attachments made less attachments run: %d", n)
		}
	}
}

func TestDescriptorsAreCloseOnExec(t *testing.T) {
	p, l := newListener(t, Config{})
	d, a := connectPair(t, p, l, l.Addr(), RC)
	epoll := int(reflect.ValueOf(p.epoll).Elem().FieldByName("fd").Int())
	for name, fd := range map[string]int{"epoll": epoll, "listener": int(l.socket), "dialer": d.fd(), "acceptor": a.fd()} {
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err != nil || flags&unix.FD_CLOEXEC == 0 {
			t.Errorf("%s: flags %#x, %v", name, flags, err)
		}
	}
}

// wantIdle fails if the process is busy. Load can hide a spin, but not fake one.
func wantIdle(t *testing.T) {
	t.Helper()
	cpu := func() time.Duration {
		var ts unix.Timespec
		require.NoError(t, unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &ts))
		return time.Duration(ts.Nano())
	}
	before, start := cpu(), time.Now()
	time.Sleep(300 * time.Millisecond)
	if used, span := cpu()-before, time.Since(start); used > span/3 {
		t.Errorf("used %v of CPU in %v with nothing to do", used, span)
	}
}

// exhaustFDs leaves the process no descriptor to open until lift is called.
func exhaustFDs(t *testing.T) (lift func()) {
	var old unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &old))
	lowestFree, err := unix.Dup(0)
	require.NoError(t, err)
	require.NoError(t, unix.Close(lowestFree))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(lowestFree), Max: old.Max}))
	lift = func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &old)) }
	t.Cleanup(lift)
	return lift
}

// logLines collects what a text handler writes.
type logLines chan string

func (c logLines) Write(b []byte) (int, error) {
	c <- string(b)
	return len(b), nil
}

func newLog(level slog.Level) (logLines, *slog.Logger) {
	lines := make(logLines, 1000)
	return lines, slog.New(slog.NewTextHandler(lines, &slog.HandlerOptions{Level: level}))
}

func (c logLines) expect(t *testing.T, parts ...string) {
	t.Helper()
	line := receive(t, c)
	for _, part := range parts {
		if !strings.Contains(line, part) {
			t.Errorf("log line %q lacks %q", line, part)
		}
	}
}

func TestOutOfDescriptorsNeitherSpinsNorDies(t *testing.T) {
	log, logger := newLog(slog.LevelWarn)
	p, l := newListener(t, Config{Logger: logger})
	resume := stall(t, p)
	rawDial(t, l.Addr()).write(wire(t, dcm.OpRequest, message(RC, 5, "")))
	lift := exhaustFDs(t)
	resume()
	log.expect(t, "WARN", unix.EMFILE.Error())

	_, pollerErr := NewPoller(nil)
	_, listenErr := p.Listen(netip.AddrPort{})
	_, dialErr := p.Connect(bounded(t), l.Addr(), offering(message(RC, 1, "")))
	for _, err := range []error{pollerErr, listenErr, dialErr} {
		require.ErrorIs(t, err, unix.EMFILE)
	}
	wantIdle(t)
	lift()
	require.Equal(t, message(RC, 5, ""), next(t, l).Peer())
	if len(log) != 0 {
		t.Errorf("%d more warnings for one shortage", len(log))
	}
}

func TestOutOfDescriptorsEvictsASilentClient(t *testing.T) {
	p, l := newListener(t, Config{})
	silent := rawDial(t, l.Addr())
	awaitCount(t, p, StateAccepting, 1)
	resume := stall(t, p)
	rawDial(t, l.Addr()).write(wire(t, dcm.OpRequest, message(RC, 5, "")))
	exhaustFDs(t)
	resume()
	require.Equal(t, message(RC, 5, ""), next(t, l).Peer())
	silent.expectClose(nil)
}

func TestLogNamesThePeerAndTheCause(t *testing.T) {
	log, logger := newLog(slog.LevelDebug)
	_, l := newListener(t, Config{Logger: logger})
	peer := rawDial(t, l.Addr())
	peer.write([]byte("GET /"))
	log.expect(t, "INFO", "handshake failed", "remote="+peer.LocalAddr().String(), "GET /")
	peer, r := connectRaw(t, l)
	peer.hangUp()
	log.expect(t, "DEBUG", "peer disconnected", errPeerCrashed.Error())
	r.Destroy()
	log.expect(t, "DEBUG", "record reaped")
}

// BenchmarkHandshake times both ends of a connect and disconnect, one at a
// time, beside idle records that each have a socket and half of which have a
// running timer.
func BenchmarkHandshake(b *testing.B) {
	for _, idle := range []int{100, 5000} {
		b.Run(fmt.Sprint("idle=", idle), func(b *testing.B) {
			p, l := newListener(b, Config{})
			for range idle / 2 {
				connectRaw(b, l)
				requestRaw(b, l, RC)
			}
			ctx, m := context.Background(), message(RC, 1, "hello")
			go func() {
				for r, err := l.Next(ctx); err == nil; r, err = l.Next(ctx) {
					r.OnDisconnect(func(error) { r.Destroy() })
					_ = r.Accept(ctx, m) // the dialer reports a failure
				}
			}()
			b.ReportAllocs()
			for b.Loop() {
				r, err := dialAndConfirm(ctx, p, l.Addr(), m)
				require.NoError(b, err)
				r.Disconnect()
			}
		})
	}
}
