#include "backend/cpu/pack.h"

#include <math.h>
#include <stdalign.h>

#include "backend/cpu/codes.h"
#include "backend/cpu/quads.h"
#include "backend/cpu/rounding.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* Packing is a transposition of squares of 16 by 16 words. A word is one float32, or two halves. */
enum { LINE_BYTES = PANEL * 4, SQUARE_BYTES = PANEL * LINE_BYTES };

typedef struct square {
    alignas(64) char lines[PANEL][LINE_BYTES];
} square;

static void transpose(square *restrict to, const char *restrict from, size_t stride) {
    for (size_t row = 0; row < PANEL; row += 4) {
        for (size_t column = 0; column < PANEL; column += 4) {
            const char *at = from + row * stride + column * 4;
            quad a = quad_load(at), b = quad_load(at + stride);
            quad c = quad_load(at + 2 * stride), d = quad_load(at + 3 * stride);
            quad ab_low = PICK(a, b, 0, 4, 1, 5), ab_high = PICK(a, b, 2, 6, 3, 7);
            quad cd_low = PICK(c, d, 0, 4, 1, 5), cd_high = PICK(c, d, 2, 6, 3, 7);
            quad_store(&to->lines[column][row * 4], PICK(ab_low, cd_low, 0, 1, 4, 5));
            quad_store(&to->lines[column + 1][row * 4], PICK(ab_low, cd_low, 2, 3, 6, 7));
            quad_store(&to->lines[column + 2][row * 4], PICK(ab_high, cd_high, 0, 1, 4, 5));
            quad_store(&to->lines[column + 3][row * 4], PICK(ab_high, cd_high, 2, 3, 6, 7));
        }
    }
}

/* Float16 is widened from adjacent halves, so its panels keep the two inputs of a word apart. */
static void split_pairs(square *block) {
    for (size_t line = 0; line < PANEL; line++) {
        uint16_t paired[2 * PANEL], apart[2 * PANEL];
        memcpy(paired, block->lines[line], LINE_BYTES);
        for (size_t i = 0; i < PANEL; i++) {
            apart[i] = paired[2 * i];
            apart[PANEL + i] = paired[2 * i + 1];
        }
        memcpy(block->lines[line], apart, LINE_BYTES);
    }
}

static void join_pairs(square *block) {
    for (size_t line = 0; line < PANEL; line++) {
        uint16_t paired[2 * PANEL], apart[2 * PANEL];
        memcpy(apart, block->lines[line], LINE_BYTES);
        for (size_t i = 0; i < PANEL; i++) {
            paired[2 * i] = apart[i];
            paired[2 * i + 1] = apart[PANEL + i];
        }
        memcpy(block->lines[line], paired, LINE_BYTES);
    }
}

/* NaN and infinity have an exponent of all ones, and adding one to that carries into the sign's
 * place. */
static bool is_finite(const square *block, berth_dtype dtype) {
    uint32_t exponents = dtype == BERTH_FLOAT32    ? 0x7f800000
                         : dtype == BERTH_BFLOAT16 ? 0x7f807f80
                                                   : 0x7c007c00;
    uint32_t ones = exponents & ~(exponents << 1), carries = 0;
#pragma GCC unroll 4
    for (size_t at = 0; at < SQUARE_BYTES; at += sizeof carries) {
        uint32_t word;
        memcpy(&word, (const char *)block + at, sizeof word);
        carries |= (word & exponents) + ones;
    }
    return (carries & (exponents + ones)) == 0;
}

static void store_lines(char *to, const void *from, size_t bytes) {
#ifdef __SSE2__
#pragma GCC unroll 4                                    /* a cache line */
    for (size_t at = 0; at < bytes; at += sizeof(quad)) /* non-temporal: no read first */
        _mm_stream_si128((__m128i *)(to + at), (__m128i)quad_load((const char *)from + at));
#else
    memcpy(to, from, bytes);
#endif
}

/* Makes the square that starts at `column`, and says whether its values are finite. */
static bool gather(square *block, berth_dtype dtype, const strip *from, size_t column) {
    size_t step = LINE_BYTES / dtype_size(dtype), stride = from->columns * dtype_size(from->dtype);
    size_t count = size_min(step, from->columns - size_min(column, from->columns));
    size_t offset = column * dtype_size(from->dtype);
    if (from->dtype == dtype && from->rows == PANEL && count == step) {
        transpose(block, from->values + offset, stride);
    } else {
        square converted = {0};
        for (size_t row = 0; row < from->rows && count > 0; row++)
            floats_convert(converted.lines[row], dtype, from->values + row * stride + offset,
                           from->dtype, count);
        transpose(block, (const char *)&converted, LINE_BYTES);
    }
    if (dtype == BERTH_FLOAT16)
        split_pairs(block);
    return is_finite(block, dtype);
}

