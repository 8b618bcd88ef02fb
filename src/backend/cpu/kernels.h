/* A kernel set: matmul, paged attention, recurrent layers and weight packing for one instruction
 * set. Every set gives the same bits: reference.c says what those are, and tuned/ is built once for
 * each instruction set. The exceptions are avx512-bf16 and amx-bf16, which round what they multiply
 * by bfloat16 weights to bfloat16. */
#ifndef BERTH_BACKEND_CPU_KERNELS_H
#define BERTH_BACKEND_CPU_KERNELS_H

#include "backend/cpu/panel.h"
#include "backend/cpu/softmax.h"

enum { MAX_MATMUL_TOKENS = 192, MAX_ATTENTION_QUERIES = 48, MAX_BLOCK_QUERIES = 32 };
enum { BLOCK_PAGES = ATTENTION_BLOCK / PAGE_TOKENS };

/* Some tokens times one matrix, or times a gate and an up matrix. */
typedef struct matmul {
    matrix weights;
    matrix up; /* for EPILOGUE_SWIGLU */
    rms_norm norm;
    linear_epilogue epilogue;
    float scale;
    size_t tokens;
    activations input, output;
    const uint32_t *input_rows, *output_rows; /* each token's row; NULL if they are consecutive */
    clamped_swiglu clamp;                     /* for EPILOGUE_CLAMPED */
} matmul;

/* Keeps NaN. */
static inline float clamped_activation(clamped_swiglu clamp, float gate, float up) {
    uint32_t most = float_bits(clamp.limit), sign = float_bits(up) & 0x80000000;
    float g = float_from_bits(choose_bits(gate > clamp.limit, most, float_bits(gate)));
    float u = float_from_bits(choose_bits(fabsf(up) > clamp.limit, most | sign, float_bits(up)));
    return (u + 1) * (g * sigmoid(clamp.alpha * g));
}

static inline float *row_of(activations rows, const uint32_t *indices, size_t token) {
    return rows.data + (indices ? indices[token] : token) * rows.stride;
}

static inline const float *interleaved_at(interleaved values, size_t row, size_t index) {
    return row_of(values.rows, NULL, row) + index / values.run * values.run_stride +
           index % values.run;
}

/* What a thread takes of a matmul: at most matmul_token_limit tokens, by some output tiles. */
typedef struct matmul_part {
    const matmul *job;
    size_t first_token, tokens;
    size_t first_out_tile, out_tiles;
    bool same_tokens; /* as the last part that this workspace saw */
} matmul_part;

/* For split-KV: one block's partial results for the queries of one row, for the caller to merge. */
typedef struct attention_block {
    size_t start; /* its first position; the row sees some of it */
    softmax weights[MAX_BLOCK_QUERIES];
    float sums[MAX_BLOCK_QUERIES][MAX_HEAD_SIZE];
} attention_block;

/* Some queries of one KV head. They are numbered by span, then by row, then by head within the
 * group that shares the KV head. With picks, they are all of one row, and with a window, of one
 * span. */
typedef struct attention_part {
    const attention_op *job;
    const span *spans;
    const uint32_t *pages; /* the batch's block tables */
    size_t kv_head;
    size_t first_query, queries;
    attention_block *only; /* NULL for all the blocks */
} attention_part;

typedef struct query_place {
    const span *rows;
    const uint32_t *pages, *picks; /* its own; `picks` may be NULL */
    size_t first, last; /* the positions that it sees; with picks, their places in the list */
    softmax start;      /* before any of them: a sink, or empty */
    const float *query;
    float *output;
} query_place;

static inline query_place place_query(const attention_part *part, size_t index) {
    const attention_op *job = part->job;
    size_t group = job->heads / job->cache.heads;
    size_t token = (part->first_query + index) / group;
    size_t head = part->kv_head * group + (part->first_query + index) % group;
    const span *rows = part->spans;
    for (; token >= rows->rows; rows++)
        token -= rows->rows;
    size_t row = rows->first_row + token, last = rows->first_position + token;
    query_place place = {
        .rows = rows,
        .pages = part->pages + rows->first_page,
        .picks = job->picks.data ? job->picks.data + row * job->picks.most : NULL,
        .first = job->window > 0 && last >= job->window ? last + 1 - job->window : 0,
        .last = job->picks.data ? size_min(last, job->picks.most - 1) : last,
        .start = job->sinks && !part->only ? (softmax){job->sinks[head], 1} : EMPTY_SOFTMAX,
        .query = row_of(job->queries, NULL, row) + head * job->cache.head_size,
        .output = row_of(job->output, NULL, row) + head * attention_value_size(job),
    };
    if (part->only) {
        place.first = size_max(place.first, part->only->start);
        place.last = size_min(place.last, part->only->start + ATTENTION_BLOCK - 1);
        place.output = part->only->sums[index];
    }
    return place;
}

