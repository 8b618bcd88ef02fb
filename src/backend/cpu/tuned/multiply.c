/* The SIMD matmul: packs a part's inputs with RMSNorm fused in, multiplies them by one output tile
 * at a time on the kernel that suits the weights' format, and applies the epilogue (bias, residual
 * add or activation). */
#include <stdalign.h>

#include "backend/cpu/tuned/amx.h"
#include "backend/cpu/tuned/quantized.h"
#include "base/arithmetic.h"

/* With one register tile, as in decode, the weights are read once, and memory bandwidth is the
 * limit. */
enum { FLOATS_AHEAD_BYTES = 1024 };

typedef struct matmul_workspace {
    float sums[2][MAX_MATMUL_TOKENS][OUT_TILE];
    float token_scales[MAX_MATMUL_TOKENS]; /* against integer weights */
    int laid_out_for;                      /* the `input_kind` that `input` holds, or -1 */
    alignas(64) float input[];
} matmul_workspace;

static bool rounds_inputs(weight_format format) {
    return (ROUNDED_INPUTS || HAS_AMX) && is_bfloat16(format);
}

static int input_kind(weight_format format) {
    return 2 * (int)format.codes + rounds_inputs(format);
}

static void lay_out_tokens(const matmul_part *part, weight_format format, matmul_workspace *room) {
    weight_codes codes = format.codes;
    float *to = room->input;
    const matmul *job = part->job;
    size_t columns = job->weights.columns, k_tiles = round_up(columns, BLOCK) / K_TILE;
    bool whole = codes_are_integers(codes) || (HAS_AMX && is_bfloat16(format));
    tiling cut = whole ? (tiling){.tiles = 1, .tokens = part->tokens} : tile_tokens(part->tokens);
    for (size_t index = 0; index < cut.tiles; index++) {
        size_t first = tile_start(cut, index), tokens = tile_start(cut, index + 1) - first;
        for (size_t t = 0; t < tokens; t++) {
            const float *row = row_of(job->input, job->input_rows, part->first_token + first + t);
            float scale = job->norm.weight ? inverse_rms(row, columns, job->norm.epsilon) : 1;
            if (codes_are_integers(codes))
                room->token_scales[t] = DOTTED(quantize_input)((input_block *)to + t, tokens, codes,
                                                               row, columns, job->norm, scale);
            else if (HAS_AMX && is_bfloat16(format))
                DOTTED(amx_round_input)
            ((rounded_block *)to + t, tokens, row, columns, job->norm, scale);
            else interleave_row(to + (first * k_tiles + t) * K_TILE, tokens, k_tiles, row, columns,
                                job->norm, scale);
        }
        if (ROUNDED_INPUTS && is_bfloat16(format))
            round_pairs(to + first * k_tiles * K_TILE, tokens * k_tiles * K_TILE);
    }
}

static const char *out_tile_address(const matrix *weights, size_t out_tile) {
    return (const char *)weights->data + out_tile * MAX_TILE_PANELS * panel_bytes(weights);
}

static void multiply_floats(const matrix *weights, const char *out_tile, const char *next,
                            const float *input, size_t tokens, float (*sums)[OUT_TILE]) {
    size_t bytes = panel_bytes(weights), k_tiles = round_up(weights->columns, BLOCK) / K_TILE;
    tiling cut = tile_tokens(tokens);
    tile work = {.dtype = weights->format.dtype,
                 .panel_count = cut.panel_count,
                 .k_tiles = k_tiles,
                 .token_stride = OUT_TILE,
                 .panel_stride = PANEL,
                 .ahead_step = (ptrdiff_t)divide_up(64, cut.tiles),
                 .turn = SIZE_MAX};
    for (size_t panel = 0; panel < MAX_TILE_PANELS; panel += cut.panel_count) {
        const char *at = out_tile + panel * bytes;
        for (size_t p = 0; p < cut.panel_count; p++)
            work.panels[p] = at + p * bytes;
        bool last = panel + cut.panel_count == MAX_TILE_PANELS;
        ptrdiff_t following = last ? next - at : (ptrdiff_t)(cut.panel_count * bytes);
        for (size_t index = 0; index < cut.tiles; index++) {
            size_t first = tile_start(cut, index);
            work.tokens = tile_start(cut, index + 1) - first;
            work.input = input + first * k_tiles * K_TILE;
            work.sums = &sums[first][panel * PANEL];
            if (cut.tiles == 1) {
                work.ahead = FLOATS_AHEAD_BYTES;
                work.turn =
                    k_tiles - size_min(k_tiles, FLOATS_AHEAD_BYTES / k_tile_bytes(work.dtype));
                work.ahead_after_turn = following;
            } else { /* each tile prefetches its part of the following panels */
                work.ahead = following + (ptrdiff_t)(index * bytes / cut.tiles);
            }
            if (ROUNDED_INPUTS && is_bfloat16(weights->format))
                run_rounded_tile(&work);
            else
                TUNED(run_tile)(&work);
        }
    }
}

