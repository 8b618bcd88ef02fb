/* Matmul with FP8 weights. A shift and a mask make codes into float16, in a buffer in L1, from
 * which one instruction loads a vector as float32. The scale is applied once to the sums of a run
 * of inputs, as FP8_RUN_BLOCKS says.
 *
 * For a few tokens the buffer is one cache line of each panel, so that memory is read at an even
 * pace. For more, it is a whole run of the output tile, and the GEMM microkernel runs on that. */
#include <stdalign.h>

#include "backend/cpu/tuned/walk.h"

enum {
    LINE_INPUTS = CACHE_LINE / PANEL,
    BLOCK_CODES = BLOCK * PANEL,
    RUN_CODES = FP8_RUN_BLOCKS * BLOCK_CODES,
    MOST_DIRECT_TOKENS = 3,
    DIRECT_AHEAD_BYTES = 4 * 2 * STREAM_AHEAD_BYTES /* for all the panels together */
};

/* To 1/256 of the values. */
INLINE void widen_line(uint16_t *to, const char *codes) {
    UNROLL for (size_t i = 0; i < CACHE_LINE; i += (size_t)2 * LANES) {
        pair_vector halves = (pair_vector)pairs_load_bytes(codes + i) << 7;
        keep_fp8_bits(halves);
        vector_store(to + i, (vector)halves);
    }
}

/* The blocks of the run that starts here, if the row has `left` more. */
INLINE size_t run_blocks(const walk *at, size_t left) {
    return size_min(size_min(FP8_RUN_BLOCKS, left), at->left ? at->left : at->group_blocks);
}

INLINE vector run_scales(weight_format format, const walk *at, size_t v) {
    return load_scales(format, at, v, 0) * 256;
}

/* Adds the products of the walk's next block to `sums`. */
INLINE void add_block(size_t panels, size_t tokens, weight_format format, walk *at,
                      const float *input, vector sums[ACCUMULATORS]) {
    alignas(CACHE_LINE) uint16_t halves[MAX_TILE_PANELS][CACHE_LINE];
    const char *widened[MAX_TILE_PANELS];
    UNROLL for (size_t p = 0; p < panels; p++) widened[p] = (const char *)halves[p];
    enter_block(format, at);
    for (size_t k = 0; k < BLOCK; k += K_TILE, input += tokens * K_TILE) {
#pragma GCC unroll 1
        for (size_t first = 0; first < K_TILE; first += LINE_INPUTS, at->codes += CACHE_LINE) {
            UNROLL for (size_t p = 0; p < panels; p++) {
                __builtin_prefetch(at->codes + p * at->panel_bytes + at->ahead, 0, 2);
                widen_line(halves[p], at->codes + p * at->panel_bytes);
            }
            /* Taking a register apart is slower than loading its halves again. */
            __asm__("" : "+m"(halves));
            UNROLL for (size_t i = 0; i < LINE_INPUTS; i++) {
                accumulate(BERTH_FLOAT16, panels * PANEL_VECTORS, tokens, sums, widened,
                           i * PANEL * sizeof **halves, 0, input + first + i);
            }
        }
    }
}

/* Inlined with constant `tokens`. */
INLINE void multiply_directly(size_t tokens, const matrix *weights, const char *out_tile,
                              const char *next, const float *input, float (*to)[OUT_TILE]) {
    size_t panels = tile_tokens(tokens).panel_count, vectors = panels * PANEL_VECTORS;
    size_t blocks = divide_up(weights->columns, BLOCK), bytes = panel_bytes(weights);
    weight_format format = {CODES_FP8, .dtype = weights->format.dtype};
    for (size_t panel = 0; panel < MAX_TILE_PANELS; panel += panels) {
        const char *first = out_tile + panel * bytes;
        const char *after = panel + panels < MAX_TILE_PANELS ? first + panels * bytes : next;
        walk at = start_walk(weights, first, after, DIRECT_AHEAD_BYTES / panels);
        for (size_t block = 0; block < blocks;) {
            vector sums[ACCUMULATORS];
            UNROLL for (size_t i = 0; i < tokens * vectors; i++) sums[i] = vector_splat(0);
            for (size_t end = block + run_blocks(&at, blocks - block); block < end; block++)
                add_block(panels, tokens, format, &at, input + block * BLOCK * tokens, sums);
            UNROLL for (size_t i = 0; i < tokens * vectors; i++) {
                add_scaled(&to[i / vectors][panel * PANEL + i % vectors * LANES], sums[i],
                           run_scales(format, &at, i % vectors));
            }
        }
    }
}

