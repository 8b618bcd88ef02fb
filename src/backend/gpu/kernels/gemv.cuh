/* GEMV: the matmul for up to eight tokens, which is bound by memory bandwidth. A block has two
 * panels, and each of its warps loads one K slice of them straight into registers. With
 * programmatic dependent launch it does so while the kernel that makes its inputs is still
 * running.
 *
 * The skinny kernel does the same for 32 tokens that have been narrowed already. It serves where a
 * GEMM's tiles would be too few to fill the GPU. */
#include "backend/gpu/kernels/arrivals.cuh"
#include "backend/gpu/kernels/dequantize.cuh"
#include "backend/gpu/kernels/route.cuh"
#include "backend/gpu/kernels/rows.cuh"

struct gemv_tokens {
    uint32_t first, count, slot;
};

/* Expert choices are not sorted by slot here: each has blocks of its own. */
DEVICE gemv_tokens find_gemv_tokens(const matmul_job &job) {
    uint32_t first = block_index() / job.blocks * job.most_tokens;
    uint32_t end = *job.rows * job.per_token;
    if (job.chosen_last)
        await_inputs();
    if (first >= end)
        return {};
    uint32_t slot = job.choices ? load_fresh(&job.choices[first].slot) : 0;
    return {first, slot == NO_SLOT ? 0 : least(end - first, job.most_tokens), slot};
}

struct warp_buffers {
    four_floats *sums;
    float *squares;
    char *lines;
};

DEVICE warp_buffers buffers_of_warp(const matmul_job &job, uint32_t warp) {
    four_floats *sums = (four_floats *)(shared_memory() + warp * GEMV_WARP_BYTES(job.most_tokens));
    float *squares = (float *)(sums + WARP);
    return {sums, squares, (char *)(squares + GEMV_TOKENS)};
}

DEVICE void narrow_tokens(const matmul_job &job, gemv_tokens tokens, uint32_t k_slice,
                          const eight_floats &weights, warp_buffers room) {
    uint32_t columns = job.parts[0].columns;
    const float *row = row_of(job.input, tokens.first / job.tokens_per_row);
    eight_floats next = load_eight(row, k_slice, columns);
    for (uint32_t token = 0; token < tokens.count; token++) {
        eight_floats values = next;
        if (token + 1 < tokens.count)
            next = load_eight(row += job.input.stride, k_slice, columns);
        float squares;
        ((vec128 *)(room.lines + token * GEMV_LINE_BYTES))[lane_index()] =
            narrow_eight(values, weights, job.norm, k_slice, columns, squares);
        if (lane_index() == 0)
            room.squares[token] = squares;
    }
    warp_barrier();
}

/* Past the row's end, the last K tile is read again. */
template <weight_codes CODES>
DEVICE void load_k_slice(k_tile_codes<CODES> (&codes)[K_SLICE_TILES], const panel_pair &pair,
                         uint32_t first, uint32_t k_tiles) {
    UNROLLED (uint32_t i = 0; i < K_SLICE_TILES; i++)
        UNROLLED (uint32_t half = 0; half < 2; half++)
            UNROLLED (uint32_t load = 0; load < k_tile_codes<CODES>::LOADS; load++) {
                auto &run = codes[i].runs[half][load];
                load_once(run.word, pair.data[half] +
                                        least(first + i, k_tiles - 1) * K_TILE_BYTES(CODES) +
                                        (load * WARP + lane_index()) * sizeof run);
            }
}

