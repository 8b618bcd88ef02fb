/* The rules by which weights and activations become integers. The plain code and the tuned code
 * both follow them, to the bit. */
#ifndef BERTH_BACKEND_CPU_ROUNDING_H
#define BERTH_BACKEND_CPU_ROUNDING_H

#include "backend/cpu/panel.h"

/* Adding it rounds to the nearest integer, which then lies in the low bits. */
#define ROUNDER 0x1.8p23F

/* A group of weights tries a few scales, and keeps the one with the least squared error. Each puts
 * the weight of largest magnitude this many steps below zero, the side that has one more code. */
enum { SCALE_TRIALS = 3 };

static inline float trial_reach(weight_codes codes, size_t trial) {
    return codes == CODES_UINT4 ? 8.45F - 0.6F * (float)trial : 127.9F - (float)trial;
}

/* Quantizes at most a panel's rows to any format, in plain C. False if a value isn't finite. */
bool quantize_panel(char *to, const matrix *shape, size_t rows, const char *source,
                    berth_dtype source_dtype);

/* The activations of a token that share a scale. Against 8-bit weights their scale must also keep
 * AVX2's 16-bit sums from overflowing (see `reach_of` in reference.c), and the smaller group wins
 * back the precision that this costs. */
static inline size_t input_group(weight_codes codes) {
    return codes == CODES_INT8 ? BLOCK / 2 : BLOCK;
}

#define INPUT_STEPS 127.0F
#define LEAST_REACH 0x1p-60F      /* so that a scale has an inverse */
#define EIGHT_INPUTS_SHARE 0.505F /* 127 / 0.505 + 4 < 256 */

#endif
