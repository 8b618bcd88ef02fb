/* Integer weights on AMX. One instruction makes the dot products of 16 tokens and a panel, over one
 * group of inputs. Each group has its own scales, which tile registers can't apply, so the products
 * go through L1 to the vector units. */
#include "backend/cpu/tuned/amx.h"
#include "backend/cpu/tuned/integer_block.h"

/* A panel's products, for each group of a block. */
typedef int_vector tile_products[2][AMX_ROWS];

/* For the two groups: registers 0 and 1, or 2 and 3, take the products; 4 and 5 are the inputs; 6
 * and 7 are the weights. */
static void configure(size_t group) {
    tile_shapes shapes = {.palette = 1};
    for (size_t i = 0; i < AMX_REGISTERS; i++) {
        shapes.row_bytes[i] = (uint16_t)(i == 4 || i == 5 ? group : CACHE_LINE);
        shapes.rows[i] = (uint8_t)(i >= 6 ? group / 4 : AMX_ROWS);
    }
    DOTTED(amx_configure)(&shapes);
}

/* The intrinsics take only literal numbers. */
#define MULTIPLY(to, inputs, weights, from)                                                        \
    do {                                                                                           \
        _tile_zero(to);                                                                            \
        _tile_loadd(weights, from, CACHE_LINE);                                                    \
        _tile_dpbssd(to, inputs, weights);                                                         \
    } while (0)

/* Even and odd panels have registers of their own, so one can start before the other is stored. */
INLINE void start_panel(bool halved, size_t panel, const held_block *held) {
    if (panel % 2 == 0)
        MULTIPLY(0, 4, 6, held->weights);
    else
        MULTIPLY(2, 4, 6, held->weights);
    if (halved && panel % 2 == 0)
        MULTIPLY(1, 5, 7, held->weights + STEPS / 2);
    else if (halved)
        MULTIPLY(3, 5, 7, held->weights + STEPS / 2);
}

INLINE void store_panel(bool halved, size_t panel, tile_products products) {
    FENCE(products);
    if (panel % 2 == 0)
        _tile_stored(0, products[0], CACHE_LINE);
    else
        _tile_stored(2, products[0], CACHE_LINE);
    if (halved && panel % 2 == 0)
        _tile_stored(1, products[1], CACHE_LINE);
    else if (halved)
        _tile_stored(3, products[1], CACHE_LINE);
    FENCE(products);
}

/* Multiplies AMX_ROWS tokens by one block, and adds to the sums of all but the first `skipped`. */
INLINE void add_rows(weight_format format, const held_block held[MAX_TILE_PANELS],
                     const input_block *input, size_t skipped, float (*sums)[OUT_TILE]) {
    bool halved = input_rule_for(format.codes).group < BLOCK;
    _tile_loadd(4, input->codes, sizeof *input);
    if (halved)
        _tile_loadd(5, input->codes + BLOCK / 2, sizeof *input);
    start_panel(halved, 0, &held[0]);
    UNROLL for (size_t panel = 0; panel < MAX_TILE_PANELS; panel++) {
        tile_products products;
        store_panel(halved, panel, products);
        if (panel + 1 < MAX_TILE_PANELS)
            start_panel(halved, panel + 1, &held[panel + 1]);
        held_block own = held[panel]; /* which the stores can't change */
        UNROLL_TWICE for (size_t t = skipped; t < AMX_ROWS; t++) {
            int_vector groups[2] = {products[0][t], products[halved][t]};
            pending block =
                weigh_block(format.codes, &own, groups, &input[t], &sums[t][panel * PANEL]);
            add_pending(&block, format);
        }
    }
}

/* Inlined with constant `codes` and `has_zeros`. */
INLINE void add_blocks(weight_codes codes, bool has_zeros, berth_dtype dtype, walk at,
                       size_t blocks, const input_block *input, size_t tokens,
                       float (*sums)[OUT_TILE]) {
    weight_format format = {codes, dtype, .has_zeros = has_zeros};
    for (size_t block = 0; block < blocks; block++, input += tokens) {
        held_block held[MAX_TILE_PANELS];
        enter_block(format, &at);
        UNROLL for (size_t v = 0; v < MAX_TILE_PANELS; v++) {
            prefetch_share(codes, at.codes + at.ahead, at.panel_bytes, v);
            hold_block(&held[v], format, &at, v);
            /* Signed weights need no compensation. */
            UNROLL for (size_t step = 0; step < STEPS; step++) {
                held[v].weights[step] -= (uint8_t)middle_code(codes);
            }
        }
        FENCE(held);
        /* The last rows overlap those before them, so that one configuration serves all. */
        for (size_t done = 0; done < tokens; done += AMX_ROWS) {
            size_t first = size_min(done, tokens - AMX_ROWS);
            add_rows(format, held, input + first, done - first, sums + first);
        }
        at.codes += block_bytes(codes);
    }
}

void DOTTED(amx_add_integers)(weight_format format, walk at, size_t blocks,
                              const input_block *input, size_t tokens, float (*sums)[OUT_TILE]) {
    configure(input_rule_for(format.codes).group);
    FOR_INTEGER_FORMAT(format, add_blocks, format.dtype, at, blocks, input, tokens, sums);
    _tile_release();
}
