/* Stands in for src/backend/gpu/vendor/device.cuh, which says what each of these does. */
#ifndef BERTH_TESTS_GPU_EMULATION_DEVICE_CUH
#define BERTH_TESTS_GPU_EMULATION_DEVICE_CUH

#include <math.h>

#define restrict __restrict__
#include "base/floats.h"
#include "fibers.h"

#define ON_DEVICE
#define DEVICE static inline
#define LOOP_HINT(words)
#define KERNEL(name, arguments, threads, blocks) static void name(const arguments &job)
#define HAS_WIDE_MULTIPLY 1

struct alignas(16) unit {
    uint32_t word[4];
};

DEVICE uint32_t thread_index() {
    return emulated.thread;
}

DEVICE uint32_t block_threads() {
    return emulated.threads;
}

DEVICE uint32_t block_index() {
    return emulated.block;
}

DEVICE uint32_t grid_blocks() {
    return emulated.blocks;
}

DEVICE char *shared_memory() {
    return emulated.shared;
}

DEVICE void block_barrier() {
    emulated_barrier();
}

DEVICE void warp_barrier() {
    emulated_meet(nullptr, nullptr);
}

DEVICE uint32_t shuffle(uint32_t value, uint32_t from_lane) {
    uint32_t operands[3] = {value, from_lane};
    emulated_meet(emulated_shuffle, operands);
    return operands[2];
}

DEVICE uint32_t warp_max(uint32_t value) {
    uint32_t operands[3] = {value};
    emulated_meet(emulated_max, operands);
    return operands[2];
}

DEVICE void await_inputs() {
    emulated.has_waited = true;
}

template <typename T> DEVICE T atomic_exchange(T *at, uint64_t value) {
    T before = *at;
    *at = (T)value;
    return before;
}

template <typename T> DEVICE T atomic_add(T *at, T value) {
    return atomic_exchange(at, *at + value);
}

DEVICE void device_fence() {
}

template <typename T> DEVICE T load_fresh(const T *at) {
    return *at;
}

/* A device faults on a misaligned access, and the host would not. */
template <typename T> DEVICE T load_aligned(const void *at) {
    if ((uintptr_t)at % sizeof(T) != 0)
        emulated_require(false, "an address is misaligned");
    return *(const T *)at;
}

template <size_t WORDS> DEVICE void load_once(uint32_t (&to)[WORDS], const void *at) {
    struct run {
        uint32_t word[WORDS];
    };
    *(run *)to = load_aligned<run>(at);
}

DEVICE void prefetch(const void *at) {
    (void)*(const volatile char *)at;
}

DEVICE unit load_shared(const void *at) {
    if ((size_t)((const char *)at - emulated.shared) >= emulated.shared_bytes)
        emulated_require(false, "an address is not in shared memory");
    return load_aligned<unit>(at);
}

DEVICE void copy_async(void *to, const void *from) {
    unit bytes = load_aligned<unit>(from);
    load_shared(to);
    emulated_copy(to, &bytes);
}

DEVICE void commit_copies() {
    emulated_commit();
}

template <int PENDING> DEVICE void await_copies() {
    emulated_await(PENDING);
}

template <berth_dtype DTYPE> DEVICE uint32_t pair_of(float low, float high) {
    auto narrow = DTYPE == BERTH_BFLOAT16 ? bfloat16_narrow : float16_narrow;
    return (uint32_t)narrow(high) << 16 | narrow(low);
}

DEVICE float from_half(uint16_t half) {
    return float16_widen(half);
}

DEVICE uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
    return emulated_pair_fma(a, b, c);
}

DEVICE uint32_t mask_and_set(uint32_t bits, uint32_t mask, uint32_t set) {
    return (bits & mask) | set;
}

DEVICE float power_of_two(float exponent) {
    return exponent < -126 ? 0 : exp2f(exponent);
}

DEVICE float reciprocal(float value) {
    return 1 / value;
}

DEVICE unit load_fragments(const void *at) {
    unit operands[2] = {load_shared(at)};
    emulated_meet(emulated_transpose, operands);
    return operands[1];
}

template <berth_dtype DTYPE>
DEVICE void multiply(float (&sums)[4], const uint32_t (&a)[4], const uint32_t *b) {
    emulated_product operands = {&sums, a, b, DTYPE, nullptr};
    emulated_meet(emulated_multiply, &operands);
}

typedef float wide_sums[WIDE_TOKENS / STEP_COLUMNS][4];
typedef uint32_t line_fragments[LINE_BYTES / 2 / STEP_INPUTS][4];

DEVICE void pin(line_fragments &) {
}

DEVICE void wide_publish() {
}

/* The work is done at the last moment, so that it sees any argument that was changed too soon. */
static emulated_product wide_products[1024];

DEVICE void wide_start(wide_sums &sums, line_fragments &a, const void *lines) {
    wide_products[emulated.thread] = {sums, a[0], nullptr, BERTH_BFLOAT16, (const char *)lines};
}

DEVICE void wide_finish(wide_sums &) {
    emulated_meet(emulated_multiply_wide, &wide_products[emulated.thread]);
}

#endif
