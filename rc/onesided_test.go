package rc_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/rc"
	"github.com/purerdma/purerdma/test/fixture/cmtest"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/uverbs"
)

func TestWriteAndReadTouchOnlyTheirRange(t *testing.T) {
	eachPair(t, nil, nil, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		const size = 100_000
		theirs, want := noise(0, size), noise(0, size)
		handle, err := share(t, b, theirs, anyAccess).MarshalBinary()
		require.NoError(t, err)
		var remote rc.Remote
		require.NoError(t, remote.UnmarshalBinary(handle))
		ours := register(t, a, make([]byte, size+2))
		for i, at := range []struct{ offset, length int }{
			{0, size}, {0, 0}, {size, 0}, {size - 1, 1}, {3, 256}, {5, 257}, {4090, 1025}, {777, 65536},
		} {
			buf, data := slice(t, ours, 1, at.length), noise(i+1, at.length)
			copy(buf.Bytes(), data)
			copy(want[at.offset:], data)
			require.NoError(t, a.Write(ctx, buf, remote, at.offset))
			wantBytes(t, theirs, want)

			clear(ours.Bytes())
			part, err := remote.Slice(at.offset, at.length)
			require.NoError(t, err)
			require.NoError(t, a.Read(ctx, buf, part, 0))
			wantBytes(t, ours.Bytes(), slices.Concat([]byte{0}, data, make([]byte, size+1-at.length)))
		}
		wantAlive(t, ctx, a, b) // and the peer's Recv has seen none of it
	})
}

func TestWriteImmTellsThePeerOnceTheBytesAreThere(t *testing.T) {
	eachPair(t, nil, nil, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		theirs := make([]byte, 20_000)
		remote := share(t, b, theirs, rc.RemoteWrite)
		for _, size := range []int{10_000, 0, 5} {
			buf := slice(t, register(t, a, noise(size, size+1)), 0, size)
			written := start(func() error { return a.WriteImm(ctx, buf, remote, 100, 0xfeed0000+uint32(size)) })
			m, err := b.RecvMessage(ctx, nil)
			require.NoError(t, err)
			require.Equal(t, rc.Message{IsWrite: true, Written: size, HasImm: true, Imm: 0xfeed0000 + uint32(size)}, m)
			wantBytes(t, theirs[100:100+size], buf.Bytes())
			require.NoError(t, written())
		}
	})
}

func TestAtomicsReturnTheOldValueAndChangeOnlyTheirNumber(t *testing.T) {
	eachPair(t, nil, nil, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		theirs := make([]byte, 24)
		remote := share(t, b, theirs, rc.RemoteAtomic)
		step := func(wantOld, wantNew uint64) func(uint64, error) {
			return func(old uint64, err error) {
				t.Helper()
				require.NoError(t, err)
				require.Equal(t, wantOld, old)
				wantBytes(t, theirs, slices.Concat(make([]byte, 8), binary.NativeEndian.AppendUint64(nil, wantNew), make([]byte, 8)))
			}
		}
		const big = 0x0102030405060708
		step(0, big)(a.FetchAdd(ctx, remote, 8, big))
		step(big, big-1)(a.FetchAdd(ctx, remote, 8, math.MaxUint64))
		step(big-1, big-1)(a.CompareSwap(ctx, remote, 8, big, 7))
		step(big-1, 7)(a.CompareSwap(ctx, remote, 8, big-1, 7))
	})
}

// More callers than the endpoint has cells for results, and than its queue holds.
func TestFetchAddFromManyGoroutinesHandsOutEachNumberOnce(t *testing.T) {
	device.Logic(t)
	const callers, each = 100, 3
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		for _, cfg := range []*rc.Config{{SendDepth: 127}, {SendDepth: 2, ReadDepth: 1}} {
			a, b := h.Pair(t, cfg, nil)
			remote := share(t, b, make([]byte, 8), rc.RemoteAtomic)
			seen := make([]atomic.Bool, callers*each)
			require.NoError(t, together(callers, func(int) error {
				for range each {
					if old, err := a.FetchAdd(ctx, remote, 0, 1); err != nil {
						return err
					} else if old >= callers*each || seen[old].Swap(true) {
						return fmt.Errorf("got %d, which is taken or too large", old)
					}
				}
				return nil
			}))
		}
	})
}

