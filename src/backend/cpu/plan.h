/* On the CPU a plan is a copy of the operations, replayed in order. See backend.h. */
#ifndef BERTH_BACKEND_CPU_PLAN_H
#define BERTH_BACKEND_CPU_PLAN_H

#include "backend/backend.h"

berth_status plan_capture(const backend *device, const plan_source *source, pool *threads,
                          plan **captured, berth_error *error);
void plan_replay(plan *self, size_t index, batch_counts counts);
void plan_discard(plan *self);

#endif
