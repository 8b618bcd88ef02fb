/* What the launches and the kernels agree on: the kernels' names, their arguments (a job each), the
 * tile sizes, and the order of every sum. */
#ifndef BERTH_BACKEND_GPU_KERNELS_JOBS_H
#define BERTH_BACKEND_GPU_KERNELS_JOBS_H

#include "backend/backend.h"
#include "backend/gpu/vendor/warp.h"
#include "backend/gpu/vendor/wave.h"

/* ---- Weights ----
 *
 * Weights are packed in the order of mma's A fragments, as in Marlin, so that a lane loads its own
 * with no shuffle. A matrix is a run of panels of 8 rows. A panel is its K tiles of 64 inputs, then
 * its scales as [group][row], then its zero points likewise, a signed byte each, or NVFP4's row
 * scales. A K tile holds each lane's fragments for four mma. layout.cuh has the details.
 *
 * Every matmul kernel sums in one order, which makes it batch-invariant: each K slice of 256 inputs
 * is accumulated from zero on the tensor cores, and the slices are added in order. So warps may
 * divide the slices among them (sliced-K). */
enum { PANEL_ROWS = WARP / QUAD, K_TILE = LINE_BYTES / 2, K_SLICE_TILES = 4 };
enum { K_SLICE = K_SLICE_TILES * K_TILE };

#define CODE_BITS(codes) ((codes) == CODES_NONE ? 16U : CODES_ARE_NIBBLES(codes) ? 4U : 8U)
#define K_TILE_BYTES(codes) (CODE_BITS(codes) * PANEL_ROWS * K_TILE / 8)

/* A packed matrix, as the kernels take it. */
typedef struct panels {
    char *data;
    const float *bias;
    uint32_t rows, columns, k_tiles;
    uint32_t groups, group_columns;
    uint32_t group_inverse; /* just over 2^31 / (group_columns / NVFP4_GROUP) */
    uint32_t bytes;         /* of a panel */
    uint32_t scales_offset, zeros_offset, row_scales_offset; /* in a panel; 0 if there are none */
    weight_codes codes;
    berth_dtype dtype;
    bool keeps_grid;
} panels;

typedef struct transfer_job {
    panels weights;
    uint32_t first_row, rows;
    void *values; /* row-major */
    berth_dtype dtype;
    uint32_t *nonfinite;
} transfer_job;

typedef struct vector_job {
    float *address;
    uint32_t count;
    berth_dtype dtype, source_dtype;
    const void *source;
    uint32_t *nonfinite;
} vector_job;

typedef struct checksum_job {
    uint64_t *sum;
    berth_dtype dtype, given_dtype;
    const void *values;
    size_t first, count;
} checksum_job;

typedef struct slice_job {
    panels weights;
    quant_slice where;
    stored_form form;
    const void *source;
    uint32_t *nonfinite;
} slice_job;

typedef struct bytes_job {
    void *address, *other;
    size_t count;
} bytes_job;

typedef struct gather_job {
    const char *const *addresses;
    strided_runs shape;
    char *to;
} gather_job;

/* ---- Matmul ----
 *
 * Weights are the A operand and tokens the B, so a batch is padded only to 8. Quantized weights are
 * dequantized to bfloat16 in registers (W8A16, W4A16). */

/* A GEMM's inputs: times RMSNorm's weights and narrowed to bfloat16, with zeros to the end of the
 * last K tile. */
typedef struct narrow_rows {
    uint16_t *data;
    size_t stride;
    float *factors; /* each row's 1/rms, applied in the epilogue; or NULL */
} narrow_rows;

typedef struct narrow_job {
    const uint32_t *rows;
    activations input;
    rms_norm norm;
    uint32_t columns;
    narrow_rows output;
} narrow_job;

/* A tile of the grouped GEMM: some of the sorted expert choices, all of one slot. */
typedef struct token_tile {
    uint32_t slot, first, tokens;
} token_tile;

typedef struct grouping {
    uint32_t *tile_count;
    token_tile *tiles;
    uint32_t *sorted;
} grouping;

typedef struct group_job {
    const uint32_t *rows;
    const expert_choice *choices;
    uint32_t per_token, slots, tile_tokens;
    grouping groups;
} group_job;

