/* The sampler: the mask of allowed tokens, logit bias, penalties, temperature, min-p, top-k and
 * top-p, in that order, and then a token with its logprobs. It is pure: the random number is a hash
 * of the seed, the sample's index and the position, and ties go to the lower id. */
#ifndef BERTH_BACKEND_CPU_SAMPLER_H
#define BERTH_BACKEND_CPU_SAMPLER_H

#include "backend/sampling.h"
#include "base/pool.h"

typedef struct logit_vector {
    const float *values;
    size_t count;
    void *workspace;
    const uint32_t *allowed; /* as in a sampling_job */
} logit_vector;

size_t sampler_workspace_bytes(size_t vocabulary);

/* Runs the jobs side by side. Each thread's workspace must have sampler_workspace_bytes. */
void sampler_run(pool *threads, const sampling_job *jobs, size_t count, size_t vocabulary);

/* ---- One row at a time ---- */

typedef struct sampler_output {
    int32_t token;
    float logprob;
    uint32_t rank;
    berth_token_value *top; /* where to list the likeliest tokens */
    size_t top_count;
    int32_t *mask; /* where to list the tokens that the filters left, or NULL */
    size_t mask_count;
    const int32_t *listed; /* if there are any, `top` gets these instead of the likeliest */
    size_t listed_count;
} sampler_output;

/* A sample's prompt and output so far. The tokens are read only if there are penalties. */
typedef struct token_history {
    const int32_t *tokens;
    size_t prompt_length, length;
} token_history;

/* Both fail if the logits give no distribution: one is NaN, or no token is left to choose. */

/* Fills in the raw logprobs for a token that is given. */
bool score_token(logit_vector row, sampler_output *result);

/* Chooses the token that follows `history`. `params` has its seed, and lists every token that stops
 * a sample among its stop tokens. */
bool sample_token(logit_vector row, const berth_sampling *params, const token_history *history,
                  size_t sample_index, sampler_output *result);

#endif
