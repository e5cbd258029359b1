package rc

import (
	"time"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
)

// The group registers moreSendBuffers when members have waited for shortageDelay,
// and fewer than that came back meanwhile.
const (
	moreSendBuffers = 16
	shortageDelay   = 100 * time.Millisecond
)

// sendPool is what a group's members share for sending. A member that has nothing in
// flight can always post, and gets the next buffer, whatever the others' peers do.
type sendPool struct {
	// slots is what is left of GroupConfig.SendDepth.
	slots int

	free    queue.List[buffer]
	total   int
	waiting queue.List[member] // those that want a buffer, and have none

	shortage *time.Timer
	short    bool // shortage is running
	returned int  // buffers, since it started
}

// outbox is a member's share of the sendPool.
type outbox struct {
	slots   int
	buffers int                // in staged, or with an atomic's caller
	staged  queue.List[buffer] // in the order of their sends
	waiting queue.Link[member]
}

func (g *Group) initSends(buffers []buffer) {
	g.sends.slots, g.sends.shortage = g.cfg.SendDepth, stoppedTimer(g.endShortage)
	g.sends.add(buffers)
}

func (p *sendPool) add(buffers []buffer) {
	for i := range buffers {
		p.free.Add(&buffers[i], &buffers[i].link)
	}
	p.total += len(buffers)
}

// room returns how many more requests the CQ has room for.
func (m *member) room() int {
	if m.e.q.Sends.Idle() {
		return m.g.sends.slots + 1
	}
	return m.g.sends.slots
}

// chargeSlots makes the member's share of the CQ agree with what it has in flight.
func (m *member) chargeSlots() {
	posted := m.e.q.Sends.Posted
	slots := max(int(posted-min(m.e.sendsReturned, posted))-1, 0)
	m.g.sends.slots += m.slots - slots
	m.slots = slots
}

// wantBuffer reports whether the member may take a buffer. If not, it is woken when
// that may have changed. It gets a second one only while half are free.
func (m *member) wantBuffer() bool {
	p := &m.g.sends
	switch {
	case m.buffers > 0:
		return p.free.Len() > p.total/2
	case p.free.Len() > 0:
		return true
	}
	p.waiting.Add(m, &m.waiting)
	if !p.short {
		p.short, p.returned = true, 0
		p.shortage.Reset(shortageDelay)
	}
	return false
}

func (m *member) takeBuffer() *buffer {
	m.buffers++
	m.g.sends.waiting.Remove(&m.waiting)
	return m.g.sends.free.Take()
}

func (m *member) returnBuffer(b *buffer) {
	p := &m.g.sends
	m.buffers--
	p.returned++
	p.free.Add(b, &b.link)
	if next := p.waiting.Take(); next != nil {
		next.e.changed()
	}
}

func (b *buffer) prefix(n int) provider.SGE {
	return provider.SGE{Addr: b.sge[0].Addr, Length: uint32(n), LKey: b.sge[0].LKey}
}

// stage copies the data of the next request.
func (m *member) stage(p []byte) provider.SGE {
	b := m.takeBuffer()
	b.id = m.e.q.Sends.Posted + 1
	m.staged.Add(b, &b.link)
	return b.prefix(copy(b.bytes, p))
}

// releaseSends returns the slots and buffers of the requests that the device has given back.
func (m *member) releaseSends() {
	m.chargeSlots()
	for m.staged.Len() > 0 && m.staged.First().id <= m.e.sendsReturned {
		m.returnBuffer(m.staged.Take())
	}
}

// endShortage adds buffers if they are stuck with peers that do not answer, and wakes
// all who wait: one that was woken for a buffer may have left it. It takes the lock.
func (g *Group) endShortage() {
	g.lane.Lock()
	defer g.lane.Unlock()
	g.progress()
	p := &g.sends
	if p.waiting.Len() > 0 && p.free.Len() == 0 && p.returned < moreSendBuffers {
		g.lane.Unlock()
		buffers, _, _ := g.newBuffers(moreSendBuffers) // without them, the members wait on
		g.lane.Lock()
		p.add(buffers)
	}
	p.short = false
	for range p.waiting.Len() {
		p.waiting.Take().e.changed()
	}
}
