// What the cases of the program "verify" share. A failed check ends the process.
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EQUAL(got, want) check_equal((long long)(got), (long long)(want), #got, __FILE__, __LINE__)
#define CHECK(condition) check_equal(!!(condition), 1, #condition, __FILE__, __LINE__)
#define OK(call) check_equal((call), 0, #call, __FILE__, __LINE__)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))
void check_equal(long long got, long long want, const char *what, const char *file, int line);

// CASE defines a case that main finds by its name.
struct test_case {
	const char *name;
	void (*run)(void);
};
#define CASE(name)                                                                                        \
	static void case_##name(void);                                                                    \
	__attribute__((used, section("cases"))) static const struct test_case entry_##name = {#name, case_##name}; \
	static void case_##name(void)

enum { MEMORY = 1 << 19, GRH = 40, QKEY = 0x1234, DEPTH = 64, SGES = 4, INLINE = 200 };
enum { REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };

// A side has a context of its own, a region, and one CQ for both queues of its QP.
struct side {
	const char *device;
	uint8_t port, gid_index;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *memory;
	struct ibv_port_attr attr;
	union ibv_gid gid;
};

// main opens a and b before a case, and closes them after it.
extern struct side a, b;
void open_side(struct side *s);
void close_side(struct side *s);

// A link is the attributes of all three changes that connect a QP.
struct ibv_qp_attr link_to(struct side *from, struct side *to, struct ibv_qp *peer);
struct ibv_qp *create_qp(struct side *s, enum ibv_qp_type type);
void bring_up(struct ibv_qp *qp, struct ibv_qp_attr link);
void set_state(struct ibv_qp *qp, enum ibv_qp_state state);
enum ibv_qp_state state_of(struct ibv_qp *qp);
// create_pair replaces the QPs of a and b, and connect_pair also connects them.
void create_pair(enum ibv_qp_type type);
void connect_pair(enum ibv_qp_type type);

struct ibv_sge sge(struct side *s, size_t offset, uint32_t length);
// request is signalled, and its remote memory is b's at the offset.
struct ibv_send_wr request(enum ibv_wr_opcode opcode, struct ibv_sge *list, int count, size_t offset);
void post(struct ibv_qp *qp, struct ibv_send_wr wr);
void post_receive(struct side *s, uint64_t id, struct ibv_sge *list, int count);
void send_bytes(uint32_t length);
void receive_bytes(uint64_t id, uint32_t length);

#define COMPLETION(side, want) await_completion(side, want, __FILE__, __LINE__)
struct ibv_wc await_completion(struct side *s, enum ibv_wc_status want, const char *file, int line);
// is_quiet and has_event first let the device finish its work.
int is_quiet(struct side *s);
int has_event(int fd);
struct ibv_async_event await_event(struct side *s, enum ibv_event_type want);

void fill(uint8_t *memory, size_t length, uint32_t seed);
int holds(const uint8_t *memory, size_t length, uint32_t seed);
int is_zero(const uint8_t *memory, size_t length);

// control sends a line to the model and returns its answer, until the next call.
__attribute__((format(printf, 1, 2))) const char *control(const char *format, ...);
#define REPORTS(request, text) check_report(request, text, __FILE__, __LINE__)
void check_report(const char *request, const char *text, const char *file, int line);
// pinned returns the bytes that all contexts have pinned.
long pinned(void);
