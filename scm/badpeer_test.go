package scm_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// From docs/wire.md.
const (
	offVersion, offOp, offLength, offMTU, offQPN, offGID, offType = 0, 2, 16, 32, 40, 44, 63

	opRequest, opReply = 1, 2
)

var confirmation = []byte{0, 9, 0, 5}

// with returns a copy of message that has other bytes at offset.
func with(message []byte, offset int, other ...byte) []byte {
	message = slices.Clone(message)
	copy(message[offset:], other)
	return message
}

// request is a valid one for RC, from a QP on link that does not exist.
func request(link device.Link) []byte {
	gid := link.Addr.As16()
	b := with(make([]byte, headerSize), offVersion, 0, 9, 0, opRequest)
	b[offMTU], b[offType] = 3, byte(cr.RC)
	return with(with(b, offQPN, 0, 0xff, 0xff, 0xfe), offGID, gid[:]...)
}

func rawDial(t *testing.T, address string, send []byte) *net.TCPConn {
	t.Helper()
	conn, err := net.Dial("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(cmtest.Patience)))
	if send != nil {
		require.NoError(t, errOf(conn.Write(send)))
	}
	return conn.(*net.TCPConn)
}

func wantDropped(t *testing.T, what string, conn net.Conn) {
	t.Helper()
	if n, err := conn.Read(make([]byte, 1)); n > 0 || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("%s: read %d bytes, %v; want a close without an answer", what, n, err)
	}
}

func TestNoQPExistsBeforeAValidRequestIsAccepted(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	var book cmtest.Logbook
	h := newHost(t, scm.Config{Logger: book.Logger()})
	streams, err := h.ListenStream(cmtest.AnyPort(h.link.Addr), nil) // which accepts by itself
	require.NoError(t, err)
	good := request(h.link)
	bad := map[string][]byte{
		"truncated":                 good[:headerSize-1],
		"truncated in private data": append(with(good, offLength, 0, 10), 1),
		"version":                   with(good, offVersion, 0, 10),
		"op":                        with(good, offOp, 0, 77),
		"QP type":                   with(good, offType, 3),
		"MTU":                       with(good, offMTU, 6),
		"private data":              append(with(good, offLength, 0, 69), make([]byte, 69)...),
		"zero QPN":                  with(good, offQPN, 0, 0, 0, 0),
		"zero GID":                  with(good, offGID, make([]byte, 16)...),
		"HTTP":                      []byte("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"),
	}

	// Any try at making an object would fail, and the stream listener would say so.
	lift := cmtest.LimitObjects(t, h.link.Name, 0)
	for name, message := range bad {
		for _, address := range []string{h.address, streams.Addr().String()} {
			conn := rawDial(t, address, message)
			if strings.HasPrefix(name, "truncated") {
				require.NoError(t, conn.CloseWrite())
			}
			wantDropped(t, name, conn)
		}
	}
	wantIdle(t, h.Adapter)
	assert.Equal(t, 2*len(bad), int(h.Stats().Handshakes.HandshakesFailed), "failed handshakes")
	assert.Equal(t, 2*len(bad), len(book.Find("handshake failed")), "failures logged")
	assert.EqualValues(t, 0, len(book.Find("no endpoint for a stream")), "tries at an endpoint")
	lift()

	_, before := cmtest.Charged(t, h.link.Name)
	conn := rawDial(t, h.address, nil)
	for _, b := range append(with(good, offLength, 0, 2), "hi"...) {
		require.NoError(t, errOf(conn.Write([]byte{b})))
	}
	req, err := h.listener.Next(h.ctx)
	require.NoError(t, err)
	assert.Equal(t, "hi", string(req.PrivateData()), "private data that came a byte at a time")
	_, waiting := cmtest.Charged(t, h.link.Name)
	assert.EqualValues(t, 0, waiting-before, "kernel objects for an unanswered request")
	require.NoError(t, errOf(conn.Write(confirmation)))
	require.NoError(t, errOf(req.Accept(h.ctx, nil, nil)))
	assert.EqualValues(t, 1, h.Stats().Objects.QPs, "QPs")
}

func TestAWholeConnectionInOneSegmentIsAccepted(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	h := newHost(t, scm.Config{})
	rawDial(t, h.address, slices.Concat(request(h.link), confirmation, []byte{0, 0, 0xde, 0xad}))
	req, err := h.listener.Next(h.ctx)
	require.NoError(t, err)
	ep, err := req.Accept(h.ctx, nil, nil)
	require.NoError(t, err)
	assert.Equal(t, io.EOF, errOf(ep.Recv(h.ctx, nil)), "Recv")
}

func TestStalledHandshakesTimeOutAndFreeTheirQPs(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	h, patient := newHost(t, scm.Config{HandshakeTimeout: time.Second}), newHost(t, scm.Config{})
	silent := rawDial(t, h.address, nil)
	// A stream listener answers at once, and this client never confirms.
	streams, err := h.ListenStream(cmtest.AnyPort(h.link.Addr), nil)
	require.NoError(t, err)
	unconfirmed := rawDial(t, streams.Addr().String(), request(h.link))
	unanswered := rawDial(t, h.address, request(h.link))

	cmtest.WantError(t, errOf(h.Dial(h.ctx, patient.address, nil, nil)), os.ErrDeadlineExceeded, "within 1s")
	wantIdle(t, patient.Adapter)

	wantDropped(t, "a silent client", silent)
	wantDropped(t, "a request that nobody answers", unanswered)
	require.NoError(t, errOf(io.ReadAll(unconfirmed)))
	cmtest.Eventually(t, "the stream's QP is gone", func() bool { return h.Stats().Objects.QPs == 0 })
	wantIdle(t, h.Adapter)
}

