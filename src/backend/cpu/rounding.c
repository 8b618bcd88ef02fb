#include "backend/cpu/rounding.h"

#include <math.h>

#include "backend/cpu/codes.h"

/* One group of one row of the source. */
typedef struct float_group {
    const char *values;
    berth_dtype dtype;
    size_t count;
} float_group;

/* Counted from the middle code. */
static float nearest_step(weight_codes codes, float value, float inverse) {
    float middle = (float)middle_code(codes);
    return fmaxf(fminf(fmaf(value, inverse, ROUNDER) - ROUNDER, middle - 1), -middle);
}

static uint8_t nearest_code(weight_codes codes, float value, float inverse) {
    return (uint8_t)(codes == CODES_FP8
                         ? (int)e4m3_narrow(value * inverse)
                         : (int)nearest_step(codes, value, inverse) + middle_code(codes));
}

/* Not finite if a value isn't, or if the format can't hold the scale. */
static float choose_scale(weight_format format, float_group group) {
    float high = 0, low = 0;
    for (size_t i = 0; i < group.count; i++) {
        float value = float_load(group.values, group.dtype, i);
        if (!isfinite(value))
            return value;
        high = value > high ? value : high;
        low = value < low ? value : low;
    }
    float peak = high > -low ? high : low, best = 0, least = 0;
    if (format.codes == CODES_FP8)
        return float_rounded(format.dtype, fabsf(peak) / 448);
    for (size_t trial = 0; trial < SCALE_TRIALS; trial++) {
        float scale = float_rounded(format.dtype, peak * (-1 / trial_steps(format, trial)));
        float inverse = inverse_or_zero(scale), error = 0;
        for (size_t i = 0; i < group.count; i++) {
            float value = float_load(group.values, group.dtype, i);
            float miss = fmaf(-nearest_step(format.codes, value, inverse), scale, value);
            error = fmaf(miss, miss, error);
        }
        if (trial == 0 || error < least)
            best = scale, least = error;
    }
    return best;
}

/* With zeros past the row's end. */
static void load_block(float values[BLOCK], float_group row, size_t first) {
    size_t count = size_min(BLOCK, row.count - first);
    floats_convert(values, BERTH_FLOAT32, row.values + first * dtype_size(row.dtype), row.dtype,
                   count);
    memset(values + count, 0, (BLOCK - count) * sizeof *values);
}

/* Magnitudes are compared by their bits, which puts NaN above all. */
static float peak_of(const float *values, size_t count, float least) {
    int32_t peak = (int32_t)float_bits(least);
#pragma GCC unroll 1
    for (size_t i = 0; i < count; i++) {
        int32_t size = (int32_t)(float_bits(values[i]) & INT32_MAX);
        peak = size > peak ? size : peak;
    }
    return float_from_bits((uint32_t)peak);
}

static bool quantize_fp4_row(uint8_t *to, const matrix *shape, size_t output, float_group row) {
    weight_format format = shape->format;
    float values[BLOCK], row_scale = 1;
    if (format.codes == CODES_NVFP4) {
        float peak = 0;
        for (size_t first = 0; first < row.count; first += BLOCK) {
            load_block(values, row, first);
            peak = peak_of(values, BLOCK, peak);
        }
        row_scale = nvfp4_row_scale(peak);
        float_store(to + panel_bytes(shape) - row_scales_bytes(format.codes), BERTH_FLOAT32, output,
                    row_scale);
    }
    size_t bytes = group_bytes(shape);
    for (size_t first = 0; first < row.count; first += BLOCK, to += bytes) {
        uint8_t line[BLOCK];
        load_block(values, row, first);
        for (size_t at = 0; at < BLOCK; at += format.group) {
            float peak = peak_of(values + at, format.group, 0);
            if (!isfinite(peak))
                return false;
            uint32_t scale = fp4_scale_code(format.codes, peak, row_scale);
            float inverse = inverse_or_zero(byte_scale_widen(format.dtype, scale) * row_scale);
            to[at / NVFP4_GROUP * PANEL + output] = (uint8_t)scale;
            for (size_t i = at; i < at + format.group; i++)
                values[i] *= inverse;
        }
#pragma GCC unroll 1
        for (size_t i = 0; i < BLOCK; i++)
            line[i] = (uint8_t)e2m1_narrow(values[i]);
        store_codes(to + header_bytes(format), format.codes, output, line);
    }
    return true;
}

static bool quantize_row(char *to, const matrix *shape, size_t output, float_group row) {
    weight_codes codes = shape->format.codes;
    size_t width = group_blocks(shape) * BLOCK;
    for (size_t first = 0; first < row.count; first += width) {
        float_group group = {row.values + first * dtype_size(row.dtype), row.dtype,
                             size_min(width, row.count - first)};
        float scale = choose_scale(shape->format, group), inverse = inverse_or_zero(scale);
        if (!isfinite(scale))
            return false;
        char *header = to + first / width * group_bytes(shape);
        float_store(header, shape->format.dtype, output, scale);
        uint8_t *block = (uint8_t *)header + header_bytes(shape->format);
        for (size_t at = 0; at < group.count; at += BLOCK, block += block_bytes(codes)) {
            uint8_t line[BLOCK] = {0};
            for (size_t i = 0; i < size_min(BLOCK, group.count - at); i++)
                line[i] = nearest_code(codes, float_load(group.values, row.dtype, at + i), inverse);
            store_codes(block, codes, output, line);
        }
    }
    return true;
}

bool quantize_panel(char *to, const matrix *shape, size_t rows, const char *source,
                    berth_dtype source_dtype) {
    memset(to, 0, panel_bytes(shape));
    for (size_t output = 0; output < rows; output++) {
        float_group row = {source + output * shape->columns * dtype_size(source_dtype),
                           source_dtype, shape->columns};
        if (!(CODES_ARE_FP4(shape->format.codes)
                  ? quantize_fp4_row((uint8_t *)to, shape, output, row)
                  : quantize_row(to, shape, output, row)))
            return false;
    }
    return true;
}
