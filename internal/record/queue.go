package record

import (
	"container/list"
	"context"
)

// Queue holds the records that wait at a listener, oldest first, each as a T. A
// record is in one queue at most, and leaves it when it is marked.
type Queue[T Conn] struct {
	table   *Table
	arrived chan struct{} // holds a token when Next may have something to return
	records list.List     // of *Record
	err     error
}

// NewQueue returns an empty queue for records of t whose Conn is a T.
func NewQueue[T Conn](t *Table) *Queue[T] {
	return &Queue[T]{table: t, arrived: make(chan struct{}, 1)}
}

// Push moves r to the end of the queue. It fails if the queue is closed or r is marked.
func (q *Queue[T]) Push(r *Record) error {
	q.table.mu.Lock()
	defer q.table.mu.Unlock()
	if q.err != nil {
		return q.err
	}
	if r.err == nil {
		r.leaveQueueLocked()
		r.queue, r.place = &q.records, q.records.PushBack(r)
		q.signal()
	}
	return r.err
}

func (r *Record) leaveQueueLocked() {
	if r.queue != nil {
		r.queue.Remove(r.place)
		r.queue, r.place = nil, nil
	}
}

func (q *Queue[T]) signal() {
	select {
	case q.arrived <- struct{}{}:
	default:
	}
}

// Len returns the number of records that wait.
func (q *Queue[T]) Len() int {
	q.table.mu.Lock()
	defer q.table.mu.Unlock()
	return q.records.Len()
}

// Oldest returns the first record, and leaves it in the queue.
func (q *Queue[T]) Oldest() (oldest T, found bool) {
	q.table.mu.Lock()
	defer q.table.mu.Unlock()
	if e := q.records.Front(); e != nil {
		return e.Value.(*Record).conn.(T), true
	}
	return oldest, false
}

// Next waits for the first record and removes it. It fails with ctx's error, or
// with the cause given to Close.
func (q *Queue[T]) Next(ctx context.Context) (next T, err error) {
	for ctx.Err() == nil {
		q.table.mu.Lock()
		first, err := q.records.Front(), q.err
		if first != nil {
			r := first.Value.(*Record)
			r.leaveQueueLocked()
			next = r.conn.(T)
		}
		if err != nil || q.records.Len() > 0 {
			q.signal() // one token may have stood for several callers
		}
		q.table.mu.Unlock()
		if first != nil || err != nil {
			return next, err
		}
		select {
		case <-q.arrived:
		case <-ctx.Done():
		}
	}
	q.signal() // in case this caller has taken the token
	return next, ctx.Err()
}

// Close makes Push and Next fail with cause, and removes and returns the records
// that wait. The first cause stays.
func (q *Queue[T]) Close(cause error) (waiting []T) {
	q.table.mu.Lock()
	defer q.table.mu.Unlock()
	if q.err == nil {
		q.err = cause
	}
	for q.records.Len() > 0 {
		r := q.records.Front().Value.(*Record)
		r.leaveQueueLocked()
		waiting = append(waiting, r.conn.(T))
	}
	q.signal()
	return waiting
}
