/* Weight packing on the GPU: from row-major tensors, or a quantized checkpoint's codes, to panels
 * and back. Floats are quantized by the rules of cpu/rounding.c, to the bit, so that the CPU is
 * their reference. */
#include "backend/gpu/kernels/layout.cuh"

DEVICE bool is_finite(float value) {
    return fabsf(value) <= FLT_MAX;
}

/* Many blocks may do this at once, which is not a race only if the store is volatile. */
DEVICE void raise_flag(volatile uint32_t *flag) {
    *flag = 1;
}

/* An element of an array of `given`, as `dtype` stores it. */
DEVICE uint32_t load_as(berth_dtype dtype, const void *array, berth_dtype given, size_t index) {
    return narrowed(widened(load_bits(array, given, index), given), dtype);
}

/* `row` counts from the job's first. */
DEVICE float source_at(const transfer_job &job, uint32_t row, uint32_t column) {
    return widened(load_bits(job.values, job.dtype, (size_t)row * job.weights.columns + column),
                   job.dtype);
}

/* Counted from the code of zero. Adding the constant rounds to an integer. */
DEVICE float steps_of(weight_codes codes, float value, float inverse) {
    float limit = codes == CODES_UINT4 ? 8 : 128;
    return fmaxf(fminf(fmaf(value, inverse, 0x1.8p23F) - 0x1.8p23F, limit - 1), -limit);
}

DEVICE uint32_t code_of(weight_codes codes, float value, float inverse) {
    if (CODES_ARE_FP4(codes))
        return e2m1_narrow(value * inverse);
    if (codes == CODES_FP8)
        return e4m3_narrow(value * inverse);
    return (uint32_t)((int)steps_of(codes, value, inverse) + usual_zero(codes));
}

/* As stored. Integer codes try three scales, and keep the one with the least squared error. */
DEVICE uint32_t best_scale(const transfer_job &job, uint32_t row, uint32_t first, uint32_t end) {
    const panels &weights = job.weights;
    float high = 0, low = 0;
    for (uint32_t i = first; i < end; i++) {
        high = fmaxf(source_at(job, row, i), high) + 0.0F;
        low = source_at(job, row, i) < low ? source_at(job, row, i) : low;
    }
    float peak = high > -low ? high : low, least_error = 0;
    if (weights.codes == CODES_FP8)
        return narrowed(fabsf(peak) / 448, weights.dtype);
    if (CODES_ARE_FP4(weights.codes)) {
        uint32_t at = job.first_row + row;
        return fp4_scale_code(
            weights.codes, fabsf(peak),
            weights.row_scales_offset ? row_scale_in(weights, panel_of(weights, at), at) : 1);
    }
    uint32_t best = 0;
    for (int trial = 0; trial < 3; trial++) {
        float steps = weights.codes != CODES_UINT4 ? 127.9F - (float)trial
                      : weights.keeps_grid         ? 8 - 0.5F * (float)trial
                                                   : 8.45F - 0.6F * (float)trial;
        uint32_t stored = narrowed(peak * (-1 / steps), weights.dtype);
        float scale = widened(stored, weights.dtype), inverse = inverse_or_zero(scale), error = 0;
        for (uint32_t i = first; i < end; i++) {
            float value = source_at(job, row, i);
            float miss = fmaf(-steps_of(weights.codes, value, inverse), scale, value);
            error = fmaf(miss, miss, error);
        }
        if (trial == 0 || error < least_error)
            best = stored, least_error = error;
    }
    return best;
}

DEVICE void store_scale(const panels &weights, uint32_t row, uint32_t group, uint32_t bits,
                        uint32_t *nonfinite) {
    char *scales = panel_of(weights, row) + weights.scales_offset;
    bool is_byte = CODES_ARE_FP4(weights.codes);
    if (is_byte)
        scales[group_index(row, group)] = (char)bits;
    else
        store_bits(scales, weights.dtype, group_index(row, group), bits);
    if (!is_finite(is_byte ? byte_scale_widen(weights.dtype, bits) : widened(bits, weights.dtype)))
        raise_flag(nonfinite);
}

