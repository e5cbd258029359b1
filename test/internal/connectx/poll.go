package connectx

import (
	"cmp"
	"container/heap"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// A store to a doorbell wakes nobody, so the poller looks for it. It sleeps for
// a fraction of the time since the device last had work, and for good while no
// queue can be rung.
const (
	shortestSleep = 20 * time.Microsecond
	longestSleep  = 100 * time.Millisecond
	sleepFraction = 16
)

// A poller is the state of the device's work between commands.
type poller struct {
	mode       Mode
	wake       chan struct{}
	lastBusy   time.Time
	pass, scan uint64 // counters that tell cached answers from fresh ones
	polls      uint64 // how often the poller has woken
	ready      []*qp  // have work that can be done now
	retries    retryHeap
	failed     map[*qp]bool // in the error state, where a receive is flushed without a doorbell
	flushScans budget
	backlogged map[*eventFile]bool
}

// A budget limits work that grows with the number of queues to a share of the time.
type budget struct{ next time.Time }

func (b *budget) spend(share time.Duration, work func()) {
	start := time.Now()
	if start.Before(b.next) {
		return
	}
	work()
	// The bound keeps a pass in which the model was descheduled from stalling it.
	b.next = start.Add(min(time.Since(start)*share, share*time.Millisecond))
}

// stir makes the poller look often again.
func (p *poller) stir() {
	p.lastBusy = time.Now()
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

func (m *model) poll() {
	// Both settings only shorten the latency: the default timer slack is longer
	// than the shortest sleep, and a short slice preempts programs that spin.
	runtime.LockOSThread()
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, 1000, 0, 0, 0)
	if attr, err := unix.SchedGetAttr(0, 0); err == nil {
		attr.Runtime = 100_000
		_ = unix.SchedSetAttr(0, attr, 0)
	}
	timer := time.NewTimer(0)
	for {
		m.mu.Lock()
		sleep := time.Hour
		m.polls++
		if m.mode == Running && (slices.ContainsFunc(m.devices, (*device).hasQueues) || len(m.backlogged) > 0) {
			m.pass++
			if m.step() {
				m.lastBusy = time.Now()
			}
			sleep = min(max(time.Since(m.lastBusy)/sleepFraction, shortestSleep), longestSleep)
			if len(m.retries) > 0 {
				sleep = min(sleep, max(time.Until(m.retries[0].retryAt), shortestSleep))
			}
			if len(m.ready) > 0 {
				sleep = 0
			}
		}
		m.mu.Unlock()
		if sleep < time.Millisecond { // the runtime's timers are no finer
			_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(sleep))), nil)
			continue
		}
		timer.Reset(sleep)
		select {
		case <-timer.C:
		case <-m.wake:
		}
	}
}

// hasQueues relies on each QP's having a CQ.
func (d *device) hasQueues() bool { return len(d.cqs) > 0 }

// step is one pass of the running device. It reports whether there was new work.
func (m *model) step() (busy bool) {
	busy = m.collectDoorbells(false)
	for now := time.Now(); len(m.retries) > 0 && !m.retries[0].retryAt.After(now); {
		m.retries[0].retryNow()
	}
	if len(m.failed) > 0 {
		m.flushScans.spend(50, m.findReceivesToFlush)
	}
	return m.runQueues() || busy
}

func (m *model) collectDoorbells(thorough bool) (rung bool) {
	for f := range m.backlogged {
		f.flush()
	}
	for _, x := range m.contexts {
		if x.dev.state != working {
			continue
		}
		for _, v := range x.views {
			rung = v.collect() || rung
			if u := v.uar; !u.qpsRung && !u.cqsRung {
				continue
			} else if thorough || len(u.qps)+len(u.cqs) <= 16 {
				u.scan()
			} else {
				u.scans.spend(4, u.scan)
			}
		}
	}
	return rung
}

