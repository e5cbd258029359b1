package rc

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/uverbs"
)

const (
	// The pool is low when no more than one buffer in lowShare is posted.
	lowShare = 16
	// reliefDelay is how often relieve looks at a pool that is low.
	reliefDelay = 2 * time.Millisecond
	// While Group.Wait is called this often, it is left to free the buffers.
	servedWithin = 100 * time.Millisecond
	// leastPatience outlasts the retries of a peer with the default AckTimeout.
	leastPatience = 20 * time.Second
	// copyOverhead is what a copied message counts for beyond its bytes.
	copyOverhead = 160
)

// receivePool is the buffers of a group's SRQ. Each is in one list: idle, posted, a
// member's inbox, or those that Group.Wait has lent.
type receivePool struct {
	// all has them by the low half of their ids. The high half counts replacements.
	all          []*buffer
	idle, posted queue.List[buffer]
	requests     [32]uverbs.RecvRequest
	holders      queue.List[member] // those with a buffer in their inbox

	relief       *time.Timer
	relieving    bool // relief is running
	postedBefore int  // at its last turn
	// The count of Group.Wait's calls that relieve last saw, and when it was new.
	waits    uint64
	waitedAt time.Time

	// posts counts them, and newest is the last that has completed.
	posts, newest uint64
	lostTimer     *time.Timer // nil unless it is running
	// patience is longer than a peer can pause within a message, and go on.
	patience time.Duration
}

// inbox is a member's messages. Those that were copied to the heap are the older ones.
type inbox struct {
	copied, pooled queue.List[buffer]
	backlog        int // the bytes of copied
	holding        queue.Link[member]
	takenBefore    uint64 // at the last turn of relieve
}

func (g *Group) initReceives(buffers []buffer) {
	p := &g.receives
	for i := range buffers {
		b := &buffers[i]
		b.id = queue.ReceiveID | uint64(i)
		p.all = append(p.all, b)
		g.recycle(b)
	}
	p.patience = leastPatience
	p.relief = stoppedTimer(g.relieve)
	g.postReceives()
}

// recycle takes back a buffer for postReceives, or drops a copy.
func (g *Group) recycle(b *buffer) {
	if b.id != 0 {
		g.receives.idle.Add(b, &b.link)
	}
}

func (p *receivePool) isLow() bool { return p.posted.Len() <= len(p.all)/lowShare }

// postReceives posts the idle buffers, and starts relief if the pool is still low.
func (g *Group) postReceives() {
	p := &g.receives
	for p.idle.Len() > 0 {
		requests := p.requests[:min(p.idle.Len(), len(p.requests))]
		for i := range requests {
			b := p.idle.Take()
			p.posts++
			b.posted, requests[i].ID, requests[i].SGEs = p.posts, b.id, b.sge[:]
			p.posted.Add(b, &b.link)
		}
		if err := g.srq.PostRecv(requests...); err != nil {
			g.fail(err)
		}
	}
	if p.isLow() && !p.relieving && g.failure == nil {
		p.relieving, p.postedBefore = true, math.MaxInt
		p.relief.Reset(reliefDelay)
	}
}

var errStalled = errors.New("a message from the peer stayed unfinished for so long that its buffer was given up")

// completeReceive puts a message in its member's inbox. m is nil for a QP that is not known.
func (g *Group) completeReceive(m *member, c *provider.Completion) {
	p := &g.receives
	b := p.all[uint32(c.ID)]
	if b.id != c.ID {
		if m != nil {
			m.e.end(errStalled)
		}
		return
	}
	p.posted.Remove(&b.link)
	p.newest = max(p.newest, b.posted)
	switch {
	case m == nil || m.e.ended:
		g.recycle(b)
	case c.Status != provider.StatusSuccess:
		m.e.recordFailure(c)
		g.recycle(b)
	case m.e.closing:
		g.recycle(b)
	default:
		b.message = newMessage(c.Length, c.Imm, c.Flags&provider.HasImm != 0, c.Op == provider.CompletedRecvWrite)
		if m.pooled.Len() == 0 {
			m.takenBefore = m.e.q.Receives.Taken
			p.holders.Add(m, &m.holding)
		}
		m.pooled.Add(b, &b.link)
		m.e.q.Receives.Completed++
		m.e.counters.receivedBytes += uint64(c.Length)
	}
}

func (b *buffer) data() []byte { return b.bytes[:b.message.Len:b.message.Len] }

// oldest returns the next message, or nil.
func (m *member) oldest() *buffer {
	if b := m.copied.First(); b != nil {
		return b
	}
	return m.pooled.First()
}

// take removes the next message, which the caller then recycles.
func (m *member) take() *buffer {
	m.e.q.Receives.Taken++
	b := m.copied.Take()
	if b != nil {
		m.backlog -= b.message.Len + copyOverhead
	} else {
		b = m.pooled.Take()
	}
	if m.pooled.Len() == 0 {
		m.g.receives.holders.Remove(&m.holding)
		if m.copied.Len() == 0 {
			m.e.setRNRTimer(shortRNRTimer)
		}
	}
	return b
}

