/*
 * random SEED STEPS: prints a transcript of seeded random posts, completions,
 * polls, resets and resizes on four QPs that share a CQ. Run it with the
 * no-scatter option.
 */
#include "calls.h"

#define ONE_OF(...) ((int[]){ __VA_ARGS__ })[below(sizeof((int[]){ __VA_ARGS__ }) / sizeof(int))]

enum { QPS = 4, CHAIN = 6, MOST_SGES = 9, SRQ_DEPTH = 7, SRQ_SGES = 3, CQ_ENTRIES = 127 };

static struct random_qp {
	struct qp q;
	struct ibv_qp_cap asked;
} qps[QPS];
static struct ibv_ah *ahs[2];
static bool raw_works;

/* The card's view of the SRQ: where it is in the list, and the slots it has taken. */
static struct {
	uint16_t head, count, taken[SRQ_DEPTH];
	int ntaken;
} shared;

static uint64_t seed;

/* splitmix64, so that a seed means the same with every libc. */
static uint64_t any(void)
{
	uint64_t z = seed += 0x9e3779b97f4a7c15;

	z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
	z = (z ^ z >> 27) * 0x94d049bb133111eb;
	return z ^ z >> 31;
}

static uint32_t below(uint32_t n)
{
	return any() % n;
}

static uint32_t between(uint32_t least, uint32_t most)
{
	return least + below(most - least + 1);
}

/* Rounds the send depth up as libmlx5 does, so that it grants just what is asked. */
static void fill_send_ring(enum ibv_qp_type type, struct ibv_qp_cap *cap)
{
	uint32_t size = type == IBV_QPT_UD ? 64 : type == IBV_QPT_RAW_PACKET ? 48 : 192;
	uint32_t gather = 16 * cap->max_send_sge, ring = 64;
	uint32_t inlined = cap->max_inline_data ? cap->max_inline_data + 4 : 0;

	size = (size + (gather > inlined ? gather : inlined) + 63) / 64 * 64;
	while (ring < cap->max_send_wr * size)
		ring *= 2;
	cap->max_send_wr = ring / size;
}

static void make_qp(struct random_qp *r)
{
	enum ibv_qp_type type = ONE_OF(IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD,
				       raw_works ? IBV_QPT_RAW_PACKET : IBV_QPT_UD);
	bool on_srq = (type == IBV_QPT_RC || type == IBV_QPT_UD) && !below(3);

	r->asked.max_send_wr = between(1, 8);
	r->asked.max_send_sge = between(1, MOST_SGES);
	r->asked.max_inline_data = below(3) ? between(60, 400) : 0;
	r->asked.max_recv_wr = on_srq ? 0 : between(1, 8);
	r->asked.max_recv_sge = on_srq ? 0 : between(1, 5);
	fill_send_ring(type, &r->asked);
	r->q = create_qp(type, on_srq ? srq : NULL, !below(4), r->asked);
	CHECK(r->q.cap.max_send_wr == r->asked.max_send_wr);
	to_rts(&r->q);
}

/* Cuts total bytes into count SGEs, some of them empty. */
static void cut(struct ibv_sge *list, int count, uint32_t total)
{
	for (int i = 0; i < count; i++) {
		uint32_t length = i == count - 1 ? total : below(total + 1) >> ONE_OF(0, 0, 4, 31);
		uint32_t offset = below(DATA_SIZE - length);

		list[i] = (struct ibv_sge)SGE(offset, length);
		total -= length;
	}
}

