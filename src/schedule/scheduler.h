/* Continuous batching with chunked prefill: decides what each step computes on one rank. Pure: no
 * device, clock or I/O, and no allocation after start.
 *
 * Sequences are served in the order of their arrival. Those at the front of the queue are running:
 * they hold KV pages. When pages run out, the last of them is preempted, and is computed again
 * later. There are two exceptions. A small request may pass a long prefill or a request of many
 * samples: see passing.h. And a few short sequences have priority, so that a flood of work can't
 * hold up a probe: they start at the front, and if a step is then full, the newest running
 * sequences skip it. */
#ifndef BERTH_SCHEDULE_SCHEDULER_H
#define BERTH_SCHEDULE_SCHEDULER_H

#include "schedule/batch_writer.h"
#include "schedule/passing.h"

struct scheduler {
    step_limits limits;
    kv_cache cache;
    sequence *first, *first_waiting, *last;
    sequence *priority[MAX_PRIORITY]; /* waiting or running; NULL for a free place */
    passing passing;
    size_t running, waiting;
    size_t waiting_pages; /* that the waiting would take, if they shared none */
    uint64_t computed_tokens, cached_tokens, preemptions;
    uint64_t drafts, draft_tokens, accepted_tokens;
    chunk *chunks;                         /* of the step that was scheduled last */
    size_t chunk_count, rows, logits_rows; /* of that step, without its drafts */
    logits_list logits, logits_ahead;      /* of the current step, and of the one after it */
};

/* The cache must hold the longest sequence. Destroy the scheduler even if this fails. */
berth_status scheduler_create(scheduler *self, step_limits limits, const cache_layout *cache,
                              berth_error *error);
void scheduler_destroy(scheduler *self);

/* It goes behind all that run, and behind those that wait and have no later ticket. */
void scheduler_add(scheduler *self, sequence *added);

/* Adds a sequence that will start before all that wait. False if MAX_PRIORITY have it already. */
bool scheduler_add_with_priority(scheduler *self, sequence *added);

void scheduler_remove(sequence *removed);

/* The pages of a new sequence's prompt that it would find in the cache now. */
size_t scheduler_cached_pages(const scheduler *self, const sequence *added);

/* Whether a small sequence that was added now would start ahead of those that wait. */
bool scheduler_would_let_pass(const scheduler *self, const sequence *small);

static inline size_t scheduler_used_tokens(const scheduler *self) {
    const page_pool *full = &self->cache.pools[FULL_GROUP];
    return (size_t)(full->count - full->unused) * PAGE_TOKENS;
}

/* Preempts every running sequence. */
void scheduler_retract(scheduler *self);

/* Chooses the next step's chunks, which must then be run; false if there is nothing to do. A
 * sequence whose ticket is `barrier` or later does not get its first start. */
bool scheduler_schedule(scheduler *self, uint64_t barrier);

/* Fills in that step, with the drafts that have been added since: see drafts.h. */
void scheduler_write_batch(scheduler *self, const batch *step);

/* Async scheduling: both of those for the step after the current one, whose tokens are not known
 * yet. It supposes that every sequence goes on that may, and gives each a row whose token the
 * caller must fill in. False also if that would preempt a sequence. Once the owners have their
 * tokens, or have removed their sequences, scheduler_catch_up makes it the current step. */
bool scheduler_schedule_ahead(scheduler *self, uint64_t barrier, const batch *step);
void scheduler_catch_up(scheduler *self);

/* False if scheduler_schedule_ahead would have to preempt. */
bool scheduler_has_room_ahead(scheduler *self);

#endif
