package cma

import (
	"errors"
	"io"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func testTurns(device string) *turns { return newTurns(device, slog.New(slog.DiscardHandler)) }

func TestTheChannelsOfADeviceTakeTurns(t *testing.T) {
	var running atomic.Int32
	var all sync.WaitGroup
	for range 20 {
		all.Go(func() {
			turns := testTurns(t.Name())
			turns.length = time.Hour
			err := turns.take(func() error {
				defer running.Add(-1)
				if running.Add(1) > 1 {
					return errors.New("two ran at once")
				}
				time.Sleep(time.Millisecond) // as the kernel does
				return io.EOF
			})
			if err != io.EOF {
				t.Errorf("got %v, want the commands' own result", err)
			}
		})
	}
	all.Wait()
}

func TestAStuckTurnEnds(t *testing.T) {
	turns := testTurns(t.Name())
	turns.length = time.Millisecond
	// The outer commands cannot end before the inner ones have had their turn.
	nested := startTask(func() error {
		return turns.take(func() error { return turns.take(func() error { return io.EOF }) })
	})
	if err := turns.await(nested); err != io.EOF {
		t.Errorf("got %v, want the inner commands' result", err)
	}
}

func TestManyStuckDestructionsCostOneTimeLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		turns, release, start := testTurns(t.Name()), make(chan struct{}), time.Now()
		first := startTask(func() error { return turns.take(func() error { <-release; return nil }) })
		for range 100 {
			err := turns.await(startTask(func() error { <-first.done; return nil }))
			if !errors.Is(err, os.ErrDeadlineExceeded) {
				t.Errorf("got %v, want a timeout", err)
			}
		}
		if took := time.Since(start); took != destroyTimeout {
			t.Errorf("the waits took %v, want %v", took, destroyTimeout)
		}

		close(release)
		synctest.Wait()
		slow := startTask(func() error { time.Sleep(3 * destroyTimeout); return io.EOF })
		if err := turns.await(slow); err != io.EOF {
			t.Errorf("once none is stuck, a long wait gave %v, want the task's result", err)
		}
	})
}
