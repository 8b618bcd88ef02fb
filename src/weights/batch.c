#include "weights/batch.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/floats.h"
#include "base/random.h"
#include "base/sizes.h"
#include "model/config.h"
#include "weights/admission.h"
#include "weights/quant_tensors.h"

void name_lacking(const layout *model, tensor_key unit, uint8_t held, char name[BERTH_NAME_BYTES]) {
    const tensor_place *place = layout_find(model, unit);
    tensor_format_name(&model->config->tensors, unit, name);
    if (!(held & place->needs))
        return;
    const quant_tensor *lacking =
        &place->stored->format->tensors[__builtin_ctz(place->needs & ~held)];
    size_t stem = strlen(name) - strlen("weight");
    snprintf(name + stem, BERTH_NAME_BYTES - stem, "%s", lacking->suffix);
}

size_t name_absent_units(const layout *model, const uint8_t *held, berth_status status,
                         const char *lead, berth_error *error) {
    enum { NAMED = 3 };
    char names[NAMED * (BERTH_NAME_BYTES + 2)] = "";
    size_t absent = 0;
    for (size_t unit = 0; unit < model->units; unit++) {
        tensor_key key = layout_key(model, unit);
        if ((layout_find(model, key)->needs & ~held[unit]) == 0 || ++absent > NAMED)
            continue;
        name_lacking(model, key, held[unit], stpcpy(names + strlen(names), absent > 1 ? ", " : ""));
    }
    if (absent > NAMED)
        error_set(error, status, "%s: %s and %zu more", lead, names, absent - NAMED);
    else if (absent > 0)
        error_set(error, status, "%s: %s", lead, names);
    return absent;
}

berth_status fail_on_unit(const layout *model, tensor_key unit, berth_status status,
                          const char *problem, berth_error *error) {
    char name[BERTH_NAME_BYTES];
    tensor_format_name(&model->config->tensors, unit, name);
    return fail(error, status, "%s %s", name, problem);
}

berth_status fail_on_item(const layout *model, const weight_item *item, const char *problem,
                          berth_error *error) {
    if (!item->source)
        return fail_on_unit(model, item->key, BERTH_INVALID, problem, error);
    error_set(error, BERTH_INVALID, "%s %s", item->source->name, problem);
    if (item->source->file)
        error_prefix(error, "%s", item->source->file->path);
    return BERTH_INVALID;
}

berth_status check_whole_unit(const layout *model, tensor_key unit, uint8_t bits,
                              berth_error *error) {
    uint8_t needs = layout_find(model, unit)->needs;
    if ((bits & needs) == 0 || (bits & needs) == needs)
        return BERTH_OK;
    char name[BERTH_NAME_BYTES];
    name_lacking(model, unit, bits, name);
    return fail(error, BERTH_INVALID,
                "%s is lacking: a quantized matrix's tensors must all come in one update, so start "
                "an update before sending them in buckets",
                name);
}

static weight_item float_item(const layout *model, tensor_key unit, berth_dtype dtype) {
    const tensor_place *place = layout_find(model, unit);
    return (weight_item){unit, .end_row = place->rows,
                         .row_bytes = place->columns * dtype_size(dtype), .row_step = PACK_ROWS,
                         .supplies = place->needs};
}

static weight_item quant_item(const layout *model, tensor_key unit, const quant_tensor *quant,
                              berth_dtype dtype) {
    const tensor_place *place = layout_find(model, unit);
    quant_grid grid = scheme_grid(place->stored, quant, place->rows, place->columns);
    return (weight_item){unit,
                         .end_row = grid.stored_rows,
                         .row_bytes = grid.stored_columns * element_size(dtype),
                         .row_step = quant_row_step(place->stored, quant),
                         .quant = (uint8_t)(quant - place->stored->format->tensors + 1),
                         .supplies = quant_tensor_bit(place->stored, quant) & place->needs};
}

const quant_tensor *weight_item_quant(const layout *model, const weight_item *item) {
    return item->quant ? &layout_find(model, item->key)->stored->format->tensors[item->quant - 1]
                       : NULL;
}

