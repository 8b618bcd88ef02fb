/* Products for many tokens. A block has 16 panels and a tile of tokens, whose chunks pass through a
 * ring of stages in shared memory. Its inputs were narrowed, and its choices grouped, beforehand. */
#include "backend/gpu/kernels/product.cuh"

/* A block for each row. */
DEVICE void narrow_row(const narrow_job &job) {
    await_inputs();
    uint32_t row = block_index(), pieces = parts_of(job.columns, PIECE);
    if (row >= *job.rows)
        return;
    float *squares = (float *)shared_memory();
    for (uint32_t piece = warp_index(); piece < pieces; piece += block_warps()) {
        float sum;
        unit pairs =
            narrow_eight(load_eight(row_of(job.input, row), piece, job.columns),
                         load_norm(job.norm, piece, job.columns), job.norm, piece, job.columns, sum);
        if (lane_column(piece) < job.output.stride)
            *(unit *)(job.output.data + row * job.output.stride + lane_column(piece)) = pairs;
        if (lane_index() == 0)
            squares[piece] = sum;
    }
    if (!job.norm.weight)
        return;
    block_barrier();
    if (thread_index() > 0)
        return;
    float total = 0;
    for (uint32_t piece = 0; piece < pieces; piece++)
        total += squares[piece];
    job.output.factors[row] = norm_factor(total, job.columns, job.norm.epsilon);
}

/* One block. The order of the tiles, and of a slot's choices, is left to chance: no token's result
 * depends on its neighbours. */
DEVICE void group_choices(const group_job &job) {
    uint32_t *places = (uint32_t *)shared_memory();
    uint32_t *placed = places + job.slots, *tiles = placed + 1;
    for (uint32_t i = thread_index(); i < job.slots + 2; i += block_threads())
        places[i] = 0;
    await_inputs();
    block_barrier();
    uint32_t count = *job.rows * job.per_token;
    UNROLL_BY_8 for (uint32_t i = thread_index(); i < count; i += block_threads())
        if (uint32_t slot = job.choices[i].slot; slot != NO_SLOT)
            atomic_add(&places[slot], 1U);
    block_barrier();
    for (uint32_t slot = thread_index(); slot < job.slots; slot += block_threads()) {
        uint32_t tokens = places[slot], first = places[slot] = atomic_add(placed, tokens);
        token_tile *tile = job.groups.tiles + atomic_add(tiles, parts_of(tokens, job.tile_tokens));
        for (uint32_t at = 0; at < tokens; at += job.tile_tokens)
            *tile++ = {slot, first + at, least(job.tile_tokens, tokens - at)};
    }
    block_barrier();
    UNROLL_BY_8 for (uint32_t i = thread_index(); i < count; i += block_threads())
        if (uint32_t slot = job.choices[i].slot; slot != NO_SLOT)
            job.groups.sorted[atomic_add(&places[slot], 1U)] = i;
    if (thread_index() == 0)
        *job.groups.tile_count = *tiles;
}

DEVICE uint32_t token_in(const product_job &job, token_tile tile, uint32_t index) {
    return job.choices ? job.groups.sorted[tile.first + index] : tile.first + index;
}

enum { LINE_UNITS = LINE_BYTES / UNIT_BYTES, LINES_AT_ONCE = TILE_THREADS / LINE_UNITS };

DEVICE uint32_t unit_offset(uint32_t line, uint32_t index) {
    return line * LINE_BYTES + (index ^ line % 8) * UNIT_BYTES;
}

/* Where a thread's units of the first chunk come from. The lines of absent tokens are left as they
 * are, and spoil only their own sums. */
template <uint32_t TOKENS> struct tile_sources {
    const uint16_t *lines[TOKENS / LINES_AT_ONCE]; /* NULL if absent */
};

template <weight_codes CODES, uint32_t TOKENS> DEVICE char *stage_of(uint32_t chunk) {
    return shared_memory() + chunk % TILE_STAGES(CODES, TOKENS) * TILE_STAGE_BYTES(CODES, TOKENS);
}

template <weight_codes CODES, uint32_t TOKENS> DEVICE char *staged_panels(uint32_t chunk) {
    return stage_of<CODES, TOKENS>(chunk) + TOKENS * LINE_BYTES +
           warp_index() * 2 * CHUNK_BYTES(CODES);
}

