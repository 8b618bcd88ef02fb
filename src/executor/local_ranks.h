/* The ranks of an engine that are threads of its own process (tensor_parallel_size). Each runs the
 * follower that a process under MPI does, over thread_transport.c. */
#ifndef BERTH_EXECUTOR_LOCAL_RANKS_H
#define BERTH_EXECUTOR_LOCAL_RANKS_H

#include <sched.h>

#include "config/engine_config.h"

typedef struct local_ranks local_ranks;

/* Starts a thread for every rank but 0, and gives the config's peers their exchange. Stop them even
 * if this fails. */
berth_status local_ranks_start(engine_config *config, local_ranks **started, berth_error *error);

/* The CPUs that rank 0's threads should be bound to, or NULL if the ranks are not bound. */
const cpu_set_t *local_ranks_first_cores(const local_ranks *self);

/* Once rank 0 is done with them. A thread that has stalled is left behind, and frees what it holds
 * if it ever goes on. `self` may be NULL. */
void local_ranks_stop(local_ranks *self);

#endif
