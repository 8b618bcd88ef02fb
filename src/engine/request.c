#include "engine/request.h"

#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <xxhash.h>

#include "base/clock.h"
#include "base/sized.h"
#include "base/system.h"
#include "base/utf8.h"
#include "rank/order.h"

static berth_status check_range(const char *name, double value, double least, double most,
                                berth_error *error) {
    if (value >= least && value <= most)
        return BERTH_OK;
    return fail(error, BERTH_INVALID, "%s is %.10g, but must be from %.10g to %.10g", name, value,
                least, most);
}

static berth_status check_list(const char *name, const void *items, size_t count, size_t most,
                               berth_error *error) {
    if (count > most)
        return fail(error, BERTH_INVALID, "%s has %zu entries, but can have at most %zu", name,
                    count, most);
    if (count > 0 && !items)
        return fail(error, BERTH_INVALID, "%s is NULL, but should have %zu entries", name, count);
    return BERTH_OK;
}

static berth_status check_token(const char *list, size_t index, int32_t token, size_t vocabulary,
                                berth_error *error) {
    if (token >= 0 && (size_t)token < vocabulary)
        return BERTH_OK;
    return fail(error, BERTH_INVALID, "%s[%zu] is token %d, but the vocabulary has %zu tokens",
                list, index, token, vocabulary);
}

static berth_status check_stops(const berth_sampling *rules, size_t vocabulary, bool has_text,
                                berth_error *error) {
    TRY(check_list("stop_tokens", rules->stop_tokens, rules->stop_token_count, vocabulary, error));
    for (size_t i = 0; i < rules->stop_token_count; i++)
        TRY(check_token("stop_tokens", i, rules->stop_tokens[i], vocabulary, error));
    TRY(check_list("stop_strings", rules->stop_strings, rules->stop_string_count,
                   BERTH_MAX_STOP_STRINGS, error));
    if (rules->stop_string_count > 0 && !has_text)
        return fail(error, BERTH_INVALID, "stop_strings need a tokenizer.json, and there is none");
    for (size_t i = 0; i < rules->stop_string_count; i++) {
        const char *stop = rules->stop_strings[i];
        size_t length = stop ? strnlen(stop, BERTH_MAX_STOP_BYTES + 1) : 0;
        if (length == 0 || length > BERTH_MAX_STOP_BYTES ||
            utf8_valid_length(stop, length) < length)
            return fail(error, BERTH_INVALID, "stop_strings[%zu] must be 1 to %d bytes of UTF-8", i,
                        BERTH_MAX_STOP_BYTES);
    }
    return BERTH_OK;
}

static berth_status check_distribution(const berth_sampling *rules, size_t vocabulary,
                                       berth_error *error) {
    TRY(check_range("n", (double)rules->n, 0, BERTH_MAX_SAMPLES, error));
    TRY(check_range("temperature", rules->temperature, 0, 1e30, error));
    TRY(check_range("top_p", rules->top_p, 0, 1, error));
    TRY(check_range("min_p", rules->min_p, 0, 1, error));
    TRY(check_range("repetition_penalty", rules->repetition_penalty, 0, 1e6, error));
    TRY(check_range("presence_penalty", rules->presence_penalty, -1e6, 1e6, error));
    TRY(check_range("frequency_penalty", rules->frequency_penalty, -1e6, 1e6, error));
    TRY(check_range("top_logprobs", (double)rules->top_logprobs, 0, BERTH_MAX_TOP_LOGPROBS, error));
    TRY(check_range("logprobs_mode", rules->logprobs_mode, 0, BERTH_LOGPROBS_PROCESSED, error));
    bool filtered = rules->top_k > 0 || rules->min_p > 0 || (rules->top_p > 0 && rules->top_p < 1);
    if (rules->sampling_mask && rules->temperature > 0 && !filtered)
        return fail(error, BERTH_INVALID, "a sampling_mask needs min_p, top_k or top_p");
    TRY(check_list("logit_bias", rules->logit_bias, rules->logit_bias_count, vocabulary, error));
    for (size_t i = 0; i < rules->logit_bias_count; i++) {
        TRY(check_token("logit_bias", i, rules->logit_bias[i].token, vocabulary, error));
        TRY(check_range("a logit_bias", rules->logit_bias[i].value, -INFINITY, 1e30, error));
    }
    return BERTH_OK;
}

/* Also works out BERTH_REST_OF_CONTEXT. */
static berth_status check_lengths(const blueprint *design, const int32_t *prompt, size_t count,
                                  berth_sampling *rules, berth_error *error) {
    size_t longest = design->options.max_model_len;
    const char *cause =
        longest == design->options.max_total_tokens ? ", all that the KV cache holds" : "";
    if (count == 0 || !prompt)
        return fail(error, BERTH_INVALID, "the prompt is empty");
    if (rules->max_tokens == BERTH_REST_OF_CONTEXT)
        rules->max_tokens = count < longest ? longest - count : 1;
    if (size_add(count, rules->max_tokens) > longest)
        return fail(
            error, BERTH_INVALID,
            "a prompt of %zu tokens and max_tokens of %zu don't fit in the max_model_len of "
            "%zu%s",
            count, rules->max_tokens, longest, cause);
    if (rules->min_tokens > rules->max_tokens)
        return fail(error, BERTH_INVALID, "min_tokens (%zu) exceeds max_tokens (%zu)",
                    rules->min_tokens, rules->max_tokens);
    for (size_t i = 0; i < count; i++)
        TRY(check_token("prompt", i, prompt[i], design->config.vocabulary, error));
    return BERTH_OK;
}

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
    TRY(sized_read(&rules, sizeof rules, sampling, "berth_sampling", error));
    TRY(check_distribution(&rules, design->config.vocabulary, error));
    TRY(check_stops(&rules, design->config.vocabulary, tokenizer != NULL, error));
    TRY(check_lengths(design, prompt, count, &rules, error));
    rules.n = size_max(rules.n, 1);
    rules.seed = rules.has_seed ? rules.seed : fresh_seed();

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
