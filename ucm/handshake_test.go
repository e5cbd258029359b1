package ucm_test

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

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/ucm"
	"github.com/purerdma/purerdma/ud"
)

func TestEveryFormOfAddressConnects(t *testing.T) {
	_, link := start(t)
	s, client := serve(t, link, ucm.Config{}), open(t, link.Name, ucm.Config{})
	assert.Equal(t, fmt.Sprintf("%v:%d/%d", link.Addr, s.addr.Port(), s.addr.QPN()), s.literal)
	for _, address := range []string{
		s.hostPort, s.literal, s.literal + "/513", " " + s.literal + "\n", fmt.Sprintf("localhost:%d/%d", s.addr.Port(), s.addr.QPN()),
	} {
		dialer, accepted := s.connect(t, client, address)
		assert.Equal(t, s.addr.AddrPort(), dialer.RemoteAddr().(ucm.Addr).AddrPort(), address)
		assert.Equal(t, s.addr, accepted.LocalAddr(), address)
		assert.Equal(t, dialer.LocalAddr(), accepted.RemoteAddr(), address)
		require.NoError(t, errors.Join(dialer.Close(), accepted.Close()))
	}
	wantIdle(t, client)
	wantIdle(t, s.Adapter)
}

func TestListenerOnAllAddressesAnswersFromTheOneDialed(t *testing.T) {
	_, link := start(t)
	a := open(t, link.Name, ucm.Config{})
	l, err := a.Listen(":0")
	require.NoError(t, err)
	s := server{Adapter: a, listener: l, addr: l.Addr().(ucm.Addr)}
	for _, ip := range []string{link.Addr.String(), link.Addr6.String(), link.LinkLocal.String()} {
		address := net.JoinHostPort(ip, fmt.Sprint(s.addr.Port()))
		for _, address := range []string{address, fmt.Sprintf("%s/%d", address, s.addr.QPN())} {
			dialer, accepted := s.connect(t, a, address)
			assert.Contains(t, ip, accepted.LocalAddr().(ucm.Addr).GID().String(), address)
			assert.Equal(t, accepted.LocalAddr(), dialer.RemoteAddr(), address)
		}
	}
}

func TestListenerWithAFixedGIDAnswersFromTheOneDialed(t *testing.T) {
	_, link := start(t)
	client := open(t, link.Name, ucm.Config{})
	fixed, err := client.DefaultGID()
	require.NoError(t, err)
	s := serve(t, link, ucm.Config{GIDIndex: &fixed.Index})
	_, accepted := s.connect(t, client, fmt.Sprintf("[%v]:%d/%d", link.Addr6, s.addr.Port(), s.addr.QPN()))
	assert.Equal(t, link.Addr6, accepted.LocalAddr().(ucm.Addr).GID().Addr())
}

func TestPrivateDataKeepsItsOwnLength(t *testing.T) {
	ctx, link := start(t)
	device.Logic(t)
	s, most := serve(t, link, ucm.Config{}), bytes.Repeat([]byte{7}, ucm.MaxPrivateData)
	for _, data := range [][2][]byte{{[]byte("hello"), []byte("welcome")}, {most, nil}, {nil, most}} {
		req, dialed := s.request(t, s.Adapter, s.literal, data[0])
		assert.Equal(t, data[0], req.PrivateData())
		require.ErrorIs(t, errOf(req.Accept(ctx, append(most, 0), nil)), os.ErrInvalid)
		require.NoError(t, errOf(req.Accept(ctx, data[1], nil)))
		dialer, err := dialed()
		require.NoError(t, err)
		assert.Equal(t, data[1], dialer.PrivateData())
	}
	assert.ErrorIs(t, errOf(s.Dial(ctx, s.literal, append(most, 0), nil)), os.ErrInvalid)
}

