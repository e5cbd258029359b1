package uverbs_test

import (
	"errors"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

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
	sameBytes(r, mr.Bytes(), slices.Concat(make([]byte, 8), []byte(text), make([]byte, 24-len(text))))
}

func TestType1WindowIsBoundAgainAtWill(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		one, two := r.bindable(), r.bindable()
		mw := keep(r, must(r.pd.NewMW(uverbs.MWType1)))
		first := b.bind(mw, mw.RKey(), one, 0)
		equal(r, "a write", a.write("one", one.Addr()+8, first), uverbs.StatusSuccess)
		wantError(r, one.Close(), unix.EBUSY, "window")

		second := b.bind(mw, first, two, 0)
		equal(r, "a write", a.write("two", two.Addr()+8, second), uverbs.StatusSuccess)
		r.ok(one.Close())
		equal(r, "a write with the old key", a.write("old", two.Addr()+8, first), uverbs.StatusRemoteAccess)

		r.reconnect(a, b)
		b.post(uverbs.SendRequest{Op: uverbs.OpBindMW, Bind: &uverbs.Bind{MW: mw, Key: second, NewKey: second}})
		b.expect(uverbs.CompletedBindMW)
		equal(r, "a write after unbinding", a.write("off", two.Addr()+8, second), uverbs.StatusRemoteAccess)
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
		equal(r, "a write", a.write("first", mr.Addr()+8, key), uverbs.StatusSuccess)
		b.post(uverbs.SendRequest{Op: uverbs.OpLocalInvalidate, RKey: key})
		b.expect(uverbs.CompletedLocalInvalidate)
		equal(r, "a write after the local invalidate", a.write("late", mr.Addr()+8, key), uverbs.StatusRemoteAccess)
		r.expectWindow(mr, "first")

		r.reconnect(a, b)
		key = b.bind(mw, key, mr, uverbs.AccessZeroBased)
		equal(r, "a zero-based write", a.write("second", 0, key), uverbs.StatusSuccess)
		b.receive(0, whole(note))
		a.post(uverbs.SendRequest{Op: uverbs.OpSendInvalidate, RKey: key, Inline: []byte("done")})
		a.expect(uverbs.CompletedSend)
		c := b.expect(uverbs.CompletedRecv)
		equal(r, "the flags", c.Flags&(uverbs.HasInvalidatedKey|uverbs.HasImm), uverbs.HasInvalidatedKey)
		equal(r, "the invalidated key", c.InvalidatedKey, key)
		sameBytes(r, note.Bytes(), []byte("done"))
		equal(r, "a write after the remote invalidate", a.write("late", 0, key), uverbs.StatusRemoteAccess)
		r.expectWindow(mr, "second")
	})
}

func TestWindowFaults(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		mr := r.bindable()
		mw := keep(r, must(r.pd.NewMW(uverbs.MWType2)))
		key := b.bind(mw, mw.RKey(), mr, 0)
		wantError(r, b.Close(), unix.EBUSY, "window")
		a.post(uverbs.SendRequest{Op: uverbs.OpRead, SGEs: whole(r.sink(1)), RemoteAddr: mr.Addr() + 8, RKey: key})
		a.expectFailure(uverbs.StatusRemoteAccess)
		r.reconnect(a, b)
		equal(r, "a write beyond the MR", a.write("x", mr.Addr()+32, key), uverbs.StatusRemoteAccess)

		r.reconnect(a, b)
		b.post(uverbs.SendRequest{Op: uverbs.OpBindMW, Bind: &uverbs.Bind{MW: mw, MR: mr, Length: 1, Key: key, NewKey: key}})
		b.expectFailure(uverbs.StatusBindError, uverbs.StatusFlushed) // it is bound already
		r.reconnect(a, b)
		b.post(uverbs.SendRequest{Op: uverbs.OpLocalInvalidate, RKey: key ^ 1})
		b.expectFailure(localFault...)
	})
}

func TestSoftRoCEBindsOnUCButCannotInvalidateThere(t *testing.T) {
	onRoutes(t, func(r *rig) {
		_, b := r.pair(uverbs.QPConfig{Type: uverbs.UC})
		mr := r.bindable()
		mw := keep(r, must(r.pd.NewMW(uverbs.MWType2)))
		err := b.PostSend(uverbs.SendRequest{Op: uverbs.OpLocalInvalidate, RKey: b.bind(mw, mw.RKey(), mr, 0)})
		wantError(r, err, errors.ErrUnsupported)
	})
}
