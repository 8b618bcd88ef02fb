/* What every kernel for integer weights does to a block, before and after its dot products:
 * unpacking the codes, and applying the scales in the order that fixes the bits. */
#ifndef BERTH_BACKEND_CPU_TUNED_INTEGER_BLOCK_H
#define BERTH_BACKEND_CPU_TUNED_INTEGER_BLOCK_H

#include "backend/cpu/tuned/quantized.h"
#include "backend/cpu/tuned/walk.h"

enum { STEPS = BLOCK / 4 };

INLINE vector load_zeros(const char *at) {
    return __builtin_convertvector(ints_load_shorts(at), vector);
}

/* Twice each of E2M1's values, plus the middle code. */
#define DOUBLED_E2M1(at) 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0

INLINE void unpack(weight_codes codes, const char *at, byte_vector weights[STEPS]) {
    const byte_vector doubled = {EACH_QUAD(DOUBLED_E2M1)};
    UNROLL for (size_t step = 0; step < STEPS; step++) {
        word_vector line = (word_vector)vector_load(at + code_index(codes, 0, step * 4));
        if (CODES_ARE_NIBBLES(codes))
            line = line >> step % 2 * 4 & 0x0f0f0f0f;
        if (CODES_ARE_FP4(codes))
            line = (word_vector)look_up_bytes(doubled, line);
        weights[step] = (byte_vector)line - (uint8_t)(SIGNED_DOTS ? middle_code(codes) : 0);
    }
}

/* Adds up the groups' dot products, each times its scale's multiple: exact until it is rounded
 * once. */
#ifdef add_pairs
typedef int_vector block_sum;

INLINE block_sum weigh_groups(const int_vector sums[], size_t groups, const float *multiples) {
    word_vector total = (word_vector)add_pairs(sums[0], splat_word(&multiples[0]));
    if (groups == 2)
        total += (word_vector)add_pairs(sums[1], splat_word(&multiples[1]));
    return (block_sum)total;
}
#else
typedef vector block_sum;

INLINE block_sum weigh_groups(const int_vector sums[], size_t groups, const float *multiples) {
    block_sum total = __builtin_convertvector(sums[0], vector) * multiples[0];
    if (groups == 2)
        total =
            vector_fma(__builtin_convertvector(sums[1], vector), vector_splat(multiples[1]), total);
    return total;
}
#endif

/* Software pipelining: with NARROW_SUMS a block's sum is added only after the next one has been
 * started. Its latency is long, and instructions that wait for it would keep others from being
 * issued. */
typedef struct pending {
    block_sum products;
    vector scale, zero;
    const float *inputs; /* their total */
    float *sum;
    block_sum later_products; /* NVFP4's second half, */
    vector later_scale;       /* which has a scale of its own */
} pending;

INLINE vector plus_pending(vector sum, const pending *late, weight_format format) {
    vector block = __builtin_convertvector(late->products, vector);
    if (format.has_zeros)
        block = vector_fma(late->zero, vector_splat(*late->inputs), block);
    sum = vector_fma(block, late->scale, sum);
    if (format.codes == CODES_NVFP4)
        sum = vector_fma(__builtin_convertvector(late->later_products, vector), late->later_scale,
                         sum);
    return sum;
}

INLINE void add_pending(const pending *late, weight_format format) {
    vector_store(late->sum, plus_pending(vector_load(late->sum), late, format));
}

/* One block of one vector of outputs, unpacked. */
typedef struct held_block {
    byte_vector weights[STEPS];
    vector scale, later_scale, zero;
} held_block;

INLINE void hold_block(held_block *held, weight_format format, const walk *at, size_t v) {
    unpack(format.codes, at->codes + vector_offset(at, v, 4), held->weights);
    held->scale = load_scales(format, at, v, 0);
    held->later_scale = format.codes == CODES_NVFP4 ? load_scales(format, at, v, 1) : (vector){0};
    held->zero = format.has_zeros
                     ? -load_zeros(at->header + scales_bytes(format) + vector_offset(at, v, 2))
                     : (vector){0};
}

INLINE pending weigh_block(weight_codes codes, const held_block *held, const int_vector groups[2],
                           const input_block *input, float *sum) {
    bool in_halves = codes == CODES_NVFP4;
    size_t together = in_halves ? 1 : BLOCK / input_rule_for(codes).group;
    return (pending){weigh_groups(groups, together, input->multiples),
                     held->scale,
                     held->zero,
                     &input->total,
                     sum,
                     in_halves ? weigh_groups(groups + 1, 1, input->multiples + 1) : (block_sum){0},
                     held->later_scale};
}

/* Calls `kernel` with the format's codes and `has_zeros` as constants, before the other arguments.
 */
#define FOR_INTEGER_FORMAT(format, kernel, ...)                                                    \
    do {                                                                                           \
        if ((format).codes == CODES_INT8 && (format).has_zeros)                                    \
            kernel(CODES_INT8, true, __VA_ARGS__);                                                 \
        else if ((format).codes == CODES_INT8)                                                     \
            kernel(CODES_INT8, false, __VA_ARGS__);                                                \
        else if ((format).codes == CODES_MXFP4)                                                    \
            kernel(CODES_MXFP4, false, __VA_ARGS__);                                               \
        else if ((format).codes == CODES_NVFP4)                                                    \
            kernel(CODES_NVFP4, false, __VA_ARGS__);                                               \
        else if ((format).has_zeros)                                                               \
            kernel(CODES_UINT4, true, __VA_ARGS__);                                                \
        else                                                                                       \
            kernel(CODES_UINT4, false, __VA_ARGS__);                                               \
    } while (0)

#endif
