/* The kernels, one output at a time. They fix the order of every sum, and they are what runs on a
 * processor that has no tuned set. */
#include "backend/cpu/codes.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/rounding.h"
#include "backend/cpu/softmax.h"

/* NaN is larger than anything. */
static float larger_size(float size, float value) {
    return float_bits(fabsf(value)) > float_bits(size) ? fabsf(value) : size;
}

static float reach_of(input_rule rule, const float *x) {
    float reach = LEAST_REACH, sizes[BLOCK / 2];
    for (size_t i = 0; i < rule.group; i += 2) {
        reach = larger_size(larger_size(reach, x[i]), x[i + 1]);
        reach = larger_size(reach, (x[i] + x[i + 1]) * rule.pair);
        sizes[i / 2] = fabsf(x[i]) + fabsf(x[i + 1]);
    }
    for (size_t i = 0; rule.eight > 0 && i < 2; i++)
        reach = larger_size(reach, ((sizes[i] + sizes[i + 4]) + (sizes[i + 2] + sizes[i + 6])) *
                                       rule.eight);
    return reach;
}

/* One block of a token's input, and what integer weights see of it. */
typedef struct token_block {
    float values[BLOCK];
    int8_t codes[BLOCK];
    float scales[2], total;
} token_block;

/* A value that isn't finite makes its group's scale so, and with it every output. */
static void quantize_inputs(token_block *x, weight_codes codes) {
    input_rule rule = input_rule_for(codes);
    size_t group = rule.group;
    for (size_t first = 0; first < BLOCK; first += group) {
        float reach = reach_of(rule, x->values + first), inverse = rule.steps / reach;
        int32_t total = 0;
        for (size_t i = first; i < first + group; i++)
            total += x->codes[i] = (int8_t)float_bits(x->values[i] * inverse + ROUNDER);
        float scale = x->scales[first / group] = reach * (1 / rule.steps);
        x->total = first == 0 ? (float)total * scale : x->total + (float)total * scale;
    }
}

static float add_integers(float sum, weight_format format, block_place place, size_t output,
                          const token_block *x) {
    coded_line weights;
    read_codes(&weights, format, place, output);
    size_t group = input_rule_for(format.codes).group;
    int middle = middle_code(format.codes);
    float all = 0;
    for (size_t first = 0; first < BLOCK; first += group) {
        int32_t exact = 0;
        for (size_t i = first; i < first + group; i++)
            exact += (weights.codes[i] - middle) * x->codes[i];
        all = fmaf((float)exact, x->scales[first / group], all);
    }
    if (format.has_zeros)
        all = fmaf((float)(middle - weights.zero), x->total, all);
    return fmaf(all, weights.scale, sum);
}

static float add_floats(float sum, weight_format format, block_place place, size_t output,
                        const token_block *x) {
    float weights[BLOCK];
    read_weights(weights, format, place, output);
    for (size_t i = 0; i < BLOCK; i++)
        sum = fmaf(weights[i], x->values[i], sum);
    return sum;
}

/* The outputs from `first` up to `end`, for one token. */
static void dot_rows(const matrix *weights, size_t first, size_t end, const float *input,
                     float *sums) {
    bool integers = codes_are_integers(weights->format.codes);
    memset(sums, 0, (end - first) * sizeof *sums);
    for (size_t column = 0; column < weights->columns; column += BLOCK) {
        token_block x = {0};
        memcpy(x.values, input + column,
               size_min(BLOCK, weights->columns - column) * sizeof *input);
        if (integers)
            quantize_inputs(&x, weights->format.codes);
        for (size_t row = first; row < end; row++) {
            block_place place = find_block(weights, row, column / BLOCK);
            sums[row - first] = (integers ? add_integers : add_floats)(
                sums[row - first], weights->format, place, row % PANEL, &x);
        }
    }
    for (size_t row = first; weights->bias && row < end; row++)
        sums[row - first] += weights->bias[row];
}

static void multiply_band(const product *job, size_t band, const float *input, float *output) {
    size_t first = band * BAND, end = size_min(first + BAND, job->weights.rows);
    float sums[BAND], up[BAND];
    dot_rows(&job->weights, first, end, input, sums);
    if (job->finish == FINISH_GATE)
        dot_rows(&job->up, first, end, input, up);
    for (size_t i = 0; i < end - first; i++) {
        if (job->finish == FINISH_GATE)
            output[first + i] = silu(sums[i]) * up[i];
        else if (job->finish == FINISH_ADD)
            output[first + i] += sums[i] * job->scale;
        else
            output[first + i] = sums[i] * job->scale;
    }
}

static void multiply(const product_part *part, void *workspace) {
    const product *job = part->job;
    size_t columns = job->weights.columns;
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
        for (size_t band = part->first_band; band < part->first_band + part->bands; band++)
            multiply_band(job, band, input, output);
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
        finish_query(part, index, place.output, all);
    }
}

const kernel_set reference_kernels = {"reference", multiply, attend, pack_rows};
