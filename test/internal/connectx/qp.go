package connectx

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

type qpType uint8

const (
	typeRC qpType = 2
	typeUC qpType = 3
	typeUD qpType = 4
)

type qpState uint8

const (
	stateReset qpState = iota
	stateInit
	stateRTR
	stateRTS
	stateSQD
	stateSQE
	stateError
)

const (
	recvWord, sendWord = 0, 1 // of a QP's record
	noUserIndex        = 0xffffff
)

type qp struct {
	object
	number, userIndex uint32
	kind              qpType
	pd                *pd
	sendCQ, recvCQ    *cq
	srq               *srq
	ring              *umem // the receive queue, then the send queue
	record            *record
	uar               *uar
	signalAll         uint8 // only for QUERY_QP: the device goes by each WQE's flag
	signatures        bool
	scatterToCQE      bool
	noLoopback        bool
	groups            []membership

	state qpState
	// kernelState is what mlx5_ib last set or queried. It does not learn of errors by itself.
	kernelState qpState
	attr        modifyRequest // the values that were set, with the PSNs advanced
	port        *port
	path        path
	established bool

	sq        sendQueue
	rq        recvQueue
	scheduled bool

	waiting        bool // for retryAt
	retryAt        time.Time
	retryIndex     int
	retriesForEver bool
}

type (
	qpCaps struct{ SendWRs, RecvWRs, SendSGEs, RecvSGEs, Inline uint32 }
	// qpRequest is what the plain and the extended command have in common.
	qpRequest struct {
		UserHandle              uint64
		PD, SendCQ, RecvCQ, SRQ uint32
		Caps                    qpCaps
		SignalAll               uint8
		Type                    qpType
		HasSRQ, _               uint8
	}
	qpResponse struct {
		Handle, QPN uint32
		Caps        qpCaps
		_           uint32
	}
	// qpDriverRequest is struct mlx5_ib_create_qp.
	qpDriverRequest struct {
		Ring, Record                                               uint64
		SendBlocks, RecvEntries, RecvShift, Flags, Index, Register uint32
		_                                                          uint64
		_                                                          uint32
		_                                                          uint16
	}
)

// The flags of struct mlx5_ib_create_qp.
const (
	qpSignature     = 1 << 0
	qpScatter       = 1 << 1
	qpRegisterIndex = 1 << 3
	qpAllowScatter  = 1 << 8
	qpUARPage       = 1 << 10
)

func createQPPlain(c *call, req *struct {
	_    uint64
	Base qpRequest
}, resp *qpResponse) error {
	c.request = &req.Base
	return createQP(c, &req.Base, resp)
}

func createQPExtended(c *call, req *struct {
	Base                  qpRequest
	CompMask, Flags, _, _ uint32
}, resp *struct {
	Base      qpResponse
	_, Length uint32
}) error {
	if req.CompMask != 0 {
		return unix.EINVAL
	}
	c.request, c.response, c.qpFlags, resp.Length = &req.Base, &resp.Base, req.Flags, c.responseLength
	return createQP(c, &req.Base, &resp.Base)
}

// createQP follows mlx5_ib_create_qp, create_user_qp and _create_user_qp.
func createQP(c *call, req *qpRequest, resp *qpResponse) (err error) {
	const blockMulticastLoopback = 1 << 1
	if req.Type < typeRC || req.Type > typeUD || c.qpFlags&^blockMulticastLoopback != 0 {
		return unix.EOPNOTSUPP
	}
	q := &qp{kind: req.Type, signalAll: req.SignalAll, noLoopback: c.qpFlags != 0}
	q.userHandle = req.UserHandle
	parents, err := q.findParents(c, req)
	if err != nil {
		return err
	}
	if req.Caps.RecvWRs > maxQueueEntries {
		return unix.EINVAL
	}
	var driver qpDriverRequest
	err = q.acceptDriverData(c, req, &driver)
	if err != nil {
		return err
	}
	register, err := q.chooseUAR(c, &driver)
	if err != nil {
		return err
	}
	if size := q.rq.bytes() + uint64(q.sq.blocks)*blockSize; size > 0 {
		q.ring, err = c.pin(driver.Ring, size, false)
		if err != nil {
			return err
		}
	}
	q.record, err = c.pinRecord(driver.Record, 8)
	if err != nil {
		q.ring.unpin()
		return err
	}
	x, d := c.ctx, c.dev
	answer := [10]uint32{1 << 31} // MLX5_IB_INVALID_BFREG
	if register >= 0 {
		x.users[register]++
		answer[0] = uint32(register/registersPerUAR*4 + register%registersPerUAR) // adjust_bfregn
	}
	q.number = nextNumber(&d.lastQPN, d.qps)
	q.ctx = x
	q.free = func() {
		for len(q.groups) > 0 {
			q.leave(0)
		}
		q.reset()
		delete(d.qps, q.number)
		delete(q.uar.qps, q)
		if register >= 0 {
			x.users[register]--
		}
		q.ring.unpin()
		q.record.unpin()
	}
	err = c.driverResponse(answer)
	if err != nil {
		q.free()
		return err
	}
	d.qps[q.number], q.uar.qps[q] = q, true
	*resp = qpResponse{Handle: c.add(&q.object, kindQP, q, parents...), QPN: q.number, Caps: req.Caps}
	if q.rq.entries == 0 {
		resp.Caps.RecvWRs, resp.Caps.RecvSGEs = 0, 0
	}
	return nil
}

