package lifetime

import (
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/ud"
)

func loggedHost(t *testing.T, m cmtest.Manager) (*cmtest.Host, *cmtest.Logbook) {
	book, link := new(cmtest.Logbook), device.Require(t)
	return m.NewHostOn(t, link, link.Addr, cmtest.Options{Logger: book.Logger()}), book
}

func TestTrafficIsCountedAndOutlivesItsEndpoints(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		ctx, h := cmtest.Context(t), newHost(t, m)
		a, b := h.Pair(t, nil, nil)
		assert.Zero(t, a.Stats(), "before any call")
		region, err := a.Register(make([]byte, 1000))
		require.NoError(t, err)
		grant, err := b.Share(make([]byte, 1000), rc.RemoteRead|rc.RemoteWrite|rc.RemoteAtomic)
		require.NoError(t, err)
		buf, remote := region.Buffer(), grant.Remote()
		require.NoError(t, errors.Join(
			a.Send(ctx, []byte("one")), a.SendImm(ctx, []byte("second"), 1), a.Write(ctx, buf, remote, 0), a.WriteImm(ctx, buf, remote, 0, 1),
			a.Read(ctx, buf, remote, 0), second(a.FetchAdd(ctx, remote, 0, 1)), second(a.CompareSwap(ctx, remote, 0, 1, 2))))
		require.Error(t, a.Send(ctx, make([]byte, 1<<20)))
		require.Error(t, a.Read(ctx, buf, remote, 1))
		require.Error(t, second(b.Recv(ctx, make([]byte, 1))))
		for range 3 {
			require.NoError(t, second(b.Recv(ctx, make([]byte, 10))))
		}
		assert.Equal(t, rc.Stats{
			BytesSent: 2009, BytesReceived: 1000, MessagesSent: 3, Sends: 2, Writes: 2, Reads: 1, Atomics: 2, Errors: rc.ErrorCounts{Refused: 2},
		}, a.Stats())
		assert.Equal(t, rc.Stats{BytesReceived: 1009, MessagesReceived: 3, Errors: rc.ErrorCounts{Refused: 1}}, b.Stats())

		const size = 200_000 // enough for frames that only return credits
		writer, reader := h.StreamPair(t, nil)
		written := cmtest.Go(func() (int, error) { return writer.Write(make([]byte, size)) })
		require.NoError(t, errors.Join(second(io.ReadFull(reader, make([]byte, size))), second(written()), writer.Close()))
		sent := writer.(*rc.Conn).Stats()
		frames := sent.MessagesSent
		assert.Equal(t, rc.Stats{BytesSent: size, MessagesSent: frames, Writes: frames}, sent)
		assert.Equal(t, rc.Stats{BytesReceived: size, MessagesReceived: frames}, reader.(*rc.Conn).Stats())

		u := cmtest.NewSide(t, h).Datagrams
		require.NoError(t, errors.Join(u.SendTo(ctx, []byte("abc"), u.LocalAddr()), second(u.RecvMessage(ctx, make([]byte, 10)))))
		require.Error(t, u.SendTo(ctx, make([]byte, 5000), u.LocalAddr()))
		require.Error(t, u.SendTo(ctx, nil, ud.Addr{}))
		want := manager.Stats{
			Connections: 4,
			RC: rc.Stats{
				BytesSent: 2009 + size, BytesReceived: 2009 + size, MessagesSent: 3 + frames, MessagesReceived: 3 + frames,
				Sends: 2, Writes: 2 + frames, Reads: 1, Atomics: 2, Errors: rc.ErrorCounts{Refused: 3},
			},
			UD: ud.Stats{Peers: 1, MessagesSent: 1, MessagesReceived: 1, BytesSent: 3, BytesReceived: 3, TooLarge: 1, SendsFailed: 1},
		}
		assert.Equal(t, want.UD, u.Stats())
		for range 2 {
			got := h.Stats()
			want.Handshakes, want.Objects = got.Handshakes, got.Objects
			assert.Equal(t, want, got)
			assert.Equal(t, want, throughJSON(t, got))
			require.NoError(t, h.Close())
			want.UD.Peers = 0
		}
	})
}

func throughJSON[T any](t *testing.T, value T) (again T) {
	text, err := json.Marshal(value)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &again))
	return again
}

func TestConnectionsAreListedUntilTheyAreClosed(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		h, book := loggedHost(t, m)
		assert.Empty(t, h.Connections())
		a, b := h.Pair(t, nil, nil)
		require.Len(t, h.Connections(), 2)
		require.NoError(t, errors.Join(a.Send(cmtest.Context(t), []byte("bye")), a.Close()))
		cmtest.Eventually(t, "the peer's close shows", func() bool { return h.Connections()[0].State == manager.StateDisconnected })
		h.StreamPair(t, nil)
		list, link := h.Connections(), device.Require(t)
		require.Len(t, list, 3)
		assert.Equal(t, manager.Connection{
			Local: b.LocalAddr().String(), Remote: b.RemoteAddr().String(), Age: list[0].Age, State: manager.StateDisconnected,
			Device: link.Name, Port: 1, GIDIndex: b.Info().Path.GIDIndex, RemoteGID: link.Addr, MTU: b.Info().MTU,
			QPN: b.Info().QPN, RemoteQPN: a.Info().QPN, Stats: rc.Stats{BytesReceived: 3, MessagesReceived: 1},
		}, list[0])
		assert.Greater(t, list[0].Age, list[1].Age)
		assert.Equal(t, manager.StateOpen, list[2].State)
		assert.Equal(t, list, throughJSON(t, list))
		require.NoError(t, h.Close())
		assert.Empty(t, h.Connections())
		assert.Empty(t, book.AtLeast(slog.LevelInfo))
		assert.Zero(t, h.Stats().ConnectionsFailed)
	})
}

