/* Between row-major tensors and panels. See `pack` and `unpack` in backend.h. */
#ifndef BERTH_BACKEND_CPU_PACK_H
#define BERTH_BACKEND_CPU_PACK_H

#include "backend/op.h"

bool pack_rows(void *address, const matrix *shape, size_t first_row, size_t rows,
               const void *source, berth_dtype source_dtype);

/* Makes one group of `quantized_format(codes)` from a block of a float32 or bfloat16 panel. */
typedef void block_quantizer(char *to, weight_codes codes, const char *from, berth_dtype dtype);

/* The same bytes as pack_rows, sooner where `quantize` applies. */
bool pack_rows_with(block_quantizer *quantize, void *address, const matrix *shape, size_t first_row,
                    size_t rows, const void *source, berth_dtype source_dtype);

void unpack_rows(const matrix *packed, size_t first_row, size_t rows, void *to,
                 berth_dtype to_dtype);

#endif