template <weight_codes CODES>
DEVICE void gemv_k_slice(const matmul_job &job, const panel_pair &pair, gemv_tokens tokens,
                         uint32_t k_slice) {
    uint32_t k_tiles = job.parts[0].k_tiles, first = k_slice * K_SLICE_TILES;
    k_tile_codes<CODES> codes[K_SLICE_TILES];
    load_k_slice(codes, pair, first, k_tiles);
    k_slice_scales scales = load_scales<CODES>(job, pair, k_slice);
    eight_floats weights = load_norm(job.norm, k_slice, job.parts[0].columns);
    await_inputs();

    warp_buffers room = buffers_of_warp(job, warp_index());
    narrow_tokens(job, tokens, k_slice, weights, room);
    scales = convert_scales<CODES>(job, pair, scales);
    const char *line = room.lines + least(lane_index() % 8, tokens.count - 1) * GEMV_LINE_BYTES;
    float sums[1][4] = {};
    UNROLLED (uint32_t i = 0; i < K_SLICE_TILES; i++) {
        if (first + i >= k_tiles)
            break;
        line_fragments a;
        make_fragments(a, codes[i], scales, i);
        multiply_placed<BERTH_BFLOAT16, 1>(sums, a, [=](uint32_t, uint32_t index) {
            return line + i * LINE_BYTES + index * VEC_BYTES;
        });
    }
    room.sums[lane_index()] = {{sums[0][0], sums[0][1], sums[0][2], sums[0][3]}};
}

/* A warp's own shared memory holds a K tile of each token, and in the end its sums. */
DEVICE char *skinny_room(uint32_t warp) {
    return shared_memory() + warp * SKINNY_WARP_BYTES;
}

/* The lines of absent tokens are left as they are, and spoil only their own sums. */
template <weight_codes CODES>
DEVICE void skinny_k_slice(const matmul_job &job, const panel_pair &pair, gemv_tokens tokens,
                           uint32_t k_slice) {
    constexpr uint32_t together = WARP / LINE_VECS;
    uint32_t k_tiles = job.parts[0].k_tiles, first = k_slice * K_SLICE_TILES;
    k_tile_codes<CODES> codes[K_SLICE_TILES];
    load_k_slice(codes, pair, first, k_tiles);
    k_slice_scales scales = load_scales<CODES>(job, pair, k_slice);
    await_inputs();

    char *lines = skinny_room(warp_index());
    uint32_t row_vecs = (uint32_t)(job.narrow.stride / (VEC_BYTES / 2));
    uint32_t start = tokens.first * row_vecs + first * LINE_VECS + lane_index() % LINE_VECS;
    float sums[SKINNY_RUNS][1][4] = {};
    UNROLLED (uint32_t i = 0; i < K_SLICE_TILES; i++) {
        if (first + i >= k_tiles)
            break;
        ROLLED (uint32_t line = lane_index() / LINE_VECS; line < tokens.count; line += together)
            copy_async_cached(lines + swizzled_offset(line, lane_index() % LINE_VECS),
                              (const vec128 *)job.narrow.data +
                                  (start + line * row_vecs + i * LINE_VECS));
        commit_copies();
        if (i == 0)
            scales = convert_scales<CODES>(job, pair, scales);
        line_fragments a;
        make_fragments(a, codes[i], scales, i);
        await_copies<0>();
        warp_barrier();
        UNROLLED (uint32_t run = 0; run < SKINNY_RUNS; run++)
            if (run * MMA_N < tokens.count)
                multiply_swizzled<BERTH_BFLOAT16, 1>(sums[run], a, lines + run * RUN_BYTES);
        warp_barrier();
    }
    UNROLLED (uint32_t run = 0; run < SKINNY_RUNS; run++) {
        auto [a, b, c, d] = sums[run][0];
        ((four_floats *)lines)[run * WARP + lane_index()] = {{a, b, c, d}};
    }
}

/* The warps take the K slices in turns, and after each turn `add(warp)` is called for those that
 * had one, in order, in the first `adders` warps. */
template <typename Multiply, typename Add>
DEVICE void take_k_slices(const matmul_job &job, uint32_t adders, Multiply multiply, Add add) {
    uint32_t k_slices = divide_up_32(job.parts[0].k_tiles, K_SLICE_TILES);
    for (uint32_t first = 0; first < k_slices; first += block_warps()) {
        if (first > 0)
            block_barrier();
        if (first + warp_index() < k_slices)
            multiply(first + warp_index());
        block_barrier();
        for (uint32_t i = 0; warp_index() < adders && i < least(block_warps(), k_slices - first);
             i++)
            add(i);
    }
}

