package verbs

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// stall queues n calls for peer that end with release, and counts those that run.
func stall(w *Pool, peer Peer, n int, running *atomic.Int32, release <-chan struct{}) {
	for range n {
		w.Go(peer, func() {
			running.Add(1)
			defer running.Add(-1)
			<-release
		})
	}
}

func TestWorkersAreBoundedAndEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w Pool
		var running atomic.Int32
		release := make(chan struct{})
		stall(&w, Peer{}, 1000, &running, release)
		synctest.Wait()
		assert.EqualValues(t, maxWorkersForPeer, running.Load())
		for i := range byte(200) {
			stall(&w, Peer{1, i}, 10, &running, release)
		}
		synctest.Wait()
		assert.EqualValues(t, MaxWorkers, running.Load())
		close(release)
		synctest.Wait()
		assert.Zero(t, w.running)
		assert.Empty(t, w.peers)
	})
}

func TestSilentPeersLeaveAWorkerForAHealthyOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w Pool
		var running atomic.Int32
		release := make(chan struct{})
		defer close(release)
		for i := range byte(MaxWorkers / 2) {
			stall(&w, Peer{1, i}, 1000, &running, release)
		}
		assert.NoError(t, w.Do(t.Context(), Peer{2}, func() error { return nil }, nil))
	})
}

func TestAHealthyPeerHardlyWaitsForHundredsOfSilentOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w Pool
		var calls [240]atomic.Int32
		ctx, stop := context.WithCancel(t.Context())
		for i := range calls {
			go func() {
				for ctx.Err() == nil {
					_ = w.Do(ctx, Peer{1, byte(i)}, func() error { calls[i].Add(1); time.Sleep(time.Second); return nil }, nil)
				}
			}()
		}
		healthyWait := func(after time.Duration) time.Duration {
			time.Sleep(after)
			began := time.Now()
			assert.NoError(t, w.Do(ctx, Peer{2}, func() error { return nil }, nil))
			return time.Since(began)
		}
		assert.Less(t, healthyWait(time.Millisecond), time.Second, "while they are first tried")
		assert.Zero(t, healthyWait(30*time.Second+time.Millisecond), "once they are known")
		for i := range calls {
			assert.Greater(t, calls[i].Load(), int32(1), "a silent peer keeps its turn")
		}
		stop()
		time.Sleep(time.Second)
	})
}

func TestACallThatOutlivesItsContextIsUndoneOrNeverStarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w Pool
		var started, undone atomic.Int32
		failure := errors.New("late")
		for range maxWorkersForPeer + 1 {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			assert.ErrorIs(t, w.Do(ctx, Peer{}, func() error {
				started.Add(1)
				time.Sleep(time.Minute)
				return failure
			}, func(err error) {
				assert.Equal(t, failure, err)
				undone.Add(1)
			}), context.DeadlineExceeded)
			cancel()
		}
		time.Sleep(time.Hour)
		assert.EqualValues(t, maxWorkersForPeer, started.Load())
		assert.EqualValues(t, maxWorkersForPeer, undone.Load())
	})
}
