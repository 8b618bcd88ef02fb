/* The online softmax that prefill and decode share, which is all that decides attention's bits: the
 * two matmuls of one KV tile, and the merge of two partial results.
 *
 * A warp's queries are the rows of mma's A, in HALVES sets of eight: with one, the lower eight rows
 * are zeros. That is decode, whose loops stay rolled: otherwise the compiler starts more loads than
 * it has registers for. Scores are multiplied by log2(e), so that exp2 serves. */
#ifndef BERTH_BACKEND_GPU_KERNELS_SOFTMAX_CUH
#define BERTH_BACKEND_GPU_KERNELS_SOFTMAX_CUH

#include "backend/gpu/kernels/layout.cuh"

struct softmax {
    float peak;  /* the highest score */
    float total; /* of 2^(score - peak) */
};

/* Its peak is finite, so that merging it in changes nothing, even in another that is empty. */
DEVICE softmax empty_softmax() {
    return {-FLT_MAX, 0};
}

/* What a query's softmax starts from. */
DEVICE softmax first_softmax(const attention_op &job, uint32_t head) {
    return job.sinks ? softmax{job.sinks[head] * LOG2_E, 1} : empty_softmax();
}

struct rescale {
    float before, now;
};

DEVICE float rescaled_sum(rescale weights, float sum, float addition) {
    return fmaf(addition, weights.now, sum * weights.before);
}

DEVICE rescale merge_softmax(softmax &all, softmax part) {
    float peak = fmaxf(all.peak, part.peak);
    rescale weights = {power_of_two(all.peak - peak), power_of_two(part.peak - peak)};
    all = {peak, rescaled_sum(weights, all.total, part.total)};
    return weights;
}

/* Merging an empty softmax can change the sign of a zero, so none is left negative. */
DEVICE float normalised(float sum, softmax all) {
    return sum * reciprocal(all.total) + 0.0F;
}

/* The positions that a query sees. */
struct visible_range {
    uint32_t first, last;
};

DEVICE visible_range visible_from(const attention_op &job, uint32_t position) {
    bool is_cut = job.window > 0 && position >= job.window;
    return {is_cut ? position + 1 - (uint32_t)job.window : 0, position};
}

/* Looks a page up in the block table. For a page that is masked, a visible one stands in, since its
 * values are finite. */
template <uint32_t HEAD>
DEVICE const vec128 *find_page(const attention_job &job, uint32_t first_page, uint32_t head,
                               visible_range seen, uint32_t page) {
    page = most(least(page, seen.last / PAGE_TOKENS), seen.first / PAGE_TOKENS);
    return (const vec128 *)head_page(job.op.cache, HEAD, job.input.pages[first_page + page], head) +
           lane_index();
}

/* A lane has these dimensions of a query or its sums, and the next, in each run of eight. */
DEVICE uint32_t lane_dimension(uint32_t run) {
    return run * 8 + 2 * lane_place();
}

/* Two dimensions, or zeros past the head's `size`. */
template <berth_dtype DTYPE>
DEVICE uint32_t query_pair(const float *query, uint32_t dimension, uint32_t size) {
    two_floats pair = {};
    if (dimension < size)
        pair = *(const two_floats *)(query + dimension);
    return pair_of<DTYPE>(pair.value[0], pair.value[1]);
}

/* Scales and masks one query's scores, and turns them into softmax weights. */
DEVICE softmax softmax_scores(float (&scores)[KV_TILE / 8][4], uint32_t half, uint32_t start,
                              visible_range seen, float scale) {
    UNROLLED (uint32_t i = 0; i < KV_TILE / 4; i++)
        scores[i / 2][2 * half + i % 2] *= scale;
    if (start < seen.first || start + KV_TILE - 1 > seen.last) {
        uint32_t distance = start + 2 * lane_place() - seen.first;
        UNROLLED (uint32_t i = 0; i < KV_TILE / 4; i++)
            if (distance + i / 2 * 8 + i % 2 > seen.last - seen.first)
                scores[i / 2][2 * half + i % 2] = -INFINITY;
    }
    softmax kv_tile = empty_softmax();
    UNROLLED (uint32_t i = 0; i < KV_TILE / 4; i++)
        kv_tile.peak = fmaxf(kv_tile.peak, scores[i / 2][2 * half + i % 2]);
    kv_tile.peak = lanes_max<QUAD>(kv_tile.peak);
    UNROLLED (uint32_t i = 0; i < KV_TILE / 4; i++) {
        float &score = scores[i / 2][2 * half + i % 2];
        score = power_of_two(score - kv_tile.peak);
        kv_tile.total += score;
    }
    kv_tile.total = lanes_sum<QUAD>(kv_tile.total);
    return kv_tile;
}

