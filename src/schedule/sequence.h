/* A sample, as the scheduler sees it. */
#ifndef BERTH_SCHEDULE_SEQUENCE_H
#define BERTH_SCHEDULE_SEQUENCE_H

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
    uint64_t ticket;     /* its request's place in the order of arrival */
    uint64_t salt;
    size_t samples;  /* of its request */
    bool keeps_turn; /* it must not start before its request's earlier samples have */
    bool is_short;   /* its request has one sample, of few tokens, so it may get priority */
    bool held; /* it can't be sampled yet. It skips steps, and keeps its place and its pages */

    /* The scheduler's own, zero at first. */
    scheduler *scheduler;
    sequence *before, *after;
    bool running;
    bool awaits_priority_start; /* and so is not in the queue yet */
    bool may_pass, has_passed;  /* while it waits, and while it runs: see passing.h */
    sequence *small_before, *small_after;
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

#endif
