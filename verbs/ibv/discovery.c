//go:build ibverbs && cgo && linux

#define _GNU_SOURCE

#include "discovery.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdint.h>

typedef intptr_t routine(void *first, void *second);

// The holder of turn owns call, except between asked and answered.
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static sem_t asked, answered;
static struct {
	routine *run;
	void *first, *second;
	intptr_t result;
	int error;
} call;

static void await(sem_t *signal) {
	while (sem_wait(signal))
		;
}

static void *serve(void *unused) {
	for (;;) {
		await(&asked);
		errno = 0;
		call.result = call.run(call.first, call.second);
		call.error = errno;
		sem_post(&answered);
	}
	return unused;
}

// The thread leaves the process's signals to those that Go knows.
int rr_start_discovery(void) {
	sigset_t all, before;
	pthread_t thread;
	sem_init(&asked, 0, 0);
	sem_init(&answered, 0, 0);
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &before);
	int error = pthread_create(&thread, NULL, serve, NULL);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (!error)
		pthread_setname_np(thread, "rdma-discovery");
	return error;
}

static intptr_t delegate(routine *run, void *first, void *second) {
	pthread_mutex_lock(&turn);
	call.run = run, call.first = first, call.second = second;
	sem_post(&asked);
	await(&answered);
	intptr_t result = call.result;
	int error = call.error;
	pthread_mutex_unlock(&turn);
	errno = error;
	return result;
}

static intptr_t get_device_list(void *count, void *none) { return (intptr_t)ibv_get_device_list(count); }
static intptr_t get_devices(void *count, void *none) { return (intptr_t)rdma_get_devices(count); }
static intptr_t create_event_channel(void *no, void *none) { return (intptr_t)rdma_create_event_channel(); }
static intptr_t bind_addr(void *id, void *addr) { return rdma_bind_addr(id, addr); }
static intptr_t get_cm_event(void *channel, void *event) { return rdma_get_cm_event(channel, event); }

struct ibv_device **rr_get_device_list(int *count) { return (void *)delegate(get_device_list, count, NULL); }

struct ibv_context **rr_get_devices(void) { return (void *)delegate(get_devices, NULL, NULL); }

struct rdma_event_channel *rr_create_event_channel(void) { return (void *)delegate(create_event_channel, NULL, NULL); }

int rr_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr) { return delegate(bind_addr, id, addr); }

int rr_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event) {
	return delegate(get_cm_event, channel, event);
}
