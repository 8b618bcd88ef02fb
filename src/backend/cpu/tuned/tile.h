/* The GEMM microkernel, for float weights and for attention: a register tile of a few panels by a
 * few tokens, accumulated along all of K. */
#ifndef BERTH_BACKEND_CPU_TUNED_TILE_H
#define BERTH_BACKEND_CPU_TUNED_TILE_H

#include "backend/cpu/kernels.h"
#include "backend/cpu/tuned/vector.h"

enum {
    PANEL_VECTORS = PANEL / LANES,
    MAX_TILE_PANELS = OUT_TILE / PANEL,
    OUT_TILE_VECTORS = OUT_TILE / LANES
};

typedef struct tile {
    berth_dtype dtype;
    size_t panel_count, tokens, k_tiles;
    const char *panels[MAX_TILE_PANELS];
    const size_t *k_tile_offsets; /* from each panel's start; NULL if its K tiles are consecutive */
    const float *input;           /* [k_tiles][tokens][K_TILE] */
    float *sums;
    size_t token_stride, panel_stride; /* in `sums` */
    /* For float16, or NULL: a factor for each output. The products are then added to `sums`. */
    const float *scales;
    /* Prefetching, in bytes from each panel's start. It begins at `ahead`, moves by `ahead_step`
     * for every cache line that is read, and jumps to `ahead_after_turn` at K tile `turn`. */
    ptrdiff_t ahead, ahead_step, ahead_after_turn;
    size_t turn;
} tile;

void TUNED(run_tile)(const tile *work);
/* For bfloat16 weights, after `round_pairs`. Only a set with ROUNDED_INPUTS has it. */
void run_rounded_tile(const tile *work);
/* One output tile of FP8 weights. `input` is each register tile's in turn, and `next` is the output
 * tile to prefetch. */
void TUNED(multiply_fp8)(const matrix *weights, const char *out_tile, const char *next,
                         const float *input, size_t tokens, float (*sums)[OUT_TILE]);
bool TUNED(pack)(void *address, const matrix *shape, size_t first_row, size_t rows,
                 const void *source, berth_dtype source_dtype);
void TUNED(attend)(const attention_part *part, void *workspace);
void TUNED(absorb)(const absorb_part *part, void *workspace);
void TUNED(score)(const score_part *part, void *workspace);
void TUNED(convolve)(const conv_part *part, void *workspace);
void TUNED(recur)(const recurrence_part *part, void *workspace);

/* Vector `index` of a panel's weights for the first or second input of the pair at `at`. */
INLINE vector widen(berth_dtype dtype, const char *at, size_t second, size_t index) {
    if (dtype == BERTH_FLOAT32)
        return vector_load(at + (second * PANEL + index * LANES) * 4);
    if (dtype == BERTH_FLOAT16)
        return vector_load_float16(at + (second * PANEL + index * LANES) * 2);
    word_vector pairs = (word_vector)vector_load(at + index * LANES * 4);
    if (second)
        keep_high_halves(pairs);
    return (vector)(second ? pairs : pairs << 16);
}

/* A rank-1 update: one input of every token times its weights. Whichever is fewer, weights or
 * tokens, is held in the spare registers. */
INLINE void accumulate(berth_dtype dtype, size_t vectors, size_t tokens, vector sums[ACCUMULATORS],
                       const char *const panels[], size_t offset, size_t second,
                       const float *input) {
    vector held[TILE_TOKENS];
    if (tokens < vectors) {
        UNROLL for (size_t t = 0; t < tokens; t++) held[t] = vector_splat(input[t * K_TILE]);
        UNROLL for (size_t v = 0; v < vectors; v++) {
            vector weights =
                widen(dtype, panels[v / PANEL_VECTORS] + offset, second, v % PANEL_VECTORS);
            UNROLL for (size_t t = 0; t < tokens; t++) {
                add_product(sums[t * vectors + v], weights, held[t]);
            }
        }
        return;
    }
    UNROLL for (size_t v = 0; v < vectors; v++) {
        held[v] = widen(dtype, panels[v / PANEL_VECTORS] + offset, second, v % PANEL_VECTORS);
    }
    UNROLL for (size_t t = 0; t < tokens; t++) {
        vector value = vector_splat(input[t * K_TILE]);
        UNROLL for (size_t v = 0; v < vectors; v++) {
            add_product(sums[t * vectors + v], held[v], value);
        }
    }
}

INLINE void add_scaled(float *total, vector sum, vector scale) {
    vector_store(total, vector_fma(sum, scale, vector_load(total)));
}

/* Tokens are spread evenly over the fewest tiles, since a nearly empty tile would be slow. */
typedef struct tiling {
    size_t tiles, tokens;
    size_t panel_count; /* as many as there are registers for */
} tiling;

INLINE tiling tile_tokens(size_t tokens) {
    size_t tiles = divide_up(tokens, TILE_TOKENS);
    size_t fit = ACCUMULATORS / PANEL_VECTORS / divide_up(tokens, tiles);
    return (tiling){tiles, tokens, fit >= MAX_TILE_PANELS ? MAX_TILE_PANELS : fit >= 2 ? 2 : 1};
}

INLINE size_t tile_start(tiling cut, size_t index) {
    return index * cut.tokens / cut.tiles;
}

/* The same norm, for the part of a row from `first` on. */
INLINE rms_norm norm_from(rms_norm norm, size_t first) {
    norm.weight = norm.weight ? norm.weight + first : NULL;
    return norm;
}

/* Packs one token's row into a tile's input, and applies any RMSNorm, whose 1/rms is `scale`. */
INLINE void interleave_row(float *restrict to, size_t tokens, size_t k_tiles,
                           const float *restrict row, size_t count, rms_norm norm, float scale) {
    const float *restrict weights = norm.weight;
    size_t whole = count / K_TILE * K_TILE;
    for (size_t i = 0; i < whole; i += K_TILE)
        for (size_t lane = 0; lane < K_TILE; lane += LANES) {
            vector value = vector_load(row + i + lane);
            if (weights)
                value = (norm.offset + vector_load(weights + i + lane)) * (value * scale);
            vector_store(to + i * tokens + lane, value);
        }
    for (size_t i = whole; i < k_tiles * K_TILE; i++)
        to[i / K_TILE * K_TILE * tokens + i % K_TILE] =
            i >= count ? 0
            : weights  ? (norm.offset + weights[i]) * (row[i] * scale)
                       : row[i];
}

/* Each word's high half is the nearest bfloat16. */
INLINE word_vector round_high_halves(vector values) {
    word_vector bits = (word_vector)values, nan = (bits & INT32_MAX) > 0x7f800000U;
    return (bits + 0x7fff + (bits >> 16 & 1)) | nan;
}

/* Rounds inputs to bfloat16, and leaves both of a pair in the place of its first. */
INLINE void round_pairs(float *inputs, size_t count) {
    typedef uint64_t long_vector __attribute__((vector_size(LANES * 4)));
    for (float *at = inputs; at < inputs + count; at += LANES) {
        long_vector pairs = (long_vector)round_high_halves(vector_load(at));
        vector_store(at, (vector)((pairs >> 16 & 0xffff) | (pairs >> 32 & 0xffff0000)));
    }
}

#endif
