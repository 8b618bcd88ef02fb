/* The two small kernels that run before a GEMM: one narrows its inputs to bfloat16, and one sorts
 * the expert choices by slot. */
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
