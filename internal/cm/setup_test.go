package cm_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"runtime/pprof"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/scm"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
)

func TestMain(m *testing.M) {
	device.Main(m, device.Model(model.Config{Devices: []model.LinkLayer{model.RoCE, model.InfiniBand, model.InfiniBand}}))
}

func errOf[T any](_ T, err error) error { return err }

// hold makes each such command sleep in the kernel until release, or the test's end.
func hold(t *testing.T, command model.CommandName) (release func()) {
	require.NoError(t, model.Hold(command))
	release = sync.OnceFunc(func() { assert.NoError(t, model.Release(command)) })
	t.Cleanup(release)
	return release
}

// cancelInKernel cancels call while it is in command, and has it return before that does.
func cancelInKernel(t *testing.T, command model.CommandName, call func(context.Context) error) {
	t.Helper()
	defer hold(t, command)()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	result := make(chan error, 1)
	go func() { result <- call(ctx) }()
	require.NoError(t, model.AwaitHeld(command, 1, cmtest.Patience))
	cancel()
	select {
	case err := <-result:
		assert.ErrorIs(t, err, context.Canceled)
	case <-time.After(10 * time.Second):
		t.Errorf("the call waits for %s", command)
	}
}

func TestNoCallWaitsForTheKernelOnceItsContextHasEnded(t *testing.T) {
	device.OnlyModel(t, "it holds commands")
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		h, ctx := m.NewHost(t), cmtest.Context(t)
		u, err := h.NewUD(nil)
		require.NoError(t, err)
		h.Introduce(t, u, u) // so that a transport has made what it keeps
		before := h.Stats().Objects
		prepare := func() *rc.Prepared {
			p, err := rc.Prepare(h.PD(), h.Port(), nil)
			require.NoError(t, err)
			return p
		}
		answer := func(command model.CommandName, dial func() error, accept func(context.Context, cmtest.Request) error) {
			t.Helper()
			dialed := cmtest.Go(func() (int, error) { return 0, dial() })
			req, err := h.Listener.Next(ctx)
			require.NoError(t, err)
			cancelInKernel(t, command, func(ctx context.Context) error { return accept(ctx, req) })
			assert.ErrorAs(t, errOf(dialed()), new(*cr.RejectError))
		}
		dial := func() error { return errOf(h.Dial(ctx, h.Address, nil, nil)) }

		for _, command := range []model.CommandName{"CREATE_CQ", "CREATE_QP", "MODIFY_QP"} {
			cancelInKernel(t, command, func(ctx context.Context) error { return errOf(h.Dial(ctx, h.Address, nil, nil)) })
			cancelInKernel(t, command, func(ctx context.Context) error { return errOf(h.DialStream(ctx, h.Address, nil)) })
		}
		answer("CREATE_QP", dial, func(ctx context.Context, req cmtest.Request) error { return errOf(req.Accept(ctx, nil, nil)) })
		p := prepare()
		answer("MODIFY_QP", dial, func(ctx context.Context, req cmtest.Request) error { return errOf(req.AcceptPrepared(ctx, p, nil)) })
		answer("CREATE_AH", func() error { return errOf(h.DialUD(ctx, u, h.Address, nil)) },
			func(ctx context.Context, req cmtest.Request) error { return errOf(req.AcceptUD(ctx, u, nil)) })

		// These fail at once, and then have an endpoint to free.
		require.NoError(t, h.Listener.Close())
		for _, data := range [][]byte{nil, make([]byte, 1000)} {
			p := prepare()
			cancelInKernel(t, "DESTROY_QP", func(ctx context.Context) error {
				assert.Error(t, errOf(h.DialPrepared(ctx, p, h.Address, data)))
				return ctx.Err()
			})
		}
		cmtest.Eventually(t, "all that was abandoned is freed", func() bool {
			now := h.Stats().Objects
			return now.QPs == before.QPs && now.AHs <= before.AHs
		})
	})
}

func TestAnAcceptWhosePeerLeavesHasFreedItsQPWhenItReturns(t *testing.T) {
	device.OnlyModel(t, "it holds commands")
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		h, dialer, ctx := m.NewHost(t), m.NewHost(t), cmtest.Context(t)
		before := h.Stats().Objects.QPs
		dialing, leave := context.WithCancel(ctx)
		dialed := cmtest.Go(func() (*rc.Endpoint, error) { return dialer.Dial(dialing, h.Address, nil, nil) })
		req, err := h.Listener.Next(ctx)
		require.NoError(t, err)
		p, err := rc.Prepare(h.PD(), h.Port(), nil)
		require.NoError(t, err)

		release := hold(t, "MODIFY_QP")
		left := make(chan int, 1)
		go func() {
			assert.ErrorContains(t, errOf(req.AcceptPrepared(ctx, p, nil)), "peer left")
			left <- h.Stats().Objects.QPs
		}()
		require.NoError(t, model.AwaitHeld("MODIFY_QP", 1, cmtest.Patience))
		leave()
		require.ErrorIs(t, errOf(dialed()), context.Canceled)
		cmtest.Eventually(t, "the request has ended", func() bool { return len(h.Stats().Handshakes.Records) == 0 })
		release()
		assert.Equal(t, before, <-left)
	})
}