/* A token is a row, or for experts one choice of a row. Each warp multiplies two panels:
 * neighbours, or for SwiGLU the same rows of the gate and the up matrix. */
typedef struct matmul_job {
    const uint32_t *rows;
    panels parts[3];
    activations outputs[3];
    uint32_t part_ends[3]; /* in blocks */
    uint32_t blocks;       /* for the same tokens */
    linear_epilogue epilogue;
    float scale;
    clamped_swiglu clamp;

    const expert_choice *choices; /* NULL but for experts */
    size_t block_bytes;
    uint32_t per_token;
    uint32_t tokens_per_row; /* the tokens that have the same row of input */

    /* For the GEMV kernel. */
    activations input;
    rms_norm norm;
    uint32_t most_tokens; /* in a block */
    bool chosen_last;     /* the kernel ahead may be writing the choices */

    /* For the operation that is fused after it, if any. */
    uint32_t *arrivals;
    const uint32_t *slot_mapping;
    bool combines;
    union {
        route_op route;
        combine_op combine;
    };

    /* For the other kernels. */
    narrow_rows narrow;
    grouping groups;
    uint32_t *tickets;
    bool has_ample_room; /* AMPLE_SHARED_BYTES or more */
} matmul_job;

enum { GEMV_WARPS = 16, GEMV_TOKENS = MMA_N };
/* A token's K slice is padded, so that eight of them start in different banks of shared memory. */
enum { GEMV_LINE_BYTES = K_SLICE * 2 + VEC_BYTES };
/* For each warp: its sums, its tokens' sums of squares, and their K slices. */
#define GEMV_WARP_BYTES(tokens) (WARP * VEC_BYTES + GEMV_TOKENS * 4 + GEMV_LINE_BYTES * (tokens))

enum { TILE_WARPS = 8, TILE_THREADS = TILE_WARPS * WARP, SLIM_TOKENS = 32 };
enum { SKINNY_RUNS = SLIM_TOKENS / MMA_N, SKINNY_WARP_BYTES = SLIM_TOKENS * LINE_BYTES };
/* A stage of the cp.async pipeline is a K tile of each token and each panel. Smaller stages need
 * more in flight, but there are only as many as fit in `room`, which changes the order of no
 * sum. */
#define TILE_STAGE_BYTES(codes, tokens)                                                            \
    (LINE_BYTES * (tokens) + 2 * TILE_WARPS * K_TILE_BYTES(codes))
#define WANTED_STAGES(codes, tokens)                                                               \
    ((codes) != CODES_NONE && (int)(tokens) == SLIM_TOKENS ? 8U : 5U)
#define TILE_STAGES(codes, tokens, room)                                                           \
    (WANTED_STAGES(codes, tokens) * TILE_STAGE_BYTES(codes, tokens) <= (room)                      \
         ? WANTED_STAGES(codes, tokens)                                                            \
         : (room) / TILE_STAGE_BYTES(codes, tokens))

/* ---- Expert parallelism ----
 *
 * A token goes to a rank as one record: its narrow row, and then a record_header. A row of bfloat16
 * comes back for each of its choices there. launch_dispatch.h says how both make up messages. */

typedef struct record_shape {
    uint32_t ranks, slots, per_token;
    uint32_t rank_choices;     /* the most of a token's choices that one rank can hold */
    uint32_t row_bytes, bytes; /* of its row, which an expert's output has too; and in all */
} record_shape;

typedef struct record_header {
    float factor;                          /* as in narrow_rows */
    uint32_t first_output, outputs;        /* the rows that it takes among the receiver's outputs */
    uint32_t slots[MAX_EXPERTS_PER_TOKEN]; /* the receiver's, or NO_SLOT; only `outputs` travel */
} record_header;

/* Some of what one rank sends to another. */
typedef struct traffic {
    uint32_t records, outputs;
} traffic;

/* Where a record goes, or the first of several: among the sender's records, among the outputs that
 * return to the sender, and among the receiver's outputs. */
typedef struct record_place {
    uint32_t record, returned, output;
} record_place;

/* For messages that the host sizes, a rank's rows are cut into so many equal parts. */
enum { DISPATCH_PARTS = 16 };

