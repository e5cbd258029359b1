// verify drives the model through libmlx5 and checks every byte and status.
//
//	verify CASE DEVICE PORT PEER_DEVICE PEER_PORT GID_INDEX
//
// A negative index stands for no GRH.
#include "rig.h"
#include <poll.h>
#include <stdarg.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { PATIENCE_SECONDS = 60 };

struct side a, b;
static int global;

void check_equal(long long got, long long want, const char *what, const char *file, int line)
{
	if (got == want)
		return;
	fprintf(stderr, "%s:%d: %s is %lld (%#llx), want %lld; errno: %s\n", file, line, what, got, got, want, strerror(errno));
	exit(1);
}

void open_side(struct side *s)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	CHECK(list);
	for (struct ibv_device **d = list; *d; d++)
		if (!strcmp(ibv_get_device_name(*d), s->device))
			s->context = ibv_open_device(*d);
	ibv_free_device_list(list);
	CHECK(s->context);
	OK(ibv_query_port(s->context, s->port, &s->attr));
	OK(ibv_query_gid(s->context, s->port, s->gid_index, &s->gid));
	CHECK(s->pd = ibv_alloc_pd(s->context));
	CHECK(s->channel = ibv_create_comp_channel(s->context));
	CHECK(s->cq = ibv_create_cq(s->context, 4 * DEPTH - 1, s, s->channel, 0));
	CHECK(s->memory = calloc(1, MEMORY));
	CHECK(s->mr = ibv_reg_mr(s->pd, s->memory, MEMORY, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE));
}

void close_side(struct side *s)
{
	if (!s->context)
		return;
	if (s->qp)
		OK(ibv_destroy_qp(s->qp));
	if (s->srq)
		OK(ibv_destroy_srq(s->srq));
	OK(ibv_dereg_mr(s->mr));
	OK(ibv_destroy_cq(s->cq));
	OK(ibv_destroy_comp_channel(s->channel));
	OK(ibv_dealloc_pd(s->pd));
	OK(ibv_close_device(s->context));
	free(s->memory);
	*s = (struct side){.device = s->device, .port = s->port, .gid_index = s->gid_index};
}

struct ibv_qp *create_qp(struct side *s, enum ibv_qp_type type)
{
	struct ibv_qp_init_attr init = {
		.send_cq = s->cq, .recv_cq = s->cq, .srq = s->srq, .qp_type = type,
		.cap = {DEPTH, s->srq ? 0 : DEPTH, SGES, s->srq ? 0 : SGES, INLINE},
	};
	struct ibv_qp *qp = ibv_create_qp(s->pd, &init);
	CHECK(qp);
	return qp;
}

struct ibv_qp_attr link_to(struct side *from, struct side *to, struct ibv_qp *peer)
{
	return (struct ibv_qp_attr){
		.port_num = from->port, .qkey = QKEY, .qp_access_flags = REMOTE, .path_mtu = from->attr.active_mtu,
		.dest_qp_num = peer->qp_num, .rq_psn = 0xfffff0, .sq_psn = 0xfffff0,
		.max_rd_atomic = 4, .max_dest_rd_atomic = 4, .min_rnr_timer = 1, .timeout = 8, .retry_cnt = 2, .rnr_retry = 7,
		.ah_attr = {
			.dlid = to->attr.lid, .port_num = from->port, .is_global = global,
			.grh = {.dgid = to->gid, .sgid_index = from->gid_index, .hop_limit = 1},
		},
	};
}

void bring_up(struct ibv_qp *qp, struct ibv_qp_attr link)
{
	int rc = qp->qp_type == IBV_QPT_RC, ud = qp->qp_type == IBV_QPT_UD;
	link.qp_state = IBV_QPS_INIT;
	OK(ibv_modify_qp(qp, &link, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)));
	link.qp_state = IBV_QPS_RTR;
	OK(ibv_modify_qp(qp, &link, IBV_QP_STATE | (ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
				    (rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0)));
	link.qp_state = IBV_QPS_RTS;
	OK(ibv_modify_qp(qp, &link, IBV_QP_STATE | IBV_QP_SQ_PSN |
				    (rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0)));
}

void set_state(struct ibv_qp *qp, enum ibv_qp_state state)
{
	OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE));
}

enum ibv_qp_state state_of(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	OK(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
	return attr.qp_state;
}

void create_pair(enum ibv_qp_type type)
{
	if (a.qp) {
		OK(ibv_destroy_qp(a.qp));
		OK(ibv_destroy_qp(b.qp));
	}
	a.qp = create_qp(&a, type);
	b.qp = create_qp(&b, type);
}

void connect_pair(enum ibv_qp_type type)
{
	create_pair(type);
	bring_up(a.qp, link_to(&a, &b, b.qp));
	bring_up(b.qp, link_to(&b, &a, a.qp));
}

struct ibv_sge sge(struct side *s, size_t offset, uint32_t length)
{
	return (struct ibv_sge){(uintptr_t)s->memory + offset, length, s->mr->lkey};
}

struct ibv_send_wr request(enum ibv_wr_opcode opcode, struct ibv_sge *list, int count, size_t offset)
{
	struct ibv_send_wr wr = {.opcode = opcode, .sg_list = list, .num_sge = count, .send_flags = IBV_SEND_SIGNALED};
	if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr.wr.atomic.remote_addr = (uintptr_t)b.memory + offset;
		wr.wr.atomic.rkey = b.mr->rkey;
	} else {
		wr.wr.rdma.remote_addr = (uintptr_t)b.memory + offset;
		wr.wr.rdma.rkey = b.mr->rkey;
	}
	return wr;
}

