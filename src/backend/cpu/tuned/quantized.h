/* Matmul with quantized weights: INT8, INT4 and FP4 by integer dot products with int8 activations
 * (VNNI, vpmaddubsw, NEON's sdot or AMX).
 *
 * The loop is weight-stationary, since unpacking is the cost that floats don't have: a few weights
 * are unpacked once and held in registers while every token passes by, and the accumulators stay in
 * L1. A single token keeps its accumulators in registers instead. */
#ifndef BERTH_BACKEND_CPU_TUNED_QUANTIZED_H
#define BERTH_BACKEND_CPU_TUNED_QUANTIZED_H

#include "backend/cpu/rounding.h"
#include "backend/cpu/tuned/tile.h"

/* One block of one token, quantized. */
typedef struct input_block {
    int8_t codes[BLOCK];
    /* What each group's accumulator starts from: the compensation for weights that are stored
     * unsigned. Against 4-bit integers there is one group, and the second is for
     * `winograd_block`. */
    int32_t starts[2];
    float multiples[2]; /* of each group; with NARROW_SUMS its bits are the integer, twice over */
    float total;        /* of the codes times their multiples, for weights with zero points */
} input_block;

_Static_assert(sizeof(input_block) <= 2 * BLOCK, "matmul_token_limit allows two bytes an input");

/* Quantizes a row, times `scale` and `weights` if there are any, into every `stride`th block.
 * Returns the token's scale. */
float DOTTED(quantize_input)(input_block *to, size_t stride, weight_codes codes, const float *row,
                             size_t count, rms_norm norm, float scale);

/* Multiplies one output tile. `input` is [blocks][tokens]. `next` is the output tile to prefetch.
 */
void DOTTED(multiply_integers)(const matrix *weights, const char *out_tile, const char *next,
                               const input_block *input, size_t tokens, float (*sums)[OUT_TILE]);

#endif
