#include "model/layers/mamba2.h"

#include <float.h>
#include <string.h>

#include "model/layers/recurrent.h"

typedef struct mamba_config {
    recurrent_shape shape; /* whose key heads are the groups that share B and C */
    size_t hidden, inner, projected;
    size_t channels, taps, conv_weights;
    size_t in_bias, conv_bias, out_bias; /* widths; 0 for none */
} mamba_config;

#define DIM(field) DIMENSION(mamba_config, field)

/* clang-format off */
static const tensor_spec tensors[] = {
    [MAMBA_NORM]      = {.columns = DIM(hidden), .type = TYPE_VECTOR, .init = INIT_NORM},
    [MAMBA_IN]        = {"mixer in", DIM(projected), DIM(hidden), .type = TYPE_MATRIX},
    [MAMBA_IN_BIAS]   = {.columns = DIM(in_bias), .type = TYPE_VECTOR},
    [MAMBA_CONV]      = {.columns = DIM(conv_weights), .taps = DIM(taps), .type = TYPE_VECTOR,
                         .init = INIT_CONV},
    [MAMBA_CONV_BIAS] = {.columns = DIM(conv_bias), .type = TYPE_VECTOR},
    [MAMBA_DT_BIAS]   = {.columns = DIM(shape.heads), .type = TYPE_FLOAT32_VECTOR},
    [MAMBA_A_LOG]     = {.columns = DIM(shape.heads), .type = TYPE_FLOAT32_VECTOR,
                         .init = INIT_A_LOG},
    [MAMBA_D]         = {.columns = DIM(shape.heads), .type = TYPE_FLOAT32_VECTOR,
                         .init = INIT_ONES},
    [MAMBA_OUT_NORM]  = {.columns = DIM(inner), .type = TYPE_VECTOR, .init = INIT_NORM},
    [MAMBA_OUT]       = {"mixer out", DIM(hidden), DIM(inner), .init = INIT_ATTENTION_OUTPUT},
    [MAMBA_OUT_BIAS]  = {.columns = DIM(out_bias), .type = TYPE_VECTOR},
};
/* clang-format on */

/* ---- config.json --------------------------------------------------------------------------- */

static size_t read_size(config_reader *reader, mamba_size which, size_t least, size_t most) {
    bool is_older = which.older_key && json_member(reader->root, which.older_key);
    return config_size(reader, is_older ? which.older_key : which.key, which.usual, least, most);
}

static size_t read_expanded_head(config_reader *reader, size_t heads) {
    size_t inner = reader->model->hidden * config_size(reader, "mamba_expand", 2, 1, 64);
    if (inner % heads == 0 && inner / heads <= MAX_HEAD_SIZE)
        return inner / heads;
    reader_fail(&reader->json, BERTH_INVALID,
                "the %zu Mamba heads must divide mamba_expand * hidden_size (%zu) into equal parts "
                "of at most %d",
                heads, inner, MAX_HEAD_SIZE);
    return 1;
}

/* Python writes a bare Infinity, transformers 5 an object, and strict JSON a huge number. */
static bool is_infinity(json_object *value) {
    const char *spelt = json_object_get_string(json_member(value, "__float__"));
    return spelt ? strcmp(spelt, "Infinity") == 0 : json_object_get_double(value) >= FLT_MAX;
}

/* transformers clamps the time step in prefill but not in decode, so no other limit has a meaning.
 */
static void refuse_time_step_limit(config_reader *reader) {
    const char *key =
        json_member(reader->root, "mamba_dt_limit") ? "mamba_dt_limit" : "time_step_limit";
    json_object *limits = reader_array(&reader->json, reader->root, key);
    int64_t least = 0;
    if (limits && (json_length(limits) != 2 ||
                   !json_whole_number(json_object_array_get_idx(limits, 0), &least) || least != 0 ||
                   !is_infinity(json_object_array_get_idx(limits, 1))))
        reader_fail(&reader->json, BERTH_UNSUPPORTED, "%s must be [0, Infinity]", key);
}

static void read_mamba(config_reader *reader, const void *its_rules, void *config) {
    const mamba_rules *rules = its_rules;
    mamba_config *self = config;
    recurrent_shape *shape = &self->shape;
    config_require_activation(reader, "mamba_hidden_act", "silu");
    refuse_time_step_limit(reader);
    shape->heads = read_size(reader, rules->heads, 1, MAX_RECURRENT_HEADS);
    shape->key_heads = read_size(reader, rules->groups, 1, MAX_RECURRENT_HEADS);
    shape->key_size = read_size(reader, rules->state_size, 1, MAX_HEAD_SIZE);
    shape->value_size = rules->head_size.key ? read_size(reader, rules->head_size, 1, MAX_HEAD_SIZE)
                                             : read_expanded_head(reader, shape->heads);
    recurrent_shape_finish(reader, shape, rules->heads.key, rules->groups.key);
    self->taps = read_size(reader, rules->taps, 2, MAX_CONV_TAPS);
    self->hidden = reader->model->hidden;
    self->inner = shape->heads * shape->value_size;
    self->channels = self->inner + 2 * shape->key_heads * shape->key_size;
    self->projected = self->inner + self->channels + shape->heads;
    self->conv_weights = self->channels * self->taps;
    bool is_own = rules->conv_bias_key && !json_member(reader->root, "mamba_conv_bias");
    if (config_flag(reader,
                    (config_switch){is_own ? rules->conv_bias_key : "mamba_conv_bias", true}))
        self->conv_bias = self->channels;
    if (config_flag(reader, rules->bias)) {
        self->in_bias = self->projected;
        self->out_bias = self->hidden;
    }
}

/* ---- Operations ---------------------------------------------------------------------------- */

static void build_mamba(graph_builder *graph, const void *config) {
    const mamba_config *self = config;
    size_t groups = self->shape.key_heads, inner = self->inner;
    activations given = builder_project(graph, graph->hidden, builder_norm(graph, MAMBA_NORM),
                                        builder_matrix(graph, MAMBA_IN, MAMBA_IN_BIAS));
    activations x = build_conv(
        graph,
        (conv_op){.inputs = {{contiguous_values(given, inner, self->channels), self->channels}},
                  .channels = self->channels,
                  .taps = self->taps,
                  .weights = builder_vector(graph, MAMBA_CONV),
                  .bias = builder_vector(graph, MAMBA_CONV_BIAS)});
    discretize_op inputs = {
        .shape = self->shape,
        .given_keys = builder_columns(x, inner),
        .given_queries = builder_columns(x, inner + groups * self->shape.key_size),
        .dt = contiguous_values(given, inner + self->channels, self->shape.heads),
        .dt_bias = builder_vector(graph, MAMBA_DT_BIAS),
        .a_log = builder_vector(graph, MAMBA_A_LOG)};
    activations mixed = build_recurrence(graph, inputs, x, builder_vector(graph, MAMBA_D));
    builder_add(graph, (op){.kind = OP_GATE,
                            .gate = {GATE_SILU_THEN_NORM, mixed, contiguous_values(given, 0, inner),
                                     groups, inner / groups, builder_norm(graph, MAMBA_OUT_NORM)}});
    builder_add_residual(graph, builder_matrix(graph, MAMBA_OUT, MAMBA_OUT_BIAS), mixed);
}

const layer_part mamba2_part = {.block = BLOCK_RECURRENT,
                                .tensors = tensors,
                                .tensor_count = COUNT_OF(tensors),
                                .config_bytes = sizeof(mamba_config),
                                .read = read_mamba,
                                .build = build_mamba};
