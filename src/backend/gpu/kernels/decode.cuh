/* Attention for lone rows. A chain is up to eight queries of one row and one KV head. Each of a
 * block's warps takes a leg, straight from memory, and each of its first threads folds four sums. */
#include "backend/gpu/kernels/softmax.cuh"

struct chain {
    lone_row row;
    uint32_t kv_head, first_head, queries;
    sight seen;
};

struct folder {
    softmax all;
    four_floats sums;
};

/* Of a share: the query that this thread folds, and the first of its dimensions. */
template <uint32_t HEAD> DEVICE uint32_t folded_query() {
    return thread_index() / (HEAD / 4);
}

template <uint32_t HEAD> DEVICE uint32_t folded_dimension() {
    return thread_index() % (HEAD / 4) * 4;
}

template <uint32_t HEAD> DEVICE float *share_row(float *shares, size_t share, uint32_t query) {
    return shares + share * SHARE_FLOATS(HEAD) + query * (SHARE_FLOATS(HEAD) / DECODE_QUERIES);
}

DEVICE void fold_in(folder &self, const folder &part) {
    blend weights = fold(self.all, part.all);
    UNROLL for (uint32_t i = 0; i < 4; i++)
        self.sums.value[i] = blended(weights, self.sums.value[i], part.sums.value[i]);
}

template <uint32_t HEAD>
DEVICE void find_pages(const unit *(&pages)[LEG_PAGES], const attend_job &job, const chain &line,
                       uint32_t leg) {
    UNROLL for (uint32_t page = 0; page < LEG_PAGES; page++)
        pages[page] = find_page<HEAD>(job, line.row.first_page, line.kv_head, line.seen,
                                      leg * LEG_PAGES + page);
}

/* Leaves the leg's share in the warp's part of shared memory. */
template <berth_dtype DTYPE, uint32_t HEAD>
DEVICE void attend_leg(const attend_job &job, const chain &line, uint32_t leg) {
    constexpr uint32_t steps = HEAD / STEP_INPUTS;
    const unit *pages[LEG_PAGES];
    find_pages<HEAD>(pages, job, line, leg);
    if (job.prefetches)
        UNROLL for (const unit *page : pages)
            prefetch_bytes(page - lane_index(), HEAD_PAGE_BYTES(HEAD));
    await_inputs();

    uint32_t queries[steps][4] = {}, weights[LEG_PAGES][4];
    uint32_t head = line.first_head + least(lane_row(), line.queries - 1);
    load_query<DTYPE>(queries, 0,
                      row_of(job.op.queries, line.row.row) + head * job.op.cache.head_size,
                      (uint32_t)job.op.cache.head_size);
    softmax legs[1];
    const sight seen[1] = {line.seen};
    weigh_leg<DTYPE>(weights, legs, queries, pages, leg, seen, job.op.scale);
    float *share = share_row<HEAD>((float *)shared_memory(), warp_index(), lane_row());
    sum_leg<DTYPE, steps>(weights, pages, [=](uint32_t run, const float(&values)[4]) {
        *(two_floats *)(share + lane_dimension(run)) = {{values[0], values[1]}};
    });
    if (lane_place() == 0)
        *(softmax *)(share + HEAD) = legs[0];
}

template <berth_dtype DTYPE, uint32_t HEAD>
DEVICE folder attend_section(const attend_job &job, const chain &line, uint32_t section) {
    uint32_t end = least(line.seen.last / LEG + 1, (section + 1) * SECTION_LEGS);
    folder self = {empty_softmax(), {}};
    for (uint32_t first = most(line.seen.first / LEG, section * SECTION_LEGS); first < end;
         first += block_warps()) {
        if (first + warp_index() < end)
            attend_leg<DTYPE, HEAD>(job, line, first + warp_index());
        block_barrier();
        uint32_t query = folded_query<HEAD>();
        for (uint32_t i = 0; query < line.queries && i < least(block_warps(), end - first); i++) {
            const float *share = share_row<HEAD>((float *)shared_memory(), i, query);
            fold_in(self, {*(const softmax *)(share + HEAD),
                           *(const four_floats *)(share + folded_dimension<HEAD>())});
        }
        block_barrier();
    }
    return self;
}

