package rc

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"sync"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// GroupConfig holds a [Group]'s options. Nil and zero fields mean the defaults,
// with which a group pins 2.5 MiB.
type GroupConfig struct {
	_ [0]func()

	// MaxMessage is the size of each buffer, and so the largest message that a
	// member can receive or copy. The default is 4096.
	MaxMessage int
	// RecvBuffers is how many messages can arrive, on all members together, before
	// one is taken. More are held back, and none is lost. The default is 511, and
	// the least is 16.
	RecvBuffers int
	// SendBuffers is how many copied messages that are too long to be inline can be
	// in flight. The default is 128. The group pins more while they are all with
	// peers that do not answer.
	SendBuffers int
	// MaxMembers is how many members can be open. The default is 10,240.
	MaxMembers int
	// SendDepth is how many operations the members together can have in flight,
	// beyond one each. The default is 4096.
	SendDepth int
	// MaxUnread is how many bytes of unread messages a member may have in ordinary
	// memory, where they are moved when the buffers run out. Beyond that it fails
	// with [ErrOverrun]. The default is 64 MiB.
	MaxUnread int

	// Wait is how [Group.Wait] waits, and the default of the members' [Config.Wait].
	Wait uverbs.WaitMode
}

func (cfg *GroupConfig) withDefaults(dev uverbs.DeviceAttr) (GroupConfig, error) {
	c := *cmp.Or(cfg, &GroupConfig{})
	c.MaxMessage = cmp.Or(c.MaxMessage, defaultMessage)
	c.RecvBuffers = cmp.Or(c.RecvBuffers, 511)
	c.SendBuffers = cmp.Or(c.SendBuffers, 128)
	c.MaxMembers = cmp.Or(c.MaxMembers, 10240)
	c.SendDepth = cmp.Or(c.SendDepth, 4096)
	c.MaxUnread = cmp.Or(c.MaxUnread, 64<<20)
	err := errors.Join(
		queue.InRange("MaxMessage", c.MaxMessage, 1, largestMessage),
		queue.InRange("RecvBuffers", c.RecvBuffers, lowShare, dev.MaxSRQDepth),
		queue.InRange("SendBuffers", c.SendBuffers, 1, dev.MaxCQSize),
		queue.InRange("MaxMembers", c.MaxMembers, 1, dev.MaxCQSize),
		queue.InRange("SendDepth", c.SendDepth, 1, dev.MaxCQSize),
		queue.InRange("MaxUnread", c.MaxUnread, 1, largestMessage),
		queue.InRange("Wait", c.Wait, uverbs.WaitAuto, uverbs.WaitSleep),
	)
	if err == nil {
		err = queue.InRange("RecvBuffers + MaxMembers + SendDepth", c.completions(), 1, dev.MaxCQSize)
	}
	return c, err
}

// completions returns the most that can be queued, even if every request is flushed.
func (cfg *GroupConfig) completions() int { return cfg.RecvBuffers + cfg.MaxMembers + cfg.SendDepth }

// Group is many endpoints on one completion queue and one pool of buffers. An
// endpoint joins by [Config.Group], under any connection manager, and its peer sees
// no difference. One goroutine can serve all members with [Group.Wait], and their
// own methods work as on any endpoint. It is safe for concurrent use, and has no
// goroutine.
type Group struct {
	// Fixed once it is built.
	cfg  GroupConfig
	pd   *uverbs.PD
	caps *provider.Caps
	cq   *uverbs.CQ
	srq  *uverbs.SRQ
	lane *verbs.Lane

	closeOnce sync.Once
	// building is read-held while a member or a buffer is made. It comes before the lane.
	building sync.RWMutex

	// The lane's lock guards the rest, and all the members. Methods that are not
	// exported need it, unless they say otherwise.

	failure error // net.ErrClosed, or why the device no longer works
	members map[*member]bool
	byQPN   map[uint32]*member // until the QP is destroyed
	mrs     map[*uverbs.MR]bool

	receives receivePool
	sends    sendPool
	sleepers sleepers
	events   eventQueue
	watcher  watcher

	polled  [64]provider.Completion
	touched queue.List[member] // by the completions that progress has polled
}

// NewGroup makes a group for endpoints on pd, which is an adapter's PD(). It must
// be closed.
func NewGroup(pd *uverbs.PD, cfg *GroupConfig) (*Group, error) {
	if pd == nil {
		return nil, opError("new group", fmt.Errorf("no PD: %w", os.ErrInvalid))
	}
	g := &Group{
		pd: pd, caps: &verbs.DeviceOf(pd.Device()).Caps,
		members: map[*member]bool{}, byQPN: map[uint32]*member{}, mrs: map[*uverbs.MR]bool{},
	}
	if err := g.build(cfg); err != nil {
		return nil, opError("new group", errors.Join(err, g.free()))
	}
	return g, nil
}

