/* Launches a recurrent layer's convolution and its recurrence. With few rows, each has the small
 * operation after it fused. */
#include "backend/gpu/kernels/queue.h"

/* A fused operation takes a sequence's rows one after another. */
enum { MOST_FUSED_ROWS = 32 };

/* Gives each sequence `blocks`. There are at most as many sequences as rows. */
static bool launch_sequences(segment_launcher *self, kernel_number kernel, mixer_job job,
                             size_t rows, size_t blocks, size_t threads) {
    job.own.blocks = (uint32_t)blocks;
    job.fuses &= rows <= MOST_FUSED_ROWS;
    size_t enough = size_max(blocks, (size_t)8 * self->launches.queue->sm_count);
    LAUNCH(&self->launches, kernel, job, size_min(rows * blocks, enough), threads,
           sizeof(uint32_t));
    return job.fuses;
}

/* Whether each head of `given` is among the channels of one block of the convolution. */
static bool lies_in_blocks(activations given, recurrent_shape shape, const conv_op *conv) {
    size_t first = ((uintptr_t)given.data - (uintptr_t)conv->output.data) / sizeof(float);
    bool does = given.stride == conv->output.stride && first < conv->channels;
    for (size_t head = 0; does && head < shape.key_heads; head++, first += shape.key_size)
        does = first % ROW_THREADS + shape.key_size <= ROW_THREADS;
    return does && first <= conv->channels;
}

/* As Mamba-2's and the delta rule's do, the rates must not come from the convolution. */
bool launch_conv(segment_launcher *self, row_job own, size_t rows, const op *next) {
    const conv_op *conv = &own.step.conv;
    mixer_job job = {.own = own};
    if (next && next->kind == OP_DISCRETIZE) {
        job.discretize = next->discretize;
        job.fuses = lies_in_blocks(job.discretize.given_queries, job.discretize.shape, conv) &&
                    lies_in_blocks(job.discretize.given_keys, job.discretize.shape, conv);
    }
    return launch_sequences(self, KERNEL_conv, job, rows, divide_up(conv->channels, ROW_THREADS),
                            size_min(round_up(conv->channels, WARP), ROW_THREADS));
}

size_t most_gated_heads(const recurrence_op *job, size_t rows) {
    return size_min(rows, MOST_FUSED_ROWS) * job->shape.heads;
}

bool launch_recurrence(segment_launcher *self, row_job own, size_t rows, const op *next) {
    const recurrence_op *step = &own.step.recurrence;
    recurrent_shape shape = step->shape;
    mixer_job job = {.own = own, .arrivals = self->room.arrivals};
    if (next && next->kind == OP_GATE) {
        job.gate = next->gate;
        job.fuses = job.gate.values.data == step->output.data && job.gate.groups == shape.heads &&
                    job.gate.width == shape.value_size;
    }
    /* A value that is narrower than a block needs only the warps that have its columns. */
    return launch_sequences(
        self, KERNEL_recurrence, job, rows,
        shape.heads * divide_up(shape.value_size, STATE_MULTIPLE),
        size_min(round_up(shape.value_size * COLUMN_LANES, WARP), RECURRENCE_THREADS));
}
