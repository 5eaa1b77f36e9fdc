/*
 * LD_PRELOAD stand-in for the kernel under libibverbs + libmlx5.
 *
 * /dev/infiniband/uverbs0 is opened as /dev/null (a character device, which
 * libibverbs insists on); ioctl, write and mmap on that descriptor are then
 * answered here and printed. One context, one thread.
 *
 * FAKE_MLX5 is a comma-separated list of departures from a current kernel:
 *   write       no ioctl interface: every command arrives through write()
 *   static-uar  no dynamic UARs: the kernel hands out bfreg indexes
 *   l2-inline   the card wants the Ethernet header inside the WQE
 *   no-wc       no write-combining, so no BlueFlame
 *   cqe-v0      CQEs carry no user index
 *   infiniband  the port is InfiniBand, not RoCE
 *   page-64k    the system's pages have 64 KiB, and each holds 16 UARs
 *   no-scatter  libmlx5 is told not to ask for payloads inside CQEs
 *   extras      scenario.c adds its further cases
 *   quiet       print nothing
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <infiniband/verbs.h>
#include <linux/netlink.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "fake.h"

#define DEVICE "/dev/infiniband/uverbs0"
#define PAGE (fake_option("page-64k") ? 65536 : 4096)
#define CQE_KIND_RESIZE 5
#define MAX_RING 32768
#define POISON 0xa5	/* UAR filler, so that stores of zero show up too */
#define COUNT(a) (sizeof(a) / sizeof(*(a)))

/* The libc function that one of ours hides. */
#define REAL(f) ((__typeof__(&f))dlsym(RTLD_NEXT, #f))

bool fake_option(const char *name)
{
	const char *s = getenv("FAKE_MLX5");

	return s && strstr(s, name);
}

static void die(const char *why)
{
	fflush(stdout);
	fprintf(stderr, "fake mlx5: %s\n", why);
	abort();
}

static uint32_t pow2(uint32_t n)
{
	uint32_t p = 1;

	while (p < n)
		p *= 2;
	return p;
}

/* ---- Transcript ---- */

static bool muted;

__attribute__((constructor)) static void init(void)
{
	muted = fake_option("quiet");
	if (fake_option("no-scatter"))
		setenv("MLX5_SCATTER_TO_CQE", "0", 1);
}

void fake_trace(bool on)
{
	muted = !on || fake_option("quiet");
}

void fake_say(const char *fmt, ...)
{
	va_list ap;

	if (muted)
		return;
	va_start(ap, fmt);
	vprintf(fmt, ap);
	va_end(ap);
}

void fake_hex(const void *p, size_t n)
{
	for (size_t i = 0; i < n && !muted; i++)
		printf(i % 8 ? "%02x" : " %02x", ((const uint8_t *)p)[i]);
	fake_say("\n");
}

/*
 * Commands are copied before they are handled and printed afterwards, so a
 * handler normalises a pointer by overwriting it as it takes it.
 */

/* A pointer whose value means nothing to the card: prints as ee..ee. */
static uint64_t take_cookie(__u64 *field)
{
	uint64_t v = *field;

	*field = 0xeeeeeeeeeeeeeeee;
	return v;
}

/* A ring or record: prints as 0xddHH0R0ooo (handle, role, offset in page). */
enum role { RING = 1, RAW_SQ, RECORD };

static void *take_address(__u64 *field, uint32_t handle, enum role role)
{
	uint64_t v = *field;

	if (v)
		*field = 0xdd00000000 | handle << 24 | role << 16 | v % PAGE;
	return (void *)(uintptr_t)v;
}

/* ---- Memory shared with the card ---- */

static struct watch {
	char name[24];
	uint8_t *mem, *seen;	/* seen is NULL for a UAR */
	size_t size, row;
	int handle;
} watches[1024];
static size_t nwatches;

static struct watch *watch(int handle, const char *fmt, void *mem, size_t size,
			   size_t row)
{
	struct watch *w = &watches[nwatches];

	if (++nwatches > COUNT(watches))
		die("too many rings");
	*w = (struct watch){ .mem = mem, .size = size, .row = row, .handle = handle };
	w->seen = row ? calloc(1, size + 1) : NULL;
	snprintf(w->name, sizeof(w->name), fmt, handle);
	return w;
}

static void dump_uar(struct watch *w)
{
	uint8_t untouched[8];

	memset(untouched, POISON, 8);
	for (size_t at = 0, end; at < w->size; at = end + 8) {
		for (end = at; end < w->size; end += 8)
			if (!memcmp(w->mem + end, untouched, 8))
				break;
		if (end > at) {
			fake_say("mmio %s +0x%03zx", w->name, at);
			fake_hex(w->mem + at, end - at);
		}
	}
	memset(w->mem, POISON, w->size);
}