func TestReadsAndWritesFromManyGoroutinesShareASmallQueue(t *testing.T) {
	device.Logic(t)
	const callers, size = 12, 3000
	eachPair(t, &rc.Config{SendDepth: 3}, &rc.Config{ReadDepth: 2}, func(t *testing.T, ctx context.Context, a, b *rc.Endpoint) {
		remote := share(t, b, make([]byte, callers*size), anyAccess)
		all := register(t, a, make([]byte, callers*size))
		require.NoError(t, together(callers, func(w int) error {
			buf, err := all.Slice(w*size, size)
			for i := 0; i < cmtest.Scale(10, 500) && err == nil; i++ {
				data := noise(w+i*callers, size)
				copy(buf.Bytes(), data)
				err = a.Write(ctx, buf, remote, w*size)
				clear(buf.Bytes())
				if err = errors.Join(err, a.Read(ctx, buf, remote, w*size)); err == nil && !bytes.Equal(buf.Bytes(), data) {
					err = fmt.Errorf("caller %d read back something else in round %d", w, i)
				}
			}
			return err
		}))
	})
}

func TestTheCallersOwnMappingsServeAsRegionsAndGrants(t *testing.T) {
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, nil)
	mapping := func(seed, protection int) []byte {
		p, err := syscall.Mmap(-1, 0, 8192, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, syscall.Munmap(p)) })
		copy(p, noise(seed, len(p)))
		require.NoError(t, syscall.Mprotect(p, protection))
		return p
	}
	fixed, open := mapping(1, syscall.PROT_READ), mapping(2, syscall.PROT_READ|syscall.PROT_WRITE)

	source, remote := register(t, a, fixed), share(t, b, open, anyAccess)
	require.NoError(t, a.Write(ctx, source, remote, 0))
	wantBytes(t, open, fixed)
	cmtest.WantError(t, a.Read(ctx, source, remote, 0), os.ErrPermission, "read-only")

	clear(open)
	require.NoError(t, a.Read(ctx, register(t, a, open), share(t, b, fixed, rc.RemoteRead), 0))
	wantBytes(t, open, fixed)
	cmtest.WantError(t, errOf(b.Share(fixed, rc.RemoteWrite)), syscall.EFAULT, "read-only")
}

func TestRegionsAndGrantsOfAPDServeAllItsEndpoints(t *testing.T) {
	device.Logic(t)
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		region, err := rc.Register(h.PD(), make([]byte, 500))
		require.NoError(t, err)
		defer region.Close()
		grant, err := rc.Share(h.PD(), noise(1, 1000), rc.RemoteRead)
		require.NoError(t, err)
		for i := range 2 {
			a, b := h.Pair(t, nil, nil)
			require.NoError(t, a.Read(ctx, region.Buffer(), grant.Remote(), i*500))
			wantBytes(t, region.Buffer().Bytes(), noise(1, 1000)[i*500:][:500])
			require.NoError(t, errors.Join(a.Close(), b.Close()))
		}
		require.NoError(t, grant.Revoke())
		require.NoError(t, grant.Revoke())
	})
}

func TestMistakesAreRefusedBeforeTheyCostTheConnection(t *testing.T) {
	device.Logic(t)
	ctx, h := oneHost(t)
	a, b := h.Pair(t, nil, nil)
	stranger, _ := h.Pair(t, &rc.Config{PrivatePD: true}, nil)
	theirs := noise(1, 64)
	remote, readOnly := share(t, b, theirs, anyAccess), share(t, b, theirs, rc.RemoteRead)
	buf := register(t, a, make([]byte, 16))
	closed, err := a.Register(make([]byte, 8))
	require.NoError(t, err)
	require.NoError(t, closed.Close())
	foreignTicket, err := stranger.Post(ctx, rc.Op{})
	require.NoError(t, err)
	post := func(op rc.Op) error { return errOf(a.Post(ctx, rc.WriteOp(buf, remote, 0), op)) }

	for _, c := range []struct {
		name      string
		err, want error
		word      string
	}{
		{"write past the end", a.Write(ctx, buf, remote, 49), rc.ErrRange, "offset 49"},
		{"read before the start", a.Read(ctx, buf, remote, -1), rc.ErrRange, "offset -1"},
		{"offset that overflows", a.Read(ctx, buf, remote, math.MaxInt), rc.ErrRange, "of 64"},
		{"atomic past the end", errOf(a.FetchAdd(ctx, remote, 64, 1)), rc.ErrRange, "offset 64"},
		{"misaligned atomic", errOf(a.CompareSwap(ctx, remote, 4, 0, 1)), os.ErrInvalid, "aligned"},
		{"write to read-only", a.Write(ctx, buf, readOnly, 0), os.ErrPermission, "allows read, not write"},
		{"atomic on read-only", errOf(a.FetchAdd(ctx, readOnly, 0, 1)), os.ErrPermission, "not atomic"},
		{"zero handle", a.Read(ctx, buf, rc.Remote{}, 0), os.ErrPermission, "not read"},
		{"closed region", a.SendFrom(ctx, closed.Buffer()), net.ErrClosed, "Region"},
		{"region of another PD", a.SendFrom(ctx, register(t, stranger, theirs)), os.ErrInvalid, "PD"},
		{"cancelled beforehand", a.Write(cancelled(), buf, remote, 0), context.Canceled, "write"},
		{"read with immediate data", post(rc.ReadOp(buf, remote, 0).WithImm(1)), os.ErrInvalid, "immediate"},
		{"long result of an atomic", post(rc.FetchAddOp(buf, remote, 0, 1)), os.ErrInvalid, "8 bytes"},
		{"ticket of another endpoint", a.Wait(ctx, foreignTicket), os.ErrInvalid, "ticket"},
		{"slice past a region", errOf(closed.Slice(4, 5)), rc.ErrRange, "of 8"},
		{"slice past a slice", errOf(slice(t, buf, 0, 4).Slice(0, 5)), rc.ErrRange, "of 4"},
		{"empty region", errOf(a.Register(nil)), syscall.EINVAL, "empty"},
		{"no access", errOf(a.Share(theirs, 0)), os.ErrInvalid, "access"},
		{"no PD", errOf(rc.Register(nil, theirs)), os.ErrInvalid, "PD"},
	} {
		t.Run(c.name, func(t *testing.T) { cmtest.WantError(t, c.err, c.want, c.word) })
	}
	wantAlive(t, ctx, a, b)
	wantBytes(t, theirs, noise(1, 64))
}

