package mlx5

// The driver data of <rdma/mlx5-abi.h>, in host order.

type contextReq struct {
	TotalNumBfregs      uint32
	NumLowLatencyBfregs uint32
	_                   [2]uint32
	MaxCQEVersion       uint8
	_                   [7]byte
	LibCaps             uint64
}

type contextResp struct {
	_              uint32
	BFRegSize      uint32 // zero where the host cannot combine writes
	TotBfregs      uint32 // zero unless the UARs are static
	CacheLineSize  uint32
	MaxSQDescSz    uint16
	MaxRQDescSz    uint16
	MaxSendWQEBB   uint32
	MaxRecvWR      uint32
	MaxSRQRecvWR   uint32
	_              uint32
	CompMask       uint32
	_              uint32
	CQEVersion     uint8
	_              [15]byte
	NumUARsPerPage uint32
	_              [2]uint32
}

type pdResp struct{ PDN uint32 }

type cqReq struct {
	BufAddr      uint64
	DBAddr       uint64
	CQESize      uint32
	_            uint16
	Flags        uint16
	UARPageIndex uint16
	_            [6]byte
}

type cqResp struct {
	CQN uint32
	_   uint32
}

type resizeReq struct {
	BufAddr uint64
	CQESize uint16
	_       [6]byte
}

type qpReq struct {
	BufAddr    uint64
	DBAddr     uint64
	SQWQECount uint32
	RQWQECount uint32
	RQWQEShift uint32
	Flags      uint32
	UIdx       uint32
	BfregIndex uint32
	_          uint64
	ECEOptions uint32
	_          uint32
}

type qpResp struct {
	BfregIndex uint32
	_          [9]uint32
}

type srqReq struct {
	BufAddr uint64
	DBAddr  uint64
	_       [4]uint32
}

type srqResp struct {
	SRQN uint32
	_    uint32
}

type ahResp struct {
	_    uint32
	DMAC [6]byte
	_    [6]byte
}

const (
	libCap4KUAR      = 1 << 0
	libCapDynamicUAR = 1 << 1
	contextHasECE    = 1 << 2
	cqFlagUARPage    = 1 << 1
	qpFlagUARPage    = 1 << 10

	// The commands in the offset of a static UAR's mapping.
	mapCombining = 0
	mapUncached  = 3

	// noUserIndex is the only user index that CQE version 0 takes.
	noUserIndex = 0xffffff
	// eceVersion1 lets the firmware choose a QP's enhanced connection options.
	eceVersion1 = 1 << 28
)

// The values of the core's headers that the provider tests for.
const (
	qpTypeUD          = 4
	qpMaskPort        = 1 << 5
	linkLayerEthernet = 2
	deviceHasWindows  = 1 << 17
	mwType2           = 2
)
