/* Weight packing on the CPU: from row-major tensors to panels and back, converting or quantizing on
 * the way. See the calls for weights in backend.h. */
#ifndef BERTH_BACKEND_CPU_PACK_H
#define BERTH_BACKEND_CPU_PACK_H

#include "backend/op.h"

bool pack_rows(void *address, const matrix *shape, size_t first_row, size_t rows,
               const void *source, berth_dtype source_dtype);

/* The rows of a row-major source that make one panel: at most 16. */
typedef struct strip {
    const char *values;
    berth_dtype dtype;
    size_t rows, columns;
} strip;

/* Lays out `count` blocks of a strip, from block `first` on, as a panel of float32 or bfloat16 has
 * them. `to` is aligned to a cache line. False if a value isn't finite. */
bool gather_blocks(void *to, berth_dtype dtype, const strip *from, size_t first, size_t count);

/* A SIMD form of quantize_panel, for a strip that has a whole panel's rows and whole blocks.
 * FP4 needs none: it searches for no scale, and the compiler vectorizes it. */
typedef bool strip_quantizer(char *to, const matrix *shape, const strip *from);

/* Writes the same bytes as pack_rows, but through `quantize` for the strips that it can take. */
bool pack_rows_with(strip_quantizer *quantize, void *address, const matrix *shape, size_t first_row,
                    size_t rows, const void *source, berth_dtype source_dtype);

void unpack_rows(const matrix *packed, size_t first_row, size_t rows, void *to,
                 berth_dtype to_dtype);

bool pack_vector(float *to, size_t count, berth_dtype dtype, const void *source,
                 berth_dtype source_dtype);

#endif
