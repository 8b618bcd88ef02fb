/* Paged attention, as in FlashAttention, for prefill, decode and drafted rows alike. A block has a
 * task's queries and one value slice of a KV head, whose KV tiles are double-buffered in shared
 * memory by cp.async. On Hopper both matmuls are wgmma. */
#include "backend/gpu/kernels/lines.cuh"
#include "backend/gpu/kernels/sections.cuh"

/* A stage has a line for each position's keys, for each 64 dimensions in turn. Then it has a line
 * for each dimension of the values. */
enum { KEY_LINES_BYTES = KV_TILE * LINE_BYTES };

template <uint32_t HEAD> DEVICE char *staged_keys(uint32_t kv_tile) {
    return shared_memory() + kv_tile % 2 * KV_STAGE_BYTES(HEAD);
}

template <uint32_t HEAD> DEVICE char *staged_values(uint32_t kv_tile) {
    return staged_keys<HEAD>(kv_tile) + HEAD / K_TILE * KEY_LINES_BYTES;
}

/* Looks this warp's page of a KV tile up in the block table. For a page that is masked, a visible
 * one stands in, since its values are finite. */
DEVICE uint32_t find_page(const attention_job &job, const task_room &room, visible_range seen,
                          uint32_t kv_tile) {
    uint32_t page = kv_tile * KV_TILE_PAGES + warp_index() % KV_TILE_PAGES;
    page = most(least(page, seen.last / PAGE_TOKENS), seen.first / PAGE_TOKENS);
    return job.input.pages[room.task.tile.first_page + page];
}

template <uint32_t HEAD>
DEVICE const char *page_bytes(const attention_job &job, const task_room &room, uint32_t page) {
    return head_page(job.op.cache, HEAD, page, room.slice / VALUE_SLICES(HEAD));
}

/* A warp of the first warpgroup brings a page's keys, and one of the last its values. */
template <uint32_t HEAD>
DEVICE void fetch_page(const attention_job &job, const task_room &room, uint32_t page,
                       uint32_t kv_tile) {
    constexpr uint32_t key_vecs = HEAD / 8, width = SLICE_WIDTH(HEAD), together = WARP / LINE_VECS;
    static_assert((int)WARPGROUP == (int)KV_TILE_PAGES);
    const vec128 *from = (const vec128 *)page_bytes<HEAD>(job, room, page);
    uint32_t place = warp_index() % KV_TILE_PAGES;
    /* A lane has two places within a run of lines, and all its other offsets are constants. */
    UNROLLED (uint32_t i = 0; warp_index() < WARPGROUP && i < 2; i++) {
        uint32_t offset = i * together + lane_index() / LINE_VECS, vec = lane_index() % LINE_VECS;
        char *to = staged_keys<HEAD>(kv_tile) + swizzled_offset(place * PAGE_TOKENS + offset, vec);
        UNROLLED (uint32_t j = 0; j < 2 * HEAD / K_TILE; j++)
            copy_async(to + j % 2 * RUN_BYTES + j / 2 * KEY_LINES_BYTES,
                       from + (offset * key_vecs + vec) + j % 2 * 8 * key_vecs + j / 2 * LINE_VECS);
    }
    from += PAGE_TOKENS * key_vecs + room.slice % VALUE_SLICES(HEAD) * 2 * width + lane_index();
    UNROLLED (uint32_t half = 0; warp_index() + WARPGROUP >= block_warps() && half < 2; half++) {
        char *to = staged_values<HEAD>(kv_tile) + swizzled_offset(lane_index(), 2 * place + half);
        UNROLLED (uint32_t at = 0; at < width; at += WARP)
            copy_async(to + at * LINE_BYTES, from + half * width + at);
    }
    commit_copies();
}

/* With zeros past the head's size, and for a query that is absent. */
template <berth_dtype DTYPE, uint32_t LINES>
DEVICE void load_queries(line_fragments (&queries)[LINES], const attention_job &job,
                         const task_room &room, uint32_t half) {
    query_place place = place_of(job, room, warp_index() * MMA_M + half * 8 + lane_row());
    uint32_t size = (uint32_t)job.op.cache.head_size;
    const float *query = job.op.queries.data;
    if (place.is_present)
        query = row_of(job.op.queries, place.row) + place.head * size;
    auto is_present = [&](uint32_t run) { return place.is_present && lane_dimension(run) < size; };
    float pairs[LINES * 4][4];
    UNROLLED (uint32_t run = 0; run < LINES * 8; run++) {
        two_floats pair =
            *(const two_floats *)(query + (is_present(run) ? lane_dimension(run) : 0));
        pairs[run / 2][run % 2 * 2] = pair.value[0];
        pairs[run / 2][run % 2 * 2 + 1] = pair.value[1];
    }
    pin(pairs); /* so that all the loads are on their way at once */
    UNROLLED (uint32_t run = 0; run < LINES * 8; run++) {
        const float *pair = pairs[run / 2] + run % 2 * 2;
        uint32_t both = pair_of<DTYPE>(pair[0], pair[1]);
        queries[run / 8][run % 8 / 2][run % 2 * 2 + half] = both & -(uint32_t)is_present(run);
    }
}

