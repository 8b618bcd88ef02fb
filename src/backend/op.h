/* The operations that a forward pass is made of.
 *
 * An operation holds addresses and constants only. What changes from step to step (the rows, their
 * positions and pages, the expert maps) is read from buffers whose addresses never change, so a
 * captured list of operations stays right for the engine's whole life.
 *
 * A row is one token. No operation lets one row's result depend on which other rows are present. */
#ifndef BERTH_BACKEND_OP_H
#define BERTH_BACKEND_OP_H

#include "berth.h"

enum {
    PAGE_TOKENS = 16,
    /* Rows of activations, biases and norms have room for a multiple of this many values. */
    WIDTH_MULTIPLE = 64,
    /* The CPU's online softmax merges blocks of this many absolute positions, in order. */
    ATTENTION_BLOCK = 256,
    /* A group of quantized weights is a multiple of this many inputs, or a whole row, */
    GROUP_MULTIPLE = 32,
    NVFP4_GROUP = 16, /* but for these */
    MAX_HEAD_SIZE = 512,
    MAX_LATENT_KEY = MAX_HEAD_SIZE + 128,
    MAX_INDEX_HEADS = 128,
    MAX_INDEX_KEY = 256,
    MAX_EXPERTS_PER_TOKEN = 64,
    MAX_EXPERT_GROUPS = 32,
    MAX_CACHE_GROUPS = 4,
    MAX_CONV_TAPS = 8,
    /* Both sides of a recurrent head's state have room for a multiple of this many values. */
    STATE_MULTIPLE = 32
};

/* Consecutive rows that are consecutive positions of one sequence. A sequence has one span in a
 * step, or two in a row that have the same `first_page`. */
typedef struct span {
    uint32_t first_row, rows;
    uint32_t first_position;
    uint32_t first_page; /* where the sequence's block table starts in the batch's `pages` */
} span;

typedef struct batch_counts {
    uint32_t rows;
    uint32_t logits; /* the rows whose logits are wanted come first */
    uint32_t spans, pages;
    uint32_t dispatched; /* with several ranks: the rows that lie ready for this rank's experts */
    uint32_t most_rows;  /* the `rows` of the rank that has most */
} batch_counts;

/* The most that a step may hold. */
typedef struct step_limits {
    size_t rows, logits_rows;
    size_t sequences;
    size_t sequence_pages;
} step_limits;

/* So many short sequences may run beyond a step's `sequences`; see schedule/scheduler.h. */
enum { MAX_PRIORITY = 4 };

/* One step's input. Each cache group has its own pages, and so its own slot mapping and block
 * tables. Those here are the first group's. For the recurrent group, see state_layer. */
typedef struct batch {
    batch_counts *counts;
    int32_t *tokens;
    uint32_t *positions;
    uint32_t *slot_mapping; /* where each row's keys and values go: page * PAGE_TOKENS + offset */
    span *spans;
    uint32_t *pages;             /* the sequences' block tables, one after another */
    size_t groups, group_stride; /* the second: from one group's two arrays to the next group's */
} batch;

/* The batch as the layers of one cache group see it. */
static inline batch batch_of_group(batch all, size_t group) {
    all.slot_mapping += group * all.group_stride;
    all.pages += group * all.group_stride;
    return all;
}

/* What stands for each weight. With codes, the weight is (code - zero) * scale. */
typedef enum weight_codes {
    CODES_NONE,  /* the weight itself */
    CODES_FP8,   /* E4M3, with no zero point */
    CODES_INT8,  /* -128 to 127; the zero is 0 unless it is stored */
    CODES_UINT4, /* 0 to 15; the zero is 8 unless it is stored */
    CODES_MXFP4, /* E2M1, with an E8M0 scale for 32 inputs; see minifloats.h */
    CODES_NVFP4  /* E2M1, with an E4M3 scale for 16 inputs, and a float32 row scale */
} weight_codes;

#define CODES_ARE_FP4(codes) ((codes) == CODES_MXFP4 || (codes) == CODES_NVFP4)
#define CODES_ARE_NIBBLES(codes) ((codes) == CODES_UINT4 || CODES_ARE_FP4(codes))

