/* The scalar reference kernels, for matmul, paged and latent attention, and recurrent layers. They
 * fix the order of every sum, which the SIMD kernels must match bit for bit, and they run on a
 * processor that has no tuned set. */
#include "backend/cpu/codes.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/rounding.h"
#include "backend/cpu/softmax.h"

/* The larger magnitude, where NaN is larger than anything. */
static float larger_size(float size, float value) {
    return float_bits(fabsf(value)) > float_bits(size) ? fabsf(value) : size;
}

static float range_of(input_rule rule, const float *x) {
    float range = LEAST_RANGE, sizes[BLOCK / 2] = {0};
    for (size_t i = 0; i < rule.group; i += 2) {
        range = larger_size(larger_size(range, x[i]), x[i + 1]);
        range = larger_size(range, (x[i] + x[i + 1]) * rule.pair);
        sizes[i / 2] = fabsf(x[i]) + fabsf(x[i + 1]);
    }
    for (size_t i = 0; rule.eight > 0 && i < 2; i++)
        range = larger_size(range, ((sizes[i] + sizes[i + 4]) + (sizes[i + 2] + sizes[i + 6])) *
                                       rule.eight);
    return range;
}

/* One block of a token's input, and its int8 form for integer weights. See input_rule. */
typedef struct token_block {
    float values[BLOCK];
    int8_t codes[BLOCK];
    int32_t multiples[BLOCK];
} token_block;

static token_block block_at(const float *input, size_t columns, size_t column) {
    token_block x = {0};
    memcpy(x.values, input + column, size_min(BLOCK, columns - column) * sizeof *input);
    return x;
}

static float widest_range(input_rule rule, const float *input, size_t columns) {
    float widest = 0;
    for (size_t column = 0; column < columns; column += rule.group) {
        token_block x = block_at(input, columns, column);
        widest = larger_size(widest, range_of(rule, x.values));
    }
    return widest;
}

static void quantize_inputs(token_block *x, input_rule rule, float widest) {
    float gain = TOP_MULTIPLE / widest;
    for (size_t first = 0; first < BLOCK; first += rule.group) {
        float multiple = group_multiple(range_of(rule, x->values + first), gain);
        float inverse = rule.steps * gain / multiple;
        for (size_t i = first; i < first + rule.group; i++) {
            x->codes[i] = (int8_t)float_bits(x->values[i] * inverse + ROUNDER);
            x->multiples[i] = (int32_t)multiple;
        }
    }
}

typedef float block_adder(float sum, weight_format format, block_place place, size_t output,
                          const token_block *x);

static float add_integers(float sum, weight_format format, block_place place, size_t output,
                          const token_block *x) {
    quantized_line weights;
    read_codes(&weights, format, place, output);
    int middle = middle_code(format.codes);
    int64_t products = 0, inputs = 0;
    for (size_t i = 0; i < BLOCK; i++) {
        int64_t input = (int64_t)x->codes[i] * x->multiples[i];
        products += (weights.codes[i] - middle) * input;
        inputs += input;
    }
    return fmaf(fmaf((float)(middle - weights.zero), (float)inputs, (float)products),
                weights.scales[0], sum);
}

/* It adds twice the products. MXFP4's least scale, which is subnormal, counts as 0. */
static float add_fp4(float sum, weight_format format, block_place place, size_t output,
                     const token_block *x) {
    quantized_line weights;
    read_codes(&weights, format, place, output);
    for (size_t first = 0; first < BLOCK; first += format.group) {
        int64_t products = 0;
        for (size_t i = first; i < first + format.group; i++)
            products += (int64_t)(2 * e2m1_widen(weights.codes[i])) * x->codes[i] * x->multiples[i];
        float scale = weights.scales[first / NVFP4_GROUP];
        sum = fmaf((float)products, fabsf(scale) < FLT_MIN ? 0 : scale, sum);
    }
    return sum;
}

static float fp4_sum(const matrix *weights, size_t row, float doubled) {
    if (weights->format.codes == CODES_MXFP4)
        return doubled / 2;
    const uint8_t *row_scales = find_block(weights, row, 0).row_scales;
    return with_row_scale(doubled / 2, float_load(row_scales, BERTH_FLOAT32, row % PANEL));
}