static void random_send(struct random_qp *r, struct ibv_send_wr *w, struct ibv_sge *list)
{
	enum ibv_qp_type type = r->q.ibv->qp_type;
	bool raw = type == IBV_QPT_RAW_PACKET;
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,
		IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD,
		IBV_WR_SEND_WITH_INV,
	};
	int which = below(raw ? 1 : type == IBV_QPT_UD ? 2 : type == IBV_QPT_UC ? 4 : 8);
	bool atomic = which == 5 || which == 6, remote = which >= 2 && which <= 4;
	uint32_t most = 1024;

	*w = (struct ibv_send_wr){ .opcode = opcodes[which], .sg_list = list };
	w->send_flags = below(8) | (below(2) ? IBV_SEND_SIGNALED : 0);
	if (raw && below(2))
		w->send_flags |= IBV_SEND_IP_CSUM;
	if (which == 1 || which == 3 || which == 7)
		w->imm_data = any();
	if (remote) {
		w->wr.rdma.remote_addr = any() >> 1;
		w->wr.rdma.rkey = any() | 1;
	}
	if (type == IBV_QPT_UD) {
		w->wr.ud.ah = ahs[below(2)];
		w->wr.ud.remote_qpn = below(1 << 24);
		w->wr.ud.remote_qkey = any();
	}
	if (atomic) {
		w->wr.atomic.remote_addr = any() >> 4 << 3;
		w->wr.atomic.rkey = any();
		w->wr.atomic.compare_add = any();
		w->wr.atomic.swap = which == 5 ? any() : 0;
		cut(list, w->num_sge = 1, 8);
		return;
	}
	if (which != 4 && r->asked.max_inline_data && below(2)) {
		w->send_flags |= IBV_SEND_INLINE;
		most = r->asked.max_inline_data;
	}
	w->num_sge = between(raw, r->asked.max_send_sge);
	cut(list, w->num_sge, between(raw ? 18 : 0, most));
}

static void send_chain(struct random_qp *r)
{
	struct ibv_send_wr chain[CHAIN];
	struct ibv_sge lists[CHAIN][MOST_SGES];
	int count = below(2) ? 1 : between(2, CHAIN);

	for (int i = 0; i < count; i++) {
		random_send(r, &chain[i], lists[i]);
		chain[i].next = i + 1 < count ? &chain[i + 1] : NULL;
	}
	post_send(&r->q, chain);
}

static void recv_chain(struct random_qp *r)
{
	struct ibv_recv_wr chain[CHAIN];
	struct ibv_sge lists[CHAIN][MOST_SGES];
	bool on_srq = r->q.ibv->srq;
	int count = between(1, CHAIN);

	for (int i = 0; i < count; i++) {
		chain[i] = (struct ibv_recv_wr){ .sg_list = lists[i],
			.num_sge = between(0, on_srq ? SRQ_SGES : r->asked.max_recv_sge),
			.next = i + 1 < count ? &chain[i + 1] : NULL };
		cut(lists[i], chain[i].num_sge, below(4096));
		/* On an SRQ libmlx5 passes on an empty SGE, which the card takes for 2 GiB. */
		for (int j = 0; on_srq && j < chain[i].num_sge; j++)
			lists[i][j].length += !lists[i][j].length;
	}
	post_recv(on_srq ? NULL : &r->q, chain);
}

static void spoil(uint8_t cqe[64], int kind)
{
	cqe[CQE_OP_OWN] = kind << 4;
	cqe[CQE_SYNDROME] = below(4) ? below(0x23) : below(256);
	/* After a page fault, 0x93, libmlx5 takes SRQ slots in an order of its own. */
	do
		cqe[CQE_VENDOR_ERR] = any();
	while (cqe[CQE_VENDOR_ERR] == 0x93);
}

static void complete_sends(struct qp *q)
{
	uint8_t cqe[64];

	for (int n = between(1, 8); n && q->sq_done != get_be(q->hw->db + 1, 4); n--) {
		bool signalled = take_send(q, cqe), failed = !below(10);

		put_be(cqe + CQE_BYTES, 4, below(1 << 30));
		if (failed)
			spoil(cqe, MLX5_CQE_REQ_ERR);
		if (signalled || failed)
			fake_push_cqe(cq->handle, cqe);
	}
}

