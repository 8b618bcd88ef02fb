/* Dynamic int8 quantization of activations, by the rules of rounding.h, with RMSNorm fused in. The
 * work is horizontal reductions, so vectors wider than 128 bits would gain little. */
#include "backend/cpu/quads.h"
#include "backend/cpu/tuned/quantized.h"

typedef float float_quad __attribute__((vector_size(16)));
typedef uint16_t pair_quad __attribute__((vector_size(16)));
typedef int16_t signed_pair_quad __attribute__((vector_size(16)));

/* Magnitudes are compared as integers, among which NaN is the largest. */
INLINE quad magnitude(float_quad values) {
    return (quad)values & INT32_MAX;
}

INLINE quad larger(quad a, quad b) {
    return (quad)quad_max(a, b);
}

INLINE float range_of(input_rule rule, const float *values) {
    quad range = (quad){0} + (int32_t)float_bits(LEAST_RANGE);
    float_quad sizes = {0};
    UNROLL for (size_t i = 0; i < rule.group; i += 8) {
        float_quad a = (float_quad)quad_load(values + i), b = (float_quad)quad_load(values + i + 4);
        float_quad even = PICK(a, b, 0, 2, 4, 6), odd = PICK(a, b, 1, 3, 5, 7);
        sizes += (float_quad)magnitude(even) + (float_quad)magnitude(odd);
        range = larger(range, larger(larger(magnitude(even), magnitude(odd)),
                                     magnitude((even + odd) * rule.pair)));
    }
    if (rule.eight > 0)
        range = larger(range, magnitude((sizes + PICK(sizes, sizes, 2, 3, 0, 1)) * rule.eight));
    range = larger(range, PICK(range, range, 2, 3, 0, 1));
    range = larger(range, PICK(range, range, 1, 0, 3, 2));
    return ((float_quad)range)[0];
}

INLINE pair_quad low_bytes(quad codes) {
    return (pair_quad)((signed_pair_quad)((pair_quad)codes << 8) >> 8);
}

INLINE pair_quad high_bytes(quad codes) {
    return (pair_quad)((signed_pair_quad)codes >> 8);
}

INLINE quad pair_sums(const int8_t *codes) {
    return (quad)(low_bytes(quad_load(codes)) + high_bytes(quad_load(codes)));
}

INLINE quad add_pairs_of(quad a, quad b) {
    return (quad)((pair_quad)a + (pair_quad)b);
}

/* Minus the term of Winograd's inner product that depends on the inputs alone. */
INLINE int32_t winograd_start(const int8_t codes[BLOCK]) {
    quad low = quad_load(codes), high = quad_load(codes + BLOCK / 2);
    quad a = PICK(low, high, 0, 2, 4, 6), b = PICK(low, high, 1, 3, 5, 7);
    quad sums =
        (quad)(0 - (low_bytes(a) * (low_bytes(b) + 128) + high_bytes(a) * (high_bytes(b) + 128)));
    sums = add_pairs_of(sums, PICK(sums, sums, 2, 3, 0, 1));
    return add_pairs_of(sums, PICK(sums, sums, 1, 0, 3, 2))[0];
}

INLINE void sum_codes(input_block *to, weight_codes codes, const int32_t multiples[2]) {
    quad low = pair_sums(to->codes), high = pair_sums(to->codes + BLOCK / 2);
    /* Word i ends up with the sums of the inputs that a lane's two 16-bit accumulators multiply in
     * group i. */
    quad sums = add_pairs_of(PICK(low, high, 0, 4, 1, 5), PICK(low, high, 2, 6, 3, 7));
    sums = add_pairs_of(sums, PICK(sums, sums, 2, 3, 0, 1));
    if (input_rule_for(codes).group == BLOCK)
        sums = add_pairs_of(sums, PICK(sums, sums, 1, 0, 3, 2));
    signed_pair_quad halves = (signed_pair_quad)sums;
    int32_t first = halves[0] + halves[1], second = halves[2] + halves[3];
    quad starts = NARROW_SUMS ? (quad)((pair_quad)sums * (uint16_t)-middle_code(codes))
                              : (quad){first, second} * -middle_code(codes);
    memcpy(to->starts, &starts, sizeof to->starts);
    if (NARROW_SUMS && codes == CODES_UINT4)
        to->starts[1] = winograd_start(to->codes);
    to->total = (float)(first * multiples[0] + second * multiples[1]);
}

