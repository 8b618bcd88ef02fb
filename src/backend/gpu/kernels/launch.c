/* The sizes of packed weights and KV pages, and the launches that are outside the CUDA graphs:
 * packing, checksums and the microbenchmarks. */
#include "backend/gpu/kernels/queue.h"

#include "backend/minifloats.h"

#define KERNEL_NAME(name, ...) "kernel_" #name,

const char *gpu_kernel_name(size_t kernel) {
    static const char *const names[] = {ALL_KERNELS(KERNEL_NAME)};
    return kernel < KERNEL_COUNT ? names[kernel] : NULL;
}

#define IS_PRESENT(name, ...) [KERNEL_##name] = true,

bool gpu_has_kernel(gpu_vendor vendor, size_t kernel) {
    static const bool present[][KERNEL_COUNT] = {
        [GPU_NVIDIA] = {NVIDIA_KERNELS(IS_PRESENT)}, [GPU_AMD] = {AMD_KERNELS(IS_PRESENT)}};
    return kernel < KERNEL_COUNT && present[vendor][kernel];
}

void launch_kernel(launcher *self, kernel_number kernel, grid shape, const void *job,
                   size_t bytes) {
    if (shape.blocks == 0)
        return;
    /* The driver refuses a grid that is too large, but would take one that had wrapped around. */
    gpu_launch launch = {.kernel = kernel,
                         .blocks = (uint32_t)size_min(shape.blocks, UINT32_MAX),
                         .threads = (uint32_t)shape.threads,
                         .shared_bytes = (uint32_t)shape.shared_bytes,
                         .argument = job,
                         .argument_bytes = bytes,
                         .overlaps = self->overlaps};
    self->queue->launch(self->queue->context, &launch);
    self->overlaps = true;
}

weight_format gpu_quantized_format(weight_codes codes) {
    return (weight_format){.codes = codes, .dtype = BERTH_BFLOAT16, .group = GROUP_MULTIPLE};
}

panels panels_of(const matrix *weights) {
    weight_format format = weights->format;
    size_t group = format.group ? format.group : round_up(weights->columns, GROUP_MULTIPLE);
    panels made = {.data = (char *)weights->data,
                   .bias = weights->bias,
                   .rows = (uint32_t)weights->rows,
                   .columns = (uint32_t)weights->columns,
                   .k_tiles = (uint32_t)divide_up(weights->columns, K_TILE),
                   .group_columns = (uint32_t)group,
                   .codes = format.codes,
                   .dtype = format.dtype,
                   .keeps_grid = format.keeps_grid};
    size_t bytes = (size_t)made.k_tiles * K_TILE_BYTES(format.codes);
    if (format.codes) {
        made.groups = (uint32_t)divide_up(weights->columns, group);
        made.group_inverse = (uint32_t)(((size_t)1 << 31) / (group / NVFP4_GROUP) + 1);
        made.scales_offset =
            (uint32_t)carve(&bytes, (size_t)made.groups * PANEL_ROWS * scale_size(format.dtype));
    }
    if (format.has_zeros)
        made.zeros_offset = (uint32_t)carve(&bytes, (size_t)made.groups * PANEL_ROWS);
    if (format.codes == CODES_NVFP4)
        made.row_scales_offset = (uint32_t)carve(&bytes, PANEL_ROWS * sizeof(float));
    made.bytes = (uint32_t)bytes;
    return made;
}

size_t gpu_matrix_bytes(size_t rows, size_t columns, weight_format format) {
    return size_multiply(divide_up(rows, PANEL_ROWS),
                         panels_of(&(matrix){.columns = columns, .format = format}).bytes);
}

size_t gpu_kv_layer_bytes(size_t heads, size_t head_size, berth_dtype dtype) {
    (void)dtype; /* both that the kernels take have two bytes */
    return heads * HEAD_PAGE_BYTES(PADDED_HEAD(head_size));
}

static grid thread_for_each(size_t count) {
    return (grid){divide_up(count, ROW_THREADS), size_min(round_up(count, WARP), ROW_THREADS), 0};
}

static size_t code_fragments(size_t rows, size_t columns) {
    return rows * divide_up(columns, GROUP_MULTIPLE) * QUAD;
}

