// The cases of regions that are not plain pinned memory at its own address.
#define _GNU_SOURCE
#include "rig.h"
#include <sys/mman.h>
#include <unistd.h>

enum { LENGTH = 100, WRITABLE = IBV_ACCESS_LOCAL_WRITE | REMOTE };

// reach moves the start of a's memory to or from b's region, on a new connection.
static void reach(enum ibv_wr_opcode opcode, uint32_t key, uint64_t address, enum ibv_wc_status want)
{
	connect_pair(IBV_QPT_RC);
	struct ibv_sge local = sge(&a, 0, LENGTH);
	struct ibv_send_wr wr = request(opcode, &local, 1, 0);
	wr.wr.rdma.rkey = key;
	wr.wr.rdma.remote_addr = address;
	post(a.qp, wr);
	COMPLETION(&a, want);
}

// write_to checks that a write to the address lands in the memory, or with NULL that it is refused.
static void write_to(uint32_t key, uint64_t address, const uint8_t *memory)
{
	static uint32_t seed;
	fill(a.memory, LENGTH, ++seed);
	reach(IBV_WR_RDMA_WRITE, key, address, memory ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
	CHECK(!memory || holds(memory, LENGTH, seed));
}

static uint8_t *map_pages(int count, int fd)
{
	uint8_t *pages = mmap(NULL, count * getpagesize(), PROT_READ | PROT_WRITE, fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);
	CHECK(pages != MAP_FAILED);
	return pages;
}

CASE(chosen_address)
{
	const uint64_t address = (1ull << 60) + 24;
	uint8_t *memory = map_pages(1, -1) + 24;
	CHECK(!ibv_reg_mr_iova2(b.pd, memory, 200, address + 1, WRITABLE) && errno == EINVAL);
	struct ibv_mr *mr = ibv_reg_mr_iova2(b.pd, memory, 200, address, WRITABLE | IBV_ACCESS_RELAXED_ORDERING);
	CHECK(mr);
	write_to(mr->rkey, address + 100, memory + 100);
	write_to(mr->rkey, address + 101, NULL);
	write_to(mr->rkey, (uintptr_t)memory, NULL);
	OK(ibv_dereg_mr(mr));
}

CASE(on_demand)
{
	struct ibv_device_attr_ex attr;
	OK(ibv_query_device_ex(b.context, NULL, &attr));
	EQUAL(attr.odp_caps.general_caps, IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT);
	CHECK(attr.odp_caps.per_transport_caps.rc_odp_caps & IBV_ODP_SUPPORT_ATOMIC);
	EQUAL(attr.odp_caps.per_transport_caps.ud_odp_caps, IBV_ODP_SUPPORT_SEND);

	long page = getpagesize(), before = pinned();
	uint8_t *pages = map_pages(2, -1);
	OK(mprotect(pages + page, page, PROT_READ));
	struct ibv_mr *regions[] = {
		ibv_reg_mr(b.pd, pages, 2 * page, WRITABLE | IBV_ACCESS_ON_DEMAND),
		ibv_reg_mr(b.pd, NULL, SIZE_MAX, WRITABLE | IBV_ACCESS_ON_DEMAND),
	};
	EQUAL(pinned(), before);
	for (size_t i = 0; i < COUNT(regions); i++) {
		CHECK(regions[i]);
		write_to(regions[i]->rkey, (uintptr_t)pages, pages);
		write_to(regions[i]->rkey, (uintptr_t)pages + page - 1, NULL);
		reach(IBV_WR_RDMA_READ, regions[i]->rkey, (uintptr_t)pages + page, IBV_WC_SUCCESS);
		CHECK(is_zero(a.memory, LENGTH));
		OK(ibv_dereg_mr(regions[i]));
	}
}

CASE(dmabuf)
{
	long page = getpagesize(), before = pinned();
	const uint64_t address = 0x70000008;
	int fd = memfd_create("buffer", 0);
	OK(ftruncate(fd, 2 * page));
	uint8_t *pages = map_pages(2, fd);
	CHECK(!ibv_reg_dmabuf_mr(b.pd, page + 8, page - 7, address, fd, WRITABLE) && errno == EINVAL);
	CHECK(!ibv_reg_dmabuf_mr(b.pd, page, 1, address, fd, WRITABLE) && errno == EINVAL);
	CHECK(!ibv_reg_dmabuf_mr(b.pd, 8, 1, address, fd, WRITABLE | IBV_ACCESS_MW_BIND) && errno == EINVAL);
	CHECK(!ibv_reg_dmabuf_mr(b.pd, 8, 1, address, STDERR_FILENO, WRITABLE) && errno == EINVAL);
	struct ibv_mr *mr = ibv_reg_dmabuf_mr(b.pd, page + 8, page - 8, address, fd, WRITABLE);
	CHECK(mr);
	EQUAL(pinned(), before);
	OK(close(fd));
	CHECK(!ibv_reg_dmabuf_mr(b.pd, 8, 1, address, fd, WRITABLE) && errno == EBADF);

	write_to(mr->rkey, address + 50, pages + page + 58);
	write_to(mr->rkey, address - 1, NULL);
	fill(pages + page + 8, LENGTH, 77);
	reach(IBV_WR_RDMA_READ, mr->rkey, address, IBV_WC_SUCCESS);
	CHECK(holds(a.memory, LENGTH, 77));
	OK(ibv_dereg_mr(mr));
}

CASE(reregister)
{
	long page = getpagesize(), before;
	uint8_t *pages = map_pages(3, -1);
	struct ibv_pd *other = ibv_alloc_pd(b.context);
	struct ibv_mr *mr = ibv_reg_mr(other, pages, page, IBV_ACCESS_LOCAL_WRITE);
	CHECK(mr);
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, WRITABLE));
	write_to(mr->rkey, (uintptr_t)pages, NULL);
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, b.pd, NULL, 0, 0));
	OK(ibv_dealloc_pd(other));
	write_to(mr->rkey, (uintptr_t)pages, pages);

	uint32_t old_key = mr->rkey;
	before = pinned();
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, pages + page, 2 * page, 0));
	EQUAL(pinned() - before, page);
	write_to(mr->rkey, (uintptr_t)pages + 2 * page, pages + 2 * page);
	write_to(mr->rkey, (uintptr_t)pages, NULL);
	write_to(old_key, (uintptr_t)pages + page, NULL);
	OK(ibv_dereg_mr(mr));

	// Pages that were pinned for reading cannot become writable.
	CHECK(mr = ibv_reg_mr(b.pd, pages, page, 0));
	CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, WRITABLE) && errno == EACCES);
	OK(ibv_dereg_mr(mr));
}
