package rc_test

import (
	"context"
	"errors"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/uverbs"
)

// scattered returns a joined buffer with each of its parts in a Region of its own.
func scattered(t *testing.T, e *rc.Endpoint, parts ...[]byte) rc.Buffer {
	var bufs []rc.Buffer
	for _, p := range parts {
		bufs = append(bufs, register(t, e, p))
	}
	return rc.Join(bufs...)
}

func TestAJoinedBufferGathersAndScatters(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, &rc.Config{UserReceives: true})
	out := [][]byte{noise(1, 3), noise(2, 5000), noise(3, 1), noise(4, 996)}
	whole, shared := slices.Concat(out...), make([]byte, 6000)
	from, remote := scattered(t, a, out...), share(t, b, shared, anyAccess)
	require.Equal(t, len(whole), from.Len())
	assert.Nil(t, from.Bytes())

	require.NoError(t, a.Write(ctx, from, remote, 0))
	wantBytes(t, shared, whole)
	in := [][]byte{make([]byte, 4097), make([]byte, 2), make([]byte, 1901)}
	require.NoError(t, a.Read(ctx, scattered(t, a, in...), remote, 0))
	wantBytes(t, slices.Concat(in...), whole)

	// Slices across the parts' ends, a Join of Joins, and several in one batch.
	require.NoError(t, postAndWait(ctx, a,
		rc.WriteOp(slice(t, from, 2, 5003), remote, 0),
		rc.WriteOp(rc.Join(slice(t, from, 5002, 3), rc.Buffer{}, slice(t, from, 0, 4)), remote, 5003),
		rc.WriteOp(slice(t, from, 3, 0), remote, 0)))
	wantBytes(t, shared[:5010], slices.Concat(whole[2:5005], whole[5002:5005], whole[:4]))
	assert.EqualValues(t, 6000+5010, a.Stats().BytesSent)

	header, body := make([]byte, 16), make([]byte, 8000)
	into := scattered(t, b, header, body)
	require.NoError(t, errors.Join(b.PostRecv(into), a.SendFrom(ctx, from)))
	got, m, err := b.NextRecv(ctx)
	require.NoError(t, err)
	assert.Equal(t, into, got)
	wantBytes(t, slices.Concat(header, body)[:m.Len], whole)
}

func TestAJoinedBufferThatWouldFailIsRefused(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	a, b := h.Pair(t, &rc.Config{MaxParts: 2}, nil)
	remote, four := share(t, b, make([]byte, 64), anyAccess), register(t, a, make([]byte, 4))
	closed, err := a.Register(make([]byte, 4))
	require.NoError(t, errors.Join(err, closed.Close()))

	cmtest.WantError(t, a.Write(ctx, rc.Join(four, four, four), remote, 0), os.ErrInvalid, "3 parts", "MaxParts")
	cmtest.WantError(t, a.Write(ctx, rc.Join(four, closed.Buffer()), remote, 0), net.ErrClosed, "part 2")
	cmtest.WantError(t, postAndWait(ctx, a, rc.FetchAddOp(rc.Join(four, four), remote, 0, 1)), os.ErrInvalid, "Join")
	cmtest.WantError(t, errOf(rc.Prepare(h.PD(), 1, &rc.Config{MaxParts: 1000})), os.ErrInvalid, "MaxParts")
	require.NoError(t, a.Write(ctx, slice(t, rc.Join(four, four, four), 4, 8), remote, 0))
}

