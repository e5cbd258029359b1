package ucm_test

import (
	"context"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/ucm"
	"github.com/purerdma/purerdma/ud"
)

func TestMain(m *testing.M) { device.Main(m) }

func TestExampleRuns(t *testing.T) { cmtest.RunExample(t, Example, "hello, client: ping\n") }

// small is for tests with many endpoints, which load can delay for any time.
var small = &rc.Config{MaxMessage: 64, SendDepth: 1, RecvDepth: 1, ProbeTimeout: cmtest.Patience}

// start checks a test for leaks, and returns its context and link.
func start(t *testing.T) (context.Context, device.Link) {
	device.CheckLeaks(t)
	link := device.Require(t)
	if device.OnModel() {
		t.Cleanup(func() { assert.NoError(t, model.Reset()) })
	}
	return cmtest.Context(t), link
}

func open(t *testing.T, name string, cfg ucm.Config) *ucm.Adapter {
	t.Helper()
	if cfg.HandshakeTimeout == 0 {
		cfg.HandshakeTimeout = 2 * cmtest.Patience // so that no time-out can stand in for a prompt answer
	}
	a, err := ucm.Open(name, &cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	return a
}

// A server is an adapter with a listener.
type server struct {
	*ucm.Adapter
	listener *ucm.Listener
	addr     ucm.Addr
	// These are the two forms of its address.
	literal, hostPort string
}

func serve(t *testing.T, link device.Link, cfg ucm.Config) server {
	t.Helper()
	return serveAt(t, link.Name, netip.AddrPortFrom(link.Addr, 0), cfg)
}

func serveAt(t *testing.T, name string, at netip.AddrPort, cfg ucm.Config) server {
	t.Helper()
	a := open(t, name, cfg)
	l, err := a.Listen(at.String())
	require.NoError(t, err)
	addr := l.Addr().(ucm.Addr)
	return server{a, l, addr, addr.String(), netip.AddrPortFrom(at.Addr(), uint16(addr.Port())).String()}
}

// request dials address, and returns the request that arrives and the dial's outcome.
func (s server) request(t *testing.T, from *ucm.Adapter, address string, privateData []byte) (*ucm.Request, func() (*rc.Endpoint, error)) {
	t.Helper()
	ctx := cmtest.Context(t)
	waiting, failed := context.WithCancelCause(ctx)
	defer failed(nil)
	dialed := cmtest.Go(func() (*rc.Endpoint, error) {
		ep, err := from.Dial(ctx, address, privateData, &rc.Config{ProbeTimeout: cmtest.Patience})
		failed(err)
		return ep, err
	})
	req, err := s.listener.Next(waiting)
	require.NoError(t, err, "the dial: %v", context.Cause(waiting))
	return req, dialed
}

// connect makes a connection, and sends a message each way.
func (s server) connect(t *testing.T, from *ucm.Adapter, address string) (dialer, accepted *rc.Endpoint) {
	t.Helper()
	req, dialed := s.request(t, from, address, nil)
	accepted, err := req.Accept(cmtest.Context(t), nil, nil)
	require.NoError(t, err)
	dialer, err = dialed()
	require.NoError(t, err)
	message := strings.Repeat("more than a packet", 100)
	for from, to := range map[*rc.Endpoint]*rc.Endpoint{dialer: accepted, accepted: dialer} {
		require.NoError(t, from.Send(cmtest.Context(t), []byte(message)))
		wantMessage(t, to, message)
	}
	return dialer, accepted
}

func wantMessage(t *testing.T, ep *rc.Endpoint, want string) {
	t.Helper()
	got := make([]byte, 4096)
	n, err := ep.Recv(cmtest.Context(t), got)
	require.NoError(t, err)
	require.Equal(t, want, string(got[:n]))
}

func errOf[T any](_ T, err error) error { return err }

// wantIdle waits until a has no record, and then checks that only the handshake QP is left.
func wantIdle(t *testing.T, a *ucm.Adapter) {
	t.Helper()
	cmtest.Eventually(t, "no record is left", func() bool { return len(a.Stats().Handshakes.Records) == 0 })
	assert.Equal(t, 1, a.Stats().Objects.QPs)
}

// A rawPeer is a UD endpoint in the place of a handshake QP, which sends what the test says.
type rawPeer struct {
	t *testing.T
	*ud.Endpoint
}

func newRawPeer(t *testing.T, link device.Link) rawPeer {
	a, err := scm.Open(link.Name, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	u, err := a.NewUD(nil)
	require.NoError(t, err)
	return rawPeer{t, u}
}

func (p rawPeer) sendBytes(to ucm.Addr, b []byte) {
	p.t.Helper()
	require.NoError(p.t, p.SendTo(cmtest.Context(p.t), b, ud.NewAddr(to.GID(), to.QPN(), dcm.UDQKey)))
}

func (p rawPeer) send(to ucm.Addr, d dcm.Datagram) { p.t.Helper(); p.sendBytes(to, d.Encode()) }

// await returns the bytes of the next message that has op. Repetitions of others may come first.
func (p rawPeer) await(op dcm.Op) (dcm.Datagram, []byte) {
	p.t.Helper()
	for b := make([]byte, 1024); ; {
		n, _, err := p.RecvFrom(cmtest.Context(p.t), b)
		require.NoError(p.t, err)
		d, err := dcm.DecodeDatagram(b[:n])
		require.NoError(p.t, err)
		if d.Op == op {
			return d, b[:n]
		}
		require.NotZero(p.t, d.Retries, "op %d came, not %d", d.Op, op)
	}
}

// requestTo returns a valid request with that id, for an RC queue pair that does not exist.
func (p rawPeer) requestTo(to ucm.Addr, id uint32) dcm.Datagram {
	own := p.LocalAddr()
	return dcm.Datagram{
		Op: dcm.OpRequest, MTU: 1024, ReadDepth: 1,
		From: dcm.End{HandshakeQPN: own.QPN(), Port: id, ID: id, QPN: 0xf0000 + id, GID: own.GID(), Type: dcm.RC},
		To:   dcm.End{HandshakeQPN: to.QPN(), Port: uint32(to.Port()), GID: to.GID(), Type: dcm.UD},
	}
}

// sync returns when the adapter at to has acted on all that the peer has sent so far.
func (p rawPeer) sync(to ucm.Addr) {
	p.t.Helper()
	p.send(to, dcm.Datagram{Op: dcm.OpDisconnect, From: dcm.End{HandshakeQPN: p.LocalAddr().QPN()}, To: dcm.End{HandshakeQPN: to.QPN()}})
	p.await(dcm.OpDisconnected)
}
