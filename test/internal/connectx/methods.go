package connectx

import (
	"math"

	"golang.org/x/sys/unix"
)

// The object ids of ib_user_ioctl_cmds.h and mlx5_user_ioctl_cmds.h.
const (
	objectDevice  = 0
	objectPD      = 1
	objectChannel = 2
	objectCQ      = 3
	objectQP      = 4
	objectSRQ     = 5
	objectAH      = 6
	objectMR      = 7
	objectMW      = 8
	objectAsync   = 16
	objectUAR     = 0x1008
)

// A method is a native ioctl method. Most turn their attributes into the
// request of the write command that does the same.
type method struct {
	name       CommandName
	driverData bool
	attrs      specs
	run        func(*bundle) error // nil for INVOKE_WRITE
}

type specs map[uint16]attrSpec

var methods = map[[2]uint16]method{
	{objectDevice, 0}: {"", true, specs{0: anyInput, 1: anyOutput, 2: constant}, nil},
	{objectDevice, 1}: {"INFO_HANDLES", false, specs{0: constant, 1: output(4).optional(), 2: output(4).orMore().optional()}, infoHandles},
	{objectDevice, 2}: {"QUERY_PORT", false, specs{0: constant, 1: output(44).orMore()}, queryPortMethod},
	{objectDevice, 3}: {"GET_CONTEXT", true, specs{0: output(4).optional(), 1: output(8).optional()}, getContextMethod},
	{objectDevice, 5}: {"QUERY_GID_TABLE", false, specs{0: constant, 1: flagsAttr, 2: output(0).orMore(), 3: output(8)}, queryGIDTable},
	{objectDevice, 6}: {"QUERY_GID_ENTRY", false, specs{0: constant, 1: constant, 2: {attrIn, 4, 8, true}, 3: output(32).orMore()}, queryGIDEntry},
	{objectAsync, 0}:  {"ASYNC_EVENT_ALLOC", false, specs{0: objectAttr}, allocAsyncMethod},
	{objectPD, 0}:     {"DEALLOC_PD", false, specs{0: objectAttr}, destroyMethod(kindPD, 0)},
	{objectAH, 0}:     {"DESTROY_AH", false, specs{0: objectAttr}, destroyMethod(kindAH, 0)},
	{objectMR, 1}:     {"DEREG_MR", false, specs{0: objectAttr}, destroyMethod(kindMR, 0)},
	{objectMW, 0}:     {"DEALLOC_MW", false, specs{0: objectAttr}, destroyMethod(kindMW, 0)},

	{objectMR, 4}: {"REG_DMABUF_MR", false, specs{
		0: objectAttr, 1: objectAttr, 2: input(8), 3: input(8), 4: input(8), 5: input(4), 6: flagsAttr, 7: output(4), 8: output(4),
	}, registerDMABufMethod},
	{objectCQ, 0}: {"CREATE_CQ", true, specs{
		0: objectAttr, 1: input(4), 2: input(8), 3: objectAttr.optional(), 4: input(4), 5: flagsAttr, 6: output(4),
		7: objectAttr.optional(), 0x1002: input(4).optional(),
	}, createCQMethod},
	{objectCQ, 1}: {"DESTROY_CQ", false, specs{0: objectAttr, 1: output(8)}, destroyQueueMethod(destroyCQ)},
	{objectQP, 0}: {"CREATE_QP", true, specs{
		0: objectAttr, 2: objectAttr, 3: objectAttr.optional(), 4: objectAttr, 5: objectAttr, 7: input(8), 8: input(20), 9: constant,
		10: flagsAttr, 12: objectAttr.optional(), 13: output(20), 14: output(4),
	}, createQPMethod},
	{objectQP, 1}: {"DESTROY_QP", false, specs{0: objectAttr, 1: output(4)}, destroyQueueMethod(queueDestroyer(kindQP))},
	{objectSRQ, 0}: {"CREATE_SRQ", true, specs{
		0: objectAttr, 1: objectAttr, 4: input(8), 5: input(4), 6: input(4), 7: input(4), 9: constant,
		10: objectAttr.optional(), 11: output(4), 12: output(4), 13: output(4).optional(),
	}, createSRQMethod},
	{objectSRQ, 1}: {"DESTROY_SRQ", false, specs{0: objectAttr, 1: output(4)}, destroyQueueMethod(queueDestroyer(kindSRQ))},

	{objectUAR, 0x1000}: {"ALLOC_UAR", false, specs{0x1000: objectAttr, 0x1001: constant, 0x1002: output(8), 0x1003: output(4), 0x1004: output(4)}, allocUARMethod},
	{objectUAR, 0x1001}: {"DESTROY_UAR", false, specs{0x1000: objectAttr}, destroyMethod(kindUAR, 0x1000)},
}

func destroyMethod(kind Kind, id uint16) func(*bundle) error {
	return func(b *bundle) error {
		_, err := handle(b.call, destroyer(kind), &handleOnly{b.value32(id)})
		return err
	}
}

func destroyQueueMethod[Response any](handler func(*call, *handleRequest, *Response) error) func(*bundle) error {
	return func(b *bundle) error {
		resp, err := handle(b.call, handler, &handleRequest{Handle: b.value32(0)})
		if err == nil {
			b.put(1, resp)
		}
		return err
	}
}

