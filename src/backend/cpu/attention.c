#include "backend/cpu/attention.h"

#include <sched.h>
#include <stdatomic.h>

/* Spans are sorted so many at a time, on the stack. */
enum { MOST_SORTED_SPANS = 1024 };

/* One span, or several short ones whose sequences begin with the same block. */
typedef struct bundle {
    uint32_t first_span, spans, rows;
} bundle;

typedef struct work_queue {
    const kernel_set *kernels;
    const attention_op *job;
    const uint32_t *pages;
    size_t shared_queries; /* in a part that is cut from several spans */
    span spans[MOST_SORTED_SPANS];
    bundle bundles[MOST_SORTED_SPANS];
    size_t bundle_count;
    atomic_size_t next;
} work_queue;

/* The whole blocks that a span could read together with others. One that fills a part by itself has
 * nothing to gain. */
static size_t sharable_blocks(const attention_op *job, const span *rows) {
    bool fills = job->heads / job->cache.heads * rows->rows >= MAX_ATTENTION_QUERIES;
    return fills || job->window || job->picks.data ? 0
                                                   : (rows->first_position + 1) / ATTENTION_BLOCK;
}

/* A block is known by its last page, since sequences that have parted never meet again. */
static uint32_t block_name(const work_queue *work, const span *rows, size_t block) {
    return work->pages[rows->first_page + (block + 1) * BLOCK_PAGES - 1];
}

/* The order of a dictionary whose letters are blocks, so the longest common prefixes are between
 * neighbours. */
static bool comes_before(const work_queue *work, const span *a, const span *b) {
    size_t ours = sharable_blocks(work->job, a), theirs = sharable_blocks(work->job, b);
    for (size_t block = 0; block < size_min(ours, theirs); block++)
        if (block_name(work, a, block) != block_name(work, b, block))
            return block_name(work, a, block) < block_name(work, b, block);
    return ours < theirs;
}

/* By binary insertion, since qsort may allocate. */
static void sort_spans(work_queue *work, const span *spans, size_t count) {
    for (size_t i = 0; i < count; i++) {
        size_t low = 0;
        for (size_t high = i; low < high;) {
            size_t middle = (low + high) / 2;
            if (comes_before(work, &spans[i], &work->spans[middle]))
                high = middle;
            else
                low = middle + 1;
        }
        memmove(&work->spans[low + 1], &work->spans[low], (i - low) * sizeof *spans);
        work->spans[low] = spans[i];
    }
}

static void bundle_spans(work_queue *work, size_t count) {
    work->bundle_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        const span *rows = &work->spans[i];
        if (i == 0 || sharable_blocks(work->job, rows - 1) == 0 ||
            block_name(work, rows - 1, 0) != block_name(work, rows, 0))
            work->bundles[work->bundle_count++] = (bundle){.first_span = i};
        work->bundles[work->bundle_count - 1].spans++;
        work->bundles[work->bundle_count - 1].rows += rows->rows;
    }
}

/* Parts are cut from runs of a bundle's queries: all of them, or with picks each row's. */
typedef struct query_cut {
    size_t run, run_parts, each, parts;
} query_cut;

static query_cut cut_queries(const work_queue *work, bundle whole) {
    const attention_op *job = work->job;
    size_t run = job->heads / job->cache.heads * (job->picks.data ? 1 : whole.rows);
    size_t each = whole.spans > 1 ? work->shared_queries : MAX_ATTENTION_QUERIES;
    size_t parts = divide_up(run, each);
    return job->picks.data ? (query_cut){run, parts, divide_up(run, parts), parts * whole.rows}
                           : (query_cut){run, parts, each, parts};
}

static void attend_query_tiles(void *context, void *workspace) {
    work_queue *work = context;
    const attention_op *job = work->job;
    size_t group = job->heads / job->cache.heads;
    size_t task = atomic_fetch_add(&work->next, 1), start = 0;
    for (const bundle *whole = work->bundles; whole < work->bundles + work->bundle_count; whole++) {
        query_cut cut = cut_queries(work, *whole);
        size_t end = start + cut.parts * job->cache.heads;
        for (; task < end; task = atomic_fetch_add(&work->next, 1)) {
            /* Under the causal mask late rows see the most positions, so they go first. */
            size_t index = cut.parts - 1 - (task - start) % cut.parts;
            size_t first = index % cut.run_parts * cut.each;
            attention_part part = {.job = job,
                                   .spans = &work->spans[whole->first_span],
                                   .pages = work->pages,
                                   .kv_head = (task - start) / cut.parts,
                                   .first_query = index / cut.run_parts * cut.run + first,
                                   .queries = size_min(cut.each, cut.run - first)};
            for (; part.first_query >= part.spans->rows * group; part.spans++)
                part.first_query -= part.spans->rows * group;
            work->kernels->attend(&part, workspace);
        }
        start = end;
    }
}

/* Whole rows, and fewer than a part can hold if some threads would otherwise go without work. */
static size_t shared_queries(const attention_op *job, size_t rows, size_t threads) {
    size_t group = job->heads / job->cache.heads;
    size_t fair = rows * job->cache.heads / (2 * threads);
    return group * size_max(1, size_min(fair, MAX_ATTENTION_QUERIES / group));
}

static void run_query_tiles(pool *threads, const kernel_set *kernels, const attention_op *job,
                            const batch *input) {
    work_queue work;
    work.kernels = kernels;
    work.job = job;
    work.pages = input->pages;
    work.shared_queries = shared_queries(job, input->counts->rows, pool_threads(threads));
    for (size_t first = 0; first < input->counts->spans; first += MOST_SORTED_SPANS) {
        size_t count = size_min(MOST_SORTED_SPANS, input->counts->spans - first);
        sort_spans(&work, input->spans + first, count);
        bundle_spans(&work, count);
        atomic_init(&work.next, 0);
        pool_run(threads, attend_query_tiles, &work);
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
                                        .spans = row,
                                        .pages = input->pages,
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
        run_query_tiles(threads, kernels, job, input);
}
