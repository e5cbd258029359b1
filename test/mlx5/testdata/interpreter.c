// interpreter carries out instructions through libibverbs and libmlx5.
// ../interpreter_test.go describes them, and carries them out through uverbs.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <endian.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SLOTS = 64, MOST_STAGED = 1024, MOST_SGES = 32 };

static struct ibv_context *context;
static struct ibv_comp_channel *channel;
static struct ibv_pd *pd, *other_pd;
static struct ibv_mr *mr, *region;
static struct ibv_cq *cqs[SLOTS];
static struct ibv_qp *qps[SLOTS];
static struct ibv_srq *srq;
static struct ibv_ah *ahs[SLOTS];
static struct ibv_mw *mw;
static unsigned char *memory;

static struct {
	struct ibv_send_wr send;
	struct ibv_recv_wr recv;
	struct ibv_sge sges[MOST_SGES];
	struct ibv_mw mw; // libmlx5 reads a bind's present key from the window
} staged[MOST_STAGED];
static int staged_count;

static char *line, *operands;

static uint64_t next(void) { return strtoull(operands, &operands, 10); }
static void answer(uint64_t value) { printf(" %" PRIu64, value); }

static void must(int ok)
{
	if (!ok) {
		fprintf(stderr, "libmlx5: %s: %s\n", line, strerror(errno));
		exit(1);
	}
}

static void must_succeed(int error)
{
	errno = error;
	must(error == 0);
}

static void do_open(void)
{
	char name[32];
	snprintf(name, sizeof name, "mlx5_%" PRIu64, next());
	struct ibv_device **devices = ibv_get_device_list(NULL);
	must(devices != NULL);
	for (int i = 0; devices[i]; i++)
		if (strcmp(ibv_get_device_name(devices[i]), name) == 0)
			context = ibv_open_device(devices[i]);
	must(context != NULL);
	void *address = (void *)next();
	size_t size = next();
	memory = mmap(address, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
	must(memory == address);
	uint64_t state = next();
	for (size_t i = 0; i < size; i++) {
		state = state * 6364136223846793005u + 1;
		memory[i] = state >> 56;
	}
	must((channel = ibv_create_comp_channel(context)) != NULL);
	must((pd = ibv_alloc_pd(context)) != NULL);
	must((mr = ibv_reg_mr(pd, memory, size, (unsigned)next())) != NULL);
	answer(mr->lkey);
	answer(mr->rkey);
}

static void answer_region(void)
{
	must(region != NULL);
	answer(region->lkey);
	answer(region->rkey);
}

static void do_register(void)
{
	uint64_t offset = next(), size = next(), address = next();
	region = ibv_reg_mr_iova2(pd, memory + offset, size, address, next());
	answer_region();
}

static void do_dmabuf(void)
{
	uint64_t offset = next(), size = next(), address = next();
	int fd = memfd_create("dma-buf", 0);
	must(fd >= 0 && ftruncate(fd, offset + size) == 0);
	region = ibv_reg_dmabuf_mr(pd, offset, size, address, fd, next());
	answer_region();
	close(fd);
}

// libibverbs wants zeros for what stays, and uverbs finds out by itself what changes.
static void do_reregister(void)
{
	int flags = next(), other = next();
	uint64_t offset = next(), size = next(), access = next();
	if (other && !other_pd)
		must((other_pd = ibv_alloc_pd(context)) != NULL);
	int moves = flags & IBV_REREG_MR_CHANGE_TRANSLATION;
	must(ibv_rereg_mr(region, flags, flags & IBV_REREG_MR_CHANGE_PD ? (other ? other_pd : pd) : NULL,
			  moves ? memory + offset : NULL, moves ? size : 0, flags & IBV_REREG_MR_CHANGE_ACCESS ? access : 0) == 0);
	answer_region();
}

static void do_close_region(void)
{
	must_succeed(ibv_dereg_mr(region));
	if (other_pd)
		must_succeed(ibv_dealloc_pd(other_pd));
	other_pd = NULL;
}

static void do_gid(void)
{
	union ibv_gid gid;
	int port = next(), index = next();
	must(ibv_query_gid(context, port, index, &gid) == 0);
	answer(be64toh(gid.global.subnet_prefix));
	answer(be64toh(gid.global.interface_id));
}

static void do_digest(void)
{
	uint64_t hash = 14695981039346656037u;
	for (size_t i = 0, size = next(); i < size; i++)
		hash = (hash ^ memory[i]) * 1099511628211u;
	answer(hash);
}

static void do_cq(void)
{
	struct ibv_cq **cq = &cqs[next()];
	must((*cq = ibv_create_cq(context, next(), NULL, channel, 0)) != NULL);
	answer((*cq)->cqe);
}

static void do_resize(void)
{
	struct ibv_cq *cq = cqs[next()];
	must_succeed(ibv_resize_cq(cq, next()));
	// libmlx5 tells the device only at a poll that it has passed the old ring's last entry.
	must(ibv_poll_cq(cq, 0, NULL) == 0);
	answer(cq->cqe);
}

static void do_srq(void)
{
	struct ibv_srq_init_attr init = {0};
	init.attr.max_wr = next();
	init.attr.max_sge = next();
	must((srq = ibv_create_srq(pd, &init)) != NULL);
	answer(init.attr.max_wr);
}

static void do_limit(void)
{
	struct ibv_srq_attr attr = {.srq_limit = next()};
	must_succeed(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT));
}

