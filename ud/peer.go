package ud

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"time"

	"github.com/purerdma/purerdma/cr"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// Peer is what a handshake found. It belongs to the caller, and outlives the
// record and the endpoint.
type Peer struct {
	_ [0]func()
	// Addr is the peer's endpoint.
	Addr Addr
	// PrivateData is what the peer sent with its request or reply.
	PrivateData []byte
}

// Adopt makes a handshake's record one of the endpoint's peers. It is for
// connection managers. It makes the AH to found.Addr by path, whose Port, GID and
// LID are ignored, and then calls finish, if that is not nil, to complete the
// handshake.
//
// If Adopt fails the caller must destroy the record, and may answer it first.
func (e *Endpoint) Adopt(record *cr.Record, found Peer, path uverbs.Path, finish func() error) (*Peer, error) {
	if record == nil {
		return nil, opError("add a peer", fmt.Errorf("no record: %w", os.ErrInvalid))
	}
	t := &e.peers
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	p, err := t.add(record, found.Addr, path)
	if err != nil {
		return nil, opError("add a peer", err)
	}
	e.makeAH(p, func() (uverbs.GIDEntry, error) { return e.Device().GID(e.host.Port, path.GIDIndex) })
	err = p.err
	if err == nil && finish != nil {
		e.q.Lane.Unlock()
		err = finish()
		e.q.Lane.Lock()
	}
	p.users-- // release would destroy a record that the caller may still answer
	if t.closed {
		err = net.ErrClosed
	}
	if err != nil {
		return nil, opError("add a peer", err)
	}
	// Listed only now, so that a failed handshake takes no AH from under a send.
	t.list(p)
	t.evict()
	return &Peer{Addr: found.Addr, PrivateData: slices.Clone(found.PrivateData)}, nil
}

// makeAH sets p.ah or p.err. It releases the lock while it waits for the kernel,
// which cannot be interrupted at that. The caller holds a reference.
func (e *Endpoint) makeAH(p *peer, chooseSource func() (uverbs.GIDEntry, error)) {
	p.path.TrafficClass = cmp.Or(e.cfg.TrafficClass, p.path.TrafficClass)
	p.path.ServiceLevel = cmp.Or(e.host.ServiceLevel, p.path.ServiceLevel)
	t, path := &e.peers, p.path
	t.resolving.Add(1)
	defer t.resolving.Done()
	e.q.Lane.Unlock()
	var ah *uverbs.AH
	nextHop, mtu := p.addr.gid.Addr(), e.cfg.MTU
	source, err := chooseSource()
	if err == nil {
		path.Port, path.GID, path.LID, path.GIDIndex = e.host.Port, p.addr.gid, p.addr.lid, source.Index
		ah, err = e.host.PD.NewAH(path)
	}
	if err == nil && source.Type == uverbs.GIDTypeRoCEv2 && source.GID != path.GID {
		nextHop = sys.NextHop(source.GID.Addr(), nextHop, source.Ifindex)
	}
	if err == nil && e.host.PathMTU != nil {
		mtu = cmp.Or(e.host.PathMTU(path.GID, source.Index), mtu)
	}
	e.q.Lane.Lock()
	p.ah, p.source, p.nextHop, p.mtu, p.err = ah, source, nextHop, mtu, err
	if !t.unreaped[p] { // its handshake failed meanwhile, or the endpoint was closed
		t.closeAH(p)
	}
}

// sourceFor returns the entry of the GID to send from: wanted, if the port still
// has that, and otherwise the host's choice. It runs without the lock.
func (e *Endpoint) sourceFor(to, wanted uverbs.GID) (source uverbs.GIDEntry, err error) {
	index, err := e.host.SourceGID(to)
	if err == nil {
		source, err = e.Device().GID(e.host.Port, index)
	}
	if wanted == (uverbs.GID{}) || err == nil && source.GID == wanted {
		return source, err
	}
	entries, _ := e.Device().GIDs(e.host.Port) // without them the host's choice stands
	for _, entry := range entries {
		if entry.GID == wanted && (entry.Type == source.Type || err != nil && entry.Type == uverbs.GIDTypeRoCEv2) {
			return entry, nil
		}
	}
	return source, err
}

