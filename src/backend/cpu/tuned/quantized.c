#include "backend/cpu/tuned/amx.h"
#include "backend/cpu/tuned/integer_block.h"

enum { AHEAD_BYTES = 2048, FEWEST_WINOGRAD_TOKENS = 5 };

/* The integer dot product of each group of a block. */
INLINE void dot_block(weight_codes codes, const byte_vector weights[STEPS],
                      const input_block *input, int_vector sums[2]) {
    size_t steps = input_rule_for(codes).group / 4, groups = STEPS / steps;
    UNROLL for (size_t group = 0; group < groups; group++) {
        /* A narrow sum takes its start after two steps, which Zen 1 schedules better. */
        int_vector start = splat_word(&input->starts[group]);
        int_vector sum = SIGNED_DOTS || NARROW_SUMS ? (int_vector){0} : start;
        UNROLL for (size_t step = 0; step < steps; step++) {
            size_t index = group * steps + step;
            if (NARROW_SUMS && step == 2) {
                sum = (int_vector)((pair_vector)sum + (pair_vector)start);
                PIN(sum);
            }
            sum = dot_inputs(sum, weights[index], input->codes, index);
            PIN(sum);
        }
        sums[group] = sum;
    }
}

/* Winograd's inner product, which trades half the multiplications for additions, since processors
 * without VNNI have fewer ports that multiply. For two weights u and v, counted from the middle
 * code, and their inputs a and b,
 *
 * ua + vb = (u + 128 + b)(v + a) - (u + 128)v - (b + 128)a.
 *
 * The second term serves every token, and the third every output. Sums may wrap, since the total
 * fits. Both factors are bytes if no input passes 120, and two neighbouring products fit in 16 bits
 * if their inputs add up to no more than 112. */
INLINE pair_vector winograd_weights(byte_vector weights[STEPS]) {
    int_vector own = {0};
    UNROLL for (size_t step = 0; step < STEPS; step += 2) {
        weights[step] += 128 - 8;
        weights[step + 1] -= 8;
        own = (int_vector)dot_step(own, weights[step], weights[step + 1]);
    }
    return (pair_vector)own;
}

INLINE int_vector winograd_block(const byte_vector weights[STEPS], pair_vector own,
                                 const input_block *input) {
    int_vector sum = (int_vector)((pair_vector)splat_word(&input->starts[1]) - own);
    UNROLL for (size_t step = 0; step < STEPS; step += 2) {
        byte_vector a = (byte_vector)splat_word(input->codes + step * 4);
        byte_vector b = (byte_vector)splat_word(input->codes + step * 4 + 4);
        sum = (int_vector)dot_step(sum, weights[step] + b, weights[step + 1] + a);
        PIN(sum);
    }
    return sum;
}

/* Holds the weights of some vectors, from `first` on, while every token passes by. */
INLINE void add_held(weight_format format, bool winograd, const walk *at, size_t first,
                     const input_block *input, size_t tokens, float *sums, pending *late) {
    held_block held[HELD_VECTORS];
    pair_vector own[HELD_VECTORS];
    UNROLL for (size_t i = 0; i < HELD_VECTORS; i++) {
        hold_block(&held[i], format, at, first + i);
        if (winograd)
            own[i] = winograd_weights(held[i].weights);
    }
    const input_block *end = input + tokens;
    sums += first * LANES;
    UNROLL_TWICE do {
        int_vector groups[HELD_VECTORS][2];
        UNROLL for (size_t i = 0; i < HELD_VECTORS; i++) {
            if (winograd)
                groups[i][0] = winograd_block(held[i].weights, own[i], input);
            else
                dot_block(format.codes, held[i].weights, input, groups[i]);
        }
        UNROLL for (size_t i = 0; i < HELD_VECTORS; i++) {
            if (NARROW_SUMS) {
                PIN_AFTER(late->products, groups[i][0]);
                add_pending(late, format);
            }
            *late = weigh_block(format.codes, &held[i], groups[i], input, sums + i * LANES);
            if (!NARROW_SUMS)
                add_pending(late, format);
        }
        sums += OUT_TILE;
    }
    while (++input < end)
        ;
}

