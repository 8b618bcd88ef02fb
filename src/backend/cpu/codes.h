/* Quantized weights (FP8, INT8, INT4 and FP4) in the CPU's layout, in plain C: stores a
 * checkpoint's codes, scales and zero points, reads them back, and dequantizes. backend.h describes
 * the first two calls, and panel.h the layout. */
#ifndef BERTH_BACKEND_CPU_CODES_H
#define BERTH_BACKEND_CPU_CODES_H

#include "backend/backend.h"
#include "backend/cpu/panel.h"

weight_format quantized_format(weight_codes codes);
bool write_slice(void *address, const matrix *shape, const quant_slice *where, const void *source);

/* Where one block of a row's panel lies, in any format. Floats have no header. */
typedef struct block_place {
    const uint8_t *header, *body;
    const uint8_t *row_scales; /* the panel's, for NVFP4 */
} block_place;

block_place find_block(const matrix *weights, size_t row, size_t block);

/* One output's 32 codes of a block, with their scales and zero point. The codes and the zero point
 * are as stored: unsigned. */
typedef struct quantized_line {
    uint8_t codes[BLOCK];
    float scales[2]; /* of the block's halves, which differ only in NVFP4 */
    int zero;
} quantized_line;

void store_codes(uint8_t *block, weight_codes codes, size_t output, const uint8_t line[BLOCK]);
void read_codes(quantized_line *line, weight_format format, block_place place, size_t output);
void read_weights(float values[BLOCK], weight_format format, block_place place, size_t output);
void dequantize_rows(const matrix *packed, size_t first_row, size_t rows, void *to,
                     berth_dtype to_dtype);

#endif
