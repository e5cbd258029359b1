package rdmanet

import (
	"sync"
	"time"
)

const (
	// briefVerdict is how long a reason is remembered that costs no wait to find again.
	briefVerdict = time.Second
	// Any other is remembered for firstVerdict, and then twice as long each time. That
	// includes a closed port, since a host sends only one ICMP error a second.
	firstVerdict, longestVerdict = 5 * time.Second, time.Minute
	// maxVerdicts caps the peers that are remembered. Any one of them makes room.
	maxVerdicts = 4096
)

// peerKey is a peer as the caller names it.
type peerKey struct{ network, address string }

// verdict is what dials have found out about a peer.
type verdict struct {
	why   reason
	until time.Time // when RDMA is tried again
	held  time.Duration
	// down is set while TCP fails too. Attempts that began before changed may have met
	// the peer while it was starting.
	down    bool
	changed time.Time
}

// peerTable is safe for concurrent use, and its zero value is ready.
type peerTable struct {
	mu       sync.Mutex
	verdicts map[peerKey]verdict
	running  map[peerKey]map[*attempt]bool
}

var peers peerTable

// recall returns why RDMA is not to be tried now, if so.
func (t *peerTable) recall(key peerKey) (reason, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	v := t.verdicts[key]
	return v.why, time.Now().Before(v.until)
}

// remember records that TCP has worked after a has failed, and reports whether the
// reason differs from the last one.
func (t *peerTable) remember(a *attempt, why reason) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	v, now := t.verdicts[a.to], time.Now()
	switch {
	case v.down:
		t.setLocked(a.to, verdict{changed: now})
		return true
	case a.began.Before(v.changed) || now.Before(v.until):
		return false
	}
	held := briefVerdict
	if why == notOffered || why == noAnswer || why == unreachable {
		held = min(max(2*v.held, firstVerdict), longestVerdict)
	}
	t.setLocked(a.to, verdict{why: why, until: now.Add(held), held: held})
	return v.held == 0 || v.why != why
}

// unreachable forgets the verdict of a peer that TCP cannot reach, since it may come
// back as another program.
func (t *peerTable) unreachable(key peerKey) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.setLocked(key, verdict{down: true})
}

// connected records that a has succeeded. The attempts of the same burst may be
// waiting only for their turn, so their time starts again.
func (t *peerTable) connected(a *attempt) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.setLocked(a.to, verdict{changed: time.Now()})
	for other := range t.running[a.to] {
		if a.began.Sub(other.began) < other.patience/4 {
			other.timer.Reset(other.patience)
		}
	}
}

// join has connected consider a, until leave is called.
func (t *peerTable) join(a *attempt) (leave func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.running == nil {
		t.running = map[peerKey]map[*attempt]bool{}
	}
	if t.running[a.to] == nil {
		t.running[a.to] = map[*attempt]bool{}
	}
	t.running[a.to][a] = true
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.running[a.to], a)
		if len(t.running[a.to]) == 0 {
			delete(t.running, a.to)
		}
	}
}

func (t *peerTable) setLocked(key peerKey, v verdict) {
	if t.verdicts == nil {
		t.verdicts = map[peerKey]verdict{}
	}
	delete(t.verdicts, key)
	for other := range t.verdicts {
		if len(t.verdicts) < maxVerdicts {
			break
		}
		delete(t.verdicts, other)
	}
	t.verdicts[key] = v
}
