/* From one row of logits to a token and its logprobs. Pure: the result is a function of the
 * arguments, and ties go to the lower id. */
#ifndef BERTH_ENGINE_SAMPLER_H
#define BERTH_ENGINE_SAMPLER_H

#include "schedule/scheduler.h"

typedef struct logits_row {
    const float *values;
    size_t count;
    void *workspace;
} logits_row;

size_t sampler_workspace_bytes(size_t vocabulary);

/* Both fail if the logits give no distribution: one is NaN, or no token is left to choose. */

/* The raw logprob of `token`, and the `top_count` likeliest tokens. */
bool score_token(logits_row row, int32_t token, float *logprob, berth_token_value *top,
                 size_t top_count);

/* Chooses the token that follows `history`. `rules` has its seed, and lists every token that stops
 * a sample among its stop tokens. */
bool sample_token(logits_row row, const berth_sampling *rules, const sequence *history,
                  size_t sample_index, int32_t *token, float *logprob, berth_token_value *top);

#endif
