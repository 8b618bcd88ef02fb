/* Absorbed latent attention (MLA): the per-head matmuls on either side of it, and attention over a
 * latent cache. Each line of the cache is staged once, and serves as both key and value. */
#ifndef BERTH_BACKEND_GPU_KERNELS_LATENT_CUH
#define BERTH_BACKEND_GPU_KERNELS_LATENT_CUH

#include "backend/gpu/kernels/softmax.cuh"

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

/* The block table of a row's sequence. A whole warp looks for it. */
DEVICE const uint32_t *pages_of_row(const batch &input, uint32_t row) {
    uint32_t first_page = 0;
    for (uint32_t i = lane_index(); i < input.counts->spans; i += WARP)
        if (row - input.spans[i].first_row < input.spans[i].rows)
            first_page = input.spans[i].first_page;
    return input.pages + warp_max(first_page);
}

/* The block narrows `heads` queries into the first lines of shared memory, with zeros up to a
 * multiple of MMA_M lines. */
template <berth_dtype DTYPE>
DEVICE void stage_latent_queries(const float *queries, uint32_t heads, uint32_t size) {
    for (uint32_t head = warp_index(); head < divide_up_32(heads, MMA_M) * MMA_M;
         head += block_warps()) {
        uint32_t *line = (uint32_t *)(shared_memory() + head * STAGED_LINE_BYTES(size));
        auto value = [&](uint32_t i) {
            return head < heads && i < size ? queries[head * size + i] : 0;
        };
        for (uint32_t i = 2 * lane_index(); i < LATENT_LINE(size); i += 2 * WARP)
            line[i / 2] = pair_of<DTYPE>(value(i), value(i + 1));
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

/* Each warp brings the lines that it will score. Past the last, that one stands in. */
DEVICE void fetch_lines(const attention_op &step, char *lines, const uint32_t *pages,
                        const uint32_t *picks, uint32_t first, uint32_t count) {
    uint32_t size = (uint32_t)step.cache.head_size, line = warp_index() * MMA_N + lane_row();
    uint32_t place = least(first + line, count - 1), position = picks ? picks[place] : place;
    const char *from =
        latent_line(step.cache, pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
    for (uint32_t at = lane_place() * VEC_BYTES; at < LATENT_LINE(size) * 2; at += QUAD * VEC_BYTES)
        copy_async(lines + line * STAGED_LINE_BYTES(size) + at, from + at);
    commit_copies();
    await_copies<0>();
}

/* Every warp works out the tile's softmax for itself, and gets the weights as A fragments. */
template <berth_dtype DTYPE>
DEVICE softmax weigh_tile(uint32_t (&weights)[LATENT_TILE / MMA_K][4], const float *scores,
                          uint32_t half) {
    two_floats own[LATENT_WARPS];
    softmax tile = empty_softmax();
    UNROLLED (uint32_t run = 0; run < LATENT_WARPS; run++) {
        own[run] = *(const two_floats *)(scores + (half * 8 + lane_row()) * TILE_SCORE_FLOATS +
                                         lane_dimension(run));
        tile.peak = fmaxf(tile.peak, fmaxf(own[run].value[0], own[run].value[1]));
    }
    tile.peak = lanes_max<QUAD>(tile.peak);
    UNROLLED (uint32_t run = 0; run < LATENT_WARPS; run++) {
        UNROLLED (float &score : own[run].value)
            tile.total += score = power_of_two(score - tile.peak);
        weights[run / 2][run % 2 * 2 + half] = pair_of<DTYPE>(own[run].value[0], own[run].value[1]);
    }
    tile.total = lanes_sum<QUAD>(tile.total);
    return tile;
}

/* The warps divide a tile's positions among them to score it, and then the dimensions of its
 * values, in runs of eight. */
template <berth_dtype DTYPE> DEVICE void attend_latent(const row_job &job) {
    constexpr uint32_t RUNS = MAX_HEAD_SIZE / MMA_N / LATENT_WARPS;
    const attention_op &step = job.step.attention;
    uint32_t row = block_index() / job.blocks, first_head = block_index() % job.blocks * MMA_M;
    uint32_t size = (uint32_t)step.cache.head_size, latent = (uint32_t)step.latent;
    uint32_t heads = least<uint32_t>((uint32_t)step.heads - first_head, MMA_M);
    await_inputs();
    if (row >= *job.rows)
        return;
    const uint32_t *pages = pages_of_row(job.input, row);
    const uint32_t *picks = step.picks.data ? step.picks.data + row * step.picks.most : nullptr;
    uint32_t count = job.input.positions[row] + 1;
    count = picks ? least(count, (uint32_t)step.picks.most) : count;
    uint32_t line_bytes = STAGED_LINE_BYTES(size);
    char *lines = shared_memory() + MMA_M * line_bytes;
    float *scores = (float *)(lines + LATENT_TILE * line_bytes);
    stage_latent_queries<DTYPE>(row_of(step.queries, row) + first_head * size, heads, size);

    float sums[RUNS][4] = {};
    softmax all[2] = {empty_softmax(), empty_softmax()};
    for (uint32_t first = 0; first < count; first += LATENT_TILE) {
        fetch_lines(step, lines, pages, picks, first, count);
        block_barrier();
        float products[4] = {};
        multiply_lines<DTYPE>(products, 0, lines + (warp_index() * MMA_N + lane_row()) * line_bytes,
                              size);
        UNROLLED (uint32_t i = 0; i < 4; i++) {
            uint32_t line = lane_dimension(warp_index()) + i % 2;
            scores[(i / 2 * 8 + lane_row()) * TILE_SCORE_FLOATS + line] =
                first + line < count ? products[i] * (step.scale * LOG2_E) : -INFINITY;
        }
        block_barrier();
        uint32_t weights[LATENT_TILE / MMA_K][4];
        rescale rescales[2];
        UNROLLED (uint32_t half = 0; half < 2; half++)
            rescales[half] = merge_softmax(all[half], weigh_tile<DTYPE>(weights, scores, half));
        UNROLLED (uint32_t run = 0; run < RUNS; run++) {
            uint32_t dimension = (run * LATENT_WARPS + warp_index()) * MMA_N;
            if (dimension >= latent)
                break;
            auto value = [&](uint32_t line) -> uint32_t {
                return ((const uint16_t *)(lines + line * line_bytes))[dimension + lane_row()];
            };
            float tile_sums[4] = {};
            UNROLLED (uint32_t k = 0; k < LATENT_TILE / MMA_K; k++) {
                uint32_t line = lane_dimension(2 * k);
                uint32_t b[2] = {value(line) | value(line + 1) << 16,
                                 value(line + 8) | value(line + 9) << 16};
                mma<DTYPE>(tile_sums, weights[k], b);
            }
            UNROLLED (uint32_t i = 0; i < 4; i++)
                sums[run][i] = rescaled_sum(rescales[i / 2], sums[run][i], tile_sums[i]);
        }
        block_barrier();
    }
    float *output = row_of(step.output, row) + first_head * latent;
    UNROLLED (uint32_t run = 0; run < RUNS; run++) {
        if (run * LATENT_WARPS * MMA_N >= latent)
            break;
        UNROLLED (uint32_t i = 0; i < 4; i++) {
            uint32_t head = i / 2 * 8 + lane_row();
            uint32_t dimension = lane_dimension(run * LATENT_WARPS + warp_index()) + i % 2;
            if (head < heads && dimension < latent)
                output[head * latent + dimension] = normalised(sums[run][i], all[i / 2]);
        }
    }
}

#endif
