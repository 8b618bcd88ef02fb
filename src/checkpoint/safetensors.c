#include "checkpoint/safetensors.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/sizes.h"

enum { LENGTH_BYTES = SAFETENSORS_LENGTH_BYTES, MAX_HEADER_BYTES = 100000000 };

typedef struct stored_type {
    const char *name;
    size_t bits;
    berth_dtype dtype;
} stored_type;

static const stored_type stored_types[] = {
    {"BF16", 16, BERTH_BFLOAT16},
    {"F16", 16, BERTH_FLOAT16},
    {"F32", 32, BERTH_FLOAT32},
    {"F64", .bits = 64},
    {"C64", .bits = 64},
    {"BOOL", .bits = 8},
    {"U8", 8, BERTH_UINT8},
    {"I8", 8, BERTH_INT8},
    {"U16", .bits = 16},
    {"I16", .bits = 16},
    {"U32", .bits = 32},
    {"I32", 32, BERTH_INT32},
    {"U64", .bits = 64},
    {"I64", 64, BERTH_INT64},
    {"F8_E4M3", 8, BERTH_FLOAT8_E4M3},
    {"F8_E5M2", .bits = 8},
    {"F8_E8M0", 8, BERTH_FLOAT8_E8M0},
    {"F8_E4M3FNUZ", .bits = 8},
    {"F8_E5M2FNUZ", .bits = 8},
    {"F4", .bits = 4},
    {"F6_E2M3", .bits = 6},
    {"F6_E3M2", .bits = 6},
};

const char *stored_type_name(berth_dtype dtype) {
    for (size_t i = 0; dtype != BERTH_DTYPE_AUTO && i < COUNT_OF(stored_types); i++)
        if (stored_types[i].dtype == dtype)
            return stored_types[i].name;
    return NULL;
}

berth_dtype stored_type_dtype(const char *name) {
    for (size_t i = 0; i < COUNT_OF(stored_types); i++)
        if (strcmp(stored_types[i].name, name) == 0)
            return stored_types[i].dtype;
    return BERTH_DTYPE_AUTO;
}

static bool size_at(json_object *array, size_t index, size_t *size) {
    int64_t number = 0;
    bool whole = json_whole_number(json_object_array_get_idx(array, index), &number);
    *size = (size_t)number;
    return whole && number >= 0;
}

static berth_status read_entry(json_object *entry, tensor_source *tensor, berth_error *error) {
    json_reader reader = {.source = tensor->name, .error = error};
    reader_require(&reader, entry, "dtype");
    reader_require(&reader, entry, "shape");
    reader_require(&reader, entry, "data_offsets");
    const char *type_name = reader_string(&reader, entry, "dtype", "");
    json_object *shape = reader_array(&reader, entry, "shape");
    json_object *offsets = reader_array(&reader, entry, "data_offsets");
    TRY(reader.status);

    const stored_type *type = stored_types;
    while (strcmp(type->name, type_name) != 0)
        if (++type == stored_types + COUNT_OF(stored_types))
            return fail(error, BERTH_INVALID, "%s has the unknown dtype \"%s\"", tensor->name,
                        type_name);
    tensor->dtype = type->dtype;
    tensor->stored_type = type->name;

    size_t bits = type->bits, end = 0;
    tensor->rank = json_length(shape);
    for (size_t i = 0, extent; i < tensor->rank; i++) {
        if (!size_at(shape, i, &extent))
            return fail(error, BERTH_INVALID, "the shape of %s is not a list of sizes",
                        tensor->name);
        if (i < MAX_RANK)
            tensor->shape[i] = extent;
        bits = size_multiply(bits, extent);
    }
    if (json_length(offsets) != 2 || !size_at(offsets, 0, &tensor->offset) ||
        !size_at(offsets, 1, &end) || end < tensor->offset)
        return fail(error, BERTH_INVALID, "the data_offsets of %s are not a start and an end",
                    tensor->name);
    tensor->bytes = end - tensor->offset;
    if (bits != tensor->bytes * 8)
        return fail(error, BERTH_INVALID,
                    "the data_offsets of %s span %zu bytes, which its shape and dtype don't give",
                    tensor->name, tensor->bytes);
    return BERTH_OK;
}