typedef struct send_job {
    const uint32_t *rows;
    const expert_choice *choices;
    record_shape shape;
    narrow_rows input;
    char *records;
    uint32_t *places; /* of each choice's output, among those that return */
    uint32_t rank;

    /* For messages that the host sizes, and otherwise NULL. */
    traffic *sizes;             /* [DISPATCH_PARTS][ranks] */
    traffic *ahead;             /* [rows][ranks]: what comes before the row, in its part */
    const record_place *starts; /* [DISPATCH_PARTS][ranks] */
} send_job;

typedef struct arrival_job {
    const char *records;
    record_shape shape;
    uint32_t outputs;
    /* What the experts read: a row for each output, and their number. */
    narrow_rows narrow;
    expert_choice *choices;
    uint32_t *rows;
    uint64_t *expert_rows; /* added to */
} arrival_job;

/* ---- Attention ----
 *
 * A head's part of a KV page is its keys, then its values; see layout.cuh. Heads are padded with
 * zeros to 64, 128 or 256. Registers hold 128 dimensions of a query's output, so a head of 256 is
 * two value slices, for each of which a block works out the same scores.
 *
 * Every query is summed in one order, with splits of a fixed size. Each KV tile of 64 absolute
 * positions has a softmax of its own. The 16 tiles of a partition are merged in order, and so are
 * the partitions. So blocks may divide either among them (split-KV), and the bits stay the same. */
enum { KV_TILE_PAGES = 4, KV_TILE = KV_TILE_PAGES * PAGE_TOKENS, PARTITION_TILES = 16 };
enum { WIDEST_SLICE = 128, WIDEST_HEAD = 256 };
enum { MMA_M = 2 * PANEL_ROWS, PAGED_THREADS = 2 * WARPGROUP * WARP };

#define PADDED_HEAD(size) ((size) <= 64 ? 64U : (size) <= 128 ? 128U : 256U)
#define SLICE_WIDTH(padded) ((padded) < WIDEST_SLICE ? (uint32_t)(padded) : WIDEST_SLICE * 1U)
#define VALUE_SLICES(padded) ((uint32_t)(padded) / SLICE_WIDTH(padded))
#define HEAD_PAGE_BYTES(padded) ((padded)*2 * PAGE_TOKENS * 2)
/* A KV tile's keys, and one slice of its values. */
#define KV_STAGE_BYTES(padded) (((padded) + SLICE_WIDTH(padded)) * KV_TILE * 2)

/* One query's partial result, for one slice: its sums before they are normalised, and then the
 * softmax's peak and total. */
#define PARTIAL_FLOATS(width) ((width) + 4)
#define IN_OUTPUT UINT32_MAX

/* Some of a span's queries for one KV head, which are numbered by row, then by head within the
 * group. So drafted rows share their sequence's reads of the cache. */
typedef struct query_tile {
    uint32_t first_row, first_position, first_page; /* of the span */
    uint32_t first_query, queries;
} query_tile;

/* The last of `tasks` to finish merges `count` partial results of each query, from `first` on. */
typedef struct partial_merge {
    uint32_t first, count, tasks; /* no tasks if there is no such merge */
    uint32_t result;              /* the first query's partial result, or IN_OUTPUT */
} partial_merge;

/* A query tile against a section of its sequence, which is whole partitions. Where those would be
 * too few for the GPU, a task is a piece of one, and keeps each KV tile's result. */
typedef struct attention_task {
    query_tile tile;
    uint32_t first_tile, end_tile;
    uint32_t result;         /* as above */
    partial_merge merges[2]; /* of its partition's KV tiles, and of the sections */
} attention_task;

/* All that the list of tasks depends on, but for the batch. */
typedef struct task_rules {
    uint32_t group;                        /* a row's queries for one KV head */
    uint32_t tile_queries, tile_positions; /* of a query tile, and of a KV tile */
    uint32_t window, most_picks;           /* UINT32_MAX for none */
    uint32_t value_size, value_slices, width;
    uint32_t slices; /* of all the KV heads. Each task of the list is run for each */
    uint32_t most_tasks, most_partials, sm_count;
} task_rules;

typedef struct task_list {
    uint32_t *count;
    attention_task *tasks;
} task_list;

