/*
 * Drives libmlx5 through the public verbs API on top of fake.c and plays the
 * card's part. Each call is printed with its arguments, followed by what it
 * changed, so that another implementation can replay the transcript.
 */
#include "calls.h"

#include <fcntl.h>

static void rc_sends(struct qp *q)
{
	uint8_t cqe[64];

	try("SEND", q, WR(SEND, SIGNAL, SGES(SGE(0, 64))));
	try("SEND again: the other BlueFlame half", q, WR(SEND, SIGNAL, SGES(SGE(64, 64))));
	try("SEND without payload: plain doorbell", q, WR(SEND, SIGNAL));
	try("SEND inline, gathered", q, WR(SEND, INLINE, SGES(SGE(1, 5), SGE(32, 8))));
	try("SEND inline, 236 bytes: the most BlueFlame takes", q,
	    WR(SEND, INLINE, SGES(SGE(0, 236))));
	try("SEND inline, 237 bytes: plain doorbell", q, WR(SEND, INLINE, SGES(SGE(0, 237))));
	try("SEND_WITH_IMM, solicited and fenced", q,
	    WR(SEND_WITH_IMM, IMM, SGES(SGE(0, 64)),
	       .send_flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_FENCE));
	try("SEND, three SGEs: the empty one is left out", q,
	    WR(SEND, SIGNAL, SGES(SGE(0, 10), SGE(256, 0), SGE(512, 30))));
	try("RDMA WRITE", q, WR(RDMA_WRITE, SIGNAL, REMOTE, SGES(SGE(0, 4096))));
	try("RDMA WRITE inline", q, WR(RDMA_WRITE, INLINE, REMOTE, SGES(SGE(0, 8))));
	try("RDMA WRITE_WITH_IMM", q,
	    WR(RDMA_WRITE_WITH_IMM, SIGNAL, REMOTE, IMM, SGES(SGE(0, 4096))));
	try("RDMA READ", q, WR(RDMA_READ, SIGNAL, REMOTE, SGES(SGE(0x1000, 4096))));
	try("compare and swap", q, WR(ATOMIC_CMP_AND_SWP, SIGNAL, SGES(SGE(0x1000, 8)),
	    .wr.atomic = { 0x0102030405060708, 0x2122232425262728, 0x3132333435363738,
			   0xa1a2a3a4 }));
	try("fetch and add", q, WR(ATOMIC_FETCH_AND_ADD, SIGNAL, SGES(SGE(0x1000, 8)),
	    .wr.atomic = { 0x0102030405060708, 0x2122232425262728, 0, 0xa1a2a3a4 }));
	try("chain of three, last one signalled: one doorbell, from the last WQE", q,
	    WR(RDMA_WRITE, REMOTE, SGES(SGE(0, 100)), .next =
	       WR(SEND, .send_flags = IBV_SEND_INLINE, SGES(SGE(0, 60)), .next =
		  WR(SEND, SIGNAL, SGES(SGE(0, 300))))));

	skip_to(q, q->sq_done | (q->hw->sq_blocks - 1));
	try("inline data wraps the end of the ring", q, WR(SEND, INLINE, SGES(SGE(0, 100))));
	skip_to(q, 0xffff);
	try("SGEs wrap the end of the ring, and the 16-bit counter wraps", q,
	    WR(RDMA_WRITE, SIGNAL, REMOTE,
	       SGES(SGE(0, 1), SGE(16, 2), SGE(32, 3), SGE(48, 4))));

	STEP("READ answered inside the CQE (a card does this only if the QP signals all)");
	CHECK(!post_send(q, WR(RDMA_READ, SIGNAL, REMOTE, SGES(SGE(0x2000, 20)))));
	take_send(q, cqe);
	scatter(cqe);
	deliver(cqe);
	say_data(0x2000, 24);

	STEP("refused: too much inline data, too many SGEs");
	CHECK(post_send(q, WR(SEND, INLINE, SGES(SGE(0, 317)))));
	CHECK(post_send(q, WR(SEND, SGES(SGE(0, 1), SGE(0, 1), SGE(0, 1), SGE(0, 1),
					 SGE(0, 1)))));

	STEP("five WRs into room for four: four are posted and rung");
	CHECK(post_send(q, WR(SEND, .next = WR(SEND, .next = WR(SEND, .next =
			   WR(SEND, SIGNAL, .next = WR(SEND, SIGNAL)))))));
	poll_cq(run_sends(q));
}

