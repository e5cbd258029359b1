package cr

import (
	"container/list"
	"fmt"
	"os"
	"time"
)

// grace is how long an honest peer may take over bytes that are due at once:
// its request when the listener is full, or the rest of the disconnect word.
const grace = time.Second

// timerQueue holds the records that wait under one limit. Since the limit is
// the same for all, arrival order is deadline order, and starting, stopping
// and finding the next timer take constant time. Poller.mu guards it.
type timerQueue struct {
	limit   time.Duration
	records list.List // of *Record
}

// timer is a record's place in a timerQueue. It is written under both
// Record.mu and Poller.mu, and may be read under either.
type timer struct {
	queue    *timerQueue
	place    *list.Element
	deadline time.Time
}

func (p *Poller) timerQueues() [3]*timerQueue {
	return [...]*timerQueue{&p.requestTimers, &p.handshakeTimers, &p.wordTimers}
}

// startTimer replaces r's timer. It needs r.mu and p.mu.
func (p *Poller) startTimer(r *Record, q *timerQueue) {
	r.timer.stop()
	r.timer = timer{q, q.records.PushBack(r), time.Now().Add(q.limit)}
	p.wakeBy(r.timer.deadline)
}

func (t *timer) stop() {
	if t.queue != nil {
		t.queue.records.Remove(t.place)
		*t = timer{}
	}
}

func (t *timer) expired(now time.Time) bool {
	return t.queue != nil && !t.deadline.After(now)
}

// expireTimers times out the records that are overdue and schedules a wake-up
// for the next.
func (p *Poller) expireTimers(now time.Time) {
	var overdue []*Record
	p.mu.Lock()
	for _, q := range p.timerQueues() {
		for e := q.records.Front(); e != nil; e = e.Next() {
			r := e.Value.(*Record)
			if !r.timer.expired(now) {
				p.wakeBy(r.timer.deadline)
				break
			}
			overdue = append(overdue, r)
		}
	}
	p.mu.Unlock()
	for _, r := range overdue {
		r.step(func() {
			if r.timer.expired(now) {
				r.timeOut()
			}
		})
	}
}

var awaited = [...]string{
	StateConnPending:   "no TCP connection",
	StateRepPending:    "no reply",
	StateRTUPending:    "the reply was not confirmed",
	StateAccepting:     "no request",
	StateAcceptingData: "the request was not answered",
	StateAccepted:      "no confirmation from the dialer",
}

// timeOut needs r.mu.
func (r *Record) timeOut() {
	if r.state == StateConnected {
		r.strayBytes()
		return
	}
	r.mark(fmt.Errorf("%s within %v: %w", awaited[r.state], r.timer.queue.limit, os.ErrDeadlineExceeded))
}
