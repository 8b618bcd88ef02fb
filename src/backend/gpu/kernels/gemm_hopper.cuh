/* The wide GEMM on Hopper, as CUTLASS has it for weights that pass through registers. The grid is
 * persistent, and a block fetches the start of its next task before it stores this one's results.
 * Each warpgroup starts a K tile's wgmma before it waits for the one before. */
#include "backend/gpu/kernels/arrivals.cuh"
#include "backend/gpu/kernels/gemm_stores.cuh"
#include "backend/gpu/kernels/gemm_tile.cuh"

/* Two stages are still in use when a K tile is started, and all the others are fetched ahead. */
enum { DEEP_STAGES = 7, DEEP_AHEAD = DEEP_STAGES - 2 };

/* A task's first stages lie last in shared memory, clear of the epilogue's rows and a ticket. */
template <weight_codes CODES> DEVICE char *deep_stage(uint32_t k_tile) {
    constexpr uint32_t bytes = TILE_STAGE_BYTES(CODES, WIDE_TOKENS);
    constexpr uint32_t start = HOPPER_SHARED_BYTES - DEEP_STAGES * bytes;
    static_assert(start % (8 * LINE_BYTES) == 0 && start < HOPPER_SHARED_BYTES);
    static_assert(HOPPER_SHARED_BYTES - DEEP_AHEAD * bytes > WIDE_TOKENS * sizeof(tile_row));
    return shared_memory() + start + (k_tile + DEEP_STAGES - DEEP_AHEAD) % DEEP_STAGES * bytes;
}

/* What a task's loads need, which start during the task before it. */
struct deep_loads {
    panel_pair pair;
    tile_sources<WIDE_TOKENS> from;
    scale_queue scales;
};

template <weight_codes CODES, uint32_t RUNS>
DEVICE void sum_deep_tile(float (&totals)[RUNS][4], const matmul_job &job, deep_loads &loads) {
    uint32_t k_tiles = job.parts[0].k_tiles, k_tile = 0;
    /* After its barrier, all threads have copied their part of the K tile, and every wgmma is done
     * with the one two before it. */
    auto take = [&](line_fragments &a, uint32_t next) {
        take_k_tile<CODES, WIDE_TOKENS, true>(a, deep_stage<CODES>(next), job, loads.pair,
                                              loads.scales, next);
        pin(a);
        block_barrier();
    };
    /* The copies start last, because the proxy fence may wait for those in flight. */
    auto refill = [&](uint32_t running) {
        await_copies<DEEP_AHEAD - 2>();
        wgmma_publish();
        fetch_k_tile<CODES>(deep_stage<CODES>(running + DEEP_AHEAD), loads.from, loads.pair,
                            running + DEEP_AHEAD, k_tiles);
    };
    line_fragments a[2]; /* wgmma is still reading one set while the other is made */
    await_copies<DEEP_AHEAD - 1>();
    wgmma_publish();
    take(a[0], 0);
    ROLLED (; k_tile + K_SLICE_TILES <= k_tiles; k_tile += K_SLICE_TILES) {
        float sums[RUNS][4];
        UNROLLED (uint32_t i = 0; i < K_SLICE_TILES; i++) {
            if (i == 0)
                start_multiplying<BERTH_BFLOAT16, false>(sums, a[0], deep_stage<CODES>(k_tile));
            else
                start_multiplying<BERTH_BFLOAT16, true>(sums, a[i % 2],
                                                        deep_stage<CODES>(k_tile + i));
            refill(k_tile + i);
            wgmma_wait_for_earlier();
            take(a[1 - i % 2], k_tile + i + 1);
        }
        /* No barrier follows, so the other warpgroup may use the tensor cores while this one adds.
         */
        wgmma_wait(sums);
        add_k_slice(totals, sums);
    }
    if (k_tile == k_tiles)
        return;
    float sums[RUNS][4] = {}; /* of a last slice that is not whole */
    ROLLED (; k_tile < k_tiles; k_tile++) {
        start_multiplying<BERTH_BFLOAT16, true>(sums, a[0], deep_stage<CODES>(k_tile));
        refill(k_tile);
        wgmma_wait(sums);
        take(a[0], k_tile + 1);
    }
    add_k_slice(totals, sums);
}

/* Also finds where the `coming` tile's tokens are, so that the transposition hides that load. */
template <weight_codes CODES, uint32_t TOKENS>
DEVICE void multiply_deep_tile(const matmul_job &job, deep_loads &loads, token_note note,
                               token_tile coming) {
    float totals[TOKENS / MMA_N][4] = {};
    sum_deep_tile<CODES>(totals, job, loads);
    block_barrier();
    loads.from = find_sources<WIDE_TOKENS>(job, coming);
    transpose_sums<CODES>(job, loads.pair, totals, note);
}

/* A block knows its next task a whole task early, so its first two go by its index, and the rest by
 * ticket. */
template <weight_codes CODES> DEVICE void deep_gemm(const matmul_job &job) {
    uint32_t &ticket_room = *(uint32_t *)((tile_row *)shared_memory() + WIDE_TOKENS);
    await_inputs();
    uint32_t count = count_gemm_tasks<WIDE_TOKENS>(job), next = block_index() + grid_blocks();
    gemm_task task = find_gemm_task<WIDE_TOKENS>(job, block_index());
    if (block_index() >= count)
        return;
    deep_loads loads;
    auto start_task = [&](gemm_task which) {
        loads.pair = pair_of_warp(job, which);
        loads.scales =
            start_fetching<CODES>(job, loads.pair, loads.from, DEEP_AHEAD, deep_stage<CODES>);
    };
    loads.from = find_sources<WIDE_TOKENS>(job, task.tile);
    start_task(task);
    ROLLED (;;) {
        uint32_t ticket = thread_index() == 0 ? atomic_add(job.tickets, 1U) : 0;
        gemm_task coming = find_gemm_task<WIDE_TOKENS>(job, least(next, count - 1));
        token_note note = note_token(job, task.tile);
        if (task.tile.tokens <= SLIM_TOKENS)
            multiply_deep_tile<CODES, SLIM_TOKENS>(job, loads, note, coming.tile);
        else
            multiply_deep_tile<CODES, WIDE_TOKENS>(job, loads, note, coming.tile);
        if (thread_index() == 0)
            ticket_room = settle_ticket(job.tickets, ticket, count);
        if (next < count)
            start_task(coming);
        block_barrier();
        store_task(job, task);
        if (next >= count)
            return;
        task = coming;
        next = 2 * grid_blocks() + ticket_room;
    }
}