size_t weight_item_expert_bytes(const weight_item *item) {
    return item->line_values * item->row_bytes;
}

berth_status weight_item_read(const weight_item *item, size_t first_row, size_t rows, void *staging,
                              const void **bytes, berth_error *error) {
    if (item->line_values == 0 && item->staged) {
        *bytes = item->staged + (first_row - item->first_row) * item->row_bytes;
        return BERTH_OK;
    }
    if (item->line_values == 0)
        return source_read(item->source, item->offset + first_row * item->row_bytes,
                           rows * item->row_bytes, staging, bytes, error);
    size_t size = element_size(item->source->dtype);
    tensor_source staged = {.dtype = item->source->dtype, .data = item->staged};
    source_columns wanted = {.offset = (item->staged ? 0 : item->offset) +
                                       (item->first_in_line + first_row) * size,
                             .count = rows,
                             .lines = item->row_bytes / size,
                             .line_bytes = item->line_values * size};
    *bytes = staging;
    return source_read_columns(item->staged ? &staged : item->source, wanted, staging, error);
}

typedef struct batch_builder {
    weight_batch *result;
    const layout *model;
    const tensor_source *embedding, *tied_head;
    bool is_transposed; /* the source that is being added */
} batch_builder;

static bool is_streamed(const tensor_source *source) {
    return !source->data && !source->file;
}

static berth_status check_values(const layout *model, const weight_item *item, berth_error *error) {
    size_t steps = size_max(64 * KIB / item->row_bytes / item->row_step, 1);
    size_t most = size_min(steps * item->row_step, item->end_row);
    void *staging = malloc(most * item->row_bytes);
    berth_status status = staging ? BERTH_OK : fail_memory(error, "checking a tensor");
    quant_rows piece = {layout_find(model, item->key), weight_item_quant(model, item),
                        .dtype = item->source->dtype};
    for (; status == BERTH_OK && piece.first_row < item->end_row; piece.first_row += most) {
        const void *bytes = NULL;
        piece.rows = size_min(most, item->end_row - piece.first_row);
        status = weight_item_read(item, piece.first_row, piece.rows, staging, &bytes, error);
        piece.bytes = bytes;
        const char *problem = status == BERTH_OK ? quant_check(&piece) : NULL;
        if (problem)
            status = fail_on_item(model, item, problem, error);
    }
    free(staging);
    return status;
}

static void transpose_item(weight_item *item, size_t fused, size_t index) {
    item->line_values = fused * item->end_row;
    item->first_in_line = index % fused * item->end_row;
    item->offset -= item->first_in_line * item->row_bytes;
    item->row_step = TRANSPOSED_ROWS;
}

static berth_status add_units(batch_builder *self, const tensor_source *source, tensor_key key,
                              const quant_tensor *quant, berth_error *error) {
    const layout *model = self->model;
    size_t units = layout_unit_count(model, key);
    for (size_t i = 0; i < units; i++) {
        tensor_key unit = layout_unit_key(key, i);
        weight_item item = quant ? quant_item(model, unit, quant, source->dtype)
                                 : float_item(model, unit, source->dtype);
        item.source = source;
        item.offset = source->bytes / units * i;
        if (quant ? self->is_transposed && (quant->span == PER_WEIGHT || quant->span == PER_GROUP)
                  : self->is_transposed || key.orientation == AS_TRANSPOSED_EXPERTS)
            transpose_item(&item, fused_matrices(key.orientation), i);
        uint8_t bits =
            quant ? quant_tensor_bit(layout_find(model, unit)->stored, quant) : item.supplies;
        uint8_t *given = &self->result->given[layout_unit(model, unit)];
        if (*given & bits)
            return fail(error, BERTH_INVALID, "%s is given twice, under this name or another",
                        source->name);
        *given |= bits;
        if (quant && !is_streamed(source) &&
            quant_shows_scheme(layout_find(model, unit)->stored, quant)) {
            TRY(check_values(model, &item, error));
            if (!item.supplies)
                continue;
        }
        self->result->items[self->result->count++] = item;
    }
    return BERTH_OK;
}

