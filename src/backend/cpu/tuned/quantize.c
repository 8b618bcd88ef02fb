/* Quantizing weights as `quantize_panel` does, with a row in each lane. */
#include <float.h>

#include "backend/cpu/pack.h"
#include "backend/cpu/rounding.h"
#include "backend/cpu/tuned/tile.h"

INLINE vector choose(int_vector mask, vector yes, vector no) {
    return (vector)(((int_vector)yes & mask) | ((int_vector)no & ~mask));
}

INLINE vector round_to_bfloat16(vector values) {
    word_vector bits = (word_vector)values;
    return (vector)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000U);
}

INLINE vector inverse_of(vector scale) {
    return choose((vector)((int_vector)scale & INT32_MAX) >= FLT_MIN, 1 / scale, vector_splat(0));
}

/* The code, plus ROUNDER. No trial's reach rounds to less than the lowest code. */
INLINE vector nearest(weight_codes codes, vector value, vector inverse) {
    return vector_min(vector_fma(value, inverse, vector_splat(ROUNDER)),
                      vector_splat(ROUNDER + (float)(middle_code(codes) - 1)));
}

INLINE vector best_scale(weight_codes codes, const vector values[BLOCK], vector peak) {
    vector scales[SCALE_TRIALS], inverses[SCALE_TRIALS], errors[SCALE_TRIALS];
    UNROLL for (size_t trial = 0; trial < SCALE_TRIALS; trial++) {
        scales[trial] = round_to_bfloat16(peak * (-1 / trial_reach(codes, trial)));
        inverses[trial] = inverse_of(scales[trial]);
        errors[trial] = vector_splat(0);
    }
    for (size_t i = 0; i < BLOCK; i++) {
        UNROLL for (size_t trial = 0; trial < SCALE_TRIALS; trial++) {
            vector miss = vector_fma(ROUNDER - nearest(codes, values[i], inverses[trial]),
                                     scales[trial], values[i]);
            errors[trial] = vector_fma(miss, miss, errors[trial]);
        }
    }
    UNROLL for (size_t trial = 1; trial < SCALE_TRIALS; trial++) {
        int_vector better = errors[trial] < errors[0];
        errors[0] = choose(better, errors[trial], errors[0]);
        scales[0] = choose(better, scales[trial], scales[0]);
    }
    return scales[0];
}

INLINE void store_codes(weight_codes codes, char *to, const vector values[BLOCK], vector inverse) {
    size_t in_word = codes == CODES_UINT4 ? 8 : 4;
    for (size_t first = 0; first < BLOCK; first += in_word) {
        /* Each code brings ROUNDER's bits along, and lacks the middle code. */
        word_vector word = {0};
        uint32_t surplus = 0;
        UNROLL for (size_t i = 0; i < in_word; i++) {
            size_t shift = i % 4 * 8 + (i & 4);
            word += (word_vector)nearest(codes, values[first + i], inverse) << shift;
            surplus += (float_bits(ROUNDER) - (uint32_t)middle_code(codes)) << shift;
        }
        vector_store(to + code_index(codes, 0, first), (vector)(word - surplus));
    }
}

INLINE void quantize_lanes(weight_codes codes, char *to, const char *from, berth_dtype dtype,
                           size_t index) {
    vector values[BLOCK], highs[2] = {0}, lows[2] = {0};
    for (size_t i = 0; i < BLOCK; i += 2) {
        UNROLL for (size_t second = 0; second < 2; second++) {
            values[i + second] = widen(dtype, from + i * PANEL * dtype_size(dtype), second, index);
            highs[second] = vector_max(highs[second], values[i + second]);
            lows[second] = vector_min(lows[second], values[i + second]);
        }
    }
    vector high = vector_max(highs[0], highs[1]), low = vector_min(lows[0], lows[1]);
    vector peak = choose(high > -low, high, low) + 0.0F; /* a zero loses its sign */
    vector scale = best_scale(codes, values, peak);
    short_vector narrow = __builtin_convertvector((word_vector)scale >> 16, short_vector);
    memcpy(to + index * sizeof narrow, &narrow, sizeof narrow);
    store_codes(codes, to + PANEL * sizeof(uint16_t) + index * sizeof(vector), values,
                inverse_of(scale));
}

INLINE void quantize_from(berth_dtype dtype, char *to, weight_codes codes, const char *from) {
    for (size_t index = 0; index < PANEL_VECTORS; index++) {
        if (codes == CODES_INT8)
            quantize_lanes(CODES_INT8, to, from, dtype, index);
        else
            quantize_lanes(CODES_UINT4, to, from, dtype, index);
    }
}

static void quantize_block(char *to, weight_codes codes, const char *from, berth_dtype dtype) {
    if (dtype == BERTH_BFLOAT16)
        quantize_from(BERTH_BFLOAT16, to, codes, from);
    else
        quantize_from(BERTH_FLOAT32, to, codes, from);
}

bool TUNED(pack)(void *address, const matrix *shape, size_t first_row, size_t rows,
                 const void *source, berth_dtype source_dtype) {
    return pack_rows_with(quantize_block, address, shape, first_row, rows, source, source_dtype);
}
