package abi

// AllocPD makes a protection domain.
func (c *Conn) AllocPD(d DriverData) (pd Handle, err error) {
	err = c.send(cmdAllocPD, Bytes(&bareRequest{}), Bytes(&pd), d)
	return pd, err
}

// RegMR registers buf at the address iova. The caller keeps it pinned.
func (c *Conn) RegMR(pd Handle, buf []byte, iova uint64, access uint32) (info MRInfo, err error) {
	req := regMRReq{Start: Address(buf), Length: uint64(len(buf)), IOVA: iova, PD: pd, Access: access}
	err = c.send(cmdRegMR, Bytes(&req), Bytes(&info), DriverData{})
	return info, err
}

// RegDMABuf registers a part of a dma-buf at the address iova, always by ioctl.
func (c *Conn) RegDMABuf(pd Handle, fd int, offset, length, iova uint64, access uint32) (info MRInfo, err error) {
	info.Handle, err = c.create(ObjectMR, methodMRRegDMABuf, attrDMABufHandle, func(cmd *command) {
		cmd.out(attrDMABufLKey, Bytes(&info.LKey))
		cmd.out(attrDMABufRKey, Bytes(&info.RKey))
		cmd.object(attrDMABufPD, pd)
		cmd.uint64(attrDMABufOffset, offset)
		cmd.uint64(attrDMABufLength, length)
		cmd.uint64(attrDMABufIOVA, iova)
		cmd.uint32(attrDMABufFD, uint32(fd))
		cmd.uint32(attrDMABufAccess, access)
	})
	return info, err
}

// ReregFlags is enum ib_mr_rereg_flags.
type ReregFlags uint32

// What ReregMR changes.
const (
	ReregMemory ReregFlags = 1 << iota
	ReregPD
	ReregAccess
)

// ReregMR changes what flags selects. It puts new memory at its own address.
func (c *Conn) ReregMR(mr Handle, flags ReregFlags, pd Handle, buf []byte, access uint32) (keys MRKeys, err error) {
	req := reregMRReq{MR: mr, Flags: flags}
	if flags&ReregMemory != 0 {
		req.Start, req.Length, req.IOVA = Address(buf), uint64(len(buf)), Address(buf)
	}
	if flags&ReregPD != 0 {
		req.PD = pd
	}
	if flags&ReregAccess != 0 {
		req.Access = access
	}
	err = c.send(cmdReregMR, Bytes(&req), Bytes(&keys), DriverData{})
	return keys, err
}

// AllocMW makes a memory window of type 1 or 2.
func (c *Conn) AllocMW(pd Handle, kind uint8) (info MWInfo, err error) {
	err = c.send(cmdAllocMW, Bytes(&allocMWReq{PD: pd, Type: kind}), Bytes(&info), DriverData{})
	return info, err
}

// CreateAH makes an address handle. It may wait for a neighbour to answer.
func (c *Conn) CreateAH(pd Handle, attr AHAttr, d DriverData) (ah Handle, err error) {
	err = c.send(cmdCreateAH, Bytes(&createAHReq{PD: pd, Attr: attr}), Bytes(&ah), d)
	return ah, err
}

// CQInit describes a new CQ. Its events carry UserHandle.
type CQInit struct {
	UserHandle uint64
	Size       uint32
	Channel    int
	Vector     uint32
}

// CreateCQ makes a completion queue.
func (c *Conn) CreateCQ(init CQInit, d DriverData) (info CQInfo, err error) {
	if !c.useWrite {
		info.Handle, err = c.create(ObjectCQ, methodCQCreate, attrCQHandle, func(cmd *command) {
			cmd.uint32(attrCQSize, init.Size)
			cmd.uint64(attrCQUserHandle, init.UserHandle)
			cmd.object(attrCQChannel, Handle(init.Channel))
			cmd.uint32(attrCQVector, init.Vector)
			cmd.out(attrCQRespSize, Bytes(&info.Size))
			cmd.driverData(d)
		})
		if !noMethod(err) {
			return info, err
		}
	}
	req := createCQReq{UserHandle: init.UserHandle, Size: init.Size, Vector: init.Vector, Channel: int32(init.Channel)}
	err = c.send(cmdCreateCQ, Bytes(&req), Bytes(&info), d)
	return info, err
}

// ResizeCQ resizes a completion queue and returns its new size.
func (c *Conn) ResizeCQ(cq Handle, size uint32, d DriverData) (uint32, error) {
	var resp resizeCQResp
	err := c.send(cmdResizeCQ, Bytes(&handleRequest{Handle: cq, Argument: size}), Bytes(&resp), d)
	return resp.Size, err
}

// QPInit describes a new QP. Its events carry UserHandle.
type QPInit struct {
	UserHandle              uint64
	PD, SendCQ, RecvCQ, SRQ Handle
	Cap                     QPCap
	Type                    uint8
	HasSRQ, SignalAll       bool
}

// CreateQP makes a queue pair.
func (c *Conn) CreateQP(init QPInit, d DriverData) (info QPInfo, err error) {
	if !c.useWrite {
		info.Handle, err = c.create(ObjectQP, methodQPCreate, attrQPHandle, func(cmd *command) {
			cmd.object(attrQPPD, init.PD)
			cmd.object(attrQPSendCQ, init.SendCQ)
			cmd.object(attrQPRecvCQ, init.RecvCQ)
			if init.HasSRQ {
				cmd.object(attrQPSRQ, init.SRQ)
			}
			if init.SignalAll {
				cmd.uint32(attrQPFlags, qpCreateSigAll)
			}
			cmd.uint64(attrQPUserHandle, init.UserHandle)
			cmd.in(attrQPCap, Bytes(&init.Cap))
			cmd.uint64(attrQPType, uint64(init.Type))
			cmd.out(attrQPRespCap, Bytes(&info.Cap))
			cmd.out(attrQPRespNum, Bytes(&info.QPN))
			cmd.driverData(d)
		})
		if !noMethod(err) {
			return info, err
		}
	}
	req := createQPReq{
		UserHandle: init.UserHandle, PD: init.PD, SendCQ: init.SendCQ, RecvCQ: init.RecvCQ,
		SRQ: init.SRQ, Cap: init.Cap, Type: init.Type,
	}
	if init.HasSRQ {
		req.IsSRQ = 1
	}
	if init.SignalAll {
		req.SigAll = 1
	}
	err = c.send(cmdCreateQP, Bytes(&req), Bytes(&info), d)
	return info, err
}

