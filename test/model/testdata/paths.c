// The cases in which a path is wrong, or the fabric changes under it.
#include "rig.h"
#include <arpa/inet.h>

// write_over connects a new pair with a change to each link, and writes. A reason is why nothing may arrive.
#define WRITE_OVER(change, reason)                                                                \
	do {                                                                                      \
		create_pair(IBV_QPT_RC);                                                          \
		struct ibv_qp_attr out = link_to(&a, &b, b.qp), back = link_to(&b, &a, a.qp); \
		change;                                                                           \
		bring_up(a.qp, out);                                                              \
		bring_up(b.qp, back);                                                             \
		write_once(reason, __LINE__);                                                     \
	} while (0)

static void write_once(const char *reason, int line)
{
	enum { LENGTH = 5000 };
	char count[64];
	struct ibv_sge payload = sge(&a, 0, LENGTH);
	fill(a.memory, LENGTH, line);
	memset(b.memory, 0, LENGTH);
	post(a.qp, request(IBV_WR_RDMA_WRITE, &payload, 1, 0));
	await_completion(&a, reason ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS, __FILE__, line);
	CHECK(reason ? is_zero(b.memory, LENGTH) : holds(b.memory, LENGTH, line));
	snprintf(count, sizeof count, "{\"%s\":3}", reason ? reason : ""); // the first try and two more
	check_report("drops", reason ? count : "{}", __FILE__, line);
}

static void await_port_event(enum ibv_event_type want)
{
	EQUAL(await_event(&b, want).element.port_num, b.port);
	OK(ibv_query_port(a.context, a.port, &a.attr));
	OK(ibv_query_port(b.context, b.port, &b.attr));
}

CASE(paths)
{
	WRITE_OVER((void)0, NULL);
	WRITE_OVER(out.sq_psn++, "PSN");
	WRITE_OVER(out.dest_qp_num += 100, "QPN");
	WRITE_OVER(back.dest_qp_num += 100, "return path");
	WRITE_OVER(control("cut true"), "cut");
	control("cut false");
	WRITE_OVER(control("port %s %d false", b.device, b.port), "port down");
	await_port_event(IBV_EVENT_PORT_ERR);
	EQUAL(b.attr.state, IBV_PORT_DOWN);
	WRITE_OVER(control("port %s %d true", b.device, b.port), NULL);
	await_port_event(IBV_EVENT_PORT_ACTIVE);

	connect_pair(IBV_QPT_UD);
	struct ibv_ah_attr address = link_to(&a, &b, b.qp).ah_attr;
	struct ibv_send_wr wr = {.opcode = IBV_WR_SEND, .wr.ud = {ibv_create_ah(a.pd, &address), b.qp->qp_num, QKEY + 1}};
	receive_bytes(0, GRH);
	post(a.qp, wr);
	CHECK(is_quiet(&b));
	REPORTS("drops", "{\"Q_Key\":1}");
	OK(ibv_destroy_ah(wr.wr.ud.ah));
}

// This needs two ports and no GRH.
CASE(infiniband_paths)
{
	WRITE_OVER(out.ah_attr.dlid += 100, "LID");
	WRITE_OVER(out.ah_attr.is_global = 1, "GRH");
	WRITE_OVER(out.ah_attr.is_global = back.ah_attr.is_global = 1, NULL);
	WRITE_OVER((out.ah_attr.is_global = back.ah_attr.is_global = 1, out.ah_attr.grh.dgid.raw[15] ^= 0x80), "GID");
	WRITE_OVER((out.ah_attr.is_global = back.ah_attr.is_global = 1, out.ah_attr.grh.sgid_index = 1), "source GID");
	WRITE_OVER(out.pkey_index = 1, "P_Key");
	WRITE_OVER((out.pkey_index = 1, back.pkey_index = 2), NULL);
	WRITE_OVER(out.pkey_index = back.pkey_index = 2, "P_Key"); // two limited members

	__be16 key;
	control("pkey %s %d 4 0x8002", b.device, b.port);
	await_port_event(IBV_EVENT_PKEY_CHANGE);
	OK(ibv_query_pkey(b.context, b.port, 4, &key));
	EQUAL(ntohs(key), 0x8002);
	WRITE_OVER((out.pkey_index = 3, back.pkey_index = 4), NULL);

	WRITE_OVER(control("lid %s %d 0", b.device, b.port), "LID");
	await_port_event(IBV_EVENT_LID_CHANGE);
	await_port_event(IBV_EVENT_PORT_ERR);
	CHECK(b.attr.state == IBV_PORT_INIT && b.attr.lid == 0);
	control("lid %s %d 0x77", b.device, b.port);
	await_port_event(IBV_EVENT_LID_CHANGE);
	await_port_event(IBV_EVENT_PORT_ACTIVE);
	CHECK(b.attr.state == IBV_PORT_ACTIVE && b.attr.lid == 0x77);
	WRITE_OVER((void)0, NULL);
	control("reregister %s %d", b.device, b.port);
	await_port_event(IBV_EVENT_CLIENT_REREGISTER);
}

