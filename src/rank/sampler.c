#include "rank/sampler.h"

#include <string.h>

#include "base/arithmetic.h"
#include "base/random.h"
#include "base/sizes.h"

/* The workspace: a ranking of tokens, the logits as they are changed, and counts of tokens. */
size_t sampler_workspace_bytes(size_t vocabulary) {
    return vocabulary * (sizeof(uint64_t) + sizeof(float) + sizeof(uint32_t));
}

typedef struct distribution {
    float peak;
    double total; /* of e^(logit - peak) */
} distribution;

static float highest(const float *values, size_t count) {
    float lanes[SUM_LANES], peak = -INFINITY;
    for (size_t lane = 0; lane < SUM_LANES; lane++)
        lanes[lane] = peak;
    for (size_t at = 0; at < count; at += SUM_LANES)
        for (size_t lane = 0; lane < size_min(SUM_LANES, count - at); lane++)
            lanes[lane] = values[at + lane] > lanes[lane] ? values[at + lane] : lanes[lane];
    for (size_t lane = 0; lane < SUM_LANES; lane++)
        peak = lanes[lane] > peak ? lanes[lane] : peak;
    return peak;
}

/* Sums are taken a stretch at a time, so that a draw can skip whole stretches. */
enum { STRETCH = 256 };

static float stretch_total(const float *values, size_t count, float peak) {
    float weights[STRETCH] = {0}, lanes[SUM_LANES] = {0};
    for (size_t i = 0; i < size_min(count, STRETCH); i++)
        weights[i] = exponential(values[i] - peak);
    for (size_t at = 0; at < STRETCH; at += SUM_LANES)
        for (size_t lane = 0; lane < SUM_LANES; lane++)
            lanes[lane] += weights[at + lane];
    return lanes_total(lanes);
}

/* The total is NaN if there is no distribution. */
static distribution measure(logits_row row) {
    distribution whole = {.peak = highest(row.values, row.count)};
    for (size_t at = 0; at < row.count; at += STRETCH)
        whole.total += stretch_total(row.values + at, row.count - at, whole.peak);
    return whole;
}

/* The peak comes off in float, as it does before a temperature, so that at 1 the modes agree. */
static float logprob_of(float logit, distribution whole) {
    return (float)((double)(logit - whole.peak) - log(whole.total));
}

/* A rank is greater for a greater logit, and then for a lower id. */
static uint64_t rank_of(float logit, size_t token) {
    uint32_t bits = float_bits(logit + 0.0F); /* -0 ties with 0 */
    return (uint64_t)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | (uint32_t)~token;
}

static uint32_t ranked_token(uint64_t rank) {
    return ~(uint32_t)rank;
}

/* Puts `rank` at or below `at`, in a heap whose least rank is first. */
static void sink(uint64_t *heap, size_t count, size_t at, uint64_t rank) {
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= rank)
            break;
        heap[at] = heap[child];
    }
    heap[at] = rank;
}

/* Ranks the best `most` tokens among those above `floor`, best first, into the workspace. */
static size_t rank_tokens(logits_row row, size_t most, float floor) {
    uint64_t *heap = row.workspace;
    size_t count = 0, token = 0;
    for (; token < row.count && count < most; token++)
        if (row.values[token] > floor)
            heap[count++] = rank_of(row.values[token], token);
    for (size_t at = count / 2; at-- > 0;)
        sink(heap, count, at, heap[at]);
    for (; count > 0 && token < row.count; token++)
        if (row.values[token] > row.values[ranked_token(heap[0])])
            sink(heap, count, 0, rank_of(row.values[token], token));
    for (size_t left = count; left > 1;) {
        uint64_t least = heap[0];
        left--;
        sink(heap, left, 0, heap[left]);
        heap[left] = least;
    }
    return count;
}

static void list_top(logits_row row, distribution whole, verdict *result) {
    const uint64_t *ranks = row.workspace;
    size_t ranked = rank_tokens(row, result->top_count, -INFINITY);
    for (size_t i = 0; i < ranked; i++) {
        uint32_t token = ranked_token(ranks[i]);
        result->top[i] = (berth_token_value){(int32_t)token, logprob_of(row.values[token], whole)};
    }
    for (size_t i = ranked; i < result->top_count; i++)
        result->top[i] = (berth_token_value){-1, -INFINITY};
}

bool score_token(logits_row row, verdict *result) {
    distribution whole = measure(row);
    result->logprob = logprob_of(row.values[result->token], whole);
    list_top(row, whole, result);
    return !isnan(whole.total);
}

uint32_t token_rank(logits_row row, int32_t token) {
    uint32_t rank = 1;
    for (size_t i = 0; i < (size_t)token; i++)
        rank += row.values[i] >= row.values[token];
    for (size_t i = (size_t)token; i < row.count; i++)
        rank += row.values[i] > row.values[token];
    return rank;
}

static float repetition_of(const berth_sampling *rules) {
    return rules->repetition_penalty > 0 ? (float)rules->repetition_penalty : 1;
}

bool has_penalties(const berth_sampling *rules) {
    return repetition_of(rules) != 1 || rules->presence_penalty != 0 ||
           rules->frequency_penalty != 0;
}

static void penalise(float *logits, uint32_t *counts, const berth_sampling *rules,
                     const token_history *history) {
    float repetition = repetition_of(rules);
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
                (float)(rules->frequency_penalty * (counts[token] - 1) + rules->presence_penalty);
        counts[token] = 0;
    }
}