static void do_qp(void)
{
	struct ibv_qp **qp = &qps[next()];
	struct ibv_qp_init_attr init = {0};
	init.qp_type = next();
	init.send_cq = cqs[next()];
	init.recv_cq = cqs[next()];
	init.srq = next() ? srq : NULL;
	init.sq_sig_all = next();
	init.cap.max_send_wr = next();
	init.cap.max_recv_wr = next();
	init.cap.max_send_sge = next();
	init.cap.max_recv_sge = next();
	init.cap.max_inline_data = next();
	must((*qp = ibv_create_qp(pd, &init)) != NULL);
	answer((*qp)->qp_num);
	answer(init.cap.max_recv_wr);
	answer(init.cap.max_recv_sge);
	answer(init.cap.max_inline_data);
}

static void read_path(struct ibv_ah_attr *path)
{
	path->port_num = next();
	path->grh.dgid.global.subnet_prefix = htobe64(next());
	path->grh.dgid.global.interface_id = htobe64(next());
	path->is_global = path->grh.dgid.global.interface_id != 0;
	path->grh.sgid_index = next();
	path->dlid = next();
	path->grh.hop_limit = next();
	path->grh.traffic_class = next();
	path->grh.flow_label = next();
	path->sl = next();
	path->src_path_bits = next();
	path->static_rate = next();
}

static void do_modify(void)
{
	struct ibv_qp *qp = qps[next()];
	struct ibv_qp_attr attr = {
		.path_mtu = IBV_MTU_1024, .max_rd_atomic = 4, .max_dest_rd_atomic = 4,
		.timeout = 14, .retry_cnt = 6, .rnr_retry = 7, .min_rnr_timer = 12,
	};
	int mask = next();
	attr.qp_state = next();
	attr.qp_access_flags = next();
	attr.qkey = next();
	attr.dest_qp_num = next();
	attr.sq_psn = attr.rq_psn = next();
	read_path(&attr.ah_attr);
	attr.port_num = attr.ah_attr.port_num;
	must_succeed(ibv_modify_qp(qp, &attr, mask));
}

static void do_ah(void)
{
	struct ibv_ah **ah = &ahs[next()];
	struct ibv_ah_attr path = {0};
	read_path(&path);
	must((*ah = ibv_create_ah(pd, &path)) != NULL);
}

static void do_mw(void)
{
	must((mw = ibv_alloc_mw(pd, next())) != NULL);
	answer(mw->rkey);
}

static int read_sges(struct ibv_sge *sges)
{
	int count = next();
	for (int i = 0; i < count; i++) {
		sges[i].addr = next();
		sges[i].length = next();
		sges[i].lkey = next();
	}
	return count;
}

static void do_send(void)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ,
		IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_BIND_MW, IBV_WR_LOCAL_INV, IBV_WR_SEND_WITH_INV,
	};
	int copies = next();
	struct ibv_send_wr wr = {.sg_list = staged[staged_count].sges};
	wr.wr_id = next();
	wr.opcode = opcodes[next()];
	wr.send_flags = next();
	uint64_t address = next(), key = next(), imm = next(), compare = next(), operand = next();
	wr.wr.rdma.remote_addr = address;
	wr.wr.rdma.rkey = key;
	wr.imm_data = htonl(imm);
	if (wr.opcode == IBV_WR_LOCAL_INV || wr.opcode == IBV_WR_SEND_WITH_INV)
		wr.invalidate_rkey = key;
	if (wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.rkey = key;
		wr.wr.atomic.compare_add = wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? compare : operand;
		wr.wr.atomic.swap = operand;
	}
	if (next())
		wr.send_flags |= IBV_SEND_INLINE;
	wr.num_sge = read_sges(wr.sg_list);
	if (wr.opcode == IBV_WR_BIND_MW) {
		wr.bind_mw.mw = &staged[staged_count].mw;
		*wr.bind_mw.mw = *mw;
		wr.bind_mw.mw->rkey = key;
		wr.bind_mw.rkey = next();
		wr.bind_mw.bind_info.mr = mr;
		wr.bind_mw.bind_info.addr = address;
		wr.bind_mw.bind_info.length = next();
		wr.bind_mw.bind_info.mw_access_flags = next();
	} else if (*operands == ' ') {
		wr.wr.ud.ah = ahs[next()];
		wr.wr.ud.remote_qpn = next();
		wr.wr.ud.remote_qkey = next();
	}
	for (; copies > 0; copies--, wr.wr_id++)
		staged[staged_count++].send = wr;
}

