/* GEMM, and the grouped GEMM of the experts, for many tokens: a multistage cp.async pipeline into
 * mma.sync. Hopper has its own for wide tiles. */
#include "backend/gpu/kernels/gemm_hopper.cuh"

/* A wide tile's ring has more stages on a card with ample shared memory. */
template <weight_codes CODES, uint32_t TOKENS>
DEVICE void sum_tile(float (&totals)[TOKENS / MMA_N][4], const matmul_job &job,
                     const panel_pair &pair, const tile_sources<TOKENS> &from, uint32_t tokens) {
    constexpr uint32_t few = TILE_STAGES(CODES, TOKENS, LEAST_SHARED_BYTES), runs = TOKENS / MMA_N;
    constexpr uint32_t many = TILE_STAGES(CODES, TOKENS, AMPLE_SHARED_BYTES);
    static_assert(TOKENS * sizeof(tile_row) <= few * TILE_STAGE_BYTES(CODES, TOKENS));
    bool has_many = TOKENS == WIDE_TOKENS && job.has_ample_room;
    uint32_t k_tiles = job.parts[0].k_tiles, ahead = (has_many ? many : few) - 1;
    auto stage_of = [=](uint32_t k_tile) {
        return shared_memory() +
               (has_many ? k_tile % many : k_tile % few) * TILE_STAGE_BYTES(CODES, TOKENS);
    };
    scale_queue scales = start_fetching<CODES>(job, pair, from, ahead, stage_of);
    line_fragments a;
    /* After the last K tile, this makes fragments that nothing uses. */
    auto take = [&](uint32_t k_tile) {
        if (has_many)
            await_copies<many - 2>();
        else
            await_copies<few - 2>();
        take_k_tile<CODES, TOKENS, TOKENS == SLIM_TOKENS>(a, stage_of(k_tile), job, pair, scales,
                                                          k_tile);
    };
    take(0);
    for (uint32_t k_tile = 0; k_tile < k_tiles;) {
        float sums[runs][4] = {};
        uint32_t end = least(k_tile + K_SLICE_TILES, k_tiles);
        ROLLED (;;) {
            /* All threads have copied their part of this K tile, and are done with the one before.
             */
            block_barrier();
            fetch_k_tile<CODES>(stage_of(k_tile + ahead), from, pair, k_tile + ahead, k_tiles);
            if (TOKENS == SLIM_TOKENS && tokens <= MMA_N)
                multiply_swizzled<BERTH_BFLOAT16, 1>(sums, a, stage_of(k_tile));
            else
                multiply_swizzled<BERTH_BFLOAT16, runs>(sums, a, stage_of(k_tile));
            take(++k_tile);
            if (k_tile == end)
                break;
        }
        add_k_slice(totals, sums);
    }
}

template <weight_codes CODES, uint32_t TOKENS>
DEVICE void multiply_tile(const matmul_job &job, gemm_task task) {
    panel_pair pair = pair_of_warp(job, task);
    tile_sources<TOKENS> from = find_sources<TOKENS>(job, task.tile);
    token_note note = note_token(job, task.tile);
    float totals[TOKENS / MMA_N][4] = {};
    sum_tile<CODES, TOKENS>(totals, job, pair, from, task.tile.tokens);
    block_barrier();
    transpose_sums<CODES>(job, pair, totals, note);
    block_barrier();
}

/* A block for each task. */
template <weight_codes CODES, uint32_t TOKENS> DEVICE void gemm(const matmul_job &job) {
    await_inputs();
    gemm_task task = find_gemm_task<TOKENS>(job, block_index());
    uint32_t count = count_gemm_tasks<TOKENS>(job);
    if (block_index() >= count)
        return;
    /* That would be Hopper's grid, on a driver that was told to compile the portable PTX instead.
     */
    if (TOKENS == WIDE_TOKENS && grid_blocks() < count)
        fail_launch();
    /* What an expert has left after its whole tiles is often a few tokens. */
    if (TOKENS == SLIM_TOKENS || task.tile.tokens <= SLIM_TOKENS)
        multiply_tile<CODES, SLIM_TOKENS>(job, task);
    else
        multiply_tile<CODES, TOKENS>(job, task);
    store_task(job, task);
}

template <weight_codes CODES> DEVICE void wide_gemm(const matmul_job &job) {
    if constexpr (IS_HOPPER)
        deep_gemm<CODES>(job);
    else
        gemm<CODES, WIDE_TOKENS>(job);
}
