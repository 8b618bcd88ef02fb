/* Absorbed latent attention (MLA): the per-head matmuls on either side of it, its indexer's scores,
 * and attention over a latent cache. Each line of the cache is staged once, and serves as both key
 * and value. */
#ifndef BERTH_BACKEND_GPU_KERNELS_LATENT_CUH
#define BERTH_BACKEND_GPU_KERNELS_LATENT_CUH

#include "backend/gpu/kernels/indexer.cuh"
#include "backend/gpu/kernels/sections.cuh"

/* OP_ABSORB and OP_EXPAND. The weights are read one by one, since for OP_ABSORB they lie across the
 * fragments that they were packed in. */
DEVICE void multiply_heads(const row_job &job) {
    constexpr uint32_t RUNS = PER_HEAD_ROWS / MMA_N;
    const per_head_op &step = job.step.per_head;
    bool absorbs = job.step.kind == OP_ABSORB;
    uint32_t inputs = absorbs ? (uint32_t)step.rows : job.table.columns;
    uint32_t outputs = absorbs ? job.table.columns : (uint32_t)step.rows;
    uint32_t tiles = divide_up_32(outputs, MMA_M);
    uint32_t task = block_index() % job.blocks * block_warps() + warp_index();
    uint32_t head = task / tiles, first_output = task % tiles * MMA_M + lane_row();
    uint32_t first_row = block_index() / job.blocks * PER_HEAD_ROWS;
    uint32_t first_weight = (uint32_t)(head * step.head_rows + step.first_row);
    /* A head's warps prefetch its panels between them. */
    for (uint32_t row = task % tiles * PANEL_ROWS;
         first_row == 0 && head < step.heads && row < step.rows; row += tiles * PANEL_ROWS)
        prefetch_bytes(panel_of(job.table, first_weight + row), job.table.bytes);
    await_inputs();
    uint32_t rows = *job.rows;
    if (head >= step.heads || first_row >= rows)
        return;
    auto weight = [&](uint32_t output, uint32_t input) {
        return output >= outputs || input >= inputs
                   ? 0
                   : weight_at(job.table, first_weight + (absorbs ? input : output),
                               absorbs ? output : input);
    };
    float sums[RUNS][4] = {};
    ROLLED (uint32_t first = 2 * lane_place(); first / MMA_K * MMA_K < inputs; first += MMA_K) {
        uint32_t a[4];
        UNROLLED (uint32_t i = 0; i < 4; i++) {
            uint32_t output = first_output + i % 2 * 8, input = first + i / 2 * 8;
            a[i] = pair_of<BERTH_BFLOAT16>(weight(output, input), weight(output, input + 1));
        }
        UNROLLED (uint32_t run = 0; run < RUNS; run++) {
            if (first_row + run * MMA_N >= rows)
                break;
            const float *values =
                row_of(step.input, least(first_row + run * MMA_N + lane_row(), rows - 1)) +
                head * step.input_stride;
            auto value = [&](uint32_t input) { return input < inputs ? values[input] : 0; };
            uint32_t b[2] = {pair_of<BERTH_BFLOAT16>(value(first), value(first + 1)),
                             pair_of<BERTH_BFLOAT16>(value(first + 8), value(first + 9))};
            mma<BERTH_BFLOAT16>(sums[run], a, b);
        }
    }
    UNROLLED (uint32_t i = 0; i < 4 * RUNS; i++) {
        uint32_t row = first_row + i / 4 * MMA_N + 2 * lane_place() + i % 2;
        uint32_t output = first_output + i % 4 / 2 * 8;
        if (row < rows && output < outputs)
            row_of(step.output, row)[head * step.output_stride + output] = sums[i / 4][i % 4];
    }
}