/* A warp copies its own panels, so it needs no other warp's word that they have come. */
template <weight_codes CODES, uint32_t TOKENS>
DEVICE void fetch_chunk(const tile_sources<TOKENS> &from, const panel_pair &pair, uint32_t chunk,
                        uint32_t chunks) {
    constexpr uint32_t bytes = CHUNK_BYTES(CODES);
    if (chunk < chunks) {
        UNROLL for (uint32_t i = 0; i < 2 * bytes / (WARP * UNIT_BYTES); i++) {
            uint32_t at = (i * WARP + lane_index()) * UNIT_BYTES;
            copy_async(staged_panels<CODES, TOKENS>(chunk) + at,
                       (at < bytes ? pair.data[0] : pair.data[1]) + chunk * bytes + at % bytes);
        }
        char *to = stage_of<CODES, TOKENS>(chunk) +
                   unit_offset(thread_index() / LINE_UNITS, thread_index() % LINE_UNITS);
        UNROLL for (uint32_t i = 0; i < TOKENS / LINES_AT_ONCE; i++)
            if (from.lines[i])
                copy_async(to + i * LINES_AT_ONCE * LINE_BYTES, from.lines[i] + chunk * CHUNK);
    }
    commit_copies();
}

/* The scales of the piece in hand, and those of the next, which are still on their way. */
struct scale_queue {
    piece_scales present, next;
};

template <weight_codes CODES, uint32_t TOKENS>
DEVICE void take_chunk(line_fragments &a, const product_job &job, const panel_pair &pair,
                       scale_queue &scales, uint32_t chunk) {
    await_copies<TILE_STAGES(CODES, TOKENS) - 2>();
    warp_barrier();
    if (chunk % PIECE_CHUNKS == 0) {
        scales.present = convert_scales<CODES>(job, pair, scales.next);
        scales.next = load_scales<CODES>(job, pair, chunk / PIECE_CHUNKS + 1);
    }
    typedef chunk_codes<CODES> share;
    const auto *runs = (const typename share::run *)staged_panels<CODES, TOKENS>(chunk);
    share codes;
    UNROLL for (uint32_t i = 0; i < 2 * share::LOADS; i++)
        codes.runs[i / share::LOADS][i % share::LOADS] = runs[i * WARP + lane_index()];
    make_fragments(a, codes, scales.present, chunk);
}

template <weight_codes CODES, uint32_t TOKENS>
DEVICE void sum_tile(float (&totals)[TOKENS / STEP_COLUMNS][4], const product_job &job,
                     const panel_pair &pair, const tile_sources<TOKENS> &from, uint32_t tokens) {
    constexpr uint32_t ahead = TILE_STAGES(CODES, TOKENS) - 1, runs = TOKENS / STEP_COLUMNS;
    constexpr bool is_wide = HAS_WIDE_MULTIPLY && TOKENS == WIDE_TOKENS;
    uint32_t chunks = job.parts[0].chunks;
    scale_queue scales = {{}, load_scales<CODES>(job, pair, 0)};
    UNROLL for (uint32_t half = 0; CODES != CODES_NONE && half < 2; half++) {
        const panels &weights = job.parts[pair.part[half]];
        prefetch_bytes(pair.data[half] + weights.scales_offset,
                       weights.bytes - weights.scales_offset);
    }
    for (uint32_t chunk = 0; chunk < ahead; chunk++)
        fetch_chunk<CODES>(from, pair, chunk, chunks);
    line_fragments even, odd;
    take_chunk<CODES, TOKENS>(even, job, pair, scales, 0);

    /* Adds a chunk, and makes the next one's fragments, which after the last nothing uses. */
    auto add_chunk = [&](float(&sums)[runs][4], line_fragments &a, line_fragments &next,
                         uint32_t chunk) {
        if constexpr (is_wide)
            wide_publish();
        /* All have brought their part of this chunk, and are done with the one before. */
        block_barrier();
        const char *lines = stage_of<CODES, TOKENS>(chunk);
        if constexpr (is_wide)
            wide_start(sums, a, lines);
        fetch_chunk<CODES>(from, pair, chunk + ahead, chunks);
        if constexpr (!is_wide) {
            auto place = [=](uint32_t run, uint32_t index) {
                return lines + run * 8 * LINE_BYTES + unit_offset(lane_index() % 8, index);
            };
            if (TOKENS == SLIM_TOKENS && tokens <= STEP_COLUMNS)
                multiply_chunk<1>(sums, a, place);
            else
                multiply_chunk<runs>(sums, a, place);
        }
        take_chunk<CODES, TOKENS>(next, job, pair, scales, chunk + 1);
        if constexpr (is_wide)
            wide_finish(sums);
    };
    for (uint32_t chunk = 0; chunk < chunks;) {
        float sums[runs][4] = {};
        uint32_t end = least(chunk + PIECE_CHUNKS, chunks);
        /* The wide instruction is still reading one set of fragments while the other is made. */
        NO_UNROLL do {
            add_chunk(sums, even, is_wide ? odd : even, chunk++);
            if (is_wide && chunk < end)
                add_chunk(sums, odd, even, chunk++);
        } while (chunk < end);
        UNROLL for (uint32_t i = 0; i < runs * 4; i++)
            totals[i / 4][i % 4] += sums[i / 4][i % 4];
    }
}

