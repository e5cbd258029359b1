package verbs

import (
	"sync"
	"sync/atomic"
)

// Cache holds objects of a PD that nobody uses yet, for the endpoints to come.
type Cache interface {
	// Drop frees them. It may be called while the cache is making one.
	Drop()
	// Close is Drop that also waits for what is being made. The cache stays usable.
	Close()
}

// PD is the part of a protection domain that its endpoints share.
type PD struct {
	mu    sync.Mutex
	cache Cache
}

// Cache returns the PD's cache, which the first call makes.
func (pd *PD) Cache(build func() Cache) Cache {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	if pd.cache == nil && build != nil {
		pd.cache = build()
	}
	return pd.cache
}

// CloseCache frees what would keep the PD from closing.
func (pd *PD) CloseCache() {
	if cache := pd.Cache(nil); cache != nil {
		cache.Close()
	}
}

var (
	// filled has the caches of the process that may hold something. RLIMIT_MEMLOCK
	// is one limit for all its devices.
	filled      sync.Map
	filledCount atomic.Int32
)

// SetFilled says whether DropCaches must call c.
func SetFilled(c Cache, is bool) {
	if !is {
		if _, was := filled.LoadAndDelete(c); was {
			filledCount.Add(-1)
		}
	} else if _, was := filled.Swap(c, nil); !was {
		filledCount.Add(1)
	}
}

// CachesFilled reports whether DropCaches could free something.
func CachesFilled() bool { return filledCount.Load() > 0 }

// DropCaches makes room for an object that a limit has refused.
func DropCaches() {
	for c := range filled.Range {
		c.(Cache).Drop()
	}
}
