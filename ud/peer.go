package ud

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/purerdma/purerdma/cr"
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
	t.mu.Lock()
	p, err := t.addLocked(record, found.Addr)
	t.mu.Unlock()
	if err != nil {
		return nil, opError("add a peer", err)
	}
	ah, err := e.newAH(found.Addr, path)
	t.settle(p, ah, err)
	if err == nil && finish != nil {
		err = finish()
	}

	// Listed only now, so that a failed handshake takes no AH from under a send.
	t.mu.Lock()
	if t.closed {
		err = net.ErrClosed
	}
	if p.users--; err == nil {
		t.listLocked(p)
	}
	t.mu.Unlock()
	if err != nil {
		return nil, opError("add a peer", err)
	}
	t.evict()
	return &Peer{Addr: found.Addr, PrivateData: slices.Clone(found.PrivateData)}, nil
}

func (e *Endpoint) newAH(to Addr, path uverbs.Path) (*uverbs.AH, error) {
	path.Port, path.GID, path.LID = e.host.Port, to.gid, to.lid
	path.TrafficClass = cmp.Or(e.cfg.TrafficClass, path.TrafficClass)
	return e.host.PD.NewAH(path)
}

// acquire returns the resolved peer for to, with a reference.
func (e *Endpoint) acquire(ctx context.Context, to Addr) (p *peer, err error) {
	t := &e.peers
	t.mu.Lock()
	if p = t.findLocked(to); p == nil {
		p, err = e.startResolvingLocked(to)
	}
	ready := p != nil && p.ah != nil
	t.mu.Unlock()
	if ready || err != nil {
		return p, err
	}
	select {
	case <-p.resolved:
		err = p.err
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		t.release(p)
		return nil, err
	}
	return p, nil
}

// startResolvingLocked makes the AH on a goroutine of its own, since the kernel
// cannot be interrupted at it and the caller's context may end.
func (e *Endpoint) startResolvingLocked(to Addr) (*peer, error) {
	t := &e.peers
	if t.closed {
		return nil, net.ErrClosed
	}
	record, err := e.host.Poller.NewRecord()
	if err != nil {
		return nil, err
	}
	p, err := t.addLocked(record, to)
	if err != nil {
		return nil, err // only the poller's closing can have marked it
	}
	t.listLocked(p)
	p.users++
	go func() {
		defer t.release(p)
		t.evict()
		var ah *uverbs.AH
		index, err := e.host.SourceGID(to.gid)
		if err == nil {
			ah, err = e.newAH(to, uverbs.Path{GIDIndex: index})
		}
		if err != nil {
			err = fmt.Errorf("resolve %v: %w", to, err)
		}
		t.settle(p, ah, err)
	}()
	return p, nil
}

// Forget retires the records for addr, with their AHs, once no send is using
// them. It does not wait. A later SendTo resolves the address again.
func (e *Endpoint) Forget(addr Addr) { e.peers.forget(addr) }
