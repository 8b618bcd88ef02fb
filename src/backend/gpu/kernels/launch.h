/* What the GPU runtime asks of the kernels: layouts, and the launches that carry out its work.
 *
 * Nothing here calls the driver or allocates. A function describes its launches to a queue, in the
 * order in which they must run on one stream. Every address is one that the device can reach. */
#ifndef BERTH_BACKEND_GPU_KERNELS_LAUNCH_H
#define BERTH_BACKEND_GPU_KERNELS_LAUNCH_H

#include "backend/backend.h"
#include "backend/gpu/vendor/warp.h"
#include "backend/gpu/vendor/wave.h"

typedef enum gpu_vendor { GPU_NVIDIA, GPU_AMD } gpu_vendor;

/* The entry points of both vendors' modules, numbered from 0. The name is NULL past the last. */
const char *gpu_kernel_name(size_t kernel);
bool gpu_has_kernel(gpu_vendor vendor, size_t kernel);

/* Every kernel takes one struct by value. It lives only as long as the call to the queue. */
typedef struct gpu_launch {
    size_t kernel;
    uint32_t blocks, threads, shared_bytes; /* in one dimension each */
    const void *argument;
    size_t argument_bytes;
    /* It may start before the launch ahead of it ends (programmatic dependent launch, from sm_90),
     * and waits by itself. Never set on a call's first launch. Ignoring it is always right. */
    bool overlaps;
} gpu_launch;

typedef struct gpu_all_to_all gpu_all_to_all;

typedef struct gpu_queue {
    void (*launch)(void *context, const gpu_launch *launch);
    void *context;
    /* The device's multiprocessors, and the most shared memory that it gives a block, which is at
     * least LEAST_SHARED_BYTES, or AMD's CDNA_SHARED_BYTES. These choose grids and kernels, and
     * change no bits. */
    uint32_t sm_count, shared_bytes;
    bool is_hopper;             /* compute capability 9.0, which has machine code of its own */
    gpu_all_to_all *all_to_all; /* for a graph that has OP_DISPATCH */
    gpu_vendor vendor;
} gpu_queue;

/* Layouts, as in backend.h. A matrix of floats is always BERTH_BFLOAT16. Matrices, rows of
 * activations, KV pages and workspaces must start at multiples of 16 bytes. */
weight_format gpu_quantized_format(weight_codes codes);
size_t gpu_matrix_bytes(size_t rows, size_t columns, weight_format format);
size_t gpu_kv_layer_bytes(size_t heads, size_t head_size, berth_dtype dtype);

/* Graphs. */

/* Refuses, by name, what the kernels can't run: float weights other than BF16, a float32 KV cache,
 * heads wider than 256, a recurrent key wider than 128, a vocabulary of more than 2^19. */
berth_status gpu_check_graph(const graph_source *source, berth_error *error);

/* Memory that all of a graph's launches share, in any bucket. It must be zeros before the first
 * step, and may be released and zeroed again between any two steps. */
size_t gpu_graph_workspace_bytes(const graph_source *source);

/* A CUDA graph's batch-size bucket: the most that the batch's counts will be when the launches run.
 * Any counts from 0 up to these are right, and give the same bits in every bucket. Kernels are
 * chosen by the bucket, so powers of two from 1 up serve best. `logits` is at most `rows`, and at
 * most max_logits_rows. */
typedef struct gpu_bucket {
    uint32_t rows, logits;
} gpu_bucket;

/* The launches depend on these arguments alone, so they can be captured. */
void gpu_launch_segment(const gpu_queue *queue, const graph_source *source, size_t segment_index,
                        gpu_bucket bucket, void *workspace);

/* Weights, as in backend.h. `source` and `to` are aligned to their element. Where those calls
 * return false, these set `*nonfinite` to 1; otherwise they leave it alone. */
void gpu_launch_pack(const gpu_queue *queue, void *address, const matrix *shape, size_t first_row,
                     size_t rows, const void *source, berth_dtype source_dtype,
                     uint32_t *nonfinite);
void gpu_launch_unpack(const gpu_queue *queue, const matrix *packed, size_t first_row, size_t rows,
                       void *to, berth_dtype to_dtype);
void gpu_launch_write_vector(const gpu_queue *queue, float *address, size_t count,
                             berth_dtype dtype, const void *source, berth_dtype source_dtype,
                             uint32_t *nonfinite);
void gpu_launch_write_slice(const gpu_queue *queue, void *address, const matrix *shape,
                            const quant_slice *where, stored_form form, const void *source,
                            uint32_t *nonfinite);
/* Adds what checksum_values gives to `*sum`. */
void gpu_launch_checksum(const gpu_queue *queue, uint64_t *sum, berth_dtype dtype,
                         const void *values, berth_dtype given_dtype, size_t first, size_t count);
/* Both addresses and `bytes` are multiples of 16. */
void gpu_launch_swap(const gpu_queue *queue, void *address, void *other, size_t bytes);
/* The addresses, and all the sizes in `shape`, are even. */
void gpu_launch_gather(const gpu_queue *queue, const char *const *addresses, size_t count,
                       strided_runs shape, char *to);

/* Sampling, as in backend/cpu/sampler.h, with the same bits but for two things. A logarithm may
 * differ in its last bit, and top-p adds probabilities in steps of 2^-40. */

/* As a graph's, it must be zeros at first, and may be zeroed again between any two calls. */
size_t gpu_sampler_workspace_bytes(size_t most_jobs, size_t vocabulary);
/* `on_host` is a copy of the jobs, which chooses the number of launches and changes no bits. */
void gpu_launch_sampler(const gpu_queue *queue, const sampling_job *jobs,
                        const sampling_job *on_host, size_t count, size_t vocabulary,
                        void *workspace);

/* The device's limits, for a benchmark to time. `sink` is 4 bytes that may be written. */

/* Reads `bytes`, a multiple of 16, once. */
void gpu_launch_read_loop(const gpu_queue *queue, const void *address, size_t bytes, void *sink);
/* Runs the fastest BF16 matrix instruction that the kernels use, and returns the number of
 * floating-point operations: about 4 million for each round and multiprocessor. */
double gpu_launch_matrix_loop(const gpu_queue *queue, uint32_t rounds, void *sink);

#endif
