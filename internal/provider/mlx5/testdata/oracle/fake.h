/*
 * The "device side" of the stand-in: what a test program may do in place of
 * the card. Everything here is derived from what libmlx5 told the kernel,
 * never from libmlx5's private structures.
 */
#ifndef FAKE_H
#define FAKE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct fake_qp {
	uint32_t qpn;
	uint32_t cqe_index;	/* what the card puts in CQE bytes 33..35 */
	uint32_t sq_blocks;	/* send ring size in 64-byte blocks */
	uint8_t *sq;
	uint32_t *db;		/* doorbell record: receive, send */
};

struct fake_srq {
	uint8_t *slots;
	size_t stride;
	uint32_t *db;		/* doorbell record: receives posted */
	uint32_t cqe_index;	/* of an XRC SRQ: as in fake_qp */
};

/* Whether FAKE_MLX5 holds an option. */
bool fake_option(const char *name);

/* Objects are named by their kernel handle (ibv_qp.handle, ibv_cq.handle). */
struct fake_qp *fake_qp(uint32_t handle);
struct fake_srq *fake_srq(uint32_t handle);

/* Write a CQE to the next slot, with the owner bit of the current lap. */
void fake_push_cqe(uint32_t cq_handle, const uint8_t cqe[64]);

/* Write it with the wrong owner bit instead, and do not advance. */
void fake_stale_cqe(uint32_t cq_handle, const uint8_t cqe[64]);

/* Make the CQ's completion channel readable. */
void fake_cq_event(uint32_t cq_handle);

/* Print what libmlx5 wrote to rings, records and UARs since the last call. */
void fake_dump(void);

/* Transcript output, which fake_trace(false) suspends. */
void fake_trace(bool on);
void fake_say(const char *fmt, ...) __attribute__((format(printf, 1, 2)));
void fake_hex(const void *p, size_t n);	/* ends the line */

/* Big-endian fields of n bytes, for building CQEs and reading WQEs. */
static inline void put_be(uint8_t *p, int n, uint32_t v)
{
	for (; n--; v >>= 8)
		p[n] = v;
}

static inline uint32_t get_be(const void *p, int n)
{
	uint32_t v = 0;

	for (int i = 0; i < n; i++)
		v = v << 8 | ((const uint8_t *)p)[i];
	return v;
}

/* Byte offsets in a 64-byte CQE. */
enum {
	CQE_PATH_BITS = 17,
	CQE_SLID = 22, CQE_FLAGS_RQPN = 24, CQE_CSUM_OK = 28, CQE_HDR_TYPE = 29,
	CQE_INDEX = 32, CQE_IMM = 36, CQE_BYTES = 44, CQE_VENDOR_ERR = 54,
	CQE_SYNDROME = 55, CQE_WQE_OPCODE = 56, CQE_QPN = 57, CQE_COUNTER = 60,
	CQE_OP_OWN = 63,
};

/* Start a CQE of the given kind (MLX5_CQE_*) for WQE number `counter`. */
static inline void cqe_init(uint8_t cqe[64], const struct fake_qp *qp, int kind,
			    uint16_t counter)
{
	__builtin_memset(cqe, 0, 64);
	put_be(cqe + CQE_INDEX, 4, qp->cqe_index);
	put_be(cqe + CQE_QPN, 3, qp->qpn);
	put_be(cqe + CQE_COUNTER, 2, counter);
	cqe[CQE_OP_OWN] = kind << 4;
}

#endif
