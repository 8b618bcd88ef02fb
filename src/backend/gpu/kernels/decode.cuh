/* Paged attention for decode, with split-KV (flash-decoding).
 *
 * A decode_head is up to eight queries of one row that share a KV head (GQA), for one value slice.
 * One block takes it, or several blocks split its partitions and the last to finish merges their
 * partial results. Within a partition, each warp takes one KV tile straight from global memory, and
 * then each of the block's first threads merges four dimensions of one query.
 *
 * Registers are kept for loads of keys and values, so whatever outlasts a KV tile is in shared
 * memory. */
#include "backend/gpu/kernels/softmax.cuh"

struct decode_head {
    /* This block is `split` of the head's `splits`. */
    uint32_t number, split, splits;
    uint32_t row, first_page, kv_head, first_head, queries, slice;
    visible_range seen;
    uint32_t first_partition, partitions;
    uint32_t arrived;
};

/* A query's softmax, and four dimensions of its output, not yet normalised. */
struct attention_state {
    softmax all;
    four_floats sums;
};

/* Shared memory holds the decode_head; its queries, laid out as half a page of keys; and partial
 * results, of the partitions so far, of this partition, and of each warp's KV tile. */
DEVICE decode_head &this_head() {
    static_assert(sizeof(decode_head) <= DECODE_HEAD_BYTES);
    return *(decode_head *)shared_memory();
}

template <uint32_t HEAD> DEVICE uint32_t slice_of_head() {
    return VALUE_SLICES(HEAD) > 1 ? this_head().slice : 0;
}

DEVICE vec128 *staged_queries() {
    return (vec128 *)(shared_memory() + DECODE_HEAD_BYTES);
}

enum { HEAD_PARTIAL, PARTITION_PARTIAL, FIRST_WARP_PARTIAL };

template <uint32_t HEAD> DEVICE float *shared_partial(uint32_t index) {
    return (float *)(staged_queries() + HEAD / 32 * WARP) + index * PARTIAL_FLOATS(HEAD);
}

template <uint32_t HEAD> DEVICE float *partial_row(float *partial, uint32_t query) {
    return partial + query * (PARTIAL_FLOATS(HEAD) / DECODE_QUERIES);
}

/* The query that this thread merges, and the first of its dimensions. A query's threads are in one
 * warp, and all have the same softmax. */
template <uint32_t HEAD> DEVICE uint32_t merged_query() {
    static_assert(SLICE_WIDTH(HEAD) / 4 <= WARP);
    return thread_index() / (SLICE_WIDTH(HEAD) / 4);
}

template <uint32_t HEAD> DEVICE uint32_t merged_dimension() {
    return thread_index() % (SLICE_WIDTH(HEAD) / 4) * 4;
}

template <uint32_t HEAD> DEVICE bool merges() {
    return merged_query<HEAD>() < DECODE_QUERIES;
}

template <uint32_t HEAD> DEVICE attention_state load_partial(float *partial) {
    const float *row = partial_row<HEAD>(partial, merged_query<HEAD>());
    return {*(const softmax *)(row + SLICE_WIDTH(HEAD)),
            *(const four_floats *)(row + merged_dimension<HEAD>())};
}

template <uint32_t HEAD> DEVICE void store_partial(float *partial, const attention_state &self) {
    float *row = partial_row<HEAD>(partial, merged_query<HEAD>());
    warp_barrier();
    *(four_floats *)(row + merged_dimension<HEAD>()) = self.sums;
    if (merged_dimension<HEAD>() == 0)
        *(softmax *)(row + SLICE_WIDTH(HEAD)) = self.all;
    warp_barrier();
}

DEVICE void merge_state(attention_state &self, const attention_state &part) {
    rescale weights = merge_softmax(self.all, part.all);
    UNROLLED (uint32_t i = 0; i < 4; i++)
        self.sums.value[i] = rescaled_sum(weights, self.sums.value[i], part.sums.value[i]);
}

/* For the query that this thread merges. */
template <uint32_t HEAD> DEVICE softmax merged_start(const attention_job &job) {
    const decode_head &head = this_head();
    return first_softmax(job.op, head.first_head + least(merged_query<HEAD>(), head.queries - 1));
}

/* Merges `count` of the block's partial results into another, which begins at `start` if it
 * `is_new`. */
template <uint32_t HEAD>
DEVICE void merge_partials(uint32_t into, bool is_new, softmax start, uint32_t first,
                           uint32_t count) {
    attention_state self =
        is_new ? attention_state{start, {}} : load_partial<HEAD>(shared_partial<HEAD>(into));
    for (uint32_t i = 0; i < count; i++)
        merge_state(self, load_partial<HEAD>(shared_partial<HEAD>(first + i)));
    store_partial<HEAD>(shared_partial<HEAD>(into), self);
}

