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

/* A graph's workspace. */
typedef struct graph_workspace {
    span_index index;
    uint32_t *arrivals; /* zeros between launches, so all kernels share them */
    float *partials;
    size_t most_partitions;
    narrow_rows narrow;
    grouping groups;
} graph_workspace;

typedef struct segment_launcher {
    launcher launches;
    const batch *input;
    graph_workspace room;
    size_t indexed_group; /* the queries to a KV head that the span index is for, or 0 */
    narrow_job narrowed;  /* what the narrow rows hold, if it has rows */
} segment_launcher;

/* The rows of an operation. */
typedef struct row_count {
    const uint32_t *actual;
    size_t most;
} row_count;

/* Split-KV is used only up to this many decode heads. */
enum { MOST_SPLIT_HEADS = 64 };

size_t most_query_tiles(const attention_op *job, size_t rows);
size_t most_decode_heads(const attention_op *job, size_t rows);
void launch_attention(segment_launcher *self, const attention_op *job, size_t rows);

/* launch_latent.c. `job` has the operation, and its batch and rows. */
void launch_per_head(segment_launcher *self, row_job job, size_t rows);
void launch_latent_attention(segment_launcher *self, row_job job, size_t rows);
void launch_pick(segment_launcher *self, row_job job, size_t rows);

size_t most_token_tiles(size_t choices, size_t slots, size_t tile_tokens);
size_t most_combining_blocks(const experts_op *job, size_t rows);
/* With few rows a small kernel is all latency. So these two may fuse the operation that comes
 * `next`, which is NULL unless there is one with the same rows. They say whether they have. */
bool launch_linear(segment_launcher *self, const linear_op *job, row_count rows, const op *next);
bool launch_experts(segment_launcher *self, const experts_op *job, row_count rows, const op *next);

#endif
