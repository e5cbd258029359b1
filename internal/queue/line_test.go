package queue

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWaitersEnterOneAtATimeInOrderAndMayGiveUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var lock sync.Mutex
		var line Line
		enter := func(ctx context.Context) error {
			lock.Lock()
			defer lock.Unlock()
			return line.Enter(ctx, &lock)
		}
		require.NoError(t, enter(t.Context()))
		impatient, cancel := context.WithCancel(t.Context())
		entered := make(chan int, 3)
		for i, ctx := range []context.Context{t.Context(), impatient, t.Context()} {
			go func() {
				if err := enter(ctx); err == nil {
					entered <- i
				} else {
					assert.Equal(t, context.Canceled, err)
				}
			}()
			synctest.Wait()
		}
		cancel()
		for _, next := range []int{0, 2} {
			synctest.Wait()
			require.Empty(t, entered, "a waiter came in during another's turn")
			lock.Lock()
			line.Leave()
			lock.Unlock()
			assert.Equal(t, next, <-entered)
		}
		assert.False(t, line.Empty())
		line.Leave()
		assert.True(t, line.Empty())
	})
}

// leaveOnLock ends the turn just before a waiter that has given up gets the lock back.
type leaveOnLock struct{ *Line }

func (l leaveOnLock) Lock() { l.Leave() }
func (leaveOnLock) Unlock() {}

func TestATurnThatComesTooLateIsNotLeftBehind(t *testing.T) {
	var line Line
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.NoError(t, line.Enter(ctx, nil), "an empty line needs no wait")
	require.Equal(t, context.Canceled, line.Enter(ctx, leaveOnLock{&line}))
	assert.True(t, line.Empty())
	assert.Empty(t, line.turn)
}
