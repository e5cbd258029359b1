package verbs

import (
	"regexp"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Each lock is new and near the end of its mutex's turns, so that both changes happen
// under contention many times.
func TestALaneLockExcludes(t *testing.T) {
	const goroutines, turns = 4, 50
	for round := range 500 {
		lock := laneLock{turns: muTurns - 1 - round%turns}
		var all sync.WaitGroup
		count := 0
		for range goroutines {
			all.Go(func() {
				for turn := range turns {
					lock.Lock()
					before := count
					if turn == turns/2 {
						runtime.Gosched()
					}
					count = before + 1
					lock.Unlock()
				}
			})
		}
		all.Wait()
		require.Equal(t, goroutines*turns, count)
	}
}

func TestALaneLockBecomesAMutexOnlyWhenAGoroutineWaits(t *testing.T) {
	var lock laneLock
	lock.Lock()
	lock.Unlock() //nolint:staticcheck // an empty section is the point
	lock.Lock()
	require.False(t, lock.usesMu.Load())

	entered := make(chan bool)
	go func() {
		lock.Lock()
		defer lock.Unlock()
		entered <- lock.usesMu.Load()
	}()
	for !lock.contended.Load() {
		runtime.Gosched()
	}
	select {
	case <-entered:
		t.Fatal("two goroutines hold the lock")
	default:
	}
	lock.Unlock()
	require.True(t, <-entered)
}

func TestALaneLockGetsQuickAgain(t *testing.T) {
	var lock laneLock
	lock.lockMu()
	for range muTurns - 1 {
		lock.Unlock()
		require.True(t, lock.usesMu.Load())
		lock.Lock()
	}
	lock.Unlock()
	lock.Lock()
	require.False(t, lock.usesMu.Load())
	require.True(t, lock.mu.TryLock())
}

// A CQ's resize holds the lock across a command to the firmware.
func TestAGoroutineSleepsWhileALaneLockIsHeldForLong(t *testing.T) {
	var lock laneLock
	var waiter sync.WaitGroup
	lock.Lock()
	waiter.Go(func() {
		lock.Lock()
		defer lock.Unlock()
	})
	asleep := regexp.MustCompile(`\[sleep\]:\n(.+\n)*.*lockMu`)
	assert.Eventually(t, func() bool {
		stacks := make([]byte, 1<<20)
		return asleep.Match(stacks[:runtime.Stack(stacks, true)])
	}, 10*time.Second, time.Millisecond)
	lock.Unlock()
	waiter.Wait()
}
