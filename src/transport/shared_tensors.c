#include "transport/shared_tensors.h"

#include <string.h>

#include "base/error.h"

/* The arguments of torch.multiprocessing.reductions.rebuild_cuda_tensor. */
enum {
    ARGUMENT_SHAPE = 1,
    ARGUMENT_STRIDES,
    ARGUMENT_FIRST_ELEMENT,
    ARGUMENT_DTYPE = 5,
    ARGUMENT_DEVICE, /* an index in the sender's process; SGLang puts the UUID here */
    ARGUMENT_HANDLE,
    ARGUMENT_STORAGE_BYTES,
    ARGUMENT_STORAGE_OFFSET,
    ARGUMENT_COUNTER_FILE = 11,
    ARGUMENT_COUNTER_INDEX,
    ARGUMENT_EVENT,
    ARGUMENT_NEEDS_EVENT,
    ARGUMENT_COUNT
};

enum { MOST_INNER_PICKLE_BYTES = 4096, MOST_VISITED = 1 << 22 };

/* ---- One pickled tensor -------------------------------------------------------------------- */

static berth_status check_arguments(const pickle_value *arguments, berth_error *error) {
    if (!arguments || (arguments->kind != PICKLE_TUPLE && arguments->kind != PICKLE_LIST) ||
        arguments->count != ARGUMENT_COUNT)
        return fail(error, BERTH_INVALID,
                    "the pickle does not hold a CUDA tensor as torch.multiprocessing shares one");
    return BERTH_OK;
}

static berth_status find_arguments(const pickle_value *tensor, const pickle_value **arguments,
                                   berth_error *error) {
    if (pickle_calls(tensor, "rebuild_tensor") || pickle_calls(tensor, "_rebuild_tensor_v2"))
        return fail(error, BERTH_UNSUPPORTED,
                    "the pickle holds a tensor that is not shared by CUDA IPC. Send tensors on a "
                    "CPU by gloo, or upload them");
    bool is_shared = pickle_calls(tensor, "rebuild_cuda_tensor") ||
                     pickle_calls(tensor, "_rebuild_cuda_tensor_modified");
    *arguments = is_shared ? pickle_item(tensor, 1) : NULL;
    if (!*arguments)
        return fail(error, BERTH_INVALID,
                    "the pickle does not hold a CUDA tensor where one belongs");
    return check_arguments(*arguments, error);
}

/* Its bytes, if they lie in a row. */
static berth_status measure(const pickle_value *arguments, size_t *bytes, berth_error *error) {
    size_t shape[MOST_SENT_RANK], strides[MOST_SENT_RANK], rank = 0, stride_count = 0, values = 1;
    size_t value_bytes = pickled_dtype_bytes(arguments->items[ARGUMENT_DTYPE]);
    if (value_bytes == 0 || !pickled_shape(arguments->items[ARGUMENT_SHAPE], shape, &rank) ||
        !pickled_shape(arguments->items[ARGUMENT_STRIDES], strides, &stride_count) ||
        stride_count != rank)
        return fail(error, BERTH_INVALID, "a pickled tensor lacks a known dtype, or a shape");
    bool is_contiguous = true;
    for (size_t axis = rank; axis-- > 0;) {
        is_contiguous &= shape[axis] == 1 || strides[axis] == values;
        values = size_multiply(values, shape[axis]);
    }
    *bytes = size_multiply(values, value_bytes);
    if (!is_contiguous && values > 0)
        return fail(error, BERTH_UNSUPPORTED, "a shared tensor is not contiguous");
    return BERTH_OK;
}

