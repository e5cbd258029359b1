package cm

import (
	"context"
	"net"

	"github.com/purerdma/purerdma/internal/verbs"
)

// run runs an operation that makes something on the adapter. Close ends its
// context and waits for it, and then closes whatever it has passed to own.
func run[T any](ctx context.Context, a *adapter, operation func(context.Context) (T, error)) (none T, err error) {
	if err := ctx.Err(); err != nil {
		return none, err
	}
	a.mu.Lock()
	if a.closing.Err() != nil {
		a.mu.Unlock()
		return none, net.ErrClosed
	}
	a.operations.Add(1)
	a.mu.Unlock()
	defer a.operations.Done()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(a.closing, cancel)()
	made, err := operation(ctx)
	if err != nil && a.closing.Err() != nil {
		return none, net.ErrClosed
	}
	return made, err
}

// setup runs the kernel calls that make and connect endpoints, so that a caller
// can leave one behind and threads stay few. It is not verbs.Workers, because
// closing an endpoint waits for those.
var setup verbs.Pool

// noPeer is the key in setup of the calls that wait for no other host.
var noPeer verbs.Peer

// offload returns the result of call, or ctx's error as soon as that ends. Then call
// either never starts, or undo gets what it has made. It belongs inside run.
func offload[T any](ctx context.Context, a *adapter, peer verbs.Peer, call func() (T, error), undo func(T)) (none T, _ error) {
	var made T
	a.operations.Add(1)
	if err := setup.Await(ctx, peer, func() (err error) {
		made, err = call()
		return err
	}, func(err error) {
		if err == nil {
			undo(made)
		}
	}, a.operations.Done); err != nil {
		return none, err
	}
	return made, nil
}

// cleanUp runs free, which undoes a failed operation, as [verbs.AwaitCleanUp] says. It
// belongs inside run.
func (a *adapter) cleanUp(ctx context.Context, peer verbs.Peer, free func()) {
	done := make(chan struct{})
	a.operations.Add(1)
	setup.Go(peer, func() {
		defer a.operations.Done()
		defer close(done)
		free()
	})
	verbs.AwaitCleanUp(ctx, done)
}
