/* The K tiles of a GEMM's task pass through a ring of stages in shared memory, by cp.async, and the
 * panels' go on into A fragments. */
#ifndef BERTH_BACKEND_GPU_KERNELS_GEMM_TILE_CUH
#define BERTH_BACKEND_GPU_KERNELS_GEMM_TILE_CUH

#include "backend/gpu/kernels/dequantize.cuh"
#include "backend/gpu/kernels/gemm_task.cuh"

DEVICE panel_pair pair_of_warp(const matmul_job &job, gemm_task task) {
    return find_pair(job, task.block, TILE_WARPS, warp_index(), task.tile.slot);
}

enum { LINES_AT_ONCE = TILE_THREADS / LINE_VECS };

/* Where a thread's vectors of the first K tile come from, as offsets, since a pointer for each
 * would not fit in sm_80's registers. The lines of absent tokens are left as they are, and spoil
 * only their own sums. */
template <uint32_t TOKENS> struct tile_sources {
    const vec128 *base;
    uint32_t lines[TOKENS / LINES_AT_ONCE]; /* in vectors from there */
};

constexpr uint32_t ABSENT_LINE = UINT32_MAX;

template <uint32_t TOKENS>
DEVICE tile_sources<TOKENS> find_sources(const matmul_job &job, token_tile tile) {
    tile_sources<TOKENS> from;
    from.base = (const vec128 *)job.narrow.data;
    uint32_t row_vecs = (uint32_t)(job.narrow.stride / (VEC_BYTES / 2));
    UNROLLED (uint32_t i = 0; i < TOKENS / LINES_AT_ONCE; i++) {
        uint32_t line = i * LINES_AT_ONCE + thread_index() / LINE_VECS;
        uint32_t row = token_in(job, tile, least(line, tile.tokens - 1)) / job.tokens_per_row;
        from.lines[i] =
            line < tile.tokens ? row * row_vecs + thread_index() % LINE_VECS : ABSENT_LINE;
    }
    return from;
}

/* A stage has a line for each token, and then each warp's panels. */
template <weight_codes CODES, uint32_t TOKENS> DEVICE char *staged_panels(char *stage) {
    return stage + TOKENS * LINE_BYTES + warp_index() * 2 * K_TILE_BYTES(CODES);
}

/* A warp copies its own panels, so reading them needs no block barrier. */
template <weight_codes CODES, uint32_t TOKENS>
DEVICE void fetch_k_tile(char *stage, const tile_sources<TOKENS> &from, const panel_pair &pair,
                         uint32_t k_tile, uint32_t k_tiles) {
    constexpr uint32_t bytes = K_TILE_BYTES(CODES);
    if (k_tile < k_tiles) {
        UNROLLED (uint32_t i = 0; i < 2 * bytes / (WARP * VEC_BYTES); i++) {
            uint32_t at = (i * WARP + lane_index()) * VEC_BYTES;
            copy_async(staged_panels<CODES, TOKENS>(stage) + at,
                       (at < bytes ? pair.data[0] : pair.data[1]) + k_tile * bytes + at % bytes);
        }
        char *to = stage + swizzled_offset(thread_index() / LINE_VECS, thread_index() % LINE_VECS);
        UNROLLED (uint32_t i = 0; i < TOKENS / LINES_AT_ONCE; i++)
            if (from.lines[i] != ABSENT_LINE)
                copy_async(to + i * LINES_AT_ONCE * LINE_BYTES,
                           from.base + (from.lines[i] + k_tile * LINE_VECS));
    }
    commit_copies();
}

/* The scales of this K slice, and those of the next, whose loads are still in flight. */
struct scale_queue {
    k_slice_scales present, next;
};

/* Dequantizes a K tile into A fragments, once its copies have landed. EARLY says that there are
 * registers for a second slice's scales. */
template <weight_codes CODES, uint32_t TOKENS, bool EARLY>
DEVICE void take_k_tile(line_fragments &a, char *stage, const matmul_job &job,
                        const panel_pair &pair, scale_queue &scales, uint32_t k_tile) {
    warp_barrier();
    if (k_tile % K_SLICE_TILES == 0) {
        uint32_t k_slice = k_tile / K_SLICE_TILES;
        scales.present = convert_scales<CODES>(
            job, pair, EARLY ? scales.next : load_scales<CODES>(job, pair, k_slice));
        if constexpr (EARLY)
            scales.next = load_scales<CODES>(job, pair, k_slice + 1);
    }
    typedef k_tile_codes<CODES> lane_codes;
    const auto *runs = (const typename lane_codes::run *)staged_panels<CODES, TOKENS>(stage);
    lane_codes codes;
    UNROLLED (uint32_t i = 0; i < 2 * lane_codes::LOADS; i++)
        codes.runs[i / lane_codes::LOADS][i % lane_codes::LOADS] = runs[i * WARP + lane_index()];
    make_fragments(a, codes, scales.present, k_tile);
}

/* Starts loading the first `ahead` K tiles into their stages, and the scales. */
template <weight_codes CODES, uint32_t TOKENS, typename Stage>
DEVICE scale_queue start_fetching(const matmul_job &job, const panel_pair &pair,
                                  const tile_sources<TOKENS> &from, uint32_t ahead,
                                  Stage stage_of) {
    scale_queue scales = {{}, load_scales<CODES>(job, pair, 0)};
    UNROLLED (uint32_t half = 0; CODES != CODES_NONE && half < 2; half++) {
        const panels &weights = job.parts[pair.part[half]];
        prefetch_bytes(pair.data[half] + weights.scales_offset,
                       weights.bytes - weights.scales_offset);
    }
    ROLLED (uint32_t k_tile = 0; k_tile < ahead; k_tile++)
        fetch_k_tile<CODES>(stage_of(k_tile), from, pair, k_tile, job.parts[0].k_tiles);
    return scales;
}

template <uint32_t RUNS>
DEVICE void add_k_slice(float (&totals)[RUNS][4], const float (&sums)[RUNS][4]) {
    UNROLLED (uint32_t i = 0; i < RUNS * 4; i++)
        totals[i / 4][i % 4] += sums[i / 4][i % 4];
}

#endif