// discardMessages is for a member that nobody can read any more.
func (m *member) discardMessages() {
	for m.oldest() != nil {
		m.g.recycle(m.take())
	}
	m.g.postReceives()
}

// receive copies the next message to p.
func (m *member) receive(p []byte) (Message, error) {
	b := m.oldest()
	if b.message.Len > len(p) {
		return Message{}, m.e.shortBuffer(b.message.Len, len(p))
	}
	copy(p, b.data())
	m.g.recycle(m.take())
	m.g.postReceives()
	return b.message, nil
}

// relieve frees the buffers of members that read slowly or not at all, by copying
// their messages to the heap. It takes the lock.
//
// A shared queue cannot refuse one QP's message and take another's. But when it is
// empty, each sender waits for as long as its receiver's RNR timer says. So relieve
// lets the queue run empty first, and lengthens the timer of a member with its backlog.
func (g *Group) relieve() {
	g.lane.Lock()
	defer g.lane.Unlock()
	g.progress()
	p := &g.receives
	if !p.isLow() || p.holders.Len() == 0 || g.failure != nil {
		p.relieving = false
		return
	}
	p.relief.Reset(reliefDelay)
	filling := p.posted.Len() < p.postedBefore
	p.postedBefore = p.posted.Len()
	if filling {
		return
	}
	if p.waits != g.events.waits {
		p.waits, p.waitedAt = g.events.waits, time.Now()
	}
	served := time.Since(p.waitedAt) < servedWithin
	for m := range p.holders.All {
		q := &m.e.q.Receives
		pace := q.Taken - m.takenBefore
		m.takenBefore = q.Taken
		if !m.e.q.Receivers.Empty() {
			pace++ // a Recv has been woken
		}
		if pace >= uint64(m.pooled.Len()) {
			continue
		}
		// Two steps of the timer double it, here for each half of the pool.
		steps := 2 * (2 * (q.Completed - q.Taken) / uint64(len(p.all)))
		m.e.setRNRTimer(uint8(min(shortRNRTimer+steps, longestRNRTimer)))
		if !served {
			m.copyOut()
		}
	}
	g.postReceives()
}

func (m *member) copyOut() {
	g := m.g
	for b := m.pooled.Take(); b != nil; b = m.pooled.Take() {
		copied := &buffer{bytes: slices.Clone(b.data()), message: b.message}
		m.copied.Add(copied, &copied.link)
		m.backlog += b.message.Len + copyOverhead
		g.recycle(b)
	}
	g.receives.holders.Remove(&m.holding)
	if m.backlog > g.cfg.MaxUnread {
		m.e.end(fmt.Errorf("%w: %d from %v take %d bytes, and GroupConfig.MaxUnread is %d",
			ErrOverrun, m.copied.Len(), m.e.peer.RemoteAddr, m.backlog, g.cfg.MaxUnread))
	}
}

// findLostReceives looks for buffers that ended with their QPs. The device takes
// them in the order of posting, so one that a later one has overtaken is either
// lost or in the middle of a message.
func (g *Group) findLostReceives() {
	p := &g.receives
	first, newest := p.posted.First(), p.newest
	if first != nil && first.posted < newest && p.lostTimer == nil && g.caps.Quirks.Has(provider.LosesSharedReceive) {
		p.lostTimer = time.AfterFunc(p.patience, func() { g.replaceLostReceives(newest) })
	}
}

// replaceLostReceives replaces the buffers that are still posted from before post
// number newest. Their memory is not used again, since nothing proves that no QP
// will write to it. It takes the lock.
func (g *Group) replaceLostReceives(newest uint64) {
	g.lane.Lock()
	defer g.lane.Unlock()
	p := &g.receives
	for g.progress(); p.posted.Len() > 0 && p.posted.First().posted < newest; {
		g.lane.Unlock()
		// Each has an MR of its own, so that it can be unpinned if it is lost in turn.
		fresh, unpin, err := g.newBuffers(1)
		g.lane.Lock()
		if err != nil {
			break // until the next try
		}
		g.progress()
		if lost := p.posted.First(); lost != nil && lost.posted < newest {
			p.posted.Remove(&lost.link)
			b := &fresh[0]
			b.id, b.ownMR, unpin = queue.ReceiveID|(lost.id+1<<32), unpin, lost.ownMR
			p.all[uint32(b.id)] = b
			g.recycle(b)
			g.postReceives()
		}
		if unpin != nil {
			g.lane.Unlock()
			_ = unpin.Close() // it has no window, so only a failed device refuses
			g.lane.Lock()
			delete(g.mrs, unpin)
		}
	}
	p.lostTimer = nil
	if g.failure == nil {
		g.findLostReceives()
	}
}
