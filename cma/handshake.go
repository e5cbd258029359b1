package cma

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/cm"
	"github.com/purerdma/purerdma/internal/cm/route"
	"github.com/purerdma/purerdma/internal/record"
	"github.com/purerdma/purerdma/internal/verbs"
	"github.com/purerdma/purerdma/uverbs"
)

// disconnectTimeout is how long a closed connection's cm_id waits for the peer's
// answer. Only while it lives does the kernel send a lost disconnect again,
// which it does every 5 s.
const disconnectTimeout = 12 * time.Second

// handshake is a cm_id with its record. An RC record is reaped after its cm_id.
type handshake struct {
	id
	record record.Record
	sent   atomic.Bool // a dialer's request

	// mu orders events with the steps of the caller, and comes before id.mu. What the
	// peer told is set before the caller gets the handshake, and then only read.
	mu                sync.Mutex
	request           *abi.CMConnParam // a dialer's, until the reply is in
	ends              abi.CMEnds
	privateData       []byte
	udPeer            cm.Remote // a listener's has no QPN unless the dialer told it
	readsIn, readsOut uint8     // the most that an RC dialer allows its listener
	gidIndex          int
	unanswered        bool // the peer waits for a message, which can be a refusal
	// peerDone is set once no message of the peer's is awaited, and released once the
	// endpoint is closed. The cm_id is destroyed when both are.
	peerDone, released bool
}

// begin enters h's record. It needs h.mu.
func (t *transport) begin(h *handshake, s record.State) {
	h.t, h.owner, h.freed = t, h, h.record.Unhold
	_ = t.Records.Add(&h.record, s, h) // if the poller has stopped, the record is marked
	if !h.IsUD() {
		h.record.Hold()
	}
	h.record.After(t.Config.HandshakeTimeout, func() { h.Fail(h.timeoutError()) })
}

func (h *handshake) timeoutError() error {
	awaited := "the dialer's confirmation"
	switch h.record.State() {
	case record.ConnPending:
		awaited = "the neighbour and the path"
	case record.RepPending:
		awaited = "a reply (the peer's address resolved, and the request went by RDMA, which on RoCE is UDP port 4791)"
	case record.RTUPending:
		awaited = "our own queue pair"
	case record.AcceptingData:
		return fmt.Errorf("the request was not answered in time: %w", os.ErrDeadlineExceeded)
	}
	return fmt.Errorf("the handshake timed out after %v waiting for %s: %w", h.t.Config.HandshakeTimeout, awaited, os.ErrDeadlineExceeded)
}

func (h *handshake) Record() *record.Record { return &h.record }
func (h *handshake) IsUD() bool             { return h.space == abi.PortSpaceUDP }
func (h *handshake) PrivateData() []byte    { return h.privateData }
func (h *handshake) Retire()                {}
func (h *handshake) LocalAddr() net.Addr    { return h.addr(&h.ends.Local) }
func (h *handshake) RemoteAddr() net.Addr   { return h.addr(&h.ends.Remote) }

func (h *handshake) addr(end *abi.Sockaddr) net.Addr {
	h.mu.Lock()
	addr, ends := *end, h.ends
	h.mu.Unlock()
	// The kernel leaves the scope out of one end, and for a wildcard listener of both.
	addr.Scope = max(ends.Local.Scope, ends.Remote.Scope)
	if ip := ends.Local.AddrPort().Addr(); addr.Scope == 0 && ip.IsLinkLocalUnicast() {
		source, _ := h.t.GIDs.Pick(route.Want{Local: ip}) // without it there is no zone
		addr.Scope = uint32(source.Ifindex)
	}
	return tcpAddr(addr)
}

func (h *handshake) handle(event *abi.CMEvent, _ *id) {
	h.mu.Lock()
	defer h.mu.Unlock()
	var err error
	switch state := h.record.State(); {
	case h.record.Established():
		h.connectedEventLocked(event)
	case state <= record.RepPending:
		err = h.stepLocked(event)
	case state == record.Accepted && (event.Type == abi.CMEstablished || event.Type == abi.CMDisconnected):
		h.record.Advance(record.Connected) // a disconnect can overtake the confirmation
		h.connectedEventLocked(event)
	case event.Type == abi.CMRejected:
		h.unanswered, err = false, record.ErrPeerLeft
	default:
		err = eventError(event)
	}
	if err != nil {
		h.failLocked(err)
	}
}

func (h *handshake) connectedEventLocked(event *abi.CMEvent) {
	var cause error
	switch event.Type {
	case abi.CMDisconnected:
	case abi.CMRejected:
		cause = record.ErrPeerLeft // its Accept gave up while our confirmation was on the way
	case abi.CMDeviceRemoval, abi.CMAddrChange:
		cause = eventError(event)
	default:
		return // a neighbour's update also raises "unreachable"; the QP finds out if it is true
	}
	h.peerDone = true
	if h.released {
		h.destroy(nil)
	} else if !h.IsUD() {
		h.record.Disconnect(cause)
	}
}

func (t *transport) connParam(local cm.Offer) *abi.CMConnParam {
	const rnrForEver = 7 // a slow receiver must not fail
	depth := uint8(local.ReadDepth)
	param := &abi.CMConnParam{
		QPN: local.QPN, ResponderResources: depth, InitiatorDepth: depth,
		FlowControl: 1, Retries: verbs.DeviceOf(t.Device).Caps.MaxRetries, RNRRetries: rnrForEver,
	}
	param.Private.Set(local.PrivateData)
	return param
}

