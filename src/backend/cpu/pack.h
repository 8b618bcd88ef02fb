/* Between row-major tensors and panels. See the calls for weights in backend.h. */
#ifndef BERTH_BACKEND_CPU_PACK_H
#define BERTH_BACKEND_CPU_PACK_H

#include "backend/op.h"

bool pack_rows(void *address, const matrix *shape, size_t first_row, size_t rows,
               const void *source, berth_dtype source_dtype);

/* At most a panel's rows of the source. */
typedef struct strip {
    const char *values;
    berth_dtype dtype;
    size_t rows, columns;
} strip;

/* Lays out `count` blocks of a strip, from block `first` on, as a panel of float32 or bfloat16 has
 * them. `to` is aligned to a cache line. False if a value isn't finite. */
bool gather_blocks(void *to, berth_dtype dtype, const strip *from, size_t first, size_t count);

/* Does as quantize_panel, for a strip that has a whole panel's rows and whole blocks. */
typedef bool strip_quantizer(char *to, const matrix *shape, const strip *from);

/* The same bytes as pack_rows, sooner where `quantize` applies. */
bool pack_rows_with(strip_quantizer *quantize, void *address, const matrix *shape, size_t first_row,
                    size_t rows, const void *source, berth_dtype source_dtype);

void unpack_rows(const matrix *packed, size_t first_row, size_t rows, void *to,
                 berth_dtype to_dtype);

bool pack_vector(float *to, size_t count, berth_dtype dtype, const void *source,
                 berth_dtype source_dtype);

#endif
