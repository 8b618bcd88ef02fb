/* A scheduler for each rank, and the choice among them. Pure.
 *
 * A sequence and its KV live on one rank. It waits in a common lobby until some rank could start
 * it, so that no rank runs dry while another has a long line. */
#ifndef BERTH_SCHEDULE_FLEET_H
#define BERTH_SCHEDULE_FLEET_H

#include "schedule/scheduler.h"

typedef struct fleet {
    scheduler *lines;
    size_t ranks;
    scheduler lobby; /* only a line: it has no pages, and plans nothing */
} fleet;

/* Destroy the fleet even if this fails. */
berth_status fleet_create(fleet *self, size_t ranks, step_limits limits, size_t pages, bool caching,
                          berth_error *error);
void fleet_destroy(fleet *self);

/* A sequence leaves by scheduler_remove, wherever it is by then. */
void fleet_add(fleet *self, sequence *added);

/* Sends sequences from the lobby to the rank that holds their prefix, or else has the most room.
 * Those with one ticket share a prompt, and go together. What an overfull rank can't start, or has
 * preempted, goes to one that can. */
void fleet_assign(fleet *self);

void fleet_retract(fleet *self);
void fleet_advance_epoch(fleet *self);

#endif