void gpu_launch_pack(const gpu_queue *queue, void *address, const matrix *shape, size_t first_row,
                     size_t rows, const void *source, berth_dtype source_dtype,
                     uint32_t *nonfinite) {
    transfer_job job = {panels_of(shape), (uint32_t)first_row, (uint32_t)rows,
                        (void *)source,   source_dtype,        nonfinite};
    job.weights.data = address;
    launcher self = {.queue = queue};
    if (job.weights.row_scales_offset)
        launch_kernel(&self, KERNEL_row_scales, thread_for_each(rows * WARP), &job, sizeof job);
    launch_kernel(&self, KERNEL_scales, thread_for_each(rows * job.weights.groups), &job,
                  sizeof job);
    launch_kernel(&self, KERNEL_pack,
                  thread_for_each(code_fragments(rows, round_up(shape->columns, K_TILE))), &job,
                  sizeof job);
}

void gpu_launch_unpack(const gpu_queue *queue, const matrix *packed, size_t first_row, size_t rows,
                       void *to, berth_dtype to_dtype) {
    transfer_job job = {panels_of(packed), (uint32_t)first_row, (uint32_t)rows, to, to_dtype, NULL};
    launch_kernel(&(launcher){.queue = queue}, KERNEL_unpack,
                  thread_for_each(rows * packed->columns), &job, sizeof job);
}

void gpu_launch_write_vector(const gpu_queue *queue, float *address, size_t count,
                             berth_dtype dtype, const void *source, berth_dtype source_dtype,
                             uint32_t *nonfinite) {
    vector_job job = {address, (uint32_t)count, dtype, source_dtype, source, nonfinite};
    launch_kernel(&(launcher){.queue = queue}, KERNEL_vector,
                  thread_for_each(round_up(count, WIDTH_MULTIPLE)), &job, sizeof job);
}

void gpu_launch_write_slice(const gpu_queue *queue, void *address, const matrix *shape,
                            const quant_slice *where, stored_form form, const void *source,
                            uint32_t *nonfinite) {
    slice_job job = {panels_of(shape), *where, form, source, nonfinite};
    job.weights.data = address;
    size_t count = where->part == PART_CODES ? code_fragments(where->rows, where->columns)
                                             : where->rows * where->columns;
    launch_kernel(&(launcher){.queue = queue}, KERNEL_write_slice, thread_for_each(count), &job,
                  sizeof job);
}

void gpu_launch_checksum(const gpu_queue *queue, uint64_t *sum, berth_dtype dtype,
                         const void *values, berth_dtype given_dtype, size_t first, size_t count) {
    checksum_job job = {sum, dtype, given_dtype, values, first, count};
    /* Every warp adds to the same word, so each takes a good many values first. */
    launch_kernel(&(launcher){.queue = queue}, KERNEL_checksum,
                  thread_for_each(divide_up(count, 64)), &job, sizeof job);
}

void gpu_launch_swap(const gpu_queue *queue, void *address, void *other, size_t bytes) {
    bytes_job job = {address, other, bytes / VEC_BYTES};
    launch_kernel(&(launcher){.queue = queue}, KERNEL_swap, thread_for_each(job.count), &job,
                  sizeof job);
}

void gpu_launch_gather(const gpu_queue *queue, const char *const *addresses, size_t count,
                       strided_runs shape, char *to) {
    gather_job job = {addresses, shape, to};
    LAUNCH(&(launcher){.queue = queue}, KERNEL_gather, job, count, WARP, 0);
}

void gpu_launch_read_loop(const gpu_queue *queue, const void *address, size_t bytes, void *sink) {
    bytes_job job = {(void *)address, sink, bytes / VEC_BYTES};
    LAUNCH(&(launcher){.queue = queue}, KERNEL_read_loop, job, (size_t)queue->sm_count * 16,
           ROW_THREADS, 0);
}

double gpu_launch_matrix_loop(const gpu_queue *queue, uint32_t rounds, void *sink) {
    bytes_job job = {NULL, sink, rounds};
    size_t blocks = (size_t)queue->sm_count * 2;
    kernel_number kernel = queue->vendor == GPU_AMD ? KERNEL_mfma_matrix_loop : KERNEL_matrix_loop;
    LAUNCH(&(launcher){.queue = queue}, kernel, job, blocks, TILE_THREADS,
           (size_t)WIDE_TOKENS * LINE_BYTES);
    return 2.0 * (double)blocks * TILE_WARPS * 2 * PANEL_ROWS * WIDE_TOKENS * K_TILE * rounds;
}
