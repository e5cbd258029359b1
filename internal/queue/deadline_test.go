package queue

import (
	"errors"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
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
			var d Deadline
			var when time.Time
			passed := func() bool { return !when.IsZero() && !time.Now().Before(when) }
			for i, s := range steps.Example(seed) {
				wasPassed := passed()
				var blocked func() error
				if s.Look {
					blocked = d.Context().Err
				}
				if s.Set {
					when = time.Now().Add(time.Duration(s.Ahead) * time.Second)
					if s.Ahead == 0 {
						when = time.Time{}
					}
					require.NoError(t, d.Set(when))
				}
				time.Sleep(time.Duration(s.Nap) * time.Second)
				synctest.Wait()
				if s.Look {
					require.Equal(t, passed(), d.Context().Err() != nil, "a new call, seed %d, step %d", seed, i)
					require.Equal(t, wasPassed || passed(), blocked() != nil, "a blocked call, seed %d, step %d", seed, i)
				}
			}
			require.Equal(t, passed(), d.Context().Err() != nil, "seed %d", seed)
		})
	}
}

func TestATimerThatWasOvertakenChangesNothing(t *testing.T) {
	var d Deadline
	for _, when := range []time.Time{time.Now().Add(time.Hour), {}} {
		require.NoError(t, d.Set(when))
		d.expire()
		require.NoError(t, d.Context().Err())
	}
}

func TestClosedDeadlinesAreClearAndStaySo(t *testing.T) {
	var d Deadlines
	require.NoError(t, d.Set(time.Unix(1, 0)))
	d.Close()
	require.ErrorIs(t, d.Set(time.Unix(1, 0)), net.ErrClosed)
	require.NoError(t, errors.Join(d.Read.Context().Err(), d.Write.Context().Err()))
}
