/* The matmuls around latent attention (MLA), on MFMA: each head's, and the indexer's scores. */
#include "backend/gpu/kernels/indexer.cuh"
#include "backend/gpu/kernels/layout.cuh"

/* The lane's inputs among the 16 from `first` on, with zeros from `count` on. */
template <berth_dtype DTYPE, typename Value>
DEVICE mfma_inputs gather_inputs(uint32_t first, uint32_t count, Value value) {
    float four[4];
    UNROLLED (uint32_t i = 0; i < 4; i++) {
        uint32_t input = first + 4 * lane_quarter() + i;
        four[i] = input < count ? value(input) : 0;
    }
    return inputs_of<DTYPE>(four[0], four[1], four[2], four[3]);
}

/* OP_ABSORB and OP_EXPAND. A wave has 16 outputs of one head, whose weights are A. */
DEVICE void multiply_heads(const row_job &job) {
    static_assert((int)MFMA_WAVES == (int)LATENT_WARPS);
    constexpr uint32_t RUNS = PER_HEAD_ROWS / MFMA_SIZE;
    const per_head_op &step = job.step.per_head;
    bool absorbs = job.step.kind == OP_ABSORB;
    uint32_t inputs = absorbs ? (uint32_t)step.rows : job.table.columns;
    uint32_t outputs = absorbs ? job.table.columns : (uint32_t)step.rows;
    uint32_t tiles = divide_up_32(outputs, MFMA_SIZE);
    uint32_t task = block_index() % job.blocks * MFMA_WAVES + wave_index();
    uint32_t head = task / tiles, first_output = task % tiles * MFMA_SIZE;
    uint32_t first_row = block_index() / job.blocks * PER_HEAD_ROWS, rows = *job.rows;
    if (head >= step.heads || first_row >= rows)
        return;
    uint32_t first_weight = (uint32_t)(head * step.head_rows + step.first_row);
    uint32_t own = least(first_output + lane_item(), outputs - 1);
    mfma_sums sums[RUNS] = {};
    ROLLED (uint32_t first = 0; first < inputs; first += MFMA_SIZE) {
        mfma_inputs a = gather_inputs<BERTH_BFLOAT16>(first, inputs, [&](uint32_t input) {
            return weight_at(job.table, first_weight + (absorbs ? input : own),
                             absorbs ? own : input);
        });
        UNROLLED (uint32_t run = 0; run < RUNS; run++) {
            uint32_t row = least(first_row + run * MFMA_SIZE + lane_item(), rows - 1);
            const float *values = row_of(step.input, row) + head * step.input_stride;
            mfma_inputs b = gather_inputs<BERTH_BFLOAT16>(
                first, inputs, [=](uint32_t input) { return values[input]; });
            mfma<BERTH_BFLOAT16>(sums[run], a, b);
        }
    }
    UNROLLED (uint32_t i = 0; i < 4 * RUNS; i++) {
        uint32_t row = first_row + i / 4 * MFMA_SIZE + lane_item();
        uint32_t output = first_output + 4 * lane_quarter() + i % 4;
        if (row < rows && output < outputs)
            row_of(step.output, row)[head * step.output_stride + output] = sums[i / 4][i % 4];
    }
}

/* Scores the WAVE positions from `start` on, for one row. Its heads are A, and the keys B. */
template <berth_dtype DTYPE>
DEVICE void score_some(const pick_op &step, uint32_t row, const uint32_t *pages, uint32_t start,
                       uint32_t seen, float *scores) {
    constexpr uint32_t RUNS = WAVE / MFMA_SIZE;
    uint32_t size = (uint32_t)step.cache.head_size, heads = (uint32_t)step.heads;
    const mfma_inputs *keys[RUNS];
    UNROLLED (uint32_t run = 0; run < RUNS; run++) {
        uint32_t position = least(start + run * MFMA_SIZE + lane_item(), seen - 1);
        keys[run] = (const mfma_inputs *)latent_line(step.cache, pages[position / PAGE_TOKENS],
                                                     position % PAGE_TOKENS);
    }
    float totals[RUNS] = {};
    ROLLED (uint32_t first_head = 0; first_head < heads; first_head += MFMA_SIZE) {
        const float *query =
            row_of(step.queries, row) + least(first_head + lane_item(), heads - 1) * size;
        mfma_sums products[RUNS] = {};
        ROLLED (uint32_t first = 0; first < size; first += MFMA_SIZE) {
            mfma_inputs a = gather_inputs<DTYPE>(first, size, [=](uint32_t i) { return query[i]; });
            UNROLLED (uint32_t run = 0; run < RUNS; run++)
                mfma<DTYPE>(products[run], a, keys[run][first / 4 + lane_quarter()]);
        }
        UNROLLED (uint32_t i = 0; i < 4; i++)
            if (uint32_t head = first_head + 4 * lane_quarter() + i; head < heads)
                UNROLLED (uint32_t run = 0; run < RUNS; run++)
                    totals[run] += row_of(step.weights, row)[head] * relu(products[run][i]);
    }
    UNROLLED (uint32_t run = 0; run < RUNS; run++) {
        float total = join_quarters(totals[run], [](float a, float b) { return a + b; });
        if (uint32_t at = start + run * MFMA_SIZE + lane_item(); lane_quarter() == 0 && at < seen)
            scores[at] = total;
    }
}

/* A row's blocks divide its positions. */
template <berth_dtype DTYPE> DEVICE void score_positions(const row_job &job) {
    const pick_op &step = job.step.pick;
    uint32_t index = block_index() / job.blocks, row = job.first_row + index;
    uint32_t seen = row < *job.rows ? job.input.positions[row] + 1 : 0;
    if (seen <= step.picks.most)
        return;
    const uint32_t *pages = pages_of_row(job.input, row);
    ROLLED (uint32_t start = block_index() % job.blocks * MFMA_THREADS + wave_index() * WAVE;
            start < seen; start += job.blocks * MFMA_THREADS)
        score_some<DTYPE>(step, row, pages, start, seen, row_of(step.scores, index));
}