static float add_floats(float sum, weight_format format, block_place place, size_t output,
                        const token_block *x) {
    float weights[BLOCK];
    read_weights(weights, format, place, output);
    for (size_t i = 0; i < BLOCK; i++)
        sum = fmaf(weights[i], x->values[i], sum);
    return sum;
}

/* `run` is the sum of the run so far, with 1/256 of each code's value. */
static float add_fp8(float sum, float *run, const matrix *weights, size_t row, size_t block,
                     const token_block *x) {
    quantized_line line;
    read_codes(&line, weights->format, find_block(weights, row, block), row % PANEL);
    size_t group = group_blocks(weights), index = block % group;
    if (index % FP8_RUN_BLOCKS == 0)
        *run = 0;
    for (size_t i = 0; i < BLOCK; i++)
        *run = fmaf(e4m3_widen(line.codes[i]) / 256, x->values[i], *run);
    bool ends = (index + 1) % FP8_RUN_BLOCKS == 0 || index + 1 == group ||
                (block + 1) * BLOCK >= weights->columns;
    return ends ? fmaf(*run, line.scales[0] * 256, sum) : sum;
}

/* The outputs from `first` up to `end`, for one token. */
static void dot_rows(const matrix *weights, size_t first, size_t end, const float *input,
                     float *sums) {
    bool integers = codes_are_integers(weights->format.codes);
    bool fp4 = CODES_ARE_FP4(weights->format.codes);
    input_rule rule = input_rule_for(weights->format.codes);
    float widest = integers ? widest_range(rule, input, weights->columns) : 0;
    block_adder *add_block = fp4 ? add_fp4 : integers ? add_integers : add_floats;
    float runs[OUT_TILE] = {0};
    memset(sums, 0, (end - first) * sizeof *sums);
    for (size_t column = 0; column < weights->columns; column += BLOCK) {
        token_block x = block_at(input, weights->columns, column);
        if (integers)
            quantize_inputs(&x, rule, widest);
        for (size_t row = first; row < end; row++) {
            float *sum = &sums[row - first];
            if (weights->format.codes == CODES_FP8)
                *sum = add_fp8(*sum, &runs[row - first], weights, row, column / BLOCK, &x);
            else
                *sum = add_block(*sum, weights->format, find_block(weights, row, column / BLOCK),
                                 row % PANEL, &x);
        }
    }
    for (size_t row = first; fp4 && row < end; row++)
        sums[row - first] = fp4_sum(weights, row, sums[row - first]);
    for (size_t i = 0; integers && i < end - first; i++)
        sums[i] *= token_scale(rule, widest);
    for (size_t row = first; weights->bias && row < end; row++)
        sums[row - first] += weights->bias[row];
}

static void multiply_out_tile(const matmul *job, size_t out_tile, const float *input,
                              float *output) {
    size_t first = out_tile * OUT_TILE, end = size_min(first + OUT_TILE, job->weights.rows);
    float sums[OUT_TILE], up[OUT_TILE];
    dot_rows(&job->weights, first, end, input, sums);
    if (job->epilogue == EPILOGUE_SWIGLU)
        dot_rows(&job->up, first, end, input, up);
    if (job->epilogue == EPILOGUE_CLAMPED) {
        for (size_t i = 0; i + 1 < end - first; i += 2)
            output[(first + i) / 2] = clamped_activation(job->clamp, sums[i], sums[i + 1]);
        return;
    }
    for (size_t i = 0; i < end - first; i++) {
        if (job->epilogue == EPILOGUE_SWIGLU)
            output[first + i] = silu(sums[i]) * up[i];
        else if (job->epilogue == EPILOGUE_RELU2)
            output[first + i] = squared_relu(sums[i]);
        else if (job->epilogue == EPILOGUE_ADD)
            output[first + i] += sums[i] * job->scale;
        else
            output[first + i] = sums[i] * job->scale;
    }
}

