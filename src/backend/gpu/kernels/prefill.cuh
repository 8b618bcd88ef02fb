/* Paged attention for prefill, as in FlashAttention-2. A block has a tile of queries and one value
 * slice of a KV head, whose KV tiles are double-buffered in shared memory by cp.async. */
#include "backend/gpu/kernels/softmax.cuh"

/* One block sorts the step's spans into decode rows and prefill tiles. */
DEVICE void index_spans(const attention_job &job) {
    uint32_t *counts = (uint32_t *)shared_memory();
    if (thread_index() < 2)
        counts[thread_index()] = 0;
    await_inputs();
    block_barrier();
    for (uint32_t i = thread_index(); i < job.input.counts->spans; i += block_threads()) {
        span rows = job.input.spans[i];
        if (rows.rows <= LONGEST_SHORT_SPAN) {
            decode_row *decode_rows = job.index.decode_rows + atomic_add(&counts[0], rows.rows);
            for (uint32_t at = 0; at < rows.rows; at++)
                decode_rows[at] = {rows.first_row + at, rows.first_position + at, rows.first_page};
            continue;
        }
        uint32_t count = divide_up_32(rows.rows * job.group, PREFILL_QUERIES);
        query_tile *tiles = job.index.tiles + atomic_add(&counts[1], count);
        /* Under the causal mask late rows see the most positions, so they go first. */
        for (uint32_t at = 0; at < count; at++)
            tiles[at] = {rows, (count - 1 - at) * PREFILL_QUERIES};
    }
    block_barrier();
    if (thread_index() == 0) {
        *job.index.decode_count = counts[0];
        *job.index.tile_count = counts[1];
    }
}

template <uint32_t HEAD> DEVICE vec128 *staged_page(uint32_t kv_tile, uint32_t page) {
    return (vec128 *)(shared_memory() +
                      (kv_tile % 2 * KV_TILE_PAGES + page) * STAGED_PAGE_BYTES(HEAD)) +
           lane_index();
}

/* Each warp brings one page. */
template <uint32_t HEAD>
DEVICE void fetch_page(const vec128 *from, uint32_t kv_tile, uint32_t slice) {
    constexpr uint32_t keys = HEAD_PAGE_BYTES(HEAD) / 2 / VEC_BYTES,
                       values = keys / VALUE_SLICES(HEAD);
    static_assert((int)PREFILL_WARPS == (int)KV_TILE_PAGES);
    UNROLLED (uint32_t at = 0; at < keys + values; at += WARP)
        copy_async(staged_page<HEAD>(kv_tile, warp_index()) + at,
                   from + at + (at < keys ? 0 : slice * values));
    commit_copies();
}

/* Merges a finished partition into those before it. That happens seldom, so their sums wait in the
 * query's own output instead of in registers. */
template <uint32_t RUNS>
DEVICE void close_partition(float (&sums)[RUNS][4], uint32_t half, softmax &all, softmax partition,
                            float *output, uint32_t size, bool is_first, bool is_last) {
    rescale weights = merge_softmax(all, partition);
    /* Counted from the lane's first dimension, each run's is a constant, and needs no register. */
    two_floats earlier[RUNS] = {}, *pairs = (two_floats *)(output + lane_dimension(0));
    int32_t room = (int32_t)(size - lane_dimension(0));
    UNROLLED (uint32_t run = 0; run < RUNS; run++)
        if (!is_first && (int32_t)run * 8 < room)
            earlier[run] = pairs[run * QUAD];
    UNROLLED (uint32_t run = 0; run < RUNS; run++) {
        UNROLLED (uint32_t i = 0; i < 2; i++) {
            float sum = rescaled_sum(weights, earlier[run].value[i], sums[run][2 * half + i]);
            earlier[run].value[i] = is_last ? normalised(sum, all) : sum;
            sums[run][2 * half + i] = 0;
        }
        if ((int32_t)run * 8 < room)
            pairs[run * QUAD] = earlier[run];
    }
}