void post(struct ibv_qp *qp, struct ibv_send_wr wr)
{
	struct ibv_send_wr *bad;
	OK(ibv_post_send(qp, &wr, &bad));
}

void post_receive(struct side *s, uint64_t id, struct ibv_sge *list, int count)
{
	struct ibv_recv_wr wr = {.wr_id = id, .sg_list = list, .num_sge = count}, *bad;
	OK(s->srq ? ibv_post_srq_recv(s->srq, &wr, &bad) : ibv_post_recv(s->qp, &wr, &bad));
}

void send_bytes(uint32_t length)
{
	struct ibv_sge from = sge(&a, 0, length);
	post(a.qp, request(IBV_WR_SEND, &from, 1, 0));
}

void receive_bytes(uint64_t id, uint32_t length)
{
	struct ibv_sge to = sge(&b, 0, length);
	post_receive(&b, id, &to, 1);
}

struct ibv_wc await_completion(struct side *s, enum ibv_wc_status want, const char *file, int line)
{
	struct ibv_wc wc;
	int found;
	for (time_t end = time(NULL) + PATIENCE_SECONDS; !(found = ibv_poll_cq(s->cq, 1, &wc)) && time(NULL) < end;)
		usleep(30);
	check_equal(found, 1, "the number of completions", file, line);
	check_equal(wc.status, want, "the completion's status", file, line);
	return wc;
}

int is_quiet(struct side *s)
{
	struct ibv_wc wc;
	control("sync");
	return ibv_poll_cq(s->cq, 1, &wc) == 0;
}

int has_event(int fd)
{
	control("sync");
	return poll(&(struct pollfd){fd, POLLIN}, 1, 0);
}

struct ibv_async_event await_event(struct side *s, enum ibv_event_type want)
{
	struct ibv_async_event event;
	EQUAL(poll(&(struct pollfd){s->context->async_fd, POLLIN}, 1, 1000 * PATIENCE_SECONDS), 1);
	OK(ibv_get_async_event(s->context, &event));
	ibv_ack_async_event(&event);
	EQUAL(event.event_type, want);
	return event;
}

// pattern is never zero, and has no short period.
static uint8_t pattern(size_t i, uint32_t seed)
{
	uint32_t x = (i + 1) * 2654435761u + seed * 40503u;
	return (x ^ x >> 15) * 2246822519u % 255 + 1;
}

void fill(uint8_t *memory, size_t length, uint32_t seed)
{
	for (size_t i = 0; i < length; i++)
		memory[i] = pattern(i, seed);
}

int holds(const uint8_t *memory, size_t length, uint32_t seed)
{
	for (size_t i = 0; i < length; i++)
		if (memory[i] != pattern(i, seed))
			return 0;
	return 1;
}

int is_zero(const uint8_t *memory, size_t length)
{
	return !length || (!memory[0] && !memcmp(memory, memory + 1, length - 1));
}

const char *control(const char *format, ...)
{
	static FILE *answers;
	static char *answer;
	static size_t size;
	if (!answers) {
		struct sockaddr_un address = {AF_UNIX};
		CHECK(getenv("PURERDMA_MODEL"));
		snprintf(address.sun_path, sizeof address.sun_path, "%s", getenv("PURERDMA_MODEL"));
		CHECK(answers = fdopen(socket(AF_UNIX, SOCK_STREAM, 0), "r"));
		OK(connect(fileno(answers), (struct sockaddr *)&address, sizeof address));
	}
	va_list arguments;
	va_start(arguments, format);
	vdprintf(fileno(answers), format, arguments);
	va_end(arguments);
	dprintf(fileno(answers), "\n");
	CHECK(getline(&answer, &size, answers) > 0);
	check_equal(strncmp(answer, "ok", 2), 0, answer, __FILE__, __LINE__);
	return answer;
}

void check_report(const char *request, const char *text, const char *file, int line)
{
	const char *answer = control("%s", request);
	if (strstr(answer, text))
		return;
	fprintf(stderr, "%s:%d: the answer to \"%s\" lacks %s: %s", file, line, request, text, answer);
	exit(1);
}

// The total comes first in the answer.
long pinned(void)
{
	const char *name = "\"PinnedBytes\":";
	return atol(strstr(control("counts"), name) + strlen(name));
}

int main(int argc, char **argv)
{
	extern const struct test_case __start_cases[], __stop_cases[];
	EQUAL(argc, 7);
	global = atoi(argv[6]) >= 0;
	a = (struct side){argv[2], atoi(argv[3]), global ? atoi(argv[6]) : 0};
	b = (struct side){argv[4], atoi(argv[5]), a.gid_index};
	for (const struct test_case *c = __start_cases; c < __stop_cases; c++) {
		if (strcmp(c->name, argv[1]))
			continue;
		open_side(&a);
		open_side(&b);
		c->run();
		close_side(&a);
		close_side(&b);
		return 0;
	}
	fprintf(stderr, "there is no case %s\n", argv[1]);
	return 1;
}