static void rc_receives(struct qp *q)
{
	static const int kinds[] = { MLX5_CQE_RESP_SEND, MLX5_CQE_RESP_SEND_IMM,
				     MLX5_CQE_RESP_WR_IMM, MLX5_CQE_RESP_SEND_INV };
	uint8_t cqe[64];

	STEP("receives with one, two and no SGEs; the fifth does not fit");
	CHECK(!post_recv(q, RECV(SGES(SGE(0x3000, 512)))));
	CHECK(post_recv(q, RECV(SGES(SGE(0x3200, 8), SGE(0x3400, 512)), .next =
			   RECV(.next = RECV(SGES(SGE(0x3600, 512)), .next = RECV(0))))));

	STEP("responder CQEs: SEND, SEND with imm, WRITE with imm, SEND with invalidate");
	for (int i = 0; i < 4; i++) {
		take_recv(q, cqe, kinds[i], 100 + i);
		fake_push_cqe(cq->handle, cqe);
	}
	poll_cq(4);

	STEP("receive that arrives inside the CQE, over two SGEs; note the junk in the wc");
	CHECK(!post_recv(q, RECV(SGES(SGE(0x3000, 8), SGE(0x3010, 512)))));
	take_recv(q, cqe, MLX5_CQE_RESP_SEND, 30);
	scatter(cqe);
	deliver(cqe);
	say_data(0x3000, 40);

	STEP("the same into too small a buffer");
	CHECK(!post_recv(q, RECV(SGES(SGE(0x3100, 8), SGE(0x3110, 8)))));
	take_recv(q, cqe, MLX5_CQE_RESP_SEND, 30);
	scatter(cqe);
	if (fake_option("no-scatter")) {
		cqe[CQE_OP_OWN] = MLX5_CQE_RESP_ERR << 4;
		cqe[CQE_SYNDROME] = MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
	}
	deliver(cqe);

	STEP("owner bit, for a whole lap: a CQE with the wrong one is not there yet");
	for (int i = 0; i <= cq->cqe; i++) {
		CHECK(!post_recv(q, RECV(0)));
		take_recv(q, cqe, MLX5_CQE_RESP_SEND, 0);
		fake_stale_cqe(cq->handle, cqe);
		poll_cq(0);
		deliver(cqe);
	}
}

static void errors(struct qp *q)
{
	static const uint8_t syndromes[] = { 0x01, 0x02, 0x04, 0x05, 0x06, 0x10, 0x11,
					     0x12, 0x13, 0x14, 0x15, 0x16, 0x22, 0x7f };
	uint8_t cqe[64];

	STEP("requester errors, every syndrome and an unknown one, on unsignalled WRs");
	for (size_t i = 0; i < sizeof(syndromes); i++) {
		CHECK(!post_send(q, WR(SEND)));
		take_send(q, cqe);
		cqe[CQE_OP_OWN] = MLX5_CQE_REQ_ERR << 4;
		cqe[CQE_SYNDROME] = syndromes[i];
		cqe[CQE_VENDOR_ERR] = 0x81;
		deliver(cqe);
	}

	STEP("responder error: flush");
	CHECK(!post_recv(q, RECV(SGES(SGE(0x3000, 512)))));
	take_recv(q, cqe, MLX5_CQE_RESP_ERR, 0);
	cqe[CQE_SYNDROME] = MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
	cqe[CQE_VENDOR_ERR] = 0xf9;
	deliver(cqe);
}

static void events(void)
{
	STEP("arm the CQ: the sequence number moves per event read, modulo 4");
	arm(0);
	for (int i = 0; i < 4; i++) {
		arm(1);
		take_event();
	}
	arm(0);
}

