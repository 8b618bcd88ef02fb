/* What latent attention needs around attention itself, divided among the pool's threads: the two
 * per-head matmuls, and the indexer. */
#ifndef BERTH_BACKEND_CPU_LATENT_H
#define BERTH_BACKEND_CPU_LATENT_H

#include "backend/cpu/kernels.h"
#include "base/pool.h"

void run_absorb(pool *threads, const kernel_set *kernels, const per_head_op *job, size_t rows);

/* `jobs` is room for a matmul for each head. */
void run_expand(pool *threads, const kernel_set *kernels, const per_head_op *job, size_t rows,
                matmul *jobs);

void run_pick(pool *threads, const kernel_set *kernels, const pick_op *job, const batch *input);

#endif