/* After `measure_row`. */
INLINE void quantize_block(input_block *restrict to, weight_codes codes,
                           const float *restrict values, float gain) {
    int32_t rounded[BLOCK], multiples[2] = {0};
    input_rule rule = input_rule_for(codes);
    size_t groups = BLOCK / rule.group;
    UNROLL for (size_t group = 0; group < groups; group++) {
        float multiple = group_multiple(to->multiples[group], gain);
        float inverse = rule.steps * gain / multiple;
        multiples[group] = (int32_t)multiple;
        to->multiples[group] =
            NARROW_SUMS ? float_from_bits((uint32_t)multiples[group] * 0x10001) : multiple;
        for (size_t i = group * rule.group; i < (group + 1) * rule.group; i += LANES)
            vector_store(rounded + i, vector_load(values + i) * inverse + ROUNDER);
    }
#pragma GCC unroll 1
    for (size_t i = 0; i < BLOCK; i++)
        to->codes[i] = (int8_t)rounded[i];
    sum_codes(to, codes, multiples);
}

/* The normalised row is never stored whole. It is computed twice, a piece at a time, to stay in
 * L1. */
enum { PIECE = 8 * BLOCK };

typedef struct normed_row {
    const float *values;
    rms_norm norm;
    size_t count;
    float scale;
} normed_row;

/* Returns the piece's length, padded to whole blocks. */
static size_t load_piece(float piece[PIECE], const normed_row *row, size_t at) {
    size_t length = size_min(PIECE, row->count - at), padded = round_up(length, BLOCK);
    interleave_row(piece, 1, padded / K_TILE, row->values + at, length, norm_from(row->norm, at),
                   row->scale);
    return padded;
}

/* Leaves each group's range in the place of its multiple, and returns the widest. */
INLINE float measure_row(input_block *to, size_t stride, input_rule rule, const normed_row *row) {
    uint32_t widest = 0;
    for (size_t at = 0; at < row->count; at += PIECE) {
        float piece[PIECE];
        size_t length = load_piece(piece, row, at);
        for (size_t i = 0; i < length; i += BLOCK, to += stride) {
            for (size_t group = 0; group < BLOCK / rule.group; group++) {
                float range = to->multiples[group] = range_of(rule, piece + i + group * rule.group);
                widest = float_bits(range) > widest ? float_bits(range) : widest;
            }
        }
    }
    return float_from_bits(widest);
}

INLINE float quantize_row(input_block *to, size_t stride, weight_codes codes,
                          const normed_row *row) {
    float widest = measure_row(to, stride, input_rule_for(codes), row);
    for (size_t at = 0; at < row->count; at += PIECE) {
        float piece[PIECE];
        size_t length = load_piece(piece, row, at);
        for (size_t i = 0; i < length; i += BLOCK, to += stride)
            quantize_block(to, codes, piece + i, TOP_MULTIPLE / widest);
    }
    return token_scale(input_rule_for(codes), widest);
}

float DOTTED(quantize_input)(input_block *to, size_t stride, weight_codes codes, const float *row,
                             size_t count, rms_norm norm, float scale) {
    normed_row normed = {row, norm, count, scale};
    if (codes == CODES_INT8)
        return quantize_row(to, stride, CODES_INT8, &normed);
    if (codes == CODES_MXFP4)
        return quantize_row(to, stride, CODES_MXFP4, &normed);
    if (codes == CODES_NVFP4)
        return quantize_row(to, stride, CODES_NVFP4, &normed);
    return quantize_row(to, stride, CODES_UINT4, &normed);
}
