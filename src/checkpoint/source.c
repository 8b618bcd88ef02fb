#include "checkpoint/source.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/file.h"
#include "base/floats.h"
#include "base/random.h"
#include "base/sizes.h"

berth_status source_identify(source_file *file, berth_error *error) {
    struct stat about;
    if (fstat(file->descriptor, &about) != 0)
        return fail_errno(error, "read", file->path);
    uint64_t marks[] = {about.st_ino, (uint64_t)about.st_size, (uint64_t)about.st_mtim.tv_sec,
                        (uint64_t)about.st_mtim.tv_nsec};
    uint64_t more[] = {about.st_dev, (uint64_t)about.st_ctim.tv_sec,
                       (uint64_t)about.st_ctim.tv_nsec};
    file->identity = XXH3_64bits(marks, sizeof marks);
    file->stamp = XXH3_64bits_withSeed(more, sizeof more, file->identity);
    return BERTH_OK;
}

size_t element_size(berth_dtype dtype) {
    switch (dtype) {
    case BERTH_FLOAT8_E4M3:
    case BERTH_FLOAT8_E8M0:
    case BERTH_INT8:
    case BERTH_UINT8:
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

/* Several lines are read at once, with the columns between them: that is cheaper than a call for
 * each line, above all from a GPU. From a file it is so only while the gaps are narrow. */
enum { TILE_LINES = 32, TILE_BYTES = 128 << 10, WIDEST_GAP = 4 << 10 };

/* Lends a tile's lines. Those that are read one by one then lie closer together. */
static berth_status read_tile(const tensor_source *source, source_columns *tile, bool one_by_one,
                              char *staging, const void **bytes, berth_error *error) {
    size_t run = tile->count * element_size(source->dtype);
    if (!one_by_one)
        return source_read(source, tile->offset, (tile->lines - 1) * tile->line_bytes + run,
                           staging, bytes, error);
    for (size_t line = 0; line < tile->lines; line++)
        TRY(source_read(source, tile->offset + line * tile->line_bytes, run, staging + line * run,
                        bytes, error));
    tile->line_bytes = run;
    *bytes = staging;
    return BERTH_OK;
}

static inline void turn_tile(char *to, size_t row_bytes, const char *from, source_columns tile,
                             size_t size) {
    for (size_t i = 0; i < tile.count; i++, to += row_bytes, from += size)
        for (size_t line = 0; line < tile.lines; line++)
            memcpy(to + line * size, from + line * tile.line_bytes, size);
}

berth_status source_read_columns(const tensor_source *source, source_columns wanted, void *to,
                                 berth_error *error) {
    size_t size = element_size(source->dtype), row_bytes = wanted.lines * size;
    bool one_by_one = source->file && wanted.line_bytes > wanted.count * size + WIDEST_GAP;
    size_t staged_line = one_by_one ? wanted.count * size : wanted.line_bytes;
    size_t most_lines = size_min(size_max(TILE_BYTES / staged_line, 1), TILE_LINES);
    char staging[TILE_BYTES];
    for (size_t first = 0; first < wanted.count; first += TILE_BYTES / size)
        for (size_t line = 0; line < wanted.lines; line += most_lines) {
            source_columns tile = {wanted.offset + line * wanted.line_bytes + first * size,
                                   size_min(TILE_BYTES / size, wanted.count - first),
                                   size_min(most_lines, wanted.lines - line), wanted.line_bytes};
            const void *from = NULL;
            TRY(read_tile(source, &tile, one_by_one, staging, &from, error));
            char *corner = (char *)to + first * row_bytes + line * size;
            if (size == sizeof(uint16_t)) /* with a constant size, a copy is one instruction */
                turn_tile(corner, row_bytes, from, tile, sizeof(uint16_t));
            else
                turn_tile(corner, row_bytes, from, tile, size);
        }
    return BERTH_OK;
}

uint64_t checksum_values(berth_dtype dtype, const void *values, berth_dtype given_dtype,
                         size_t first, size_t count) {
    uint64_t words[512], sum = 0;
    size_t in_word = sizeof *words / dtype_size(dtype), most = COUNT_OF(words) * in_word;
    for (size_t at = 0; at < count; at += most) {
        size_t some = size_min(most, count - at), used = divide_up(some, in_word);
        size_t index = (first + at) / in_word;
        words[used - 1] = 0;
        floats_convert(words, dtype, (const char *)values + at * dtype_size(given_dtype),
                       given_dtype, some);
        for (size_t i = 0; i < used; i++)
            sum += random_at(words[i], index + i);
    }
    return sum;
}

berth_status source_checksum(const tensor_source *source, berth_dtype dtype, uint64_t *checksum,
                             berth_error *error) {
    const size_t stretch = 64 * KIB, size = dtype_size(source->dtype);
    void *staging = malloc(stretch);
    berth_status status = staging ? BERTH_OK : fail_memory(error, "a checksum");
    *checksum = 0;
    for (size_t at = 0; status == BERTH_OK && at < source->bytes; at += stretch) {
        size_t count = size_min(stretch, source->bytes - at);
        const void *bytes = NULL;
        status = source_read(source, at, count, staging, &bytes, error);
        if (status == BERTH_OK)
            *checksum += checksum_values(dtype, bytes, source->dtype, at / size, count / size);
    }
    free(staging);
    return status;
}
