package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/internal/sys"
	"github.com/purerdma/purerdma/internal/verbs"
)

// QPType is a transport.
type QPType uint8

// The transports.
const (
	RC QPType = 2 // reliable, connected
	UC QPType = 3 // unreliable, connected
	UD QPType = 4 // unreliable datagrams
)

// String returns "RC", "UC" or "UD".
func (t QPType) String() string {
	return enumName("QPType", []string{RC: "RC", UC: "UC", UD: "UD"}, int(t))
}

// QPCaps holds the sizes of a QP's queues.
type QPCaps struct {
	_ [0]func()
	// The requests that each queue holds; zero means 15. A device rounds
	// them up, to a power of two or to one less.
	SendDepth, RecvDepth int
	// The most SGEs in one request; zero means 1.
	SendSGEs, RecvSGEs int
	// Inline is the most bytes that a request can carry in itself.
	Inline int
}

// QPConfig describes a new QP. Type and the two CQs must be set.
type QPConfig struct {
	_              [0]func()
	Type           QPType
	SendCQ, RecvCQ *CQ
	// SRQ, if set, supplies the receives, and the QP has none of its own.
	SRQ *SRQ
	// Caps is the least that the QP must offer; [QP.Caps] tells what it does.
	Caps QPCaps
	// SignalAll makes every send complete as if it had SendSignaled.
	SignalAll bool
	// OnEvent, if set, is told the events of the QP, its CQs, its SRQ, its
	// port and the device, beside [Device.NextEvent]. It runs on the device's
	// one reader, so it must not block or close the device, and may still be
	// called just after the QP is closed.
	OnEvent func(Event)
}

type qpRef = verbs.QPRef

// QP is a queue pair. It starts in the RESET state; see [QP.Modify].
type QP struct {
	qpRef
	obj            object
	pd             *PD
	kind           QPType
	number         uint32
	caps           QPCaps
	ops            provider.OpSet
	maxMessage     uint64
	rings          provider.QP
	sendCQ, recvCQ *CQ
	srq            *SRQ
	groups         map[multicastGroup]bool // guarded by obj.control
	// onEvent is cleared by Close, or an unread event would keep what it refers to in the heap.
	onEvent atomic.Pointer[func(Event)]

	// As last set by Modify. The kernel moves a QP to ERR without telling.
	state, port atomic.Uint32
}

func (qp *QP) path() *verbs.QP { return verbs.QPOf(&qp.qpRef) }

const defaultDepth = 15

// NewQP makes a queue pair.
func (pd *PD) NewQP(cfg *QPConfig) (*QP, error) {
	d := pd.obj.dev
	if cfg == nil || cfg.SendCQ == nil || cfg.RecvCQ == nil {
		return nil, failure(d.name, "create QP", invalid("it needs a send CQ and a receive CQ"))
	}
	qp := &QP{pd: pd, kind: cfg.Type, sendCQ: cfg.SendCQ, recvCQ: cfg.RecvCQ, srq: cfg.SRQ}
	if cfg.OnEvent != nil {
		qp.onEvent.Store(new(cfg.OnEvent))
	}
	parents := []*object{&cfg.SendCQ.obj, &cfg.RecvCQ.obj}
	if cfg.SRQ != nil {
		parents = append(parents, &cfg.SRQ.obj)
	}
	if err := pd.create(&qp.obj, qp, abi.ObjectQP, func() error { return qp.build(cfg) }, parents...); err != nil {
		return nil, err
	}
	return qp, nil
}

