// rdma-core's headers, with its functions bound at run time, so that a program
// starts on a machine that lacks the libraries. Include this in their place.
#pragma once

// RR_FUNCTIONS lists every function that we, or the headers' inline ones, call:
// its result, name, parameters and arguments.
#define RR_FUNCTIONS(F) \
	F(ssize_t, _ibv_query_gid_table, (struct ibv_context *a, struct ibv_gid_entry *b, size_t c, uint32_t d, size_t e), \
	  (a, b, c, d, e)) \
	F(void, ibv_ack_async_event, (struct ibv_async_event *a), (a)) \
	F(void, ibv_ack_cq_events, (struct ibv_cq *a, unsigned b), (a, b)) \
	F(struct ibv_pd *, ibv_alloc_pd, (struct ibv_context *a), (a)) \
	F(int, ibv_attach_mcast, (struct ibv_qp *a, const union ibv_gid *b, uint16_t c), (a, b, c)) \
	F(int, ibv_close_device, (struct ibv_context *a), (a)) \
	F(struct ibv_ah *, ibv_create_ah, (struct ibv_pd *a, struct ibv_ah_attr *b), (a, b)) \
	F(struct ibv_comp_channel *, ibv_create_comp_channel, (struct ibv_context *a), (a)) \
	F(struct ibv_cq *, ibv_create_cq, (struct ibv_context *a, int b, void *c, struct ibv_comp_channel *d, int e), (a, b, c, d, e)) \
	F(struct ibv_qp *, ibv_create_qp, (struct ibv_pd *a, struct ibv_qp_init_attr *b), (a, b)) \
	F(struct ibv_srq *, ibv_create_srq, (struct ibv_pd *a, struct ibv_srq_init_attr *b), (a, b)) \
	F(int, ibv_dealloc_pd, (struct ibv_pd *a), (a)) \
	F(int, ibv_dereg_mr, (struct ibv_mr *a), (a)) \
	F(int, ibv_destroy_ah, (struct ibv_ah *a), (a)) \
	F(int, ibv_destroy_comp_channel, (struct ibv_comp_channel *a), (a)) \
	F(int, ibv_destroy_cq, (struct ibv_cq *a), (a)) \
	F(int, ibv_destroy_qp, (struct ibv_qp *a), (a)) \
	F(int, ibv_destroy_srq, (struct ibv_srq *a), (a)) \
	F(int, ibv_detach_mcast, (struct ibv_qp *a, const union ibv_gid *b, uint16_t c), (a, b, c)) \
	F(void, ibv_free_device_list, (struct ibv_device **a), (a)) \
	F(int, ibv_get_async_event, (struct ibv_context *a, struct ibv_async_event *b), (a, b)) \
	F(int, ibv_get_cq_event, (struct ibv_comp_channel *a, struct ibv_cq **b, void **c), (a, b, c)) \
	F(struct ibv_device **, ibv_get_device_list, (int *a), (a)) \
	F(int, ibv_get_pkey_index, (struct ibv_context *a, uint8_t b, __be16 c), (a, b, c)) \
	F(int, ibv_modify_qp, (struct ibv_qp *a, struct ibv_qp_attr *b, int c), (a, b, c)) \
	F(int, ibv_modify_srq, (struct ibv_srq *a, struct ibv_srq_attr *b, int c), (a, b, c)) \
	F(struct ibv_context *, ibv_open_device, (struct ibv_device *a), (a)) \
	F(int, ibv_query_device, (struct ibv_context *a, struct ibv_device_attr *b), (a, b)) \
	F(int, ibv_query_port, (struct ibv_context *a, uint8_t b, struct _compat_ibv_port_attr *c), (a, b, c)) \
	F(int, ibv_query_qp, (struct ibv_qp *a, struct ibv_qp_attr *b, int c, struct ibv_qp_init_attr *d), (a, b, c, d)) \
	F(struct ibv_mr *, ibv_reg_mr_iova2, (struct ibv_pd *a, void *b, size_t c, uint64_t d, unsigned e), (a, b, c, d, e)) \
	F(int, rdma_accept, (struct rdma_cm_id *a, struct rdma_conn_param *b), (a, b)) \
	F(int, rdma_ack_cm_event, (struct rdma_cm_event *a), (a)) \
	F(int, rdma_bind_addr, (struct rdma_cm_id *a, struct sockaddr *b), (a, b)) \
	F(int, rdma_connect, (struct rdma_cm_id *a, struct rdma_conn_param *b), (a, b)) \
	F(struct rdma_event_channel *, rdma_create_event_channel, (void), ()) \
	F(int, rdma_create_id, (struct rdma_event_channel *a, struct rdma_cm_id **b, void *c, enum rdma_port_space d), (a, b, c, d)) \
	F(void, rdma_destroy_event_channel, (struct rdma_event_channel *a), (a)) \
	F(int, rdma_destroy_id, (struct rdma_cm_id *a), (a)) \
	F(int, rdma_disconnect, (struct rdma_cm_id *a), (a)) \
	F(int, rdma_establish, (struct rdma_cm_id *a), (a)) \
	F(void, rdma_free_devices, (struct ibv_context **a), (a)) \
	F(int, rdma_get_cm_event, (struct rdma_event_channel *a, struct rdma_cm_event **b), (a, b)) \
	F(struct ibv_context **, rdma_get_devices, (int *a), (a)) \
	F(int, rdma_init_qp_attr, (struct rdma_cm_id *a, struct ibv_qp_attr *b, int *c), (a, b, c)) \
	F(int, rdma_join_multicast, (struct rdma_cm_id *a, struct sockaddr *b, void *c), (a, b, c)) \
	F(int, rdma_leave_multicast, (struct rdma_cm_id *a, struct sockaddr *b), (a, b)) \
	F(int, rdma_listen, (struct rdma_cm_id *a, int b), (a, b)) \
	F(int, rdma_migrate_id, (struct rdma_cm_id *a, struct rdma_event_channel *b), (a, b)) \
	F(int, rdma_notify, (struct rdma_cm_id *a, enum ibv_event_type b), (a, b)) \
	F(int, rdma_reject, (struct rdma_cm_id *a, const void *b, uint8_t c), (a, b, c)) \
	F(int, rdma_resolve_addr, (struct rdma_cm_id *a, struct sockaddr *b, struct sockaddr *c, int d), (a, b, c, d)) \
	F(int, rdma_resolve_route, (struct rdma_cm_id *a, int b), (a, b)) \
	F(int, rdma_set_option, (struct rdma_cm_id *a, int b, int c, void *d, size_t e), (a, b, c, d, e))

// Our stand-ins link under other names, so that another package in the program
// can still link the real functions.
#define RR_PRAGMA(text) _Pragma(#text)
#define RR_RENAME(result, name, parameters, arguments) RR_PRAGMA(redefine_extname name rr_dynamic_##name)
RR_FUNCTIONS(RR_RENAME)

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

// rr_load must succeed before any other call. It returns NULL, or the loader's
// message, which the caller frees.
char *rr_load(void);
