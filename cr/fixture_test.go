package cr

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"reflect"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/dcm"
)

// patience bounds waits that end at once unless something is broken.
const patience = 30 * time.Second

var (
	loopback4 = netip.MustParseAddrPort("127.0.0.1:0")
	loopback6 = netip.MustParseAddrPort("[::1]:0")
)

const headerSize = dcm.HeaderSize

var readyWord, disconnectWord = []byte(dcm.ReadyWord), []byte(dcm.DisconnectWord)

// fireTimer reaches a late step's time limit, without one so short that a loaded
// machine would miss the earlier steps. It does nothing if the record has no timer.
func fireTimer(r *Record) {
	r.conn().locked(func() {
		_ = r.State() // orders the read after the last change
		if timer := reflect.ValueOf(r).Elem().FieldByName("timer"); !timer.IsNil() {
			(*time.Timer)(timer.UnsafePointer()).Reset(0)
		}
	})
}

func hasTimer(r *Record) bool { return !reflect.ValueOf(r).Elem().FieldByName("timer").IsNil() }

func (r *Record) fd() int { return int(r.conn().socket) }

// The runtime opens two descriptors of its own for the first pollable file.
// They must not count as a leak of whichever test comes first.
func init() {
	if r, w, err := os.Pipe(); err == nil {
		_, _ = r.Close(), w.Close()
	}
}

func message(typ QPType, qpn uint32, privateData string) Message {
	m := Message{Type: typ, QPN: qpn, GID: [16]byte{0xfe, 0x80, 15: 1}, LID: 7, MTU: 1024, ReadDepth: 4}
	if privateData != "" {
		m.PrivateData = []byte(privateData)
	}
	return m
}

func offering(m Message) func(netip.AddrPort) (Message, error) {
	return func(netip.AddrPort) (Message, error) { return m, nil }
}

func wire(t testing.TB, o dcm.Op, m Message) []byte {
	t.Helper()
	b, err := dcm.EncodeFrame(o, m.wire(), loopback4, dcm.Version)
	require.NoError(t, err)
	return b
}

func eventually(t testing.TB, what string, ok func() bool) {
	t.Helper()
	for start := time.Now(); !ok(); time.Sleep(200 * time.Microsecond) {
		if time.Since(start) > patience {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func receive[T any](t testing.TB, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(patience):
		t.Fatal("gave up waiting on a channel")
		panic("unreachable")
	}
}

func inBackground(f func() error) <-chan error {
	c := make(chan error, 1)
	go func() { c <- f() }()
	return c
}

func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	return ctx
}

func openFDs(t testing.TB) int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(entries)
}

// newPoller also checks that closing the poller gives back every descriptor,
// goroutine and record. The counts are the process's, so no test is parallel.
func newPoller(t testing.TB, cfg Config) *Poller {
	t.Helper()
	if cfg.HandshakeTimeout == 0 {
		cfg.HandshakeTimeout = time.Hour // so that no timer hides a fault
	}
	fds, goroutines := openFDs(t), runtime.NumGoroutine()
	p, err := NewPoller(&cfg)
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, p.Close())
		if s := p.Stats(); len(s.Records) != 0 {
			t.Errorf("records left after Close: %v", s.Records)
		}
		if t.Failed() {
			return
		}
		eventually(t, "the goroutines have ended", func() bool { return runtime.NumGoroutine() <= goroutines })
		if n := openFDs(t); n > fds {
			t.Errorf("%d descriptors leaked", n-fds)
		}
	})
	return p
}

func newListener(t testing.TB, cfg Config) (*Poller, *Listener) {
	t.Helper()
	p := newPoller(t, cfg)
	l, err := p.Listen(loopback4)
	require.NoError(t, err)
	return p, l
}

func awaitCount(t testing.TB, p *Poller, s State, n int) {
	t.Helper()
	eventually(t, "the count of "+s.String()+" is right", func() bool { return p.Stats().Records[s] == n })
}

func awaitEmpty(t testing.TB, p *Poller) {
	t.Helper()
	eventually(t, "every record is reaped", func() bool { return len(p.Stats().Records) == 0 })
}

func next(t testing.TB, l *Listener) *Record {
	t.Helper()
	r, err := l.Next(bounded(t))
	require.NoError(t, err)
	return r
}

type dialResult struct {
	r   *Record
	err error
}

func startConnect(ctx context.Context, p *Poller, addr netip.AddrPort, m Message) <-chan dialResult {
	c := make(chan dialResult, 1)
	go func() {
		r, err := p.Connect(ctx, addr, offering(m))
		c <- dialResult{r, err}
	}()
	return c
}

func dialAndConfirm(ctx context.Context, p *Poller, addr netip.AddrPort, m Message) (*Record, error) {
	r, err := p.Connect(ctx, addr, offering(m))
	if err != nil {
		return nil, err
	}
	return r, r.Confirm()
}