func (qp *QP) build(cfg *QPConfig) error {
	d, want := qp.obj.dev, cfg.Caps
	if cfg.Type < RC || cfg.Type > UD {
		return invalid("unknown %v", cfg.Type)
	}
	if err := errors.Join(
		checkRange("send depth", want.SendDepth, 0, d.attr.MaxQPDepth),
		checkRange("receive depth", want.RecvDepth, 0, d.attr.MaxQPDepth),
		checkRange("send SGE count", want.SendSGEs, 0, d.attr.MaxSGE),
		checkRange("receive SGE count", want.RecvSGEs, 0, d.attr.MaxSGE),
		checkRange("inline size", want.Inline, 0, 1<<16),
	); err != nil {
		return err
	}
	init := provider.QPInit{Sends: cfg.SendCQ.ring, Recvs: cfg.RecvCQ.ring, QPInit: abi.QPInit{
		UserHandle: qp.obj.id, PD: qp.pd.obj.handle, SendCQ: cfg.SendCQ.obj.handle, RecvCQ: cfg.RecvCQ.obj.handle,
		Type: uint8(cfg.Type), SignalAll: cfg.SignalAll,
		Cap: abi.QPCap{
			SendWR: uint32(cmp.Or(want.SendDepth, defaultDepth)), SendSGE: uint32(cmp.Or(want.SendSGEs, 1)),
			Inline: uint32(want.Inline),
		},
	}}
	if cfg.SRQ != nil {
		init.SRQ, init.HasSRQ, init.Shared = cfg.SRQ.obj.handle, true, cfg.SRQ.ring
	} else {
		init.Cap.RecvWR, init.Cap.RecvSGE = uint32(cmp.Or(want.RecvDepth, defaultDepth)), uint32(cmp.Or(want.RecvSGEs, 1))
	}
	rings, info, err := d.provider.NewQP(init)
	if errors.Is(err, sys.EINVAL) && want.Inline > 0 {
		return fmt.Errorf("%w (it asked for %d inline bytes, and the kernel does not report the device's limit)", err, want.Inline)
	} else if err != nil {
		return err
	}
	qp.obj.handle, qp.number, qp.rings = info.Handle, info.QPN, rings
	qp.caps = QPCaps{
		SendDepth: int(info.Cap.SendWR), RecvDepth: int(info.Cap.RecvWR),
		SendSGEs: int(info.Cap.SendSGE), RecvSGEs: int(info.Cap.RecvSGE), Inline: int(info.Cap.Inline),
	}
	qp.maxMessage = d.shared().Caps.MaxMessage
	qp.ops = transportOps[cfg.Type] & d.shared().Caps.Ops
	if cfg.Type == UC {
		qp.ops &^= d.shared().Caps.NotOnUC
	}
	// The kernel may reuse a number before its last owner has left the CQs.
	if previous, reused := d.numbers.Swap(qp.number, qp); reused {
		previous.(*QP).obj.awaitCommand()
	}
	qp.path().Attach(rings, cfg.SendCQ.lane(), cfg.RecvCQ.lane())
	return nil
}

// Number returns the QP number, which the peer needs.
func (qp *QP) Number() uint32 { return qp.number }

// Type returns the QP's transport.
func (qp *QP) Type() QPType { return qp.kind }

// Caps returns the sizes that the QP has, which may exceed those asked for.
func (qp *QP) Caps() QPCaps { return qp.caps }

// Close leaves the QP's multicast groups and frees it. Its completions that
// have not been polled are dropped, and once Close returns nil the device no
// longer touches memory for it. It may fail with EBUSY while a type 2 window is
// bound to it. A software device waits for the QP's packets to leave the
// host's queues, which can take seconds when a neighbour does not answer.
func (qp *QP) Close() error { return qp.obj.Close() }

func (qp *QP) destroy() error {
	for group := range qp.groups {
		if err := qp.detach(group); err != nil && err != sys.EIO { // see destroyHandle
			return err
		}
	}
	err := qp.path().Destroy(qp.obj.destroyHandle)
	if errors.Is(err, sys.EBUSY) {
		return fmt.Errorf("a memory window is still bound to it: %w", err)
	}
	return err
}

func (qp *QP) release() {
	_ = qp.path().Destroy(func() error { return nil }) // if it was abandoned
	qp.obj.dev.numbers.CompareAndDelete(qp.number, qp)
	qp.onEvent.Store(nil)
}
