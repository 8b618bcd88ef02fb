/* Kernels that swap and gather bytes, and a microbenchmark of memory bandwidth. */
#ifndef BERTH_BACKEND_GPU_KERNELS_BYTES_CUH
#define BERTH_BACKEND_GPU_KERNELS_BYTES_CUH

#include "backend/gpu/kernels/common.cuh"

DEVICE void swap_bytes(const bytes_job &job) {
    await_inputs();
    if (grid_thread() >= job.count)
        return;
    vec128 &one = ((vec128 *)job.address)[grid_thread()],
           &other = ((vec128 *)job.other)[grid_thread()];
    vec128 kept = one;
    one = other;
    other = kept;
}

/* A block for each address. */
DEVICE void gather_runs(const gather_job &job) {
    await_inputs();
    const char *from = job.addresses[block_index()];
    uint16_t *to = (uint16_t *)(job.to + block_index() * job.shape.room_bytes);
    size_t run = job.shape.run_bytes / 2;
    for (size_t i = thread_index(); i < job.shape.runs * run; i += block_threads())
        to[i] = ((const uint16_t *)(from + i / run * job.shape.stride))[i % run];
}

/* A microbenchmark stores its result only if that has a rare value, so that it is not dropped. */
enum { RARE_BITS = 0x5eed1e55 };

DEVICE void read_bytes(const bytes_job &job) {
    await_inputs();
    uint32_t mixed = 0;
    UNROLLED_BY (8, size_t i = grid_thread(); i < job.count; i += grid_threads()) {
        uint32_t words[4];
        load_once(words, (const vec128 *)job.address + i);
        mixed ^= words[0] ^ words[1] ^ words[2] ^ words[3];
    }
    if (mixed == RARE_BITS)
        *(uint32_t *)job.other = mixed;
}

/* Values between 1 and 2, of either sign: a card that multiplies zeros draws less, and runs faster.
 */
DEVICE uint32_t random_pair(uint32_t index) {
    return ((uint32_t)random_at(0, index) & 0x807f807f) | 0x3f803f80;
}

#endif
