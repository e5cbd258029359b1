package adapter

import (
	"errors"
	"io"
	"sync"
	"time"
)

// Child is a place among the things that Close closes. It exists before the
// thing does, so that the thing can be built with Disown as its last step.
type Child struct {
	base   *Base
	closer io.Closer
}

// NewChild returns an empty place, which needs no cleaning up.
func (b *Base) NewChild() *Child { return &Child{base: b} }

// Own has the adapter close closer, whose Close must be idempotent and wait for
// a call in progress. It belongs inside Do, before anybody else can close it.
func (c *Child) Own(closer io.Closer) {
	c.base.mu.Lock()
	defer c.base.mu.Unlock()
	c.closer, c.base.children[c] = closer, true
}

// Disown undoes Own.
func (c *Child) Disown() {
	c.base.mu.Lock()
	defer c.base.mu.Unlock()
	delete(c.base.children, c)
}

// closeAll closes a few at a time, since each takes a thread while the kernel
// works. If those linger, it starts all the rest, so that their waits overlap.
func closeAll(closers []io.Closer) error {
	const atOnce, patience = 4, 250 * time.Millisecond
	errs := make([]error, len(closers))
	finished := make(chan struct{}, len(closers))
	var all sync.WaitGroup
	stalled := false
	for i, closer := range closers {
		if i >= atOnce && !stalled {
			select {
			case <-finished:
			case <-time.After(patience):
				stalled = true
			}
		}
		all.Go(func() {
			errs[i] = closer.Close()
			finished <- struct{}{}
		})
	}
	all.Wait()
	return errors.Join(errs...)
}
