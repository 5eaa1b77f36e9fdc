/*
 * The work of the post-and-poll benchmark, for bench.c and for cgo: signalled
 * 64-byte SENDs on an RC QP. Each round's CQEs are written before its clock
 * starts, so only the library is timed. The UAR is ordinary cached memory here:
 * a card adds the cost of flushing write-combined stores and of cache misses.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <infiniband/mlx5dv.h>	/* for constants only */
#include <infiniband/verbs.h>

#include "fake.h"

#define CHECK(ok) ((ok) ? (void)0 : (fprintf(stderr, "failed: %s\n", #ok), exit(1)))

/* A function of the preloaded fake.so, which a Go build can't link to. */
#define PRELOADED(f) ((__typeof__(&f))dlsym(RTLD_DEFAULT, #f))

enum { ROUND_SIZE = 512, MAX_BATCH = 16 };

static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_send_wr requests[MAX_BATCH];
static struct ibv_wc completions[MAX_BATCH];

static inline double now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1e9 + t.tv_nsec;
}

static struct ibv_pd *open_pd(void)
{
	struct ibv_device **list;
	struct ibv_context *ctx;
	struct ibv_pd *pd;

	CHECK(PRELOADED(fake_qp));
	CHECK((list = ibv_get_device_list(NULL)) && list[0] && (ctx = ibv_open_device(list[0])));
	CHECK(pd = ibv_alloc_pd(ctx));
	return pd;
}

/* Makes cq, and qp ready to send. srq may be NULL. */
static void create_queues(struct ibv_pd *pd, int entries, struct ibv_srq *srq, uint32_t max_inline)
{
	CHECK(cq = ibv_create_cq(pd->context, entries, NULL, NULL, 0));
	CHECK(qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){ .send_cq = cq, .recv_cq = cq,
		.srq = srq, .cap = { 32, 1, 1, 1, max_inline }, .qp_type = IBV_QPT_RC }));
	for (int s = IBV_QPS_INIT; s <= IBV_QPS_RTS; s++)
		CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = s }, IBV_QP_STATE));
}

static void set_up(int batch)
{
	static char payload[64];
	static struct ibv_sge sge;
	struct ibv_pd *pd = open_pd();
	struct ibv_mr *mr;

	CHECK(batch >= 1 && batch <= MAX_BATCH && ROUND_SIZE % batch == 0);
	CHECK(mr = ibv_reg_mr(pd, payload, 64, 0));
	create_queues(pd, ROUND_SIZE, NULL, 0);
	sge = (struct ibv_sge){ (uintptr_t)payload, 64, mr->lkey };
	for (int i = 0; i < batch; i++)
		requests[i] = (struct ibv_send_wr){ .wr_id = i + 1, .sg_list = &sge, .num_sge = 1,
			.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
			.next = i + 1 < batch ? &requests[i + 1] : NULL };
}

/* Completes the next round's WQEs in advance; each takes one block. */
static void prepare_round(void)
{
	struct fake_qp *hw = PRELOADED(fake_qp)(qp->handle);
	__typeof__(&fake_push_cqe) push = PRELOADED(fake_push_cqe);
	uint32_t next = get_be(hw->db + 1, 4);
	uint8_t cqe[64];

	for (int i = 0; i < ROUND_SIZE; i++) {
		cqe_init(cqe, hw, MLX5_CQE_REQ, next + i);
		cqe[CQE_WQE_OPCODE] = MLX5_OPCODE_SEND;
		push(cq->handle, cqe);
	}
}

static inline int post_batch(void)
{
	struct ibv_send_wr *bad;

	return ibv_post_send(qp, requests, &bad);
}

static inline int poll_batch(int batch)
{
	return ibv_poll_cq(cq, batch, completions);
}

static void check_round(int batch)
{
	CHECK(!completions[batch - 1].status && completions[batch - 1].wr_id == (uint64_t)batch);
}
