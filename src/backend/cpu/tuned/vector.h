/* All that differs between instruction sets. The rest is the compiler's vector arithmetic. */
#ifndef BERTH_BACKEND_CPU_TUNED_VECTOR_H
#define BERTH_BACKEND_CPU_TUNED_VECTOR_H

#include <stdint.h>
#include <string.h>

#define INLINE __attribute__((always_inline)) static inline

/* ACCUMULATORS is how many registers a tile may keep its sums in; TILE_TOKENS its most tokens. */
#if defined(__AVX512F__)
#include <immintrin.h>
#define TUNED(name) avx512_##name
#define TUNED_NAME "avx512"
enum { LANES = 16, ACCUMULATORS = 24, TILE_TOKENS = 12 };
#define vector_fma(a, b, sum) _mm512_fmadd_ps(a, b, sum)
#define vector_splat(value) _mm512_set1_ps(value)
#define vector_load_float16(at) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(at)))

#elif defined(__AVX2__)
#include <immintrin.h>
#define TUNED(name) avx2_##name
#define TUNED_NAME "avx2"
enum { LANES = 8, ACCUMULATORS = 12, TILE_TOKENS = 6 };
#define vector_fma(a, b, sum) _mm256_fmadd_ps(a, b, sum)
#define vector_splat(value) _mm256_set1_ps(value)
#define vector_load_float16(at) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(at)))

#elif defined(__aarch64__)
#include <arm_neon.h>
#define TUNED(name) neon_##name
#define TUNED_NAME "neon"
enum { LANES = 4, ACCUMULATORS = 24, TILE_TOKENS = 6 };
#define vector_fma(a, b, sum) vfmaq_f32(sum, a, b)
#define vector_splat(value) vdupq_n_f32(value)
#define vector_load_float16(at) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)(at))))

#else
#error "the tuned kernels are built with the flags of an instruction set that they know"
#endif

typedef float vector __attribute__((vector_size(LANES * 4)));
typedef uint32_t word_vector __attribute__((vector_size(LANES * 4)));

INLINE vector vector_load(const void *at) {
    vector loaded;
    memcpy(&loaded, at, sizeof loaded);
    return loaded;
}

INLINE void vector_store(float *at, vector value) {
    memcpy(at, &value, sizeof value);
}

#endif
