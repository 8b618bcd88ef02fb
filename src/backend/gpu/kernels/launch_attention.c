/* Launches attention, over either kind of cache, after the kernel that lists its tasks. */
#include <string.h>

#include "backend/gpu/kernels/queue.h"

enum { GROUP_QUERIES = WARPGROUP * MMA_M };

#define PAGED_BYTES(padded, threads) (2 * KV_STAGE_BYTES(padded) + TASK_ROOM_BYTES(threads))

_Static_assert(PAGED_BYTES(WIDEST_HEAD, WARPGROUP *WARP) <= LEAST_SHARED_BYTES &&
                   LATENT_BYTES(MAX_LATENT_KEY) + TASK_ROOM_BYTES(LATENT_WARPS * WARP) <=
                       LEAST_SHARED_BYTES,
               "both fit every card");

enum { MFMA_BLOCKS = 3 };

#define MFMA_ATTENTION_BYTES(queries, size) ((queries)*STAGED_LINE_BYTES(size) + TASK_ROOM_BYTES(0))

_Static_assert(MFMA_ATTENTION_BYTES(GROUP_QUERIES, WIDEST_HEAD) <= CDNA_SHARED_BYTES &&
                   MFMA_ATTENTION_BYTES(MMA_M, MAX_LATENT_KEY) <= CDNA_SHARED_BYTES,
               "both fit AMD's cards");

/* The workspace has partial results for so many sections of whole rows, or so many bytes of them.
 */
enum { MOST_SECTIONS = 2048, MOST_PARTIAL_BYTES = 64 << 20 };

task_rules attention_rules(const attention_op *job, size_t rows, size_t most_positions) {
    size_t padded = PADDED_HEAD(job->cache.head_size), group = job->heads / job->cache.heads;
    task_rules rules = {.tile_queries = job->latent ? MMA_M : GROUP_QUERIES,
                        .tile_positions = job->latent ? LATENT_TILE : KV_TILE,
                        .window = job->window ? (uint32_t)job->window : UINT32_MAX,
                        .most_picks = job->picks.data ? (uint32_t)job->picks.most : UINT32_MAX,
                        .value_size = (uint32_t)attention_value_size(job),
                        .value_slices = job->latent ? 1 : VALUE_SLICES(padded),
                        .width =
                            job->latent ? (uint32_t)round_up(job->latent, 4) : SLICE_WIDTH(padded)};
    /* Every row has its own picks, so it must have its own query tiles. */
    rules.group = (uint32_t)(job->picks.data ? round_up(group, MMA_M) : group);
    rules.slices = (uint32_t)job->cache.heads * rules.value_slices;
    size_t tiles = divide_up(most_positions, rules.tile_positions);
    size_t sections = size_min(rows * (tiles + divide_up(tiles, PARTITION_TILES)), MOST_SECTIONS);
    size_t row_tiles = divide_up(rules.group, rules.tile_queries);
    size_t partial_bytes = (size_t)rules.slices * PARTIAL_FLOATS(rules.width) * sizeof(float);
    rules.most_tasks = (uint32_t)((rows + sections) * row_tiles);
    rules.most_partials =
        (uint32_t)size_min(sections * rules.group, MOST_PARTIAL_BYTES / partial_bytes);
    return rules;
}

/* Two warpgroups halve a prompt's reads from L2. But then one block has all of a multiprocessor's
 * registers, and no other hides the start of each task, which in decode is much of it. */
static size_t paged_threads(const segment_launcher *self, const attention_op *job, size_t rows) {
    const gpu_queue *queue = self->launches.queue;
    bool has_prompts = rows > self->most_logits;
    bool fills = rows * job->heads >= (size_t)queue->sm_count * 2 * GROUP_QUERIES;
    bool fits =
        PAGED_BYTES(PADDED_HEAD(job->cache.head_size), PAGED_THREADS) <= queue->shared_bytes;
    return has_prompts && fills && fits ? PAGED_THREADS : PAGED_THREADS / 2;
}

/* Layers of one cache group have the same tasks. */
static void list_tasks(segment_launcher *self, const attention_job *job, size_t rows) {
    task_rules *listed = &self->listed[job->op.cache.group];
    if (memcmp(listed, &job->rules, sizeof *listed) == 0)
        return;
    *listed = job->rules;
    LAUNCH(&self->launches, KERNEL_tasks, *job, 1, size_min(rows * WARP, TASK_THREADS),
           TASK_TALLY_BYTES);
    self->launches.overlaps = false; /* attention reads the list before it waits */
}

void launch_attention(segment_launcher *self, const attention_op *job, size_t rows) {
    const gpu_queue *queue = self->launches.queue;
    attention_job attend = {.op = *job,
                            .input = batch_of_group(*self->input, job->cache.group),
                            .rules = attention_rules(job, rows, self->room.most_positions),
                            .list = self->room.task_lists[job->cache.group],
                            .tickets = self->room.tickets,
                            .arrivals = self->room.arrivals,
                            .partials = self->room.partials};
    attend.rules.sm_count = queue->sm_count;
    bool is_half = job->cache.dtype == BERTH_FLOAT16;
    size_t kernel, threads, bytes, together; /* the last: as their registers allow */
    if (is_amd(self)) {
        kernel = job->latent ? (is_half ? KERNEL_mfma_latent_f16 : KERNEL_mfma_latent_bf16)
                             : (is_half ? KERNEL_mfma_paged_f16 : KERNEL_mfma_paged_bf16);
        threads = MFMA_THREADS;
        bytes = MFMA_ATTENTION_BYTES(attend.rules.tile_queries, job->cache.head_size);
        together = MFMA_BLOCKS;
    } else if (job->latent) {
        kernel = is_half ? KERNEL_latent_f16 : KERNEL_latent_bf16;
        threads = (size_t)LATENT_WARPS * WARP;
        bytes = LATENT_BYTES(job->cache.head_size) + TASK_ROOM_BYTES(threads);
        together = LATENT_BLOCKS;
    } else {
        size_t padded = PADDED_HEAD(job->cache.head_size);
        /* In GPU_KERNELS, each format has a kernel for each size of head. */
        kernel = (is_half ? KERNEL_paged_f16_64 : KERNEL_paged_bf16_64) + padded / WIDEST_SLICE;
        threads = paged_threads(self, job, rows);
        bytes = PAGED_BYTES(padded, threads);
        together = PAGED_THREADS / threads;
        attend.rules.tile_queries = (uint32_t)(threads / WARP * MMA_M);
    }
    list_tasks(self, &attend, rows);
    size_t resident = size_min(together, queue->shared_bytes / bytes) * queue->sm_count;
    LAUNCH(&self->launches, (kernel_number)kernel, attend,
           size_min(resident, (size_t)attend.rules.most_tasks * attend.rules.slices), threads,
           bytes);
}
