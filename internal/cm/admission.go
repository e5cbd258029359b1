package cm

import (
	"context"
	"net/netip"
	"slices"
	"time"
)

const (
	// streamBacklog caps the streams that are starting or wait for Accept.
	streamBacklog = 128
	// maxPreparing caps the endpoints that are being made, so that a newer request
	// need not wait for those of all the older ones.
	maxPreparing = 4
	// stalledAfter is when a start makes room for a request that waits.
	stalledAfter = 5 * time.Second
	// freshFor is how long a request may use the reserve. It is also what
	// stalledAfter shrinks to while no endpoint can be had.
	freshFor = time.Second
)

// start is a request on its way to a stream.
type start struct {
	request *request
	host    netip.Addr
	// arrived is when the listener got the request, and began when it was admitted.
	arrived, began time.Time
	cancel         context.CancelCauseFunc // nil unless admitted and not evicted
}

// admission decides which request a stream listener answers next, so that dialers
// who stall after their request cannot keep others out. It does no I/O.
//
// The host with the fewest starts goes first, and of its requests the newest. Half
// of the room is a reserve for fresh requests. It opens gradually over
// stalledAfter, so that a burst cannot fill it.
type admission struct {
	pending, starting []*start // oldest first
	preparing         int
	room              int       // for starts; less than streamBacklog once a resource has run out
	progress          time.Time // when a start last succeeded, or the first one began
}

// next admits a request, if one may start now while ready streams wait for Accept.
// Otherwise it may name a stalled start to evict.
func (q *admission) next(now time.Time, ready int) (admitted, evict *start) {
	if len(q.starting) == 0 {
		q.room, q.progress = streamBacklog, now
	}
	if len(q.pending) == 0 || q.preparing >= maxPreparing {
		return nil, nil
	}
	starts := map[netip.Addr]int{}
	for _, s := range q.starting {
		starts[s.host]++
	}
	chosen := 0
	for i, s := range q.pending {
		if starts[s.host] <= starts[q.pending[chosen].host] {
			chosen = i
		}
	}
	s, limit := q.pending[chosen], (q.room+1)/2
	if len(q.starting) > 0 && now.Sub(s.arrived) < freshFor {
		limit += int(time.Duration(q.room/2) * min(now.Sub(q.starting[0].began), stalledAfter) / stalledAfter)
	}
	if len(q.starting) >= min(limit, streamBacklog-ready) {
		return nil, q.stalled(now)
	}
	s.began = now
	q.pending, q.starting = slices.Delete(q.pending, chosen, chosen+1), append(q.starting, s)
	q.preparing++
	return s, nil
}

// stalled returns the oldest start, if it has had its time and is not yet evicted.
func (q *admission) stalled(now time.Time) *start {
	patience := stalledAfter
	if q.room < streamBacklog {
		patience = freshFor
	}
	if len(q.starting) == 0 || q.starting[0].cancel == nil || now.Sub(q.starting[0].began) < patience {
		return nil
	}
	return q.starting[0]
}

// shed removes the oldest request if the starts have all stalled, and else returns nil.
func (q *admission) shed(now time.Time) *start {
	if len(q.starting) < (q.room+1)/2 || now.Sub(q.progress) < freshFor {
		return nil
	}
	oldest := q.pending[0]
	q.pending = slices.Delete(q.pending, 0, 1)
	return oldest
}

// end removes a start.
func (q *admission) end(s *start) {
	q.starting = slices.DeleteFunc(q.starting, func(other *start) bool { return other == s })
}

// retry puts back a start that got no endpoint, and reports whether it did: others
// that are starting may hold what it lacked.
func (q *admission) retry(s *start) bool {
	if len(q.starting) == 1 {
		return false
	}
	q.end(s)
	q.pending, q.room = append(q.pending, s), len(q.starting)
	return true
}