static berth_status find_checksum(const tensor_source *source, berth_dtype dtype,
                                  uint64_t *checksum, berth_error *error) {
    if (!source->fetch)
        return source_checksum(source, dtype, checksum, error);
    const backend *device = source->device;
    *checksum = device->accelerator->checksum(device, dtype, source->data, source->dtype,
                                              source->bytes / dtype_size(source->dtype));
    return device->accelerator->health(device, error);
}

/* A tied head is the embedding under another name. If both come, they are compared before either is
 * written. Where that can't be done, the later one is a second write, which must change nothing. */
static berth_status add_tied(batch_builder *self, const tensor_source *source, berth_error *error) {
    tensor_key key = {.tensor = self->model->config->tensors.embedding};
    const tensor_source *other = source == self->tied_head ? self->embedding : self->tied_head;
    if (other && !is_streamed(source)) {
        berth_dtype dtype = place_dtype(layout_find(self->model, key));
        uint64_t checksum = 0, other_checksum = 0;
        TRY(find_checksum(source, dtype, &checksum, error));
        TRY(find_checksum(other, dtype, &other_checksum, error));
        if (checksum == other_checksum)
            return BERTH_OK;
        return fail(error, BERTH_INVALID,
                    "lm_head.weight differs from model.embed_tokens.weight, but the model was "
                    "started with the two tied");
    }
    if (other)
        self->result->given[layout_unit(self->model, key)] = 0;
    return add_units(self, source, key, NULL, error);
}

static berth_status add_source(batch_builder *self, const tensor_source *source, tensor_key key,
                               const quant_tensor *quant, berth_error *error) {
    const tensor_table *table = &self->model->config->tensors;
    if (!self->model->tied || quant ||
        (key.tensor != table->head && key.tensor != table->embedding))
        return add_units(self, source, key, quant, error);
    const tensor_source **seen = key.tensor == table->head ? &self->tied_head : &self->embedding;
    if (*seen)
        return fail(error, BERTH_INVALID, "%s is given twice", source->name);
    *seen = source;
    return add_tied(self, source, error);
}

static berth_status add_sources(batch_builder *self, const tensor_source *sources, size_t count,
                                berth_error *error) {
    bool transposes = has_transposed_experts(self->model, sources, count);
    for (const tensor_source *source = sources; source < sources + count; source++) {
        if (tensor_is_skipped(&self->model->config->tensors, source->name))
            continue;
        tensor_key key;
        const quant_tensor *quant = NULL;
        tensor_source upright = *source;
        self->is_transposed = transposes && transpose_if_stacked(self->model, &upright);
        berth_status status = admit_source(self->model, &upright, &key, &quant, error);
        if (status != BERTH_OK && source->file)
            error_prefix(error, "%s", source->file->path);
        TRY(status);
        if (!quant || quant->use != USE_NONE)
            TRY(add_source(self, source, key, quant, error));
    }
    weight_batch *result = self->result;
    if (result->whole && name_absent_units(self->model, result->given, BERTH_INVALID,
                                           "tensors are missing from the checkpoint", error))
        return BERTH_INVALID;
    for (size_t i = 0; i < result->count && result->split.status == BERTH_OK; i++) {
        tensor_key unit = result->items[i].key;
        check_whole_unit(self->model, unit, result->given[layout_unit(self->model, unit)],
                         &result->split);
    }
    return BERTH_OK;
}

berth_status weight_batch_check(weight_batch *self, const layout *model,
                                const tensor_source *sources, size_t count, bool whole,
                                berth_error *error) {
    size_t most = size_min(model->units * (model->most_stored_rows ? MAX_QUANT_TENSORS : 1),
                           size_multiply(count, 2 * model->config->experts + 2));
    *self = (weight_batch){.items = calloc(size_add(most, 1), sizeof *self->items),
                           .given = calloc(size_add(model->units, 1), 1),
                           .whole = whole};
    berth_status status =
        self->items && self->given
            ? add_sources(&(batch_builder){.result = self, .model = model}, sources, count, error)
            : fail_memory(error, "a list of tensors");
    if (status != BERTH_OK)
        weight_batch_free(self);
    return status;
}

