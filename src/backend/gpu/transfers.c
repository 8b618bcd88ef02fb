/* Copies into, out of and within a GPU's regions, and the calls that write weights. A weight goes
 * to a staging buffer as it is, and a kernel converts, quantizes and packs it into place. */
#include <string.h>

#include "backend/gpu/device.h"
#include "backend/minifloats.h"

const void *gpu_view(const backend *self, const void *address, size_t bytes, void *room) {
    device_state *state = self->state;
    const char *saved = saved_bytes(state, address);
    if (saved)
        return saved;
    staged_stream *stream = stream_take(state);
    for (size_t at = 0; at < bytes; at += state->staging_bytes)
        stream_receive(stream, (char *)room + at, (const char *)address + at,
                       size_min(state->staging_bytes, bytes - at));
    stream_return(stream);
    return room;
}

void gpu_gather(const backend *self, const char *const *addresses, size_t count, strided_runs shape,
                char *to) {
    size_t most = (self->state->staging_bytes - 64) / (sizeof *addresses + shape.room_bytes);
    staged_stream *stream = stream_borrow(self->state);
    for (size_t at = 0; at < count; at += most) {
        size_t some = size_min(most, count - at), list_bytes = some * sizeof *addresses;
        char *gathered = stream->device + round_up(list_bytes, 64);
        stream_send(stream, stream->device, (const void *)(addresses + at), list_bytes);
        gpu_launch_gather(&stream->queue, (const char *const *)stream->device, some, shape,
                          gathered);
        stream_receive(stream, to + at * shape.room_bytes, gathered, some * shape.room_bytes);
    }
    stream_return(stream);
}

/* An expert that arrives from another rank is on the device, even if the weights are offloaded. */
void gpu_copy(const backend *self, void *address, const void *from, size_t bytes) {
    char *saved = saved_bytes(self->state, address);
    if (saved) {
        memmove(saved, gpu_view(self, from, bytes, saved), bytes);
        return;
    }
    staged_stream *stream = stream_take(self->state);
    vendor_copy(self->state->card, stream->handle, address, from, bytes);
    stream_wait(stream);
    stream_return(stream);
}

void gpu_swap(const backend *self, void *address, void *other, size_t bytes) {
    char *first = saved_bytes(self->state, address), *second = saved_bytes(self->state, other);
    staged_stream *stream = stream_take(self->state);
    if (first) {
        memcpy(stream->host, first, bytes);
        memcpy(first, second, bytes);
        memcpy(second, stream->host, bytes);
    } else {
        gpu_launch_swap(&stream->queue, address, other, bytes);
        stream_wait(stream);
    }
    stream_return(stream);
}

/* Even a source that is on the device is copied, since it may be unaligned, or on another GPU. */
static staged_stream *begin_write(const backend *self, const void *source, size_t bytes) {
    staged_stream *stream = stream_take(self->state);
    *stream->nonfinite = 0;
    stream_send(stream, stream->device, source, bytes);
    return stream;
}

static bool end_write(staged_stream *stream) {
    stream_wait(stream);
    bool finite = *stream->nonfinite == 0;
    stream_return(stream);
    return finite;
}

bool gpu_pack(const backend *self, void *address, const matrix *shape, size_t first_row,
              size_t rows, const void *source, berth_dtype source_dtype) {
    staged_stream *stream =
        begin_write(self, source, rows * shape->columns * dtype_size(source_dtype));
    gpu_launch_pack(&stream->queue, address, shape, first_row, rows, stream->device, source_dtype,
                    stream->nonfinite);
    return end_write(stream);
}

bool gpu_write_vector(const backend *self, float *address, size_t count, berth_dtype dtype,
                      const void *source, berth_dtype source_dtype) {
    staged_stream *stream = begin_write(self, source, count * dtype_size(source_dtype));
    gpu_launch_write_vector(&stream->queue, address, count, dtype, stream->device, source_dtype,
                            stream->nonfinite);
    return end_write(stream);
}

static size_t stored_bytes(const quant_slice *where, stored_form form) {
    size_t last = ((where->rows - 1) >> form.row_shift) * where->row_stride +
                  ((where->columns - 1) >> form.column_shift) * where->column_stride;
    if (where->part == PART_SCALES)
        return (last + 1) * scale_size(form.scales);
    bool has_words = where->part == PART_ROW_SCALES || form.row_shift || form.column_shift > 1;
    return (last + 1) * (has_words ? sizeof(uint32_t) : 1);
}

bool gpu_write_stored(const backend *self, void *address, const matrix *shape,
                      const quant_slice *where, stored_form form, const void *source) {
    staged_stream *stream = begin_write(self, source, stored_bytes(where, form));
    gpu_launch_write_slice(&stream->queue, address, shape, where, form, stream->device,
                           stream->nonfinite);
    return end_write(stream);
}

