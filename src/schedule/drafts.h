/* Speculative decoding, as the scheduler sees it. Pure.
 *
 * Drafted rows follow a sequence's last token, and take only the rows and pages that its step has
 * left. They count for nothing until they are accepted, one at a time: the owner samples a row as
 * it always does, and if the token is the one that the next row was computed for, that row is what
 * the next step would have been. So no rule of sampling or stopping has to know of drafts, and a
 * rejected row is neither sampled nor published. */
#ifndef BERTH_SCHEDULE_DRAFTS_H
#define BERTH_SCHEDULE_DRAFTS_H

#include "schedule/scheduler.h"

/* Whether the current step has the row of a running sequence's last token. */
static inline bool sequence_is_sampled(const sequence *self) {
    return self->computed == self->length;
}

/* Whether the token that it has just got is the one that its next drafted row was computed for. */
static inline bool draft_is_right(const sequence *self) {
    size_t last = self->length - 1;
    return self->draft_rows > 0 &&
           sequence_token(self, last) == self->draft.tokens[last - self->draft.position];
}

/* The most tokens that the draft of such a sequence may have. */
size_t drafts_most_tokens(const scheduler *queue, const sequence *owner);

/* The rows that the step has left for drafts. */
size_t drafts_spare_rows(const scheduler *queue);

/* Between scheduler_schedule and scheduler_write_batch, when every sequence that is sampled has a
 * new draft: adds rows for the tokens that are at least so likely, and returns their number. A step
 * with such rows can have no other scheduled ahead. */
size_t drafts_add(scheduler *queue, double least_chance);

/* Call when the rows that have owners have been sampled, until it gives false. It leaves owners
 * only to the drafted rows that it accepts, which are to be sampled next. */
bool drafts_accept(scheduler *queue);

#endif
