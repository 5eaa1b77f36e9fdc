/*
 * What scenario.c and random.c share: verbs calls that print themselves, and
 * the card's part.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <infiniband/mlx5dv.h>	/* for constants only */
#include <infiniband/verbs.h>

#include "fake.h"

#define CHECK(ok) ((ok) ? (void)0 : fail(#ok, __FILE__, __LINE__))
#define STEP(...) (fake_say("\n## " __VA_ARGS__), fake_say("\n"))

/* Payloads sit at a fixed address, because WQEs contain it. Byte i is i % 251. */
#define DATA ((uint8_t *)0x1234560000)
#define DATA_SIZE 65536
#define SGE(offset, len) { (uintptr_t)DATA + (offset), (len), mr->lkey }
#define SGES(...) .sg_list = (struct ibv_sge[]){ __VA_ARGS__ }, \
	.num_sge = sizeof((struct ibv_sge[]){ __VA_ARGS__ }) / sizeof(struct ibv_sge)
#define WR(op, ...) (&(struct ibv_send_wr){ .opcode = IBV_WR_##op, __VA_ARGS__ })
#define RECV(...) (&(struct ibv_recv_wr){ __VA_ARGS__ })
#define SIGNAL .send_flags = IBV_SEND_SIGNALED
#define INLINE .send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE
#define REMOTE .wr.rdma = { 0x0102030405060708, 0xa1a2a3a4 }
#define IMM .imm_data = htonl(0xc1c2c3c4)
#define PEER_GID { .raw = { [10] = 0xff, 0xff, 192, 0, 2, 2 } }

struct qp {
	struct ibv_qp *ibv;
	struct fake_qp *hw;
	struct ibv_qp_cap cap;		/* as granted */
	uint16_t sq_done, rq_done;	/* the card's position in each ring */
};

static struct ibv_context *ctx;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq *cq;
static struct ibv_srq *srq;
static uint64_t last_wr_id;

static struct ibv_ah_attr peer = {
	.is_global = 1, .port_num = 1, .sl = 3,
	/* With flow label 0 libmlx5 would pick a random UDP source port. */
	.grh = { .dgid = PEER_GID,
		 .flow_label = 0x54321, .hop_limit = 64, .traffic_class = 0x68 },
};

static void fail(const char *what, const char *file, int line)
{
	fflush(stdout);
	fprintf(stderr, "%s:%d: failed: %s (errno %d)\n", file, line, what, errno);
	exit(1);
}

/* ---- Verbs calls, printed ---- */

