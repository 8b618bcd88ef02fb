#include "model/layers/latent_attention.h"

#include <math.h>
#include <string.h>

#include "model/builder.h"
#include "model/config_reader.h"

enum { MAX_HEADS = 4096, MOST_SCORE_ROWS = 128 };

/* Of the norms inside the part, whatever rms_norm_eps is, as in transformers. */
static const float inner_epsilon = 1e-6F;

typedef struct latent_config {
    size_t hidden, heads;
    size_t key_size, rotary, value_size; /* of a head: the first two make its query and its key */
    size_t latent, cached;               /* the second: with the rotary key */
    size_t query_rank;                   /* 0 if the queries come straight from the hidden state */
    size_t plain_queries, queries, expanded, values; /* in all heads */
    size_t query_bias, cached_bias, output_bias;     /* widths; 0 for none */
    size_t index_heads, index_size, index_queries;   /* 0 for no indexer */
    bool turns_neighbours, index_turns_neighbours;
    float scale;
} latent_config;

#define DIM(field) DIMENSION(latent_config, field)

/* clang-format off */
enum {
    NORM, QUERY, QUERY_DOWN, QUERY_NORM, QUERY_UP, KV_DOWN, KV_NORM, KV_UP, OUTPUT,
    QUERY_BIAS, KV_BIAS, OUTPUT_BIAS,
    INDEX_QUERY, INDEX_KEY, INDEX_NORM, INDEX_BIAS, INDEX_WEIGHTS
};

/* What makes or reads the cache keeps at least 8 bits: its error affects every later token. */
static const tensor_spec tensors[] = {
    [NORM]          = {.columns = DIM(hidden), .type = TYPE_VECTOR, .init = INIT_NORM},
    [QUERY]         = {"qkv", DIM(plain_queries), DIM(hidden), .type = TYPE_MATRIX},
    [QUERY_DOWN]    = {"qkv", DIM(query_rank), DIM(hidden), .type = TYPE_SENSITIVE_MATRIX},
    [QUERY_NORM]    = {.columns = DIM(query_rank), .type = TYPE_VECTOR, .init = INIT_NORM},
    [QUERY_UP]      = {"query up", DIM(queries), DIM(query_rank), .type = TYPE_MATRIX},
    [KV_DOWN]       = {"latent", DIM(cached), DIM(hidden), .type = TYPE_SENSITIVE_MATRIX},
    [KV_NORM]       = {.columns = DIM(latent), .type = TYPE_VECTOR, .init = INIT_NORM},
    [KV_UP]         = {"latent up", DIM(expanded), DIM(latent), .type = TYPE_SENSITIVE_MATRIX},
    [OUTPUT]        = {"output", DIM(hidden), DIM(values), .init = INIT_ATTENTION_OUTPUT},
    [QUERY_BIAS]    = {.columns = DIM(query_bias), .type = TYPE_VECTOR},
    [KV_BIAS]       = {.columns = DIM(cached_bias), .type = TYPE_VECTOR},
    [OUTPUT_BIAS]   = {.columns = DIM(output_bias), .type = TYPE_VECTOR},
    [INDEX_QUERY]   = {"index query", DIM(index_queries), DIM(query_rank),
                       .type = TYPE_SENSITIVE_MATRIX, .is_extra = true},
    [INDEX_KEY]     = {"index key", DIM(index_size), DIM(hidden), .type = TYPE_SENSITIVE_MATRIX,
                       .is_extra = true},
    [INDEX_NORM]    = {.columns = DIM(index_size), .type = TYPE_FLOAT32_VECTOR, .init = INIT_NORM,
                       .is_extra = true},
    [INDEX_BIAS]    = {.columns = DIM(index_size), .type = TYPE_FLOAT32_VECTOR, .is_extra = true},
    [INDEX_WEIGHTS] = {"index weights", DIM(index_heads), DIM(hidden), .type = TYPE_STEERING_MATRIX,
                       .is_extra = true},
};
/* clang-format on */