void fake_dump(void)
{
	for (struct watch *w = watches; w < watches + nwatches; w++)
		for (size_t at = 0; w->seen && at < w->size; at += w->row) {
			if (!memcmp(w->mem + at, w->seen + at, w->row))
				continue;
			memcpy(w->seen + at, w->mem + at, w->row);
			fake_say("mem %s +0x%03zx", w->name, at);
			fake_hex(w->mem + at, w->row);
		}
	for (struct watch *w = watches; w < watches + nwatches; w++)
		if (!w->seen)
			dump_uar(w);
}

/* ---- Objects ---- */

static struct object {
	struct fake_qp qp;
	struct fake_srq srq;
	struct watch *cq;
	uint32_t produced;	/* CQEs written so far */
	uint64_t cookie;	/* goes back in completion events */
	int event_fd;
	uint32_t events;	/* completion events sent so far */
} objects[256];
static uint32_t nobjects;

static struct {
	int fd;
	bool dynamic_uar;
	uint32_t cqe_version, bfregs, low_latency_bfregs, nqps;
} dev = { .fd = -1 };

/* Numbers have distinct bytes so that byte order is plain in a dump. */
#define QPN(handle) (0x0a0b00 + (handle))
#define CQN(handle) (0x0c0d00 + (handle))
#define SRQN(handle) (0x0e0f00 + (handle))
#define MKEY(handle) (0x11223300 + (handle))

static uint32_t new_handle(void)
{
	if (nobjects == COUNT(objects))
		die("too many objects");
	return nobjects++;
}

static int destroy(uint32_t handle)
{
	for (size_t i = 0; i < nwatches; i++)
		if (watches[i].seen && watches[i].handle == (int)handle)
			watches[i].size = 0;
	return handle < nobjects ? 0 : ENOENT;
}

/* An event descriptor is a pipe at a fixed number; fd + 1 is our end. */
static int new_event_fd(void)
{
	static int next = 200;
	int p[2];

	if (pipe(p) || dup2(p[0], next) < 0 || dup2(p[1], next + 1) < 0)
		die("no descriptor for events");
	close(p[0]);
	close(p[1]);
	return (next += 2) - 2;
}

struct fake_qp *fake_qp(uint32_t handle)
{
	return &objects[handle].qp;
}

struct fake_srq *fake_srq(uint32_t handle)
{
	return &objects[handle].srq;
}

static void write_cqe(struct object *o, const uint8_t cqe[64], bool stale)
{
	size_t total = (size_t)o->produced * 64, at = total % o->cq->size;
	uint8_t *slot = o->cq->mem + at;

	memcpy(slot, cqe, 64);
	slot[CQE_OP_OWN] |= (total / o->cq->size & 1) ^ stale;
	memcpy(o->cq->seen + at, slot, 64);
	fake_say("cqe %s +0x%03zx", o->cq->name, at);
	fake_hex(slot, 64);
	o->produced += !stale;
}

void fake_push_cqe(uint32_t handle, const uint8_t cqe[64])
{
	write_cqe(&objects[handle], cqe, false);
}

void fake_stale_cqe(uint32_t handle, const uint8_t cqe[64])
{
	write_cqe(&objects[handle], cqe, true);
}

void fake_cq_event(uint32_t handle)
{
	struct object *o = &objects[handle];

	if (write(o->event_fd + 1, &o->cookie, 8) != 8)
		die("CQ has no completion channel");
	o->events++;
}

/* ---- The driver's half of each command, shared by both interfaces ---- */

/* One command's bytes. Zero-padded, so short requests read as zeros. */
struct bytes {
	size_t len;
	union { uint8_t b[1024]; __u64 align; };
};
#define AS(type, bytes) ((struct type *)(bytes)->b)

static int open_context(struct bytes *in, struct bytes *out)
{
	struct mlx5_ib_alloc_ucontext_req_v2 *req = AS(mlx5_ib_alloc_ucontext_req_v2, in);

	if (req->flags & ~MLX5_IB_ALLOC_UCTX_DEVX || req->comp_mask)
		return EOPNOTSUPP;
	if (req->num_low_latency_bfregs > req->total_num_bfregs - 1)
		return EINVAL;
	dev.dynamic_uar = req->lib_caps & MLX5_LIB_CAP_DYN_UAR &&
			  !fake_option("static-uar") && !fake_option("write");
	dev.cqe_version = req->max_cqe_version && !fake_option("cqe-v0");
	dev.bfregs = dev.dynamic_uar ? 0 : req->total_num_bfregs;
	dev.low_latency_bfregs = req->num_low_latency_bfregs;
	*AS(mlx5_ib_alloc_ucontext_resp, out) = (struct mlx5_ib_alloc_ucontext_resp){
		.qp_tab_size = 1 << 18, .cache_line_size = 64, .num_ports = 1,
		.bf_reg_size = fake_option("no-wc") ? 0 : 512, .tot_bfregs = dev.bfregs,
		.max_sq_desc_sz = 1024, .max_rq_desc_sz = 512,
		.max_send_wqebb = MAX_RING, .max_recv_wr = MAX_RING,
		.max_srq_recv_wr = MAX_RING,
		.response_length = out->len, .cqe_version = dev.cqe_version,
		.cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE |
				 MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
		.eth_min_inline = fake_option("infiniband") ? MLX5_USER_INLINE_MODE_NA :
				  fake_option("l2-inline") ? MLX5_USER_INLINE_MODE_L2 :
							     MLX5_USER_INLINE_MODE_NONE,
		.log_uar_size = 12, .num_uars_per_page = PAGE / 4096,
	};
	return 0;
}

