package ud

import (
	"cmp"
	"container/list"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/uverbs"
)

// How many retired records may wait for the poller before new peers wait too.
const reapBacklog = 64

// peer is a connection record with its AH.
type peer struct {
	addr   Addr
	record *cr.Record
	path   uverbs.Path // without its addresses

	// These are set once, by makeAH.
	ah      *uverbs.AH
	source  uverbs.GIDEntry
	nextHop netip.Addr // the neighbour that its packets go to
	mtu     uverbs.MTU
	err     error
	// resolved is closed after that, unless the peer is from Adopt.
	resolved chan struct{}

	place *list.Element // nil unless SendTo can find it
	users int           // sends in flight, and whoever is resolving it

	// stale says that the port or the neighbour has changed since the AH was made.
	// silent says that a datagram would wait in the kernel for the neighbour's
	// address, and with enough others stop the QP.
	stale, silent bool
	successor     *peer // being resolved, to replace a stale one
	waitUntil     time.Time
}

// arrival is how a sender's last datagram came, and so how a reply goes.
type arrival struct {
	local                      uverbs.GID
	serviceLevel, trafficClass uint8
}

// peerTable owns an endpoint's records. A record is marked SCM_DESTROY once it
// is neither listed nor used. The methods need the lock, unless they say otherwise.
type peerTable struct {
	lock     sync.Locker
	limit    int
	byAddr   map[Addr][]*peer // several handshakes can lead to one address; newest last
	recent   list.List        // of *peer, the most recently used first
	pending  map[*peer]bool   // those in recent that have no AH yet
	unreaped map[*peer]bool
	evicted  uint64
	closed   bool
	errs     []error // from closing AHs

	arrivals    map[Addr]arrival // limit at most
	lastSender  Addr
	lastArrival arrival

	// resolving counts the AHs that are being made.
	resolving sync.WaitGroup
}

func (t *peerTable) init(lock sync.Locker, limit int) {
	t.lock, t.limit = lock, limit
	t.byAddr, t.pending, t.unreaped, t.arrivals = map[Addr][]*peer{}, map[*peer]bool{}, map[*peer]bool{}, map[Addr]arrival{}
}

// find returns the peer for addr, or nil, and counts it as used.
func (t *peerTable) find(addr Addr) *peer {
	if front := t.recent.Front(); front != nil && front.Value.(*peer).addr == addr {
		return front.Value.(*peer)
	}
	same := t.byAddr[addr]
	if len(same) == 0 {
		return nil
	}
	t.recent.MoveToFront(same[len(same)-1].place)
	return same[len(same)-1]
}

// listed is an iterator over the peers that SendTo can find.
func (t *peerTable) listed(yield func(*peer) bool) {
	for at := t.recent.Front(); at != nil && yield(at.Value.(*peer)); {
		at = at.Next()
	}
}

// noteArrival also retires the sender's peer if that would reply from another GID.
func (t *peerTable) noteArrival(sender Addr, how arrival) {
	if sender == t.lastSender && how == t.lastArrival {
		return
	}
	t.lastSender, t.lastArrival = sender, how
	before, known := t.arrivals[sender]
	if known && before == how {
		return
	}
	if !known && len(t.arrivals) >= t.limit {
		for other := range t.arrivals {
			delete(t.arrivals, other)
			break
		}
	}
	t.arrivals[sender] = how
	same := t.byAddr[sender]
	if len(same) == 0 || same[len(same)-1].ah == nil {
		return
	}
	p := same[len(same)-1]
	if how.local != (uverbs.GID{}) && p.source.GID != how.local {
		t.forget(sender)
		return
	}
	p.follow(how)
}

// follow has the AH made again if how has a service level or traffic class that it lacks.
func (p *peer) follow(how arrival) {
	level, class := cmp.Or(p.path.ServiceLevel, how.serviceLevel), cmp.Or(p.path.TrafficClass, how.trafficClass)
	p.stale = p.stale || level != p.path.ServiceLevel || class != p.path.TrafficClass
	p.path.ServiceLevel, p.path.TrafficClass = level, class
}

