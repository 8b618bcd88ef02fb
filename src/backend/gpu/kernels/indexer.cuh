/* The indexer of DeepSeek sparse attention, for one round of rows: one kernel scores every position
 * that a row sees, and the next picks the best. See pick_op. */
#include "backend/gpu/kernels/latent.cuh"

/* The block table of a row's sequence. A whole warp looks for it. */
DEVICE const uint32_t *pages_of_row(const batch &input, uint32_t row) {
    uint32_t first_page = 0;
    for (uint32_t i = lane_index(); i < input.counts->spans; i += WARP)
        if (row - input.spans[i].first_row < input.spans[i].rows)
            first_page = input.spans[i].first_page;
    return input.pages + warp_max(first_page);
}

/* A row's blocks divide its positions, and a warp takes eight at a time. */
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
    stage_latent_queries<DTYPE>(
        heads, size, [&](uint32_t head) { return row_of(step.queries, row) + head * size; });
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

DEVICE uint32_t rank_of(float score) {
    return (uint32_t)(sort_key(score, 0) >> 32);
}

/* The sum of `value` over the block's threads before this one. `room` has a word for each warp. */
DEVICE uint32_t sum_before(uint32_t value, uint32_t *room) {
    uint32_t sum = value;
    UNROLLED (uint32_t distance = 1; distance < WARP; distance *= 2) {
        uint32_t earlier = shuffle(sum, (lane_index() - distance) % WARP);
        sum += lane_index() >= distance ? earlier : 0;
    }
    block_barrier();
    if (lane_index() == WARP - 1)
        room[warp_index()] = sum;
    block_barrier();
    for (uint32_t warp = 0; warp < warp_index(); warp++)
        sum += room[warp];
    return sum - value;
}

/* In shared memory. */
struct pick_state {
    uint32_t bins[PICK_THREADS], warps[PICK_THREADS / WARP];
    /* The rank of the worst score that is picked, and the number of picks with just that rank. */
    uint32_t threshold, ties;
};

/* Radix select, a byte at a time. Thread t has the bin of digit 255 - t. */
DEVICE void find_threshold(pick_state &state, const float *scores, uint32_t seen, uint32_t wanted) {
    uint32_t prefix = 0;
    ROLLED (int shift = 24; shift >= 0; shift -= 8) {
        state.bins[thread_index()] = 0;
        block_barrier();
        for (uint32_t at = thread_index(); at < seen; at += PICK_THREADS)
            if (uint32_t start = rank_of(scores[at]) >> shift; start >> 8 == prefix)
                atomic_add(&state.bins[255 - start % 256], 1U);
        block_barrier();
        uint32_t own = state.bins[thread_index()], better = sum_before(own, state.warps);
        if (better < wanted && wanted <= better + own) {
            state.threshold = prefix << 8 | (255 - thread_index());
            state.ties = wanted - better;
        }
        block_barrier();
        prefix = state.threshold;
        wanted = state.ties;
    }
}

/* A block for each row. To keep the picks in order, each thread has a run of positions. */
DEVICE void pick_positions(const row_job &job) {
    static_assert(sizeof(pick_state) <= PICK_BYTES);
    const pick_op &step = job.step.pick;
    uint32_t row = job.first_row + block_index(), wanted = (uint32_t)step.picks.most;
    await_inputs();
    if (row >= *job.rows)
        return;
    uint32_t seen = job.input.positions[row] + 1, *picks = step.picks.data + row * step.picks.most;
    if (seen <= wanted) {
        for (uint32_t at = thread_index(); at < seen; at += PICK_THREADS)
            picks[at] = at;
        return;
    }
    pick_state &state = *(pick_state *)shared_memory();
    const float *scores = row_of(step.scores, block_index());
    find_threshold(state, scores, seen, wanted);
    uint32_t threshold = state.threshold, ties = state.ties,
             each = divide_up_32(seen, PICK_THREADS);
    uint32_t first = thread_index() * each, end = least(first + each, seen), better = 0, equal = 0;
    for (uint32_t at = first; at < end; at++) {
        better += rank_of(scores[at]) > threshold;
        equal += rank_of(scores[at]) == threshold;
        if (isnan(scores[at]))
            atomic_exchange((uint32_t *)row_of(step.spoiled, row), float_bits(NAN));
    }
    better = sum_before(better, state.warps);
    equal = sum_before(equal, state.warps);
    picks += better + least(equal, ties);
    for (uint32_t at = first; at < end; at++)
        if (uint32_t rank = rank_of(scores[at]);
            rank > threshold || (rank == threshold && equal++ < ties))
            *picks++ = at;
}
