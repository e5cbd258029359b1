// Package gate has a lock whose waiters can be cancelled.
//
// Endpoints put one before each kind of wait on a completion queue, so that a
// completion wakes two goroutines at most and not the whole herd.
package gate

import (
	"context"
	"sync/atomic"

	"github.com/purerdma/purerdma/uverbs"
)

// Gate admits one goroutine at a time, in the order of their arrival.
type Gate struct {
	turn chan struct{}
	// bypassed is set while a Wait is going round the queue.
	bypassed atomic.Bool
}

// New returns an open gate.
func New() *Gate { return &Gate{turn: make(chan struct{}, 1)} }

// Enter waits for its turn, unless ctx ends first.
func (g *Gate) Enter(ctx context.Context) error {
	select {
	case g.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Leave admits the next goroutine.
func (g *Gate) Leave() { <-g.turn }

// Wait is [uverbs.CQ.WaitUntil] that queues at the gate if done is not true at
// once and somebody else is waiting. With a nil Gate there is no queue.
func (g *Gate) Wait(ctx context.Context, cq *uverbs.CQ, mode uverbs.WaitMode, done func() bool) error {
	switch {
	case g == nil:
	case done():
		return nil
	case len(g.turn) == 0 && g.bypassed.CompareAndSwap(false, true):
		// A lone waiter, which is the usual one, is spared the channel.
		defer g.bypassed.Store(false)
	default:
		if err := g.Enter(ctx); err != nil {
			return err
		}
		defer g.Leave()
	}
	return cq.WaitUntil(ctx, mode, done)
}
