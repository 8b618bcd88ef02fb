#include "app/bench/loops.h"

#include <stdint.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

/* Defines the loops for vectors of BYTES. CHAINS must cover the latency of a multiply-add times the
 * units that can start one, and still fit in the registers. The volatile operands and sinks keep
 * the compiler from computing the results ahead, or not at all. */
/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses): TARGET is an attribute. */
#define DEFINE_LOOPS(NAME, TARGET, BYTES, CHAINS, MULTIPLY_ADD)                                    \
    TARGET static void read_##NAME(const char *memory, size_t streams, size_t length) {            \
        typedef uint64_t words __attribute__((vector_size(BYTES), may_alias));                     \
        words sum = {0};                                                                           \
        for (size_t offset = 0; offset < length; offset += LINE_BYTES)                             \
            for (size_t stream = 0; stream < streams; stream++) {                                  \
                const words *line = (const words *)(memory + stream * length + offset);            \
                for (size_t i = 0; i < LINE_BYTES / (BYTES); i++)                                  \
                    sum ^= line[i];                                                                \
            }                                                                                      \
        volatile words sink = sum;                                                                 \
        (void)sink;                                                                                \
    }                                                                                              \
                                                                                                   \
    TARGET static size_t multiply_add_##NAME(size_t rounds) {                                      \
        typedef float floats __attribute__((vector_size(BYTES)));                                  \
        volatile floats opaque = (floats){0} + 0.5f;                                               \
        floats factor = opaque, sums[CHAINS];                                                      \
        _Pragma("GCC unroll 32") for (size_t i = 0; i < (CHAINS); i++)                             \
            sums[i] = opaque;                                                                      \
        for (size_t round = 0; round < rounds; round++)                                            \
            _Pragma("GCC unroll 32") for (size_t i = 0; i < (CHAINS); i++)                         \
                sums[i] = MULTIPLY_ADD(sums[i], factor);                                           \
        _Pragma("GCC unroll 32") for (size_t i = 0; i < (CHAINS); i++)                             \
            opaque = sums[i];                                                                      \
        return rounds * (CHAINS) * ((BYTES) / sizeof(float)) * 2;                                  \
    }                                                                                              \
                                                                                                   \
    static const loops NAME##_loops = {#NAME, read_##NAME, multiply_add_##NAME}
/* NOLINTEND(bugprone-macro-parentheses) */
/* clang-format on */

#if defined(__x86_64__)
#define FUSED_512(sum, factor) _mm512_fmadd_ps(factor, factor, sum)
#define FUSED_256(sum, factor) _mm256_fmadd_ps(factor, factor, sum)
DEFINE_LOOPS(avx512, __attribute__((target("avx512f"))), 64, 16, FUSED_512);
DEFINE_LOOPS(avx2, __attribute__((target("avx2,fma"))), 32, 12, FUSED_256);
#endif

#if defined(__aarch64__)
#define FUSED_128(sum, factor) vfmaq_f32(sum, factor, factor)
DEFINE_LOOPS(neon, , 16, 24, FUSED_128);
#else
/* Here the product must depend on the sum, or it would be moved out of the loop. */
#define UNFUSED(sum, factor) ((sum) * (factor) + (factor))
DEFINE_LOOPS(generic, , 16, 12, UNFUSED);
#endif

const loops *widest_loops(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f"))
        return &avx512_loops;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &avx2_loops;
#endif
#if defined(__aarch64__)
    return &neon_loops;
#else
    return &generic_loops;
#endif
}
