// The library calls that can be the first to meet a device. Each waits while
// one thread, kept for the life of the process, makes the call of the like name.
//
// Older librdmacm, such as Debian 12's, sorts its devices by the low 32 bits of
// the distance between their records. Those come from the heap of the calling
// thread, and a goroutine's thread is any. Sorted wrongly, the library forgets
// devices when one comes or goes, and then deadlocks on its own mutex.
#pragma once

#include "library.h"

// rr_start_discovery must succeed once, before the others. It returns an errno.
int rr_start_discovery(void);

struct ibv_device **rr_get_device_list(int *count);
struct ibv_context **rr_get_devices(void);
struct rdma_event_channel *rr_create_event_channel(void);
int rr_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr);
int rr_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event);
