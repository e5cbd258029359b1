package uverbs_test

import (
	"errors"
	"math"
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/uverbs"
)

// pages maps n zeroed pages until the test ends.
func (r *rig) pages(n int) []byte {
	buf := mapAnonymous(n * os.Getpagesize())
	r.Cleanup(func() { assert.NoError(r, unix.Munmap(buf)) })
	return buf
}

func TestAnMRIsReachedAtItsChosenAddress(t *testing.T) {
	onRoutes(t, func(r *rig) {
		page := os.Getpagesize()
		for _, addr := range []uint64{0, 1<<60 + 24} {
			a, b := r.rc()
			buf := r.pages(2)[addr%uint64(page):]
			mr := keep(r, must(r.pd.RegisterAt(buf, addr, fullAccess|uverbs.AccessRelaxedOrdering)))
			assert.Equal(r, addr, mr.Addr())
			require.Equal(r, uverbs.StatusSuccess, a.write("chosen", addr+uint64(page), mr.RKey()))
			assert.Equal(r, "chosen", string(buf[page:page+6]))

			b.receive(0, part(mr, 0, 6))
			a.post(uverbs.SendRequest{SGEs: part(mr, page, 6)})
			a.expect(uverbs.CompletedSend)
			b.expect(uverbs.CompletedRecv)
			assert.Equal(r, "chosen", string(buf[:6]))
			assert.Equal(r, uverbs.StatusRemoteAccess, a.write("x", addr+uint64(mr.Len()), mr.RKey()))
		}
		wantError(r, errOf(r.pd.RegisterAt(r.pages(1), 1, 0)), os.ErrInvalid, "0x1 is 1 bytes into a page, and the memory 0")
		wantError(r, errOf(r.pd.RegisterAt(r.pages(2), math.MaxUint64-uint64(page)+1, 0)), os.ErrInvalid, "end of the address space")
	})
}

// kernelRelease is that of the machine that the test runs on.
func kernelRelease() string { return string(must(os.ReadFile("/proc/sys/kernel/osrelease"))) }

func TestReregisterChangesAccessAndPD(t *testing.T) {
	device.OnlyRXE(t, "test/mlx5 holds the command against libibverbs'")
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		other := keep(r, must(r.dev.NewPD()))
		old := keep(r, must(other.Register(make([]byte, 8), uverbs.AccessLocalWrite)))
		mr, err := r.pd.Reregister(old, old.Bytes(), fullAccess)
		if kernelRelease()[:4] == "6.1." {
			require.ErrorIs(r, err, errors.ErrUnsupported)
			assert.Equal(r, 1, r.dev.Stats().MRs)
			return
		}
		require.NoError(r, err)
		keep(r, mr)
		require.NoError(r, other.Close(), "the old PD is free")
		require.NoError(r, old.Close(), "closing the old MR again leaves the new one alone")
		assert.Equal(r, uverbs.StatusSuccess, a.write("granted", mr.Addr(), mr.RKey()))
		wantError(r, errOf(r.pd.Reregister(old, old.Bytes(), 0)), net.ErrClosed, "the old MR")
		require.ErrorIs(r, errOf(r.pd.Reregister(mr, make([]byte, 8), fullAccess)), errors.ErrUnsupported)

		mr = keep(r, must(r.pd.Reregister(mr, mr.Bytes(), uverbs.AccessLocalWrite)))
		assert.Equal(r, uverbs.StatusRemoteAccess, a.write("revoked", mr.Addr(), mr.RKey()))
		assert.Equal(r, "granted\x00", string(mr.Bytes()))
		assert.Equal(r, counts{pd: 1, mr: 1, cq: 2, qp: 2, pinned: os.Getpagesize()}, countsOf(r.dev))
		require.NoError(r, b.Close())
	})
}

func TestWhatSoftRoCECannotRegisterIsUnsupported(t *testing.T) {
	device.OnlyRXE(t, "it is about what rxe lacks")
	onRoutes(t, func(r *rig) {
		wantError(r, errOf(r.pd.Register(make([]byte, 8), uverbs.AccessOnDemand)), errors.ErrUnsupported, "no on-demand paging")
		require.ErrorIs(r, errOf(r.pd.RegisterDMABuf(0, 0, 8, 0, 0)), errors.ErrUnsupported)
	})
}

func TestInvalidRegistrationsAreRefused(t *testing.T) {
	onRoutes(t, func(r *rig) {
		for says, err := range map[string]error{
			"descriptor -1":   errOf(r.pd.RegisterDMABuf(-1, 0, 8, 0, 0)),
			"is empty":        errOf(r.pd.RegisterDMABuf(0, 0, -1, 0, 0)),
			"the memory 8":    errOf(r.pd.RegisterDMABuf(0, 8, 8, 0, 0)),
			"the old MR":      errOf(r.pd.Reregister(nil, make([]byte, 1), 0)),
			"0x80 is not for": errOf(r.pd.Register(make([]byte, 1), 1<<7)),
		} {
			wantError(r, err, os.ErrInvalid, says)
		}
	})
}
