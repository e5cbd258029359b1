package rxe

// The structures of <rdma/rdma_user_rxe.h>.

// ringHeader is struct rxe_queue_buf. The slots follow it.
type ringHeader struct {
	Log2SlotSize uint32
	IndexMask    uint32
	_            [30]uint32
	Producer     uint32
	_            [31]uint32
	Consumer     uint32
	_            [31]uint32
}

// mapInfo is struct mminfo.
type mapInfo struct {
	Offset uint64
	Size   uint32
	_      uint32
}

type createQPResp struct{ Recv, Send mapInfo }

type createSRQResp struct {
	Ring mapInfo
	SRQN uint32
	_    uint32
}

type createAHResp struct {
	Number uint32
	_      uint32
}

// dmaInfo is struct rxe_dma_info. The SGEs or the inline data follow it.
type dmaInfo struct {
	Length    uint32
	Residue   uint32
	CurSGE    uint32
	NumSGE    uint32
	SGEOffset uint32
	_         uint32
}

// sendWQE is struct rxe_send_wqe.
type sendWQE struct {
	ID     uint64
	_      uint32
	Opcode uint32
	Flags  uint32
	Ex     [4]byte
	Union  [15]uint64 // an rdmaWR, atomicWR, udWR or bindWR
	_      [2]uint32  // the kernel's status and state
	IOVA   uint64
	_      [6]uint32 // the kernel's progress
	DMA    dmaInfo
}

type rdmaWR struct {
	RemoteAddr uint64
	RKey       uint32
}

type atomicWR struct {
	RemoteAddr uint64
	CompareAdd uint64
	Swap       uint64
	RKey       uint32
}

type udWR struct {
	QPN      uint32
	QKey     uint32
	_        uint32
	AHNumber uint32
}

type bindWR struct {
	Addr   uint64
	Length uint64
	LKey   uint32
	OldKey uint32
	NewKey uint32
	Access uint32
}

// recvWQE is struct rxe_recv_wqe.
type recvWQE struct {
	ID     uint64
	NumSGE uint32 // reserved now; kernels before 6.1 read the count here
	_      uint32
	DMA    dmaInfo
}
