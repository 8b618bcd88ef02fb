#include "checkpoint/source.h"

#include <stdlib.h>

#include <xxhash.h>

#include "base/error.h"
#include "base/file.h"
#include "base/floats.h"
#include "base/sizes.h"

berth_status source_read(const tensor_source *source, size_t offset, size_t count, void *staging,
                         const void **bytes, berth_error *error) {
    if (!source->file) {
        *bytes = (const char *)source->data + offset;
        return BERTH_OK;
    }
    *bytes = staging;
    return file_read_at(source->file->descriptor, source->file->path, source->offset + offset,
                        staging, count, error);
}

berth_status source_digest(const tensor_source *source, berth_dtype dtype, uint64_t *digest,
                           berth_error *error) {
    enum { STRETCH = 16384 };
    float *staging = malloc((size_t)2 * STRETCH * sizeof *staging);
    XXH3_state_t *hash = XXH3_createState();
    berth_status status = staging && hash ? BERTH_OK : fail_memory(error, "a digest");
    if (status == BERTH_OK)
        XXH3_64bits_reset(hash);
    size_t size = dtype_size(source->dtype), values = source->bytes / size;
    for (size_t at = 0; status == BERTH_OK && at < values; at += STRETCH) {
        size_t count = size_min(STRETCH, values - at);
        const void *bytes = NULL;
        status = source_read(source, at * size, count * size, staging, &bytes, error);
        if (status == BERTH_OK) {
            floats_convert(staging + STRETCH, dtype, bytes, source->dtype, count);
            XXH3_64bits_update(hash, staging + STRETCH, count * dtype_size(dtype));
        }
    }
    if (status == BERTH_OK)
        *digest = XXH3_64bits_digest(hash);
    XXH3_freeState(hash);
    free(staging);
    return status;
}
