/* GEMM, and the grouped GEMM of the experts, for many tokens. A block has 16 panels and a tile of
 * tokens, whose K tiles pass through a multistage cp.async pipeline in shared memory, into mma.sync
 * or on Hopper wgmma. Two small kernels run first: one narrows the inputs to bfloat16, and one
 * sorts the expert choices by slot. */
#include "backend/gpu/kernels/matmul.cuh"

/* RMSNorm and the cast to bfloat16. A block for each row. */
DEVICE void narrow_row(const narrow_job &job) {
    await_inputs();
    uint32_t row = block_index(), k_slices = divide_up_32(job.columns, K_SLICE);
    if (row >= *job.rows)
        return;
    float *squares = (float *)shared_memory();
    for (uint32_t k_slice = warp_index(); k_slice < k_slices; k_slice += block_warps()) {
        float sum;
        vec128 pairs = narrow_eight(load_eight(row_of(job.input, row), k_slice, job.columns),
                                    load_norm(job.norm, k_slice, job.columns), job.norm, k_slice,
                                    job.columns, sum);
        if (lane_column(k_slice) < job.output.stride)
            *(vec128 *)(job.output.data + row * job.output.stride + lane_column(k_slice)) = pairs;
        if (lane_index() == 0)
            squares[k_slice] = sum;
    }
    if (!job.norm.weight)
        return;
    block_barrier();
    if (thread_index() > 0)
        return;
    float total = 0;
    for (uint32_t k_slice = 0; k_slice < k_slices; k_slice++)
        total += squares[k_slice];
    job.output.factors[row] = norm_factor(total, job.columns, job.norm.epsilon);
}

/* Sorts the expert choices by slot and cuts them into tiles, as vLLM's moe_align_block_size does,
 * in one block. The order of the tiles, and of a slot's choices, is left to chance: no token's
 * result depends on its neighbours. */
DEVICE void group_choices(const group_job &job) {
    uint32_t *places = (uint32_t *)shared_memory();
    uint32_t *placed = places + job.slots, *tiles = placed + 1;
    for (uint32_t i = thread_index(); i < job.slots + 2; i += block_threads())
        places[i] = 0;
    await_inputs();
    block_barrier();
    uint32_t count = *job.rows * job.per_token;
    UNROLLED_BY (8, uint32_t i = thread_index(); i < count; i += block_threads())
        if (uint32_t slot = job.choices[i].slot; slot != NO_SLOT)
            atomic_add(&places[slot], 1U);
    block_barrier();
    for (uint32_t slot = thread_index(); slot < job.slots; slot += block_threads()) {
        uint32_t tokens = places[slot], first = places[slot] = atomic_add(placed, tokens);
        token_tile *tile =
            job.groups.tiles + atomic_add(tiles, divide_up_32(tokens, job.tile_tokens));
        for (uint32_t at = 0; at < tokens; at += job.tile_tokens)
            *tile++ = {slot, first + at, least(job.tile_tokens, tokens - at)};
    }
    block_barrier();
    UNROLLED_BY (8, uint32_t i = thread_index(); i < count; i += block_threads())
        if (uint32_t slot = job.choices[i].slot; slot != NO_SLOT)
            job.groups.sorted[atomic_add(&places[slot], 1U)] = i;
    if (thread_index() == 0)
        *job.groups.tile_count = *tiles;
}

DEVICE uint32_t token_in(const matmul_job &job, token_tile tile, uint32_t index) {
    return job.choices ? job.groups.sorted[tile.first + index] : tile.first + index;
}

enum { LINES_AT_ONCE = TILE_THREADS / LINE_VECS };

/* Where a thread's vectors of the first K tile come from, as offsets, since a pointer for each
 * would not fit in sm_80's registers. The lines of absent tokens are left as they are, and spoil
 * only their own sums. */
template <uint32_t TOKENS> struct tile_sources {
    const vec128 *base;
    uint32_t lines[TOKENS / LINES_AT_ONCE]; /* in vectors from there */
};

