package uverbs_test

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/uverbs"
)

// world holds an object of each kind, for tests that call every method.
type world struct {
	*rig
	cq     *uverbs.CQ
	rc, ud *uverbs.QP
	srq    *uverbs.SRQ
	mr     *uverbs.MR
	mw     *uverbs.MW
	ah     *uverbs.AH
}

func (r *rig) newWorld() *world {
	w := &world{rig: r, cq: keep(r, must(r.dev.NewCQ(255))), srq: keep(r, must(r.pd.NewSRQ(nil))), mr: r.sink(64)}
	w.rc = r.newEnd(uverbs.QPConfig{Type: uverbs.RC, SendCQ: w.cq}).QP
	w.ud = r.newEnd(uverbs.QPConfig{Type: uverbs.UD, SendCQ: w.cq, SRQ: w.srq}).QP
	require.NoError(r, bringUp(w.rc, attrFor(r.self, w.rc.Number()), uverbs.StateRTS))
	require.NoError(r, bringUp(w.ud, attrFor(r.self, 0), uverbs.StateRTS))
	w.mw, w.ah = keep(r, must(r.pd.NewMW(uverbs.MWType1))), keep(r, must(r.pd.NewAH(r.self)))
	return w
}

// objects lists everything in an order in which it can be closed.
func (w *world) objects() []io.Closer {
	return []io.Closer{w.ah, w.mw, w.mr, w.rc, w.ud, w.srq, w.cq, w.pd, w.dev}
}

// briefly closes what a constructor has made.
func briefly[T io.Closer](object T, err error) error {
	if err != nil {
		return err
	}
	return object.Close()
}

// answer passes err on, or else complains of a wrong answer.
func answer[T comparable](got, want T, err error) error {
	if err == nil && got != want {
		return fmt.Errorf("got %v, want %v", got, want)
	}
	return err
}

// commands holds every method that sends a command. Each checks its answer, and
// succeeds any number of times.
func (w *world) commands() map[string]func() error {
	return map[string]func() error{
		"Port": func() error { a, err := w.dev.Port(1); return answer(a.State, uverbs.PortActive, err) },
		"GID":  func() error { e, err := w.dev.GID(1, w.self.GIDIndex); return answer(e.GID, w.self.GID, err) },
		"GIDs": func() error { all, err := w.dev.GIDs(1); return answer(len(all) > 0, true, err) },

		"NewPD":    func() error { return briefly(w.dev.NewPD()) },
		"NewCQ":    func() error { return briefly(w.dev.NewCQ(1)) },
		"NewSRQ":   func() error { return briefly(w.pd.NewSRQ(nil)) },
		"NewMW":    func() error { return briefly(w.pd.NewMW(uverbs.MWType2)) },
		"NewAH":    func() error { return briefly(w.pd.NewAH(w.self)) },
		"Register": func() error { return briefly(w.pd.Register(make([]byte, 8), 0)) },
		"Counters": func() error { return errOf(w.dev.Counters(1)) },
		"NewQP": func() error {
			return briefly(w.pd.NewQP(&uverbs.QPConfig{Type: uverbs.RC, SendCQ: w.cq, RecvCQ: w.cq, SRQ: w.srq}))
		},

		"Resize": func() error { err := w.cq.Resize(255); return answer(w.cq.Size(), 255, err) },
		"Modify": func() error { return w.ud.Modify(uverbs.QPAttr{QKey: qkey}, uverbs.AttrQKey) },
		"Query":  func() error { a, err := w.ud.Query(); return answer(a.QKey, qkey, err) },
		"Multicast": func() error {
			if err := w.ud.AttachMulticast(group6.As16(), 0); err != nil {
				return err
			}
			return w.ud.DetachMulticast(group6.As16(), 0)
		},
		"Limit": func() error {
			setErr := w.srq.SetLimit(1)
			limit, err := w.srq.Limit()
			return answer(limit <= 1, true, errors.Join(setErr, err))
		},
	}
}

// dataPath holds the other methods that can fail. They may fill a queue.
func (w *world) dataPath() map[string]func() error {
	ended, cancel := context.WithCancel(w.ctx)
	cancel()
	wait := func(mode uverbs.WaitMode) func() error {
		return func() error {
			// Ending the wait from its second look takes it through one spin or sleep.
			looks := 0
			return w.cq.WaitUntil(w.ctx, mode, func() bool { w.cq.Wake(); looks++; return looks > 1 })
		}
	}
	return map[string]func() error{
		"PostRecv":     func() error { return w.rc.PostRecv(uverbs.RecvRequest{SGEs: whole(w.mr)}) },
		"SRQ.PostRecv": func() error { return w.srq.PostRecv(uverbs.RecvRequest{SGEs: whole(w.mr)}) },
		"PostSend": func() error {
			return w.rc.PostSend(uverbs.SendRequest{Flags: uverbs.SendSignaled, SGEs: part(w.mr, 0, 8)})
		},
		"PostSend with an AH": func() error { return w.ud.PostSend(uverbs.SendRequest{AH: w.ah, QPN: w.ud.Number(), QKey: qkey}) },
		"PostSend with a window": func() error {
			return w.rc.PostSend(uverbs.SendRequest{Op: uverbs.OpBindMW, Bind: &uverbs.Bind{MW: w.mw, MR: w.mr, Key: w.mw.RKey(), NewKey: w.mw.RKey()}})
		},
		"Modify to RESET": func() error {
			if err := w.rc.Modify(uverbs.QPAttr{}, uverbs.AttrState); err != nil {
				return err
			}
			return bringUp(w.rc, attrFor(w.self, w.rc.Number()), uverbs.StateRTS)
		},
		"Poll":      func() error { return errOf(w.cq.Poll(make([]uverbs.Completion, 4))) },
		"WaitPoll":  wait(uverbs.WaitPoll),
		"WaitSleep": wait(uverbs.WaitSleep),
		"NextEvent": func() error { w.dev.Stats(); return errOf(w.dev.NextEvent(ended)) },
	}
}