static const struct ib_uverbs_query_device_resp device_attr = {
	.fw_ver = 16ULL << 32 | 35 << 16 | 1000,
	.vendor_id = 0x2c9, .vendor_part_id = 0x1017, .phys_port_cnt = 1,
	.max_mr_size = ~0ULL, .page_size_cap = ~0xfffULL,
	.device_cap_flags = IBV_DEVICE_RAW_IP_CSUM | IBV_DEVICE_MANAGED_FLOW_STEERING |
			    IBV_DEVICE_XRC,
	.max_mw = 1 << 24,
	.max_qp = 1 << 18, .max_qp_wr = MAX_RING, .max_sge = 30, .max_sge_rd = 30,
	.max_cq = 1 << 24, .max_cqe = (1 << 22) - 1, .max_mr = 1 << 24,
	.max_pd = 1 << 23, .max_ah = 0x7fffffff, .max_pkeys = 128,
	.max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .atomic_cap = IBV_ATOMIC_HCA,
	.max_srq = 1 << 23, .max_srq_wr = MAX_RING - 1, .max_srq_sge = 31,
};

static const struct ib_uverbs_query_port_resp roce_port = {
	.state = IBV_PORT_ACTIVE, .phys_state = 5, .max_msg_sz = 1 << 30,
	.max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_1024,
	.gid_tbl_len = 1, .pkey_tbl_len = 1, .active_width = 2, .active_speed = 32,
	.link_layer = IBV_LINK_LAYER_ETHERNET, .flags = IBV_QPF_GRH_REQUIRED,
};

static struct ib_uverbs_query_port_resp port_attr(void)
{
	struct ib_uverbs_query_port_resp port = roce_port;

	if (fake_option("infiniband")) {
		port.link_layer = IBV_LINK_LAYER_INFINIBAND;
		port.flags = 0;
		port.lid = 0x7170, port.lmc = 3, port.sm_lid = 1;
	}
	return port;
}

static int create_cq(uint32_t h, uint32_t *cqe, __u64 *cookie, int event_fd,
		     struct bytes *in, struct bytes *out)
{
	struct mlx5_ib_create_cq *req = AS(mlx5_ib_create_cq, in);
	uint32_t entries = pow2(*cqe + 1);

	if (req->cqe_size != 64)
		return req->cqe_size == 128 ? EOPNOTSUPP : EINVAL; /* not modelled */
	if (dev.dynamic_uar && !(req->flags & MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX))
		return EINVAL;
	objects[h].cookie = take_cookie(cookie);
	objects[h].event_fd = event_fd;
	objects[h].cq = watch(h, "cq%d", take_address(&req->buf_addr, h, RING),
			      entries * 64, 64);
	watch(h, "cq%d.db", take_address(&req->db_addr, h, RECORD), 8, 8);
	*cqe = entries - 1;
	AS(mlx5_ib_create_cq_resp, out)->cqn = CQN(h);
	return 0;
}

/* The card ends the old ring with a CQE of its own, and counts on in the new. */
static int resize_cq(uint32_t h, uint32_t *cqe, struct bytes *in)
{
	struct mlx5_ib_resize_cq *req = AS(mlx5_ib_resize_cq, in);
	uint32_t entries = pow2(*cqe + 1);

	fake_push_cqe(h, (uint8_t[64]){ [CQE_OP_OWN] = CQE_KIND_RESIZE << 4 });
	objects[h].cq->size = 0;
	objects[h].cq = watch(h, "cq%d", take_address(&req->buf_addr, h, RING),
			      entries * 64, 64);
	*cqe = entries - 1;
	return 0;
}

/* The request holds no ring size: it follows from max_wr and max_sge. */
static int create_srq(uint32_t h, uint32_t *max_wr, uint32_t max_sge,
		      struct bytes *in, struct bytes *out)
{
	struct mlx5_ib_create_srq *req = AS(mlx5_ib_create_srq, in);
	uint32_t entries = pow2(*max_wr + 1);
	uint32_t stride = max_sge ? pow2(16 + 16 * max_sge) : 32;

	if (*max_wr >= MAX_RING || req->reserved0 || req->reserved1)
		return EINVAL;
	objects[h].srq = (struct fake_srq){ take_address(&req->buf_addr, h, RING), stride,
					    take_address(&req->db_addr, h, RECORD), req->uidx };
	watch(h, "srq%d", objects[h].srq.slots, entries * stride, stride);
	watch(h, "srq%d.db", objects[h].srq.db, 4, 4);
	*max_wr = entries - 1;
	AS(mlx5_ib_create_srq_resp, out)->srqn = SRQN(h);
	return 0;
}

