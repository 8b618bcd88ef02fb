/* What the files that describe launches share. */
#ifndef BERTH_BACKEND_GPU_KERNELS_QUEUE_H
#define BERTH_BACKEND_GPU_KERNELS_QUEUE_H

#include "backend/gpu/kernels/jobs.h"
#include "backend/gpu/kernels/launch.h"

/* The launches of one call. */
typedef struct launcher {
    const gpu_queue *queue;
    bool overlaps; /* whether the next may be a programmatic dependent launch */
} launcher;

typedef struct grid {
    size_t blocks, threads, shared_bytes;
} grid;

/* Does nothing if there are no blocks. */
void launch_kernel(launcher *self, kernel_number kernel, grid shape, const void *job, size_t bytes);

#define LAUNCH(self, kernel, job, ...)                                                             \
    launch_kernel(self, kernel, (grid){__VA_ARGS__}, &(job), sizeof(job))

panels panels_of(const matrix *weights);

/* Carves an array from a workspace. `base` is NULL when only the bytes are wanted. */
static inline void *take(char *base, size_t *used, size_t count, size_t size) {
    size_t offset = carve(used, size_multiply(count, size));
    return base ? base + offset : NULL;
}

/* A graph's workspace. */
typedef struct graph_workspace {
    task_list task_lists[MAX_CACHE_GROUPS];
    uint32_t *tickets, *arrivals; /* zeros between launches, so all kernels share them */
    float *partials;
    size_t most_positions;
    narrow_rows narrow;
    grouping groups;
} graph_workspace;

typedef struct segment_launcher {
    launcher launches;
    const batch *input;
    graph_workspace room;
    size_t most_logits;
    task_rules listed[MAX_CACHE_GROUPS]; /* what each list of tasks is for */
    narrow_job narrowed;                 /* what the narrow rows hold, if it has rows */
} segment_launcher;

static inline bool is_amd(const segment_launcher *self) {
    return self->launches.queue->vendor == GPU_AMD;
}

/* The rows of an operation. */
typedef struct row_count {
    const uint32_t *actual;
    size_t most;
} row_count;

/* The workspace that these imply grows with `rows`. */
task_rules attention_rules(const attention_op *job, size_t rows, size_t most_positions);
void launch_attention(segment_launcher *self, const attention_op *job, size_t rows);

/* launch_latent.c. `job` has the operation, and its batch and rows. */
void launch_per_head(segment_launcher *self, row_job job, size_t rows);
void launch_pick(segment_launcher *self, row_job job, size_t rows);

/* launch_recurrent.c. Likewise; and as launch_linear, these two say whether they have fused `next`.
 */
bool launch_conv(segment_launcher *self, row_job own, size_t rows, const op *next);
bool launch_recurrence(segment_launcher *self, row_job own, size_t rows, const op *next);
size_t most_gated_heads(const recurrence_op *job, size_t rows);

size_t most_token_tiles(size_t choices, size_t slots, size_t tile_tokens);
size_t most_combining_blocks(const experts_op *job, size_t rows);
/* With few rows a small kernel is all latency. So these two may fuse the operation that comes
 * `next`, which is NULL unless there is one with the same rows. They say whether they have. */
bool launch_linear(segment_launcher *self, const linear_op *job, row_count rows, const op *next);
bool launch_experts(segment_launcher *self, const experts_op *job, row_count rows, const op *next);

/* The two halves of launch_experts, for rows that change ranks in between. The second reads `input`
 * in place of the job's, and chooses its kernels for `usual_rows`, since most may be NO_SLOT. */
narrow_rows launch_narrow(segment_launcher *self, activations input, rms_norm norm, size_t columns,
                          row_count rows);
void launch_narrowed_experts(segment_launcher *self, const experts_op *job, narrow_rows input,
                             row_count rows, size_t usual_rows);

/* launch_graph.c. It says whether it has fused `next`, as launch_linear does. */
bool launch_op(segment_launcher *self, const op *step, row_count rows, const op *next);

/* dispatch_layout.c: the most rows that a rank's experts get at a time. */
size_t most_arrivals(const dispatch_op *job, const graph_source *source);

/* The runtime's part of OP_DISPATCH. It has launch_dispatch.h's launches made, and carries their
 * messages between the ranks. */
struct gpu_all_to_all {
    void (*run)(gpu_all_to_all *self, segment_launcher *launches, const dispatch_op *job,
                row_count rows);
};

#endif