func TestARegionIsSharedWithoutBeingPinnedAgain(t *testing.T) {
	ends := map[string]func(*rc.Region, *rc.Grant, *rc.Endpoint) error{
		"revoked":         func(_ *rc.Region, g *rc.Grant, _ *rc.Endpoint) error { return g.Revoke() },
		"region closed":   func(r *rc.Region, _ *rc.Grant, _ *rc.Endpoint) error { return r.Close() },
		"endpoint closed": func(_ *rc.Region, _ *rc.Grant, binder *rc.Endpoint) error { return binder.Close() },
	}
	for name, end := range ends {
		t.Run(name, func(t *testing.T) {
			ctx, h := oneHost(t)
			a, b := h.Pair(t, nil, nil)
			_, binder := h.Pair(t, nil, nil)
			memory, buf := noise(5, 1<<20), register(t, a, make([]byte, 1000))
			region, err := rc.Register(h.PD(), memory)
			require.NoError(t, err)
			defer func() { assert.NoError(t, region.Close()) }()
			pinned := h.Device().Stats().PinnedBytes
			grant, err := binder.ShareRegion(ctx, region, anyAccess)
			require.NoError(t, err)
			assert.Equal(t, pinned, h.Device().Stats().PinnedBytes)

			require.NoError(t, a.Read(ctx, buf, grant.Remote(), len(memory)-1000))
			require.NoError(t, a.Write(ctx, buf, grant.Remote(), 8))
			wantBytes(t, memory[8:1008], memory[len(memory)-1000:])
			require.NoError(t, errOf(a.FetchAdd(ctx, grant.Remote(), 0, 1)))
			require.NoError(t, b.SendFrom(ctx, slice(t, region.Buffer(), 0, 4000)))
			wantMessage(t, ctx, a, memory[:4000])

			require.NoError(t, end(region, grant, binder))
			assert.ErrorIs(t, a.Read(ctx, buf, grant.Remote(), 0), uverbs.StatusRemoteAccess)
			assert.NoError(t, grant.Revoke())
		})
	}
}

func TestASharedRegionOpensOnlyWhatWasAskedFor(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, nil)
	memory := make([]byte, 4096)
	region, err := b.Register(memory)
	require.NoError(t, err)
	closed, err := b.Register(memory)
	require.NoError(t, errors.Join(err, closed.Close()))
	assert.ErrorIs(t, errOf(b.ShareRegion(ctx, closed, rc.RemoteRead)), net.ErrClosed)
	assert.ErrorIs(t, errOf(b.ShareRegion(ctx, nil, rc.RemoteRead)), os.ErrInvalid)
	assert.ErrorIs(t, errOf(b.ShareRegion(ctx, region, 0)), os.ErrInvalid)

	grant, err := b.ShareRegion(ctx, region, rc.RemoteRead)
	require.NoError(t, err)
	remote := forge(t, grant.Remote().Addr(), grant.Remote().Key(), len(memory))
	assert.ErrorIs(t, a.Write(ctx, register(t, a, []byte{1}), remote, 0), uverbs.StatusRemoteAccess)
	assert.Zero(t, memory[0])
}

func TestAGrantServesThisSidesOperationsToo(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, nil)
	source, err := a.Share(noise(6, 5000), rc.RemoteRead)
	require.NoError(t, err)
	target, err := b.Share(make([]byte, 5000), anyAccess)
	require.NoError(t, err)
	require.NoError(t, a.Write(ctx, slice(t, source.Buffer(), 0, 2500), target.Remote(), 0))
	require.NoError(t, b.Read(ctx, slice(t, target.Buffer(), 2500, 2500), source.Remote(), 2500))
	wantBytes(t, target.Buffer().Bytes(), noise(6, 5000))
	assert.ErrorIs(t, a.Read(ctx, source.Buffer(), target.Remote(), 0), os.ErrPermission)
	require.NoError(t, source.Revoke())
	assert.ErrorIs(t, a.SendFrom(ctx, source.Buffer()), net.ErrClosed)
}