/* Queries times one KV tile's keys, and their softmax. `queries(half, i)` is a query's pairs for
 * mma 2i and 2i + 1, laid out as 16 bytes of keys are. `pages` point to this lane's first vector of
 * each page. The weights come out as an A fragment for each page. */
template <berth_dtype DTYPE, uint32_t STEPS, uint32_t HALVES, typename Queries>
DEVICE void score_kv_tile(uint32_t (&weights)[KV_TILE_PAGES][4], softmax (&tile_softmax)[HALVES],
                          Queries queries, const vec128 *(&pages)[KV_TILE_PAGES], uint32_t kv_tile,
                          const visible_range (&seen)[HALVES], float scale) {
    float scores[KV_TILE / 8][4] = {};
    UNROLLED_BY (HALVES > 1 ? STEPS : 1, uint32_t i = 0; i < STEPS / 2; i++) {
        vec128 keys[KV_TILE / 8];
        UNROLLED (uint32_t run = 0; run < KV_TILE / 8; run++)
            keys[run] = pages[run / 2][(run % 2 * STEPS / 2 + i) * WARP];
        vec128 upper = queries(0, i), lower = HALVES > 1 ? queries(1, i) : vec128{};
        UNROLLED (uint32_t at = 0; at < 4; at += 2) {
            uint32_t a[4] = {upper.word[at], lower.word[at], upper.word[at + 1],
                             lower.word[at + 1]};
            UNROLLED (uint32_t run = 0; run < KV_TILE / 8; run++)
                mma<DTYPE>(scores[run], a, keys[run].word + at);
        }
    }
    UNROLLED (uint32_t half = 0; half < 2; half++) {
        if (half < HALVES)
            tile_softmax[half] =
                softmax_scores(scores, half, kv_tile * KV_TILE, seen[half], scale * LOG2_E);
        UNROLLED (uint32_t run = 0; run < KV_TILE / 8; run++)
            weights[run / 2][run % 2 * 2 + half] =
                half < HALVES ? pair_of<DTYPE>(scores[run][2 * half], scores[run][2 * half + 1])
                              : 0;
    }
}

/* Weights times the KV tile's values. These are VALUE_STEPS vectors of each page, from `start` on.
 * `take` gets the result for each run of eight dimensions. */
template <berth_dtype DTYPE, uint32_t VALUE_STEPS, uint32_t HALVES, typename Take>
DEVICE void sum_values(const uint32_t (&weights)[KV_TILE_PAGES][4],
                       const vec128 *(&pages)[KV_TILE_PAGES], uint32_t start, Take take) {
    UNROLLED_BY (HALVES > 1 ? VALUE_STEPS : 1, uint32_t first = 0; first < VALUE_STEPS;
                 first += 2) {
        vec128 values[KV_TILE_PAGES][2];
        UNROLLED (uint32_t i = 0; i < 2 * KV_TILE_PAGES; i++)
            values[i / 2][i % 2] = pages[i / 2][(start + first + i % 2) * WARP];
        float sums[4][4] = {};
        UNROLLED (uint32_t page = 0; page < KV_TILE_PAGES; page++)
            UNROLLED (uint32_t i = 0; i < 4; i++)
                mma<DTYPE>(sums[i], weights[page], values[page][i / 2].word + i % 2 * 2);
        UNROLLED (uint32_t i = 0; i < 4; i++)
            take(2 * first + i, sums[i]);
    }
}

#endif