constexpr uint32_t ABSENT_LINE = UINT32_MAX;

template <weight_codes CODES, uint32_t TOKENS, uint32_t STAGES>
DEVICE char *stage_of(uint32_t k_tile) {
    return shared_memory() + k_tile % STAGES * TILE_STAGE_BYTES(CODES, TOKENS);
}

template <weight_codes CODES, uint32_t TOKENS, uint32_t STAGES>
DEVICE char *staged_panels(uint32_t k_tile) {
    return stage_of<CODES, TOKENS, STAGES>(k_tile) + TOKENS * LINE_BYTES +
           warp_index() * 2 * K_TILE_BYTES(CODES);
}

/* A warp copies its own panels, so reading them needs no block barrier. */
template <weight_codes CODES, uint32_t TOKENS, uint32_t STAGES>
DEVICE void fetch_k_tile(const tile_sources<TOKENS> &from, const panel_pair &pair, uint32_t k_tile,
                         uint32_t k_tiles) {
    constexpr uint32_t bytes = K_TILE_BYTES(CODES);
    if (k_tile < k_tiles) {
        UNROLLED (uint32_t i = 0; i < 2 * bytes / (WARP * VEC_BYTES); i++) {
            uint32_t at = (i * WARP + lane_index()) * VEC_BYTES;
            copy_async(staged_panels<CODES, TOKENS, STAGES>(k_tile) + at,
                       (at < bytes ? pair.data[0] : pair.data[1]) + k_tile * bytes + at % bytes);
        }
        char *to = stage_of<CODES, TOKENS, STAGES>(k_tile) +
                   swizzled_offset(thread_index() / LINE_VECS, thread_index() % LINE_VECS);
        UNROLLED (uint32_t i = 0; i < TOKENS / LINES_AT_ONCE; i++)
            if (from.lines[i] != ABSENT_LINE)
                copy_async(to + i * LINES_AT_ONCE * LINE_BYTES,
                           from.base + (from.lines[i] + k_tile * LINE_VECS));
    }
    commit_copies();
}

/* The scales of this K slice, and those of the next, whose loads are still in flight. */
struct scale_queue {
    k_slice_scales present, next;
};

/* Dequantizes a K tile into A fragments, once its copies have landed. */
template <weight_codes CODES, uint32_t TOKENS, uint32_t STAGES>
DEVICE void take_k_tile(line_fragments &a, const matmul_job &job, const panel_pair &pair,
                        scale_queue &scales, uint32_t k_tile) {
    warp_barrier();
    if (k_tile % K_SLICE_TILES == 0) {
        /* Without wgmma, a wide tile has no registers for a second slice's scales. */
        constexpr bool early = HAS_WIDE_MULTIPLY || TOKENS == SLIM_TOKENS;
        uint32_t k_slice = k_tile / K_SLICE_TILES;
        scales.present = convert_scales<CODES>(
            job, pair, early ? scales.next : load_scales<CODES>(job, pair, k_slice));
        if constexpr (early)
            scales.next = load_scales<CODES>(job, pair, k_slice + 1);
    }
    typedef k_tile_codes<CODES> lane_codes;
    const auto *runs =
        (const typename lane_codes::run *)staged_panels<CODES, TOKENS, STAGES>(k_tile);
    lane_codes codes;
    UNROLLED (uint32_t i = 0; i < 2 * lane_codes::LOADS; i++)
        codes.runs[i / lane_codes::LOADS][i % lane_codes::LOADS] = runs[i * WARP + lane_index()];
    make_fragments(a, codes, scales.present, k_tile);
}