/* Exclusive registers first, from the top group; then the shared ones. */
static uint32_t static_bfreg(void)
{
	uint32_t n = dev.nqps++, low = dev.low_latency_bfregs, first = dev.bfregs - low;

	n = n < low ? first + n : first > 1 ? 1 + (n - low) % (first - 1) : 0;
	return n / 2 * 4 + n % 2;	/* two usable registers of four per UAR */
}

static int create_qp(uint32_t h, int type, uint32_t max_recv_wr, int srq,
		     struct bytes *in, struct bytes *out)
{
	struct mlx5_ib_create_qp *req = AS(mlx5_ib_create_qp, in);
	bool raw = type == IBV_QPT_RAW_PACKET, has_rq = max_recv_wr && srq < 0;
	uint32_t blocks = req->sq_wqe_count;
	size_t rq_size = (size_t)req->rq_wqe_count << req->rq_wqe_shift;
	uint8_t *buf = take_address(&req->buf_addr, h, RING);
	uint8_t *sq_buf = take_address(&req->sq_buf_addr, h, RAW_SQ);
	uint32_t *db = take_address(&req->db_addr, h, RECORD);

	if (blocks & (blocks - 1) || blocks > MAX_RING || (raw && !dev.cqe_version) ||
	    (!has_rq && (req->rq_wqe_count || req->rq_wqe_shift)) ||
	    (dev.cqe_version && req->uidx >= 0xffffff) ||
	    (dev.dynamic_uar && !(req->flags & MLX5_QP_FLAG_UAR_PAGE_INDEX)))
		return EINVAL;
	objects[h].qp = (struct fake_qp){
		.qpn = QPN(h), .db = db,
		.sq = raw ? sq_buf : buf + rq_size, .sq_blocks = blocks,
		.cqe_index = dev.cqe_version ? req->uidx : srq < 0 ? 0 : SRQN((uint32_t)srq),
	};
	watch(h, "qp%d.rq", buf, rq_size, 1 << req->rq_wqe_shift);
	watch(h, "qp%d.sq", objects[h].qp.sq, blocks * 64, 64);
	watch(h, "qp%d.db", db, 8, 8);
	AS(mlx5_ib_create_qp_resp, out)->bfreg_index =
		dev.dynamic_uar ? 1U << 31 : static_bfreg();
	return 0;
}

/* ---- Numbered commands: write(), or the same inside INVOKE_WRITE ---- */

#define CMD(name) IB_USER_VERBS_CMD_##name
#define EX(name) (IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_##name)
#define SIZE(type) sizeof(struct ib_uverbs_##type)
#define ASKS(name, type) { CMD(name), #name, SIZE(type), SIZE(type##_resp) }
#define TELLS(name, type) { CMD(name), #name, SIZE(type), 0 }

/* A plain write() does not say where the core part ends, hence the sizes. */
static const struct command {
	uint32_t number;
	const char *name;
	size_t in, out;
} commands[] = {
	ASKS(GET_CONTEXT, get_context), ASKS(QUERY_DEVICE, query_device),
	ASKS(QUERY_PORT, query_port), ASKS(ALLOC_PD, alloc_pd), ASKS(REG_MR, reg_mr),
	ASKS(CREATE_COMP_CHANNEL, create_comp_channel), ASKS(CREATE_CQ, create_cq),
	ASKS(CREATE_SRQ, create_srq), ASKS(CREATE_QP, create_qp),
	ASKS(CREATE_AH, create_ah), ASKS(DESTROY_CQ, destroy_cq),
	ASKS(DESTROY_SRQ, destroy_srq), ASKS(DESTROY_QP, destroy_qp),
	ASKS(RESIZE_CQ, resize_cq), ASKS(ALLOC_MW, alloc_mw), ASKS(OPEN_XRCD, open_xrcd),
	TELLS(MODIFY_QP, modify_qp), TELLS(DEALLOC_PD, dealloc_pd),
	TELLS(DEREG_MR, dereg_mr), TELLS(DESTROY_AH, destroy_ah),
	{ EX(QUERY_DEVICE), "EX_QUERY_DEVICE", 0, 0 },
	{ EX(CREATE_FLOW), "EX_CREATE_FLOW", 0, 0 },
	{ EX(DESTROY_FLOW), "EX_DESTROY_FLOW", 0, 0 },
};

static const struct command *find_command(uint32_t number)
{
	static const struct command unknown = { .name = "unknown" };

	for (size_t i = 0; i < COUNT(commands); i++)
		if (commands[i].number == number)
			return &commands[i];
	return &unknown;
}

