/* CPU feature detection: which kernel sets this processor runs. Also the cache blocking of matmuls,
 * and the workspace that it needs. */
#include "backend/cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Not every compiler's __builtin_cpu_supports knows these. */
enum { AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5 };

static bool has_extension(unsigned extension) {
    unsigned features = 0, unused;
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    return features & extension;
}

static bool has_amx(void) {
    enum { AMX_BF16 = 1 << 22, AMX_INT8 = 1 << 25 };
    unsigned features = 0, unused;
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
    return features & AMX_BF16 && features & AMX_INT8;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

const kernel_set *kernels_available(size_t index) {
    const kernel_set *sets[7];
    size_t count = 0;
#if defined(__x86_64__)
    /* Every processor with AVX2 and FMA also converts float16. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512bw");
    bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    /* vdpbf16ps is faster than two FMAs on AMD's cores, and not on Intel's. */
    bool pairs = vnni && has_extension(AVX512_BF16), pairs_gain = __builtin_cpu_is("amd");
    if (vnni && has_amx())
        sets[count++] = &amx_bf16_kernels;
    if (pairs && pairs_gain)
        sets[count++] = &avx512_bf16_kernels;
    if (vnni)
        sets[count++] = &avx512_vnni_kernels;
    if (pairs && !pairs_gain)
        sets[count++] = &avx512_bf16_kernels;
    if (avx512)
        sets[count++] = &avx512_kernels;
    if (avx2 && has_extension(AVX_VNNI))
        sets[count++] = &avx2_vnni_kernels;
    if (avx2)
        sets[count++] = &avx2_kernels;
#elif defined(__aarch64__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
        sets[count++] = &neon_dot_kernels;
    sets[count++] = &neon_kernels;
#endif
    sets[count++] = &reference_kernels;
    return index < count ? sets[index] : NULL;
}

/* Linux keeps AMX from a process until it asks, since the tile registers enlarge every signal's
 * frame. Older headers lack the names. */
bool kernels_enable(const kernel_set *kernels) {
#if defined(__x86_64__)
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return !kernels->uses_amx || syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return !kernels->uses_amx;
#endif
}

/* Cache blocking. A part's inputs are read again for every panel, so they should stay in a core's
 * L2 cache. But each part streams the weights anew, and too few tokens would wait for memory. */
static const size_t cached_input_bytes = 384 * KIB;
enum { FEWEST_MATMUL_TOKENS = 24 };

/* Against integer weights a token's input is int8 and takes under half the room, but its
 * accumulators must stay in L1. */
enum { MOST_INTEGER_TOKENS = 72 };

size_t matmul_token_limit(const kernel_set *kernels, const matmul *job) {
    weight_format first = job->weights.format;
    weight_format second = job->epilogue == EPILOGUE_SWIGLU ? job->up.format : first;
    bool integers = codes_are_integers(first.codes) && codes_are_integers(second.codes);
    bool halves = kernels->uses_amx && is_bfloat16(first) && is_bfloat16(second);
    size_t token_bytes =
        round_up(job->weights.columns, BLOCK) * (integers || halves ? 2 : sizeof(float));
    size_t fit = size_max(cached_input_bytes / token_bytes / 12 * 12, FEWEST_MATMUL_TOKENS);
    return size_min(fit, integers ? MOST_INTEGER_TOKENS : MAX_MATMUL_TOKENS);
}

size_t kernels_workspace_bytes(size_t columns) {
    size_t fewest = FEWEST_MATMUL_TOKENS * round_up(columns, BLOCK) * sizeof(float);
    size_t sums = (size_t)MAX_MATMUL_TOKENS * (2 * OUT_TILE + 1) * sizeof(float);
    return size_max(cached_input_bytes, fewest) + sums + 64; /* the other kernels need less */
}
