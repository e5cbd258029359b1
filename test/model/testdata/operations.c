// The cases in which requests succeed.
#include "rig.h"
#include <arpa/inet.h>

// The lengths lie on both sides of the limits of scatter-to-CQE, inline data, a packet and the model's buffer.
static const uint32_t lengths[] = {0, 1, 12, 13, 32, 33, 60, INLINE, 1024, 1025, 4097, 300000};

// split cuts a range in three, so that both ends' lists have different borders.
static void split(struct side *s, struct ibv_sge list[3], size_t offset, uint32_t length, uint32_t divisor)
{
	uint32_t first = length / divisor, second = (length - first) / 2;
	list[0] = sge(s, offset, first);
	list[1] = sge(s, offset + first, second);
	list[2] = sge(s, offset + first + second, length - first - second);
}

static void transfer(enum ibv_wr_opcode opcode, uint32_t length, int inlined)
{
	enum { FROM = 3, TO = 101, GUARD = 64 };
	static uint32_t seed;
	int reads = opcode == IBV_WR_RDMA_READ, sends = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
	int immediate = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	uint8_t *source = reads ? b.memory + TO : a.memory + FROM, *target = reads ? a.memory + FROM : b.memory + TO;
	memset(target - 1, 0, length + 1 + GUARD);
	fill(source, length, ++seed);

	struct ibv_sge ours[3], theirs[3];
	split(&a, ours, FROM, length, 3);
	split(&b, theirs, TO, length + GUARD, 5);
	if (sends || immediate)
		post_receive(&b, seed, theirs, sends ? 3 : 0);
	struct ibv_send_wr wr = request(opcode, ours, 3, TO);
	wr.wr_id = seed;
	wr.imm_data = htonl(0x01020300 + seed);
	wr.send_flags |= inlined ? IBV_SEND_INLINE : 0;
	post(a.qp, wr);

	struct ibv_wc wc = COMPLETION(&a, IBV_WC_SUCCESS);
	EQUAL(wc.wr_id, seed);
	EQUAL(wc.qp_num, a.qp->qp_num);
	EQUAL(wc.opcode, reads ? IBV_WC_RDMA_READ : sends ? IBV_WC_SEND : IBV_WC_RDMA_WRITE);
	if (reads)
		EQUAL(wc.byte_len, length);
	if (sends || immediate) {
		wc = COMPLETION(&b, IBV_WC_SUCCESS);
		EQUAL(wc.wr_id, seed);
		EQUAL(wc.qp_num, b.qp->qp_num);
		EQUAL(wc.opcode, sends ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
		EQUAL(wc.byte_len, length);
		// A payload in the CQE covers the bits that libmlx5 reads as IBV_WC_GRH.
		EQUAL(wc.wc_flags & ~(length <= 32 ? IBV_WC_GRH : 0), immediate ? IBV_WC_WITH_IMM : 0);
		if (immediate)
			EQUAL(wc.imm_data, wr.imm_data);
	}
	CHECK(holds(target, length, seed));
	CHECK(!target[-1] && is_zero(target + length, GUARD));
}

static void transfer_all(enum ibv_qp_type type)
{
	static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM};
	connect_pair(type);
	for (size_t i = 0; i < COUNT(lengths); i++) {
		for (size_t j = 0; j < COUNT(opcodes); j++) {
			transfer(opcodes[j], lengths[i], 0);
			if (lengths[i] <= INLINE)
				transfer(opcodes[j], lengths[i], 1);
		}
		if (type == IBV_QPT_RC)
			transfer(IBV_WR_RDMA_READ, lengths[i], 0);
	}
	CHECK(is_quiet(&a) && is_quiet(&b));
}

CASE(rc) { transfer_all(IBV_QPT_RC); }

CASE(uc) { transfer_all(IBV_QPT_UC); }