template <uint32_t HEAD>
DEVICE void find_pages(const vec128 *(&pages)[KV_TILE_PAGES], const attention_job &job,
                       uint32_t kv_tile) {
    const decode_head &head = this_head();
    UNROLLED (uint32_t page = 0; page < KV_TILE_PAGES; page++)
        pages[page] = find_page<HEAD>(job, head.first_page, head.kv_head, head.seen,
                                      kv_tile * KV_TILE_PAGES + page);
}

template <berth_dtype DTYPE, uint32_t HEAD> DEVICE void stage_queries(const attention_job &job) {
    const decode_head &head = this_head();
    uint32_t query = merged_query<HEAD>(), size = (uint32_t)job.op.cache.head_size;
    const float *values = row_of(job.op.queries, head.row) + (head.first_head + query) * size;
    UNROLLED (uint32_t i = 0; i < 2 * VALUE_SLICES(HEAD); i++) {
        uint32_t dimension = i / 2 * SLICE_WIDTH(HEAD) + merged_dimension<HEAD>() + i % 2 * 2;
        ((uint32_t *)staged_queries())[key_index(HEAD, query, dimension) / 2] =
            query_pair<DTYPE>(values, dimension, query < head.queries ? size : 0);
    }
}

template <berth_dtype DTYPE, uint32_t HEAD>
DEVICE void attend_kv_tile(const attention_job &job, uint32_t kv_tile) {
    constexpr uint32_t steps = HEAD / MMA_K, value_steps = SLICE_WIDTH(HEAD) / MMA_K;
    const vec128 *pages[KV_TILE_PAGES];
    find_pages<HEAD>(pages, job, kv_tile);
    auto queries = [](uint32_t, uint32_t i) { return staged_queries()[i * WARP + lane_index()]; };
    uint32_t weights[KV_TILE_PAGES][4];
    softmax tile_softmax[1];
    const visible_range seen[1] = {this_head().seen};
    score_kv_tile<DTYPE, steps>(weights, tile_softmax, queries, pages, kv_tile, seen, job.op.scale);
    float *row =
        partial_row<HEAD>(shared_partial<HEAD>(FIRST_WARP_PARTIAL + warp_index()), lane_row());
    sum_values<DTYPE, value_steps, 1>(
        weights, pages, steps + slice_of_head<HEAD>() * value_steps,
        [=](uint32_t run, const float(&values)[4]) {
            *(two_floats *)(row + lane_dimension(run)) = {{values[0], values[1]}};
        });
    if (lane_place() == 0)
        *(softmax *)(row + SLICE_WIDTH(HEAD)) = tile_softmax[0];
}

/* Leaves its result in PARTITION_PARTIAL. */
template <berth_dtype DTYPE, uint32_t HEAD>
DEVICE void attend_partition(const attention_job &job, uint32_t partition) {
    visible_range seen = this_head().seen;
    uint32_t start = most(seen.first / KV_TILE, partition * PARTITION_TILES);
    uint32_t end = least(seen.last / KV_TILE + 1, (partition + 1) * PARTITION_TILES);
    if (job.prefetches && start + warp_index() < end) {
        const vec128 *pages[KV_TILE_PAGES];
        find_pages<HEAD>(pages, job, start + warp_index());
        UNROLLED (const vec128 *page : pages)
            prefetch_bytes(page - lane_index(), HEAD_PAGE_BYTES(HEAD));
    }
    await_inputs();
    if (merges<HEAD>())
        stage_queries<DTYPE, HEAD>(job);
    for (uint32_t first = start; first < end; first += block_warps()) {
        block_barrier();
        if (first + warp_index() < end)
            attend_kv_tile<DTYPE, HEAD>(job, first + warp_index());
        block_barrier();
        if (merges<HEAD>())
            merge_partials<HEAD>(PARTITION_PARTIAL, first == start, empty_softmax(),
                                 FIRST_WARP_PARTIAL, least(block_warps(), end - first));
    }
}

template <uint32_t HEAD>
DEVICE float *global_partial(const attention_job &job, uint32_t partition) {
    return job.partials +
           ((size_t)this_head().number * job.most_partitions + partition) * PARTIAL_FLOATS(HEAD);
}

/* Whether all the head's other blocks have stored their partial results. The last one resets the
 * count for the next launch. */
