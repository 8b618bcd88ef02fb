/* Weight quantization in SIMD, with a row in each lane. It writes the same bytes as
 * `quantize_panel`. */
#include <float.h>
#include <stdalign.h>

#include "backend/cpu/pack.h"
#include "backend/cpu/rounding.h"
#include "backend/cpu/tuned/tile.h"

/* A group is read three times: for its extremes, for the scale search and for its codes. It is
 * transposed into a buffer (the run) of this many blocks; a longer group is transposed again each
 * time. */
enum { RUN_BLOCKS = 16 };

/* The compile-time parameters: the functions below are inlined once for each combination. */
typedef struct variant {
    weight_codes codes;
    berth_dtype dtype; /* of the run */
    /* A subnormal float16 scale may be far under what a trial asked for. With any other, no weight
     * rounds to less than the lowest code. */
    bool coarse_scales;
} variant;

typedef struct group {
    const strip *from;
    size_t first_block, blocks;
    char *run;
    bool finite;
} group;

typedef uint8_t narrow_bytes __attribute__((vector_size(LANES)));

INLINE vector choose(int_vector mask, vector yes, vector no) {
    return (vector)(((int_vector)yes & mask) | ((int_vector)no & ~mask));
}

INLINE vector magnitude(vector values) {
    return (vector)((int_vector)values & INT32_MAX);
}

INLINE vector rounded_to(berth_dtype dtype, vector values) {
    word_vector bits = (word_vector)values;
    if (dtype == BERTH_FLOAT32)
        return values;
    if (dtype == BERTH_BFLOAT16)
        return (vector)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000U);
    /* Floats next to `rounder` are as far apart as halves next to the value. */
    vector size = vector_min(magnitude(values), vector_splat(0x1p16F));
    vector power = (vector)((word_vector)size & 0x7f800000);
    vector rounder = vector_max(power, vector_splat(0x1p-14F)) * 0x1p13F;
    size = (size + rounder) - rounder;
    size = choose(size < 0x1p16F, size, vector_splat(INFINITY));
    return (vector)((word_vector)size | (bits & 0x80000000U));
}

INLINE vector inverse_of(vector scale) {
    return choose(magnitude(scale) >= FLT_MIN, 1 / scale, vector_splat(0));
}

/* The code, less the middle one, plus ROUNDER. */
INLINE vector nearest(variant kind, vector value, vector inverse) {
    float middle = (float)middle_code(kind.codes);
    vector step = vector_min(vector_fma(value, inverse, vector_splat(ROUNDER)),
                             vector_splat(ROUNDER + (middle - 1)));
    return kind.coarse_scales ? (vector)vector_max(step, vector_splat(ROUNDER - middle)) : step;
}