// add takes a record over, and returns its peer with one reference.
func (t *peerTable) add(record *cr.Record, addr Addr, path uverbs.Path) (*peer, error) {
	if t.closed {
		return nil, net.ErrClosed
	}
	p := &peer{addr: addr, record: record, path: path, users: 1}
	if err := record.Attach(func() { t.reaped(p) }); err != nil {
		return nil, err
	}
	t.unreaped[p] = true
	return p, nil
}

// reaped runs on the poller, once for each record. It takes the lock.
func (t *peerTable) reaped(p *peer) {
	t.lock.Lock()
	defer t.lock.Unlock()
	t.unlist(p)
	// It stays in unreaped until the AH is gone, for close to wait on. One that
	// has no AH yet leaves at once, which tells makeAH to close it.
	t.closeAH(p)
	delete(t.unreaped, p)
}

// closeAH releases the lock meanwhile, if p has an AH.
func (t *peerTable) closeAH(p *peer) {
	if p.ah == nil {
		return
	}
	t.lock.Unlock()
	err := p.ah.Close()
	t.lock.Lock()
	if err != nil {
		t.errs = append(t.errs, err)
	}
}

// list lets SendTo find p.
func (t *peerTable) list(p *peer) {
	if !t.closed {
		p.follow(t.arrivals[p.addr])
		p.place = t.recent.PushFront(p)
		t.byAddr[p.addr] = append(t.byAddr[p.addr], p)
	}
}

// evict retires the peers beyond the limit. Those that have no AH yet do not count,
// so addresses that never answer displace none that do. If the poller has fallen
// behind, evict releases the lock and waits for it, which bounds the number of AHs.
func (t *peerTable) evict() {
	var last *peer
	for at := t.recent.Back(); at != nil && t.recent.Len()-len(t.pending) > t.limit; {
		victim := at.Value.(*peer)
		at = at.Prev()
		if t.pending[victim] {
			continue
		}
		t.retire(victim)
		t.evicted++
		if victim.users == 0 && len(t.unreaped) > t.limit+reapBacklog {
			last = victim
		}
	}
	if last != nil {
		t.lock.Unlock()
		<-last.record.Reaped()
		t.lock.Lock()
	}
}

func (t *peerTable) unlist(p *peer) {
	if p.place == nil || t.closed {
		return
	}
	t.recent.Remove(p.place)
	p.place = nil
	delete(t.pending, p)
	if same := t.byAddr[p.addr]; len(same) == 1 {
		delete(t.byAddr, p.addr)
	} else {
		i := slices.Index(same, p)
		t.byAddr[p.addr] = slices.Delete(same, i, i+1)
	}
}

func (t *peerTable) retire(p *peer) {
	t.unlist(p)
	if p.users == 0 {
		p.record.Destroy()
	}
}

// release drops a reference.
func (t *peerTable) release(p *peer) {
	p.users--
	if p.users == 0 && p.place == nil {
		p.record.Destroy()
	}
}

func (t *peerTable) forget(addr Addr) {
	for _, p := range slices.Backward(slices.Clone(t.byAddr[addr])) {
		t.retire(p)
	}
}

// close marks every record and waits until all AHs are gone. The QP must be
// destroyed, so that no send is in flight. It takes the lock.
func (t *peerTable) close() error {
	t.lock.Lock()
	t.closed, t.byAddr = true, nil
	t.recent.Init()
	peers := slices.Collect(maps.Keys(t.unreaped))
	t.lock.Unlock()
	for _, p := range peers {
		p.record.Destroy()
	}
	for _, p := range peers {
		<-p.record.Reaped()
	}
	t.resolving.Wait()
	t.lock.Lock()
	defer t.lock.Unlock()
	return errors.Join(t.errs...)
}
