/* Matmul with FP8 weights. Each is widened to float32 and multiplied by its scale, so the sums are
 * those of the dequantized matrix.
 *
 * Widening costs several instructions for each vector. A few tokens use a vector while it is in a
 * register. For more, a piece of the panels is widened once into L1, and the GEMM microkernel runs
 * on that. */
#include <stdalign.h>

#include "backend/cpu/tuned/walk.h"

enum {
    BLOCK_VECTORS = BLOCK * PANEL_VECTORS, /* of one panel, by input and then by output */
    MOST_DIRECT_TOKENS = 4,
    WIDENED_BLOCKS = 8 /* 16 KiB, for all the panels of a register tile */
};

/* Two neighbouring vectors of codes, at 1/256 of their values. */
INLINE void widen_pair(const char *codes, vector pair[2]) {
    pair_vector both = (pair_vector)pairs_load_bytes(codes) << 7 & FP8_AS_FLOAT16;
    pair[0] = vector_from_float16(half_of(both, 0));
    pair[1] = vector_from_float16(half_of(both, 1));
}

/* Starts on a block of some panels, and gives their scales. */
INLINE void open_block(weight_format format, walk *at, size_t vectors, vector scales[]) {
    enter_block(format, at);
    UNROLL for (size_t v = 0; v < vectors; v++) {
        prefetch_block(CODES_FP8, at, v);
        scales[v] = load_scales(format, at, v, 0) * 256;
    }
}

/* A walk over `count` of an output tile's panels, from `panel` on. */
INLINE walk walk_panels(const matrix *weights, const char *out_tile, const char *next, size_t panel,
                        size_t count, size_t ahead) {
    size_t bytes = panel_bytes(weights);
    const char *after = panel + count < MAX_TILE_PANELS ? out_tile + (panel + count) * bytes : next;
    return start_walk(weights, out_tile + panel * bytes, after, ahead);
}

/* Adds two inputs of one panel to its sums, which are `stride` apart from token to token. */
INLINE void add_two_inputs(const char *codes, const vector *scales, const float *input,
                           size_t tokens, vector *sums, size_t stride) {
    UNROLL for (size_t first = 0; first < (size_t)2 * PANEL_VECTORS; first += 2) {
        vector pair[2];
        widen_pair(codes + first * LANES, pair);
        UNROLL for (size_t i = first; i < first + 2; i++) {
            size_t v = i % PANEL_VECTORS;
            vector weights = pair[i - first] * scales[v];
            UNROLL for (size_t t = 0; t < tokens; t++) {
                add_product(sums[t * stride + v], weights,
                            vector_splat(input[t * K_TILE + i / PANEL_VECTORS]));
            }
        }
    }
}

/* Inlined with constant `tokens`. */
INLINE void multiply_directly(size_t tokens, const matrix *weights, const char *out_tile,
                              const char *next, const float *input, float (*to)[OUT_TILE]) {
    /* Each vector of outputs keeps its scale in a register too. */
    size_t fit = ACCUMULATORS / PANEL_VECTORS / (tokens + 1), panels = fit >= 4   ? 4
                                                                       : fit >= 2 ? 2
                                                                                  : 1;
    size_t vectors = panels * PANEL_VECTORS, columns = round_up(weights->columns, BLOCK);
    weight_format format = {CODES_FP8, .dtype = weights->format.dtype};
    for (size_t panel = 0; panel < MAX_TILE_PANELS; panel += panels) {
        walk at = walk_panels(weights, out_tile, next, panel, panels,
                              STREAM_AHEAD_BYTES * (MAX_TILE_PANELS / panels));
        vector sums[ACCUMULATORS], scales[MAX_TILE_PANELS * PANEL_VECTORS];
        UNROLL for (size_t i = 0; i < tokens * vectors; i++) sums[i] = vector_splat(0);
        for (size_t block = 0; block < columns; block += BLOCK) {
            open_block(format, &at, vectors, scales);
            for (size_t k_tile = block; k_tile < block + BLOCK; k_tile += K_TILE) {
                const float *values = input + k_tile * tokens, *end = values + K_TILE;
#pragma GCC unroll 1
                for (; values < end; values += 2, at.codes += (size_t)2 * PANEL)
                    UNROLL for (size_t v = 0; v < vectors; v += PANEL_VECTORS) {
                        add_two_inputs(at.codes + vector_offset(&at, v, 1), scales + v, values,
                                       tokens, sums + v, vectors);
                    }
            }
        }
        UNROLL for (size_t i = 0; i < tokens * vectors; i++) {
            vector_store(&to[i / vectors][panel * PANEL + i % vectors * LANES], sums[i]);
        }
    }
}