INLINE word_vector nearest_fp8(vector value) {
    vector size = vector_min(magnitude(value), vector_splat(448));
    word_vector bits = (word_vector)size;
    word_vector normal = (bits - (120U << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    word_vector subnormal = (word_vector)(size + 0x1p14F) & 15; /* floats there are 2^-9 apart */
    return (word_vector)choose(size < 0x1p-6F, (vector)subnormal, (vector)normal) |
           ((word_vector)value >> 24 & 0x80);
}

/* Loads the group's blocks from `block` on into the run, unless it has them, and returns its number
 * of inputs. */
INLINE size_t fill_run(variant kind, group *self, size_t block, bool again) {
    size_t count = size_min(RUN_BLOCKS, self->blocks - block);
    if (!again || self->blocks > RUN_BLOCKS)
        self->finite &=
            gather_blocks(self->run, kind.dtype, self->from, self->first_block + block, count);
    return count * BLOCK;
}

/* Vector `index` of the run's input number `input + later`. `input` is even. */
INLINE vector value_at(variant kind, const char *run, size_t input, size_t later, size_t index) {
    return widen(kind.dtype, run + (input + later / 2 * 2) * PANEL * dtype_size(kind.dtype),
                 later % 2, index);
}

INLINE void find_peaks(variant kind, group *self, vector peaks[PANEL_VECTORS]) {
    vector highs[PANEL_VECTORS][2] = {0}, lows[PANEL_VECTORS][2] = {0};
    for (size_t block = 0; block < self->blocks; block += RUN_BLOCKS) {
        size_t inputs = fill_run(kind, self, block, false);
        for (size_t i = 0; i < inputs; i += 2) {
            UNROLL for (size_t at = 0; at < (size_t)2 * PANEL_VECTORS; at++) {
                vector value = value_at(kind, self->run, i, at % 2, at / 2);
                highs[at / 2][at % 2] = vector_max(highs[at / 2][at % 2], value);
                lows[at / 2][at % 2] = vector_min(lows[at / 2][at % 2], value);
            }
        }
    }
    UNROLL for (size_t index = 0; index < PANEL_VECTORS; index++) {
        vector high = vector_max(highs[index][0], highs[index][1]);
        vector low = vector_min(lows[index][0], lows[index][1]);
        peaks[index] = choose(high > -low, high, low) + 0.0F; /* a zero loses its sign */
    }
}

typedef struct trials {
    vector scales[SCALE_TRIALS], inverses[SCALE_TRIALS], errors[SCALE_TRIALS];
} trials;

INLINE void add_errors(variant kind, trials *tried, const char *run, size_t inputs, size_t index) {
    vector errors[SCALE_TRIALS];
    UNROLL for (size_t trial = 0; trial < SCALE_TRIALS; trial++) errors[trial] =
        tried->errors[trial];
    for (size_t i = 0; i < inputs; i += 2) {
        UNROLL for (size_t second = 0; second < 2; second++) {
            vector value = value_at(kind, run, i, second, index);
            UNROLL for (size_t trial = 0; trial < SCALE_TRIALS; trial++) {
                vector miss = vector_fma(ROUNDER - nearest(kind, value, tried->inverses[trial]),
                                         tried->scales[trial], value);
                errors[trial] = vector_fma(miss, miss, errors[trial]);
            }
        }
    }
    UNROLL for (size_t trial = 0; trial < SCALE_TRIALS; trial++) tried->errors[trial] =
        errors[trial];
}

INLINE vector best_scale(const trials *tried) {
    vector best = tried->scales[0], least = tried->errors[0];
    UNROLL for (size_t trial = 1; trial < SCALE_TRIALS; trial++) {
        int_vector better = tried->errors[trial] < least;
        least = choose(better, tried->errors[trial], least);
        best = choose(better, tried->scales[trial], best);
    }
    return best;
}

INLINE void choose_scales(variant kind, group *self, weight_format format,
                          vector scales[PANEL_VECTORS]) {
    berth_dtype dtype = format.dtype;
    vector peaks[PANEL_VECTORS];
    find_peaks(kind, self, peaks);
    if (kind.codes == CODES_FP8) {
        for (size_t index = 0; index < PANEL_VECTORS; index++)
            scales[index] = rounded_to(dtype, magnitude(peaks[index]) / 448);
        return;
    }
    trials tried[PANEL_VECTORS];
    for (size_t index = 0; index < PANEL_VECTORS; index++) {
        UNROLL for (size_t trial = 0; trial < SCALE_TRIALS; trial++) {
            vector scale = rounded_to(dtype, peaks[index] * (-1 / trial_steps(format, trial)));
            tried[index].scales[trial] = scale;
            tried[index].inverses[trial] = inverse_of(scale);
            tried[index].errors[trial] = vector_splat(0);
        }
    }
    for (size_t block = 0; block < self->blocks; block += RUN_BLOCKS) {
        size_t inputs = fill_run(kind, self, block, true);
        for (size_t index = 0; index < PANEL_VECTORS; index++)
            add_errors(kind, &tried[index], self->run, inputs, index);
    }
    for (size_t index = 0; index < PANEL_VECTORS; index++)
        scales[index] = best_scale(&tried[index]);
}

INLINE void store_integers(variant kind, char *to, const char *run, size_t inputs, size_t index,
                           vector inverse) {
    size_t in_word = kind.codes == CODES_UINT4 ? 8 : 4;
    for (size_t first = 0; first < inputs; first += in_word) {
        /* Each code brings ROUNDER's bits along, and lacks the middle code. */
        word_vector word = {0};
        uint32_t surplus = 0;
        UNROLL for (size_t i = 0; i < in_word; i++) {
            size_t shift = i % 4 * 8 + (i & 4);
            word += (word_vector)nearest(kind, value_at(kind, run, first, i, index), inverse)
                    << shift;
            surplus += (float_bits(ROUNDER) - (uint32_t)middle_code(kind.codes)) << shift;
        }
        vector_store(to + code_index(kind.codes, index * LANES, first), (vector)(word - surplus));
    }
}

INLINE void store_fp8(variant kind, char *to, const char *run, size_t inputs, size_t index,
                      vector inverse) {
    for (size_t i = 0; i < inputs; i += 2) {
        UNROLL for (size_t second = 0; second < 2; second++) {
            word_vector codes = nearest_fp8(value_at(kind, run, i, second, index) * inverse);
            narrow_bytes bytes =
                __builtin_convertvector(__builtin_convertvector(codes, short_vector), narrow_bytes);
            memcpy(to + code_index(CODES_FP8, index * LANES, i + second), &bytes, sizeof bytes);
        }
    }
}

/* False if the format can't hold a scale. */
INLINE bool store_header(char *to, weight_format format, const vector scales[PANEL_VECTORS]) {
    if (format.has_zeros)
        memset(to + scales_bytes(format), 0, PANEL * sizeof(int16_t));
    if (format.dtype == BERTH_FLOAT32) {
        memcpy(to, scales, PANEL * sizeof(float));
        return true;
    }
    bool finite = true;
    for (size_t index = 0; index < PANEL_VECTORS; index++) {
        word_vector halves = (word_vector)scales[index] >> 16;
        if (format.dtype == BERTH_FLOAT16) { /* rounded already, so only the exponent moves */
            vector size = magnitude(scales[index]);
            word_vector normal = ((word_vector)size >> 13) - (112U << 10);
            word_vector subnormal = (word_vector)(size + 0.5F) & 0x3ff;
            halves = (halves & 0x8000) |
                     (word_vector)choose(size < 0x1p-14F, (vector)subnormal, (vector)normal);
            for (size_t lane = 0; lane < LANES; lane++)
                finite &= size[lane] < INFINITY;
        }
        short_vector narrow = __builtin_convertvector(halves, short_vector);
        memcpy(to + index * sizeof narrow, &narrow, sizeof narrow);
    }
    return finite;
}

INLINE bool quantize_groups(variant kind, char *to, const matrix *shape, const strip *from,
                            char *run) {
    weight_format format = shape->format;
    size_t blocks = from->columns / BLOCK, each = group_blocks(shape);
    group next = {from, .run = run, .finite = true};
    for (; next.first_block < blocks; next.first_block += each) {
        next.blocks = size_min(each, blocks - next.first_block);
        vector scales[PANEL_VECTORS];
        choose_scales(kind, &next, format, scales);
        next.finite &= store_header(to, format, scales);
        to += header_bytes(format);
        for (size_t block = 0; block < next.blocks; block += RUN_BLOCKS) {
            size_t inputs = fill_run(kind, &next, block, true);
            for (size_t index = 0; index < PANEL_VECTORS; index++) {
                if (kind.codes == CODES_FP8)
                    store_fp8(kind, to, run, inputs, index, inverse_of(scales[index]));
                else
                    store_integers(kind, to, run, inputs, index, inverse_of(scales[index]));
            }
            to += inputs / BLOCK * block_bytes(kind.codes);
        }
    }
    return next.finite;
}

/* ---- FP4, whose scales need no search ---------------------------------------------------- */

INLINE word_vector nearest_fp4(vector value) {
    vector size = vector_min(magnitude(value), vector_splat(6));
    word_vector bits = (word_vector)size;
    word_vector normal = (bits - (126U << 23) + 0x1fffff + (bits >> 22 & 1)) >> 22;
    word_vector subnormal = (word_vector)(size + 0x1p22F) & 3; /* floats there are 0.5 apart */
    return (word_vector)choose(size < 1, (vector)subnormal, (vector)normal) |
           ((word_vector)value >> 28 & 8);
}

/* Writes the scales and codes of vector `index`, for the group at input `first` of the run. */
INLINE void store_fp4(variant kind, char *header, weight_format format, const char *run,
                      size_t first, size_t index, vector row_scales) {
    size_t end = first + (kind.codes == CODES_NVFP4 ? NVFP4_GROUP : BLOCK);
    vector peaks = vector_splat(0);
    for (size_t i = first; i < end; i += 2)
        peaks = vector_max(peaks, vector_max(magnitude(value_at(kind, run, i, 0, index)),
                                             magnitude(value_at(kind, run, i, 1, index))));
    vector scales = {0};
    uint8_t codes[LANES];
    for (size_t lane = 0; lane < LANES; lane++) {
        codes[lane] = (uint8_t)fp4_scale_code(kind.codes, peaks[lane], row_scales[lane]);
        scales[lane] =
            kind.codes == CODES_NVFP4 ? e4m3_widen(codes[lane]) : e8m0_widen(codes[lane]);
    }
    memcpy(header + first % BLOCK / NVFP4_GROUP * PANEL + index * LANES, codes, LANES);
    vector inverse = inverse_of(scales * row_scales);
    for (; first < end; first += 8) {
        word_vector word = {0};
        UNROLL for (size_t i = 0; i < 8; i++) {
            word |= nearest_fp4(value_at(kind, run, first, i, index) * inverse)
                    << (i % 4 * 8 + (i & 4));
        }
        size_t at = header_bytes(format) + code_index(kind.codes, index * LANES, first % BLOCK);
        vector_store(header + at, (vector)word);
    }
}

INLINE bool quantize_fp4(variant kind, char *to, const matrix *shape, const strip *from,
                         char *run) {
    group row = {from, .blocks = from->columns / BLOCK, .run = run, .finite = true};
    bool has_row_scales = kind.codes == CODES_NVFP4;
    vector row_scales[PANEL_VECTORS] = {0};
    if (has_row_scales)
        find_peaks(kind, &row, row_scales);
    for (size_t index = 0; index < PANEL_VECTORS; index++)
        for (size_t lane = 0; lane < LANES; lane++)
            row_scales[index][lane] =
                has_row_scales ? nvfp4_row_scale(fabsf(row_scales[index][lane])) : 1;
    if (has_row_scales)
        memcpy(to + panel_bytes(shape) - row_scales_bytes(kind.codes), row_scales,
               sizeof row_scales);
    size_t bytes = group_bytes(shape);
    for (size_t block = 0; block < row.blocks; block += RUN_BLOCKS) {
        size_t inputs = fill_run(kind, &row, block, has_row_scales);
        for (size_t first = 0; first < inputs; first += shape->format.group)
            for (size_t index = 0; index < PANEL_VECTORS; index++)
                store_fp4(kind, to + (block + first / BLOCK) * bytes, shape->format, run, first,
                          index, row_scales[index]);
    }
    return row.finite;
}

INLINE bool quantize_from(berth_dtype dtype, char *to, const matrix *shape, const strip *from,
                          char *run) {
    bool coarse = shape->format.dtype == BERTH_FLOAT16;
    if (shape->format.codes == CODES_MXFP4)
        return quantize_fp4((variant){CODES_MXFP4, dtype, false}, to, shape, from, run);
    if (shape->format.codes == CODES_NVFP4)
        return quantize_fp4((variant){CODES_NVFP4, dtype, false}, to, shape, from, run);
    if (shape->format.codes == CODES_FP8)
        return quantize_groups((variant){CODES_FP8, dtype, false}, to, shape, from, run);
    if (shape->format.codes == CODES_INT8)
        return coarse ? quantize_groups((variant){CODES_INT8, dtype, true}, to, shape, from, run)
                      : quantize_groups((variant){CODES_INT8, dtype, false}, to, shape, from, run);
    return coarse ? quantize_groups((variant){CODES_UINT4, dtype, true}, to, shape, from, run)
                  : quantize_groups((variant){CODES_UINT4, dtype, false}, to, shape, from, run);
}

static bool quantize_strip(char *to, const matrix *shape, const strip *from) {
    alignas(64) char run[sizeof(float) * RUN_BLOCKS * BLOCK * PANEL];
    return from->dtype == BERTH_BFLOAT16 ? quantize_from(BERTH_BFLOAT16, to, shape, from, run)
                                         : quantize_from(BERTH_FLOAT32, to, shape, from, run);
}

bool TUNED(pack)(void *address, const matrix *shape, size_t first_row, size_t rows,
                 const void *source, berth_dtype source_dtype) {
    return pack_rows_with(quantize_strip, address, shape, first_row, rows, source, source_dtype);
}