template <berth_dtype DTYPE, uint32_t HEAD> DEVICE void attend_tile(const attention_job &job) {
    constexpr uint32_t steps = HEAD / MMA_K, value_steps = SLICE_WIDTH(HEAD) / MMA_K;
    await_inputs();
    uint32_t kv_heads = (uint32_t)job.op.cache.heads, slice = block_index() % VALUE_SLICES(HEAD);
    uint32_t number = block_index() / VALUE_SLICES(HEAD), kv_head = number % kv_heads;
    if (number / kv_heads >= *job.index.tile_count)
        return;
    query_tile tile = job.index.tiles[number / kv_heads];
    uint32_t last_query = least(tile.first_query + PREFILL_QUERIES, tile.rows.rows * job.group) - 1;
    visible_range any = {
        visible_from(job.op, tile.rows.first_position + tile.first_query / job.group).first,
        tile.rows.first_position + last_query / job.group};
    uint32_t first_kv_tile = any.first / KV_TILE, last_kv_tile = any.last / KV_TILE;
    auto page_of = [&](uint32_t kv_tile) {
        return find_page<HEAD>(job, tile.rows.first_page, kv_head, any,
                               kv_tile * KV_TILE_PAGES + warp_index());
    };
    fetch_page<HEAD>(page_of(first_kv_tile), first_kv_tile, slice);
    /* Pages are looked up a turn early, if there are registers for that. */
    const vec128 *coming = page_of(first_kv_tile + 1);

    vec128 queries[2][steps / 2];
    uint32_t sizes[2];
    visible_range seen[2];
    float *outputs[2];
    UNROLLED (uint32_t half = 0; half < 2; half++) {
        /* A query past the last has no dimensions. */
        uint32_t query = tile.first_query + (2 * warp_index() + half) * 8 + lane_row();
        sizes[half] = query <= last_query ? (uint32_t)job.op.cache.head_size : 0;
        uint32_t token = least(query, last_query) / job.group, row = tile.rows.first_row + token;
        size_t offset = (kv_head * job.group + query % job.group) * job.op.cache.head_size;
        seen[half] = visible_from(job.op, tile.rows.first_position + token);
        outputs[half] = row_of(job.op.output, row) + offset + slice * SLICE_WIDTH(HEAD);
        UNROLLED (uint32_t run = 0; run < 2 * steps; run++)
            queries[half][run / 4].word[run % 4] = query_pair<DTYPE>(
                row_of(job.op.queries, row) + offset, lane_dimension(run), sizes[half]);
    }

    float sums[2 * value_steps][4] = {};
    softmax partition[2] = {empty_softmax(), empty_softmax()}, in_registers[2];
    softmax *all = PARKED_BYTES(HEAD)
                       ? (softmax *)(shared_memory() + STAGED_BYTES(HEAD)) + 2 * thread_index()
                       : in_registers;
    UNROLLED (uint32_t half = 0; half < 2; half++) {
        uint32_t query = tile.first_query + (2 * warp_index() + half) * 8 + lane_row();
        all[half] = first_softmax(job.op, kv_head * job.group + query % job.group);
    }
    for (uint32_t kv_tile = first_kv_tile; kv_tile <= last_kv_tile; kv_tile++) {
        await_copies<0>();
        block_barrier();
        if (kv_tile < last_kv_tile)
            fetch_page<HEAD>(PARKED_BYTES(HEAD) ? page_of(kv_tile + 1) : coming, kv_tile + 1,
                             slice);
        coming = page_of(kv_tile + 2);

        const vec128 *pages[KV_TILE_PAGES];
        UNROLLED (uint32_t page = 0; page < KV_TILE_PAGES; page++)
            pages[page] = staged_page<HEAD>(kv_tile, page);
        uint32_t weights[KV_TILE_PAGES][4];
        softmax tile_softmax[2];
        score_kv_tile<DTYPE, steps>(
            weights, tile_softmax, [&](uint32_t half, uint32_t i) { return queries[half][i]; },
            pages, kv_tile, seen, job.op.scale);
        rescale rescales[2] = {merge_softmax(partition[0], tile_softmax[0]),
                               merge_softmax(partition[1], tile_softmax[1])};
        sum_values<DTYPE, value_steps, 2>(
            weights, pages, steps, [&](uint32_t run, const float(&values)[4]) {
                UNROLLED (uint32_t i = 0; i < 4; i++)
                    sums[run][i] = rescaled_sum(rescales[i / 2], sums[run][i], values[i]);
            });

        if (kv_tile < last_kv_tile && (kv_tile + 1) % PARTITION_TILES != 0)
            continue;
        UNROLLED (uint32_t half = 0; half < 2; half++) {
            close_partition(sums, half, all[half], partition[half], outputs[half],
                            sizes[half] - slice * SLICE_WIDTH(HEAD),
                            kv_tile / PARTITION_TILES == first_kv_tile / PARTITION_TILES,
                            kv_tile == last_kv_tile);
            partition[half] = empty_softmax();
        }
    }
}
