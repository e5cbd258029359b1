package verbs

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// laneLock is a mutex that costs one atomic instruction where sync.Mutex has two.
// Those were two fifths of the time of a post and its poll on mlx5.
//
// Unlocking with a plain store can wake nobody. So the first goroutine that has to
// wait takes held for good, and from then on the lock is mu.
type laneLock struct {
	held      uint32
	contended atomic.Bool // tells the others to leave held to that goroutine
	usesMu    atomic.Bool // set once, with both held and mu
	mu        sync.Mutex
}

func (l *laneLock) Lock() {
	if l.contended.Load() || !atomic.CompareAndSwapUint32(&l.held, 0, 1) {
		l.lockMu()
	}
}

func (l *laneLock) lockMu() {
	l.mu.Lock()
	if l.usesMu.Load() {
		return
	}
	l.contended.Store(true)
	for !atomic.CompareAndSwapUint32(&l.held, 0, 1) {
		runtime.Gosched()
	}
	l.usesMu.Store(true)
}

// Unlock's atomic load also keeps the compiler from moving a guarded access past the store.
func (l *laneLock) Unlock() {
	if plainStoreReleases && !l.usesMu.Load() {
		l.held = 0
	} else {
		l.unlockSlowly()
	}
}

func (l *laneLock) unlockSlowly() {
	if l.usesMu.Load() {
		l.mu.Unlock()
	} else {
		atomic.StoreUint32(&l.held, 0)
	}
}