func (q *qp) findParents(c *call, req *qpRequest) (parents []*object, err error) {
	if req.HasSRQ != 0 {
		q.srq, err = lookup[srq](c, kindSRQ, req.SRQ)
		if err != nil {
			return nil, err
		}
		parents = append(parents, &q.srq.object)
	}
	q.recvCQ, err = lookup[cq](c, kindCQ, req.RecvCQ)
	if err != nil {
		return nil, err
	}
	q.sendCQ, err = lookup[cq](c, kindCQ, req.SendCQ)
	if err != nil {
		return nil, err
	}
	q.pd, err = lookup[pd](c, kindPD, req.PD)
	if err != nil {
		return nil, err
	}
	return append(parents, &q.recvCQ.object, &q.sendCQ.object, &q.pd.object), nil
}

func (q *qp) acceptDriverData(c *call, req *qpRequest, driver *qpDriverRequest) error {
	clean := c.driverRequest(driver)
	known := uint32(qpSignature | qpScatter | qpRegisterIndex | qpAllowScatter)
	if c.m.config.dynamicUARs() {
		known |= qpUARPage
	}
	hasRQ := q.srq == nil && req.Caps.RecvWRs > 0 // qp_has_rq
	switch {
	case len(c.driverIn) < 48 || !clean:
		return c.refuse(unix.EINVAL, "%d bytes of driver data, or reserved fields are set", len(c.driverIn))
	case driver.Flags&^known != 0:
		return c.refuse(unix.EINVAL, "unknown flags %#x", driver.Flags)
	case c.ctx.cqeVersion == 0 && driver.Index != noUserIndex, c.ctx.cqeVersion == 1 && driver.Index >= noUserIndex:
		return c.refuse(unix.EINVAL, "user index %#x with CQE version %d", driver.Index, c.ctx.cqeVersion)
	case !hasRQ && (driver.RecvEntries != 0 || driver.RecvShift != 0):
		return c.refuse(unix.EINVAL, "a receive ring is described, and the QP has none")
	case hasRQ && (driver.RecvEntries == 0 || !powerOfTwo(driver.RecvEntries) || driver.RecvEntries > maxQueueEntries):
		return c.refuse(unix.EINVAL, "a receive ring of %d entries", driver.RecvEntries)
	case hasRQ && (driver.RecvShift < 4 || int(driver.RecvShift) > log2(maxRecvWQEBytes) || driver.RecvEntries<<driver.RecvShift < blockSize):
		return c.refuse(unix.EINVAL, "%d receive WQEs of 2^%d bytes", driver.RecvEntries, driver.RecvShift)
	case !powerOfTwo(driver.SendBlocks) || driver.SendBlocks > maxQueueEntries:
		return c.refuse(unix.EINVAL, "a send ring of %d blocks", driver.SendBlocks)
	case driver.Ring%64 != 0:
		return c.refuse(unix.EINVAL, "the ring at %#x is not aligned to 64 bytes", driver.Ring)
	}
	q.userIndex, q.signatures = driver.Index, driver.Flags&qpSignature != 0
	q.scatterToCQE = driver.Flags&qpScatter != 0 && q.kind != typeUD
	q.sq.blocks, q.rq.entries, q.rq.stride = driver.SendBlocks, driver.RecvEntries, 1<<driver.RecvShift
	return nil
}

// chooseUAR returns the static register that the kernel picked, or -1.
func (q *qp) chooseUAR(c *call, driver *qpDriverRequest) (register int, err error) {
	x := c.ctx
	register = -1
	switch driver.Flags & (qpUARPage | qpRegisterIndex) {
	case qpUARPage:
		q.uar = x.uars[driver.Register]
	case qpRegisterIndex:
		q.uar = x.allocated[uint64(driver.Register/registersPerUAR)]
	case 0:
		if x.static != nil {
			register = x.chooseRegister()
			q.uar = x.static[register/registersPerUAR]
		}
	}
	if q.uar == nil {
		return 0, c.refuse(unix.EINVAL, "flags %#x and index %#x name no UAR of this context", driver.Flags, driver.Register)
	}
	return register, nil
}

func (q *qp) violation(format string, args ...any) {
	q.ctx.violation("QP %#x: %s", q.number, fmt.Sprintf(format, args...))
}

// sends reports whether the device reads the send queue, to carry it out or to flush it.
func (q *qp) sends() bool { return q.state >= stateRTS }

func (q *qp) receives() bool { return q.state >= stateRTR && q.state != stateError && !q.ctx.closed() }

func (q *qp) reset() {
	q.cancelRetry()
	q.uar.forget(q)
	delete(q.ctx.m.failed, q)
	q.state, q.attr, q.path, q.established = stateReset, modifyRequest{}, path{}, false
	q.sq, q.rq = sendQueue{blocks: q.sq.blocks}, recvQueue{entries: q.rq.entries, stride: q.rq.stride}
}

// fail moves the QP to the error state. Its next turn flushes the queues.
func (q *qp) fail() {
	if q.state == stateError {
		return
	}
	q.state = stateError
	q.cancelRetry()
	if q.rq.entries > 0 {
		q.ctx.m.failed[q] = true
	}
	if q.uar.qpsRung {
		q.fetchSends(nil)
	}
	q.schedule()
	if q.srq != nil {
		q.raise(eventLastWQEReached)
	}
}

// complete writes a CQE. A QP whose CQ has overrun cannot go on.
func (q *qp) complete(to *cq, e *cqe) {
	e.qpn, e.userIndex = q.number, q.userIndex
	if q.ctx.cqeVersion == 0 {
		// The field is then the SRQ's number, and a library takes any but zero for one.
		e.userIndex = 0
		if q.srq != nil && e.opcode != cqeRequest && e.opcode != cqeRequestError {
			e.userIndex = q.srq.number
		}
	}
	if !to.push(e) && q.state != stateError {
		q.raise(eventQPFatal)
		q.fail()
	}
}
