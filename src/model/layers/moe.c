#include "model/layers/moe.h"

#include "model/builder.h"
#include "model/config_reader.h"

typedef struct moe_config {
    size_t hidden, experts, width;
    size_t row; /* the width of a routed expert's input and output */
    size_t up;  /* the rows of its up matrix */
    /* Widths; 0 for none. */
    size_t gate, up_bias, down_bias, latent, router_bias, logit_bias;
    size_t shared_width, shared_gate, shared_scores;
    router_config router;
    clamped_swiglu clamp;
} moe_config;

#define DIM(field) DIMENSION(moe_config, field)

/* GLM's router biases lie near 7 and differ by less than bfloat16 can tell. */
/* clang-format off */
static const tensor_spec tensors[] = {
    [MOE_NORM]         = {.columns = DIM(hidden), .type = TYPE_VECTOR, .init = INIT_NORM},
    [MOE_ROUTER]       = {"router", DIM(experts), DIM(hidden), .type = TYPE_STEERING_MATRIX},
    [MOE_ROUTER_BIAS]  = {.columns = DIM(router_bias), .type = TYPE_FLOAT32_VECTOR,
                          .is_buffer = true},
    [MOE_LOGIT_BIAS]   = {.columns = DIM(logit_bias), .type = TYPE_FLOAT32_VECTOR},
    [MOE_SHARED_GATE]  = {"shared up", DIM(shared_gate), DIM(hidden), .type = TYPE_MATRIX},
    [MOE_SHARED_UP]    = {"shared up", DIM(shared_width), DIM(hidden), .type = TYPE_MATRIX},
    [MOE_SHARED_DOWN]  = {"shared down", DIM(hidden), DIM(shared_width), .type = TYPE_MATRIX},
    [MOE_SHARED_SCORE] = {"router", DIM(shared_scores), DIM(hidden), .type = TYPE_STEERING_MATRIX},
    [MOE_TO_LATENT]    = {"to latent", DIM(latent), DIM(hidden), .type = TYPE_SENSITIVE_MATRIX},
    [MOE_FROM_LATENT]  = {"from latent", DIM(hidden), DIM(latent), .type = TYPE_SENSITIVE_MATRIX},
    [MOE_EXPERT_GATE]  = {"experts up", DIM(gate), DIM(row), .per_expert = true},
    [MOE_EXPERT_UP]    = {"experts up", DIM(up), DIM(row), .per_expert = true},
    [MOE_EXPERT_DOWN]  = {"experts down", DIM(row), DIM(width), .per_expert = true},
    [MOE_EXPERT_UP_BIAS]   = {.columns = DIM(up_bias), .type = TYPE_VECTOR, .per_expert = true},
    [MOE_EXPERT_DOWN_BIAS] = {.columns = DIM(down_bias), .type = TYPE_VECTOR, .per_expert = true},
};
/* clang-format on */

/* ---- config.json --------------------------------------------------------------------------- */

static size_t read_expert_count(config_reader *reader, const moe_rules *rules) {
    const char *key =
        json_member(reader->root, "num_local_experts") ? "num_local_experts" : rules->count_key;
    if (!json_member(reader->root, key))
        reader_fail(&reader->json, BERTH_INVALID, "%s or num_local_experts is missing", key);
    bool may_be_dense = rules->layers == MOE_BY_STEP || rules->layers == MOE_IN_ALL_IF_ANY;
    return config_size(reader, key, 0, may_be_dense ? 0 : 1, MAX_EXPERTS);
}

/* Says whether any layer has experts. */
static bool read_layers(config_reader *reader, const moe_rules *rules, size_t experts) {
    json_reader *json = &reader->json;
    moe_layer_rule rule = rules->layers;
    size_t layers = reader->model->layers, step = 1, first = 0;
    json_object *dense = NULL;
    bool is_listed = rule == MOE_AS_LISTED && config_layer_list(reader, "mlp_layer_types", "sparse",
                                                                "dense", reader->in_layer);
    if (rule >= MOE_AFTER_FIRST_DENSE && !is_listed)
        first =
            (size_t)reader_integer(json, reader->root, "first_k_dense_replace",
                                   (int64_t)size_max(rules->usual.dense_layers, 1), 0, INT32_MAX);
    if (rule >= MOE_AFTER_FIRST_DENSE &&
        reader_integer(json, reader->root, "moe_layer_freq", 1, 0, INT32_MAX) != 1)
        reader_fail(json, BERTH_UNSUPPORTED, "a moe_layer_freq other than 1 is not supported");
    if (rule == MOE_BY_STEP) {
        step = (size_t)reader_integer(json, reader->root, "decoder_sparse_step", 1, 1, INT32_MAX);
        dense = reader_array(json, reader->root, "mlp_only_layers");
    }
    for (size_t layer = 0; layer < layers; layer++)
        reader->in_layer[layer] &= experts > 0 && layer >= first && (layer + 1) % step == 0;
    for (size_t i = 0; i < json_length(dense); i++) {
        int64_t layer = 0;
        if (!json_whole_number(json_object_array_get_idx(dense, i), &layer))
            reader_fail(json, BERTH_INVALID, "mlp_only_layers must list layer numbers");
        else if (layer >= 0 && (size_t)layer < layers)
            reader->in_layer[layer] = false;
    }
    config_note_value(reader,
                      rule == MOE_BY_STEP ? "mlp_only_layers or decoder_sparse_step"
                                          : "first_k_dense_replace or mlp_layer_types",
                      reader->in_layer, layers);
    bool any = false;
    for (size_t layer = 0; layer < layers; layer++)
        any |= reader->model->has_experts[layer] = reader->in_layer[layer];
    return any;
}

