/* Quantization rules: round-to-nearest for weights (INT8, INT4, FP8, FP4), and dynamic int8 for the
 * activations that integer weights multiply (W8A8, W4A8). The scalar and the SIMD kernels both
 * follow them, to the bit. */
#ifndef BERTH_BACKEND_CPU_ROUNDING_H
#define BERTH_BACKEND_CPU_ROUNDING_H

#include <math.h>

#include "backend/cpu/panel.h"

static inline float float_rounded(berth_dtype dtype, float value) {
    float room = 0;
    float_store(&room, dtype, 0, value);
    return float_load(&room, dtype, 0);
}

/* The magic-number trick: adding it rounds a float to the nearest integer, which then lies in the
 * low bits. */
#define ROUNDER 0x1.8p23F

/* Scale search: a group of weights tries a few scales, and keeps the one with the least squared
 * error. Each puts the weight of largest magnitude `trial_steps` below zero, on the side that has
 * one more code. A checkpoint's groups of 4 bits have theirs at 8 or 7 steps. */
enum { SCALE_TRIALS = 3 };

static inline float trial_steps(weight_format format, size_t trial) {
    if (format.codes != CODES_UINT4)
        return 127.9F - (float)trial;
    return format.keeps_grid ? 8 - 0.5F * (float)trial : 8.45F - 0.6F * (float)trial;
}

/* Quantizes at most a panel's rows to any format, in plain C. False if a value isn't finite. */
bool quantize_panel(char *to, const matrix *shape, size_t rows, const char *source,
                    berth_dtype source_dtype);

/* How a token's activations become int8, with a scale for each `group` inputs. The scale maps the
 * group's range to at most `steps`. The range is its absmax, widened where necessary to `pair`
 * times the sum of two neighbours, and to `eight` times the summed magnitudes of inputs 0, 1, 4, 5,
 * 8, 9, 12 and 13, or of the other eight.
 *
 * The widening keeps the 16-bit sums of AVX2's vpmaddubsw from overflowing, with room for rounding.
 * Against 8-bit weights, a pair may come to 128 and the eight to 255, and a smaller group wins back
 * the precision that this costs. Against 4-bit weights, see Winograd's inner product in
 * tuned/quantized.c. Against FP4 no sum can overflow. */
typedef struct input_rule {
    size_t group;
    float steps, pair, eight;
} input_rule;

static inline input_rule input_rule_for(weight_codes codes) {
    if (CODES_ARE_FP4(codes))
        return (input_rule){codes == CODES_NVFP4 ? NVFP4_GROUP : BLOCK, 127, 0, 0};
    return codes == CODES_INT8 ? (input_rule){BLOCK / 2, 127, 1, 0.505F}
                               : (input_rule){BLOCK, 120, 1.075F, 0};
}

#define LEAST_RANGE 0x1p-60F /* so that a scale has an inverse */

/* Scales have two levels: a float for the token, and an integer multiple of it for each group,
 * since the instruction that widens a sum (vpmaddwd) multiplies it by an integer for free. The
 * group with the widest range has this multiple. */
#define TOP_MULTIPLE 16384.0F

/* NaN for a token with a value that isn't finite, and with it every output. */
static inline float token_scale(input_rule rule, float widest) {
    return isfinite(widest) ? widest * (1 / (rule.steps * TOP_MULTIPLE)) : NAN;
}

/* `gain` is TOP_MULTIPLE over the widest range. Rounded up to eight significant bits, so that a
 * group's sum times its multiple is exact as a float too. */
static inline float group_multiple(float range, float gain) {
    float wanted = range * gain;
    float whole = wanted < TOP_MULTIPLE ? (wanted > 1 ? ceilf(wanted) : 1) : TOP_MULTIPLE;
    return float_from_bits((float_bits(whole) + 0xffff) & 0xffff0000U);
}

#endif