/* The line of a latent cache at one of the places that a query sees. */
static inline const char *seen_line(const kv_layer *cache, const query_place *place, size_t at) {
    size_t position = place->picks ? place->picks[at] : at;
    return latent_line(cache, place->pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
}

/* Called once a query's blocks have been merged into its output. */
static inline void finish_query(const attention_part *part, size_t index, float *output,
                                softmax all) {
    if (part->only)
        part->only->weights[index] = all;
    else
        for (size_t i = 0; i < attention_value_size(part->job); i++)
            output[i] /= all.total;
}

enum { MAX_ABSORB_ROWS = 64 };

/* One head's queries, in some rows. Output c is the sum over the head's key rows r of
 * weight[r][c] * query[r]. A SIMD lane is a row of a panel, so the sum is kept as SUM_LANES partial
 * sums, with row r in sum r mod 16. Rows of those panels that are not the head's multiply zero. */
typedef struct absorb_part {
    const per_head_op *job;
    size_t head, first_row, rows;
} absorb_part;

/* The indexer's scores of some positions, from the start of a page, for one row. Up to the end of
 * the last page, `scores` may be written. */
typedef struct score_part {
    const pick_op *job;
    size_t row;
    const uint32_t *pages;
    size_t first, count;
    float *scores; /* of position `first` */
} score_part;

/* One sequence's rows in a step, in the order of their positions, and its state slots. */
typedef struct sequence_rows {
    const span *spans;
    size_t count;
    uint32_t source;
    const uint32_t *slot_mapping;
} sequence_rows;

static inline size_t sequence_row(const sequence_rows *self, size_t token) {
    const span *first = self->spans;
    return token < first->rows ? first->first_row + token
                               : first[1].first_row + token - first->rows;
}

/* NULL for NO_STATE. */
static inline float *state_in(state_layer state, uint32_t slot, size_t offset) {
    return slot == NO_STATE ? NULL : (float *)(state.data + slot * state.slot_bytes) + offset;
}

enum { CONV_BLOCK = 512 };

/* Up to CONV_BLOCK channels of one sequence, which lie side by side in `input`. */
typedef struct conv_part {
    const conv_op *job;
    sequence_rows rows;
    activations input;
    size_t first_channel, channels;
} conv_part;

/* One head of one sequence. Its state is [strip][key_size][STRIP], a strip being that many of the
 * value's dimensions. So a SIMD lane is one of them, and sums over the key in order. */
enum { STRIP = STATE_MULTIPLE };

typedef struct recurrence_part {
    const recurrence_op *job;
    sequence_rows rows;
    size_t head;
} recurrence_part;

static inline size_t strip_offset(const recurrence_part *part, size_t first_column) {
    const recurrent_shape *shape = &part->job->shape;
    return (part->head * round_up(shape->value_size, STRIP) + first_column) * shape->key_size;
}

/* What one token gives a head. */
typedef struct head_token {
    const float *query, *key, *value;
    const float *decay; /* one, or one for each of the key's channels */
    float rate;
    float *output;
    uint32_t slot; /* for the state after it */
} head_token;

static inline head_token head_token_at(const recurrence_part *part, size_t token) {
    const recurrence_op *job = part->job;
    const recurrent_shape *shape = &job->shape;
    size_t row = sequence_row(&part->rows, token), head = part->head;
    size_t key = head / (shape->heads / shape->key_heads) * shape->key_stride;
    return (head_token){.query = row_of(job->queries, NULL, row) + key,
                        .key = row_of(job->keys, NULL, row) + key,
                        .value = row_of(job->values, NULL, row) + head * shape->value_size,
                        .decay = row_of(job->decays, NULL, row) +
                                 head * (job->decay_per_channel ? shape->key_stride : 1),
                        .rate = row_of(job->rates, NULL, row)[head],
                        .output = row_of(job->output, NULL, row) + head * shape->value_size,
                        .slot = part->rows.slot_mapping[row]};
}

typedef struct kernel_set {
    const char *name;
    void (*multiply)(const matmul_part *part, void *workspace);
    void (*attend)(const attention_part *part, void *workspace);
    void (*absorb)(const absorb_part *part, void *workspace);
    void (*score)(const score_part *part, void *workspace);
    void (*convolve)(const conv_part *part, void *workspace);
    void (*recur)(const recurrence_part *part, void *workspace);
    bool (*pack)(void *address, const matrix *shape, size_t first_row, size_t rows,
                 const void *source, berth_dtype source_dtype);
    bool uses_amx;
    bool rounds_inputs; /* and so has bits of its own */
} kernel_set;

extern const kernel_set reference_kernels, avx2_kernels, avx2_vnni_kernels, avx512_kernels,
    avx512_vnni_kernels, avx512_bf16_kernels, amx_bf16_kernels, neon_kernels, neon_dot_kernels;

/* The sets that this processor runs, fastest first; NULL past the last. */
const kernel_set *kernels_available(size_t index);

/* Must come before a set's first use. False, with errno, if the system refuses. */
bool kernels_enable(const kernel_set *kernels);

size_t matmul_token_limit(const kernel_set *kernels, const matmul *job);
size_t kernels_workspace_bytes(size_t columns);

#endif
