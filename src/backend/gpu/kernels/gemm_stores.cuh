/* A GEMM's epilogue. The sums are transposed through the start of shared memory, so that a warp's
 * stores are coalesced. */
#ifndef BERTH_BACKEND_GPU_KERNELS_GEMM_STORES_CUH
#define BERTH_BACKEND_GPU_KERNELS_GEMM_STORES_CUH

#include "backend/gpu/kernels/gemm_task.cuh"

/* A token's sums. The size puts those that a warp writes at once in different banks. */
struct alignas(VEC_BYTES) tile_row {
    float sums[2 * TILE_WARPS * PANEL_ROWS];
    uint32_t number;
    float factor;
};

/* What the epilogue needs to know of the tile's token that has this thread's index. */
struct token_note {
    uint32_t number;
    float factor;
};

DEVICE token_note note_token(const matmul_job &job, token_tile tile) {
    uint32_t number = token_in(job, tile, least(thread_index(), tile.tokens - 1));
    return {number, job.narrow.factors ? job.narrow.factors[number / job.tokens_per_row] : 1};
}

/* Leaves a tile_row for each token. It needs a barrier on either side. */
template <weight_codes CODES, uint32_t RUNS>
DEVICE void transpose_sums(const matmul_job &job, const panel_pair &pair,
                           const float (&totals)[RUNS][4], token_note note) {
    tile_row *rows = (tile_row *)shared_memory();
    if (thread_index() < RUNS * MMA_N) {
        rows[thread_index()].number = note.number;
        rows[thread_index()].factor = note.factor;
    }
    UNROLLED (uint32_t half = 0; half < 2; half++) {
        uint32_t panel = job.epilogue == EPILOGUE_SWIGLU ? half * TILE_WARPS + warp_index()
                                                         : 2 * warp_index() + half;
        float row_scale = row_factor(lane_row_scale<CODES>(job, pair, half));
        UNROLLED (uint32_t i = 0; i < 2 * RUNS; i++)
            rows[i / 2 * MMA_N + 2 * lane_place() + i % 2].sums[panel * PANEL_ROWS + lane_row()] =
                totals[i / 2][2 * half + i % 2] * row_scale;
    }
}

DEVICE four_floats load_bias(const matmul_job &job, uint32_t part, uint32_t slot, uint32_t row) {
    const panels &weights = job.parts[part];
    return weights.bias && row < weights.rows
               ? *(const four_floats *)(bias_in_slot(job, weights, slot) + row)
               : four_floats{};
}

DEVICE four_floats biased_four(const tile_row &from, uint32_t column, four_floats bias) {
    four_floats values = *(const four_floats *)(from.sums + column);
    UNROLLED (uint32_t i = 0; i < 4; i++)
        values.value[i] = biased(values.value[i], from.factor, bias.value[i]);
    return values;
}

/* An expert's rows are stored as bfloat16: its output, and its inner row, which only a GEMM kernel
 * will read. That must have zeros up to the end of its last K tile. */
DEVICE void store_inner(const matmul_job &job, uint32_t number, uint32_t row, four_floats values) {
    float *output = row_of(job.outputs[0], number);
    if (job.choices)
        *(uint64_t *)((uint16_t *)output + row) =
            (uint64_t)pair_of<BERTH_BFLOAT16>(values.value[2], values.value[3]) << 32 |
            pair_of<BERTH_BFLOAT16>(values.value[0], values.value[1]);
    else
        *(four_floats *)(output + row) = values;
}

/* In these two a lane has four outputs, which may reach into the row's padding. */
DEVICE void store_tile(const matmul_job &job, const panel_pair &first, uint32_t slot,
                       uint32_t tokens) {
    const tile_row *rows = (const tile_row *)shared_memory();
    uint32_t column = lane_index() * 4, row = first.first_row[0] + column;
    if (row >= job.parts[first.part[0]].rows)
        return;
    four_floats bias = load_bias(job, first.part[0], slot, row);
    constexpr uint32_t together =
        SLIM_TOKENS / TILE_WARPS; /* loads that are on their way at once */
    for (uint32_t start = warp_index(); start < tokens; start += SLIM_TOKENS) {
        four_floats *outputs[together], earlier[together] = {};
        UNROLLED (uint32_t i = 0; i < together; i++) {
            uint32_t token = start + i * TILE_WARPS;
            outputs[i] =
                (four_floats *)(row_of(job.outputs[first.part[0]], rows[token].number) + row);
            if (job.epilogue == EPILOGUE_ADD && token < tokens)
                earlier[i] = *outputs[i];
        }
        UNROLLED (uint32_t i = 0; i < together; i++) {
            four_floats values = biased_four(rows[start + i * TILE_WARPS], column, bias);
            UNROLLED (uint32_t j = 0; j < 4; j++)
                values.value[j] = scaled_output(job, values.value[j], earlier[i].value[j]);
            if (start + i * TILE_WARPS < tokens && job.choices)
                store_inner(job, rows[start + i * TILE_WARPS].number, row, values);
            else if (start + i * TILE_WARPS < tokens)
                *outputs[i] = values;
        }
    }
}

