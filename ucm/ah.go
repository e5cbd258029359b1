package ucm

import (
	"container/list"
	"encoding/binary"
	"errors"
	"net"
	"time"

	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/exchange"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

const (
	// maxHosts caps the AH cache. The host least recently sent to makes room.
	maxHosts = 1024
	// These cap the datagrams that wait for an AH or a send slot. More are lost.
	maxQueued, maxQueuedForHost = 4096, 1024

	// An AH is made again after maxUnanswered datagrams in a row, which succeeds only
	// while the neighbour is known. A device with the quirk NeighborStallsQP stops a QP
	// whose packets wait for a neighbour, and one dead host would otherwise stall all
	// handshakes. A burst gets one AH for each burstTime.
	maxUnanswered, burstTime = 8, 100 * time.Millisecond
	// It is also made again for a repetition once it is this old, because hardware
	// keeps the MAC address in it, and tells nobody if that has changed.
	renewAfter = time.Second
)

// hostKey is what an AH depends on. The handshake QPs of one port share it.
type hostKey struct {
	exchange.Via
	lid uint16
}

func keyOf(r exchange.Route) hostKey { return hostKey{r.Via, r.Peer.LID} }

// workerKey is the peer that a kernel call about k waits for.
func (k hostKey) workerKey() verbs.Peer {
	if k.Remote == [16]byte{} {
		binary.BigEndian.PutUint16(k.Remote[:], k.lid)
	}
	return k.Remote
}

// remoteHost is an entry of the AH cache. handshakeQP.mu guards it.
type remoteHost struct {
	key   hostKey
	place *list.Element

	ah         *handle // or nil
	made       time.Time
	portEvents uint64 // the device's count before it was made
	unanswered int

	resolving bool
	waiting   []outgoing // while resolving
	err       error      // why the last datagram was not sent
}

// handle is an AH that is closed when its host and every datagram have released it.
type handle struct {
	*uverbs.AH
	host  *remoteHost
	users int
}

// send queues b, which it keeps. again tells that an earlier datagram may have been lost.
func (q *handshakeQP) send(to exchange.Route, b []byte, again bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed || q.queued == maxQueued {
		return
	}
	h := q.findHostLocked(keyOf(to))
	if h == nil || len(h.waiting) == maxQueuedForHost {
		return
	}
	q.queued++
	h.waiting = append(h.waiting, outgoing{qpn: to.Peer.QPN, bytes: b})
	usable := q.isUsableLocked(h)
	if !h.resolving && (!usable || again && time.Since(h.made) > renewAfter) {
		h.resolving = true
		q.device().CacheChanges.Begun.Add(1)
		q.inBackground(h.key, func() { q.resolve(h) })
	}
	if usable {
		q.flushLocked(h)
	}
}

// isUsableLocked reports whether h's AH may carry more. It may while the next is being
// made, so that a host that answers never waits for workers that dead hosts hold.
func (q *handshakeQP) isUsableLocked(h *remoteHost) bool {
	return h.ah != nil && h.portEvents == q.device().PortEvents() && (h.unanswered < maxUnanswered || time.Since(h.made) < burstTime)
}

func (q *handshakeQP) device() *verbs.Device { return verbs.DeviceOf(q.host.Device) }

// findHostLocked returns nil if the cache is full of hosts that are being resolved.
func (q *handshakeQP) findHostLocked(key hostKey) *remoteHost {
	if h := q.hosts[key]; h != nil {
		q.byUse.MoveToFront(h.place)
		return h
	}
	for e := q.byUse.Back(); len(q.hosts) == maxHosts; e = e.Prev() {
		if e == nil {
			return nil
		}
		if oldest := e.Value.(*remoteHost); !oldest.resolving {
			q.dropAHLocked(oldest)
			delete(q.hosts, oldest.key)
			q.byUse.Remove(e)
		}
	}
	h := &remoteHost{key: key}
	q.hosts[key], h.place = h, q.byUse.PushFront(h)
	return h
}

// flushLocked sends what waits for h's AH, or loses it if there is none.
func (q *handshakeQP) flushLocked(h *remoteHost) {
	for _, next := range h.waiting {
		if h.ah == nil {
			q.queued--
			continue
		}
		next.ah = h.ah
		h.ah.users++
		h.unanswered++
		q.ready = append(q.ready, next)
	}
	clear(h.waiting)
	h.waiting = h.waiting[:0]
	if cap(h.waiting) > 1 {
		h.waiting = nil // only the room that every send needs is kept
	}
	q.postLocked()
}

// inBackground runs the kernel call that ends a change of the cache.
func (q *handshakeQP) inBackground(key hostKey, call func()) {
	q.workers.Add(1)
	verbs.Workers.Go(key.workerKey(), func() {
		defer q.workers.Done()
		call()
		q.device().CacheChanges.Ended.Add(1)
	})
}

// resolve makes h's AH, on a worker.
func (q *handshakeQP) resolve(h *remoteHost) {
	events := q.device().PortEvents()
	ah, err := q.newAH(h.key)
	q.mu.Lock()
	// For lack of resources the old AH serves on, so that connections can still be closed.
	if !errors.Is(err, sys.EAGAIN) && !errors.Is(err, sys.ENOMEM) {
		q.dropAHLocked(h)
	}
	if err == nil {
		h.ah = &handle{AH: ah, host: h, users: 1}
	}
	h.resolving, h.made, h.portEvents, h.unanswered, h.err = false, time.Now(), events, 0, err
	q.flushLocked(h)
	hopeless := h.ah == nil && !errors.Is(err, sys.ETIMEDOUT) // a silent neighbour may come back
	q.mu.Unlock()
	if hopeless {
		q.user.unreachable(h.key, err)
	}
	q.signal()
}

func (q *handshakeQP) newAH(key hostKey) (*uverbs.AH, error) {
	q.mu.Lock()
	closed := q.closed
	q.mu.Unlock()
	if closed {
		return nil, net.ErrClosed
	}
	source, err := q.source(key.Via)
	if err == nil {
		_, err = q.host.PKeyIndex() // outside its partition the QP must not send
	}
	if err != nil {
		return nil, err
	}
	return q.host.PD.NewAH(uverbs.Path{
		Port: q.host.Port, GID: key.Remote, LID: key.lid, GIDIndex: source.Index, ServiceLevel: q.host.Config.ServiceLevel,
	})
}

// source returns the local end of via. On RoCE a peer takes an answer only from
// the address that it has sent to.
func (q *handshakeQP) source(via exchange.Via) (route.Source, error) {
	return q.host.GIDs.Pick(route.Want{From: via.Local, Peer: via.Remote, RoCEv1: via.RoCEv1})
}

func (q *handshakeQP) heard(key hostKey) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if h := q.hosts[key]; h != nil {
		h.unanswered = 0
		if len(h.waiting) > 0 && q.isUsableLocked(h) {
			q.flushLocked(h)
		}
	}
}

