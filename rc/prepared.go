package rc

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// Prepared is an endpoint that has no peer yet: its QP is in INIT and its
// receives are posted. A connection manager tells the peer its QPN, MTU and
// ReadDepth, and calls Connect with what it learns in return. Its methods are
// safe for concurrent use.
type Prepared struct {
	e     *Endpoint
	spent atomic.Bool
}

// Prepare makes an endpoint on a port of pd's device, numbered from 1. The
// caller must Connect or Close it.
func Prepare(pd *uverbs.PD, port int, cfg *Config) (*Prepared, error) {
	return prepare(pd, port, cfg, nil)
}

func prepare(pd *uverbs.PD, port int, cfg *Config, stream *Conn) (*Prepared, error) {
	if pd == nil {
		return nil, opError("prepare", fmt.Errorf("no PD: %w", os.ErrInvalid))
	}
	now, pool := time.Now(), poolOf(pd)
	e := newEndpoint(pool, port)
	e.stream = stream
	if err := e.configure(cfg, now); err != nil {
		return nil, opError("prepare", err)
	}
	pool.count(now)
	if spare := pool.takeSpare(e); spare != nil {
		return &Prepared{e: spare}, nil
	}
	if err := e.build(); err != nil {
		err = errors.Join(err, e.free())
		pool.Drop()
		return nil, opError("prepare", err)
	}
	return &Prepared{e: e}, nil
}

func newEndpoint(p *pool, port int) *Endpoint {
	return &Endpoint{pool: p, pd: p.pd, port: port, caps: &verbs.DeviceOf(p.pd.Device()).Caps, destroyed: make(chan struct{})}
}

// configure checks cfg against the port and completes it. It needs no lock.
func (e *Endpoint) configure(cfg *Config, now time.Time) error {
	port, err := e.pool.queryPort(e.port, now)
	if err != nil {
		return err
	}
	if port.State != uverbs.PortActive {
		return e.portDown()
	}
	e.cfg, err = cfg.withDefaults(e.pd.Device().Attr(), port, e.caps.Quirks)
	return err
}

// build makes what free frees. It needs no lock.
func (e *Endpoint) build() (err error) {
	if e.cfg.Group != nil {
		return e.join(e.cfg.Group)
	}
	if e.cfg.PrivatePD {
		if e.ownPD, err = e.pd.Device().NewPD(); err != nil {
			return err
		}
		e.pd = e.ownPD
	}
	if err := e.buildQueues(); err != nil {
		return err
	}
	if e.cq, err = e.pool.getCQ(e.cfg.cqSize()); err != nil {
		return err
	}
	e.q.Lane, e.q.Wait = verbs.LaneOf(e.cq), verbs.WaitMode(e.cfg.Wait)
	return e.buildQP(e.cq, nil)
}