static int run_command(uint32_t number, struct bytes *in, struct bytes *out,
		       struct bytes *drv_in, struct bytes *drv_out)
{
	uint32_t *word = (uint32_t *)in->b, h;

	if (in->len < find_command(number)->in)
		return ENOSPC;	/* also how libibverbs probes for INVOKE_WRITE */
	if (find_command(number)->out)
		take_cookie(&in->align);	/* the reply's address */

	switch (number) {
	case CMD(GET_CONTEXT):
		AS(ib_uverbs_get_context_resp, out)->async_fd = new_event_fd();
		AS(ib_uverbs_get_context_resp, out)->num_comp_vectors = 1;
		return open_context(drv_in, drv_out);
	case EX(QUERY_DEVICE):
		AS(ib_uverbs_ex_query_device_resp, out)->response_length = out->len;
		AS(mlx5_ib_query_device_resp, drv_out)->response_length = drv_out->len;
		/* fall through */
	case CMD(QUERY_DEVICE):
		*AS(ib_uverbs_query_device_resp, out) = device_attr;
		return 0;
	case CMD(QUERY_PORT):
		*AS(ib_uverbs_query_port_resp, out) = port_attr();
		return 0;
	case CMD(ALLOC_PD):
		AS(ib_uverbs_alloc_pd_resp, out)->pd_handle = h = new_handle();
		AS(mlx5_ib_alloc_pd_resp, drv_out)->pdn = 0x40 + h;
		return 0;
	case CMD(REG_MR):
		h = new_handle();
		*AS(ib_uverbs_reg_mr_resp, out) = (struct ib_uverbs_reg_mr_resp){
			.mr_handle = h, .lkey = MKEY(h), .rkey = MKEY(h) };
		return 0;
	case CMD(ALLOC_MW):
		h = new_handle();
		*AS(ib_uverbs_alloc_mw_resp, out) = (struct ib_uverbs_alloc_mw_resp){
			.mw_handle = h, .rkey = MKEY(h << 8) };
		return 0;
	case CMD(OPEN_XRCD):
		AS(ib_uverbs_open_xrcd_resp, out)->xrcd_handle = new_handle();
		return 0;
	case CMD(CREATE_COMP_CHANNEL):
		AS(ib_uverbs_create_comp_channel_resp, out)->fd = new_event_fd();
		return 0;
	case CMD(CREATE_CQ): {
		struct ib_uverbs_create_cq *req = AS(ib_uverbs_create_cq, in);
		struct ib_uverbs_create_cq_resp *resp = AS(ib_uverbs_create_cq_resp, out);

		resp->cq_handle = h = new_handle();
		resp->cqe = req->cqe;
		return create_cq(h, &resp->cqe, &req->user_handle, req->comp_channel,
				 drv_in, drv_out);
	}
	case CMD(RESIZE_CQ): {
		struct ib_uverbs_resize_cq *req = AS(ib_uverbs_resize_cq, in);
		struct ib_uverbs_resize_cq_resp *resp = AS(ib_uverbs_resize_cq_resp, out);

		resp->cqe = req->cqe;
		return resize_cq(req->cq_handle, &resp->cqe, drv_in);
	}
	case CMD(CREATE_SRQ): {
		struct ib_uverbs_create_srq *req = AS(ib_uverbs_create_srq, in);
		struct ib_uverbs_create_srq_resp *resp = AS(ib_uverbs_create_srq_resp, out);

		take_cookie(&req->user_handle);
		resp->srq_handle = h = new_handle();
		resp->max_wr = req->max_wr;
		resp->max_sge = req->max_sge;
		return create_srq(h, &resp->max_wr, req->max_sge, drv_in, drv_out);
	}
	case CMD(CREATE_QP): {
		struct ib_uverbs_create_qp *req = AS(ib_uverbs_create_qp, in);
		bool has_rq = !req->is_srq && req->max_recv_wr;

		take_cookie(&req->user_handle);
		h = new_handle();
		*AS(ib_uverbs_create_qp_resp, out) = (struct ib_uverbs_create_qp_resp){
			.qp_handle = h, .qpn = QPN(h),
			.max_send_wr = req->max_send_wr, .max_send_sge = req->max_send_sge,
			.max_recv_wr = has_rq ? req->max_recv_wr : 0,
			.max_recv_sge = has_rq ? req->max_recv_sge : 0,
			.max_inline_data = req->max_inline_data };
		return create_qp(h, req->qp_type, req->max_recv_wr,
				 req->is_srq ? (int)req->srq_handle : -1, drv_in, drv_out);
	}
	case CMD(CREATE_AH):
		take_cookie(&AS(ib_uverbs_create_ah, in)->user_handle);
		AS(ib_uverbs_create_ah_resp, out)->ah_handle = new_handle();
		*AS(mlx5_ib_create_ah_resp, drv_out) = (struct mlx5_ib_create_ah_resp){
			.response_length = 10, .dmac = { 2, 0xaa, 0xbb, 0xcc, 0xdd, 2 } };
		return 0;
	case EX(CREATE_FLOW):
		AS(ib_uverbs_create_flow_resp, out)->flow_handle = new_handle();
		return 0;
	case CMD(MODIFY_QP):
		return 0;	/* states and attribute masks are not checked */
	case CMD(DEALLOC_PD): case CMD(DEREG_MR): case CMD(DESTROY_AH):
		return destroy(word[0]);
	case EX(DESTROY_FLOW):
		return destroy(word[1]);
	case CMD(DESTROY_CQ):
		/* libibverbs waits until this many events are acknowledged. */
		AS(ib_uverbs_destroy_cq_resp, out)->comp_events_reported =
			objects[word[2] % COUNT(objects)].events;
		/* fall through */
	case CMD(DESTROY_SRQ): case CMD(DESTROY_QP):
		return destroy(word[2]);
	}
	return EOPNOTSUPP;
}

