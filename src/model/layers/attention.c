#include "model/layers/attention.h"

#include <math.h>
#include <string.h>

#include "model/builder.h"
#include "model/config_reader.h"

enum { MAX_HEADS = 4096 };

typedef struct attention_config {
    size_t heads, kv_heads, head_size;
    size_t hidden, queries, keys;
    size_t query_rows; /* of q_proj: the queries, and any gates */
    size_t query_bias, key_bias, output_bias, query_norm, key_norm, sinks; /* widths; 0 for none */
    bool norm_per_head;
    float clip, scale;
    uint32_t windows[MAX_LAYERS]; /* 0 for full attention */
} attention_config;

#define DIM(field) DIMENSION(attention_config, field)

/* K and V keep at least 8 bits: they are small, and their error affects every later token. */
/* clang-format off */
static const tensor_spec tensors[] = {
    [ATTENTION_NORM]        = {.columns = DIM(hidden), .type = TYPE_VECTOR, .init = INIT_NORM},
    [ATTENTION_QUERY]       = {"qkv", DIM(query_rows), DIM(hidden), .type = TYPE_MATRIX},
    [ATTENTION_KEY]         = {"key", DIM(keys), DIM(hidden), .type = TYPE_SENSITIVE_MATRIX},
    [ATTENTION_VALUE]       = {"value", DIM(keys), DIM(hidden), .type = TYPE_SENSITIVE_MATRIX},
    [ATTENTION_OUTPUT]      = {"output", DIM(hidden), DIM(queries), .init = INIT_ATTENTION_OUTPUT},
    [ATTENTION_QUERY_BIAS]  = {.columns = DIM(query_bias), .type = TYPE_VECTOR},
    [ATTENTION_KEY_BIAS]    = {.columns = DIM(key_bias), .type = TYPE_VECTOR},
    [ATTENTION_VALUE_BIAS]  = {.columns = DIM(key_bias), .type = TYPE_VECTOR},
    [ATTENTION_OUTPUT_BIAS] = {.columns = DIM(output_bias), .type = TYPE_VECTOR},
    [ATTENTION_QUERY_NORM]  = {.columns = DIM(query_norm), .type = TYPE_VECTOR, .init = INIT_NORM},
    [ATTENTION_KEY_NORM]    = {.columns = DIM(key_norm), .type = TYPE_VECTOR, .init = INIT_NORM},
    [ATTENTION_SINKS]       = {.columns = DIM(sinks), .type = TYPE_FLOAT32_VECTOR},
};
/* clang-format on */

const tensor_name llama_attention_names[] = {
    {"model.layers.@.input_layernorm.weight", ATTENTION_NORM, AS_LINEAR},
    {"model.layers.@.self_attn.q_proj.weight", ATTENTION_QUERY, AS_LINEAR},
    {"model.layers.@.self_attn.k_proj.weight", ATTENTION_KEY, AS_LINEAR},
    {"model.layers.@.self_attn.v_proj.weight", ATTENTION_VALUE, AS_LINEAR},
    {"model.layers.@.self_attn.o_proj.weight", ATTENTION_OUTPUT, AS_LINEAR},
    {"model.layers.@.self_attn.q_proj.bias", ATTENTION_QUERY_BIAS, AS_LINEAR},
    {"model.layers.@.self_attn.k_proj.bias", ATTENTION_KEY_BIAS, AS_LINEAR},
    {"model.layers.@.self_attn.v_proj.bias", ATTENTION_VALUE_BIAS, AS_LINEAR},
    {"model.layers.@.self_attn.o_proj.bias", ATTENTION_OUTPUT_BIAS, AS_LINEAR},
    {"model.layers.@.self_attn.q_norm.weight", ATTENTION_QUERY_NORM, AS_LINEAR},
    {"model.layers.@.self_attn.k_norm.weight", ATTENTION_KEY_NORM, AS_LINEAR},
    {"model.layers.@.self_attn.sinks", ATTENTION_SINKS, AS_LINEAR},
    {0},
};

/* ---- config.json --------------------------------------------------------------------------- */

