#include "model/layout.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/floats.h"
#include "base/random.h"
#include "base/sizes.h"

/* The whole tensor, or any of its quant tensors. */
static const tensor_source *find_stored(const tensor_table *table, const checkpoint *stored,
                                        size_t tensor) {
    tensor_key key;
    char suffix[BERTH_NAME_BYTES];
    for (const tensor_source *source = stored->tensors; source < stored->tensors + stored->count;
         source++)
        if (tensor_find_quantized(table, source->name, &key, suffix) && key.tensor == tensor)
            return source;
    return NULL;
}

static bool is_whole_floats(const tensor_table *table, const tensor_source *source) {
    return dtype_is_float(source->dtype) && tensor_find(table, source->name, &(tensor_key){0});
}

/* As in transformers, a stored head that differs from the embedding overrules the config. */
static berth_status decide_tying(layout *self, const checkpoint *stored, berth_error *error) {
    const tensor_table *table = &self->config->tensors;
    self->tied = self->config->tied;
    if (!self->tied || stored->count == 0)
        return BERTH_OK;
    const tensor_source *embedding = find_stored(table, stored, table->embedding);
    const tensor_source *head = find_stored(table, stored, table->head);
    if (!embedding || !head)
        return BERTH_OK;
    self->tied = is_whole_floats(table, embedding) && is_whole_floats(table, head);
    if (!self->tied)
        return BERTH_OK;
    berth_dtype common = head->dtype == embedding->dtype ? head->dtype : BERTH_FLOAT32;
    uint64_t embedding_checksum = 0, head_checksum = 0;
    TRY(source_checksum(embedding, common, &embedding_checksum, error));
    TRY(source_checksum(head, common, &head_checksum, error));
    self->tied = head_checksum == embedding_checksum;
    return BERTH_OK;
}

/* A layer's experts share their formats, so if their dtypes differ, float32 holds them all. */
static berth_status take_stored_format(layout *self, const tensor_source *source,
                                       berth_error *error) {
    tensor_key key;
    char suffix[BERTH_NAME_BYTES];
    const tensor_place *first = layout_locate(self, source->name, &key, suffix);
    if (!first)
        return BERTH_OK;
    const scheme *coded = NULL;
    bool sets_dtype = dtype_is_float(source->dtype);
    if (!sets_dtype || strcmp(suffix, "weight") != 0) {
        coded = first->is_vector ? NULL : quantization_possible(&self->config->stored, key);
        const quant_tensor *quant = coded ? scheme_tensor(coded, suffix) : NULL;
        if (!quant || !(quant_tensor_bit(coded, quant) & scheme_needs(coded)))
            return BERTH_OK;
        sets_dtype &= quant->use == USE_SCALES;
    }
    for (size_t i = 0; i < fused_matrices(key.orientation); i++) {
        tensor_place *place = (tensor_place *)layout_find(self, layout_unit_key(key, i));
        if ((place->stored || place->format.dtype) && place->stored != coded)
            return fail(error, BERTH_UNSUPPORTED,
                        "%s: %s has both floats and codes for one slot, as when only some of a "
                        "layer's experts are quantized",
                        source->file->path, source->name);
        place->stored = coded;
        bool agrees =
            place->format.dtype == BERTH_DTYPE_AUTO || place->format.dtype == source->dtype;
        if (sets_dtype)
            place->format.dtype = agrees ? source->dtype : BERTH_FLOAT32;
    }
    return BERTH_OK;
}

/* Gives each tensor of each layer its shape. With no files to tell, config.json says which are
 * quantized. */
static void shape_places(layout *self, bool has_files) {
    const tensor_table *table = &self->config->tensors;
    for (tensor_key key = {0}; key.layer < table->layers; key.layer++)
        for (key.tensor = 0; key.tensor < table->count; key.tensor++) {
            const tensor_entry *entry = &table->entries[key.tensor];
            if (!tensor_exists(table, key) || (self->tied && key.tensor == table->head))
                continue;
            tensor_place *place = &self->layers[key.layer].places[key.tensor];
            *place = (tensor_place){entry->spec, entry->rows, entry->columns,
                                    .is_vector = type_is_vector(entry->spec->type)};
            if (!has_files && !place->is_vector)
                place->stored = quantization_expected(&self->config->stored, key);
        }
}

