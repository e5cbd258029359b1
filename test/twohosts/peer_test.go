package twohosts

import (
	"context"
	"fmt"
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

const keepAlive = 3 * time.Second

func openWithKeepAlive(t *testing.T, peer *rxe.Peer) cmtest.Adapter {
	a, err := scm.Open(peer.Local.Name, &scm.Config{KeepAlive: keepAlive})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, a.Close()) })
	return a.Manager()
}

func TestKilledPeerFailsBlockedCalls(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		if m.Name == cmtest.UCM.Name {
			device.OneKernel(t, "no kernel tells the peer, so it waits out the retries")
		}
		peer := rxe.RequirePeer(t)
		s, host := startServer(peer, m), m.NewHostOn(t, peer.Local, peer.Local.Addr, cmtest.Options{KeepAlive: keepAlive})
		calls := blockedCalls{}
		calls.startReaders(t, s, host)
		calls.startWriters(t, s, host)

		start := time.Now()
		s.Kill()
		if m.Name != cmtest.CMA.Name {
			calls.checkFail(t, rc.ErrPeerLost, rc.ErrUnreachable)
		} else {
			// rdma_cm disconnects for a process that dies as for one that closes.
			checkCause(t, "Recv", <-calls["Recv"], io.EOF)
			checkCause(t, "stream Read", <-calls["stream Read"], io.ErrUnexpectedEOF)
			for _, name := range []string{"Send", "stream Write"} {
				checkCause(t, name, <-calls[name], rc.ErrPeerClosed, rc.ErrUnreachable)
			}
		}
		t.Logf("noticed after %v", time.Since(start))
	})
}

// A host whose kernel is frozen and one that is cut off look the same from
// outside: the link stays up, and neither TCP nor RoCE gets an answer.
func TestSilentHostIsNoticedWithinKeepAlive(t *testing.T) {
	device.OneKernel(t, "it waits out KeepAlive")
	rxe.CheckLeaks(t)
	peer := rxe.RequirePeer(t)
	s, a, ctx := startServer(peer, cmtest.SCM), openWithKeepAlive(t, peer), cmtest.Context(t)

	l, err := a.Listen(cmtest.AnyPort(peer.Local.Addr))
	require.NoError(t, err)
	require.NoError(t, errorOf(fmt.Fprintln(s, l.Addr())))
	req, err := l.Next(ctx)
	require.NoError(t, err)
	accepted, err := req.Accept(ctx, nil, nil)
	require.NoError(t, err)
	checkEcho(t, accepted)

	// Soft-RoCE's default would take 15 s to use up its retries, which the outage test covers.
	retrying := &rc.Config{AckTimeout: time.Second}
	// This one has no TCP keepalive in time, and must notice by its own traffic.
	busy := s.dial(t, openWire(t, peer, cmtest.SCM), echo, retrying)
	checkEcho(t, busy)

	// rdma_cm has no socket to keep alive, and sends empty writes.
	c, err := cma.Open(peer.Local.Name, &cma.Config{KeepAlive: keepAlive})
	require.NoError(t, err)
	defer c.Close()
	byCMA := startServer(peer, cmtest.CMA).dial(t, c.Manager(), echo, retrying)
	checkEcho(t, byCMA)

	idle := blockedCalls{}
	idle.startReaders(t, s, a)
	idle.start(t, "the listener's Recv", func() error { return errorOf(accepted.Recv(ctx, nil)) })
	idle.start(t, "cma", func() error { return errorOf(byCMA.Recv(ctx, nil)) })
	cmaRecv := idle["cma"]
	delete(idle, "cma")

	peer.Cut()
	start := time.Now()
	require.NoError(t, busy.Send(ctx, nil))
	checkCause(t, "Flush", busy.Flush(ctx), rc.ErrUnreachable)
	t.Logf("a busy connection noticed after %v", time.Since(start))
	idle.checkFail(t, rc.ErrPeerLost)
	t.Logf("idle connections of scm noticed after %v", time.Since(start))
	checkCause(t, "Recv under cma", <-cmaRecv, rc.ErrUnreachable)

	// The allowance is for a loaded machine, and far short of the default KeepAlive.
	elapsed := time.Since(start)
	t.Logf("all had noticed after %v", elapsed)
	assert.LessOrEqual(t, elapsed, keepAlive+10*time.Second)
}

// The kernel answers for a stopped process, so only a deadline ends a wait for it.
func TestStoppedProcessKeepsItsConnections(t *testing.T) {
	device.OneKernel(t, "it waits out KeepAlive")
	rxe.CheckLeaks(t)
	peer := rxe.RequirePeer(t)
	s := startServer(peer, cmtest.SCM)
	ep, remote := s.dialShared(t, openWithKeepAlive(t, peer), nil)
	s.Signal(syscall.SIGSTOP)

	message := []byte("for later")
	require.NoError(t, ep.Send(cmtest.Context(t), message))
	require.NoError(t, ep.Flush(cmtest.Context(t)))
	ctx, cancel := context.WithTimeout(t.Context(), keepAlive+2*time.Second)
	defer cancel()
	checkCause(t, "Recv", errorOf(ep.Recv(ctx, nil)), context.DeadlineExceeded)
	checkRead(t, ep, remote, 4096)

	s.Signal(syscall.SIGCONT)
	checkRecv(t, ep, message)
}