func getContextMethod(b *bundle) error {
	const optionalMRAccess = 1
	b.put(0, uint32(completionQueues))
	b.put(1, uint64(optionalMRAccess))
	_, err := handle(b.call, getContext, &responseOnly{})
	return err
}

func allocAsyncMethod(b *bundle) error {
	resp, err := handle(b.call, eventFileMaker(kindAsync), &responseOnly{})
	if err == nil {
		b.putHandle(0, resp.FD)
	}
	return err
}

func queryPortMethod(b *bundle) error {
	if b.value(0) > 0xff {
		return unix.EINVAL
	}
	resp, err := handle(b.call, queryPort, &queryPortRequest{Port: uint8(b.value(0))})
	if err == nil {
		b.putStruct(1, resp)
	}
	return err
}

func infoHandles(b *bundle) error {
	kind, known := map[uint64]Kind{
		objectPD: kindPD, objectCQ: kindCQ, objectQP: kindQP, objectSRQ: kindSRQ, objectAH: kindAH, objectMR: kindMR,
		objectMW: kindMW, objectUAR: kindUAR,
	}[b.value(0)]
	room := b.buffer(2).length
	if room == 0 || room%4 != 0 {
		return unix.EINVAL
	}
	if !known && b.value(0) > objectAsync {
		return unix.ENOENT
	}
	handles := []uint32{}
	for _, o := range b.ctx.objects {
		if o != nil && o.kind == kind {
			handles = append(handles, o.handle)
		}
	}
	if uint64(len(handles)) > room/4 {
		return unix.ENOSPC
	}
	b.put(2, handles)
	b.put(1, uint32(len(handles)))
	return nil
}

// chooseAsyncFile follows ib_uverbs_get_async_event, which takes the default
// file if the attribute is absent.
func (b *bundle) chooseAsyncFile(id uint16) (err error) {
	if b.has(id) {
		b.asyncFile, err = b.eventFile(kindAsync, int32(b.value(id)))
	}
	return err
}

func registerDMABufMethod(b *bundle) error {
	if b.value(6) > math.MaxUint32 {
		return unix.EINVAL
	}
	resp, err := handle(b.call, registerDMABuf, &dmaBufRequest{
		PD: b.value32(1), Offset: b.value(2), Length: b.value(3), IOVA: b.value(4), FD: int32(b.value(5)), Access: access(b.value(6)),
	})
	if err == nil {
		b.putHandle(0, resp.Handle)
		b.put(7, resp.LKey)
		b.put(8, resp.RKey)
	}
	return err
}

func createCQMethod(b *bundle) error {
	req := &cqRequest{UserHandle: b.value(2), Entries: b.value32(1), Vector: b.value32(4), Channel: -1, Flags: b.value32(5)}
	if b.has(3) {
		req.Channel = int32(b.value(3))
	}
	if b.has(0x1002) {
		b.cqUAR = new(b.value32(0x1002))
	}
	if req.Flags&^cqKnownFlags != 0 {
		return unix.EINVAL
	}
	err := b.chooseAsyncFile(7)
	if err != nil {
		return err
	}
	resp, err := handle(b.call, createCQ, req)
	if err == nil {
		b.putHandle(0, resp.Handle)
		b.put(6, resp.Entries)
	}
	return err
}

func createQPMethod(b *bundle) error {
	const flagSignalAll = 1 << 12
	req := &qpRequest{UserHandle: b.value(7), PD: b.value32(2), SRQ: b.value32(3), SendCQ: b.value32(4), RecvCQ: b.value32(5), Type: qpType(b.value(9))}
	decode(b.bytes(8), &req.Caps)
	if b.has(3) {
		req.HasSRQ = 1
	}
	if b.value32(10)&flagSignalAll != 0 {
		req.SignalAll = 1
	}
	b.qpFlags = b.value32(10) &^ flagSignalAll
	err := b.chooseAsyncFile(12)
	if err != nil {
		return err
	}
	resp, err := handle(b.call, createQP, req)
	if err == nil {
		b.putHandle(0, resp.Handle)
		b.put(13, resp.Caps)
		b.put(14, resp.QPN)
	}
	return err
}

func createSRQMethod(b *bundle) error {
	if b.value(9) != 0 {
		return unix.EOPNOTSUPP // XRC and tag matching
	}
	err := b.chooseAsyncFile(10)
	if err != nil {
		return err
	}
	resp, err := handle(b.call, createSRQ, &srqRequest{UserHandle: b.value(4), PD: b.value32(1), MaxWR: b.value32(5), MaxSGE: b.value32(6), Limit: b.value32(7)})
	if err == nil {
		b.putHandle(0, resp.Handle)
		b.put(11, resp.MaxWR)
		b.put(12, resp.MaxSGE)
	}
	return err
}

func allocUARMethod(b *bundle) error {
	resp, err := handle(b.call, allocUAR, &uarRequest{b.value(0x1001)})
	if err == nil {
		b.putHandle(0x1000, resp.Handle)
		b.put(0x1002, resp.Offset)
		b.put(0x1003, uint32(pageSize))
		b.put(0x1004, resp.Page)
	}
	return err
}
