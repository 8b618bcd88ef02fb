#include "weights/parcel.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/floats.h"
#include "base/sizes.h"

berth_status find_tensor(const layout *model, const char *name, tensor_key *key,
                         berth_error *error) {
    if (name_parse(name, key) && layout_find(model, *key))
        return BERTH_OK;
    return fail(error, BERTH_NOT_FOUND, "%.300s is not a tensor of this %s model", name,
                model->config->family->model_type);
}

size_t name_absent_units(const layout *model, const uint8_t *flags, berth_status status,
                         const char *lead, berth_error *error) {
    enum { NAMED = 3 };
    char names[NAMED * (BERTH_NAME_BYTES + 2)] = "";
    size_t absent = 0;
    for (size_t unit = 0; unit < model->units; unit++) {
        if (flags[unit] || ++absent > NAMED)
            continue;
        char *end = stpcpy(names + strlen(names), absent > 1 ? ", " : "");
        name_format(model->config->family->names, layout_key(model, unit), end);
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
    name_format(model->config->family->names, unit, name);
    return fail(error, status, "%s %s", name, problem);
}

berth_status fail_head_differs(berth_error *error) {
    return fail(error, BERTH_INVALID,
                "lm_head.weight differs from model.embed_tokens.weight, but the model was started "
                "with the two tied");
}

enum { SHAPE_TEXT_BYTES = 128 };

static const char *spell_shape(const size_t *shape, size_t rank, char text[SHAPE_TEXT_BYTES]) {
    char *end = stpcpy(text, "[");
    for (size_t i = 0; i < size_min(rank, MAX_RANK); i++)
        end += snprintf(end, 24, "%s%zu", i ? ", " : "", shape[i]);
    stpcpy(end, rank > MAX_RANK ? ", ...]" : "]");
    return text;
}

static berth_status check_source(const layout *model, const tensor_source *source, tensor_key *key,
                                 berth_error *error) {
    if (find_tensor(model, source->name, key, error) != BERTH_OK) {
        if (error)
            error->status = BERTH_INVALID;
        return BERTH_INVALID;
    }
    if (!dtype_is_float(source->dtype))
        return fail(error, BERTH_UNSUPPORTED, "%s is %s, but only BF16, F16 and F32 are supported",
                    source->name, source->stored_type);
    size_t shape[MAX_RANK], rank = layout_shape(model, *key, shape);
    char found[SHAPE_TEXT_BYTES], expected[SHAPE_TEXT_BYTES];
    if (source->rank != rank || memcmp(source->shape, shape, rank * sizeof *shape) != 0)
        return fail(error, BERTH_INVALID, "%s has the shape %s, but config.json implies %s",
                    source->name, spell_shape(source->shape, source->rank, found),
                    spell_shape(shape, rank, expected));
    size_t bytes = dtype_size(source->dtype);
    for (size_t i = 0; i < rank; i++)
        bytes = size_multiply(bytes, shape[i]);
    if (source->bytes != bytes)
        return fail(error, BERTH_INVALID, "%s has %zu bytes, but its shape and dtype need %zu",
                    source->name, source->bytes, bytes);
    return BERTH_OK;
}

typedef struct gathering {
    parcel *result;
    const layout *model;
    uint8_t *given; /* for each unit */
    const tensor_source *embedding, *tied_head;
} gathering;

static berth_status add_units(gathering *self, const tensor_source *source, tensor_key key,
                              berth_error *error) {
    size_t units = layout_unit_count(self->model, key);
    for (size_t i = 0; i < units; i++) {
        tensor_key unit_key = layout_unit_key(key, i);
        if (self->given[layout_unit(self->model, unit_key)]++)
            return fail(error, BERTH_INVALID, "%s is given twice, under this name or another",
                        source->name);
        self->result->items[self->result->count++] =
            (parcel_item){unit_key, source, source->bytes / units * i,
                          .end_row = layout_find(self->model, unit_key)->rows};
    }
    return BERTH_OK;
}

static bool is_streamed(const tensor_source *source) {
    return !source->data && !source->file;
}

static berth_status settle_tying(gathering *self, berth_error *error) {
    tensor_key key = {.part = ROLE_EMBEDDING};
    const tensor_place *place = layout_find(self->model, key);
    const tensor_source *embedding = self->embedding, *head = self->tied_head;
    parcel *result = self->result;
    if (head && !embedding && result->whole) { /* some savers keep the head's name of the two */
        TRY(add_units(self, head, key, error));
        embedding = head;
        head = NULL;
    }
    result->lossy_embedding = place->format.codes ? embedding : NULL;
    if (embedding && !is_streamed(embedding) && (head || result->lossy_embedding))
        TRY(source_digest(embedding, place_dtype(place), &result->embedding_digest, error));
    if (!head)
        return BERTH_OK;
    if (!is_streamed(head))
        TRY(source_digest(head, place_dtype(place), &result->head_digest, error));
    if (is_streamed(head) || !embedding) {
        result->lone_head = head;
        return BERTH_OK;
    }
    result->paired_head = result->embedding_digest == result->head_digest;
    return result->paired_head ? BERTH_OK : fail_head_differs(error);
}

static berth_status gather(gathering *self, const tensor_source *sources, size_t count,
                           berth_error *error) {
    for (const tensor_source *source = sources; source < sources + count; source++) {
        if (name_is_extra(source->name))
            continue;
        tensor_key key;
        berth_status status = check_source(self->model, source, &key, error);
        if (status != BERTH_OK && source->file)
            error_prefix(error, "%s", source->file->path);
        TRY(status);
        if (key.part == ROLE_EMBEDDING)
            self->embedding = source;
        if (key.part != ROLE_HEAD || !self->model->tied)
            TRY(add_units(self, source, key, error));
        else if (self->tied_head)
            return fail(error, BERTH_INVALID, "%s is given twice", source->name);
        else
            self->tied_head = source;
    }
    if (self->model->tied)
        TRY(settle_tying(self, error));
    if (self->result->whole && name_absent_units(self->model, self->given, BERTH_INVALID,
                                                 "tensors are missing from the checkpoint", error))
        return BERTH_INVALID;
    return BERTH_OK;
}

berth_status parcel_check(parcel *self, const layout *model, const tensor_source *sources,
                          size_t count, bool whole, berth_error *error) {
    size_t most = size_min(model->units, size_multiply(count, 2 * model->config->experts + 1));
    *self = (parcel){.items = calloc(size_add(most, 1), sizeof *self->items), .whole = whole};
    gathering state = {self, model, .given = calloc(size_add(model->units, 1), 1)};
    berth_status status = self->items && state.given ? gather(&state, sources, count, error)
                                                     : fail_memory(error, "a list of tensors");
    free(state.given);
    if (status != BERTH_OK)
        parcel_free(self);
    return status;
}

berth_status parcel_dummy(parcel *self, const layout *model, berth_error *error) {
    *self =
        (parcel){.items = calloc(size_add(model->units, 1), sizeof *self->items), .whole = true};
    if (!self->items)
        return fail_memory(error, "a list of tensors");
    for (; self->count < model->units; self->count++) {
        tensor_key key = layout_key(model, self->count);
        self->items[self->count] = (parcel_item){key, .end_row = layout_find(model, key)->rows};
    }
    return BERTH_OK;
}

berth_status parcel_from_folder(parcel *self, const layout *model, const char *folder,
                                checkpoint *files, berth_error *error) {
    if (!folder[0])
        return parcel_dummy(self, model, error);
    TRY(checkpoint_open(folder, files, error));
    TRY(config_check_same(folder, model->config, error));
    return parcel_check(self, model, files->tensors, files->count, true, error);
}

size_t parcel_row_bytes(const layout *model, const parcel_item *item) {
    return layout_find(model, item->key)->columns *
           dtype_size(item->source ? item->source->dtype : BERTH_BFLOAT16);
}

/* A rank should read only its own experts, so one stands for them all. */
berth_status parcel_fingerprint(const parcel *self, const layout *model, uint64_t *fingerprint,
                                berth_error *error) {
    *fingerprint = 0;
    for (const parcel_item *item = self->items; item < self->items + self->count; item++) {
        if (!item->source || item->key.expert > 0)
            continue;
        char room[256];
        const void *sample = NULL;
        size_t bytes = item->end_row * parcel_row_bytes(model, item);
        size_t count = size_min(bytes, sizeof room);
        TRY(source_read(item->source, item->offset + (bytes - count) / 2, count, room, &sample,
                        error));
        *fingerprint += XXH3_64bits_withSeed(sample, count, layout_unit(model, item->key));
    }
    return BERTH_OK;
}

void parcel_free(parcel *self) {
    free(self->items);
    *self = (parcel){0};
}
