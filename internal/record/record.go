package record

import (
	"container/list"
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"time"
)

// Conn is the manager's side of a record, and usually contains it.
type Conn interface {
	// LocalAddr and RemoteAddr are for the log, and are called on the poller.
	LocalAddr() net.Addr
	RemoteAddr() net.Addr
	// Retire runs on the poller when the record is reaped, before the attachments.
	Retire()
}

// Record is one connection or UD peer, from the start of its handshake until it is
// reaped. All methods are safe for concurrent use, and only Await blocks. A record
// can be marked at any moment, by its UD endpoint or by the poller's closing.
//
// cr.Record is defined as this type, so it must have no exported field.
type Record struct {
	table *Table
	id    uint64
	conn  Conn

	state    State
	reached  State // the last state before Destroy
	err      error // why it was marked
	held     bool
	isReaped bool
	timer    *time.Timer
	attached []func()
	onMark   func()

	disconnectErr error
	onDisconnect  func(error)

	// The queue that the record waits in.
	queue *list.List
	place *list.Element

	// These are made when somebody first waits.
	changed, reaped chan struct{}
}

// ID returns a number that no other record of the table has had. It is not zero.
func (r *Record) ID() uint64 { return r.id }

// Conn returns what was given to Table.Add.
func (r *Record) Conn() Conn { return r.conn }

// State returns the current state.
func (r *Record) State() State {
	r.table.mu.Lock()
	defer r.table.mu.Unlock()
	return r.state
}

// Established reports whether the record has been in Connected.
func (r *Record) Established() bool {
	r.table.mu.Lock()
	defer r.table.mu.Unlock()
	return r.reached >= Connected
}

// Err returns nil until the record is marked, and then the cause.
func (r *Record) Err() error {
	r.table.mu.Lock()
	defer r.table.mu.Unlock()
	return r.err
}

// Advance moves the record to s, which is Connected at most, and reports whether
// it was in a lower state. Connected stops the timer.
func (r *Record) Advance(s State) bool {
	r.table.mu.Lock()
	defer r.table.mu.Unlock()
	if r.state >= s {
		return false
	}
	r.enterLocked(s)
	return true
}

func (r *Record) enterLocked(s State) {
	r.table.counts[r.state]--
	r.table.counts[s]++
	r.state = s
	if s != Destroy {
		r.reached = s
	}
	if s >= Connected {
		r.stopTimerLocked()
	}
	// Nobody waits for the states that the waiter's own side enters.
	if r.changed != nil && s != RepPending {
		close(r.changed)
		r.changed = nil
	}
}

// Await waits until the record has reached s, which is RTUPending or Connected, and
// then returns nil even if it has been marked since. Otherwise it returns the cause
// of the mark. If ctx ends first, it marks the record.
func (r *Record) Await(ctx context.Context, s State) error {
	for {
		r.table.mu.Lock()
		if r.reached >= s {
			r.table.mu.Unlock()
			return nil
		}
		if err := r.err; err != nil {
			r.table.mu.Unlock()
			return err
		}
		if r.changed == nil {
			r.changed = make(chan struct{})
		}
		changed := r.changed
		r.table.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			err := ctx.Err()
			if cause := context.Cause(ctx); cause != err {
				err = fmt.Errorf("%w: %v", err, cause) // which the log would lack
			}
			r.markBelow(s, func(in State) error { return fmt.Errorf("%s: %w", in.Awaited(), err) })
		}
	}
}

