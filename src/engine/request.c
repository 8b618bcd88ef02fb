#include "engine/request.h"

#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <xxhash.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/system.h"
#include "rank/order.h"

/* A request is one allocation. It is laid out twice: without memory to measure it, then in it. */
typedef struct arena {
    char *base;
    size_t used;
} arena;

static void *take(arena *room, size_t count, size_t size) {
    size_t offset = carve(&room->used, size_multiply(count, size));
    return room->base ? room->base + offset : NULL;
}

static void *take_copy(arena *room, const void *items, size_t count, size_t spare, size_t size) {
    void *copy = take(room, count + spare, size);
    return copy && count > 0 ? memcpy(copy, items, count * size) : copy;
}

typedef struct order {
    const blueprint *design;
    const berth_tokenizer *tokenizer;
    const int32_t *prompt;
    size_t count;
    const berth_sampling *rules;
} order;

static berth_sampling copy_rules(arena *room, const order *given) {
    const model_config *config = &given->design->config;
    berth_sampling rules = *given->rules;
    rules.cache_salt = NULL;
    rules.logit_bias =
        take_copy(room, rules.logit_bias, rules.logit_bias_count, 0, sizeof *rules.logit_bias);
    int32_t *stop_tokens = take_copy(room, rules.stop_tokens, rules.stop_token_count,
                                     config->end_token_count, sizeof *stop_tokens);
    for (size_t i = 0; stop_tokens && !rules.ignore_eos && i < config->end_token_count; i++)
        stop_tokens[rules.stop_token_count++] = config->end_tokens[i];
    rules.stop_tokens = stop_tokens;
    const char **stop_strings = take(room, rules.stop_string_count, sizeof *stop_strings);
    for (size_t i = 0; i < rules.stop_string_count; i++) {
        const char *stop = rules.stop_strings[i];
        stop = take_copy(room, stop, strlen(stop) + 1, 0, 1);
        if (stop_strings)
            stop_strings[i] = stop;
    }
    rules.stop_strings = stop_strings;
    return rules;
}

static sample lay_out_sample(arena *room, const order *given) {
    const berth_sampling *rules = given->rules;
    const model_config *config = &given->design->config;
    size_t tokens = rules->max_tokens, longest = given->count + tokens;
    size_t token_bytes = given->tokenizer ? tokenizer_most_bytes(given->tokenizer) : 0;
    size_t routed_rows = rules->routed_experts ? longest : 0;
    sample made = {.line = {.prompt_length = given->count,
                            .length = given->count,
                            .final_length = longest,
                            .wanted_from = given->count - 1}};
    made.line.pages = take(room, divide_up(longest, PAGE_TOKENS), sizeof *made.line.pages);
    made.line.output = made.tokens = take(room, tokens, sizeof *made.tokens);
    made.logprobs = take(room, tokens, sizeof *made.logprobs);
    made.top = take(room, tokens * rules->top_logprobs, sizeof *made.top);
    made.text = take(room, tokens + 1, token_bytes);
    made.routed = take(room, routed_rows * config->layers * config->per_token, sizeof *made.routed);
    if (rules->sampling_mask) {
        size_t most = mask_room(rules, config->vocabulary);
        made.mask_tokens = take(room, tokens * most, sizeof *made.mask_tokens);
        made.mask_starts = take_copy(room, &(size_t){0}, 1, tokens, sizeof *made.mask_starts);
    }
    if (given->tokenizer)
        text_decoder_init(&made.decoder, given->tokenizer, !rules->keep_special_text, true);
    made.shown = made.own = (berth_sample){.stop_token = -1,
                                           .stop_string = -1,
                                           .tokens = made.tokens,
                                           .logprobs = made.logprobs,
                                           .top = made.top,
                                           .text = made.text,
                                           .routed = made.routed,
                                           .mask_tokens = made.mask_tokens,
                                           .mask_starts = made.mask_starts};
    return made;
}

static berth_request *lay_out(arena *room, const order *given) {
    berth_request *self = take(room, 1, sizeof *self);
    berth_request made = {.rules = copy_rules(room, given), .has_text = given->tokenizer != NULL};
    size_t scored = made.rules.prompt_logprobs ? given->count : 0;
    const int32_t *prompt = take_copy(room, given->prompt, given->count, 0, sizeof *prompt);
    made.prompt_logprobs = take(room, scored, sizeof *made.prompt_logprobs);
    made.prompt_ranks = take(room, scored, sizeof *made.prompt_ranks);
    made.prompt_top = take(room, scored * made.rules.top_logprobs, sizeof *made.prompt_top);
    made.samples = take(room, made.rules.n, sizeof *made.samples);
    const char *salt = given->rules->cache_salt;
    uint64_t salt_hash = salt && salt[0] ? XXH3_64bits(salt, strlen(salt)) : 0;
    for (size_t i = 0; i < made.rules.n; i++) {
        sample next = lay_out_sample(room, given);
        next.line.prompt = prompt;
        next.line.salt = salt_hash;
        next.request = self;
        next.index = i;
        if (self)
            made.samples[i] = next;
    }
    if (self)
        *self = made;
    return self;
}

/* The block has room for the longest answer, and most answers are far shorter. So a large one is
 * only addresses, whose pages come as they are written. */
static const size_t least_mapped_bytes = 256 * KIB, most_block_bytes = 64 * GIB;

berth_status request_create(const blueprint *design, const berth_tokenizer *tokenizer,
                            const int32_t *prompt, size_t count, const berth_sampling *sampling,
                            berth_request **created, berth_error *error) {
    berth_sampling rules;
    TRY(rules_read(&rules, sampling, design, tokenizer != NULL, prompt, count, error));

    order given = {design, tokenizer, prompt, count, &rules};
    arena measured = {0};
    lay_out(&measured, &given);
    if (measured.used > most_block_bytes)
        return fail(error, BERTH_INVALID,
                    "the answer could take over %zu GiB; lower n or max_tokens%s",
                    most_block_bytes / GIB,
                    rules.sampling_mask ? ", or bound the sampling_mask with top_k" : "");
    arena room = {.base = measured.used < least_mapped_bytes ? malloc(measured.used)
                                                             : map_sparsely(measured.used)};
    if (!room.base)
        return fail(error, BERTH_NO_MEMORY, "out of memory for %zu samples of up to %zu tokens",
                    rules.n, rules.max_tokens);
    berth_request *self = lay_out(&room, &given);
    if (rules.prompt_logprobs) {
        self->samples[0].line.wanted_from = 0;
        self->samples[0].line.scoring = true;
        self->prompt_logprobs[0] = NAN;
        self->prompt_ranks[0] = 0;
        for (size_t i = 0; i < rules.top_logprobs; i++)
            self->prompt_top[i] = (berth_token_value){-1, -INFINITY};
    }
    self->bytes = room.used;
    self->unfinished = rules.n;
    self->shown = self->own = (berth_reply){.message = "",
                                            .seed = rules.seed,
                                            .prompt_logprobs = self->prompt_logprobs,
                                            .prompt_top = self->prompt_top,
                                            .prompt_ranks = self->prompt_ranks};
    atomic_init(&self->holders, 1);
    pthread_mutex_init(&self->lock, NULL);
    condition_init(&self->changed);
    *created = self;
    return BERTH_OK;
}

void request_let_go(berth_request *self) {
    if (atomic_fetch_sub(&self->holders, 1) > 1)
        return;
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    if (self->bytes < least_mapped_bytes)
        free(self);
    else
        munmap(self, self->bytes);
}
