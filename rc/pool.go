package rc

import (
	"os"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

const (
	// A pool is warm from the warmAfter-th endpoint of a run on. A run ends when no
	// endpoint has been made for runGap.
	warmAfter = 32
	runGap    = 250 * time.Millisecond
	// portLifetime bounds the age of a port's attributes: a change of MTU raises no event.
	portLifetime = 100 * time.Millisecond

	// What a warm pool keeps of the endpoints that have closed.
	maxIdleCQs    = 64
	maxIdleCQSize = 256
	maxIdleBytes  = 4 << 20
)

// pool spares a run of endpoints on one PD most of their kernel calls. While it is
// warm it keeps the port's attributes, the CQs and buffers of closed endpoints, and
// one endpoint that is made ahead. While it is cold it keeps nothing. A QP is never
// used twice, and an endpoint with a PD of its own gets neither buffers nor a spare.
//
// No kernel call on the device runs under its lock, since one that a limit refuses
// calls Drop.
type pool struct {
	pd *uverbs.PD
	// dropping makes a second Drop wait until the first has freed all.
	dropping sync.Mutex

	mu                   sync.Mutex
	runGap, portLifetime time.Duration // which tests lengthen

	run   int       // endpoints so far
	last  time.Time // when the latest was asked for
	warm  bool
	timer *time.Timer
	// memlock is RLIMIT_MEMLOCK at the start of the run, or zero if that does not bind.
	memlock int64

	port  portReading
	cqs   []idleCQ
	slabs slabs

	spare      *Endpoint
	spareAfter int           // no spare is made before run reaches it
	making     chan struct{} // closed when the spare that is being made has been stored or freed
}

// spareMakers bounds the threads of all pools.
var spareMakers verbs.Pool

type portReading struct {
	uverbs.PortAttr
	number int
	events uint64
	at     time.Time
}

type idleCQ struct {
	cq   *uverbs.CQ
	size int
}

func poolOf(pd *uverbs.PD) *pool {
	return verbs.PDOf(pd).Cache(func() verbs.Cache { return &pool{pd: pd, runGap: runGap, portLifetime: portLifetime} }).(*pool)
}

// count adds an endpoint to the run.
func (p *pool) count(now time.Time) {
	p.mu.Lock()
	if !p.warm && now.Sub(p.last) > p.runGap {
		p.run = 0
	}
	p.run, p.last = p.run+1, now
	if p.run == warmAfter {
		p.memlock = 0
		if limit, binds := sys.MemlockLimit(); binds {
			p.memlock = int64(max(limit, 1))
		}
	}
	// The rest of the limit is left to the user, and to rings that are pinned but not counted.
	crowded := p.run >= warmAfter && p.memlock > 0 && p.pd.Device().Stats().PinnedBytes > p.memlock/4
	if p.run == warmAfter && !crowded {
		p.warm, p.timer = true, time.AfterFunc(p.runGap, p.expire)
		verbs.SetFilled(p, true)
	}
	p.mu.Unlock()
	if crowded {
		p.Drop()
	}
}

func (p *pool) expire() {
	p.mu.Lock()
	left := p.runGap - time.Since(p.last)
	if left > 0 && p.warm {
		p.timer.Reset(left)
	}
	p.mu.Unlock()
	if left <= 0 {
		p.Drop()
	}
}

// Drop ends the run, and frees all that no endpoint uses. What the kernel will not
// free stays with the device, whose Close reports it.
func (p *pool) Drop() {
	p.dropping.Lock()
	defer p.dropping.Unlock()
	p.mu.Lock()
	if p.warm {
		p.timer.Stop()
	}
	spare, cqs, unused := p.spare, p.cqs, p.slabs.takeUnused()
	p.run, p.spareAfter, p.warm, p.port, p.spare, p.cqs = 0, 0, false, portReading{}, nil, nil
	p.mu.Unlock()

	if spare != nil {
		_ = spare.free()
	}
	for _, idle := range cqs {
		_ = idle.cq.Close()
	}
	for _, s := range unused {
		_ = s.mr.Close()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	verbs.SetFilled(p, p.warm)
}

// Close also waits for the spare that is being made, which finds the pool cold.
func (p *pool) Close() {
	p.Drop()
	p.awaitSpare()
}

func (p *pool) awaitSpare() {
	p.mu.Lock()
	making := p.making
	p.mu.Unlock()
	if making != nil {
		<-making
	}
}

// queryPort returns an active port's attributes as they were a moment ago, if there
// has been no event since.
func (p *pool) queryPort(number int, now time.Time) (uverbs.PortAttr, error) {
	dev := p.pd.Device()
	events := verbs.DeviceOf(dev).PortEvents()
	p.mu.Lock()
	last, lifetime := p.port, p.portLifetime
	p.mu.Unlock()
	if last.State == uverbs.PortActive && last.number == number && last.events == events && now.Sub(last.at) < lifetime {
		return last.PortAttr, nil
	}
	attr, err := dev.Port(number)
	p.mu.Lock()
	defer p.mu.Unlock()
	if err == nil && p.warm {
		p.port = portReading{attr, number, events, now}
	}
	return attr, err
}

// takeSpare returns an endpoint that was built as e would be, or nil. It has the next
// one made, which so overlaps with the caller's handshake.
func (p *pool) takeSpare(e *Endpoint) *Endpoint {
	if receives, staging := e.cfg.bufferSizes(); e.cfg.PrivatePD || e.cfg.Group != nil || receives+staging > maxSlabSize {
		return nil
	}
	p.mu.Lock()
	spare := p.spare
	p.spare = nil
	fits := spare != nil && spare.port == e.port && reflect.DeepEqual(&spare.cfg, &e.cfg)
	if spare != nil && !fits { // configs that alternate would throw every spare away
		p.spareAfter = p.run + warmAfter
	}
	if p.warm && p.making == nil && p.run >= p.spareAfter {
		p.making = make(chan struct{})
		next := newEndpoint(p, e.port)
		next.cfg = e.cfg
		spareMakers.Go(verbs.Peer{}, func() { p.makeSpare(next) })
	}
	p.mu.Unlock()
	if spare == nil {
		return nil
	}
	spare.q.Lane.Lock()
	usable := fits && !spare.ended && spare.q.QP.Err() == nil
	spare.q.Lane.Unlock()
	if usable {
		return spare
	}
	_ = spare.free()
	return nil
}

// makeSpare leaves a failure to the next caller, who meets it too.
func (p *pool) makeSpare(e *Endpoint) {
	err := e.build()
	p.mu.Lock()
	if err != nil || !p.warm {
		p.mu.Unlock()
		_ = e.free()
		p.mu.Lock()
	} else {
		p.spare = e
	}
	close(p.making)
	p.making = nil
	p.mu.Unlock()
}

// getCQ returns an empty CQ that no QP uses. Its lane's lock may still be taken by
// calls on the endpoint that had it before, which do not poll.
func (p *pool) getCQ(size int) (*uverbs.CQ, error) {
	p.mu.Lock()
	if i := slices.IndexFunc(p.cqs, func(idle idleCQ) bool { return idle.size == size }); i >= 0 {
		defer p.mu.Unlock()
		cq := p.cqs[i].cq
		p.cqs = slices.Delete(p.cqs, i, i+1)
		return cq, nil
	}
	p.mu.Unlock()
	return p.pd.Device().NewCQ(size)
}

// putCQ keeps or closes a CQ whose QP has been destroyed, which has emptied it.
func (p *pool) putCQ(cq *uverbs.CQ, size int, sound bool) error {
	p.mu.Lock()
	keep := sound && p.warm && len(p.cqs) < maxIdleCQs && size <= maxIdleCQSize
	if keep {
		p.cqs = append(p.cqs, idleCQ{cq, size})
	}
	p.mu.Unlock()
	if keep {
		return nil
	}
	return cq.Close()
}

// getBuffers returns size zeroed bytes that the device may write to, and no peer.
func (p *pool) getBuffers(size int64) (piece, error) {
	p.mu.Lock()
	got, found := p.slabs.take(size)
	room := int64(0)
	if p.warm {
		room = maxSlabSize
		if p.memlock > 0 {
			// A slab that is partly in use cannot give way, so it pins no more than one endpoint would.
			room = int64(os.Getpagesize())
		}
	}
	p.mu.Unlock()
	if found {
		return got, nil
	}
	got, err := newSlab(p.pd, size, room)
	if err == nil && got.slab.pieces > 1 {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.slabs.list(got.slab)
	}
	return got, err
}

// putBuffers takes back buffers that no QP can reach any more.
func (p *pool) putBuffers(used piece) error {
	if used.slab.size <= maxSlabSize { // a larger one is never used again
		clear(used.memory().Bytes)
	}
	p.mu.Lock()
	keep := 0
	if p.warm {
		keep = maxIdleBytes
	}
	surplus := p.slabs.put(used, keep)
	p.mu.Unlock()
	if surplus {
		return used.slab.mr.Close()
	}
	return nil
}
