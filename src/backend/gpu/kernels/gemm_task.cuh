/* A GEMM's task is 16 panels and a tile of tokens. */
#ifndef BERTH_BACKEND_GPU_KERNELS_GEMM_TASK_CUH
#define BERTH_BACKEND_GPU_KERNELS_GEMM_TASK_CUH

#include "backend/gpu/kernels/matmul.cuh"

struct gemm_task {
    token_tile tile;
    uint32_t block; /* one of job.blocks */
};

template <uint32_t TOKENS> DEVICE uint32_t count_gemm_tasks(const matmul_job &job) {
    return job.blocks * (job.choices ? *job.groups.tile_count : divide_up_32(*job.rows, TOKENS));
}

/* Tasks are ordered so that those that run together read the same data from L2: an expert's tokens,
 * or a dense matrix's panels. Past the last, up to the launch's most, the result means nothing. */
template <uint32_t TOKENS> DEVICE gemm_task find_gemm_task(const matmul_job &job, uint32_t number) {
    if (job.choices)
        return {job.groups.tiles[number / job.blocks], number % job.blocks};
    uint32_t tiles = most(divide_up_32(*job.rows, TOKENS), 1U), first = number % tiles * TOKENS;
    return {{0, first, least(*job.rows - first, TOKENS)}, number / tiles};
}

DEVICE uint32_t token_in(const matmul_job &job, token_tile tile, uint32_t index) {
    return job.choices ? job.groups.sorted[tile.first + index] : tile.first + index;
}

#endif
