#include "backend/cpu/rows.h"

#include <float.h>

#include "backend/cpu/codes.h"
#include "backend/cpu/kernels.h"
#include "base/arithmetic.h"

/* The C library's sine differs between versions and processors. `angle` is not negative. */
static void sine_and_cosine(double angle, double *sine, double *cosine) {
    int64_t quarters = (int64_t)(angle * M_2_PI + 0.5);
    double r = angle - (double)quarters * 0x1.921fb54p0 - (double)quarters * 0x1.10b4611a62633p-30;
    double s = 1, c = 1;
    for (int n = 12; n > 0; n -= 2) {
        s = 1 - s * (r * r) * (1.0 / (n * (n + 1)));
        c = 1 - c * (r * r) * (1.0 / (n * (n - 1)));
    }
    s *= r;
    const double turned[] = {s, c, -s, -c};
    *sine = turned[quarters % 4];
    *cosine = turned[(quarters + 1) % 4];
}

void embed_row(const embed_op *job, const batch *input, size_t row) {
    float *output = row_of(job->output, NULL, row);
    size_t token = (size_t)input->tokens[row];
    for (size_t column = 0; column < job->table.columns; column += BLOCK)
        read_weights(output + column, job->table.format,
                     find_block(&job->table, token, column / BLOCK), token % PANEL);
    for (size_t i = 0; i < job->table.columns; i++)
        output[i] *= job->scale;
    float *rotation = row_of(job->cos_sin, NULL, row);
    for (size_t i = 0; i < job->pairs; i++) {
        /* Models are trained on angles that were rounded to float32. */
        float angle = (float)input->positions[row] * job->frequencies[i];
        double sine, cosine;
        sine_and_cosine(angle, &sine, &cosine);
        rotation[i] = (float)cosine * job->rope_scale;
        rotation[job->pairs + i] = (float)sine * job->rope_scale;
    }
}

static void normalise(float *values, size_t count, size_t width, rms_norm norm) {
    for (float *end = values + count; norm.weight && values < end; values += width) {
        float scale = inverse_rms(values, width, norm.epsilon);
        for (size_t i = 0; i < width; i++)
            values[i] = (norm.offset + norm.weight[i]) * (values[i] * scale);
    }
}

/* NaN is kept, so that it reaches the logits. */
static void clamp(float *values, size_t count, float limit) {
    for (size_t i = 0; i < count; i++) {
        float below = values[i] > limit ? limit : values[i];
        values[i] = below < -limit ? -limit : below;
    }
}

static void rotate_half(float *values, size_t heads, size_t size, size_t pairs,
                        const float *restrict rotation) {
    for (size_t head = 0; head < heads; head++, values += size) {
        for (size_t i = 0; i < pairs; i++) {
            float x = values[i], y = values[pairs + i];
            values[i] = x * rotation[i] - y * rotation[pairs + i];
            values[pairs + i] = y * rotation[i] + x * rotation[pairs + i];
        }
    }
}

/* It may stop at the first that is `enough`. */
static float largest_magnitude(const float *values, size_t count, float enough) {
    float largest = 0;
    for (size_t i = 0; i < count && largest < enough; i++)
        largest = fmaxf(largest, fabsf(values[i]));
    return largest;
}

static bool values_underflow(berth_dtype dtype, const float *keys, const float *values,
                             size_t count) {
    float value = dtype == BERTH_FLOAT16 ? largest_magnitude(values, count, FAINT_IN_FLOAT16) : 0;
    return VALUES_UNDERFLOW(value, largest_magnitude(keys, count, INFINITY));
}

static bool all_fit(berth_dtype dtype, const float *values, size_t count) {
    float largest = dtype == BERTH_FLOAT16    ? 65504.0F
                    : dtype == BERTH_BFLOAT16 ? 0x1.fep127F
                                              : FLT_MAX;
    uint32_t misfits = 0;
    for (size_t i = 0; i < count; i++)
        misfits |= !(fabsf(values[i]) <= largest);
    return misfits == 0;
}

static void fill(float *values, size_t count, float value) {
    for (size_t i = 0; i < count; i++)
        values[i] = value;
}

