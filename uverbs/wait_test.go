package uverbs_test

import (
	"context"
	"net"
	"runtime"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"testing"

	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/uverbs"
)

var waitModes = []uverbs.WaitMode{uverbs.WaitAuto, uverbs.WaitPoll, uverbs.WaitSleep, uverbs.WaitSolicited}

// waitAside waits for one completion in the background.
func waitAside(ctx context.Context, cq *uverbs.CQ, mode uverbs.WaitMode) <-chan error {
	result := make(chan error, 1)
	go func() { result <- errOf(cq.Wait(ctx, mode, make([]uverbs.Completion, 1))) }()
	return result
}

func (r *rig) awaitSleeper(cq *uverbs.CQ) {
	r.Helper()
	r.eventually("the waiter sleeps", func() bool { return cq.Sleepers() > 0 })
}

func TestEveryWaitEndsByCompletionContextOrClose(t *testing.T) {
	onRoutes(t, func(r *rig) {
		for _, mode := range waitModes {
			a, b := r.rc()
			start := func(ctx context.Context) <-chan error {
				result := waitAside(ctx, b.cq, mode)
				if mode != uverbs.WaitPoll {
					r.awaitSleeper(b.cq)
				}
				return result
			}
			result := start(r.ctx)
			b.receive(0, nil)
			a.post(uverbs.SendRequest{Flags: uverbs.SendSolicited})
			require.NoError(r, <-result)

			ctx, cancel := context.WithCancel(r.ctx)
			result = start(ctx)
			cancel()
			require.ErrorIs(r, <-result, context.Canceled)

			result = start(r.ctx)
			require.NoError(r, b.Close())
			require.NoError(r, b.cq.Close())
			require.ErrorIs(r, <-result, net.ErrClosed)
		}
	})
}

func TestOnlyASolicitedMessageWakesASolicitedWait(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		got, count := make([]uverbs.Completion, 4), make(chan int)
		go func() {
			n, _ := b.cq.Wait(r.ctx, uverbs.WaitSolicited, got)
			count <- n
		}()
		r.awaitSleeper(b.cq)
		a.deliver(b, 1, 2)
		r.awaitSleeper(b.cq)
		b.receive(3, nil)
		a.post(uverbs.SendRequest{Flags: uverbs.SendSolicited})
		assert.EqualValues(r, 3, <-count, "the number of completions at the wake-up")
	})
}

func TestWaitersShareACQ(t *testing.T) {
	onRoutes(t, func(r *rig) {
		const waiters, rounds = 6, 25
		a, _ := r.rc()
		var mu sync.Mutex
		var completed [waiters]int
		var wg sync.WaitGroup
		for id := range waiters {
			wg.Go(func() {
				for round := range rounds {
					assert.NoError(r, a.PostSend(uverbs.SendRequest{ID: uint64(id), Op: uverbs.OpWrite, Flags: uverbs.SendSignaled}))
					if err := a.cq.WaitUntil(r.ctx, []uverbs.WaitMode{uverbs.WaitAuto, uverbs.WaitSleep}[id%2], func() bool {
						mu.Lock()
						defer mu.Unlock()
						var got [waiters]uverbs.Completion
						for _, c := range got[:must(a.cq.Poll(got[:]))] {
							completed[c.ID]++
						}
						return completed[id] > round
					}); !assert.NoError(r, err, "waiter %d, round %d", id, round) {
						return
					}
				}
			})
		}
		wg.Wait()

		var flag atomic.Bool
		wg.Go(func() {
			assert.NoError(r, a.cq.WaitUntil(r.ctx, uverbs.WaitSleep, flag.Load))
			assert.NoError(r, r.ctx.Err(), "Wake did not end the wait")
		})
		r.awaitSleeper(a.cq)
		flag.Store(true)
		a.cq.Wake()
		wg.Wait()
	})
}

func TestDataPathAllocatesNothing(t *testing.T) {
	onRoutes(t, func(r *rig) {
		ah, mr := keep(r, must(r.pd.NewAH(r.self))), r.sink(128)
		srq := keep(r, must(r.pd.NewSRQ(nil)))
		for _, cfg := range []uverbs.QPConfig{{Type: uverbs.RC}, {Type: uverbs.UD}, {Type: uverbs.RC, SRQ: srq}} {
			a, b := r.pair(cfg)
			for _, mode := range waitModes {
				assert.Zero(r, testing.AllocsPerRun(10, func() {
					var got [1]uverbs.Completion
					var text [8]byte
					for _, send := range [...]uverbs.SendRequest{{SGEs: []uverbs.SGE{must(mr.SGE(0, 8))}}, {Inline: text[:]}} {
						receive := uverbs.RecvRequest{SGEs: []uverbs.SGE{must(mr.SGE(64, 64))}}
						if cfg.SRQ != nil {
							require.NoError(r, srq.PostRecv(receive))
						} else {
							require.NoError(r, b.PostRecv(receive))
						}
						must(b.cq.Poll(got[:]))
						send.Flags, send.AH, send.QPN, send.QKey = uverbs.SendSolicited|uverbs.SendSignaled, ah, b.Number(), qkey
						require.NoError(r, a.PostSend(send))
						must(a.cq.Wait(r.ctx, uverbs.WaitAuto, got[:]))
						must(b.cq.Wait(r.ctx, mode, got[:]))
					}
				}), "allocations when waiting by "+mode.String())
			}
		}
	})
}

func TestSleepingAllocatesNothing(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.pair(uverbs.QPConfig{Type: uverbs.RC, Caps: uverbs.QPCaps{SendDepth: 31}})
		kick := make(chan struct{}, 1)
		defer close(kick)
		go func() {
			for range kick {
				for b.cq.Sleepers() == 0 {
					runtime.Gosched()
				}
				assert.NoError(r, a.PostSend(uverbs.SendRequest{}))
			}
		}()
		assert.Zero(r, testing.AllocsPerRun(20, func() {
			var got [1]uverbs.Completion
			require.NoError(r, b.PostRecv(uverbs.RecvRequest{}))
			kick <- struct{}{}
			must(b.cq.Wait(r.ctx, uverbs.WaitSleep, got[:]))
		}), "allocations")
	})
}

func TestIdleWaitersCostNoCPUAndNoThread(t *testing.T) {
	link := device.Require(t)
	device.CheckLeaks(t)
	r := newRig(t, link, uverbs.RouteAuto)
	const waiters, idle = 32, 300 * time.Millisecond
	threads := pprof.Lookup("threadcreate")
	before := threads.Count()
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	var looks atomic.Int64
	for range waiters {
		cq := keep(r, must(r.dev.NewCQ(1)))
		go func() { _ = cq.WaitUntil(ctx, uverbs.WaitAuto, func() bool { looks.Add(1); return false }) }()
		r.awaitSleeper(cq)
	}
	assert.LessOrEqual(t, threads.Count()-before, waiters/4, "new threads")

	cpu := func() time.Duration {
		var used unix.Timespec
		require.NoError(r, unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used))
		return time.Duration(used.Nano())
	}
	// The runtime's own work after the set-up takes any time on a busy host, so
	// wait for its end. A waiter that spins or wakes would never allow one.
	seen := looks.Load()
	r.eventually("the process is idle", func() bool {
		start := cpu()
		time.Sleep(idle)
		used := cpu() - start
		t.Logf("%d waiters, and %v of CPU in %v", waiters, used, idle)
		return used < idle/10
	})
	assert.Zero(t, looks.Load()-seen, "the number of wake-ups")
}
