package verbs

import (
	"cmp"
	"context"
	"slices"
	"sync"
)

// WaitMode is uverbs.WaitMode, where the modes are described.
type WaitMode uint8

// The ways to wait.
const (
	WaitAuto WaitMode = iota
	WaitPoll
	WaitSleep
	WaitSolicited
)

// armState is the event that the device has been asked for.
type armState uint8

const (
	unarmed armState = iota
	armedSolicited
	armedAny
)

// Waiter is the state of one blocking call, which may take several turns of
// [Lane.Wait]. It limits how long the whole call spins.
type Waiter struct {
	Mode   WaitMode
	rounds int  // of spinning so far
	spent  bool // it has stopped spinning
}

// Wait is like sync.Cond's. The caller holds the lock, has emptied the ring and
// has found its condition false. Wait unlocks, and returns with the lock held
// when a completion has arrived, another goroutine has polled one, Wake or
// Broadcast was called, or for no reason. Its error is ctx's, [Lane.Err] or the
// failure to arm the CQ; with ctx's, the condition may have come true meanwhile.
// It allocates nothing.
//
//	w := verbs.Waiter{Mode: mode}
//	for progress(); !ready(); progress() {
//		if err := lane.Wait(ctx, &w); err != nil { ... }
//	}
//	lane.Satisfied(&w)
func (l *Lane) Wait(ctx context.Context, w *Waiter) error {
	l.waiters++
	err := l.waitSince(ctx, w, l.changes.Load())
	l.waiters--
	return err
}

// WaitUntil calls done without the lock, again after each change, until it
// returns true. The caller does not hold the lock. The errors are Wait's.
func (l *Lane) WaitUntil(ctx context.Context, mode WaitMode, done func() bool) error {
	if done() {
		return nil
	}
	l.Lock()
	if err := cmp.Or(ctx.Err(), l.Err()); err != nil {
		l.Unlock()
		return err
	}
	l.waiters++
	l.Unlock()
	defer func() {
		l.Lock()
		l.waiters--
		l.Unlock()
	}()
	w := Waiter{Mode: mode}
	for {
		seen := l.changes.Load()
		if done() {
			l.Satisfied(&w)
			return nil
		}
		l.Lock()
		err := l.waitSince(ctx, &w, seen)
		l.Unlock()
		if err != nil {
			return err
		}
	}
}

// waitSince returns once changes is not seen, or the ring is not empty. It needs the lock.
func (l *Lane) waitSince(ctx context.Context, w *Waiter, seen uint64) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := l.Err(); err != nil {
		return err
	}
	spin := l.maySpin(w)
	if !spin {
		if err := l.arm(w.Mode); err != nil {
			return err
		}
	}
	// Arming may raise no event for what the ring holds already, so this comes after it.
	word, idle := l.ring.Watch()
	switch {
	case word == nil:
	case spin:
		l.watchers.Add(1)
		l.Unlock()
		l.spin(ctx, w, seen, word, idle)
		l.watchers.Add(-1)
		l.Lock()
	default:
		l.Unlock()
		l.sleep(ctx, seen)
		l.Lock()
	}
	return nil
}

// arm asks for an event, unless the CQ is armed and its event has not been read. It needs the lock.
func (l *Lane) arm(mode WaitMode) error {
	want, events := armedAny, l.events.Load()
	if mode == WaitSolicited {
		want = armedSolicited
	}
	if l.armedAt == events && l.armed >= want {
		return nil
	}
	err := l.ring.Arm(want == armedSolicited, events)
	if err == nil {
		l.armed, l.armedAt = want, events
	}
	return err
}

// sleepers has a lock of its own, so that the device's one event reader never
// waits for a lane, whose lock may be held across a long doorbell.
type sleepers struct {
	mu            sync.Mutex
	parked, spare []chan struct{}
	notify        func()
}

func (s *sleepers) swapNotify(f func()) (old func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old, s.notify = s.notify, f
	return old
}

func (l *Lane) sleep(ctx context.Context, seen uint64) {
	s := &l.sleepers
	s.mu.Lock()
	defer s.mu.Unlock()
	if l.changes.Load() != seen {
		return
	}
	var wake chan struct{}
	if last := len(s.spare) - 1; last >= 0 {
		wake, s.spare = s.spare[last], s.spare[:last]
	} else {
		wake = make(chan struct{}, 1)
	}
	s.parked = append(s.parked, wake)
	s.mu.Unlock()
	select {
	case <-wake:
	case <-ctx.Done():
	}
	s.mu.Lock()
	if i := slices.Index(s.parked, wake); i >= 0 {
		s.parked = slices.Delete(s.parked, i, i+1)
	} else if len(wake) > 0 {
		<-wake
	}
	s.spare = append(s.spare, wake)
}

// Sleepers counts the goroutines that are parked on the lane.
func (l *Lane) Sleepers() int {
	l.sleepers.mu.Lock()
	defer l.sleepers.mu.Unlock()
	return len(l.sleepers.parked)
}

// Wake makes every waiter return from Wait. It may be called with or without the lock.
func (l *Lane) Wake() {
	s := &l.sleepers
	s.mu.Lock()
	l.changes.Add(1)
	for _, wake := range s.parked {
		wake <- struct{}{}
	}
	s.parked = s.parked[:0]
	s.mu.Unlock()
}

// Broadcast is Wake for a caller that holds the lock. It costs nothing when nobody waits.
func (l *Lane) Broadcast() {
	if l.waiters > 0 {
		l.Wake()
	}
}

// EventReceived tells of an event that was read from the completion channel.
func (l *Lane) EventReceived() {
	l.events.Add(1)
	l.Wake()
	notify := l.sleepers.swapNotify(nil)
	if notify != nil {
		notify()
	}
}

// Notify arms the CQ with no goroutine waiting, and has f called once at the next
// event, in the place of an earlier f. It runs on the device's event reader, so it
// must not block or take a lane's lock. Notify returns false if a completion is
// queued already or the lane has failed; f may be called even so. It needs the lock.
func (l *Lane) Notify(f func()) bool {
	if l.Err() != nil {
		return false
	}
	l.sleepers.swapNotify(f)
	if l.arm(WaitSleep) != nil {
		return false
	}
	word, _ := l.ring.Watch()
	return word != nil
}
