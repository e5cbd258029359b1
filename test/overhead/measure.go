package main

import (
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/purerdma/purerdma/test/fixture/model"
)

// A turn is short, so that the two sides of a ratio meet the machine in the same
// state. One that is timed by the clock is longer, since it includes a wake-up.
const (
	shortTurn, longTurn = 2 * time.Millisecond, 10 * time.Millisecond
	turnTimeout         = 30 * time.Second
)

// A trial is one row on two sets of QPs, with its figures of each round.
type trial struct {
	row
	loops [2]loop
	each  time.Duration // about what the work takes, a thousand times

	ours, theirs, speed []float64
	// The rate on two goroutines, or in two processes, over the rate on one.
	ourGain, theirGain []float64
}

// prepare makes each row's queues and then idles the model. A row has a device of
// its own, so that its QPs have private registers, as libmlx5's do.
func prepare(rows []row) (trials []*trial, err error) {
	err = model.SetTrace(true)
	if err != nil {
		return nil, err
	}
	for _, row := range rows {
		t := &trial{row: row}
		r, err := newRig()
		for i := 0; i < len(t.loops) && err == nil; i++ {
			t.loops[i], err = row.prepare(r)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", row.name, err)
		}
		trials = append(trials, t)
	}
	return trials, errors.Join(model.SetTrace(false), model.SetMode(model.Idle))
}

// measure does rounds until the time is up, and at least one.
func measure(trials []*trial, peers [2]*peer, s settings) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	stuck := time.AfterFunc(turnTimeout, func() { log.Fatal("a call waits for a completion that the benchmark has not written") })
	defer stuck.Stop()
	for start := time.Now(); ; {
		for _, t := range trials {
			stuck.Reset(turnTimeout)
			err := t.compare(peers[0])
			if err == nil && s.scaling {
				err = t.scale(peers)
			}
			if err != nil {
				return fmt.Errorf("%s: %w", t.name, err)
			}
		}
		if time.Since(start) >= s.time {
			return nil
		}
	}
}

func (t *trial) count(turn time.Duration) int {
	return (int(1000*turn/max(t.each, 1))/batchSize + 1) * batchSize
}

func threadTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now) // it fails only for an unknown clock
	return time.Duration(now.Nano())
}

// compare takes one turn of ours and one of libmlx5's, in a random order.
func (t *trial) compare(libmlx5 *peer) (err error) {
	run := func(count int) (time.Duration, error) {
		start := threadTime()
		err := t.loops[0](count)
		return threadTime() - start, err
	}
	if t.each == 0 {
		t.each, err = run(1024)
		if err != nil {
			return err
		}
	}
	count := t.count(shortTurn)
	var ours, theirs time.Duration
	var ourErr, theirErr error
	inRandomOrder(func() { ours, ourErr = run(count) }, func() { theirs, theirErr = libmlx5.run(t.libmlx5, count) })
	t.each = 1000 * ours / time.Duration(count)
	t.ours = append(t.ours, float64(ours)/float64(count))
	t.theirs = append(t.theirs, float64(theirs)/float64(count))
	t.speed = append(t.speed, float64(theirs)/float64(ours))
	return errors.Join(ourErr, theirErr)
}

// scale times the work alone and twice at once by the clock, since a goroutine that
// waits for a lock uses no processor. libmlx5's processes share nothing, so their
// gain is what the machine allows.
func (t *trial) scale(peers [2]*peer) error {
	count := t.count(longTurn)
	var errs [2]error
	gain := func(work func(i int) error) float64 {
		var took [2]time.Duration
		timed := func(workers int) func() {
			return func() {
				var all sync.WaitGroup
				start := time.Now()
				for i := range workers {
					all.Go(func() { errs[i] = errors.Join(errs[i], work(i)) })
				}
				all.Wait()
				took[workers-1] = time.Since(start)
			}
		}
		inRandomOrder(timed(1), timed(2))
		return 2 * float64(took[0]) / float64(took[1])
	}
	t.ourGain = append(t.ourGain, gain(func(i int) error { return t.loops[i](count) }))
	t.theirGain = append(t.theirGain, gain(func(i int) error {
		_, err := peers[i].run(t.libmlx5, count)
		return err
	}))
	return errors.Join(errs[:]...)
}

func inRandomOrder(a, b func()) {
	if rand.IntN(2) == 0 {
		a, b = b, a
	}
	a()
	b()
}