func TestThePeersDeviceRefusesWhatWasNotGranted(t *testing.T) {
	type target struct {
		*rc.Grant
		forged rc.Remote
	}
	cases := []struct {
		name   string
		access rc.Access
		op     func(t *testing.T, buf rc.Buffer, to target) rc.Op
	}{
		{"bad key", anyAccess, func(t *testing.T, buf rc.Buffer, to target) rc.Op {
			return rc.WriteOp(buf, forge(t, to.forged.Addr(), to.forged.Key()^1, 64), 0)
		}},
		{"write past the end", anyAccess, func(_ *testing.T, buf rc.Buffer, to target) rc.Op { return rc.WriteOp(buf, to.forged, 60) }},
		{"read past the end", anyAccess, func(_ *testing.T, buf rc.Buffer, to target) rc.Op { return rc.ReadOp(buf, to.forged, 60) }},
		{"write to read-only", rc.RemoteRead, func(_ *testing.T, buf rc.Buffer, to target) rc.Op { return rc.WriteOp(buf, to.forged, 0) }},
		{"read of write-only", rc.RemoteWrite, func(_ *testing.T, buf rc.Buffer, to target) rc.Op { return rc.ReadOp(buf, to.forged, 0) }},
		{"atomic without access", rc.RemoteRead | rc.RemoteWrite, func(_ *testing.T, buf rc.Buffer, to target) rc.Op {
			return rc.FetchAddOp(buf, to.forged, 0, 1)
		}},
		{"revoked", anyAccess, func(t *testing.T, buf rc.Buffer, to target) rc.Op {
			require.NoError(t, to.Revoke())
			return rc.ReadOp(buf, to.Remote(), 0)
		}},
	}
	eachHost(t, func(t *testing.T, ctx context.Context, h *cmtest.Host) {
		for _, c := range cases {
			t.Run(c.name, func(t *testing.T) {
				a, b := h.Pair(t, nil, nil)
				theirs, buf := noise(1, 128), register(t, a, noise(2, 8))
				grant, err := b.Share(theirs[:64], c.access)
				require.NoError(t, err)
				peerFailed := start(func() error { return errOf(b.Recv(ctx, nil)) })
				ticket, err := a.Post(ctx, c.op(t, buf, target{grant, forge(t, grant.Remote().Addr(), grant.Remote().Key(), 128)}))
				require.NoError(t, err)
				cmtest.WantError(t, a.Wait(ctx, ticket), uverbs.StatusRemoteAccess, "of 8 bytes", "refused")
				err = peerFailed()
				assert.True(t, errors.Is(err, uverbs.StatusFlushed) || isLost(t, err), "the peer got %v", err)
				wantBytes(t, theirs, noise(1, 128))
				wantBytes(t, buf.Bytes(), noise(2, 8))
			})
		}
	})
}

func TestAPrivatePDClosesAGrantToOtherPeers(t *testing.T) {
	device.OneKernel(t, "it is slow")
	ctx, h := oneHost(t)
	friend, owner := h.Pair(t, nil, &rc.Config{PrivatePD: true})
	stranger, _ := h.Pair(t, nil, nil)
	remote, buf := share(t, owner, noise(1, 8), rc.RemoteRead), register(t, friend, make([]byte, 8))
	require.ErrorIs(t, stranger.Read(ctx, buf, remote, 0), uverbs.StatusRemoteAccess)
	wantBytes(t, buf.Bytes(), make([]byte, 8))
	require.NoError(t, friend.Read(ctx, buf, remote, 0))
	wantBytes(t, buf.Bytes(), noise(1, 8))
}
