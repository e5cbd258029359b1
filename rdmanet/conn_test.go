package rdmanet

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
)

type pairing struct {
	listen listenFunc
	dial   dialFunc
	rdma   bool
}

func eachPairing(t *testing.T, test func(*testing.T, pairing, net.Listener)) {
	for name, p := range map[string]pairing{
		"RDMA":         {Listen, patient.Dial, true},
		"plain client": {Listen, net.Dial, false},
		"plain server": {net.Listen, patient.Dial, false},
		"TCP alone":    {Listen, (&Dialer{FallbackAfter: -1}).Dial, false},
	} {
		t.Run(name, func(t *testing.T) {
			if !p.rdma {
				device.Logic(t)
			}
			test(t, p, listenWith(t, p.listen, begin(t)))
		})
	}
}

func (p pairing) connect(t *testing.T, l net.Listener) (client, server net.Conn) {
	t.Helper()
	client, server = dialWith(t, p.dial, l.Addr().String()), accept(t, l)
	require.Equal(t, p.rdma, IsRDMA(client), "whether the client has RDMA")
	require.Equal(t, p.rdma, IsRDMA(server), "whether the server has RDMA")
	return client, server
}

func TestNettest(t *testing.T) {
	eachPairing(t, func(t *testing.T, p pairing, l net.Listener) {
		device.OneKernel(t, "it moves megabytes")
		nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
			a, err := p.dial("tcp", l.Addr().String())
			if err != nil {
				return nil, nil, nil, err
			}
			assert.Equal(t, p.rdma, IsRDMA(a))
			b, err := l.Accept()
			return a, b, func() { a.Close(); b.Close() }, err
		})
	})
}

func TestServerSpeaksFirstAndGetsOnlyTheClientsBytes(t *testing.T) {
	eachPairing(t, func(t *testing.T, p pairing, l net.Listener) {
		client, server := p.connect(t, l)
		for _, turn := range []struct {
			from, to net.Conn
			text     string
		}{{server, client, "220 ready"}, {client, server, "QUIT"}} {
			require.NoError(t, errOf(io.WriteString(turn.from, turn.text)))
			require.NoError(t, turn.from.(interface{ CloseWrite() error }).CloseWrite())
			got, err := io.ReadAll(turn.to)
			require.NoError(t, err)
			assert.Equal(t, turn.text, string(got))
		}
		if !p.rdma {
			assert.IsType(t, new(net.TCPConn), client)
			assert.IsType(t, new(net.TCPConn), server)
		}
		// The next connection is the next client's, so the dial has made no other.
		assert.Equal(t, dialWith(t, net.Dial, l.Addr().String()).LocalAddr(), accept(t, l).RemoteAddr())
	})
}

func TestAddressesAreThoseThatTCPWouldHave(t *testing.T) {
	begin(t)
	link, l := device.Require(t), listenWith(t, Listen, ":0")
	assert.IsType(t, new(net.TCPAddr), l.Addr())
	for _, ip := range []netip.Addr{link.Addr, link.Addr6, link.LinkLocal, netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()} {
		client, server := dialWith(t, strict.Dial, at(ip, l)), accept(t, l)
		for _, a := range []net.Addr{client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr()} {
			require.IsType(t, new(net.TCPAddr), a)
			assert.Equal(t, ip, addrPort(a).Addr())
		}
		assert.Equal(t, at(ip, l), client.RemoteAddr().String())
		assert.Equal(t, client.RemoteAddr().String(), server.LocalAddr().String())
		assert.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
	}
}

