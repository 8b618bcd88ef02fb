/* One step: schedule, replay, sample, and show the results. */
#include <string.h>

#include "engine/engine.h"
#include "engine/sampler.h"

typedef struct step_logits {
    const berth_engine *engine;
    const float *values;
    size_t stride;
} step_logits;

static bool score_prompt_token(logits_row row, const sample *owner, size_t position) {
    const berth_request *request = owner->request;
    size_t top_count = request->rules.top_logprobs;
    verdict result = {.token = owner->line.prompt[position],
                      .top = request->prompt_top + position * top_count,
                      .top_count = top_count};
    bool sound = score_token(row, &result);
    request->prompt_logprobs[position] = result.logprob;
    request->prompt_ranks[position] = token_rank(row, result.token);
    return sound;
}

static bool choose_next_token(logits_row row, const sample *owner) {
    const berth_sampling *rules = &owner->request->rules;
    size_t made = owner->own.token_count;
    verdict result = {.top = owner->top + made * rules->top_logprobs,
                      .top_count = rules->top_logprobs};
    if (rules->sampling_mask)
        result.mask = owner->mask_tokens + owner->mask_starts[made];
    bool sound = sample_token(row, rules, &owner->line, owner->index, &result);
    owner->tokens[made] = result.token;
    owner->logprobs[made] = result.logprob;
    if (rules->sampling_mask)
        owner->mask_starts[made + 1] = owner->mask_starts[made] + result.mask_count;
    return sound;
}

static void sample_row(void *context, size_t index, void *workspace) {
    const step_logits *logits = context;
    wanted_row wanted = logits->engine->line.wanted[index];
    sample *owner = (sample *)wanted.owner;
    logits_row row = {logits->values + index * logits->stride,
                      logits->engine->design.config.vocabulary, workspace};
    bool sound = wanted.position + 1 < owner->line.prompt_length
                     ? score_prompt_token(row, owner, wanted.position + 1)
                     : owner->request->rules.max_tokens == 0 || choose_next_token(row, owner);
    if (!sound)
        atomic_store(&owner->broken, true);
}

/* A row is copied when it first leads to a token, and never again: if the sample is computed again
 * on other weights, its tokens keep the routing that produced them. */
static void copy_routing(const berth_engine *self, sample *owner) {
    size_t row_size = self->design.config.layers * self->design.config.per_token;
    for (size_t at = owner->own.routed_rows; at < owner->line.length; at++) {
        size_t cell = (size_t)owner->line.pages[at / PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS;
        worker_routing(&self->rank, cell, owner->routed + at * row_size);
    }
    owner->own.routed_rows = owner->line.length;
}

/* Called once the logits of the sample's last position have been used. */
static void advance(berth_engine *self, sample *owner) {
    berth_request *request = owner->request;
    if (atomic_load(&owner->broken)) {
        request->own.status = BERTH_INVALID;
        request->own.message = "no token could be chosen: the model's logits hold NaN or infinity, "
                               "or logit_bias and min_tokens rule out every token";
        engine_end_sample(self, owner, BERTH_FAILED);
        return;
    }
    if (request->rules.routed_experts)
        copy_routing(self, owner);
    if (owner->own.token_count == 0)
        memcpy(owner->own.first_version, owner->kv_version, sizeof self->version);
    memcpy(owner->own.last_version, self->version, sizeof self->version);
    if (owner->line.scoring)
        request->own.scored_tokens = owner->line.prompt_length;
    owner->line.scoring = false;

    berth_finish finish = BERTH_LENGTH;
    if (request->rules.max_tokens > 0) {
        finish = sample_accept(owner);
        self->sampled_tokens++;
    }
    if (finish == BERTH_UNFINISHED)
        request_show(owner);
    else
        engine_end_sample(self, owner, finish);
}

bool engine_step(berth_engine *self, uint64_t barrier) {
    if (!scheduler_plan(&self->line, barrier, &self->rank.input))
        return false;
    for (size_t i = 0; i < self->line.stint_count; i++)
        if (self->line.stints[i].admitted)
            memcpy(((sample *)self->line.stints[i].owner)->kv_version, self->version,
                   sizeof self->version);
    step_logits logits = {.engine = self};
    logits.values = worker_step(&self->rank, &logits.stride);
    size_t rows = self->rank.input.counts->wanted;
    pool_for(self->rank.threads, rows, sample_row, &logits);
    self->steps++;
    for (const wanted_row *row = self->line.wanted; row < self->line.wanted + rows; row++)
        if (row->position + 1 == row->owner->length)
            advance(self, (sample *)row->owner);
    return true;
}
