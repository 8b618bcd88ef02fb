#include "config/sampling_fields.h"

#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"
#include "base/utf8.h"

/* To the engine a zero turns a rule off, which is not what it would mean in a request. */
#define ABOVE_ZERO 1e-10

/* clang-format off */
#define NAMES(vllm, sglang) .name = (vllm), .sglang_name = (sglang)
#define NAME(both) NAMES(both, both)
#define AT(type, field) .kind = BERTH_FIELD_##type, .member = #field, \
    .offset = offsetof(berth_sampling, field)
#define RANGE(from, to) .least = (from), .most = (to)
#define SUGGESTED(field) .suggestion = offsetof(berth_info, field)

const berth_sampling_field sampling_field_table[] = {
    {NAME("n"), AT(COUNT, n), RANGE(1, BERTH_MAX_SAMPLES), .fallback = 1},
    {NAMES("max_tokens", "max_new_tokens"), AT(COUNT, max_tokens), RANGE(0, INT32_MAX),
     .fallback = 16, .engine_limit = INFINITY},
    {NAMES("min_tokens", "min_new_tokens"), AT(COUNT, min_tokens), RANGE(0, INT32_MAX)},

    {NAME("temperature"), AT(REAL, temperature), RANGE(0, 1e30), .fallback = 1,
     SUGGESTED(temperature), .flag = "--temperature", .value = "T", .help = "0 is greedy"},
    {NAME("top_k"), AT(COUNT, top_k), RANGE(-1, UINT32_MAX), .engine_limit = INFINITY,
     SUGGESTED(top_k), .flag = "--top-k", .value = "K",
     .help = "Draw from the K likeliest tokens; 0 is off"},
    {NAME("top_p"), AT(REAL, top_p), RANGE(ABOVE_ZERO, 1), .fallback = 1,
     SUGGESTED(top_p), .flag = "--top-p", .value = "P",
     .help = "Draw from the likeliest tokens that add up to P; 1 is off"},
    {NAME("min_p"), AT(REAL, min_p), RANGE(0, 1),
     SUGGESTED(min_p), .flag = "--min-p", .value = "P",
     .help = "Drop tokens below P times the likeliest; 0 is off"},
    {NAME("repetition_penalty"), AT(REAL, repetition_penalty), RANGE(ABOVE_ZERO, 1e6), .fallback = 1,
     SUGGESTED(repetition_penalty), .flag = "--repetition-penalty", .value = "R",
     .help = "Scale down tokens of the prompt and the answer; 1 is off"},
    {NAME("presence_penalty"), AT(REAL, presence_penalty), RANGE(-2, 2), .engine_limit = 1e6,
     SUGGESTED(presence_penalty), .flag = "--presence-penalty", .value = "X",
     .help = "Subtract X from the logit of a token that the answer has"},
    {NAME("frequency_penalty"), AT(REAL, frequency_penalty), RANGE(-2, 2), .engine_limit = 1e6,
     SUGGESTED(frequency_penalty), .flag = "--frequency-penalty", .value = "X",
     .help = "Subtract X for each time that the answer has it"},
    {NAMES("seed", "sampling_seed"), AT(SEED, seed), .flag = "--seed", .value = "N",
     .help = "Make the draws repeatable (default: a fresh seed)"},
    /* A request's bound leaves room for the rounding to a float. */
    {NAME("logit_bias"), AT(BIASES, logit_bias), RANGE(-INFINITY, 1e29), .engine_limit = 1e30},
    {NAMES("allowed_token_ids", NULL), AT(ALLOWED_TOKENS, allowed_tokens)},

    {NAME("stop"), AT(STOP_STRINGS, stop_strings)},
    {NAME("stop_token_ids"), AT(STOP_TOKENS, stop_tokens)},
    {NAME("ignore_eos"), AT(SWITCH, ignore_eos)},
    {NAME("skip_special_tokens"), AT(SWITCH, keep_special_text), .inverted = true, .fallback = 1},
    {NAMES("include_stop_str_in_output", "no_stop_trim"), AT(SWITCH, keep_stop_text)},
};
/* clang-format on */