// The model takes a memfd for a dma-buf. This process never maps it.
func TestADMABufIsARegionOrAGrantThatTheCPUNeverTouches(t *testing.T) {
	aloneAndInAGroup(t, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		const offset, size = 4096 + 16, 10_000
		content := noise(7, size)
		open := func(content []byte) *os.File {
			fd, err := unix.MemfdCreate("dma-buf", 0)
			require.NoError(t, err)
			f := os.NewFile(uintptr(fd), "dma-buf")
			t.Cleanup(func() { assert.NoError(t, f.Close()) })
			require.NoError(t, errOf(f.WriteAt(content, offset)))
			return f
		}
		from, to := open(content), open(make([]byte, size))
		region, regionErr := rc.RegisterDMABuf(a.PD(), int(from.Fd()), offset, size)
		grant, grantErr := rc.ShareDMABuf(b.PD(), int(to.Fd()), offset, size, anyAccess)
		if !device.OnModel() {
			assert.ErrorIs(t, regionErr, errors.ErrUnsupported)
			assert.ErrorIs(t, grantErr, errors.ErrUnsupported)
			return
		}
		require.NoError(t, errors.Join(regionErr, grantErr))
		defer func() { assert.NoError(t, errors.Join(region.Close(), grant.Revoke())) }()
		buf := region.Buffer()
		assert.Nil(t, buf.Bytes())
		cmtest.WantError(t, errOf(a.ShareRegion(ctx, region, rc.RemoteRead)), os.ErrInvalid, "ShareDMABuf")

		// The first is short enough to be sent inline, if it were in main memory.
		require.NoError(t, postAndWait(ctx, a,
			rc.WriteOp(slice(t, buf, 0, 8), grant.Remote(), 0), rc.WriteOp(slice(t, buf, 8, size-8), grant.Remote(), 8),
			rc.ReadOp(slice(t, buf, 0, 100), grant.Remote(), 500)))
		got := make([]byte, size)
		require.NoError(t, errOf(to.ReadAt(got, offset)))
		wantBytes(t, got, content)
		require.NoError(t, errOf(from.ReadAt(got[:100], offset)))
		wantBytes(t, got[:100], content[500:600])
	})
}

func TestARegionIsSharedBehindAMessageThatIsResent(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, &rc.Config{UserReceives: true})
	region, got := must(a.Register([]byte("shared"))), make([]byte, 6)
	require.NoError(t, a.Send(ctx, nil))
	shared := cmtest.Go(func() (*rc.Grant, error) { return a.ShareRegion(ctx, region, rc.RemoteRead) })
	time.Sleep(200 * time.Millisecond) // the message is refused and resent every 0.64 ms
	require.NoError(t, b.PostRecv(rc.Buffer{}))
	grant, err := shared()
	require.NoError(t, err)
	require.NoError(t, b.Read(ctx, register(t, b, got), grant.Remote(), 0))
	assert.Equal(t, "shared", string(got))
}

func TestClosingARegionStopsAShareThatWaitsAndLeavesTheConnectionUp(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	a, b := h.Pair(t, &rc.Config{SendDepth: 1}, &rc.Config{RecvDepth: 1})
	region, resume := must(a.Register(make([]byte, 8))), holdUp(t, ctx, a, b)
	shared := start(func() error { return errOf(a.ShareRegion(ctx, region, rc.RemoteRead)) })
	cmtest.Eventually(t, "ShareRegion waits for room", func() bool { return a.Sleepers() == 1 })
	require.NoError(t, region.Close())
	resume()
	cmtest.WantError(t, shared(), net.ErrClosed, "Region")
	wantAlive(t, ctx, a, b)
}

// The device must never see the keys of a window or an MR that are free again.
func TestClosingARegionTakesBackABindThatIsHeldUp(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := h.Pair(t, &rc.Config{Linger: 10 * time.Millisecond}, &rc.Config{RecvDepth: 1})
	region := must(a.Register(make([]byte, 8)))
	holdUp(t, ctx, a, b)
	before := a.PostedOps()
	shared := start(func() error { return errOf(a.ShareRegion(ctx, region, rc.RemoteRead)) })
	cmtest.Eventually(t, "the bind is posted", func() bool { return a.PostedOps() > before })
	require.NoError(t, region.Close())
	require.ErrorIs(t, a.Err(), rc.ErrAborted)
	cmtest.WantError(t, shared(), net.ErrClosed, "Region")
}

func TestARegionThatClosesWhileItIsSharedBreaksNoConnection(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, nil)
	for range cmtest.Rounds(20, 200, 2000) {
		region := must(a.Register(make([]byte, 8)))
		shared := start(func() (err error) {
			for err == nil {
				_, err = a.ShareRegion(ctx, region, rc.RemoteRead)
			}
			return err
		})
		wantAlive(t, ctx, a, b)
		require.NoError(t, region.Close())
		require.ErrorIs(t, shared(), net.ErrClosed)
		require.Zero(t, h.Device().Stats().MWs)
	}
	wantAlive(t, ctx, a, b)
}
