/* GEMV: the matmul for up to eight tokens, which is bound by memory bandwidth. A block has two
 * panels, and each of its warps loads one K slice of them straight into registers. With
 * programmatic dependent launch it does so while the kernel that makes its inputs is still
 * running. */
#include "backend/gpu/kernels/matmul.cuh"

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

template <weight_codes CODES>
DEVICE void gemv_k_slice(const matmul_job &job, const panel_pair &pair, gemv_tokens tokens,
                         uint32_t k_slice) {
    uint32_t k_tiles = job.parts[0].k_tiles, first = k_slice * K_SLICE_TILES;
    k_tile_codes<CODES> codes[K_SLICE_TILES];
    UNROLLED (uint32_t i = 0; i < K_SLICE_TILES; i++)
        UNROLLED (uint32_t half = 0; half < 2; half++)
            UNROLLED (uint32_t load = 0; load < k_tile_codes<CODES>::LOADS; load++) {
                auto &run = codes[i].runs[half][load];
                load_once(run.word, pair.data[half] +
                                        least(first + i, k_tiles - 1) * K_TILE_BYTES(CODES) +
                                        (load * WARP + lane_index()) * sizeof run);
            }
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
        multiply_k_tile<1>(sums, a, [=](uint32_t, uint32_t index) {
            return line + i * LINE_BYTES + index * VEC_BYTES;
        });
    }
    room.sums[lane_index()] = {{sums[0][0], sums[0][1], sums[0][2], sums[0][3]}};
}

/* The first warp adds up the K slices. A lane has two rows of two tokens. */
struct gemv_sums {
    four_floats totals;
    float squares[2];
};

DEVICE void gemv_epilogue(const matmul_job &job, const panel_pair &pair, gemv_tokens tokens,
                          const gemv_sums &sums) {
    float values[2][2] = {}, earlier[2][2] = {}, *outputs[2][2] = {};
    UNROLLED (uint32_t j = 0; j < 2; j++) {
        uint32_t token = 2 * lane_place() + j;
        float factor = job.norm.weight && token < tokens.count
                           ? norm_factor(sums.squares[j], job.parts[0].columns, job.norm.epsilon)
                           : 1;
        UNROLLED (uint32_t half = 0; half < 2; half++) {
            const panels &weights = job.parts[pair.part[half]];
            uint32_t row = pair.first_row[half] + lane_row();
            if (token >= tokens.count || row >= weights.rows)
                continue;
            outputs[j][half] = row_of(job.outputs[pair.part[0]], tokens.first + token) + row;
            earlier[j][half] = job.epilogue == EPILOGUE_ADD ? *outputs[j][half] : 0;
            values[j][half] =
                biased(sums.totals.value[2 * half + j], factor,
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
    UNROLLED (uint32_t j = 0; j < 2; j++)
        UNROLLED (uint32_t half = 0; half < 2; half++)
            if (outputs[j][half])
                *outputs[j][half] = job.epilogue == EPILOGUE_SWIGLU
                                        ? swiglu(values[j][0], values[j][1])
                                    : job.epilogue == EPILOGUE_RELU2
                                        ? squared_relu(values[j][half])
                                        : scaled_output(job, values[j][half], earlier[j][half]);
}

/* The launch has no more warps than there are K slices. */
template <weight_codes CODES> DEVICE void gemv(const matmul_job &job) {
    gemv_tokens tokens = find_gemv_tokens(job);
    if (tokens.count == 0) {
        await_inputs();
        return;
    }
    panel_pair pair = find_pair(job, block_index() % job.blocks, 1, 0, tokens.slot);
    uint32_t k_slices = divide_up_32(job.parts[0].k_tiles, K_SLICE_TILES);
    gemv_sums sums = {};
    for (uint32_t first = 0; first < k_slices; first += block_warps()) {
        if (first > 0)
            block_barrier();
        if (first + warp_index() < k_slices)
            gemv_k_slice<CODES>(job, pair, tokens, first + warp_index());
        block_barrier();
        for (uint32_t i = 0; warp_index() == 0 && i < least(block_warps(), k_slices - first); i++) {
            warp_buffers room = buffers_of_warp(job, i);
            four_floats k_slice = room.sums[lane_index()];
            UNROLLED (uint32_t j = 0; j < 4; j++)
                sums.totals.value[j] += k_slice.value[j];
            UNROLLED (uint32_t j = 0; j < 2; j++)
                sums.squares[j] += room.squares[least(2 * lane_place() + j, tokens.count - 1)];
        }
    }
    if (warp_index() > 0)
        return;
    UNROLLED (uint32_t i = 0; CODES_ARE_FP4(CODES) && i < 4; i++)
        sums.totals.value[i] *= row_factor(lane_row_scale<CODES>(job, pair, i / 2));
    gemv_epilogue(job, pair, tokens, sums);
}