const size_t sampling_field_count = COUNT_OF(sampling_field_table);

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

berth_status check_tokens(const char *name, const int32_t *tokens, size_t count, size_t most,
                          size_t vocabulary, berth_error *error) {
    TRY(check_list(name, tokens, count, most, error));
    for (size_t i = 0; i < count; i++)
        TRY(check_token(name, i, tokens[i], vocabulary, error));
    return BERTH_OK;
}

static berth_status check_stop_strings(const berth_sampling *params, berth_error *error) {
    TRY(check_list("stop_strings", params->stop_strings, params->stop_string_count,
                   BERTH_MAX_STOP_STRINGS, error));
    for (size_t i = 0; i < params->stop_string_count; i++) {
        const char *stop = params->stop_strings[i];
        size_t length = stop ? strnlen(stop, BERTH_MAX_STOP_BYTES + 1) : 0;
        if (length == 0 || length > BERTH_MAX_STOP_BYTES ||
            utf8_valid_length(stop, length) < length)
            return fail(error, BERTH_INVALID, "stop_strings[%zu] must be 1 to %d bytes of UTF-8", i,
                        BERTH_MAX_STOP_BYTES);
    }
    return BERTH_OK;
}

static berth_status check_biases(const berth_sampling *params, double most, size_t vocabulary,
                                 berth_error *error) {
    TRY(check_list("logit_bias", params->logit_bias, params->logit_bias_count, vocabulary, error));
    for (size_t i = 0; i < params->logit_bias_count; i++) {
        TRY(check_token("logit_bias", i, params->logit_bias[i].token, vocabulary, error));
        TRY(check_range("a logit_bias", params->logit_bias[i].value, -INFINITY, most, error));
    }
    return BERTH_OK;
}

static berth_status check_field(const berth_sampling_field *row, const berth_sampling *params,
                                size_t vocabulary, berth_error *error) {
    const void *field = (const char *)params + row->offset;
    double most = row->engine_limit > 0 ? row->engine_limit : row->most;
    switch (row->kind) {
    case BERTH_FIELD_COUNT:
        return check_range(row->member, (double)*(const size_t *)field, 0, most, error);
    case BERTH_FIELD_REAL:
        return check_range(row->member, *(const double *)field, row->least < 0 ? -most : 0, most,
                           error);
    case BERTH_FIELD_BIASES:
        return check_biases(params, most, vocabulary, error);
    case BERTH_FIELD_ALLOWED_TOKENS:
        return check_tokens(row->name, params->allowed_tokens, params->allowed_token_count,
                            SIZE_MAX, vocabulary, error);
    case BERTH_FIELD_STOP_STRINGS:
        return check_stop_strings(params, error);
    case BERTH_FIELD_STOP_TOKENS:
        return check_tokens(row->member, params->stop_tokens, params->stop_token_count, vocabulary,
                            vocabulary, error);
    default:
        return BERTH_OK;
    }
}

berth_status sampling_check_fields(const berth_sampling *params, size_t vocabulary,
                                   berth_error *error) {
    for (size_t i = 0; i < sampling_field_count; i++)
        TRY(check_field(&sampling_field_table[i], params, vocabulary, error));
    /* These choose what is reported. Each dialect asks for that in its own way, so they have no
     * row. */
    TRY(check_range("top_logprobs", (double)params->top_logprobs, 0, BERTH_MAX_TOP_LOGPROBS,
                    error));
    TRY(check_tokens("logprob_tokens", params->logprob_tokens, params->logprob_token_count,
                     params->top_logprobs, vocabulary, error));
    return check_range("logprobs_mode", params->logprobs_mode, 0, BERTH_LOGPROBS_PROCESSED, error);
}