static struct ibv_wc exchange_datagram(struct side *from, struct side *to, struct ibv_ah *ah, uint32_t qpn, uint32_t length)
{
	struct ibv_sge payload = sge(from, 8192, length), room = sge(to, 0, GRH + length);
	fill(from->memory + 8192, length, length);
	post_receive(to, length, &room, 1);
	struct ibv_send_wr wr = request(IBV_WR_SEND_WITH_IMM, &payload, 1, 0);
	wr.send_flags |= length <= INLINE ? IBV_SEND_INLINE : 0;
	wr.imm_data = htonl(length + 1);
	wr.wr.ud.ah = ah;
	wr.wr.ud.remote_qpn = qpn;
	wr.wr.ud.remote_qkey = QKEY;
	post(from->qp, wr);
	COMPLETION(from, IBV_WC_SUCCESS);
	struct ibv_wc wc = COMPLETION(to, IBV_WC_SUCCESS);
	EQUAL(wc.byte_len, GRH + length);
	EQUAL(wc.src_qp, from->qp->qp_num);
	EQUAL(wc.imm_data, wr.imm_data);
	CHECK(holds(to->memory + GRH, length, length));
	return wc;
}

// libibverbs makes the reply's address from the completion and the network header.
CASE(ud)
{
	connect_pair(IBV_QPT_UD);
	struct ibv_ah_attr address = link_to(&a, &b, b.qp).ah_attr;
	struct ibv_ah *ah = ibv_create_ah(a.pd, &address);
	CHECK(ah);
	for (size_t i = 0; lengths[i] <= 1024; i++) {
		struct ibv_wc wc = exchange_datagram(&a, &b, ah, b.qp->qp_num, lengths[i]);
		EQUAL(wc.wc_flags, IBV_WC_WITH_IMM | (address.is_global ? IBV_WC_GRH : 0));
		struct ibv_ah *back = ibv_create_ah_from_wc(b.pd, &wc, (struct ibv_grh *)b.memory, b.port);
		CHECK(back);
		exchange_datagram(&b, &a, back, wc.src_qp, lengths[i]);
		OK(ibv_destroy_ah(back));
	}
	OK(ibv_destroy_ah(ah));
}

CASE(multicast)
{
	connect_pair(IBV_QPT_UD);
	struct ibv_ah_attr address = link_to(&a, &b, b.qp).ah_attr;
	int ipv4 = IN6_IS_ADDR_V4MAPPED(&a.gid);
	EQUAL(inet_pton(AF_INET6, ipv4 ? "::ffff:239.1.2.3" : "ff12::1234", &address.grh.dgid), 1);
	address.is_global = 1;
	address.dlid = 0xc001;
	struct ibv_ah *ah = ibv_create_ah(a.pd, &address);
	CHECK(ah);
	OK(ibv_attach_mcast(b.qp, &address.grh.dgid, address.dlid));
	exchange_datagram(&a, &b, ah, 0xffffff, 100);
	EQUAL(ibv_destroy_qp(b.qp), EBUSY);
	OK(ibv_detach_mcast(b.qp, &address.grh.dgid, address.dlid));
	OK(ibv_destroy_ah(ah));
}

static uint64_t atomic(enum ibv_wr_opcode opcode, uint64_t compare_add, uint64_t swap)
{
	struct ibv_sge result = sge(&a, 8, 8);
	struct ibv_send_wr wr = request(opcode, &result, 1, 16);
	wr.wr.atomic.compare_add = compare_add;
	wr.wr.atomic.swap = swap;
	post(a.qp, wr);
	EQUAL(COMPLETION(&a, IBV_WC_SUCCESS).opcode, opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
	return ((uint64_t *)a.memory)[1];
}

// The sum carries between bytes, so that the wrong byte order gives another value.
CASE(atomics)
{
	connect_pair(IBV_QPT_RC);
	uint64_t *word = (uint64_t *)b.memory + 2;
	*word = 0x01020304ffffffff;
	EQUAL(atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 0x0102, 0), 0x01020304ffffffff);
	EQUAL(*word, 0x0102030500000101);
	EQUAL(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 0x0101000005030201, 7), 0x0102030500000101);
	EQUAL(*word, 0x0102030500000101);
	EQUAL(atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 0x0102030500000101, 0x1122334455667788), 0x0102030500000101);
	EQUAL(*word, 0x1122334455667788);
	CHECK(!word[-1] && !word[1]);
}

enum { WINDOW = 4096, WINDOW_SIZE = 256 };