DEVICE void add_four(four_floats &totals, four_floats k_slice) {
    UNROLLED (uint32_t j = 0; j < 4; j++)
        totals.value[j] += k_slice.value[j];
}

/* For eight tokens. A lane has two rows of two of them, whose norms have these `factors`. */
template <weight_codes CODES>
DEVICE void gemv_epilogue(const matmul_job &job, const panel_pair &pair, gemv_tokens tokens,
                          four_floats totals, two_floats factors) {
    UNROLLED (uint32_t i = 0; CODES_ARE_FP4(CODES) && i < 4; i++)
        totals.value[i] *= row_factor(lane_row_scale<CODES>(job, pair, i / 2));
    float values[2][2] = {}, earlier[2][2] = {}, *outputs[2][2] = {};
    UNROLLED (uint32_t j = 0; j < 2; j++) {
        uint32_t token = 2 * lane_place() + j;
        UNROLLED (uint32_t half = 0; half < 2; half++) {
            const panels &weights = job.parts[pair.part[half]];
            uint32_t row = pair.first_row[half] + lane_row();
            if (token >= tokens.count || row >= weights.rows)
                continue;
            outputs[j][half] = row_of(job.outputs[pair.part[0]], tokens.first + token) + row;
            earlier[j][half] = job.epilogue == EPILOGUE_ADD ? *outputs[j][half] : 0;
            values[j][half] =
                biased(totals.value[2 * half + j], factors.value[j],
                       weights.bias ? bias_in_slot(job, weights, tokens.slot)[row] : 0);
        }
    }
    if (job.epilogue == EPILOGUE_CLAMPED) { /* a gate's up is the next row, QUAD lanes on */
        UNROLLED (uint32_t i = 0; i < 4; i++) {
            float gate = values[i / 2][i % 2], up = shuffle_xor(gate, QUAD);
            uint32_t row = pair.first_row[i % 2] + lane_row();
            if (outputs[i / 2][i % 2] && row % 2 == 0)
                *(outputs[i / 2][i % 2] - row / 2) = clamped_activation(job.clamp, gate, up);
        }
        return;
    }
    if (job.choices && job.epilogue == EPILOGUE_STORE) { /* an expert's output, of one token */
        uint16_t *output = (uint16_t *)row_of(job.outputs[0], tokens.first);
        UNROLLED (uint32_t half = 0; half < 2; half++)
            if (outputs[0][half])
                output[pair.first_row[half] + lane_row()] =
                    (uint16_t)pair_of<BERTH_BFLOAT16>(scaled_output(job, values[0][half], 0), 0);
        return;
    }
    UNROLLED (uint32_t j = 0; j < 2; j++)
        UNROLLED (uint32_t half = 0; half < 2; half++)
            if (outputs[j][half])
                *outputs[j][half] = job.epilogue == EPILOGUE_SWIGLU
                                        ? swiglu(values[j][0], values[j][1])
                                    : job.epilogue == EPILOGUE_RELU2
                                        ? squared_relu(values[j][half])
                                        : scaled_output(job, values[j][half], earlier[j][half]);
}

/* The first warp writes the results. The launch has no more warps than there are K slices. */
template <weight_codes CODES> DEVICE void multiply_few(const matmul_job &job, gemv_tokens tokens) {
    panel_pair pair = find_pair(job, block_index() % job.blocks, 1, 0, tokens.slot);
    four_floats totals = {};
    two_floats squares = {};
    take_k_slices(
        job, 1, [&](uint32_t k_slice) { gemv_k_slice<CODES>(job, pair, tokens, k_slice); },
        [&](uint32_t warp) {
            warp_buffers room = buffers_of_warp(job, warp);
            add_four(totals, room.sums[lane_index()]);
            UNROLLED (uint32_t j = 0; j < 2; j++)
                squares.value[j] += room.squares[least(2 * lane_place() + j, tokens.count - 1)];
        });
    if (warp_index() > 0)
        return;
    two_floats factors = {{1, 1}};
    UNROLLED (uint32_t j = 0; job.norm.weight && j < 2; j++)
        factors.value[j] = norm_factor(squares.value[j], job.parts[0].columns, job.norm.epsilon);
    gemv_epilogue<CODES>(job, pair, tokens, totals, factors);
}

