package main

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"strings"
	"time"

	"github.com/purerdma/purerdma/ud"
)

const (
	keyHandshake  = "handshake"
	keyClose      = "close"
	keyHeap       = "heap"
	keyPinned     = "pinned"
	keyRings      = "rings"
	keyFDs        = "fds"
	keyGoroutines = "goroutines"
)

// grow opens more and more connections, and measures at each level.
func (a *actor) grow(ctx context.Context) (figures, error) {
	probe, err := a.dial(ctx, echo)
	if err != nil {
		return nil, err
	}
	before, err := a.census()
	if err != nil {
		return nil, err
	}
	got, open := figures{}, 0
	for _, level := range a.levels {
		if err := each(level-open, a.depth, func(int) error { // the adapter keeps them
			_, err := a.dial(ctx, hold)
			return err
		}); err != nil {
			return nil, err
		}
		open = level
		now, err := a.census()
		if err != nil {
			return nil, err
		}
		for key := range now {
			got[at(key, level)] = (now[key] - before[key]) / float64(level)
		}
		if got[at(keyHandshake, level)], err = a.timeHandshakes(ctx); err != nil {
			return nil, err
		}
		start := time.Now()
		if _, err := pingWhile(ctx, probe, func(done int) bool { return done < a.messages }); err != nil {
			return nil, err
		}
		got[at(keyRTT, level)] = microseconds(time.Since(start)) / float64(a.messages)
	}
	return got, nil
}

func (a *actor) timeHandshakes(ctx context.Context) (float64, error) {
	times := make([]float64, a.n)
	for i := range times {
		start := time.Now()
		ep, err := a.dial(ctx, echo) // so that the server closes its end too
		if err != nil {
			return 0, err
		}
		times[i] = microseconds(time.Since(start))
		if err := ep.Close(); err != nil {
			return 0, err
		}
	}
	return median(times), nil
}

// census counts what the process holds, with memory in KiB.
func (a *actor) census() (figures, error) {
	runtime.GC()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	fds, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		return nil, err
	}
	rings, err := ringBytes()
	return figures{
		keyHeap: float64(memory.HeapAlloc) / 1024, keyPinned: float64(a.adapter.Stats().Objects.PinnedBytes) / 1024,
		keyRings: float64(rings) / 1024, keyFDs: float64(len(fds)), keyGoroutines: float64(runtime.NumGoroutine()),
	}, err
}

func ringBytes() (total uint64, err error) {
	maps, err := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		if strings.Contains(line, "/dev/infiniband/") {
			var from, to uint64
			if _, err := fmt.Sscanf(line, "%x-%x", &from, &to); err != nil {
				return 0, err
			}
			total += to - from
		}
	}
	return total, err
}

// closeUD gives an endpoint its peers by sending to one other endpoint under many
// Q_Keys. Each is an address of its own, with a record and an AH.
func (a *actor) closeUD(ctx context.Context) (figures, error) {
	sink, err := a.adapter.NewUD(nil)
	if err != nil {
		return nil, err
	}
	got := figures{}
	for _, peers := range a.levels {
		u, err := a.adapter.NewUD(&ud.Config{MaxPeers: peers})
		if err != nil {
			return nil, err
		}
		for i := range peers {
			if err := u.SendTo(ctx, nil, sink.LocalAddr().WithQKey(uint32(i+1))); err != nil {
				return nil, err
			}
		}
		if made := u.Stats().Peers; made != peers {
			return nil, fmt.Errorf("the endpoint has %d peers, not %d", made, peers)
		}
		start := time.Now()
		if err := u.Close(); err != nil {
			return nil, err
		}
		got[at(keyClose, peers)] = microseconds(time.Since(start)) / float64(peers)
	}
	return got, nil
}
