package selftest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/purerdma/purerdma/uverbs"
)

const (
	depth      = 63 // of each work queue
	cqSize     = 2*depth + 1
	maxSGEs    = 3
	inlineSize = 200 // several of a ConnectX's 64-byte blocks
	memorySize = 128 << 10
	qkey       = 0x11223344
	// The 24-bit packet sequence number wraps within each step's first packets.
	firstPSN = 1<<24 - 3
)

// pair is two QPs of one port, each the other's peer. Requests go from local to
// remote.
type pair struct {
	ctx           context.Context // the step's
	objects       []io.Closer     // in the order of their creation
	pd            *uverbs.PD
	srq           *uverbs.SRQ // or nil
	ah            *uverbs.AH  // for UD
	mtu           int
	wrapTime      time.Duration
	local, remote *end
	sequence      uint32 // of the last message
}

// end is a QP with its CQs and its memory.
type end struct {
	qp             *uverbs.QP
	sendCQ, recvCQ *uverbs.CQ
	memory
}

// own has close destroy object, unless its creation has failed with err.
func (p *pair) own(object io.Closer, err error) error {
	if err == nil {
		p.objects = append(p.objects, object)
	}
	return err
}

// close destroys each object by its own command, so that those are tested too.
func (p *pair) close() (err error) {
	for _, object := range slices.Backward(p.objects) {
		err = errors.Join(err, object.Close())
	}
	return err
}

// build makes the two QPs and connects them.
func (p *pair) build(dev *uverbs.Device, port Port, transport uverbs.QPType, o options) error {
	attr, err := connectionAttr(dev, port, transport, o)
	if err != nil {
		return err
	}
	p.mtu = int(attr.MTU)
	p.pd, err = dev.NewPD()
	err = p.own(p.pd, err)
	if err == nil && o.srq {
		p.srq, err = p.pd.NewSRQ(&uverbs.SRQConfig{Depth: depth, SGEs: maxSGEs})
		err = p.own(p.srq, err)
	}
	if err == nil && transport == uverbs.UD {
		p.ah, err = p.pd.NewAH(attr.Path)
		err = p.own(p.ah, err)
	}
	if err == nil {
		p.local, err = p.newEnd(transport, attr.Access)
	}
	if err == nil {
		p.remote, err = p.newEnd(transport, attr.Access)
	}
	if err != nil {
		return err
	}
	return errors.Join(connect(p.local.qp, p.remote.qp, attr), connect(p.remote.qp, p.local.qp, attr))
}

// connectionAttr leads from the port to itself. The path has both the GID and
// the LID: RoCE needs the first, InfiniBand the second, and an InfiniBand
// virtual function both.
func connectionAttr(dev *uverbs.Device, port Port, transport uverbs.QPType, o options) (uverbs.QPAttr, error) {
	state, portErr := dev.Port(port.Number)
	source, gidErr := dev.GID(port.Number, port.GIDIndex)
	reads := min(dev.Attr().MaxReadsOut, dev.Attr().MaxReadsIn, 4)
	attr := uverbs.QPAttr{
		Port: port.Number, QKey: qkey, MTU: state.ActiveMTU, Access: uverbs.AccessRemoteWrite,
		Path:    uverbs.Path{Port: port.Number, GID: source.GID, GIDIndex: source.Index, LID: state.LID},
		SendPSN: firstPSN, RecvPSN: firstPSN, ReadsOut: reads, ReadsIn: reads,
		Timeout: 16, Retries: 6, RNRRetries: 7, RNRTimer: 12,
	}
	if transport == uverbs.RC {
		attr.Access |= uverbs.AccessRemoteRead
		if dev.Attr().Atomics {
			attr.Access |= uverbs.AccessRemoteAtomic
		}
	}
	if o.fewRetries {
		attr.Timeout, attr.Retries = 12, 1
	}
	if o.noRNRRetry {
		attr.RNRRetries = 0
	}
	return attr, errors.Join(portErr, gidErr)
}

func (p *pair) newEnd(transport uverbs.QPType, access uverbs.Access) (*end, error) {
	dev := p.pd.Device()
	if dev.Attr().MaxMW > 0 {
		access |= uverbs.AccessMWBind
	}
	mr, mrErr := p.pd.Register(make([]byte, memorySize), access|uverbs.AccessLocalWrite)
	sendCQ, sendErr := dev.NewCQ(cqSize)
	recvCQ, recvErr := dev.NewCQ(cqSize)
	if err := errors.Join(p.own(mr, mrErr), p.own(sendCQ, sendErr), p.own(recvCQ, recvErr)); err != nil {
		return nil, err
	}
	qp, err := p.pd.NewQP(&uverbs.QPConfig{
		Type: transport, SendCQ: sendCQ, RecvCQ: recvCQ, SRQ: p.srq,
		Caps: uverbs.QPCaps{SendDepth: depth, RecvDepth: depth, SendSGEs: maxSGEs, RecvSGEs: maxSGEs, Inline: inlineSize},
	})
	return &end{qp, sendCQ, recvCQ, memory{mr: mr}}, p.own(qp, err)
}

