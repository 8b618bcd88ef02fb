/* The codes, scales and zeros of quantized panels, in plain C. See backend.h for the calls that it
 * names, and panel.h for the layout. */
#ifndef BERTH_BACKEND_CPU_CODES_H
#define BERTH_BACKEND_CPU_CODES_H

#include "backend/backend.h"
#include "backend/cpu/panel.h"

weight_format quantized_format(weight_codes codes);
bool write_patch(void *address, const matrix *shape, const patch *where, const void *source);
void read_patch(const matrix *packed, const patch *where, void *to);

/* What one row has of one block of a quantized matrix. */
typedef struct coded_block {
    const uint8_t *codes; /* for stored_code */
    float scale;
    int zero; /* as a stored code */
} coded_block;

coded_block find_block(const matrix *weights, size_t row, size_t block);

/* The 32 weights of one block of a row, in any format. */
void read_block(const matrix *weights, size_t row, size_t block, float values[BLOCK]);

bool quantize_panel(char *to, const matrix *shape, size_t rows, const char *source,
                    berth_dtype source_dtype);
void dequantize_rows(const matrix *packed, size_t first_row, size_t rows, void *to,
                     berth_dtype to_dtype);

#endif
