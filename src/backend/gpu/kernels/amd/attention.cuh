/* Attention on MFMA, over either kind of cache, for prefill, decode and drafted rows alike. Queries
 * are staged in shared memory. Keys and values go from the cache straight into registers.
 *
 * A wave's 16 queries are the columns of B, so a lane has one. Its scores come out as it needs its
 * weights for the second matmul, whose A is the values. */
#include "backend/gpu/kernels/sections.cuh"

/* A wave has so many runs of 16 of its queries' output dimensions. */
enum { VALUE_RUNS = WIDEST_SLICE / MFMA_SIZE };

/* The two kinds of KV tile, in RUNS runs of 16 positions. `key(run)` is the lane's row of A for the
 * scores, and `values(run, dimension)` its inputs of A for the output. What no query of the task
 * sees is not read: something that is seen stands in, since its values are finite. */
struct paged_tile {
    static constexpr uint32_t RUNS = KV_TILE_PAGES;
    static_assert((int)PAGE_TOKENS == (int)MFMA_SIZE);
    const uint16_t *pages[RUNS];
    uint32_t padded;

    paged_tile(const attention_job &job, const task_room &room, visible_range seen,
               uint32_t kv_tile)
        : padded(PADDED_HEAD((uint32_t)job.op.cache.head_size)) {
        UNROLLED (uint32_t run = 0; run < RUNS; run++) {
            uint32_t at = most(least(kv_tile * RUNS + run, seen.last / PAGE_TOKENS),
                               seen.first / PAGE_TOKENS);
            uint32_t page = job.input.pages[room.task.tile.first_page + at];
            pages[run] = (const uint16_t *)head_page(job.op.cache, padded, page,
                                                     room.slice / VALUE_SLICES(padded));
        }
    }

    const uint16_t *key(uint32_t run) const {
        return pages[run] + key_index(padded, lane_item(), 0);
    }

    mfma_inputs values(uint32_t run, uint32_t dimension) const {
        return *(const mfma_inputs *)(pages[run] +
                                      value_index(padded, 4 * lane_quarter(), dimension));
    }
};

struct latent_tile {
    static constexpr uint32_t RUNS = LATENT_TILE / MFMA_SIZE;
    const uint16_t *keys[RUNS], *lines[RUNS][4];

    latent_tile(const attention_job &job, const task_room &room, visible_range seen,
                uint32_t kv_tile) {
        const query_tile &tile = room.task.tile;
        const position_lists &picks = job.op.picks;
        size_t first_pick = (tile.first_row + tile.first_query / job.rules.group) * picks.most;
        auto line = [&](uint32_t index) {
            uint32_t position = least(kv_tile * LATENT_TILE + index, seen.last);
            if (picks.data)
                position = picks.data[first_pick + position];
            uint32_t page = job.input.pages[tile.first_page + position / PAGE_TOKENS];
            return (const uint16_t *)latent_line(job.op.cache, page, position % PAGE_TOKENS);
        };
        UNROLLED (uint32_t run = 0; run < RUNS; run++) {
            keys[run] = line(run * MFMA_SIZE + lane_item());
            UNROLLED (uint32_t i = 0; i < 4; i++)
                lines[run][i] = line(run * MFMA_SIZE + 4 * lane_quarter() + i);
        }
    }

    const uint16_t *key(uint32_t run) const {
        return keys[run];
    }

    mfma_inputs values(uint32_t run, uint32_t dimension) const {
        mfma_inputs four;
        UNROLLED (uint32_t i = 0; i < 4; i++)
            four[i] = (short)lines[run][i][dimension];
        return four;
    }
};

/* A lane's part of its query's result over some positions, not yet normalised. */
struct lane_result {
    mfma_sums sums[VALUE_RUNS] = {};
    softmax all = empty_softmax();
};

DEVICE void add_rescaled(mfma_sums &sums, rescale weights, mfma_sums addition) {
    UNROLLED (uint32_t i = 0; i < 4; i++)
        sums[i] = rescaled_sum(weights, sums[i], addition[i]);
}

/* Scales and masks the scores of the KV tile at position `start`, and gives their softmax. */
template <berth_dtype DTYPE, uint32_t RUNS>
DEVICE softmax weigh_tile(mfma_inputs (&weights)[RUNS], mfma_sums (&scores)[RUNS], uint32_t start,
                          visible_range seen, float scale) {
    softmax tile = empty_softmax();
    UNROLLED (uint32_t i = 0; i < 4 * RUNS; i++) {
        uint32_t position = start + i / 4 * MFMA_SIZE + 4 * lane_quarter() + i % 4;
        bool is_seen = position >= seen.first && position <= seen.last;
        scores[i / 4][i % 4] = is_seen ? scores[i / 4][i % 4] * (scale * LOG2_E) : -INFINITY;
        tile.peak = fmaxf(tile.peak, scores[i / 4][i % 4]);
    }
    tile.peak = join_quarters(tile.peak, [](float a, float b) { return fmaxf(a, b); });
    UNROLLED (uint32_t run = 0; run < RUNS; run++) {
        float powers[4];
        UNROLLED (uint32_t i = 0; i < 4; i++)
            tile.total += powers[i] = power_of_two(scores[run][i] - tile.peak);
        weights[run] = inputs_of<DTYPE>(powers[0], powers[1], powers[2], powers[3]);
    }
    tile.total = join_quarters(tile.total, [](float a, float b) { return a + b; });
    return tile;
}

/* What a wave has of a task: 16 queries, and up to WIDEST_SLICE dimensions of their results. */
struct wave_share {
    uint32_t first_query, first_dimension;
};

