/* The indexer of DeepSeek sparse attention, for one round of rows. The vendor's kernel has scored
 * every position that a row sees, and this one picks the best. See pick_op. */
#ifndef BERTH_BACKEND_GPU_KERNELS_INDEXER_CUH
#define BERTH_BACKEND_GPU_KERNELS_INDEXER_CUH

#include "backend/gpu/kernels/common.cuh"

/* The block table of a row's sequence. A whole warp looks for it. */
DEVICE const uint32_t *pages_of_row(const batch &input, uint32_t row) {
    uint32_t first_page = 0;
    for (uint32_t i = lane_index(); i < input.counts->spans; i += WARP)
        if (row - input.spans[i].first_row < input.spans[i].rows)
            first_page = input.spans[i].first_page;
    return input.pages + warp_max(first_page);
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

#endif
