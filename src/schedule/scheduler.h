/* Continuous batching with chunked prefill: decides what each step computes on one rank. Pure: no
 * device, clock or I/O, and no allocation after start.
 *
 * Sequences are served in the order of their arrival. Those at the front of the queue are running:
 * they hold KV pages. When pages run out, the last of them is preempted, and is computed again
 * later. The one exception is a few short sequences with priority, so that a flood of work can't
 * hold up a probe: they start at the front, and if a step is then full, the newest running
 * sequences skip it. */
#ifndef BERTH_SCHEDULE_SCHEDULER_H
#define BERTH_SCHEDULE_SCHEDULER_H

#include "cache/kv_cache.h"

typedef struct sequence sequence;
typedef struct scheduler scheduler;

struct sequence {
    /* Its owner sets these. After a step that gave the last position's logits, it adds a token. */
    const int32_t *prompt, *output;
    size_t prompt_length, length;
    size_t final_length; /* the most that it will have */
    size_t logits_from;  /* the first position whose logits are still wanted */
    bool scoring;        /* every position is wanted, until the owner has all of the prompt's */
    block_table table;   /* see there for what the owner sets */
    uint64_t ticket;     /* never lower than that of a sequence added before */
    uint64_t salt;
    bool is_short; /* its request has one sample, of few tokens, so it may get priority */
    bool held;     /* it can't be sampled yet. It skips steps, and keeps its place and its pages */

    /* The scheduler's own, zero at first. */
    scheduler *scheduler;
    sequence *before, *after;
    bool running;
    bool awaits_priority_start; /* and so is not in the queue yet */
    size_t computed;
    size_t first_hits; /* tokens found in the cache when it was first admitted */
    size_t preemptions;
    size_t awaiting_row; /* see sequence_is_awaited */
};

/* Whether a step that was scheduled ahead has a row for the token that the sequence has yet to get.
 */
static inline bool sequence_is_awaited(const sequence *self) {
    return self->computed > self->length;
}

static inline int32_t sequence_token(const sequence *self, size_t position) {
    return position < self->prompt_length ? self->prompt[position]
                                          : self->output[position - self->prompt_length];
}

/* Where a position's routed experts are recorded, while the sequence runs. */
static inline uint32_t sequence_kv_slot(const sequence *self, size_t position) {
    return block_table_slot(&self->table, FULL_GROUP, position);
}

/* Some consecutive positions of a sequence, of which the last `logits` need logits. There are
 * none while it waits a step for a snapshot. */
typedef struct chunk {
    sequence *owner;
    size_t first, rows, logits;
    bool admitted; /* in this step */
} chunk;

typedef struct logits_row {
    sequence *owner; /* NULL if it has left since */
    size_t position;
} logits_row;

static inline bool row_ends_sequence(logits_row row) {
    return row.owner && row.position + 1 == row.owner->length;
}

typedef struct logits_list {
    logits_row *rows;
    size_t count;
} logits_list;

struct scheduler {
    step_limits limits;
    kv_cache cache;
    sequence *first, *first_waiting, *last;
    sequence *priority[MAX_PRIORITY]; /* waiting or running; NULL for a free place */
    size_t running, waiting;
    size_t waiting_pages; /* that the waiting would take, if they shared none */
    uint64_t computed_tokens, cached_tokens, preemptions;
    chunk *chunks; /* of the step that was scheduled last */
    size_t chunk_count;
    logits_list logits, logits_ahead; /* of the current step, and of the one after it */
};

/* The cache must hold the longest sequence. Destroy the scheduler even if this fails. */
berth_status scheduler_create(scheduler *self, step_limits limits, const cache_layout *cache,
                              berth_error *error);
void scheduler_destroy(scheduler *self);

void scheduler_add(scheduler *self, sequence *added);

/* Adds a sequence that will start before all that wait. False if MAX_PRIORITY have it already. */
bool scheduler_add_with_priority(scheduler *self, sequence *added);

void scheduler_remove(sequence *removed);

/* The pages of a new sequence's prompt that it would find in the cache now. */
size_t scheduler_cached_pages(const scheduler *self, const sequence *added);

static inline size_t scheduler_used_tokens(const scheduler *self) {
    const page_pool *full = &self->cache.pools[FULL_GROUP];
    return (size_t)(full->count - full->unused) * PAGE_TOKENS;
}

/* Preempts every running sequence. */
void scheduler_retract(scheduler *self);

/* Fills in the next step, which must then be run; false if there is nothing to do. A sequence whose
 * ticket is `barrier` or later is not admitted. */
bool scheduler_schedule(scheduler *self, uint64_t barrier, const batch *step);

/* Async scheduling: the same for the step after the current one, whose tokens are not known yet. It
 * supposes that every sequence goes on that may, and gives each a row whose token the caller must
 * fill in. False also if that would preempt a sequence. Once the owners have their tokens, or have
 * removed their sequences, scheduler_catch_up makes it the current step. */
bool scheduler_schedule_ahead(scheduler *self, uint64_t barrier, const batch *step);
void scheduler_catch_up(scheduler *self);

#endif