// build makes what free frees. It takes the lock.
func (g *Group) build(cfg *GroupConfig) (err error) {
	dev, c := g.pd.Device(), &g.cfg
	if *c, err = cfg.withDefaults(dev.Attr()); err != nil {
		return err
	}
	if g.cq, err = dev.NewCQ(c.completions()); err != nil {
		return err
	}
	g.lane = verbs.LaneOf(g.cq)
	if g.srq, err = g.pd.NewSRQ(&uverbs.SRQConfig{Depth: c.RecvBuffers}); err != nil {
		return err
	}
	buffers, _, err := g.newBuffers(c.RecvBuffers + c.SendBuffers)
	if err != nil {
		return fmt.Errorf("with MaxMessage %d, RecvBuffers %d and SendBuffers %d, %w", c.MaxMessage, c.RecvBuffers, c.SendBuffers, err)
	}
	g.lane.Lock()
	defer g.lane.Unlock()
	g.watcher.start(g.watch)
	g.initSends(buffers[c.RecvBuffers:])
	g.initReceives(buffers[:c.RecvBuffers])
	return g.failure
}

// buffer is one of a group's buffers, or a copy of its message in the heap.
type buffer struct {
	link  queue.Link[buffer]
	bytes []byte
	sge   [1]uverbs.SGE // zero in a copy
	// id is a receive's, or that of the send whose data it holds.
	id uint64

	message Message
	posted  uint64     // the number of its last post as a receive
	ownMR   *uverbs.MR // nil if it shares one
}

// newBuffers registers buffers that are freed with the group. It takes the lock.
func (g *Group) newBuffers(count int) ([]buffer, *uverbs.MR, error) {
	const cacheLine = 64
	size := g.cfg.MaxMessage
	stride := (size + cacheLine - 1) / cacheLine * cacheLine
	g.building.RLock()
	defer g.building.RUnlock()
	g.lane.Lock()
	err := g.failure
	g.lane.Unlock()
	if err != nil {
		return nil, nil, err
	}
	slab, err := queue.NewSlab(int64(count) * int64(stride))
	if err != nil {
		return nil, nil, err
	}
	mr, err := g.pd.Register(slab, uverbs.AccessLocalWrite)
	if err != nil {
		return nil, nil, err
	}
	buffers := make([]buffer, count)
	for i := range buffers {
		buffers[i].bytes = slab[i*stride:][:stride:stride]
		buffers[i].sge[0] = uverbs.SGE{Addr: mr.Addr() + uint64(i*stride), Length: uint32(size), LKey: mr.LKey()}
	}
	g.lane.Lock()
	defer g.lane.Unlock()
	g.mrs[mr] = true
	return buffers, mr, nil
}

// progress records every member's completions, and wakes those that they concern.
func (g *Group) progress() {
	for n := len(g.polled); n == len(g.polled); {
		var err error
		if n, err = g.lane.Poll(g.polled[:]); err != nil {
			g.fail(err)
		}
		for i := range n {
			c := &g.polled[i]
			m := g.byQPN[c.QPN]
			if c.ID&queue.ReceiveID != 0 {
				g.completeReceive(m, c)
			} else if m != nil {
				m.e.completeSend(c)
			}
			if m != nil {
				g.touched.Add(m, &m.touched)
			}
		}
	}
	if g.touched.Len() == 0 {
		return
	}
	for m := g.touched.Take(); m != nil; m = g.touched.Take() {
		m.releaseSends()
		m.e.settle()
		m.e.changed()
	}
	g.postReceives()
}

// fail ends every member, unless the group has failed or is closed.
func (g *Group) fail(cause error) {
	if g.failure != nil {
		return
	}
	g.failure = cause
	for _, m := range g.byQPN {
		m.e.end(cause)
	}
	g.wake(&g.events.sleepers)
}

// watch is the poll of the group's watcher. It takes the lock.
func (g *Group) watch() {
	g.lane.Lock()
	defer g.lane.Unlock()
	g.progress()
	if g.failure == nil {
		g.findLostReceives()
		g.watcher.arm(g.lane)
	}
}

// Close closes the members, all at once, and frees the group. A blocked or later
// Wait fails with [net.ErrClosed], and so does joining. It returns the members'
// errors. Later calls wait for the first, and return nil.
func (g *Group) Close() (err error) {
	g.closeOnce.Do(func() {
		g.building.Lock()
		g.lane.Lock()
		g.failure = net.ErrClosed
		g.wake(&g.events.sleepers)
		members := slices.Collect(maps.Keys(g.members))
		g.lane.Unlock()
		g.building.Unlock()

		errs := make([]error, len(members))
		var all sync.WaitGroup
		for i, m := range members {
			all.Go(func() { errs[i] = m.e.Close() })
		}
		all.Wait()
		err = errors.Join(errors.Join(errs...), opError("close a group", g.free()))
	})
	return err
}

// free frees what build made, however far that got. It takes the lock.
func (g *Group) free() error {
	if g.cq == nil {
		return nil
	}
	g.lane.Lock()
	mrs := slices.Collect(maps.Keys(g.mrs))
	stopAll(g.watcher.timer, g.receives.relief, g.receives.lostTimer, g.sends.shortage)
	g.lane.Unlock()
	errs := []error{g.cq.Close()}
	if g.srq != nil {
		errs = append(errs, g.srq.Close())
	}
	for _, mr := range mrs {
		errs = append(errs, mr.Close())
	}
	return errors.Join(errs...)
}
