#include "engine/request.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <xxhash.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/meter.h"
#include "base/system.h"
#include "engine/sampling_params.h"

/* A request is one allocation. It is laid out twice: without memory to measure it, then in it. */
typedef struct arena {
    char *base;
    size_t used;
    size_t samples_from; /* where the samples' arrays start, which only fill as they run */
} arena;

static void *take(arena *room, size_t count, size_t size) {
    size_t offset = carve(&room->used, size_multiply(count, size));
    return room->base ? room->base + offset : NULL;
}

static void *take_copy(arena *room, const void *items, size_t count, size_t spare, size_t size) {
    void *copy = take(room, count + spare, size);
    return copy && count > 0 ? memcpy(copy, items, count * size) : copy;
}

typedef struct request_spec {
    const engine_config *config;
    const berth_tokenizer *tokenizer;
    const int32_t *prompt;
    size_t count;
    const berth_sampling *params;
    result_shape shape;
} request_spec;

static berth_sampling copy_params(arena *room, const request_spec *given) {
    const model_config *model = &given->config->model;
    berth_sampling params = *given->params;
    params.cache_salt = NULL;
    params.logit_bias =
        take_copy(room, params.logit_bias, params.logit_bias_count, 0, sizeof *params.logit_bias);
    params.logprob_tokens =
        take_copy(room, params.logprob_tokens, params.logprob_token_count, 0, sizeof(int32_t));
    int32_t *stop_tokens = take_copy(room, params.stop_tokens, params.stop_token_count,
                                     model->end_token_count, sizeof *stop_tokens);
    for (size_t i = 0; stop_tokens && !params.ignore_eos && i < model->end_token_count; i++)
        stop_tokens[params.stop_token_count++] = model->end_tokens[i];
    params.stop_tokens = stop_tokens;
    const char **stop_strings = take(room, params.stop_string_count, sizeof *stop_strings);
    for (size_t i = 0; i < params.stop_string_count; i++) {
        const char *stop = params.stop_strings[i];
        stop = take_copy(room, stop, strlen(stop) + 1, 0, 1);
        if (stop_strings)
            stop_strings[i] = stop;
    }
    params.stop_strings = stop_strings;
    if (params.kept_special)
        params.kept_special =
            take_copy(room, params.kept_special, strlen(params.kept_special) + 1, 0, 1);
    return params;
}

enum { SHORT_REQUEST_TOKENS = 256 };

static sample lay_out_sample(arena *room, const request_spec *given) {
    const berth_sampling *params = given->params;
    size_t tokens = params->max_tokens, longest = given->count + tokens;
    sample made = {.sequence = {.prompt_length = given->count,
                                .length = given->count,
                                .final_length = longest,
                                .logits_from = given->count - 1,
                                .samples = params->n,
                                .keeps_turn = params->n > 1 && params->prompt_logprobs,
                                .is_short = params->n == 1 && longest <= SHORT_REQUEST_TOKENS}};
    block_table *table = &made.sequence.table;
    table->groups = given->config->cache.count;
    table->pages =
        take(room, divide_up(longest, PAGE_TOKENS), table->groups * sizeof *table->pages);
    made.sequence.output = made.tokens = take(room, tokens, sizeof *made.tokens);
    made.logprobs = take(room, tokens, sizeof *made.logprobs);
    made.ranks = take(room, tokens, sizeof *made.ranks);
    made.top = take(room, tokens * params->top_logprobs, sizeof *made.top);
    made.text = take(room, tokens + 1, given->shape.token_bytes);
    made.routed = take(room, longest, given->shape.routing_bytes);
    if (params->sampling_mask) {
        made.mask_tokens = take(room, tokens * given->shape.mask_tokens, sizeof *made.mask_tokens);
        made.mask_starts = take(room, tokens + 1, sizeof *made.mask_starts);
    }
    if (given->tokenizer)
        text_decoder_init(&made.decoder, given->tokenizer, !params->keep_special_text, true);
    made.shown = made.live = (berth_sample){.stop_token = -1,
                                            .stop_string = -1,
                                            .tokens = made.tokens,
                                            .logprobs = made.logprobs,
                                            .ranks = made.ranks,
                                            .top = made.top,
                                            .text = made.text,
                                            .routed = made.routed,
                                            .mask_tokens = made.mask_tokens,
                                            .mask_starts = made.mask_starts};
    return made;
}

static berth_request *lay_out(arena *room, const request_spec *given) {
    berth_request *self = take(room, 1, sizeof *self);
    berth_request made = {.params = copy_params(room, given),
                          .shape = given->shape,
                          .has_text = given->tokenizer != NULL};
    size_t scored = made.params.prompt_logprobs ? given->count : 0;
    const int32_t *prompt = take_copy(room, given->prompt, given->count, 0, sizeof *prompt);
    made.prompt_logprobs = take(room, scored, sizeof *made.prompt_logprobs);
    made.prompt_ranks = take(room, scored, sizeof *made.prompt_ranks);
    made.prompt_top = take(room, scored * made.params.top_logprobs, sizeof *made.prompt_top);
    made.samples = take(room, made.params.n, sizeof *made.samples);
    room->samples_from = room->used;
    const char *salt = given->params->cache_salt;
    uint64_t salt_hash = salt && salt[0] ? XXH3_64bits(salt, strlen(salt)) : 0;
    for (size_t i = 0; i < made.params.n; i++) {
        sample next = lay_out_sample(room, given);
        next.sequence.prompt = prompt;
        next.sequence.salt = salt_hash;
        next.request = self;
        next.index = i;
        if (self)
            made.samples[i] = next;
    }
    if (self)
        *self = made;
    return self;
}

