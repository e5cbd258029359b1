package ud

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/queue"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// Endpoint is a UD queue pair with its buffers and its peers. All its methods
// are safe for concurrent use. It has no goroutine of its own.
//
// It outlives its failures: a send that the device refuses, or a link that goes
// down, fails the calls concerned and no later ones.
type Endpoint struct {
	host Host
	cfg  Config
	caps *provider.Caps
	cq   *uverbs.CQ
	qp   *uverbs.QP
	slab *uverbs.MR
	conn PacketConn

	firstGID   uverbs.GID           // addr has it whenever the port does
	addr       atomic.Pointer[Addr] // its GID and LID can change
	refreshing sync.Mutex           // held from reading the port to storing addr
	pkeyIndex  atomic.Uint32        // the QP's

	groups       multicastGroups
	stopWatching func()
	failed       chan struct{} // closed when failure is set
	closeOnce    sync.Once

	// The lock of q.Lane guards the rest, and comes before the locks of package cr.
	// Methods that are not exported need it, unless they say otherwise. No kernel
	// call that can sleep runs under it.
	q       queue.Pair[sendNote]
	sources []source // one for each receive
	peers   peerTable

	failure error // the endpoint is closed or beyond repair
	// broken says that a request has failed since the QP's last reset. Nothing is
	// posted while repairing is set.
	broken, repairing bool
	sendFailed        bool             // a send has been given the status of that failure
	sendErrs          map[uint64]error // of the sends that have failed, until their calls take them
	hasWorked         bool             // a send has succeeded
	portDowns         uint64           // how often the port has gone down
	portIsDown        bool             // from such an event until checkPortIsBack
	stats             Stats            // but for its Peers and Evicted
}

// New makes an endpoint. It is for connection managers; programs call their
// adapter's NewUD.
func New(host Host, cfg *Config) (*Endpoint, error) {
	if host.PD == nil || host.Poller == nil || host.SourceGID == nil || host.QKey == 0 {
		return nil, opError("new endpoint", fmt.Errorf("the host lacks its PD, Poller, SourceGID or QKey: %w", os.ErrInvalid))
	}
	e := &Endpoint{host: host, failed: make(chan struct{}), sendErrs: map[uint64]error{}, repairing: true}
	e.conn.e = e
	if host.PKeyIndex == nil {
		e.host.PKeyIndex = func() (uint16, error) { return 0, nil }
	}
	if err := e.build(cfg); err != nil {
		return nil, opError("new endpoint", errors.Join(err, e.free()))
	}
	return e, nil
}

// build makes what free frees. It needs no lock.
func (e *Endpoint) build(cfg *Config) error {
	pd, dev := e.host.PD, e.host.PD.Device()
	e.caps = &verbs.DeviceOf(dev).Caps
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
	e.firstGID = local.GID
	// Room for any port's datagram, since one that does not fit fails the QP.
	recvSize := uverbs.GRHSize + int(port.MaxMTU)
	slab, err := queue.NewSlab(int64(c.RecvDepth)*int64(recvSize) + int64(c.SendDepth)*int64(c.MTU))
	if err != nil {
		return fmt.Errorf("with RecvDepth %d and SendDepth %d, %w", c.RecvDepth, c.SendDepth, err)
	}
	if e.slab, err = pd.Register(slab, uverbs.AccessLocalWrite); err != nil {
		return err
	}
	memory := queue.Memory{Bytes: slab, Addr: e.slab.Addr(), LKey: e.slab.LKey()}
	e.q.Receives.Init(c.RecvDepth, recvSize, memory.Cut(c.RecvDepth*recvSize))
	e.sources = make([]source, c.RecvDepth)
	e.q.Sends.Init(c.SendDepth, e.caps.Inline, memory)
	if e.cq, err = dev.NewCQ(c.SendDepth + c.RecvDepth); err != nil {
		return err
	}
	e.q.Lane, e.q.Wait = verbs.LaneOf(e.cq), verbs.WaitMode(c.Wait)
	e.peers.init(e.q.Lane, c.MaxPeers)
	e.qp, err = pd.NewQP(&uverbs.QPConfig{
		Type: uverbs.UD, SendCQ: e.cq, RecvCQ: e.cq, OnEvent: e.onEvent,
		Caps: uverbs.QPCaps{SendDepth: c.SendDepth, RecvDepth: c.RecvDepth, Inline: e.caps.Inline},
	})
	if err != nil {
		return err
	}
	e.q.QP = verbs.QPOf(e.qp)
	e.addr.Store(&Addr{local.GID, e.qp.Number(), c.QKey, port.LID})
	if port.LinkLayer == uverbs.Ethernet {
		e.stopWatching = sys.WatchNeighbors(e.neighborChanged)
	}
	return e.start()
}