berth_status weight_batch_dummy(weight_batch *self, const layout *model, berth_error *error) {
    *self = (weight_batch){.items = calloc(size_add(model->units, 1), sizeof *self->items),
                           .whole = true};
    if (!self->items)
        return fail_memory(error, "a list of tensors");
    for (; self->count < model->units; self->count++)
        self->items[self->count] =
            float_item(model, layout_key(model, self->count), BERTH_BFLOAT16);
    return BERTH_OK;
}

/* Refuses floats that a quantized checkpoint has where the running model has codes. A fresh start
 * would keep them as floats, so quantizing them would give other logits. */
static berth_status refuse_rounding(const weight_batch *self, const layout *model,
                                    berth_error *error) {
    for (const weight_item *item = self->items; item < self->items + self->count; item++) {
        const tensor_place *place = layout_find(model, item->key);
        if (place->stored && !item->quant)
            return fail(error, BERTH_INVALID,
                        "%s: %s is floats in a quantized checkpoint, but its slot holds %s. Start "
                        "from this folder; or, to have it rounded, remove the folder's "
                        "quantization config",
                        item->source->file->path, item->source->name, place_format_name(place));
    }
    return BERTH_OK;
}

berth_status weight_batch_from_folder(weight_batch *self, const layout *model, const char *folder,
                                      bool whole, checkpoint *files, berth_error *error) {
    if (!folder[0])
        return weight_batch_dummy(self, model, error);
    bool quantized = false;
    TRY(checkpoint_open(folder, files, error));
    TRY(config_check_same(folder, model->config, &quantized, error));
    TRY(weight_batch_check(self, model, files->tensors, files->count, whole, error));
    berth_status status = quantized ? refuse_rounding(self, model, error) : BERTH_OK;
    if (status != BERTH_OK)
        weight_batch_free(self);
    return status;
}

uint64_t weight_batch_identity(const weight_batch *self, const layout *model) {
    uint64_t identity = 0;
    for (const weight_item *item = self->items; item < self->items + self->count; item++)
        if (item->source)
            identity += XXH3_64bits_withSeed(&item->source->file->identity, sizeof identity,
                                             layout_unit(model, item->key));
    return identity;
}

uint64_t weight_batch_stamp(const weight_batch *self, const layout *model) {
    uint64_t stamp = 0;
    for (const weight_item *item = self->items; item < self->items + self->count; item++)
        if (item->source)
            stamp += random_at(item->source->file->stamp, layout_unit(model, item->key));
    return stamp | 1;
}

berth_status weight_batch_check_unchanged(const weight_batch *self, berth_error *error) {
    const source_file *checked = NULL;
    for (const weight_item *item = self->items; item < self->items + self->count; item++) {
        if (!item->source || !item->source->file || item->source->file == checked)
            continue;
        checked = item->source->file;
        source_file now = *checked;
        TRY(source_identify(&now, error));
        if (now.identity != checked->identity)
            return fail(error, BERTH_IO, "%s changed while it was being read", checked->path);
    }
    return BERTH_OK;
}

berth_status weight_batch_fingerprint(const weight_batch *self, const layout *model,
                                      uint64_t *fingerprint, berth_error *error) {
    *fingerprint = 0;
    for (const weight_item *item = self->items; item < self->items + self->count; item++) {
        if (!item->source)
            continue;
        char room[256];
        const void *sample = NULL;
        size_t bytes = item->end_row * item->row_bytes;
        size_t count = size_min(bytes, sizeof room);
        TRY(source_read(item->source, item->offset + (bytes - count) / 2, count, room, &sample,
                        error));
        *fingerprint += XXH3_64bits_withSeed(sample, count, layout_unit(model, item->key));
    }
    return BERTH_OK;
}

void weight_batch_free(weight_batch *self) {
    free(self->items);
    free(self->given);
    *self = (weight_batch){0};
}