static void multiply(const matmul_part *part, void *workspace) {
    const matmul *job = part->job;
    size_t columns = job->weights.columns;
    for (size_t token = part->first_token; token < part->first_token + part->tokens; token++) {
        const float *input = row_of(job->input, job->input_rows, token);
        float *output = row_of(job->output, job->output_rows, token);
        if (job->norm.weight) {
            float *normed = workspace;
            float scale = inverse_rms(input, columns, job->norm.epsilon);
            for (size_t i = 0; i < columns; i++)
                normed[i] = (job->norm.offset + job->norm.weight[i]) * (input[i] * scale);
            input = normed;
        }
        for (size_t out_tile = part->first_out_tile;
             out_tile < part->first_out_tile + part->out_tiles; out_tile++)
            multiply_out_tile(job, out_tile, input, output);
    }
}

static float key_at(const attention_part *part, const query_place *place, size_t at,
                    size_t dimension) {
    const kv_layer *cache = &part->job->cache;
    if (part->job->latent)
        return float_load(seen_line(cache, place, at), cache->dtype, dimension);
    return float_load(cached_keys(cache, place->pages[at / PAGE_TOKENS], part->kv_head),
                      cache->dtype, key_index(cache->dtype, at % PAGE_TOKENS, dimension));
}

static float value_at(const attention_part *part, const query_place *place, size_t at,
                      size_t dimension) {
    const kv_layer *cache = &part->job->cache;
    if (part->job->latent)
        return key_at(part, place, at, dimension);
    return float_load(cached_values(cache, place->pages[at / PAGE_TOKENS], part->kv_head),
                      cache->dtype, value_index(cache->dtype, at % PAGE_TOKENS, dimension));
}

/* Attends to positions [first, end), which lie in one block. */
static softmax attend_block(const attention_part *part, const query_place *place, size_t first,
                            size_t end, float *sums) {
    size_t value_size = attention_value_size(part->job);
    float scores[ATTENTION_BLOCK];
    softmax block = EMPTY_SOFTMAX;
    for (size_t at = first; at < end; at++) {
        float sum = 0;
        for (size_t i = 0; i < part->job->cache.head_size; i++)
            sum = fmaf(key_at(part, place, at, i), place->query[i], sum);
        scores[at - first] = sum * part->job->scale;
        block.peak = fmaxf(block.peak, scores[at - first]);
    }
    float totals[SUM_LANES] = {0};
    memset(sums, 0, value_size * sizeof *sums);
    for (size_t at = first; at < end; at++) {
        float weight = softmax_weight(scores[at - first] - block.peak);
        totals[at % SUM_LANES] += weight;
        for (size_t i = 0; i < value_size; i++)
            sums[i] = fmaf(value_at(part, place, at, i), weight, sums[i]);
    }
    block.total = lanes_total(totals);
    return block;
}

static void attend(const attention_part *part, void *workspace) {
    size_t value_size = attention_value_size(part->job);
    float *block_sums = workspace;
    for (size_t index = 0; index < part->queries; index++) {
        query_place place = place_query(part, index);
        softmax all = place.start;
        memset(place.output, 0, value_size * sizeof(float));
        for (size_t first = place.first, end; first <= place.last; first = end) {
            end = size_min(round_up(first + 1, ATTENTION_BLOCK), place.last + 1);
            softmax block = attend_block(part, &place, first, end, block_sums);
            softmax_merge(&all, place.output, block, block_sums, value_size);
        }
        finish_query(part, index, place.output, all);
    }
}

static void absorb_query(const per_head_op *job, size_t head, const float *query, float *output) {
    const matrix *weights = &job->weights;
    size_t first = head * job->head_rows + job->first_row, end = first + job->rows;
    for (size_t column = 0; column < weights->columns; column += BLOCK) {
        float lanes[BLOCK][SUM_LANES] = {0}, values[BLOCK];
        for (size_t row = first / PANEL * PANEL; row < round_up(end, PANEL); row++) {
            read_weights(values, weights->format, find_block(weights, row, column / BLOCK),
                         row % PANEL);
            float input = row >= first && row < end ? query[row - first] : 0;
            for (size_t i = 0; i < BLOCK; i++)
                lanes[i][row % PANEL] = fmaf(values[i], input, lanes[i][row % PANEL]);
        }
        for (size_t i = 0; i < size_min(BLOCK, weights->columns - column); i++)
            output[column + i] = lanes_total(lanes[i]);
    }
}