/* The type rules of tensor_table.h. */
static weight_format choose_format(const tensor_place *place, tensor_type type,
                                   const backend *device, const berth_options *options,
                                   berth_dtype usual) {
    berth_dtype found = place->format.dtype;
    if (type == TYPE_FLOAT32_VECTOR)
        return (weight_format){.dtype = BERTH_FLOAT32};
    if (place->stored)
        return scheme_slot_format(place->stored, place->columns, found);
    if (options->quantization == BERTH_QUANTIZE_INT4 && type == TYPE_MATRIX)
        return device->quantized_format(CODES_UINT4);
    if (options->quantization != BERTH_AS_STORED &&
        (type == TYPE_MATRIX || type == TYPE_SENSITIVE_MATRIX))
        return device->quantized_format(CODES_INT8);
    return (weight_format){.dtype = options->dtype ? options->dtype : found ? found : usual};
}

static void place_layer(layout *self, layer_layout *layer, const backend *device,
                        const berth_options *options) {
    const tensor_table *table = &self->config->tensors;
    for (size_t tensor = 0; tensor < table->count; tensor++) {
        tensor_place *place = &layer->places[tensor];
        place->first_unit = self->units;
        if (!place->spec)
            continue;
        berth_dtype found = place->format.dtype;
        size_t typed_as = self->tied && tensor == table->embedding ? table->head : tensor;
        place->format = choose_format(place, table->entries[typed_as].spec->type, device, options,
                                      self->config->dtype);
        if (found && !place->is_vector && !place->format.codes && place->format.dtype != found &&
            place->format.dtype != BERTH_FLOAT32)
            self->rounded_from = found;
        place->needs = place->stored ? scheme_needs(place->stored) : 1;
        place->bytes = place->is_vector
                           ? round_up(place->columns, WIDTH_MULTIPLE) * sizeof(float)
                           : device->matrix_bytes(place->rows, place->columns, place->format);
        size_t *used = place->spec->per_expert ? &layer->block_bytes : &self->bytes;
        place->offset = carve(used, place->bytes);
        if (place->stored && scheme_has_input_scale(place->stored))
            place->operands_offset = carve(used, (place->rows + 1) * sizeof(float)) - place->offset;
        if (place->stored)
            self->most_stored_rows = size_max(self->most_stored_rows, place->rows);
        self->units += place->spec->per_expert ? self->config->experts : 1;
        size_t *most = place->is_vector ? &self->longest_vector : &self->most_columns;
        *most = size_max(*most, place->columns);
        if (place->spec->per_expert && !place->is_vector) {
            self->most_expert_columns = size_max(self->most_expert_columns, place->columns);
            self->most_expert_values =
                size_max(self->most_expert_values, place->rows * place->columns);
        }
    }
    layer->slots_offset = carve(&self->bytes, size_multiply(self->rank_slots, layer->block_bytes));
}

berth_status layout_create(layout *self, const model_config *config, const backend *device,
                           const berth_options *options, size_t ranks, const checkpoint *stored,
                           berth_error *error) {
    size_t slots =
        config->experts > 0 ? round_up(config->experts + options->redundant_experts, ranks) : 0;
    *self = (layout){.config = config, .ranks = ranks, .slots = slots, .rank_slots = slots / ranks};
    TRY(decide_tying(self, stored, error));
    self->layers = calloc(config->layers, sizeof *self->layers);
    if (!self->layers)
        return fail_memory(error, "the layout of the weights");
    shape_places(self, stored->count > 0);
    for (size_t i = 0; i < stored->count; i++)
        TRY(take_stored_format(self, &stored->tensors[i], error));
    for (size_t i = 0; i < config->layers; i++)
        place_layer(self, &self->layers[i], device, options);
    return BERTH_OK;
}