typedef struct attention_job {
    attention_op op;
    batch input;
    task_rules rules;
    task_list list;
    uint32_t *tickets, *arrivals;
    float *partials;
} attention_job;

enum { TASK_THREADS = 512, TASK_TALLY_BYTES = 24 };
#define TASK_ROOM_BYTES(threads) (sizeof(attention_task) + 16 + (size_t)16 * (threads))

/* ---- Latent attention ----
 *
 * Its tasks are those above, with query tiles of MMA_M, and KV tiles of LATENT_TILE positions or
 * picks. In shared memory a query or a cached line is padded, so that eight of them start in
 * different banks. */
enum { LATENT_WARPS = 4, LATENT_TILE = LATENT_WARPS * MMA_N, LATENT_BLOCKS = 3 };
enum { TILE_SCORE_FLOATS = LATENT_TILE + 8 };

#define STAGED_LINE_BYTES(key_size) (LATENT_LINE(key_size) * 2 + VEC_BYTES)
#define LATENT_BYTES(key_size)                                                                     \
    ((MMA_M + LATENT_TILE) * STAGED_LINE_BYTES(key_size) + MMA_M * TILE_SCORE_FLOATS * 4)

/* A warp of OP_ABSORB or OP_EXPAND has MMA_M outputs of one head, for so many rows. */
enum { PER_HEAD_ROWS = 4 * MMA_N };

/* The indexer's radix select has a thread for each bin. */
enum { PICK_THREADS = 256, PICK_BYTES = (PICK_THREADS + PICK_THREADS / WARP + 2) * 4 };

/* ---- Recurrent layers ----
 *
 * A head's state is [value_size, padded][key_stride]. COLUMN_LANES lanes share a column of it,
 * which is one dimension of the value, and keep it in registers while the sequence's tokens pass.
 * Each sums its own channels of the key in order, and then the lanes are added as a fixed tree. */
enum { COLUMN_LANES = STATE_MULTIPLE / 4, WIDEST_RECURRENT_KEY = 128 };
enum { RECURRENCE_THREADS = STATE_MULTIPLE * COLUMN_LANES };

/* ---- Row-wise kernels and sampling ---- */

enum { ROW_THREADS = 256, GROUP_THREADS = 1024 };

typedef struct row_job {
    op step;
    batch input;
    const uint32_t *rows;
    uint32_t blocks;    /* for each row; in recurrent layers, for each sequence */
    panels table;       /* of an embedding, or of a per_head_op */
    uint32_t first_row; /* of a round of the indexer */
} row_job;

/* A recurrent layer's convolution or recurrence, and the operation that is fused after it. */
typedef struct mixer_job {
    row_job own;
    bool fuses;
    union {
        discretize_op discretize;
        gate_op gate;
    };
    uint32_t *arrivals;
} mixer_job;

enum { SAMPLER_THREADS = 256, VOCAB_BLOCK = 256, RADIX_BINS = 16 };

/* A row is shared among blocks, which take one pass over it in each round of launches; see
 * relay.cuh. Besides its passes it has a few steps that one block takes. */
enum { MOST_SHARES = 32, MOST_ROUNDS = 24, MOST_DRAW_STEPS = MOST_ROUNDS + 8 };

typedef struct step_result {
    uint64_t word[3];
} step_result;

/* What a block has found in its share of a pass: sums, and then two maxima. */
enum { FIRST_MAXIMUM = RADIX_BINS, TALLY_WORDS = FIRST_MAXIMUM + 2 };

/* A row's workspace has this, two numbers for each vocab_block, its edited logits, and a count for
 * each token. */
typedef struct draw_record {
    uint32_t arrivals, steps;
    step_result results[MOST_DRAW_STEPS];
    uint64_t tallies[MOST_SHARES][TALLY_WORDS];
} draw_record;

/* The sampler's shared memory: what the block has in common; then bins for each thread, which also
 * hold the list of top logprobs; then two numbers for each vocab_block. */
enum { SAMPLER_COMMON_BYTES = 1024 + 64 };
#define RADIX_BINS_BYTES(threads) (8U * (RADIX_BINS * (threads) + BERTH_MAX_TOP_LOGPROBS))

