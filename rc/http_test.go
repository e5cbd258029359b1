package rc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

// service is an HTTP server and its client, on streams.
type service struct {
	*httptest.Server
	client *http.Client
	dials  atomic.Int32
	// The handler of /wait tells that it has begun, and then how it ended.
	waiting chan struct{}
	release chan struct{}
	ended   chan error
}

func startService(t *testing.T, h *cmtest.Host, http2 bool) *service {
	s := &service{waiting: make(chan struct{}, 1), release: make(chan struct{}), ended: make(chan error, 1)}
	mux := http.NewServeMux()
	mux.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
		if body, err := io.ReadAll(r.Body); err == nil {
			_, _ = w.Write(append([]byte(r.Proto), body...))
		}
	})
	mux.HandleFunc("/wait", func(w http.ResponseWriter, r *http.Request) {
		s.waiting <- struct{}{}
		select {
		case <-s.release:
			_, _ = io.WriteString(w, "released")
		case <-r.Context().Done():
		}
		s.ended <- r.Context().Err()
	})
	s.Server = &httptest.Server{Listener: listenStream(t, h, nil), Config: &http.Server{Handler: mux}, EnableHTTP2: http2}
	if http2 {
		s.StartTLS()
	} else {
		s.Start()
	}
	t.Cleanup(s.Close)
	address := s.Listener.Addr().String()
	s.URL = strings.TrimSuffix(s.URL, address) + cmtest.HostPort(address)

	s.client = s.Client()
	transport := s.client.Transport.(*http.Transport)
	transport.MaxIdleConnsPerHost, transport.MaxConnsPerHost = 8, 8
	transport.DialContext = func(ctx context.Context, _, address string) (net.Conn, error) {
		s.dials.Add(1)
		return h.DialStream(ctx, address, nil)
	}
	if http2 {
		transport.TLSClientConfig.ServerName = "example.com" // the name in httptest's certificate
	}
	return s
}

func (s *service) call(ctx context.Context, path string, body, want []byte) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, s.URL+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	resp, err := s.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	got, err := io.ReadAll(resp.Body)
	if err == nil && !bytes.Equal(got, want) {
		err = fmt.Errorf("%s gave %d bytes that start with %.12q, want %d with %.12q", path, len(got), got, len(want), want)
	}
	return err
}

func TestHTTPRunsOverStreams(t *testing.T) {
	device.Logic(t)
	for name, proto := range map[string]string{"HTTP1": "HTTP/1.1", "HTTP2 over TLS": "HTTP/2.0"} {
		t.Run(name, func(t *testing.T) {
			eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
				s := startService(t, h, proto == "HTTP/2.0")
				echo := func(size int) error {
					return s.call(ctx, "/echo", noise(size, size), append([]byte(proto), noise(size, size)...))
				}
				for size := range 3 {
					require.NoError(t, echo(size))
				}
				assert.EqualValues(t, 1, s.dials.Load(), "connections for three requests in a row")
				require.NoError(t, together(8, func(i int) error { return errors.Join(echo(i), echo(i*20_000), echo(100+i)) }))

				impatient, cancel := context.WithCancel(ctx)
				abandoned := start(func() error { return s.call(impatient, "/wait", nil, nil) })
				<-s.waiting
				cancel()
				require.ErrorIs(t, abandoned(), context.Canceled)
				require.ErrorIs(t, <-s.ended, context.Canceled)
				require.NoError(t, echo(1))

				inFlight := start(func() error { return s.call(ctx, "/wait", nil, []byte("released")) })
				<-s.waiting
				s.client.CloseIdleConnections() // Shutdown gives one that was never used five seconds
				s.Config.RegisterOnShutdown(sync.OnceFunc(func() { close(s.release) }))
				require.NoError(t, s.Config.Shutdown(ctx))
				require.NoError(t, errors.Join(inFlight(), <-s.ended))
				assert.Error(t, errOf(h.DialStream(ctx, s.Listener.Addr().String(), nil)), "the port still accepts after Shutdown")
			})
		})
	}
}

