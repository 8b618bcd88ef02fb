#include "backend/cpu/tuned/quantized.h"

#include "backend/cpu/tuned/walk.h"

enum {
    OUT_TILE_VECTORS = OUT_TILE / LANES,
    STEPS = BLOCK / 4,
    AHEAD_BYTES = 2048,
    FEWEST_WINOGRAD_TOKENS = 3
};

INLINE vector load_zeros(const char *at) {
    return __builtin_convertvector(ints_load_shorts(at), vector);
}

/* Twice each of E2M1's values, plus the middle code. */
#define DOUBLED_E2M1(at) 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0

INLINE void unpack(weight_codes codes, const char *at, byte_vector weights[STEPS]) {
    const byte_vector doubled = {EACH_QUAD(DOUBLED_E2M1)};
    UNROLL for (size_t step = 0; step < STEPS; step++) {
        word_vector line = (word_vector)vector_load(at + code_index(codes, 0, step * 4));
        if (CODES_ARE_NIBBLES(codes))
            line = line >> step % 2 * 4 & 0x0f0f0f0f;
        if (CODES_ARE_FP4(codes))
            line = (word_vector)look_up_bytes(doubled, line);
        weights[step] = (byte_vector)line - (uint8_t)(SIGNED_DOTS ? middle_code(codes) : 0);
    }
}

/* Adds up the groups' dot products, each times its scale's multiple: exact until it is rounded
 * once. */
#ifdef add_pairs
typedef int_vector block_sum;

INLINE block_sum weigh_groups(const int_vector sums[], size_t groups, const float *multiples) {
    word_vector total = (word_vector)add_pairs(sums[0], splat_word(&multiples[0]));
    if (groups == 2)
        total += (word_vector)add_pairs(sums[1], splat_word(&multiples[1]));
    return (block_sum)total;
}
#else
typedef vector block_sum;

INLINE block_sum weigh_groups(const int_vector sums[], size_t groups, const float *multiples) {
    block_sum total = __builtin_convertvector(sums[0], vector) * multiples[0];
    if (groups == 2)
        total =
            vector_fma(__builtin_convertvector(sums[1], vector), vector_splat(multiples[1]), total);
    return total;
}
#endif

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

/* Software pipelining: with NARROW_SUMS a block's sum is added only after the next one has been
 * started. Its latency is long, and instructions that wait for it would keep others from being
 * issued. */
typedef struct pending {
    block_sum products;
    vector scale, zero;
    const float *inputs; /* their total */
    float *sum;
    block_sum later_products; /* NVFP4's second half, */
    vector later_scale;       /* which has a scale of its own */
} pending;

INLINE vector plus_pending(vector sum, const pending *late, weight_format format) {
    vector block = __builtin_convertvector(late->products, vector);
    if (format.has_zeros)
        block = vector_fma(late->zero, vector_splat(*late->inputs), block);
    sum = vector_fma(block, late->scale, sum);
    if (format.codes == CODES_NVFP4)
        sum = vector_fma(__builtin_convertvector(late->later_products, vector), late->later_scale,
                         sum);
    return sum;
}

INLINE void add_pending(const pending *late, weight_format format) {
    vector_store(late->sum, plus_pending(vector_load(late->sum), late, format));
}

/* One block of one vector of outputs, unpacked. */
typedef struct held_block {
    byte_vector weights[STEPS];
    vector scale, later_scale, zero;
} held_block;

INLINE void hold_block(held_block *held, weight_format format, const walk *at, size_t v) {
    prefetch_block(format.codes, at, v);
    unpack(format.codes, at->codes + vector_offset(at, v, 4), held->weights);
    held->scale = load_scales(format, at, v, 0);
    held->later_scale = format.codes == CODES_NVFP4 ? load_scales(format, at, v, 1) : (vector){0};
    held->zero = format.has_zeros
                     ? -load_zeros(at->header + scales_bytes(format) + vector_offset(at, v, 2))
                     : (vector){0};
}

INLINE pending weigh_block(weight_codes codes, const held_block *held, const int_vector groups[2],
                           const input_block *input, float *sum) {
    bool in_halves = codes == CODES_NVFP4;
    size_t together = in_halves ? 1 : BLOCK / input_rule_for(codes).group;
    return (pending){weigh_groups(groups, together, input->multiples),
                     held->scale,
                     held->zero,
                     &input->total,
                     sum,
                     in_halves ? weigh_groups(groups + 1, 1, input->multiples + 1) : (block_sum){0},
                     held->later_scale};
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
    do {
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
    } while (++input < end);
}

INLINE void add_integers(weight_format format, bool winograd, walk at, const input_block *input,
                         size_t tokens, float *sums, pending *late) {
    enum {
        PANELS = (HELD_VECTORS + PANEL_VECTORS - 1) / PANEL_VECTORS,
        VECTORS = PANELS * PANEL_VECTORS
    };
#pragma GCC unroll 1
    for (size_t panel = 0; panel < MAX_TILE_PANELS; panel += PANELS) {
        UNROLL for (size_t first = 0; first < VECTORS; first += HELD_VECTORS) {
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
    if (format.codes == CODES_INT8 && format.has_zeros)
        walk_out_tile(CODES_INT8, true, weights, out_tile, next, input, tokens, sums);
    else if (format.codes == CODES_INT8)
        walk_out_tile(CODES_INT8, false, weights, out_tile, next, input, tokens, sums);
    else if (format.codes == CODES_MXFP4)
        walk_out_tile(CODES_MXFP4, false, weights, out_tile, next, input, tokens, sums);
    else if (format.codes == CODES_NVFP4)
        walk_out_tile(CODES_NVFP4, false, weights, out_tile, next, input, tokens, sums);
    else if (format.has_zeros)
        walk_out_tile(CODES_UINT4, true, weights, out_tile, next, input, tokens, sums);
    else
        walk_out_tile(CODES_UINT4, false, weights, out_tile, next, input, tokens, sums);
    if (CODES_ARE_FP4(format.codes))
        finish_fp4(weights, out_tile, tokens, sums);
}
