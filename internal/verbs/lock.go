package verbs

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// laneLock is a mutex that costs one atomic instruction where sync.Mutex has two.
// Those were two fifths of the time of a post and its poll on mlx5.
//
// Unlocking with a plain store can wake nobody. So the first goroutine that has to
// wait takes held and keeps it, and for the next muTurns turns the lock is mu.
type laneLock struct {
	held      uint32
	contended atomic.Bool // tells the others to leave held to that goroutine
	usesMu    atomic.Bool // changes with both held and mu
	mu        sync.Mutex
	turns     int // under mu
}

// muTurns is long enough that a lock which is always contended seldom changes over. One
// that a watcher has met by chance soon gets quick again.
const muTurns = 4096

// yieldsBeforeSleep outlasts any post or poll, but not a command such as a CQ's resize.
const yieldsBeforeSleep = 1000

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
	for tries := 0; !atomic.CompareAndSwapUint32(&l.held, 0, 1); tries++ {
		if tries < yieldsBeforeSleep {
			runtime.Gosched()
		} else {
			time.Sleep(50 * time.Microsecond)
		}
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
	if !l.usesMu.Load() {
		atomic.StoreUint32(&l.held, 0)
		return
	}
	l.turns++
	if l.turns%muTurns == 0 {
		l.usesMu.Store(false)
		l.contended.Store(false)
		atomic.StoreUint32(&l.held, 0)
	}
	l.mu.Unlock()
}
