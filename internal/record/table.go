// Package record keeps the connection records of an adapter: their states,
// timers, counts and queues, and the reaper. It has no socket and no verb.
//
// Every record ends the same way: it is marked [Destroy], and the poller, which
// is the one goroutine that calls [Table.RunDue], runs what was attached to it
// exactly once and drops it.
//
// One lock guards a table with its records and queues. It comes after every
// other lock, and no caller's function runs under it.
package record

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"time"
)

// The causes that records of every manager are marked with.
var (
	ErrPeerLeft = errors.New("peer left before the handshake was complete")
	// ErrHealthCheck is for a peer that leaves before its first byte. That is no failure.
	ErrHealthCheck    = fmt.Errorf("%w, and had sent nothing", ErrPeerLeft)
	ErrDestroyed      = fmt.Errorf("record was destroyed: %w", net.ErrClosed)
	ErrRejected       = fmt.Errorf("request was rejected: %w", net.ErrClosed)
	ErrListenerClosed = fmt.Errorf("listener was closed: %w", net.ErrClosed)
)

// The defaults of every manager's configuration.
const (
	HandshakeTimeout = 20 * time.Second
	KeepAlive        = 30 * time.Second
	MaxPending       = 1024
)

// reapBatch is how many records one RunDue reaps, so that freeing an endpoint
// with many peers does not stall handshakes.
const reapBatch = 64

// Table holds the records that are not yet reaped.
type Table struct {
	log  *slog.Logger
	wake func()

	mu             sync.Mutex
	closed         error // why no record is added
	lastID         uint64
	records        map[uint64]*Record
	due            []func()
	marked         []*Record // and not held
	woken          bool      // wake has been called since the last RunDue
	counts         [Destroy + 1]int
	reaped, failed uint64
}

// NewTable returns an empty table. wake must make the poller call RunDue. It runs
// under the table's lock, and must not block.
func NewTable(log *slog.Logger, wake func()) *Table {
	return &Table{log: log, wake: wake, records: map[uint64]*Record{}}
}

// Add enters r, a zero Record, in state s. conn is nil for a record that stands
// for no handshake. Once the table is stopped Add fails, and r is marked and reaped.
func (t *Table) Add(r *Record, s State, conn Conn) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lastID++
	r.table, r.id, r.conn, r.state, r.reached = t, t.lastID, conn, s, s
	if t.closed != nil {
		r.state, r.err, r.isReaped = Destroy, t.closed, true
		return t.closed
	}
	t.records[r.id] = r
	t.counts[s]++
	return nil
}

// Find returns the Conn of the record with that ID, or nil if it has been reaped.
func (t *Table) Find(id uint64) Conn {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r := t.records[id]; r != nil {
		return r.conn
	}
	return nil
}

// Post has the poller run f, unless the table is stopped first.
func (t *Table) Post(f func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.postLocked(f)
}

func (t *Table) postLocked(f func()) {
	if t.closed == nil {
		t.due = append(t.due, f)
		t.wakeLocked()
	}
}

func (t *Table) wakeLocked() {
	if !t.woken {
		t.woken = true
		t.wake()
	}
}

// RunDue runs posted functions and expired timers, and reaps marked records. It
// reports whether the table is still open. If not, the poller must call ReapAll.
func (t *Table) RunDue() (open bool) {
	t.mu.Lock()
	if t.closed != nil {
		t.mu.Unlock()
		return false
	}
	due, marked := t.due, t.marked
	t.due, t.marked, t.woken = nil, nil, false
	if len(marked) > reapBatch {
		marked, t.marked = marked[:reapBatch], marked[reapBatch:]
		t.wakeLocked()
	}
	t.mu.Unlock()
	for _, f := range due {
		f()
	}
	for _, r := range marked {
		r.reap()
	}
	return true
}

// Stop makes Add fail with cause, and wakes the poller. The first cause stays.
func (t *Table) Stop(cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed == nil {
		t.closed = cause
		t.wakeLocked()
	}
}

// Err returns the cause given to Stop, or nil.
func (t *Table) Err() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.closed
}

// ReapAll marks and reaps every record of a stopped table, held or not.
func (t *Table) ReapAll() {
	t.mu.Lock()
	cause, records := t.closed, slices.Collect(maps.Values(t.records))
	t.due, t.marked = nil, nil
	t.mu.Unlock()
	// Mark all before reaping any: an attachment may wait for a caller that is
	// blocked on another record.
	for _, r := range records {
		r.Mark(cause)
	}
	for _, r := range records {
		r.reap()
	}
}

// Stats is a snapshot of a table's counts.
type Stats struct {
	// Records counts the records that are not yet reaped, by state.
	Records [Destroy + 1]int
	// Failed counts the records that were marked before they were connected, but
	// for health checks.
	Reaped, Failed uint64
}

// Stats returns the current counts.
func (t *Table) Stats() Stats {
	t.mu.Lock()
	defer t.mu.Unlock()
	return Stats{t.counts, t.reaped, t.failed}
}

// Ref lets a public type that embeds it lend its table to this module, through
// TableOf, without an exported method.
type Ref struct{ t *Table }

// Owner is a type that embeds a Ref.
type Owner interface{ recordTable() *Table }

func (r Ref) recordTable() *Table { return r.t }

// Ref returns a reference to t.
func (t *Table) Ref() Ref { return Ref{t} }

// TableOf returns the table that o refers to.
func TableOf(o Owner) *Table { return o.recordTable() }