static size_t read_window_size(json_reader *json, json_object *root, window_rule rule) {
    bool has_switch = rule != WINDOW_ALL && rule != WINDOW_EVEN;
    if (rule == WINDOW_NEVER ||
        (has_switch && !reader_boolean(json, root, "use_sliding_window", false)))
        return 0;
    bool left_out = !json_object_object_get_ex(root, "sliding_window", NULL);
    int64_t usual = has_switch ? 4096 : rule == WINDOW_EVEN ? 128 : 0;
    return (size_t)reader_integer(json, root, "sliding_window", left_out ? usual : 0, 1, INT32_MAX);
}

static void read_windows(config_reader *reader, window_rule rule, uint32_t *windows) {
    json_reader *json = &reader->json;
    size_t layers = reader->model->layers, window = read_window_size(json, reader->root, rule);
    size_t boundary = rule == WINDOW_EVEN ? layers : 0;
    if (rule == WINDOW_LATE_IF_ON || rule == WINDOW_EVEN_IF_ON)
        boundary =
            (size_t)reader_integer(json, reader->root, "max_window_layers", 28, 0, INT32_MAX);
    bool slides[MAX_LAYERS];
    for (size_t i = 0; i < layers; i++)
        slides[i] = rule >= WINDOW_EVEN_IF_ON ? i % 2 == 0 && i < boundary : i >= boundary;
    if (rule >= WINDOW_LATE_IF_ON)
        config_layer_list(reader, "layer_types", "sliding_attention", "full_attention", slides);
    for (size_t i = 0; i < layers; i++)
        windows[i] = slides[i] ? (uint32_t)window : 0;
    config_note_value(reader, "sliding_window", windows, layers * sizeof *windows);
}

static void read_heads(config_reader *reader, const attention_rules *rules,
                       attention_config *self) {
    self->hidden = reader->model->hidden;
    self->heads = config_required_size(reader, "num_attention_heads", MAX_HEADS);
    self->kv_heads = config_size(reader, "num_key_value_heads", self->heads, 1, MAX_HEADS);
    size_t usual = rules->head_size ? rules->head_size : self->hidden / self->heads;
    self->head_size = config_size(reader, "head_dim", usual, 1, MAX_WIDTH);
    self->queries = self->heads * self->head_size;
    self->query_rows = self->queries * (rules->is_gated ? 2 : 1);
    self->keys = self->kv_heads * self->head_size;
    if (self->heads % self->kv_heads != 0)
        reader_fail(&reader->json, BERTH_INVALID,
                    "num_attention_heads (%zu) is not a multiple of num_key_value_heads (%zu)",
                    self->heads, self->kv_heads);
    if (self->head_size < 2 || self->head_size > MAX_HEAD_SIZE || self->head_size % 2 != 0)
        reader_fail(&reader->json, BERTH_UNSUPPORTED,
                    "head_dim comes to %zu, but must be even and from 2 to %d", self->head_size,
                    MAX_HEAD_SIZE);
}

static void read_rope(config_reader *reader, const attention_rules *rules, size_t head_size) {
    bool rotates = rules->positions != POSITION_NONE;
    if (rules->positions == POSITION_ROPE_IF_TYPE) {
        rotates = strcmp(reader_string(&reader->json, reader->root, "position_embedding_type", ""),
                         "rope") == 0;
        config_note_value(reader, "position_embedding_type", &rotates, sizeof rotates);
    }
    if (!rotates)
        return;
    double fraction = rules->rotary_fraction;
    if (rules->rotary_key)
        fraction = (double)reader_integer(&reader->json, reader->root, rules->rotary_key,
                                          (int64_t)head_size, 2, (int64_t)head_size) /
                   (double)head_size;
    config_read_rope(reader, (rope_defaults){head_size, rules->theta, fraction,
                                             rules->positions == POSITION_MROPE, rules->scaling});
}

