package cma_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cma"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

func init() {
	rxe.RegisterRole("idle", dialAndIdle)
	rxe.RegisterRole("nobody", dialAsNobody)
	rxe.RegisterRole("setuid", changeCredentials)
}

// dialAndIdle dials args[0], and a stream to args[1] if given, and waits for the
// end of its input.
func dialAndIdle(link rxe.Link, args []string) error {
	a, err := cma.Open(link.Name, nil)
	if err != nil {
		return err
	}
	defer a.Close()
	if _, err = a.Dial(context.Background(), args[0], nil, nil); err == nil && len(args) > 1 {
		_, err = a.DialStream(context.Background(), args[1], nil)
	}
	if err == nil {
		fmt.Println("connected")
		_, err = io.ReadAll(os.Stdin)
	}
	return err
}

func TestOnlyAStreamTellsACrashFromAClose(t *testing.T) {
	r := newRig(t, nil)
	streams, err := r.ListenStream(cmtest.AnyPort(r.link.Addr), nil)
	require.NoError(t, err)
	peer := rxe.Start(t, "idle", r.address, streams.Addr().String())
	ep, err := r.next().Accept(r.ctx, nil, nil)
	require.NoError(t, err)
	peer.ReadLine()
	conn, err := streams.Accept()
	require.NoError(t, err)
	peer.Kill()
	assert.ErrorIs(t, errorOf(ep.Recv(r.ctx, nil)), io.EOF)
	assert.ErrorIs(t, errorOf(conn.Read(make([]byte, 1))), io.ErrUnexpectedEOF)
}

func TestKeepAliveSparesASlowReceiver(t *testing.T) {
	r := newRig(t, &cma.Config{KeepAlive: 5 * time.Millisecond})
	dialer, accepted := r.pair(r.address)
	const messages = 20 // more than the peer has receives for
	for range messages {
		require.NoError(t, dialer.Send(r.ctx, nil))
	}
	time.Sleep(100 * time.Millisecond)
	for range messages {
		require.NoError(t, errorOf(accepted.Recv(r.ctx, nil)))
	}
	r.checkTraffic(dialer, accepted)
}

func TestASilentHostIsNoticed(t *testing.T) {
	device.OnlyFull(t, "it boots a second guest, and test/twohosts has a silent host under cma too")
	requireLink(t)
	peer := rxe.RequirePeer(t)
	rxe.CheckLeaks(t)
	r := newRigOn(t, peer.Local, &cma.Config{KeepAlive: 100 * time.Millisecond})
	remote := peer.Start("idle", r.address)
	ep, err := r.next().Accept(r.ctx, nil, nil)
	require.NoError(t, err)
	remote.ReadLine()
	away := r.at(peer.Remote.Addr.String())
	assert.ErrorIs(t, errorOf(r.Dial(r.ctx, away, nil, nil)), syscall.ECONNREFUSED)

	peer.BlockRoCE()
	hasty := newRigOn(t, peer.Local, &cma.Config{HandshakeTimeout: 1500 * time.Millisecond})
	assert.ErrorIs(t, errorOf(hasty.Dial(r.ctx, away, nil, nil)), os.ErrDeadlineExceeded)
	assert.ErrorIs(t, errorOf(ep.Recv(r.ctx, nil)), rc.ErrUnreachable)
}

// changeCredentials prints what becomes of an adapter after setuid.
func changeCredentials(link rxe.Link, args []string) error {
	ctx := context.Background()
	a, err := cma.Open(link.Name, nil)
	if err != nil {
		return err
	}
	l, err := a.Listen(cmtest.AnyPort(link.Addr))
	if err != nil {
		return err
	}
	ep, err := a.Dial(ctx, args[0], nil, nil)
	if err = errors.Join(err, syscall.Setuid(os.Getuid())); err != nil {
		return err
	}
	fmt.Println(l.Addr())
	fmt.Println(errorOf(a.Dial(ctx, args[0], nil, nil)))
	fmt.Println(errorOf(l.Next(ctx)))
	return errors.Join(ep.Send(ctx, []byte("still here")), a.Close())
}

func TestAChangeOfCredentialsFailsHandshakesButNotTraffic(t *testing.T) {
	r := newRig(t, nil)
	peer := rxe.Start(t, "setuid", r.address)
	ep, err := r.next().Accept(r.ctx, nil, nil)
	require.NoError(t, err)
	dial := r.startDial(peer.ReadLine(), nil)
	for _, call := range []string{"Dial", "Next"} {
		if said := peer.ReadLine(); !strings.Contains(said, "permission denied: rdma_cm takes commands only from") {
			t.Errorf("%s gave %s", call, said)
		}
	}
	got := make([]byte, 20)
	n, err := ep.Recv(r.ctx, got)
	require.NoError(t, err)
	assert.Equal(t, []byte("still here"), got[:n])
	assert.ErrorIs(t, errorOf(ep.Recv(r.ctx, got)), io.EOF)
	if errorOf(dial()) == nil || peer.Wait() != 0 {
		t.Errorf("the dial succeeded, or the peer failed: %s", peer.Stderr())
	}
}

// dialAsNobody drops root, and only then opens rdma_cm. Each dial runs on a new thread.
func dialAsNobody(link rxe.Link, args []string) error {
	if err := errors.Join(syscall.Setgid(65534), syscall.Setuid(65534)); err != nil {
		return err
	}
	a, err := cma.Open(link.Name, nil)
	if err != nil {
		return err
	}
	for range 2 {
		_, err = cmtest.Go(func() (*rc.Endpoint, error) {
			runtime.LockOSThread()
			return a.Dial(context.Background(), args[0], nil, nil)
		})()
		if err != nil {
			return err
		}
	}
	return a.Close()
}

func TestAnAdapterOpenedAfterSetuidWorks(t *testing.T) {
	r := newRig(t, nil)
	rxe.RequireGuest(t)
	nodes, err := filepath.Glob("/dev/infiniband/*")
	require.NoError(t, err)
	for _, node := range nodes {
		info, err := os.Stat(node)
		require.NoError(t, err)
		require.NoError(t, os.Chmod(node, 0o666))
		defer func() { assert.NoError(t, os.Chmod(node, info.Mode())) }()
	}
	accepted := cmtest.Go(func() (_ int, err error) {
		for range 2 {
			req, err := r.listener.Next(r.ctx)
			if err == nil {
				_, err = req.Accept(r.ctx, nil, nil)
			}
			if err != nil {
				return 0, err
			}
		}
		return 0, nil
	})
	peer := rxe.Start(t, "nobody", r.address)
	require.Zero(t, peer.Wait(), peer.Stderr())
	require.NoError(t, errorOf(accepted()))
}