// After has the poller run f after d. It replaces the record's one timer, and a
// nil f only stops it. Connected, Disconnected and Destroy stop it too, but it can
// be set again until the record is reaped. f must check the state under its
// manager's lock, since the timer may be replaced while f starts.
func (r *Record) After(d time.Duration, f func()) {
	t := r.table
	t.mu.Lock()
	defer t.mu.Unlock()
	r.stopTimerLocked()
	if f == nil || r.isReaped {
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(d, func() {
		t.Post(func() {
			t.mu.Lock()
			current := r.timer == timer
			t.mu.Unlock()
			if current {
				f()
			}
		})
	})
	r.timer = timer
}

func (r *Record) stopTimerLocked() {
	if r.timer != nil {
		r.timer.Stop()
		r.timer = nil
	}
}

// Expire marks a record that has not reached s within limit, with an error that
// wraps os.ErrDeadlineExceeded, and reports whether it did.
func (r *Record) Expire(s State, limit time.Duration) bool {
	return r.markBelow(s, func(in State) error {
		return fmt.Errorf("%s within %v: %w", in.Awaited(), limit, os.ErrDeadlineExceeded)
	})
}

// Mark moves the record to Destroy and out of its queue, and reports whether this
// call did. cause must not be nil.
func (r *Record) Mark(cause error) bool {
	return r.markBelow(Destroy, func(State) error { return cause })
}

// markBelow is the only way into Destroy.
func (r *Record) markBelow(limit State, cause func(in State) error) bool {
	t := r.table
	t.mu.Lock()
	if r.state >= limit {
		t.mu.Unlock()
		return false
	}
	r.err = cause(r.state)
	if r.state < Connected && r.err != ErrHealthCheck {
		t.failed++
	}
	r.enterLocked(Destroy)
	r.leaveQueueLocked()
	r.scheduleLocked()
	notify := r.onMark
	r.onMark = nil
	t.mu.Unlock()
	if notify != nil {
		notify()
	}
	return true
}

func (r *Record) scheduleLocked() {
	if t := r.table; r.state == Destroy && !r.held && t.closed == nil {
		t.marked = append(t.marked, r)
		t.wakeLocked()
	}
}

// OnMark has f called when the record is marked, or at once if it is. f replaces
// the one before. It runs under the locks of whoever marks, and may take only the table's.
func (r *Record) OnMark(f func()) {
	r.table.mu.Lock()
	marked := r.state == Destroy
	if !marked {
		r.onMark = f
	}
	r.table.mu.Unlock()
	if marked && f != nil {
		f()
	}
}

// Hold keeps the record from being reaped until Unhold, for a manager that still
// has a message to send after the mark. It does nothing once the record is marked.
// A UD endpoint's Close waits for its records, so a connected UD record must not
// stay held.
func (r *Record) Hold() {
	r.table.mu.Lock()
	defer r.table.mu.Unlock()
	r.held = r.held || r.state != Destroy
}

// Unhold undoes Hold. It is idempotent.
func (r *Record) Unhold() {
	r.table.mu.Lock()
	defer r.table.mu.Unlock()
	if r.held {
		r.held = false
		r.scheduleLocked()
	}
}

// Disconnect moves a Connected record to Disconnected, and has the poller call the
// function given to OnDisconnect. cause is nil if the peer closed in good order.
func (r *Record) Disconnect(cause error) {
	t := r.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if r.state != Connected {
		return
	}
	r.disconnectErr = cause
	r.enterLocked(Disconnected)
	t.postLocked(func() {
		t.mu.Lock()
		notify := r.onDisconnect
		r.onDisconnect = nil
		t.mu.Unlock()
		r.log(slog.LevelDebug, "peer disconnected", cause)
		if notify != nil {
			notify(cause)
		}
	})
}

// OnDisconnect has f called at most once with the cause given to Disconnect: on the
// poller, or at once if that has happened. f replaces one that has not run.
func (r *Record) OnDisconnect(f func(error)) {
	r.table.mu.Lock()
	gone, cause := r.reached == Disconnected, r.disconnectErr
	r.onDisconnect = nil
	if !gone && r.state != Destroy {
		r.onDisconnect = f
	}
	r.table.mu.Unlock()
	if gone && f != nil {
		f(cause)
	}
}

// Attach has the poller run release exactly once, when it reaps the record, last
// attachment first. If the record is marked, it returns the cause instead.
func (r *Record) Attach(release func()) error {
	r.table.mu.Lock()
	defer r.table.mu.Unlock()
	if r.err == nil && release != nil {
		r.attached = append(r.attached, release)
	}
	return r.err
}

// Reaped returns a channel that is closed when the poller has dropped the record.
func (r *Record) Reaped() <-chan struct{} {
	r.table.mu.Lock()
	defer r.table.mu.Unlock()
	if r.reaped == nil {
		r.reaped = make(chan struct{})
		if r.isReaped {
			close(r.reaped)
		}
	}
	return r.reaped
}

// reap runs on the poller, once for each record. The fields that it reads without
// the lock do not change after the mark.
func (r *Record) reap() {
	if r.conn != nil {
		r.conn.Retire()
	}
	for _, release := range slices.Backward(r.attached) {
		release()
	}
	if r.reached >= Connected || r.err == ErrHealthCheck {
		r.log(slog.LevelDebug, "record reaped", nil)
	} else {
		r.log(slog.LevelInfo, "handshake failed", r.err)
	}
	t := r.table
	t.mu.Lock()
	defer t.mu.Unlock()
	r.stopTimerLocked()
	r.attached, r.onDisconnect, r.isReaped = nil, nil, true
	delete(t.records, r.id)
	t.counts[Destroy]--
	t.reaped++
	if r.reaped != nil {
		close(r.reaped)
	}
}

func (r *Record) log(level slog.Level, msg string, err error) {
	ctx, logger := context.Background(), r.table.log
	if !logger.Enabled(ctx, level) {
		return
	}
	attrs := []slog.Attr{slog.Uint64("record", r.id)}
	if r.conn != nil {
		attrs = append(attrs, slog.String("local", r.conn.LocalAddr().String()), slog.String("remote", r.conn.RemoteAddr().String()))
	}
	if err != nil {
		attrs = append(attrs, slog.Any("err", err))
	}
	logger.LogAttrs(ctx, level, msg, attrs...)
}
