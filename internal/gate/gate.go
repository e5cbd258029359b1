// Package gate has a lock whose waiters can be cancelled.
//
// Endpoints put one before each kind of wait on a completion queue, so that a
// completion wakes one goroutine of a queue of them and not the whole herd.
package gate

import (
	"context"

	"github.com/purerdma/purerdma/uverbs"
)

// Gate admits one goroutine at a time, in the order of their arrival.
type Gate chan struct{}

// New returns an open gate.
func New() Gate { return make(Gate, 1) }

// Enter waits for its turn, unless ctx ends first.
func (g Gate) Enter(ctx context.Context) error {
	select {
	case g <- struct{}{}:
		return nil
	default:
	}
	select {
	case g <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Leave admits the next goroutine.
func (g Gate) Leave() { <-g }

// Wait is [uverbs.CQ.WaitUntil] that queues at the gate if done is not true at
// once. With a nil Gate there is no queue.
func (g Gate) Wait(ctx context.Context, cq *uverbs.CQ, mode uverbs.WaitMode, done func() bool) error {
	if g != nil {
		if done() {
			return nil
		}
		if err := g.Enter(ctx); err != nil {
			return err
		}
		defer g.Leave()
	}
	return cq.WaitUntil(ctx, mode, done)
}
