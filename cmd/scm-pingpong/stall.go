package main

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

// every calls tick at each interval, until stop has returned.
func every(interval time.Duration, tick func()) (stop func()) {
	quit := make(chan struct{})
	go func() {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				tick()
			case <-quit:
				return
			}
		}
	}()
	return func() { quit <- struct{}{} }
}

// withStallTimeout runs work under a context that ends when progress has not
// changed for timeout, so that the loops need no timer for each iteration. It
// counts ticks and not time, so a process that was suspended does not time out.
func withStallTimeout(ctx context.Context, timeout time.Duration, progress *atomic.Int64, work func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	interval := min(timeout/4, time.Second)
	seen, idle := progress.Load(), time.Duration(0)
	defer every(interval, func() {
		idle += interval
		if now := progress.Load(); now != seen {
			seen, idle = now, 0
		} else if idle >= timeout {
			cancel(stallError{timeout, seen})
		}
	})()
	err := work(ctx)
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return context.Cause(ctx)
	}
	return err
}

// stallError reports that a progress counter kept one value for the timeout.
type stallError struct {
	timeout  time.Duration
	progress int64
}

func (e stallError) Error() string {
	return fmt.Sprintf("timed out: nothing came from the peer for %v (see --timeout)", e.timeout)
}
