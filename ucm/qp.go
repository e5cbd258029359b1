package ucm

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/dcm"
	"github.com/purerdma/purerdma/internal/exchange"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

const (
	recvDepth, sendDepth = 511, 63
	// recvSize holds the header area and the longest message of any version.
	recvSize = uverbs.GRHSize + dcm.MaxDatagram + 8
	// A datagram that does not fit its receive fails the QP, so the rest of a longer
	// one goes to an area that all receives share.
	overflowSize = 4096

	recvArea = recvDepth * recvSize
	sendArea = sendDepth * dcm.MaxDatagram
	slabSize = (recvArea + sendArea + overflowSize + 4095) &^ 4095
)

// qpUser is whom a handshakeQP reports to. It is called with no lock held.
type qpUser interface {
	// receive must not keep b.
	receive(from exchange.Route, b []byte)
	// unreachable tells that no AH can be made, for a cause that waiting does not cure.
	unreachable(to hostKey, cause error)
	// fail tells that the QP is beyond repair.
	fail(cause error)
}

// handshakeQP is an adapter's UD queue pair for handshakes. One goroutine reads
// its completions. A send never waits: it is queued, or else lost.
type handshakeQP struct {
	host       *cm.Host
	user       qpUser
	infiniBand bool
	slab       *uverbs.MR
	cq         *uverbs.CQ
	qp         *uverbs.QP
	pkeyIndex  atomic.Uint32 // the QP's

	running    context.Context
	stopReader context.CancelFunc
	reader     sync.WaitGroup
	workers    sync.WaitGroup // the calls that make and close AHs
	// progress holds a token when datagrams have come or gone since it was last taken.
	progress chan struct{}

	// mu comes after the transport's, and guards the rest.
	mu       sync.Mutex
	hosts    map[hostKey]*remoteHost
	byUse    list.List // of *remoteHost, the most recently used first
	ready    []outgoing
	queued   int // in ready, and in all remoteHost.waiting
	inFlight [sendDepth]*handle
	free     []int // slots of inFlight
	closed   bool
	closeErr error // the last from closing an AH
	// healthy ends when a request has failed, and nothing is posted then. Only the
	// reader replaces it, after the repair.
	healthy     context.Context
	startRepair context.CancelFunc
}

// outgoing is a datagram that waits for its AH, or with that for a send slot.
type outgoing struct {
	ah    *handle
	qpn   uint32
	bytes []byte
}

// open makes the QP, which takes datagrams from then on. If it fails, close is still needed.
func (q *handshakeQP) open(host *cm.Host, user qpUser) error {
	q.host, q.user, q.hosts, q.progress = host, user, map[hostKey]*remoteHost{}, make(chan struct{}, 1)
	q.running, q.stopReader = context.WithCancel(context.Background())
	q.healthy, q.startRepair = context.WithCancel(q.running)
	port, err := host.Device.Port(host.Port)
	if err != nil {
		return err
	}
	q.infiniBand = port.LinkLayer == uverbs.InfiniBand
	if q.slab, err = host.PD.Register(make([]byte, slabSize), uverbs.AccessLocalWrite); err != nil {
		return err
	}
	if q.cq, err = host.Device.NewCQ(recvDepth + sendDepth); err != nil {
		return err
	}
	q.qp, err = host.PD.NewQP(&uverbs.QPConfig{
		Type: uverbs.UD, SendCQ: q.cq, RecvCQ: q.cq, OnEvent: q.onEvent,
		Caps: uverbs.QPCaps{SendDepth: sendDepth, RecvDepth: recvDepth, RecvSGEs: 2},
	})
	if err != nil {
		return err
	}
	for slot := range sendDepth {
		q.free = append(q.free, slot)
	}
	return q.moveToRTS()
}

