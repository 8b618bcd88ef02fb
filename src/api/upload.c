/* The public calls for an upload: a safetensors file that arrives as a stream. It passes through
 * one fixed buffer, from which whole pieces of rows go to the writer, so a tensor may be any size.
 */
#include <endian.h>
#include <stdlib.h>

#include "api/part.h"
#include "base/sized.h"
#include "base/system.h"
#include "checkpoint/safetensors.h"

/* The buffer must hold the whole header, so this is the largest header too. */
static const size_t least_buffer_bytes = 16 * MIB;
static const size_t batch_bytes = 2 * MIB; /* handed on while they are still in cache */
static const char upload_name[] = "the upload";

struct berth_upload {
    update_part part;
    bool started; /* its header has been checked */

    size_t size; /* of the file; SIZE_MAX until it is known */
    char *buffer;
    size_t capacity;
    size_t buffer_start, received; /* places in the file */

    tensor_source *sources;
    size_t source_count;
};

berth_status berth_update_upload(berth_engine *engine, const berth_update *update, size_t bytes,
                                 berth_upload **upload, berth_error *error) {
    size_t capacity =
        size_max(least_buffer_bytes, batch_bytes + largest_piece_bytes(&engine->config));
    berth_upload *self = calloc(1, sizeof *self);
    char *room = malloc(capacity);
    if (!self || !room) {
        free(self);
        free(room);
        return part_refuse(engine, update,
                           &(berth_error){BERTH_NO_MEMORY, "out of memory for an upload"}, error);
    }
    *self = (berth_upload){.size = bytes, .buffer = room, .capacity = capacity};
    if (part_open(&self->part, engine, update, NULL) == BERTH_OK) {
        *upload = self;
        return BERTH_OK;
    }
    berth_status status = part_end(&self->part, error);
    berth_upload_close(self);
    return status;
}

berth_status berth_upload_open(berth_engine *engine, size_t bytes, const char *version,
                               berth_upload **upload, berth_error *error) {
    berth_update update = {.size = sizeof update, .version = version};
    return berth_update_upload(engine, &update, bytes, upload, error);
}

static berth_status take_header(berth_upload *self, berth_error *error) {
    uint64_t length = 0;
    if (self->received < sizeof length)
        return BERTH_OK;
    memcpy(&length, self->buffer, sizeof length);
    length = le64toh(length);
    if (length > least_buffer_bytes - sizeof length)
        return fail(error, BERTH_INVALID,
                    "%s is not a safetensors file with a header of at most %zu MiB", upload_name,
                    least_buffer_bytes / MIB);
    if (self->received < sizeof length + length)
        return BERTH_OK;
    TRY(safetensors_parse(self->buffer + sizeof length, length, upload_name, self->size,
                          &self->sources, &self->source_count, &self->size, error));
    trim_heap();
    TRY(part_admit(&self->part, self->sources, self->source_count));
    self->started = true;
    return BERTH_OK;
}

/* Writes the pieces that are whole, and keeps only the bytes after them. */
static berth_status write_pieces(berth_upload *self) {
    TRY(part_write(&self->part,
                   (stream_window){self->buffer_start, self->received, .on_host = self->buffer}));
    size_t needed = part_first_needed(&self->part, self->received);
    memmove(self->buffer, self->buffer + (needed - self->buffer_start), self->received - needed);
    self->buffer_start = needed;
    return BERTH_OK;
}

static berth_status take_bytes(berth_upload *self, const char *data, size_t bytes,
                               berth_error *error) {
    while (bytes > 0) {
        size_t held = self->received - self->buffer_start;
        size_t count = size_min(
            bytes, size_min(batch_bytes - self->received % batch_bytes, self->capacity - held));
        memcpy(self->buffer + held, data, count);
        self->received += count;
        data += count;
        bytes -= count;
        if (!self->started)
            TRY(take_header(self, error));
        if (self->received > self->size)
            return fail(error, BERTH_INVALID, "%s goes on past its end, at %zu bytes", upload_name,
                        self->size);
        if (self->started && self->received % batch_bytes == 0)
            TRY(write_pieces(self));
    }
    return part_keep_alive(&self->part);
}

berth_status berth_upload_write(berth_upload *upload, const void *data, size_t bytes,
                                berth_error *error) {
    berth_error *outcome = &upload->part.outcome;
    if (outcome->status == BERTH_OK && take_bytes(upload, data, bytes, outcome) == BERTH_OK)
        return BERTH_OK;
    return part_end(&upload->part, error);
}

berth_status berth_upload_finish(berth_upload *upload, size_t *tensors, berth_error *error) {
    update_part *part = &upload->part;
    if (!part->ended && (!upload->started || upload->received < upload->size))
        error_set(&part->outcome, BERTH_INVALID,
                  "%s is cut short: it ends after %zu bytes, inside %s", upload_name,
                  upload->received, upload->started ? "its tensors" : "its header");
    else if (!part->ended)
        write_pieces(upload);
    if (tensors)
        *tensors = upload->source_count;
    return part_end(part, error);
}

void berth_upload_close(berth_upload *upload) {
    if (!upload)
        return;
    /* Even one that wrote nothing is a part that its update now lacks. */
    error_set(&upload->part.outcome, BERTH_IO, "%s broke off after %zu bytes", upload_name,
              upload->received);
    part_end(&upload->part, NULL);
    part_free(&upload->part);
    free(upload->sources);
    free(upload->buffer);
    free(upload);
}