/* Merges one KV tile into `partition`. */
template <berth_dtype DTYPE, typename Tile>
DEVICE void attend_kv_tile(lane_result &partition, const attention_job &job, const task_room &room,
                           wave_share share, uint32_t kv_tile) {
    const task_rules &rules = job.rules;
    Tile tile(job, room, visible_from_any(rules, room.task.tile), kv_tile);
    uint32_t size = (uint32_t)job.op.cache.head_size, query = share.first_query + lane_item();
    const uint16_t *staged = (const uint16_t *)(shared_memory() + query * STAGED_LINE_BYTES(size));
    mfma_sums scores[Tile::RUNS] = {};
    ROLLED (uint32_t first = 0; first < size; first += MFMA_SIZE) {
        uint32_t at = first + 4 * lane_quarter();
        UNROLLED (uint32_t run = 0; run < Tile::RUNS; run++)
            mfma<DTYPE>(scores[run], *(const mfma_inputs *)(tile.key(run) + at),
                        *(const mfma_inputs *)(staged + at));
    }

    mfma_inputs weights[Tile::RUNS];
    rescale rescales = merge_softmax(
        partition.all, weigh_tile<DTYPE>(weights, scores, kv_tile * Tile::RUNS * MFMA_SIZE,
                                         visible_from(rules, room.task.tile, query), job.op.scale));
    uint32_t first = room.slice % rules.value_slices * rules.width + share.first_dimension;
    UNROLLED (uint32_t i = 0; i < VALUE_RUNS; i++) {
        if (first + i * MFMA_SIZE >= rules.value_size)
            continue;
        mfma_sums sums = {};
        UNROLLED (uint32_t run = 0; run < Tile::RUNS; run++)
            mfma<DTYPE>(sums, tile.values(run, first + i * MFMA_SIZE + lane_item()), weights[run]);
        add_rescaled(partition.sums[i], rescales, sums);
    }
}

DEVICE void store_result(const attention_job &job, const task_room &room, wave_share share,
                         uint32_t result, const lane_result &from) {
    uint32_t dimension = share.first_dimension + 4 * lane_quarter();
    destination to = find_destination(job, room, result, share.first_query + lane_item(), from.all,
                                      dimension == 0, true);
    float *own = to.sums + dimension;
    int32_t left = (int32_t)(to.size - dimension);
    UNROLLED (int32_t i = 0; i < 4 * VALUE_RUNS; i++)
        if (int32_t at = i / 4 * MFMA_SIZE + i % 4; at < left)
            own[at] = scaled_for(to, from.sums[i / 4][i % 4]);
}

/* A task that is a piece of a partition has a result for each KV tile, and any other has one. */
template <berth_dtype DTYPE, typename Tile>
DEVICE void attend_task(const attention_job &job, const task_room &room, wave_share share) {
    const attention_task &task = room.task;
    uint32_t size = (uint32_t)job.op.cache.head_size;
    stage_queries<DTYPE>(task.tile.queries, size, [&](uint32_t query) {
        query_place place = place_of(job, room, query);
        return place.is_present ? row_of(job.op.queries, place.row) + place.head * size : nullptr;
    });
    block_barrier();
    if (share.first_query >= task.tile.queries || share.first_dimension >= job.rules.width)
        return;
    uint32_t result = task.result;
    ROLLED (uint32_t kv_tile = task.first_tile; kv_tile < task.end_tile;
            result += task.tile.queries) {
        uint32_t end = task.merges[0].tasks > 0 ? kv_tile + 1 : task.end_tile;
        lane_result whole;
        ROLLED (; kv_tile < end;) {
            uint32_t partition_end = least(end, (kv_tile / PARTITION_TILES + 1) * PARTITION_TILES);
            lane_result partition;
            ROLLED (; kv_tile < partition_end; kv_tile++)
                attend_kv_tile<DTYPE, Tile>(partition, job, room, share, kv_tile);
            rescale rescales = merge_softmax(whole.all, partition.all);
            UNROLLED (uint32_t i = 0; i < VALUE_RUNS; i++)
                add_rescaled(whole.sums[i], rescales, partition.sums[i]);
        }
        store_result(job, room, share, result, whole);
    }
}

template <berth_dtype DTYPE, typename Tile>
DEVICE void attend_tasks(const attention_job &job, wave_share share) {
    static_assert(sizeof(task_room) <= TASK_ROOM_BYTES(0));
    uint32_t staged_bytes =
        job.rules.tile_queries * STAGED_LINE_BYTES((uint32_t)job.op.cache.head_size);
    task_room &room = *(task_room *)(shared_memory() + staged_bytes);
    for_each_task<4>(job, room, [&] { attend_task<DTYPE, Tile>(job, room, share); });
}

/* The waves divide the queries. */
template <berth_dtype DTYPE> DEVICE void attend_paged(const attention_job &job) {
    static_assert(MFMA_WAVES * MFMA_SIZE == WARPGROUP * MMA_M);
    attend_tasks<DTYPE, paged_tile>(job, {wave_index() * MFMA_SIZE, 0});
}

/* The waves divide the dimensions, and each works out the same scores. */
template <berth_dtype DTYPE> DEVICE void attend_latent(const attention_job &job) {
    static_assert(MFMA_WAVES * WIDEST_SLICE >= MAX_HEAD_SIZE && (int)MFMA_SIZE == (int)MMA_M);
    attend_tasks<DTYPE, latent_tile>(job, {0, wave_index() * WIDEST_SLICE});
}