static void uc(void)
{
	STEP("UC QP, send only, signalling everything");
	struct qp q = create_qp(IBV_QPT_UC, NULL, true, (struct ibv_qp_cap){ 3, 0, 1, 0, 0 });

	to_rts(&q);
	try("UC SEND", &q, WR(SEND, SGES(SGE(0, 64))));
	try("UC WRITE_WITH_IMM", &q, WR(RDMA_WRITE_WITH_IMM, REMOTE, IMM, SGES(SGE(0, 64))));
	destroy_qp(&q);
}

static void ud(void)
{
	struct ibv_ah *ah;
	uint8_t cqe[64];

	STEP("UD QP and address handle");
	struct qp q = create_qp(IBV_QPT_UD, NULL, false, (struct ibv_qp_cap){ 4, 1, 1, 1, 32 });

	to_rts(&q);
	ah = create_ah(peer);
	try("UD SEND", &q, WR(SEND, SIGNAL, SGES(SGE(0, 64)),
			      .wr.ud = { ah, 0x313233, 0x61626364 }));
	try("UD SEND_WITH_IMM inline", &q, WR(SEND_WITH_IMM, INLINE, IMM, SGES(SGE(0, 20)),
					      .wr.ud = { ah, 0x313233, 0x61626364 }));

	STEP("UD receive with a GRH");
	CHECK(!post_recv(&q, RECV(SGES(SGE(0x3000, 1064)))));
	take_recv(&q, cqe, MLX5_CQE_RESP_SEND, 40 + 64);
	put_be(cqe + CQE_FLAGS_RQPN, 4, 2 << 28 | 3 << 24 | 0x313233);
	put_be(cqe + CQE_SLID, 2, 0xc321);
	deliver(cqe);
	destroy_qp(&q);
	destroy_ah(ah);
}

static void raw_packet(void)
{
	struct {
		struct ibv_flow_attr attr;
		struct ibv_flow_spec_eth eth;
		struct ibv_flow_spec_ipv4 ip;
		struct ibv_flow_spec_tcp_udp udp;
	} rule;
	struct ibv_flow *flow;
	uint8_t cqe[64];

	STEP("RAW_PACKET QP: receives posted in INIT reach the record only at RTR");
	struct qp q = create_qp(IBV_QPT_RAW_PACKET, NULL, false,
				(struct ibv_qp_cap){ 4, 4, 2, 1, 64 });

	modify(&q, IBV_QPS_INIT);
	CHECK(!post_recv(&q, RECV(SGES(SGE(0x4000, 2048)), .next =
			     RECV(SGES(SGE(0x4800, 2048))))));
	modify(&q, IBV_QPS_RTR);
	modify(&q, IBV_QPS_RTS);

	STEP("flow rule: to 02:aa:bb:cc:dd:01, 192.0.2.1, UDP port 4660");
	memset(&rule, 0, sizeof(rule));
	rule.attr = (struct ibv_flow_attr){ .size = sizeof(rule), .num_of_specs = 3, .port = 1 };
	rule.eth.type = IBV_FLOW_SPEC_ETH;
	rule.eth.size = sizeof(rule.eth);
	memcpy(rule.eth.val.dst_mac, "\x02\xaa\xbb\xcc\xdd\x01", 6);
	memset(rule.eth.mask.dst_mac, 0xff, 6);
	rule.ip = (struct ibv_flow_spec_ipv4){ IBV_FLOW_SPEC_IPV4, sizeof(rule.ip),
		.val.dst_ip = htonl(0xc0000201), .mask.dst_ip = ~0U };
	rule.udp = (struct ibv_flow_spec_tcp_udp){ IBV_FLOW_SPEC_UDP, sizeof(rule.udp),
		.val.dst_port = htons(4660), .mask.dst_port = 0xffff };
	fake_say("call create_flow qp%u\n", q.ibv->handle);
	CHECK(flow = ibv_create_flow(q.ibv, &rule.attr));

	if (fake_option("extras")) {
		STEP("the same rule within VLAN 100");
		fake_say("call destroy_flow\n");
		CHECK(!ibv_destroy_flow(flow));
		rule.eth.val.vlan_tag = htons(100);
		rule.eth.mask.vlan_tag = htons(0xfff);
		fake_say("call create_flow qp%u vlan=100\n", q.ibv->handle);
		CHECK(flow = ibv_create_flow(q.ibv, &rule.attr));
	}

	try("raw SEND with checksum offload", &q,
	    WR(SEND, .send_flags = IBV_SEND_SIGNALED | IBV_SEND_IP_CSUM, SGES(SGE(0, 1000))));
	try("raw SEND, header split over two SGEs", &q,
	    WR(SEND, SIGNAL, SGES(SGE(0, 14), SGE(100, 200))));
	try("raw SEND inline", &q, WR(SEND, INLINE, SGES(SGE(0, 60))));

	STEP("raw receives: IPv4 with good checksums, then with a bad UDP checksum");
	for (int good = 1; good >= 0; good--) {
		take_recv(&q, cqe, MLX5_CQE_RESP_SEND, 1042);
		cqe[CQE_CSUM_OK] = MLX5_CQE_L2_OK | MLX5_CQE_L3_OK | (good ? MLX5_CQE_L4_OK : 0);
		cqe[CQE_HDR_TYPE] = MLX5_CQE_L3_HDR_TYPE_IPV4 << 2;
		deliver(cqe);
	}
	fake_say("call destroy_flow\n");
	CHECK(!ibv_destroy_flow(flow));
	destroy_qp(&q);
}

