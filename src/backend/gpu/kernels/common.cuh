/* Helpers for all the kernels: thread indices, warp reductions in a fixed order, and sort keys. */
#ifndef BERTH_BACKEND_GPU_KERNELS_COMMON_CUH
#define BERTH_BACKEND_GPU_KERNELS_COMMON_CUH

#include <float.h>
#include <math.h>
#include <string.h>

#include "backend/gpu/kernels/jobs.h"

/* The host's own arithmetic, compiled for the device, so that both get the same bits. */
#define restrict __restrict__
#define inline ON_DEVICE inline
#include "backend/minifloats.h"
#include "base/arithmetic.h"
#include "base/random.h"
#undef inline

/* Kinds of `for`. An array stays in registers only if every loop over it is unrolled. */
#define UNROLLED(...) LOOP_HINT(unroll) for (__VA_ARGS__)
#define UNROLLED_BY(count, ...) LOOP_HINT(unroll(count)) for (__VA_ARGS__)
#define ROLLED(...) UNROLLED_BY (1, __VA_ARGS__)

#define LOG2_E 1.44269504F

struct alignas(8) two_floats {
    float value[2];
};

struct alignas(16) four_floats {
    float value[4];
};

DEVICE four_floats load_fresh(const four_floats *at) {
    vec128 bits = load_fresh((const vec128 *)at);
    return {{float_from_bits(bits.word[0]), float_from_bits(bits.word[1]),
             float_from_bits(bits.word[2]), float_from_bits(bits.word[3])}};
}

template <typename T> DEVICE T least(T a, T b) {
    return a < b ? a : b;
}

template <typename T> DEVICE T most(T a, T b) {
    return a > b ? a : b;
}

DEVICE uint32_t divide_up_32(uint32_t count, uint32_t each) {
    return (count + each - 1) / each;
}

DEVICE uint32_t lane_index() {
    return thread_index() % WARP;
}

DEVICE uint32_t warp_index() {
    return thread_index() / WARP;
}

DEVICE uint32_t block_warps() {
    return block_threads() / WARP;
}

/* A lane's `row` and `place` in an mma fragment, as in warp.h. PTX calls them groupID and
 * threadID_in_group. */
DEVICE uint32_t lane_row() {
    return lane_index() / QUAD;
}

DEVICE uint32_t lane_place() {
    return lane_index() % QUAD;
}

DEVICE size_t grid_thread() {
    return (size_t)block_index() * block_threads() + thread_index();
}

DEVICE size_t grid_threads() {
    return (size_t)grid_blocks() * block_threads();
}

DEVICE float *row_of(activations rows, size_t row) {
    return rows.data + row * rows.stride;
}

DEVICE uint32_t shuffle_xor(uint32_t value, uint32_t distance) {
    return shuffle(value, lane_index() ^ distance);
}

DEVICE float shuffle_xor(float value, uint32_t distance) {
    return float_from_bits(shuffle_xor(float_bits(value), distance));
}

DEVICE uint64_t shuffle_xor(uint64_t value, uint32_t distance) {
    uint64_t high = shuffle_xor((uint32_t)(value >> 32), distance);
    return high << 32 | shuffle_xor((uint32_t)value, distance);
}

/* Butterfly reductions over each run of LANES lanes. The tree is fixed, and all of them get the
 * same bits. */
template <uint32_t LANES = WARP, typename T> DEVICE T lanes_sum(T value) {
    UNROLLED (uint32_t distance = LANES / 2; distance > 0; distance /= 2)
        value += shuffle_xor(value, distance);
    return value;
}

template <uint32_t LANES, typename T> DEVICE T lanes_max(T value) {
    UNROLLED (uint32_t distance = LANES / 2; distance > 0; distance /= 2)
        value = most(value, shuffle_xor(value, distance));
    return value;
}

DEVICE uint64_t warp_max(uint64_t value) {
    uint32_t high = warp_max((uint32_t)(value >> 32));
    return (uint64_t)high << 32 | warp_max(value >> 32 == high ? (uint32_t)value : 0U);
}

/* A value and its index as one integer, for argmax and top-k. A key is greater for a greater value,
 * and then for a lower index. NaN is above all, and no key is 0. */
DEVICE uint64_t sort_key(float value, uint32_t index) {
    uint32_t bits = float_bits(value);
    return (uint64_t)(value < 0 ? ~bits : bits | 0x80000000) << 32 | ~index;
}

DEVICE uint32_t index_in_key(uint64_t key) {
    return ~(uint32_t)key;
}

DEVICE float value_in_key(uint64_t key) {
    uint32_t bits = (uint32_t)(key >> 32);
    return float_from_bits(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

/* NaN is kept, so that it reaches the logits. */
DEVICE float clamp(float value, float limit) {
    return value > limit ? limit : value < -limit ? -limit : value;
}

DEVICE float largest_of(berth_dtype dtype) {
    return dtype == BERTH_FLOAT16 ? 65504.0F : 0x1.fep127F;
}

/* RMSNorm's 1/rms, from a sum of squares. */
DEVICE float norm_factor(float squares, uint32_t count, float epsilon) {
    return 1.0F / sqrtf(squares / (float)count + epsilon);
}

/* A whole warp prefetches a run of bytes into L2. */
DEVICE void prefetch_bytes(const void *start, size_t bytes) {
    ROLLED (size_t at = lane_index() * LINE_BYTES; at < bytes; at += WARP * LINE_BYTES)
        prefetch((const char *)start + at);
}

#endif
