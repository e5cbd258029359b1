package uverbs

import (
	"context"
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A spin is measured in looks at the ring and not by the clock, which can cost
// more than a round trip, and so it scales with the speed of the machine.
const (
	looksPerRound = 128
	spinRounds    = 128

	// A CQ whose waits end within this many rounds spins through them without a
	// system call.
	quickRounds = 12

	// What a turn in the run queue counts for, so that a crowd spins for less.
	turnRounds = 3

	// After this many spins in vain a CQ's waiters sleep at once, but for one
	// wait in probeEvery, which finds out whether traffic has picked up.
	missesAllowed = 4
	probeEvery    = 16
)

var (
	// spinners counts the goroutines of this process that are spinning.
	spinners atomic.Int32
	// processors is GOMAXPROCS as last read; reading it takes a runtime lock.
	processors atomic.Int32
)

// spinHistory is how spinning on one CQ has fared.
type spinHistory struct {
	misses atomic.Uint32
	quick  atomic.Bool // the last spin ended within quickRounds
}

// spin is one wait's allowance.
type spin struct {
	history *spinHistory
	mode    WaitMode
	rounds  int // used so far
	over    bool
}

func (h *spinHistory) start(mode WaitMode) spin {
	return spin{history: h, mode: mode, over: mode >= WaitSleep}
}

func (s *spin) succeeded() {
	if s.rounds == 0 || s.over {
		return
	}
	if s.history.misses.Load() != 0 {
		s.history.misses.Store(0)
	}
	if quick := s.rounds <= quickRounds; s.history.quick.Load() != quick {
		s.history.quick.Store(quick)
	}
}

// until spins until cq has changed or ctx has ended. It returns false once the
// allowance is spent.
func (s *spin) until(ctx context.Context, cq *CQ, seen uint64) bool {
	if s.over {
		return false
	}
	if s.rounds == 0 && s.mode == WaitAuto {
		if misses := s.history.misses.Load(); misses >= missesAllowed && misses%probeEvery != 0 {
			return s.giveUp()
		}
	}
	spinners.Add(1)
	defer spinners.Add(-1)
	for s.mode == WaitPoll || s.rounds < spinRounds {
		s.rounds++
		if cq.watch(seen, looksPerRound) || ctx.Err() != nil {
			return true
		}
		// What we wait for may need this very CPU: Linux 6.12's rxe works in
		// kernel threads, which a spinning thread keeps waiting for their turn.
		if s.rounds > quickRounds || !s.history.quick.Load() {
			_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		}
		if s.rounds%spinRounds >= spinRounds-1-turnRounds {
			processors.Store(int32(runtime.GOMAXPROCS(0)))
		}
		// While a P is free, other goroutines run there, and yielding would
		// only wake a thread for nothing.
		if spinners.Load() >= processors.Load() {
			runtime.Gosched()
			s.rounds += turnRounds
		}
	}
	return s.giveUp()
}

func (s *spin) giveUp() bool {
	s.over = true
	s.history.misses.Add(1)
	return false
}

func init() { processors.Store(int32(runtime.GOMAXPROCS(0))) }
