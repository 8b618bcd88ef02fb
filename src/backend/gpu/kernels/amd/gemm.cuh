/* GEMM on MFMA, for every batch size and for the experts, and a microbenchmark of MFMA's peak. A
 * pair of panels is A, and 16 tokens are B. Both go from global memory straight into registers. */
#include "backend/gpu/kernels/bytes.cuh"
#include "backend/gpu/kernels/gemm_stores.cuh"

/* The order of the inputs is free, so long as A and B agree. So over a K tile's four MFMAs, a lane
 * takes 16 neighbouring inputs, which have one scale. */
enum { LANE_INPUTS = K_TILE * MFMA_SIZE / WAVE, TILE_RUNS = SLIM_TOKENS / MFMA_SIZE };

static_assert((int)LANE_INPUTS == (int)NVFP4_GROUP && 2 * PANEL_ROWS == MFMA_SIZE);

struct alignas(VEC_BYTES) lane_inputs {
    mfma_inputs step[LANE_INPUTS / 4];
};

/* One of a pair's 16 rows. */
struct panel_row {
    const panels &weights;
    const char *panel;
    uint32_t row; /* within the panel */
};

DEVICE panel_row row_of_pair(const matmul_job &job, const panel_pair &pair, uint32_t row) {
    bool is_lower = row >= PANEL_ROWS;
    return {job.parts[is_lower ? pair.part[1] : pair.part[0]],
            is_lower ? pair.data[1] : pair.data[0], row % PANEL_ROWS};
}

/* The code is in the low bits. gfx942's own FP8 has another bias, and gfx90a has none, so E4M3's
 * bits are moved to a float's places, where they make 2^-120 of its value. */
