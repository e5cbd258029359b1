package ud

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"

	"github.com/purerdma/purerdma/internal/gate"
	"github.com/purerdma/purerdma/uverbs"
)

// A datagram this small travels in its work request.
const inlineSize = 256

// Endpoint is a UD queue pair with its buffers and its peers. All its methods
// are safe for concurrent use. It has no goroutine of its own.
//
// It outlives its failures: a send that the device refuses, or a link that goes
// down, fails the calls concerned and no later ones.
type Endpoint struct {
	host  Host
	cfg   Config
	addr  Addr
	cq    *uverbs.CQ
	qp    *uverbs.QP
	slab  *uverbs.MR
	peers peerTable
	conn  PacketConn

	// Callers that wait for room to send, and for a datagram, queue here.
	sendGate, recvGate *gate.Gate

	closeOnce sync.Once

	// mu guards the rest. It comes before peers.mu, and is never held while
	// waiting or while an AH is made.
	mu        sync.Mutex
	sq        sendQueue
	rq        recvQueue
	failure   error  // the endpoint is closed or beyond repair
	portDowns uint64 // how often the port has gone down
	dropped   uint64
	polled    [8]uverbs.Completion
}

// New makes an endpoint. It is for connection managers; programs call their
// adapter's NewUD.
func New(host Host, cfg *Config) (*Endpoint, error) {
	if host.PD == nil || host.Poller == nil || host.SourceGID == nil || host.QKey == 0 {
		return nil, opError("new endpoint", fmt.Errorf("the host lacks its PD, Poller, SourceGID or QKey: %w", os.ErrInvalid))
	}
	e := &Endpoint{host: host, sendGate: gate.New(), recvGate: gate.New()}
	e.conn.e = e
	if err := e.build(cfg); err != nil {
		return nil, opError("new endpoint", errors.Join(err, e.free()))
	}
	return e, nil
}

// build makes what free frees.
func (e *Endpoint) build(cfg *Config) error {
	// Events can come as soon as the QP is on its port.
	e.mu.Lock()
	defer e.mu.Unlock()

	pd, dev := e.host.PD, e.host.PD.Device()
	port, err := dev.Port(e.host.Port)
	if err != nil {
		return err
	}
	if port.State != uverbs.PortActive {
		return e.portDown()
	}
	if e.cfg, err = cfg.withDefaults(&e.host, port); err != nil {
		return err
	}
	c := &e.cfg
	index, err := e.host.SourceGID(uverbs.GID{})
	if err != nil {
		return err
	}
	local, err := dev.GID(e.host.Port, index)
	if err != nil {
		return err
	}
	// Room for any port's datagram, since one that does not fit fails the QP.
	recvSize := uverbs.GRHSize + int(port.MaxMTU)
	slab := make([]byte, c.RecvDepth*recvSize+c.SendDepth*int(c.MTU))
	if e.slab, err = pd.Register(slab, uverbs.AccessLocalWrite); err != nil {
		return err
	}
	e.rq.init(e.slab, c.RecvDepth, recvSize)
	e.sq.init(e.slab, c.RecvDepth*recvSize, c.SendDepth, int(c.MTU))
	e.peers.init(c.MaxPeers)
	if e.cq, err = dev.NewCQ(c.SendDepth + c.RecvDepth); err != nil {
		return err
	}
	e.qp, err = pd.NewQP(&uverbs.QPConfig{
		Type: uverbs.UD, SendCQ: e.cq, RecvCQ: e.cq, OnEvent: e.onEvent,
		Caps: uverbs.QPCaps{SendDepth: c.SendDepth, RecvDepth: c.RecvDepth, Inline: inlineSize},
	})
	if err != nil {
		return err
	}
	e.addr = Addr{local.GID, e.qp.Number(), c.QKey, port.LID}
	return e.start()
}

// start takes the QP from RESET to RTS, with every free receive posted.
func (e *Endpoint) start() error {
	attr := uverbs.QPAttr{State: uverbs.StateInit, Port: e.host.Port, QKey: e.cfg.QKey}
	if err := e.qp.Modify(attr, uverbs.AttrState|uverbs.AttrPKeyIndex|uverbs.AttrPort|uverbs.AttrQKey); err != nil {
		return err
	}
	if err := e.postReceives(); err != nil {
		return err
	}
	if err := e.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTR}, uverbs.AttrState); err != nil {
		return err
	}
	return e.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState|uverbs.AttrSendPSN)
}

// LocalAddr returns an address that reaches the endpoint. Every other GID of
// its port does too.
func (e *Endpoint) LocalAddr() Addr { return e.addr }

// MaxPayload returns the size of the largest datagram that SendTo takes. A peer
// or a path with a smaller MTU loses larger ones.
func (e *Endpoint) MaxPayload() int { return int(e.cfg.MTU) }

// Device returns the device that the endpoint is on.
func (e *Endpoint) Device() *uverbs.Device { return e.host.PD.Device() }

// Stats holds an endpoint's counts.
type Stats struct {
	_ [0]func()
	// Peers counts the records that are in use, and Evicted those that
	// [Config.MaxPeers] has retired.
	Peers   int
	Evicted uint64
	// Dropped counts datagrams that arrived but were not delivered whole: cut
	// by a short buffer, or unreadable. The device does not tell of those that
	// found no free receive buffer.
	Dropped uint64
}

// Stats returns the current counts.
func (e *Endpoint) Stats() (s Stats) {
	e.mu.Lock()
	defer e.mu.Unlock()
	s.Peers, s.Evicted = e.peers.counts()
	s.Dropped = e.dropped
	return s
}

func (e *Endpoint) drop() {
	if e.dropped++; e.host.OnDrop != nil {
		e.host.OnDrop()
	}
}

func (e *Endpoint) failed() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.failure
}

// await returns once try has returned true, or with ctx's error. try runs under
// e.mu with all completions recorded, and must return true if e.failure is set.
func (e *Endpoint) await(ctx context.Context, queue *gate.Gate, try func() bool) error {
	return queue.Wait(ctx, e.cq, e.cfg.Wait, func() bool {
		e.mu.Lock()
		e.progress()
		done := try()
		e.mu.Unlock()
		return done
	})
}

// Close frees the endpoint: it refuses new work and destroys the QP, marks
// every peer's record SCM_DESTROY, waits for the poller to reap them with their
// address handles, and then frees the buffers. Blocked and later calls fail with
// [net.ErrClosed]. Later calls of Close wait for the first, and return nil.
func (e *Endpoint) Close() (err error) {
	e.closeOnce.Do(func() {
		err = opError("close", e.free())
		if e.host.OnClose != nil {
			e.host.OnClose()
		}
	})
	return err
}

// free frees what build made, however far that got.
func (e *Endpoint) free() error {
	e.mu.Lock()
	e.failure = net.ErrClosed
	e.mu.Unlock()
	e.conn.stopTimers()

	var errs []error
	if e.qp != nil {
		e.cq.Wake()
		errs = append(errs, e.qp.Close())
	}
	errs = append(errs, e.peers.close())
	if e.cq != nil {
		errs = append(errs, e.cq.Close())
	}
	if e.slab != nil {
		errs = append(errs, e.slab.Close())
	}
	return errors.Join(errs...)
}
