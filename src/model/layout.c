#include "model/layout.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/floats.h"
#include "base/random.h"
#include "base/sizes.h"

static tensor_place matrix_of(size_t rows, size_t columns) {
    return (tensor_place){.rows = rows, .columns = rows > 0 ? columns : 0};
}

static tensor_place vector_if(bool present, size_t length) {
    return (tensor_place){.rows = 1, .columns = present ? length : 0, .is_vector = true};
}

/* The gate, up and down matrices are consecutive roles. */
static void shape_feed_forward(tensor_place *gate, size_t width, size_t hidden) {
    gate[0] = gate[1] = matrix_of(width, hidden);
    gate[2] = matrix_of(hidden, width);
}

static void shape_layer(const model_config *config, size_t layer, tensor_place *places) {
    size_t hidden = config->hidden;
    size_t queries = config->heads * config->head_size, keys = config->kv_heads * config->head_size;
    qk_norm norm = config->family->qk_norm;
    places[ROLE_ATTENTION_NORM] = places[ROLE_FEED_NORM] = vector_if(true, hidden);
    places[ROLE_QUERY] = matrix_of(queries, hidden);
    places[ROLE_KEY] = places[ROLE_VALUE] = matrix_of(keys, hidden);
    places[ROLE_OUTPUT] = matrix_of(hidden, queries);
    places[ROLE_QUERY_BIAS] = vector_if(config->qkv_bias, queries);
    places[ROLE_KEY_BIAS] = places[ROLE_VALUE_BIAS] = vector_if(config->qkv_bias, keys);
    places[ROLE_OUTPUT_BIAS] = vector_if(config->output_bias, hidden);
    places[ROLE_QUERY_NORM] =
        vector_if(norm != QK_NORM_NONE, norm == QK_NORM_WHOLE ? queries : config->head_size);
    places[ROLE_KEY_NORM] =
        vector_if(norm != QK_NORM_NONE, norm == QK_NORM_WHOLE ? keys : config->head_size);
    if (config->layer[layer].sparse) {
        places[ROLE_ROUTER] = matrix_of(config->experts, hidden);
        places[ROLE_SHARED_SWITCH] = matrix_of(config->shared_width > 0, hidden);
        shape_feed_forward(&places[ROLE_SHARED_GATE], config->shared_width, hidden);
        shape_feed_forward(&places[ROLE_EXPERT_GATE], config->expert_width, hidden);
    } else {
        shape_feed_forward(&places[ROLE_GATE], config->dense_width, hidden);
        places[ROLE_GATE_BIAS] = vector_if(config->feed_bias, config->dense_width);
        places[ROLE_UP_BIAS] = places[ROLE_GATE_BIAS];
        places[ROLE_DOWN_BIAS] = vector_if(config->feed_bias, hidden);
    }
}

/* The whole tensor, or any member of it. */
static const tensor_source *find_stored(const checkpoint *stored, role part) {
    tensor_key key;
    char suffix[BERTH_NAME_BYTES];
    for (const tensor_source *source = stored->tensors; source < stored->tensors + stored->count;
         source++)
        if (name_parse_member(source->name, &key, suffix) && key.part == part)
            return source;
    return NULL;
}

static bool is_whole_floats(const tensor_source *source) {
    return dtype_is_float(source->dtype) && name_parse(source->name, &(tensor_key){0});
}

