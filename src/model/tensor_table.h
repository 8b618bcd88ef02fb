/* The tensors of one model: what each is, its shape, and the names that it goes by.
 *
 * A layer part describes its tensors (tensor_spec), and a family names them (tensor_name). Reading
 * config.json joins the two into a tensor_table. A name means something only through its own
 * family's table, because families use the same name for tensors that are laid out differently. */
#ifndef BERTH_MODEL_TENSOR_TABLE_H
#define BERTH_MODEL_TENSOR_TABLE_H

#include "berth.h"

enum { MAX_PARTS = 8, MAX_TENSORS = 64, MAX_TENSOR_NAMES = 96 };

/* The type rule: the format that a tensor is held in. */
typedef enum tensor_type {
    TYPE_MATRIX,           /* follows --dtype and --quantization */
    TYPE_SENSITIVE_MATRIX, /* the same, but never quantized below 8 bits */
    TYPE_STEERING_MATRIX, /* never quantized: it chooses experts, or sets how fast a state decays */
    TYPE_VECTOR,          /* a norm's weight or a bias, rounded to --dtype */
    TYPE_FLOAT32_VECTOR   /* never rounded, on any back end: it steers, as a router's bias does */
} tensor_type;

/* How --load-format dummy seeds a tensor; see weights/dummy.c. */
typedef enum tensor_init {
    INIT_USUAL,
    INIT_NORM,
    INIT_ONES, /* also a norm that is never zero-centred */
    INIT_CONV,
    INIT_A_LOG,
    INIT_EMBEDDING,
    INIT_ATTENTION_OUTPUT,
    INIT_FINAL_NORM
} tensor_init;

/* Where a size is, in the config of the tensor's part. An omitted dimension is 1. */
typedef size_t dimension;
#define DIMENSION(config_type, field) (1 + offsetof(config_type, field))

typedef struct tensor_spec {
    const char *label; /* for profiles */
    dimension rows,
        columns; /* outputs and inputs. The tensor is absent if either's field holds 0 */
    tensor_type type;
    tensor_init init;
    dimension
        taps; /* of a convolution, which is held as a vector but comes as [channels, 1, taps] */
    bool per_expert; /* it lives in its expert's block, and moves with it */
    bool is_buffer;  /* not a parameter, so trainers that send parameters never send it */
    bool is_extra;   /* a layer may have its part, and yet lack it */
} tensor_spec;

/* How the values under a name are laid out. */
typedef enum tensor_orientation {
    AS_LINEAR,          /* [outputs, inputs], as torch's Linear has it; or a vector */
    AS_STACKED_EXPERTS, /* [experts, outputs, inputs] */
    /* [2 * outputs, inputs]: the rows of this tensor (the gate), and then those of the next in the
     * table (the up projection). */
    AS_GATE_UP,
    AS_STACKED_GATE_UP, /* [experts, 2 * outputs, inputs]: that for each expert */
    /* Floats are [experts, inputs, outputs]. Codes and scales are as for AS_STACKED_EXPERTS. */
    AS_TRANSPOSED_EXPERTS
} tensor_orientation;

static inline bool stacks_experts(tensor_orientation orientation) {
    return orientation != AS_LINEAR && orientation != AS_GATE_UP;
}

static inline size_t fused_matrices(tensor_orientation orientation) {
    return orientation == AS_GATE_UP || orientation == AS_STACKED_GATE_UP ? 2 : 1;
}

/* A list of these ends with a zeroed row. */
typedef struct tensor_name {
    const char *pattern; /* @ is a layer's number, and # an expert's */
    size_t tensor;       /* among its part's */
    tensor_orientation orientation;
} tensor_name;

/* A start of a name that is taken for another. A list of these ends with a zeroed row. */
typedef struct respelling {
    const char *given, *meant;
} respelling;

/* What a name means. A tensor outside the layers counts as part of layer 0. */
typedef struct tensor_key {
    size_t tensor; /* in the table */
    size_t layer, expert;
    tensor_orientation orientation;
} tensor_key;

typedef struct tensor_entry {
    const tensor_spec *spec;
    size_t part;                /* among the family's */
    size_t rows, columns, taps; /* the last is 0 but for a convolution */
} tensor_entry;

enum { IGNORED_BYTES = 4096 };

typedef struct tensor_table {
    size_t count, name_count;
    tensor_entry entries[MAX_TENSORS];
    tensor_name names[MAX_TENSOR_NAMES]; /* whose `tensor` is one of the entries */
    size_t embedding, head;              /* likewise */
    size_t layers, experts;
    size_t draft_layers; /* for multi-token prediction: they follow the others, and are skipped */
    const char *prefix;  /* see `family` for these three */
    const respelling *respellings;
    bool may_transpose_experts;
    bool has_kv_scales; /* for an FP8 cache, which Berth does not have: they are skipped */
    bool has_part[BERTH_MAX_LAYERS][MAX_PARTS], lacks_extras[BERTH_MAX_LAYERS][MAX_PARTS];
    char ignored[IGNORED_BYTES]; /* ignore_tensors, each with its NUL, and then an empty one */
} tensor_table;

/* Adds a part's tensors, with the sizes in its `config`, and the lists of their names, which end
 * with NULL. False if the table is full, or the model has a tensor that no list names by itself. */
bool tensor_table_add(tensor_table *self, size_t part, const tensor_spec *specs, size_t count,
                      const void *config, const tensor_name *const *names);

/* Whether the model has this tensor, in this layer. */
bool tensor_exists(const tensor_table *self, tensor_key key);

static inline bool type_is_vector(tensor_type type) {
    return type == TYPE_VECTOR || type == TYPE_FLOAT32_VECTOR;
}

/* ---- Names ---- */

/* False unless the model has a tensor of this name. */
bool tensor_find(const tensor_table *self, const char *name, tensor_key *key);

/* The same for one of a quantized matrix's tensors, which has `suffix` in the place of "weight". */
bool tensor_find_quantized(const tensor_table *self, const char *name, tensor_key *key,
                           char suffix[BERTH_NAME_BYTES]);

/* Takes berth_options' ignore_tensors. */
berth_status tensor_table_ignore(tensor_table *self, const char *const *patterns, size_t count,
                                 berth_error *error);
bool tensor_is_ignored(const tensor_table *self, const char *name);

/* True for those, and the tensors of a vision tower, draft layers or a value head. */
bool tensor_is_unused_module(const tensor_table *self, const char *name);

/* True for what checkpoints carry and no forward pass reads: those, RoPE's buffers, the extra
 * tensors of a layer that does without them, and any scales of the KV cache. */
bool tensor_is_skipped(const tensor_table *self, const char *name);

/* The name that Berth reports for a unit: the first that its family lists for it alone. */
void tensor_format_name(const tensor_table *self, tensor_key unit, char name[BERTH_NAME_BYTES]);

/* Lists every name that covers a unit, those of stacked experts too, and under either prefix, with
 * the checkpoint's own first. NULL past the last. */
const tensor_name *tensor_alias(const tensor_table *self, tensor_key unit, size_t index,
                                char name[BERTH_NAME_BYTES]);

#endif
