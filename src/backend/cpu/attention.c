#include "backend/cpu/attention.h"

#include <stdatomic.h>

typedef struct supply {
    const kernel_set *kernels;
    const attend_op *job;
    const batch *input;
    atomic_size_t next;
} supply;

static void share_attention(void *context, void *workspace) {
    supply *work = context;
    const batch *input = work->input;
    const attend_op *job = work->job;
    size_t group = job->heads / job->cache.heads;
    size_t task = atomic_fetch_add(&work->next, 1), span_start = 0;
    for (const span *rows = input->spans; rows < input->spans + input->counts->spans; rows++) {
        size_t queries = rows->rows * group, parts = divide_up(queries, MAX_ATTENTION_QUERIES);
        size_t span_end = span_start + parts * job->cache.heads;
        for (; task < span_end; task = atomic_fetch_add(&work->next, 1)) {
            /* Late rows see the most positions, so they go first. */
            size_t first = (parts - 1 - (task - span_start) % parts) * MAX_ATTENTION_QUERIES;
            attention_part part = {.job = job,
                                   .rows = rows,
                                   .pages = input->pages + rows->first_page,
                                   .kv_head = (task - span_start) / parts,
                                   .first_query = first,
                                   .queries = size_min(MAX_ATTENTION_QUERIES, queries - first)};
            work->kernels->attend(&part, workspace);
        }
        span_start = span_end;
    }
}

void run_attention(pool *threads, const kernel_set *kernels, const attend_op *job,
                   const batch *input) {
    pool_share(threads, share_attention, &(supply){.kernels = kernels, .job = job, .input = input});
}