INLINE void add_integers(weight_format format, bool winograd, walk at, const input_block *input,
                         size_t tokens, float *sums, pending *late) {
    enum {
        PANELS = (HELD_VECTORS + PANEL_VECTORS - 1) / PANEL_VECTORS,
        VECTORS = PANELS * PANEL_VECTORS
    };
    const char *later = at.codes + at.ahead;
#pragma GCC unroll 1
    for (size_t panel = 0; panel < MAX_TILE_PANELS; panel += PANELS) {
        UNROLL for (size_t first = 0; first < VECTORS; first += HELD_VECTORS) {
            UNROLL for (size_t v = first; v < first + HELD_VECTORS; v++) {
                prefetch_share(format.codes, later, at.panel_bytes, panel * PANEL_VECTORS + v);
            }
            add_held(format, winograd, &at, first, input, tokens, sums + panel * PANEL, late);
        }
        at.header += PANELS * at.panel_bytes;
        at.codes += PANELS * at.panel_bytes;
    }
}

/* One token, as in decode. No weight is used twice, so it is the sums that stay in registers. */
INLINE void stream_panels(weight_format format, walk at, size_t blocks, const input_block *input,
                          float *to) {
    vector sums[OUT_TILE_VECTORS] = {0};
    for (const input_block *end = input + blocks; input < end; input++) {
        enter_block(format, &at);
        UNROLL for (size_t v = 0; v < OUT_TILE_VECTORS; v++) {
            held_block held;
            int_vector groups[2];
            prefetch_share(format.codes, at.codes + at.ahead, at.panel_bytes, v);
            hold_block(&held, format, &at, v);
            dot_block(format.codes, held.weights, input, groups);
            pending block = weigh_block(format.codes, &held, groups, input, NULL);
            sums[v] = plus_pending(sums[v], &block, format);
        }
        at.codes += block_bytes(format.codes);
    }
    UNROLL for (size_t v = 0; v < OUT_TILE_VECTORS; v++) vector_store(to + v * LANES, sums[v]);
}

/* Inlined with constant `codes` and `has_zeros`. */
INLINE void walk_out_tile(weight_codes codes, bool has_zeros, const matrix *weights,
                          const char *out_tile, const char *next, const input_block *input,
                          size_t tokens, float (*sums)[OUT_TILE]) {
    weight_format format = {codes, weights->format.dtype, .has_zeros = has_zeros};
    size_t blocks = divide_up(weights->columns, BLOCK);
    if (tokens == 1) {
        stream_panels(format, start_walk(weights, out_tile, next, STREAM_AHEAD_BYTES), blocks,
                      input, sums[0]);
        return;
    }
    memset(sums, 0, tokens * sizeof *sums);
    walk at = start_walk(weights, out_tile, next, AHEAD_BYTES);
    if (HAS_AMX && tokens >= AMX_ROWS) {
        DOTTED(amx_add_integers)(format, at, blocks, input, tokens, sums);
        return;
    }
    pending late = {.inputs = sums[0], .sum = sums[0]}; /* adds zero */
    for (size_t block = 0; block < blocks; block++) {
        enter_block(format, &at);
        if (NARROW_SUMS && codes == CODES_UINT4 && tokens >= FEWEST_WINOGRAD_TOKENS)
            add_integers(format, true, at, input + block * tokens, tokens, sums[0], &late);
        else
            add_integers(format, false, at, input + block * tokens, tokens, sums[0], &late);
        at.codes += block_bytes(codes);
    }
    if (NARROW_SUMS)
        add_pending(&late, format);
}

/* FP4's values were doubled, and NVFP4 has row scales. */
static void finish_fp4(const matrix *weights, const char *out_tile, size_t tokens,
                       float (*sums)[OUT_TILE]) {
    size_t bytes = row_scales_bytes(weights->format.codes);
    float factors[OUT_TILE], divisors[OUT_TILE];
    for (size_t panel = 0; bytes && panel < MAX_TILE_PANELS; panel++)
        memcpy(factors + panel * PANEL, out_tile + (panel + 1) * panel_bytes(weights) - bytes,
               bytes);
    for (size_t i = 0; bytes && i < OUT_TILE; i++) { /* as with_row_scale, but with no branch */
        divisors[i] = factors[i] < 0 ? -factors[i] : 1;
        factors[i] = factors[i] < 0 ? 1 : factors[i];
    }
    for (size_t token = 0; token < tokens; token++) {
        for (size_t i = 0; i < OUT_TILE; i++)
            sums[token][i] /= 2;
        for (size_t i = 0; bytes && i < OUT_TILE; i++)
            sums[token][i] = sums[token][i] * factors[i] / divisors[i];
    }
}

void DOTTED(multiply_integers)(const matrix *weights, const char *out_tile, const char *next,
                               const input_block *input, size_t tokens, float (*sums)[OUT_TILE]) {
    weight_format format = weights->format;
    FOR_INTEGER_FORMAT(format, walk_out_tile, weights, out_tile, next, input, tokens, sums);
    if (CODES_ARE_FP4(format.codes))
        finish_fp4(weights, out_tile, tokens, sums);
}
