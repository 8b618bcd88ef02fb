/* What attention's outer loop asks of the kernels for each kind of cache. */
#ifndef BERTH_BACKEND_CPU_TUNED_ATTEND_H
#define BERTH_BACKEND_CPU_TUNED_ATTEND_H

#include "backend/cpu/tuned/tile.h"

/* One block of positions, and neighbouring queries that find it in the same pages. The last query
 * sees at least as far into it as any other. */
typedef struct shared_block {
    const attention_op *job;
    size_t kv_head, start, queries;
    const query_place *places;
    softmax *merged; /* of each query's earlier blocks */
} shared_block;

/* Each merges the block into its queries' outputs. */
void TUNED(attend_paged)(const shared_block *block, void *workspace);
void TUNED(attend_latent)(const shared_block *block, void *workspace);

/* Turns one query's scores, which are `stride` apart from page to page, into weights. It sees
 * [first, last], counted from the first page. */
softmax TUNED(block_softmax)(float *scores, size_t stride, size_t pages, int32_t first,
                             int32_t last, float scale);

#endif
