/* Online softmax, as in FlashAttention. Each block of ATTENTION_BLOCK positions has a softmax of
 * its own, so any thread can compute it. Merging the blocks in order of position gives the same
 * bits in prefill, decode and split-KV. */
#ifndef BERTH_BACKEND_CPU_SOFTMAX_H
#define BERTH_BACKEND_CPU_SOFTMAX_H

#include "base/arithmetic.h"

typedef struct softmax {
    float peak;  /* the highest score */
    float total; /* of e^(score - peak) */
} softmax;

#define EMPTY_SOFTMAX ((softmax){.peak = -INFINITY})

/* e^x within 2 ulp, for a score less its block's peak. It is 0 below -87, and keeps NaN. Attention
 * needs one for every score, so this is `exponential` with fused steps and no upper bound. */
static inline float softmax_weight(float x) {
    const float shifter = 0x1.8p23F + 127; /* leaves the power's biased exponent in the low bits */
    float shifted = fmaf(x, 1.44269504F, shifter), twos = shifted - shifter;
    float r = fmaf(twos, -0x1.0bfbe8p-15F, fmaf(twos, -0x1.62ep-1F, x)), square = r * r;
    float high = fmaf(square, fmaf(r, 1.0F / 5040, 1.0F / 720), fmaf(r, 1.0F / 120, 1.0F / 24));
    float series = fmaf(square, fmaf(square, high, fmaf(r, 1.0F / 6, 0.5F)), r);
    float power = float_from_bits(float_bits(shifted) << 23);
    return float_from_bits(choose_bits(x < -87.0F, 0, float_bits(fmaf(series, power, power))));
}

/* Merges a block's softmax and weighted values into those before it, rescaling both to the new
 * peak. */
static inline void softmax_merge(softmax *all, float *restrict sums, softmax block,
                                 const float *restrict block_sums, size_t count) {
    float peak = block.peak > all->peak ? block.peak : all->peak;
    float before = exponential(all->peak - peak), now = exponential(block.peak - peak);
    *all = (softmax){.peak = peak, .total = all->total * before + block.total * now};
    for (size_t i = 0; i < count; i++)
        sums[i] = sums[i] * before + block_sums[i] * now;
}

#endif