/* For an SRQ the counter in the CQE is the slot that the card used. */
static void srq_cqe(struct qp *q, uint8_t cqe[64], int slot, uint32_t len)
{
	q->rq_done = slot;
	take_recv(q, cqe, MLX5_CQE_RESP_SEND, len);
}

static void shared_receives(struct qp *other)
{
	uint8_t cqe[64];

	STEP("SRQ and an RC QP on it");
	create_srq(3, 2);
	struct qp q = create_qp(IBV_QPT_RC, srq, false, (struct ibv_qp_cap){ 1, 0, 1, 0, 0 });

	to_rts(&q);

	STEP("SRQ receives: one slot always stays free, so the fourth is refused");
	CHECK(!post_recv(NULL, RECV(SGES(SGE(0x5000, 512)))));
	CHECK(!post_recv(NULL, RECV(SGES(SGE(0x5200, 8), SGE(0x5210, 512)), .next =
			       RECV(SGES(SGE(0x5600, 512))))));
	CHECK(post_recv(NULL, RECV(SGES(SGE(0x5800, 512)))));

	STEP("SRQ completions out of order, the first inside the CQE; slots are relinked");
	srq_cqe(&q, cqe, 1, 12);
	scatter(cqe);
	deliver(cqe);
	say_data(0x5200, 24);
	srq_cqe(&q, cqe, 0, 200);
	deliver(cqe);
	CHECK(!post_recv(NULL, RECV(SGES(SGE(0x5800, 512)), .next =
			       RECV(SGES(SGE(0x5a00, 512))))));

	STEP("destroying a QP removes its unpolled CQEs and frees their SRQ slots");
	CHECK(!post_send(other, WR(SEND, SIGNAL)));
	run_sends(other);
	srq_cqe(&q, cqe, 2, 300);
	fake_push_cqe(cq->handle, cqe);
	CHECK(!post_send(other, WR(SEND, SIGNAL)));
	run_sends(other);
	destroy_qp(&q);
	poll_cq(2);
	fake_say("call destroy_srq\n");
	CHECK(!ibv_destroy_srq(srq));
}

/* Every static rate, and on InfiniBand paths with and without a GRH. */
static void paths(void)
{
	STEP("UD QP for many paths");
	struct qp q = create_qp(IBV_QPT_UD, NULL, false, (struct ibv_qp_cap){ 1, 0, 1, 0, 0 });

	to_rts(&q);
	for (int rate = 0; rate <= IBV_RATE_600_GBPS; rate += rate ? 1 : 2) {
		struct ibv_ah_attr to = peer;

		to.static_rate = rate;
		to.sl = rate % (fake_option("infiniband") ? 16 : 8);
		if (rate % 2) {
			to.is_global = 1;
			to.grh = (struct ibv_global_route){ .dgid = PEER_GID, .hop_limit = rate,
				.flow_label = 0xfffff / rate, .traffic_class = 4 * rate };
		}
		struct ibv_ah *ah = create_ah(to);

		try("UD SEND", &q, WR(SEND, SIGNAL, .wr.ud = { ah, 0x313233, 0x61626364 }));
		destroy_ah(ah);
	}
	destroy_qp(&q);
}

