/* The AVX-512 intrinsics that the kernels use, a lane at a time. */
#ifndef BERTH_TESTS_EMULATED_IMMINTRIN_H
#define BERTH_TESTS_EMULATED_IMMINTRIN_H

#include <math.h>

#include "base/floats.h"

typedef float sixteen_floats __attribute__((vector_size(64)));

static inline sixteen_floats emulate_fma(sixteen_floats a, sixteen_floats b, sixteen_floats sum) {
    for (int i = 0; i < 16; i++)
        sum[i] = fmaf(a[i], b[i], sum[i]);
    return sum;
}

static inline sixteen_floats emulate_splat(float value) {
    sixteen_floats all = {0};
    for (int i = 0; i < 16; i++)
        all[i] = value;
    return all;
}

static inline sixteen_floats emulate_widen(const void *halves) {
    sixteen_floats wide = {0};
    for (size_t i = 0; i < 16; i++)
        wide[i] = float_load(halves, BERTH_FLOAT16, i);
    return wide;
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
#define __m256i void
#define _mm256_loadu_si256(at) (at)
#define _mm512_cvtph_ps emulate_widen
#define _mm512_fmadd_ps emulate_fma
#define _mm512_set1_ps emulate_splat
/* NOLINTEND(bugprone-reserved-identifier) */

#endif
