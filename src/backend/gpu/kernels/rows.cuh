/* The small operations that take each row by itself: the embedding lookup, and the weighted sum of
 * the experts' outputs. */
#ifndef BERTH_BACKEND_GPU_KERNELS_ROWS_CUH
#define BERTH_BACKEND_GPU_KERNELS_ROWS_CUH

#include "backend/gpu/kernels/layout.cuh"

/* A row's threads, in job.blocks blocks. */
struct row_thread {
    uint32_t row, thread, threads;
};

DEVICE row_thread find_row_thread(const row_job &job) {
    return {block_index() / job.blocks,
            block_index() % job.blocks * block_threads() + thread_index(),
            job.blocks * block_threads()};
}

DEVICE void embed_row(const row_job &job) {
    const embed_op &step = job.step.embed;
    auto [row, thread, threads] = find_row_thread(job);
    await_inputs();
    if (row >= *job.rows)
        return;
    uint32_t token = (uint32_t)job.input.tokens[row];
    for (uint32_t i = thread; i < job.table.columns; i += threads)
        row_of(step.output, row)[i] = weight_at(job.table, token, i) * step.scale;
    for (uint32_t i = thread; i < step.pairs; i += threads) {
        /* Models are trained on angles that were rounded to float32. */
        double sine, cosine;
        sincos((double)((float)job.input.positions[row] * step.frequencies[i]), &sine, &cosine);
        row_of(step.cos_sin, row)[i] = (float)cosine * step.rope_scale;
        row_of(step.cos_sin, row)[step.pairs + i] = (float)sine * step.rope_scale;
    }
}

DEVICE void add_weighted(four_floats &sums, four_floats values, float weight) {
    UNROLLED (uint32_t i = 0; i < 4; i++)
        sums.value[i] += values.value[i] * weight;
}

DEVICE four_floats widened_four(uint64_t bfloats) {
    four_floats values;
    UNROLLED (uint32_t i = 0; i < 4; i++)
        values.value[i] = float_from_bits((uint32_t)(bfloats >> 16 * i) << 16);
    return values;
}

/* Values 4 * index to 4 * index + 3 of a row. Other blocks of this launch may have made them. */
DEVICE void combine_four(const combine_op &step, uint32_t row, uint32_t index) {
    auto four_of = [&](activations rows, size_t at) {
        return (four_floats *)row_of(rows, at) + index;
    };
    four_floats sums = {}, hidden = step.overwrites ? four_floats{} : *four_of(step.hidden, row);
    /* Top-k order, not slot order: the sum must not depend on where an expert lives. */
    UNROLLED_BY (8, uint32_t i = 0; i < (uint32_t)step.per_token; i++) {
        size_t at = row * step.per_token + i;
        const float *output = row_of(step.outputs, step.places ? step.places[at] : at);
        add_weighted(sums, widened_four(load_fresh((const uint64_t *)output + index)),
                     step.choices[at].weight);
    }
    if (step.shared.data)
        add_weighted(sums, *four_of(step.shared, row),
                     step.shared_gate.data ? sigmoid(*row_of(step.shared_gate, row)) : 1);
    add_weighted(hidden, sums, step.scale);
    *four_of(step.hidden, row) = hidden;
}

/* A thread has four values, which may reach into the row's padding. */
DEVICE void combine_row(const row_job &job) {
    row_thread mine = find_row_thread(job);
    bool present = mine.row < *job.rows && mine.thread * 4 < job.step.combine.width;
    await_inputs();
    if (present)
        combine_four(job.step.combine, mine.row, mine.thread);
}

#endif
