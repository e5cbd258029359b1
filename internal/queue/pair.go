// Package queue is what the endpoints of packages rc and ud share: the state of
// their work queues and buffers, the waiting for them, and deadlines.
//
// Unless it says otherwise, a method needs the lock of the endpoint's lane.
package queue

import (
	"context"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/verbs"
)

// Pair is a QP whose two work queues complete on one lane. T is what its endpoint
// notes of each send.
type Pair[T any] struct {
	Lane *verbs.Lane
	QP   *verbs.QP
	Wait verbs.WaitMode

	Sends    Sends[T]
	Receives Receives
	// Calls that wait for room in Sends, and for a message, take turns here.
	Senders, Receivers Line

	// Polled is the destination of Lane.Poll.
	Polled [8]provider.Completion
}

// Await returns once done has returned true, or with the error of
// [verbs.Lane.Wait]. done runs under the lock, and must first empty the CQ. If
// line is not nil, the caller waits for its turn there before done is called.
func (p *Pair[T]) Await(ctx context.Context, line *Line, done func() bool) error {
	if line != nil {
		if err := line.Enter(ctx, p.Lane); err != nil {
			return err
		}
		defer line.Leave()
	}
	w := verbs.Waiter{Mode: p.Wait}
	for !done() {
		if err := p.Lane.Wait(ctx, &w); err != nil {
			return err
		}
	}
	p.Lane.Satisfied(&w)
	return nil
}

// quick is apart from verbs.Workers, whose calls may all be waiting for silent
// neighbours.
var quick verbs.Pool

// Go queues kernel calls that wait for no peer: a query, or a QP change that sets
// no path. The process runs four at a time. It may be called with or without the lock.
func Go(calls func()) { quick.Go(verbs.Peer{}, calls) }