func TestDatagramPeersFindEachOther(t *testing.T) {
	ctx, link := start(t)
	s, client := serve(t, link, ucm.Config{}), open(t, link.Name, ucm.Config{})
	near, err := client.NewUD(nil)
	require.NoError(t, err)
	far, err := s.NewUD(nil)
	require.NoError(t, err)
	dialed := cmtest.Go(func() (*ud.Peer, error) { return client.DialUD(ctx, near, s.hostPort, []byte("hello")) })
	req, err := s.listener.Next(ctx)
	require.NoError(t, err)
	require.True(t, req.IsUD())
	byListener, err := req.AcceptUD(ctx, far, []byte("welcome"))
	require.NoError(t, err)
	byDialer, err := dialed()
	require.NoError(t, err)
	assert.Equal(t, &ud.Peer{Addr: near.LocalAddr(), PrivateData: []byte("hello")}, byListener)
	assert.Equal(t, &ud.Peer{Addr: far.LocalAddr(), PrivateData: []byte("welcome")}, byDialer)

	require.NoError(t, near.SendTo(ctx, []byte("ping"), byDialer.Addr))
	_, from, err := far.RecvFrom(ctx, make([]byte, 4))
	require.NoError(t, err)
	assert.Equal(t, byListener.Addr, from)
	require.NoError(t, errors.Join(near.Close(), far.Close()))
	wantIdle(t, client)
	wantIdle(t, s.Adapter)
}

func TestRefusalsSayWhoRefused(t *testing.T) {
	ctx, link := start(t)
	s, client := serve(t, link, ucm.Config{}), open(t, link.Name, ucm.Config{})
	refusal := func(_ *rc.Endpoint, err error) *ucm.RejectError {
		reject, ok := errors.AsType[*ucm.RejectError](err)
		require.True(t, ok, "%v", err)
		return reject
	}
	req, dialed := s.request(t, client, s.hostPort, nil)
	require.NoError(t, req.Reject([]byte("busy")))
	assert.Equal(t, &ucm.RejectError{PrivateData: []byte("busy")}, refusal(dialed()))
	assert.ErrorIs(t, req.Reject(nil), net.ErrClosed)

	req, dialed = s.request(t, client, s.hostPort, nil)
	require.ErrorIs(t, errOf(req.Accept(ctx, nil, &rc.Config{SendDepth: -1})), os.ErrInvalid)
	assert.True(t, refusal(dialed()).ByManager)

	require.NoError(t, s.listener.Close())
	assert.True(t, refusal(client.Dial(ctx, s.literal, nil, nil)).ByManager)
	cmtest.WantError(t, errOf(client.Dial(ctx, s.literal, nil, nil)), syscall.ECONNREFUSED, "nothing listens on port")
	cmtest.WantError(t, errOf(client.Dial(ctx, s.hostPort, nil, nil)), syscall.ECONNREFUSED, "look-up on UDP port")
	wantIdle(t, client)
	wantIdle(t, s.Adapter)
}

func TestClosingTheAdapterRefusesUnansweredRequests(t *testing.T) {
	_, link := start(t)
	device.Logic(t)
	s, client := serve(t, link, ucm.Config{}), open(t, link.Name, ucm.Config{})
	req, dialed := s.request(t, client, s.literal, nil)
	require.NoError(t, s.Close())
	assert.ErrorContains(t, errOf(dialed()), "rejected by the peer's connection manager")
	assert.ErrorIs(t, req.Reject(nil), net.ErrClosed)
}

func TestDialerThatGivesUpEndsItsRequest(t *testing.T) {
	ctx, link := start(t)
	device.Logic(t)
	s, client := serve(t, link, ucm.Config{}), open(t, link.Name, ucm.Config{})
	dialing, cancel := context.WithCancel(ctx)
	dialed := cmtest.Go(func() (*rc.Endpoint, error) { return client.Dial(dialing, s.hostPort, nil, nil) })
	req, err := s.listener.Next(ctx)
	require.NoError(t, err)
	cancel()
	assert.ErrorIs(t, errOf(dialed()), context.Canceled)
	assert.ErrorContains(t, errOf(req.Accept(ctx, nil, nil)), "peer left")
	wantIdle(t, s.Adapter)
}

