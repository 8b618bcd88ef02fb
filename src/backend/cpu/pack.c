#include "backend/cpu/pack.h"

#include <stdalign.h>

#include "backend/cpu/codes.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* Packing is a transposition of squares of 16 by 16 words. A word is one float32, or two halves. */
enum { LINE_BYTES = PANEL * 4, SQUARE_BYTES = PANEL * LINE_BYTES };

typedef struct square {
    alignas(64) char lines[PANEL][LINE_BYTES];
} square;

typedef uint32_t words __attribute__((vector_size(16)));

#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (words){__VA_ARGS__})
#endif

static inline words load_words(const char *at) {
    words loaded;
    memcpy(&loaded, at, sizeof loaded);
    return loaded;
}

static inline void store_words(char *at, words value) {
    memcpy(at, &value, sizeof value);
}

static void transpose(square *restrict to, const char *restrict from, size_t stride) {
    for (size_t row = 0; row < PANEL; row += 4) {
        for (size_t column = 0; column < PANEL; column += 4) {
            const char *at = from + row * stride + column * 4;
            words a = load_words(at), b = load_words(at + stride);
            words c = load_words(at + 2 * stride), d = load_words(at + 3 * stride);
            words ab_low = PICK(a, b, 0, 4, 1, 5), ab_high = PICK(a, b, 2, 6, 3, 7);
            words cd_low = PICK(c, d, 0, 4, 1, 5), cd_high = PICK(c, d, 2, 6, 3, 7);
            store_words(&to->lines[column][row * 4], PICK(ab_low, cd_low, 0, 1, 4, 5));
            store_words(&to->lines[column + 1][row * 4], PICK(ab_low, cd_low, 2, 3, 6, 7));
            store_words(&to->lines[column + 2][row * 4], PICK(ab_high, cd_high, 0, 1, 4, 5));
            store_words(&to->lines[column + 3][row * 4], PICK(ab_high, cd_high, 2, 3, 6, 7));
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

/* Writes a square, and says whether its values are finite. Adding one to an exponent of all ones
 * carries into the sign's place. */
static bool store_square(char *to, const square *block, berth_dtype dtype) {
    uint32_t exponents = dtype == BERTH_FLOAT32    ? 0x7f800000
                         : dtype == BERTH_BFLOAT16 ? 0x7f807f80
                                                   : 0x7c007c00;
    uint32_t ones = exponents & ~(exponents << 1);
    words carries = {0};
    for (size_t at = 0; at < SQUARE_BYTES; at += sizeof(words)) {
        words value = load_words((const char *)block + at);
        carries |= (value & exponents) + ones;
#ifdef __SSE2__
        _mm_stream_si128((__m128i *)(to + at), (__m128i)value); /* the old bytes need no fetch */
#else
        store_words(to + at, value);
#endif
    }
    return ((carries[0] | carries[1] | carries[2] | carries[3]) & (exponents + ones)) == 0;
}

static bool pack_panel(char *to, const matrix *shape, size_t rows, const char *source,
                       berth_dtype source_dtype) {
    size_t step = LINE_BYTES / dtype_size(shape->format.dtype);
    size_t stride = shape->columns * dtype_size(source_dtype);
    size_t padded = round_up(shape->columns, BLOCK);
    bool finite = true;
    for (size_t column = 0; column < padded; column += step, to += SQUARE_BYTES) {
        size_t count = size_min(step, shape->columns - size_min(column, shape->columns));
        size_t offset = column * dtype_size(source_dtype);
        square block;
        if (source_dtype == shape->format.dtype && rows == PANEL && count == step) {
            transpose(&block, source + offset, stride);
        } else {
            square converted = {0};
            for (size_t row = 0; row < rows && count > 0; row++)
                floats_convert(converted.lines[row], shape->format.dtype,
                               source + row * stride + offset, source_dtype, count);
            transpose(&block, (const char *)&converted, LINE_BYTES);
        }
        if (shape->format.dtype == BERTH_FLOAT16)
            split_pairs(&block);
        finite &= store_square(to, &block, shape->format.dtype);
    }
    return finite;
}

bool pack_rows(void *address, const matrix *shape, size_t first_row, size_t rows,
               const void *source, berth_dtype source_dtype) {
    size_t stride = shape->columns * dtype_size(source_dtype);
    char *to = (char *)address + first_row / PANEL * panel_bytes(shape);
    bool finite = true;
    for (size_t row = 0; row < rows; row += PANEL, to += panel_bytes(shape))
        finite &= (shape->format.codes ? quantize_panel : pack_panel)(
            to, shape, size_min(PANEL, rows - row), (const char *)source + row * stride,
            source_dtype);
    if (first_row + rows == shape->rows) {
        size_t spare_rows = round_up(shape->rows, BAND) - round_up(shape->rows, PANEL);
        memset(to, 0, spare_rows / PANEL * panel_bytes(shape));
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
    return finite;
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
