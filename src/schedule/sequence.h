/* A sample, as the scheduler sees it. */
#ifndef BERTH_SCHEDULE_SEQUENCE_H
#define BERTH_SCHEDULE_SEQUENCE_H

#include "base/sizes.h"
#include "cache/kv_cache.h"

typedef struct sequence sequence;
typedef struct scheduler scheduler;

/* A guess at a sequence's next tokens. */
typedef struct draft {
    size_t position, count; /* the first: of its first token */
    int32_t tokens[BERTH_MAX_DRAFT_TOKENS];
    float chances[BERTH_MAX_DRAFT_TOKENS]; /* that a token is right, and all before it */
    uint8_t kinds[BERTH_MAX_DRAFT_TOKENS]; /* of the evidence for each: see suffixes.h */
} draft;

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
    draft draft;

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
    size_t draft_rows;   /* in the current step, that are yet to be accepted or rejected */
    size_t drafts_from;  /* the length from which it may have drafts again */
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

static inline cache_tokens sequence_tokens(const sequence *self) {
    return (cache_tokens){self->prompt, self->output, self->prompt_length, self->salt};
}

/* Pages are published before they are filled. A layer stores all its keys before it attends, so a
 * sequence that joins this same step can share them: n samples prefill once. For a snapshot of
 * recurrent state, it waits for the next step. */
static inline void sequence_publish(kv_cache *cache, sequence *self) {
    kv_cache_publish(cache, &self->table, sequence_tokens(self),
                     size_min(self->computed, self->length));
}

#endif
