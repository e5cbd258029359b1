package twohosts

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
	"github.com/purerdma/purerdma/ucm"
)

func openUCM(t *testing.T, peer *rxe.Peer, cfg ucm.Config) *ucm.Adapter {
	a, err := ucm.Open(peer.Local.Name, &cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	return a
}

// lossy suits a wire that loses a fifth of all packets. The probe would test RC's retries, which
// run out there once in some thousand packets, and not the handshake's.
var lossy = &rc.Config{MaxMessage: 64, ProbeTimeout: -1}

// dialThroughLoss is the other host's program. It reads an address and a count, dials that often at
// once with the number as private data, and prints what failed.
func dialThroughLoss(link rxe.Link, _ []string) error {
	var address string
	var n int
	a, err := ucm.Open(link.Name, &ucm.Config{HandshakeTimeout: cmtest.Patience, KeepAlive: -1})
	if err != nil {
		return err
	}
	defer a.Close()
	fmt.Println("ready")
	if _, err := fmt.Scan(&address, &n); err != nil {
		return err
	}
	errs := make([]error, n)
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() {
			ep, err := a.Dial(context.Background(), address, []byte{byte(i)}, lossy)
			if reject, ok := errors.AsType[*ucm.RejectError](err); ok && i%4 == 0 && string(reject.PrivateData) == "busy" {
				return
			} else if err != nil || i%4 == 0 {
				errs[i] = fmt.Errorf("dial %d: %v", i, err)
			} else if i%4 == 1 {
				errs[i] = ep.Close() // at once, so that the DREQ can overtake the RTU
			} else if i%4 == 2 {
				ep.Abort(nil)
			} else if _, err := ep.Recv(context.Background(), nil); err != io.EOF {
				errs[i] = fmt.Errorf("connection %d: %v", i, err)
			}
		})
	}
	all.Wait()
	fmt.Printf("%q\n", fmt.Sprint(errors.Join(errs...)))
	_, _ = io.Copy(io.Discard, os.Stdin) // it repeats its messages until then
	return nil
}

func init() { rxe.RegisterRole("ucm-dialer", dialThroughLoss) }

// A quarter of the requests each are rejected, closed by the dialer, aborted by it, and closed by
// the listener. The look-up and ARP cross the same wire.
func TestUCMSurvivesTwentyPercentLoss(t *testing.T) {
	device.OneKernel(t, "it tests the handshake")
	rxe.CheckLeaks(t)
	n, peer, ctx := cmtest.Rounds(24, 200, 256), rxe.RequirePeer(t), cmtest.Context(t)
	a := openUCM(t, peer, ucm.Config{HandshakeTimeout: cmtest.Patience, KeepAlive: -1})
	l, err := a.Listen(cmtest.AnyPort(peer.Local.Addr))
	require.NoError(t, err)
	dialer := peer.Start("ucm-dialer")
	dialer.ReadLine()
	peer.SetLoss(0.2)
	start := time.Now()
	require.NoError(t, errorOf(fmt.Fprintln(dialer, cmtest.HostPort(l.Addr().String()), n)))

	var all sync.WaitGroup
	asked := map[byte]bool{}
	for range n {
		req, err := l.Next(ctx)
		require.NoError(t, err)
		i := req.PrivateData()[0]
		require.False(t, asked[i], "request %d came twice", i)
		asked[i] = true
		all.Go(func() {
			if i%4 == 0 {
				assert.NoError(t, req.Reject([]byte("busy")))
				return
			}
			ep, err := req.Accept(ctx, nil, lossy)
			if err != nil {
				assert.True(t, i%4 == 2 && ctx.Err() == nil, "only an abort may overtake the RTU and fail Accept: %d: %v", i, err)
				return
			}
			switch i % 4 {
			case 1:
				assert.Same(t, io.EOF, errorOf(ep.Recv(ctx, nil)))
			case 2:
				assert.ErrorIs(t, errorOf(ep.Recv(ctx, nil)), rc.ErrPeerLost)
			}
			assert.NoError(t, ep.Close())
		})
	}
	all.Wait()
	assert.Equal(t, `"<nil>"`, dialer.ReadLine())
	cmtest.Eventually(t, "no record is left", func() bool { return len(a.Stats().Handshakes.Records) == 0 })
	s := a.Stats()
	assert.EqualValues(t, n, s.Handshakes.Reaped, "a copy of a request made a record")
	assert.Equal(t, 1, s.Objects.QPs)
	assert.NotZero(t, s.HandshakeMessagesRepeated, "the wire lost nothing")
	t.Logf("%d handshakes in %v; the listener repeated %d messages", n, time.Since(start), s.HandshakeMessagesRepeated)
	peer.Restore()
}

