package abi

import (
	"testing"

	"github.com/purerdma/purerdma/test/fixture/abitest"
)

func TestCMStructsMatchTheKernel(t *testing.T) {
	abitest.Check(t, "rdma/rdma_user_cm.h",
		abitest.Struct[cmHeader]("rdma_ucm_cmd_hdr", "Command=cmd in out"),
		abitest.Struct[cmCreateIDReq]("rdma_ucm_create_id", "Key=uid response Space=ps"),
		abitest.Struct[cmIDReq]("rdma_ucm_destroy_id", "response id Argument=reserved"),
		abitest.Struct[cmIDReq]("rdma_ucm_query", "response id Argument=option"),
		abitest.Struct[cmIDReq]("rdma_ucm_init_qp_attr", "response id Argument=qp_state"),
		abitest.Struct[cmBareReq]("rdma_ucm_listen", "id Argument=backlog"),
		abitest.Struct[cmBareReq]("rdma_ucm_resolve_route", "id Argument=timeout_ms"),
		abitest.Struct[cmBindReq]("rdma_ucm_bind_ip", "response addr id"),
		abitest.Struct[cmResolveReq]("rdma_ucm_resolve_ip", "Source=src_addr Destination=dst_addr id timeout_ms"),
		abitest.Struct[cmJoinReq]("rdma_ucm_join_ip_mcast", "response Key=uid addr id"),
		abitest.Struct[cmOptionReq]("rdma_ucm_set_option", "Value=optval id level Name=optname Length=optlen"),
		abitest.Struct[CMConnParam]("rdma_ucm_conn_param", `QPN=qp_num Private=private_data..private_data_len
			responder_resources initiator_depth flow_control Retries=retry_count RNRRetries=rnr_retry_count valid`),
		abitest.Struct[CMUDParam]("rdma_ucm_ud_param", "QPN=qp_num qkey Path=ah_attr Private=private_data..private_data_len"),
		abitest.Struct[cmConnectReq]("rdma_ucm_connect", "Param=conn_param id"),
		abitest.Struct[cmAcceptReq]("rdma_ucm_accept", "Key=uid Param=conn_param id"),
		abitest.Struct[cmRejectReq]("rdma_ucm_reject", "id Len=private_data_len Data=private_data"),
		abitest.Struct[CMEvent]("rdma_ucm_event_resp", "Key=uid id Type=event status UD=param.ud"),
		abitest.Struct[CMRoute]("rdma_ucm_query_route_resp", "node_guid Local=src_addr Remote=dst_addr Port=port_num DeviceIndex=ibdev_index"),
		abitest.Struct[CMQPAttr]("ib_uverbs_qp_attr", "path_mtu rq_psn sq_psn DestQPN=dest_qp_num Path=ah_attr pkey_index max_rd_atomic timeout"),
		abitest.Struct[Sockaddr]("sockaddr_in6", "Family=sin6_family Port=sin6_port IPv4=sin6_flowinfo IPv6=sin6_addr Scope=sin6_scope_id"),

		abitest.Const(cmCreateID, "RDMA_USER_CM_CMD_CREATE_ID"),
		abitest.Const(cmDestroyID, "RDMA_USER_CM_CMD_DESTROY_ID"),
		abitest.Const(cmBindIP, "RDMA_USER_CM_CMD_BIND_IP"),
		abitest.Const(cmResolveIP, "RDMA_USER_CM_CMD_RESOLVE_IP"),
		abitest.Const(cmResolveRoute, "RDMA_USER_CM_CMD_RESOLVE_ROUTE"),
		abitest.Const(cmQueryRoute, "RDMA_USER_CM_CMD_QUERY_ROUTE"),
		abitest.Const(cmConnect, "RDMA_USER_CM_CMD_CONNECT"),
		abitest.Const(cmListen, "RDMA_USER_CM_CMD_LISTEN"),
		abitest.Const(cmAccept, "RDMA_USER_CM_CMD_ACCEPT"),
		abitest.Const(cmReject, "RDMA_USER_CM_CMD_REJECT"),
		abitest.Const(cmDisconnect, "RDMA_USER_CM_CMD_DISCONNECT"),
		abitest.Const(cmInitQPAttr, "RDMA_USER_CM_CMD_INIT_QP_ATTR"),
		abitest.Const(cmGetEvent, "RDMA_USER_CM_CMD_GET_EVENT"),
		abitest.Const(cmSetOption, "RDMA_USER_CM_CMD_SET_OPTION"),
		abitest.Const(cmJoinIP, "RDMA_USER_CM_CMD_JOIN_IP_MCAST"),
		abitest.Const(cmOptionLevelID, "RDMA_OPTION_ID"),
		abitest.Const(cmOptionTOS, "RDMA_OPTION_ID_TOS"),
		abitest.Const(cmOptionAFOnly, "RDMA_OPTION_ID_AFONLY"),
		abitest.Const(PortSpaceTCP, "RDMA_PS_TCP"),
		abitest.Const(PortSpaceIB, "RDMA_PS_IB"),
		abitest.Const(PortSpaceUDP, "RDMA_PS_UDP"),
	)
}

// The kernel exports no header with these, so librdmacm's stands in.
func TestCMEventsMatchTheLibrary(t *testing.T) {
	abitest.Check(t, "rdma/rdma_cma.h",
		abitest.Const(CMUDQKey, "RDMA_UDP_QKEY"),
		abitest.Const(CMAddrResolved, "RDMA_CM_EVENT_ADDR_RESOLVED"),
		abitest.Const(CMAddrError, "RDMA_CM_EVENT_ADDR_ERROR"),
		abitest.Const(CMRouteResolved, "RDMA_CM_EVENT_ROUTE_RESOLVED"),
		abitest.Const(CMRouteError, "RDMA_CM_EVENT_ROUTE_ERROR"),
		abitest.Const(CMConnectRequest, "RDMA_CM_EVENT_CONNECT_REQUEST"),
		abitest.Const(CMConnectResponse, "RDMA_CM_EVENT_CONNECT_RESPONSE"),
		abitest.Const(CMConnectError, "RDMA_CM_EVENT_CONNECT_ERROR"),
		abitest.Const(CMUnreachable, "RDMA_CM_EVENT_UNREACHABLE"),
		abitest.Const(CMRejected, "RDMA_CM_EVENT_REJECTED"),
		abitest.Const(CMEstablished, "RDMA_CM_EVENT_ESTABLISHED"),
		abitest.Const(CMDisconnected, "RDMA_CM_EVENT_DISCONNECTED"),
		abitest.Const(CMDeviceRemoval, "RDMA_CM_EVENT_DEVICE_REMOVAL"),
		abitest.Const(CMMulticastJoin, "RDMA_CM_EVENT_MULTICAST_JOIN"),
		abitest.Const(CMMulticastError, "RDMA_CM_EVENT_MULTICAST_ERROR"),
		abitest.Const(CMAddrChange, "RDMA_CM_EVENT_ADDR_CHANGE"),
	)
}
