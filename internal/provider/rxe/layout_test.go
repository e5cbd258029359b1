package rxe

import (
	"testing"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/internal/provider"
	"github.com/purerdma/purerdma/test/fixture/abitest"
)

func TestLayoutsMatchTheKernel(t *testing.T) {
	abitest.Check(t, "rdma/rdma_user_rxe.h rdma/ib_user_verbs.h infiniband/verbs.h",
		abitest.Struct[ringHeader]("rxe_queue_buf", "Log2SlotSize=log2_elem_size index_mask Producer=producer_index Consumer=consumer_index"),
		abitest.Struct[mapInfo]("mminfo", "offset size"),
		abitest.Struct[createQPResp]("rxe_create_qp_resp", "Recv=rq_mi Send=sq_mi"),
		abitest.Struct[createSRQResp]("rxe_create_srq_resp", "Ring=mi SRQN=srq_num"),
		abitest.Struct[createAHResp]("rxe_create_ah_resp", "Number=ah_num"),
		abitest.Struct[abi.SGE]("rxe_sge", "addr length lkey"),
		abitest.Struct[dmaInfo]("rxe_dma_info", "length Residue=resid cur_sge num_sge sge_offset"),
		abitest.Struct[sendWQE]("rxe_send_wqe", "ID=wr.wr_id Opcode=wr.opcode Flags=wr.send_flags Ex=wr.ex Union=wr.wr iova dma"),
		abitest.Struct[recvWQE]("rxe_recv_wqe", "ID=wr_id NumSGE=reserved dma"),
		abitest.Variant[rdmaWR]("rxe_send_wr", "wr.rdma", "remote_addr rkey"),
		abitest.Variant[atomicWR]("rxe_send_wr", "wr.atomic", "remote_addr compare_add swap rkey"),
		abitest.Variant[udWR]("rxe_send_wr", "wr.ud", "QPN=remote_qpn QKey=remote_qkey AHNumber=ah_num"),
		abitest.Variant[bindWR]("rxe_send_wr", "wr.mw", "addr length LKey=mr_lkey OldKey=mw_rkey NewKey=rkey access"),
		abitest.Facts{
			"offsetof(struct rxe_queue_buf, data) == sizeof(struct rxe_queue_buf)",
			"offsetof(struct rxe_send_wqe, dma.sge) == sizeof(struct rxe_send_wqe)",
			"offsetof(struct rxe_send_wqe, dma.inline_data) == sizeof(struct rxe_send_wqe)",
			"sizeof(struct rxe_create_cq_resp) == sizeof(struct mminfo)",
			"sizeof(struct rxe_resize_cq_resp) == sizeof(struct mminfo)",
			"sizeof(struct rxe_modify_srq_cmd) == 8",
		},
		abitest.Const(sendInline, "IBV_SEND_INLINE"),
		abitest.Const(typeUD, "IBV_QPT_UD"),
		abitest.Const(opcodes[provider.OpWrite], "IB_UVERBS_WR_RDMA_WRITE"),
		abitest.Const(opcodes[provider.OpWriteImm], "IB_UVERBS_WR_RDMA_WRITE_WITH_IMM"),
		abitest.Const(opcodes[provider.OpSend], "IB_UVERBS_WR_SEND"),
		abitest.Const(opcodes[provider.OpSendImm], "IB_UVERBS_WR_SEND_WITH_IMM"),
		abitest.Const(opcodes[provider.OpRead], "IB_UVERBS_WR_RDMA_READ"),
		abitest.Const(opcodes[provider.OpCompareSwap], "IB_UVERBS_WR_ATOMIC_CMP_AND_SWP"),
		abitest.Const(opcodes[provider.OpFetchAdd], "IB_UVERBS_WR_ATOMIC_FETCH_AND_ADD"),
		abitest.Const(opcodes[provider.OpLocalInvalidate], "IB_UVERBS_WR_LOCAL_INV"),
		abitest.Const(opcodes[provider.OpBindMW], "IB_UVERBS_WR_BIND_MW"),
		abitest.Const(opcodes[provider.OpSendInvalidate], "IB_UVERBS_WR_SEND_WITH_INV"),
	)
}