/* OP_COMBINE, fused: of the blocks that make the same outputs for a row's choices, the last to
 * finish adds them up. */
DEVICE void combine_outputs(const matmul_job &job) {
    constexpr uint32_t fours = 2 * PANEL_ROWS / 4;
    uint32_t row = block_index() / job.blocks / job.per_token, block = block_index() % job.blocks;
    if (row >= *job.rows ||
        !warp_arrives_last(&job.arrivals[row * job.blocks + block], job.per_token))
        return;
    uint32_t index = block * fours + lane_index();
    if (lane_index() < fours && index * 4 < job.combine.width)
        combine_four(job.combine, row, index);
}

template <weight_codes CODES> DEVICE void gemv(const matmul_job &job) {
    gemv_tokens tokens = find_gemv_tokens(job);
    if (tokens.count > 0)
        multiply_few<CODES>(job, tokens);
    else
        await_inputs();
    if (job.combines && warp_index() == 0)
        combine_outputs(job);
}

/* The router's matmul with OP_ROUTE fused: the last block to finish routes all the rows, from a
 * copy of their logits in shared memory. */
DEVICE void gemv_and_route(const matmul_job &job) {
    gemv_tokens tokens = find_gemv_tokens(job);
    if (tokens.count == 0) {
        await_inputs();
        return;
    }
    if (block_index() == 0 && warp_index() == 0)
        prefetch_map(job.route);
    multiply_few<CODES_NONE>(job, tokens);
    uint32_t *answer = (uint32_t *)shared_memory(), experts = (uint32_t)job.route.router.experts;
    if (!block_arrives_last(job.arrivals, job.blocks, *answer))
        return;
    for (uint32_t row = warp_index(); row < tokens.count; row += block_warps()) {
        uint32_t kv_slot = job.slot_mapping[row];
        float *logits = (float *)(answer + 1) + row * experts;
        UNROLLED_BY (4, uint32_t i = lane_index(); i < experts; i += WARP)
            logits[i] = load_fresh(row_of(job.route.logits, row) + i);
        warp_barrier();
        route_row(job.route, row, kv_slot, logits);
    }
}

/* A warp adds up the K slices of each run of eight tokens, so the launch has at least so many. */
template <weight_codes CODES> DEVICE void skinny(const matmul_job &job) {
    gemv_tokens tokens = find_gemv_tokens(job);
    panel_pair pair = find_pair(job, block_index() % job.blocks, 1, 0, 0);
    four_floats totals = {};
    if (tokens.count > 0)
        take_k_slices(
            job, SKINNY_RUNS,
            [&](uint32_t k_slice) { skinny_k_slice<CODES>(job, pair, tokens, k_slice); },
            [&](uint32_t warp) {
                add_four(totals, ((four_floats *)skinny_room(warp))[thread_index()]);
            });
    await_inputs();
    uint32_t before = warp_index() * MMA_N;
    if (before >= tokens.count)
        return;
    tokens = {tokens.first + before, tokens.count - before, 0};
    two_floats factors = {{1, 1}};
    UNROLLED (uint32_t j = 0; job.narrow.factors && j < 2; j++)
        factors.value[j] =
            job.narrow.factors[tokens.first + least(2 * lane_place() + j, tokens.count - 1)];
    gemv_epilogue<CODES>(job, pair, tokens, totals, factors);
}
