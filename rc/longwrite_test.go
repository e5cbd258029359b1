package rc_test

import (
	"context"
	"errors"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/uverbs"
)

// longWrite takes seven requests on soft-RoCE with an MTU of 256, of which the last is inline.
const longWrite = 6*16*256 + 1

func shortQueue() *rc.Config { return &rc.Config{SendDepth: 2, MTU: 256, MaxParts: 2} }

func TestALongWriteIsOneOperation(t *testing.T) {
	ctx, h := oneHost(t)
	member := shortQueue()
	member.Group = newGroup(t, h, nil)
	for name, cfg := range map[string]*rc.Config{"alone": shortQueue(), "member": member} {
		t.Run(name, func(t *testing.T) {
			a, b := h.Pair(t, cfg, nil)
			theirs := make([]byte, longWrite+1)
			remote := share(t, b, theirs, anyAccess)
			first, second := noise(1, longWrite), noise(2, longWrite)
			joined := rc.Join(register(t, a, first[:5000]), register(t, a, first[5000:]))
			require.NoError(t, a.Write(ctx, joined, remote, 1))
			wantBytes(t, theirs, append([]byte{0}, first...))

			buf := register(t, a, second)
			require.NoError(t, a.Write(ctx, buf, remote, 1))
			wantBytes(t, theirs, append([]byte{0}, second...))
			assert.EqualValues(t, 2, a.Stats().Writes)
			assert.EqualValues(t, 2*longWrite, a.Stats().BytesSent)
			wantNoAllocs(t, "Write", func() error { return a.Write(ctx, buf, remote, 1) })

			require.ErrorIs(t, a.Write(ctx, buf, remote, 2), rc.ErrRange)
			require.ErrorIs(t, a.Write(cancelled(), buf, remote, 0), context.Canceled)
			wantBytes(t, theirs, append([]byte{0}, second...))
			err := a.Write(ctx, buf, forge(t, remote.Addr(), remote.Key()^1, longWrite), 0)
			cmtest.WantError(t, err, uverbs.StatusRemoteAccess, "write of 24577 bytes")
		})
	}
}

func TestALongWriteThatWaitsForRoom(t *testing.T) {
	device.OnlyRXE(t, "other devices take it as one request")
	ctx, h := oneHost(t)
	data := noise(1, longWrite)
	// begin returns when the first part is posted, behind a send that the peer has no receive for.
	begin := func(t *testing.T, writing context.Context) (a, b *rc.Endpoint, remote rc.Remote, written func() error) {
		a, b = h.Pair(t, shortQueue(), userReceives)
		remote, buf := share(t, b, make([]byte, longWrite), anyAccess), register(t, a, data)
		stall(t, ctx, a)
		posted := a.PostedOps()
		written = start(func() error { return a.Write(writing, buf, remote, 0) })
		awaitPosted(t, a, posted+1)
		return a, b, remote, written
	}
	t.Run("is not overtaken", func(t *testing.T) {
		a, b, remote, written := begin(t, ctx)
		got := register(t, a, make([]byte, longWrite))
		read := start(func() error { return a.Read(ctx, got, remote, 0) })
		require.NoError(t, b.PostRecv(rc.Buffer{}))
		require.NoError(t, errors.Join(written(), read()))
		wantBytes(t, got.Bytes(), data)
	})
	t.Run("breaks the connection if it is cancelled", func(t *testing.T) {
		writing, cancel := context.WithCancel(ctx)
		a, _, _, written := begin(t, writing)
		cancel()
		err := written()
		require.ErrorIs(t, err, rc.ErrAborted)
		require.ErrorIs(t, err, context.Canceled)
		require.ErrorIs(t, a.Err(), rc.ErrAborted)
	})
	t.Run("lets Close deliver what was sent before", func(t *testing.T) {
		a, b, _, written := begin(t, ctx)
		closed := start(a.Close)
		cmtest.Eventually(t, "Close has begun", func() bool { return errors.Is(errOf(a.TrySend(nil)), net.ErrClosed) })
		require.NoError(t, b.PostRecv(rc.Buffer{}))
		require.ErrorIs(t, written(), net.ErrClosed)
		require.NoError(t, closed())
		require.ErrorIs(t, a.Err(), net.ErrClosed)
	})
}