static void load(struct bytes *to, const void *from, size_t len)
{
	if (len > sizeof(to->b))
		die("command too long");
	memset(to, 0, sizeof(*to));
	to->len = len;
	if (from)
		memcpy(to->b, from, len);
}

static void show(const char *label, const struct bytes *b)
{
	if (b->len) {
		fake_say("  %s %zu", label, b->len);
		fake_hex(b->b, b->len);
	}
}

static int finish(int err)
{
	fake_say("  = %s\n", err ? strerrorname_np(err) : "ok");
	if (err)
		errno = err;
	return err ? -1 : 0;
}

ssize_t write(int fd, const void *data, size_t len)
{
	if (fd != dev.fd)
		return REAL(write)(fd, data, len);

	const struct ib_uverbs_cmd_hdr *hdr = data;
	const struct ib_uverbs_ex_cmd_hdr *ex = (const void *)(hdr + 1);
	const struct command *cmd = find_command(hdr->command);
	struct bytes head, in, out, drv_in, drv_out;
	uint8_t *reply;

	if (hdr->command & IB_USER_VERBS_CMD_FLAG_EXTENDED) {
		/* Lengths are in 8-byte words and leave out both headers. */
		load(&head, data, sizeof(*hdr) + sizeof(*ex));
		load(&in, ex + 1, hdr->in_words * 8);
		load(&out, NULL, hdr->out_words * 8);
		load(&drv_out, NULL, ex->provider_out_words * 8);
		reply = ex->response ? (void *)take_cookie((__u64 *)head.b + 1) : NULL;
	} else {
		/* Lengths are in 4-byte words and cover everything. */
		load(&head, data, sizeof(*hdr));
		load(&in, hdr + 1, cmd->in);
		load(&out, NULL, cmd->out);
		load(&drv_out, NULL, hdr->out_words * 4 - cmd->out);
		reply = cmd->out ? (void *)in.align : NULL;
	}
	load(&drv_in, (const uint8_t *)data + head.len + in.len, len - head.len - in.len);

	int err = run_command(hdr->command, &in, &out, &drv_in, &drv_out);

	fake_say("write command=0x%x %s\n", hdr->command, cmd->name);
	show("header", &head);
	show("core-in", &in);
	show("driver-in", &drv_in);
	if (!err && reply) {
		memcpy(reply, out.b, out.len);
		memcpy(reply + out.len, drv_out.b, drv_out.len);
		show("core-out", &out);
		show("driver-out", &drv_out);
	}
	return finish(err) ?: (ssize_t)len;
}

/* ---- The ioctl interface ---- */

/* The attributes of the ioctl in progress; a handler marks the outputs. */
static struct attr {
	struct ib_uverbs_attr *user;
	struct bytes val;	/* len 0: val.align is a handle or descriptor */
	bool is_out;
} attrs[24];
static size_t nattrs;

static struct attr *attr(int id)
{
	static struct attr absent[2];	/* in and out may be live together */
	struct attr *none = &absent[id == UVERBS_ATTR_UHW_OUT || id == UVERBS_ATTR_CORE_OUT];

	for (size_t i = 0; i < nattrs; i++)
		if (attrs[i].user->attr_id == id)
			return &attrs[i];
	return memset(none, 0, sizeof(*none));
}

static struct bytes *in(int id)
{
	return &attr(id)->val;
}

static struct bytes *out(int id)
{
	struct attr *a = attr(id);

	a->is_out = true;
	load(&a->val, NULL, a->val.len);
	return &a->val;
}

/* A handle or descriptor that the caller may have left out. */
static int optional(int id)
{
	return attr(id)->user ? (int)in(id)->align : -1;
}

#define U32(bytes) (*(uint32_t *)(bytes)->b)
#define METHOD(object, method) ((object) << 16 | (method))
#define CORE(object, method) METHOD(UVERBS_OBJECT_##object, UVERBS_METHOD_##method)
#define A(name) UVERBS_ATTR_##name