static void use_window(enum ibv_wr_opcode opcode, uint32_t key, size_t offset, enum ibv_wc_status want)
{
	memset(b.memory + offset, 0, 100);
	fill(a.memory, 100, key);
	struct ibv_sge local = sge(&a, 0, 100);
	struct ibv_send_wr wr = request(opcode, &local, 1, offset);
	wr.wr.rdma.rkey = key;
	post(a.qp, wr);
	COMPLETION(&a, want);
	CHECK(want == IBV_WC_SUCCESS ? holds(b.memory + offset, 100, key) : is_zero(b.memory + offset, 100));
}

// bind_window grants writes, on a new connection.
static struct ibv_mw *bind_window(enum ibv_mw_type type)
{
	connect_pair(IBV_QPT_RC);
	struct ibv_mw *mw = ibv_alloc_mw(b.pd, type);
	CHECK(mw);
	struct ibv_mw_bind_info info = {b.mr, (uintptr_t)b.memory + WINDOW, WINDOW_SIZE, IBV_ACCESS_REMOTE_WRITE};
	if (type == IBV_MW_TYPE_1) {
		OK(ibv_bind_mw(b.qp, mw, &(struct ibv_mw_bind){0, IBV_SEND_SIGNALED, info}));
	} else {
		struct ibv_send_wr wr = {.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED, .bind_mw = {mw, ibv_inc_rkey(mw->rkey), info}};
		post(b.qp, wr);
		mw->rkey = wr.bind_mw.rkey;
	}
	EQUAL(COMPLETION(&b, IBV_WC_SUCCESS).opcode, IBV_WC_BIND_MW);
	use_window(IBV_WR_RDMA_WRITE, mw->rkey, WINDOW + WINDOW_SIZE - 100, IBV_WC_SUCCESS);
	return mw;
}

static void refuse_window(struct ibv_mw *mw, enum ibv_wr_opcode opcode, uint32_t key, size_t offset)
{
	use_window(opcode, key, offset, IBV_WC_REM_ACCESS_ERR);
	OK(ibv_dealloc_mw(mw));
}

CASE(windows)
{
	struct ibv_mw *mw;
	for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
		mw = bind_window(type);
		refuse_window(mw, IBV_WR_RDMA_WRITE, mw->rkey, WINDOW + WINDOW_SIZE - 99);
		mw = bind_window(type);
		refuse_window(mw, IBV_WR_RDMA_WRITE, mw->rkey, WINDOW - 1);
		mw = bind_window(type);
		refuse_window(mw, IBV_WR_RDMA_READ, mw->rkey, WINDOW);
		mw = bind_window(type);
		refuse_window(mw, IBV_WR_RDMA_WRITE, mw->rkey ^ 1, WINDOW);
	}

	// A window of type 1 serves the whole PD until an empty bind, and one of type 2 only its QP.
	mw = bind_window(IBV_MW_TYPE_1);
	connect_pair(IBV_QPT_RC);
	use_window(IBV_WR_RDMA_WRITE, mw->rkey, WINDOW, IBV_WC_SUCCESS);
	OK(ibv_bind_mw(b.qp, mw, &(struct ibv_mw_bind){0, IBV_SEND_SIGNALED, {b.mr}}));
	COMPLETION(&b, IBV_WC_SUCCESS);
	refuse_window(mw, IBV_WR_RDMA_WRITE, mw->rkey, WINDOW);
	mw = bind_window(IBV_MW_TYPE_2);
	connect_pair(IBV_QPT_RC);
	refuse_window(mw, IBV_WR_RDMA_WRITE, mw->rkey, WINDOW);

	mw = bind_window(IBV_MW_TYPE_2);
	post(b.qp, (struct ibv_send_wr){.opcode = IBV_WR_LOCAL_INV, .send_flags = IBV_SEND_SIGNALED, .invalidate_rkey = mw->rkey});
	EQUAL(COMPLETION(&b, IBV_WC_SUCCESS).opcode, IBV_WC_LOCAL_INV);
	refuse_window(mw, IBV_WR_RDMA_WRITE, mw->rkey, WINDOW);

	mw = bind_window(IBV_MW_TYPE_2);
	receive_bytes(0, 0);
	post(a.qp, (struct ibv_send_wr){.opcode = IBV_WR_SEND_WITH_INV, .invalidate_rkey = mw->rkey});
	struct ibv_wc wc = COMPLETION(&b, IBV_WC_SUCCESS);
	EQUAL(wc.wc_flags, IBV_WC_WITH_INV);
	EQUAL(wc.invalidated_rkey, mw->rkey);
	refuse_window(mw, IBV_WR_RDMA_WRITE, mw->rkey, WINDOW);
}