func (s *service) wantServing(t *testing.T, ctx context.Context) {
	t.Helper()
	s.client.CloseIdleConnections()
	require.NoError(t, s.call(ctx, "/echo", nil, []byte("HTTP/1.1")))
}

func TestClientsThatAreNoStreamsDoNotEndServe(t *testing.T) {
	device.Logic(t)
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		s := startService(t, h, false)
		address := s.Listener.Addr().String()
		for _, first := range [][]byte{[]byte("GET / HTTP/1.1\r\n\r\n"), nil, make([]byte, 4096)} {
			e, err := h.Dial(ctx, address, nil, nil)
			require.NoError(t, err)
			require.NoError(t, errOf(e.Recv(ctx, make([]byte, 24))))
			_ = e.Send(ctx, first) // the long one is refused
			_, err = e.Recv(ctx, nil)
			require.True(t, isLost(t, err) || errors.Is(err, rc.ErrTooLarge), "a first message of %d bytes got %v", len(first), err)
		}
		u, err := h.NewUD(nil)
		require.NoError(t, err)
		assert.Error(t, errOf(h.DialUD(ctx, u, address, nil)), "a stream listener accepted a UD peer")
		s.wantServing(t, ctx)
	})
}

func TestAClientThatSendsNoHelloHoldsUpNobodyAndTimesOut(t *testing.T) {
	device.Logic(t)
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		patient := listenStream(t, h, &rc.StreamConfig{HelloTimeout: time.Hour})
		for range cmtest.Scale(5, 140) { // more than the listener starts at once, if there is time
			require.NoError(t, errOf(h.Dial(ctx, patient.Addr().String(), nil, nil)))
		}
		good, err := h.DialStream(ctx, patient.Addr().String(), nil)
		require.NoError(t, err)
		accepted, err := patient.Accept()
		require.NoError(t, err)
		require.NoError(t, errOf(good.Write([]byte("good"))))
		wantRead(t, accepted, []byte("good"))
		require.NoError(t, patient.Close())
		wantOpError(t, errOf(patient.Accept()), "accept", net.ErrClosed)

		strict := listenStream(t, h, &rc.StreamConfig{HelloTimeout: 30 * time.Millisecond})
		e, err := h.Dial(ctx, strict.Addr().String(), nil, nil)
		require.NoError(t, err)
		for err == nil {
			_, err = e.Recv(ctx, make([]byte, 24))
		}
		wantLost(t, err)
	})
}

func TestStalledAndStrayTCPClientsDoNotEndServe(t *testing.T) {
	device.Logic(t)
	device.CheckLeaks(t)
	link, ctx := device.Require(t), cmtest.Context(t)
	h := cmtest.SCM.NewHostOn(t, link, link.Addr, cmtest.Options{HandshakeTimeout: time.Hour})
	s := startService(t, h, false)
	for _, c := range []struct {
		sends string
		stays bool
	}{{"", false}, {"", true}, {"\x00\x09\x00\x01", true}, {string(noise(1, 500)), true}, {"GET / HTTP/1.1\r\n\r\n", false}} {
		conn, err := net.Dial("tcp", s.Listener.Addr().String())
		require.NoError(t, err)
		defer conn.Close()
		require.NoError(t, errOf(io.WriteString(conn, c.sends)))
		if !c.stays {
			require.NoError(t, conn.Close())
		}
	}

	// This one gets its reply and never confirms.
	poller, err := cr.NewPoller(nil)
	require.NoError(t, err)
	defer poller.Close()
	p, err := rc.Prepare(h.PD(), h.Port(), nil)
	require.NoError(t, err)
	defer p.Close()
	require.NoError(t, errOf(poller.Connect(ctx, s.Listener.Addr().(*net.TCPAddr).AddrPort(), func(netip.AddrPort) (cr.Message, error) {
		return cr.Message{Type: cr.RC, QPN: p.QPN(), GID: link.Addr.As16(), MTU: 1024}, nil
	})))
	s.wantServing(t, ctx)
}
