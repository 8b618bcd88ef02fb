/* What a request may ask for, beyond the range of each field: the rules that bind several fields,
 * and the model. */
#include "engine/sampling_params.h"

#include "base/sized.h"
#include "base/system.h"
#include "config/sampling_fields.h"

static berth_status check_combination(const berth_sampling *params, bool has_text,
                                      berth_error *error) {
    bool filtered = params->top_k > 0 || params->min_p > 0 ||
                    (params->top_p > 0 && params->top_p < 1) || params->allowed_token_count > 0 ||
                    params->bad_word_count > 0 || params->structured_outputs;
    if (params->sampling_mask && params->temperature > 0 && !filtered)
        return fail(error, BERTH_INVALID,
                    "a sampling_mask needs min_p, top_k or top_p, or a constraint");
    if (params->stop_string_count > 0 && !has_text)
        return fail(error, BERTH_INVALID, "stop_strings need a tokenizer, and there is none");
    return BERTH_OK;
}

/* Also works out BERTH_REST_OF_CONTEXT. */
static berth_status check_lengths(const engine_config *config, const int32_t *prompt, size_t count,
                                  berth_sampling *params, berth_error *error) {
    size_t longest = config->options.max_model_len;
    const char *cause =
        longest == config->options.max_total_tokens ? ", all that the KV cache holds" : "";
    if (count == 0 || !prompt)
        return fail(error, BERTH_INVALID, "the prompt is empty");
    if (params->max_tokens == BERTH_REST_OF_CONTEXT)
        params->max_tokens = count < longest ? longest - count : 1;
    if (size_add(count, params->max_tokens) > longest)
        return fail(
            error, BERTH_INVALID,
            "a prompt of %zu tokens and max_tokens of %zu don't fit in the max_model_len of "
            "%zu%s",
            count, params->max_tokens, longest, cause);
    if (params->min_tokens > params->max_tokens)
        return fail(error, BERTH_INVALID, "min_tokens (%zu) exceeds max_tokens (%zu)",
                    params->min_tokens, params->max_tokens);
    return check_tokens("prompt", prompt, count, SIZE_MAX, config->model.vocabulary, error);
}

berth_status sampling_params_read(berth_sampling *params, const berth_sampling *theirs,
                                  const engine_config *config, bool has_text, const int32_t *prompt,
                                  size_t count, berth_error *error) {
    TRY(sized_read(params, sizeof *params, theirs, "berth_sampling", error));
    TRY(sampling_check_fields(params, config->model.vocabulary, error));
    TRY(check_combination(params, has_text, error));
    TRY(check_lengths(config, prompt, count, params, error));
    params->ignore_eos &= !params->structured_outputs; /* nothing can follow a finished grammar */
    params->n = size_max(params->n, 1);
    params->seed = params->has_seed ? params->seed : fresh_seed();
    return BERTH_OK;
}
