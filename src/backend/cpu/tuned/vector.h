/* The SIMD layer: all that differs between AVX2, AVX-512 and NEON. The rest is the compiler's
 * vector arithmetic.
 *
 * ACCUMULATORS is how many registers a tile may keep its sums in, and TILE_TOKENS its most tokens.
 * HELD_VECTORS is how many vectors of outputs can keep a block of integer weights in registers.
 *
 * EACH_QUAD lists the first lane of every 128 bits, and within those `look_up_bytes` indexes a
 * table.
 *
 * `dot_step` multiplies the four bytes of each lane of unsigned weights by those of signed inputs,
 * and adds them to the lane's sum. With NARROW_SUMS a lane is two wrapping sums of 16 bits, which
 * `add_pairs` multiplies by two factors and adds. With SIGNED_DOTS the weights are signed too. */
#ifndef BERTH_BACKEND_CPU_TUNED_VECTOR_H
#define BERTH_BACKEND_CPU_TUNED_VECTOR_H

#include <stdint.h>
#include <string.h>

#ifdef __OPTIMIZE__
#define INLINE __attribute__((always_inline)) static inline
#else
#define INLINE static inline
#endif
#ifdef __SANITIZE_ADDRESS__ /* with a check at every access, unrolled code takes minutes to build  \
                             */
#define UNROLL
#define UNROLL_TWICE
#else
#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_TWICE _Pragma("GCC unroll 2")
#endif

/* The build names the set, and the set whose float kernels it shares. TUNED names a float kernel;
 * DOTTED one that also depends on the integer dot product. */
#define JOIN(set, name) set##_##name
#define NAME_IN(set, name) JOIN(set, name)
#define TUNED(name) NAME_IN(FLOAT_SET, name)
#define DOTTED(name) NAME_IN(KERNEL_SET, name)

/* E4M3, sign-extended and shifted left by 7, is under this mask a float16 of 1/256 its value. */
#define FP8_AS_FLOAT16 0xbf80

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, ACCUMULATORS = 24, TILE_TOKENS = 12, HELD_VECTORS = 2, SIGNED_DOTS = 0 };
#define vector_fma(a, b, sum) _mm512_fmadd_ps(a, b, sum)
#define vector_min(a, b) _mm512_min_ps(a, b)
#define vector_max(a, b) _mm512_max_ps(a, b)
#define vector_splat(value) _mm512_set1_ps(value)
#define vector_load_float16(at) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(at)))
#define vector_from_float16(halves) _mm512_cvtph_ps((__m256i)(halves))
#define shorts_load_bytes(at) _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(at)))
#define pairs_load_bytes(at) _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)(at)))
#define ints_load_shorts(at)                                                                       \
    (int_vector) _mm512_cvtepi16_epi32(_mm256_loadu_si256((const __m256i *)(at)))
#define quad_max(a, b) _mm_max_epi32((__m128i)(a), (__m128i)(b))
#define look_up_bytes(table, indices) _mm512_shuffle_epi8((__m512i)(table), (__m512i)(indices))
#define EACH_QUAD(X) X(0), X(4), X(8), X(12)
#ifdef __AVX512VNNI__
#define dot_step(sum, w, x) _mm512_dpbusd_epi32((__m512i)(sum), (__m512i)(w), (__m512i)(x))
#else
#define dot_pairs(w, x) _mm512_maddubs_epi16((__m512i)(w), (__m512i)(x))
#define add_pairs(a, b) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#endif

#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, ACCUMULATORS = 12, TILE_TOKENS = 6, HELD_VECTORS = 1, SIGNED_DOTS = 0 };
#define vector_fma(a, b, sum) _mm256_fmadd_ps(a, b, sum)
#define vector_min(a, b) _mm256_min_ps(a, b)
#define vector_max(a, b) _mm256_max_ps(a, b)
#define vector_splat(value) _mm256_set1_ps(value)
#define vector_load_float16(at) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(at)))
#define vector_from_float16(halves) _mm256_cvtph_ps((__m128i)(halves))
#define shorts_load_bytes(at) _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)(at)))
#define pairs_load_bytes(at) _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(at)))
#define ints_load_shorts(at)                                                                       \
    (int_vector) _mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)(at)))
