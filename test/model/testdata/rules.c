// The cases that break a rule of the driver interface, as a faulty provider would.
#include "rig.h"
#include <arpa/inet.h>
#include <infiniband/mlx5dv.h>
#include <rdma/mlx5-abi.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

// create_cq sends the command by write, with the driver's data as given.
static int create_cq(struct mlx5_ib_create_cq driver)
{
	struct {
		struct ib_uverbs_create_cq_resp core;
		struct mlx5_ib_create_cq_resp driver;
	} response;
	struct {
		struct ib_uverbs_cmd_hdr header;
		struct ib_uverbs_create_cq core;
		struct mlx5_ib_create_cq driver;
	} command = {
		{IB_USER_VERBS_CMD_CREATE_CQ, sizeof command / 4, sizeof response / 4},
		{.response = (uintptr_t)&response, .cqe = 1, .comp_channel = -1},
		driver,
	};
	return write(a.context->cmd_fd, &command, sizeof command) < 0 ? errno : 0;
}

CASE(commands)
{
	uintptr_t page = ((uintptr_t)a.memory + 0xffff) & ~0xffff;
	EQUAL(create_cq((struct mlx5_ib_create_cq){page, page + 4096, 64, .flags = 0x80}), EINVAL);
	REPORTS("violations", "CREATE_CQ: unknown flags 0x80");
	EQUAL(create_cq((struct mlx5_ib_create_cq){page, page + 4096, 64, .flags = MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX, .uar_page_index = 1}), EINVAL);
	REPORTS("violations", "CREATE_CQ: no UAR of this context");

	create_pair(IBV_QPT_RC);
	struct ibv_qp_attr link = link_to(&a, &b, b.qp);
	int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	link.qp_state = IBV_QPS_INIT;
	EQUAL(ibv_modify_qp(a.qp, &link, mask & ~IBV_QP_PORT), EINVAL);
	EQUAL(ibv_modify_qp(a.qp, &link, mask | IBV_QP_QKEY), EINVAL);
	link.pkey_index = 8;
	EQUAL(ibv_modify_qp(a.qp, &link, mask), EINVAL);
	link.qp_state = IBV_QPS_RTS;
	EQUAL(ibv_modify_qp(a.qp, &link, IBV_QP_STATE), EINVAL);
	EQUAL(state_of(a.qp), IBV_QPS_RESET);

	EQUAL(ibv_dealloc_pd(a.pd), EBUSY);
	EQUAL(ibv_destroy_cq(a.cq), EBUSY);
	CHECK(!ibv_reg_mr(a.pd, a.memory, 1, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
	CHECK(!ibv_reg_mr(a.pd, "constant", 1, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
	CHECK(!ibv_reg_mr(a.pd, (void *)4096, 1, 0) && errno == EFAULT);
}

CASE(injected)
{
	control("fail-creation 2 %d", ENOMEM);
	OK(ibv_dealloc_pd(ibv_alloc_pd(a.context)));
	CHECK(!ibv_alloc_pd(a.context) && errno == ENOMEM);
	OK(ibv_dealloc_pd(ibv_alloc_pd(a.context)));

	control("fail QUERY_PORT 1 %d", EIO);
	EQUAL(ibv_query_port(a.context, a.port, &a.attr), EIO);
	OK(ibv_query_port(a.context, a.port, &a.attr));

	control("limit-objects %d 1", getppid());
	OK(ibv_dealloc_pd(ibv_alloc_pd(a.context)));
	control("limit-objects %d 1", getpid());
	CHECK(!ibv_alloc_pd(a.context) && errno == EAGAIN);
	control("reset");
	OK(ibv_dealloc_pd(ibv_alloc_pd(a.context)));
}

// Each registration counts all the pages that it touches.
CASE(pins)
{
	long page = getpagesize(), before = pinned();
	uint8_t *border = a.memory + 2 * page - (uintptr_t)a.memory % page;
	struct ibv_mr *two = ibv_reg_mr(a.pd, border - 1, 2, 0), *one = ibv_reg_mr(a.pd, border, page, 0);
	EQUAL(pinned() - before, 3 * page);
	OK(ibv_dereg_mr(two));
	OK(ibv_dereg_mr(one));
	EQUAL(pinned(), before);
}

// This needs a user without CAP_IPC_LOCK.
CASE(memlock)
{
	rlim_t limit = pinned() + getpagesize();
	OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit, limit}));
	struct ibv_mr *last = ibv_reg_mr(a.pd, a.memory, 1, 0);
	CHECK(last);
	CHECK(!ibv_reg_mr(a.pd, a.memory, 1, 0) && errno == ENOMEM);
	OK(ibv_dereg_mr(last));
}

static struct mlx5dv_qp queue;

// build_write connects a new pair, and puts a write of 100 bytes first in a's send queue.
static struct mlx5_wqe_ctrl_seg *build_write(uint16_t index)
{
	connect_pair(IBV_QPT_RC);
	queue = (struct mlx5dv_qp){0};
	OK(mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {a.qp, &queue}}, MLX5DV_OBJ_QP));
	fill(a.memory, 100, 1);
	memset(b.memory, 0, 100);
	struct {
		struct mlx5_wqe_ctrl_seg control;
		struct mlx5_wqe_raddr_seg remote;
		struct mlx5_wqe_data_seg data;
	} *wqe = queue.sq.buf;
	mlx5dv_set_ctrl_seg(&wqe->control, index, MLX5_OPCODE_RDMA_WRITE, 0, a.qp->qp_num, 0, 3, 0, 0);
	wqe->remote = (struct mlx5_wqe_raddr_seg){htobe64((uintptr_t)b.memory), htonl(b.mr->rkey)};
	mlx5dv_set_data_seg(&wqe->data, 100, a.mr->lkey, (uintptr_t)a.memory);
	return &wqe->control;
}