static int run_method(uint32_t method, const char **name)
{
	/* On driver-defined objects, attributes 0x1000 and 0x1001 mean other things. */
	bool core = !(method >> 16 & UVERBS_ID_NS_MASK);
	struct bytes *drv_in = in(A(UHW_IN)), *drv_out = core ? out(A(UHW_OUT)) : NULL;
	uint32_t h;

	switch (method) {
	case CORE(DEVICE, INVOKE_WRITE):
		h = U32(in(A(WRITE_CMD)));
		*name = find_command(h)->name;
		return run_command(h, in(A(CORE_IN)), out(A(CORE_OUT)), drv_in, drv_out);
	case CORE(DEVICE, GET_CONTEXT):
		*name = "GET_CONTEXT";
		U32(out(A(GET_CONTEXT_NUM_COMP_VECTORS))) = 1;
		U32(out(A(GET_CONTEXT_CORE_SUPPORT))) = IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS;
		return open_context(drv_in, drv_out);
	case CORE(DEVICE, QUERY_PORT):
		*name = "QUERY_PORT";
		*AS(ib_uverbs_query_port_resp, out(A(QUERY_PORT_RESP))) = port_attr();
		return 0;
	case CORE(DEVICE, QUERY_GID_ENTRY): {
		struct ib_uverbs_gid_entry *e =
			AS(ib_uverbs_gid_entry, out(A(QUERY_GID_ENTRY_RESP_ENTRY)));

		*name = "QUERY_GID_ENTRY";
		*e = (struct ib_uverbs_gid_entry){ .port_num = 1,
			.gid_type = IB_UVERBS_GID_TYPE_ROCE_V2 };
		memcpy(e->gid, (uint8_t[16]){ [10] = 0xff, 0xff, 192, 0, 2, 1 }, 16);
		return 0;
	}
	case CORE(ASYNC_EVENT, ASYNC_EVENT_ALLOC):
		*name = "ASYNC_EVENT_ALLOC";
		U32(out(A(ASYNC_EVENT_ALLOC_FD_HANDLE))) = new_event_fd();
		return 0;
	case METHOD(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC):
		*name = "UAR_ALLOC";
		U32(out(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE)) = h = new_handle();
		U32(out(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET)) = (0x900 + h) * PAGE;
		U32(out(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH)) = PAGE;
		U32(out(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID)) = 0x180 + h * (PAGE / 4096);
		return dev.dynamic_uar ? 0 : EINVAL;
	case CORE(CQ, CQ_CREATE):
		*name = "CQ_CREATE";
		U32(out(A(CREATE_CQ_HANDLE))) = h = new_handle();
		U32(out(A(CREATE_CQ_RESP_CQE))) = U32(in(A(CREATE_CQ_CQE)));
		return create_cq(h, &U32(in(A(CREATE_CQ_RESP_CQE))),
				 &in(A(CREATE_CQ_USER_HANDLE))->align,
				 optional(A(CREATE_CQ_COMP_CHANNEL)), drv_in, drv_out);
	case CORE(SRQ, SRQ_CREATE):
		*name = "SRQ_CREATE";
		take_cookie(&in(A(CREATE_SRQ_USER_HANDLE))->align);
		U32(out(A(CREATE_SRQ_HANDLE))) = h = new_handle();
		U32(out(A(CREATE_SRQ_RESP_SRQ_NUM))) = SRQN(h);
		U32(out(A(CREATE_SRQ_RESP_MAX_WR))) = U32(in(A(CREATE_SRQ_MAX_WR)));
		U32(out(A(CREATE_SRQ_RESP_MAX_SGE))) = U32(in(A(CREATE_SRQ_MAX_SGE)));
		return create_srq(h, &U32(in(A(CREATE_SRQ_RESP_MAX_WR))),
				  U32(in(A(CREATE_SRQ_MAX_SGE))), drv_in, drv_out);
	case CORE(QP, QP_CREATE): {
		struct ib_uverbs_qp_cap *cap = AS(ib_uverbs_qp_cap, out(A(CREATE_QP_RESP_CAP)));
		int srq = optional(A(CREATE_QP_SRQ_HANDLE));

		*name = "QP_CREATE";
		take_cookie(&in(A(CREATE_QP_USER_HANDLE))->align);
		U32(out(A(CREATE_QP_HANDLE))) = h = new_handle();
		U32(out(A(CREATE_QP_RESP_QP_NUM))) = QPN(h);
		*cap = *AS(ib_uverbs_qp_cap, in(A(CREATE_QP_CAP)));
		if (srq >= 0 || !cap->max_recv_wr)
			cap->max_recv_wr = cap->max_recv_sge = 0;
		return create_qp(h, U32(in(A(CREATE_QP_TYPE))), cap->max_recv_wr, srq,
				 drv_in, drv_out);
	}
	/* In every destroy method the handle is attribute 0, the reply is 1. */
	case CORE(CQ, CQ_DESTROY): case CORE(QP, QP_DESTROY): case CORE(SRQ, SRQ_DESTROY):
	case CORE(PD, PD_DESTROY): case CORE(MR, MR_DESTROY): case CORE(AH, AH_DESTROY):
	case CORE(FLOW, FLOW_DESTROY): case CORE(MW, MW_DESTROY): case CORE(XRCD, XRCD_DESTROY):
		*name = "DESTROY";
		h = U32(in(0));
		U32(out(1)) = objects[h % COUNT(objects)].events;
		return destroy(h);
	case METHOD(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY):
		*name = "UAR_DESTROY";
		return 0;
	}
	return EPROTONOSUPPORT;		/* notably all of DEVX */
}

