package rc

import (
	"fmt"
	"time"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/uverbs"
)

// The RNR timer is how long the peer waits before it sends again to this side
// when that had no free receive. Each try resends all that the peer has in flight.
const (
	shortRNRTimer = 12 // 0.64 ms
	longRNRTimer  = 27 // 123 ms
	// The longest is 655 ms. The device's number for it is 0, so this is sent modulo 32.
	longestRNRTimer = 32
)

// timers is what an endpoint does without a caller.
type timers struct {
	keepAlive, keepAliveTimeout, grace *time.Timer

	keepAliveID uint64 // the last write that keepAlive has posted

	// starved says that watch last found no free receive, when so many had been posted.
	starved      bool
	postedBefore uint64
	checked      time.Time
	rnr          uint8 // what the QP has, or is about to have
	settingRNR   bool  // applyRNR is queued or running
}

func (e *Endpoint) startTimers() {
	e.timers.rnr = shortRNRTimer
	if e.member == nil {
		e.watcher = new(watcher)
		e.watcher.start(e.watch)
	}
	if e.peer.KeepAlive > 0 {
		e.timers.keepAlive = time.AfterFunc(e.peer.KeepAlive, e.keepAlive)
	}
}

func (e *Endpoint) stopTimers() {
	if e.member == nil && e.watcher != nil {
		e.watcher.timer.Stop()
	}
	stopAll(e.timers.keepAlive, e.timers.keepAliveTimeout, e.timers.grace)
}

func stopAll(timers ...*time.Timer) {
	for _, timer := range timers {
		if timer != nil {
			timer.Stop()
		}
	}
}

// stoppedTimer returns a timer that calls f after its Reset.
func stoppedTimer(f func()) *time.Timer {
	timer := time.AfterFunc(time.Hour, f)
	timer.Stop()
	return timer
}

// watch is the poll of the endpoint's own watcher. It takes the lock.
//
// It also lengthens the RNR timer if it twice finds no free receive, and the
// messages that wait would last the reader for watchDelay. postReceives shortens
// the timer again when the reader has taken them all.
func (e *Endpoint) watch() {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	e.progress()
	if e.ended {
		return
	}
	t, q := &e.timers, &e.q.Receives
	starved := t.rnr == shortRNRTimer && !e.hasFreeReceive()
	if now := time.Now(); !starved || now.Sub(t.checked) >= watchDelay {
		if starved && t.starved && q.Posted-t.postedBefore <= q.Completed-q.Taken {
			e.setRNRTimer(longRNRTimer)
		}
		t.starved, t.postedBefore, t.checked = starved, q.Posted, now
	}
	if starved {
		e.watcher.timer.Reset(watchDelay)
	}
	if !starved || len(e.signals.tickets) > 0 {
		e.watcher.arm(e.q.Lane)
	}
}

func (e *Endpoint) setRNRTimer(rnr uint8) {
	if e.timers.rnr != rnr {
		e.changeRNR(rnr)
	}
}

func (e *Endpoint) changeRNR(rnr uint8) {
	e.timers.rnr = rnr
	if !e.timers.settingRNR && e.up {
		e.timers.settingRNR = true
		queue.Go(e.applyRNR)
	}
}

// boundRNR keeps an RNR timer within three quarters of the ack timeout, which the peer
// is taken to share. Some devices count a longer wait as a loss, and use up their retries.
func boundRNR(rnr uint8, ackTimeout time.Duration) uint8 {
	for ; rnr > shortRNRTimer; rnr-- {
		// Two steps double the delay, and the one between adds a half.
		steps := rnr - shortRNRTimer
		delay := 320 * time.Microsecond << (steps / 2) * time.Duration(2+steps%2)
		if delay <= ackTimeout/4*3 {
			break
		}
	}
	return rnr
}

// applyRNR changes the QP until it agrees with rnr. It takes the lock.
func (e *Endpoint) applyRNR() {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	for settled := false; !settled && !e.ended; {
		rnr := e.timers.rnr
		attr := uverbs.QPAttr{State: uverbs.StateRTS, RNRTimer: boundRNR(rnr, e.cfg.AckTimeout) % longestRNRTimer}
		e.q.Lane.Unlock()
		_ = e.qp.Modify(attr, uverbs.AttrState|uverbs.AttrRNRTimer) // it fails for a QP in the error state
		e.q.Lane.Lock()
		settled = rnr == e.timers.rnr
	}
	e.timers.settingRNR = false
}

// keepAlive posts an empty write if nothing is in flight, so that a dead path
// fails the connection. It takes the lock.
func (e *Endpoint) keepAlive() {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	e.progress()
	if !e.up {
		return
	}
	t := &e.timers
	t.keepAlive.Reset(e.peer.KeepAlive)
	if !e.q.Sends.Idle() || e.peer.Established != nil && !e.peer.Established() {
		return
	}
	id := e.q.Sends.Posted + 1
	t.keepAliveID = id
	if e.peer.KeepAliveTimeout > 0 {
		t.keepAliveTimeout = time.AfterFunc(e.peer.KeepAliveTimeout, func() { e.checkKeepAlive(id) })
	}
	e.postUpkeep(provider.Send{Op: provider.OpWrite})
}

// checkKeepAlive takes the lock.
func (e *Endpoint) checkKeepAlive(id uint64) {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	e.progress()
	if e.up && e.q.Sends.Completed < id && e.markEnded(nil) {
		e.stopQP(func() error {
			return fmt.Errorf("%w: a keep-alive was unacknowledged for %v: %w", ErrPeerLost, e.peer.KeepAliveTimeout, e.unreachable(&failedRequest{hasWorked: true}))
		})
	}
}
