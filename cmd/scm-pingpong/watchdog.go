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

// watched runs work under a context that ends once progress has stood still for
// timeout. That spares the loops a timer for each iteration. It counts ticks and
// not time, so a process that was suspended does not blame its peer.
func watched(ctx context.Context, timeout time.Duration, progress *atomic.Int64, work func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	interval := min(timeout/4, time.Second)
	var seen int64
	var idle time.Duration
	defer every(interval, func() {
		if now := progress.Load(); now != seen {
			seen, idle = now, 0
		} else if idle += interval; idle >= timeout {
			cancel(timeoutError(timeout))
		}
	})()
	return withCause(ctx, work(ctx))
}

// timeoutError is a peer's silence for that long.
type timeoutError time.Duration

func (e timeoutError) Error() string {
	return fmt.Sprintf("timed out: nothing came from the peer for %v (see --timeout)", time.Duration(e))
}

// withCause replaces the error of a cancelled call with the reason for it.
func withCause(ctx context.Context, err error) error {
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return context.Cause(ctx)
	}
	return err
}
