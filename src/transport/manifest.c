#include "transport/manifest.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"
#include "checkpoint/safetensors.h"

enum {
    MOST_NAME_BYTES = 512,
    MOST_BROADCASTS = 1 << 20,
    BROADCAST_ALIGNMENT = 256 /* NCCL is slower on unaligned memory */
};

/* With MOST_SENT_TENSORS, this keeps every place in a stream far from overflow. */
static const size_t most_tensor_bytes = 1024 * GIB;

typedef struct torch_dtype {
    const char *name, *stored_type;
    size_t bytes;
} torch_dtype;

/* Even a dtype that no slot takes has a size, which is needed to receive and discard it. */
static const torch_dtype torch_dtypes[] = {
    {"bfloat16", "BF16", 2},
    {"float16", "F16", 2},
    {"float32", "F32", 4},
    {"float64", "F64", 8},
    {"float8_e4m3fn", "F8_E4M3", 1},
    {"float8_e5m2", "F8_E5M2", 1},
    {"float8_e8m0fnu", "F8_E8M0", 1},
    {"float8_e4m3fnuz", "F8_E4M3FNUZ", 1},
    {"float8_e5m2fnuz", "F8_E5M2FNUZ", 1},
    {"float4_e2m1fn_x2", "F4", 1},
    {"bool", "BOOL", 1},
    {"int8", "I8", 1},
    {"uint8", "U8", 1},
    {"int16", "I16", 2},
    {"uint16", "U16", 2},
    {"int32", "I32", 4},
    {"uint32", "U32", 4},
    {"int64", "I64", 8},
    {"uint64", "U64", 8},
    {"complex64", "C64", 8},
};

static const torch_dtype *find_dtype(const char *name, size_t length) {
    for (const torch_dtype *row = torch_dtypes; row < torch_dtypes + COUNT_OF(torch_dtypes); row++)
        if (strlen(row->name) == length && memcmp(row->name, name, length) == 0)
            return row;
    return NULL;
}

/* A torch.dtype is pickled as its name in the module torch. */
static const torch_dtype *find_pickled_dtype(const pickle_value *dtype) {
    const pickle_value *name = pickle_item(dtype, 1);
    return pickle_is(dtype, PICKLE_NAME) ? find_dtype(name->bytes, name->count) : NULL;
}

size_t pickled_dtype_bytes(const pickle_value *dtype) {
    const torch_dtype *found = find_pickled_dtype(dtype);
    return found ? found->bytes : 0;
}

bool pickled_shape(const pickle_value *value, size_t shape[MOST_SENT_RANK], size_t *rank) {
    if (pickle_calls(value, "Size"))
        value = pickle_item(pickle_item(value, 1), 0);
    if (!pickle_is_sequence(value) || value->count > MOST_SENT_RANK)
        return false;
    for (*rank = 0; *rank < value->count; ++*rank)
        if (!pickle_size(value->items[*rank], &shape[*rank]))
            return false;
    return true;
}

/* ---- The list ------------------------------------------------------------------------------ */

static berth_status append(manifest *self, tensor_source tensor, size_t name_length,
                           berth_error *error) {
    if (self->count == MOST_SENT_TENSORS)
        return fail(error, BERTH_INVALID, "one call may send at most %d tensors",
                    MOST_SENT_TENSORS);
    if (name_length > MOST_NAME_BYTES || memchr(tensor.name, '\0', name_length))
        return fail(error, BERTH_INVALID, "a tensor's name has a NUL, or more than %d bytes",
                    MOST_NAME_BYTES);
    if (self->count == self->capacity) {
        size_t capacity = size_max(2 * self->capacity, 16);
        tensor_source *grown = realloc(self->tensors, capacity * sizeof *grown);
        if (!grown)
            return fail_memory(error, "a list of tensors");
        self->tensors = grown;
        self->capacity = capacity;
    }
    if (!(tensor.name = strndup(tensor.name, name_length)))
        return fail_memory(error, "a list of tensors");
    self->tensors[self->count++] = tensor;
    return BERTH_OK;
}

static berth_status add(manifest *self, const char *name, size_t name_length,
                        const torch_dtype *dtype, const size_t *shape, size_t rank,
                        berth_error *error) {
    tensor_source tensor = {.name = name,
                            .dtype = stored_type_dtype(dtype->stored_type),
                            .stored_type = dtype->stored_type,
                            .rank = rank,
                            .bytes = dtype->bytes};
    for (size_t i = 0; i < rank; i++) {
        if (i < MAX_RANK)
            tensor.shape[i] = shape[i];
        tensor.bytes = size_multiply(tensor.bytes, shape[i]);
    }
    if (tensor.bytes > most_tensor_bytes)
        return fail(error, BERTH_INVALID, "%.*s has more than %zu GiB",
                    (int)size_min(name_length, 300), name, most_tensor_bytes / GIB);
    return append(self, tensor, name_length, error);
}

berth_status manifest_add(manifest *self, const berth_sent_tensor *tensors, size_t count,
                          berth_error *error) {
    for (size_t i = 0; i < count; i++) {
        const berth_sent_tensor *given = tensors ? &tensors[i] : &(berth_sent_tensor){0};
        if (!given->name || !given->dtype || (given->rank > 0 && !given->shape))
            return fail(error, BERTH_INVALID, "tensors[%zu] lacks its name, dtype or shape", i);
        const char *type = given->dtype;
        type += strncmp(type, "torch.", strlen("torch.")) == 0 ? strlen("torch.") : 0;
        const torch_dtype *dtype = find_dtype(type, strlen(type));
        if (!dtype)
            return fail(error, BERTH_INVALID, "%.300s has the unknown dtype \"%.60s\"", given->name,
                        given->dtype);
        TRY(add(self, given->name, strlen(given->name), dtype, given->shape, given->rank, error));
    }
    return BERTH_OK;
}

