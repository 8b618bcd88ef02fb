/* Queries times the transpose of a head's key rows, in SIMD; see absorb_part. One block of columns
 * at a time is widened to float32, and stays in L1 while the rows pass by. */
#include <stdalign.h>

#include "backend/cpu/codes.h"
#include "backend/cpu/quads.h"
#include "backend/cpu/tuned/tile.h"

enum { MOST_PANELS = MAX_HEAD_SIZE / PANEL + 1, AT_ONCE = LANES == 16 ? 8 : 4 };

typedef float float_quad __attribute__((vector_size(16)));

typedef struct absorb_workspace {
    alignas(64) float weights[MOST_PANELS][BLOCK][PANEL];
    float queries[MAX_ABSORB_ROWS][MOST_PANELS][PANEL];
} absorb_workspace;

/* These give the values of read_weights, to the bit. */
INLINE void widen_floats(berth_dtype dtype, float (*to)[PANEL], const char *from) {
    for (size_t input = 0; input < BLOCK; input += 2, from += dtype_size(dtype) * 2 * PANEL)
        UNROLL for (size_t at = 0; at < (size_t)2 * PANEL_VECTORS; at++) {
            vector_store(&to[input + at % 2][at / 2 * LANES], widen(dtype, from, at % 2, at / 2));
        }
}

static void widen_fp8(float (*to)[PANEL], weight_format format, block_place place) {
    for (size_t lane = 0; lane < PANEL; lane += LANES) {
        vector scales =
            vector_load_as(format.dtype, place.header + lane * dtype_size(format.dtype)) * 256;
        for (size_t input = 0; input < BLOCK; input++)
            vector_store(&to[input][lane],
                         vector_load_fp8(place.body + input * PANEL + lane) * scales);
    }
}

INLINE void widen_integers(weight_codes codes, float (*to)[PANEL], weight_format format,
                           block_place place) {
    for (size_t lane = 0; lane < PANEL; lane += LANES) {
        vector scales =
            vector_load_as(format.dtype, place.header + lane * dtype_size(format.dtype));
        int_vector zeros = (int_vector){0} + middle_code(codes);
        if (format.has_zeros)
            zeros += ints_load_shorts(place.header + scales_bytes(format) + lane * sizeof(int16_t));
        UNROLL for (size_t input = 0; input < BLOCK; input++) {
            word_vector words =
                (word_vector)vector_load(place.body + code_index(codes, lane, input / 4 * 4));
            words = codes == CODES_INT8 ? words >> input % 4 * 8 & 255
                                        : words >> (input % 4 * 8 + (input & 4)) & 15;
            vector_store(&to[input][lane],
                         __builtin_convertvector((int_vector)words - zeros, vector) * scales);
        }
    }
}

/* Published checkpoints keep this matrix in 8 bits or more, so FP4 takes the plain way. */
static void widen_plainly(float (*to)[PANEL], weight_format format, block_place place) {
    for (size_t lane = 0; lane < PANEL; lane++) {
        float values[BLOCK];
        read_weights(values, format, place, lane);
        for (size_t input = 0; input < BLOCK; input++)
            to[input][lane] = values[input];
    }
}

static void widen_block(float (*to)[PANEL], weight_format format, block_place place) {
    if (format.codes == CODES_FP8)
        widen_fp8(to, format, place);
    else if (format.codes == CODES_INT8)
        widen_integers(CODES_INT8, to, format, place);
    else if (format.codes == CODES_UINT4)
        widen_integers(CODES_UINT4, to, format, place);
    else if (format.codes)
        widen_plainly(to, format, place);
    else if (format.dtype == BERTH_BFLOAT16)
        widen_floats(BERTH_BFLOAT16, to, (const char *)place.body);
    else if (format.dtype == BERTH_FLOAT16)
        widen_floats(BERTH_FLOAT16, to, (const char *)place.body);
    else
        widen_floats(BERTH_FLOAT32, to, (const char *)place.body);
}

/* The first two levels of lanes_total. */
INLINE float_quad fold(const vector sums[PANEL_VECTORS]) {
    float_quad quads[4];
    if (PANEL_VECTORS == 2) {
        vector halves = sums[0] + sums[PANEL_VECTORS - 1];
        memcpy(quads, &halves, sizeof halves);
        return quads[0] + quads[1];
    }
    memcpy(quads, sums, sizeof quads);
    return (quads[0] + quads[2]) + (quads[1] + quads[3]);
}

/* Its last two, for four sums at once. */
INLINE float_quad totals(float_quad a, float_quad b, float_quad c, float_quad d) {
    float_quad first = PICK(a, b, 0, 1, 4, 5) + PICK(a, b, 2, 3, 6, 7);
    float_quad second = PICK(c, d, 0, 1, 4, 5) + PICK(c, d, 2, 3, 6, 7);
    return PICK(first, second, 0, 2, 4, 6) + PICK(first, second, 1, 3, 5, 7);
}

static void multiply_block(float *output, const absorb_workspace *room, size_t row, size_t panels) {
    for (size_t first = 0; first < BLOCK; first += AT_ONCE) {
        vector sums[AT_ONCE][PANEL_VECTORS] = {0};
        for (size_t panel = 0; panel < panels; panel++)
            UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) {
                vector query = vector_load(&room->queries[row][panel][v * LANES]);
                UNROLL for (size_t i = 0; i < AT_ONCE; i++) {
                    sums[i][v] =
                        vector_fma(vector_load(&room->weights[panel][first + i][v * LANES]), query,
                                   sums[i][v]);
                }
            }
        UNROLL for (size_t i = 0; i < AT_ONCE; i += 4) {
            float_quad four =
                totals(fold(sums[i]), fold(sums[i + 1]), fold(sums[i + 2]), fold(sums[i + 3]));
            memcpy(output + first + i, &four, sizeof four);
        }
    }
}

void TUNED(absorb)(const absorb_part *part, void *workspace) {
    absorb_workspace *room = workspace;
    const per_head_op *job = part->job;
    const matrix *weights = &job->weights;
    size_t first = part->head * job->head_rows + job->first_row, before = first % PANEL;
    size_t panels = divide_up(before + job->rows, PANEL), bytes = panel_bytes(weights);
    size_t block_size = bytes / divide_up(weights->columns, BLOCK);
    for (size_t row = 0; row < part->rows; row++) {
        memset(room->queries[row], 0, panels * sizeof *room->queries[row]);
        memcpy((float *)room->queries[row] + before,
               row_of(job->input, NULL, part->first_row + row) + part->head * job->input_stride,
               job->rows * sizeof(float));
    }
    for (size_t column = 0; column < weights->columns; column += BLOCK) {
        block_place place = find_block(weights, first, column / BLOCK);
        for (size_t panel = 0; panel < panels; panel++) {
            block_place own = {.body = place.body + panel * bytes};
            if (weights->format.codes) {
                own.header = place.header + panel * bytes;
                own.row_scales = place.row_scales + panel * bytes;
            }
            for (size_t at = 0; at < block_size; at += 64)
                __builtin_prefetch(own.body + block_size + at, 0, 2);
            widen_block(room->weights[panel], weights->format, own);
        }
        for (size_t row = 0; row < part->rows; row++) {
            float sums[BLOCK];
            multiply_block(sums, room, row, panels);
            memcpy(row_of(job->output, NULL, part->first_row + row) +
                       part->head * job->output_stride + column,
                   sums, size_min(BLOCK, weights->columns - column) * sizeof *sums);
        }
    }
}