// moveToRTS takes the QP from RESET to RTS, with every receive posted.
func (q *handshakeQP) moveToRTS() error {
	pkeyIndex, _ := q.host.PKeyIndex() // without its partition no AH is made, and that says why
	q.pkeyIndex.Store(uint32(pkeyIndex))
	err := q.qp.Modify(uverbs.QPAttr{State: uverbs.StateInit, Port: q.host.Port, PKeyIndex: pkeyIndex, QKey: dcm.UDQKey},
		uverbs.AttrState|uverbs.AttrPKeyIndex|uverbs.AttrPort|uverbs.AttrQKey)
	for slot := 0; err == nil && slot < recvDepth; slot++ {
		err = q.postReceive(slot)
	}
	if err == nil {
		err = q.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTR}, uverbs.AttrState)
	}
	if err == nil {
		err = q.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState|uverbs.AttrSendPSN)
	}
	return err
}

// onEvent has the QP restarted if its partition has moved in the P_Key table.
func (q *handshakeQP) onEvent(event uverbs.Event) {
	if event.Type == uverbs.EventPKeyChange || event.Type == uverbs.EventPortActive {
		q.checkPartition()
	}
}

func (q *handshakeQP) checkPartition() {
	queue.Go(func() {
		if index, err := q.host.PKeyIndex(); err == nil && uint32(index) != q.pkeyIndex.Load() {
			q.requestRepair()
		}
	})
}

func (q *handshakeQP) sge(offset, length int) uverbs.SGE {
	return uverbs.SGE{Addr: q.slab.Addr() + uint64(offset), Length: uint32(length), LKey: q.slab.LKey()}
}

// A send's id is its slot, and a receive's follows those.
func (q *handshakeQP) postReceive(slot int) error {
	sges := [...]uverbs.SGE{q.sge(slot*recvSize, recvSize), q.sge(recvArea+sendArea, overflowSize)}
	return q.qp.PostRecv(uverbs.RecvRequest{ID: uint64(sendDepth + slot), SGEs: sges[:]})
}

// startReader starts the calls of the user.
func (q *handshakeQP) startReader() {
	q.reader.Go(func() {
		if err := q.read(); q.running.Err() == nil {
			q.mu.Lock()
			q.closed = true
			q.mu.Unlock()
			q.user.fail(fmt.Errorf("the handshake QP has failed: %w", err))
		}
	})
}

func (q *handshakeQP) read() error {
	var polled [32]uverbs.Completion
	for q.running.Err() == nil {
		n, err := q.cq.Wait(q.healthy, uverbs.WaitSleep, polled[:])
		for i := 0; err == nil && i < n; i++ {
			switch c := &polled[i]; {
			case c.ID < sendDepth:
				q.finishSend(int(c.ID), c.Status)
			case c.Status == uverbs.StatusSuccess:
				q.deliver(c)
				err = q.postReceive(int(c.ID - sendDepth))
			default:
				q.requestRepair()
			}
		}
		if q.healthy.Err() != nil && q.running.Err() == nil {
			err = q.repair()
		}
		if err != nil {
			return err
		}
		q.signal()
	}
	return nil
}

func (q *handshakeQP) signal() {
	select {
	case q.progress <- struct{}{}:
	default:
	}
}

// deliver passes a datagram on with its sender as the device has seen it. One that
// is too long, or has no sender, goes on empty, to be counted as malformed.
func (q *handshakeQP) deliver(c *uverbs.Completion) {
	buf := q.slab.Bytes()[int(c.ID-sendDepth)*recvSize:][:recvSize]
	var header verbs.Header
	var hasHeader bool
	if c.Flags&uverbs.HasGRH != 0 {
		header, hasHeader = verbs.ParseHeader((*[uverbs.GRHSize]byte)(buf))
	}
	from := q.route(header.Destination, header.Source, !header.OverUDP, c.SourceLID, c.SourceQPN)
	if c.Length < uverbs.GRHSize || c.Length > recvSize || !hasHeader && !q.infiniBand {
		q.user.receive(from, nil)
		return
	}
	q.heard(keyOf(from))
	q.user.receive(from, buf[uverbs.GRHSize:c.Length])
}