/* Every row has its own scales: one that a checkpoint shares among rows is repeated. */
typedef struct weight_format {
    weight_codes codes;
    berth_dtype dtype; /* of the scales, or without codes of the weights */
    uint32_t group;    /* the inputs that share a scale and a zero; 0 for a whole row */
    bool has_zeros;
    /* The slot is a checkpoint's, so floats that are sent to it may lie on that checkpoint's grid,
     * as after quantization-aware training. They are then given the scales that keep them there. */
    bool keeps_grid;
} weight_format;

/* Weights in the back end's own layout, scales and zeros included; `rows` are the outputs. */
typedef struct matrix {
    const void *data;
    size_t rows, columns;
    weight_format format;
    const float *bias; /* or NULL */
} matrix;

typedef struct activations {
    float *data;
    size_t stride; /* in floats */
} activations;

/* Values that share a projection's rows with others, as a head's query does with its gate. They lie
 * in runs of `run`, which start `run_stride` floats apart. */
typedef struct interleaved {
    activations rows;
    uint32_t run, run_stride;
} interleaved;

typedef struct rms_norm {
    const float *weight; /* NULL for no norm */
    float epsilon;
    float offset; /* added to each weight, in float32: 1 for a zero-centred norm */
} rms_norm;

/* One layer's part of every page of its cache group. Keys and values lie in the back end's own
 * layout. A latent cache has one head, and a line for each position: its key, and zeros up to a
 * multiple of 16 values. */
typedef struct kv_layer {
    char *data; /* in page 0 */
    size_t page_bytes;
    size_t heads, head_size;
    berth_dtype dtype;
    uint32_t group;
} kv_layer;

#define LATENT_LINE(key_size) (((key_size) + 15) / 16 * 16)

#define NO_STATE UINT32_MAX

/* One operation's part of every state slot. A slot holds all that a sequence's recurrent layers
 * remember, in float32.
 *
 * In this group's batch, a sequence's block table has one entry: the slot that it starts the step
 * from, or NO_STATE for zeros. `slot_mapping` has the slot that gets the state after each row, or
 * NO_STATE. No slot that one sequence writes in a step is read by another. */
typedef struct state_layer {
    char *data; /* in slot 0 */
    size_t slot_bytes;
    uint32_t group;
} state_layer;

/* The embedding lookup, and RoPE's cosines and sines for each row's position. */
typedef struct embed_op {
    matrix table;
    float scale;
    activations output;
    const float *frequencies;
    size_t pairs;
    float rope_scale;
    activations cos_sin; /* `pairs` cosines, then as many sines */
} embed_op;

typedef enum linear_epilogue {
    EPILOGUE_STORE,  /* output = scale * part */
    EPILOGUE_ADD,    /* output += scale * part */
    EPILOGUE_SWIGLU, /* the first output = silu(first part) * second part */
    EPILOGUE_RELU2,  /* output = max(part, 0) squared */
    EPILOGUE_CLAMPED /* for experts only: a clamped_swiglu of each two neighbouring outputs */
} linear_epilogue;

/* gpt-oss's activation. With g = min(gate, limit) and u = up clamped to the limit either way, it
 * is (u + 1) * g * sigmoid(alpha * g). */
typedef struct clamped_swiglu {
    float limit, alpha;
} clamped_swiglu;

/* Multiplies one input by up to three matrices, such as Q, K and V, with RMSNorm fused in
 * before. */
typedef struct linear_op {
    activations input;
    rms_norm norm;
    size_t part_count;
    matrix parts[3];
    activations outputs[3];
    linear_epilogue epilogue;
    float scale;
} linear_op;

/* Below this, float16 keeps fewer bits of a value than bfloat16 does. */
#define FAINT_IN_FLOAT16 0x1p-17F

/* Whether a row's values all underflow in float16, given the largest of them and of its keys, as
 * they come. A row whose keys vanish too is a token with next to no embedding, and loses nothing.
 */
#define VALUES_UNDERFLOW(value, key)                                                               \
    ((value) > 0 && (value) < FAINT_IN_FLOAT16 && (value)*1024 < (key))

/* QK-norm, clipping and RoPE on queries and keys, in place. Then it stores keys and values in the
 * paged KV cache.
 *
 * If the cache's format can't hold a key or a value, the position's key is stored as NaN. That
 * reaches every query that sees the position, and so the logits of exactly the rows that depend on
 * it, whichever request reads the page. Stored values are always finite, since attention multiplies
 * those that it must not see by zero. A query too large for the format gives NaN too: it would
 * magnify what small keys lose. */
