/* The floats of 8 and 4 bits that quantized weights use: E4M3, E8M0 and E2M1. Also the rules by
 * which floats become MXFP4 and NVFP4. The CPU and the GPU both compile this, and so agree to the
 * bit. Loops over these functions vectorize. */
#ifndef BERTH_BACKEND_MINIFLOATS_H
#define BERTH_BACKEND_MINIFLOATS_H

#include <float.h>
#include <math.h>

#include "backend/op.h"
#include "base/floats.h"

/* Rounds a size to a format with `fraction` bits after the point, to nearest even. Its least normal
 * number is 2^-least, and `size` is not past its greatest. */
static inline uint32_t minifloat_code(float size, uint32_t fraction, uint32_t least) {
    uint32_t bits = float_bits(size), dropped = 23 - fraction;
    uint32_t half = (1U << (dropped - 1)) - 1 + (bits >> dropped & 1);
    uint32_t normal = (bits - ((126 - least) << 23) + half) >> dropped;
    /* Floats next to this one are as far apart as the format's subnormals. */
    uint32_t rounder = (127 + dropped - least) << 23;
    uint32_t subnormal = float_bits(size + float_from_bits(rounder)) - rounder;
    return choose_bits(bits < (127 - least) << 23, subnormal, normal);
}

static inline float saturated_size(float value, float greatest) {
    uint32_t size = float_bits(value) & 0x7fffffff;
    return float_from_bits(choose_bits(size < float_bits(greatest), size, float_bits(greatest)));
}

static inline uint32_t e4m3_narrow(float value) {
    return minifloat_code(saturated_size(value, 448), 3, 6) | (float_bits(value) >> 24 & 0x80);
}

static inline float e4m3_widen(uint32_t code) {
    float value = float16_widen((uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7)) * 256;
    return (code & 0x7f) == 0x7f ? float_from_bits(0x7fc00000) : value;
}

/* 2^(code - 127). */
static inline float e8m0_widen(uint32_t code) {
    return float_from_bits(code == 255 ? 0x7fc00000 : code == 0 ? 1U << 22 : code << 23);
}

/* E2M1 has a sign, and the sizes 0, 0.5, 1, 1.5, 2, 3, 4 and 6. */
static inline uint32_t e2m1_narrow(float value) {
    return minifloat_code(saturated_size(value, 6), 1, 0) | (float_bits(value) >> 28 & 8);
}

static inline float e2m1_widen(uint32_t code) {
    uint32_t size = code & 7;
    uint32_t bits = choose_bits(size < 2, size * (126U << 23), (size + 252) << 22);
    return float_from_bits(bits | (code & 8) << 28);
}

/* A scale of one byte. Checkpoints also call E8M0 uint8. */
static inline float byte_scale_widen(berth_dtype dtype, uint32_t code) {
    return dtype == BERTH_FLOAT8_E4M3 ? e4m3_widen(code) : e8m0_widen(code);
}

static inline size_t scale_size(berth_dtype dtype) {
    return dtype_is_float(dtype) ? dtype_size(dtype) : 1;
}

/* NVFP4's second level of scale. ModelOpt's multiplies, and compressed-tensors' divides. A divisor
 * is stored negated, since its reciprocal would be rounded. */
static inline float with_row_scale(float value, float row_scale) {
    return row_scale < 0 ? value / -row_scale : value * row_scale;
}

/* ---- Quantizing. A `peak` is the largest magnitude in a row or in a group ---- */

static inline float nvfp4_row_scale(float peak) {
    return peak / (6 * 448);
}

static inline float inverse_or_zero(float scale) {
    return fabsf(scale) >= FLT_MIN ? 1 / scale : 0;
}

/* MXFP4 takes the least power of two that clips nothing. So weights that were once MXFP4 keep their
 * values. */
static inline uint32_t fp4_scale_code(weight_codes codes, float peak, float row_scale) {
    if (codes == CODES_NVFP4)
        return e4m3_narrow(peak / 6 * inverse_or_zero(row_scale));
    uint32_t exponent = (float_bits(peak) + 0x3fffff) >> 23; /* one more from just over 1.5 */
    return exponent < 3 ? 1 : exponent > 254 ? 252 : exponent - 2;
}

#endif
