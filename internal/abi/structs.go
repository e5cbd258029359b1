package abi

// The structures of <rdma/ib_user_verbs.h>, <rdma/ib_user_ioctl_verbs.h> and
// <rdma/rdma_user_ioctl_cmds.h>. A request that has an answer starts with the
// answer's address, which the sender fills in.

type ioctlHeader struct {
	Length   uint16
	Object   Object
	Method   method
	NumAttrs uint16
	_        uint64
	Driver   DriverID
	_        uint32
}

type ioctlAttr struct {
	ID    attrID
	Len   uint16
	Flags uint16
	_     uint16
	Data  uint64
}

type writeHeader struct {
	Command  writeCommand
	InWords  uint16
	OutWords uint16
}

// bareRequest is a request that holds nothing but the answer's address.
type bareRequest struct{ Response uint64 }

// handleRequest is a request that names one object and has an answer.
type handleRequest struct {
	Response uint64
	Handle   Handle
	Argument uint32
}

type getContextResp struct {
	AsyncFD     uint32
	CompVectors uint32
}

// DeviceAttr is struct ib_uverbs_query_device_resp.
type DeviceAttr struct {
	FWVer                 uint64
	NodeGUID              [8]byte
	SysImageGUID          [8]byte
	MaxMRSize             uint64
	PageSizeCap           uint64
	VendorID              uint32
	VendorPartID          uint32
	HWVer                 uint32
	MaxQP                 uint32
	MaxQPWR               uint32
	CapFlags              uint32
	MaxSGE                uint32
	MaxSGERd              uint32
	MaxCQ                 uint32
	MaxCQE                uint32
	MaxMR                 uint32
	MaxPD                 uint32
	MaxQPRdAtom           uint32
	MaxEERdAtom           uint32
	MaxResRdAtom          uint32
	MaxQPInitRdAtom       uint32
	MaxEEInitRdAtom       uint32
	AtomicCap             uint32
	MaxEE                 uint32
	MaxRDD                uint32
	MaxMW                 uint32
	MaxRawIPv6QP          uint32
	MaxRawEthyQP          uint32
	MaxMcastGrp           uint32
	MaxMcastQPAttach      uint32
	MaxTotalMcastQPAttach uint32
	MaxAH                 uint32
	MaxFMR                uint32
	MaxMapPerFMR          uint32
	MaxSRQ                uint32
	MaxSRQWR              uint32
	MaxSRQSGE             uint32
	MaxPKeys              uint16
	LocalCAAckDelay       uint8
	PhysPortCnt           uint8
	_                     [4]byte
}

// deviceAttrEx is the start of struct ib_uverbs_ex_query_device_resp.
type deviceAttrEx struct {
	Base           DeviceAttr
	CompMask       uint32
	ResponseLength uint32
	ODPCaps        uint64
	_              [4]uint32
}

type queryPortReq struct {
	Response uint64
	Port     uint8
	_        [7]byte
}

// PortAttr is struct ib_uverbs_query_port_resp.
type PortAttr struct {
	CapFlags      uint32
	MaxMsgSize    uint32
	BadPKeyCntr   uint32
	QKeyViolCntr  uint32
	GIDTableLen   uint32
	PKeyTableLen  uint16
	LID           uint16
	SMLID         uint16
	State         uint8
	MaxMTU        uint8
	ActiveMTU     uint8
	LMC           uint8
	MaxVLNum      uint8
	SMSL          uint8
	SubnetTimeout uint8
	InitTypeReply uint8
	ActiveWidth   uint8
	ActiveSpeed   uint8
	PhysState     uint8
	LinkLayer     uint8
	Flags         uint8
	_             uint8
}

type portAttrEx struct {
	Legacy    PortAttr
	CapFlags2 uint16
	_         [6]byte // newer kernels put active_speed_ex in the last four
}

// GIDEntry is struct ib_uverbs_gid_entry.
type GIDEntry struct {
	GID     [16]byte
	Index   uint32
	Port    uint32
	Type    uint32
	Ifindex uint32
}

type regMRReq struct {
	Response uint64
	Start    uint64
	Length   uint64
	IOVA     uint64
	PD       Handle
	Access   uint32
}

type reregMRReq struct {
	Response uint64
	MR       Handle
	Flags    ReregFlags
	Start    uint64
	Length   uint64
	IOVA     uint64
	PD       Handle
	Access   uint32
}

// MRKeys is struct ib_uverbs_rereg_mr_resp.
type MRKeys struct{ LKey, RKey uint32 }

// MRInfo is struct ib_uverbs_reg_mr_resp.
type MRInfo struct {
	Handle Handle
	LKey   uint32
	RKey   uint32
}

type allocMWReq struct {
	Response uint64
	PD       Handle
	Type     uint8
	_        [3]byte
}

// MWInfo is struct ib_uverbs_alloc_mw_resp.
type MWInfo struct {
	Handle Handle
	RKey   uint32
}

type createCQReq struct {
	Response   uint64
	UserHandle uint64
	Size       uint32
	Vector     uint32
	Channel    int32
	_          uint32
}

// CQInfo is struct ib_uverbs_create_cq_resp.
type CQInfo struct {
	Handle Handle
	Size   uint32
}

