/* sender MODE DEVICE GID_INDEX FILE PACKET_SIZE
 *
 * Sends FILE to a receiver that was set up statically, using libibverbs alone.
 * MODE is write, send or ud. It prints its QP number, and then reads the
 * receiver's values from standard input: GID QPN PSN QKEY. Its first PSN is 0. */
#include <arpa/inet.h>
#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <infiniband/verbs.h>

#define MUST(ok) do { if (!(ok)) { fprintf(stderr, "failed: %s\n", #ok); exit(1); } } while (0)

enum { GRANTS = 32, MAX_BLOCK = 1 << 20 };

static struct {
	struct { uint64_t address; uint32_t rkey, length; } grants[GRANTS];
	char data[MAX_BLOCK];
} memory;

static struct ibv_qp *qp;
static struct ibv_mr *mr;

static struct ibv_wc await(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	while (ibv_poll_cq(cq, 1, &wc) == 0)
		;
	if (wc.status != IBV_WC_SUCCESS) {
		fprintf(stderr, "%s\n", ibv_wc_status_str(wc.status));
		exit(1);
	}
	return wc;
}

static void expect_grant(int i)
{
	struct ibv_sge sge = { (uintptr_t)&memory.grants[i], sizeof memory.grants[i], mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = i, .sg_list = &sge, .num_sge = 1 }, *bad;
	MUST(ibv_post_recv(qp, &wr, &bad) == 0);
}

/* Sends the first length bytes of data, and waits for that to complete. */
static void transmit(struct ibv_send_wr wr, size_t length)
{
	struct ibv_sge sge = { (uintptr_t)memory.data, length, mr->lkey };
	struct ibv_send_wr *bad;
	wr.sg_list = &sge;
	wr.num_sge = length > 0;
	wr.send_flags = IBV_SEND_SIGNALED;
	MUST(ibv_post_send(qp, &wr, &bad) == 0);
	await(qp->send_cq);
}

static void send_blocks(FILE *file)
{
	for (int i = 0; i < GRANTS; i++)
		expect_grant(i);
	transmit((struct ibv_send_wr){ .opcode = IBV_WR_SEND }, 0); /* ready */
	for (int last = 0; !last;) {
		int i = await(qp->recv_cq).wr_id;
		uint32_t room = ntohl(memory.grants[i].length);
		struct ibv_send_wr wr = {
			.opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
			.wr.rdma = { be64toh(memory.grants[i].address), ntohl(memory.grants[i].rkey) },
		};
		expect_grant(i);
		MUST(room <= MAX_BLOCK);
		size_t length = fread(memory.data, 1, room, file);
		last = length < room;
		wr.imm_data = htonl(length | (uint32_t)last << 31);
		transmit(wr, length);
	}
}

static void send_packets(FILE *file, size_t size, struct ibv_send_wr wr)
{
	while (fread(memory.data, size, 1, file) == 1)
		transmit(wr, size);
	memset(memory.data, 0, 24);
	memcpy(memory.data, "DADAEND1", 8);
	transmit(wr, 24);
}

int main(int argc, char **argv)
{
	MUST(argc == 6);
	int ud = strcmp(argv[1], "ud") == 0;
	FILE *file = fopen(argv[4], "rb");
	struct ibv_device **device = ibv_get_device_list(NULL);
	MUST(file && device);
	while (*device && strcmp(ibv_get_device_name(*device), argv[2]) != 0)
		device++;
	struct ibv_context *context;
	struct ibv_pd *pd;
	MUST(*device && (context = ibv_open_device(*device)) && (pd = ibv_alloc_pd(context)));
	MUST(mr = ibv_reg_mr(pd, &memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE));
	struct ibv_qp_init_attr init = {
		.send_cq = ibv_create_cq(context, 1, NULL, NULL, 0),
		.recv_cq = ibv_create_cq(context, GRANTS, NULL, NULL, 0),
		.cap = { .max_send_wr = 1, .max_recv_wr = GRANTS, .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = ud ? IBV_QPT_UD : IBV_QPT_RC,
	};
	MUST(init.send_cq && init.recv_cq && (qp = ibv_create_qp(pd, &init)));
	printf("qpn %u\n", qp->qp_num);
	fflush(stdout);

	char gid[64], mapped[80];
	struct ibv_qp_attr attr = {
		.port_num = 1, .path_mtu = IBV_MTU_4096, .min_rnr_timer = 12, .timeout = 16, .retry_cnt = 6, .rnr_retry = 7,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .hop_limit = 64, .sgid_index = atoi(argv[3]) } },
	};
	MUST(scanf("%63s %u %u %u", gid, &attr.dest_qp_num, &attr.rq_psn, &attr.qkey) == 4);
	snprintf(mapped, sizeof mapped, "%s%s", strchr(gid, ':') ? "" : "::ffff:", gid);
	MUST(inet_pton(AF_INET6, mapped, attr.ah_attr.grh.dgid.raw) == 1);
	int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
		ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		IBV_QP_SQ_PSN | (ud ? 0 : IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
	};
	for (int i = 0; i < 3; i++) {
		attr.qp_state = IBV_QPS_INIT + i;
		MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[i]) == 0);
	}

	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND };
	if (ud) {
		MUST(wr.wr.ud.ah = ibv_create_ah(pd, &attr.ah_attr));
		wr.wr.ud.remote_qpn = attr.dest_qp_num;
		wr.wr.ud.remote_qkey = attr.qkey;
	}
	if (strcmp(argv[1], "write") == 0)
		send_blocks(file);
	else
		send_packets(file, atoi(argv[5]), wr);
	return 0;
}