// connectPair runs a whole handshake from p to l, which listens at addr.
func connectPair(t testing.TB, p *Poller, l *Listener, addr netip.AddrPort, typ QPType) (dialer, acceptor *Record) {
	t.Helper()
	ctx := bounded(t)
	dialed := inBackground(func() (err error) {
		dialer, err = dialAndConfirm(ctx, p, addr, message(typ, 1, "hello"))
		return err
	})
	acceptor = next(t, l)
	require.NoError(t, acceptor.Accept(ctx, message(typ, 2, "welcome")))
	require.NoError(t, receive(t, dialed))
	return dialer, acceptor
}

func watchDisconnect(r *Record) <-chan error {
	c := make(chan error, 2)
	r.OnDisconnect(func(err error) { c <- err })
	return c
}

// rawPeer is the other end of a record, driven byte by byte.
type rawPeer struct {
	*net.TCPConn
	t testing.TB
}

func newRawPeer(t testing.TB, c *net.TCPConn, err error) rawPeer {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(patience)))
	return rawPeer{c, t}
}

func rawDial(t testing.TB, addr netip.AddrPort) rawPeer {
	t.Helper()
	c, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(addr))
	return newRawPeer(t, c, err)
}

func rawListen(t testing.TB) (*net.TCPListener, netip.AddrPort) {
	t.Helper()
	l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(loopback4))
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	require.NoError(t, l.SetDeadline(time.Now().Add(patience)))
	return l, l.Addr().(*net.TCPAddr).AddrPort()
}

// dialRaw has p dial a raw listener, which reads the request.
func dialRaw(ctx context.Context, t testing.TB, p *Poller, m Message) (peer rawPeer, request []byte, result <-chan dialResult) {
	t.Helper()
	l, addr := rawListen(t)
	defer l.Close()
	result = startConnect(ctx, p, addr, m)
	c, err := l.AcceptTCP()
	peer = newRawPeer(t, c, err)
	return peer, peer.read(headerSize + len(m.PrivateData)), result
}

// requestRaw has a raw dialer send a valid request, and takes it from l.
func requestRaw(t testing.TB, l *Listener, typ QPType) (rawPeer, *Record) {
	t.Helper()
	peer := rawDial(t, l.Addr())
	peer.write(wire(t, dcm.OpRequest, message(typ, 1, "")))
	return peer, next(t, l)
}

// acceptRaw is requestRaw, and then Accept up to its wait for confirmation.
func acceptRaw(ctx context.Context, t testing.TB, l *Listener) (rawPeer, *Record, <-chan error) {
	t.Helper()
	peer, r := requestRaw(t, l, RC)
	accepted := inBackground(func() error { return r.Accept(ctx, message(RC, 2, "")) })
	peer.read(headerSize)
	return peer, r, accepted
}

func connectRaw(t testing.TB, l *Listener) (rawPeer, *Record) {
	t.Helper()
	peer, r, accepted := acceptRaw(bounded(t), t, l)
	peer.write(readyWord)
	require.NoError(t, receive(t, accepted))
	return peer, r
}

func (c rawPeer) write(parts ...[]byte) {
	c.t.Helper()
	_, err := c.Write(bytes.Join(parts, nil))
	require.NoError(c.t, err)
}

// drip sends each byte in a segment of its own, and lets the reader run between.
func (c rawPeer) drip(b []byte) {
	c.t.Helper()
	for i := range b {
		c.write(b[i : i+1])
		time.Sleep(20 * time.Microsecond)
	}
}

func (c rawPeer) read(n int) []byte {
	c.t.Helper()
	b := make([]byte, n)
	_, err := io.ReadFull(c, b)
	require.NoError(c.t, err)
	return b
}

// expectClose reads up to the end of the connection, which must bring want.
func (c rawPeer) expectClose(want []byte) {
	c.t.Helper()
	got, err := io.ReadAll(c)
	if !errors.Is(err, unix.ECONNRESET) {
		require.NoError(c.t, err)
	}
	if !bytes.Equal(got, want) {
		c.t.Fatalf("read %x before the close, want %x", got, want)
	}
}

func (c rawPeer) hangUp() { _ = c.Close() }

func (c rawPeer) reset() {
	_ = c.SetLinger(0)
	c.hangUp()
}

// stall holds the poller's goroutine in an attachment until resume is called.
func stall(t testing.TB, p *Poller) (resume func()) {
	t.Helper()
	ctx, resume := context.WithCancel(bounded(t))
	r, err := p.NewRecord()
	require.NoError(t, err)
	stalled := make(chan struct{})
	require.NoError(t, r.Attach(func() { close(stalled); <-ctx.Done() }))
	r.Destroy()
	receive(t, stalled)
	return resume
}