/* A warp with no queries only keeps its warpgroup company. */
template <berth_dtype DTYPE, uint32_t HEAD>
DEVICE void attend_kv_tile(partition_sums<SLICE_WIDTH(HEAD) / MMA_N> &partition,
                           line_fragments (&queries)[HEAD / K_TILE], const visible_range (&seen)[2],
                           bool has_queries, uint32_t kv_tile, const attention_op &step) {
    float products[KV_TILE / MMA_N][4];
    start_multiplying<DTYPE, false>(products, queries[0], staged_keys<HEAD>(kv_tile));
    UNROLLED (uint32_t i = 1; i < HEAD / K_TILE; i++)
        start_multiplying<DTYPE, true>(products, queries[i],
                                       staged_keys<HEAD>(kv_tile) + i * KEY_LINES_BYTES);
    wgmma_wait(products);

    line_fragments weights = {};
    rescale rescales[2] = {};
    if (has_queries)
        weigh_scores<DTYPE>(weights, rescales, partition.all, products, kv_tile * KV_TILE, seen,
                            step.scale);

    /* As many dimensions at a time as there are registers for. */
    constexpr uint32_t runs = (!HAS_WIDE_MULTIPLY ? 32 : HEAD == WIDEST_SLICE ? HEAD : 64) / MMA_N;
    UNROLLED (uint32_t first = 0; first < SLICE_WIDTH(HEAD) / MMA_N; first += runs) {
        /* The rest is padding. The branch also keeps ptxas from starting more loads than fit. */
        if (!HAS_WIDE_MULTIPLY && first * MMA_N >= step.cache.head_size)
            break;
        float values[runs][4];
        start_multiplying<DTYPE, false>(values, weights,
                                        staged_values<HEAD>(kv_tile) + first * RUN_BYTES);
        wgmma_wait(values);
        UNROLLED (uint32_t i = 0; has_queries && i < 4 * runs; i++) {
            float &sum = partition.sums[first + i / 4][i % 4];
            sum = rescaled_sum(rescales[i % 4 / 2], sum, values[i / 4][i % 4]);
        }
    }
}

template <berth_dtype DTYPE, uint32_t HEAD>
DEVICE void attend_task(const attention_job &job, task_room &room) {
    const attention_task &task = room.task;
    visible_range any = visible_from_any(job.rules, task.tile);
    uint32_t kv_tile = task.first_tile, page = find_page(job, room, any, kv_tile);
    uint32_t coming = find_page(job, room, any, kv_tile + 1);
    /* The kernel ahead may be writing to these pages, but a hint can't go stale. */
    prefetch_bytes(page_bytes<HEAD>(job, room, page), HEAD_PAGE_BYTES(HEAD));
    if (kv_tile + 1 < task.end_tile)
        prefetch_bytes(page_bytes<HEAD>(job, room, coming), HEAD_PAGE_BYTES(HEAD));
    await_inputs();
    fetch_page<HEAD>(job, room, page, kv_tile);

    line_fragments queries[HEAD / K_TILE];
    visible_range seen[2];
    UNROLLED (uint32_t half = 0; half < 2; half++) {
        load_queries<DTYPE>(queries, job, room, half);
        seen[half] =
            visible_from(job.rules, task.tile, warp_index() * MMA_M + half * 8 + lane_row());
    }
    partition_sums<SLICE_WIDTH(HEAD) / MMA_N> partition = {{}, {empty_softmax(), empty_softmax()}};
    ROLLED (; kv_tile < task.end_tile; kv_tile++) {
        await_copies<0>();
        wgmma_publish();
        block_barrier();
        if (kv_tile + 1 < task.end_tile)
            fetch_page<HEAD>(job, room, coming, kv_tile + 1);
        coming = find_page(job, room, any, kv_tile + 2);
        constexpr uint32_t team = HAS_WIDE_MULTIPLY ? WARPGROUP : 1;
        if (warp_index() / team * team * MMA_M >= task.tile.queries)
            continue;
        bool has_queries = team == 1 || warp_index() * MMA_M < task.tile.queries;
        attend_kv_tile<DTYPE, HEAD>(partition, queries, seen, has_queries, kv_tile, job.op);
        if (has_queries)
            end_kv_tile<true>(job, room, partition, kv_tile, warp_index() * MMA_M, 0);
    }
}

template <berth_dtype DTYPE, uint32_t HEAD> DEVICE void attend_paged(const attention_job &job) {
    task_room &room = *(task_room *)(shared_memory() + 2 * KV_STAGE_BYTES(HEAD));
    for_each_task(job, room, [&] { attend_task<DTYPE, HEAD>(job, room); });
}
