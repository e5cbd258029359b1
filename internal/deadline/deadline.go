// Package deadline keeps the deadlines of a net.Conn or net.PacketConn.
package deadline

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// Deadline is a time after which calls fail, and which may move while they
// wait. Testing it reads no clock. It is safe for concurrent use.
type Deadline struct {
	// Wake, if set before first use, is called when the deadline passes.
	Wake func()

	passed atomic.Bool
	mu     sync.Mutex
	when   time.Time
	timer  *time.Timer
	ctx    context.Context
	cancel context.CancelFunc
}

// Passed reports whether the deadline has passed.
func (d *Deadline) Passed() bool { return d.passed.Load() }

// Context returns a context that is cancelled when the deadline passes.
func (d *Deadline) Context() context.Context {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ctx == nil {
		if d.ctx, d.cancel = context.WithCancel(context.Background()); d.Passed() {
			d.cancel()
		}
	}
	return d.ctx
}

// Set moves the deadline. The zero time clears it and stops its timer.
func (d *Deadline) Set(when time.Time) {
	d.mu.Lock()
	d.when = when
	d.updateAndUnlock()
}

// fire looks at the time again, since a Set may have overtaken the timer.
func (d *Deadline) fire() {
	d.mu.Lock()
	d.updateAndUnlock()
}

func (d *Deadline) updateAndUnlock() {
	var left time.Duration
	if !d.when.IsZero() {
		left = time.Until(d.when)
	}
	switch {
	case left > 0 && d.timer == nil:
		d.timer = time.AfterFunc(left, d.fire)
	case left > 0:
		d.timer.Reset(left)
	case d.timer != nil:
		d.timer.Stop()
	}
	passed := !d.when.IsZero() && left <= 0
	d.passed.Store(passed)
	if d.ctx != nil && passed {
		d.cancel()
	} else if d.ctx != nil && d.ctx.Err() != nil {
		d.ctx = nil
	}
	d.mu.Unlock()
	if passed && d.Wake != nil {
		d.Wake()
	}
}
