package rdmanet

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/lookup"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/uverbs"
)

func init() {
	// "serve ADDRESS" prints its address, and echoes until its input ends.
	device.RegisterRole("serve", func(_ device.Link, args []string) error {
		l, err := Listen("tcp", args[0])
		if err != nil {
			return err
		}
		fmt.Println(l.Addr())
		go serveEcho(l, new(sync.WaitGroup))
		_, _ = os.Stdin.Read(make([]byte, 1))
		return l.Close()
	})
}

// silentUDP takes the UDP port of l, as a firewall that drops datagrams seems to.
func silentUDP(t testing.TB, l net.Listener) net.PacketConn {
	t.Helper()
	udp, err := net.ListenPacket("udp", l.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = udp.Close() })
	return udp
}

// wantRemembered dials with more patience than the test has, so it must not try RDMA.
func wantRemembered(t *testing.T, address string) {
	t.Helper()
	key := peerKey{"tcp", address}
	peers.mu.Lock()
	v := peers.verdicts[key]
	v.until = v.until.Add(time.Hour) // a slow machine must not outlast it
	peers.verdicts[key] = v
	peers.mu.Unlock()
	start := time.Now()
	wantEcho(t, patient, address, false)
	assert.Less(t, time.Since(start), 10*time.Second, "which is half of a handshake's timeout")
}

func TestPlainServerCostsNoWaitAndOpensNoDevice(t *testing.T) {
	var book cmtest.Logbook
	address := echo(t, listenWith(t, net.Listen, begin(t)))
	wantEcho(t, &Dialer{FallbackAfter: time.Hour, Logger: book.Logger()}, address, false)
	assert.Empty(t, openDevices())
	assert.Equal(t, Stats{TCP: Counts{Dialed: 1}, Fallbacks: Fallbacks{NotOffered: 1}}, ReadStats())
	require.Len(t, book.Find("falling back to TCP"), 1)
	assert.Equal(t, slog.LevelDebug, book.Find("falling back to TCP")[0].Level)

	err := errOf(strict.Dial("tcp", address))
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
	assert.ErrorContains(t, err, "RDMA is required: look-up on UDP port")
	assert.NotErrorIs(t, err, uverbs.ErrUnavailable)
}

func TestSilenceCostsOneWait(t *testing.T) {
	device.Logic(t)
	var book cmtest.Logbook
	l := listenWith(t, net.Listen, begin(t))
	silentUDP(t, l)
	address, start := echo(t, l), time.Now()
	wantEcho(t, &Dialer{Logger: book.Logger()}, address, false)
	assert.GreaterOrEqual(t, time.Since(start), defaultFallbackAfter)
	assert.Less(t, defaultFallbackAfter, 300*time.Millisecond)
	wantRemembered(t, address)
	assert.Equal(t, Fallbacks{NoAnswer: 2}, ReadStats().Fallbacks)
	entries := book.Find("falling back to TCP")
	require.Len(t, entries, 1)
	assert.Equal(t, slog.LevelInfo, entries[0].Level)
	assert.Contains(t, entries[0].Err, "no answer to the look-up")

	err := errOf((&Dialer{RequireRDMA: true, Timeout: 100 * time.Millisecond}).Dial("tcp", address))
	assert.ErrorContains(t, err, "no answer to the look-up on UDP port")
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.True(t, os.IsTimeout(err))
}

func TestContextEndsADialAndLeavesTimeForTCP(t *testing.T) {
	device.Logic(t)
	l := listenWith(t, net.Listen, begin(t))
	udp, address := silentUDP(t, l), echo(t, l)
	ctx, cancel := context.WithCancel(t.Context())
	dialed := cmtest.Go(func() (net.Conn, error) { return (&Dialer{FallbackAfter: time.Hour}).DialContext(ctx, "tcp", address) })
	_, _, err := udp.ReadFrom(make([]byte, 1))
	require.NoError(t, err)
	cancel()
	assert.ErrorIs(t, errOf(dialed()), context.Canceled)
	assert.Equal(t, Stats{}, ReadStats())
	wantEcho(t, &Dialer{FallbackAfter: time.Hour, Timeout: 3 * time.Second}, address, false)
}

func TestBlockedPathFallsBackAndIsTriedAgain(t *testing.T) {
	device.OnlyModel(t, "it cuts the model's fabric")
	address := echo(t, listenWith(t, Listen, begin(t)))
	var book cmtest.Logbook
	d := &Dialer{FallbackAfter: cmtest.Patience, Logger: book.Logger()}
	wantEcho(t, d, address, true) // which keeps the device open, so that only the handshake takes time
	require.NoError(t, model.Cut(true))
	defer func() { assert.NoError(t, model.Reset()) }()
	d.FallbackAfter = time.Second
	wantEcho(t, d, address, false)
	wantRemembered(t, address)
	assert.Equal(t, Fallbacks{Unreachable: 2}, ReadStats().Fallbacks)
	cmtest.Eventually(t, "the handshake is logged", func() bool { return len(book.Find("handshake failed")) > 0 })
	require.Len(t, book.AtLeast(slog.LevelInfo), 1)
	assert.Contains(t, book.AtLeast(slog.LevelInfo)[0].Err, "UDP port 4791")
	assert.EqualValues(t, 1, ReadStats().HandshakesFailed)
	assert.ErrorContains(t, errOf((&Dialer{RequireRDMA: true, Timeout: time.Second}).Dial("tcp", address)), "UDP port 4791")
	require.NoError(t, model.Cut(false))
	forget()
	wantEcho(t, patient, address, true)
}