/* Whether all the other blocks of the chain have left their shares. It leaves the count at 0. */
DEVICE bool arrives_last(uint32_t *arrivals, uint32_t blocks) {
    uint32_t *before = (uint32_t *)shared_memory();
    device_fence();
    block_barrier();
    if (thread_index() == 0) {
        *before = atomic_add(arrivals, 1U);
        if (*before + 1 == blocks)
            *arrivals = 0;
        device_fence();
    }
    block_barrier();
    bool is_last = *before + 1 == blocks;
    block_barrier();
    return is_last;
}

template <berth_dtype DTYPE, uint32_t HEAD>
DEVICE void attend_chain(const attend_job &job, const chain &line, uint32_t number, uint32_t way) {
    uint32_t first = line.seen.first / SECTION, sections = line.seen.last / SECTION + 1 - first;
    uint32_t ways = least(job.ways, sections);
    if (way >= ways)
        return;
    uint32_t query = folded_query<HEAD>(), dimension = folded_dimension<HEAD>();
    auto share_of = [&](uint32_t section) {
        return share_row<HEAD>(job.shares, (size_t)number * job.most_sections + section, query);
    };
    folder whole = {empty_softmax(), {}};
    for (uint32_t i = way; i < sections; i += ways) {
        folder section = attend_section<DTYPE, HEAD>(job, line, first + i);
        if (ways == 1) {
            fold_in(whole, section);
        } else if (query < line.queries) {
            *(four_floats *)(share_of(i) + dimension) = section.sums;
            if (dimension == 0)
                *(softmax *)(share_of(i) + HEAD) = section.all;
        }
    }
    if ((ways > 1 && !arrives_last(job.arrivals + number, ways)) || query >= line.queries)
        return;
    UNROLL_BY_8 for (uint32_t i = 0; i < (ways > 1 ? sections : 0); i++) {
        folder section = {{load_fresh(share_of(i) + HEAD), load_fresh(share_of(i) + HEAD + 1)}, {}};
        UNROLL for (uint32_t j = 0; j < 4; j++)
            section.sums.value[j] = load_fresh(share_of(i) + dimension + j);
        fold_in(whole, section);
    }
    size_t size = job.op.cache.head_size;
    float *output = row_of(job.op.output, line.row.row) + (line.first_head + query) * size;
    UNROLL for (uint32_t j = 0; j < 4; j++)
        if (dimension + j < size)
            output[dimension + j] = attended(whole.sums.value[j], whole.all);
}

/* The index is older than the kernel ahead. A block's first warp always has a leg, and so has waited
 * by the time that any thread writes. */
template <berth_dtype DTYPE, uint32_t HEAD> DEVICE void attend_lone_rows(const attend_job &job) {
    uint32_t bundles = parts_of(job.group, DECODE_QUERIES), kv_heads = (uint32_t)job.op.cache.heads;
    uint32_t chains = load_fresh(job.index.lone_count) * kv_heads * bundles;
    for (uint32_t task = block_index(); task < chains * job.ways; task += grid_blocks()) {
        uint32_t number = task % chains, first = number % bundles * DECODE_QUERIES;
        const lone_row *row = job.index.lones + number / bundles / kv_heads;
        chain line;
        line.row = {load_fresh(&row->row), load_fresh(&row->position), load_fresh(&row->first_page)};
        line.kv_head = number / bundles % kv_heads;
        line.first_head = line.kv_head * job.group + first;
        line.queries = least<uint32_t>(job.group - first, DECODE_QUERIES);
        line.seen = sight_from(job.op, line.row.position);
        attend_chain<DTYPE, HEAD>(job, line, number, task / chains);
    }
    await_inputs();
}