const (
	initMask = uverbs.AttrPort | uverbs.AttrPKeyIndex
	pathMask = uverbs.AttrPath | uverbs.AttrMTU | uverbs.AttrDestQPN | uverbs.AttrRecvPSN
)

// transitionMasks has the attributes for the moves to INIT, RTR and RTS.
var transitionMasks = map[uverbs.QPType][3]uverbs.QPMask{
	uverbs.UD: {initMask | uverbs.AttrQKey, 0, uverbs.AttrSendPSN},
	uverbs.UC: {initMask | uverbs.AttrAccess, pathMask, uverbs.AttrSendPSN},
	uverbs.RC: {initMask | uverbs.AttrAccess, pathMask | uverbs.AttrReadsIn | uverbs.AttrRNRTimer,
		uverbs.AttrSendPSN | uverbs.AttrReadsOut | uverbs.AttrTimeout | uverbs.AttrRetries | uverbs.AttrRNRRetries},
}

func connect(qp, peer *uverbs.QP, attr uverbs.QPAttr) error {
	attr.DestQPN = peer.Number()
	for i, mask := range transitionMasks[qp.Type()] {
		attr.State = uverbs.StateInit + uverbs.QPState(i)
		if err := qp.Modify(attr, uverbs.AttrState|mask); err != nil {
			return err
		}
	}
	return nil
}

// next takes one completion, which must be of request id and have one of the
// statuses. It polls, so that a fault in events fails only the steps for events.
func (p *pair) next(cq *uverbs.CQ, id uint64, statuses ...uverbs.Status) (uverbs.Completion, error) {
	var got [1]uverbs.Completion
	_, err := cq.Wait(p.ctx, uverbs.WaitPoll, got[:])
	if err != nil {
		return got[0], fmt.Errorf("no completion: %w", err)
	}
	if !slices.Contains(statuses, got[0].Status) {
		return got[0], fmt.Errorf("the completion's status is %q, not %q", got[0].Status, statuses[0])
	}
	return got[0], same("the completion's ID", got[0].ID, id)
}

var completedOps = map[uverbs.Op]uverbs.CompletionOp{
	uverbs.OpSend: uverbs.CompletedSend, uverbs.OpSendImm: uverbs.CompletedSend, uverbs.OpSendInvalidate: uverbs.CompletedSend,
	uverbs.OpWrite: uverbs.CompletedWrite, uverbs.OpWriteImm: uverbs.CompletedWrite, uverbs.OpRead: uverbs.CompletedRead,
	uverbs.OpCompareSwap: uverbs.CompletedCompareSwap, uverbs.OpFetchAdd: uverbs.CompletedFetchAdd,
	uverbs.OpBindMW: uverbs.CompletedBindMW, uverbs.OpLocalInvalidate: uverbs.CompletedLocalInvalidate,
}

// execute posts the requests with one doorbell. Only the last is signalled, and
// it must succeed.
func (p *pair) execute(e *end, requests ...uverbs.SendRequest) error {
	last := &requests[len(requests)-1]
	last.Flags |= uverbs.SendSignaled
	if err := e.qp.PostSend(requests...); err != nil {
		return err
	}
	c, err := p.next(e.sendCQ, last.ID, uverbs.StatusSuccess)
	if err != nil {
		return fmt.Errorf("%v: %w", last.Op, err)
	}
	return errors.Join(same("the completion's operation", c.Op, completedOps[last.Op]), same("its QP", c.QPN, e.qp.Number()))
}

// checkIdle fails on a completion that no request accounts for, or a write outside the buffers.
func (e *end) checkIdle() error {
	for _, cq := range []*uverbs.CQ{e.sendCQ, e.recvCQ} {
		var extra [1]uverbs.Completion
		n, err := cq.Poll(extra[:])
		if err != nil {
			return err
		}
		if n > 0 {
			return fmt.Errorf("an extra completion, with ID %d and status %q", extra[0].ID, extra[0].Status)
		}
	}
	return e.checkZero()
}

func same[T comparable](what string, got, want T) error {
	if got != want {
		return fmt.Errorf("%s is %#v, not %#v", what, got, want)
	}
	return nil
}
