package rc

import (
	"context"

	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/internal/verbs"
)

// sleepers holds the blocked calls of a group and its members. One of them waits on
// the lane and polls for all. The others park until there is news for them, so that
// a completion wakes two goroutines at most, however many wait.
type sleepers struct {
	poller *sleeperSet // that of the call which waits on the lane, or nil
	parked queue.List[sleeper]
	spare  queue.List[sleeper]
}

// sleeperSet holds the parked calls of one member, or of Group.Wait.
type sleeperSet = queue.List[sleeper]

type sleeper struct {
	link, inSet queue.Link[sleeper]
	wake        chan struct{}
}

// await is queue.Pair.Await for a call that wake(set) wakes.
func (g *Group) await(ctx context.Context, set *sleeperSet, mode verbs.WaitMode, done func() bool) (err error) {
	s, w := &g.sleepers, verbs.Waiter{Mode: mode}
	for err == nil && !done() {
		if s.poller != nil {
			err = g.park(ctx, set)
			continue
		}
		s.poller = set
		err = g.lane.Wait(ctx, &w)
		s.poller = nil
	}
	if err == nil {
		g.lane.Satisfied(&w)
	}
	if next := s.parked.First(); next != nil && s.poller == nil {
		s.unpark(next) // to poll in this call's place
	}
	return err
}

func (g *Group) park(ctx context.Context, set *sleeperSet) (err error) {
	s := &g.sleepers
	me := s.spare.Take()
	if me == nil {
		me = &sleeper{wake: make(chan struct{}, 1)}
	}
	s.parked.Add(me, &me.link)
	set.Add(me, &me.inSet)
	g.lane.Unlock()
	select {
	case <-me.wake:
	case <-ctx.Done():
		err = ctx.Err()
	}
	g.lane.Lock()
	if len(me.wake) > 0 {
		<-me.wake
	}
	set.Remove(&me.inSet)
	s.parked.Remove(&me.link)
	s.spare.Add(me, &me.link)
	return err
}

func (s *sleepers) unpark(one *sleeper) {
	if one.link.Listed() {
		s.parked.Remove(&one.link)
		one.wake <- struct{}{}
	}
}

// wake has the calls of one set test their conditions again.
func (g *Group) wake(set *sleeperSet) {
	for one := range set.All {
		g.sleepers.unpark(one)
	}
	if g.sleepers.poller == set {
		g.lane.Broadcast()
	}
}