DEVICE void store_zero(const panels &weights, uint32_t row, uint32_t group, int zero) {
    ((int8_t *)panel_of(weights, row))[weights.zeros_offset + group_index(row, group)] =
        (int8_t)zero;
}

/* For NVFP4, before the rest. A warp for each row. */
DEVICE void choose_row_scales(const transfer_job &job) {
    await_inputs();
    uint32_t index = (uint32_t)(grid_thread() / WARP), row = job.first_row + index, peak = 0;
    if (index >= job.rows)
        return;
    for (uint32_t i = lane_index(); i < job.weights.columns; i += WARP)
        peak = most(peak, float_bits(fabsf(source_at(job, index, i))));
    float scale = nvfp4_row_scale(float_from_bits(warp_max(peak)));
    if (lane_index() == 0)
        row_scale_in(job.weights, panel_of(job.weights, row), row) = scale;
}

/* A thread for each group of each row. */
DEVICE void choose_scales(const transfer_job &job) {
    await_inputs();
    const panels &weights = job.weights;
    if (grid_thread() >= (size_t)job.rows * weights.groups)
        return;
    uint32_t row = (uint32_t)(grid_thread() / weights.groups);
    uint32_t group = (uint32_t)(grid_thread() % weights.groups);
    uint32_t first = group * weights.group_columns;
    store_scale(weights, job.first_row + row, group,
                best_scale(job, row, first, least(first + weights.group_columns, weights.columns)),
                job.nonfinite);
    if (weights.zeros_offset)
        store_zero(weights, job.first_row + row, group, usual_zero(weights.codes));
}

/* A thread's part of some rows' codes: what one lane holds of GROUP_MULTIPLE inputs. It is whole
 * words, so no two threads write the same one. */
struct code_fragment {
    uint32_t row, column; /* the first of its inputs; both count from the start of the rectangle */
};

DEVICE code_fragment find_code_fragment(uint32_t columns) {
    uint32_t in_row = divide_up_32(columns, GROUP_MULTIPLE) * QUAD;
    uint32_t index = (uint32_t)(grid_thread() % in_row);
    return {(uint32_t)(grid_thread() / in_row), index / QUAD * GROUP_MULTIPLE + index % QUAD * 2};
}

/* `code(i)` is that of the input `i` places after `column`. */
template <typename Code>
DEVICE void store_codes(const panels &weights, uint32_t row, uint32_t column, Code code) {
    uint32_t bits = CODE_BITS(weights.codes), word = 0;
    uint32_t *to = (uint32_t *)panel_of(weights, row) + code_place(weights.codes, row, column) / 32;
    UNROLLED (uint32_t pair = 0; pair < GROUP_MULTIPLE / 8; pair++) {
        uint32_t mask = (1U << bits) - 1;
        word |= ((code(8 * pair) & mask) | (code(8 * pair + 1) & mask) << 16) << pair * bits % 16;
        if ((pair + 1) * bits % 16 == 0) {
            *to++ = word;
            word = 0;
        }
    }
}

/* Runs after choose_scales. */
DEVICE void pack_rows(const transfer_job &job) {
    await_inputs();
    const panels &weights = job.weights;
    code_fragment fragment = find_code_fragment(weights.k_tiles * K_TILE);
    if (fragment.row >= job.rows)
        return;
    uint32_t row = job.first_row + fragment.row;
    float inverses[2] = {};
    UNROLLED (uint32_t half = 0; half < 2; half++)
        if (uint32_t column = fragment.column + half * NVFP4_GROUP;
            weights.codes && column < weights.columns)
            inverses[half] = inverse_or_zero(scale_at(weights, row, column));
    bool finite = true;
    store_codes(weights, row, fragment.column, [&](uint32_t i) -> uint32_t {
        if (fragment.column + i >= weights.columns)
            return 0;
        float value = source_at(job, fragment.row, fragment.column + i);
        uint16_t half = bfloat16_narrow(value);
        finite &= is_finite(weights.codes ? value : bfloat16_widen(half));
        return weights.codes ? code_of(weights.codes, value, inverses[i / NVFP4_GROUP]) : half;
    });
    if (!finite)
        raise_flag(job.nonfinite);
}