// buildQP makes the QP and moves it to INIT. It takes the lock.
func (e *Endpoint) buildQP(cq *uverbs.CQ, srq *uverbs.SRQ) (err error) {
	e.qp, err = e.pd.NewQP(&uverbs.QPConfig{
		Type: uverbs.RC, SendCQ: cq, RecvCQ: cq, SRQ: srq, OnEvent: e.onEvent,
		Caps: e.cfg.qpCaps(e.caps.Inline),
	})
	if err != nil {
		return err
	}
	// The QP lets everything through, as the probe needs. Only an MR opens memory.
	err = e.qp.Modify(uverbs.QPAttr{
		State: uverbs.StateInit, Port: e.port,
		Access: uverbs.AccessRemoteRead | uverbs.AccessRemoteWrite | uverbs.AccessRemoteAtomic,
	}, uverbs.AttrState|uverbs.AttrPKeyIndex|uverbs.AttrPort|uverbs.AttrAccess)
	if err != nil {
		return err
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	e.q.QP = verbs.QPOf(e.qp)
	return e.q.Receives.Post(e.q.QP)
}

// buildQueues gets one piece of registered memory, and cuts it into the atomics'
// result cells, the receive buffers and Send's staging ring.
func (e *Endpoint) buildQueues() (err error) {
	c := &e.cfg
	receives, staging := c.bufferSizes()
	if c.UserReceives {
		e.buffers = make([]Buffer, c.RecvDepth)
	}
	if e.stream != nil {
		// A stream's data lands in its ring, so its receives share one buffer.
		receives, staging = int64(c.MaxMessage), int64(e.stream.cfg.WriteBuffer)
		if err := e.stream.open(e); err != nil {
			return err
		}
	}
	if size := cellCount*cellSize + receives + staging; e.ownPD != nil {
		e.piece, err = newSlab(e.ownPD, size, 0)
	} else {
		e.piece, err = e.pool.getBuffers(size)
	}
	if err != nil && e.stream == nil {
		return fmt.Errorf("with MaxMessage %d and RecvDepth %d, %w", c.MaxMessage, c.RecvDepth, err)
	} else if err != nil {
		return err
	}
	memory := e.piece.memory()
	e.cells.Memory = memory.Cut(cellCount * cellSize)
	e.q.Receives.Init(c.RecvDepth, c.MaxMessage, memory.Cut(int(receives)))
	e.q.Sends.Init(c.SendDepth, e.caps.Inline, memory.Cut(int(staging)))
	return nil
}

func (c *Config) cqSize() int { return c.SendDepth + c.RecvDepth }

// bufferSizes returns the bytes of the receive buffers and of the staging ring.
func (c *Config) bufferSizes() (receives, staging int64) {
	if !c.UserReceives {
		receives = int64(c.MaxMessage) * int64(c.RecvDepth)
	}
	return receives, int64(c.MaxMessage) * int64(min(c.SendDepth, stagedMessages))
}

// QPN returns the number of the endpoint's queue pair.
func (p *Prepared) QPN() uint32 { return p.e.qp.Number() }

// MTU returns the largest packet size that this side can use.
func (p *Prepared) MTU() uverbs.MTU { return p.e.cfg.MTU }

// ReadDepth returns how many of the peer's reads and atomics it serves at once.
func (p *Prepared) ReadDepth() int { return p.e.cfg.ReadDepth }

// TrafficClass returns [Config.TrafficClass].
func (p *Prepared) TrafficClass() uint8 { return p.e.cfg.TrafficClass }

// Device returns the device that the endpoint is on.
func (p *Prepared) Device() *uverbs.Device { return p.e.pd.Device() }

// Port returns the number of the device's port that the endpoint is on.
func (p *Prepared) Port() int { return p.e.port }

// Peer is what a handshake has learnt about the other side, and the hooks by
// which the endpoint reports to whoever ran it.
type Peer struct {
	_ [0]func()
	// Path leads to the peer's port. Its Port is ignored.
	Path uverbs.Path
	// PKeyIndex is the partition's place in the port's P_Key table, on InfiniBand.
	PKeyIndex uint16
	// QPN, MTU and ReadDepth are those of the peer's [Prepared]. The smaller
	// MTU is used.
	QPN       uint32
	MTU       uverbs.MTU
	ReadDepth int
	// SendPSN is our first packet's sequence number, and RecvPSN the peer's.
	SendPSN, RecvPSN uint32
	// PathTimeout is the ack timeout that the path needs, if that is known. It can
	// lengthen the default of [Config.AckTimeout].
	PathTimeout time.Duration
	// KeepAlive, if positive, is how often the endpoint sends an empty write while
	// it has nothing in flight. It is for a connection manager that would not
	// notice that the peer's host is gone.
	KeepAlive time.Duration
	// KeepAliveTimeout, if positive, fails the connection when such a write is
	// unacknowledged for that long. Otherwise it fails when the retries run out.
	KeepAliveTimeout time.Duration
	// Established, if set, holds those writes back while it returns false: during the
	// handshake the peer's QP may not be ready. It must not wait or call the endpoint.
	Established func() bool

	// What the endpoint's methods of these names return. An address that is nil
	// is replaced by one that names the QP.
	PrivateData           []byte
	LocalAddr, RemoteAddr net.Addr

	// OnEnd, if set, is called once, when the QP has been destroyed. With
	// clean, all that was sent has arrived and the peer should hear of an
	// orderly close; else it should hear of a failure. OnEnd must neither wait
	// for nor call the endpoint.
	OnEnd func(clean bool)
	// OnFailure, if set, is called after OnEnd and under its rules, if the
	// connection has failed and not closed in good order.
	OnFailure func(cause error)
	// OnClose, if set, is called once, after OnEnd, when Close has freed all else.
	OnClose func()
}

// qpAddr is the address of an end that its connection manager has given none.
type qpAddr uint32

func (qpAddr) Network() string  { return network }
func (a qpAddr) String() string { return fmt.Sprintf("QP %#06x", uint32(a)) }

// rnrRetries means for ever: a slow receiver must not fail the connection.
const rnrRetries = 7

// Connect moves the QP to RTS and returns the endpoint, which takes over all
// that the Prepared owned. The peer's packets are accepted from then on. If
// Connect fails, it closes the Prepared and calls none of the hooks.
func (p *Prepared) Connect(peer Peer) (*Endpoint, error) {
	if p.spent.Swap(true) {
		return nil, opError("connect", fmt.Errorf("already connected or closed: %w", net.ErrClosed))
	}
	e := p.e
	if err := e.connect(peer); err != nil {
		return nil, opError("connect", errors.Join(err, e.Close()))
	}
	return e, nil
}

// connect needs no lock.
func (e *Endpoint) connect(peer Peer) error {
	// uDAPL's ucm dialer issues as many reads as it asked for, whatever the reply says.
	readsIn := max(e.cfg.ReadDepth, min(peer.ReadDepth, e.pd.Device().Attr().MaxReadsIn, 255))
	peer.Path.Port = e.port
	if e.cfg.TrafficClass != 0 {
		peer.Path.TrafficClass = e.cfg.TrafficClass
	}
	peer.MTU, peer.ReadDepth = min(peer.MTU, e.cfg.MTU), min(peer.ReadDepth, e.cfg.ReadDepth)
	peer.PrivateData = slices.Clone(peer.PrivateData)
	if peer.LocalAddr == nil {
		peer.LocalAddr = qpAddr(e.qp.Number())
	}
	if peer.RemoteAddr == nil {
		peer.RemoteAddr = qpAddr(peer.QPN)
	}
	ackTimeout := e.cfg.AckTimeout
	if e.cfg.defaultAckTimeout {
		ackTimeout = max(ackTimeout, peer.PathTimeout)
	}
	attr := uverbs.QPAttr{
		State: uverbs.StateRTR, Path: peer.Path, MTU: peer.MTU, DestQPN: peer.QPN,
		RecvPSN: peer.RecvPSN, ReadsIn: readsIn, RNRTimer: shortRNRTimer,
		SendPSN: peer.SendPSN, ReadsOut: peer.ReadDepth, RNRRetries: rnrRetries,
		Timeout: timeoutCode(ackTimeout), Retries: e.caps.MaxRetries,
	}
	mask := uverbs.AttrState | uverbs.AttrPath | uverbs.AttrMTU | uverbs.AttrDestQPN | uverbs.AttrRecvPSN | uverbs.AttrReadsIn | uverbs.AttrRNRTimer
	if peer.PKeyIndex != 0 {
		attr.PKeyIndex, mask = peer.PKeyIndex, mask|uverbs.AttrPKeyIndex
	}
	if err := e.qp.Modify(attr, mask); err != nil {
		return err
	}
	attr.State = uverbs.StateRTS
	if err := e.qp.Modify(attr, uverbs.AttrState|uverbs.AttrSendPSN|uverbs.AttrReadsOut|
		uverbs.AttrTimeout|uverbs.AttrRetries|uverbs.AttrRNRRetries); err != nil {
		return err
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	if e.ended { // by an event
		return e.failure
	}
	e.peer, e.cfg.AckTimeout, e.connected, e.up = peer, ackTimeout, true, true
	e.safeWrite = cmp.Or(e.caps.SafePackets*int(peer.MTU), largestMessage)
	if m := e.member; m != nil { // twice the eight tries of a peer with the same timeout
		m.g.receives.patience = max(m.g.receives.patience, 16*ackTimeout)
	}
	e.startTimers()
	e.changed() // a member may have a message already
	return nil
}

// Close frees a Prepared that was not connected. After Connect it does nothing.
func (p *Prepared) Close() error {
	if p.spent.Swap(true) {
		return nil
	}
	return p.e.Close()
}
