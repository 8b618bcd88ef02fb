#include "model/forward.h"

#include <stdlib.h>

#include "base/error.h"

static size_t last_part_in(const model_config *model, size_t layer) {
    size_t last = 0;
    for (size_t index = 0; index < model->part_count; index++)
        if (model->family->parts[index].part->stage == IN_LAYERS &&
            model->tensors.has_part[layer][index])
            last = index;
    return last;
}

/* Every part starts its scratch at `shared`. */
static void build_parts(graph_builder *self, part_stage stage, size_t layer, size_t shared) {
    const model_config *model = self->model;
    self->layer = layer;
    self->first_tensor = 0;
    for (size_t index = 0; index < model->part_count; index++) {
        const layer_part *part = model->family->parts[index].part;
        if (part->stage == stage && model->tensors.has_part[layer][index]) {
            self->is_last = layer + 1 == model->layers && index == last_part_in(model, layer);
            self->scratch_used = shared;
            part->build(self, model->part_configs[index]);
            self->scratch.bytes = size_max(self->scratch.bytes, self->scratch_used);
        }
        self->first_tensor += part->tensor_count;
    }
}

/* Free the builder's buffers even if this fails. */
static berth_status build(graph_builder *self, const model_memory *memory, berth_error *error) {
    const model_config *model = memory->weights->config;
    *self = (graph_builder){.memory = *memory,
                            .model = model,
                            .scratch = begin_scratch(model, memory->limits, memory->cache->count),
                            .cache = cache_layout_begin(memory->cache->dtype)};
    self->hidden = builder_rows_at(self, self->scratch.hidden);
    self->cos_sin = builder_rows_at(self, self->scratch.cos_sin);
    size_t shared = self->scratch.bytes;
    build_parts(self, BEFORE_LAYERS, 0, shared);
    for (size_t layer = 0; layer < model->layers; layer++)
        build_parts(self, IN_LAYERS, layer, shared);
    self->rows = ROWS_LOGITS;
    build_parts(self, AFTER_LAYERS, 0, shared);
    builder_end_segment(self);

    self->scratch.graph_room = self->scratch.bytes;
    self->cache.routing_offset = carve(&self->cache.groups[FULL_GROUP].page_bytes,
                                       model->layers * routing_bytes_in_page(model->per_token));
    if (self->has_too_many_groups)
        return fail(error, BERTH_UNSUPPORTED, "the model has over %d kinds of KV cache",
                    MAX_CACHE_GROUPS);
    if (self->ops.failed || self->segment_ends.failed)
        return fail_memory(error, "a graph");
    return BERTH_OK;
}

/* The batch has tables for each cache group, so the groups are found first, and then scratch. */
berth_status forward_measure(const model_memory *memory, berth_dtype kv_dtype, cache_layout *cache,
                             scratch_layout *scratch, berth_error *error) {
    model_memory made_up = *memory;
    made_up.cache = cache;
    made_up.weights_base = made_up.kv_base = made_up.scratch_base = made_up.tables_base = "";
    *cache = cache_layout_begin(kv_dtype);
    berth_status status = BERTH_OK;
    for (int pass = 0; pass < 2 && status == BERTH_OK; pass++) {
        graph_builder builder;
        status = build(&builder, &made_up, error);
        *cache = builder.cache;
        *scratch = builder.scratch;
        buffer_free(&builder.ops);
        buffer_free(&builder.segment_ends);
    }
    return status;
}

static berth_status cut_into_segments(graph_builder *builder, graph_source *source,
                                      berth_error *error) {
    const size_t *ends = (const size_t *)builder->segment_ends.data;
    size_t count = builder->segment_ends.length / sizeof *ends;
    segment *segments = calloc(count, sizeof *segments);
    if (!segments)
        return fail_memory(error, "a graph");
    const op *ops = (const op *)buffer_take(&builder->ops);
    for (size_t i = 0, start = 0; i < count; start = ends[i++])
        segments[i] = (segment){ops + start, ends[i] - start};
    source->segments = segments;
    source->segment_count = count;
    return BERTH_OK;
}

berth_status forward_list(const model_memory *memory, graph_source *source, berth_error *error) {
    const step_limits *limits = memory->limits;
    graph_builder builder;
    berth_status status = build(&builder, memory, error);
    *source =
        (graph_source){.input = batch_in(builder_scratch_at(&builder, 0), memory->scratch),
                       .max_rows = limits->rows,
                       .max_dispatch_rows = memory->scratch->dispatch.rows,
                       .max_logits_rows = limits->logits_rows,
                       .max_positions = limits->sequence_pages * PAGE_TOKENS,
                       .vocabulary = builder.model->vocabulary,
                       .workspace = builder_scratch_at(&builder, memory->scratch->graph_room),
                       .lasting_workspace = builder_table_at(&builder, memory->tables->graph_room)};
    if (status == BERTH_OK)
        status = cut_into_segments(&builder, source, error);
    buffer_free(&builder.ops);
    buffer_free(&builder.segment_ends);
    return status;
}

void forward_free(graph_source *source) {
    if (source->segments)
        free((void *)source->segments[0].ops);
    free((void *)source->segments);
}
