// A library to preload, which delays every rdma-core call that can sleep.
//
// A call waits 200 ms, and then until the test has counted two more round trips.
// One on the loop therefore waits in vain, however fast the machine is. Each call
// adds a line to the log: its name, and "ok" or "stalled".
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// The test writes the count of round trips here. Zero switches the delays off.
static volatile uint64_t *round_trips;
static int log_fd;

__attribute__((constructor)) static void start(void) {
	round_trips = mmap(NULL, sizeof *round_trips, PROT_READ, MAP_SHARED, open(getenv("SHIM_COUNT"), O_RDONLY), 0);
	log_fd = open(getenv("SHIM_LOG"), O_WRONLY | O_APPEND);
	if (round_trips == MAP_FAILED || log_fd < 0)
		abort();
}

static void pause_for(long milliseconds) {
	struct timespec left = {0, milliseconds * 1000000};
	while (nanosleep(&left, &left))
		;
}

static void delay(const char *name) {
	if (!*round_trips)
		return;
	int error = errno, patience = 500;
	pause_for(200);
	uint64_t before = *round_trips;
	while (*round_trips && *round_trips - before < 2 && --patience)
		pause_for(10);
	dprintf(log_fd, "%s %s\n", name, patience ? "ok" : "stalled");
	errno = error;
}

// Every argument and result fits a register, so one signature serves them all.
typedef uintptr_t word;
typedef word function(word, word, word, word, word);

#define DELAYED(name)                                              \
	word shim_##name(word, word, word, word, word) __asm__(#name); \
	word shim_##name(word a, word b, word c, word d, word e) {     \
		delay(#name);                                              \
		return ((function *)dlsym(RTLD_NEXT, #name))(a, b, c, d, e); \
	}

DELAYED(ibv_close_device)
DELAYED(ibv_alloc_pd)
DELAYED(ibv_dealloc_pd)
DELAYED(ibv_create_cq)
DELAYED(ibv_destroy_cq)
DELAYED(ibv_create_srq)
DELAYED(ibv_modify_srq)
DELAYED(ibv_destroy_srq)
DELAYED(ibv_create_qp)
DELAYED(ibv_modify_qp)
DELAYED(ibv_query_qp)
DELAYED(ibv_destroy_qp)
DELAYED(ibv_query_device)
DELAYED(ibv_reg_mr_iova2)
DELAYED(ibv_dereg_mr)
DELAYED(ibv_create_ah)
DELAYED(ibv_destroy_ah)
DELAYED(ibv_attach_mcast)
DELAYED(ibv_detach_mcast)
DELAYED(rdma_resolve_route)
DELAYED(rdma_connect)
DELAYED(rdma_accept)
DELAYED(rdma_reject)
DELAYED(rdma_establish)
DELAYED(rdma_disconnect)
DELAYED(rdma_destroy_id)
DELAYED(rdma_join_multicast)
DELAYED(rdma_leave_multicast)

// Only a reliable listener reaches a driver.
int rdma_listen(struct rdma_cm_id *id, int backlog) {
	if (id->ps == RDMA_PS_TCP)
		delay("rdma_listen");
	return ((typeof(rdma_listen) *)dlsym(RTLD_NEXT, "rdma_listen"))(id, backlog);
}

// The other calls are inline functions that go through a context's tables. We
// keep the driver's own by the context's descriptor.
static struct verbs_context drivers[4096];

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type) {
	delay("ibv_alloc_mw");
	return drivers[pd->context->cmd_fd].context.ops.alloc_mw(pd, type);
}

static int dealloc_mw(struct ibv_mw *mw) {
	delay("ibv_dealloc_mw");
	return drivers[mw->context->cmd_fd].context.ops.dealloc_mw(mw);
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t size) {
	delay("ibv_query_port");
	return drivers[context->cmd_fd].query_port(context, port, attr, size);
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
	delay("ibv_open_device");
	struct ibv_context *context = ((typeof(ibv_open_device) *)dlsym(RTLD_NEXT, "ibv_open_device"))(device);
	if (!context)
		return NULL;
	if ((size_t)context->cmd_fd >= sizeof drivers / sizeof *drivers)
		abort();
	struct verbs_context *table = verbs_get_ctx(context);
	drivers[context->cmd_fd] = *table;
	table->query_port = query_port;
	context->ops.alloc_mw = alloc_mw;
	context->ops.dealloc_mw = dealloc_mw;
	return context;
}