// sendError returns why the last datagram for a route did not leave, or nil.
func (q *handshakeQP) sendError(to exchange.Route) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if h := q.hosts[keyOf(to)]; h != nil {
		return h.err
	}
	return nil
}

func (q *handshakeQP) dropAHLocked(h *remoteHost) {
	if h.ah != nil {
		q.device().CacheChanges.Begun.Add(1)
		q.releaseLocked(h.ah)
		h.ah = nil
	}
}

func (q *handshakeQP) releaseLocked(ah *handle) {
	ah.users--
	if ah.users > 0 {
		return
	}
	q.inBackground(ah.host.key, func() {
		if err := ah.Close(); err != nil {
			q.mu.Lock()
			defer q.mu.Unlock()
			q.closeErr = err
		}
	})
}

// closeAHs closes every AH. The QP must be destroyed.
func (q *handshakeQP) closeAHs() error {
	q.workers.Wait() // for the AHs that are being made
	q.mu.Lock()
	for _, h := range q.hosts {
		q.dropAHLocked(h)
	}
	for _, next := range q.ready {
		q.releaseLocked(next.ah)
	}
	for slot := range sendDepth {
		q.freeSlotLocked(slot)
	}
	q.hosts, q.ready = nil, nil
	q.byUse.Init()
	q.mu.Unlock()
	q.workers.Wait()
	return q.closeErr
}