const tensor_name latent_attention_names[] = {
    {"model.layers.@.input_layernorm.weight", NORM, AS_LINEAR},
    {"model.layers.@.self_attn.q_proj.weight", QUERY, AS_LINEAR},
    {"model.layers.@.self_attn.q_a_proj.weight", QUERY_DOWN, AS_LINEAR},
    {"model.layers.@.self_attn.q_a_layernorm.weight", QUERY_NORM, AS_LINEAR},
    {"model.layers.@.self_attn.q_b_proj.weight", QUERY_UP, AS_LINEAR},
    {"model.layers.@.self_attn.kv_a_proj_with_mqa.weight", KV_DOWN, AS_LINEAR},
    {"model.layers.@.self_attn.kv_a_layernorm.weight", KV_NORM, AS_LINEAR},
    {"model.layers.@.self_attn.kv_b_proj.weight", KV_UP, AS_LINEAR},
    {"model.layers.@.self_attn.o_proj.weight", OUTPUT, AS_LINEAR},
    {"model.layers.@.self_attn.q_a_proj.bias", QUERY_BIAS, AS_LINEAR},
    {"model.layers.@.self_attn.kv_a_proj_with_mqa.bias", KV_BIAS, AS_LINEAR},
    {"model.layers.@.self_attn.o_proj.bias", OUTPUT_BIAS, AS_LINEAR},
    {"model.layers.@.self_attn.indexer.wq_b.weight", INDEX_QUERY, AS_LINEAR},
    {"model.layers.@.self_attn.indexer.wk.weight", INDEX_KEY, AS_LINEAR},
    {"model.layers.@.self_attn.indexer.k_norm.weight", INDEX_NORM, AS_LINEAR},
    {"model.layers.@.self_attn.indexer.k_norm.bias", INDEX_BIAS, AS_LINEAR},
    {"model.layers.@.self_attn.indexer.weights_proj.weight", INDEX_WEIGHTS, AS_LINEAR},
    {0},
};

/* ---- config.json --------------------------------------------------------------------------- */

/* By indexer_types; or else by index_topk_pattern, as such a list or as letters; or else by
 * index_topk_freq. */
static void read_sharing_layers(config_reader *reader, bool *shares) {
    static const char key[] = "index_topk_pattern";
    json_reader *json = &reader->json;
    size_t layers = reader->model->layers;
    if (config_layer_list(reader, "indexer_types", "shared", "full", shares))
        return;
    json_object *pattern = json_member(reader->root, key);
    if (json_object_is_type(pattern, json_type_string)) {
        const char *letters = json_object_get_string(pattern);
        if (strlen(letters) != layers || strspn(letters, "FS") != layers)
            reader_fail(json, BERTH_INVALID,
                        "%s must have an F or an S for each of %zu layers, but is \"%.520s\"", key,
                        layers, letters);
        for (size_t layer = 0; json->status == BERTH_OK && layer < layers; layer++)
            shares[layer] = letters[layer] == 'S';
    } else if (!config_layer_list(reader, key, "shared", "full", shares)) {
        int64_t period = reader_integer(json, reader->root, "index_topk_freq", 1, 0, INT32_MAX);
        int64_t offset =
            reader_integer(json, reader->root, "index_skip_topk_offset", 2, 0, INT32_MAX);
        for (int64_t layer = offset; period > 1 && layer < (int64_t)layers; layer++)
            shares[layer] = (layer - offset + 1) % period != 0;
    }
}

static void read_indexer(config_reader *reader, const latent_rules *rules, latent_config *self) {
    model_config *model = reader->model;
    self->index_heads =
        config_size(reader, "index_n_heads", rules->index_heads, 1, MAX_INDEX_HEADS);
    self->index_size = config_size(reader, "index_head_dim", 128, self->rotary, MAX_INDEX_KEY);
    self->index_queries = self->index_heads * self->index_size;
    self->index_turns_neighbours = config_flag(
        reader, (config_switch){"indexer_rope_interleave", rules->index_turns_neighbours});
    model->picked_positions = config_size(reader, "index_topk", 2048, 1, MAX_POSITIONS);
    if (self->query_rank == 0)
        reader_fail(&reader->json, BERTH_INVALID, "q_lora_rank is null, but the indexer needs it");
    if (rules->shares_picks)
        read_sharing_layers(reader, reader->lacks_extras);
    config_note_value(reader, "indexer_types", reader->lacks_extras, model->layers);
    if (reader->lacks_extras[0])
        reader_fail(&reader->json, BERTH_INVALID,
                    "indexer_types makes the first layer shared, but no indexer comes before it");
    model->reach = model->picked_positions;
    model->reaching = model->attending;
    for (size_t layer = 0; layer < model->layers; layer++)
        add_position_cost(&model->attending, !reader->lacks_extras[layer],
                          (position_cost){2 * self->index_queries, self->index_size});
}