func TestNetworksAreThoseOfPackageNet(t *testing.T) {
	device.Logic(t)
	begin(t)
	v4, err := Listen("tcp4", ":0")
	require.NoError(t, err)
	_, service, _ := net.SplitHostPort(echo(t, v4))
	v6, err := Listen("tcp6", ":"+service)
	require.NoError(t, err)
	echo(t, v6)
	for network, want := range map[string]string{"tcp": "127.0.0.1:", "tcp4": "127.0.0.1:", "tcp6": "[::1]:"} {
		c, err := strict.Dial(network, "localhost:"+service)
		require.NoError(t, err)
		assert.Equal(t, want+service, owned(t, c).RemoteAddr().String())
	}

	unix, err := Listen("unix", filepath.Join(t.TempDir(), "socket"))
	require.NoError(t, err)
	c, err := Dial("unix", echo(t, unix))
	require.NoError(t, err)
	assert.IsType(t, new(net.UnixConn), owned(t, c))
	assert.ErrorIs(t, errOf(strict.Dial("unix", unix.Addr().String())), errors.ErrUnsupported)

	for _, address := range []string{"no port", "127.0.0.1:99999", "127.0.0.1:no-such-service"} {
		assert.EqualError(t, errOf(Dial("tcp", address)), errOf(net.Dial("tcp", address)).Error())
		assert.EqualError(t, errOf(Listen("tcp", address)), errOf(net.Listen("tcp", address)).Error())
	}
}

func TestOptionsReachBothEnds(t *testing.T) {
	device.Logic(t)
	l, err := (&ListenConfig{ReadBuffer: 4 << 10, WriteBuffer: 8 << 10, TrafficClass: 0x28}).Listen(t.Context(), "tcp", begin(t))
	require.NoError(t, err)
	defer l.Close()
	d := &Dialer{RequireRDMA: true, ReadBuffer: 16 << 10, WriteBuffer: 32 << 10, TrafficClass: 0x68}
	client, server := pairing{nil, d.Dial, true}.connect(t, l)
	assert.EqualValues(t, 0x68, client.(*conn).Info().Path.TrafficClass)
	assert.EqualValues(t, 0x28, server.(*conn).Info().Path.TrafficClass)
	port := client.(*conn).port
	port.useAgain()
	defer port.release()
	pinned := port.Stats().Objects.PinnedBytes
	require.NoError(t, errors.Join(client.Close(), server.Close()))
	assert.EqualValues(t, 60<<10+2*os.Getpagesize(), pinned-port.Stats().Objects.PinnedBytes)
}

func TestWrongSizesAreErrorsAndNoFallBack(t *testing.T) {
	device.Logic(t)
	address := echo(t, listenWith(t, Listen, begin(t)))
	for name, err := range map[string]error{
		"ReadBuffer":  errOf((&Dialer{ReadBuffer: 1}).Dial("tcp", address)),
		"WriteBuffer": errOf((&ListenConfig{WriteBuffer: 1 << 30}).Listen(t.Context(), "tcp", ":0")),
	} {
		assert.ErrorIs(t, err, os.ErrInvalid)
		assert.ErrorContains(t, err, name)
	}
}

func TestClosedListenerFreesItsPortsAndLeavesItsConnections(t *testing.T) {
	l := listenWith(t, Listen, begin(t))
	client, server := pairing{Listen, patient.Dial, true}.connect(t, l)
	unaccepted := []net.Conn{dialWith(t, strict.Dial, l.Addr().String()), dialWith(t, strict.Dial, l.Addr().String())}
	require.NoError(t, l.Close())
	assert.ErrorIs(t, l.Close(), net.ErrClosed)
	assert.ErrorIs(t, errOf(l.Accept()), net.ErrClosed)
	for _, c := range unaccepted {
		err := errOf(c.Read(make([]byte, 1)))
		assert.Error(t, err)
		assert.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	}
	require.NoError(t, errOf(io.WriteString(server, "pong")))
	got, err := roundTrip(client)
	require.NoError(t, err)
	assert.Equal(t, "pong", got)
	wantEcho(t, patient, echo(t, listenWith(t, Listen, l.Addr().String())), true)
}

// poolCheck is the check of an idle connection that database clients make.
func poolCheck(c net.Conn) error {
	raw, err := c.(syscall.Conn).SyscallConn()
	if err != nil {
		return err
	}
	var found error
	err = raw.Read(func(fd uintptr) bool {
		if _, _, err := syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK|syscall.MSG_DONTWAIT); err != syscall.EAGAIN {
			found = errors.New("the connection is not idle")
		}
		return true
	})
	return errors.Join(err, found)
}