DEVICE bool arrives_last(const attention_job &job) {
    decode_head &head = this_head();
    device_fence();
    block_barrier();
    if (thread_index() == 0) {
        head.arrived = atomic_add(&job.arrivals[head.number], 1U) + 1;
        if (head.arrived == head.splits)
            job.arrivals[head.number] = 0;
        device_fence();
    }
    block_barrier();
    return head.arrived == head.splits;
}

template <uint32_t HEAD> DEVICE attention_state merge_global_partials(const attention_job &job) {
    attention_state whole = {merged_start<HEAD>(job), {}};
    uint32_t partitions = this_head().partitions;
    const float *row = partial_row<HEAD>(global_partial<HEAD>(job, 0), merged_query<HEAD>());
    UNROLLED_BY (8, uint32_t i = 0; i < partitions; i++, row += PARTIAL_FLOATS(HEAD)) {
        attention_state partition = {
            {load_fresh(row + SLICE_WIDTH(HEAD)), load_fresh(row + SLICE_WIDTH(HEAD) + 1)}, {}};
        UNROLLED (uint32_t j = 0; j < 4; j++)
            partition.sums.value[j] = load_fresh(row + merged_dimension<HEAD>() + j);
        merge_state(whole, partition);
    }
    return whole;
}

template <berth_dtype DTYPE, uint32_t HEAD> DEVICE void attend_head(const attention_job &job) {
    const decode_head &head = this_head();
    for (uint32_t i = head.split; i < head.partitions; i += head.splits) {
        attend_partition<DTYPE, HEAD>(job, head.first_partition + i);
        if (merges<HEAD>() && head.splits == 1)
            merge_partials<HEAD>(HEAD_PARTIAL, i == 0, merged_start<HEAD>(job), PARTITION_PARTIAL,
                                 1);
        else if (merges<HEAD>())
            store_partial<HEAD>(global_partial<HEAD>(job, i),
                                load_partial<HEAD>(shared_partial<HEAD>(PARTITION_PARTIAL)));
    }
    uint32_t query = merged_query<HEAD>();
    uint32_t dimension = slice_of_head<HEAD>() * SLICE_WIDTH(HEAD) + merged_dimension<HEAD>();
    if ((head.splits > 1 && !arrives_last(job)) || query >= head.queries)
        return;
    attention_state whole = head.splits > 1
                                ? merge_global_partials<HEAD>(job)
                                : load_partial<HEAD>(shared_partial<HEAD>(HEAD_PARTIAL));
    size_t size = job.op.cache.head_size;
    float *output = row_of(job.op.output, head.row) + (head.first_head + query) * size;
    UNROLLED (uint32_t j = 0; j < 4; j++)
        if (dimension + j < size)
            output[dimension + j] = normalised(whole.sums.value[j], whole.all);
}

/* The span index was written before the kernel ahead started, so it may be read before
 * await_inputs. Past the last task, the head has no splits. */
template <uint32_t HEAD> DEVICE decode_head find_head(const attention_job &job, uint32_t task) {
    decode_head head = {task / job.splits, task % job.splits};
    uint32_t number = head.number / VALUE_SLICES(HEAD), kv_heads = (uint32_t)job.op.cache.heads;
    uint32_t index = number / job.query_sets / kv_heads,
             first = number % job.query_sets * DECODE_QUERIES;
    head.slice = head.number % VALUE_SLICES(HEAD);
    if (index >= load_fresh(job.index.decode_count))
        return head;
    head.row = load_fresh(&job.index.decode_rows[index].row);
    head.first_page = load_fresh(&job.index.decode_rows[index].first_page);
    head.kv_head = number / job.query_sets % kv_heads;
    head.first_head = head.kv_head * job.group + first;
    head.queries = least<uint32_t>(job.group - first, DECODE_QUERIES);
    head.seen = visible_from(job.op, load_fresh(&job.index.decode_rows[index].position));
    head.first_partition = head.seen.first / PARTITION;
    head.partitions = head.seen.last / PARTITION + 1 - head.first_partition;
    head.splits = least(job.splits, head.partitions);
    return head;
}

template <berth_dtype DTYPE, uint32_t HEAD>
DEVICE void attend_decode_rows(const attention_job &job) {
    for (uint32_t task = block_index(); task < job.most_tasks; task += grid_blocks()) {
        if (thread_index() == 0)
            this_head() = find_head<HEAD>(job, task);
        block_barrier();
        if (this_head().splits == 0)
            break;
        if (this_head().split < this_head().splits)
            attend_head<DTYPE, HEAD>(job);
        block_barrier();
    }
    await_inputs();
}
