/* A microbenchmark of the tensor cores' peak. */
#include "backend/gpu/kernels/bytes.cuh"
#include "backend/gpu/kernels/lines.cuh"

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