static void store_in_cache(const kv_layer *cache, size_t kv_slot, const float *keys,
                           const float *values) {
    size_t page = kv_slot / PAGE_TOKENS, offset = kv_slot % PAGE_TOKENS, size = cache->head_size;
    berth_dtype dtype = cache->dtype;
    for (size_t head = 0; head < cache->heads; head++, keys += size, values += size) {
        char *to_keys = cached_keys(cache, page, head);
        char *to_values = cached_values(cache, page, head);
        for (size_t i = 0; i < size; i++) {
            float_store(to_keys, dtype, key_index(dtype, offset, i), keys[i]);
            float_store(to_values, dtype, value_index(dtype, offset, i), values[i]);
        }
    }
}

void rope_row(const rope_op *job, const batch *input, size_t row) {
    float *queries = row_of(job->queries, NULL, row);
    float *keys = row_of(job->keys, NULL, row);
    float *values = row_of(job->values, NULL, row);
    size_t size = job->cache.head_size;
    size_t query_count = job->heads * size, key_count = job->cache.heads * size;
    berth_dtype dtype = job->cache.dtype;
    for (size_t at = 0; job->gated_queries.data && at < query_count; at += size)
        memcpy(queries + at, row_of(job->gated_queries, NULL, row) + 2 * at,
               size * sizeof *queries);
    bool underflow = values_underflow(dtype, keys, values, key_count);
    normalise(queries, query_count, job->norm_per_head ? size : query_count, job->query_norm);
    normalise(keys, key_count, job->norm_per_head ? size : key_count, job->key_norm);
    if (job->clip > 0) {
        clamp(queries, query_count, job->clip);
        clamp(keys, key_count, job->clip);
        clamp(values, key_count, job->clip);
    }
    rotate_half(queries, job->heads, size, job->pairs, row_of(job->cos_sin, NULL, row));
    rotate_half(keys, job->cache.heads, size, job->pairs, row_of(job->cos_sin, NULL, row));
    if (!all_fit(dtype, queries, query_count))
        fill(queries, query_count, NAN);
    if (underflow || !all_fit(dtype, keys, key_count) || !all_fit(dtype, values, key_count)) {
        fill(keys, key_count, NAN);
        fill(values, key_count, 0);
    }
    store_in_cache(&job->cache, input->slot_mapping[row], keys, values);
}

/* `to` may be `from`. */
static void rotate_pairs(const latent_rope_op *job, size_t row, float *to, const float *from) {
    const float *rotation = row_of(job->cos_sin, NULL, row);
    size_t step = job->turns_neighbours ? 2 : 1, apart = job->turns_neighbours ? 1 : job->pairs;
    for (size_t i = 0; i < job->pairs; i++) {
        float x = from[i * step], y = from[i * step + apart];
        to[i * step] = x * rotation[i] - y * rotation[job->pairs + i];
        to[i * step + apart] = y * rotation[i] + x * rotation[job->pairs + i];
    }
}

/* A LayerNorm is the RMSNorm of what is left after the mean, plus a bias. */
static void normalise_key(const latent_rope_op *job, float *key) {
    float total = 0;
    for (size_t i = 0; job->norm_bias && i < job->normed; i++)
        total += key[i];
    for (size_t i = 0; job->norm_bias && i < job->normed; i++)
        key[i] -= total / (float)job->normed;
    normalise(key, job->normed, job->normed, job->norm);
    for (size_t i = 0; job->norm_bias && i < job->normed; i++)
        key[i] += job->norm_bias[i];
}

void latent_rope_row(const latent_rope_op *job, const batch *input, size_t row) {
    size_t size = job->cache.head_size, kv_slot = input->slot_mapping[row];
    berth_dtype dtype = job->cache.dtype;
    for (size_t head = 0; head < job->heads; head++) {
        float *query = row_of(job->queries, NULL, row) + head * size;
        rotate_pairs(job, row, query + job->first_turned,
                     row_of(job->rotary, NULL, row) + head * job->rotary_stride);
        if (!all_fit(dtype, query, size))
            query[0] = NAN;
    }
    float *key = row_of(job->keys, NULL, row), *rotary = key + job->first_turned;
    normalise_key(job, key);
    float latent =
        dtype == BERTH_FLOAT16 ? largest_magnitude(key, job->normed, FAINT_IN_FLOAT16) : 0;
    bool underflows = VALUES_UNDERFLOW(latent, largest_magnitude(rotary, 2 * job->pairs, INFINITY));
    rotate_pairs(job, row, rotary, rotary);
    if (underflows || !all_fit(dtype, key, size)) {
        fill(key, size, 0);
        rotary[0] = NAN;
    }
    fill(key + size, LATENT_LINE(size) - size, 0);
    floats_convert(latent_line(&job->cache, kv_slot / PAGE_TOKENS, kv_slot % PAGE_TOKENS), dtype,
                   key, BERTH_FLOAT32, LATENT_LINE(size));
}