template <weight_codes CODES, uint32_t TOKENS, uint32_t STAGES>
DEVICE void sum_tile(float (&totals)[TOKENS / MMA_N][4], const matmul_job &job,
                     const panel_pair &pair, const tile_sources<TOKENS> &from, uint32_t tokens) {
    constexpr uint32_t ahead = STAGES - 1, runs = TOKENS / MMA_N;
    constexpr bool uses_wgmma = HAS_WIDE_MULTIPLY && TOKENS == WIDE_TOKENS;
    uint32_t k_tiles = job.parts[0].k_tiles;
    scale_queue scales = {{}, load_scales<CODES>(job, pair, 0)};
    UNROLLED (uint32_t half = 0; CODES != CODES_NONE && half < 2; half++) {
        const panels &weights = job.parts[pair.part[half]];
        prefetch_bytes(pair.data[half] + weights.scales_offset,
                       weights.bytes - weights.scales_offset);
    }
    ROLLED (uint32_t k_tile = 0; k_tile < ahead; k_tile++)
        fetch_k_tile<CODES, TOKENS, STAGES>(from, pair, k_tile, k_tiles);
    await_copies<ahead - 1>();
    if constexpr (uses_wgmma)
        wgmma_publish();
    line_fragments even, odd;
    take_k_tile<CODES, TOKENS, STAGES>(even, job, pair, scales, 0);

    /* Accumulates a K tile, and makes the next one's fragments, which after the last nothing
     * uses. */
    auto add_k_tile = [&](float(&sums)[runs][4], line_fragments &a, line_fragments &next,
                          uint32_t k_tile) {
        /* All threads have copied their part of this K tile, and are done with the one before. */
        block_barrier();
        const char *lines = stage_of<CODES, TOKENS, STAGES>(k_tile);
        if constexpr (uses_wgmma) {
            /* The copies start last, because the proxy fence may wait for those in flight. */
            wgmma_start<BERTH_BFLOAT16, true>(sums, a, lines);
            await_copies<ahead - 2>();
            wgmma_publish();
            take_k_tile<CODES, TOKENS, STAGES>(next, job, pair, scales, k_tile + 1);
            pin(next);
            fetch_k_tile<CODES, TOKENS, STAGES>(from, pair, k_tile + ahead, k_tiles);
            wgmma_wait(sums);
        } else {
            fetch_k_tile<CODES, TOKENS, STAGES>(from, pair, k_tile + ahead, k_tiles);
            if (TOKENS == SLIM_TOKENS && tokens <= MMA_N)
                multiply_swizzled<BERTH_BFLOAT16, 1>(sums, a, lines);
            else
                multiply_swizzled<BERTH_BFLOAT16, runs>(sums, a, lines);
            await_copies<ahead - 1>();
            take_k_tile<CODES, TOKENS, STAGES>(next, job, pair, scales, k_tile + 1);
        }
    };
    for (uint32_t k_tile = 0; k_tile < k_tiles;) {
        float sums[runs][4] = {};
        uint32_t end = least(k_tile + K_SLICE_TILES, k_tiles);
        /* wgmma is still reading one set of fragments while the other is made. */
        ROLLED (;;) {
            add_k_tile(sums, even, uses_wgmma ? odd : even, k_tile++);
            if (uses_wgmma && k_tile < end)
                add_k_tile(sums, odd, even, k_tile++);
            if (k_tile == end)
                break;
        }
        UNROLLED (uint32_t i = 0; i < runs * 4; i++)
            totals[i / 4][i % 4] += sums[i / 4][i % 4];
    }
}

/* A token's sums. The size puts those that a warp writes at once in different banks. */
struct alignas(VEC_BYTES) tile_row {
    float sums[2 * TILE_WARPS * PANEL_ROWS];
    uint32_t number;
    float factor;
};

