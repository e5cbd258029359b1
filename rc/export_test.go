package rc

import (
	"time"

	"github.com/purerdma/purerdma/uverbs"
)

// PostedReceives counts the receives that have been posted so far.
func (e *Endpoint) PostedReceives() uint64 {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	return e.q.Receives.Posted
}

// PostedOps counts the operations that have been posted so far.
func (e *Endpoint) PostedOps() uint64 {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	return e.q.Sends.Posted
}

// Endpoint returns the connection under the stream.
func (c *Conn) Endpoint() *Endpoint { return c.e }

// Look is what a blocked call does each time it wakes: it takes frames and
// returns credits. It then sends as much of p as it may, without waiting.
func (c *Conn) Look(p []byte) (sent, readable int, err error) {
	e := c.e
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	e.progress()
	c.takeFrames()
	if !e.up {
		return 0, c.flow.Unread(), e.sendErr()
	}
	// One frame at most.
	sent, err = c.postData(p[:min(len(p), c.writable())])
	return sent, c.flow.Unread(), err
}

// LoseQP closes the QP behind the endpoint's back, so that its next post fails.
func (e *Endpoint) LoseQP() error { return e.qp.Close() }

// Sleepers counts the calls that sleep on the CQ.
func (e *Endpoint) Sleepers() int { return e.q.Lane.Sleepers() }

// QueryQP returns the QP's attributes.
func (e *Endpoint) QueryQP() (uverbs.QPAttr, error) { return e.qp.Query() }

// PD returns the endpoint's protection domain.
func (e *Endpoint) PD() *uverbs.PD { return e.pd }

// Posted counts the group's receives that the device has not given back.
func (g *Group) Posted() int {
	g.lane.Lock()
	defer g.lane.Unlock()
	g.progress()
	return g.receives.posted.Len()
}

// Parked counts the blocked calls that do not wait on the CQ, and those that sleep there.
func (g *Group) Parked() (apart, onCQ int) {
	g.lane.Lock()
	defer g.lane.Unlock()
	return g.sleepers.parked.Len(), g.lane.Sleepers()
}

// Patience returns how long the group waits before it gives up an overtaken buffer.
func (g *Group) Patience() time.Duration {
	g.lane.Lock()
	defer g.lane.Unlock()
	return g.receives.patience
}

// ReplaceLostReceives runs the search for lost receives now, with a patience of d,
// and returns the number of buffers that have been replaced or are overtaken.
func (g *Group) ReplaceLostReceives(d time.Duration) (replaced, overtaken int) {
	g.lane.Lock()
	defer g.lane.Unlock()
	g.progress()
	p := &g.receives
	if p.patience != d && p.lostTimer != nil && p.lostTimer.Stop() {
		p.lostTimer = nil
	}
	p.patience = d
	g.findLostReceives()
	for _, b := range p.all {
		replaced += int(b.id >> 32 & 0xffff)
	}
	for b := range p.posted.All {
		if b.posted < p.newest {
			overtaken++
		}
	}
	return replaced, overtaken
}
