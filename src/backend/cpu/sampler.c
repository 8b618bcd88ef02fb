#include "backend/cpu/sampler.h"

#include <math.h>
#include <string.h>

#include "backend/cpu/distribution.h"
#include "base/random.h"
#include "base/sizes.h"

/* Sort keys, the logits as they are changed, counts of tokens, and the summaries of the raw and the
 * changed logits. */
typedef struct sampler_workspace {
    uint64_t *keys;
    float *logits;
    uint32_t *counts;
    vocab_block *raw, *changed;
} sampler_workspace;

size_t sampler_workspace_bytes(size_t vocabulary) {
    return vocabulary * (sizeof(uint64_t) + sizeof(float) + sizeof(uint32_t)) +
           2 * divide_up(vocabulary, VOCAB_BLOCK) * sizeof(vocab_block);
}

static sampler_workspace workspace_of(logit_vector row) {
    sampler_workspace at = {.keys = row.workspace};
    at.logits = (float *)(at.keys + row.count);
    at.counts = (uint32_t *)(at.logits + row.count);
    at.raw = (vocab_block *)(at.counts + row.count);
    at.changed = at.raw + divide_up(row.count, VOCAB_BLOCK);
    return at;
}

static void list_top(distribution *self, uint64_t *keys, sampler_output *result) {
    size_t listed = result->listed_count;
    size_t ranked = listed > 0 ? listed : top_tokens(self, result->top_count, keys);
    for (size_t i = 0; i < ranked; i++) {
        uint32_t token = listed > 0 ? (uint32_t)result->listed[i] : token_in_key(keys[i]);
        result->top[i] = (berth_token_value){(int32_t)token, logprob_of(self, token)};
    }
    for (size_t i = ranked; i < result->top_count; i++)
        result->top[i] = (berth_token_value){-1, -INFINITY};
}

bool score_token(logit_vector row, sampler_output *result) {
    sampler_workspace space = workspace_of(row);
    distribution raw = scan_logits(row.values, row.count, space.raw);
    if (!isfinite(raw.peak))
        return false;
    result->logprob = logprob_of(&raw, (size_t)result->token);
    result->rank = rank_of(&raw, (size_t)result->token);
    list_top(&raw, space.keys, result);
    return true;
}

static void penalise(float *logits, uint32_t *counts, const berth_sampling *params,
                     const token_history *history) {
    float repetition = repetition_penalty_of(params);
    /* One more than a token's count in the output, until it has been dealt with. */
    for (size_t at = 0; at < history->length; at++)
        counts[history->tokens[at]] = 1;
    for (size_t at = history->prompt_length; at < history->length; at++)
        counts[history->tokens[at]]++;
    for (size_t at = 0; at < history->length; at++) {
        int32_t token = history->tokens[at];
        if (counts[token] > 0)
            logits[token] =
                logits[token] > 0 ? logits[token] / repetition : logits[token] * repetition;
        if (counts[token] > 1)
            logits[token] -=
                (float)(params->frequency_penalty * (counts[token] - 1) + params->presence_penalty);
        counts[token] = 0;
    }
}

static bool bans_stop_tokens(const berth_sampling *params, const token_history *history) {
    return history->length - history->prompt_length < params->min_tokens;
}

static bool has_filters(const berth_sampling *params, size_t count) {
    return params->temperature > 0 &&
           (params->min_p > 0 || (params->top_k > 0 && params->top_k < count) ||
            (params->top_p > 0 && params->top_p < 1));
}

/* Greedy decoding and plain sampling at temperature 1 use the logits where they are. */
static bool changes_logits(const berth_sampling *params, const token_history *history,
                           size_t count) {
    return params->logit_bias_count > 0 || bans_stop_tokens(params, history) ||
           has_penalties(params) || (params->temperature != 0 && params->temperature != 1) ||
           has_filters(params, count);
}

/* Most words of a grammar's mask are all ones or all zeros. */
static void copy_allowed(float *logits, logit_vector row) {
    for (size_t first = 0; first < row.count; first += 32) {
        size_t count = size_min(32, row.count - first);
        uint32_t word = row.allowed[first / 32];
        if (word == UINT32_MAX) {
            memcpy(logits + first, row.values + first, count * sizeof *logits);
            continue;
        }
        for (size_t i = 0; i < count; i++)
            logits[first + i] = -INFINITY;
        for (size_t i; word && (i = (size_t)__builtin_ctz(word)) < count; word &= word - 1)
            logits[first + i] = row.values[first + i];
    }
}