/* Multiplies MMA_M staged queries by eight keys. `key` is the one of this lane's row. */
template <berth_dtype DTYPE>
DEVICE void multiply_lines(float (&sums)[4], uint32_t first_head, const char *key, uint32_t size) {
    uint32_t words = STAGED_LINE_BYTES(size) / 4;
    const uint32_t *upper = (const uint32_t *)shared_memory() + (first_head + lane_row()) * words;
    const uint32_t *lower = upper + 8 * words, *pairs = (const uint32_t *)key;
    UNROLLED_BY (4, uint32_t first = 0; first < LATENT_LINE(size) / 2; first += MMA_K / 2) {
        uint32_t at = first + lane_place();
        uint32_t a[4] = {upper[at], lower[at], upper[at + QUAD], lower[at + QUAD]};
        uint32_t b[2] = {pairs[at], pairs[at + QUAD]};
        mma<DTYPE>(sums, a, b);
    }
}

/* The indexer's scores. A row's blocks divide its positions, and a warp takes eight at a time. */
template <berth_dtype DTYPE> DEVICE void score_positions(const row_job &job) {
    const pick_op &step = job.step.pick;
    uint32_t index = block_index() / job.blocks, row = job.first_row + index;
    uint32_t size = (uint32_t)step.cache.head_size, heads = (uint32_t)step.heads;
    uint32_t start = block_index() % job.blocks * block_warps() * MMA_N;
    await_inputs();
    uint32_t seen = row < *job.rows ? job.input.positions[row] + 1 : 0;
    if (seen <= step.picks.most || start >= seen)
        return;
    const uint32_t *pages = pages_of_row(job.input, row);
    stage_queries<DTYPE>(heads, size,
                         [&](uint32_t head) { return row_of(step.queries, row) + head * size; });
    block_barrier();
    for (uint32_t first = start + warp_index() * MMA_N; first < seen;
         first += job.blocks * block_warps() * MMA_N) {
        uint32_t position = least(first + lane_row(), seen - 1);
        const char *key =
            latent_line(step.cache, pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
        float totals[2] = {};
        for (uint32_t first_head = 0; first_head < heads; first_head += MMA_M) {
            float products[4] = {};
            multiply_lines<DTYPE>(products, first_head, key, size);
            UNROLLED (uint32_t i = 0; i < 4; i++)
                if (uint32_t head = first_head + i / 2 * 8 + lane_row(); head < heads)
                    totals[i % 2] += row_of(step.weights, row)[head] * relu(products[i]);
        }
        UNROLLED (uint32_t i = 0; i < 2; i++) {
            UNROLLED (uint32_t distance = QUAD; distance < WARP; distance *= 2)
                totals[i] += shuffle_xor(totals[i], distance);
            if (uint32_t at = first + 2 * lane_place() + i; lane_row() == 0 && at < seen)
                row_of(step.scores, index)[at] = totals[i];
        }
    }
}

/* The line of a KV tile that this lane's quad brings and scores. Past the last that is seen, that
 * one stands in. */
DEVICE const char *find_line(const attention_job &job, const query_tile &tile, uint32_t last,
                             uint32_t kv_tile) {
    const position_lists &picks = job.op.picks;
    uint32_t position = least(kv_tile * LATENT_TILE + thread_index() / QUAD, last);
    if (picks.data)
        position = picks.data[(tile.first_row + tile.first_query / job.rules.group) * picks.most +
                              position];
    return latent_line(job.op.cache, job.input.pages[tile.first_page + position / PAGE_TOKENS],
                       position % PAGE_TOKENS);
}

/* Each warp scores the eight lines that it brought. Then all get all the products. */
template <berth_dtype DTYPE>
DEVICE void score_lines(float (&products)[LATENT_WARPS][4], char *lines, uint32_t size) {
    float *shared = (float *)(lines + LATENT_TILE * STAGED_LINE_BYTES(size)), own[4] = {};
    auto pair_at = [&](uint32_t run, uint32_t half) -> two_floats & {
        return *(two_floats *)(shared + (half * 8 + lane_row()) * TILE_SCORE_FLOATS +
                               lane_dimension(run));
    };
    multiply_lines<DTYPE>(own, 0, lines + thread_index() / QUAD * STAGED_LINE_BYTES(size), size);
    UNROLLED (uint32_t half = 0; half < 2; half++)
        pair_at(warp_index(), half) = {{own[2 * half], own[2 * half + 1]}};
    block_barrier();
    UNROLLED (uint32_t i = 0; i < 2 * LATENT_WARPS; i++) {
        two_floats pair = pair_at(i / 2, i % 2);
        products[i / 2][i % 2 * 2] = pair.value[0];
        products[i / 2][i % 2 * 2 + 1] = pair.value[1];
    }
}

/* The warps divide a KV tile's positions among them to score it, and then the dimensions of its
 * values. Other blocks on the multiprocessor work while this one waits for its lines. */
template <berth_dtype DTYPE>
DEVICE void attend_latent_task(const attention_job &job, task_room &room) {
    constexpr uint32_t RUNS = MAX_HEAD_SIZE / MMA_N / LATENT_WARPS;
    const attention_op &step = job.op;
    const attention_task &task = room.task;
    uint32_t size = (uint32_t)step.cache.head_size, line_bytes = STAGED_LINE_BYTES(size);
    uint32_t last = visible_from_any(job.rules, task.tile).last;
    const visible_range seen[2] = {visible_from(job.rules, task.tile, lane_row()),
                                   visible_from(job.rules, task.tile, 8 + lane_row())};
    uint32_t first_dimension = warp_index() * RUNS * MMA_N;
    char *lines = shared_memory() + MMA_M * line_bytes;
    await_inputs();
    const char *from = find_line(job, task.tile, last, task.first_tile);
    partition_sums<RUNS> partition = {{}, {empty_softmax(), empty_softmax()}};
    ROLLED (uint32_t kv_tile = task.first_tile; kv_tile < task.end_tile; kv_tile++) {
        for (uint32_t at = lane_place() * VEC_BYTES; at < LATENT_LINE(size) * 2;
             at += QUAD * VEC_BYTES)
            copy_async(lines + thread_index() / QUAD * line_bytes + at, from + at);
        commit_copies();
        from = find_line(job, task.tile, last, kv_tile + 1);
        if (kv_tile == task.first_tile)
            stage_queries<DTYPE>(MMA_M, size, [&](uint32_t query) {
                query_place place = place_of(job, room, query);
                return place.is_present ? row_of(step.queries, place.row) + place.head * size
                                        : nullptr;
            });
        await_copies<0>();
        block_barrier();
        float products[LATENT_WARPS][4];
        score_lines<DTYPE>(products, lines, size);
        uint32_t weights[LATENT_TILE / MMA_K][4];
        rescale rescales[2];
        weigh_scores<DTYPE>(weights, rescales, partition.all, products, kv_tile * LATENT_TILE, seen,
                            step.scale);
        UNROLLED (uint32_t run = 0; run < RUNS; run++) {
            uint32_t dimension = first_dimension + run * MMA_N;
            if (dimension >= step.latent)
                break;
            vec128 values =
                load_transposed_fragments(lines + lane_index() * line_bytes + dimension * 2);
            float tile_sums[4] = {};
            UNROLLED (uint32_t k = 0; k < LATENT_TILE / MMA_K; k++)
                mma<DTYPE>(tile_sums, weights[k], values.word + 2 * k);
            UNROLLED (uint32_t i = 0; i < 4; i++)
                partition.sums[run][i] =
                    rescaled_sum(rescales[i / 2], partition.sums[run][i], tile_sums[i]);
        }
        if (first_dimension < step.latent)
            end_kv_tile<false>(job, room, partition, kv_tile, 0, first_dimension);
        block_barrier();
    }
}

template <berth_dtype DTYPE> DEVICE void attend_latent(const attention_job &job) {
    task_room &room =
        *(task_room *)(shared_memory() + LATENT_BYTES((uint32_t)job.op.cache.head_size));
    for_each_task(job, room, [&] { attend_latent_task<DTYPE>(job, room); });
}

#endif
