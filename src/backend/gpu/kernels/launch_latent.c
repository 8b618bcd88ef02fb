/* Launches latent attention's per-head matmuls, and its indexer. */
#include "backend/gpu/kernels/queue.h"

_Static_assert(MAX_INDEX_HEADS *STAGED_LINE_BYTES(MAX_INDEX_KEY) <= LEAST_SHARED_BYTES,
               "the indexer's queries fit NVIDIA's cards");

void launch_per_head(segment_launcher *self, row_job job, size_t rows) {
    const per_head_op *step = &job.step.per_head;
    size_t outputs = job.step.kind == OP_ABSORB ? step->weights.columns : step->rows;
    job.table = panels_of(&step->weights);
    job.blocks = (uint32_t)divide_up(step->heads * divide_up(outputs, MMA_M), LATENT_WARPS);
    LAUNCH(&self->launches, is_amd(self) ? KERNEL_mfma_per_head : KERNEL_per_head, job,
           job.blocks * divide_up(rows, PER_HEAD_ROWS),
           (size_t)LATENT_WARPS * (is_amd(self) ? WAVE : WARP), 0);
}

/* With few rows, several blocks share each row's positions, so that the GPU is full. */
void launch_pick(segment_launcher *self, row_job job, size_t rows) {
    enum { FEWEST_POSITIONS = 256 }; /* for a block to be worth staging the queries */
    const pick_op *step = &job.step.pick;
    bool is_half = step->cache.dtype == BERTH_FLOAT16;
    for (size_t first = 0; first < rows; first += step->score_rows) {
        size_t count = size_min(step->score_rows, rows - first);
        job.first_row = (uint32_t)first;
        job.blocks =
            (uint32_t)size_min(divide_up((size_t)4 * self->launches.queue->sm_count, count),
                               divide_up(step->scores.stride, FEWEST_POSITIONS));
        if (is_amd(self))
            LAUNCH(&self->launches, is_half ? KERNEL_mfma_score_f16 : KERNEL_mfma_score_bf16, job,
                   count * job.blocks, MFMA_THREADS, 0);
        else
            LAUNCH(&self->launches, is_half ? KERNEL_score_f16 : KERNEL_score_bf16, job,
                   count * job.blocks, ROW_THREADS,
                   round_up(step->heads, MMA_M) * STAGED_LINE_BYTES(step->cache.head_size));
        LAUNCH(&self->launches, KERNEL_pick, job, count, PICK_THREADS, PICK_BYTES);
    }
}