static void set_record(uint32_t counter) { __atomic_store_n(&queue.dbrec[MLX5_SND_DBR], htonl(counter), __ATOMIC_SEQ_CST); }

static void ring(const void *wqe)
{
	uint64_t start;
	memcpy(&start, wqe, sizeof start);
	__atomic_store_n((uint64_t *)queue.bf.reg, start, __ATOMIC_RELEASE);
	control("sync");
}

CASE(doorbell)
{
	struct mlx5_wqe_ctrl_seg *wqe = build_write(0);
	set_record(1);
	CHECK(is_quiet(&a) && is_zero(b.memory, 100));
	ring(wqe);
	CHECK(holds(b.memory, 100, 1));

	ring(build_write(0));
	REPORTS("violations", "came with the record at 0");
	CHECK(is_zero(b.memory, 100));

	wqe = build_write(5);
	set_record(1);
	ring((uint32_t[]){htonl(MLX5_OPCODE_RDMA_WRITE), wqe->qpn_ds});
	REPORTS("violations", "its index is not its place in the queue");
	CHECK(is_zero(b.memory, 100));

	wqe = build_write(0);
	set_record(queue.sq.wqe_cnt + 1);
	ring(wqe);
	REPORTS("violations", "the send record went from 0");

	ring((uint32_t[]){htonl(MLX5_OPCODE_RDMA_WRITE), htonl(0x777777 << 8)});
	REPORTS("violations", "names no QP");
}

// The violation is left for the model's exit status.
CASE(unmapped)
{
	connect_pair(IBV_QPT_RC);
	void *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = ibv_reg_mr(a.pd, page, 4096, 0);
	CHECK(mr);
	OK(munmap(page, 4096));
	post(a.qp, request(IBV_WR_RDMA_WRITE, &(struct ibv_sge){(uintptr_t)page, 100, mr->lkey}, 1, 0));
	COMPLETION(&a, IBV_WC_SUCCESS);
	OK(ibv_dereg_mr(mr));
}

// This holds a connected pair until its input ends.
CASE(hold)
{
	connect_pair(IBV_QPT_RC);
	puts("connected");
	fflush(stdout);
	EQUAL(getchar(), EOF);
}