template <weight_codes CODES> DEVICE float code_value(uint32_t code, int zero) {
    if constexpr (CODES == CODES_FP8)
        return float_from_bits((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120F;
    else if constexpr (CODES_ARE_FP4(CODES))
        return e2m1_widen(code);
    else
        return (float)((CODES == CODES_INT8 ? (int8_t)code : (int)(code & 15)) - zero);
}

/* The weights from `column` on, as bfloat16. NVFP4's row scale is left to the epilogue. */
template <weight_codes CODES> DEVICE lane_inputs load_weights(panel_row from, uint32_t column) {
    const panels &weights = from.weights;
    size_t start = code_place(CODES, from.row, column);
    uint32_t pairs[LANE_INPUTS / 2];
    UNROLLED (uint32_t i = 0; i < LANE_INPUTS / 2; i++) {
        size_t place = code_place(CODES, 0, 2 * i);
        pairs[i] = ((const uint32_t *)from.panel + start / 32)[place / 32] >> (start + place) % 32;
    }
    if constexpr (CODES != CODES_NONE) {
        uint32_t index = group_index(from.row, group_of(weights, column));
        float scale = load_scale(from.panel + weights.scales_offset, weights.dtype, index);
        int zero = zero_at(weights, from.panel, index);
        UNROLLED (uint32_t &pair : pairs)
            pair = pair_of<BERTH_BFLOAT16>(code_value<CODES>(pair, zero) * scale,
                                           code_value<CODES>(pair >> 16, zero) * scale);
    }
    return __builtin_bit_cast(lane_inputs, pairs);
}

/* Leaves the sums of one of the task's pairs in the tokens' tile_rows. */
template <weight_codes CODES>
DEVICE void multiply_pair(const matmul_job &job, gemm_task task, uint32_t index,
                          const uint16_t *const (&tokens)[TILE_RUNS]) {
    panel_pair pair = find_pair(job, task.block, TILE_WARPS, index, task.tile.slot);
    panel_row mine = row_of_pair(job, pair, lane_item());
    uint32_t k_tiles = job.parts[0].k_tiles;
    mfma_sums totals[TILE_RUNS] = {};
    ROLLED (uint32_t first = 0; first < k_tiles; first += K_SLICE_TILES) {
        mfma_sums sums[TILE_RUNS] = {};
        ROLLED (uint32_t k_tile = first; k_tile < least(first + K_SLICE_TILES, k_tiles); k_tile++) {
            uint32_t column = k_tile * K_TILE + lane_quarter() * LANE_INPUTS;
            lane_inputs a = load_weights<CODES>(mine, column);
            UNROLLED (uint32_t run = 0; run < TILE_RUNS; run++) {
                if (run > 0 && run * MFMA_SIZE >= task.tile.tokens)
                    break;
                lane_inputs b = *(const lane_inputs *)(tokens[run] + column);
                UNROLLED (uint32_t i = 0; i < LANE_INPUTS / 4; i++)
                    mfma<BERTH_BFLOAT16>(sums[run], a.step[i], b.step[i]);
            }
        }
        UNROLLED (uint32_t run = 0; run < TILE_RUNS; run++)
            totals[run] += sums[run];
    }

    panel_row summed = row_of_pair(job, pair, 4 * lane_quarter());
    mfma_sums factors = 1;
    UNROLLED (uint32_t i = 0; i < 4; i++)
        if (CODES_ARE_FP4(CODES) && summed.weights.row_scales_offset)
            factors[i] = row_factor(row_scale_in(summed.weights, summed.panel, summed.row + i));
    uint32_t half = 4 * lane_quarter() / PANEL_ROWS;
    uint32_t panel = job.epilogue == EPILOGUE_SWIGLU ? half * TILE_WARPS + index : 2 * index + half;
    UNROLLED (uint32_t run = 0; run < TILE_RUNS; run++) {
        tile_row &to = ((tile_row *)shared_memory())[run * MFMA_SIZE + lane_item()];
        *(mfma_sums *)(to.sums + panel * PANEL_ROWS + summed.row) = totals[run] * factors;
    }
}

/* A block for each task. For a token that is absent, the last stands in. */
template <weight_codes CODES> DEVICE void mfma_gemm(const matmul_job &job) {
    static_assert(SLIM_TOKENS * sizeof(tile_row) <= MFMA_GEMM_BYTES);
    if (block_index() >= count_gemm_tasks<SLIM_TOKENS>(job))
        return;
    gemm_task task = find_gemm_task<SLIM_TOKENS>(job, block_index());
    const uint16_t *tokens[TILE_RUNS];
    UNROLLED (uint32_t run = 0; run < TILE_RUNS; run++) {
        uint32_t index = least(run * MFMA_SIZE + lane_item(), task.tile.tokens - 1);
        tokens[run] = job.narrow.data +
                      token_in(job, task.tile, index) / job.tokens_per_row * job.narrow.stride;
    }
    ROLLED (uint32_t index = wave_index(); index < TILE_WARPS; index += TILE_THREADS / WAVE)
        multiply_pair<CODES>(job, task, index, tokens);
    if (thread_index() < SLIM_TOKENS) {
        token_note note = note_token(job, task.tile);
        tile_row &mine = ((tile_row *)shared_memory())[thread_index()];
        mine.number = note.number;
        mine.factor = note.factor;
    }
    block_barrier();
    store_task(job, task);
}

/* A round is as much work as NVIDIA's: a wide tile's K tile. */
DEVICE void multiply_rounds(const bytes_job &job) {
    constexpr uint32_t runs = WIDE_TOKENS / MFMA_SIZE;
    constexpr uint32_t steps = TILE_WARPS / (TILE_THREADS / WAVE) * K_TILE / MFMA_SIZE;
    mfma_inputs inputs[runs];
    UNROLLED (uint32_t i = 0; i < runs; i++) {
        uint32_t index = 2 * (i * TILE_THREADS + thread_index());
        inputs[i] = __builtin_bit_cast(mfma_inputs,
                                       (uint64_t)random_pair(index) << 32 | random_pair(index + 1));
    }
    mfma_sums sums[runs] = {};
    ROLLED (size_t round = 0; round < job.count; round++)
        UNROLLED (uint32_t i = 0; i < steps * runs; i++)
            mfma<BERTH_BFLOAT16>(sums[i % runs], inputs[i / runs % runs], inputs[i % runs]);
    uint32_t mixed = 0;
    UNROLLED (uint32_t i = 0; i < 4 * runs; i++)
        mixed += float_bits(sums[i / 4][i % 4]);
    if (mixed == RARE_BITS)
        *(uint32_t *)job.other = mixed;
}
