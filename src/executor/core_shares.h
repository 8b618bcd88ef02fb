/* Divides the CPUs that this thread may use among ranks. A rank that stays on its own keeps its
 * caches, and the memory that it touches first is on its NUMA node. */
#ifndef BERTH_EXECUTOR_CORE_SHARES_H
#define BERTH_EXECUTOR_CORE_SHARES_H

#include <sched.h>
#include <stdbool.h>
#include <stddef.h>

/* Fills `count` disjoint shares, in which a socket's cores, and a core's hardware threads, stay
 * together as far as they can. False if a share would have fewer than `least` CPUs. */
bool share_cores(size_t count, size_t least, cpu_set_t *shares);

#endif
