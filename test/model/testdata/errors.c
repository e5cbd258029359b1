// The cases in which a request, a CQ or the device fails.
#include "rig.h"

// fail_with checks that a failed request stops the QP, and that what follows it is flushed.
static void fail_with(struct ibv_send_wr wr, enum ibv_wc_status want)
{
	wr.wr_id = 1;
	wr.send_flags &= ~IBV_SEND_SIGNALED;
	post(a.qp, wr);
	post(a.qp, (struct ibv_send_wr){.wr_id = 2, .opcode = IBV_WR_SEND});
	struct ibv_wc wc = COMPLETION(&a, want);
	EQUAL(wc.wr_id, 1);
	EQUAL(wc.qp_num, a.qp->qp_num);
	EQUAL(COMPLETION(&a, IBV_WC_WR_FLUSH_ERR).wr_id, 2);
	EQUAL(state_of(a.qp), a.qp->qp_type == IBV_QPT_RC ? IBV_QPS_ERR : IBV_QPS_SQE);
}

CASE(errors)
{
	fill(a.memory, 100, 1);
	struct ibv_sge good = sge(&a, 0, 100), beyond = sge(&a, MEMORY - 99, 100), foreign = sge(&b, 0, 100), word = sge(&a, 0, 8);
	connect_pair(IBV_QPT_RC);
	fail_with(request(IBV_WR_RDMA_WRITE, &beyond, 1, 0), IBV_WC_LOC_PROT_ERR);
	connect_pair(IBV_QPT_UC);
	fail_with(request(IBV_WR_RDMA_WRITE, &foreign, 1, 0), IBV_WC_LOC_PROT_ERR);

	connect_pair(IBV_QPT_RC);
	receive_bytes(7, 100);
	fail_with(request(IBV_WR_RDMA_WRITE, &good, 1, MEMORY - 99), IBV_WC_REM_ACCESS_ERR);
	CHECK(await_event(&b, IBV_EVENT_QP_ACCESS_ERR).element.qp == b.qp);
	EQUAL(COMPLETION(&b, IBV_WC_WR_FLUSH_ERR).wr_id, 7);

	connect_pair(IBV_QPT_RC);
	fail_with(request(IBV_WR_ATOMIC_FETCH_AND_ADD, &word, 1, 4), IBV_WC_REM_INV_REQ_ERR);
	await_event(&b, IBV_EVENT_QP_REQ_ERR);

	connect_pair(IBV_QPT_RC);
	receive_bytes(8, 99);
	fail_with(request(IBV_WR_SEND, &good, 1, 0), IBV_WC_REM_INV_REQ_ERR);
	EQUAL(COMPLETION(&b, IBV_WC_LOC_LEN_ERR).wr_id, 8);

	connect_pair(IBV_QPT_RC);
	post_receive(&b, 9, &good, 1);
	fail_with(request(IBV_WR_SEND, &good, 1, 0), IBV_WC_REM_OP_ERR);
	EQUAL(COMPLETION(&b, IBV_WC_LOC_PROT_ERR).wr_id, 9);

	connect_pair(IBV_QPT_RC);
	set_state(b.qp, IBV_QPS_ERR);
	fail_with(request(IBV_WR_RDMA_WRITE, &good, 1, 0), IBV_WC_RETRY_EXC_ERR);
	receive_bytes(10, 100);
	EQUAL(COMPLETION(&b, IBV_WC_WR_FLUSH_ERR).wr_id, 10);
	CHECK(is_zero(b.memory, MEMORY));

	set_state(a.qp, IBV_QPS_RESET);
	set_state(b.qp, IBV_QPS_RESET);
	bring_up(a.qp, link_to(&a, &b, b.qp));
	bring_up(b.qp, link_to(&b, &a, a.qp));
	receive_bytes(11, 100);
	send_bytes(100);
	COMPLETION(&a, IBV_WC_SUCCESS);
	EQUAL(COMPLETION(&b, IBV_WC_SUCCESS).wr_id, 11);
	CHECK(holds(b.memory, 100, 1));
}

CASE(not_ready)
{
	fill(a.memory, 100, 1);
	connect_pair(IBV_QPT_RC);
	send_bytes(100);
	for (int i = 0; i < 20; i++) // each is a retry, and a count of 7 has no end
		CHECK(is_quiet(&a));
	receive_bytes(1, 100);
	COMPLETION(&a, IBV_WC_SUCCESS);
	COMPLETION(&b, IBV_WC_SUCCESS);
	CHECK(holds(b.memory, 100, 1));

	create_pair(IBV_QPT_RC);
	struct ibv_qp_attr link = link_to(&a, &b, b.qp);
	link.rnr_retry = 6;
	bring_up(a.qp, link);
	bring_up(b.qp, link_to(&b, &a, a.qp));
	fail_with(request(IBV_WR_SEND, NULL, 0, 0), IBV_WC_RNR_RETRY_EXC_ERR);
	EQUAL(state_of(b.qp), IBV_QPS_RTS);

	connect_pair(IBV_QPT_UC);
	send_bytes(100);
	COMPLETION(&a, IBV_WC_SUCCESS);
	REPORTS("drops", "\"no receive\":1");
}

CASE(overrun)
{
	OK(ibv_destroy_cq(b.cq));
	CHECK(b.cq = ibv_create_cq(b.context, 7, NULL, NULL, 0));
	connect_pair(IBV_QPT_RC);
	for (int i = 0; i < 9; i++) {
		CHECK(!has_event(b.context->async_fd));
		receive_bytes(i, 0);
		send_bytes(0);
		COMPLETION(&a, IBV_WC_SUCCESS);
	}
	CHECK(await_event(&b, IBV_EVENT_CQ_ERR).element.cq == b.cq);
	CHECK(await_event(&b, IBV_EVENT_QP_FATAL).element.qp == b.qp);
	for (int i = 0; i < 8; i++)
		EQUAL(COMPLETION(&b, IBV_WC_SUCCESS).wr_id, i);
	CHECK(is_quiet(&b));
}

static void reopen(void)
{
	close_side(&a);
	close_side(&b);
	control("restore %s", a.device);
	open_side(&a);
	open_side(&b);
	connect_pair(IBV_QPT_RC);
	receive_bytes(1, 100);
	send_bytes(100);
	COMPLETION(&b, IBV_WC_SUCCESS);
}

// Nothing is flushed, and everything can still be destroyed.
CASE(fatal)
{
	connect_pair(IBV_QPT_RC);
	receive_bytes(1, 100);
	control("fatal %s", a.device);
	await_event(&a, IBV_EVENT_DEVICE_FATAL);
	send_bytes(100);
	CHECK(is_quiet(&a) && is_quiet(&b));
	CHECK(!ibv_alloc_pd(a.context) && errno == EIO);
	reopen();
}

// With this variable, libibverbs takes EIO from a destroy for success.
CASE(removal)
{
	struct ibv_async_event event;
	struct ibv_cq *cq;
	void *owner;
	CHECK(getenv("RDMAV_ALLOW_DISASSOC_DESTROY"));
	connect_pair(IBV_QPT_RC);
	control("remove %s", a.device);
	await_event(&a, IBV_EVENT_DEVICE_FATAL);
	CHECK(ibv_get_async_event(a.context, &event) && errno == EIO);
	CHECK(ibv_get_cq_event(a.channel, &cq, &owner) && errno == EIO);
	CHECK(!ibv_alloc_pd(a.context) && errno == EIO);
	send_bytes(100);
	CHECK(is_quiet(&a));
	reopen();
}