type resizeCQResp struct {
	Size uint32
	_    uint32
}

type reqNotifyCQReq struct {
	CQ            Handle
	SolicitedOnly uint32
}

// WC is struct ib_uverbs_wc.
type WC struct {
	ID           uint64
	Status       uint32
	Opcode       uint32
	VendorErr    uint32
	ByteLen      uint32
	Ex           [4]byte // big-endian immediate data, or a host-order key
	QPN          uint32
	SrcQPN       uint32
	Flags        uint32
	PKeyIndex    uint16
	SLID         uint16
	SL           uint8
	DLIDPathBits uint8
	Port         uint8
	_            uint8
}

// SGE is struct ib_uverbs_sge.
type SGE struct {
	Addr   uint64
	Length uint32
	LKey   uint32
}

// QPCap is struct ib_uverbs_qp_cap.
type QPCap struct {
	SendWR  uint32
	RecvWR  uint32
	SendSGE uint32
	RecvSGE uint32
	Inline  uint32
}

type createQPReq struct {
	Response   uint64
	UserHandle uint64
	PD         Handle
	SendCQ     Handle
	RecvCQ     Handle
	SRQ        Handle
	Cap        QPCap
	SigAll     uint8
	Type       uint8
	IsSRQ      uint8
	_          uint8
}

// QPInfo is struct ib_uverbs_create_qp_resp.
type QPInfo struct {
	Handle Handle
	QPN    uint32
	Cap    QPCap
	_      uint32
}

// QPDest is struct ib_uverbs_qp_dest.
type QPDest struct {
	DGID         [16]byte
	FlowLabel    uint32
	DLID         uint16
	_            uint16
	SGIDIndex    uint8
	HopLimit     uint8
	TrafficClass uint8
	SL           uint8
	SrcPathBits  uint8
	StaticRate   uint8
	IsGlobal     uint8
	Port         uint8
}

// QPState is struct ib_uverbs_query_qp_resp.
type QPState struct {
	Dest            QPDest
	AltDest         QPDest
	Cap             QPCap
	QKey            uint32
	RQPSN           uint32
	SQPSN           uint32
	DestQPN         uint32
	Access          uint32
	PKeyIndex       uint16
	AltPKeyIndex    uint16
	State           uint8
	CurState        uint8
	PathMTU         uint8
	PathMigState    uint8
	SQDraining      uint8
	MaxRdAtomic     uint8
	MaxDestRdAtomic uint8
	MinRNRTimer     uint8
	Port            uint8
	Timeout         uint8
	RetryCount      uint8
	RNRRetry        uint8
	AltPort         uint8
	AltTimeout      uint8
	SigAll          uint8
	_               [5]byte
}

// QPChange is struct ib_uverbs_modify_qp.
type QPChange struct {
	Dest            QPDest
	AltDest         QPDest
	QP              Handle
	Mask            uint32
	QKey            uint32
	RQPSN           uint32
	SQPSN           uint32
	DestQPN         uint32
	Access          uint32
	PKeyIndex       uint16
	AltPKeyIndex    uint16
	State           uint8
	CurState        uint8
	PathMTU         uint8
	PathMigState    uint8
	SQDNotify       uint8
	MaxRdAtomic     uint8
	MaxDestRdAtomic uint8
	MinRNRTimer     uint8
	Port            uint8
	Timeout         uint8
	RetryCount      uint8
	RNRRetry        uint8
	AltPort         uint8
	AltTimeout      uint8
	_               [2]byte
}

type postSendReq struct {
	Response uint64
	QP       Handle
	WRCount  uint32
	SGECount uint32
	WQESize  uint32
}

// AHAttr is struct ib_uverbs_ah_attr.
type AHAttr struct {
	DGID         [16]byte
	FlowLabel    uint32
	SGIDIndex    uint8
	HopLimit     uint8
	TrafficClass uint8
	_            uint8
	DLID         uint16
	SL           uint8
	SrcPathBits  uint8
	StaticRate   uint8
	IsGlobal     uint8
	Port         uint8
	_            uint8
}

type createAHReq struct {
	Response   uint64
	UserHandle uint64
	PD         Handle
	_          uint32
	Attr       AHAttr
}

type mcastReq struct {
	GID [16]byte
	QP  Handle
	LID uint16
	_   uint16
}

type createSRQReq struct {
	Response   uint64
	UserHandle uint64
	PD         Handle
	MaxWR      uint32
	MaxSGE     uint32
	Limit      uint32
}

// SRQInfo is struct ib_uverbs_create_srq_resp.
type SRQInfo struct {
	Handle Handle
	MaxWR  uint32
	MaxSGE uint32
	SRQN   uint32
}

type modifySRQReq struct {
	SRQ   Handle
	Mask  uint32
	MaxWR uint32
	Limit uint32
}

// SRQState is struct ib_uverbs_query_srq_resp.
type SRQState struct {
	MaxWR  uint32
	MaxSGE uint32
	Limit  uint32
	_      uint32
}

// AsyncEvent is struct ib_uverbs_async_event_desc.
type AsyncEvent struct {
	Element uint64 // the object's user handle, or a port number
	Type    uint32
	_       uint32
}

// CompEvent is struct ib_uverbs_comp_event_desc.
type CompEvent struct{ CQ uint64 }
