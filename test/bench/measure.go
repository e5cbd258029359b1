package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"slices"
	"time"
)

// groupsOf lists each trial once. Trials that a row compares share a group.
func groupsOf(rows []row) (groups [][]*trial) {
	for _, r := range rows {
		var merged []*trial
		for _, t := range []*trial{r.ours.trial, r.peer.trial} {
			if t == nil || slices.Contains(merged, t) {
				continue
			}
			if i := slices.IndexFunc(groups, func(g []*trial) bool { return slices.Contains(g, t) }); i >= 0 {
				merged = append(merged, groups[i]...)
				groups = slices.Delete(groups, i, i+1)
			} else {
				merged = append(merged, t)
			}
		}
		groups = append(groups, merged)
	}
	return groups
}

func shuffled[T any](items []T) []T {
	rand.Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
	return items
}

// calibrate gives a trial the count at which it lasts about runFor. The first few
// dozen milliseconds of a Go process are its slowest, and must not weigh much.
func calibrate(ctx context.Context, r *rig, t *trial, runFor time.Duration) {
	// perftest takes whole batches.
	const multiple = 128
	// The first run also pays for the emulator's translation of the program.
	for range 2 {
		got, err := r.attempt(ctx, t)
		if err != nil {
			return // the rounds will tell
		}
		t.count = max(t.count, int(float64(runFor)/float64(t.pace(got)))/multiple*multiple)
	}
}

func measure(ctx context.Context, r *rig, groups [][]*trial, runFor time.Duration) (samples, error) {
	for _, t := range slices.Concat(groups...) {
		if t.pace != nil && runFor > 0 {
			calibrate(ctx, r, t, runFor)
		}
	}
	measured := samples{}
	var failures []error
	for round := range r.rounds {
		log.Printf("round %d of %d", round+1, r.rounds)
		for _, group := range shuffled(groups) {
			for _, t := range shuffled(group) {
				if t.rare && round >= r.slowRounds {
					continue
				}
				start := time.Now()
				got, err := r.attempt(ctx, t)
				if ctx.Err() != nil {
					return measured, errors.Join(append(failures, errors.New("interrupted"))...)
				}
				if err != nil {
					log.Printf("  %s: %v", t.name, err)
					failures = append(failures, fmt.Errorf("%s failed in round %d", t.name, round+1))
					continue
				}
				log.Printf("  %s: %.1f s, %v", t.name, time.Since(start).Seconds(), got)
				measured.add(t, round, got)
			}
		}
	}
	return measured, errors.Join(failures...)
}
