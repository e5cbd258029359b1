package uverbs

import (
	"context"
	"net"
	"slices"
)

// WaitMode is how a goroutine waits for a completion.
type WaitMode uint8

const (
	// WaitAuto spins briefly, for as long as that has been paying, and then
	// sleeps. A sleeper costs no CPU and no thread.
	WaitAuto WaitMode = iota
	// WaitPoll never sleeps. It is the quickest, and occupies a CPU.
	WaitPoll
	// WaitSleep never spins.
	WaitSleep
	// WaitSolicited is WaitSleep that is woken by the arrival of a message sent
	// with [SendSolicited], and not by other successes. On soft-RoCE a failure
	// may not wake it either. It is for callers of [CQ.Wait]; endpoints refuse it.
	WaitSolicited
)

// String returns "auto", "poll", "sleep" or "solicited".
func (m WaitMode) String() string {
	return enumName("WaitMode", []string{"auto", "poll", "sleep", "solicited"}, int(m))
}

// armState is the event that the kernel has been asked for and still owes.
type armState uint8

const (
	unarmed armState = iota
	armedSolicited
	armedAny
)

// Wait is [CQ.Poll] that waits for at least one completion. It allocates nothing.
func (cq *CQ) Wait(ctx context.Context, mode WaitMode, dst []Completion) (n int, err error) {
	if len(dst) == 0 {
		return 0, cq.obj.failure("wait on CQ", invalid("no room for a completion"))
	}
	if waitErr := cq.WaitUntil(ctx, mode, func() bool {
		n, err = cq.Poll(dst)
		return n > 0 || err != nil
	}); waitErr != nil {
		return 0, waitErr
	}
	return n, err
}

// WaitUntil lets several goroutines share a CQ, each waiting for something of
// its own. It calls done at once, and again whenever a completion has arrived
// or [CQ.Wake] was called, until done returns true, ctx ends or the CQ closes.
//
// done must empty the CQ before it returns false, and record what it found for
// the other waiters under the lock that it polls with. WaitUntil holds no lock
// while it calls done, and allocates nothing.
func (cq *CQ) WaitUntil(ctx context.Context, mode WaitMode, done func() bool) error {
	if mode > WaitSolicited {
		return cq.obj.failure("wait on CQ", invalid("unknown %v", mode))
	}
	spin := cq.spin.start(mode)
	for {
		seen := cq.changes.Load()
		if done() {
			spin.succeeded()
			return nil
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if spin.until(ctx, cq, seen) {
			if cq.obj.closed.Load() {
				return cq.obj.failure("wait on CQ", net.ErrClosed)
			}
			continue
		}
		if err := cq.sleep(ctx, mode, seen); err != nil {
			return cq.obj.failure("wait on CQ", err)
		}
	}
}

// watch looks a number of times for anything new, and reports whether it found it.
func (cq *CQ) watch(seen uint64, looks int) (found bool) {
	// Whoever holds the lock will move changes if it takes anything.
	if cq.mu.TryLock() {
		found = cq.ring == nil
		for i := 0; i < looks && !found; i++ {
			found = cq.ring.Pending()
		}
		cq.mu.Unlock()
	}
	return found || cq.changes.Load() != seen
}

// sleep arms the CQ and parks until something changes or ctx ends.
func (cq *CQ) sleep(ctx context.Context, mode WaitMode, seen uint64) error {
	wake, err := cq.enlist(mode, seen)
	if wake == nil {
		return err
	}
	select {
	case <-wake:
	case <-ctx.Done():
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if i := slices.Index(cq.sleepers, wake); i >= 0 {
		cq.sleepers = slices.Delete(cq.sleepers, i, i+1)
	} else if len(wake) > 0 {
		<-wake
	}
	cq.spare = append(cq.spare, wake)
	return nil
}

// enlist returns the channel to sleep on, or nil if there is no need to.
func (cq *CQ) enlist(mode WaitMode, seen uint64) (wake chan struct{}, err error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.ring == nil {
		return nil, net.ErrClosed
	}
	want := armedAny
	if mode == WaitSolicited {
		want = armedSolicited
	}
	if cq.armed < want {
		if err := cq.ring.Arm(want == armedSolicited); err != nil {
			return nil, err
		}
		cq.armed = want
	}
	// Arming raises no event for what the ring already holds, so look again.
	if cq.changes.Load() != seen || cq.ring.Pending() {
		return nil, nil
	}
	if last := len(cq.spare) - 1; last >= 0 {
		wake, cq.spare = cq.spare[last], cq.spare[:last]
	} else {
		wake = make(chan struct{}, 1)
	}
	cq.sleepers = append(cq.sleepers, wake)
	return wake, nil
}

// Wake makes every caller of [CQ.WaitUntil] test its condition again. Call it
// after changing a condition by other means than polling.
func (cq *CQ) Wake() {
	cq.mu.Lock()
	cq.wakeLocked()
	cq.mu.Unlock()
}

func (cq *CQ) wakeLocked() {
	cq.changes.Add(1)
	for _, wake := range cq.sleepers {
		wake <- struct{}{}
	}
	cq.sleepers = cq.sleepers[:0]
}

func (cq *CQ) eventReceived() {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.ring != nil {
		cq.ring.EventReceived()
		cq.armed = unarmed
		cq.wakeLocked()
	}
}