// Two QPs take turns at one SRQ, for several laps of its list.
CASE(srq)
{
	enum { ENTRIES = 7, LIMIT = 3, SIZE = 100 };
	CHECK(b.srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {ENTRIES, 2}}));
	connect_pair(IBV_QPT_RC);
	struct ibv_qp *senders[] = {a.qp, create_qp(&a, IBV_QPT_RC)}, *receivers[] = {b.qp, create_qp(&b, IBV_QPT_RC)};
	bring_up(senders[1], link_to(&a, &b, receivers[1]));
	bring_up(receivers[1], link_to(&b, &a, senders[1]));
	for (uint32_t lap = 0; lap < 4; lap++) {
		for (int i = 0; i < ENTRIES; i++)
			post_receive(&b, i, (struct ibv_sge[]){sge(&b, i * SIZE, 40), sge(&b, i * SIZE + 40, SIZE - 40)}, 2);
		OK(ibv_modify_srq(b.srq, &(struct ibv_srq_attr){.srq_limit = LIMIT}, IBV_SRQ_LIMIT));
		for (int i = 0; i < ENTRIES; i++) {
			struct ibv_sge payload = sge(&a, 0, SIZE);
			fill(a.memory, SIZE, lap * ENTRIES + i);
			post(senders[i % 2], request(IBV_WR_SEND, &payload, 1, 0));
			COMPLETION(&a, IBV_WC_SUCCESS);
			struct ibv_wc wc = COMPLETION(&b, IBV_WC_SUCCESS);
			EQUAL(wc.wr_id, i);
			EQUAL(wc.qp_num, receivers[i % 2]->qp_num);
			CHECK(holds(b.memory + i * SIZE, SIZE, lap * ENTRIES + i));
			if (ENTRIES - 1 - i == LIMIT - 1)
				CHECK(await_event(&b, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == b.srq);
			CHECK(!has_event(b.context->async_fd));
		}
	}
	set_state(receivers[1], IBV_QPS_ERR);
	CHECK(await_event(&b, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == receivers[1]);
	EQUAL(ibv_destroy_srq(b.srq), EBUSY);
	OK(ibv_destroy_qp(senders[1]));
	OK(ibv_destroy_qp(receivers[1]));
}

// Completions that wait in the CQ keep their order through each resize.
CASE(resize)
{
	static const int sizes[] = {15, 1000, 31, 15, 255};
	connect_pair(IBV_QPT_RC);
	uint64_t posted = 0, polled = 0;
	for (size_t round = 0; round < 4 * COUNT(sizes); round++) {
		while (posted < polled + 12) {
			receive_bytes(posted++, 64);
			send_bytes(64);
			COMPLETION(&a, IBV_WC_SUCCESS);
		}
		CHECK(ibv_resize_cq(b.cq, 7) != 0);
		OK(ibv_resize_cq(b.cq, sizes[round % COUNT(sizes)]));
		CHECK(b.cq->cqe >= sizes[round % COUNT(sizes)]);
		for (int i = 0; i < 7; i++)
			EQUAL(COMPLETION(&b, IBV_WC_SUCCESS).wr_id, polled++);
	}
	while (polled < posted)
		EQUAL(COMPLETION(&b, IBV_WC_SUCCESS).wr_id, polled++);
	CHECK(is_quiet(&b));
}

static void deliver(int flags)
{
	receive_bytes(0, 0);
	post(a.qp, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED | flags});
	COMPLETION(&a, IBV_WC_SUCCESS);
}

