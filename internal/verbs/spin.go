package verbs

import (
	"context"
	"runtime"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/sys"
)

// A spin is measured in reads of the ring and not by the clock, which can cost
// more than a round trip, and so it scales with the speed of the machine.
const (
	readsPerRound = 256
	spinRounds    = 128

	// Under YieldWhileSpinning, a lane whose waits end within this many rounds
	// spins through them without a system call.
	quickRounds = 12

	// What a call of runtime.Gosched counts for, so that many waiters each spin less.
	goschedRounds = 3

	// After this many spins that found nothing, a lane's waiters sleep at once. One
	// wait in probeEvery still spins, in case completions come faster again.
	missesAllowed = 4
	probeEvery    = 16
)

var (
	// spinners counts the goroutines of this process that have spun for more than a round.
	spinners atomic.Int32
	// processors is GOMAXPROCS as last read; reading it takes a runtime lock.
	processors atomic.Int32
)

func init() { processors.Store(int32(runtime.GOMAXPROCS(0))) }

// spinHistory records whether recent spins on one lane found a completion.
type spinHistory struct {
	misses atomic.Uint32
	quick  atomic.Bool // the last spin ended within quickRounds
}

// Satisfied records that the waiter's condition has come true.
func (l *Lane) Satisfied(w *Waiter) {
	if w.rounds == 0 || w.spent {
		return
	}
	if l.history.misses.Load() != 0 {
		l.history.misses.Store(0)
	}
	if quick := w.rounds <= quickRounds; l.history.quick.Load() != quick {
		l.history.quick.Store(quick)
	}
}

// maySpin reports whether the waiter should spin rather than sleep.
func (l *Lane) maySpin(w *Waiter) bool {
	if w.Mode != WaitAuto || w.spent {
		return w.Mode == WaitPoll
	}
	misses := l.history.misses.Load()
	if w.rounds >= spinRounds || w.rounds == 0 && misses >= missesAllowed && misses%probeEvery != 0 {
		w.spent = true
		l.history.misses.Add(1)
	}
	return !w.spent
}

// spin returns when *word is not idle, changes is not seen, ctx has ended or the
// waiter's rounds are used up.
func (l *Lane) spin(ctx context.Context, w *Waiter, seen uint64, word *uint32, idle uint32) {
	changed := func() bool {
		w.rounds++
		for range readsPerRound {
			if atomic.LoadUint32(word) != idle {
				return true
			}
		}
		return l.changes.Load() != seen || ctx.Err() != nil
	}
	if changed() {
		return
	}
	spinners.Add(1)
	defer spinners.Add(-1)
	yield := l.device.Caps.Quirks.Has(provider.YieldWhileSpinning)
	for w.Mode == WaitPoll || w.rounds < spinRounds {
		if yield && (w.rounds > quickRounds || !l.history.quick.Load()) {
			sys.Yield()
		}
		if w.rounds%spinRounds >= spinRounds-2-goschedRounds {
			processors.Store(int32(runtime.GOMAXPROCS(0)))
		}
		// While a P is free, other goroutines run there, and Gosched would only
		// wake a thread for nothing.
		if spinners.Load() >= processors.Load() {
			runtime.Gosched()
			w.rounds += goschedRounds
		}
		if changed() {
			return
		}
	}
}
