#include "backend/cpu/tuned/amx.h"

enum { TILE_BYTES = AMX_ROWS * CACHE_LINE, AHEAD_BYTES = 2 * TILE_BYTES };

void DOTTED(amx_configure)(const tile_shapes *shapes) {
    FENCE(shapes);
    _tile_loadconfig(shapes);
    FENCE(shapes);
}

void DOTTED(amx_round_input)(rounded_block *to, size_t stride, const float *row, size_t count,
                             rms_norm norm, float scale) {
    for (size_t at = 0; at < count; at += BLOCK, to += stride) {
        float block[BLOCK];
        interleave_row(block, 1, BLOCK / K_TILE, row + at, size_min(BLOCK, count - at),
                       norm_from(norm, at), scale);
        for (size_t i = 0; i < BLOCK; i += LANES) {
            word_vector rounded = round_high_halves(vector_load(block + i)) >> 16;
            short_vector halves = __builtin_convertvector(rounded, short_vector);
            memcpy(to->values + i, &halves, sizeof halves);
        }
    }
}

/* Tile registers 0 to 3 accumulate the four panels, 4 is the input, and 5 to 7 are weights. The
 * intrinsics take only literal numbers. */
static void configure(size_t tokens) {
    tile_shapes shapes = {.palette = 1};
    for (size_t i = 0; i < AMX_REGISTERS; i++) {
        shapes.row_bytes[i] = CACHE_LINE;
        shapes.rows[i] = (uint8_t)(i <= 4 ? tokens : AMX_ROWS);
    }
    DOTTED(amx_configure)(&shapes);
}

/* One pass along K over an output tile's weights, for up to 16 tokens. */
typedef struct pass {
    const char *out_tile, *next;
    size_t panel_bytes, blocks;
    size_t index, count; /* among the passes over these weights */
} pass;

/* A single pass prefetches just ahead of itself. Several divide the next output tile's cache lines
 * among them, so that memory is busy while they read this one from the cache. */
INLINE const char *to_prefetch(const pass *self, size_t block) {
    if (self->count > 1)
        return self->next + (self->index * self->blocks + block) * TILE_BYTES / self->count;
    size_t offset = block * TILE_BYTES + AHEAD_BYTES;
    return offset < self->panel_bytes ? self->out_tile + offset
                                      : self->next + (offset - self->panel_bytes);
}

#define ADD_PANEL(panel, held)                                                                     \
    do {                                                                                           \
        prefetch_bytes(later + (panel)*self.panel_bytes, lines * CACHE_LINE);                      \
        _tile_stream_loadd(held, at + (panel)*self.panel_bytes, CACHE_LINE);                       \
        _tile_dpbf16ps(panel, 4, held);                                                            \
    } while (0)

static void run_pass(pass self, const rounded_block *input, size_t stride,
                     float (*sums)[OUT_TILE]) {
    size_t lines = divide_up(AMX_ROWS, self.count);
    for (size_t block = 0; block < self.blocks; block++) {
        const char *at = self.out_tile + block * TILE_BYTES, *later = to_prefetch(&self, block);
        _tile_loadd(4, input + block * stride, CACHE_LINE);
        ADD_PANEL(0, 5);
        ADD_PANEL(1, 6);
        ADD_PANEL(2, 7);
        ADD_PANEL(3, 6);
    }
    float(*panels)[PANEL] = (float(*)[PANEL])sums;
    _tile_stored(0, panels[0], sizeof *sums);
    _tile_stored(1, panels[1], sizeof *sums);
    _tile_stored(2, panels[2], sizeof *sums);
    _tile_stored(3, panels[3], sizeof *sums);
}

void DOTTED(amx_multiply)(const matrix *weights, const char *out_tile, const char *next,
                          const rounded_block *input, size_t tokens, float (*sums)[OUT_TILE]) {
    pass self = {.out_tile = out_tile,
                 .next = next,
                 .panel_bytes = panel_bytes(weights),
                 .blocks = divide_up(weights->columns, BLOCK),
                 .count = divide_up(tokens, AMX_ROWS)};
    for (size_t first = 0; first < tokens; first += AMX_ROWS, self.index++) {
        configure(size_min(AMX_ROWS, tokens - first));
        run_pass(self, input + first, tokens, sums + first);
    }
    _tile_release(); /* or every switch of threads would save 8 KiB of tiles */
    FENCE(sums);
}