static distribution adjust(logit_vector row, sampler_workspace space, const berth_sampling *params,
                           const token_history *history) {
    float *logits = space.logits;
    if (row.allowed)
        copy_allowed(logits, row);
    else
        memcpy(logits, row.values, row.count * sizeof *logits);
    for (size_t i = 0; i < params->logit_bias_count; i++)
        logits[params->logit_bias[i].token] += params->logit_bias[i].value;
    if (bans_stop_tokens(params, history))
        for (size_t i = 0; i < params->stop_token_count; i++)
            logits[params->stop_tokens[i]] = -INFINITY;
    if (has_penalties(params))
        penalise(logits, space.counts, params, history);
    distribution changed = scan_logits(logits, row.count, space.changed);
    if (params->temperature > 0 && isfinite(changed.peak))
        temper(&changed, logits, (float)fmax(params->temperature, 1e-30));
    return changed;
}

static void filter(distribution *self, sampler_workspace space, const berth_sampling *params) {
    bool has_top_k = params->top_k > 0 && params->top_k < self->count;
    double top_p = params->top_p > 0 ? params->top_p : 1;
    if (params->min_p > 0)
        drop_below(self, space.logits, (float)log(params->min_p), self->count);
    if (!has_top_k && top_p == 1)
        return;
    uint32_t last = has_top_k ? last_of_top_k(self, space.keys, params->top_k, top_p)
                              : last_of_top_p(self, space.keys, top_p);
    drop_below(self, space.logits, space.logits[last], last + 1);
}

bool sample_token(logit_vector row, const berth_sampling *params, const token_history *history,
                  size_t sample_index, sampler_output *result) {
    sampler_workspace space = workspace_of(row);
    bool changes = row.allowed || changes_logits(params, history, row.count);
    distribution from = changes ? adjust(row, space, params, history)
                                : scan_logits(row.values, row.count, space.raw);
    if (!isfinite(from.peak))
        return false;
    distribution tempered = from;
    if (params->logprobs_mode == BERTH_LOGPROBS_TEMPERATURE) {
        total_of(&from);
        list_top(&from, space.keys, result);
        tempered = from;
    }
    if (has_filters(params, row.count))
        filter(&from, space, params);

    if (params->temperature > 0) {
        uint64_t bits =
            random_at(random_at(random_mix(params->seed), sample_index), history->length);
        result->token = draw_token(&from, random_fraction(bits));
        if (result->mask)
            result->mask_count = list_possible(&from, result->mask);
    } else {
        top_tokens(&from, 1, space.keys);
        result->token = (int32_t)token_in_key(space.keys[0]);
        if (result->mask)
            result->mask[result->mask_count++] = result->token;
    }

    if (params->logprobs_mode == BERTH_LOGPROBS_RAW && changes)
        return score_token(row, result);
    /* Filters leave the logits that they keep as they were, and drop only less likely tokens. */
    result->rank = rank_of(&from, (size_t)result->token);
    bool before_filters = params->logprobs_mode == BERTH_LOGPROBS_TEMPERATURE;
    result->logprob = logprob_of(before_filters ? &tempered : &from, (size_t)result->token);
    if (!before_filters)
        list_top(&from, space.keys, result);
    return true;
}

typedef struct job_list {
    const sampling_job *jobs;
    size_t vocabulary;
} job_list;

static void run_job(void *context, size_t index, void *workspace) {
    const job_list *list = context;
    const sampling_job *job = &list->jobs[index];
    logit_vector row = {job->logits, list->vocabulary, workspace, job->allowed};
    token_history history = {job->history, job->prompt_length, job->length};
    sampler_output result = {.token = job->given,
                             .top = job->top,
                             .top_count = job->params.top_logprobs,
                             .mask = job->mask,
                             .listed = job->params.logprob_tokens,
                             .listed_count = job->params.logprob_token_count};
    bool valid = job->given >= 0
                     ? score_token(row, &result)
                     : sample_token(row, &job->params, &history, job->sample_index, &result);
    *job->result = (sampling_result){.token = result.token,
                                     .logprob = result.logprob,
                                     .rank = result.rank,
                                     .mask_count = (uint32_t)result.mask_count,
                                     .valid = valid};
}

void sampler_run(pool *threads, const sampling_job *jobs, size_t count, size_t vocabulary) {
    pool_for(threads, count, run_job, &(job_list){jobs, vocabulary});
}
