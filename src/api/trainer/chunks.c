/* Rows are written straight from the sender's buffer, but for the piece that a chunk's end cuts.
 * Its start is kept in the staging, and the next call copies its rest behind that. The staging has
 * two halves, since one piece may run through several small chunks. */
#include "api/trainer/chunks.h"

#include "api/trainer/mapping.h"
#include "base/error.h"

void close_chunk_stream(channel_call *call) {
    chunk_stream *stream = &call->engine->channels->chunks;
    if (!stream->is_open)
        return;
    unmap_buffers(call, &stream->shared);
    channel_stage(call, 0, NULL);
    manifest_free(&stream->cut);
    shared_tensors_free(&stream->shared);
    *stream = (chunk_stream){0};
}

static berth_status open_stream(channel_call *call, chunk_stream *stream, size_t buffer_bytes,
                                shared_tensors *shared, berth_error *error) {
    close_chunk_stream(call);
    *stream = (chunk_stream){.is_open = true,
                             .capacity = buffer_bytes / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT,
                             .shared = {.buffers = shared->buffers}};
    shared->buffers = (buffer){0};
    if (stream->capacity == 0 || stream->capacity > 1024 * GIB)
        return fail(error, BERTH_INVALID, "a chunk's capacity must be from %d bytes to 1024 GiB",
                    CHUNK_ALIGNMENT);
    return BERTH_OK;
}

/* The cut tensor, if any, and then those that start in this chunk. */
static berth_status list_tensors(chunk_stream *stream, const manifest *listed, bool last,
                                 manifest *tensors, berth_error *error) {
    size_t chunk_end = stream->next_chunk + stream->capacity;
    if (stream->cut.count > 0)
        TRY(manifest_add_copy(tensors, stream->cut.tensors, error));
    for (size_t i = 0; i < listed->count; i++) {
        tensor_source tensor = listed->tensors[i];
        tensor.offset = round_up(stream->end, CHUNK_ALIGNMENT);
        if (tensor.bytes > 0 && (tensor.offset < stream->next_chunk || tensor.offset >= chunk_end))
            return fail(error, BERTH_INVALID,
                        "%s does not start in the chunk that lists it, so a call has been lost",
                        tensor.name);
        stream->end = tensor.bytes > 0 ? tensor.offset + tensor.bytes : stream->end;
        TRY(manifest_add_copy(tensors, &tensor, error));
    }
    if (last && stream->end > chunk_end)
        return fail(error, BERTH_INVALID, "the last chunk ends inside a tensor");
    return BERTH_OK;
}

static berth_status find_bases(const channel_call *call, const chunk_stream *stream, size_t bytes,
                               char **bases, berth_error *error) {
    for (size_t i = 0; i < shared_buffer_count(&stream->shared); i++) {
        const shared_buffer *each = shared_buffer_at(&stream->shared, i);
        if (each->memory.bytes >= bytes)
            bases[each->rank] = each->address;
    }
    for (size_t rank = 0; rank < call->ranks; rank++)
        if (!bases[rank])
            return fail(error, BERTH_INVALID,
                        "no buffer of %zu bytes has been shared on the GPU of rank %zu", bytes,
                        rank);
    return BERTH_OK;
}

static berth_status write_chunk(channel_call *call, chunk_stream *stream, update_part *part,
                                berth_error *error) {
    char *bases[BERTH_MAX_RANKS] = {0};
    size_t start = stream->next_chunk, end = size_min(stream->end, start + stream->capacity);
    if (end <= start)
        return BERTH_OK;
    size_t piece = round_up(largest_piece_bytes(&call->engine->config), KIB);
    TRY(map_buffers(call, &stream->shared, error));
    TRY(find_bases(call, stream, end - start, bases, error));
    TRY(channel_stage(call, 4 * piece, error));
    TRY(part_write(part, (stream_window){.end = start})); /* passes over what has been written */

    device_window whole = {start, end, bases, 0}, written = whole;
    if (part_first_needed(part, start) < start) {
        device_window head = {start, size_min(end, start + piece), bases, 0};
        written = (device_window){start, head.end, call->staging, (2 * stream->half + 1) * piece};
        TRY(channel_copy(call, head, start, written.offset, error));
        TRY(channel_write(part, written));
    }
    if (part_first_needed(part, end) >= start)
        TRY(channel_write(part, written = whole));
    size_t needed = part_first_needed(part, end);
    stream->half = 1 - stream->half;
    return channel_copy(call, written, needed, (2 * stream->half + 1) * piece - (end - needed),
                        error);
}

/* Moves on to the next chunk, and notes the tensor that runs into it. */
static berth_status advance(chunk_stream *stream, const manifest *tensors, update_part *part,
                            berth_error *error) {
    part->cuts = -(int)stream->cut.count;
    manifest_free(&stream->cut);
    stream->next_chunk += stream->capacity;
    for (size_t i = 0; i < tensors->count; i++) {
        const tensor_source *tensor = &tensors->tensors[i];
        if (tensor->bytes > 0 && tensor->offset + tensor->bytes > stream->next_chunk)
            TRY(manifest_add_copy(&stream->cut, tensor, error));
    }
    part->cuts += (int)stream->cut.count;
    return BERTH_OK;
}

static berth_status take_chunk(channel_call *call, update_part *part, const berth_handles *asked,
                               const manifest *listed, manifest *tensors, berth_error *error) {
    chunk_stream *stream = &call->engine->channels->chunks;
    if (!stream->is_open)
        return fail(error, BERTH_CONFLICT, "a packed stream's first chunk has not come");
    TRY(list_tensors(stream, listed, asked->last, tensors, error));
    TRY(part_admit(part, tensors->tensors, tensors->count));
    if (stream->update && stream->update != part->update)
        return fail(error, BERTH_CONFLICT, "this chunk's stream began in another update");
    stream->update = call->update = part->update;
    TRY(write_chunk(call, stream, part, error));
    return advance(stream, tensors, part, error);
}

void import_chunk(channel_call *call, update_part *part, const berth_handles *asked,
                  const manifest *listed, shared_tensors *shared) {
    berth_error *outcome = &part->outcome;
    manifest tensors = {0};
    if (outcome->status == BERTH_OK && asked->buffer_bytes > 0)
        open_stream(call, &call->engine->channels->chunks, asked->buffer_bytes, shared, outcome);
    if (outcome->status == BERTH_OK)
        take_chunk(call, part, asked, listed, &tensors, outcome);
    /* No mapping outlasts a call, or a trainer that died would leave its memory taken. */
    if (outcome->status != BERTH_OK || asked->last)
        close_chunk_stream(call);
    else
        unmap_buffers(call, NULL);
    manifest_free(&tensors);
}
