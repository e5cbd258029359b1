package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/manager"
	"github.com/purerdma/purerdma/rc"
)

// A --connections run has a control connection, which is not counted, and a group
// of member connections. The client dials the members and leaves them open. Then it
// sends their number on the control connection, and makes one round trip on each.

// Closing a connection mostly waits, so many are closed at once.
const closers = 32

// memberConfig is the least that a round trip needs, so that thousands of
// members fit the memlock limit.
func (p plan) memberConfig() *rc.Config {
	return p.endpointConfig(rc.Config{MaxMessage: p.size, SendDepth: 1, RecvDepth: 1})
}

// inParallel calls work with 0, 1 and so on below n, from that many workers,
// until one returns false.
func inParallel(n, workers int, work func(i int) bool) {
	var next atomic.Int64
	var wg sync.WaitGroup
	for range min(n, workers) {
		wg.Go(func() {
			for i := next.Add(1) - 1; i < int64(n) && work(int(i)); {
				i = next.Add(1) - 1
			}
			next.Store(int64(n))
		})
	}
	wg.Wait()
}

func closeMembers(members []*rc.Endpoint, err error) {
	inParallel(len(members), closers, func(i int) bool {
		if members[i] != nil {
			_ = closeAfter(members[i], err) // the run's result does not depend on it
		}
		return true
	})
}

func (c *client) makeConnections(ctx context.Context) error {
	return c.withEndpoint(ctx, rc.Config{}, func(control *rc.Endpoint, w acceptData) (err error) {
		members := make([]*rc.Endpoint, c.plan.iters)
		defer func() { closeMembers(members, err) }()
		if err := c.measure(ctx, func(ctx context.Context) error { return c.dialMembers(ctx, w.group, members) }); err != nil {
			return err
		}
		return c.tryMembers(context.WithoutCancel(ctx), control, members[:c.done.Load()])
	})
}

// dialMembers fills members from the start, with no gap unless it fails.
func (c *client) dialMembers(ctx context.Context, group uint32, members []*rc.Endpoint) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	c.handshakes = new(histogram)
	cfg := c.plan.memberConfig()
	var mu sync.Mutex
	inParallel(len(members), c.plan.depth, func(i int) bool {
		member := c.plan
		member.mode, member.group, member.index = modeMember, group, uint32(i)
		began := time.Since(c.start)
		ep, err := c.adapter.Dial(ctx, c.address, member.encode(), cfg)
		if err != nil {
			cancel(fmt.Errorf("connection %d: %w", i+1, c.explainRejection(err)))
			return false
		}
		members[i] = ep
		mu.Lock()
		defer mu.Unlock()
		c.readClock()
		c.handshakes.add(c.elapsed - began)
		c.done.Add(1)
		return !c.stopping.Load()
	})
	return context.Cause(ctx)
}

func (c *client) tryMembers(ctx context.Context, control *rc.Endpoint, members []*rc.Endpoint) error {
	var tried atomic.Int64
	return withStallTimeout(ctx, c.plan.timeout, &tried, func(ctx context.Context) error {
		if err := control.SendImm(ctx, nil, uint32(len(members))); err != nil {
			return err
		}
		reply := make([]byte, c.plan.size)
		last := time.Since(c.start)
		for i, ep := range members {
			if err := c.roundTrip(ctx, ep, i, reply); err != nil {
				return fmt.Errorf("connection %d: %w", i+1, err)
			}
			now := time.Since(c.start)
			c.rtt.add(now - last)
			last = now
			tried.Add(1)
		}
		return nil
	})
}

// group is the server's side of a --connections run.
type group struct {
	plan     plan
	ctx      context.Context // ends with the run
	progress atomic.Int64
	joining  sync.WaitGroup // added to under the server's mu, while the group is in its map

	claimed []bool         // under the server's mu
	members []*rc.Endpoint // each is set by the call of join that claimed it
}

func (s *session) serveGroup(ctx context.Context) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	g := &group{plan: s.plan, ctx: ctx, members: make([]*rc.Endpoint, s.plan.iters), claimed: make([]bool, s.plan.iters)}
	id := s.addGroup(g)
	defer func() {
		cancel()
		s.removeGroup(id, g)
		closeMembers(g.members, err)
	}()
	return s.withEndpoint(ctx, rc.Config{}, acceptData{group: id}, func(control *rc.Endpoint) error {
		if err := withStallTimeout(ctx, s.plan.timeout, &g.progress, func(ctx context.Context) error {
			m, err := control.RecvMessage(ctx, nil)
			if err != nil {
				return fmt.Errorf("after %d connections: %w", g.progress.Load(), err)
			}
			s.removeGroup(id, g)
			return s.echoMembers(ctx, g, m.Imm)
		}); err != nil {
			return err
		}
		return awaitClose(ctx, control)
	})
}

func (s *session) echoMembers(ctx context.Context, g *group, count uint32) error {
	buf := make([]byte, s.plan.size)
	for i := range count {
		if i >= uint32(len(g.members)) || g.members[i] == nil {
			return fmt.Errorf("connection %d of %d was never made", i+1, count)
		}
		if err := s.echoOnce(ctx, g.members[i], buf); err != nil {
			return fmt.Errorf("connection %d: %w", i+1, err)
		}
		g.progress.Add(1)
	}
	return nil
}

func (s *server) addGroup(g *group) uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastGroup++
	s.groups[s.lastGroup] = g
	return s.lastGroup
}

// removeGroup returns once the group's members no longer change.
func (s *server) removeGroup(id uint32, g *group) {
	s.mu.Lock()
	delete(s.groups, id)
	s.mu.Unlock()
	g.joining.Wait()
}

// claim reserves a member's index, and returns nil if it is unknown or taken.
func (s *server) claim(member plan) *group {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := s.groups[member.group]
	if g == nil || member.index >= uint32(len(g.claimed)) || g.claimed[member.index] {
		return nil
	}
	g.claimed[member.index] = true
	g.joining.Add(1)
	return g
}

func (s *server) join(req manager.Request, member plan) {
	g := s.claim(member)
	if g == nil {
		s.rejectAndLog(req, errors.New("the connection belongs to no run"))
		return
	}
	defer g.joining.Done()
	ep, err := req.Accept(g.ctx, nil, g.plan.memberConfig())
	if err != nil {
		if g.ctx.Err() == nil {
			s.log.Printf("%v: %v", req.RemoteAddr(), err)
		}
		return
	}
	g.members[member.index] = ep
	g.progress.Add(1)
}
