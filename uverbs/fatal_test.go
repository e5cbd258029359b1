package uverbs_test

import (
	"errors"
	"runtime"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/test/fixture/device"
	"github.com/purerdma/purerdma/test/fixture/model"
	"github.com/purerdma/purerdma/uverbs"
)

func TestAFailedEventReaderWakesWaitersAndKeepsItsDevice(t *testing.T) {
	onRoutes(t, func(outer *rig) {
		dropped := func() weak.Pointer[uverbs.Device] {
			dev := must(uverbs.Open(outer.link.Name, nil))
			must(must(dev.NewPD()).Register(make([]byte, 8), 0))
			cq := must(dev.NewCQ(1))
			waiting := waitAside(outer.ctx, cq, uverbs.WaitSleep)
			outer.awaitSleeper(cq)
			require.NoError(outer, dev.BreakEventReaders())
			wantError(outer, <-waiting, unix.EIO, "timeout")
			assert.Equal(outer, uverbs.EventDeviceFatal, must(dev.NextEvent(outer.ctx)).Type)
			return weak.Make(dev)
		}()
		// A Pinner that is collected with its memory pinned ends the process.
		runtime.GC()
		runtime.GC()
		require.NotNil(outer, dropped.Value())
		assert.NoError(outer, dropped.Value().Close())
	}, device.AllowOpenAtClose())
}

// A command that bypassed the scheduler would hold up every collection until it returned.
func TestAQPChangeThatSleepsStopsNoOtherGoroutine(t *testing.T) {
	device.OnlyModel(t, "it holds a command in the kernel")
	onRoutes(t, func(r *rig) {
		r.rc() // so that the path has just been resolved
		e := r.newEnd(uverbs.QPConfig{Type: uverbs.RC})
		attr := attrFor(r.self, e.Number())
		for attr.State = uverbs.StateInit; attr.State <= uverbs.StateRTS; attr.State++ {
			require.NoError(r, model.Hold("MODIFY_QP"))
			result := make(chan error)
			go func() { result <- e.Modify(attr, uverbs.AttrState|bringUpMasks[uverbs.RC][attr.State-1]) }()
			require.NoError(r, model.AwaitHeld("MODIFY_QP", 1, time.Minute))
			runtime.GC()
			require.NoError(r, model.Release("MODIFY_QP"))
			require.NoError(r, <-result)
		}
	})
}

// An event that nobody reads keeps its QP, and so its CQs, reachable.
func TestAClosedQPAndCQKeepNoCallback(t *testing.T) {
	device.Logic(t)
	onRoutes(t, func(r *rig) {
		watched := func() (func(), weak.Pointer[[4096]byte]) {
			buffer := new([4096]byte)
			return func() { runtime.KeepAlive(buffer) }, weak.Make(buffer)
		}
		onEvent, ofQP := watched()
		notify, ofCQ := watched()
		e := r.newEnd(uverbs.QPConfig{Type: uverbs.RC, OnEvent: func(uverbs.Event) { onEvent() }})
		lane := verbs.LaneOf(e.cq)
		lane.Lock()
		assert.True(r, lane.Notify(notify))
		lane.Unlock()

		require.NoError(r, errors.Join(e.Close(), e.cq.Close()))
		runtime.GC()
		assert.True(r, ofQP.Value() == nil, "the QP keeps OnEvent")
		assert.True(r, ofCQ.Value() == nil, "the CQ keeps the function given to Notify")
		runtime.KeepAlive(e)
	})
}
