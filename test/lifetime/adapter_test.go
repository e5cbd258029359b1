package lifetime

import (
	"errors"
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/rxe"
)

// scope runs the clean-ups of one cycle at its end, and not at the test's.
type scope struct {
	testing.TB
	cleanups []func()
}

func (s *scope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

func scoped(t testing.TB, f func(t testing.TB)) {
	s := &scope{TB: t}
	defer func() {
		for i := len(s.cleanups) - 1; i >= 0; i-- {
			s.cleanups[i]()
		}
	}()
	f(s)
}

func TestAdapterCyclesLeaveTheLinkFreeToDelete(t *testing.T) {
	cmtest.Each(t, func(t *testing.T, m cmtest.Manager) {
		link, deleteDevice := device.Require(t), func() error { return nil }
		if !device.OnModel() {
			extra := rxe.NewLink(t, nil)
			link, deleteDevice = extra.Link, extra.DeleteDevice
		}
		cycles := cmtest.Rounds(4, 12, 1000)
		t.Run("cycles", func(t *testing.T) {
			device.CheckLeaks(t) // while the device, and so its counts, still exist
			for i := 0; i < cycles && !t.Failed(); i++ {
				scoped(t, func(cycle testing.TB) {
					h := m.NewHostOn(cycle, link, link.Addr, patient)
					var woken func()
					if i%2 == 1 {
						woken = keepBusy(t, cycle, h)
					}
					require.NoError(t, h.Close())
					wantEmpty(t, h)
					if woken != nil {
						woken()
					}
				})
			}
		})
		// The kernel blocks this for as long as anything holds the device.
		require.NoError(t, deleteDevice())
		t.Logf("%d cycles, %d of them closed while busy", cycles, cycles/2)
	})
}

// keepBusy leaves one of everything alive on h, with callers blocked on it. The
// function that it returns checks them after the adapter's Close.
func keepBusy(t *testing.T, cycle testing.TB, h *cmtest.Host) (woken func()) {
	ctx := cmtest.Context(cycle)
	side := cmtest.NewSide(t, h)
	dialer, _ := h.Pair(cycle, nil, &rc.Config{PrivatePD: true})
	_, err := dialer.Share(make([]byte, 64), rc.RemoteWrite)
	require.NoError(t, err)
	h.Introduce(cycle, side.Datagrams, side.Datagrams)
	streams, err := h.ListenStream(cmtest.AnyPort(h.Link.Addr), nil)
	require.NoError(t, err)
	conn, err := side.Call(ctx, cmtest.Stream, streams.Addr().String(), nil) // and nobody accepts it
	require.NoError(t, err)

	blocked := map[string]func() (int, error){}
	block := func(name string, f func() error) { blocked[name] = cmtest.Go(func() (int, error) { return 0, f() }) }
	var unanswered []cmtest.Request
	for _, transport := range handshakes {
		block(fmt.Sprint("a dial for ", transport), func() error { return second(side.Call(ctx, transport, h.Address, nil)) })
		req, err := h.Listener.Next(ctx)
		require.NoError(t, err)
		unanswered = append(unanswered, req)
	}
	block("Next", func() error { return second(h.Listener.Next(ctx)) })
	block("RecvFrom", func() error { return second(side.Datagrams.RecvMessage(ctx, nil)) })
	block("Recv", func() error { return peerOrClosed(second(dialer.Recv(ctx, nil))) })
	block("Read", func() error { return peerOrClosed(second(conn.Read(make([]byte, 1)))) })
	return func() {
		for name, wait := range blocked {
			assert.ErrorIs(t, second(wait()), net.ErrClosed, name)
		}
		for _, req := range unanswered {
			assert.ErrorIs(t, second(side.Answer(ctx, req)), net.ErrClosed, "a late answer")
		}
		assert.ErrorIs(t, second(streams.Accept()), net.ErrClosed, "Accept")
	}
}

func second[T any](_ T, err error) error { return err }

// peerOrClosed is for a connection whose peer the same Close may end first, even
// while that is still starting its stream.
func peerOrClosed(err error) error {
	if err == io.EOF || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, rc.ErrPeerLost) {
		return net.ErrClosed
	}
	return err
}

func TestAdapterFreesWhatTheUserLeftOnItsPD(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		device.CheckLeaks(t, device.AllowOpenAtClose())
		h := newHost(t, m)
		region, err := rc.Register(h.PD(), make([]byte, 64))
		require.NoError(t, err)
		grant, err := rc.Share(h.PD(), make([]byte, 64), rc.RemoteRead)
		require.NoError(t, err)
		p, err := rc.Prepare(h.PD(), h.Port(), nil)
		require.NoError(t, err)
		require.NoError(t, h.Close())
		wantEmpty(t, h)
		assert.ErrorIs(t, second(p.Connect(rc.Peer{})), net.ErrClosed, "Connect")
		require.NoError(t, errors.Join(region.Close(), grant.Revoke(), p.Close()))
	})
}

func TestDeviceClosedUnderItsAdapterGivesErrors(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		device.CheckLeaks(t, device.AllowOpenAtClose())
		ctx, far, h := cmtest.Context(t), newEchoHost(t, m), newHost(t, m)
		side := cmtest.NewSide(t, h)
		var reads []func() (int, error)
		var lines []cmtest.Line
		for transport, address := range far.addresses() {
			line, err := side.Call(ctx, transport, address, nil)
			require.NoError(t, err)
			lines = append(lines, line)
			reads = append(reads, cmtest.Go(func() (int, error) { return line.Read(make([]byte, 1)) }))
		}
		require.NoError(t, h.Device().Close())
		for i, line := range lines {
			assert.ErrorIs(t, second(reads[i]()), net.ErrClosed, "a blocked read")
			assert.ErrorIs(t, line.Ping(), net.ErrClosed, "a write")
		}
		assert.ErrorIs(t, second(h.Dial(ctx, far.Address, nil, nil)), net.ErrClosed, "Dial")
		_ = h.Close() // which may tell of what it could not flush
		wantEmpty(t, h)
	})
}

func (h echoHost) addresses() map[cmtest.Transport]string {
	return map[cmtest.Transport]string{cmtest.RC: h.Address, cmtest.UD: h.Address, cmtest.Stream: h.streams}
}