/* Binds through the call that each type has. Returns the window's new key. */
static uint32_t bind_mw(struct qp *q, struct ibv_mw *mw, int offset, int length, int access,
			int flags)
{
	struct ibv_mw_bind_info info = { mr, (uintptr_t)DATA + offset, length, access };
	struct ibv_send_wr *bad, wr = {
		.wr_id = ++last_wr_id, .opcode = IBV_WR_BIND_MW, .send_flags = flags,
		.bind_mw = { mw, ibv_inc_rkey(mw->rkey), info } };

	fake_say("call bind_mw qp%u id=%lu flags=0x%x access=0x%x", q->ibv->handle, wr.wr_id,
		 flags, access);
	say_sges(&(struct ibv_sge)SGE(offset, length), 1);
	if (mw->type == IBV_MW_TYPE_1)
		CHECK(!ibv_bind_mw(q->ibv, mw, &(struct ibv_mw_bind){ wr.wr_id, flags, info }));
	else
		CHECK(!ibv_post_send(q->ibv, &wr, &bad));
	fake_say("ret rkey=0x%x\n", wr.bind_mw.rkey);
	fake_dump();
	return mw->rkey = wr.bind_mw.rkey;
}

static void windows(enum ibv_qp_type qp_type, enum ibv_mw_type type)
{
	struct ibv_mw *mw;

	STEP("a window of type %d", type);
	struct qp q = create_qp(qp_type, NULL, false, (struct ibv_qp_cap){ 8, 0, 1, 0, 0 });

	to_rts(&q);
	fake_say("call alloc_mw type=%d\n", type);
	CHECK(mw = ibv_alloc_mw(pd, type));

	for (int round = 0; round < 4; round++) {
		STEP("bind; the next WQE is fenced; revoke");
		uint32_t key = bind_mw(&q, mw, 100 * round, 4096, round ? 1 << round : 0xe,
				    IBV_SEND_SIGNALED | (round == 1 ? IBV_SEND_FENCE : 0));

		poll_cq(run_sends(&q));
		if (round)
			try("SEND after a bind", &q, WR(SEND, SIGNAL, SGES(SGE(0, 64))));
		if (type == IBV_MW_TYPE_1) {
			bind_mw(&q, mw, 0, 0, 0, IBV_SEND_SIGNALED);
			poll_cq(run_sends(&q));
		} else {
			try("LOCAL_INV", &q, WR(LOCAL_INV, SIGNAL, .invalidate_rkey = key));
		}
	}
	try("only the first WQE after it is fenced", &q,
	    WR(SEND, SGES(SGE(0, 64)), .next = WR(SEND, SIGNAL, SGES(SGE(0, 64)))));
	fake_say("call dealloc_mw\n");
	CHECK(!ibv_dealloc_mw(mw));
	destroy_qp(&q);
}

#define TO_SRQ .qp_type.xrc.remote_srqn = 0x717273

