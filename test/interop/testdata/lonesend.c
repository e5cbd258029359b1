// Usage: lonesend DEVICE GID-INDEX ADDRESS
// Posts one empty send to a QP that does not exist, with one retry after a millisecond, and
// prints its completion's status, or "no completion" after three seconds.
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(x) do { if (!(x)) { perror(#x); exit(1); } } while (0)

int main(int argc, char **argv)
{
	MUST(argc == 4);
	struct ibv_device **device = ibv_get_device_list(NULL);
	MUST(device);
	while (*device && strcmp(ibv_get_device_name(*device), argv[1]))
		device++;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	MUST(*device && (context = ibv_open_device(*device)));
	MUST((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 2, NULL, NULL, 0)));
	struct ibv_qp_init_attr init = {.qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1}};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	MUST(qp);

	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = 77, .timeout = 8, .retry_cnt = 1,
		.ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = atoi(argv[2]), .hop_limit = 64}},
	};
	MUST(inet_pton(AF_INET6, argv[3], attr.ah_attr.grh.dgid.raw) == 1);
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				       IBV_QP_MAX_QP_RD_ATOMIC));

	struct ibv_send_wr send = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;
	MUST(!ibv_post_send(qp, &send, &bad));
	struct ibv_wc wc;
	int polled = 0;
	for (int i = 0; i < 30 && !(polled = ibv_poll_cq(cq, 1, &wc)); i++)
		usleep(100000);
	MUST(polled >= 0);
	puts(polled ? ibv_wc_status_str(wc.status) : "no completion");
	MUST(!ibv_destroy_qp(qp));
	return 0;
}
