#include "engine/drafter.h"

#include <math.h>

#include <xxhash.h>

#include "base/error.h"
#include "base/random.h"
#include "schedule/drafts.h"

/* A row that is less likely than this is not even priced. */
static const double hopeless_chance = 0.1;

berth_status drafter_create(drafter *self, const engine_config *config, dp_router *router,
                            berth_error *error) {
    *self = (drafter){.config = config, .router = router};
    if (!drafter_is_on(self))
        return BERTH_OK;
    draft_price_init(&self->price, has_own_memory(&config->device) ? 0.4 : 0.7);
    return suffixes_create(&self->suffixes, config->info.suffix_bytes, error);
}

void drafter_destroy(drafter *self) {
    suffixes_destroy(&self->suffixes);
}

/* Trainers often send a group's samples as requests of their own. So those with the same prompt
 * share their suffixes, if they could share its KV. */
static uint64_t key_of(drafter *self, const sample *owner) {
    berth_request *request = owner->request;
    const sequence *text = &owner->sequence;
    if (!request->has_suffix_key) {
        request->has_suffix_key = true;
        request->suffix_key =
            self->config->cache.caches_prefixes
                ? XXH3_64bits_withSeed(text->prompt, text->prompt_length * sizeof *text->prompt,
                                       text->salt)
                : random_mix(request->ticket);
        suffixes_add_prompt(&self->suffixes, request->suffix_key, text);
    }
    return request->suffix_key;
}

static void draft_for(drafter *self, const scheduler *queue, sample *owner) {
    const berth_options *options = &self->config->options;
    size_t most = size_min(drafts_most_tokens(queue, &owner->sequence),
                           size_min(options->speculative_tokens, drafts_spare_rows(queue)));
    draft_request asked = {.key = most > 0 ? key_of(self, owner) : 0,
                           .is_greedy = owner->request->params.temperature == 0,
                           .most_tokens = most,
                           .least_chance = drafter_is_timed(self) ? hopeless_chance
                                                                  : options->draft_min_chance};
    suffixes_draft(&self->suffixes, asked, &owner->sequence);
}

/* Gives each sequence that a rank samples a new draft. Returns the best chance among them. */
static double gather_offer(drafter *self, const scheduler *queue, draft_offer *offer) {
    size_t rows = 0;
    double best = 0;
    for (sequence *next = queue->first; next && next->running; next = next->after) {
        if (!sequence_is_sampled(next))
            continue;
        draft_for(self, queue, (sample *)next);
        for (size_t i = 0; i < next->draft.count; i++, rows++) {
            draft_offer_add(offer, next->draft.chances[i]);
            best = fmax(best, next->draft.chances[i]);
        }
        offer->plain.sequences++;
    }
    offer->plain.rows += queue->rows;
    offer->spare_rows += size_min(rows, drafts_spare_rows(queue));
    offer->has_queue |= queue->waiting > 0;
    return best;
}

bool drafter_plan(drafter *self, bool started) {
    dp_router *router = self->router;
    draft_offer offer = {.has_queue = router->waiting_queue.waiting > 0,
                         .overhead = self->overhead};
    double best = 0;
    for (size_t rank = 0; rank < router->ranks; rank++)
        best = fmax(best, gather_offer(self, &router->schedulers[rank], &offer));
    self->step = offer.plain;
    if (offer.spare_rows == 0)
        return false;
    bool is_timed = drafter_is_timed(self);
    double threshold = is_timed ? draft_price_threshold(&self->price, &offer)
                                : self->config->options.draft_min_chance;
    if (best < threshold)
        return false;
    bool adds = !started && !(is_timed && draft_price_needs_plain_step(&self->price));
    for (size_t rank = 0; adds && rank < router->ranks; rank++)
        self->step.draft_rows += drafts_add(&router->schedulers[rank], threshold);
    return true;
}

void drafter_add_token(drafter *self, sample *owner) {
    suffixes_add_token(&self->suffixes, key_of(self, owner), &owner->sequence);
}

void drafter_end_step(drafter *self, double seconds, double host_seconds) {
    self->step.seconds = seconds;
    draft_price_learn(&self->price, self->step);
    if (host_seconds > 0 && host_seconds < seconds && self->step.rows == self->step.sequences)
        self->overhead += (host_seconds / seconds - self->overhead) / 8;
}
