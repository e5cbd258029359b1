package abi

import (
	"testing"

	"github.com/purerdma/purerdma/test/fixture/abitest"
)

const verbsHeaders = "rdma/ib_user_verbs.h rdma/ib_user_ioctl_verbs.h rdma/ib_user_ioctl_cmds.h rdma/rdma_user_ioctl_cmds.h"

func TestVerbsStructsMatchTheKernel(t *testing.T) {
	abitest.Check(t, verbsHeaders,
		abitest.Struct[ioctlHeader]("ib_uverbs_ioctl_hdr", "length Object=object_id Method=method_id num_attrs Driver=driver_id"),
		abitest.Struct[ioctlAttr]("ib_uverbs_attr", "ID=attr_id len flags data"),
		abitest.Struct[writeHeader]("ib_uverbs_cmd_hdr", "command in_words out_words"),
		abitest.Struct[bareRequest]("ib_uverbs_get_context", "response"),
		abitest.Struct[bareRequest]("ib_uverbs_query_device", "response"),
		abitest.Struct[bareRequest]("ib_uverbs_alloc_pd", "response"),
		abitest.Struct[bareRequest]("ib_uverbs_create_comp_channel", "response"),
		abitest.Struct[handleRequest]("ib_uverbs_resize_cq", "response Handle=cq_handle Argument=cqe"),
		abitest.Struct[handleRequest]("ib_uverbs_query_qp", "response Handle=qp_handle Argument=attr_mask"),
		abitest.Struct[handleRequest]("ib_uverbs_query_srq", "response Handle=srq_handle Argument=reserved"),
		abitest.Struct[handleRequest]("ib_uverbs_destroy_cq", "response Handle=cq_handle Argument=reserved"),
		abitest.Struct[handleRequest]("ib_uverbs_destroy_qp", "response Handle=qp_handle Argument=reserved"),
		abitest.Struct[handleRequest]("ib_uverbs_destroy_srq", "response Handle=srq_handle Argument=reserved"),
		abitest.Struct[getContextResp]("ib_uverbs_get_context_resp", "async_fd CompVectors=num_comp_vectors"),
		abitest.Struct[DeviceAttr]("ib_uverbs_query_device_resp", `fw_ver node_guid sys_image_guid max_mr_size page_size_cap vendor_id vendor_part_id hw_ver
			max_qp max_qp_wr CapFlags=device_cap_flags max_sge max_sge_rd max_cq max_cqe max_mr max_pd
			max_qp_rd_atom max_ee_rd_atom max_res_rd_atom max_qp_init_rd_atom max_ee_init_rd_atom
			atomic_cap max_ee max_rdd max_mw max_raw_ipv6_qp max_raw_ethy_qp max_mcast_grp
			max_mcast_qp_attach max_total_mcast_qp_attach max_ah max_fmr max_map_per_fmr max_srq max_srq_wr
			max_srq_sge max_pkeys local_ca_ack_delay phys_port_cnt`),
		abitest.Struct[queryPortReq]("ib_uverbs_query_port", "response Port=port_num"),
		abitest.Struct[PortAttr]("ib_uverbs_query_port_resp", `CapFlags=port_cap_flags MaxMsgSize=max_msg_sz bad_pkey_cntr qkey_viol_cntr
			GIDTableLen=gid_tbl_len PKeyTableLen=pkey_tbl_len lid sm_lid state max_mtu active_mtu lmc
			max_vl_num sm_sl subnet_timeout init_type_reply active_width active_speed phys_state link_layer
			flags`),
		abitest.Struct[portAttrEx]("ib_uverbs_query_port_resp_ex", "Legacy=legacy_resp CapFlags2=port_cap_flags2"),
		abitest.Struct[GIDEntry]("ib_uverbs_gid_entry", "gid Index=gid_index Port=port_num Type=gid_type Ifindex=netdev_ifindex"),
		abitest.Struct[regMRReq]("ib_uverbs_reg_mr", "response start length IOVA=hca_va PD=pd_handle Access=access_flags"),
		abitest.Struct[MRInfo]("ib_uverbs_reg_mr_resp", "Handle=mr_handle lkey rkey"),
		abitest.Struct[allocMWReq]("ib_uverbs_alloc_mw", "response PD=pd_handle Type=mw_type"),
		abitest.Struct[MWInfo]("ib_uverbs_alloc_mw_resp", "Handle=mw_handle rkey"),
		abitest.Struct[createCQReq]("ib_uverbs_create_cq", "response user_handle Size=cqe Vector=comp_vector Channel=comp_channel"),
		abitest.Struct[CQInfo]("ib_uverbs_create_cq_resp", "Handle=cq_handle Size=cqe"),
		abitest.Struct[resizeCQResp]("ib_uverbs_resize_cq_resp", "Size=cqe"),
		abitest.Struct[reqNotifyCQReq]("ib_uverbs_req_notify_cq", "CQ=cq_handle solicited_only"),
		abitest.Struct[WC]("ib_uverbs_wc", `ID=wr_id status opcode vendor_err byte_len ex QPN=qp_num SrcQPN=src_qp Flags=wc_flags
			pkey_index slid sl dlid_path_bits Port=port_num`),
		abitest.Struct[SGE]("ib_uverbs_sge", "addr length lkey"),
		abitest.Struct[QPCap]("ib_uverbs_qp_cap", `SendWR=max_send_wr RecvWR=max_recv_wr SendSGE=max_send_sge RecvSGE=max_recv_sge
			Inline=max_inline_data`),
		abitest.Struct[createQPReq]("ib_uverbs_create_qp", `response user_handle PD=pd_handle SendCQ=send_cq_handle RecvCQ=recv_cq_handle SRQ=srq_handle
			Cap=max_send_wr..max_inline_data SigAll=sq_sig_all Type=qp_type is_srq`),
		abitest.Struct[QPInfo]("ib_uverbs_create_qp_resp", "Handle=qp_handle qpn Cap=max_send_wr..max_inline_data"),
		abitest.Struct[QPDest]("ib_uverbs_qp_dest", `dgid flow_label dlid sgid_index hop_limit traffic_class sl src_path_bits static_rate is_global
			Port=port_num`),
		abitest.Struct[QPState]("ib_uverbs_query_qp_resp", `Cap=max_send_wr..max_inline_data sq_draining SigAll=sq_sig_all dest alt_dest qkey rq_psn sq_psn
			DestQPN=dest_qp_num Access=qp_access_flags pkey_index alt_pkey_index State=qp_state
			CurState=cur_qp_state path_mtu path_mig_state max_rd_atomic max_dest_rd_atomic min_rnr_timer
			Port=port_num timeout RetryCount=retry_cnt rnr_retry AltPort=alt_port_num alt_timeout`),
		abitest.Struct[QPChange]("ib_uverbs_modify_qp", `QP=qp_handle Mask=attr_mask SQDNotify=en_sqd_async_notify dest alt_dest qkey rq_psn sq_psn
			DestQPN=dest_qp_num Access=qp_access_flags pkey_index alt_pkey_index State=qp_state
			CurState=cur_qp_state path_mtu path_mig_state max_rd_atomic max_dest_rd_atomic min_rnr_timer
			Port=port_num timeout RetryCount=retry_cnt rnr_retry AltPort=alt_port_num alt_timeout`),
		abitest.Struct[postSendReq]("ib_uverbs_post_send", "response QP=qp_handle wr_count sge_count wqe_size"),
		abitest.Struct[AHAttr]("ib_uverbs_ah_attr", `DGID=grh.dgid FlowLabel=grh.flow_label SGIDIndex=grh.sgid_index HopLimit=grh.hop_limit
			TrafficClass=grh.traffic_class dlid sl src_path_bits static_rate is_global Port=port_num`),
		abitest.Struct[createAHReq]("ib_uverbs_create_ah", "response user_handle PD=pd_handle attr"),
		abitest.Struct[mcastReq]("ib_uverbs_attach_mcast", "gid QP=qp_handle LID=mlid"),
		abitest.Struct[mcastReq]("ib_uverbs_detach_mcast", "gid QP=qp_handle LID=mlid"),
		abitest.Struct[createSRQReq]("ib_uverbs_create_srq", "response user_handle PD=pd_handle max_wr max_sge Limit=srq_limit"),
		abitest.Struct[SRQInfo]("ib_uverbs_create_srq_resp", "Handle=srq_handle max_wr max_sge srqn"),
		abitest.Struct[modifySRQReq]("ib_uverbs_modify_srq", "SRQ=srq_handle Mask=attr_mask max_wr Limit=srq_limit"),
		abitest.Struct[SRQState]("ib_uverbs_query_srq_resp", "max_wr max_sge Limit=srq_limit"),
		abitest.Struct[AsyncEvent]("ib_uverbs_async_event_desc", "element Type=event_type"),
		abitest.Struct[CompEvent]("ib_uverbs_comp_event_desc", "CQ=cq_handle"),
	)
}

