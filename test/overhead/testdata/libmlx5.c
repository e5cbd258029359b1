// libmlx5 does the benchmark's work through libibverbs and libmlx5. It reads lines
// of a work's name and a count, and answers each with the thread's processor time
// in nanoseconds. ../wire.go describes how completions are written.
#include <endian.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { DEPTH = 32, MESSAGE = 64, BATCH = 16 };

#define MUST(ok) do { if (!(ok)) { fprintf(stderr, "libmlx5: %s: %s\n", #ok, strerror(errno)); exit(1); } } while (0)

// An end is a QP with a CQ of its own, and the device's counters for them.
static struct end {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct mlx5dv_cq dcq;
	struct mlx5dv_qp dqp;
	uint32_t user_index, produced;
	uint16_t fetched, received;
} a, b;

static char buffer[4096];
static struct ibv_sge sge;

static void make_end(struct end *e, struct ibv_pd *pd, uint32_t user_index)
{
	MUST(e->cq = ibv_create_cq(pd->context, 2 * DEPTH, NULL, NULL, 0));
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_RC, .send_cq = e->cq, .recv_cq = e->cq,
		.cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1, .max_inline_data = MESSAGE},
	};
	MUST(e->qp = ibv_create_qp(pd, &init));
	struct ibv_port_attr port;
	MUST(!ibv_query_port(pd->context, 1, &port));
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = e->qp->qp_num,
		.ah_attr = {.port_num = 1, .dlid = port.lid},
	};
	MUST(!ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(e->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
				  IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY));
	struct mlx5dv_obj objects = {.qp = {e->qp, &e->dqp}, .cq = {e->cq, &e->dcq}};
	MUST(!mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ));
	e->user_index = user_index;
}

static inline void complete(struct end *e, uint32_t kind, uint32_t opcode, uint16_t counter, uint32_t length)
{
	volatile struct mlx5_cqe64 *cqe = (struct mlx5_cqe64 *)e->dcq.buf + (e->produced & (e->dcq.cqe_cnt - 1));
	cqe->srqn_uidx = htobe32(e->user_index);
	cqe->byte_cnt = htobe32(length);
	cqe->sop_drop_qpn = htobe32(opcode << 24 | e->qp->qp_num);
	cqe->wqe_counter = htobe16(counter);
	cqe->op_own = kind << 4 | !!(e->produced & e->dcq.cqe_cnt);
	e->produced++;
}

static __attribute__((noinline)) void arrive(struct end *e, uint32_t length)
{
	MUST(e->received != (uint16_t)be32toh(e->dqp.dbrec[MLX5_RCV_DBR]));
	complete(e, MLX5_CQE_RESP_SEND, 0, e->received++, length);
}

static __attribute__((noinline)) void carry(struct end *from, struct end *to)
{
	uint16_t posted = be32toh(from->dqp.dbrec[MLX5_SND_DBR]);
	while (from->fetched != posted) {
		struct mlx5_wqe_ctrl_seg *wqe = (void *)((char *)from->dqp.sq.buf + (from->fetched & (from->dqp.sq.wqe_cnt - 1)) * 64);
		if (to)
			arrive(to, be32toh(*(uint32_t *)(wqe + 1)) & ~MLX5_INLINE_SEG);
		if (wqe->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE)
			complete(from, MLX5_CQE_REQ, MLX5_OPCODE_SEND, from->fetched, 0);
		from->fetched += ((be32toh(wqe->qpn_ds) & 63) + 3) / 4;
	}
}

static inline void poll_one(struct end *e, uint64_t id)
{
	struct ibv_wc wc;
	MUST(ibv_poll_cq(e->cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS && wc.wr_id == id);
}

static void sends(long count, int flags)
{
	struct ibv_send_wr wr = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED | flags, .sg_list = &sge, .num_sge = 1}, *bad;
	for (long i = 0; i < count; i++) {
		wr.wr_id = i;
		MUST(!ibv_post_send(a.qp, &wr, &bad));
		carry(&a, NULL);
		poll_one(&a, i);
	}
}

static void batches(long count)
{
	struct ibv_send_wr wrs[BATCH], *bad;
	struct ibv_wc wcs[BATCH];
	for (int i = 0; i < BATCH; i++)
		wrs[i] = (struct ibv_send_wr){
			.wr_id = i, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED, .sg_list = &sge, .num_sge = 1,
			.next = i + 1 < BATCH ? &wrs[i + 1] : NULL,
		};
	for (long i = 0; i < count; i += BATCH) {
		MUST(!ibv_post_send(a.qp, wrs, &bad));
		carry(&a, NULL);
		MUST(ibv_poll_cq(a.cq, BATCH, wcs) == BATCH && wcs[BATCH - 1].wr_id == BATCH - 1);
	}
}

static void receives(long count)
{
	struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
	for (long i = 0; i < count; i++) {
		wr.wr_id = i;
		MUST(!ibv_post_recv(b.qp, &wr, &bad));
		arrive(&b, MESSAGE);
		poll_one(&b, i);
	}
}

static void empty_polls(long count)
{
	struct ibv_wc wc;
	for (long i = 0; i < count; i++)
		MUST(ibv_poll_cq(a.cq, 1, &wc) == 0);
}

static void messages(long count)
{
	struct ibv_recv_wr receive = {.sg_list = &sge, .num_sge = 1}, *bad_receive;
	struct ibv_send_wr send = {
		.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE, .sg_list = &sge, .num_sge = 1,
	}, *bad_send;
	for (long i = 0; i < count; i++) {
		receive.wr_id = send.wr_id = i;
		MUST(!ibv_post_recv(b.qp, &receive, &bad_receive));
		MUST(!ibv_post_send(a.qp, &send, &bad_send));
		carry(&a, &b);
		poll_one(&b, i);
		poll_one(&a, i);
	}
}

static long thread_time(void)
{
	struct timespec now;
	MUST(!clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now));
	return now.tv_sec * 1000000000 + now.tv_nsec;
}

int main(void)
{
	struct ibv_device **devices;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	MUST((devices = ibv_get_device_list(NULL)) && devices[0]);
	MUST(context = ibv_open_device(devices[0]));
	MUST(pd = ibv_alloc_pd(context));
	MUST(mr = ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE));
	sge = (struct ibv_sge){(uintptr_t)buffer, MESSAGE, mr->lkey};
	// libmlx5 numbers a context's QPs from zero, and finds a CQE's by that index.
	make_end(&a, pd, 0);
	make_end(&b, pd, 1);

	char work[16];
	long count;
	while (scanf("%15s %ld", work, &count) == 2) {
		long start = thread_time();
		if (!strcmp(work, "send"))
			sends(count, 0);
		else if (!strcmp(work, "inline"))
			sends(count, IBV_SEND_INLINE);
		else if (!strcmp(work, "batch"))
			batches(count);
		else if (!strcmp(work, "receive"))
			receives(count);
		else if (!strcmp(work, "empty"))
			empty_polls(count);
		else if (!strcmp(work, "message"))
			messages(count);
		else
			MUST(!"a known work");
		printf("%ld\n", thread_time() - start);
		fflush(stdout);
	}
	return 0;
}