func TestOpenForDoesNotWaitForTheKernel(t *testing.T) {
	link := device.OnlyModel(t, "it holds commands")
	device.CheckLeaks(t)
	cancelInKernel(t, "ALLOC_PD", func(ctx context.Context) error { return errOf(scm.OpenFor(ctx, cmtest.AnyPort(link.Addr), nil)) })
}

func TestDialsThatSleepInTheKernelHoldFewThreads(t *testing.T) {
	device.OnlyModel(t, "it holds commands")
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		h, threads := m.NewHost(t), pprof.Lookup("threadcreate")
		before := threads.Count()
		defer hold(t, "CREATE_QP")()
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		var all sync.WaitGroup
		for range 1000 {
			all.Go(func() { assert.ErrorIs(t, errOf(h.Dial(ctx, h.Address, nil, nil)), context.DeadlineExceeded) })
		}
		all.Wait()
		assert.LessOrEqual(t, threads.Count()-before, verbs.MaxWorkers)
	})
}

func TestAGoodStreamStartsBesideHundredsOfStalledOnes(t *testing.T) {
	device.Logic(t)
	link := device.Require(t)
	device.CheckLeaks(t)
	h := cmtest.SCM.NewHostOn(t, link, link.Addr, cmtest.Options{HandshakeTimeout: time.Hour})
	small := &rc.StreamConfig{ReadBuffer: 4096, WriteBuffer: 4096}
	l, err := h.ListenStream(cmtest.AnyPort(link.Addr), small)
	require.NoError(t, err)
	request, err := dcm.EncodeFrame(dcm.OpRequest, dcm.Message{Type: dcm.RC, QPN: 0xfffffe, GID: link.Addr.As16(), MTU: 1024}, netip.AddrPort{}, dcm.Version)
	require.NoError(t, err)
	var stalled [520]net.Conn
	for i := range stalled {
		stalled[i], err = net.Dial("tcp", l.Addr().String())
		require.NoError(t, err)
		defer stalled[i].Close()
	}
	for _, conn := range stalled {
		require.NoError(t, errOf(conn.Write(request)))
	}
	require.NoError(t, errOf(h.DialStream(cmtest.Context(t), l.Addr().String(), small)))
	require.NoError(t, errOf(l.Accept()))
	assert.NotZero(t, h.Stats().Handshakes.Records[cr.StateAcceptingData], "older requests that the good one has overtaken")
}

func TestASilentServerMayBeOfAnotherProtocol(t *testing.T) {
	device.Logic(t)
	link := device.Require(t)
	device.CheckLeaks(t)
	l, err := net.Listen("tcp", cmtest.AnyPort(link.Addr))
	require.NoError(t, err)
	defer l.Close() // its backlog takes the connection, as an HTTP server that waits for a line does
	h := cmtest.SCM.NewHostOn(t, link, link.Addr, cmtest.Options{HandshakeTimeout: time.Second})
	err = errOf(h.Dial(t.Context(), l.Addr().String(), nil, nil))
	assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
	assert.ErrorContains(t, err, "does not speak RDMA")
}

func TestTheGIDTableIsReadOnceForAManagementAddress(t *testing.T) {
	device.OnlyModel(t, "it fails commands")
	device.CheckLeaks(t)
	h := cmtest.SCM.NewHost(t)
	picker, want := &route.Picker{Device: h.Device(), Port: h.Port()}, route.Want{Local: netip.MustParseAddr("198.51.100.7")}
	synctest.Test(t, func(t *testing.T) {
		first, err := picker.Pick(want)
		require.NoError(t, err)
		require.NoError(t, model.FailCommand("QUERY_PORT", 1, sys.EIO))
		defer func() { assert.NoError(t, model.Reset()) }()
		again, err := picker.Pick(want)
		require.NoError(t, err)
		assert.Equal(t, first.Index, again.Index)

		verbs.DeviceOf(h.Device()).CountPortEvent()
		assert.ErrorIs(t, errOf(picker.Pick(want)), sys.EIO, "a port event has the port read again")
	})
}

func TestTheLIDIsThatOfNow(t *testing.T) {
	device.OnlyModel(t, "it needs InfiniBand")
	device.CheckLeaks(t)
	devices, err := model.Devices()
	require.NoError(t, err)
	link := device.Link{Name: devices[1].Name, Addr: devices[1].Ports[0].Addr}
	require.NoError(t, model.SetLID(link.Name, 1, 0)) // the port waits for its subnet manager
	h := cmtest.SCM.NewHostOn(t, link, link.Addr, cmtest.Options{})
	for _, lid := range []uint16{40, 41} {
		events := verbs.DeviceOf(h.Device()).PortEvents()
		require.NoError(t, model.SetLID(link.Name, 1, lid))
		cmtest.Eventually(t, "the event is in", func() bool { return verbs.DeviceOf(h.Device()).PortEvents() > events })
		dialer, accepted := h.Pair(t, nil, nil)
		assert.Equal(t, lid, dialer.Info().Path.LID)
		assert.Equal(t, lid, accepted.Info().Path.LID)
		require.NoError(t, errors.Join(dialer.Close(), accepted.Close()))
	}
}