/* `next` is the output tile that will be read after this one, to prefetch. */
static void multiply_out_tile(const matmul_part *part, const matrix *weights, size_t out_tile,
                              const char *next, matmul_workspace *room, float (*sums)[OUT_TILE]) {
    weight_codes codes = weights->format.codes;
    if (room->laid_out_for != input_kind(weights->format))
        lay_out_tokens(part, weights->format, room);
    room->laid_out_for = input_kind(weights->format);
    const char *at = out_tile_address(weights, out_tile);
    const input_block *quantized = (const input_block *)room->input;
    if (HAS_AMX && is_bfloat16(weights->format))
        DOTTED(amx_multiply)
    (weights, at, next, (const rounded_block *)room->input, part->tokens, sums);
    else if (!codes) multiply_floats(weights, at, next, room->input, part->tokens, sums);
    else if (codes == CODES_FP8)
        TUNED(multiply_fp8)(weights, at, next, room->input, part->tokens, sums);
    else DOTTED(multiply_integers)(weights, at, next, quantized, part->tokens, sums);
    for (size_t token = 0; codes_are_integers(codes) && token < part->tokens; token++) {
        float scale = room->token_scales[token];
        for (size_t i = 0; i < OUT_TILE; i++)
            sums[token][i] *= scale;
    }
    for (size_t token = 0; weights->bias && token < part->tokens; token++)
        for (size_t i = 0; i < OUT_TILE; i++)
            sums[token][i] += weights->bias[out_tile * OUT_TILE + i];
}

static void apply_epilogue(const matmul *job, float *restrict output, const float *restrict sums,
                           const float *restrict up) {
    float scale = job->scale;
    clamped_swiglu clamp = job->clamp;
    if (job->epilogue == EPILOGUE_SWIGLU)
        for (size_t i = 0; i < OUT_TILE; i++)
            output[i] = silu(sums[i]) * up[i];
    else if (job->epilogue == EPILOGUE_RELU2)
        for (size_t i = 0; i < OUT_TILE; i++)
            output[i] = squared_relu(sums[i]);
    else if (job->epilogue == EPILOGUE_CLAMPED)
#pragma GCC unroll 1
        for (size_t i = 0; i < OUT_TILE / 2; i++)
            output[i] = clamped_activation(clamp, sums[2 * i], sums[2 * i + 1]);
    else if (job->epilogue == EPILOGUE_ADD)
        for (size_t i = 0; i < OUT_TILE; i++)
            output[i] += sums[i] * scale;
    else
        for (size_t i = 0; i < OUT_TILE; i++)
            output[i] = sums[i] * scale;
}

static void multiply(const matmul_part *part, void *workspace) {
    const matmul *job = part->job;
    matmul_workspace *room = workspace;
    size_t outputs = job->epilogue == EPILOGUE_CLAMPED ? OUT_TILE / 2 : OUT_TILE;
    if (!part->same_tokens)
        room->laid_out_for = -1;
    for (size_t out_tile = part->first_out_tile; out_tile < part->first_out_tile + part->out_tiles;
         out_tile++) {
        const char *next = out_tile_address(&job->weights, out_tile + 1);
        bool gated = job->epilogue == EPILOGUE_SWIGLU;
        multiply_out_tile(part, &job->weights, out_tile,
                          gated ? out_tile_address(&job->up, out_tile) : next, room, room->sums[0]);
        if (gated)
            multiply_out_tile(part, &job->up, out_tile, next, room, room->sums[1]);
        for (size_t t = 0; t < part->tokens; t++)
            apply_epilogue(job,
                           row_of(job->output, job->output_rows, part->first_token + t) +
                               out_tile * outputs,
                           room->sums[0][t], room->sums[1][t]);
    }
}

const kernel_set DOTTED(kernels) = {
    SET_NAME,        multiply,     TUNED(attend), TUNED(absorb), TUNED(score),
    TUNED(convolve), TUNED(recur), TUNED(pack),   HAS_AMX,       ROUNDED_INPUTS || HAS_AMX};
