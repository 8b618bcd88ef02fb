/* After Intel's instruction set reference, for palette 1. */
#include "tiles.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/floats.h"

enum { TILES = 8, MOST_ROWS = 16, ROW_BYTES = 64 };

typedef union tile_row {
    int8_t bytes[ROW_BYTES];
    uint16_t halves[ROW_BYTES / 2];
    int32_t words[ROW_BYTES / 4];
    float floats[ROW_BYTES / 4];
} tile_row;

typedef struct tile_register {
    size_t rows, row_bytes;
    tile_row data[MOST_ROWS];
} tile_register;

static tile_register tiles[TILES];

static void fault_unless(bool holds, const char *what) {
    if (holds)
        return;
    fprintf(stderr, "AMX: %s\n", what);
    abort();
}

static tile_register *configured(int tile) {
    fault_unless(tile >= 0 && tile < TILES && tiles[tile].rows > 0, "a tile is not configured");
    return &tiles[tile];
}

void emulate_tile_release(void) {
    memset(tiles, 0, sizeof tiles);
}

void emulate_tile_config(const void *config) {
    const uint8_t *bytes = config;
    fault_unless(bytes[0] == 1, "not palette 1");
    for (size_t i = 1; i < 64; i++)
        fault_unless(bytes[i] == 0 || (i >= 16 && i < 32) || (i >= 48 && i < 56),
                     "a reserved byte is not zero");
    for (size_t i = 0; i < TILES; i++) {
        tiles[i] = (tile_register){.rows = bytes[48 + i],
                                   .row_bytes = bytes[16 + 2 * i] + 256U * bytes[17 + 2 * i]};
        fault_unless(tiles[i].rows <= MOST_ROWS && tiles[i].row_bytes <= ROW_BYTES &&
                         tiles[i].row_bytes % 4 == 0 && !tiles[i].rows == !tiles[i].row_bytes,
                     "a tile has a bad shape");
    }
}

void emulate_tile_zero(int tile) {
    memset(configured(tile)->data, 0, sizeof tiles->data);
}

void emulate_tile_load(int tile, const void *from, size_t stride) {
    emulate_tile_zero(tile);
    for (size_t row = 0; row < tiles[tile].rows; row++)
        memcpy(&tiles[tile].data[row], (const char *)from + row * stride, tiles[tile].row_bytes);
}

void emulate_tile_store(int tile, void *to, size_t stride) {
    for (size_t row = 0; row < configured(tile)->rows; row++)
        memcpy((char *)to + row * stride, &tiles[tile].data[row], tiles[tile].row_bytes);
}

/* Each word of a row of `a` meets one row of `b`, whose words are the outputs. */
static void multiply(bool are_bytes, tile_register *sums, const tile_register *a,
                     const tile_register *b) {
    fault_unless(sums != a && sums != b && a != b, "an operand is used twice");
    fault_unless(sums->rows == a->rows && sums->row_bytes == b->row_bytes &&
                     a->row_bytes / 4 == b->rows,
                 "the operands' shapes don't fit");
    for (size_t m = 0; m < sums->rows; m++)
        for (size_t k = 0; k < b->rows; k++)
            for (size_t n = 0; n < sums->row_bytes / 4; n++) {
                const tile_row *left = &a->data[m], *right = &b->data[k];
                tile_row *to = &sums->data[m];
                for (size_t i = 0; are_bytes && i < 4; i++)
                    to->words[n] += left->bytes[4 * k + i] * right->bytes[4 * n + i];
                for (size_t i = 0; !are_bytes && i < 2; i++)
                    to->floats[n] = fmaf(bfloat16_widen(left->halves[2 * k + i]),
                                         bfloat16_widen(right->halves[2 * n + i]), to->floats[n]);
            }
}

void emulate_tile_dot_bytes(int sums, int a, int b) {
    multiply(true, configured(sums), configured(a), configured(b));
}

void emulate_tile_dot_bfloat16(int sums, int a, int b) {
    multiply(false, configured(sums), configured(a), configured(b));
}