static void take_cq_event(int completions)
{
	struct ibv_cq *cq;
	void *owner;
	CHECK(has_event(b.channel->fd));
	OK(ibv_get_cq_event(b.channel, &cq, &owner));
	CHECK(cq == b.cq && owner == &b);
	ibv_ack_cq_events(cq, 1);
	CHECK(!has_event(b.channel->fd));
	while (completions--)
		COMPLETION(&b, IBV_WC_SUCCESS);
}

CASE(events)
{
	connect_pair(IBV_QPT_RC);
	for (int round = 0; round < 3; round++) { // the sequence number has two bits
		OK(ibv_req_notify_cq(b.cq, 0));
		CHECK(!has_event(b.channel->fd));
		deliver(0);
		deliver(0);
		take_cq_event(2);

		OK(ibv_req_notify_cq(b.cq, 1));
		deliver(0);
		CHECK(!has_event(b.channel->fd));
		deliver(IBV_SEND_SOLICITED);
		take_cq_event(2);

		deliver(0);
		CHECK(!has_event(b.channel->fd));
		OK(ibv_req_notify_cq(b.cq, 0));
		take_cq_event(1);
	}
	// The kernel takes back an event that was not read, or the destroy would wait for ever.
	OK(ibv_req_notify_cq(b.cq, 0));
	deliver(0);
}

// The counters of both queues have 16 bits. Inline sends of one to four blocks cross the ring's end.
CASE(wrap)
{
	enum { MESSAGES = 66 * 1024, BATCH = DEPTH, SLOT = 256 };
	connect_pair(IBV_QPT_RC);
	for (uint32_t first = 0; first < MESSAGES; first += BATCH) {
		for (uint32_t i = 0, n = first; i < BATCH; i++, n++) {
			struct ibv_sge room = sge(&b, i * SLOT, SLOT), payload = sge(&a, 0, n % INLINE + 1);
			post_receive(&b, n, &room, 1);
			fill(a.memory, payload.length, n);
			struct ibv_send_wr wr = request(IBV_WR_SEND, &payload, 1, 0);
			wr.wr_id = n;
			wr.send_flags = IBV_SEND_INLINE | (i == BATCH - 1 ? IBV_SEND_SIGNALED : 0);
			post(a.qp, wr);
		}
		EQUAL(COMPLETION(&a, IBV_WC_SUCCESS).wr_id, first + BATCH - 1);
		for (uint32_t i = 0, n = first; i < BATCH; i++, n++) {
			struct ibv_wc wc = COMPLETION(&b, IBV_WC_SUCCESS);
			EQUAL(wc.wr_id, n);
			EQUAL(wc.byte_len, n % INLINE + 1);
			CHECK(holds(b.memory + i * SLOT, wc.byte_len, n));
		}
	}
}

// Every pair writes its own word, with the doorbells of a batch overwriting each other.
CASE(many)
{
	enum { PAIRS = 5000, BATCH = 100 };
	static struct ibv_qp *ours[PAIRS], *theirs[PAIRS];
	struct ibv_qp_init_attr init = {.qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1}};
	for (int i = 0; i < PAIRS; i++) {
		init.send_cq = init.recv_cq = a.cq;
		CHECK(ours[i] = ibv_create_qp(a.pd, &init));
		init.send_cq = init.recv_cq = b.cq;
		CHECK(theirs[i] = ibv_create_qp(b.pd, &init));
		bring_up(ours[i], link_to(&a, &b, theirs[i]));
		bring_up(theirs[i], link_to(&b, &a, ours[i]));
	}
	REPORTS("counts", "\"qp\":10000");
	fill(a.memory, 8 * PAIRS, 1);
	for (int i = 0; i < PAIRS; i++) {
		struct ibv_sge word = sge(&a, 8 * i, 8);
		post(ours[i], request(IBV_WR_RDMA_WRITE, &word, 1, 8 * i));
		for (int j = 0; (i + 1) % BATCH == 0 && j < BATCH; j++)
			COMPLETION(&a, IBV_WC_SUCCESS);
	}
	CHECK(holds(b.memory, 8 * PAIRS, 1));
	for (int i = 0; i < PAIRS; i++) {
		OK(ibv_destroy_qp(ours[i]));
		OK(ibv_destroy_qp(theirs[i]));
	}
}