// This needs two ports and the GID index 3, which is RoCE v2 over IPv4.
CASE(roce_paths)
{
	WRITE_OVER(back.ah_attr.grh.sgid_index = 2, "return path"); // the same address in RoCE v1
	WRITE_OVER(out.path_mtu = back.path_mtu = IBV_MTU_4096, "MTU");
	control("mtu %s %d 4096", a.device, a.port);
	control("mtu %s %d 4096", b.device, b.port);
	WRITE_OVER(out.path_mtu = back.path_mtu = IBV_MTU_4096, NULL);

	control("mac %s %d 02:00:00:00:00:77", b.device, b.port);
	write_once("MAC", __LINE__);
	WRITE_OVER((void)0, NULL);

	union ibv_gid added;
	control("add-address %s %d 10.66.0.1/24", b.device, b.port);
	await_port_event(IBV_EVENT_GID_CHANGE);
	OK(ibv_query_gid(b.context, b.port, 7, &added));
	WRITE_OVER((out.ah_attr.grh.dgid = added, back.ah_attr.grh.sgid_index = 7), NULL);
	control("remove-address %s %d 10.66.0.1/24", b.device, b.port);
	write_once("GID", __LINE__);

	struct ibv_ah_attr address = link_to(&a, &b, b.qp).ah_attr;
	address.grh.sgid_index = 100;
	CHECK(!ibv_create_ah(a.pd, &address));
}

static void check_gid(uint32_t index, enum ibv_gid_type type, const char *address)
{
	struct ibv_gid_entry entry;
	union ibv_gid want;
	OK(ibv_query_gid_ex(a.context, a.port, index, &entry, 0));
	EQUAL(inet_pton(AF_INET6, address, &want), 1);
	EQUAL(entry.gid_type, type);
	CHECK(!memcmp(&entry.gid, &want, sizeof want));
}

// These two need port 1 of the first device.
CASE(roce_gids)
{
	const char *addresses[] = {"fe80::c5:ff:fe00:1", "::ffff:10.55.1.1", "fd55:0:0:1::1"};
	for (uint32_t i = 0; i < 6; i++)
		check_gid(i, i % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1, addresses[i / 2]);
	EQUAL(ibv_query_gid_ex(a.context, a.port, 6, &(struct ibv_gid_entry){0}, 0), ENODATA);
}

CASE(infiniband_gids)
{
	check_gid(0, IBV_GID_TYPE_IB, "fe80::2c5:3:0:101");
	for (int i = 1; i < a.attr.gid_tbl_len; i++)
		check_gid(i, IBV_GID_TYPE_IB, "fe80::");
}

// lose_datagrams returns a bit for each of 64 datagrams that arrived.
static uint64_t lose_datagrams(int seed)
{
	connect_pair(IBV_QPT_UD);
	struct ibv_ah_attr address = link_to(&a, &b, b.qp).ah_attr;
	struct ibv_send_wr wr = {.opcode = IBV_WR_SEND_WITH_IMM, .wr.ud = {ibv_create_ah(a.pd, &address), b.qp->qp_num, QKEY}};
	control("loss 0.5 %d", seed);
	for (wr.imm_data = 0; wr.imm_data < 64; wr.imm_data++) {
		receive_bytes(0, GRH);
		post(a.qp, wr);
	}
	control("sync");
	uint64_t arrived = 0;
	for (struct ibv_wc wc; ibv_poll_cq(b.cq, 1, &wc) == 1;)
		arrived |= 1ull << wc.imm_data;
	char count[32];
	snprintf(count, sizeof count, "{\"loss\":%d}", __builtin_popcountll(~arrived));
	REPORTS("drops", count);
	OK(ibv_destroy_ah(wr.wr.ud.ah));
	return arrived;
}

CASE(loss)
{
	uint64_t arrived = lose_datagrams(1);
	CHECK(__builtin_popcountll(arrived) > 16 && __builtin_popcountll(arrived) < 48);
	EQUAL(lose_datagrams(1), arrived);
	CHECK(lose_datagrams(2) != arrived);
}

static long counter(const char *name)
{
	char path[200];
	long value;
	snprintf(path, sizeof path, "/sys/class/infiniband/%s/ports/%d/%s", a.device, a.port, name);
	FILE *file = fopen(path, "r");
	CHECK(file && fscanf(file, "%ld", &value) == 1);
	OK(fclose(file));
	return value;
}

// This needs one port for both sides.
CASE(counters)
{
	EQUAL(counter("hw_counters/rx_write_requests"), 0);
	WRITE_OVER((void)0, NULL);
	struct ibv_sge word = sge(&a, 0, 8);
	for (int i = 0; i < 6; i++) {
		post(a.qp, request(i < 2 ? IBV_WR_RDMA_READ : IBV_WR_ATOMIC_FETCH_AND_ADD, &word, 1, 0));
		COMPLETION(&a, IBV_WC_SUCCESS);
	}
	WRITE_OVER(out.sq_psn++, "PSN");
	connect_pair(IBV_QPT_UC);
	send_bytes(0);
	control("port %s %d false", a.device, a.port);
	control("counters");
	EQUAL(counter("hw_counters/rx_write_requests"), 1);
	EQUAL(counter("hw_counters/rx_read_requests"), 2);
	EQUAL(counter("hw_counters/rx_atomic_requests"), 4);
	EQUAL(counter("hw_counters/local_ack_timeout_err"), 3);
	EQUAL(counter("hw_counters/out_of_buffer"), 1);
	EQUAL(counter("counters/link_downed"), 1);
}