static int by_offset(const void *left, const void *right) {
    const tensor_source *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

/* Also makes the offsets count from the start of the file. */
static berth_status check_coverage(tensor_source *tensors, size_t count, size_t start, size_t size,
                                   berth_error *error) {
    qsort(tensors, count, sizeof *tensors, by_offset);
    size_t end = start;
    for (size_t i = 0; i < count; i++) {
        tensors[i].offset += start;
        if (tensors[i].offset != end)
            return fail(error, BERTH_INVALID, "%s %s the tensor before it", tensors[i].name,
                        tensors[i].offset < end ? "overlaps" : "leaves a gap after");
        end = size_add(end, tensors[i].bytes);
    }
    if (end > size)
        return fail(error, BERTH_INVALID,
                    "it has %zu bytes, but its header says %zu: the file is cut short, as by an "
                    "incomplete download",
                    size, end);
    if (end < size && size != SIZE_MAX)
        return fail(error, BERTH_INVALID, "%zu bytes follow its last tensor", size - end);
    return BERTH_OK;
}

berth_status safetensors_parse(const char *text, size_t length, const char *name, size_t size,
                               tensor_source **tensors, size_t *count, size_t *end,
                               berth_error *error) {
    json_object *header = NULL;
    TRY(json_load_within(text, length, MAX_HEADER_BYTES, name, &header, error));
    json_object_object_del(header, "__metadata__");

    size_t entries = (size_t)json_object_object_length(header), name_bytes = 1;
    json_object_iter member;
    json_object_object_foreachC(header, member) name_bytes += strlen(member.key) + 1;
    tensor_source *list = calloc(1, entries * sizeof *list + name_bytes);
    berth_status status = list ? BERTH_OK : fail_memory(error, "its list of tensors");
    *end = LENGTH_BYTES + length;
    if (list) {
        tensor_source *next = list;
        char *names = (char *)(list + entries);
        json_object_object_foreachC(header, member) {
            next->name = names;
            names = stpcpy(names, member.key) + 1;
            status = read_entry(member.val, next, error);
            if (status != BERTH_OK)
                break;
            *end = size_add(*end, next++->bytes);
        }
    }
    json_object_put(header);
    if (status == BERTH_OK)
        status = check_coverage(list, entries, LENGTH_BYTES + length, size, error);
    if (status != BERTH_OK) {
        error_prefix(error, "%s", name);
        free(list);
        return status;
    }
    *tensors = list;
    *count = entries;
    return BERTH_OK;
}

berth_status safetensors_list(const source_file *file, size_t size, tensor_source **tensors,
                              size_t *count, berth_error *error) {
    uint64_t length = 0;
    if (size >= LENGTH_BYTES)
        TRY(file_read_at(file->descriptor, file->path, 0, &length, LENGTH_BYTES, error));
    length = le64toh(length);
    if (length > MAX_HEADER_BYTES)
        return fail(error, BERTH_INVALID,
                    "%s is not a safetensors file: its header would be over %d bytes", file->path,
                    MAX_HEADER_BYTES);
    if (LENGTH_BYTES + length > size)
        return fail(error, BERTH_INVALID,
                    "%s ends inside its header, after %zu bytes: the file is cut short, as by an "
                    "incomplete download",
                    file->path, size);
    char *text = calloc(1, length + 1);
    if (!text)
        return fail_memory(error, "a safetensors header");
    size_t end = 0;
    berth_status status =
        file_read_at(file->descriptor, file->path, LENGTH_BYTES, text, length, error);
    if (status == BERTH_OK)
        status = safetensors_parse(text, length, file->path, size, tensors, count, &end, error);
    for (size_t i = 0; status == BERTH_OK && i < *count; i++)
        (*tensors)[i].file = file;
    free(text);
    return status;
}