// route names a peer by what the link layer vouches for: its LID on InfiniBand,
// where remote is zero without a GRH, and its GID on RoCE.
func (q *handshakeQP) route(local, remote uverbs.GID, roceV1 bool, lid uint16, qpn uint32) exchange.Route {
	if q.infiniBand {
		return exchange.Route{Peer: exchange.Peer{LID: lid, QPN: qpn}, Via: exchange.Via{Remote: remote}}
	}
	return exchange.Route{Peer: exchange.Peer{GID: remote, QPN: qpn}, Via: exchange.Via{Local: local, Remote: remote, RoCEv1: roceV1}}
}

// postLocked posts what is ready, while there are slots.
func (q *handshakeQP) postLocked() {
	for len(q.ready) > 0 && len(q.free) > 0 && q.healthy.Err() == nil && !q.closed {
		next, slot := q.ready[0], q.free[len(q.free)-1]
		q.ready[0] = outgoing{}
		if len(q.ready) > 1 {
			q.ready = q.ready[1:]
		} else {
			q.ready = q.ready[:0] // so that the next append allocates nothing
		}
		q.queued--
		offset := recvArea + slot*dcm.MaxDatagram
		sges := [...]uverbs.SGE{q.sge(offset, copy(q.slab.Bytes()[offset:], next.bytes))}
		q.inFlight[slot], q.free = next.ah, q.free[:len(q.free)-1]
		if err := q.qp.PostSend(uverbs.SendRequest{
			ID: uint64(slot), Op: uverbs.OpSend, Flags: uverbs.SendSignaled, SGEs: sges[:],
			AH: next.ah.AH, QPN: next.qpn, QKey: dcm.UDQKey,
		}); err != nil {
			next.ah.host.err = err
			q.startRepair() // the request may be in the queue, and may never complete
		}
	}
}

// finishSend frees a slot. A device may report even the send at fault as flushed, so
// the first request to fail is taken for the cause.
func (q *handshakeQP) finishSend(slot int, status uverbs.Status) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if status != uverbs.StatusSuccess && q.healthy.Err() == nil {
		host := q.inFlight[slot].host
		host.err = fmt.Errorf("the device could not send it: %w", status)
		q.dropAHLocked(host) // it may name a source GID that has gone or moved
		q.startRepair()
	}
	q.freeSlotLocked(slot)
	q.postLocked()
}

func (q *handshakeQP) freeSlotLocked(slot int) {
	if ah := q.inFlight[slot]; ah != nil {
		q.releaseLocked(ah)
		q.inFlight[slot], q.free = nil, append(q.free, slot)
	}
}

// requestRepair takes q.mu, so that no post is in progress when the repair starts.
func (q *handshakeQP) requestRepair() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.startRepair()
}

// repair restarts a QP that a failed request has put in the error state. It keeps
// its number. The datagrams that it held are lost, and are repeated like any others.
func (q *handshakeQP) repair() error {
	err := q.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState)
	if err == nil {
		err = q.qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState)
	}
	if err == nil {
		err = q.moveToRTS()
	}
	if err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	for slot := range sendDepth {
		q.freeSlotLocked(slot)
	}
	q.healthy, q.startRepair = context.WithCancel(q.running)
	q.postLocked()
	q.checkPartition() // a change during the repair has found no QP to stop
	return nil
}

// isIdle reports whether all that was given to send has left, or never will.
func (q *handshakeQP) isIdle() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.closed || q.queued == 0 && len(q.free) == sendDepth
}

// close frees what open made, however far that got. The QP goes first, so that
// the device has let go of the AHs and the buffers when they follow.
func (q *handshakeQP) close() error {
	q.stopReader()
	q.reader.Wait()
	q.mu.Lock()
	q.closed = true
	q.mu.Unlock()
	var errs []error
	if q.qp != nil {
		errs = append(errs, q.qp.Close())
	}
	errs = append(errs, q.closeAHs())
	if q.cq != nil {
		errs = append(errs, q.cq.Close())
	}
	if q.slab != nil {
		errs = append(errs, q.slab.Close())
	}
	return errors.Join(errs...)
}