/* As in transformers, a stored head that differs from the embedding overrules the config. */
static berth_status decide_tying(layout *self, const checkpoint *stored, berth_error *error) {
    self->tied = self->config->tied;
    if (!self->tied || stored->count == 0)
        return BERTH_OK;
    const tensor_source *embedding = find_stored(stored, ROLE_EMBEDDING);
    const tensor_source *head = find_stored(stored, ROLE_HEAD);
    if (!embedding || !head)
        return BERTH_OK;
    self->tied = is_whole_floats(embedding) && is_whole_floats(head);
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
        const matrix_member *member = coded ? scheme_member(coded, suffix) : NULL;
        if (!member || !(member_bit(coded, member) & scheme_needs(coded)))
            return BERTH_OK;
        sets_dtype &= member->use == USE_SCALES;
    }
    for (size_t i = 0; i < size_min(2, layout_unit_count(self, key)); i++) {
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

static void take_expected_formats(layout *self) {
    for (tensor_key key = {0}; key.layer < self->config->layers; key.layer++)
        for (key.part = 0; key.part < ROLE_COUNT; key.part++) {
            tensor_place *place = &self->layers[key.layer].places[key.part];
            place->stored =
                place->is_vector ? NULL : quantization_expected(&self->config->stored, key);
        }
}

/* A router's rounding would change which experts run, and it is too small to save anything. The
 * head's goes straight into the logits, so it keeps 8 bits; so do keys and values, which are small,
 * and whose errors every later token meets. */
static weight_codes codes_for(const layout *self, role part, const tensor_place *place,
                              berth_quantization asked) {
    if (asked == BERTH_AS_STORED || place->is_vector || role_is_routing(part))
        return CODES_NONE;
    bool is_head = part == (self->tied ? ROLE_EMBEDDING : ROLE_HEAD);
    bool delicate = is_head || part == ROLE_KEY || part == ROLE_VALUE;
    return asked == BERTH_QUANTIZE_INT8 || delicate ? CODES_INT8 : CODES_UINT4;
}

static weight_format choose_format(const layout *self, role part, const tensor_place *place,
                                   const backend *device, const berth_options *options) {
    berth_dtype found = place->format.dtype;
    if (place->stored)
        return scheme_slot_format(place->stored, place->columns, found);
    weight_codes codes = codes_for(self, part, place, options->quantization);
    if (codes)
        return device->quantized_format(codes);
    return (weight_format){.dtype = options->dtype ? options->dtype
                                    : found        ? found
                                                   : self->config->dtype};
}

static void place_layer(layout *self, layer_layout *layer, const backend *device,
                        const berth_options *options) {
    for (role part = 0; part < ROLE_COUNT; part++) {
        tensor_place *place = &layer->places[part];
        place->first_unit = self->units;
        if (place->columns == 0)
            continue;
        berth_dtype found = place->format.dtype;
        place->format = choose_format(self, part, place, device, options);
        if (found && !place->is_vector && !place->format.codes && place->format.dtype != found &&
            place->format.dtype != BERTH_FLOAT32)
            self->rounded_from = found;
        place->needs = place->stored ? scheme_needs(place->stored) : 1;
        place->bytes = place->is_vector
                           ? round_up(place->columns, WIDTH_MULTIPLE) * sizeof(float)
                           : device->matrix_bytes(place->rows, place->columns, place->format);
        size_t *used = role_is_expert(part) ? &layer->block_bytes : &self->bytes;
        place->offset = carve(used, place->bytes);
        if (place->stored && scheme_has_quotients(place->stored))
            place->annex_offset = carve(used, (place->rows + 1) * sizeof(float)) - place->offset;
        if (place->stored)
            self->most_stored_rows = size_max(self->most_stored_rows, place->rows);
        self->units += role_is_expert(part) ? self->config->experts : 1;
        self->most_columns = size_max(self->most_columns, place->columns);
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
    for (size_t i = 0; i < config->layers; i++)
        shape_layer(config, i, self->layers[i].places);
    tensor_place *outer = self->layers[0].places;
    outer[ROLE_EMBEDDING] = matrix_of(config->vocabulary, config->hidden);
    outer[ROLE_FINAL_NORM] = vector_if(true, config->hidden);
    outer[ROLE_HEAD] = matrix_of(self->tied ? 0 : config->vocabulary, config->hidden);
    if (stored->count == 0)
        take_expected_formats(self);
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
        for (const tensor_place *place = layer->places; place < layer->places + ROLE_COUNT; place++)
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
    if (key.layer >= self->config->layers ||
        (role_is_expert(key.part) && key.expert >= self->config->experts))
        return NULL;
    role part = key.part == ROLE_HEAD && self->tied ? ROLE_EMBEDDING : key.part;
    const tensor_place *place = &self->layers[key.layer].places[part];
    return place->columns > 0 ? place : NULL;
}

const tensor_place *layout_locate(const layout *self, const char *name, tensor_key *key,
                                  char suffix[BERTH_NAME_BYTES]) {
    const tensor_place *place = name_parse(name, key) ? layout_find(self, *key) : NULL;
    if (place) {
        stpcpy(suffix, "weight");
        return place;
    }
    place = name_parse_member(name, key, suffix) ? layout_find(self, *key) : NULL;
    return place && !place->is_vector ? place : NULL;
}

static size_t units_per_expert(tensor_key key) {
    return key.fused && key.part == ROLE_EXPERT_GATE ? 2 : 1;
}

size_t layout_shape(const layout *self, tensor_key key, size_t shape[MAX_RANK]) {
    const tensor_place *place = layout_find(self, key);
    size_t rank = 0;
    if (key.fused)
        shape[rank++] = self->config->experts;
    if (!place->is_vector)
        shape[rank++] = place->rows * units_per_expert(key);
    shape[rank++] = place->columns;
    return rank;
}

size_t layout_unit_count(const layout *self, tensor_key key) {
    return key.fused ? self->config->experts * units_per_expert(key) : 1;
}

tensor_key layout_unit_key(tensor_key key, size_t index) {
    if (!key.fused)
        return key;
    size_t each = units_per_expert(key);
    return (tensor_key){.part = index % each ? ROLE_EXPERT_UP : key.part,
                        .layer = key.layer,
                        .expert = index / each};
}

size_t layout_unit(const layout *self, tensor_key key) {
    return layout_find(self, key)->first_unit + key.expert;
}

tensor_key layout_key(const layout *self, size_t unit) {
    tensor_key key = {.part = ROLE_COUNT - 1, .layer = self->config->layers - 1};
    while (self->layers[key.layer].places[0].first_unit > unit)
        key.layer--;
    const tensor_place *places = self->layers[key.layer].places;
    while (places[key.part].first_unit > unit)
        key.part--;
    key.expert = unit - places[key.part].first_unit;
    return key;
}

size_t layout_offset(const layout *self, tensor_key key, size_t slot) {
    const layer_layout *layer = &self->layers[key.layer];
    size_t block = role_is_expert(key.part)
                       ? layer->slots_offset + slot % self->rank_slots * layer->block_bytes
                       : 0;
    return block + layout_find(self, key)->offset;
}