/* One run of an output tile. */
typedef struct widened_run {
    alignas(CACHE_LINE) uint16_t halves[MAX_TILE_PANELS][RUN_CODES];
    float scales[OUT_TILE];
} widened_run;

static void widen_run(widened_run *to, weight_format format, walk *at, size_t blocks) {
    enter_block(format, at);
    for (size_t p = 0; p < MAX_TILE_PANELS; p++) {
        const char *codes = at->codes + p * at->panel_bytes;
        for (size_t i = 0; i < blocks * BLOCK_CODES; i += CACHE_LINE)
            widen_line(to->halves[p] + i, codes + i);
    }
    for (size_t v = 0; v < OUT_TILE_VECTORS; v++)
        vector_store(to->scales + v * LANES, run_scales(format, at, v));
    at->codes += blocks * BLOCK_CODES;
    at->left -= blocks - 1;
}

static void multiply_by_runs(const matrix *weights, const char *out_tile, const char *next,
                             const float *input, size_t tokens, float (*sums)[OUT_TILE]) {
    widened_run run;
    tiling cut = tile_tokens(tokens);
    size_t blocks = divide_up(weights->columns, BLOCK);
    weight_format format = {CODES_FP8, .dtype = weights->format.dtype};
    /* Each register tile prefetches its share of the next run. */
    size_t share = divide_up(RUN_CODES + header_bytes(format), cut.tiles * CACHE_LINE) * CACHE_LINE;
    walk at = start_walk(weights, out_tile, next, 0);
    tile work = {.dtype = BERTH_FLOAT16,
                 .panel_count = cut.panel_count,
                 .token_stride = OUT_TILE,
                 .panel_stride = PANEL,
                 .turn = SIZE_MAX};
    for (size_t block = 0, count; block < blocks; block += count) {
        count = run_blocks(&at, blocks - block);
        widen_run(&run, format, &at, count);
        work.k_tiles = count * BLOCK / K_TILE;
        const char *later = block + count < blocks ? at.codes : next;
        for (size_t index = 0, first = 0; index < cut.tiles; index++, first += work.tokens) {
            work.tokens = tile_start(cut, index + 1) - first;
            work.input = input + (first * blocks + block * work.tokens) * BLOCK;
            for (size_t panel = 0; panel < MAX_TILE_PANELS; panel += cut.panel_count) {
                for (size_t p = 0; p < cut.panel_count; p++) {
                    work.panels[p] = (const char *)run.halves[panel + p];
                    prefetch_bytes(later + (panel + p) * at.panel_bytes + index * share, share);
                }
                work.scales = run.scales + panel * PANEL;
                work.sums = &sums[first][panel * PANEL];
                TUNED(run_tile)(&work);
            }
        }
    }
}

void TUNED(multiply_fp8)(const matrix *weights, const char *out_tile, const char *next,
                         const float *input, size_t tokens, float (*sums)[OUT_TILE]) {
    memset(sums, 0, tokens * sizeof *sums);
    if (tokens > MOST_DIRECT_TOKENS)
        multiply_by_runs(weights, out_tile, next, input, tokens, sums);
    else if (tokens == 3)
        multiply_directly(3, weights, out_tile, next, input, sums);
    else if (tokens == 2)
        multiply_directly(2, weights, out_tile, next, input, sums);
    else
        multiply_directly(1, weights, out_tile, next, input, sums);
}