static void read_attention(config_reader *reader, const void *its_rules, void *config) {
    const attention_rules *rules = its_rules;
    attention_config *self = config;
    model_config *model = reader->model;
    read_heads(reader, rules, self);
    if (reader->json.status != BERTH_OK)
        return;
    if (config_flag(reader, rules->qkv_bias)) {
        self->query_bias = self->query_rows;
        self->key_bias = self->keys;
    }
    self->output_bias = config_flag(reader, rules->output_bias) ? self->hidden : 0;
    if (config_flag(reader, rules->qk_norm)) {
        self->norm_per_head = !rules->qk_norm_is_whole;
        self->query_norm = self->norm_per_head ? self->head_size : self->queries;
        self->key_norm = self->norm_per_head ? self->head_size : self->keys;
    }
    self->sinks = rules->has_sinks ? self->heads : 0;
    self->clip = config_positive(reader, rules->clip_key, 0);
    self->scale = config_positive(reader, rules->scale_key,
                                  rules->scale_key ? 1 : 1 / sqrt((double)self->head_size));
    read_rope(reader, rules, self->head_size);
    read_windows(reader, rules->windows, self->windows);
    position_cost cost = {4 * self->queries, 2 * self->keys};
    add_position_cost(&model->attending, config_part_layers(reader), cost);
    for (size_t layer = 0; layer < model->layers; layer++) {
        model->reach = size_max(model->reach, self->windows[layer]);
        add_position_cost(&model->reaching, reader->in_layer[layer] && self->windows[layer], cost);
    }
}

/* ---- Operations ---------------------------------------------------------------------------- */

static void build_output_gate(graph_builder *graph, const attention_config *self, activations gated,
                              activations attended) {
    uint32_t size = (uint32_t)self->head_size;
    builder_add(graph, (op){.kind = OP_GATE,
                            .gate = {.kind = GATE_SIGMOID,
                                     .values = attended,
                                     .gates = {builder_columns(gated, size), size, 2 * size},
                                     .groups = self->heads,
                                     .width = size}});
}

static void build_attention(graph_builder *graph, const void *config) {
    const attention_config *self = config;
    size_t window = self->windows[graph->layer];
    cache_need need = {window ? &sliding_window_cache : &full_attention_cache, window};
    kv_layer cache = builder_kv_layer(graph, need, self->kv_heads, self->head_size);
    activations queries = builder_rows(graph, self->queries);
    activations keys = builder_rows(graph, self->keys);
    activations values = builder_rows(graph, self->keys);
    activations attended = builder_rows(graph, self->queries);
    bool is_gated = self->query_rows > self->queries;
    activations gated = is_gated ? builder_rows(graph, self->query_rows) : (activations){0};

    builder_linear(
        graph, (linear_op){.input = graph->hidden,
                           .norm = builder_norm(graph, ATTENTION_NORM),
                           .part_count = 3,
                           .parts = {builder_matrix(graph, ATTENTION_QUERY, ATTENTION_QUERY_BIAS),
                                     builder_matrix(graph, ATTENTION_KEY, ATTENTION_KEY_BIAS),
                                     builder_matrix(graph, ATTENTION_VALUE, ATTENTION_VALUE_BIAS)},
                           .outputs = {is_gated ? gated : queries, keys, values},
                           .scale = 1});
    builder_add(graph, (op){.kind = OP_ROPE,
                            .rope = {.queries = queries,
                                     .keys = keys,
                                     .values = values,
                                     .cos_sin = graph->cos_sin,
                                     .gated_queries = gated,
                                     .pairs = graph->model->rope.pairs,
                                     .heads = self->heads,
                                     .query_norm = builder_norm(graph, ATTENTION_QUERY_NORM),
                                     .key_norm = builder_norm(graph, ATTENTION_KEY_NORM),
                                     .norm_per_head = self->norm_per_head,
                                     .clip = self->clip,
                                     .cache = cache}});
    builder_add(graph, (op){.kind = OP_ATTENTION,
                            .attention = {.queries = queries,
                                          .output = attended,
                                          .heads = self->heads,
                                          .window = window,
                                          .scale = self->scale,
                                          .cache = cache,
                                          .sinks = builder_vector(graph, ATTENTION_SINKS)}});
    if (is_gated)
        build_output_gate(graph, self, gated, attended);
    builder_add_residual(graph, builder_matrix(graph, ATTENTION_OUTPUT, ATTENTION_OUTPUT_BIAS),
                         attended);
}

const layer_part attention_part = {.block = BLOCK_ATTENTION,
                                   .tensors = tensors,
                                   .tensor_count = COUNT_OF(tensors),
                                   .config_bytes = sizeof(attention_config),
                                   .read = read_attention,
                                   .build = build_attention};