/* The block has room for the longest output, and most outputs are far shorter. So a large one only
 * reserves addresses, and takes memory as it is written. */
static const size_t least_mapped_bytes = 256 * KIB, most_block_bytes = 64 * GIB;

static result_shape shape_results(const model_config *model, const berth_tokenizer *tokenizer,
                                  const berth_sampling *params) {
    size_t choices = params->routed_experts ? model->layers * model->per_token : 0;
    return (result_shape){.token_bytes = tokenizer ? tokenizer_most_bytes(tokenizer) : 0,
                          .routing_bytes = choices * sizeof(uint16_t),
                          .mask_tokens =
                              params->sampling_mask ? mask_capacity(params, model->vocabulary) : 0,
                          .page_bytes = (size_t)sysconf(_SC_PAGESIZE)};
}

berth_status request_create(const engine_config *config, const berth_tokenizer *tokenizer,
                            const int32_t *prompt, size_t count, const berth_sampling *sampling,
                            berth_request **created, berth_error *error) {
    berth_sampling params;
    TRY(sampling_params_read(&params, sampling, config, tokenizer != NULL, prompt, count, error));

    request_spec given = {config, tokenizer, prompt,
                          count,  &params,   shape_results(&config->model, tokenizer, &params)};
    arena measured = {0};
    lay_out(&measured, &given);
    if (measured.used > most_block_bytes)
        return fail(error, BERTH_INVALID,
                    "the answer could take over %zu GiB; lower n or max_tokens%s",
                    most_block_bytes / GIB,
                    params.sampling_mask ? ", or bound the sampling_mask with top_k" : "");
    TRY(meter_charge(params.meter, measured.samples_from, error));
    bool mapped = measured.used >= least_mapped_bytes;
    arena room = {.base = mapped ? map_sparsely(measured.used) : malloc(measured.used)};
    if (!room.base)
        return fail(error, BERTH_NO_MEMORY, "out of memory for %zu samples of up to %zu tokens",
                    params.n, params.max_tokens);
    berth_request *self = lay_out(&room, &given);
    /* A mapping is zeroed already, and a write would cost each waiting sample a page. */
    for (size_t i = 0; params.sampling_mask && !mapped && i < params.n; i++)
        self->samples[i].mask_starts[0] = 0;
    if (params.prompt_logprobs) {
        self->samples[0].sequence.logits_from = 0;
        self->samples[0].sequence.scoring = true;
        self->prompt_logprobs[0] = NAN;
        self->prompt_ranks[0] = 0;
        for (size_t i = 0; i < params.top_logprobs; i++)
            self->prompt_top[i] = (berth_token_value){-1, -INFINITY};
    }
    self->bytes = room.used;
    self->unfinished = params.n;
    self->shown = self->live = (berth_reply){.message = "",
                                             .seed = params.seed,
                                             .prompt_logprobs = self->prompt_logprobs,
                                             .prompt_top = self->prompt_top,
                                             .prompt_ranks = self->prompt_ranks,
                                             .queued_at = clock_seconds()};
    atomic_init(&self->references, 1);
    pthread_mutex_init(&self->lock, NULL);
    condition_init(&self->changed);
    *created = self;
    return BERTH_OK;
}

void sample_fail(sample *self, berth_status status, const char *reason) {
    berth_request *request = self->request;
    self->failed = true;
    if (request->live.status != BERTH_OK)
        return;
    request->live.status = fail(&request->failure, status, "%s", reason);
    request->live.message = request->failure.message;
}

void request_unref(berth_request *self) {
    if (atomic_fetch_sub(&self->references, 1) > 1)
        return;
    for (size_t i = 0; self->rules.grammar && i < self->params.n; i++)
        guide_destroy(&self->samples[i].guide);
    token_rules_destroy(&self->rules);
    buffer_free(&self->later_versions);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    if (self->bytes < least_mapped_bytes)
        free(self);
    else
        munmap(self, self->bytes);
}

void sample_show(sample *self) {
    berth_request *request = self->request;
    request->live.news++;
    request->live.cached_tokens = request->samples[0].sequence.first_hits;
    request->live.preemptions += self->sequence.preemptions - self->preemptions_counted;
    self->preemptions_counted = self->sequence.preemptions;
    request->live.ended = request->unfinished == 0;
    pthread_mutex_lock(&request->lock);
    self->shown = self->live;
    request->shown = request->live;
    if (!request->closed && request->params.notify)
        request->params.notify(request->params.notify_context);
    pthread_cond_broadcast(&request->changed);
    pthread_mutex_unlock(&request->lock);
}

void request_list_append(request_list *self, berth_request *request) {
    request->before = self->last;
    request->after = NULL;
    *(self->last ? &self->last->after : &self->first) = request;
    self->last = request;
}

void request_list_remove(request_list *self, berth_request *request) {
    *(request->before ? &request->before->after : &self->first) = request->after;
    *(request->after ? &request->after->before : &self->last) = request->before;
}
