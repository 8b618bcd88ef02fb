#include "checkpoint/source.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/file.h"
#include "base/floats.h"
#include "base/sizes.h"

berth_status source_identify(const source_file *file, uint64_t *identity, berth_error *error) {
    struct stat about;
    if (fstat(file->descriptor, &about) != 0)
        return fail_errno(error, "read", file->path);
    uint64_t marks[] = {about.st_ino, (uint64_t)about.st_size, (uint64_t)about.st_mtim.tv_sec,
                        (uint64_t)about.st_mtim.tv_nsec};
    *identity = XXH3_64bits(marks, sizeof marks);
    return BERTH_OK;
}

size_t element_size(berth_dtype dtype) {
    switch (dtype) {
    case BERTH_FLOAT8_E4M3:
    case BERTH_INT8:
        return 1;
    case BERTH_INT32:
        return 4;
    case BERTH_INT64:
        return 8;
    default:
        return dtype_size(dtype);
    }
}

berth_status source_read(const tensor_source *source, size_t offset, size_t count, void *staging,
                         const void **bytes, berth_error *error) {
    if (!source->file && !source->fetch) {
        *bytes = (const char *)source->data + offset;
        return BERTH_OK;
    }
    *bytes = staging;
    if (source->fetch)
        return source->fetch(source->device, staging, (const char *)source->data + offset, count,
                             error);
    return file_read_at(source->file->descriptor, source->file->path, source->offset + offset,
                        staging, count, error);
}

void digest_values(XXH3_state_t *hash, berth_dtype dtype, const void *values,
                   berth_dtype given_dtype, size_t count) {
    float converted[1024];
    for (size_t at = 0; at < count; at += COUNT_OF(converted)) {
        size_t some = size_min(COUNT_OF(converted), count - at);
        floats_convert(converted, dtype, (const char *)values + at * dtype_size(given_dtype),
                       given_dtype, some);
        XXH3_64bits_update(hash, converted, some * dtype_size(dtype));
    }
}

berth_status source_digest(const tensor_source *source, berth_dtype dtype, uint64_t *digest,
                           berth_error *error) {
    const size_t stretch = 64 * KIB;
    void *staging = malloc(stretch);
    XXH3_state_t *hash = XXH3_createState();
    berth_status status = staging && hash ? BERTH_OK : fail_memory(error, "a digest");
    if (status == BERTH_OK)
        XXH3_64bits_reset(hash);
    for (size_t at = 0; status == BERTH_OK && at < source->bytes; at += stretch) {
        size_t count = size_min(stretch, source->bytes - at);
        const void *bytes = NULL;
        status = source_read(source, at, count, staging, &bytes, error);
        if (status == BERTH_OK)
            digest_values(hash, dtype, bytes, source->dtype, count / dtype_size(source->dtype));
    }
    if (status == BERTH_OK)
        *digest = XXH3_64bits_digest(hash);
    XXH3_freeState(hash);
    free(staging);
    return status;
}
