/* Deterministic exp, SiLU and RMSNorm, whose bits are the same on every processor and at every
 * vector width. Each function is plain multiplies and adds in a fixed order, written so that loops
 * over it vectorize. */
#ifndef BERTH_BASE_ARITHMETIC_H
#define BERTH_BASE_ARITHMETIC_H

#include <math.h>

#include "base/floats.h"

/* A long sum is kept as this many partial sums, with term i in sum i mod 16. */
enum { SUM_LANES = 16 };

static inline float lanes_total(float lanes[SUM_LANES]) {
    for (size_t half = SUM_LANES / 2; half > 0; half /= 2)
        for (size_t i = 0; i < half; i++)
            lanes[i] += lanes[i + half];
    return lanes[0];
}

/* e^x within 2 ulp. It is 0 below -87, stops growing at 88, and keeps NaN. */
static inline float exponential(float x) {
    const float shifter = 0x1.8p23F; /* adding it leaves the nearest integer in the low bits */
    float bounded = float_from_bits(choose_bits(x > 88.0F, float_bits(88.0F), float_bits(x)));
    float shifted = bounded * 1.44269504F + shifter;
    float twos = shifted - shifter;
    float r = bounded - twos * 0x1.62ep-1F - twos * 0x1.0bfbe8p-15F; /* ln 2, in two parts */
    float series = 1.0F / 720 + r * (1.0F / 5040);
    series = 1.0F / 24 + r * (1.0F / 120 + r * series);
    series = 1.0F + (r + r * r * (0.5F + r * (1.0F / 6 + r * series)));
    float power = float_from_bits((float_bits(shifted) + 127) << 23);
    return float_from_bits(choose_bits(x < -87.0F, 0, float_bits(series * power)));
}

static inline float silu(float x) {
    return x / (1.0F + exponential(-x));
}

static inline float sum_of_squares(const float *values, size_t count) {
    float lanes[SUM_LANES] = {0};
    size_t whole = count / SUM_LANES * SUM_LANES;
    for (size_t i = 0; i < whole; i += SUM_LANES)
#pragma GCC unroll 1
        for (size_t lane = 0; lane < SUM_LANES; lane++)
            lanes[lane] += values[i + lane] * values[i + lane];
    for (size_t i = whole; i < count; i++)
        lanes[i - whole] += values[i] * values[i];
    return lanes_total(lanes);
}

/* What RMSNorm multiplies by. */
static inline float inverse_rms(const float *values, size_t count, float epsilon) {
    return 1.0F / sqrtf(sum_of_squares(values, count) / (float)count + epsilon);
}

/* Keeps NaN. */
static inline float relu(float x) {
    return float_from_bits(choose_bits(x < 0, 0, float_bits(x)));
}

static inline float squared_relu(float x) {
    return relu(x) * relu(x);
}

/* ln(1 + e^x). The logarithm of 1 + e, for e up to 1, is twice the atanh of e / (2 + e). */
static inline float softplus(float x) {
    float e = exponential(-fabsf(x)), s = e / (2.0F + e), t = s * s;
    float series = 1.0F / 9 + t * (1.0F / 11 + t * (1.0F / 13 + t * (1.0F / 15)));
    series = 1.0F + t * (1.0F / 3 + t * (1.0F / 5 + t * (1.0F / 7 + t * series)));
    return (x > 0 ? x : 0) + 2.0F * s * series;
}

static inline float sigmoid(float x) {
    return 1.0F / (1.0F + exponential(-x));
}

#endif
