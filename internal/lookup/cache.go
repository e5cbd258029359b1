package lookup

import (
	"container/list"
	"context"
	"net/netip"
	"sync"
	"time"
)

const (
	// MaxCached caps a Cache's answers. The oldest makes room.
	MaxCached = 4096
	// Lifetime is how long an answer serves, unless it is found wrong first.
	Lifetime = time.Minute
)

// Cache keeps answers, and has callers that want the same one share a query. It
// has no goroutine. Its zero value is ready, and it is safe for concurrent use.
type Cache struct {
	mu      sync.Mutex
	answers map[netip.AddrPort]*list.Element
	byAge   list.List // of cached, the oldest first
	queries map[netip.AddrPort]*sharedQuery
}

type cached struct {
	addr netip.AddrPort
	Result
	since time.Time
}

type sharedQuery struct {
	done chan struct{}
	// These are set before done is closed.
	Result
	err       error
	abandoned bool // its caller's context ended, and another must ask
}

// Find is [Query] that takes a cached answer if it is younger than maxAge and
// than Lifetime. A failure removes the cached one, and is not cached itself.
func (c *Cache) Find(ctx context.Context, addr netip.AddrPort, maxAge time.Duration, ask Asker) (Result, error) {
	for {
		result, q, first := c.join(addr, min(maxAge, Lifetime))
		if q == nil {
			return result, nil
		}
		if first {
			q.Result, q.err = Query(ctx, addr, ask)
			q.abandoned = q.err != nil && ctx.Err() != nil
			c.settle(addr, q)
			return q.Result, q.err
		}
		select {
		case <-q.done:
			if !q.abandoned {
				return q.Result, q.err
			}
		case <-ctx.Done():
			return Result{}, silence(ctx, addr)
		}
	}
}

// join returns the cached answer, or else the query in progress, which the first caller must run.
func (c *Cache) join(addr netip.AddrPort, maxAge time.Duration) (_ Result, q *sharedQuery, first bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.answers[addr]; e != nil && time.Since(e.Value.(cached).since) < maxAge {
		return e.Value.(cached).Result, nil, false
	}
	if q = c.queries[addr]; q != nil {
		return Result{}, q, false
	}
	if c.queries == nil {
		c.answers, c.queries = map[netip.AddrPort]*list.Element{}, map[netip.AddrPort]*sharedQuery{}
	}
	q = &sharedQuery{done: make(chan struct{})}
	c.queries[addr] = q
	return Result{}, q, true
}

func (c *Cache) settle(addr netip.AddrPort, q *sharedQuery) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.queries, addr)
	close(q.done)
	if !q.abandoned {
		c.forgetLocked(addr)
	}
	if q.err != nil {
		return
	}
	if c.byAge.Len() == MaxCached {
		c.forgetLocked(c.byAge.Front().Value.(cached).addr)
	}
	c.answers[addr] = c.byAge.PushBack(cached{addr, q.Result, time.Now()})
}

// Forget removes the answer for addr.
func (c *Cache) Forget(addr netip.AddrPort) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.forgetLocked(addr)
}

func (c *Cache) forgetLocked(addr netip.AddrPort) {
	if e := c.answers[addr]; e != nil {
		c.byAge.Remove(e)
		delete(c.answers, addr)
	}
}
