package twohosts

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ud"
)

// A server is [serve] running on the other guest.
type server struct {
	*rxe.Process
	address, streamAddress string
}

func startServer(peer *rxe.Peer, m cmtest.Manager) server {
	p := peer.Start("server", m.Name)
	return server{p, p.ReadLine(), p.ReadLine()}
}

// quickAck makes a lost packet cost less than the default AckTimeout's two seconds.
const quickAck = 100 * time.Millisecond

// openWire opens this guest's end of the wire.
func openWire(t *testing.T, peer *rxe.Peer, m cmtest.Manager) *cmtest.Host {
	t.Helper()
	return m.NewHostOn(t, peer.Local, peer.Local.Addr, cmtest.Options{})
}

func (s server) dial(t *testing.T, d cmtest.Adapter, wanted service, cfg *rc.Config) *rc.Endpoint {
	t.Helper()
	ep, err := d.Dial(cmtest.Context(t), s.address, []byte{byte(wanted)}, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { ep.Close() })
	return ep
}

// dialShared returns an endpoint, and the server's pattern(sharedSize) behind it.
func (s server) dialShared(t *testing.T, d cmtest.Adapter, cfg *rc.Config) (ep *rc.Endpoint, remote rc.Remote) {
	t.Helper()
	ep = s.dial(t, d, share, cfg)
	handle := make([]byte, rc.RemoteSize)
	_, err := ep.Recv(cmtest.Context(t), handle)
	require.NoError(t, err)
	require.NoError(t, remote.UnmarshalBinary(handle))
	return ep, remote
}

func (s server) dialStream(t *testing.T, d cmtest.Adapter, wanted service, cfg *rc.StreamConfig) *rc.Conn {
	t.Helper()
	conn, err := d.DialStream(cmtest.Context(t), s.streamAddress, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(cmtest.Patience)))
	_, err = conn.Write([]byte{byte(wanted)})
	require.NoError(t, err)
	return conn.(*rc.Conn)
}

func (s server) dialUD(t *testing.T, d cmtest.Adapter) (*ud.Endpoint, ud.Addr) {
	t.Helper()
	u, err := d.NewUD(nil)
	require.NoError(t, err)
	found, err := d.DialUD(cmtest.Context(t), u, s.address, nil)
	require.NoError(t, err)
	return u, found.Addr
}

func register(t *testing.T, ep *rc.Endpoint, data []byte) rc.Buffer {
	t.Helper()
	region, err := ep.Register(data)
	require.NoError(t, err)
	return region.Buffer()
}

func checkEcho(t *testing.T, ep *rc.Endpoint) {
	t.Helper()
	sent := pattern(ep.Info().MaxMessage)
	require.NoError(t, ep.Send(cmtest.Context(t), sent))
	checkRecv(t, ep, sent)
}

func checkRecv(t *testing.T, ep *rc.Endpoint, want []byte) {
	t.Helper()
	got := make([]byte, ep.Info().MaxMessage)
	n, err := ep.Recv(cmtest.Context(t), got)
	require.NoError(t, err)
	require.True(t, bytes.Equal(got[:n], want), "received %d bytes that are not the %d that were sent", n, len(want))
}

func checkStreamEcho(t *testing.T, conn net.Conn) {
	t.Helper()
	sent, got := pattern(20000), make([]byte, 20000)
	_, err := conn.Write(sent)
	require.NoError(t, err)
	_, err = io.ReadFull(conn, got)
	require.NoError(t, err)
	require.True(t, bytes.Equal(got, sent), "the stream's echo differs from what was written")
}

// checkRead reads the first size bytes of what dialShared returned.
func checkRead(t *testing.T, ep *rc.Endpoint, remote rc.Remote, size int) {
	t.Helper()
	buf := register(t, ep, make([]byte, size))
	require.NoError(t, ep.Read(cmtest.Context(t), buf, remote, 0))
	require.True(t, bytes.Equal(buf.Bytes(), pattern(size)), "what was read differs from the server's memory")
}

func checkDatagramEcho(t *testing.T, u *ud.Endpoint, to ud.Addr, size int) {
	t.Helper()
	ctx, sent, got := cmtest.Context(t), pattern(size), make([]byte, size)
	require.NoError(t, u.SendTo(ctx, sent, to))
	n, from, err := u.RecvFrom(ctx, got)
	require.NoError(t, err)
	require.Equal(t, to, from)
	require.True(t, bytes.Equal(got[:n], sent), "%d bytes from %v are not the echo of %d to %v", n, from, size, to)
}

// blockedCalls holds calls that run on goroutines, by name.
type blockedCalls map[string]chan error

// start runs call, and returns once it waits for the device.
func (b blockedCalls) start(t *testing.T, name string, call func() error) {
	t.Helper()
	result := make(chan error, 1)
	b[name] = result
	go func() { result <- call() }()
	cmtest.Eventually(t, name+" blocks", func() bool {
		for name, result := range b {
			if len(result) > 0 {
				t.Fatalf("%s did not block: %v", name, <-result)
			}
		}
		return goroutinesIn(waitingForDevice) >= len(b)
	})
}

// startReaders blocks a reader on an endpoint and on a stream.
func (b blockedCalls) startReaders(t *testing.T, s server, d cmtest.Adapter) {
	t.Helper()
	ctx, ep, conn := cmtest.Context(t), s.dial(t, d, echo, nil), s.dialStream(t, d, echo, nil)
	checkEcho(t, ep)
	checkStreamEcho(t, conn)
	b.start(t, "Recv", func() error { return errorOf(ep.Recv(ctx, nil)) })
	b.start(t, "stream Read", func() error { return errorOf(conn.Read(make([]byte, 1))) })
}

// startWriters blocks a writer on an endpoint and on a stream, behind a server
// that takes nothing.
func (b blockedCalls) startWriters(t *testing.T, s server, d cmtest.Adapter) {
	t.Helper()
	ctx, ep, conn := cmtest.Context(t), s.dial(t, d, deaf, nil), s.dialStream(t, d, deaf, nil)
	b.start(t, "Send", func() (err error) {
		for err == nil {
			err = ep.Send(ctx, nil)
		}
		return err
	})
	b.start(t, "stream Write", func() error { return errorOf(conn.Write(make([]byte, 1<<20))) })
}

// checkFail waits for every call to fail with one of the causes.
func (b blockedCalls) checkFail(t *testing.T, causes ...error) {
	t.Helper()
	for name, result := range b {
		checkCause(t, name, <-result, causes...)
	}
}

func checkCause(t *testing.T, name string, err error, causes ...error) {
	t.Helper()
	for _, cause := range causes {
		if errors.Is(err, cause) && errors.Is(err, io.EOF) == (cause == io.EOF) {
			t.Logf("%s: %v", name, err)
			return
		}
	}
	t.Errorf("%s returned %v, want one of %q", name, err, causes)
}

func errorOf[T any](_ T, err error) error { return err }

const waitingForDevice = "verbs.(*Lane).waitSince("

// goroutinesIn counts the goroutines that are inside a function. Nothing else
// tells that a call has got as far as blocking.
func goroutinesIn(function string) int {
	return bytes.Count(stacks[:runtime.Stack(stacks, true)], []byte(function))
}

var stacks = make([]byte, 1<<20)

// counter reads a number from sysfs.
func counter(t *testing.T, path string) int {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	require.NoError(t, err)
	return n
}