static void read_sizes(config_reader *reader, const latent_rules *rules, latent_config *self) {
    bool is_left_out = !json_object_object_get_ex(reader->root, "q_lora_rank", NULL);
    self->hidden = reader->model->hidden;
    self->heads = config_required_size(reader, "num_attention_heads", MAX_HEADS);
    self->query_rank =
        config_size(reader, "q_lora_rank", is_left_out ? rules->query_rank : 0, 1, MAX_WIDTH);
    self->latent = config_size(reader, "kv_lora_rank", 512, 1, MAX_HEAD_SIZE);
    self->rotary = config_size(reader, "qk_rope_head_dim", 64, 2, MAX_LATENT_KEY - MAX_HEAD_SIZE);
    self->key_size = config_size(reader, "qk_nope_head_dim", rules->key_size, 1, MAX_HEAD_SIZE);
    self->value_size = config_size(reader, "v_head_dim", rules->value_size, 1, MAX_HEAD_SIZE);
    if (self->rotary % 2 != 0)
        reader_fail(&reader->json, BERTH_INVALID, "qk_rope_head_dim is %zu, but must be even",
                    self->rotary);
    self->cached = self->latent + self->rotary;
    self->queries = self->heads * (self->key_size + self->rotary);
    self->plain_queries = self->query_rank ? 0 : self->queries;
    self->expanded = self->heads * (self->key_size + self->value_size);
    self->values = self->heads * self->value_size;
}

static void read_latent_attention(config_reader *reader, const void *its_rules, void *config) {
    const latent_rules *rules = its_rules;
    latent_config *self = config;
    model_config *model = reader->model;
    read_sizes(reader, rules, self);
    if (reader->json.status != BERTH_OK)
        return;
    if (config_flag(reader, (config_switch){"attention_bias", false})) {
        self->query_bias = self->query_rank;
        self->cached_bias = self->cached;
        self->output_bias = self->hidden;
    }
    self->turns_neighbours = config_flag(reader, (config_switch){"rope_interleave", true});
    config_read_rope(reader, (rope_defaults){.head_size = self->rotary, .theta = 1e4});
    self->scale = (float)(model->rope.score_scale / sqrt((double)(self->key_size + self->rotary)));
    config_note_value(reader, "mscale_all_dim", &self->scale, sizeof self->scale);
    position_cost cost = {self->heads * 2 * (self->cached + self->latent), self->cached};
    add_position_cost(&model->attending, model->layers, cost);
    if (rules->index_heads)
        read_indexer(reader, rules, self);
}

/* ---- Operations ---------------------------------------------------------------------------- */

static rms_norm inner_norm(const graph_builder *graph, size_t tensor) {
    return (rms_norm){builder_vector(graph, tensor), inner_epsilon, 0};
}

/* Gives the matrix new rows for its output, in a matmul that may have others. */
static activations add_part(graph_builder *graph, linear_op *job, size_t tensor, size_t bias) {
    matrix weights = job->parts[job->part_count] = builder_matrix(graph, tensor, bias);
    return job->outputs[job->part_count++] = builder_rows(graph, weights.rows);
}

typedef struct projected {
    activations queries, keys;
    activations index_queries, index_keys, index_weights; /* if the layer has an indexer */
} projected;

static projected build_projections(graph_builder *graph, const latent_config *self, bool indexes) {
    projected made = {0};
    rms_norm norm = builder_norm(graph, NORM);
    linear_op down = {.input = graph->hidden, .norm = norm, .scale = 1};
    made.queries = add_part(graph, &down, self->query_rank ? QUERY_DOWN : QUERY, QUERY_BIAS);
    made.keys = add_part(graph, &down, KV_DOWN, KV_BIAS);
    if (indexes) {
        made.index_keys = add_part(graph, &down, INDEX_KEY, NO_TENSOR);
        made.index_weights = builder_project(graph, graph->hidden, norm,
                                             builder_matrix(graph, INDEX_WEIGHTS, NO_TENSOR));
    }
    builder_linear(graph, down);
    if (self->query_rank == 0)
        return made;
    linear_op up = {.input = made.queries, .norm = inner_norm(graph, QUERY_NORM), .scale = 1};
    made.queries = add_part(graph, &up, QUERY_UP, NO_TENSOR);
    if (indexes)
        made.index_queries = add_part(graph, &up, INDEX_QUERY, NO_TENSOR);
    builder_linear(graph, up);
    return made;
}