static void modify(struct qp *q, enum ibv_qp_state state)
{
	enum ibv_qp_type t = q->ibv->qp_type;
	bool rc = t == IBV_QPT_RC, ud = t == IBV_QPT_UD;
	bool requests = rc || t == IBV_QPT_XRC_SEND, responds = rc || t == IBV_QPT_XRC_RECV;
	bool connected = requests || responds || t == IBV_QPT_UC;
	struct ibv_qp_attr a = {
		.qp_state = state, .port_num = 1, .qkey = 0x11111111,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE |
			(rc ? IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC : 0),
		.ah_attr = peer, .path_mtu = IBV_MTU_1024, .dest_qp_num = 0x313233,
		.rq_psn = 0x414243, .sq_psn = 0x515253, .min_rnr_timer = 12,
		.max_rd_atomic = 4, .max_dest_rd_atomic = 4,
		.timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
	};
	int mask = IBV_QP_STATE;

	if (state == IBV_QPS_INIT)
		mask |= IBV_QP_PORT | (ud ? IBV_QP_PKEY_INDEX | IBV_QP_QKEY : 0) |
			(connected ? IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS : 0);
	if (state == IBV_QPS_RTR && connected)
		mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			(responds ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
	if (state == IBV_QPS_RTS && (connected || ud))
		mask |= IBV_QP_SQ_PSN | (requests || responds ? IBV_QP_TIMEOUT : 0) |
			(requests ? IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0);
	fake_say("call modify_qp qp%u state=%d mask=0x%x\n", q->ibv->handle, state, mask);
	CHECK(!ibv_modify_qp(q->ibv, &a, mask));
	fake_dump();
}

static void to_rts(struct qp *q)
{
	modify(q, IBV_QPS_INIT);
	modify(q, IBV_QPS_RTR);
	modify(q, IBV_QPS_RTS);
}

static void say_cap(const struct ibv_qp_cap *c)
{
	fake_say(" send_wr=%u recv_wr=%u send_sge=%u recv_sge=%u inline=%u\n", c->max_send_wr,
		 c->max_recv_wr, c->max_send_sge, c->max_recv_sge, c->max_inline_data);
}

/* cap is { send WRs, receive WRs, send SGEs, receive SGEs, inline bytes }. */
static struct qp create_qp(enum ibv_qp_type type, struct ibv_srq *shared, bool sig_all,
			   struct ibv_qp_cap cap)
{
	struct ibv_qp_init_attr a = { .send_cq = cq, .recv_cq = cq, .srq = shared,
				      .cap = cap, .qp_type = type, .sq_sig_all = sig_all };
	struct qp q = { 0 };

	fake_say("call create_qp type=%d srq=%d sig_all=%d", type, !!shared, sig_all);
	say_cap(&cap);
	CHECK(q.ibv = ibv_create_qp(pd, &a));
	q.hw = fake_qp(q.ibv->handle);
	q.cap = a.cap;
	fake_say("ret qp%u qpn=0x%x", q.ibv->handle, q.ibv->qp_num);
	say_cap(&a.cap);
	return q;
}

static void destroy_qp(struct qp *q)
{
	fake_say("call destroy_qp qp%u\n", q->ibv->handle);
	CHECK(!ibv_destroy_qp(q->ibv));
	fake_dump();
}

static void say_sges(const struct ibv_sge *s, int n)
{
	for (; n--; s++)
		fake_say(" sge=0x%lx,%u,0x%x", s->addr, s->length, s->lkey);
	fake_say("\n");
}

static int posted(int err, uint64_t bad_id)
{
	if (err)
		fake_say("ret %s bad_wr=%lu\n", strerrorname_np(err), bad_id);
	fake_dump();
	return err;
}

static int post_send(struct qp *q, struct ibv_send_wr *first)
{
	struct ibv_send_wr *bad;

	fake_say("call post_send qp%u\n", q->ibv->handle);
	for (struct ibv_send_wr *w = first; w; w = w->next) {
		w->wr_id = ++last_wr_id;
		fake_say("  wr id=%lu opcode=%d flags=0x%x", w->wr_id, w->opcode, w->send_flags);
		if (q->ibv->qp_type == IBV_QPT_XRC_SEND)
			fake_say(" srqn=0x%x", w->qp_type.xrc.remote_srqn);
		if (w->opcode == IBV_WR_SEND_WITH_INV || w->opcode == IBV_WR_LOCAL_INV)
			fake_say(" rkey=0x%x", w->invalidate_rkey);
		else if (w->imm_data)
			fake_say(" imm=0x%x", ntohl(w->imm_data));
		if (q->ibv->qp_type == IBV_QPT_UD)
			fake_say(" ah=%u qpn=0x%x qkey=0x%x", w->wr.ud.ah->handle,
				 w->wr.ud.remote_qpn, w->wr.ud.remote_qkey);
		else if (w->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
			 w->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
			fake_say(" raddr=0x%lx rkey=0x%x compare_add=0x%lx swap=0x%lx",
				 w->wr.atomic.remote_addr, w->wr.atomic.rkey,
				 w->wr.atomic.compare_add, w->wr.atomic.swap);
		else if (w->wr.rdma.rkey)
			fake_say(" raddr=0x%lx rkey=0x%x", w->wr.rdma.remote_addr,
				 w->wr.rdma.rkey);
		say_sges(w->sg_list, w->num_sge);
	}
	int err = ibv_post_send(q->ibv, first, &bad);

	return posted(err, err ? bad->wr_id : 0);
}

/* A NULL q means the SRQ. */
static int post_recv(struct qp *q, struct ibv_recv_wr *first)
{
	struct ibv_recv_wr *bad;

	fake_say("call post_recv %s%u\n", q ? "qp" : "srq", q ? q->ibv->handle : srq->handle);
	for (struct ibv_recv_wr *w = first; w; w = w->next) {
		w->wr_id = ++last_wr_id;
		fake_say("  wr id=%lu", w->wr_id);
		say_sges(w->sg_list, w->num_sge);
	}
	int err = q ? ibv_post_recv(q->ibv, first, &bad) : ibv_post_srq_recv(srq, first, &bad);

	return posted(err, err ? bad->wr_id : 0);
}

/* Prints only those ibv_wc fields that libmlx5 assigned. */
static int poll_some(int most)
{
	struct ibv_wc wc[8], unset;

	memset(wc, 0xa5, sizeof(wc));
	memset(&unset, 0xa5, sizeof(unset));
	int n = ibv_poll_cq(cq, most, wc);

	fake_say("call poll_cq cq%u", cq->handle);
	if (most < 8)
		fake_say(" most=%d", most);
	fake_say("\nret %d\n", n);
	for (struct ibv_wc *w = wc; w < wc + n; w++) {
#define FIELD(f, fmt) if (w->f != unset.f) fake_say(" " #f "=" fmt, w->f)
		fake_say("  wc");
		FIELD(wr_id, "%lu"); FIELD(status, "%d"); FIELD(vendor_err, "0x%x");
		FIELD(opcode, "%d"); FIELD(wc_flags, "0x%x"); FIELD(byte_len, "%u");
		if (w->imm_data != unset.imm_data)
			fake_say(w->wc_flags & IBV_WC_WITH_INV ? " rkey=0x%x" : " imm=0x%x",
				 w->wc_flags & IBV_WC_WITH_INV ? w->imm_data : ntohl(w->imm_data));
		FIELD(qp_num, "0x%x"); FIELD(src_qp, "0x%x"); FIELD(pkey_index, "0x%x");
		FIELD(slid, "0x%x"); FIELD(sl, "%u"); FIELD(dlid_path_bits, "%u");
		fake_say("\n");
	}
	fake_dump();
	return n;
}

static void poll_cq(int expect)
{
	CHECK(poll_some(8) == expect);
}

static void arm(int solicited)
{
	fake_say("call req_notify_cq cq%u solicited=%d\n", cq->handle, solicited);
	CHECK(!ibv_req_notify_cq(cq, solicited));
	fake_dump();
}

static void take_event(void)
{
	struct ibv_cq *fired;
	void *context;

	fake_cq_event(cq->handle);
	fake_say("call get_cq_event\n");
	CHECK(!ibv_get_cq_event(cq->channel, &fired, &context) && fired == cq);
	ibv_ack_cq_events(cq, 1);
}

static void resize_cq(int entries)
{
	fake_say("call resize_cq cq%u cqe=%d\n", cq->handle, entries);
	CHECK(!ibv_resize_cq(cq, entries));
	/* libmlx5 leaves the new consumer index for the next poll to store. */
	CHECK(!ibv_poll_cq(cq, 0, NULL));
	fake_say("ret cq%u cqe=%d\n", cq->handle, cq->cqe);
	fake_dump();
}

/* The destination is always the peer's GID; the rest of the path is printed. */
static struct ibv_ah *create_ah(struct ibv_ah_attr to)
{
	struct ibv_ah *ah;
	static uint32_t unseen = 1000;

	fake_say("call create_ah global=%u dlid=0x%x sl=%u path_bits=%u rate=%u "
		 "flow_label=0x%x hop_limit=%u traffic_class=0x%x\n", to.is_global, to.dlid,
		 to.sl, to.src_path_bits, to.static_rate, to.grh.flow_label, to.grh.hop_limit,
		 to.grh.traffic_class);
	CHECK(ah = ibv_create_ah(pd, &to));
	if (fake_option("infiniband"))
		ah->handle = unseen++;	/* the kernel was not asked for one */
	fake_say("ret ah%u\n", ah->handle);
	return ah;
}

static void destroy_ah(struct ibv_ah *ah)
{
	fake_say("call destroy_ah ah%u\n", ah->handle);
	CHECK(!ibv_destroy_ah(ah));
}

static void create_srq(uint32_t max_wr, uint32_t max_sge)
{
	struct ibv_srq_init_attr a = { .attr = { .max_wr = max_wr, .max_sge = max_sge } };

	fake_say("call create_srq max_wr=%u max_sge=%u\n", a.attr.max_wr, a.attr.max_sge);
	CHECK(srq = ibv_create_srq(pd, &a));
	fake_say("ret srq%u max_wr=%u max_sge=%u\n", srq->handle, a.attr.max_wr, a.attr.max_sge);
	fake_dump();
}

/* Opens the device, and makes the PD, MR and CQ. Returns whether raw QPs work. */
static bool open_all(int cq_entries)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct ibv_comp_channel *channel;
	struct mlx5dv_context dv = { 0 };

	if (fake_option("infiniband"))
		peer = (struct ibv_ah_attr){ .port_num = 1, .sl = 11, .dlid = 0x7172, .src_path_bits = 5 };
	CHECK(list && list[0]);
	CHECK(mmap(DATA, DATA_SIZE, PROT_READ | PROT_WRITE,
		   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == DATA);
	for (int i = 0; i < DATA_SIZE; i++)
		DATA[i] = i % 251;

	STEP("open the device");
	CHECK(ctx = ibv_open_device(list[0]));
	CHECK(!mlx5dv_query_device(ctx, &dv));

	STEP("PD, MR, completion channel, CQ");
	fake_say("call alloc_pd\n");
	CHECK(pd = ibv_alloc_pd(ctx));
	fake_say("call reg_mr addr=%p length=%d access=0xf\n", DATA, DATA_SIZE);
	CHECK(mr = ibv_reg_mr(pd, DATA, DATA_SIZE, 0xf));
	fake_say("call create_comp_channel\n");
	CHECK(channel = ibv_create_comp_channel(ctx));
	fake_say("call create_cq cqe=%d\n", cq_entries);
	CHECK(cq = ibv_create_cq(ctx, cq_entries, NULL, channel, 0));
	fake_say("ret cq%u cqe=%d\n", cq->handle, cq->cqe);
	fake_dump();
	ibv_free_device_list(list);
	return dv.flags & MLX5DV_CONTEXT_FLAGS_CQE_V1 && !fake_option("infiniband");
}

static void close_all(void)
{
	struct ibv_comp_channel *channel = cq->channel;

	fake_say("call destroy_cq, dereg_mr, dealloc_pd, close_device\n");
	CHECK(!ibv_destroy_cq(cq) && !ibv_destroy_comp_channel(channel));
	CHECK(!ibv_dereg_mr(mr) && !ibv_dealloc_pd(pd) && !ibv_close_device(ctx));
}

static void say_data(size_t offset, size_t len)
{
	fake_say("data +0x%zx", offset);
	fake_hex(DATA + offset, len);
}

/* ---- The card's part ---- */

/* Consume one send WQE and prepare its CQE. Returns whether it is signalled. */
static bool take_send(struct qp *q, uint8_t cqe[64])
{
	const uint8_t *wqe = q->hw->sq + q->sq_done % q->hw->sq_blocks * 64;

	CHECK(get_be(wqe + 1, 2) == q->sq_done && get_be(wqe + 4, 3) == q->hw->qpn);
	cqe_init(cqe, q->hw, MLX5_CQE_REQ, q->sq_done);
	if (fake_option("cqe-v0"))	/* only a receive names its SRQ */
		put_be(cqe + CQE_INDEX, 4, 0);
	cqe[CQE_WQE_OPCODE] = wqe[3];
	if (wqe[3] == MLX5_OPCODE_RDMA_READ)
		put_be(cqe + CQE_BYTES, 4, get_be(wqe + (wqe[7] - 1) * 16, 4)); /* one SGE */
	q->sq_done += (wqe[7] + 3) / 4;
	return wqe[11] & MLX5_WQE_CTRL_CQ_UPDATE;
}

/* Consume send WQEs up to the doorbell record. Returns the CQEs written. */
static int run_sends(struct qp *q)
{
	uint8_t cqe[64];
	int n = 0;

	while (q->sq_done != get_be(q->hw->db + 1, 4))
		if (take_send(q, cqe)) {
			fake_push_cqe(cq->handle, cqe);
			n++;
		}
	return n;
}

/* Consume one receive WQE and prepare its CQE. */
static void take_recv(struct qp *q, uint8_t cqe[64], int kind, uint32_t len)
{
	cqe_init(cqe, q->hw, kind, q->rq_done++);
	put_be(cqe + CQE_BYTES, 4, len);
	if (kind != MLX5_CQE_RESP_SEND && kind != MLX5_CQE_RESP_ERR)
		put_be(cqe + CQE_IMM, 4, 0xd1d2d3d4);
}

/* The payload takes the CQE's first 32 bytes; nothing was written by DMA. */
static void scatter(uint8_t cqe[64])
{
	if (fake_option("no-scatter"))
		return;
	for (int i = 0; i < 32; i++)
		cqe[i] = 0xe0 + i;
	cqe[CQE_OP_OWN] |= MLX5_INLINE_SCATTER_32;
}

static void deliver(const uint8_t cqe[64])
{
	fake_push_cqe(cq->handle, cqe);
	poll_cq(1);
}

/* One step: post, complete, poll. */
static void try(const char *title, struct qp *q, struct ibv_send_wr *wr)
{
	STEP("%s", title);
	CHECK(!post_send(q, wr));
	poll_cq(run_sends(q));
}

/* Post, complete and poll empty signalled SENDs, unprinted, to reach a block. */
static void skip_to(struct qp *q, uint16_t block)
{
	struct ibv_send_wr *bad;
	struct ibv_wc wc;

	fake_say("\nskip qp%u sends=%u\n", q->ibv->handle, (uint16_t)(block - q->sq_done));
	fake_trace(false);
	while (q->sq_done != block) {
		CHECK(!ibv_post_send(q->ibv, WR(SEND, SIGNAL), &bad));
		CHECK(run_sends(q) == 1 && ibv_poll_cq(cq, 1, &wc) == 1);
	}
	fake_dump();
	fake_trace(true);
}
