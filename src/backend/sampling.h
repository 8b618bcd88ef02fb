/* What a back end's sampler is asked, and what it gives. Sampling runs where the logits are, so
 * that only tokens and their logprobs leave the device. cpu/sampler.c defines the results. */
#ifndef BERTH_BACKEND_SAMPLING_H
#define BERTH_BACKEND_SAMPLING_H

#include "base/sizes.h"
#include "berth.h"

typedef struct sampling_result {
    int32_t token;
    float logprob;
    uint32_t rank; /* 1 for the likeliest token, by the logprobs that are reported */
    uint32_t mask_count;
    bool valid; /* false if a logit is NaN, or every token is ruled out; the rest then means nothing
                 */
} sampling_result;

/* One row of logits: sample a token from it or, for prompt logprobs, score a given token. */
typedef struct sampling_job {
    berth_sampling params; /* only logit_bias, stop_tokens and logprob_tokens are followed */
    const float *logits;
    const uint32_t *allowed; /* the tokens that may be sampled (base/token_bits.h); NULL for all */
    const int32_t *history; /* the prompt and the output so far, if has_penalties; otherwise NULL */
    size_t prompt_length, length;
    size_t sample_index; /* among its request's n; with the seed and `length`, it keys the RNG */
    int32_t given;       /* the token to score, or -1 to sample one */
    sampling_result *result;
    berth_token_value *top; /* room for params.top_logprobs */
    int32_t *mask;          /* room for mask_capacity, or NULL */
    int32_t *next_input;    /* where in the next batch the sampled token also goes, or NULL */
} sampling_job;

/* A sampling mask lists the tokens that could still be drawn. It has at most so many. */
static inline size_t mask_capacity(const berth_sampling *params, size_t vocabulary) {
    return !params->sampling_mask ? 0
           : params->top_k > 0    ? size_min(params->top_k, vocabulary)
                                  : vocabulary;
}

static inline float repetition_penalty_of(const berth_sampling *params) {
    return params->repetition_penalty > 0 ? (float)params->repetition_penalty : 1;
}

static inline bool has_penalties(const berth_sampling *params) {
    return repetition_penalty_of(params) != 1 || params->presence_penalty != 0 ||
           params->frequency_penalty != 0;
}

#endif
