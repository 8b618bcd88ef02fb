#include "weights/store.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/floats.h"
#include "base/sizes.h"

/* Large enough that a read's overhead vanishes, and small enough to stay in a core's cache. */
static const size_t staging_bytes = 128 * KIB;

size_t piece_rows(const tensor_place *place, berth_dtype dtype) {
    size_t fit = staging_bytes / (place->columns * dtype_size(dtype));
    return size_max(fit / PIECE_ROWS, 1) * PIECE_ROWS;
}

size_t store_workspace_bytes(const layout *model) {
    size_t columns = round_up(model->most_columns, WIDTH_MULTIPLE);
    return size_max(staging_bytes, PIECE_ROWS * columns * sizeof(float));
}

berth_status store_create(weight_store *self, const layout *model, const backend *device,
                          pool *threads, uint16_t *device_maps, size_t map_stride,
                          berth_error *error) {
    const model_config *config = model->config;
    *self = (weight_store){
        .model = model,
        .device = device,
        .threads = threads,
        .memory = {.name = "the weights", .bytes = model->bytes},
        .states = calloc(model->units, 1),
        .missing = model->units,
        .placement = calloc(config->layers * model->slots + 1, sizeof *self->placement),
        .maps = calloc(config->layers * config->experts * map_stride + 1, sizeof *self->maps),
        .device_maps = device_maps,
        .map_stride = map_stride,
        .moves = calloc(model->slots + 1, sizeof *self->moves)};
    if (!self->states || !self->placement || !self->maps || !self->moves)
        return fail_memory(error, "the expert maps");
    for (size_t layer = 0; config->experts > 0 && layer < config->layers; layer++) {
        int32_t *row = self->placement + layer * model->slots;
        for (size_t slot = 0; slot < model->slots; slot++)
            row[slot] = (int32_t)(slot % config->experts);
        store_place(self, layer, row);
    }
    return device->reserve(&self->memory, error);
}

void store_destroy(weight_store *self) {
    if (self->device)
        self->device->unreserve(&self->memory);
    free(self->states);
    free(self->placement);
    free(self->maps);
    free(self->moves);
}

slot_list store_slots(const weight_store *self, tensor_key key) {
    static const uint16_t only = 0;
    if (!role_is_expert(key.part))
        return (slot_list){&only, 1};
    size_t expert = key.layer * self->model->config->experts + key.expert;
    const uint16_t *entry = self->maps + expert * self->map_stride;
    return (slot_list){entry + 1, entry[0]};
}

void store_drop(weight_store *self) {
    self->device->release(&self->memory);
    store_forget(self);
}

void store_forget(weight_store *self) {
    memset(self->states, UNIT_MISSING, self->model->units);
    self->missing = self->model->units;
    self->touched = 0;
    self->head_unchecked = false;
}

static void settle_touched(weight_store *self, unit_state outcome) {
    for (size_t unit = 0; unit < self->model->units; unit++)
        if (self->states[unit] == UNIT_TOUCHED)
            self->states[unit] = (uint8_t)outcome;
    self->touched = 0;
}

void store_abandon(weight_store *self) {
    self->missing += self->touched;
    self->head_unchecked = false;
    settle_touched(self, UNIT_MISSING);
}

berth_status store_finish(weight_store *self, berth_error *error) {
    tensor_key embedding = {.part = ROLE_EMBEDDING};
    /* While the embedding is missing, the check waits for the update that brings it. */
    if (self->head_unchecked && self->states[layout_unit(self->model, embedding)] != UNIT_MISSING) {
        uint64_t digest = 0;
        berth_status status = store_digest(self, embedding, &digest, error);
        if (status == BERTH_OK && digest != self->head_digest)
            status = fail_head_differs(error);
        if (status != BERTH_OK) {
            store_abandon(self);
            return status;
        }
        self->head_unchecked = false;
    }
    settle_touched(self, UNIT_PRESENT);
    return BERTH_OK;
}
