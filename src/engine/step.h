/* One step of continuous batching: schedule a batch for every rank, run the forward pass, sample,
 * and show the new tokens to their callers. A step allocates nothing.
 *
 * With accelerators, scheduling is asynchronous: the next step is scheduled before this one's
 * tokens are known, and starts right behind their sampling, so the device never waits for the host.
 * That is not done behind a step that samples under a grammar, since the next mask needs its token,
 * or while drafts pay, since those need it too.
 *
 * A step with drafts is sampled in rounds, each of which gives a sample at most one token. */
#ifndef BERTH_ENGINE_STEP_H
#define BERTH_ENGINE_STEP_H

#include "engine/active_requests.h"
#include "engine/drafter.h"
#include "engine/guide_threads.h"

typedef struct stepper {
    const engine_config *config;
    executor *executor;
    dp_router *router;
    active_requests *requests;
    reporter *reporter;
    guide_threads *guides;
    const char *version; /* of the weights, as the updater keeps it */

    char *batch_memory;
    batch batch;       /* one rank's, on its way into a message */
    bool next_runs;    /* the next step has been started. No command may run until it is sampled */
    bool is_guided;    /* the step that was scheduled last samples under a grammar */
    bool has_posted;   /* samples to the threads that make masks, and has not waited for them */
    double sampled_at; /* when the latest tokens came */
    drafter drafter;
} stepper;

/* Allocates the batch and the drafter, for a stepper whose pointers are set. Destroy it even if
 * this fails. */
berth_status stepper_allocate(stepper *self, berth_error *error);
void stepper_destroy(stepper *self);

/* Lets the samples whose masks are ready run again. */
void stepper_take_masks(stepper *self);

/* Runs a step, or finishes the one that has been started. False if there was nothing to do, or a
 * rank was lost. No request whose ticket is `barrier` or later is admitted. */
bool stepper_step(stepper *self, uint64_t barrier, bool may_start_next);

#endif
