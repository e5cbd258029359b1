package mlx5

import (
	"testing"
	"unsafe"

	"github.com/purerdma/purerdma/internal/abi"
	"github.com/purerdma/purerdma/test/fixture/abitest"
)

func TestDriverDataMatchesTheKernel(t *testing.T) {
	abitest.Check(t, "rdma/mlx5-abi.h rdma/ib_user_verbs.h rdma/ib_user_ioctl_verbs.h",
		abitest.Struct[contextReq]("mlx5_ib_alloc_ucontext_req_v2", "total_num_bfregs num_low_latency_bfregs max_cqe_version lib_caps"),
		abitest.Struct[contextResp]("mlx5_ib_alloc_ucontext_resp", `bf_reg_size tot_bfregs cache_line_size max_sq_desc_sz
			max_rq_desc_sz max_send_wqebb max_recv_wr max_srq_recv_wr comp_mask cqe_version num_uars_per_page`),
		abitest.Struct[pdResp]("mlx5_ib_alloc_pd_resp", "pdn"),
		abitest.Struct[cqReq]("mlx5_ib_create_cq", "buf_addr db_addr cqe_size flags uar_page_index"),
		abitest.Struct[cqResp]("mlx5_ib_create_cq_resp", "cqn"),
		abitest.Struct[resizeReq]("mlx5_ib_resize_cq", "buf_addr cqe_size"),
		abitest.Struct[qpReq]("mlx5_ib_create_qp", "buf_addr db_addr sq_wqe_count rq_wqe_count rq_wqe_shift flags uidx bfreg_index ece_options"),
		abitest.Struct[qpResp]("mlx5_ib_create_qp_resp", "bfreg_index"),
		abitest.Struct[srqReq]("mlx5_ib_create_srq", "buf_addr db_addr"),
		abitest.Struct[srqResp]("mlx5_ib_create_srq_resp", "srqn"),
		abitest.Struct[ahResp]("mlx5_ib_create_ah_resp", "dmac"),
		abitest.Const(libCap4KUAR, "MLX5_LIB_CAP_4K_UAR"),
		abitest.Const(libCapDynamicUAR, "MLX5_LIB_CAP_DYN_UAR"),
		abitest.Const(contextHasECE, "MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE"),
		abitest.Const(cqFlagUARPage, "MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX"),
		abitest.Const(qpFlagUARPage, "MLX5_QP_FLAG_UAR_PAGE_INDEX"),
		abitest.Const(mapCombining, "MLX5_IB_MMAP_REGULAR_PAGE"),
		abitest.Const(mapUncached, "MLX5_IB_MMAP_NC_PAGE"),
		abitest.Const(qpTypeUD, "IB_UVERBS_QPT_UD"),
		abitest.Const(abi.PortNeedsGRH, "IB_UVERBS_QPF_GRH_REQUIRED"),
		abitest.Const(deviceHasWindows, "IB_UVERBS_DEVICE_MEM_WINDOW"),
	)
}

// The model writes no VLAN and only some syndromes, so the comparison of runs cannot check all these.
func TestCQEsAndAddressesMatchLibmlx5(t *testing.T) {
	var e cqe
	at := func(offset uintptr, in, member string) abitest.Facts {
		return abitest.Const(offset, "offsetof(struct "+in+", "+member+")")
	}
	facts := []abitest.Facts{
		abitest.Const(unsafe.Sizeof(e), "sizeof(struct mlx5_cqe64)"),
		at(unsafe.Offsetof(e.PathBits), "mlx5_cqe64", "ml_path"),
		at(unsafe.Offsetof(e.SLID), "mlx5_cqe64", "slid"),
		at(unsafe.Offsetof(e.Source), "mlx5_cqe64", "flags_rqpn"),
		at(unsafe.Offsetof(e.Headers), "mlx5_cqe64", "l4_hdr_type_etc"),
		at(unsafe.Offsetof(e.VLAN), "mlx5_cqe64", "vlan_info"),
		at(unsafe.Offsetof(e.Imm), "mlx5_cqe64", "imm_inval_pkey"),
		at(unsafe.Offsetof(e.Length), "mlx5_cqe64", "byte_cnt"),
		at(unsafe.Offsetof(e.QPN), "mlx5_cqe64", "sop_drop_qpn"),
		at(unsafe.Offsetof(e.Last), "mlx5_cqe64", "wqe_counter"),
		at(unsafe.Offsetof(e.VendorSyndrome), "mlx5_err_cqe", "vendor_err_synd"),
		at(unsafe.Offsetof(e.Syndrome), "mlx5_err_cqe", "syndrome"),
		at(avPathBits, "mlx5_wqe_av", "fl_mlid"),
		abitest.Const(syndromeAborted, "MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR"),
		abitest.Const(vendorPageFault, "MLX5_CQE_VENDOR_SYNDROME_ODP_PFAULT"),
		abitest.Const(linkLayerEthernet, "IBV_LINK_LAYER_ETHERNET"),
		abitest.Const(qpMaskPort, "IBV_QP_PORT"),
		abitest.Const(statusGeneral, "IBV_WC_GENERAL_ERR"),
	}
	names := map[int][2]string{
		0x01: {"LOCAL_LENGTH", "LOC_LEN"}, 0x02: {"LOCAL_QP_OP", "LOC_QP_OP"}, 0x04: {"LOCAL_PROT", "LOC_PROT"},
		0x05: {"WR_FLUSH", "WR_FLUSH"}, 0x06: {"MW_BIND", "MW_BIND"}, 0x10: {"BAD_RESP", "BAD_RESP"},
		0x11: {"LOCAL_ACCESS", "LOC_ACCESS"}, 0x12: {"REMOTE_INVAL_REQ", "REM_INV_REQ"}, 0x13: {"REMOTE_ACCESS", "REM_ACCESS"},
		0x14: {"REMOTE_OP", "REM_OP"}, 0x15: {"TRANSPORT_RETRY_EXC", "RETRY_EXC"}, 0x16: {"RNR_RETRY_EXC", "RNR_RETRY_EXC"},
		0x22: {"REMOTE_ABORTED", "REM_ABORT"},
	}
	for syndrome, name := range names {
		facts = append(facts, abitest.Const(syndrome, "MLX5_CQE_SYNDROME_"+name[0]+"_ERR"),
			abitest.Const(statuses[syndrome], "IBV_WC_"+name[1]+"_ERR"))
	}
	abitest.Check(t, "infiniband/mlx5dv.h", facts...)
}