#define quad_max(a, b) _mm_max_epi32((__m128i)(a), (__m128i)(b))
#define look_up_bytes(table, indices) _mm256_shuffle_epi8((__m256i)(table), (__m256i)(indices))
#define EACH_QUAD(X) X(0), X(4)
#ifdef __AVXVNNI__
#define dot_step(sum, w, x) _mm256_dpbusd_avx_epi32((__m256i)(sum), (__m256i)(w), (__m256i)(x))
#else
#define dot_pairs(w, x) _mm256_maddubs_epi16((__m256i)(w), (__m256i)(x))
#define add_pairs(a, b) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#endif

#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, ACCUMULATORS = 24, TILE_TOKENS = 6, HELD_VECTORS = 2, SIGNED_DOTS = 1 };
#define vector_fma(a, b, sum) vfmaq_f32(sum, a, b)
#define vector_min(a, b) vminq_f32(a, b)
#define vector_max(a, b) vmaxq_f32(a, b)
#define vector_splat(value) vdupq_n_f32(value)
#define vector_load_float16(at) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)(at))))
#define vector_from_float16(halves) vcvt_f32_f16((float16x4_t)(halves))
#define shorts_load_bytes(at) vget_low_s16(vmovl_s8((int8x8_t)vld1_dup_u32((const uint32_t *)(at))))
#define pairs_load_bytes(at) vmovl_s8(vld1_s8((const int8_t *)(at)))
#define ints_load_shorts(at) vmovl_s16(vld1_s16((const int16_t *)(at)))
#define quad_max(a, b) vmaxq_s32(a, b)
#define look_up_bytes(table, indices) vqtbl1q_u8((uint8x16_t)(table), (uint8x16_t)(indices))
#define EACH_QUAD(X) X(0)
#define dot_step(sum, w, x)                                                                        \
    vpadalq_s16(sum,                                                                               \
                vpaddq_s16(vmull_s8(vget_low_s8((int8x16_t)(w)), vget_low_s8((int8x16_t)(x))),     \
                           vmull_high_s8((int8x16_t)(w), (int8x16_t)(x))))

#else
#error "the tuned kernels are built with the flags of an instruction set that they know"
#endif

typedef float vector __attribute__((vector_size(LANES * 4)));
typedef uint32_t word_vector __attribute__((vector_size(LANES * 4)));
typedef int32_t int_vector __attribute__((vector_size(LANES * 4)));
typedef uint16_t pair_vector __attribute__((vector_size(LANES * 4)));
typedef uint8_t byte_vector __attribute__((vector_size(LANES * 4)));
typedef uint16_t short_vector __attribute__((vector_size(LANES * 2)));

/* With ROUNDED_INPUTS, `pair_step` adds the two bfloat16 products of each lane to its sum. */
#ifdef __AVX512BF16__
enum { ROUNDED_INPUTS = 1 };
#define pair_step(sum, w, x) _mm512_dpbf16_ps(sum, (__m512bh)(w), (__m512bh)(x))
#else
enum { ROUNDED_INPUTS = 0 };
#define pair_step(sum, w, x) ((void)(w), (void)(x), (sum))
#endif

/* With HAS_AMX, bfloat16 weights go to amx.c, and integers for many tokens to amx_integers.c. */
#ifdef WITH_AMX
enum { HAS_AMX = 1 };
#else
enum { HAS_AMX = 0 };
#endif

#ifdef dot_pairs
enum { NARROW_SUMS = 1 };
#define dot_step(sum, w, x) ((pair_vector)(sum) + (pair_vector)dot_pairs(w, x))
#else
enum { NARROW_SUMS = 0 };
#endif

/* AVX2 has no register to spare, and its processors look the least far ahead. PIN keeps the
 * compiler from regrouping a chain of integer sums, PIN_AFTER from using one value before another
 * is made, `add_product` from moving a sum about, and `keep_high_halves` and `keep_fp8_bits` from
 * holding on to their masks. */
#if defined(__AVX2__) && !defined(__AVX512F__) && defined(__OPTIMIZE__)
static const int_vector high_halves = {-65536, -65536, -65536, -65536,
                                       -65536, -65536, -65536, -65536};
#define FOUR(value) value, value, value, value
static const pair_vector fp8_bits = {FOUR(FP8_AS_FLOAT16), FOUR(FP8_AS_FLOAT16),
                                     FOUR(FP8_AS_FLOAT16), FOUR(FP8_AS_FLOAT16)};