berth_status manifest_add_copy(manifest *self, const tensor_source *tensor, berth_error *error) {
    return append(self, *tensor, strlen(tensor->name), error);
}

berth_status manifest_add_pickled(manifest *self, const pickle_value *name,
                                  const pickle_value *dtype, const pickle_value *shape,
                                  berth_error *error) {
    size_t extents[MOST_SENT_RANK], rank = 0;
    const torch_dtype *type = find_pickled_dtype(dtype);
    if (!pickle_is(name, PICKLE_TEXT))
        return fail(error, BERTH_INVALID, "a tensor in the pickle has no name");
    if (!type || !pickled_shape(shape, extents, &rank))
        return fail(error, BERTH_INVALID, "%.*s has no %s in the pickle",
                    (int)size_min(name->count, 300), name->bytes, type ? "shape" : "known dtype");
    return add(self, name->bytes, name->count, type, extents, rank, error);
}

void manifest_free(manifest *self) {
    for (size_t i = 0; i < self->count; i++)
        free((char *)self->tensors[i].name);
    free(self->tensors);
    *self = (manifest){0};
}

/* ---- Framings ------------------------------------------------------------------------------ */

/* Ends a broadcast, and begins the next. NCCL sends nothing for one of no bytes. */
static berth_status close_broadcast(stream_span *open, buffer *broadcasts, berth_error *error) {
    if (broadcasts->length / sizeof *open == MOST_BROADCASTS)
        return fail(error, BERTH_INVALID, "one call may make at most %d broadcasts",
                    MOST_BROADCASTS);
    if (open->bytes > 0)
        buffer_append(broadcasts, open, sizeof *open);
    *open = (stream_span){.start = round_up(open->start + open->bytes, BROADCAST_ALIGNMENT)};
    return broadcasts->failed ? fail_memory(error, "a list of broadcasts") : BERTH_OK;
}

static void add_to_broadcast(stream_span *open, tensor_source *tensor) {
    tensor->offset = open->start + open->bytes;
    open->bytes += tensor->bytes;
}

/* A broadcast ends after the tensor that takes it past `threshold`. */
static berth_status lay_out_buckets(manifest *self, size_t threshold, buffer *broadcasts,
                                    berth_error *error) {
    stream_span open = {0};
    for (size_t i = 0; i < self->count; i++) {
        add_to_broadcast(&open, &self->tensors[i]);
        if (open.bytes > threshold)
            TRY(close_broadcast(&open, broadcasts, error));
    }
    return close_broadcast(&open, broadcasts, error);
}

/* The stream is cut every `capacity` bytes, through tensors too. A chunk is sent without any
 * padding at its end. */
static berth_status lay_out_chunks(manifest *self, size_t capacity, buffer *broadcasts,
                                   berth_error *error) {
    if (capacity == 0)
        return fail(error, BERTH_INVALID, "a packed buffer must have at least %d bytes",
                    CHUNK_ALIGNMENT);
    size_t start = 0, end = 0; /* of the open chunk, and of the latest tensor */
    for (size_t i = 0; i < self->count; i++) {
        tensor_source *tensor = &self->tensors[i];
        tensor->offset = round_up(end, CHUNK_ALIGNMENT);
        end = tensor->bytes > 0 ? tensor->offset + tensor->bytes : end;
        for (; round_up(end, CHUNK_ALIGNMENT) - start >= capacity; start += capacity)
            TRY(close_broadcast(&(stream_span){start, size_min(capacity, end - start)}, broadcasts,
                                error));
    }
    return close_broadcast(&(stream_span){start, end - size_min(start, end)}, broadcasts, error);
}

berth_status manifest_lay_out(manifest *self, berth_framing framing, size_t buffer_bytes,
                              buffer *broadcasts, berth_error *error) {
    switch (framing) {
    case BERTH_ONE_BY_ONE:
        return lay_out_buckets(self, 0, broadcasts, error);
    case BERTH_FLATTENED:
        return lay_out_buckets(self, SIZE_MAX, broadcasts, error);
    case BERTH_PACKED_BUCKETS:
        return lay_out_buckets(self, buffer_bytes, broadcasts, error);
    case BERTH_PACKED_CHUNKS:
        return lay_out_chunks(self, buffer_bytes / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT, broadcasts,
                              error);
    default:
        return fail(error, BERTH_INVALID, "framing %d is not one for a list of tensors", framing);
    }
}

berth_status manifest_from_prime_rl(manifest *self, const pickle_value *layer, buffer *broadcasts,
                                    berth_error *error) {
    if (!pickle_is(layer, PICKLE_DICT))
        return fail(error, BERTH_INVALID, "prime-rl's description of a layer is not a dict");
    stream_span open = {0};
    for (size_t i = 0; i < layer->count; i += 2) {
        const pickle_value *entries = layer->items[i + 1];
        if (!pickle_is_sequence(entries))
            return fail(error, BERTH_INVALID, "prime-rl's description of a dtype is not a list");
        for (size_t j = 0; j < entries->count; j++) {
            TRY(manifest_add_pickled(self, pickle_item(entries->items[j], 0), layer->items[i],
                                     pickle_item(entries->items[j], 1), error));
            add_to_broadcast(&open, &self->tensors[self->count - 1]);
        }
        TRY(close_broadcast(&open, broadcasts, error));
    }
    return BERTH_OK;
}