DEVICE void store_squared_tile(const matmul_job &job, const panel_pair &first, uint32_t slot,
                               uint32_t tokens) {
    const tile_row *rows = (const tile_row *)shared_memory();
    uint32_t column = lane_index() * 4, row = first.first_row[0] + column;
    if (row / K_TILE * K_TILE >= job.parts[0].rows)
        return;
    four_floats bias = load_bias(job, 0, slot, row);
    for (uint32_t token = warp_index(); token < tokens; token += TILE_WARPS) {
        four_floats values = biased_four(rows[token], column, bias);
        UNROLLED (uint32_t i = 0; i < 4; i++)
            values.value[i] = row + i < job.parts[0].rows ? squared_relu(values.value[i]) : 0;
        store_inner(job, rows[token].number, row, values);
    }
}

/* The SwiGLU epilogue. The block's rows are one K tile of the inner row. */
DEVICE void store_gated_tile(const matmul_job &job, const panel_pair &first, uint32_t slot,
                             uint32_t tokens) {
    static_assert(TILE_WARPS * PANEL_ROWS == K_TILE);
    const tile_row *rows = (const tile_row *)shared_memory();
    uint32_t column = thread_index() * 4 % K_TILE, row = first.first_row[0] + column;
    four_floats biases[2] = {load_bias(job, 0, slot, row), load_bias(job, 1, slot, row)};
    for (uint32_t token = thread_index() * 4 / K_TILE; token < tokens;
         token += TILE_THREADS * 4 / K_TILE) {
        four_floats values = biased_four(rows[token], column, biases[0]);
        four_floats up = biased_four(rows[token], K_TILE + column, biases[1]);
        UNROLLED (uint32_t i = 0; i < 4; i++)
            values.value[i] =
                row + i < job.parts[0].rows ? swiglu(values.value[i], up.value[i]) : 0;
        store_inner(job, rows[token].number, row, values);
    }
}

/* The same for gates and ups that alternate in one matrix. */
DEVICE void store_clamped_tile(const matmul_job &job, const panel_pair &first, uint32_t slot,
                               uint32_t tokens) {
    const tile_row *rows = (const tile_row *)shared_memory();
    uint32_t column = thread_index() * 4 % K_TILE * 2, row = first.first_row[0] + column;
    four_floats biases[2] = {load_bias(job, 0, slot, row), load_bias(job, 0, slot, row + 4)};
    for (uint32_t token = thread_index() * 4 / K_TILE; token < tokens;
         token += TILE_THREADS * 4 / K_TILE) {
        four_floats values;
        UNROLLED (uint32_t i = 0; i < 4; i++) {
            four_floats pairs = biased_four(rows[token], column + i / 2 * 4, biases[i / 2]);
            values.value[i] = row + 2 * i < job.parts[0].rows
                                  ? clamped_activation(job.clamp, pairs.value[i % 2 * 2],
                                                       pairs.value[i % 2 * 2 + 1])
                                  : 0;
        }
        store_inner(job, rows[token].number, row / 2, values);
    }
}

DEVICE void store_task(const matmul_job &job, gemm_task task) {
    token_tile tile = task.tile;
    panel_pair first = find_pair(job, task.block, TILE_WARPS, 0, 0);
    if (job.epilogue == EPILOGUE_SWIGLU)
        store_gated_tile(job, first, tile.slot, tile.tokens);
    else if (job.epilogue == EPILOGUE_RELU2)
        store_squared_tile(job, first, tile.slot, tile.tokens);
    else if (job.epilogue == EPILOGUE_CLAMPED)
        store_clamped_tile(job, first, tile.slot, tile.tokens);
    else
        store_tile(job, first, tile.slot, tile.tokens);
}

#endif
