#include "api/part.h"

#include <stdio.h>

#include "api/updates.h"
#include "base/clock.h"
#include "base/error.h"

static berth_status post(update_part *self, command_kind kind, const weight_batch *tensors,
                         const staged_tensors *staged) {
    command cmd = {.kind = kind,
                   .write = {.call = self->call,
                             .tensors = tensors,
                             .update = self->update,
                             .staged = staged,
                             .cuts = self->cuts},
                   .error = self->outcome};
    /* An earlier failure says more than that the update has failed. */
    bool keeps_cause = kind == COMMAND_UPLOAD_END && self->outcome.status != BERTH_OK;
    mailbox_post_command(&self->engine->mailbox, &cmd, keeps_cause ? NULL : &self->outcome);
    self->update = cmd.write.update;
    self->last_post = clock_seconds();
    return self->outcome.status;
}

/* A transposed expert has no whole row until all of it has come. */
size_t largest_piece_bytes(const engine_config *config) {
    size_t piece = store_workspace_bytes(&config->weights, &config->device);
    if (config->model.tensors.may_transpose_experts)
        piece = size_max(piece, 2 * config->weights.most_expert_values * sizeof(float));
    return piece;
}

berth_status part_open(update_part *self, berth_engine *engine, const berth_update *update,
                       const berth_error *refusal) {
    *self = (update_part){.engine = engine};
    berth_status status = read_update(&self->call, update, &self->outcome);
    if (refusal && refusal->status != BERTH_OK)
        self->outcome = *refusal;
    if (status == BERTH_OK && self->call.version) {
        snprintf(self->version, sizeof self->version, "%s", self->call.version);
        self->call.version = self->version;
    }
    command_kind kind = self->outcome.status == BERTH_OK ? COMMAND_UPLOAD_JOIN : COMMAND_REFUSE;
    self->ended = post(self, kind, NULL, NULL) != BERTH_OK;
    return self->outcome.status;
}

void part_free(update_part *self) {
    weight_batch_free(&self->tensors);
}

berth_status part_refuse(berth_engine *engine, const berth_update *update, const berth_error *cause,
                         berth_error *error) {
    update_part refused;
    part_open(&refused, engine, update, cause);
    return part_end(&refused, error);
}

berth_status part_admit(update_part *self, const tensor_source *sources, size_t count) {
    TRY(self->outcome.status);
    TRY(weight_batch_check(&self->tensors, &self->engine->config.weights, sources, count, false,
                           &self->outcome));
    if (!self->update)
        self->ended = post(self, COMMAND_UPLOAD_START, &self->tensors, NULL) != BERTH_OK;
    return self->outcome.status;
}

static size_t place_in_stream(const weight_item *item) {
    return item->source->offset + item->offset + item->first_row * item->row_bytes;
}

/* The item's rows that have come. */
static size_t rows_by(const weight_item *item, size_t end) {
    size_t bytes = end - size_min(place_in_stream(item), end);
    bool is_unusable = item->line_values > 0 && bytes < weight_item_expert_bytes(item);
    return is_unusable ? 0 : bytes / item->row_bytes;
}

berth_status part_write(update_part *self, stream_window window) {
    TRY(self->outcome.status);
    weight_item *first = self->tensors.items + self->next_item;
    weight_item *item = first, *end = self->tensors.items + self->tensors.count;
    size_t rows = 0;
    for (; item < end; item++) {
        if (window.on_host)
            item->staged =
                window.on_host + (size_min(place_in_stream(item), window.end) - window.start);
        rows = rows_by(item, window.end);
        if (item->first_row + rows < item->end_row)
            break;
    }
    self->next_item = (size_t)(item - self->tensors.items);
    weight_batch ready = {.items = first, .count = (size_t)(item - first)};
    weight_item rest = item < end ? *item : (weight_item){0};
    if (item < end && rows > 0 && rows >= item->row_step) {
        rest.first_row = item->end_row = item->first_row + rows / item->row_step * item->row_step;
        ready.count++;
    }
    if (ready.count > 0 && (window.on_host || window.staged))
        post(self, COMMAND_UPLOAD_WRITE, &ready, window.staged);
    if (item < end)
        *item = rest;
    return self->outcome.status;
}

size_t part_first_needed(const update_part *self, size_t end) {
    if (self->next_item == self->tensors.count)
        return end;
    return size_min(place_in_stream(&self->tensors.items[self->next_item]), end);
}

berth_status part_keep_alive(update_part *self) {
    double quiet = clock_seconds() - self->last_post;
    if (self->update != 0 && !self->ended && self->outcome.status == BERTH_OK &&
        quiet > self->engine->config.options.update_idle_seconds / 16)
        post(self, COMMAND_UPLOAD_WRITE, NULL, NULL);
    return self->outcome.status;
}

berth_status part_end(update_part *self, berth_error *error) {
    if (!self->ended)
        post(self, COMMAND_UPLOAD_END, NULL, NULL);
    self->ended = true;
    if (error && self->outcome.status != BERTH_OK)
        *error = self->outcome;
    return self->outcome.status;
}