void layout_destroy(layout *self) {
    free(self->layers);
    self->layers = NULL;
}

uint64_t layout_digest(const layout *self) {
    uint64_t digest = self->bytes;
    for (const layer_layout *layer = self->layers; layer < self->layers + self->config->layers;
         layer++)
        for (const tensor_place *place = layer->places; place < layer->places + MAX_TENSORS;
             place++)
            digest = random_at(random_at(digest, place->offset),
                               place->format.dtype << 8 | place->format.codes);
    return digest;
}

const char *place_format_name(const tensor_place *place) {
    weight_codes codes = place->format.codes;
    if (place->stored)
        return place->stored->format->name;
    return !codes ? dtype_name(place->format.dtype) : codes == CODES_INT8 ? "int8" : "int4";
}

const tensor_place *layout_find(const layout *self, tensor_key key) {
    const tensor_table *table = &self->config->tensors;
    if (!tensor_exists(table, key))
        return NULL;
    size_t tensor = key.tensor == table->head && self->tied ? table->embedding : key.tensor;
    return &self->layers[key.layer].places[tensor];
}

const tensor_place *layout_locate(const layout *self, const char *name, tensor_key *key,
                                  char suffix[BERTH_NAME_BYTES]) {
    const tensor_table *table = &self->config->tensors;
    if (tensor_find(table, name, key)) {
        stpcpy(suffix, "weight");
        return layout_find(self, *key);
    }
    const tensor_place *place =
        tensor_find_quantized(table, name, key, suffix) ? layout_find(self, *key) : NULL;
    return place && !place->is_vector ? place : NULL;
}

size_t layout_shape(const layout *self, tensor_key key, size_t shape[MAX_RANK]) {
    const tensor_place *place = layout_find(self, key);
    size_t rank = 0, taps = self->config->tensors.entries[key.tensor].taps;
    if (taps > 0) {
        shape[rank++] = place->columns / taps;
        shape[rank++] = 1;
    }
    if (stacks_experts(key.orientation))
        shape[rank++] = self->config->experts;
    bool is_transposed = key.orientation == AS_TRANSPOSED_EXPERTS;
    if (!place->is_vector)
        shape[rank++] =
            is_transposed ? place->columns : place->rows * fused_matrices(key.orientation);
    shape[rank++] = taps > 0 ? taps : is_transposed ? place->rows : place->columns;
    return rank;
}

size_t layout_unit_count(const layout *self, tensor_key key) {
    return (stacks_experts(key.orientation) ? self->config->experts : 1) *
           fused_matrices(key.orientation);
}

tensor_key layout_unit_key(tensor_key key, size_t index) {
    if (key.orientation == AS_LINEAR)
        return key;
    size_t each = fused_matrices(key.orientation);
    return (tensor_key){
        .tensor = key.tensor + index % each, .layer = key.layer, .expert = index / each};
}

size_t layout_unit(const layout *self, tensor_key key) {
    return layout_find(self, key)->first_unit + key.expert;
}

tensor_key layout_key(const layout *self, size_t unit) {
    tensor_key key = {.tensor = self->config->tensors.count - 1, .layer = self->config->layers - 1};
    while (self->layers[key.layer].places[0].first_unit > unit)
        key.layer--;
    const tensor_place *places = self->layers[key.layer].places;
    while (places[key.tensor].first_unit > unit)
        key.tensor--;
    key.expert = unit - places[key.tensor].first_unit;
    return key;
}

size_t layout_offset(const layout *self, tensor_key key, size_t slot) {
    const layer_layout *layer = &self->layers[key.layer];
    const tensor_place *place = layout_find(self, key);
    size_t block = layer->slots_offset + slot % size_max(self->rank_slots, 1) * layer->block_bytes;
    return (place->spec->per_expert ? block : 0) + place->offset;
}
