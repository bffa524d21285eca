// What cgo cannot call or reach by itself: macros and unions.
#pragma once

#include <endian.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "discovery.h"

// rr_event is a copy of a CM event that outlives its acknowledgement. While an
// event is unacknowledged, destroying or migrating its id would wait.
struct rr_event {
	struct rdma_cm_id *id, *listener;
	int kind, status, error;
	uintptr_t token;
	struct ibv_ah_attr route;
	uint32_t qp, qkey;
	uint8_t initiator_depth, responder_resources, data_length, data[255];
};

static inline int rr_next_event(struct rdma_event_channel *channel, struct rr_event *out) {
	struct rdma_cm_event *e;
	if (rr_get_cm_event(channel, &e))
		return -1;
	*out = (struct rr_event){e->id, e->listen_id, e->event, e->status, errno};
	if (e->id->ps == RDMA_PS_UDP) {
		out->route = e->param.ud.ah_attr;
		out->qp = e->param.ud.qp_num;
		out->qkey = e->param.ud.qkey;
	} else {
		out->initiator_depth = e->param.conn.initiator_depth;
		out->responder_resources = e->param.conn.responder_resources;
	}
	// Both members of the union begin with the private data.
	if (e->event == RDMA_CM_EVENT_MULTICAST_JOIN || e->event == RDMA_CM_EVENT_MULTICAST_ERROR) {
		out->token = (uintptr_t)e->param.ud.private_data;
	} else if (e->param.conn.private_data) {
		out->data_length = e->param.conn.private_data_len;
		memcpy(out->data, e->param.conn.private_data, out->data_length);
	}
	return rdma_ack_cm_event(e);
}

struct rr_async {
	int kind, port;
	uintptr_t queue;
};

static inline int rr_next_async(struct ibv_context *context, struct rr_async *out) {
	struct ibv_async_event e = {0};
	if (ibv_get_async_event(context, &e))
		return -1;
	*out = (struct rr_async){e.event_type, e.element.port_num, (uintptr_t)e.element.qp};
	ibv_ack_async_event(&e);
	return 0;
}

// rr_terms holds the private data inline, so that Go passes no nested pointer.
struct rr_terms {
	struct rdma_conn_param param;
	uint8_t data[255];
};

static inline int rr_handshake(struct rdma_cm_id *id, struct rr_terms terms, int accept) {
	terms.param.private_data = terms.param.private_data_len ? terms.data : NULL;
	return accept ? rdma_accept(id, &terms.param) : rdma_connect(id, &terms.param);
}

// rr_connect_undisturbed holds signals back. One, such as the runtime's or a
// profiler's, makes siw close the TCP connection that it has just opened and
// begin again, and a siw listener dies of a close that precedes its accept.
static inline int rr_connect_undisturbed(struct rdma_cm_id *id, struct rr_terms terms) {
	sigset_t all, before;
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &before);
	int result = rr_handshake(id, terms, 0), error = errno;
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	errno = error;
	return result;
}

static inline int rr_join(struct rdma_cm_id *id, struct sockaddr *group, uintptr_t token) {
	return rdma_join_multicast(id, group, (void *)token);
}

static inline struct rdma_ib_addr *rr_gids(struct rdma_cm_id *id) { return &id->route.addr.addr.ibaddr; }

static inline uint16_t rr_pkey(struct rdma_cm_id *id) { return be16toh(rr_gids(id)->pkey); }

static inline int rr_pkey_index(struct ibv_context *context, uint8_t port, uint16_t key) {
	return ibv_get_pkey_index(context, port, htobe16(key));
}

static inline int rr_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr) {
	return ibv_query_port(context, port, attr);
}

static inline struct ibv_mr *rr_register(struct ibv_pd *pd, uintptr_t addr, size_t length, unsigned access) {
	return ibv_reg_mr_iova2(pd, (void *)addr, length, addr, access);
}
