/* Fairness: when a small request may start out of turn. It has few samples and little to prefill,
 * and passes either of two things:
 *
 * - A long prefill, which keeps half of each step's spare rows and leaves it the other half.
 * - Large requests, which have many samples. Their newest sample is preempted to make room, as long
 *   as they keep as many running as have passed.
 *
 * So whatever is passed goes on running, and nothing starves. Requests of one size never pass each
 * other: their samples stay together, and share a prefill. */
#ifndef BERTH_SCHEDULE_PASSING_H
#define BERTH_SCHEDULE_PASSING_H

#include "schedule/sequence.h"

enum { SMALL_SAMPLES = 8, SMALL_PREFILL = 2048, LARGE_SAMPLES = 64 };

typedef struct passing {
    sequence *first, *last; /* the small ones that have yet to start */
    size_t large, passed;   /* of those that run */
    size_t long_prefill;    /* the tokens that it has left; 0 if there is none */
    bool needs_room;        /* a large request's sample must give way before the next step */
} passing;

static inline bool is_large(const sequence *owner) {
    return owner->samples >= LARGE_SAMPLES;
}

static inline bool may_be_small(const sequence *owner) {
    return owner->samples <= SMALL_SAMPLES && !owner->keeps_turn && owner->preemptions == 0;
}

static inline bool passing_is_open(const passing *self) {
    return self->long_prefill > 0 || self->passed < self->large;
}

/* For a small sequence that has so many tokens to compute. */
static inline bool passing_allows(const passing *self, size_t prefill) {
    return 2 * prefill <= self->long_prefill || self->passed < self->large;
}

static inline bool passing_may_preempt(const passing *self) {
    return self->passed + 2 <= self->large;
}

void passing_list(passing *self, sequence *small);

/* Does nothing for one that is not listed. */
void passing_unlist(passing *self, sequence *small);

#endif