/* Takes all the posted slots off the SRQ's list, and gives out any one of them. */
static int take_shared(void)
{
	struct fake_srq *hw = fake_srq(srq->handle);

	for (; shared.count != get_be(hw->db, 4); shared.count++) {
		shared.taken[shared.ntaken++] = shared.head;
		shared.head = get_be(hw->slots + shared.head * hw->stride + 2, 2);
	}
	if (!shared.ntaken)
		return -1;
	uint16_t *pick = &shared.taken[below(shared.ntaken)], slot = *pick;

	*pick = shared.taken[--shared.ntaken];
	return slot;
}

static void complete_receives(struct qp *q)
{
	enum ibv_qp_type type = q->ibv->qp_type;
	static const int kinds[] = { MLX5_CQE_RESP_SEND, MLX5_CQE_RESP_SEND_IMM,
				     MLX5_CQE_RESP_WR_IMM, MLX5_CQE_RESP_SEND_INV };
	uint8_t cqe[64];

	for (int n = between(1, 4); n; n--) {
		if (q->ibv->srq) {
			int slot = take_shared();

			if (slot < 0)
				return;
			q->rq_done = slot;
		} else if (q->rq_done == get_be(q->hw->db, 4)) {
			return;
		}
		int kind = kinds[below(type == IBV_QPT_RAW_PACKET ? 1 : type == IBV_QPT_UD ? 2 : 4)];

		take_recv(q, cqe, kind, below(1 << 30));
		for (int i = 0; i < CQE_INDEX; i++)
			cqe[i] = any();
		put_be(cqe + CQE_IMM, 4, any());
		if (type == IBV_QPT_RAW_PACKET)	/* the card gives the RQ's own number */
			put_be(cqe + CQE_QPN, 3, 0x123456);
		if (!below(10))
			spoil(cqe, MLX5_CQE_RESP_ERR);
		fake_push_cqe(cq->handle, cqe);
	}
}

static void step(void)
{
	static int remakes, resizes;	/* fake.c has room for only so many objects */
	struct random_qp *r = &qps[below(QPS)];
	uint32_t dice = below(100);

	if (dice < 25) {
		send_chain(r);
	} else if (dice < 37) {
		recv_chain(r);
	} else if (dice < 57) {
		complete_sends(&r->q);
	} else if (dice < 70) {
		complete_receives(&r->q);
	} else if (dice < 92) {
		poll_some(between(1, 8));
	} else if (dice < 95) {
		arm(below(2));
		if (below(2))
			take_event();
	} else if (dice < 97) {
		modify(&r->q, IBV_QPS_RESET);
		r->q.sq_done = r->q.rq_done = 0;
		to_rts(&r->q);
	} else if (dice < 99 && remakes++ < 200) {
		destroy_qp(&r->q);
		make_qp(r);
	} else if (dice == 99 && resizes++ < 200) {
		resize_cq(between(CQ_ENTRIES - 10, 2 * CQ_ENTRIES));
	}
}

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	seed = strtoull(argv[1], NULL, 0);
	raw_works = open_all(CQ_ENTRIES);
	create_srq(SRQ_DEPTH, SRQ_SGES);
	for (int i = 0; i < 2; i++) {
		struct ibv_ah_attr to = peer;

		to.is_global |= i;
		to.sl = below(8);
		to.grh = (struct ibv_global_route){ .dgid = PEER_GID };
		to.grh.flow_label = between(1, 0xfffff);
		to.grh.hop_limit = between(1, 255);
		to.grh.traffic_class = any();
		ahs[i] = create_ah(to);
	}
	for (int i = 0; i < QPS; i++)
		make_qp(&qps[i]);
	for (int steps = atoi(argv[2]); steps > 0; steps--)
		step();

	for (int i = 0; i < QPS; i++)
		destroy_qp(&qps[i].q);
	destroy_ah(ahs[0]);
	destroy_ah(ahs[1]);
	fake_say("call destroy_srq\n");
	CHECK(!ibv_destroy_srq(srq));
	close_all();
	return 0;
}