// start takes the QP from RESET to RTS, with every free receive posted, and ends
// a repair. It takes the lock.
func (e *Endpoint) start() error {
	pkeyIndex, err := e.host.PKeyIndex()
	if err != nil {
		return err
	}
	e.pkeyIndex.Store(uint32(pkeyIndex))
	attr := uverbs.QPAttr{State: uverbs.StateInit, Port: e.host.Port, PKeyIndex: pkeyIndex, QKey: e.cfg.QKey}
	err = e.qp.Modify(attr, uverbs.AttrState|uverbs.AttrPKeyIndex|uverbs.AttrPort|uverbs.AttrQKey)
	if err == nil {
		e.q.Lane.Lock()
		err = e.q.Receives.Post(e.q.QP)
		e.q.Lane.Unlock()
	}
	if err == nil {
		err = e.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTR}, uverbs.AttrState)
	}
	if err == nil {
		err = e.qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState|uverbs.AttrSendPSN)
	}
	if err != nil {
		return err
	}
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	e.repairing = false
	e.postReceives()
	e.progress()
	e.q.Lane.Broadcast()
	return nil
}

// LocalAddr returns an address that reaches the endpoint. Every other GID of
// its port does too. It changes if the port loses that GID or gets another LID.
func (e *Endpoint) LocalAddr() Addr { return *e.addr.Load() }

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
	// These count the datagrams that have left and those that were returned, and their payloads.
	MessagesSent, MessagesReceived uint64
	BytesSent, BytesReceived       uint64
	// TooLarge counts the sends that gave [ErrTooLarge], and SendsFailed those that
	// failed otherwise, unless their context had ended or the endpoint was closed.
	TooLarge, SendsFailed uint64
}

// Stats returns the current counts.
func (e *Endpoint) Stats() Stats {
	e.q.Lane.Lock()
	defer e.q.Lane.Unlock()
	s := e.stats
	s.Peers, s.Evicted = e.peers.recent.Len(), e.peers.evicted
	return s
}

func (e *Endpoint) drop() {
	e.stats.Dropped++
	if e.host.OnDrop != nil {
		e.host.OnDrop()
	}
}

// await returns nil once done has returned true, and otherwise the endpoint's
// failure or ctx's error. done runs with all completions recorded. line may be nil.
func (e *Endpoint) await(ctx context.Context, line *queue.Line, done func() bool) error {
	var finished bool
	err := e.q.Await(ctx, line, func() bool {
		e.progress()
		finished = done()
		return finished || e.failure != nil
	})
	if err != nil && err != ctx.Err() {
		e.fail(err)
	}
	if finished {
		return nil
	}
	return cmp.Or(e.failure, err)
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

// free frees what build made, however far that got. It takes the lock.
func (e *Endpoint) free() error {
	e.conn.deadlines.Close()
	if e.stopWatching != nil {
		e.stopWatching()
	}
	var errs []error
	if e.qp != nil {
		e.q.Lane.Lock()
		e.fail(net.ErrClosed)
		e.failure = net.ErrClosed // in place of an earlier one
		e.q.Lane.Unlock()
		// It may wait for any of its peers, so it has a place of its own among them.
		var place verbs.Peer
		binary.BigEndian.PutUint32(place[:], e.qp.Number())
		errs = append(errs, verbs.Workers.Do(context.Background(), place, e.qp.Close, nil), e.peers.close())
	}
	if e.cq != nil {
		errs = append(errs, e.cq.Close())
	}
	if e.slab != nil {
		errs = append(errs, e.slab.Close())
	}
	return errors.Join(errs...)
}
