package ud

import (
	"container/list"
	"errors"
	"net"
	"slices"
	"sync"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/uverbs"
)

// How many retired records may wait for the poller before new peers wait too.
const reapBacklog = 64

// peer is a connection record with its AH.
type peer struct {
	addr   Addr
	record *cr.Record

	// resolved is closed once ah or err is set.
	resolved chan struct{}
	ah       *uverbs.AH
	err      error

	// Guarded by peerTable.mu.
	place *list.Element // nil unless SendTo can find it
	users int           // sends in flight, and whoever is resolving it
}

// peerTable owns an endpoint's records. A record is marked SCM_DESTROY once it
// is neither listed nor used.
type peerTable struct {
	// mu comes before the locks of package cr, and is held only briefly,
	// because the poller takes it.
	mu       sync.Mutex
	limit    int
	byAddr   map[Addr][]*peer // several handshakes can lead to one address; newest last
	recent   list.List        // of *peer, the most recently used first
	unreaped map[*peer]bool
	evicted  uint64
	closed   bool
	errs     []error // from closing AHs

	// resolving counts the AHs that are being made.
	resolving sync.WaitGroup
}

func (t *peerTable) init(limit int) {
	t.limit, t.byAddr, t.unreaped = limit, map[Addr][]*peer{}, map[*peer]bool{}
}

func (t *peerTable) counts() (peers int, evicted uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.recent.Len(), t.evicted
}

// findLocked returns the peer for addr, with a reference, or nil.
func (t *peerTable) findLocked(addr Addr) (p *peer) {
	if front := t.recent.Front(); front != nil && front.Value.(*peer).addr == addr {
		p = front.Value.(*peer)
	} else if same := t.byAddr[addr]; len(same) > 0 {
		p = same[len(same)-1]
		t.recent.MoveToFront(p.place)
	} else {
		return nil
	}
	p.users++
	return p
}

// addLocked takes a record over. The caller holds one reference, and must call
// settle.
func (t *peerTable) addLocked(record *cr.Record, addr Addr) (*peer, error) {
	if t.closed {
		return nil, net.ErrClosed
	}
	p := &peer{addr: addr, record: record, resolved: make(chan struct{}), users: 1}
	if err := record.Attach(func() { t.reaped(p) }); err != nil {
		return nil, err
	}
	t.unreaped[p] = true
	t.resolving.Add(1)
	return p, nil
}

// settle ends the making of p's AH.
func (t *peerTable) settle(p *peer, ah *uverbs.AH, err error) {
	defer t.resolving.Done()
	t.mu.Lock()
	orphan := !t.unreaped[p] // its handshake failed meanwhile
	if p.ah, p.err = ah, err; err != nil {
		t.unlistLocked(p)
	}
	t.mu.Unlock()
	if orphan {
		t.closeAH(ah)
	}
	close(p.resolved)
}

// reaped runs on the poller, once for each record.
func (t *peerTable) reaped(p *peer) {
	t.mu.Lock()
	ah := p.ah
	if ah == nil {
		delete(t.unreaped, p) // settle will see to it
	}
	t.unlistLocked(p)
	t.mu.Unlock()
	if ah != nil {
		// It stays in unreaped until the AH is gone, for close to wait on.
		t.closeAH(ah)
		t.mu.Lock()
		delete(t.unreaped, p)
		t.mu.Unlock()
	}
}

func (t *peerTable) closeAH(ah *uverbs.AH) {
	if ah == nil {
		return
	}
	if err := ah.Close(); err != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.errs = append(t.errs, err)
	}
}

// listLocked lets SendTo find p.
func (t *peerTable) listLocked(p *peer) {
	if !t.closed {
		p.place = t.recent.PushFront(p)
		t.byAddr[p.addr] = append(t.byAddr[p.addr], p)
	}
}

// evict retires the peers beyond the limit. If the poller has fallen behind it
// waits for it, which keeps the number of AHs bounded.
func (t *peerTable) evict() {
	var last *peer
	t.mu.Lock()
	for t.recent.Len() > t.limit {
		victim := t.recent.Back().Value.(*peer)
		t.retireLocked(victim)
		t.evicted++
		if victim.users == 0 && len(t.unreaped) > t.limit+reapBacklog {
			last = victim
		}
	}
	t.mu.Unlock()
	if last != nil {
		<-last.record.Reaped()
	}
}

func (t *peerTable) unlistLocked(p *peer) {
	if p.place == nil || t.closed {
		return
	}
	t.recent.Remove(p.place)
	p.place = nil
	if same := t.byAddr[p.addr]; len(same) == 1 {
		delete(t.byAddr, p.addr)
	} else {
		i := slices.Index(same, p)
		t.byAddr[p.addr] = slices.Delete(same, i, i+1)
	}
}

func (t *peerTable) retireLocked(p *peer) {
	if t.unlistLocked(p); p.users == 0 {
		p.record.Destroy()
	}
}

func (t *peerTable) retire(p *peer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.retireLocked(p)
}

// release drops a reference.
func (t *peerTable) release(p *peer) {
	t.mu.Lock()
	if p.users--; p.users == 0 && p.place == nil {
		p.record.Destroy()
	}
	t.mu.Unlock()
}

func (t *peerTable) forget(addr Addr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range slices.Backward(slices.Clone(t.byAddr[addr])) {
		t.retireLocked(p)
	}
}

// close marks every record and waits until all AHs are gone. The QP must be
// destroyed, so that no send is in flight.
func (t *peerTable) close() error {
	t.mu.Lock()
	t.closed, t.byAddr = true, nil
	t.recent.Init()
	records := make([]*cr.Record, 0, len(t.unreaped))
	for p := range t.unreaped {
		records = append(records, p.record)
	}
	t.mu.Unlock()
	for _, r := range records {
		r.Destroy()
	}
	for _, r := range records {
		<-r.Reaped()
	}
	t.resolving.Wait()
	t.mu.Lock()
	defer t.mu.Unlock()
	return errors.Join(t.errs...)
}