func TestUCMNoticesASilentHostWithinKeepAlive(t *testing.T) {
	device.OneKernel(t, "it waits out KeepAlive")
	rxe.CheckLeaks(t)
	peer := rxe.RequirePeer(t)
	s, a := startServer(peer, cmtest.UCM), openUCM(t, peer, ucm.Config{KeepAlive: keepAlive})
	// RC's retries would outlast the test, so only KeepAlive can end the wait.
	ep := s.dial(t, a.Manager(), echo, &rc.Config{AckTimeout: time.Minute})
	checkEcho(t, ep)
	peer.Cut()
	start := time.Now()
	err := errorOf(ep.Recv(cmtest.Context(t), nil))
	checkCause(t, "Recv", err, rc.ErrPeerLost)
	assert.ErrorContains(t, err, fmt.Sprint("unacknowledged for ", keepAlive/2))
	t.Logf("noticed after %v", time.Since(start))
}

// Soft-RoCE stops a QP whose packets wait for a neighbour, and all handshakes share one QP.
func TestUCMsDeadHostDelaysNoOtherHandshake(t *testing.T) {
	rxe.CheckLeaks(t)
	peer, ctx := rxe.RequirePeer(t), cmtest.Context(t)
	s, a := startServer(peer, cmtest.UCM), openUCM(t, peer, ucm.Config{HandshakeTimeout: cmtest.Patience})
	u, _ := s.dialUD(t, a.Manager())
	own, err := a.Listen(cmtest.AnyPort(peer.Local.Addr))
	require.NoError(t, err)
	require.NoError(t, own.Close())

	// The AH stays, and the neighbour is unknown and silent for as long as the test runs.
	peer.Cut()
	probes := "/proc/sys/net/ipv4/neigh/" + peer.Local.Netdev + "/mcast_solicit"
	require.NoError(t, os.WriteFile(probes, []byte("1000"), 0))
	flush := func() { require.NoError(t, exec.Command("ip", "neigh", "flush", "dev", peer.Local.Netdev).Run()) }
	flush()
	defer flush()                      // or Close would wait for the packets
	time.Sleep(200 * time.Millisecond) // a burst may use an AH that has just been made

	const dials = 100
	dialing, cancel := context.WithCancel(ctx)
	var all sync.WaitGroup
	defer all.Wait()
	defer cancel()
	for range dials {
		all.Go(func() { assert.ErrorIs(t, errorOf(a.DialUD(dialing, u, s.address, nil)), context.Canceled) })
	}
	cmtest.Eventually(t, "the requests are out", func() bool { return a.Stats().Handshakes.Records[cr.StateRepPending] == dials })
	assert.ErrorIs(t, errorOf(a.DialUD(ctx, u, own.Addr().String(), nil)), syscall.ECONNREFUSED, "a round trip on the handshake QP")
}

func TestUCMsDialsOutlastSixSecondsOfLoss(t *testing.T) {
	device.OnlyFull(t, "it waits out the loss")
	rxe.CheckLeaks(t)
	peer, ctx := rxe.RequirePeer(t), cmtest.Context(t)
	s, a := startServer(peer, cmtest.UCM), openUCM(t, peer, ucm.Config{})
	checkEcho(t, s.dial(t, a.Manager(), echo, nil)) // so that ARP has its answer
	peer.Cut()
	var all sync.WaitGroup
	defer all.Wait()
	for _, address := range []string{s.address, cmtest.HostPort(s.address)} {
		all.Go(func() { assert.NoError(t, errorOf(a.Dial(ctx, address, []byte{byte(deaf)}, nil)), address) })
	}
	time.Sleep(6 * time.Second)
	peer.Restore()
}

func TestUCMSaysWhatToOpen(t *testing.T) {
	device.OneKernel(t, "it waits out HandshakeTimeout")
	rxe.CheckLeaks(t)
	peer, ctx := rxe.RequirePeer(t), cmtest.Context(t)
	s, a := startServer(peer, cmtest.UCM), openUCM(t, peer, ucm.Config{HandshakeTimeout: 3 * time.Second})
	assert.ErrorIs(t, errorOf(a.Dial(ctx, netip.AddrPortFrom(peer.Remote.Addr, 9).String(), nil, nil)), syscall.ECONNREFUSED)
	peer.BlockRoCE()
	cmtest.WantError(t, errorOf(a.Dial(ctx, cmtest.HostPort(s.address), nil, nil)), rc.ErrUnreachable, "UDP port 4791")
}
