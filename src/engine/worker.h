/* One rank's share of the engine: its memory, its threads and its plan. It decides nothing. */
#ifndef BERTH_ENGINE_WORKER_H
#define BERTH_ENGINE_WORKER_H

#include "engine/blueprint.h"
#include "weights/store.h"

typedef struct worker {
    const blueprint *design;
    pool *threads;
    weight_store store;
    region kv, scratch;
    region tables; /* what no checkpoint holds, and so is never released */
    plan *forward;
    size_t segments, plans_captured;
    char *input_memory;
    batch input; /* on the host, for the scheduler to fill */
} worker;

berth_status worker_check_fit(const blueprint *design, berth_error *error);

/* Takes every address that the worker will ever use, and captures its plan. It starts awake, with
 * every tensor missing. Destroy it even if this fails. */
berth_status worker_create(worker *self, const blueprint *design, berth_error *error);
void worker_destroy(worker *self);

/* Makes the memory of these tags held, all or none. */
berth_status worker_wake(worker *self, unsigned tags, berth_error *error);
void worker_release(worker *self, unsigned tags);

/* Runs `input`, and lends the wanted rows' logits until the next call. */
const float *worker_step(worker *self, size_t *stride);

/* Copies the experts that a cell's token was routed to, as [layers][per_token]. */
void worker_routing(const worker *self, size_t cell, uint16_t *experts);

void worker_load(worker *self, uint64_t *load, bool reset);

#endif