typedef struct rope_op {
    activations queries, keys, values, cos_sin;
    /* For gated attention, or empty: the queries are read from here, where a gate follows each. */
    activations gated_queries;
    size_t pairs; /* RoPE turns a head's values i and i + pairs, and leaves those past 2 * pairs */
    size_t heads;
    rms_norm query_norm, key_norm;
    bool norm_per_head;
    float clip; /* 0 for none */
    kv_layer cache;
} rope_op;

/* For each row, the positions that an indexer has picked for it, in ascending order. There are
 * `most`, or all that the row sees if those are fewer. */
typedef struct position_lists {
    uint32_t *data; /* [rows][most] */
    size_t most;
} position_lists;

/* Causal paged attention, with GQA and an optional sliding window, or over a latent cache. */
typedef struct attention_op {
    activations queries, output;
    size_t heads;
    size_t window; /* the positions that a query sees, its own included; 0 for all */
    float scale;
    kv_layer cache;
    /* [heads], or NULL. A sink is one more score in the softmax, whose value is zeros. */
    const float *sinks;
    /* For a latent cache, and otherwise 0: the start of each key that is also its value. Such
     * attention has no window and no sinks, but may see only the positions in `picks`. */
    size_t latent;
    position_lists picks;
} attention_op;

static inline size_t attention_value_size(const attention_op *job) {
    return job->latent ? job->latent : job->cache.head_size;
}

/* Multi-head latent attention (MLA), absorbed. One matrix would make each head's key and value from
 * the cached latent. Instead OP_ABSORB multiplies a head's query by the transpose of its key rows,
 * and after attention OP_EXPAND multiplies its output by its value rows. Both read the matrix in
 * the slot that the writer packed, in any format, so nothing is derived from it. */
typedef struct per_head_op {
    matrix weights;
    size_t heads, head_rows;
    size_t first_row, rows; /* among a head's rows */
    activations input, output;
    size_t input_stride, output_stride; /* from one head's values to the next's */
} per_head_op;

/* OP_EXPAND may use so many values of an output row for each head, before it closes them up. */
static inline size_t expand_room(size_t rows) {
    return (rows + WIDTH_MULTIPLE - 1) / WIDTH_MULTIPLE * WIDTH_MULTIPLE + WIDTH_MULTIPLE;
}

/* Norms and rotates the one key that all of a row's heads share, and stores it in a latent cache.
 * The same part of each query is rotated. It serves both MLA and its indexer.
 *
 * The format's range is guarded as in rope_op. A key that does not fit is stored as zeros, with NaN
 * in its rotary part, which is never part of a value. */
typedef struct latent_rope_op {
    activations keys, cos_sin;
    size_t normed; /* the key's first values */
    rms_norm norm;
    const float *norm_bias; /* makes it a LayerNorm; or NULL */
    size_t first_turned, pairs;
    bool turns_neighbours; /* values 2i and 2i + 1 are a pair, and not i and i + pairs */
    size_t heads;
    activations rotary; /* each query's rotary part as it comes, `rotary_stride` apart */
    size_t rotary_stride;
    activations queries; /* [heads][cache.head_size], whose other values are there already */
    kv_layer cache;
} latent_rope_op;

/* The indexer of DeepSeek sparse attention. A position's score is the sum over heads of
 * weight * relu(query . key). Each row picks its best positions, with ties to the lower. */
typedef struct pick_op {
    activations queries, weights;
    size_t heads;
    kv_layer cache;
    activations scores; /* room for `score_rows` rows at a time, as long as any sequence */
    size_t score_rows;
    position_lists picks;
    /* The queries of the attention that follows. A row with a score that is NaN gets NaN here, so
     * that it reaches the logits. */
    activations spoiled;
} pick_op;

/* The short convolution: causal and depthwise over the last `taps` positions, then SiLU. Its state
 * is the inputs of the last taps - 1 positions, [oldest first][channels]. */
typedef struct conv_op {
    struct conv_input {
        interleaved values;
        size_t channels; /* a multiple of its run; 0 if there is no such input */
    } inputs[3];
    size_t channels, taps; /* the first: of all the inputs, one after another */
    const float *weights;  /* [channels][taps], oldest first */
    const float *bias;     /* or NULL */
    activations output;
    state_layer state;
} conv_op;

