package rc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// member is what an endpoint has in the place of a CQ and buffers of its own. Of
// the endpoint's q.Receives, only the counts Completed and Taken are in use.
type member struct {
	e *Endpoint
	g *Group
	// lastRequest gets the event after which the QP takes no more of the shared receives.
	lastRequest chan struct{}

	// Guarded by the lane, whose lock the methods need unless they say otherwise.
	touched  queue.Link[member]
	sleepers sleeperSet
	inbox
	outbox
	memberEvents
}

// checkMember refuses a configuration that a member of g cannot have. It needs no lock.
func (g *Group) checkMember(c *Config) error {
	switch {
	case c.PrivatePD || c.UserReceives:
		return fmt.Errorf("a member of a Group can have neither PrivatePD nor UserReceives: %w", os.ErrInvalid)
	case c.MaxMessage > g.cfg.MaxMessage:
		return fmt.Errorf("MaxMessage is %d, and the Group's is %d: %w", c.MaxMessage, g.cfg.MaxMessage, os.ErrInvalid)
	}
	return nil
}

// join makes the endpoint a member, with a QP. It takes the lock.
func (e *Endpoint) join(g *Group) error {
	if g.pd != e.pd {
		return fmt.Errorf("the Group is of another PD than the endpoint: %w", os.ErrInvalid)
	}
	g.building.RLock()
	defer g.building.RUnlock()
	if err := g.admit(e); err != nil {
		return err
	}
	err := e.buildQP(g.cq, g.srq)
	g.lane.Lock()
	defer g.lane.Unlock()
	if err != nil {
		delete(g.members, e.member) // so that the group's Close does not find it half made
		return err
	}
	qpn := e.qp.Number()
	g.byQPN[qpn] = e.member
	// Completions that are dropped with the QP would take their buffers with them.
	e.q.QP.BeforeDetach = func() {
		g.progress()
		delete(g.byQPN, qpn)
	}
	return nil
}

// admit takes the lock.
func (g *Group) admit(e *Endpoint) error {
	g.lane.Lock()
	defer g.lane.Unlock()
	if g.failure != nil {
		return fmt.Errorf("the Group: %w", g.failure)
	}
	if len(g.members) == g.cfg.MaxMembers {
		return fmt.Errorf("the Group has its MaxMembers of %d: %w", g.cfg.MaxMembers, sys.ENOSPC)
	}
	e.member = &member{e: e, g: g, lastRequest: make(chan struct{}, 1)}
	e.q.Lane, e.q.Wait, e.watcher = g.lane, verbs.WaitMode(e.cfg.Wait), &g.watcher
	e.q.Sends.Init(e.cfg.SendDepth, e.caps.Inline, queue.Memory{})
	g.members[e.member] = true
	return nil
}

// await is queue.Pair.Await for a member.
func (m *member) await(ctx context.Context, line *queue.Line, done func() bool) error {
	if line != nil {
		defer m.announce() // what this call leaves is Group.Wait's
		if err := line.Enter(ctx, m.g.lane); err != nil {
			return err
		}
		defer line.Leave()
	}
	return m.g.await(ctx, &m.sleepers, m.e.q.Wait, done)
}

// lastRequestWait bounds the wait for an event that a working device raises at once.
const lastRequestWait = time.Second

// flushReceive has the device complete the shared receive that a message may be
// half-way into, before the QP is destroyed. It runs without the lock.
func (m *member) flushReceive() {
	if m.g.caps.Quirks.Has(provider.LosesSharedReceive) {
		return // see findLostReceives
	}
	err := m.e.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState)
	// A device that has failed may take the command, but raises no event.
	if err == nil && verbs.DeviceOf(m.g.pd.Device()).Err() == nil {
		select {
		case <-m.lastRequest:
		case <-time.After(lastRequestWait):
		}
	}
}

// free is Endpoint.free for a member. It takes the lock.
func (m *member) free() (err error) {
	e, g := m.e, m.g
	if e.qp != nil {
		err = e.qp.Close()
	}
	g.lane.Lock()
	g.events.ready.Remove(&m.ready)
	g.sends.waiting.Remove(&m.waiting)
	m.tags, m.told = nil, 0
	delete(g.members, m)
	owned := e.owned
	e.owned = nil
	g.lane.Unlock()
	for r := range owned {
		err = errors.Join(err, r.close())
	}
	return err
}