func TestAFailedConnectionIsLoggedAndCountedOnce(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		for name, c := range map[string]struct {
			cause func(a, b *rc.Endpoint) error
			want  rc.ErrorCounts
			text  string
		}{
			"abort": {func(a, _ *rc.Endpoint) error {
				a.Abort(errors.New("on purpose"))
				return nil
			}, rc.ErrorCounts{Aborted: 1}, "on purpose"},
			"too large": {func(a, _ *rc.Endpoint) error {
				_ = a.Send(cmtest.Context(t), make([]byte, 4096))
				return nil
			}, rc.ErrorCounts{TooLarge: 1}, "too large"},
			"access": {func(a, b *rc.Endpoint) error {
				grant, err := b.Share(make([]byte, 8), rc.RemoteAtomic)
				if err == nil {
					remote := grant.Remote()
					err = grant.Revoke()
					_, _ = a.FetchAdd(cmtest.Context(t), remote, 0, 1)
				}
				return err
			}, rc.ErrorCounts{RemoteAccess: 1}, "refused its key"},
			"undelivered": {func(a, _ *rc.Endpoint) error {
				defer a.Close()
				return errors.Join(a.Send(cmtest.Context(t), nil), a.Send(cmtest.Context(t), nil))
			}, rc.ErrorCounts{Other: 1}, "not acknowledged"},
		} {
			t.Run(name, func(t *testing.T) {
				h, book := loggedHost(t, m)
				a, b := h.Pair(t, &rc.Config{Linger: -1}, &rc.Config{MaxMessage: 16, RecvDepth: 1})
				require.NoError(t, c.cause(a, b))
				ours := func() (lines []cmtest.LogEntry) {
					return slices.DeleteFunc(book.AtLeast(slog.LevelInfo), func(e cmtest.LogEntry) bool { return e.Remote != a.RemoteAddr().String() })
				}
				cmtest.Eventually(t, "the failure is logged with no call", func() bool { return len(ours()) > 0 })
				assert.Equal(t, c.want, a.Stats().Errors)
				for _, listed := range h.Connections() {
					if listed.QPN == a.Info().QPN {
						assert.Equal(t, manager.StateFailed, listed.State)
						assert.Contains(t, listed.Err, c.text)
					}
				}
				_ = h.Close() // it may report the failure
				require.Len(t, ours(), 1)
				assert.Equal(t, "connection failed", ours()[0].Msg)
				assert.Contains(t, ours()[0].Err, c.text)
				assert.Len(t, book.AtLeast(slog.LevelInfo), int(h.Stats().ConnectionsFailed))
			})
		}
	})
}

// cma tells an endpoint of a crash as of a close, but a stream knows it by the missing FIN.
func TestAKilledPeersStreamIsLoggedAndCountedOnce(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		book, link, agent := new(cmtest.Logbook), device.Require(t), m.StartAgent(t)
		h := m.NewHostOn(t, link, link.Addr, cmtest.Options{Logger: book.Logger(), KeepAlive: 2 * time.Second})
		c, err := h.DialStream(cmtest.Context(t), agent.Address(cmtest.Stream), nil)
		require.NoError(t, err)
		require.NoError(t, cmtest.Line{ReadWriteCloser: c}.Ping())
		agent.Kill()
		cmtest.Eventually(t, "the failure is logged with no call", func() bool { return len(book.AtLeast(slog.LevelInfo)) > 0 })
		_ = h.Close() // it may report the failure
		lines := book.AtLeast(slog.LevelInfo)
		require.Len(t, lines, 1)
		assert.Equal(t, []string{"connection failed", c.RemoteAddr().String()}, []string{lines[0].Msg, lines[0].Remote})
		assert.EqualValues(t, 1, h.Stats().ConnectionsFailed)
		assert.Equal(t, rc.ErrorCounts{PeerLost: 1}, h.Stats().RC.Errors)
	})
}

func TestAStreamThatDoesNotStartIsLoggedOnce(t *testing.T) {
	cmtest.EachOnce(t, func(t *testing.T, m cmtest.Manager) {
		h, book := loggedHost(t, m)
		l, err := h.ListenStream(cmtest.AnyPort(device.Require(t).Addr), nil)
		require.NoError(t, err)
		ep, err := newHost(t, m).Dial(cmtest.Context(t), l.Addr().String(), nil, nil)
		require.NoError(t, err)
		_ = ep.Send(cmtest.Context(t), []byte("no hello")) // the listener may end the connection first
		cmtest.Eventually(t, "it is counted", func() bool { return h.Stats().ConnectionsFailed == 1 })
		require.NoError(t, h.Close())
		assert.Len(t, book.AtLeast(slog.LevelInfo), 1)
		assert.Equal(t, rc.ErrorCounts{Framing: 1}, h.Stats().RC.Errors)
	})
}

func TestAHealthCheckIsNoFailure(t *testing.T) {
	device.Logic(t)
	h, book := loggedHost(t, cmtest.SCM)
	for i, linger := range []int{-1, 0} { // with a FIN, and with a reset
		c, err := net.Dial("tcp", h.Address)
		require.NoError(t, err)
		require.NoError(t, errors.Join(c.(*net.TCPConn).SetLinger(linger), c.Close()))
		cmtest.Eventually(t, "its record is reaped", func() bool { return h.Stats().Handshakes.Reaped == uint64(i+1) })
	}
	assert.Zero(t, h.Stats().Handshakes.HandshakesFailed)
	assert.Empty(t, book.AtLeast(slog.LevelInfo))
}
