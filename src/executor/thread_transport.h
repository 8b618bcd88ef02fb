/* berth_ranks.exchange between threads of one process. Nothing is buffered: a receiver copies
 * straight from its sender's memory, so all ranks copy at once.
 *
 * Only rank 0 applies its timeout. The others can't outlive it, so they wait until the transport
 * fails. */
#ifndef BERTH_EXECUTOR_THREAD_TRANSPORT_H
#define BERTH_EXECUTOR_THREAD_TRANSPORT_H

#include "berth.h"

typedef struct thread_transport thread_transport;

/* Ranks that each have a core spin for a moment before they sleep. NULL without memory. */
thread_transport *thread_transport_create(size_t count, bool spins);
void thread_transport_destroy(thread_transport *self);

/* One thread at a time uses a rank's table. */
const berth_ranks *thread_transport_table(const thread_transport *self, size_t rank);

/* Has every exchange fail, now and later, for the first reason given. Any thread may call it. */
void thread_transport_fail(thread_transport *self, const char *reason);

/* A rank_link's `health`. A table of another transport is always well. */
berth_status thread_transport_health(const berth_ranks *table, berth_error *error);

/* Whether the rank was away when rank 0's time ran out, and so may never come back. */
bool thread_transport_has_stalled(const thread_transport *self, size_t rank);

#endif
