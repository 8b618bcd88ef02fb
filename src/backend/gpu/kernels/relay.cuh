/* Spreads the work on one row of logits over several blocks, of which none may wait for another.
 *
 * A draw is a series of steps, each of which depends on the results so far. Most are passes over
 * the whole row. The kernel is launched in rounds, and in each all the row's blocks start from the
 * top. They skip the steps whose results are on record, and share the first pass that is not. The
 * last block to finish that adds up the shares and goes on alone, as far as the next pass, which it
 * leaves to the next round. In the last round it goes on to the end. So the number of rounds
 * decides only the speed, and what a draw writes must be written inside a step, or at its end. */
#ifndef BERTH_BACKEND_GPU_KERNELS_RELAY_CUH
#define BERTH_BACKEND_GPU_KERNELS_RELAY_CUH

#include "backend/gpu/kernels/arrivals.cuh"

/* Not inlined, to keep the kernel small: a call costs nothing beside a pass over the row. */
#define PASS NOT_INLINED

/* A summary of VOCAB_BLOCK consecutive tokens, by which later passes skip most of the row. */
struct alignas(8) vocab_block {
    float peak; /* of the values as they lie */
    union {
        float total;
        uint32_t possible;
    };
};

struct relay_state {
    uint64_t tally[TALLY_WORDS], warp_results[SAMPLER_THREADS / WARP];
    step_result results[MOST_DRAW_STEPS];
    draw_record *record;
    uint32_t steps, recorded; /* the steps that are behind this block, and those on record */
    uint32_t share, shares;   /* one, once it is alone */
    uint32_t first, end, all; /* of the vocab_blocks: its own, and the row's */
    uint32_t answer;
    bool is_last_round;
};

/* The parts of shared memory. */
DEVICE relay_state &relay() {
    static_assert(sizeof(relay_state) <= SAMPLER_COMMON_BYTES);
    return *(relay_state *)shared_memory();
}

DEVICE uint64_t *thread_bins() {
    return (uint64_t *)(shared_memory() + SAMPLER_COMMON_BYTES);
}

DEVICE vocab_block *vocab_blocks() {
    return (vocab_block *)(shared_memory() + SAMPLER_COMMON_BYTES +
                           RADIX_BINS_BYTES(block_threads()));
}

constexpr uint32_t DRAW_IS_DONE = UINT32_MAX;

DEVICE void load_summaries(const draw_record *record, uint32_t first, uint32_t end) {
    for (uint32_t i = first + thread_index(); i < end; i += block_threads())
        ((uint64_t *)vocab_blocks())[i] = load_fresh((const uint64_t *)(record + 1) + i);
}

DEVICE char *row_workspace(const sampler_job &job) {
    return job.workspace + block_index() / job.shares * job.row_bytes;
}

/* Says whether the row has anything left to do. The first round reads nothing of the record. */
DEVICE bool join_relay(const sampler_job &job) {
    relay_state &self = relay();
    draw_record *record = (draw_record *)row_workspace(job);
    uint32_t recorded = job.is_first_round ? 0 : load_fresh(&record->steps);
    if (recorded == DRAW_IS_DONE)
        return false;
    uint32_t share = block_index() % job.shares, all = divide_up_32(job.vocabulary, VOCAB_BLOCK);
    uint32_t first = share * job.share_blocks, end = least(first + job.share_blocks, all);
    for (uint32_t i = thread_index(); i < recorded * sizeof(step_result) / 8; i += block_threads())
        ((uint64_t *)self.results)[i] = load_fresh((const uint64_t *)record->results + i);
    if (!job.is_first_round)
        load_summaries(record, first, end);
    if (thread_index() == 0) {
        self.record = record;
        self.steps = 0, self.recorded = recorded;
        self.share = share, self.shares = job.shares;
        self.first = first, self.end = end, self.all = all;
        self.is_last_round = job.is_last_round;
    }
    block_barrier();
    return true;
}

DEVICE void end_relay() {
    if (thread_index() == 0)
        relay().record->steps = DRAW_IS_DONE;
}

/* Every thread of the block has read the state, so it may change. */
DEVICE void go_on_alone() {
    if (thread_index() == 0)
        relay().shares = 1, relay().first = 0, relay().end = relay().all;
    block_barrier();
}

/* A block that is alone leaves a pass to the next round, if there is one. */
PASS void begin_pass() {
    const relay_state &self = relay();
    if (self.shares > 1 || self.is_last_round)
        return;
    for (uint32_t i = thread_index(); i < self.steps; i += block_threads())
        self.record->results[i] = self.results[i];
    if (thread_index() == 0)
        self.record->steps = self.steps;
    end_thread();
}

/* Only one block returns, with the whole row's tally and summaries. */
PASS void end_pass() {
    relay_state &self = relay();
    block_barrier();
    if (self.shares == 1)
        return;
    draw_record *record = self.record;
    uint32_t word = thread_index(), shares = self.shares;
    if (word < TALLY_WORDS)
        record->tallies[self.share][word] = self.tally[word];
    for (uint32_t i = self.first + thread_index(); i < self.end; i += block_threads())
        ((vocab_block *)(record + 1))[i] = vocab_blocks()[i];
    if (!block_arrives_last(&record->arrivals, shares, self.answer))
        end_thread();
    load_summaries(record, 0, self.all);
    if (word < TALLY_WORDS) {
        uint64_t whole = 0;
        UNROLLED_BY (8, uint32_t share = 0; share < shares; share++) {
            uint64_t part = load_fresh(&record->tallies[share][word]);
            whole = word < FIRST_MAXIMUM ? whole + part : most(whole, part);
        }
        self.tally[word] = whole;
    }
    go_on_alone();
}

/* Gives the step's result from the record, or else from `take`, which all threads must agree on. */
template <typename Take> DEVICE step_result take_step(Take take) {
    relay_state &self = relay();
    uint32_t step = self.steps;
    step_result result = step < self.recorded ? self.results[step] : take();
    block_barrier();
    if (thread_index() == 0) {
        self.steps = step + 1;
        if (step < MOST_DRAW_STEPS) /* past which only the last round gets */
            self.results[step] = result;
    }
    block_barrier();
    return result;
}

/* `share` fills the block's tally and its own summaries, and `conclude` reads the whole row's. */
template <typename Share, typename Conclude>
DEVICE step_result take_pass(Share share, Conclude conclude) {
    return take_step([&] {
        begin_pass();
        share();
        end_pass();
        return conclude();
    });
}

/* A step for one block. The others are still there only if it is a draw's very first. */
template <typename Work> DEVICE uint32_t take_alone(Work work) {
    step_result result = take_step([&] {
        if (relay().shares > 1 && relay().share > 0)
            end_thread();
        block_barrier();
        go_on_alone();
        return step_result{{work()}};
    });
    return (uint32_t)result.word[0];
}

#endif
