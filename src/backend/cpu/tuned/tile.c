#include "backend/cpu/tuned/tile.h"

/* As `accumulate`, for two inputs at once, by AVX512-BF16's vdpbf16ps. */
INLINE void accumulate_pair(size_t vectors, size_t tokens, vector sums[ACCUMULATORS],
                            const char *const panels[], size_t offset, const float *input) {
    vector held[MAX_TILE_PANELS * PANEL_VECTORS];
    UNROLL for (size_t v = 0; v < vectors; v++) {
        held[v] = vector_load(panels[v / PANEL_VECTORS] + offset + v % PANEL_VECTORS * LANES * 4);
    }
    UNROLL for (size_t t = 0; t < tokens; t++) {
        int_vector pair = splat_word(input + t * K_TILE);
        UNROLL for (size_t v = 0; v < vectors; v++) {
            sums[t * vectors + v] = pair_step(sums[t * vectors + v], held[v], pair);
        }
    }
}

/* Where sum `i` of a tile of that many vectors is kept. */
INLINE float *sum_address(const tile *work, size_t vectors, size_t i) {
    size_t v = i % vectors;
    return work->sums + i / vectors * work->token_stride + v / PANEL_VECTORS * work->panel_stride +
           v % PANEL_VECTORS * LANES;
}

/* Inlined with constant arguments, once for each shape that fits in the registers. */
INLINE void run_shape(berth_dtype dtype, size_t panel_count, size_t tokens, const tile *work) {
    size_t vectors = panel_count * PANEL_VECTORS;
    if (tokens > TILE_TOKENS || vectors * tokens > ACCUMULATORS)
        __builtin_unreachable();
    size_t pair_bytes = k_tile_bytes(dtype) / (K_TILE / 2);
    vector sums[ACCUMULATORS];
    const char *panels[MAX_TILE_PANELS];
    UNROLL for (size_t i = 0; i < vectors * tokens; i++) sums[i] = vector_splat(0);
    UNROLL for (size_t p = 0; p < panel_count; p++) panels[p] = work->panels[p];
    ptrdiff_t ahead = work->ahead, ahead_step = work->ahead_step;

    for (size_t k_tile = 0; k_tile < work->k_tiles; k_tile++) {
        size_t offset =
            work->k_tile_offsets ? work->k_tile_offsets[k_tile] : k_tile * k_tile_bytes(dtype);
        const float *input = work->input + k_tile * tokens * K_TILE;
        if (k_tile == work->turn)
            ahead = work->ahead_after_turn;
#pragma GCC unroll 1
        for (const float *end = input + K_TILE; input < end; input += 2, offset += pair_bytes) {
            UNROLL for (size_t line = 0; line < pair_bytes / 64; line++, ahead += ahead_step) {
                UNROLL for (size_t p = 0; p < panel_count; p++) {
                    __builtin_prefetch(panels[p] + ahead, 0, 2);
                }
            }
            if (ROUNDED_INPUTS) {
                accumulate_pair(vectors, tokens, sums, panels, offset, input);
                continue;
            }
            accumulate(dtype, vectors, tokens, sums, panels, offset, 0, input);
            /* Loading a pair again is free; keeping it in a register would spill a sum. */
            __asm__("" : "+r"(offset));
            accumulate(dtype, vectors, tokens, sums, panels, offset, 1, input + 1);
        }
    }

    tile own = *work; /* which the stores can't change */
    if (dtype == BERTH_FLOAT16 && own.scales) {
        UNROLL for (size_t i = 0; i < vectors * tokens; i++) {
            add_scaled(sum_address(&own, vectors, i), sums[i],
                       vector_load(own.scales + i % vectors * LANES));
        }
        return;
    }
    UNROLL for (size_t i = 0; i < vectors * tokens; i++) {
        vector_store(sum_address(&own, vectors, i), sums[i]);
    }
}

INLINE void run_tokens(berth_dtype dtype, size_t tokens, const tile *work) {
    bool always_paired = 2 * PANEL_VECTORS * TILE_TOKENS <= ACCUMULATORS;
    if (work->panel_count == 4)
        run_shape(dtype, 4, tokens, work);
    else if (work->panel_count == 2 || always_paired)
        run_shape(dtype, 2, tokens, work);
    else
        run_shape(dtype, 1, tokens, work);
}

#define SHAPE(tokens)                                                                              \
    static void run_##tokens(const tile *work) {                                                   \
        if (ROUNDED_INPUTS || work->dtype == BERTH_BFLOAT16)                                       \
            run_tokens(BERTH_BFLOAT16, tokens, work);                                              \
        else if (work->dtype == BERTH_FLOAT16)                                                     \
            run_tokens(BERTH_FLOAT16, tokens, work);                                               \
        else                                                                                       \
            run_tokens(BERTH_FLOAT32, tokens, work);                                               \
    }
#define ENTRY(tokens) run_##tokens,
#define EACH_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12)

EACH_COUNT(SHAPE)

#ifdef __AVX512BF16__
void run_rounded_tile(const tile *work) {
#else
void TUNED(run_tile)(const tile *work) {
#endif
    static void (*const shapes[])(const tile *) = {EACH_COUNT(ENTRY)};
    shapes[work->tokens - 1](work);
}