/* A thread for each weight. */
DEVICE void unpack_rows(const transfer_job &job) {
    await_inputs();
    uint32_t row = (uint32_t)(grid_thread() / job.weights.columns);
    uint32_t column = (uint32_t)(grid_thread() % job.weights.columns);
    if (row < job.rows)
        store_bits(job.values, job.dtype, grid_thread(),
                   narrowed(weight_at(job.weights, job.first_row + row, column), job.dtype));
}

/* A thread for each value, padding included. */
DEVICE void write_vector(const vector_job &job) {
    await_inputs();
    size_t i = grid_thread();
    if (i >= divide_up_32(job.count, WIDTH_MULTIPLE) * WIDTH_MULTIPLE)
        return;
    uint32_t bits = i < job.count ? load_as(job.dtype, job.source, job.source_dtype, i) : 0;
    job.address[i] = widened(bits, job.dtype);
    if (!is_finite(widened(bits, job.dtype)))
        raise_flag(job.nonfinite);
}

DEVICE void add_checksum(const checksum_job &job) {
    await_inputs();
    uint32_t bits = job.dtype == BERTH_FLOAT32 ? 32 : 16, in_word = 64 / bits;
    uint64_t sum = 0;
    for (size_t at = grid_thread() * in_word; at < job.count; at += grid_threads() * in_word) {
        uint64_t word = 0;
        for (uint32_t i = 0; i < in_word && at + i < job.count; i++)
            word |= (uint64_t)load_as(job.dtype, job.values, job.given_dtype, at + i) << i * bits;
        sum += random_at(word, (job.first + at) / in_word);
    }
    sum = lanes_sum(sum);
    if (lane_index() == 0)
        atomic_add(job.sum, sum);
}

/* Reads a code as the checkpoint packs it, such as GPTQ's or AWQ's eight to a word. `row` and
 * `column` count from the start of the slice. */
DEVICE uint8_t source_code(const slice_job &job, uint32_t row, uint32_t column) {
    stored_form form = job.form;
    size_t index = (row >> form.row_shift) * job.where.row_stride +
                   (column >> form.column_shift) * job.where.column_stride;
    if (!form.row_shift && !form.column_shift)
        return ((const uint8_t *)job.source)[index];
    if (form.column_shift == 1)
        return ((const uint8_t *)job.source)[index] >> column % 2 * 4 & 15;
    uint32_t place = (form.row_shift ? row : column) % 8;
    if (form.interleaved)
        place = place / 2 + place % 2 * 4;
    return ((const uint32_t *)job.source)[index] >> place * 4 & 15;
}

DEVICE void write_slice_codes(const slice_job &job) {
    const quant_slice &where = job.where;
    code_fragment fragment = find_code_fragment((uint32_t)where.columns);
    if (fragment.row >= where.rows)
        return;
    store_codes(job.weights, (uint32_t)where.first_row + fragment.row,
                (uint32_t)where.first_column + fragment.column, [&](uint32_t i) -> uint32_t {
                    if (fragment.column + i >= where.columns)
                        return 0;
                    uint8_t code = source_code(job, fragment.row, fragment.column + i);
                    if (job.weights.codes == CODES_FP8 && (code & 0x7f) == 0x7f)
                        raise_flag(job.nonfinite);
                    return code;
                });
}

DEVICE void write_slice(const slice_job &job) {
    await_inputs();
    const quant_slice &where = job.where;
    if (where.part == PART_CODES)
        return write_slice_codes(job);
    size_t down = grid_thread() / where.columns, across = grid_thread() % where.columns;
    if (down >= where.rows)
        return;
    size_t index = down * where.row_stride + across * where.column_stride;
    uint32_t row = (uint32_t)(where.first_row + down);
    uint32_t group = (uint32_t)(where.first_column + across);
    if (where.part == PART_SCALES)
        store_scale(
            job.weights, row, group,
            CODES_ARE_FP4(job.weights.codes)
                ? ((const uint8_t *)job.source)[index]
                : narrowed(load_scale(job.source, job.form.scales, index), job.weights.dtype),
            job.nonfinite);
    else if (where.part == PART_ROW_SCALES)
        row_scale_in(job.weights, panel_of(job.weights, row), row) =
            ((const float *)job.source)[index];
    else
        store_zero(job.weights, row, group, ((const int8_t *)job.source)[index]);
}
