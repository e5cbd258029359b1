package deadline

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

func TestADeadlineFollowsItsLastSetting(t *testing.T) {
	// A step sets the deadline so many seconds ahead, or clears it at 0, and then waits.
	type step struct {
		Set, Look  bool
		Ahead, Nap int
	}
	steps := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) step {
		return step{rapid.Bool().Draw(t, "set"), rapid.Bool().Draw(t, "look"), rapid.IntRange(-1, 4).Draw(t, "ahead"), rapid.IntRange(0, 3).Draw(t, "nap")}
	}), 1, 20)
	for seed := range 200 {
		synctest.Test(t, func(t *testing.T) {
			var wakes atomic.Int32
			d := Deadline{Wake: func() { wakes.Add(1) }}
			var when time.Time
			passed := func() bool { return !when.IsZero() && !time.Now().Before(when) }
			for i, s := range steps.Example(seed) {
				wasPassed, wakesBefore := passed(), wakes.Load()
				var blocked func() error
				if s.Look {
					blocked = d.Context().Err
				}
				if s.Set {
					if when = time.Now().Add(time.Duration(s.Ahead) * time.Second); s.Ahead == 0 {
						when = time.Time{}
					}
					d.Set(when)
				}
				time.Sleep(time.Duration(s.Nap) * time.Second)
				synctest.Wait()
				switch want := passed(); {
				case d.Passed() != want, s.Look && (d.Context().Err() != nil) != want:
					t.Fatalf("seed %d, step %d: Passed or a fresh context is not %v", seed, i, want)
				case s.Look && (blocked() != nil) != (wasPassed || want):
					t.Fatalf("seed %d, step %d: a blocked call's context has %v", seed, i, blocked())
				case (wakes.Load() > wakesBefore) != (want && (s.Set || !wasPassed)):
					t.Fatalf("seed %d, step %d: %d wake-ups", seed, i, wakes.Load()-wakesBefore)
				}
			}
		})
	}
}

func TestATimerThatWasOvertakenChangesNothing(t *testing.T) {
	d := Deadline{Wake: func() { t.Error("woken") }}
	for _, when := range []time.Time{time.Now().Add(time.Hour), {}} {
		d.Set(when)
		if d.fire(); d.Passed() {
			t.Errorf("%v has passed", when)
		}
	}
}