static void do_recv(void)
{
	int copies = next();
	struct ibv_recv_wr wr = {.wr_id = next(), .sg_list = staged[staged_count].sges};
	wr.num_sge = read_sges(wr.sg_list);
	for (; copies > 0; copies--, wr.wr_id++)
		staged[staged_count++].recv = wr;
}

static void answer_post(int error)
{
	must_succeed(error == ENOMEM ? 0 : error);
	answer(error == 0);
	staged_count = 0;
}

static void do_post_sends(void)
{
	struct ibv_send_wr *bad;
	for (int i = 1; i < staged_count; i++)
		staged[i - 1].send.next = &staged[i].send;
	answer_post(ibv_post_send(qps[next()], &staged[0].send, &bad));
}

static void do_post_recvs(void)
{
	struct ibv_qp *qp = qps[next()];
	struct ibv_recv_wr *bad;
	for (int i = 1; i < staged_count; i++)
		staged[i - 1].recv.next = &staged[i].recv;
	answer_post(qp->srq ? ibv_post_srq_recv(srq, &staged[0].recv, &bad) : ibv_post_recv(qp, &staged[0].recv, &bad));
}

static void answer_poll(struct ibv_cq *cq, int most)
{
	static struct ibv_wc wcs[MOST_STAGED];
	int count = ibv_poll_cq(cq, most, wcs);
	must(count >= 0);
	for (struct ibv_wc *wc = wcs; wc < wcs + count; wc++) {
		int invalidated = !!(wc->wc_flags & IBV_WC_WITH_INV);
		answer(wc->wr_id);
		answer(wc->status);
		answer(wc->qp_num);
		answer(wc->opcode);
		answer((wc->wc_flags & ~IBV_WC_WITH_INV) | invalidated << 2); // the kernel's number for it
		answer(wc->byte_len);
		answer(ntohl(wc->imm_data));
		answer(wc->invalidated_rkey);
		answer(wc->src_qp);
		answer(wc->slid);
		answer(wc->sl);
		answer(wc->dlid_path_bits);
		answer(wc->vendor_err);
	}
}

static void do_poll(void)
{
	struct ibv_cq *cq = cqs[next()];
	answer_poll(cq, next());
}

static void do_sleep(void)
{
	struct ibv_cq *cq = cqs[next()];
	must_succeed(ibv_req_notify_cq(cq, next()));
}

static void do_wake(void)
{
	struct ibv_cq *cq;
	void *unused;
	must(ibv_get_cq_event(channel, &cq, &unused) == 0);
	ibv_ack_cq_events(cq, 1);
	answer_poll(cq, 1);
}

static void do_close_qp(void) { must_succeed(ibv_destroy_qp(qps[next()])); }
static void do_close_ah(void) { must_succeed(ibv_destroy_ah(ahs[next()])); }
static void do_close_cq(void) { must_succeed(ibv_destroy_cq(cqs[next()])); }
static void do_close_mw(void) { must_succeed(ibv_dealloc_mw(mw)); }

static void do_close(void)
{
	must_succeed(ibv_destroy_srq(srq));
	must_succeed(ibv_dereg_mr(mr));
	must_succeed(ibv_dealloc_pd(pd));
	must_succeed(ibv_destroy_comp_channel(channel));
	must(ibv_close_device(context) == 0);
}

#define INSTRUCTION(name) {#name, do_##name}

int main(void)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} instructions[] = {
		INSTRUCTION(open), INSTRUCTION(gid), INSTRUCTION(digest), INSTRUCTION(cq), INSTRUCTION(resize),
		INSTRUCTION(srq), INSTRUCTION(limit), INSTRUCTION(qp), INSTRUCTION(modify), INSTRUCTION(ah),
		INSTRUCTION(mw), INSTRUCTION(send), INSTRUCTION(recv), INSTRUCTION(post_sends), INSTRUCTION(post_recvs),
		INSTRUCTION(poll), INSTRUCTION(sleep), INSTRUCTION(wake), INSTRUCTION(close_qp), INSTRUCTION(close_ah),
		INSTRUCTION(close_cq), INSTRUCTION(close_mw), INSTRUCTION(close), INSTRUCTION(register),
		INSTRUCTION(dmabuf), INSTRUCTION(reregister), INSTRUCTION(close_region), {0},
	};
	size_t capacity = 0;
	while (getline(&line, &capacity, stdin) > 0) {
		size_t length = strcspn(line, " \n");
		operands = line + length;
		int i = 0;
		while (instructions[i].name && (strncmp(instructions[i].name, line, length) || instructions[i].name[length]))
			i++;
		must_succeed(instructions[i].name ? 0 : ENOSYS);
		instructions[i].run();
		if (instructions[i].run != do_send && instructions[i].run != do_recv) {
			putchar('\n');
			fflush(stdout);
		}
	}
	return 0;
}
