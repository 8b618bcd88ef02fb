/* Speculative decoding: decides which tokens each step drafts, for all ranks. It asks
 * schedule/suffixes.h for guesses, and schedule/draft_price.h which of them are worth a row. How
 * they are then verified is in schedule/drafts.h. */
#ifndef BERTH_ENGINE_DRAFTER_H
#define BERTH_ENGINE_DRAFTER_H

#include "engine/request.h"
#include "schedule/dp_router.h"
#include "schedule/draft_price.h"
#include "schedule/suffixes.h"

typedef struct drafter {
    const engine_config *config;
    dp_router *router;
    suffix_table suffixes;
    draft_price price;
    double overhead;  /* of not running ahead, as a share of a step */
    priced_step step; /* the current one */
} drafter;

/* Destroy it even if this fails. Unless it is on, none of the other calls may be made. */
berth_status drafter_create(drafter *self, const engine_config *config, dp_router *router,
                            berth_error *error);
void drafter_destroy(drafter *self);

static inline bool drafter_is_on(const drafter *self) {
    return self->config->info.speculative_tokens > 0;
}

/* Whether it goes by measured times, and not by a fixed threshold. */
static inline bool drafter_is_timed(const drafter *self) {
    return self->config->options.draft_min_chance == 0;
}

/* Says whether drafts pay in the step that has been scheduled, and adds them unless it has been
 * `started` ahead. If they do, the next step must not be. */
bool drafter_plan(drafter *self, bool started);

/* Call whenever a sample has got a token. */
void drafter_add_token(drafter *self, sample *owner);

/* Call after each step with its time, or with 0 if it was started ahead. For `host_seconds` of
 * that, the device had nothing to do. */
void drafter_end_step(drafter *self, double seconds, double host_seconds);

#endif
