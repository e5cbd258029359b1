package mlx5

import (
	"errors"
	"fmt"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
)

type qp struct {
	send sendQueue // guarded by the lane of sends

	number       uint32
	datagram     bool
	sends, recvs *cq
	// plainRecvs is recvs if the QP is connected and has no SRQ, and else nil.
	plainRecvs *cq
	shared     *srq
	// roce follows the QP's port. Modify sets it without a lane lock.
	roce atomic.Bool

	recv recvQueue // guarded by the lane of recvs

	// These are seldom used, and keep the next QP off the cache lines of this one.
	ctx    *context
	handle abi.Handle
	memory queueMemory
}

// layOutQP returns a QP that has no number and no register yet.
func (c *context) layOutQP(init provider.QPInit, shape shape) (*qp, error) {
	memory, err := c.newQueueMemory(shape.recvBytes() + shape.sendBlocks*blockSize)
	if err != nil {
		return nil, err
	}
	q := &qp{ctx: c, datagram: init.Type == qpTypeUD, sends: init.Sends.(*cq), recvs: init.Recvs.(*cq), memory: memory}
	if init.HasSRQ {
		q.shared = init.Shared.(*srq)
	} else if !q.datagram {
		q.plainRecvs = q.recvs
	}
	ring, counters := memory.ring.pointer(), memory.counters()
	q.recv = recvQueue{
		ring: ring, record: &counters[0], stride: uintptr(shape.recvStride), ids: make([]uint64, shape.RecvWR),
	}
	s := &q.send
	s.ring, s.mask = unsafe.Add(ring, shape.recvBytes()), uintptr(shape.sendBlocks*blockSize-1)
	s.record, s.depth, s.slots = &counters[1], shape.SendWR, make([]sendSlot, powerOfTwo(uint64(shape.SendWR)))
	if init.SignalAll {
		s.always = provider.SendSignaled
	}
	return q, nil
}

func (c *context) NewQP(init provider.QPInit) (provider.QP, abi.QPInfo, error) {
	shape, err := c.limits.shapeOf(init.QPInit)
	if err != nil {
		return nil, abi.QPInfo{}, err
	}
	q, err := c.layOutQP(init, shape)
	if err != nil {
		return nil, abi.QPInfo{}, err
	}
	info, err := q.create(init.QPInit, shape)
	if err != nil {
		return nil, abi.QPInfo{}, err
	}
	return q, info, nil
}

// create makes the kernel's QP and finds its register. If it fails it frees the
// QP's memory.
func (q *qp) create(init abi.QPInit, shape shape) (abi.QPInfo, error) {
	c := q.ctx
	req := qpReq{
		BufAddr: q.memory.ring.address(), DBAddr: q.memory.record.address(),
		SQWQECount: uint32(shape.sendBlocks), RQWQECount: shape.RecvWR, UIdx: c.userIndex, ECEOptions: c.ece,
	}
	if shape.RecvWR > 0 {
		req.RQWQEShift = uint32(bits.TrailingZeros64(shape.recvStride))
	}
	if !c.uars.static {
		q.send.register = c.uars.get()
		req.Flags, req.BfregIndex = qpFlagUARPage, q.send.register.uar
	}
	var resp qpResp
	init.Cap.Inline = shape.Inline
	info, err := c.conn.CreateQP(init, abi.DriverData{In: abi.Bytes(&req), Out: abi.Bytes(&resp)})
	if err != nil {
		q.putRegister()
		c.free(q.memory)
		return info, explainPin(err, q.memory.ring)
	}
	q.handle, q.number, info.Cap = info.Handle, info.QPN&qpnMask, shape.QPCap
	if c.uars.static {
		q.send.register = c.uars.byIndex(resp.BfregIndex)
	}
	if q.send.register == nil {
		err = c.conn.Destroy(abi.ObjectQP, q.handle)
		if err == nil {
			c.free(q.memory)
		}
		return info, errors.Join(fmt.Errorf("the kernel chose doorbell register %d, which the context lacks", resp.BfregIndex), err)
	}
	return info, nil
}

func (q *qp) putRegister() {
	if !q.ctx.uars.static {
		q.ctx.uars.put(q.send.register)
	}
}

// Modify is never brief: each change waits for the firmware.
func (q *qp) Modify(change *abi.QPChange) error {
	var link link
	learnsLink := q.datagram && change.Mask&qpMaskPort != 0
	if learnsLink {
		var err error
		link, err = q.ctx.linkOf(change.Port)
		if err != nil {
			return err
		}
	}
	err := q.ctx.conn.ModifyQP(change, false)
	if err == nil && learnsLink {
		q.roce.Store(link.roce)
	}
	return err
}

func (q *qp) Attach() {
	q.sends.qps[q.number], q.recvs.qps[q.number] = q, q
}

func (q *qp) Reset() {
	q.sends.purge(q)
	q.recvs.purge(q)
	s := &q.send
	s.tail, s.signaled, s.blocks = s.head, s.head, 0
	q.recv.head, q.recv.tail = 0, 0
	publish(s.record, 0)
	publish(q.recv.record, 0)
}

func (q *qp) Detach() {
	q.sends.detach(q)
	q.recvs.detach(q)
}

func (q *qp) Release() {
	q.putRegister()
	q.ctx.free(q.memory)
	// Queues of no depth refuse every post.
	q.send, q.recv, q.memory = sendQueue{}, recvQueue{}, queueMemory{}
}
