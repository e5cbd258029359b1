package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/rc"
)

const (
	keyBusyAlone = "alone"
	keyBusyTotal = "total"
	keyBusyLeast = "least"
	keyBusyMean  = "mean"
	keyIdle      = "idle"
)

// keepBusy shows whether spinning starves anything: it plays ping-pong on one
// connection, then on all at once, and then on none.
func (a *actor) keepBusy(ctx context.Context) (figures, error) {
	all := make([]*rc.Endpoint, a.n)
	if err := each(a.n, a.depth, func(i int) (err error) {
		all[i], err = a.dial(ctx, echo)
		return err
	}); err != nil {
		return nil, err
	}
	alone, _, err := a.rates(ctx, all[:1])
	if err != nil {
		return nil, err
	}
	total, least, err := a.rates(ctx, all)
	if err != nil {
		return nil, err
	}
	idle, err := a.idleLoad(ctx, all)
	return figures{keyBusyAlone: alone / 1e3, keyBusyTotal: total / 1e3, keyBusyLeast: least,
		keyBusyMean: total / float64(a.n), keyIdle: 100 * idle}, err
}

// rates returns round trips per second: of all together, and of the slowest.
func (a *actor) rates(ctx context.Context, endpoints []*rc.Endpoint) (total, least float64, err error) {
	var over atomic.Bool
	counts := make([]int, len(endpoints))
	start := time.Now()
	time.AfterFunc(a.duration, func() { over.Store(true) })
	err = each(len(endpoints), len(endpoints), func(i int) (err error) {
		counts[i], err = pingWhile(ctx, endpoints[i], func(done int) bool { return done == 0 || !over.Load() })
		return err
	})
	seconds := time.Since(start).Seconds()
	for _, n := range counts {
		total += float64(n) / seconds
	}
	return total, float64(slices.Min(counts)) / seconds, err
}

// idleLoad returns the share of a CPU that the process takes while every endpoint
// waits for a message, once their first spin is over.
func (a *actor) idleLoad(ctx context.Context, endpoints []*rc.Endpoint) (load float64, err error) {
	ctx, cancel := context.WithCancel(ctx)
	waited := make(chan error)
	go func() {
		waited <- each(len(endpoints), len(endpoints), func(i int) error {
			if _, err := endpoints[i].Recv(ctx, nil); !errors.Is(err, context.Canceled) {
				return fmt.Errorf("an idle Recv returned %v", err)
			}
			return nil
		})
	}()
	time.Sleep(2 * a.duration)
	var before, after unix.Timespec
	err = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &before)
	start := time.Now()
	time.Sleep(a.duration / 2)
	err = errors.Join(err, unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &after))
	load = float64(after.Nano()-before.Nano()) / float64(time.Since(start))
	cancel()
	return load, errors.Join(err, <-waited)
}