bool gpu_write_slice(const backend *self, void *address, const matrix *shape,
                     const quant_slice *where, const void *source) {
    return gpu_write_stored(self, address, shape, where,
                            (stored_form){.scales = shape->format.dtype}, source);
}

/* A stream's device buffer ends with a checksum. The rest of these bytes are for alignment. */
enum { SPARE_BYTES = 128 };

/* Room for PACK_ROWS rows as floats, and beside them as they are packed, which is never larger than
 * BF16. */
size_t gpu_workspace_bytes(size_t columns) {
    return PACK_ROWS * columns * sizeof(float) +
           gpu_matrix_bytes(PACK_ROWS, columns, (weight_format){.dtype = BERTH_BFLOAT16}) +
           SPARE_BYTES;
}

/* Queues the unpacking of as many of the rows as fit in the stream's device buffer, and gives their
 * number. Rows from a multiple of PACK_ROWS on are a matrix of their own, so they can be sent from
 * an offloaded copy. */
static size_t unpack_some(staged_stream *stream, const matrix *packed, size_t first_row,
                          size_t rows, berth_dtype dtype) {
    size_t row_bytes = packed->columns * dtype_size(dtype);
    size_t piece_bytes = gpu_matrix_bytes(PACK_ROWS, packed->columns, packed->format);
    size_t pieces =
        (stream->owner->staging_bytes - SPARE_BYTES) / (piece_bytes + PACK_ROWS * row_bytes);
    matrix part = *packed;
    part.rows = size_min(pieces * PACK_ROWS, rows);
    part.data = (const char *)packed->data + gpu_matrix_bytes(first_row, part.columns, part.format);
    const char *saved = saved_bytes(stream->owner, part.data);
    if (saved) {
        char *room = stream->device + round_up(part.rows * row_bytes, 64);
        stream_send(stream, room, saved, gpu_matrix_bytes(part.rows, part.columns, part.format));
        part.data = room;
    }
    gpu_launch_unpack(&stream->queue, &part, 0, part.rows, stream->device, dtype);
    return part.rows;
}

void gpu_unpack(const backend *self, const matrix *packed, size_t first_row, size_t rows, void *to,
                berth_dtype to_dtype) {
    size_t row_bytes = packed->columns * dtype_size(to_dtype);
    staged_stream *stream = stream_take(self->state);
    for (size_t done = 0, some; done < rows; done += some) {
        some = unpack_some(stream, packed, first_row + done, rows - done, to_dtype);
        stream_receive(stream, (char *)to + done * row_bytes, stream->device, some * row_bytes);
    }
    stream_return(stream);
}

static uint64_t *begin_checksum(staged_stream *stream) {
    uint64_t *sum = (uint64_t *)(stream->device + stream->owner->staging_bytes) - 1;
    vendor_zero(stream->owner->card, stream->handle, sum, sizeof *sum);
    return sum;
}

static uint64_t end_checksum(staged_stream *stream, const uint64_t *sum) {
    uint64_t checksum = 0;
    stream_receive(stream, &checksum, sum, sizeof checksum);
    stream_return(stream);
    return checksum;
}

/* It reads no region, so it need not wait for a step. */
uint64_t gpu_checksum(const backend *self, berth_dtype dtype, const void *data,
                      berth_dtype given_dtype, size_t count) {
    size_t size = dtype_size(given_dtype), most = (self->state->staging_bytes - SPARE_BYTES) / size;
    staged_stream *stream = stream_borrow(self->state);
    uint64_t *sum = begin_checksum(stream);
    for (size_t at = 0; at < count; at += most) {
        size_t some = size_min(most, count - at);
        vendor_import(self->state->card, stream->handle, stream->device,
                      (const char *)data + at * size, some * size);
        gpu_launch_checksum(&stream->queue, sum, dtype, stream->device, given_dtype, at, some);
    }
    return end_checksum(stream, sum);
}

uint64_t gpu_checksum_matrix(const backend *self, berth_dtype dtype, const matrix *packed) {
    staged_stream *stream = stream_take(self->state);
    uint64_t *sum = begin_checksum(stream);
    for (size_t row = 0, some; row < packed->rows; row += some) {
        some = unpack_some(stream, packed, row, packed->rows - row, dtype);
        gpu_launch_checksum(&stream->queue, sum, dtype, stream->device, dtype,
                            row * packed->columns, some * packed->columns);
        stream_wait(stream); /* a saved copy's next rows take the same pinned buffer */
    }
    return end_checksum(stream, sum);
}
