/*
 * call SIZE ROUNDS: prints each round's nanoseconds per call.
 *
 * The posts and polls of an RPC, both ends' together and with nothing between
 * them. For the request and again for the reply: an inline SEND of SIZE bytes,
 * of which every 16th is signalled, a poll, and the shared receive posted again.
 */
#include "bench.h"

enum { SIGNAL_EVERY = 16, MESSAGES = 2 * ROUND_SIZE, SLOTS = 32, MAX_SIZE = 128 };

static char message[MAX_SIZE];

static void prepare_calls(int size)
{
	struct fake_qp *hw = fake_qp(qp->handle);
	uint32_t next = get_be(hw->db + 1, 4), blocks = (16 + 4 + size + 63) / 64;
	uint8_t cqe[64];

	for (int i = 0; i < MESSAGES; i++) {
		if (i % SIGNAL_EVERY == SIGNAL_EVERY - 1) {
			cqe_init(cqe, hw, MLX5_CQE_REQ, next + i * blocks);
			cqe[CQE_WQE_OPCODE] = MLX5_OPCODE_SEND_IMM;
			fake_push_cqe(cq->handle, cqe);
		}
		cqe_init(cqe, hw, MLX5_CQE_RESP_SEND_IMM, i % SLOTS);
		put_be(cqe + CQE_BYTES, 4, size);
		fake_push_cqe(cq->handle, cqe);
	}
}

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	int size = atoi(argv[1]);
	struct ibv_pd *pd = open_pd();
	struct ibv_mr *mr = ibv_reg_mr(pd, message, MAX_SIZE, IBV_ACCESS_LOCAL_WRITE);
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { SLOTS - 1, 1, 0 } });

	CHECK(mr && srq && size > 0 && size <= MAX_SIZE);
	create_queues(pd, 2 * MESSAGES, srq, MAX_SIZE);
	struct ibv_sge sge = { (uintptr_t)message, size, mr->lkey };
	struct ibv_send_wr send = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND_WITH_IMM }, *bad_send;
	struct ibv_recv_wr recv = { .sg_list = &sge, .num_sge = 1 }, *bad_recv;
	uint64_t received = 0;

	for (; recv.wr_id < SLOTS / 2; recv.wr_id++)
		CHECK(!ibv_post_srq_recv(srq, &recv, &bad_recv));
	for (int rounds = atoi(argv[2]); rounds > 0; rounds--) {
		prepare_calls(size);
		double start = now();

		for (int i = 0; i < MESSAGES; i++) {
			int signalled = i % SIGNAL_EVERY == SIGNAL_EVERY - 1;

			send.send_flags = IBV_SEND_INLINE | (signalled ? IBV_SEND_SIGNALED : 0);
			CHECK(!ibv_post_send(qp, &send, &bad_send));
			CHECK(poll_batch(1 + signalled) == 1 + signalled);
			CHECK(!completions[signalled].status && completions[signalled].wr_id == received++);
			CHECK(!ibv_post_srq_recv(srq, &recv, &bad_recv));
			recv.wr_id++;
		}
		printf("%.2f\n", (now() - start) / ROUND_SIZE);
	}
	return 0;
}