func TestVerbsNumbersMatchTheKernel(t *testing.T) {
	abitest.Check(t, verbsHeaders,
		abitest.Const(ObjectDevice, "UVERBS_OBJECT_DEVICE"),
		abitest.Const(ObjectPD, "UVERBS_OBJECT_PD"),
		abitest.Const(ObjectCompChannel, "UVERBS_OBJECT_COMP_CHANNEL"),
		abitest.Const(ObjectCQ, "UVERBS_OBJECT_CQ"),
		abitest.Const(ObjectQP, "UVERBS_OBJECT_QP"),
		abitest.Const(ObjectSRQ, "UVERBS_OBJECT_SRQ"),
		abitest.Const(ObjectAH, "UVERBS_OBJECT_AH"),
		abitest.Const(ObjectMR, "UVERBS_OBJECT_MR"),
		abitest.Const(ObjectMW, "UVERBS_OBJECT_MW"),
		abitest.Const(ObjectAsyncEvent, "UVERBS_OBJECT_ASYNC_EVENT"),
		abitest.Const(DriverUnknown, "RDMA_DRIVER_UNKNOWN"),
		abitest.Const(DriverRXE, "RDMA_DRIVER_RXE"),
		abitest.Const(cmdGetContext, "IB_USER_VERBS_CMD_GET_CONTEXT"),
		abitest.Const(cmdQueryDevice, "IB_USER_VERBS_CMD_QUERY_DEVICE"),
		abitest.Const(cmdQueryPort, "IB_USER_VERBS_CMD_QUERY_PORT"),
		abitest.Const(cmdAllocPD, "IB_USER_VERBS_CMD_ALLOC_PD"),
		abitest.Const(cmdDeallocPD, "IB_USER_VERBS_CMD_DEALLOC_PD"),
		abitest.Const(cmdCreateAH, "IB_USER_VERBS_CMD_CREATE_AH"),
		abitest.Const(cmdDestroyAH, "IB_USER_VERBS_CMD_DESTROY_AH"),
		abitest.Const(cmdRegMR, "IB_USER_VERBS_CMD_REG_MR"),
		abitest.Const(cmdDeregMR, "IB_USER_VERBS_CMD_DEREG_MR"),
		abitest.Const(cmdAllocMW, "IB_USER_VERBS_CMD_ALLOC_MW"),
		abitest.Const(cmdDeallocMW, "IB_USER_VERBS_CMD_DEALLOC_MW"),
		abitest.Const(cmdCreateCompChannel, "IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL"),
		abitest.Const(cmdCreateCQ, "IB_USER_VERBS_CMD_CREATE_CQ"),
		abitest.Const(cmdResizeCQ, "IB_USER_VERBS_CMD_RESIZE_CQ"),
		abitest.Const(cmdDestroyCQ, "IB_USER_VERBS_CMD_DESTROY_CQ"),
		abitest.Const(cmdReqNotifyCQ, "IB_USER_VERBS_CMD_REQ_NOTIFY_CQ"),
		abitest.Const(cmdCreateQP, "IB_USER_VERBS_CMD_CREATE_QP"),
		abitest.Const(cmdQueryQP, "IB_USER_VERBS_CMD_QUERY_QP"),
		abitest.Const(cmdModifyQP, "IB_USER_VERBS_CMD_MODIFY_QP"),
		abitest.Const(cmdDestroyQP, "IB_USER_VERBS_CMD_DESTROY_QP"),
		abitest.Const(cmdPostSend, "IB_USER_VERBS_CMD_POST_SEND"),
		abitest.Const(cmdAttachMcast, "IB_USER_VERBS_CMD_ATTACH_MCAST"),
		abitest.Const(cmdDetachMcast, "IB_USER_VERBS_CMD_DETACH_MCAST"),
		abitest.Const(cmdCreateSRQ, "IB_USER_VERBS_CMD_CREATE_SRQ"),
		abitest.Const(cmdModifySRQ, "IB_USER_VERBS_CMD_MODIFY_SRQ"),
		abitest.Const(cmdQuerySRQ, "IB_USER_VERBS_CMD_QUERY_SRQ"),
		abitest.Const(cmdDestroySRQ, "IB_USER_VERBS_CMD_DESTROY_SRQ"),
		abitest.Const(methodInvokeWrite, "UVERBS_METHOD_INVOKE_WRITE"),
		abitest.Const(methodInfoHandles, "UVERBS_METHOD_INFO_HANDLES"),
		abitest.Const(methodQueryPort, "UVERBS_METHOD_QUERY_PORT"),
		abitest.Const(methodGetContext, "UVERBS_METHOD_GET_CONTEXT"),
		abitest.Const(methodQueryGIDTable, "UVERBS_METHOD_QUERY_GID_TABLE"),
		abitest.Const(methodQueryGIDEntry, "UVERBS_METHOD_QUERY_GID_ENTRY"),
		abitest.Const(methodAsyncEventAlloc, "UVERBS_METHOD_ASYNC_EVENT_ALLOC"),
		abitest.Const(methodCQCreate, "UVERBS_METHOD_CQ_CREATE"),
		abitest.Const(methodCQDestroy, "UVERBS_METHOD_CQ_DESTROY"),
		abitest.Const(methodQPCreate, "UVERBS_METHOD_QP_CREATE"),
		abitest.Const(methodQPDestroy, "UVERBS_METHOD_QP_DESTROY"),
		abitest.Const(methodSRQCreate, "UVERBS_METHOD_SRQ_CREATE"),
		abitest.Const(methodSRQDestroy, "UVERBS_METHOD_SRQ_DESTROY"),
		abitest.Const(methodPDDestroy, "UVERBS_METHOD_PD_DESTROY"),
		abitest.Const(methodMRDestroy, "UVERBS_METHOD_MR_DESTROY"),
		abitest.Const(methodMWDestroy, "UVERBS_METHOD_MW_DESTROY"),
		abitest.Const(methodAHDestroy, "UVERBS_METHOD_AH_DESTROY"),
		abitest.Const(attrDriverIn, "UVERBS_ATTR_UHW_IN"),
		abitest.Const(attrDriverOut, "UVERBS_ATTR_UHW_OUT"),
		abitest.Const(attrCoreIn, "UVERBS_ATTR_CORE_IN"),
		abitest.Const(attrCoreOut, "UVERBS_ATTR_CORE_OUT"),
		abitest.Const(attrWriteCmd, "UVERBS_ATTR_WRITE_CMD"),
		abitest.Const(attrInfoObjectID, "UVERBS_ATTR_INFO_OBJECT_ID"),
		abitest.Const(attrInfoTotalHandles, "UVERBS_ATTR_INFO_TOTAL_HANDLES"),
		abitest.Const(attrInfoHandlesList, "UVERBS_ATTR_INFO_HANDLES_LIST"),
		abitest.Const(attrQueryPortNum, "UVERBS_ATTR_QUERY_PORT_PORT_NUM"),
		abitest.Const(attrQueryPortResp, "UVERBS_ATTR_QUERY_PORT_RESP"),
		abitest.Const(attrAsyncEventFD, "UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE"),
		abitest.Const(attrGIDTableEntrySize, "UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE"),
		abitest.Const(attrGIDTableEntries, "UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES"),
		abitest.Const(attrGIDTableCount, "UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES"),
		abitest.Const(attrGIDEntryPort, "UVERBS_ATTR_QUERY_GID_ENTRY_PORT"),
		abitest.Const(attrGIDEntryIndex, "UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX"),
		abitest.Const(attrGIDEntryFlags, "UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS"),
		abitest.Const(attrGIDEntryResp, "UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY"),
		abitest.Const(attrCQHandle, "UVERBS_ATTR_CREATE_CQ_HANDLE"),
		abitest.Const(attrCQSize, "UVERBS_ATTR_CREATE_CQ_CQE"),
		abitest.Const(attrCQUserHandle, "UVERBS_ATTR_CREATE_CQ_USER_HANDLE"),
		abitest.Const(attrCQChannel, "UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL"),
		abitest.Const(attrCQVector, "UVERBS_ATTR_CREATE_CQ_COMP_VECTOR"),
		abitest.Const(attrCQRespSize, "UVERBS_ATTR_CREATE_CQ_RESP_CQE"),
		abitest.Const(attrQPHandle, "UVERBS_ATTR_CREATE_QP_HANDLE"),
		abitest.Const(attrQPPD, "UVERBS_ATTR_CREATE_QP_PD_HANDLE"),
		abitest.Const(attrQPSRQ, "UVERBS_ATTR_CREATE_QP_SRQ_HANDLE"),
		abitest.Const(attrQPSendCQ, "UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE"),
		abitest.Const(attrQPRecvCQ, "UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE"),
		abitest.Const(attrQPUserHandle, "UVERBS_ATTR_CREATE_QP_USER_HANDLE"),
		abitest.Const(attrQPCap, "UVERBS_ATTR_CREATE_QP_CAP"),
		abitest.Const(attrQPType, "UVERBS_ATTR_CREATE_QP_TYPE"),
		abitest.Const(attrQPFlags, "UVERBS_ATTR_CREATE_QP_FLAGS"),
		abitest.Const(attrQPRespCap, "UVERBS_ATTR_CREATE_QP_RESP_CAP"),
		abitest.Const(attrQPRespNum, "UVERBS_ATTR_CREATE_QP_RESP_QP_NUM"),
		abitest.Const(attrSRQHandle, "UVERBS_ATTR_CREATE_SRQ_HANDLE"),
		abitest.Const(attrSRQPD, "UVERBS_ATTR_CREATE_SRQ_PD_HANDLE"),
		abitest.Const(attrSRQUserHandle, "UVERBS_ATTR_CREATE_SRQ_USER_HANDLE"),
		abitest.Const(attrSRQMaxWR, "UVERBS_ATTR_CREATE_SRQ_MAX_WR"),
		abitest.Const(attrSRQMaxSGE, "UVERBS_ATTR_CREATE_SRQ_MAX_SGE"),
		abitest.Const(attrSRQLimit, "UVERBS_ATTR_CREATE_SRQ_LIMIT"),
		abitest.Const(attrSRQType, "UVERBS_ATTR_CREATE_SRQ_TYPE"),
		abitest.Const(attrSRQRespMaxWR, "UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR"),
		abitest.Const(attrSRQRespMaxSGE, "UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE"),
		abitest.Const(attrDestroyHandle, "UVERBS_ATTR_DESTROY_PD_HANDLE"),
		abitest.Const(attrDestroyHandle, "UVERBS_ATTR_DESTROY_MR_HANDLE"),
		abitest.Const(attrDestroyHandle, "UVERBS_ATTR_DESTROY_MW_HANDLE"),
		abitest.Const(attrDestroyHandle, "UVERBS_ATTR_DESTROY_AH_HANDLE"),
		abitest.Const(attrDestroyHandle, "UVERBS_ATTR_DESTROY_CQ_HANDLE"),
		abitest.Const(attrDestroyHandle, "UVERBS_ATTR_DESTROY_QP_HANDLE"),
		abitest.Const(attrDestroyHandle, "UVERBS_ATTR_DESTROY_SRQ_HANDLE"),
		abitest.Const(attrDestroyResp, "UVERBS_ATTR_DESTROY_CQ_RESP"),
		abitest.Const(destroyers[ObjectCQ].answerSize, "sizeof(struct ib_uverbs_destroy_cq_resp)"),
		abitest.Const(attrDestroyResp, "UVERBS_ATTR_DESTROY_QP_RESP"),
		abitest.Const(destroyers[ObjectQP].answerSize, "sizeof(struct ib_uverbs_destroy_qp_resp)"),
		abitest.Const(attrDestroyResp, "UVERBS_ATTR_DESTROY_SRQ_RESP"),
		abitest.Const(destroyers[ObjectSRQ].answerSize, "sizeof(struct ib_uverbs_destroy_srq_resp)"),
		abitest.Const(uint32(verbsIoctl), "RDMA_VERBS_IOCTL"),
		abitest.Const(attrMandatory, "UVERBS_ATTR_F_MANDATORY"),
		abitest.Const(qpCreateSigAll, "IB_UVERBS_QP_CREATE_SQ_SIG_ALL"),
		abitest.Const(sendWRSize, "sizeof(struct ib_uverbs_send_wr)"),
	)
}

func TestNetlinkNumbersMatchTheKernel(t *testing.T) {
	abitest.Check(t, "rdma/rdma_netlink.h",
		abitest.Const(NetlinkGetDevices, "RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET)"),
		abitest.Const(NetlinkGetNode, "RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET_CHARDEV)"),
		abitest.Const(NetlinkDeviceIndex, "RDMA_NLDEV_ATTR_DEV_INDEX"),
		abitest.Const(NetlinkDeviceName, "RDMA_NLDEV_ATTR_DEV_NAME"),
		abitest.Const(NetlinkNodeType, "RDMA_NLDEV_ATTR_CHARDEV_TYPE"),
		abitest.Const(NetlinkNodeName, "RDMA_NLDEV_ATTR_CHARDEV_NAME"),
		abitest.Const(NetlinkNodeNumber, "RDMA_NLDEV_ATTR_CHARDEV"),
		abitest.Const(NetlinkDriverID, "RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID"),
	)
}

func TestNumbersOutsideTheKernelsHeadersMatchLibibverbs(t *testing.T) {
	abitest.Check(t, "infiniband/verbs.h", abitest.Const(srqMaskLimit, "IBV_SRQ_LIMIT"))
}