func (m *model) findReceivesToFlush() {
	m.scan++
	for q := range m.failed {
		if uint16(q.record.peek(recvWord, m.scan)) != q.rq.fetched {
			q.schedule()
		}
	}
}

func (q *qp) schedule() {
	if !q.scheduled {
		q.scheduled = true
		q.ctx.m.ready = append(q.ctx.m.ready, q)
	}
}

func sortQPs(qps []*qp) []*qp {
	slices.SortFunc(qps, func(a, b *qp) int {
		return cmp.Or(cmp.Compare(a.ctx.dev.index, b.ctx.dev.index), cmp.Compare(a.number, b.number))
	})
	return qps
}

// runQueues gives each ready QP one turn, and reports whether any request ended.
func (m *model) runQueues() (progress bool) {
	for _, q := range sortQPs(take(&m.ready, nil)) {
		q.scheduled = false
		if q.ctx.dev.state == working {
			progress = q.run() || progress
		}
	}
	return progress
}

// sync does all that can be done without waiting.
func (m *model) sync() {
	m.pass++
	m.reap()
	m.collectDoorbells(true)
	for _, x := range m.contexts {
		if x.dev.state == working {
			x.observe()
		}
	}
	m.findReceivesToFlush()
	for _, q := range slices.Clone(m.retries) {
		q.retryEarly()
	}
	for {
		for len(m.ready) > 0 {
			m.runQueues()
		}
		if m.mode != Stepped {
			break
		}
		for _, q := range slices.Clone(m.retries) {
			if !q.retriesForEver {
				q.retryNow()
			}
		}
		if len(m.ready) == 0 {
			break
		}
	}
	m.stir()
}

// observe reads what needs no doorbell, so that it is checked and traced.
func (x *context) observe() {
	for _, o := range x.objects {
		if o == nil {
			continue
		}
		switch q := o.value.(type) {
		case *qp:
			if q.state != stateReset {
				q.fetchReceives()
			}
			x.traceRecord(q.record, kindQP, q.number, 2)
		case *srq:
			q.fetch()
			x.traceRecord(q.record, kindSRQ, q.number, 1)
		case *cq:
			x.traceRecord(q.record, kindCQ, q.number, 2)
		}
	}
	if x.m.mode == Stepped {
		for _, v := range x.views {
			v.checkStrayStores()
		}
	}
}

// setMode forgets the doorbells that were rung in the idle mode, and what the
// registers hold from before the stepped one.
func (m *model) setMode(mode Mode) {
	if m.mode == Running {
		m.sync()
	}
	if m.mode == Idle || m.mode == Running && mode == Stepped {
		for _, x := range m.contexts {
			for _, v := range x.views {
				clear(v.memory)
			}
		}
	}
	m.mode = mode
	m.stir()
}

// A retryHeap has the QPs that wait to send again, the earliest first.
type retryHeap []*qp

func (h retryHeap) Len() int           { return len(h) }
func (h retryHeap) Less(i, j int) bool { return h[i].retryAt.Before(h[j].retryAt) }

func (h retryHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].retryIndex, h[j].retryIndex = i, j
}

func (h *retryHeap) Push(q any) {
	q.(*qp).retryIndex = len(*h)
	*h = append(*h, q.(*qp))
}

func (h *retryHeap) Pop() any {
	q := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return q
}

func (q *qp) retryAfter(d time.Duration) {
	q.retryAt, q.waiting = time.Now().Add(d), true
	heap.Push(&q.ctx.m.retries, q)
}

func (q *qp) cancelRetry() {
	if take(&q.waiting, false) {
		heap.Remove(&q.ctx.m.retries, q.retryIndex)
	}
}

func (q *qp) retryNow() {
	q.cancelRetry()
	q.schedule()
}

// retryEarly tries again a request that no number of attempts can fail.
func (q *qp) retryEarly() {
	if q.retriesForEver {
		q.retryNow()
	}
}