typedef struct sampler_job {
    const sampling_job *rows;
    uint32_t vocabulary;
    uint32_t shares, share_blocks; /* for each row; and the vocab_blocks in each */
    bool is_first_round, is_last_round;
    char *workspace;
    size_t row_bytes, logits_offset; /* in the workspace */
} sampler_job;

/* ---- AMD's matmul and attention ----
 *
 * They have the layouts, the tasks and the order of sums above, with a wave in place of each warp
 * of attention. One GEMM, with tiles of SLIM_TOKENS, serves every batch size. */
enum { MFMA_WAVES = 4, MFMA_THREADS = MFMA_WAVES * WAVE };
enum { MFMA_GEMM_BYTES = SLIM_TOKENS * (2 * TILE_WARPS * PANEL_ROWS * 4 + VEC_BYTES) };

/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define MATMUL_KERNELS(X, name, codes)                                                             \
    X(gemv_##name, matmul_job, GEMV_WARPS * WARP, 1, gemv<codes>)                                  \
    X(skinny_##name, matmul_job, GEMV_WARPS * WARP, 1, skinny<codes>)                              \
    X(slim_##name, matmul_job, TILE_THREADS, 2, gemm<codes, SLIM_TOKENS>)                          \
    X(wide_##name, matmul_job, TILE_THREADS, 1, wide_gemm<codes>)

#define PAGED_KERNELS(X, name, dtype)                                                              \
    X(paged_##name##_64, attention_job, PAGED_THREADS, 1, attend_paged<dtype, 64>)                 \
    X(paged_##name##_128, attention_job, PAGED_THREADS, 1, attend_paged<dtype, 128>)               \
    X(paged_##name##_256, attention_job, PAGED_THREADS, 1, attend_paged<dtype, 256>)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Name, argument, most threads, blocks that must fit on a multiprocessor, and body. A row of X
 * is both vendors'. */
#define GPU_KERNELS(X, NVIDIA, AMD)                                                                \
    MATMUL_KERNELS(NVIDIA, bf16, CODES_NONE)                                                       \
    MATMUL_KERNELS(NVIDIA, fp8, CODES_FP8)                                                         \
    MATMUL_KERNELS(NVIDIA, int8, CODES_INT8)                                                       \
    MATMUL_KERNELS(NVIDIA, int4, CODES_UINT4)                                                      \
    MATMUL_KERNELS(NVIDIA, fp4, CODES_NVFP4) /* which serve MXFP4 too */                           \
    PAGED_KERNELS(NVIDIA, bf16, BERTH_BFLOAT16)                                                    \
    PAGED_KERNELS(NVIDIA, f16, BERTH_FLOAT16)                                                      \
    NVIDIA(gemv_route, matmul_job, GEMV_WARPS * WARP, 1, gemv_and_route)                           \
    X(narrow, narrow_job, GEMV_WARPS * WARP, 2, narrow_row)                                        \
    X(group, group_job, GROUP_THREADS, 1, group_choices)                                           \
    X(tally, send_job, ROW_THREADS, 1, tally_part)                                                 \
    X(send, send_job, ROW_THREADS, 4, send_row)                                                    \
    X(receive, arrival_job, ROW_THREADS, 4, receive_record)                                        \
    X(tasks, attention_job, TASK_THREADS, 1, list_tasks)                                           \
    X(embed, row_job, ROW_THREADS, 1, embed_row)                                                   \
    X(rope, row_job, ROW_THREADS, 4, rope_heads<WIDEST_SLICE>)                                     \
    X(rope_256, row_job, ROW_THREADS, 2, rope_heads<WIDEST_HEAD>)                                  \
    NVIDIA(per_head, row_job, LATENT_WARPS * WARP, 4, multiply_heads)                              \
    X(latent_rope, row_job, ROW_THREADS, 4, rope_latent)                                           \
    NVIDIA(latent_bf16, attention_job, LATENT_WARPS * WARP, LATENT_BLOCKS,                         \
      attend_latent<BERTH_BFLOAT16>)                                                               \
    NVIDIA(latent_f16, attention_job, LATENT_WARPS * WARP, LATENT_BLOCKS,                          \
      attend_latent<BERTH_FLOAT16>)                                                                \
    NVIDIA(score_bf16, row_job, ROW_THREADS, 2, score_positions<BERTH_BFLOAT16>)                   \
    NVIDIA(score_f16, row_job, ROW_THREADS, 2, score_positions<BERTH_FLOAT16>)                     \
    X(pick, row_job, PICK_THREADS, 4, pick_positions)                                              \
    X(conv, mixer_job, ROW_THREADS, 2, convolve_sequences)                                         \
    X(discretize, row_job, ROW_THREADS, 4, discretize_row)                                         \
    X(recurrence, mixer_job, RECURRENCE_THREADS, 2, recur_sequences)                               \
    X(gate, row_job, ROW_THREADS, 4, gate_groups)                                                  \
    X(route, row_job, ROW_THREADS, 1, route_rows)                                                  \
    X(combine, row_job, ROW_THREADS, 3, combine_row)                                               \
    X(sampler, sampler_job, SAMPLER_THREADS, 2, sample_row)                                        \
    X(row_scales, transfer_job, ROW_THREADS, 1, choose_row_scales)                                 \
    X(scales, transfer_job, ROW_THREADS, 1, choose_scales)                                         \
    X(pack, transfer_job, ROW_THREADS, 1, pack_rows)                                               \
    X(unpack, transfer_job, ROW_THREADS, 1, unpack_rows)                                           \
    X(vector, vector_job, ROW_THREADS, 1, write_vector)                                            \
    X(write_slice, slice_job, ROW_THREADS, 1, write_slice)                                         \
    X(checksum, checksum_job, ROW_THREADS, 1, add_checksum)                                        \
    X(swap, bytes_job, ROW_THREADS, 1, swap_bytes)                                                 \
    X(gather, gather_job, ROW_THREADS, 1, gather_runs)                                             \
    X(read_loop, bytes_job, ROW_THREADS, 4, read_bytes)                                            \
    NVIDIA(matrix_loop, bytes_job, TILE_THREADS, 2, multiply_rounds)                               \
    AMD(mfma_gemm_bf16, matmul_job, TILE_THREADS, 1, mfma_gemm<CODES_NONE>)                        \
    AMD(mfma_gemm_fp8, matmul_job, TILE_THREADS, 1, mfma_gemm<CODES_FP8>)                          \
    AMD(mfma_gemm_int8, matmul_job, TILE_THREADS, 1, mfma_gemm<CODES_INT8>)                        \
    AMD(mfma_gemm_int4, matmul_job, TILE_THREADS, 1, mfma_gemm<CODES_UINT4>)                       \
    AMD(mfma_gemm_fp4, matmul_job, TILE_THREADS, 1, mfma_gemm<CODES_NVFP4>)                        \
    AMD(mfma_paged_bf16, attention_job, MFMA_THREADS, 1, attend_paged<BERTH_BFLOAT16>)             \
    AMD(mfma_paged_f16, attention_job, MFMA_THREADS, 1, attend_paged<BERTH_FLOAT16>)               \
    AMD(mfma_latent_bf16, attention_job, MFMA_THREADS, 1, attend_latent<BERTH_BFLOAT16>)           \
    AMD(mfma_latent_f16, attention_job, MFMA_THREADS, 1, attend_latent<BERTH_FLOAT16>)             \
    AMD(mfma_per_head, row_job, MFMA_THREADS, 1, multiply_heads)                                   \
    AMD(mfma_score_bf16, row_job, MFMA_THREADS, 1, score_positions<BERTH_BFLOAT16>)                \
    AMD(mfma_score_f16, row_job, MFMA_THREADS, 1, score_positions<BERTH_FLOAT16>)                  \
    AMD(mfma_matrix_loop, bytes_job, TILE_THREADS, 1, multiply_rounds)

#define NO_KERNEL(...)
#define NVIDIA_KERNELS(X) GPU_KERNELS(X, X, NO_KERNEL)
#define AMD_KERNELS(X) GPU_KERNELS(X, NO_KERNEL, X)
#define ALL_KERNELS(X) GPU_KERNELS(X, X, X)

#define KERNEL_NUMBER(name, ...) KERNEL_##name,
typedef enum kernel_number { ALL_KERNELS(KERNEL_NUMBER) KERNEL_COUNT } kernel_number;
/* clang-format on */

#endif