static void read_sigmoid_router(config_reader *reader, const moe_rules *rules, moe_config *self) {
    router_config *router = &self->router;
    self->router_bias = self->experts;
    router->is_sigmoid = true;
    router->scale = 1;
    router->groups = router->top_groups = 1;
    config_allow_only(reader, "scoring_func", "sigmoid");
    config_allow_only(reader, "topk_method", "noaux_tc");
    if (rules->router == ROUTER_UNGROUPED_SIGMOID)
        return;
    moe_defaults usual = rules->usual;
    router->scale =
        config_positive(reader, "routed_scaling_factor", usual.scale > 0 ? usual.scale : 1);
    router->groups = reader->model->expert_groups =
        config_size(reader, "n_group", size_max(usual.groups, 1), 1, MAX_EXPERT_GROUPS);
    router->top_groups =
        config_size(reader, "topk_group", size_min(size_max(usual.top_groups, 1), router->groups),
                    1, router->groups);
    size_t group_size = self->experts / router->groups;
    if (self->experts % router->groups != 0 || group_size < 2)
        reader_fail(&reader->json, BERTH_INVALID,
                    "n_group (%zu) must divide the %zu experts into equal groups of two or more",
                    router->groups, self->experts);
    if (router->top_groups * group_size < router->per_token)
        reader_fail(&reader->json, BERTH_INVALID,
                    "topk_group (%zu) leaves %zu experts, but num_experts_per_tok is %zu",
                    router->top_groups, router->top_groups * group_size, router->per_token);
}

static void read_activation(config_reader *reader, activation_rule rule, moe_config *self) {
    self->up = self->width;
    if (rule == ACTIVATION_SWIGLU) {
        self->gate = self->width;
        self->shared_gate = self->shared_width;
    } else if (rule == ACTIVATION_CLAMPED) {
        self->up = self->up_bias = 2 * self->width;
        self->down_bias = self->row;
        self->clamp.limit = config_positive(reader, "swiglu_limit", 7);
        self->clamp.alpha = config_positive(reader, "swiglu_alpha", 1.702);
    } else {
        config_require_activation(reader, "mlp_hidden_act", "relu2");
        if (config_flag(reader, (config_switch){"mlp_bias", false}))
            reader_fail(&reader->json, BERTH_UNSUPPORTED,
                        "mlp_bias is not supported beside experts");
    }
}

static void read_moe(config_reader *reader, const void *its_rules, void *config) {
    const moe_rules *rules = its_rules;
    model_config *model = reader->model;
    moe_config *self = config;
    size_t experts = read_expert_count(reader, rules);
    if (!read_layers(reader, rules, experts))
        return;
    self->hidden = model->hidden;
    self->experts = self->router.experts = model->experts = experts;
    self->router.per_token = model->per_token = config_required_size(
        reader, "num_experts_per_tok", size_min(experts, MAX_EXPERTS_PER_TOKEN));
    self->width = config_required_size(reader, rules->width_key, MAX_WIDTH);
    self->router.renormalize = config_flag(reader, rules->renormalize);
    self->logit_bias = rules->router == ROUTER_BIASED_SOFTMAX ? experts : 0;
    if (rules->router >= ROUTER_UNGROUPED_SIGMOID)
        read_sigmoid_router(reader, rules, self);
    self->shared_scores = rules->shared == SHARED_GATED;
    if (rules->shared_width_key)
        self->shared_width = config_required_size(reader, rules->shared_width_key, MAX_WIDTH);
    else if (rules->shared != SHARED_NONE)
        self->shared_width =
            self->width * config_size(reader, "n_shared_experts", 1, 1, MAX_WIDTH / self->width);
    if (rules->latent_key)
        self->latent = config_size(reader, rules->latent_key, 0, 1, MAX_WIDTH);
    self->row = self->latent ? self->latent : self->hidden;
    read_activation(reader, rules->activation, self);
}