// resolve returns a new peer, with a reference, and has a worker make its AH and
// call done under the lock. The worker skips a peer that has no reference left.
func (e *Endpoint) resolve(to Addr, path uverbs.Path, source uverbs.GID, done func(*peer)) (*peer, error) {
	t := &e.peers
	record, err := e.host.Poller.NewRecord()
	if err != nil {
		return nil, err
	}
	p, err := t.add(record, to, path)
	if err != nil {
		record.Destroy()
		return nil, err
	}
	p.resolved = make(chan struct{})
	verbs.Workers.Go(to.gid, func() {
		e.q.Lane.Lock()
		defer e.q.Lane.Unlock()
		if p.users == 0 || t.closed {
			return
		}
		p.users++
		e.makeAH(p, func() (uverbs.GIDEntry, error) { return e.sourceFor(to.gid, source) })
		done(p)
		t.release(p)
		t.evict()
		close(p.resolved)
	})
	return p, nil
}

// awaitResolved releases the lock until p is resolved, ctx ends or the endpoint fails.
func (e *Endpoint) awaitResolved(ctx context.Context, p *peer) {
	e.q.Lane.Unlock()
	defer e.q.Lane.Lock()
	select {
	case <-p.resolved:
	case <-ctx.Done():
	case <-e.failed:
	}
}

// acquire returns the peer for to, with its AH and a reference. It returns neither
// that nor an error if the datagram is to be dropped.
func (e *Endpoint) acquire(ctx context.Context, to Addr) (p *peer, err error) {
	t := &e.peers
	p = t.find(to)
	if p != nil && p.silent && e.portIsDown {
		e.checkPortIsBack()
		p = t.find(to)
	}
	if p != nil && p.stale && p.ah != nil && e.failure == nil {
		e.renew(ctx, p)
		p, err = t.find(to), ctx.Err()
	}
	switch {
	case e.failure != nil || err != nil:
		return nil, cmp.Or(e.failure, err)
	case p == nil:
		how := t.arrivals[to.WithQKey(e.cfg.QKey)]
		p, err = e.resolve(to, uverbs.Path{ServiceLevel: how.serviceLevel, TrafficClass: how.trafficClass}, how.local, func(p *peer) {
			delete(t.pending, p)
			if p.err != nil {
				t.retire(p)
			}
		})
		if err != nil {
			return nil, err
		}
		t.list(p)
		t.pending[p] = true
	case p.silent && e.portIsDown: // a link that goes down takes its neighbours along
		return nil, fmt.Errorf("to %v: %w", to, e.portDown())
	case p.silent:
		return nil, nil
	default:
		p.users++
	}
	if p.ah == nil {
		e.awaitResolved(ctx, p)
	}
	if p.ah != nil {
		return p, nil
	}
	t.release(p)
	if p.users == 0 { // nobody waits for it, and no worker has started on it
		t.retire(p)
	}
	if p.err != nil && e.failure == nil {
		return nil, fmt.Errorf("resolve %v: %w", to, p.err)
	}
	return nil, cmp.Or(e.failure, ctx.Err())
}

// renewalWait is how long sends wait for the successor of a stale AH.
const renewalWait = 100 * time.Millisecond

// renew replaces a stale peer. Sends wait for that only for a short time after the
// first of them, so a peer that has gone holds no caller up again.
func (e *Endpoint) renew(ctx context.Context, old *peer) {
	t := &e.peers
	if old.successor == nil {
		// After an error the next send tries again.
		old.successor, _ = e.resolve(old.addr, old.path, old.source.GID, func(p *peer) {
			old.successor = nil
			if p.err == nil && old.place != nil {
				t.retire(old)
				t.list(p)
			}
			t.release(p)
		})
	}
	if old.waitUntil.IsZero() {
		old.waitUntil = time.Now().Add(renewalWait)
	}
	if old.successor != nil && time.Now().Before(old.waitUntil) {
		ctx, cancel := context.WithDeadline(ctx, old.waitUntil)
		defer cancel()
		e.awaitResolved(ctx, old.successor)
	}
}

// Forget retires the records for addr, with their AHs, once no send is using
// them. It does not wait. A later SendTo resolves the address again.
func (e *Endpoint) Forget(addr Addr) {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	e.peers.forget(addr)
}
