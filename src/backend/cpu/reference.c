/* The kernels, one output at a time. They fix the order of every sum, and they are what runs on a
 * processor that has no tuned set. */
#include "backend/cpu/codes.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/softmax.h"

static float dot(const matrix *weights, size_t row, const float *input) {
    float sum = 0;
    for (size_t column = 0; column < weights->columns; column += BLOCK) {
        float values[BLOCK];
        read_block(weights, row, column / BLOCK, values);
        for (size_t i = 0; i < size_min(BLOCK, weights->columns - column); i++)
            sum = fmaf(values[i], input[column + i], sum);
    }
    return weights->bias ? sum + weights->bias[row] : sum;
}

static void multiply(const product_part *part, void *workspace) {
    const product *job = part->job;
    size_t columns = job->weights.columns;
    size_t end = size_min((part->first_band + part->bands) * BAND, job->weights.rows);
    for (size_t token = part->first_token; token < part->first_token + part->tokens; token++) {
        const float *input = row_of(job->input, job->input_rows, token);
        float *output = row_of(job->output, job->output_rows, token);
        if (job->norm.weight) {
            float *normed = workspace;
            float scale = inverse_rms(input, columns, job->norm.epsilon);
            for (size_t i = 0; i < columns; i++)
                normed[i] = job->norm.weight[i] * (input[i] * scale);
            input = normed;
        }
        for (size_t row = part->first_band * BAND; row < end; row++) {
            float sum = dot(&job->weights, row, input);
            if (job->finish == FINISH_GATE)
                output[row] = silu(sum) * dot(&job->up, row, input);
            else if (job->finish == FINISH_ADD)
                output[row] += sum * job->scale;
            else
                output[row] = sum * job->scale;
        }
    }
}

/* Attends to positions [first, end), which lie in one block. */
static softmax attend_block(const attention_part *part, const float *query, size_t first,
                            size_t end, float *sums) {
    const kv_layer *cache = &part->job->cache;
    float scores[ATTENTION_BLOCK];
    softmax block = EMPTY_SOFTMAX;
    for (size_t at = first; at < end; at++) {
        const char *keys = cached_keys(cache, part->pages[at / PAGE_TOKENS], part->kv_head);
        float sum = 0;
        for (size_t i = 0; i < cache->head_size; i++) {
            size_t index = key_index(cache->dtype, at % PAGE_TOKENS, i);
            sum = fmaf(float_load(keys, cache->dtype, index), query[i], sum);
        }
        scores[at - first] = sum * part->job->scale;
        block.peak = fmaxf(block.peak, scores[at - first]);
    }
    float totals[SUM_LANES] = {0};
    memset(sums, 0, cache->head_size * sizeof *sums);
    for (size_t at = first; at < end; at++) {
        const char *values = cached_values(cache, part->pages[at / PAGE_TOKENS], part->kv_head);
        float weight = exponential(scores[at - first] - block.peak);
        totals[at % SUM_LANES] += weight;
        for (size_t i = 0; i < cache->head_size; i++) {
            size_t index = value_index(cache->dtype, at % PAGE_TOKENS, i);
            sums[i] = fmaf(float_load(values, cache->dtype, index), weight, sums[i]);
        }
    }
    block.total = lanes_total(totals);
    return block;
}

static void attend(const attention_part *part, void *workspace) {
    size_t head_size = part->job->cache.head_size;
    float *block_sums = workspace;
    for (size_t index = 0; index < part->queries; index++) {
        query_place place = place_query(part, index);
        softmax all = EMPTY_SOFTMAX;
        memset(place.output, 0, head_size * sizeof(float));
        for (size_t first = place.first, end; first <= place.last; first = end) {
            end = size_min(round_up(first + 1, ATTENTION_BLOCK), place.last + 1);
            softmax block = attend_block(part, place.query, first, end, block_sums);
            softmax_fold(&all, place.output, block, block_sums, head_size);
        }
        for (size_t i = 0; i < head_size; i++)
            place.output[i] /= all.total;
    }
}

const kernel_set reference_kernels = {"reference", multiply, attend};
