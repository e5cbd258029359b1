package abi

import "strconv"

// Handle names a kernel object within one context. The kernel reuses a freed
// handle at once.
type Handle uint32

// Object is a kind of kernel object (enum uverbs_default_objects).
type Object uint16

// The object kinds that this client creates.
const (
	ObjectDevice      Object = 0
	ObjectPD          Object = 1
	ObjectCompChannel Object = 2
	ObjectCQ          Object = 3
	ObjectQP          Object = 4
	ObjectSRQ         Object = 5
	ObjectAH          Object = 6
	ObjectMR          Object = 7
	ObjectMW          Object = 8
	ObjectAsyncEvent  Object = 16
)

var objectNames = map[Object]string{
	ObjectDevice: "device", ObjectPD: "PD", ObjectCompChannel: "completion channel",
	ObjectCQ: "CQ", ObjectQP: "QP", ObjectSRQ: "SRQ", ObjectAH: "AH", ObjectMR: "MR",
	ObjectMW: "MW", ObjectAsyncEvent: "async event file",
}

func (o Object) String() string { return objectNames[o] }

// DriverID is the kernel's number for a driver (enum rdma_driver_id).
type DriverID uint32

// The driver ids that the code refers to.
const (
	DriverUnknown DriverID = 0
	DriverMLX5    DriverID = 1
	DriverRXE     DriverID = 14
)

var driverNames = [...]string{
	"unknown", "mlx5", "mlx4", "cxgb3", "cxgb4", "mthca", "bnxt_re", "ocrdma", "nes", "irdma",
	"vmw_pvrdma", "qedr", "hns", "usnic", "rxe", "hfi1", "qib", "efa", "siw", "erdma", "mana", "ionic",
}

func (d DriverID) String() string {
	if int(d) < len(driverNames) {
		return driverNames[d]
	}
	return "driver " + strconv.Itoa(int(d))
}

// writeCommand is a command of the write() interface (enum ib_uverbs_write_cmds).
type writeCommand uint32

const (
	cmdGetContext        writeCommand = 0
	cmdQueryDevice       writeCommand = 1
	cmdQueryPort         writeCommand = 2
	cmdAllocPD           writeCommand = 3
	cmdDeallocPD         writeCommand = 4
	cmdCreateAH          writeCommand = 5
	cmdDestroyAH         writeCommand = 8
	cmdRegMR             writeCommand = 9
	cmdReregMR           writeCommand = 11
	cmdDeregMR           writeCommand = 13
	cmdAllocMW           writeCommand = 14
	cmdDeallocMW         writeCommand = 16
	cmdCreateCompChannel writeCommand = 17
	cmdCreateCQ          writeCommand = 18
	cmdResizeCQ          writeCommand = 19
	cmdDestroyCQ         writeCommand = 20
	cmdReqNotifyCQ       writeCommand = 23
	cmdCreateQP          writeCommand = 24
	cmdQueryQP           writeCommand = 25
	cmdModifyQP          writeCommand = 26
	cmdDestroyQP         writeCommand = 27
	cmdPostSend          writeCommand = 28
	cmdAttachMcast       writeCommand = 30
	cmdDetachMcast       writeCommand = 31
	cmdCreateSRQ         writeCommand = 32
	cmdModifySRQ         writeCommand = 33
	cmdQuerySRQ          writeCommand = 34
	cmdDestroySRQ        writeCommand = 35

	cmdExtended writeCommand = 1 << 31
)

// method is an ioctl method. Each object kind numbers its own.
type method uint16

const (
	methodInvokeWrite   method = 0
	methodInfoHandles   method = 1
	methodQueryPort     method = 2
	methodGetContext    method = 3
	methodQueryGIDTable method = 5
	methodQueryGIDEntry method = 6

	methodAsyncEventAlloc method = 0
	methodCQCreate        method = 0
	methodCQDestroy       method = 1
	methodQPCreate        method = 0
	methodQPDestroy       method = 1
	methodSRQCreate       method = 0
	methodSRQDestroy      method = 1
	methodPDDestroy       method = 0
	methodMRDestroy       method = 1
	methodMRRegDMABuf     method = 4
	methodMWDestroy       method = 0
	methodAHDestroy       method = 0
)

// attrID is an attribute of an ioctl method. Each method numbers its own.
type attrID uint16

const (
	attrDriverIn  attrID = 0x1000
	attrDriverOut attrID = 0x1001

	attrCoreIn   attrID = 0
	attrCoreOut  attrID = 1
	attrWriteCmd attrID = 2

	attrInfoObjectID     attrID = 0
	attrInfoTotalHandles attrID = 1
	attrInfoHandlesList  attrID = 2

	attrQueryPortNum  attrID = 0
	attrQueryPortResp attrID = 1

	attrContextVectors attrID = 0

	attrAsyncEventFD attrID = 0

	attrDMABufHandle attrID = 0
	attrDMABufPD     attrID = 1
	attrDMABufOffset attrID = 2
	attrDMABufLength attrID = 3
	attrDMABufIOVA   attrID = 4
	attrDMABufFD     attrID = 5
	attrDMABufAccess attrID = 6
	attrDMABufLKey   attrID = 7
	attrDMABufRKey   attrID = 8

	attrGIDTableEntrySize attrID = 0
	attrGIDTableEntries   attrID = 2
	attrGIDTableCount     attrID = 3

	attrGIDEntryPort  attrID = 0
	attrGIDEntryIndex attrID = 1
	attrGIDEntryFlags attrID = 2
	attrGIDEntryResp  attrID = 3

	attrCQHandle     attrID = 0
	attrCQSize       attrID = 1
	attrCQUserHandle attrID = 2
	attrCQChannel    attrID = 3
	attrCQVector     attrID = 4
	attrCQRespSize   attrID = 6

	attrQPHandle     attrID = 0
	attrQPPD         attrID = 2
	attrQPSRQ        attrID = 3
	attrQPSendCQ     attrID = 4
	attrQPRecvCQ     attrID = 5
	attrQPUserHandle attrID = 7
	attrQPCap        attrID = 8
	attrQPType       attrID = 9
	attrQPFlags      attrID = 10
	attrQPRespCap    attrID = 13
	attrQPRespNum    attrID = 14

	attrSRQHandle     attrID = 0
	attrSRQPD         attrID = 1
	attrSRQUserHandle attrID = 4
	attrSRQMaxWR      attrID = 5
	attrSRQMaxSGE     attrID = 6
	attrSRQLimit      attrID = 7
	attrSRQType       attrID = 9
	attrSRQRespMaxWR  attrID = 11
	attrSRQRespMaxSGE attrID = 12

	// Every destroy method numbers its attributes alike.
	attrDestroyHandle attrID = 0
	attrDestroyResp   attrID = 1
)

const (
	verbsIoctl     = 0xc0181b01 // RDMA_VERBS_IOCTL
	attrMandatory  = 1          // UVERBS_ATTR_F_MANDATORY
	qpCreateSigAll = 1 << 12    // IB_UVERBS_QP_CREATE_SQ_SIG_ALL
	srqMaskLimit   = 1 << 1     // IB_SRQ_LIMIT
	sendWRSize     = 56         // sizeof(struct ib_uverbs_send_wr)
)
