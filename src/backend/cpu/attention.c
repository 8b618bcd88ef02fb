#include "backend/cpu/attention.h"

#include <sched.h>
#include <stdatomic.h>

typedef struct work_queue {
    const kernel_set *kernels;
    const attention_op *job;
    const batch *input;
    atomic_size_t next;
} work_queue;

/* Parts are cut from runs of a span's queries: all of them, or with picks each row's. */
typedef struct query_cut {
    size_t run, run_parts, each, parts;
} query_cut;

static query_cut cut_queries(const attention_op *job, size_t rows) {
    size_t run = job->heads / job->cache.heads * (job->picks.data ? 1 : rows);
    size_t parts = divide_up(run, MAX_ATTENTION_QUERIES);
    return job->picks.data ? (query_cut){run, parts, divide_up(run, parts), parts * rows}
                           : (query_cut){run, parts, MAX_ATTENTION_QUERIES, parts};
}

static void attend_query_tiles(void *context, void *workspace) {
    work_queue *work = context;
    const batch *input = work->input;
    const attention_op *job = work->job;
    size_t task = atomic_fetch_add(&work->next, 1), span_start = 0;
    for (const span *rows = input->spans; rows < input->spans + input->counts->spans; rows++) {
        query_cut cut = cut_queries(job, rows->rows);
        size_t span_end = span_start + cut.parts * job->cache.heads;
        for (; task < span_end; task = atomic_fetch_add(&work->next, 1)) {
            /* Under the causal mask late rows see the most positions, so they go first. */
            size_t index = cut.parts - 1 - (task - span_start) % cut.parts;
            size_t first = index % cut.run_parts * cut.each;
            attention_part part = {.job = job,
                                   .rows = rows,
                                   .pages = input->pages + rows->first_page,
                                   .kv_head = (task - span_start) / cut.parts,
                                   .first_query = index / cut.run_parts * cut.run + first,
                                   .queries = size_min(cut.each, cut.run - first)};
            work->kernels->attend(&part, workspace);
        }
        span_start = span_end;
    }
}

/* Split-KV (flash-decoding), for when a few decoding rows have fewer KV heads than there are
 * threads. Threads then take single blocks of positions, and merge them in the usual order, so the
 * bits are the same. A decode_head is one row's KV head, with a set of the queries that share it.
 */
enum { MOST_SPLIT_HEADS = 64 };

typedef struct decode_head {
    attention_part whole;
    size_t first_block, blocks;
    atomic_size_t merged;
    softmax all[MAX_BLOCK_QUERIES];
} decode_head;

typedef struct split_kv_work {
    const kernel_set *kernels;
    decode_head heads[MOST_SPLIT_HEADS];
    size_t count;
} split_kv_work;

static void attend_one_block(void *context, size_t task, void *workspace) {
    split_kv_work *work = context;
    decode_head *head = &work->heads[task % work->count];
    size_t block = task / work->count, value_size = attention_value_size(head->whole.job);
    if (block >= head->blocks)
        return;
    attention_block result;
    result.start = (head->first_block + block) * ATTENTION_BLOCK;
    attention_part part = head->whole;
    part.only = &result;
    work->kernels->attend(&part, workspace);
    /* Tasks are taken in order, so the block before this one is already being computed. */
    while (atomic_load(&head->merged) != block)
        sched_yield();
    for (size_t query = 0; query < part.queries; query++) {
        query_place place = place_query(&head->whole, query);
        float *output = place.output;
        if (block == 0) {
            head->all[query] = place.start;
            memset(output, 0, value_size * sizeof *output);
        }
        softmax_merge(&head->all[query], output, result.weights[query], result.sums[query],
                      value_size);
        if (block + 1 == head->blocks)
            finish_query(&head->whole, query, output, head->all[query]);
    }
    atomic_store(&head->merged, block + 1);
}

static size_t query_sets(const attention_op *job) {
    return divide_up(job->heads / job->cache.heads, MAX_BLOCK_QUERIES);
}

static bool should_split_kv(const attention_op *job, const batch *input, size_t threads) {
    size_t heads = input->counts->spans * job->cache.heads * query_sets(job);
    return threads > 1 && heads < 2 * threads && heads <= MOST_SPLIT_HEADS &&
           input->counts->spans == input->counts->rows;
}

static void run_split_kv(pool *threads, const kernel_set *kernels, const attention_op *job,
                         const batch *input) {
    split_kv_work work;
    work.kernels = kernels;
    size_t sets = query_sets(job), group = job->heads / job->cache.heads;
    work.count = input->counts->spans * job->cache.heads * sets;
    size_t longest = 0;
    for (size_t i = 0; i < work.count; i++) {
        const span *row = &input->spans[i / sets / job->cache.heads];
        size_t first = i % sets * MAX_BLOCK_QUERIES;
        decode_head *head = &work.heads[i];
        *head = (decode_head){.whole = {.job = job,
                                        .rows = row,
                                        .pages = input->pages + row->first_page,
                                        .kv_head = i / sets % job->cache.heads,
                                        .first_query = first,
                                        .queries = size_min(MAX_BLOCK_QUERIES, group - first)}};
        query_place seen = place_query(&head->whole, 0);
        head->first_block = seen.first / ATTENTION_BLOCK;
        head->blocks = seen.last / ATTENTION_BLOCK + 1 - head->first_block;
        longest = size_max(longest, head->blocks);
    }
    pool_for(threads, longest * work.count, attend_one_block, &work);
}

void run_attention(pool *threads, const kernel_set *kernels, const attention_op *job,
                   const batch *input) {
    if (should_split_kv(job, input, pool_threads(threads)))
        run_split_kv(threads, kernels, job, input);
    else
        pool_run(threads, attend_query_tiles,
                 &(work_queue){.kernels = kernels, .job = job, .input = input});
}