/* The scores' two constant factors are left out, since only their order matters. */
static void build_indexer(graph_builder *graph, const latent_config *self, const projected *given,
                          const attention_op *attention) {
    const step_limits *limits = graph->memory.limits;
    kv_layer cache = builder_latent_layer(graph, self->index_size);
    builder_add(graph, (op){.kind = OP_LATENT_ROPE,
                            .latent_rope = {.keys = given->index_keys,
                                            .cos_sin = graph->cos_sin,
                                            .normed = self->index_size,
                                            .norm = inner_norm(graph, INDEX_NORM),
                                            .norm_bias = builder_vector(graph, INDEX_BIAS),
                                            .pairs = self->rotary / 2,
                                            .turns_neighbours = self->index_turns_neighbours,
                                            .heads = self->index_heads,
                                            .rotary = given->index_queries,
                                            .rotary_stride = self->index_size,
                                            .queries = given->index_queries,
                                            .cache = cache}});
    size_t rows = size_min(limits->rows, MOST_SCORE_ROWS);
    area scores = builder_area(graph, rows, limits->sequence_pages * PAGE_TOKENS);
    builder_add(graph, (op){.kind = OP_PICK,
                            .pick = {.queries = given->index_queries,
                                     .weights = given->index_weights,
                                     .heads = self->index_heads,
                                     .cache = cache,
                                     .scores = builder_rows_at(graph, scores),
                                     .score_rows = rows,
                                     .picks = attention->picks,
                                     .spoiled = attention->queries}});
}

/* Each head's query as the cached lines want it: absorbed, and then its rotary part. */
static void build_queries(graph_builder *graph, const latent_config *self, const projected *given,
                          const attention_op *attention) {
    builder_add(graph, (op){.kind = OP_ABSORB,
                            .per_head = {.weights = builder_matrix(graph, KV_UP, NO_TENSOR),
                                         .heads = self->heads,
                                         .head_rows = self->key_size + self->value_size,
                                         .rows = self->key_size,
                                         .input = given->queries,
                                         .output = attention->queries,
                                         .input_stride = self->key_size + self->rotary,
                                         .output_stride = self->cached}});
    builder_add(graph,
                (op){.kind = OP_LATENT_ROPE,
                     .latent_rope = {.keys = given->keys,
                                     .cos_sin = graph->cos_sin,
                                     .normed = self->latent,
                                     .norm = inner_norm(graph, KV_NORM),
                                     .first_turned = self->latent,
                                     .pairs = self->rotary / 2,
                                     .turns_neighbours = self->turns_neighbours,
                                     .heads = self->heads,
                                     .rotary = builder_columns(given->queries, self->key_size),
                                     .rotary_stride = self->key_size + self->rotary,
                                     .queries = attention->queries,
                                     .cache = attention->cache}});
}

static void build_latent_attention(graph_builder *graph, const void *config) {
    const latent_config *self = config;
    bool indexes = builder_vector(graph, INDEX_NORM) != NULL;
    projected given = build_projections(graph, self, indexes);
    attention_op attention = {.heads = self->heads,
                              .scale = self->scale,
                              .cache = builder_latent_layer(graph, self->cached),
                              .latent = self->latent};
    attention.queries = builder_rows(graph, self->heads * self->cached);
    attention.output = builder_rows(graph, self->heads * self->latent);
    if (self->index_heads)
        attention.picks = (position_lists){builder_scratch_at(graph, graph->scratch.picks),
                                           graph->scratch.most_picks};
    build_queries(graph, self, &given, &attention);
    if (indexes)
        build_indexer(graph, self, &given, &attention);
    builder_add(graph, (op){.kind = OP_ATTENTION, .attention = attention});

    activations values = builder_rows(graph, self->heads * expand_room(self->value_size));
    builder_add(graph, (op){.kind = OP_EXPAND,
                            .per_head = {.weights = builder_matrix(graph, KV_UP, NO_TENSOR),
                                         .heads = self->heads,
                                         .head_rows = self->key_size + self->value_size,
                                         .first_row = self->key_size,
                                         .rows = self->value_size,
                                         .input = attention.output,
                                         .output = values,
                                         .input_stride = self->latent,
                                         .output_stride = self->value_size}});
    builder_add_residual(graph, builder_matrix(graph, OUTPUT, OUTPUT_BIAS), values);
}

const layer_part latent_attention_part = {.block = BLOCK_ATTENTION,
                                          .tensors = tensors,
                                          .tensor_count = COUNT_OF(tensors),
                                          .config_bytes = sizeof(latent_config),
                                          .read = read_latent_attention,
                                          .build = build_latent_attention};