template <weight_codes CODES, uint32_t TOKENS>
DEVICE void multiply_tile(const product_job &job, token_tile tile, uint32_t block) {
    constexpr uint32_t held = 2 * TOKENS / STEP_COLUMNS; /* the tokens that a lane has sums of */
    panel_pair pair = find_pair(job, block, TILE_WARPS, warp_index(), tile.slot);
    tile_sources<TOKENS> from;
    UNROLL for (uint32_t i = 0; i < TOKENS / LINES_AT_ONCE; i++) {
        uint32_t line = i * LINES_AT_ONCE + thread_index() / LINE_UNITS;
        uint32_t row = token_in(job, tile, least(line, tile.tokens - 1)) / job.input_share;
        from.lines[i] = line < tile.tokens ? job.narrow.data + row * job.narrow.stride +
                                                 thread_index() % LINE_UNITS * (UNIT_BYTES / 2)
                                           : nullptr;
    }
    uint32_t number = token_in(job, tile, least(thread_index(), tile.tokens - 1));
    float factor = job.narrow.factors ? job.narrow.factors[number / job.input_share] : 1;

    float totals[held / 2][4] = {};
    sum_tile<CODES>(totals, job, pair, from, tile.tokens);

    uint32_t *numbers = (uint32_t *)(shared_memory() + TILE_BYTES(CODES, TOKENS)) - 2 * TOKENS;
    float *factors = (float *)(numbers + TOKENS);
    if (thread_index() < TOKENS) {
        numbers[thread_index()] = number;
        factors[thread_index()] = factor;
    }
    finisher last = make_finisher(job, pair);
    block_barrier();
    /* All loads come before the first store, so that they are on their way together. */
    auto token_at = [](uint32_t i) { return i / 2 * STEP_COLUMNS + 2 * lane_place() + i % 2; };
    auto sums_at = [&](uint32_t i) {
        return two_floats{{totals[i / 2][i % 2], totals[i / 2][2 + i % 2]}};
    };
    if (job.finish != FINISH_GATE) {
        two_floats earlier[held];
        UNROLL for (uint32_t i = 0; i < held; i++)
            earlier[i] = token_at(i) < tile.tokens ? load_earlier(job, last, numbers[token_at(i)])
                                                   : two_floats{};
        UNROLL for (uint32_t i = 0; i < held; i++)
            if (token_at(i) < tile.tokens)
                store_outputs(job, last, numbers[token_at(i)], sums_at(i), factors[token_at(i)],
                              earlier[i]);
        return;
    }
    /* Only a tile kernel will read an expert's inner row, so it is stored narrow. The block's rows
     * are one chunk of it, which is how its padding gets its zeros. */
    UNROLL for (uint32_t i = 0; i < held; i++) {
        float value = gated_output(last, sums_at(i), factors[token_at(i)]);
        float *row = row_of(last.output, numbers[token_at(i)]);
        if (token_at(i) < tile.tokens && job.choices)
            ((uint16_t *)row)[last.row[0]] = (uint16_t)pair_of<BERTH_BFLOAT16>(value, 0);
        else if (token_at(i) < tile.tokens && last.present[0])
            row[last.row[0]] = value;
    }
}

/* Blocks that run at the same time share what the cache should keep: an expert's tokens, or a dense
 * matrix's panels. */
template <weight_codes CODES, uint32_t TOKENS> DEVICE void tile_product(const product_job &job) {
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
        multiply_tile<CODES, SLIM_TOKENS>(job, tile, block);
    else
        multiply_tile<CODES, TOKENS>(job, tile, block);
}