func TestPoolsCanCheckAnIdleConnection(t *testing.T) {
	eachPairing(t, func(t *testing.T, p pairing, l net.Listener) {
		client, server := p.connect(t, l)
		require.NoError(t, poolCheck(client))
		require.NoError(t, errOf(io.WriteString(server, "x")))
		cmtest.Eventually(t, "the check finds the byte", func() bool { return poolCheck(client) != nil })
		require.NoError(t, errOf(io.ReadFull(client, make([]byte, 1))))
		require.NoError(t, poolCheck(client))
		require.NoError(t, server.Close())
		cmtest.Eventually(t, "the check finds the close", func() bool { return poolCheck(client) != nil })
		assert.ErrorIs(t, poolCheck(server), net.ErrClosed)
	})
}

func TestRawReadsAndWritesFailAndLoseNothing(t *testing.T) {
	client, server := pairing{Listen, patient.Dial, true}.connect(t, listenWith(t, Listen, begin(t)))
	raw, err := client.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	assert.ErrorIs(t, raw.Read(func(fd uintptr) bool {
		assert.Equal(t, syscall.ENOTCONN, errOf(syscall.Write(int(fd), []byte("x"))))
		return !assert.Equal(t, syscall.EAGAIN, errOf(syscall.Read(int(fd), make([]byte, 1))))
	}), errors.ErrUnsupported)
	use := func(fd uintptr) bool { return assert.Fail(t, "it got a descriptor", "%d", fd) }
	assert.ErrorIs(t, raw.Write(use), errors.ErrUnsupported)
	assert.ErrorIs(t, raw.Control(func(fd uintptr) { use(fd) }), errors.ErrUnsupported)

	// Package net tries sendfile on a syscall.Conn before it calls Read. The first
	// copy finds the connection idle, and the second finds unread bytes.
	sink, source := pairing{net.Listen, net.Dial, false}.connect(t, listenWith(t, net.Listen, "127.0.0.1:0"))
	require.NoError(t, errOf(io.CopyN(sink, &beforeRead{client.(*conn), func() {
		require.NoError(t, errOf(io.WriteString(server, "relayed")))
	}}, 3)))
	assert.Error(t, raw.Read(use))
	require.NoError(t, errors.Join(errOf(io.CopyN(sink, client, 4)), sink.Close()))
	got, err := io.ReadAll(source)
	require.NoError(t, err)
	assert.Equal(t, "relayed", string(got))
}

type beforeRead struct {
	*conn
	do func()
}

func (b *beforeRead) Read(p []byte) (int, error) {
	b.do()
	return b.conn.Read(p)
}

func TestOneHTTPServerHasBothKindsOfClient(t *testing.T) {
	for _, protocol := range []string{"HTTP/1.1", "HTTP/2.0"} {
		t.Run(protocol, func(t *testing.T) {
			server := &httptest.Server{Listener: listenWith(t, Listen, begin(t)), Config: &http.Server{
				Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					body, _ := io.ReadAll(r.Body)
					_, _ = w.Write(bytes.ToUpper(body))
				}),
			}}
			if server.EnableHTTP2 = protocol == "HTTP/2.0"; server.EnableHTTP2 {
				device.Logic(t)
				server.StartTLS()
			} else {
				server.Start()
			}
			defer server.Close()
			for _, rdma := range []bool{true, false} {
				transport := server.Client().Transport.(*http.Transport).Clone()
				defer transport.CloseIdleConnections()
				if server.EnableHTTP2 {
					transport.TLSClientConfig.ServerName = "example.com" // which httptest's certificate is for
				}
				if rdma {
					transport.DialContext = patient.DialContext
				}
				ctx := httptrace.WithClientTrace(cmtest.Context(t), &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
					_, secure := info.Conn.(*tls.Conn)
					assert.Equal(t, server.EnableHTTP2, secure)
					assert.Equal(t, rdma, IsRDMA(info.Conn))
				}})
				for _, size := range []int{0, 1, 300_000} {
					request, err := http.NewRequestWithContext(ctx, http.MethodPost, server.URL, strings.NewReader(strings.Repeat("a", size)))
					require.NoError(t, err)
					response, err := transport.RoundTrip(request)
					require.NoError(t, err)
					body, err := io.ReadAll(response.Body)
					require.NoError(t, errors.Join(err, response.Body.Close()))
					assert.Equal(t, protocol, response.Proto)
					assert.True(t, string(body) == strings.Repeat("A", size), "the body of %d bytes", size)
				}
			}
		})
	}
}
