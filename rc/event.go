package rc

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"

	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// EventType says what an [Event] tells of.
type EventType uint8

const (
	// EventMessage is a message, which Recv then does not get.
	EventMessage EventType = iota + 1
	// EventOperation is the end of an operation from [Op.WithTag]. Its buffer is the
	// caller's again.
	EventOperation
	// EventRoom says that there is room, after TrySend or TryPost found too little.
	EventRoom
	// EventEnd is a member's last event, after all its messages and operations. The
	// member must still be closed.
	EventEnd
)

// String returns "message", "operation", "room" or "end".
func (t EventType) String() string {
	if t < EventMessage || t > EventEnd {
		return fmt.Sprintf("EventType(%d)", uint8(t))
	}
	return [...]string{"message", "operation", "room", "end"}[t-EventMessage]
}

// Event is something that has happened to a member of a [Group].
type Event struct {
	_        [0]func()
	Type     EventType
	Endpoint *Endpoint
	// Message and Data are an EventMessage's. Data lies in the group's buffer, and is
	// the caller's only until the next call of Wait.
	Message Message
	Data    []byte
	// Tag is an EventOperation's.
	Tag uint64
	// Err is an EventOperation's own result, or for EventEnd what [Endpoint.Err]
	// returns. If the connection ended for another reason than this operation, it
	// wraps [uverbs.StatusFlushed].
	Err error
}

// eventQueue is the state of Group.Wait.
type eventQueue struct {
	ready    queue.List[member] // those that may have an event, in turn
	lent     queue.List[buffer] // the Data of the last batch
	sleepers sleeperSet
	waiting  bool
	waits    uint64
}

// maxUntold is how many tagged operations of a member can wait for Group.Wait.
const maxUntold = 1 << 20

// memberEvents is what a member has to tell Group.Wait, apart from its messages.
type memberEvents struct {
	ready queue.Link[member]

	tags []taggedOp
	told int // of tags
	// failedID is the operation that ended the connection, and flushed the others' error.
	failedID uint64
	flushed  error

	wantsRoom   bool
	wantedBytes int
	toldEnd     bool
}

type taggedOp struct{ id, tag uint64 }

// Wait waits until members have events, puts as many as fit in events, and returns
// their number. Members take turns, one event at a time. Wait allocates nothing, and
// cancelling it is harmless. It fails with [os.ErrInvalid] while another call of it
// is in progress.
//
// A message goes to a member's Recv if one is blocked, and else to whichever call
// comes first. An event may come before the Dial or Accept of its endpoint has
// returned, and none comes after the endpoint's Close was called.
func (g *Group) Wait(ctx context.Context, events []Event) (n int, err error) {
	if err := ctx.Err(); err != nil {
		return 0, opError("wait for events", err)
	}
	g.lane.Lock()
	defer g.lane.Unlock()
	q := &g.events
	if q.waiting || len(events) == 0 {
		return 0, opError("wait for events", fmt.Errorf("it needs room for an event, and no other Wait in progress: %w", os.ErrInvalid))
	}
	q.waiting = true
	for b := q.lent.Take(); b != nil; b = q.lent.Take() {
		g.recycle(b)
	}
	g.postReceives()
	done := func() bool {
		q.waits++
		g.progress()
		if g.failure != net.ErrClosed {
			n = g.collect(events)
		}
		return n > 0 || g.failure != nil
	}
	err = g.await(ctx, &q.sleepers, verbs.WaitMode(g.cfg.Wait), done)
	if err != nil && err != ctx.Err() {
		g.fail(err)
		done()
	}
	q.waiting = false
	if n > 0 {
		return n, nil
	}
	return 0, opError("wait for events", cmp.Or(g.failure, err))
}

// collect lends half the pool at most, so that a caller who stays away leaves the rest.
func (g *Group) collect(events []Event) (n int) {
	q := &g.events
	for n < len(events) && q.ready.Len() > 0 && q.lent.Len() < g.cfg.RecvBuffers/2 {
		m := q.ready.Take()
		if kind := m.nextEvent(); kind != 0 {
			m.tell(kind, &events[n])
			n++
			if m.nextEvent() != 0 {
				q.ready.Add(m, &m.ready)
			}
		}
	}
	return n
}

// announce puts the member in line for Group.Wait, if it has an event.
func (m *member) announce() {
	if q := &m.g.events; !m.ready.Listed() && m.nextEvent() != 0 {
		q.ready.Add(m, &m.ready)
		m.g.wake(&q.sleepers)
	}
}

// nextEvent returns zero if there is none.
func (m *member) nextEvent() EventType {
	e := m.e
	hasTags, hasMessages := m.told < len(m.tags), e.q.Receives.Ready()
	switch {
	case !e.connected || e.closing:
	case hasTags && e.finished(m.tags[m.told].id):
		return EventOperation
	case m.wantsRoom && e.up && e.q.Senders.Empty() && e.fits(1, m.wantedBytes):
		return EventRoom
	case hasMessages && e.q.Receivers.Empty():
		return EventMessage
	case e.failure != nil && !hasTags && !hasMessages && !m.toldEnd:
		return EventEnd
	}
	return 0
}

func (m *member) tell(kind EventType, event *Event) {
	*event = Event{Type: kind, Endpoint: m.e}
	switch kind {
	case EventMessage:
		b := m.take()
		event.Message, event.Data = b.message, b.data()
		if b.id != 0 {
			m.g.events.lent.Add(b, &b.link)
		}
	case EventOperation:
		op := m.tags[m.told]
		event.Tag, event.Err = op.tag, m.result(op.id)
		m.told++
		if m.told > len(m.tags)/2 {
			m.tags, m.told = m.tags[:copy(m.tags, m.tags[m.told:])], 0
		}
	case EventRoom:
		m.wantsRoom = false
	case EventEnd:
		m.toldEnd, event.Err = true, m.e.report()
	}
}

// result returns what came of an operation that is finished.
func (m *member) result(id uint64) error {
	switch e := m.e; {
	case id <= e.q.Sends.Completed:
		return nil
	case id == m.failedID:
		return e.report()
	case m.flushed != nil:
	case m.failedID != 0:
		// The cause is only quoted, since it is not this operation's.
		m.flushed = fmt.Errorf("%w after an earlier operation failed (%v)", uverbs.StatusFlushed, e.report())
	default:
		m.flushed = fmt.Errorf("%w when the connection ended: %w", uverbs.StatusFlushed, e.report())
	}
	return m.flushed
}

// wantRoom asks for an EventRoom, when a request with so many copied bytes fits.
func (e *Endpoint) wantRoom(copied int) {
	if m := e.member; m != nil {
		m.wantsRoom, m.wantedBytes = true, copied
		m.announce()
	}
}

// checkUntold refuses a post while too many results wait for Group.Wait.
func (e *Endpoint) checkUntold() error {
	if m := e.member; m != nil && len(m.tags)-m.told >= maxUntold {
		return fmt.Errorf("%d tagged operations wait for Group.Wait: %w", len(m.tags)-m.told, uverbs.ErrQueueFull)
	}
	return nil
}