func TestHandshakeTimeoutSaysWhatWasSilent(t *testing.T) {
	ctx, link := start(t)
	device.Logic(t)
	s, client := serve(t, link, ucm.Config{}), open(t, link.Name, ucm.Config{HandshakeTimeout: 300 * time.Millisecond})
	cmtest.WantError(t, errOf(client.Dial(ctx, s.literal, nil, nil)), os.ErrDeadlineExceeded, "no reply within 300ms", s.literal)

	silent, err := net.ListenUDP("udp", &net.UDPAddr{IP: link.Addr.AsSlice()})
	require.NoError(t, err)
	defer silent.Close()
	cmtest.WantError(t, errOf(client.Dial(ctx, silent.LocalAddr().String(), nil, nil)), os.ErrDeadlineExceeded,
		fmt.Sprint("open UDP port ", silent.LocalAddr().(*net.UDPAddr).Port))
	wantIdle(t, client)
}

func TestCloseDeliversAndAbortIsNotEOF(t *testing.T) {
	ctx, link := start(t)
	// With no keep-alive, only a message can tell the peer.
	s, client := serve(t, link, ucm.Config{KeepAlive: -1}), open(t, link.Name, ucm.Config{KeepAlive: -1})
	for _, dialerEnds := range []bool{true, false} {
		connect := func() (ends, other *rc.Endpoint) {
			if ends, other = s.connect(t, client, s.literal); !dialerEnds {
				ends, other = other, ends
			}
			return ends, other
		}
		ends, other := connect()
		require.NoError(t, ends.Send(ctx, []byte("last words")))
		require.NoError(t, ends.Close())
		wantMessage(t, other, "last words")
		assert.Equal(t, io.EOF, errOf(other.Recv(ctx, nil)))

		ends, other = connect()
		ends.Abort(nil)
		assert.ErrorIs(t, errOf(other.Recv(ctx, nil)), rc.ErrPeerLost)
	}
	_, accepted := s.connect(t, client, s.literal)
	require.NoError(t, client.Close())
	assert.Equal(t, io.EOF, errOf(accepted.Recv(ctx, nil)))
}

func TestOnePortNumberHasOneListener(t *testing.T) {
	_, link := start(t)
	device.Logic(t)
	s := serve(t, link, ucm.Config{})
	assert.ErrorIs(t, errOf(s.Listen(s.hostPort)), syscall.EADDRINUSE)
	other := fmt.Sprint("127.0.0.1:", s.addr.Port())
	cmtest.WantError(t, errOf(s.Listen(other)), syscall.EADDRINUSE, "share one handshake QP")
	require.NoError(t, s.listener.Close())
	assert.NoError(t, errOf(s.Listen(other)))
}

func TestBadLiteralAddressesSayWhatIsWrong(t *testing.T) {
	ctx, link := start(t)
	device.Logic(t)
	a := open(t, link.Name, ucm.Config{})
	for address, words := range map[string]string{
		"/":                        "no GID and port",
		"192.0.2.1/34":             "no GID and port",
		"fe80::1:7000/34":          "no GID and port",
		"192.0.2.1:0/34":           "the port is not",
		"192.0.2.1:65536/34":       "the port is not",
		"192.0.2.1:7000/":          "the QP number is not",
		"192.0.2.1:7000/1":         "the QP number is not",
		"192.0.2.1:7000/0x22":      "the QP number is not",
		"192.0.2.1:7000/16777215":  "the QP number is not",
		"192.0.2.1:7000/34/":       "the LID is not",
		"192.0.2.1:7000/34/49152":  "the LID is not",
		"192.0.2.1:7000/34/513/99": "the LID is not",
		"[ff02::1]:7000/34":        "multicast",
	} {
		cmtest.WantError(t, errOf(a.Dial(ctx, address, nil, nil)), os.ErrInvalid, words, "GID:port/QPN/LID")
		cmtest.WantError(t, errOf(ucm.OpenFor(ctx, address, nil)), os.ErrInvalid, words)
	}
	wantIdle(t, a)
}

func TestOpenForTakesEitherForm(t *testing.T) {
	ctx, link := start(t)
	device.Logic(t)
	s := serve(t, link, ucm.Config{})
	for _, address := range []string{s.hostPort, s.literal, s.literal + "/513"} {
		a, err := ucm.OpenFor(ctx, address, nil)
		require.NoError(t, err)
		assert.Equal(t, link.Name, a.Device().Name())
		require.NoError(t, a.Close())
	}
}