/* ---- Operations ---------------------------------------------------------------------------- */

/* With several ranks, an accelerator does the all-to-all by itself, in room of its own. */
static bool device_dispatches(const graph_builder *graph) {
    return graph->memory.weights->ranks > 1 && has_own_memory(graph->memory.device);
}

/* In the worst case every rank's choices come to one. Room for that would grow with the ranks, so
 * there is room for a good deal more than an even share, and the rest waits for another round. */
static size_t room_for_incoming_rows(size_t ranks, size_t choices) {
    return size_min((ranks - 1) * choices, choices + choices / 2) + ranks;
}

/* It comes first in the part's scratch, so it is in the same place in every layer. */
static dispatch_layout lay_out_dispatch(graph_builder *graph, const moe_config *self) {
    size_t ranks = graph->memory.weights->ranks;
    size_t choices = graph->memory.limits->rows * self->router.per_token;
    dispatch_layout at = {.choices = builder_carve(graph, choices * sizeof(expert_choice))};
    if (device_dispatches(graph))
        return at;
    if (ranks > 1) {
        at.incoming_rows = room_for_incoming_rows(ranks, choices);
        at.rows = choices + at.incoming_rows;
        at.places = builder_carve(graph, choices * sizeof(uint32_t));
        at.buffer_choices = builder_carve(graph, at.rows * sizeof(expert_choice));
    }
    at.buffer = builder_area(graph, choices + at.incoming_rows, self->row);
    return at;
}

/* One matmul gives the router's logits, and the shared expert's if it has a gate. */
static void build_router(graph_builder *graph, const moe_config *self, combine_op *combine) {
    linear_op router = {.input = graph->hidden,
                        .norm = builder_norm(graph, MOE_NORM),
                        .part_count = 1,
                        .parts = {builder_matrix(graph, MOE_ROUTER, MOE_LOGIT_BIAS)},
                        .outputs = {builder_rows(graph, self->experts)},
                        .scale = 1};
    if (self->shared_scores) {
        router.parts[router.part_count] = builder_matrix(graph, MOE_SHARED_SCORE, NO_TENSOR);
        router.outputs[router.part_count++] = combine->shared_gate = builder_rows(graph, 1);
    }
    builder_linear(graph, router);

    const cache_layout *cache = graph->memory.cache;
    const tables_layout *tables = graph->memory.tables;
    size_t record =
        cache->routing_offset + graph->layer * routing_bytes_in_page(self->router.per_token);
    route_op route = {.logits = router.outputs[0],
                      .router = self->router,
                      .bias = builder_vector(graph, MOE_ROUTER_BIAS),
                      .map_stride = tables->map_stride,
                      .choices = builder_scratch_at(graph, graph->scratch.dispatch.choices),
                      .record = builder_kv_at(graph, cache->groups[FULL_GROUP].offset + record),
                      .page_bytes = cache->groups[FULL_GROUP].page_bytes};
    if (self->router.is_sigmoid)
        route.selection = builder_rows(graph, self->experts);
    if (graph->scratch.dispatch.rows == 0) {
        size_t first = graph->layer * self->experts;
        route.map =
            builder_table_at(graph, tables->maps + first * tables->map_stride * sizeof *route.map);
        route.load = builder_table_at(graph, tables->load + first * sizeof *route.load);
    }
    builder_add(graph, (op){.kind = OP_ROUTE, .route = route});
    combine->choices = route.choices;
}

static experts_op prepare_experts(graph_builder *graph, const moe_config *self,
                                  const combine_op *combine) {
    const layout *weights = graph->memory.weights;
    size_t rows = device_dispatches(graph) ? 0
                                           : graph->memory.limits->rows * combine->per_token +
                                                 graph->scratch.dispatch.incoming_rows;
    activations input = graph->hidden;
    rms_norm norm = builder_norm(graph, MOE_NORM);
    if (self->latent) {
        input =
            builder_project(graph, input, norm, builder_matrix(graph, MOE_TO_LATENT, NO_TENSOR));
        norm = (rms_norm){0};
    }
    return (experts_op){.input = input,
                        .norm = norm,
                        .choices = combine->choices,
                        .per_token = combine->per_token,
                        .slots = weights->rank_slots,
                        .gate = self->gate ? builder_matrix(graph, MOE_EXPERT_GATE, NO_TENSOR)
                                           : (matrix){0},
                        .up = builder_matrix(graph, MOE_EXPERT_UP, MOE_EXPERT_UP_BIAS),
                        .down = builder_matrix(graph, MOE_EXPERT_DOWN, MOE_EXPERT_DOWN_BIAS),
                        .block_bytes = weights->layers[graph->layer].block_bytes,
                        .inner = builder_rows_at(graph, builder_area(graph, rows, self->width)),
                        .outputs = combine->outputs,
                        .clamp = self->clamp};
}

