package cm

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/purerdma/purerdma/test/fixture/device"
)

var badHost, goodHost = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")

// simulation drives an admission in simulated time. Making an endpoint takes a tick,
// and a start ends only by eviction or when the test ends it.
type simulation struct {
	admission
	now       time.Time
	endpoints int // that can exist at once
	evicted   int
	preparing []*start
}

const tick = time.Millisecond

func (s *simulation) arrive(host netip.Addr, n int) (last *start) {
	for range n {
		last = &start{host: host, arrived: s.now}
		s.pending = append(s.pending, last)
	}
	return last
}

func (s *simulation) step(t *testing.T) {
	s.now = s.now.Add(tick)
	for _, made := range s.preparing {
		s.admission.preparing--
		if len(s.starting)-s.admission.preparing > s.endpoints {
			require.True(t, s.retry(made))
			made.cancel = nil
		}
	}
	s.preparing = nil
	for {
		admitted, evict := s.next(s.now, 0)
		if evict != nil {
			s.end(evict)
			s.evicted++
		}
		if admitted == nil {
			break
		}
		admitted.cancel = func(error) {}
		s.preparing = append(s.preparing, admitted)
	}
	require.LessOrEqual(t, len(s.starting), streamBacklog)
}

// dial returns how long a good dialer waits for its endpoint, and ends its start.
func (s *simulation) dial(t *testing.T, host netip.Addr, meanwhile func()) time.Duration {
	good := s.arrive(host, 1)
	for good.cancel == nil || !good.began.Before(s.now) {
		meanwhile()
		s.step(t)
		require.Less(t, s.now.Sub(good.arrived), time.Minute)
	}
	s.end(good)
	return s.now.Sub(good.arrived)
}

func TestAGoodDialerHardlyWaitsWheneverItFollowsABurstOfStalledOnes(t *testing.T) {
	device.Pure(t)
	for delay := time.Duration(0); delay < 11*time.Second; delay += 10*tick + delay/2 {
		s := &simulation{endpoints: streamBacklog}
		s.arrive(badHost, 520)
		for range delay / tick {
			s.step(t)
		}
		assert.Less(t, s.dial(t, badHost, func() {}), 100*time.Millisecond, "after %v", delay)
	}
}

func TestAFloodFromOneHostDoesNotHoldUpAnother(t *testing.T) {
	device.Pure(t)
	s := &simulation{endpoints: streamBacklog}
	flood := func() {
		if s.now.UnixMilli()%20 == 0 {
			s.arrive(badHost, 1)
		}
	}
	for range 24 {
		for range 333 {
			flood()
			s.step(t)
		}
		assert.Less(t, s.dial(t, goodHost, flood), 200*time.Millisecond)
	}
}

func TestStalledDialersDoNotKeepTheLastEndpoints(t *testing.T) {
	device.Pure(t)
	s := &simulation{endpoints: 49}
	s.arrive(badHost, 520)
	for range 100 {
		s.step(t)
	}
	assert.Less(t, s.dial(t, badHost, func() {}), freshFor+100*time.Millisecond)
}

func TestSlowDialersAreNotEvictedBeforeTheirTime(t *testing.T) {
	device.Pure(t)
	s := &simulation{endpoints: streamBacklog}
	s.arrive(goodHost, 1000)
	for range stalledAfter/tick - 1 {
		s.step(t)
	}
	assert.Zero(t, s.evicted)
	s.step(t)
	s.step(t)
	assert.NotZero(t, s.evicted)
}

func TestRequestsAreShedOnlyWhileNoStartSucceeds(t *testing.T) {
	device.Pure(t)
	s := &simulation{endpoints: streamBacklog}
	oldest := s.arrive(badHost, 1)
	s.arrive(badHost, 1000)
	for range 100 {
		s.step(t)
	}
	assert.Nil(t, s.shed(s.now))
	assert.Same(t, oldest, s.shed(s.now.Add(freshFor)))
}