/* From torch 2.5, a byte with a version and one with a kind come before the driver's handle. */
static berth_status read_handle(const pickle_value *handle, shared_memory *memory,
                                berth_error *error) {
    size_t length = pickle_is(handle, PICKLE_BYTES) ? handle->count : 0;
    if (length > 2 && length != IPC_HANDLE_BYTES && handle->bytes[1] == 'e')
        return fail(error, BERTH_UNSUPPORTED,
                    "a shared tensor is in an expandable segment. Start the trainer with "
                    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False");
    if (length != IPC_HANDLE_BYTES && (length != IPC_HANDLE_BYTES + 2 || handle->bytes[1] != 'c'))
        return fail(error, BERTH_UNSUPPORTED,
                    "a shared tensor's handle, of %zu bytes, is of no known kind", length);
    memcpy(memory->handle, handle->bytes + length - IPC_HANDLE_BYTES, IPC_HANDLE_BYTES);
    return BERTH_OK;
}

static berth_status read_memory(const pickle_value *arguments, shared_memory *memory,
                                berth_error *error) {
    pickle_value *const *given = arguments->items;
    size_t first = 0, storage_bytes = 0, storage_offset = 0, needs_event = 0;
    if (!pickle_size(given[ARGUMENT_FIRST_ELEMENT], &first) ||
        !pickle_size(given[ARGUMENT_STORAGE_BYTES], &storage_bytes) ||
        !pickle_size(given[ARGUMENT_STORAGE_OFFSET], &storage_offset))
        return fail(error, BERTH_INVALID, "a pickled tensor lacks its place in its storage");
    first = size_multiply(first, pickled_dtype_bytes(given[ARGUMENT_DTYPE]));
    if (size_add(first, memory->bytes) > storage_bytes)
        return fail(error, BERTH_INVALID, "a pickled tensor runs past the %zu bytes of its storage",
                    storage_bytes);
    memory->offset = storage_offset + first;
    const pickle_value *event = given[ARGUMENT_EVENT];
    memory->has_event = pickle_size(given[ARGUMENT_NEEDS_EVENT], &needs_event) && needs_event;
    if (memory->has_event && (event->kind != PICKLE_BYTES || event->count != IPC_HANDLE_BYTES))
        return fail(error, BERTH_INVALID, "a pickled tensor lacks the handle of its event");
    if (memory->has_event)
        memcpy(memory->event, event->bytes, IPC_HANDLE_BYTES);
    return read_handle(given[ARGUMENT_HANDLE], memory, error);
}

/* A buffer is listed even if it is refused, so that its counter is released. An empty one has no
 * handle. */
static berth_status add_buffer(shared_tensors *self, const pickle_value *arguments, size_t rank,
                               size_t index, berth_error *error) {
    if (shared_buffer_count(self) == MOST_SENT_TENSORS)
        return fail(error, BERTH_INVALID, "one call may share at most %d tensors",
                    MOST_SENT_TENSORS);
    shared_buffer added = {.rank = rank, .pickle = index};
    const pickle_value *file = arguments->items[ARGUMENT_COUNTER_FILE];
    size_t counter = 0;
    if (file->kind == PICKLE_BYTES &&
        pickle_size(arguments->items[ARGUMENT_COUNTER_INDEX], &counter))
        TRY(ipc_counter_name(&added.counter, file->bytes, file->count, counter, error));
    berth_status status = measure(arguments, &added.memory.bytes, error);
    if (status == BERTH_OK && added.memory.bytes > 0)
        status = read_memory(arguments, &added.memory, error);
    buffer_append(&self->buffers, &added, sizeof added);
    return self->buffers.failed ? fail_memory(error, "a list of tensors") : status;
}

static size_t latest_buffer_bytes(const shared_tensors *self) {
    return shared_buffer_at(self, shared_buffer_count(self) - 1)->memory.bytes;
}

/* Says that the latest copy is in the latest buffer. */
static berth_status place_copy(shared_tensors *self, size_t offset, berth_error *error) {
    tensor_source *copy = &self->copies.tensors[self->copies.count - 1];
    size_t holder = shared_buffer_count(self) - 1;
    copy->offset = offset;
    buffer_append(&self->holders, &holder, sizeof holder);
    if (self->holders.failed)
        return fail_memory(error, "a list of tensors");
    if (size_add(offset, copy->bytes) > latest_buffer_bytes(self))
        return fail(error, BERTH_INVALID, "%s runs past the %zu bytes that were shared for it",
                    copy->name, latest_buffer_bytes(self));
    return BERTH_OK;
}

/* ---- GPUs ---------------------------------------------------------------------------------- */

/* As torch prints a UUID: 32 hexadecimal digits, with dashes. */
static bool read_uuid(const pickle_value *text, gpu_uuid *uuid) {
    static const char digits[] = "0123456789abcdef";
    if (!text || !pickle_is(text, PICKLE_TEXT) || text->count != 2 * UUID_BYTES + 4)
        return false;
    size_t count = 0;
    *uuid = (gpu_uuid){{0}};
    for (size_t i = 0; i < text->count && count / 2 < UUID_BYTES; i++) {
        const char *digit = text->bytes[i] ? strchr(digits, text->bytes[i]) : NULL;
        if (!digit)
            continue;
        char *byte = &uuid->bytes[count++ / 2];
        *byte = (char)((uint8_t)*byte << 4 | (digit - digits));
    }
    return count / 2 == UUID_BYTES;
}

static bool is_on(const shared_tensors *self, size_t rank, const gpu_uuid *uuid) {
    return memcmp(&self->gpus[rank], uuid, sizeof *uuid) == 0;
}

/* The rank that a pickle is meant for, unless the tensor's UUID says that it is on another's GPU.
 */
static berth_status choose_rank(const shared_tensors *self, const pickle_value *device,
                                size_t index, size_t *rank, berth_error *error) {
    gpu_uuid uuid;
    bool has_uuid = read_uuid(device, &uuid);
    *rank = index;
    if (index < self->ranks && (!has_uuid || is_on(self, index, &uuid)))
        return BERTH_OK;
    if (!has_uuid)
        return fail(error, BERTH_INVALID, "there is a pickle for rank %zu, but the engine has %zu",
                    index, self->ranks);
    for (*rank = 0; *rank < self->ranks; ++*rank)
        if (is_on(self, *rank, &uuid))
            return BERTH_OK;
    return fail(error, BERTH_INVALID, "a tensor is on the GPU %.*s, which this engine does not use",
                (int)device->count, device->bytes);
}

/* ---- SGLang -------------------------------------------------------------------------------- */

static berth_status add_sglang_buffer(shared_tensors *self, const pickle_value *tensor,
                                      size_t index, const pickle_value **arguments,
                                      berth_error *error) {
    TRY(find_arguments(tensor, arguments, error));
    /* slime fills in for a rank with nothing to send, with an empty tensor on any GPU. */
    size_t rank = 0;
    if (!pickle_is(pickle_item(*arguments, ARGUMENT_HANDLE), PICKLE_NONE))
        TRY(choose_rank(self, pickle_item(*arguments, ARGUMENT_DEVICE), index, &rank, error));
    return add_buffer(self, *arguments, rank, index, error);
}

static berth_status read_bucket(shared_tensors *self, const pickle_value *bucket, size_t index,
                                berth_error *error) {
    const pickle_value *metadata = pickle_member(bucket, "metadata"), *arguments = NULL;
    if (!pickle_is_sequence(metadata))
        return fail(error, BERTH_INVALID, "a flattened bucket has no metadata");
    TRY(add_sglang_buffer(self, pickle_member(bucket, "flattened_tensor"), index, &arguments,
                          error));
    for (size_t i = 0; i < metadata->count; i++) {
        const pickle_value *entry = metadata->items[i];
        TRY(manifest_add_pickled(&self->copies, pickle_member(entry, "name"),
                                 pickle_member(entry, "dtype"), pickle_member(entry, "shape"),
                                 error));
        const tensor_source *copy = &self->copies.tensors[self->copies.count - 1];
        size_t start = 0, end = 0;
        bool has_span = pickle_size(pickle_member(entry, "start_idx"), &start) &&
                        pickle_size(pickle_member(entry, "end_idx"), &end);
        /* They count the flattened tensor's elements, which older releases did not make bytes. */
        size_t unit = pickled_dtype_bytes(arguments->items[ARGUMENT_DTYPE]);
        if (!has_span || end < start || size_multiply(end - start, unit) != copy->bytes)
            return fail(error, BERTH_INVALID, "%s has %zu bytes, but another span in its bucket",
                        copy->name, copy->bytes);
        TRY(place_copy(self, size_multiply(start, unit), error));
    }
    return BERTH_OK;
}

static berth_status read_named(shared_tensors *self, const pickle_value *name,
                               const pickle_value *tensor, size_t index, berth_error *error) {
    const pickle_value *arguments = NULL;
    TRY(add_sglang_buffer(self, tensor, index, &arguments, error));
    TRY(manifest_add_pickled(&self->copies, name, arguments->items[ARGUMENT_DTYPE],
                             arguments->items[ARGUMENT_SHAPE], error));
    return place_copy(self, 0, error);
}

/* A LocalSerializedTensor holds a further pickle for each rank. */
static berth_status read_serialized(shared_tensors *self, const pickle_value *name,
                                    const pickle_value *tensor, size_t index, berth_error *error) {
    const pickle_value *own = pickle_item(pickle_member(tensor, "values"), index);
    if (!pickle_is(own, PICKLE_BYTES) || own->count > MOST_INNER_PICKLE_BYTES)
        return fail(error, BERTH_INVALID,
                    "a LocalSerializedTensor has no pickle of a CUDA tensor for rank %zu", index);
    pickle inner;
    berth_status status = pickle_read(&inner, own->bytes, own->count, error);
    if (status == BERTH_OK)
        status = read_named(self, name, inner.root, index, error);
    pickle_free(&inner);
    return status;
}

berth_status shared_read_sglang(shared_tensors *self, const pickle_value *root, size_t index,
                                berth_error *error) {
    if (pickle_is(root, PICKLE_DICT))
        return read_bucket(self, root, index, error);
    if (!pickle_is_sequence(root))
        return fail(error, BERTH_INVALID,
                    "the pickle is neither a flattened bucket nor a list of named tensors");
    for (size_t i = 0; i < root->count; i++) {
        const pickle_value *name = pickle_item(root->items[i], 0);
        const pickle_value *tensor = pickle_item(root->items[i], 1);
        TRY(pickle_calls(tensor, "LocalSerializedTensor")
                ? read_serialized(self, name, tensor, index, error)
                : read_named(self, name, tensor, index, error));
    }
    return BERTH_OK;
}

/* ---- vLLM and SkyRL ------------------------------------------------------------------------ */

static berth_status add_end_to_end(shared_tensors *self, const manifest *listed,
                                   berth_error *error) {
    for (size_t i = 0, offset = 0; listed && i < listed->count;
         offset += listed->tensors[i++].bytes) {
        TRY(manifest_add_copy(&self->copies, &listed->tensors[i], error));
        TRY(place_copy(self, offset, error));
    }
    return BERTH_OK;
}

berth_status shared_read_by_gpu(shared_tensors *self, const pickle_value *root,
                                const manifest *listed, berth_error *error) {
    if (!pickle_is(root, PICKLE_DICT) || (self->visited += root->count) > MOST_VISITED)
        return fail(error, BERTH_INVALID, "the handles are not a dict by GPU, or are too many");
    size_t before = shared_buffer_count(self);
    for (size_t i = 0; i < root->count; i += 2) {
        const pickle_value *arguments = root->items[i + 1];
        if (pickle_is(pickle_item(arguments, 0), PICKLE_NAME) && arguments->count == 2)
            arguments = arguments->items[1]; /* SkyRL sends the function too */
        gpu_uuid uuid;
        bool has_uuid = read_uuid(root->items[i], &uuid);
        for (size_t rank = 0; has_uuid && rank < self->ranks; rank++) {
            if (!is_on(self, rank, &uuid))
                continue;
            TRY(check_arguments(arguments, error));
            TRY(add_buffer(self, arguments, rank, 0, error));
            TRY(add_end_to_end(self, listed, error));
        }
    }
    if (shared_buffer_count(self) == before && (root->count > 0 || listed))
        return fail(error, BERTH_INVALID,
                    "none of the handles is for a GPU that this engine uses. CUDA IPC needs the "
                    "trainer on the same GPUs");
    return BERTH_OK;
}

berth_status shared_read_each(shared_tensors *self, const pickle_value *root,
                              const manifest *listed, berth_error *error) {
    if (!pickle_is_sequence(root) || root->count != listed->count)
        return fail(error, BERTH_INVALID, "the handles are not a list as long as the %zu names",
                    listed->count);
    for (size_t i = 0; i < listed->count; i++) {
        const tensor_source *tensor = &listed->tensors[i];
        size_t first = shared_buffer_count(self);
        TRY(shared_read_by_gpu(self, root->items[i], &(manifest){listed->tensors + i, 1, 1},
                               error));
        for (size_t added = first; added < shared_buffer_count(self); added++)
            if (shared_buffer_at(self, added)->memory.bytes != tensor->bytes)
                return fail(error, BERTH_INVALID, "%s has %zu bytes, but its handle has more",
                            tensor->name, tensor->bytes);
    }
    return BERTH_OK;
}

void shared_tensors_free(shared_tensors *self) {
    buffer_free(&self->buffers);
    buffer_free(&self->holders);
    manifest_free(&self->copies);
}
