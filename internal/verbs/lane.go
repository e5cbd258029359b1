package verbs

import (
	"net"
	"runtime"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/provider"
)

// Lane is a completion queue with its lock and its waiters. The lock also guards
// the work queues that complete on it, and the state of the endpoints that own
// those. Nothing that can sleep may run under it, except the CQ's own resize and
// destruction.
//
// Lock order: the lane with the lower id, the other lane of the same QP, an SRQ,
// sleepers.mu.
type Lane struct {
	laneLock

	device *Device
	id     uint64

	// Guarded by the lock.
	ring    provider.CQ // nil once closed
	waiters int         // goroutines that changes must tell of a Poll
	armed   armState
	armedAt uint32 // the value of events when armed was set

	// changes moves when a waiter must test its condition again although the
	// ring may be empty.
	changes atomic.Uint64
	// events counts the completion events that have been read.
	events atomic.Uint32
	// watchers counts the goroutines that read the ring without the lock. It
	// rises only under the lock.
	watchers atomic.Int32
	history  spinHistory
	sleepers sleepers
}

// Init gives a new lane its ring, and an id that is unique on the device.
func (l *Lane) Init(device *Device, id uint64, ring provider.CQ) {
	l.device, l.id, l.ring = device, id, ring
}

// Poll moves the oldest completions into dst. If it returns fewer than len(dst),
// the ring is empty. It fails if the lane is closed, or if there is nothing to
// return and the device has failed. It needs the lock.
func (l *Lane) Poll(dst []provider.Completion) (int, error) {
	if l.ring == nil {
		return 0, net.ErrClosed
	}
	n := l.ring.Poll(provider.Completions(dst))
	if n == 0 {
		return 0, l.device.Err()
	}
	// The sleepers are woken by the event that these completions raise.
	if l.waiters > 0 {
		l.changes.Add(1)
	}
	return n, nil
}

// Err returns [net.ErrClosed] if the lane is closed, and otherwise the device's
// failure or nil. It needs the lock.
func (l *Lane) Err() error {
	if l.ring == nil {
		return net.ErrClosed
	}
	return l.device.Err()
}

// Resize is provider.CQ's. It needs the lock, and an open lane.
func (l *Lane) Resize(size uint32) (uint32, error) {
	l.stopWatchers()
	return l.ring.Resize(size)
}

// Release frees the ring and wakes the waiters. It needs the lock, and does
// nothing the second time.
func (l *Lane) Release() {
	if l.ring != nil {
		l.stopWatchers()
		l.ring.Release()
		l.ring = nil
		l.sleepers.swapNotify(nil) // or an unread event of the CQ would keep its endpoint in the heap
	}
}

// stopWatchers returns once no goroutine reads the ring. It needs the lock.
func (l *Lane) stopWatchers() {
	l.Wake()
	for l.watchers.Load() != 0 {
		runtime.Gosched()
	}
}
