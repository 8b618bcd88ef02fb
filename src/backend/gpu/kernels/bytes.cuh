/* Kernels that swap and gather bytes, and two microbenchmarks: memory bandwidth and the tensor
 * cores' peak. */
#include "backend/gpu/kernels/matmul.cuh"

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

/* The two loops store a result only if it has a rare value, which keeps them from being dropped. */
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

DEVICE void multiply_rounds(const bytes_job &job) {
    await_inputs();
    uint32_t *lines = (uint32_t *)shared_memory();
    for (uint32_t i = thread_index(); i < WIDE_TOKENS * LINE_BYTES / 4; i += block_threads())
        lines[i] = random_pair(i);
    wgmma_publish();
    block_barrier();
    line_fragments a;
    UNROLLED (uint32_t i = 0; i < 16; i++)
        a[i / 4][i % 4] = lines[i * TILE_THREADS + thread_index()];
    float sums[WIDE_TOKENS / MMA_N][4] = {};
    ROLLED (size_t round = 0; round < job.count; round++) {
        if constexpr (HAS_WIDE_MULTIPLY) {
            wgmma_start<BERTH_BFLOAT16, true>(sums, a, lines);
            wgmma_wait(sums);
        } else {
            UNROLLED (auto &step : a)
                UNROLLED (uint32_t run = 0; run < WIDE_TOKENS / MMA_N; run++)
                    mma<BERTH_BFLOAT16>(sums[run], step, a[run % 4] + run / 4 % 2 * 2);
        }
    }
    uint32_t mixed = 0;
    UNROLLED (uint32_t i = 0; i < WIDE_TOKENS / 2; i++)
        mixed += float_bits(sums[i / 4][i % 4]);
    if (mixed == RARE_BITS)
        *(uint32_t *)job.other = mixed;
}
