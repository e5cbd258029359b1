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

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/rxe"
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
			r.ok(<-result)

			ctx, cancel := context.WithCancel(r.ctx)
			result = start(ctx)
			cancel()
			wantError(r, <-result, context.Canceled)

			result = start(r.ctx)
			r.ok(b.Close())
			r.ok(b.cq.Close())
			wantError(r, <-result, net.ErrClosed)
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
		equal(r, "the number of completions at the wake-up", <-count, 3)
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
					check(a.PostSend(uverbs.SendRequest{ID: uint64(id), Op: uverbs.OpWrite, Flags: uverbs.SendSignaled}))
					if err := a.cq.WaitUntil(r.ctx, []uverbs.WaitMode{uverbs.WaitAuto, uverbs.WaitSleep}[id%2], func() bool {
						mu.Lock()
						defer mu.Unlock()
						var got [waiters]uverbs.Completion
						for _, c := range got[:must(a.cq.Poll(got[:]))] {
							completed[c.ID]++
						}
						return completed[id] > round
					}); err != nil {
						r.Errorf("waiter %d, round %d: %v", id, round, err)
						return
					}
				}
			})
		}
		wg.Wait()

		var flag atomic.Bool
		wg.Go(func() {
			if err := a.cq.WaitUntil(r.ctx, uverbs.WaitSleep, flag.Load); err != nil || r.ctx.Err() != nil {
				r.Errorf("Wake did not end the wait: %v", err)
			}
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
				equal(r, "allocations when waiting by "+mode.String(), testing.AllocsPerRun(10, func() {
					var got [1]uverbs.Completion
					var text [8]byte
					for _, send := range [...]uverbs.SendRequest{{SGEs: []uverbs.SGE{must(mr.SGE(0, 8))}}, {Inline: text[:]}} {
						receive := uverbs.RecvRequest{SGEs: []uverbs.SGE{must(mr.SGE(64, 64))}}
						if cfg.SRQ != nil {
							check(srq.PostRecv(receive))
						} else {
							check(b.PostRecv(receive))
						}
						must(b.cq.Poll(got[:]))
						send.Flags, send.AH, send.QPN, send.QKey = uverbs.SendSolicited, ah, b.Number(), qkey
						check(a.PostSend(send))
						must(b.cq.Wait(r.ctx, mode, got[:]))
					}
				}), 0)
			}
		}
	})
}

func TestSleepingAllocatesNothing(t *testing.T) {
	onRoutes(t, func(r *rig) {
		a, b := r.rc()
		kick := make(chan struct{}, 1)
		defer close(kick)
		go func() {
			for range kick {
				for b.cq.Sleepers() == 0 {
					runtime.Gosched()
				}
				check(a.PostSend(uverbs.SendRequest{}))
			}
		}()
		equal(r, "allocations", testing.AllocsPerRun(20, func() {
			var got [1]uverbs.Completion
			check(b.PostRecv(uverbs.RecvRequest{}))
			kick <- struct{}{}
			must(b.cq.Wait(r.ctx, uverbs.WaitSleep, got[:]))
		}), 0)
	})
}

func TestIdleWaitersCostNoCPUAndNoThread(t *testing.T) {
	link := rxe.Require(t)
	rxe.CheckLeaks(t)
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
	if grown := threads.Count() - before; grown > waiters/4 {
		t.Errorf("%d waiters took %d new threads", waiters, grown)
	}

	cpu := func() time.Duration {
		var used unix.Timespec
		check(unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used))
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
	equal(t, "the number of wake-ups", looks.Load()-seen, 0)
}