// The bits of QPChange.Mask and the states that providers test for.
const (
	MaskState = 1 << 0
	MaskQKey  = 1 << 6
	MaskPath  = 1 << 7

	StateReset = 0
	StateRTS   = 3
)

// ModifyQP changes a queue pair. Setting its path may wait for a neighbour.
// Brief says that this change will not.
func (c *Conn) ModifyQP(change *QPChange, brief bool) error {
	if brief {
		return c.sendBrief(cmdModifyQP, Bytes(change))
	}
	return c.send(cmdModifyQP, Bytes(change), nil, DriverData{})
}

// QueryQP returns the attributes of a queue pair that mask names.
func (c *Conn) QueryQP(qp Handle, mask uint32) (state QPState, err error) {
	err = c.send(cmdQueryQP, Bytes(&handleRequest{Handle: qp, Argument: mask}), Bytes(&state), DriverData{})
	return state, err
}

// AttachMulticast makes a UD queue pair a member of a group.
func (c *Conn) AttachMulticast(qp Handle, gid [16]byte, lid uint16) error {
	return c.send(cmdAttachMcast, Bytes(&mcastReq{GID: gid, QP: qp, LID: lid}), nil, DriverData{})
}

// DetachMulticast undoes AttachMulticast.
func (c *Conn) DetachMulticast(qp Handle, gid [16]byte, lid uint16) error {
	return c.send(cmdDetachMcast, Bytes(&mcastReq{GID: gid, QP: qp, LID: lid}), nil, DriverData{})
}

// SRQInit describes a new SRQ. Its events carry UserHandle.
type SRQInit struct {
	UserHandle    uint64
	PD            Handle
	MaxWR, MaxSGE uint32
}

// CreateSRQ makes a shared receive queue.
func (c *Conn) CreateSRQ(init SRQInit, d DriverData) (info SRQInfo, err error) {
	if !c.useWrite {
		info.Handle, err = c.create(ObjectSRQ, methodSRQCreate, attrSRQHandle, func(cmd *command) {
			cmd.object(attrSRQPD, init.PD)
			cmd.uint64(attrSRQUserHandle, init.UserHandle)
			cmd.uint32(attrSRQMaxWR, init.MaxWR)
			cmd.uint32(attrSRQMaxSGE, init.MaxSGE)
			cmd.uint32(attrSRQLimit, 0)
			cmd.uint64(attrSRQType, 0)
			cmd.out(attrSRQRespMaxWR, Bytes(&info.MaxWR))
			cmd.out(attrSRQRespMaxSGE, Bytes(&info.MaxSGE))
			cmd.driverData(d)
		})
		if !noMethod(err) {
			return info, err
		}
	}
	req := createSRQReq{UserHandle: init.UserHandle, PD: init.PD, MaxWR: init.MaxWR, MaxSGE: init.MaxSGE}
	err = c.send(cmdCreateSRQ, Bytes(&req), Bytes(&info), d)
	return info, err
}

// SetSRQLimit arms a shared receive queue's limit event.
func (c *Conn) SetSRQLimit(srq Handle, limit uint32, d DriverData) error {
	return c.send(cmdModifySRQ, Bytes(&modifySRQReq{SRQ: srq, Mask: srqMaskLimit, Limit: limit}), nil, d)
}

// QuerySRQ returns a shared receive queue's size and limit.
func (c *Conn) QuerySRQ(srq Handle) (state SRQState, err error) {
	err = c.send(cmdQuerySRQ, Bytes(&handleRequest{Handle: srq}), Bytes(&state), DriverData{})
	return state, err
}

// destroyers tells how each kind is destroyed. Those that raise events answer
// with counts of them, which nobody here needs.
var destroyers = map[Object]struct {
	method     method
	command    writeCommand
	answerSize int
}{
	ObjectPD:  {methodPDDestroy, cmdDeallocPD, 0},
	ObjectMR:  {methodMRDestroy, cmdDeregMR, 0},
	ObjectMW:  {methodMWDestroy, cmdDeallocMW, 0},
	ObjectAH:  {methodAHDestroy, cmdDestroyAH, 0},
	ObjectCQ:  {methodCQDestroy, cmdDestroyCQ, 8},
	ObjectQP:  {methodQPDestroy, cmdDestroyQP, 4},
	ObjectSRQ: {methodSRQDestroy, cmdDestroySRQ, 4},
}

// Destroy frees a kernel object.
func (c *Conn) Destroy(kind Object, h Handle) error {
	how := destroyers[kind]
	answer := make([]byte, how.answerSize)
	if !c.useWrite {
		err := c.ioctl(kind, how.method, func(cmd *command) {
			cmd.object(attrDestroyHandle, h)
			if len(answer) > 0 {
				cmd.out(attrDestroyResp, answer)
			}
		})
		if !noMethod(err) {
			return err
		}
	}
	if len(answer) == 0 {
		return c.send(how.command, Bytes(&h), nil, DriverData{})
	}
	return c.send(how.command, Bytes(&handleRequest{Handle: h}), answer, DriverData{})
}
