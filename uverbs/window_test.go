package uverbs_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/uverbs"
)

// bind opens bytes 8 to 24 of mr for writing, and returns the window's new key.
func (e end) bind(mw *uverbs.MW, key uint32, mr *uverbs.MR, more uverbs.Access) uint32 {
	e.r.Helper()
	e.post(uverbs.SendRequest{Op: uverbs.OpBindMW, Bind: &uverbs.Bind{
		MW: mw, MR: mr, Offset: 8, Length: 16, Access: uverbs.AccessRemoteWrite | more, Key: key, NewKey: uverbs.NextKey(key),
	}})
	e.expect(uverbs.CompletedBindMW)
	return uverbs.NextKey(key)
}

func (e end) write(text string, addr uint64, key uint32) uverbs.Status {
	e.r.Helper()
	e.post(uverbs.SendRequest{Op: uverbs.OpWrite, Inline: []byte(text), RemoteAddr: addr, RKey: key})
	return e.next().Status
}

// bindable registers 32 zeros that only a window can open to the peer.
func (r *rig) bindable() *uverbs.MR {
	return r.register(make([]byte, 32), uverbs.AccessLocalWrite|uverbs.AccessMWBind)
}

func (r *rig) expectWindow(mr *uverbs.MR, text string) {
	r.Helper()
	assert.Equal(r, slices.Concat(make([]byte, 8), []byte(text), make([]byte, 24-len(text))), mr.Bytes())
}

func TestType1WindowIsBoundAgainAtWill(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		one, two := r.bindable(), r.bindable()
		mw := keep(r, must(r.pd.NewMW(uverbs.MWType1)))
		first := b.bind(mw, mw.RKey(), one, 0)
		assert.Equal(r, uverbs.StatusSuccess, a.write("one", one.Addr()+8, first), "a write")
		if !device.OnModel() {
			wantError(r, one.Close(), unix.EBUSY, "window")
		}

		second := b.bind(mw, first, two, 0)
		assert.Equal(r, uverbs.StatusSuccess, a.write("two", two.Addr()+8, second), "a write")
		require.NoError(r, one.Close())
		assert.Equal(r, uverbs.StatusRemoteAccess, a.write("old", two.Addr()+8, first), "a write with the old key")

		r.reconnect(a, b)
		b.post(uverbs.SendRequest{Op: uverbs.OpBindMW, Bind: &uverbs.Bind{MW: mw, Key: second, NewKey: second}})
		b.expect(uverbs.CompletedBindMW)
		assert.Equal(r, uverbs.StatusRemoteAccess, a.write("off", two.Addr()+8, second), "a write after unbinding")
		r.expectWindow(one, "one")
		r.expectWindow(two, "two")
	})
}

func TestType2WindowIsInvalidatedFromEitherSide(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		mr, note := r.bindable(), r.sink(4)
		mw := keep(r, must(r.pd.NewMW(uverbs.MWType2)))
		key := b.bind(mw, mw.RKey(), mr, 0)
		assert.Equal(r, uverbs.StatusSuccess, a.write("first", mr.Addr()+8, key), "a write")
		b.post(uverbs.SendRequest{Op: uverbs.OpLocalInvalidate, RKey: key})
		b.expect(uverbs.CompletedLocalInvalidate)
		assert.Equal(r, uverbs.StatusRemoteAccess, a.write("late", mr.Addr()+8, key), "a write after the local invalidate")
		r.expectWindow(mr, "first")

		r.reconnect(a, b)
		key = b.bind(mw, key, mr, uverbs.AccessZeroBased)
		assert.Equal(r, uverbs.StatusSuccess, a.write("second", 0, key), "a zero-based write")
		b.receive(0, whole(note))
		a.post(uverbs.SendRequest{Op: uverbs.OpSendInvalidate, RKey: key, Inline: []byte("done")})
		a.expect(uverbs.CompletedSend)
		c := b.expect(uverbs.CompletedRecv)
		assert.Equal(r, uverbs.HasInvalidatedKey, c.Flags&(uverbs.HasInvalidatedKey|uverbs.HasImm), "the flags")
		assert.Equal(r, key, c.InvalidatedKey, "the invalidated key")
		assert.Equal(r, []byte("done"), note.Bytes())
		assert.Equal(r, uverbs.StatusRemoteAccess, a.write("late", 0, key), "a write after the remote invalidate")
		r.expectWindow(mr, "second")
	})
}

func TestWindowFaults(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		mr := r.bindable()
		mw := keep(r, must(r.pd.NewMW(uverbs.MWType2)))
		key := b.bind(mw, mw.RKey(), mr, 0)
		if !device.OnModel() {
			wantError(r, b.Close(), unix.EBUSY, "window")
		}
		a.post(uverbs.SendRequest{Op: uverbs.OpRead, SGEs: whole(r.sink(1)), RemoteAddr: mr.Addr() + 8, RKey: key})
		a.expectFailure(uverbs.StatusRemoteAccess)
		r.reconnect(a, b)
		assert.Equal(r, uverbs.StatusRemoteAccess, a.write("x", mr.Addr()+32, key), "a write beyond the MR")

		r.reconnect(a, b)
		b.post(uverbs.SendRequest{Op: uverbs.OpBindMW, Bind: &uverbs.Bind{MW: mw, MR: mr, Length: 1, Key: key, NewKey: key}})
		b.expectFailure(uverbs.StatusBindError, uverbs.StatusFlushed) // it is bound already
		r.reconnect(a, b)
		b.post(uverbs.SendRequest{Op: uverbs.OpLocalInvalidate, RKey: key ^ pick[uint32](1, 1<<20)}) // mlx5 goes by the index alone
		b.expectFailure(pick(localFault, []uverbs.Status{uverbs.StatusBindError})...)
	})
}

// rxe refuses to close such an MR. mlx5_ib closes it, so the window must be dead then.
func TestAWindowDoesNotOutliveItsMR(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		mr := r.bindable()
		mw := keep(r, must(r.pd.NewMW(uverbs.MWType1)))
		key := b.bind(mw, mw.RKey(), mr, 0)
		require.ErrorIs(r, mr.Close(), pick[error](unix.EBUSY, nil))
		assert.Equal(r, pick(uverbs.StatusSuccess, uverbs.StatusRemoteAccess), a.write("late", mr.Addr()+8, key))
		r.expectWindow(mr, pick("late", ""))
	})
}

func TestSoftRoCEBindsOnUCButCannotInvalidateThere(t *testing.T) {
	device.OnlyRXE(t, "it is about what rxe lacks")
	onRoutes(t, func(r *rig) {
		_, b := r.pair(uverbs.QPConfig{Type: uverbs.UC})
		mr := r.bindable()
		mw := keep(r, must(r.pd.NewMW(uverbs.MWType2)))
		err := b.PostSend(uverbs.SendRequest{Op: uverbs.OpLocalInvalidate, RKey: b.bind(mw, mw.RKey(), mr, 0)})
		require.ErrorIs(r, err, errors.ErrUnsupported)
	})
}
