package adapter

import (
	"context"
	"net"
)

// operation is a call of Do that is in progress.
type operation struct {
	cancel     context.CancelFunc
	prev, next *operation
}

// Do runs an operation that makes something on the adapter. Close ends its
// context and waits for it, so whatever it has handed to Own by then is closed.
func Do[T any](ctx context.Context, b *Base, run func(context.Context) (T, error)) (none T, err error) {
	if err := ctx.Err(); err != nil {
		return none, err
	}
	op := new(operation)
	ctx, op.cancel = context.WithCancel(ctx)
	defer op.cancel()
	if !b.begin(op) {
		return none, net.ErrClosed
	}
	defer b.finish(op)
	made, err := run(ctx)
	if err != nil && b.closing.Err() != nil {
		return none, net.ErrClosed
	}
	return made, err
}

func (b *Base) begin(op *operation) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closing.Err() != nil {
		return false
	}
	if op.next = b.newest; op.next != nil {
		op.next.prev = op
	}
	b.newest = op
	b.operations.Add(1)
	return true
}

func (b *Base) finish(op *operation) {
	b.mu.Lock()
	if op.next != nil {
		op.next.prev = op.prev
	}
	if op.prev != nil {
		op.prev.next = op.next
	} else {
		b.newest = op.next
	}
	b.mu.Unlock()
	b.operations.Done()
}

// endOperations refuses new operations, and ends and waits for those in progress.
func (b *Base) endOperations() {
	b.mu.Lock()
	b.startClose()
	for op := b.newest; op != nil; op = op.next {
		op.cancel()
	}
	b.mu.Unlock()
	b.operations.Wait()
}