int ioctl(int fd, unsigned long request, ...)
{
	struct ib_uverbs_ioctl_hdr *hdr;
	const char *name = NULL;
	va_list ap;

	va_start(ap, request);
	hdr = va_arg(ap, void *);
	va_end(ap);
	if (fd != dev.fd || request != RDMA_VERBS_IOCTL)
		return REAL(ioctl)(fd, request, hdr);

	if ((nattrs = hdr->num_attrs) > COUNT(attrs))
		die("too many attributes");
	for (size_t i = 0; i < nattrs; i++) {
		struct ib_uverbs_attr *u = &hdr->attrs[i];
		size_t len = u->len < sizeof(attrs[i].val.b) ? u->len : sizeof(attrs[i].val.b);

		/* Inputs of up to 8 bytes travel in the pointer's place. */
		attrs[i] = (struct attr){ .user = u };
		load(&attrs[i].val, len > 8 ? (void *)u->data : &u->data, len);
		if (!len)
			attrs[i].val.align = u->data;
	}

	int err = fake_option("write") ? ENOTTY :
		  run_method(METHOD(hdr->object_id, hdr->method_id), &name);

	fake_say("ioctl object=0x%x method=0x%x driver=%u %s\n", hdr->object_id,
		 hdr->method_id, hdr->driver_id, name ?: "unknown");
	for (struct attr *a = attrs; a < attrs + nattrs; a++) {
		struct ib_uverbs_attr *u = a->user;

		fake_say("  attr 0x%04x flags=%u ", u->attr_id, u->flags);
		if (!name || (err && a->is_out)) {
			fake_say("skipped %u\n", u->len);
		} else if (!u->len) {
			fake_say("%s %llu\n", a->is_out ? "new-id" : "id", a->val.align);
			u->data = a->val.align;
		} else {
			fake_say("%s %u", a->is_out ? "out" : "in", u->len);
			fake_hex(a->val.b, a->val.len);
			if (a->is_out) {
				memcpy((void *)u->data, a->val.b, a->val.len);
				u->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
			}
		}
	}
	return finish(err);
}

/* ---- The remaining system calls ---- */

void *mmap(void *addr, size_t len, int prot, int flags, int fd, off_t offset)
{
	if (fd < 0 || fd != dev.fd)
		return REAL(mmap)(addr, len, prot, flags, fd, offset);

	void *p = REAL(mmap)(NULL, len, PROT_READ | PROT_WRITE,
			     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (p == MAP_FAILED)
		return p;
	memset(p, POISON, len);
	fake_say("mmap offset=0x%llx length=%zu prot=%d flags=%d %s\n", (long long)offset,
		 len, prot, flags, watch(offset / PAGE, "uar%x", p, len, 0)->name);
	return p;
}

int munmap(void *addr, size_t len)
{
	for (struct watch *w = watches; w < watches + nwatches; w++)
		if (!w->seen && w->size && w->mem == addr) {
			fake_say("munmap %s\n", w->name);
			w->size = 0;
		}
	return REAL(munmap)(addr, len);
}

int open(const char *path, int flags, ...)
{
	mode_t mode = 0;
	va_list ap;

	if (!strcmp(path, DEVICE)) {
		fake_say("open %s\n", path);
		return dev.fd = REAL(open)("/dev/null", flags);
	}
	va_start(ap, flags);
	if (flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE)
		mode = va_arg(ap, mode_t);
	va_end(ap);
	return REAL(open)(path, flags, mode);
}

int close(int fd)
{
	if (fd >= 0 && fd == dev.fd) {
		fake_say("close\n");
		dev.fd = -1;
	}
	return REAL(close)(fd);
}

int stat(const char *path, struct stat *st)
{
	return REAL(stat)(strcmp(path, DEVICE) ? path : "/dev/null", st);
}

long sysconf(int name)
{
	return name == _SC_PAGESIZE ? PAGE : REAL(sysconf)(name);
}

/* Without RDMA netlink, libibverbs lists SYSFS_PATH and sees no real card. */
int socket(int domain, int type, int protocol)
{
	if (domain == AF_NETLINK && protocol == NETLINK_RDMA) {
		errno = EPROTONOSUPPORT;
		return -1;
	}
	return REAL(socket)(domain, type, protocol);
}