func TestBadRepliesFailTheDial(t *testing.T) {
	device.CheckLeaks(t)
	h := newHostWithFixedGID(t)
	l, err := net.Listen("tcp", cmtest.AnyPort(h.link.Addr))
	require.NoError(t, err)
	defer l.Close()
	good, linkLocal := with(request(h.link), offOp+1, opReply), h.link.LinkLocal.As16()
	for _, c := range []struct {
		reply  []byte
		target error
		text   string
	}{
		{nil, cr.ErrNoReply, "-g 0"},
		{[]byte("HTTP/1.1 400 Bad Request\r\n\r\n"), cr.ErrProtocol, "version"},
		{with(good, offType, byte(cr.UD)), cr.ErrProtocol, "reply for UD"},
		{with(good, offGID, linkLocal[:]...), nil, "is IPv6"},
		{good, rc.ErrUnreachable, "4791"},
	} {
		dialed := cmtest.Go(func() (*rc.Endpoint, error) {
			return h.Dial(h.ctx, l.Addr().String(), nil, &rc.Config{ProbeTimeout: 50 * time.Millisecond})
		})
		conn, err := l.Accept()
		require.NoError(t, err)
		require.NoError(t, errOf(io.ReadFull(conn, make([]byte, headerSize))))
		if require.NoError(t, errOf(conn.Write(c.reply))); c.reply == nil {
			require.NoError(t, conn.Close())
		}
		err = errOf(dialed())
		assert.ErrorContains(t, err, c.text)
		if c.target != nil {
			assert.ErrorIs(t, err, c.target)
		}
		_ = conn.Close()
		wantIdle(t, h.Adapter)
	}
}

func TestAGoodClientConnectsBesideAThousandSilentOnes(t *testing.T) {
	device.Logic(t)
	const silent, limit = 1000, 100
	device.CheckLeaks(t)
	// No silent client times out while the test lasts, so none can be waited for.
	roomy, tight := newHost(t, scm.Config{}), newHost(t, scm.Config{MaxPending: limit})
	for h, n := range map[*host]int{&roomy: silent, &tight: cmtest.Scale(3*limit, silent)} {
		for range n {
			rawDial(t, h.address, nil)
		}
		h.connect(t, h.Adapter, nil, nil)
		assert.EqualValues(t, 2, h.Stats().Objects.QPs, "QPs")
	}
	assert.Equal(t, silent, roomy.Stats().Handshakes.Records[cr.StateAccepting], "silent clients held")
	assert.Equal(t, limit-1, tight.Stats().Handshakes.Records[cr.StateAccepting], "silent clients held at the cap")
}

func TestAListenerOutOfDescriptorsWarnsOnce(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	var book cmtest.Logbook
	h, agent := newHost(t, scm.Config{Logger: book.Logger()}), cmtest.SCM.StartAgent(t)
	lift := cmtest.LimitDescriptors(t, 0)
	agent.Call(t, cmtest.RC, h.address)
	const warning = "cannot accept connections for now"
	cmtest.Eventually(t, "the listener warns", func() bool { return len(book.Find(warning)) > 0 })
	time.Sleep(200 * time.Millisecond) // for a few more tries
	lift()
	req, err := h.listener.Next(h.ctx)
	require.NoError(t, err)
	require.NoError(t, errOf(req.Accept(h.ctx, nil, nil)))
	if lines := book.Find(warning); len(lines) != 1 || lines[0].Level != slog.LevelWarn || !strings.Contains(lines[0].Err, "too many open files") {
		t.Errorf("the log has %+v; want one warning with the cause", lines)
	}
}

func TestSimultaneousDialsAllSucceed(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	dials := cmtest.Scale(250, 1000)
	slow := scm.Config{HandshakeTimeout: time.Hour}
	h, dialer, ctx := newHost(t, slow), newHost(t, slow), t.Context()
	cfg := &rc.Config{MaxMessage: 64, ProbeTimeout: time.Hour, AckTimeout: time.Minute}
	errs := make([]error, 2*dials)
	var all sync.WaitGroup
	for i := range dials {
		all.Go(func() {
			name, echo := fmt.Append(nil, i), make([]byte, 64)
			ep, err := dialer.Dial(ctx, h.address, name, cfg)
			if err == nil {
				var n int
				if n, err = ep.Recv(ctx, echo); err == nil && !bytes.Equal(echo[:n], name) {
					err = fmt.Errorf("dial %d is connected to %s", i, echo[:n])
				}
			}
			errs[i] = err
		})
	}
	// None is answered until all are waiting.
	cmtest.Eventually(t, "every request is in", func() bool { return h.Stats().Handshakes.Records[cr.StateAcceptingData] == dials })
	assert.EqualValues(t, 0, h.Stats().Objects.QPs, "the listener's QPs so far")
	for i := range dials {
		all.Go(func() {
			req, err := h.listener.Next(ctx)
			if err == nil {
				var ep *rc.Endpoint
				if ep, err = req.Accept(ctx, nil, cfg); err == nil {
					err = ep.Send(ctx, req.PrivateData())
				}
			}
			errs[dials+i] = err
		})
	}
	all.Wait()
	require.NoError(t, errors.Join(errs...))
	assert.Equal(t, dials, h.Stats().Handshakes.Records[cr.StateConnected], "connections")
	t.Logf("%d dials", dials)
}