func pathOf(p *abi.AHAttr) uverbs.Path {
	return uverbs.Path{
		GID: p.DGID, GIDIndex: int(p.SGIDIndex), LID: p.DLID, HopLimit: p.HopLimit,
		TrafficClass: p.TrafficClass, FlowLabel: p.FlowLabel, ServiceLevel: p.SL, PathBits: p.SrcPathBits, StaticRate: p.StaticRate,
	}
}

func (h *handshake) Resolve(local cm.Offer) (cm.Remote, error) {
	if h.IsUD() {
		return h.resolveUD(local)
	}
	var initial, rtr, rts abi.CMQPAttr
	err := h.command(func(node *abi.CM, number abi.CMID) error {
		var errs [3]error
		initial, errs[0] = node.InitQPAttr(number, uint8(uverbs.StateInit))
		rtr, errs[1] = node.InitQPAttr(number, uint8(uverbs.StateRTR))
		rts, errs[2] = node.InitQPAttr(number, uint8(uverbs.StateRTS))
		return cmp.Or(errs[:]...)
	})
	// Two MTUs would connect, and then fail on the first long message.
	mtu := uverbs.MTU(128) << rtr.PathMTU
	if err == nil && local.MTU < mtu {
		err = fmt.Errorf("rdma_cm takes the MTU of the dialer's interface, %d, and this endpoint's is %d: %w", mtu, local.MTU, os.ErrInvalid)
	}
	h.gidIndex = int(rtr.Path.SGIDIndex)
	if fits := h.t.GIDs.MTU(rtr.Path.DGID, h.gidIndex); err == nil && fits != 0 && fits < mtu {
		err = fmt.Errorf("rdma_cm takes the MTU of the dialer's interface, %d, and this host's interface or route to %v carries %d; "+
			"lower that interface's, or use scm or ucm: %w", mtu, uverbs.GID(rtr.Path.DGID), fits, os.ErrInvalid)
	}
	return cm.Remote{
		Path: pathOf(&rtr.Path), QPN: rtr.DestQPN, MTU: mtu, ReadDepth: int(rts.MaxRdAtomic),
		SendPSN: rts.SQPSN, RecvPSN: rtr.RQPSN, PKeyIndex: initial.PKeyIndex, KeepAlive: h.t.Config.KeepAlive,
		PathTimeout: pathTimeout(rts.Timeout),
	}, err
}

// pathTimeout decodes the kernel's ack timeout for a path. A listener's comes from the
// dialer's request, so it is capped at 17 s.
func pathTimeout(code uint8) time.Duration { return 4096 * time.Nanosecond << min(code, 22) }

// command runs commands that follow a step of the peer's.
func (h *handshake) command(commands func(*abi.CM, abi.CMID) error) error {
	err := answerError(h.do(commands))
	if cause := h.record.Err(); cause != nil {
		return cause
	}
	return err
}

// answer sends a reply or a confirmation, and moves the record to s.
func (h *handshake) answer(s record.State, send func(*abi.CM, abi.CMID) error) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	err := h.command(send)
	if err == nil {
		h.unanswered = false
		h.record.Advance(s)
	}
	return err
}

func (h *handshake) Confirm() error {
	if h.IsUD() { // a look-up has no third message
		return h.answer(record.Connected, func(*abi.CM, abi.CMID) error { return nil })
	}
	return h.answer(record.Connected, (*abi.CM).Establish)
}

func (h *handshake) Accept(ctx context.Context, local cm.Offer) error {
	next := record.Accepted
	if h.IsUD() {
		next = record.Connected
		if local.QKey != abi.CMUDQKey {
			local.PrivateData, _ = withTrailer(local.PrivateData, MaxUDReplyData, local.QPN, local.QKey) // resolveUD has checked
		}
	}
	reply := h.t.connParam(local)
	reply.ResponderResources, reply.InitiatorDepth = min(reply.ResponderResources, h.readsIn), min(reply.InitiatorDepth, h.readsOut)
	err := h.answer(next, func(node *abi.CM, number abi.CMID) error { return node.Accept(number, h.key, reply) })
	if err != nil {
		return err
	}
	return h.record.Await(ctx, record.Connected)
}

func (h *handshake) Reject(privateData []byte) error {
	h.mu.Lock()
	if !h.record.Mark(record.ErrRejected) {
		h.mu.Unlock()
		return h.record.Err()
	}
	done := h.destroy(append([]byte{}, privateData...))
	h.mu.Unlock()
	if err := h.t.destroyer.await(context.Background(), done); err != nil {
		return err
	}
	return h.rejectErr
}

func (h *handshake) Fail(cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.failLocked(cause)
}

func (h *handshake) failLocked(cause error) {
	if h.record.Established() {
		return
	}
	h.record.Mark(cause)
	if h.unanswered {
		h.destroy(refusal(cause))
	} else {
		h.destroy(nil) // the kernel rejects the peer, if there is one
	}
}

// End disconnects. rdma_cm has one message for a clean end and any other.
func (h *handshake) End(bool) {
	if !h.t.GIDs.Stranded(h.gidIndex) {
		_ = h.do((*abi.CM).Disconnect) // destroying the cm_id tries again, and reports
		return
	}
	// The message would fail, even if the address has returned, since the cm_id keeps
	// the old GID entry. So it is left to the destroyer.
	h.mu.Lock()
	defer h.mu.Unlock()
	h.peerDone = true
}

func (h *handshake) Release() {
	h.mu.Lock()
	h.released = true
	connected := h.record.Established()
	if !h.IsUD() {
		h.record.Mark(record.ErrDestroyed)
	}
	linger := connected && !h.IsUD() && !h.peerDone
	h.mu.Unlock()
	switch {
	case linger:
		h.record.After(disconnectTimeout, func() { h.destroy(nil) })
	case h.IsUD() && connected:
		h.destroy(nil) // the caller's context must hold
	default:
		h.close()
	}
}