static void xrc(void)
{
	struct ibv_xrcd *xrcd;
	struct qp target = { 0 };
	uint8_t cqe[64];

	STEP("XRC: a domain, an SRQ, a target and a sender");
	fake_say("call open_xrcd\n");
	CHECK(xrcd = ibv_open_xrcd(ctx, &(struct ibv_xrcd_init_attr){
		IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT }));
	fake_say("call create_srq max_wr=3 max_sge=1 xrc=1\n");
	CHECK(srq = ibv_create_srq_ex(ctx, &(struct ibv_srq_init_attr_ex){
		.attr = { 3, 1, 0 }, .srq_type = IBV_SRQT_XRC, .pd = pd, .xrcd = xrcd, .cq = cq,
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
			     IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ }));
	fake_dump();
	struct qp q = create_qp(IBV_QPT_XRC_SEND, NULL, false, (struct ibv_qp_cap){ 16, 0, 1, 0, 64 });

	to_rts(&q);

	try("XRC SEND", &q, WR(SEND, SIGNAL, TO_SRQ, SGES(SGE(0, 64))));
	try("XRC SEND_WITH_IMM inline", &q, WR(SEND_WITH_IMM, INLINE, IMM, TO_SRQ, SGES(SGE(0, 64))));
	try("XRC WRITE", &q, WR(RDMA_WRITE, SIGNAL, REMOTE, TO_SRQ, SGES(SGE(0, 4096))));
	try("XRC READ", &q, WR(RDMA_READ, SIGNAL, REMOTE, TO_SRQ, SGES(SGE(0x1000, 4096))));
	try("XRC compare and swap: two blocks", &q,
	    WR(ATOMIC_CMP_AND_SWP, SIGNAL, TO_SRQ, SGES(SGE(0x1000, 8)),
	       .wr.atomic = { 0x0102030405060708, 0x2122232425262728, 0x3132333435363738,
			      0xa1a2a3a4 }));

	STEP("an XRC receive has the SRQ's user index, and the target's QPN");
	destroy_qp(&q);
	fake_say("call create_xrc_target\n");
	CHECK(target.ibv = ibv_create_qp_ex(ctx, &(struct ibv_qp_init_attr_ex){
		.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd }));
	fake_say("ret qp%u\n", target.ibv->handle);
	to_rts(&target);
	CHECK(!post_recv(NULL, RECV(SGES(SGE(0x5000, 512)))));
	target.hw = fake_qp(target.ibv->handle);
	target.hw->cqe_index = fake_srq(srq->handle)->cqe_index;
	srq_cqe(&target, cqe, 0, 200);
	deliver(cqe);

	destroy_qp(&target);
	fake_say("call destroy_srq\n");
	CHECK(!ibv_destroy_srq(srq));
	fake_say("call close_xrcd\n");
	CHECK(!ibv_close_xrcd(xrcd));
}

static void extras(struct qp *rc)
{
	try("SEND_WITH_INV", rc,
	    WR(SEND_WITH_INV, SIGNAL, .invalidate_rkey = 0xa1a2a3a4, SGES(SGE(0, 64))));

	STEP("a receive leaves out its empty SGE");
	CHECK(!post_recv(rc, RECV(SGES(SGE(0x3000, 0), SGE(0x3200, 512)))));

	STEP("resizing the CQ keeps its CQEs: larger, the same, smaller");
	for (int entries = 29; entries > 0; entries -= 11) {
		CHECK(!post_send(rc, WR(SEND, SIGNAL, .next = WR(SEND, SIGNAL))));
		run_sends(rc);
		resize_cq(entries);
		CHECK(!post_send(rc, WR(SEND, SIGNAL)));
		run_sends(rc);
		poll_cq(3);
	}
	paths();
	windows(IBV_QPT_RC, IBV_MW_TYPE_1);
	windows(IBV_QPT_RC, IBV_MW_TYPE_2);
	windows(IBV_QPT_UC, IBV_MW_TYPE_2);
	if (!fake_option("cqe-v0"))
		xrc();
}

int main(void)
{
	bool raw = open_all(5);

	poll_cq(0);

	STEP("RC QP");
	struct qp rc = create_qp(IBV_QPT_RC, NULL, false, (struct ibv_qp_cap){ 4, 3, 4, 2, 256 });

	to_rts(&rc);
	rc_sends(&rc);
	rc_receives(&rc);
	events();
	uc();
	ud();
	if (raw)
		raw_packet();
	shared_receives(&rc);
	errors(&rc);
	if (fake_option("extras"))
		extras(&rc);

	STEP("RESET drops unpolled CQEs and rewinds both rings");
	CHECK(!post_send(&rc, WR(SEND, SIGNAL)));
	run_sends(&rc);
	modify(&rc, IBV_QPS_RESET);
	rc.sq_done = rc.rq_done = 0;
	poll_cq(0);
	CHECK(post_send(&rc, WR(SEND, SIGNAL)));
	to_rts(&rc);
	try("SEND after RESET", &rc, WR(SEND, SIGNAL, SGES(SGE(0, 64))));

	STEP("close");
	destroy_qp(&rc);
	close_all();
	return 0;
}
