package queue

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Deadlines holds the two deadlines of a net.Conn or net.PacketConn. Its methods
// and theirs need no lock.
type Deadlines struct{ Read, Write Deadline }

// Set moves both deadlines.
func (d *Deadlines) Set(when time.Time) error {
	if err := d.Read.Set(when); err != nil {
		return err
	}
	return d.Write.Set(when)
}

// Close clears both deadlines for good.
func (d *Deadlines) Close() {
	d.Read.close()
	d.Write.close()
}

// Deadline is a time after which calls fail, and which may move while they wait.
// Testing it reads no clock.
type Deadline struct {
	// current is replaced only after it was cancelled. It is stored under mu.
	current atomic.Pointer[cancelable]
	passed  atomic.Bool // stored under mu, before current is cancelled

	mu     sync.Mutex
	when   time.Time
	timer  *time.Timer
	closed bool
}

type cancelable struct {
	ctx    context.Context
	cancel context.CancelFunc
}

// Context returns a context that is cancelled when the deadline passes.
func (d *Deadline) Context() context.Context {
	if d.current.Load() == nil {
		d.expire()
	}
	return d.current.Load().ctx
}

// Passed reports whether the deadline has passed. It is quicker than asking the Context.
func (d *Deadline) Passed() bool { return d.passed.Load() }

// Set moves the deadline, and the zero time clears it. It returns [net.ErrClosed]
// after [Deadlines.Close].
func (d *Deadline) Set(when time.Time) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return net.ErrClosed
	}
	d.when = when
	d.update()
	return nil
}

func (d *Deadline) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.when, d.closed = time.Time{}, true
	d.update()
}

// expire reads the clock again, since a Set may have overtaken the timer.
func (d *Deadline) expire() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.update()
}

// update makes the timer and the context agree with when. It needs d.mu.
func (d *Deadline) update() {
	var left time.Duration
	if !d.when.IsZero() {
		left = time.Until(d.when)
	}
	switch {
	case left > 0 && d.timer == nil:
		d.timer = time.AfterFunc(left, d.expire)
	case left > 0:
		d.timer.Reset(left)
	case d.timer != nil:
		d.timer.Stop()
	}
	passed, c := !d.when.IsZero() && left <= 0, d.current.Load()
	d.passed.Store(passed)
	if c == nil || !passed && c.ctx.Err() != nil {
		c = new(cancelable)
		c.ctx, c.cancel = context.WithCancel(context.Background())
	}
	if passed {
		c.cancel()
	}
	d.current.Store(c)
}
