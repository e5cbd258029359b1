package cma

import (
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

func TestDestructionsTakeTurns(t *testing.T) {
	var running atomic.Int32
	var all sync.WaitGroup
	for range 20 {
		all.Go(func() {
			err := inTurn(time.Hour, time.Hour, func() error {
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

func TestAStuckDestructionHoldsUpNeitherOthersNorItsCaller(t *testing.T) {
	release := make(chan struct{})
	defer close(release)
	stuck := func() error { <-release; return nil }

	// The outer one would wait for an hour, were the inner one not given its turn.
	err := inTurn(time.Millisecond, time.Hour, func() error { return inTurn(0, 0, stuck) })
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %v, want a timeout", err)
	}
}