static void adjust(float *logits, size_t count, const berth_sampling *rules,
                   const token_history *history) {
    for (size_t i = 0; i < rules->logit_bias_count; i++)
        logits[rules->logit_bias[i].token] += rules->logit_bias[i].value;
    if (history->length - history->prompt_length < rules->min_tokens)
        for (size_t i = 0; i < rules->stop_token_count; i++)
            logits[rules->stop_tokens[i]] = -INFINITY;
    if (has_penalties(rules))
        penalise(logits, (uint32_t *)(logits + count), rules, history);
    if (rules->temperature > 0) {
        /* With the peak at 0, no temperature is small enough to overflow upward. */
        float peak = highest(logits, count), temperature = (float)fmax(rules->temperature, 1e-30);
        for (size_t i = 0; i < count; i++)
            logits[i] = (logits[i] - peak) / temperature;
    }
}

static void drop_below(float *logits, size_t count, float floor) {
    for (size_t i = 0; i < count; i++)
        logits[i] = logits[i] < floor ? -INFINITY : logits[i];
}

/* Applies top-k and top-p to logits whose peak is 0. */
static void keep_likeliest(float *logits, logits_row row, size_t top_k, double top_p) {
    const uint64_t *ranks = row.workspace;
    size_t kept;
    double total = 0;
    if (top_k < row.count) {
        kept = rank_tokens(row, top_k, -INFINITY);
        for (size_t i = 0; i < kept; i++)
            total += exponential(logits[ranked_token(ranks[i])]);
    } else {
        /* Tokens below this floor can't add up to what top-p leaves out, so need no sorting. */
        total = measure(row).total;
        kept = rank_tokens(row, row.count, (float)log((1 - top_p) * total / (double)row.count) - 1);
    }
    double sum = 0;
    for (size_t i = 0; top_p < 1 && i < kept; i++) {
        sum += exponential(logits[ranked_token(ranks[i])]);
        if (sum >= top_p * total)
            kept = i + 1;
    }
    size_t last = ranked_token(ranks[kept - 1]);
    drop_below(logits, row.count, logits[last]);
    for (size_t token = last + 1; token < row.count; token++)
        logits[token] = logits[token] == logits[last] ? -INFINITY : logits[token];
}

/* Rounding can leave the target past the sum; the last token that is possible takes that share. */
static int32_t draw(logits_row row, distribution whole, double fraction) {
    double target = fraction * whole.total, before = 0, sum = 0;
    size_t start = 0, token = 0;
    for (size_t at = 0; at < row.count && sum <= target; at += STRETCH) {
        float total = stretch_total(row.values + at, row.count - at, whole.peak);
        if (total > 0) {
            start = at;
            before = sum;
        }
        sum += total;
    }
    for (size_t at = start; at < size_min(start + STRETCH, row.count) && before <= target; at++) {
        float weight = exponential(row.values[at] - whole.peak);
        token = weight > 0 ? at : token;
        before += weight;
    }
    return (int32_t)token;
}

/* Says whether any filter is on. */
static bool filter(float *logits, logits_row row, const berth_sampling *rules) {
    size_t top_k = rules->top_k > 0 ? rules->top_k : row.count;
    double top_p = rules->top_p > 0 ? rules->top_p : 1;
    if (rules->min_p > 0)
        drop_below(logits, row.count, (float)log(rules->min_p));
    if (top_k < row.count || top_p < 1)
        keep_likeliest(logits, row, top_k, top_p);
    return rules->min_p > 0 || top_k < row.count || top_p < 1;
}

bool sample_token(logits_row row, const berth_sampling *rules, const token_history *history,
                  size_t sample_index, verdict *result) {
    float *logits = (float *)((uint64_t *)row.workspace + row.count);
    logits_row changed = {logits, row.count, row.workspace};
    memcpy(logits, row.values, row.count * sizeof *logits);
    adjust(logits, row.count, rules, history);
    distribution tempered = measure(changed), processed = tempered;
    if (isnan(tempered.total))
        return false;
    if (rules->logprobs_mode == BERTH_LOGPROBS_TEMPERATURE)
        list_top(changed, tempered, result);

    if (rules->temperature > 0) {
        if (filter(logits, changed, rules))
            processed = measure(changed);
        uint64_t bits =
            random_at(random_at(random_mix(rules->seed), sample_index), history->length);
        result->token = draw(changed, processed, random_fraction(bits));
        for (size_t token = 0; result->mask && token < row.count; token++)
            if (logits[token] > -INFINITY)
                result->mask[result->mask_count++] = (int32_t)token;
    } else {
        for (result->token = 0; logits[result->token] != tempered.peak;)
            result->token++;
        if (result->mask)
            result->mask[result->mask_count++] = result->token;
    }

    if (rules->logprobs_mode == BERTH_LOGPROBS_RAW)
        return score_token(row, result);
    if (rules->logprobs_mode == BERTH_LOGPROBS_PROCESSED)
        list_top(changed, processed, result);
    /* Filters leave the logits that they keep as they were. */
    result->logprob =
        logprob_of(logits[result->token],
                   rules->logprobs_mode == BERTH_LOGPROBS_PROCESSED ? processed : tempered);
    return true;
}
