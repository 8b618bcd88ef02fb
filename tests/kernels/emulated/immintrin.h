/* The AVX-512 and VNNI intrinsics that the kernels use, and those beside them, a lane at a time. */
#ifndef BERTH_TESTS_EMULATED_IMMINTRIN_H
#define BERTH_TESTS_EMULATED_IMMINTRIN_H

#include <math.h>

#include "base/floats.h"
#include "tiles.h"

#ifdef __AVX512F__
#define WIDTH 16
#else
#define WIDTH 8
#endif

typedef float emulated_floats __attribute__((vector_size(WIDTH * 4)));
typedef int32_t emulated_ints __attribute__((vector_size(WIDTH * 4)));
typedef int16_t emulated_pairs __attribute__((vector_size(WIDTH * 4)));
typedef int8_t emulated_bytes __attribute__((vector_size(WIDTH * 4)));
typedef int32_t emulated_quad __attribute__((vector_size(16)));
typedef int16_t emulated_shorts __attribute__((vector_size(WIDTH * 2)));

/* Defines a function whose result has `value` in lane i. */
#define LANEWISE(type, name, parameters, value)                                                    \
    static inline type name parameters {                                                           \
        type result = {0};                                                                         \
        for (size_t i = 0; i < sizeof result / sizeof result[0]; i++)                              \
            result[i] = (value);                                                                   \
        return result;                                                                             \
    }

static inline int two_products(emulated_ints unsigned_bytes, emulated_ints signed_bytes,
                               size_t pair) {
    emulated_bytes a = (emulated_bytes)unsigned_bytes, b = (emulated_bytes)signed_bytes;
    return (uint8_t)a[2 * pair] * b[2 * pair] + (uint8_t)a[2 * pair + 1] * b[2 * pair + 1];
}

static inline int16_t saturated(int value) {
    return (int16_t)(value > INT16_MAX ? INT16_MAX : value < INT16_MIN ? INT16_MIN : value);
}

static inline int16_t short_at(const void *shorts, size_t index) {
    int16_t value;
    memcpy(&value, (const char *)shorts + index * sizeof value, sizeof value);
    return value;
}

LANEWISE(emulated_floats, emulate_fma, (emulated_floats a, emulated_floats b, emulated_floats sum),
         fmaf(a[i], b[i], sum[i]))
LANEWISE(emulated_floats, emulate_min, (emulated_floats a, emulated_floats b),
         a[i] < b[i] ? a[i] : b[i])
LANEWISE(emulated_floats, emulate_max, (emulated_floats a, emulated_floats b),
         a[i] > b[i] ? a[i] : b[i])
LANEWISE(emulated_quad, emulate_quad_max, (emulated_quad a, emulated_quad b),
         a[i] > b[i] ? a[i] : b[i])
LANEWISE(emulated_floats, emulate_splat, (float value), value)
LANEWISE(emulated_floats, emulate_widen, (emulated_shorts halves),
         float16_widen((uint16_t)halves[i]))
LANEWISE(emulated_shorts, emulate_load, (const void *at), short_at(at, i))
LANEWISE(emulated_shorts, emulate_extend_bytes, (const void *at), (int16_t)((const int8_t *)at)[i])
LANEWISE(emulated_pairs, emulate_extend_all_bytes, (emulated_shorts bytes),
         (int16_t)((const int8_t *)&bytes)[i])
LANEWISE(emulated_ints, emulate_extend_shorts, (emulated_shorts shorts), shorts[i])
LANEWISE(emulated_pairs, emulate_maddubs, (emulated_ints a, emulated_ints b),
         saturated(two_products(a, b, i)))
LANEWISE(emulated_ints, emulate_madd, (emulated_ints a, emulated_ints b),
         short_at(&a, 2 * i) * short_at(&b, 2 * i) +
             short_at(&a, 2 * i + 1) * short_at(&b, 2 * i + 1))
LANEWISE(emulated_ints, emulate_dpbusd, (emulated_ints sum, emulated_ints a, emulated_ints b),
         sum[i] + two_products(a, b, 2 * i) + two_products(a, b, 2 * i + 1))

LANEWISE(emulated_bytes, emulate_look_up, (emulated_ints table, emulated_ints indices),
         ((emulated_bytes)table)[i / 16 * 16 + (size_t)((emulated_bytes)indices)[i]])

/* NOLINTBEGIN(bugprone-reserved-identifier) */
#define __m128i emulated_quad
#define _mm_max_epi32 emulate_quad_max
#ifdef __AVX512F__
#define __m256i emulated_shorts
#define __m512i emulated_ints
#define _mm_loadu_si128(at) (at)
#define _mm256_loadu_si256 emulate_load
#define _mm256_cvtepi8_epi16 emulate_extend_bytes
#define _mm512_cvtepi8_epi16 emulate_extend_all_bytes
#define _mm512_cvtepi16_epi32 emulate_extend_shorts
#define _mm512_cvtph_ps emulate_widen
#define _mm512_fmadd_ps emulate_fma
#define _mm512_min_ps emulate_min
#define _mm512_max_ps emulate_max
#define _mm512_set1_ps emulate_splat
#define _mm512_maddubs_epi16 emulate_maddubs
#define _mm512_shuffle_epi8 emulate_look_up
#define _mm512_madd_epi16 emulate_madd
#define _mm512_dpbusd_epi32 emulate_dpbusd
#else
#define __m256i emulated_ints
#define _mm_loadl_epi64(at) (at)
#define _mm_loadu_si128 emulate_load
#define _mm_cvtepi8_epi16 emulate_extend_bytes
#define _mm256_cvtepi16_epi32 emulate_extend_shorts
#define _mm256_cvtph_ps(halves) emulate_widen((emulated_shorts)(halves))
#define _mm256_shuffle_epi8 emulate_look_up
#define _mm256_fmadd_ps emulate_fma
#define _mm256_set1_ps emulate_splat
#define _mm256_dpbusd_avx_epi32 emulate_dpbusd
#endif
/* NOLINTEND(bugprone-reserved-identifier) */

#endif