func TestTwoHostsWithRoCEBlocked(t *testing.T) {
	device.OnlyFull(t, "it boots a second guest")
	device.OnlyRXE(t, "it needs two hosts")
	begin(t)
	peer := rxe.RequirePeer(t)
	address := peer.Start("serve", cmtest.AnyPort(peer.Remote.Addr)).ReadLine()
	require.NoError(t, wantEcho(t, patient, address, true).Close())
	peer.BlockRoCE()
	require.NoError(t, wantEcho(t, &Dialer{FallbackAfter: 2 * time.Second}, address, false).Close())
	assert.Equal(t, Fallbacks{Unreachable: 1}, ReadStats().Fallbacks)
	peer.Restore()
	forget()
	wantEcho(t, patient, address, true)
}

func TestSlowHostsGetRDMAWhileEachStepIsInTime(t *testing.T) {
	device.OnlyModel(t, "it delays a command")
	device.OnlyFull(t, "it takes seconds")
	address := device.Start(t, "serve", begin(t)).ReadLine()
	// The look-up waits for two QPs, the dialer makes two, and the reply waits for one.
	const delay, patience = 700 * time.Millisecond, 3 * time.Second
	require.NoError(t, model.Delay("CREATE_QP", delay))
	defer func() { assert.NoError(t, model.Reset()) }()
	start := time.Now()
	wantEcho(t, &Dialer{FallbackAfter: patience}, address, true)
	assert.Greater(t, time.Since(start), patience)
}

func TestKernelCallThatBlocksDoesNotDelayTCP(t *testing.T) {
	device.OnlyModel(t, "it holds a command")
	address := echo(t, listenWith(t, Listen, begin(t)))
	require.NoError(t, model.Hold("CREATE_QP"))
	defer func() { assert.NoError(t, model.Reset()) }()
	wantEcho(t, new(Dialer), address, false)
}

func TestLackOfResourcesAtTheDialerFallsBack(t *testing.T) {
	begin(t)
	link := device.Require(t)
	address := device.Start(t, "serve", cmtest.AnyPort(link.Addr)).ReadLine()
	lift := cmtest.LimitObjects(t, link.Name, 0)
	wantEcho(t, patient, address, false)
	assert.Equal(t, Fallbacks{NoResources: 1}, ReadStats().Fallbacks)
	assert.ErrorIs(t, errOf(strict.Dial("tcp", address)), syscall.EAGAIN)
	lift()
	forget()
	wantEcho(t, patient, address, true)
}

func TestLackOfResourcesAtTheListenerFallsBack(t *testing.T) {
	device.Logic(t)
	var book cmtest.Logbook
	l, err := (&ListenConfig{Logger: book.Logger()}).Listen(t.Context(), "tcp", begin(t))
	require.NoError(t, err)
	address := echo(t, l)
	cmtest.LimitObjects(t, device.Require(t).Name, 0)
	wantEcho(t, patient, address, false)
	assert.Equal(t, Fallbacks{Refused: 1}, ReadStats().Fallbacks)
	assert.ErrorContains(t, errOf(strict.Dial("tcp", address)), "the listener refuses")
	assert.GreaterOrEqual(t, ReadStats().Refusals, uint64(2), "one for each dial, and for each repeat of a query")
	assert.Len(t, book.Find("refusing RDMA"), 1)
}

func TestPeersOfAnotherLinkLayerFallBack(t *testing.T) {
	device.Logic(t)
	l := listenWith(t, net.Listen, begin(t))
	server, err := lookup.Listen(addrPort(l.Addr()))
	require.NoError(t, err)
	defer server.Close()
	go server.Serve(answerWith(lookup.Answer{Link: lookup.InfiniBand, GID: [16]byte{0: 0xfe, 1: 0x80, 15: 1}, LID: 1, QPN: 9, Port: 9}), func() {})
	wantEcho(t, patient, echo(t, l), false)
	assert.Equal(t, Fallbacks{NoDevice: 1}, ReadStats().Fallbacks)
	assert.ErrorContains(t, errOf(strict.Dial("tcp", l.Addr().String())), "the listener's port is InfiniBand")
}

func TestListenerWhoseUDPPortIsTakenServesTCP(t *testing.T) {
	device.Logic(t)
	var book cmtest.Logbook
	free := listenWith(t, net.Listen, begin(t))
	silentUDP(t, free)
	require.NoError(t, free.Close())
	l, err := (&ListenConfig{Logger: book.Logger()}).Listen(t.Context(), "tcp", free.Addr().String())
	require.NoError(t, err)
	wantEcho(t, new(Dialer), echo(t, l), false)
	require.Len(t, book.Find("serving TCP alone"), 1)
	assert.True(t, strings.HasSuffix(book.Find("serving TCP alone")[0].Err, "address already in use"))
}

func TestBurstOfDialsAllGetRDMA(t *testing.T) {
	device.Logic(t)
	small := &Dialer{FallbackAfter: cmtest.Patience, ReadBuffer: 4 << 10, WriteBuffer: 4 << 10}
	l, err := (&ListenConfig{ReadBuffer: 4 << 10, WriteBuffer: 4 << 10}).Listen(t.Context(), "tcp", begin(t))
	require.NoError(t, err)
	address := echo(t, l)
	var all sync.WaitGroup
	for range 100 {
		all.Go(func() {
			c, err := small.Dial("tcp", address)
			if assert.NoError(t, err) {
				assert.NoError(t, errOf(roundTrip(c)))
				assert.NoError(t, c.Close())
			}
		})
	}
	all.Wait()
	assert.Equal(t, Counts{Dialed: 100, Accepted: 100}, ReadStats().RDMA)
}

func answerWith(a lookup.Answer) func(lookup.Question, netip.Addr) (lookup.Answer, error) {
	return func(lookup.Question, netip.Addr) (lookup.Answer, error) { return a, nil }
}
