/* Walks along K through panels of quantized weights, a block at a time, and prefetches. */
#ifndef BERTH_BACKEND_CPU_TUNED_WALK_H
#define BERTH_BACKEND_CPU_TUNED_WALK_H

#include "backend/cpu/tuned/tile.h"

/* How far ahead each of four panels is prefetched when every weight is used once. Zen 3, which has
 * only AVX2, reads up to a third faster with the short distance. */
enum { STREAM_AHEAD_BYTES = LANES == 8 ? 512 : 2048 };

/* The position along K in some neighbouring panels. */
typedef struct walk {
    const char *header, *codes; /* of the first panel */
    size_t panel_bytes;
    size_t group_blocks, left;  /* in every quantization group, and in this one */
    ptrdiff_t ahead;            /* from a byte that is read to the one to prefetch, */
    const char *turn;           /* until `codes` gets here, */
    ptrdiff_t ahead_after_turn; /* and prefetching goes on in the next panels */
} walk;

INLINE walk start_walk(const matrix *weights, const char *first, const char *next, size_t ahead) {
    size_t bytes = panel_bytes(weights);
    return (walk){.codes = first,
                  .panel_bytes = bytes,
                  .group_blocks = group_blocks(weights),
                  .ahead = (ptrdiff_t)ahead,
                  .turn = first + (bytes - size_min(bytes, ahead)),
                  .ahead_after_turn = next - first + (ptrdiff_t)ahead - (ptrdiff_t)bytes};
}

/* Steps over a group's header, if one comes before the next block. */
INLINE void enter_block(weight_format format, walk *at) {
    if (at->left == 0) {
        at->header = at->codes;
        at->codes += header_bytes(format);
        at->left = at->group_blocks;
    }
    at->left--;
    if (at->codes >= at->turn)
        at->ahead = at->ahead_after_turn;
}

/* The offset of vector `v`, in a part of a panel that has `size` bytes for each output. */
INLINE size_t vector_offset(const walk *at, size_t v, size_t size) {
    return v / PANEL_VECTORS * at->panel_bytes + v % PANEL_VECTORS * LANES * size;
}

/* `half` is that of the block, for NVFP4. */
INLINE vector load_scales(weight_format format, const walk *at, size_t v, size_t half) {
    if (format.codes == CODES_MXFP4)
        return vector_load_e8m0(at->header + vector_offset(at, v, 1));
    if (format.codes == CODES_NVFP4)
        return vector_load_fp8(at->header + vector_offset(at, v, 1) + half * PANEL) * 256;
    return vector_load_as(format.dtype,
                          at->header + vector_offset(at, v, dtype_size(format.dtype)));
}

/* Prefetches the share of vector `v` of an output tile, in the block that starts at `later` in its
 * first panel. Memory is fastest when the panels take turns, a line at a time, and each only goes
 * forward. The steps are a little longer than a line, to cover the usual header too. */
INLINE void prefetch_share(weight_codes codes, const char *later, size_t panel_bytes, size_t v) {
    size_t lines = block_bytes(codes) / CACHE_LINE, step = CACHE_LINE + 2 * PANEL / lines;
    size_t each = lines * MAX_TILE_PANELS / OUT_TILE_VECTORS;
    UNROLL for (size_t own = 0; own < each; own++) {
        size_t i = v * each + own;
        __builtin_prefetch(later + i % MAX_TILE_PANELS * panel_bytes + i / MAX_TILE_PANELS * step,
                           0, 2);
    }
}

#endif