static void copy_key_heads(const discretize_op *job, float *restrict to, const float *restrict from,
                           float scale) {
    size_t size = job->shape.key_size, stride = job->shape.key_stride;
    for (size_t head = 0; head < job->shape.key_heads; head++, from += size, to += stride) {
        float factor =
            job->betas.rows.data ? scale / sqrtf(sum_of_squares(from, size) + L2_NORM_EPSILON) : 1;
        for (size_t i = 0; i < size; i++)
            to[i] = from[i] * factor;
        fill(to + size, stride - size, 0);
    }
}

void discretize_row(const discretize_op *job, size_t row) {
    copy_key_heads(job, row_of(job->queries, NULL, row), row_of(job->given_queries, NULL, row),
                   1 / sqrtf((float)job->shape.key_size));
    copy_key_heads(job, row_of(job->keys, NULL, row), row_of(job->given_keys, NULL, row), 1);
    for (size_t head = 0; head < job->shape.heads; head++) {
        float step = softplus(*interleaved_at(job->dt, row, head) + job->dt_bias[head]);
        row_of(job->decays, NULL, row)[head] = exponential(-exponential(job->a_log[head]) * step);
        row_of(job->rates, NULL, row)[head] =
            job->betas.rows.data ? sigmoid(*interleaved_at(job->betas, row, head)) : step;
    }
}

static void apply_gates(float *restrict values, const float *restrict gates, size_t count,
                        gate_kind kind) {
    if (kind == GATE_SIGMOID)
        for (size_t i = 0; i < count; i++)
            values[i] *= sigmoid(gates[i]);
    else
        for (size_t i = 0; i < count; i++)
            values[i] *= silu(gates[i]);
}

void gate_row(const gate_op *job, size_t row) {
    size_t width = job->width;
    for (size_t at = 0; at < job->groups * width; at += width) {
        float *values = row_of(job->values, NULL, row) + at;
        if (job->kind == GATE_NORM_THEN_SILU)
            normalise(values, width, width, job->norm);
        apply_gates(values, interleaved_at(job->gates, row, at), width, job->kind);
        if (job->kind == GATE_SILU_THEN_NORM)
            normalise(values, width, width,
                      (rms_norm){job->norm.weight + at, job->norm.epsilon, job->norm.offset});
    }
}

void permute_row(const permute_op *job, size_t row) {
    for (size_t i = row * job->per_token; i < (row + 1) * job->per_token; i++)
        memcpy(row_of(job->output, job->places, i), row_of(job->input, NULL, row),
               job->width * sizeof(float));
}

static void add_weighted(float *restrict sums, const float *restrict values, size_t count,
                         float weight) {
    for (size_t i = 0; i < count; i++)
        sums[i] += values[i] * weight;
}

void combine_row(const combine_op *job, size_t row) {
    enum { STRETCH = 512 };
    for (size_t at = 0; at < job->width; at += STRETCH) {
        size_t count = size_min(STRETCH, job->width - at);
        float sums[STRETCH] = {0};
        /* Top-k order, not slot order: the sum must not depend on where an expert lives. */
        for (size_t i = row * job->per_token; i < (row + 1) * job->per_token; i++)
            add_weighted(sums, row_of(job->outputs, job->places, i) + at, count,
                         job->choices[i].weight);
        if (job->shared.data)
            add_weighted(sums, row_of(job->shared, NULL, row) + at, count,
                         job->shared_gate.data ? sigmoid(*row_of(job->shared_gate, NULL, row)) : 1);
        if (job->overwrites)
            fill(row_of(job->hidden, NULL, row) + at, count, 0);
        add_weighted(row_of(job->hidden, NULL, row) + at, sums, count, job->scale);
    }
}