#define PIN_AFTER(value, first) __asm__ volatile("" : "+x"(first), "+x"(value))
#define PIN(value) __asm__("" : "+x"(value))
#define add_product(sum, a, b)                                                                     \
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#define keep_high_halves(words) __asm__("vpand %1, %0, %0" : "+x"(words) : "m"(high_halves))
#define keep_fp8_bits(halves) __asm__("vpand %1, %0, %0" : "+x"(halves) : "m"(fp8_bits))
#else
#define PIN_AFTER(value, first) (void)(value)
#define PIN(value) (void)(value)
#define add_product(sum, a, b) ((sum) = vector_fma(a, b, sum))
#define keep_high_halves(words) ((words) &= 0xffff0000U)
#define keep_fp8_bits(halves) ((halves) &= FP8_AS_FLOAT16)
#endif

enum { CACHE_LINE = 64 };

/* Into L2, which can have more misses outstanding than L1. */
INLINE void prefetch_bytes(const char *at, size_t bytes) {
    for (size_t i = 0; i < bytes; i += CACHE_LINE)
        __builtin_prefetch(at + i, 0, 2);
}

INLINE vector vector_load(const void *at) {
    vector loaded;
    memcpy(&loaded, at, sizeof loaded);
    return loaded;
}

INLINE void vector_store(void *at, vector value) {
    memcpy(at, &value, sizeof value);
}

INLINE int_vector splat_word(const void *at) {
    int32_t word;
    memcpy(&word, at, sizeof word);
    return (int_vector){0} + word;
}

/* `dot_step` with the inputs of step `step` in every lane. */
INLINE int_vector dot_inputs(int_vector sum, byte_vector weights, const int8_t *inputs,
                             size_t step) {
#ifdef __ARM_FEATURE_DOTPROD
    int8x16_t w = (int8x16_t)weights, x = vld1q_s8(inputs + step / 4 * 16);
    return step % 4 == 0   ? vdotq_laneq_s32(sum, w, x, 0)
           : step % 4 == 1 ? vdotq_laneq_s32(sum, w, x, 1)
           : step % 4 == 2 ? vdotq_laneq_s32(sum, w, x, 2)
                           : vdotq_laneq_s32(sum, w, x, 3);
#else
    return (int_vector)dot_step(sum, weights, splat_word(inputs + step * 4));
#endif
}

INLINE vector vector_load_bfloat16(const void *at) {
    return (vector)((word_vector)ints_load_shorts(at) << 16);
}

/* Within every 128 bits, ZIP interleaves the first two lanes of `a` and `b`, or the last two.
 * ZIP_HALVES does the same with the 16-bit halves of those lanes. */
#define LOW_LANES(at) (at), LANES + (at), (at) + 1, LANES + (at) + 1
#define HIGH_LANES(at) LOW_LANES((at) + 2)
#define HALVES_OF(at) 2 * (at), 2 * (LANES + (at)), 2 * (at) + 1, 2 * (LANES + (at)) + 1
#define LOW_HALVES(at) HALVES_OF(at), HALVES_OF((at) + 1)
#define HIGH_HALVES(at) LOW_HALVES((at) + 2)
#ifdef __clang__
#define SHUFFLE(indices, a, b, lanes) __builtin_shufflevector(a, b, EACH_QUAD(lanes))
#else
#define SHUFFLE(indices, a, b, lanes) __builtin_shuffle(a, b, (indices){EACH_QUAD(lanes)})
#endif
#define ZIP(a, b, lanes) SHUFFLE(int_vector, a, b, lanes)
#define ZIP_HALVES(a, b, lanes)                                                                    \
    (vector) SHUFFLE(pair_vector, (pair_vector)(a), (pair_vector)(b), lanes)

INLINE vector vector_load_as(berth_dtype dtype, const void *at) {
    if (dtype == BERTH_FLOAT32)
        return vector_load(at);
    if (dtype == BERTH_FLOAT16)
        return vector_load_float16(at);
    return vector_load_bfloat16(at);
}

/* Code 0 gives 0, and not 2^-127. */
INLINE vector vector_load_e8m0(const void *at) {
    short_vector halves = (short_vector)shorts_load_bytes(at) << 7 & 0x7f80;
    return vector_load_bfloat16(&halves);
}

/* 1/256 of the values. */
INLINE vector vector_load_fp8(const void *at) {
    return vector_from_float16((short_vector)shorts_load_bytes(at) << 7 & FP8_AS_FLOAT16);
}

#endif