/* Moves one panel's walk on by some blocks. */
static void widen_blocks(vector *to, weight_format format, walk *panel, size_t blocks) {
    walk at = *panel;
    for (size_t block = 0; block < blocks; block++) {
        vector scales[PANEL_VECTORS];
        open_block(format, &at, PANEL_VECTORS, scales);
        UNROLL for (size_t i = 0; i < BLOCK_VECTORS; i += 2, at.codes += (size_t)2 * LANES) {
            vector pair[2];
            widen_pair(at.codes, pair);
            *to++ = pair[0] * scales[i % PANEL_VECTORS];
            *to++ = pair[1] * scales[(i + 1) % PANEL_VECTORS];
        }
    }
    *panel = at;
}

static void multiply_widened(const matrix *weights, const char *out_tile, const char *next,
                             const float *input, size_t tokens, float (*sums)[OUT_TILE]) {
    alignas(64) vector widened[WIDENED_BLOCKS * BLOCK_VECTORS];
    tiling cut = tile_tokens(tokens);
    size_t blocks = divide_up(weights->columns, BLOCK), piece = WIDENED_BLOCKS / cut.panel_count;
    weight_format format = {CODES_FP8, .dtype = weights->format.dtype};
    tile work = {.dtype = BERTH_FLOAT32,
                 .panel_count = cut.panel_count,
                 .token_stride = OUT_TILE,
                 .panel_stride = PANEL,
                 .turn = SIZE_MAX};
    for (size_t panel = 0; panel < MAX_TILE_PANELS; panel += cut.panel_count) {
        walk walks[MAX_TILE_PANELS];
        for (size_t p = 0; p < cut.panel_count; p++) {
            walks[p] = walk_panels(weights, out_tile + p * panel_bytes(weights),
                                   next + p * panel_bytes(weights), panel, cut.panel_count,
                                   piece * block_bytes(CODES_FP8));
            work.panels[p] = (const char *)(widened + p * piece * BLOCK_VECTORS);
        }
        for (size_t block = 0; block < blocks; block += piece) {
            size_t count = size_min(piece, blocks - block);
            for (size_t p = 0; p < cut.panel_count; p++)
                widen_blocks(widened + p * piece * BLOCK_VECTORS, format, &walks[p], count);
            work.k_tiles = count * BLOCK / K_TILE;
            work.adds_to_sums = block > 0;
            for (size_t index = 0; index < cut.tiles; index++) {
                size_t first = tile_start(cut, index);
                work.tokens = tile_start(cut, index + 1) - first;
                work.input = input + (first * blocks + block * work.tokens) * BLOCK;
                work.sums = &sums[first][panel * PANEL];
                TUNED(run_tile)(&work);
            }
        }
    }
}

void TUNED(multiply_fp8)(const matrix *weights, const char *out_tile, const char *next,
                         const float *input, size_t tokens, float (*sums)[OUT_TILE]) {
    if (tokens > MOST_DIRECT_TOKENS)
        multiply_widened(weights, out_tile, next, input, tokens, sums);
    else if (tokens == 4)
        multiply_directly(4, weights, out_tile, next, input, sums);
    else if (tokens == 3)
        multiply_directly(3, weights, out_tile, next, input, sums);
    else if (tokens == 2)
        multiply_directly(2, weights, out_tile, next, input, sums);
    else
        multiply_directly(1, weights, out_tile, next, input, sums);
}