/* Rows are copied into the dispatch buffer, travel to their experts' ranks, are replaced there by
 * the experts' outputs, and travel back. */
static void build_expert_parallel(graph_builder *graph, experts_op experts, combine_op *combine) {
    const dispatch_layout *dispatch = &graph->scratch.dispatch;
    combine->places = builder_scratch_at(graph, dispatch->places);
    builder_end_segment(graph);
    builder_add(graph, (op){.kind = OP_PERMUTE,
                            .permute = {experts.input, combine->outputs, combine->places,
                                        combine->per_token, combine->width}});
    builder_end_segment(graph);
    experts.input = combine->outputs;
    experts.choices = builder_scratch_at(graph, dispatch->buffer_choices);
    experts.per_token = 1;
    builder_add(graph, (op){.kind = OP_EXPERTS, .rows = ROWS_DISPATCHED, .experts = experts});
    builder_end_segment(graph);
}

static activations build_shared_inner(graph_builder *graph, const moe_config *self) {
    rms_norm norm = builder_norm(graph, MOE_NORM);
    matrix up = builder_matrix(graph, MOE_SHARED_UP, NO_TENSOR);
    return self->shared_gate
               ? builder_swiglu(graph, norm, builder_matrix(graph, MOE_SHARED_GATE, NO_TENSOR), up)
               : builder_relu2(graph, norm, up);
}

/* If the host dispatches, `experts` have been listed already. Otherwise they come just before their
 * sum, which a GPU can then fuse. */
static void add_combine(graph_builder *graph, const experts_op *experts, combine_op combine) {
    dispatch_op both = {*experts, combine, graph->memory.rank, graph->memory.weights->ranks};
    if (graph->scratch.dispatch.rows == 0 && !device_dispatches(graph))
        builder_add(graph, (op){.kind = OP_EXPERTS, .experts = *experts});
    builder_add(graph, device_dispatches(graph) ? (op){.kind = OP_DISPATCH, .dispatch = both}
                                                : (op){.kind = OP_COMBINE, .combine = combine});
}

static void build_combine(graph_builder *graph, const moe_config *self, const experts_op *experts,
                          combine_op combine) {
    if (self->shared_width > 0) {
        activations inner = build_shared_inner(graph, self);
        combine.shared = builder_project(graph, inner, (rms_norm){0},
                                         builder_matrix(graph, MOE_SHARED_DOWN, NO_TENSOR));
    }
    add_combine(graph, experts, combine);
}

/* The shared expert, which has no gate here, works on the hidden state, and not on latent rows. */
static void build_latent_combine(graph_builder *graph, const moe_config *self,
                                 const experts_op *experts, combine_op combine) {
    combine.hidden = builder_rows(graph, self->latent);
    combine.overwrites = true;
    combine.scale = 1;
    add_combine(graph, experts, combine);
    if (self->shared_width > 0)
        builder_add_residual(graph, builder_matrix(graph, MOE_SHARED_DOWN, NO_TENSOR),
                             build_shared_inner(graph, self));
    builder_add_residual(graph, builder_matrix(graph, MOE_FROM_LATENT, NO_TENSOR), combine.hidden);
}

/* Every row is routed, even in the last layer, since a trainer may replay its routing. */
static void build_moe(graph_builder *graph, const void *config) {
    const moe_config *self = config;
    graph->scratch.dispatch = lay_out_dispatch(graph, self);
    combine_op combine = {.outputs = builder_rows_at(graph, graph->scratch.dispatch.buffer),
                          .per_token = self->router.per_token,
                          .width = self->row,
                          .scale = graph->model->residual_scale,
                          .hidden = graph->hidden};
    build_router(graph, self, &combine);
    builder_skip_unused_rows(graph);
    experts_op experts = prepare_experts(graph, self, &combine);
    if (graph->scratch.dispatch.rows > 0)
        build_expert_parallel(graph, experts, &combine);
    (self->latent ? build_latent_combine : build_combine)(graph, self, &experts, combine);
}

const layer_part moe_part = {.block = BLOCK_EXPERTS,
                             .is_feed_forward = true,
                             .tensors = tensors,
                             .tensor_count = COUNT_OF(tensors),
                             .config_bytes = sizeof(moe_config),
                             .read = read_moe,
                             .build = build_moe};