static void absorb(const absorb_part *part, void *workspace) {
    (void)workspace;
    const per_head_op *job = part->job;
    for (size_t row = part->first_row; row < part->first_row + part->rows; row++)
        absorb_query(job, part->head,
                     row_of(job->input, NULL, row) + part->head * job->input_stride,
                     row_of(job->output, NULL, row) + part->head * job->output_stride);
}

static void score(const score_part *part, void *workspace) {
    (void)workspace;
    const pick_op *job = part->job;
    size_t size = job->cache.head_size;
    for (size_t at = part->first; at < part->first + part->count; at++) {
        const char *key = latent_line(&job->cache, part->pages[at / PAGE_TOKENS], at % PAGE_TOKENS);
        float total = 0;
        for (size_t head = 0; head < job->heads; head++) {
            const float *query = row_of(job->queries, NULL, part->row) + head * size;
            float sum = 0;
            for (size_t i = 0; i < size; i++)
                sum = fmaf(float_load(key, job->cache.dtype, i), query[i], sum);
            total += row_of(job->weights, NULL, part->row)[head] * relu(sum);
        }
        part->scores[at - part->first] = total;
    }
}

static void convolve_channel(const conv_part *part, size_t index) {
    const conv_op *job = part->job;
    size_t channel = part->first_channel + index, newest = job->taps - 1;
    const float *source = state_in(job->state, part->rows.source, channel);
    float window[MAX_CONV_TAPS] = {0};
    for (size_t tap = 0; source && tap < newest; tap++)
        window[tap] = source[tap * job->channels];
    for (size_t token = 0; token < part->rows.count; token++) {
        size_t row = sequence_row(&part->rows, token);
        window[newest] = row_of(part->input, NULL, row)[index];
        float sum = job->bias ? job->bias[channel] : 0;
        for (size_t tap = 0; tap < job->taps; tap++)
            sum = fmaf(job->weights[channel * job->taps + tap], window[tap], sum);
        row_of(job->output, NULL, row)[channel] = silu(sum);
        memmove(window, window + 1, newest * sizeof *window);
        float *kept = state_in(job->state, part->rows.slot_mapping[row], channel);
        for (size_t tap = 0; kept && tap < newest; tap++)
            kept[tap * job->channels] = window[tap];
    }
}

static void convolve(const conv_part *part, void *workspace) {
    (void)workspace;
    for (size_t index = 0; index < part->channels; index++)
        convolve_channel(part, index);
}

/* One of the value's dimensions: a column of the state, which depends on no other. */
static void recur_column(const recurrence_part *part, size_t column, float *state) {
    const recurrence_op *job = part->job;
    size_t size = job->shape.key_size, each = job->decay_per_channel;
    size_t offset = strip_offset(part, column / STRIP * STRIP) + column % STRIP;
    const float *source = state_in(job->state, part->rows.source, offset);
    for (size_t i = 0; i < size; i++)
        state[i] = source ? source[i * STRIP] : 0;
    for (size_t token = 0; token < part->rows.count; token++) {
        head_token in = head_token_at(part, token);
        float recalled = 0, sum = 0, value = in.value[column];
        for (size_t i = 0; job->is_delta_rule && i < size; i++)
            recalled = fmaf(state[i], in.decay[i * each] * in.key[i], recalled);
        float update = in.rate * (value - recalled);
        for (size_t i = 0; i < size; i++) {
            state[i] = fmaf(in.decay[i * each], state[i], in.key[i] * update);
            sum = fmaf(state[i], in.query[i], sum);
        }
        in.output[column] = job->skip ? fmaf(job->skip[part->head], value, sum) : sum;
        float *kept = state_in(job->state, in.slot, offset);
        for (size_t i = 0; kept && i < size; i++)
            kept[i * STRIP] = state[i];
    }
}

static void recur(const recurrence_part *part, void *workspace) {
    for (size_t column = 0; column < part->job->shape.value_size; column++)
        recur_column(part, column, workspace);
}

const kernel_set reference_kernels = {"reference", multiply, attend,    absorb, score,
                                      convolve,    recur,    pack_rows, false,  false};