/* The heads of a recurrence. Consecutive value heads share a key head, as in GQA. */
typedef struct recurrent_shape {
    size_t heads, key_heads;
    size_t key_size, value_size;
    size_t key_stride; /* key_size, padded to STATE_MULTIPLE */
} recurrent_shape;

/* Added to the sum of squares in an L2 norm, as in flash-linear-attention. */
#define L2_NORM_EPSILON 1e-6F

/* Works out a recurrence's inputs. A head's time step is softplus(dt + dt_bias), and its decay is
 * exp(-exp(A_log) * time step). Queries and keys are copied, and padded with zeros.
 *
 * For the delta rule, which has `betas`, a head's rate is sigmoid(beta), queries and keys get an L2
 * norm, and queries are scaled by 1 / sqrt(key_size). For Mamba-2 the rate is the time step. */
typedef struct discretize_op {
    recurrent_shape shape;
    activations given_queries, given_keys; /* [key_heads][key_size] */
    interleaved dt, betas;                 /* [heads] */
    const float *dt_bias, *a_log;
    activations queries, keys, decays, rates;
} discretize_op;

/* Linear attention, one token after another, in prefill too: a chunked form would round otherwise.
 * A head's state S is [key_size][value_size], in the back end's own layout. For each token:
 *
 *   S = decay * S
 *   u = rate * (value - S' key)   by the gated delta rule; in Mamba-2, u = rate * value
 *   S = S + key u'
 *   output = S' query + skip * value
 *
 * Mamba-2 calls the key B, the query C, the value x, and the skip D. */
typedef struct recurrence_op {
    recurrent_shape shape;
    activations queries, keys;  /* [key_heads][key_stride] */
    activations values, output; /* [heads][value_size] */
    activations decays, rates;  /* [heads] */
    bool decay_per_channel;     /* the decays are [heads][key_stride], as in Kimi's KDA */
    bool is_delta_rule;
    const float *skip; /* [heads]; or NULL */
    state_layer state;
} recurrence_op;

typedef enum gate_kind {
    GATE_SIGMOID,        /* value * sigmoid(gate): gated attention */
    GATE_NORM_THEN_SILU, /* norm(value) * silu(gate), with the same weights in every group */
    GATE_SILU_THEN_NORM  /* norm(value * silu(gate)), with a weight for each value */
} gate_kind;

/* Gates a mixer's output, in place. Each of a row's groups has an RMSNorm of its own. */
typedef struct gate_op {
    gate_kind kind;
    activations values;
    interleaved gates; /* whose runs are whole groups */
    size_t groups, width;
    rms_norm norm;
} gate_op;

#define NO_SLOT UINT32_MAX

/* Recorded as the best expert of a row whose scores are NaN. */
#define NO_EXPERT UINT16_MAX

typedef struct expert_choice {
    uint32_t slot;
    float weight;
} expert_choice;

/* How a row's router logits become its experts and their weights. By default the highest logits
 * win, and the weights are their softmax.
 *
 * With `is_sigmoid` it is DeepSeek-V3's router. An expert's weight is the sigmoid of its logit, and
 * it is chosen by that plus its bias. The experts form equal groups, each of which scores the sum
 * of its best two, and only the best groups may be chosen from. */
typedef struct router_config {
    size_t experts, per_token;
    bool renormalize; /* the chosen experts' weights add up to 1 */
    bool is_sigmoid;
    size_t groups, top_groups;
    float scale; /* of the weights, last of all */
} router_config;

/* Added to the sum of sigmoids that the weights are divided by, as in transformers. */
#define SIGMOID_TOTAL_EPSILON 1e-20F

/* Picks each row's top-k experts, and counts them. Ties go to the lower index. With expert
 * parallelism on the CPU there is no map and no load: choices name logical experts, and the host
 * counts and dispatches them. */
typedef struct route_op {
    activations logits;
    router_config router;
    const float *bias;     /* [experts], for a sigmoid router, */
    activations selection; /* which also needs room for what it chooses by */
    const uint16_t *map;   /* [experts][map_stride]: the number of slots, then the slots */
    size_t map_stride;
    uint64_t *load;         /* [experts], added to */
    expert_choice *choices; /* [rows][per_token], best first */
    char *record;           /* in page 0: uint16_t [PAGE_TOKENS][per_token], the logical experts */
    size_t page_bytes;
} route_op;