/* Leaves a tile_row for each token in shared memory. */
template <weight_codes CODES, uint32_t TOKENS, uint32_t STAGES>
DEVICE void multiply_tile(const matmul_job &job, token_tile tile, uint32_t block) {
    constexpr uint32_t held = 2 * TOKENS / MMA_N; /* the tokens that a lane has sums of */
    panel_pair pair = find_pair(job, block, TILE_WARPS, warp_index(), tile.slot);
    tile_sources<TOKENS> from;
    from.base = (const vec128 *)job.narrow.data;
    uint32_t row_vecs = (uint32_t)(job.narrow.stride / (VEC_BYTES / 2));
    UNROLLED (uint32_t i = 0; i < TOKENS / LINES_AT_ONCE; i++) {
        uint32_t line = i * LINES_AT_ONCE + thread_index() / LINE_VECS;
        uint32_t row = token_in(job, tile, least(line, tile.tokens - 1)) / job.tokens_per_row;
        from.lines[i] =
            line < tile.tokens ? row * row_vecs + thread_index() % LINE_VECS : ABSENT_LINE;
    }
    uint32_t number = token_in(job, tile, least(thread_index(), tile.tokens - 1));
    float factor = job.narrow.factors ? job.narrow.factors[number / job.tokens_per_row] : 1;

    float totals[held / 2][4] = {};
    sum_tile<CODES, TOKENS, STAGES>(totals, job, pair, from, tile.tokens);

    /* The sums are transposed through shared memory, so that a warp's stores are coalesced. */
    static_assert(TOKENS * sizeof(tile_row) <= STAGES * TILE_STAGE_BYTES(CODES, TOKENS));
    tile_row *rows = (tile_row *)shared_memory();
    block_barrier();
    if (thread_index() < TOKENS) {
        rows[thread_index()].number = number;
        rows[thread_index()].factor = factor;
    }
    UNROLLED (uint32_t half = 0; half < 2; half++) {
        uint32_t panel = job.epilogue == EPILOGUE_SWIGLU ? half * TILE_WARPS + warp_index()
                                                         : 2 * warp_index() + half;
        float row_scale = row_factor(lane_row_scale<CODES>(job, pair, half));
        UNROLLED (uint32_t i = 0; i < held; i++)
            rows[i / 2 * MMA_N + 2 * lane_place() + i % 2].sums[panel * PANEL_ROWS + lane_row()] =
                totals[i / 2][2 * half + i % 2] * row_scale;
    }
    block_barrier();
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

/* Blocks are ordered so that those that run together read the same data from L2: an expert's
 * tokens, or a dense matrix's panels. */
template <weight_codes CODES, uint32_t TOKENS, uint32_t ROOM>
DEVICE void gemm(const matmul_job &job) {
    constexpr uint32_t stages = TILE_STAGES(CODES, TOKENS, ROOM);
    constexpr uint32_t slim_stages = TILE_STAGES(CODES, SLIM_TOKENS, LEAST_SHARED_BYTES);
    static_assert(slim_stages * TILE_STAGE_BYTES(CODES, SLIM_TOKENS) <=
                  stages * TILE_STAGE_BYTES(CODES, TOKENS));
    await_inputs();
    token_tile tile;
    uint32_t block;
    if (job.choices) {
        uint32_t index = block_index() / job.blocks;
        tile = job.groups.tiles[index];
        if (index >= *job.groups.tile_count)
            return;
        block = block_index() % job.blocks;
    } else {
        uint32_t tiles = grid_blocks() / job.blocks, first = block_index() % tiles * TOKENS;
        if (first >= *job.rows)
            return;
        tile = {0, first, least(*job.rows - first, TOKENS)};
        block = block_index() / tiles;
    }
    /* What an expert has left after its whole tiles is often a few tokens. */
    if (TOKENS == SLIM_TOKENS || tile.tokens <= SLIM_TOKENS)
        multiply_tile<CODES, SLIM_TOKENS, slim_stages>(job, tile, block);
    else
        multiply_tile<CODES, TOKENS, stages>(job, tile, block);
    panel_pair first = find_pair(job, block, TILE_WARPS, 0, 0);
    if (job.epilogue == EPILOGUE_SWIGLU)
        store_gated_tile(job, first, tile.slot, tile.tokens);
    else if (job.epilogue == EPILOGUE_RELU2)
        store_squared_tile(job, first, tile.slot, tile.tokens);
    else if (job.epilogue == EPILOGUE_CLAMPED)
        store_clamped_tile(job, first, tile.slot, tile.tokens);
    else
        store_tile(job, first, tile.slot, tile.tokens);
}
