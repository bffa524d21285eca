// The data path: each function handles a whole batch, since entering C costs
// more than the work. Go cannot reach the unions in rdma-core's structures, so
// it fills the flat ones below.
#pragma once

#include <endian.h>
#include <errno.h>
#include <stdlib.h>

#include "library.h"

// A rr_send holds C pointers as integers, which spares Go its write barriers.
struct rr_send {
	uint64_t id, remote_addr, compare_add, swap, bind_length;
	uintptr_t address, window, region;
	uint32_t opcode, flags, segments, key, immediate, remote_qp, bind_access;
};

struct rr_receive {
	uint64_t id;
	uint32_t segments;
};

// rr_posted says how far a post got. stuck means that the requests were written
// to the queue, but the kernel refused the doorbell.
struct rr_posted {
	int taken, error, stuck;
};

// Drivers report errors as errno, as -errno, or as -1 with errno set.
static inline int rr_errno(int result) { return result == -1 ? errno : abs(result); }

static inline void rr_fill_send(struct ibv_send_wr *wr, const struct rr_send *s) {
	wr->imm_data = htobe32(s->immediate);
	switch (wr->opcode) {
	case IBV_WR_ATOMIC_CMP_AND_SWP:
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		wr->wr.atomic.remote_addr = s->remote_addr;
		wr->wr.atomic.compare_add = s->compare_add;
		wr->wr.atomic.swap = s->swap;
		wr->wr.atomic.rkey = s->key;
		return;
	case IBV_WR_BIND_MW:
		wr->imm_data = 0;
		wr->bind_mw.mw = (struct ibv_mw *)s->window;
		wr->bind_mw.rkey = s->key;
		wr->bind_mw.bind_info = (struct ibv_mw_bind_info){
			(struct ibv_mr *)s->region, s->remote_addr, s->bind_length, s->bind_access};
		return;
	case IBV_WR_LOCAL_INV:
	case IBV_WR_SEND_WITH_INV:
		wr->invalidate_rkey = s->key;
		return;
	default:
		if (s->address) {
			wr->wr.ud.ah = (struct ibv_ah *)s->address;
			wr->wr.ud.remote_qpn = s->remote_qp;
			wr->wr.ud.remote_qkey = s->key;
		} else {
			wr->wr.rdma.remote_addr = s->remote_addr;
			wr->wr.rdma.rkey = s->key;
		}
	}
}

static inline struct rr_posted rr_post_chain(struct ibv_qp *qp, struct ibv_send_wr *wr, int n) {
	struct ibv_send_wr *bad = NULL;
	wr[n - 1].next = NULL;
	int result = ibv_post_send(qp, wr, &bad);
	// siw's doorbell, when it succeeds, overwrites the news of a full queue.
	if (bad && !result)
		return (struct rr_posted){bad - wr, ENOMEM, 0};
	if (!result)
		return (struct rr_posted){n, 0, 0};
	int error = rr_errno(result);
	if (!bad || error == ENOTCONN)
		return (struct rr_posted){0, error, 1};
	return (struct rr_posted){bad - wr, error, 0};
}

// rr_chain_length ends a chain before it binds a window for the second time.
static inline int rr_chain_length(const struct rr_send *s, int n) {
	for (int i = 1; i < n; i++)
		for (int j = 0; s[i].window && j < i; j++)
			if (s[j].window == s[i].window)
				return i;
	return n;
}

static inline struct rr_posted rr_post_send(struct ibv_qp *qp, const struct rr_send *s, int n,
                                            struct ibv_sge *sge, struct ibv_send_wr *wr) {
	uintptr_t binds = 0;
	for (int i = 0; i < n; sge += s[i++].segments) {
		wr[i].wr_id = s[i].id;
		wr[i].next = &wr[i + 1];
		wr[i].sg_list = sge;
		wr[i].num_sge = s[i].segments;
		wr[i].opcode = s[i].opcode;
		wr[i].send_flags = s[i].flags;
		rr_fill_send(&wr[i], &s[i]);
		binds |= s[i].window;
	}
	if (!binds)
		return rr_post_chain(qp, wr, n);
	// A bind names its window by the key of the bind before, which drivers read
	// from the window and leave to us to keep there.
	for (int done = 0;;) {
		struct rr_posted posted = rr_post_chain(qp, wr + done, rr_chain_length(s + done, n - done));
		for (posted.taken += done; done < posted.taken; done++)
			if (s[done].window)
				((struct ibv_mw *)s[done].window)->rkey = s[done].key;
		if (posted.error || done == n)
			return posted;
	}
}

static inline struct rr_posted rr_post_receive(struct ibv_qp *qp, struct ibv_srq *srq, const struct rr_receive *r,
                                               int n, struct ibv_sge *sge, struct ibv_recv_wr *wr) {
	for (int i = 0; i < n; sge += r[i++].segments)
		wr[i] = (struct ibv_recv_wr){r[i].id, i + 1 < n ? &wr[i + 1] : NULL, sge, r[i].segments};
	struct ibv_recv_wr *bad = NULL;
	int result = srq ? ibv_post_srq_recv(srq, wr, &bad) : ibv_post_recv(qp, wr, &bad);
	if (!result)
		return (struct rr_posted){n, 0, 0};
	return (struct rr_posted){bad ? bad - wr : 0, rr_errno(result), 0};
}

// rr_wc is struct ibv_wc with its union named.
struct rr_wc {
	uint64_t id;
	uint32_t status, opcode, vendor, bytes, value, qp, source_qp, flags;
	uint16_t pkey_index, slid;
	uint8_t sl, path_bits;
};

_Static_assert(sizeof(struct rr_wc) == sizeof(struct ibv_wc) &&
	offsetof(struct rr_wc, value) == offsetof(struct ibv_wc, imm_data) &&
	offsetof(struct rr_wc, path_bits) == offsetof(struct ibv_wc, dlid_path_bits), "struct ibv_wc has changed");

static inline int rr_poll(uintptr_t address, int n, struct rr_wc *wc) {
	struct ibv_cq *cq = (struct ibv_cq *)address;
	return ibv_poll_cq(cq, n, (struct ibv_wc *)wc);
}

static inline int rr_arm(struct ibv_cq *cq, int solicited) { return rr_errno(ibv_req_notify_cq(cq, solicited)); }

// rr_notified takes and acknowledges one event. It returns its CQ, or -errno.
static inline int64_t rr_notified(struct ibv_comp_channel *channel) {
	struct ibv_cq *cq;
	void *context;
	if (ibv_get_cq_event(channel, &cq, &context))
		return -errno;
	ibv_ack_cq_events(cq, 1);
	return (uintptr_t)cq;
}