/* Fills the CPU's dispatch buffer: copies each row once for each of its choices, to where the host
 * has placed that choice. */
typedef struct permute_op {
    activations input, output;
    const uint32_t *places; /* [rows][per_token] */
    size_t per_token, width;
} permute_op;

/* The grouped GEMMs: runs each choice's row through the expert in its slot, or skips it for
 * NO_SLOT. Every input is read before any output is written, so the two may be the same rows.
 *
 * A GPU stores the outputs as bfloat16, from the start of each row, and OP_COMBINE reads them so.
 * That is how they travel between ranks, and one rank must round as many do. */
typedef struct experts_op {
    activations input;
    rms_norm norm;
    const expert_choice *choices;
    size_t per_token, slots;
    matrix gate, up, down;      /* of slot 0, as are their biases */
    size_t block_bytes;         /* from one slot to the next */
    activations inner, outputs; /* a row for each choice */
    clamped_swiglu clamp;       /* or zeros */
} experts_op;

/* An expert with no gate matrix is down(relu(up x) squared). With a clamp, the even rows of its
 * `up` are the gates of the odd ones. */
static inline linear_epilogue experts_activation(const experts_op *job) {
    return job->gate.rows > 0     ? EPILOGUE_SWIGLU
           : job->clamp.limit > 0 ? EPILOGUE_CLAMPED
                                  : EPILOGUE_RELU2;
}

/* Adds each row's weighted expert outputs, in the order of its choices, to the hidden state. */
typedef struct combine_op {
    activations outputs;
    const uint32_t *places; /* of each choice among the outputs; NULL if they are in order */
    const expert_choice *choices;
    size_t per_token, width;
    activations shared;      /* a shared expert's output, which is added if present, */
    activations shared_gate; /* times the sigmoid of this, if that is present */
    float scale;
    activations hidden;
    bool overwrites; /* `hidden`, which is then a latent row, and is not added to */
} combine_op;

/* Expert parallelism on an accelerator: OP_EXPERTS and OP_COMBINE, each after an all-to-all. All
 * ranks run it together, also one with no rows. A choice's slot s is on rank s / experts.slots.
 * The back end has its own room for `inner`, `outputs` and `places`. */
typedef struct dispatch_op {
    experts_op experts;
    combine_op combine;
    size_t rank, ranks;
} dispatch_op;

typedef enum op_kind {
    OP_EMBED,
    OP_LINEAR,
    OP_ROPE,
    OP_ATTENTION,
    OP_ABSORB,
    OP_LATENT_ROPE,
    OP_PICK,
    OP_EXPAND,
    OP_CONV,
    OP_DISCRETIZE,
    OP_RECURRENCE,
    OP_GATE,
    OP_ROUTE,
    OP_PERMUTE,
    OP_EXPERTS,
    OP_COMBINE,
    OP_DISPATCH
} op_kind;

/* Which of the batch's counts says how many rows an operation has. */
typedef enum op_rows { ROWS_ALL, ROWS_LOGITS, ROWS_DISPATCHED } op_rows;

typedef struct op {
    op_kind kind;
    op_rows rows;
    union {
        embed_op embed;
        linear_op linear;
        rope_op rope;
        attention_op attention;
        per_head_op per_head;
        latent_rope_op latent_rope;
        pick_op pick;
        conv_op conv;
        discretize_op discretize;
        recurrence_op recurrence;
        gate_op gate;
        route_op route;
        permute_op permute;
        experts_op experts;
        combine_op combine;
        dispatch_op dispatch;
    };
} op;

static inline size_t op_cache_group(const op *step) {
    switch (step->kind) {
    case OP_ROPE:
        return step->rope.cache.group;
    case OP_ATTENTION:
        return step->attention.cache.group;
    case OP_LATENT_ROPE:
        return step->latent_rope.cache.group;
    case OP_PICK:
        return step->pick.cache.group;
    case OP_CONV:
        return step->conv.state.group;
    case OP_RECURRENCE:
        return step->recurrence.state.group;
    default:
        return 0;
    }
}

#endif
