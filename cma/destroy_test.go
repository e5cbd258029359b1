package cma

import (
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/internal/provider"
)

func serialDestroyer(t *testing.T) *destroyer {
	return newDestroyer(t.Name(), provider.SerialCMDestroy, slog.New(slog.DiscardHandler))
}

func background(work func()) <-chan struct{} {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	return done
}

func TestTheChannelsOfADeviceDestroyOneAtATime(t *testing.T) {
	var running, ran atomic.Int32
	var all sync.WaitGroup
	for range 20 {
		all.Go(func() {
			d := serialDestroyer(t)
			d.hold = time.Hour
			d.run(func() {
				defer running.Add(-1)
				assert.EqualValues(t, 1, running.Add(1))
				time.Sleep(time.Millisecond) // as the kernel does
				ran.Add(1)
			})
		})
	}
	all.Wait()
	assert.EqualValues(t, 20, ran.Load())
}

// The outer commands cannot end before the inner ones have run.
func TestOneDestructionDoesNotBlockTheNextForEver(t *testing.T) {
	serial, parallel := serialDestroyer(t), newDestroyer(t.Name(), 0, nil)
	serial.hold, parallel.hold = time.Millisecond, time.Hour
	for _, d := range []*destroyer{serial, parallel} {
		ran := false
		require.NoError(t, d.await(t.Context(), background(func() { d.run(func() { d.run(func() { ran = true }) }) })))
		assert.True(t, ran)
	}
}

func TestManyStuckDestructionsCostOneTimeLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, release, start := serialDestroyer(t), make(chan struct{}), time.Now()
		first := background(func() { d.run(func() { <-release }) })
		for range 100 {
			assert.ErrorIs(t, d.await(t.Context(), first), os.ErrDeadlineExceeded)
		}
		assert.Equal(t, destroyTimeout, time.Since(start))

		close(release)
		synctest.Wait()
		assert.NoError(t, d.await(t.Context(), background(func() { time.Sleep(3 * destroyTimeout) })), "a long wait with none stuck")
	})
}

func TestHealthyDestructionsSucceedOnceTheStuckOneHasEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, release := serialDestroyer(t), make(chan struct{})
		require.ErrorIs(t, d.await(t.Context(), background(func() { d.run(func() { <-release }) })), errStuck)
		healthy := func() error { return d.await(t.Context(), background(func() { time.Sleep(2 * time.Millisecond) })) }
		require.ErrorIs(t, healthy(), errStuck)
		close(release)
		synctest.Wait()

		// Each begins before the one before it has ended.
		var failed atomic.Int32
		var all sync.WaitGroup
		for range 1000 {
			all.Go(func() {
				if healthy() != nil {
					failed.Add(1)
				}
			})
			time.Sleep(time.Millisecond)
		}
		all.Wait()
		assert.Zero(t, failed.Load())
	})
}
