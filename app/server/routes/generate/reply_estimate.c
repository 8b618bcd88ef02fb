#include "app/server/routes/generate/reply_estimate.h"

#include "app/server/routes/generate/reply_limit.h"
#include "base/error.h"

/* The shortest that each kind of entry can be written. */
enum {
    ID_BYTES = sizeof "0," - 1,
    PAIR_BYTES = sizeof "\"\":0.0," - 1,
    TRIPLE_BYTES = sizeof "[0.0,0,\"\"]," - 1,
    OBJECT_BYTES = sizeof "{\"token\":\"\",\"logprob\":0.0,\"bytes\":[]}," - 1,
    RANKED_BYTES = sizeof "\"0\":{\"logprob\":0.0,\"rank\":1,\"decoded_token\":\"\"}," - 1
};

static size_t beyond(size_t count, size_t start) {
    return count - size_min(count, start);
}

/* The tokens that every sample is sure to reach. */
static size_t least_output_tokens(const generate_params *params, size_t count) {
    berth_sampling rules = params_sampling(params, count);
    bool may_stop = !rules.ignore_eos || rules.stop_token_count > 0 || rules.stop_string_count > 0;
    size_t longest = size_min(rules.max_tokens, beyond(params->served->info.max_model_len, count));
    return may_stop ? size_min(rules.min_tokens, longest) : longest;
}

static size_t list_bytes(const generate_params *params, size_t positions, size_t top,
                         size_t entry_bytes) {
    if (top == NOT_ASKED)
        return 0;
    size_t entries = size_max(size_min(top, params->served->info.vocabulary), 1);
    return size_multiply(positions, entries * entry_bytes);
}

static size_t output_logprob_bytes(const generate_params *params, size_t output) {
    const berth_sampling *rules = &params->sampling;
    size_t top =
        params->output.listed_tokens ? params->output.listed_tokens : params->output.logprobs;
    /* Only raw top logprobs always have their full length: top-p or a bias can leave a single
     * token. */
    bool full = rules->logprobs_mode == BERTH_LOGPROBS_RAW ||
                (rules->logprobs_mode == BERTH_LOGPROBS_TEMPERATURE && rules->temperature > 0 &&
                 rules->logit_bias_count == 0);
    return list_bytes(params, output, full || top == NOT_ASKED ? top : 0,
                      params->endpoint == COMPLETIONS ? PAIR_BYTES
                      : params->endpoint == SGLANG    ? TRIPLE_BYTES
                                                      : OBJECT_BYTES);
}

static size_t routing_bytes(const generate_params *params, size_t tokens) {
    const berth_info *model = &params->served->info;
    if (!params->sampling.routed_experts || params->sampling.max_tokens == 0)
        return 0;
    size_t rows = beyond(tokens, params->output.routing_start + 1);
    size_t width = params->output.routing == ROUTING_RAW ? sizeof(int32_t) : 1;
    return size_multiply(rows, model->layers * model->experts_per_token * width) / 3 * 4;
}

berth_status reply_estimate(size_t *total, const generate_params *params, const job_prompt *prompt,
                            berth_error *error) {
    const output_options *wanted = &params->output;
    size_t count = prompt->count, samples = params->sampling.n;
    /* The engine refuses it, with the better reason. */
    if (count > params->served->info.max_model_len)
        return BERTH_OK;
    size_t output = least_output_tokens(params, count), scored = beyond(count, 1);
    size_t prompt_copies = params->endpoint == COMPLETIONS ? samples : 1;
    const struct {
        size_t bytes, copies;
        const char *fields;
    } parts[] = {
        {list_bytes(params, beyond(scored, wanted->unscored_rows), wanted->prompt_logprobs,
                    RANKED_BYTES),
         prompt_copies, "prompt_logprobs"},
        {list_bytes(params, beyond(scored, wanted->prompt_start), wanted->logprobs, TRIPLE_BYTES),
         samples, "top_logprobs_num or the positions after logprob_start_len"},
        {prompt->length + list_bytes(params, scored, wanted->logprobs, PAIR_BYTES),
         wanted->echo ? samples : 0, "logprobs or the length of what echo repeats"},
        {output_logprob_bytes(params, output), samples,
         "the number of top logprobs or of output tokens"},
        {routing_bytes(params, count + output), samples, "the positions that get routed experts"},
        {count * ID_BYTES, wanted->prompt_token_ids ? prompt_copies : 0,
         "the length of what return_token_ids repeats"},
    };
    size_t largest = 0, limit = reply_limit(params->served);
    const char *culprit = parts[0].fields;
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        size_t bytes = size_multiply(parts[i].bytes, parts[i].copies);
        *total = size_add(*total, bytes);
        if (bytes > largest) {
            largest = bytes;
            culprit = parts[i].fields;
        }
    }
    if (*total <= limit)
        return BERTH_OK;
    return fail(error, BERTH_INVALID,
                "the reply would take at least %zu bytes, past its limit of %zu (%d times "
                "--max-body-bytes); lower %s, or ask for fewer prompts or a lower n at a time",
                *total, limit, REPLY_BODIES, culprit);
}
