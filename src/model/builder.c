#include "model/builder.h"

#include "base/floats.h"

/* While the graph is measured, the base is made up, and the offset may be of any size. */
static void *address_at(const char *base, size_t offset) {
    return (void *)((uintptr_t)base + offset); /* NOLINT(performance-no-int-to-ptr) */
}

static tensor_key key_of(const graph_builder *self, size_t tensor) {
    return (tensor_key){.tensor = self->first_tensor + tensor, .layer = self->layer};
}

static const void *weight_at(const graph_builder *self, size_t tensor) {
    const layout *weights = self->memory.weights;
    if (tensor == NO_TENSOR || !layout_find(weights, key_of(self, tensor)))
        return NULL;
    return address_at(self->memory.weights_base, layout_offset(weights, key_of(self, tensor), 0));
}

matrix builder_matrix(const graph_builder *self, size_t tensor, size_t bias) {
    matrix weights = place_matrix(layout_find(self->memory.weights, key_of(self, tensor)),
                                  weight_at(self, tensor));
    weights.bias = weight_at(self, bias);
    return weights;
}

rms_norm builder_norm(const graph_builder *self, size_t tensor) {
    const float *weight = weight_at(self, tensor);
    return (rms_norm){weight, self->model->epsilon, weight ? self->model->norm_offset : 0};
}

const float *builder_vector(const graph_builder *self, size_t tensor) {
    return weight_at(self, tensor);
}

area builder_area(graph_builder *self, size_t rows, size_t width) {
    return carve_rows(&self->scratch_used, rows, width);
}

size_t builder_carve(graph_builder *self, size_t bytes) {
    return carve(&self->scratch_used, bytes);
}

void *builder_scratch_at(const graph_builder *self, size_t offset) {
    return address_at(self->memory.scratch_base, offset);
}

activations builder_rows_at(const graph_builder *self, area where) {
    return (activations){builder_scratch_at(self, where.offset), where.stride};
}

activations builder_rows(graph_builder *self, size_t width) {
    return builder_rows_at(self, builder_area(self, self->memory.limits->rows, width));
}

activations builder_columns(activations rows, size_t first) {
    return (activations){address_at((const char *)rows.data, first * sizeof *rows.data),
                         rows.stride};
}

void *builder_kv_at(const graph_builder *self, size_t offset) {
    return address_at(self->memory.kv_base, offset);
}

void *builder_table_at(const graph_builder *self, size_t offset) {
    return address_at(self->memory.tables_base, offset);
}

/* Takes `bytes` of every page of a group. */
static state_layer take_from_pages(graph_builder *self, cache_need need, size_t bytes) {
    size_t index = 0;
    self->has_too_many_groups |= !cache_layout_group(&self->cache, need, &index);
    size_t offset = carve(&self->cache.groups[index].page_bytes, bytes);
    const cache_group *measured = &self->memory.cache->groups[index];
    return (state_layer){builder_kv_at(self, measured->offset + offset), measured->page_bytes,
                         (uint32_t)index};
}

kv_layer builder_kv_layer(graph_builder *self, cache_need need, size_t heads, size_t head_size) {
    berth_dtype dtype = self->cache.dtype;
    state_layer room =
        take_from_pages(self, need, self->memory.device->kv_layer_bytes(heads, head_size, dtype));
    return (kv_layer){room.data, room.slot_bytes, heads, head_size, dtype, room.group};
}

kv_layer builder_latent_layer(graph_builder *self, size_t key_size) {
    berth_dtype dtype = self->cache.dtype;
    state_layer room = take_from_pages(self, (cache_need){&full_attention_cache, 0},
                                       PAGE_TOKENS * dtype_size(dtype) * LATENT_LINE(key_size));
    return (kv_layer){room.data, room.slot_bytes, 1, key_size, dtype, room.group};
}

state_layer builder_state(graph_builder *self, size_t floats) {
    return take_from_pages(self, (cache_need){&recurrent_cache, 0},
                           size_multiply(floats, sizeof(float)));
}

void builder_add(graph_builder *self, op step) {
    if (step.rows == ROWS_ALL)
        step.rows = self->rows;
    buffer_append(&self->ops, &step, sizeof step);
}

void builder_linear(graph_builder *self, linear_op job) {
    builder_add(self, (op){.kind = OP_LINEAR, .linear = job});
}

static activations project(graph_builder *self, activations input, rms_norm norm, matrix weights,
                           linear_epilogue epilogue) {
    activations output = builder_rows(self, weights.rows);
    builder_linear(self, (linear_op){.input = input,
                                     .norm = norm,
                                     .part_count = 1,
                                     .parts = {weights},
                                     .outputs = {output},
                                     .epilogue = epilogue,
                                     .scale = 1});
    return output;
}

activations builder_project(graph_builder *self, activations input, rms_norm norm, matrix weights) {
    return project(self, input, norm, weights, EPILOGUE_STORE);
}

activations builder_relu2(graph_builder *self, rms_norm norm, matrix up) {
    return project(self, self->hidden, norm, up, EPILOGUE_RELU2);
}

void builder_add_residual(graph_builder *self, matrix weights, activations input) {
    builder_linear(self, (linear_op){.input = input,
                                     .part_count = 1,
                                     .parts = {weights},
                                     .outputs = {self->hidden},
                                     .epilogue = EPILOGUE_ADD,
                                     .scale = self->model->residual_scale});
}

activations builder_swiglu(graph_builder *self, rms_norm norm, matrix gate, matrix up) {
    activations inner = builder_rows(self, gate.rows);
    builder_linear(self, (linear_op){.input = self->hidden,
                                     .norm = norm,
                                     .part_count = 2,
                                     .parts = {gate, up},
                                     .outputs = {inner},
                                     .epilogue = EPILOGUE_SWIGLU});
    return inner;
}

void builder_skip_unused_rows(graph_builder *self) {
    if (self->is_last)
        self->rows = ROWS_LOGITS;
}

void builder_end_segment(graph_builder *self) {
    size_t end = self->ops.length / sizeof(op);
    buffer_append(&self->segment_ends, &end, sizeof end);
}