static bool pack_floats(char *to, berth_dtype dtype, const strip *from) {
    size_t step = LINE_BYTES / dtype_size(dtype), padded = round_up(from->columns, BLOCK);
    bool finite = true;
    for (size_t column = 0; column < padded; column += step, to += SQUARE_BYTES) {
        square block;
        finite &= gather(&block, dtype, from, column);
        store_lines(to, &block, SQUARE_BYTES);
    }
    return finite;
}

bool gather_blocks(void *to, berth_dtype dtype, const strip *from, size_t first, size_t count) {
    size_t step = LINE_BYTES / dtype_size(dtype);
    square *next = to;
    bool finite = true;
    for (size_t column = first * BLOCK; column < (first + count) * BLOCK; column += step)
        finite &= gather(next++, dtype, from, column);
    return finite;
}

static bool pack_panel(strip_quantizer *quantize, char *to, const matrix *shape,
                       const strip *from) {
    weight_format format = shape->format;
    if (!format.codes)
        return pack_floats(to, format.dtype, from);
    if (quantize && from->rows == PANEL && from->columns % BLOCK == 0)
        return quantize(to, shape, from);
    return quantize_panel(to, shape, from->rows, from->values, from->dtype);
}

bool pack_rows_with(strip_quantizer *quantize, void *address, const matrix *shape, size_t first_row,
                    size_t rows, const void *source, berth_dtype source_dtype) {
    size_t stride = shape->columns * dtype_size(source_dtype);
    char *to = (char *)address + first_row / PANEL * panel_bytes(shape);
    bool finite = true;
    for (size_t row = 0; row < rows; row += PANEL, to += panel_bytes(shape))
        finite &= pack_panel(quantize, to, shape,
                             &(strip){(const char *)source + row * stride, source_dtype,
                                      size_min(PANEL, rows - row), shape->columns});
    if (first_row + rows == shape->rows) {
        size_t spare_rows = round_up(shape->rows, OUT_TILE) - round_up(shape->rows, PANEL);
        memset(to, 0, spare_rows / PANEL * panel_bytes(shape));
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
    return finite;
}

bool pack_rows(void *address, const matrix *shape, size_t first_row, size_t rows,
               const void *source, berth_dtype source_dtype) {
    return pack_rows_with(NULL, address, shape, first_row, rows, source, source_dtype);
}

void unpack_rows(const matrix *packed, size_t first_row, size_t rows, void *to,
                 berth_dtype to_dtype) {
    if (packed->format.codes) {
        dequantize_rows(packed, first_row, rows, to, to_dtype);
        return;
    }
    size_t step = LINE_BYTES / dtype_size(packed->format.dtype);
    for (size_t row = 0; row < rows; row += PANEL) {
        const char *from =
            (const char *)packed->data + (first_row + row) / PANEL * panel_bytes(packed);
        for (size_t column = 0; column < packed->columns; column += step, from += SQUARE_BYTES) {
            square stored, block;
            memcpy(&stored, from, SQUARE_BYTES);
            if (packed->format.dtype == BERTH_FLOAT16)
                join_pairs(&stored);
            transpose(&block, (const char *)&stored, LINE_BYTES);
            for (size_t line = 0; line < size_min(PANEL, rows - row); line++) {
                size_t index = (row + line) * packed->columns + column;
                floats_convert((char *)to + index * dtype_size(to_dtype), to_dtype,
                               block.lines[line], packed->format.dtype,
                               size_min(step, packed->columns - column));
            }
        }
    }
}

bool pack_vector(float *to, size_t count, berth_dtype dtype, const void *source,
                 berth_dtype source_dtype) {
    bool finite = true;
    for (size_t i = 0; i < round_up(count, WIDTH_MULTIPLE); i++) {
        to[i] = i < count ? float_rounded(dtype, float_load(source, source_dtype, i)) : 0;
        finite &= isfinite(to[i]) != 0;
    }
    return finite;
}
