#include "backend/cpu/codes.h"

#include <float.h>
#include <math.h>

#include "backend/cpu/rounding.h"

weight_format quantized_format(weight_codes codes) {
    return (weight_format){.codes = codes, .dtype = BERTH_BFLOAT16, .group = BLOCK};
}

static size_t group_offset(const matrix *shape, size_t row, size_t group) {
    return row / PANEL * panel_bytes(shape) + group * group_bytes(shape);
}

static size_t block_offset(const matrix *shape, size_t row, size_t block) {
    size_t blocks = group_blocks(shape);
    return group_offset(shape, row, block / blocks) + header_bytes(shape->format) +
           block % blocks * block_bytes(shape->format.codes);
}

static size_t zero_offset(const matrix *shape, size_t row, size_t group) {
    return group_offset(shape, row, group) + scales_bytes(shape->format) +
           row % PANEL * sizeof(int16_t);
}

static void store_code(uint8_t *block, weight_codes codes, size_t output, size_t input, int code) {
    uint8_t *byte = &block[code_index(codes, output, input)];
    if (codes == CODES_UINT4)
        code = (*byte & 0xf0 >> (input & 4)) | (code & 15) << (input & 4);
    *byte = (uint8_t)code;
}

static size_t host_index(const patch *where, size_t row, size_t column) {
    return row * where->row_stride + column * where->column_stride;
}

static bool write_codes(uint8_t *address, const matrix *shape, const patch *where, size_t row,
                        const uint8_t *source) {
    weight_codes codes = shape->format.codes;
    size_t at = where->first_row + row;
    bool finite = true;
    for (size_t column = 0; column < where->columns; column += BLOCK) {
        uint8_t *block = address + block_offset(shape, at, (where->first_column + column) / BLOCK);
        for (size_t i = 0; i < size_min(BLOCK, where->columns - column); i++) {
            int code = source[host_index(where, row, column + i)];
            finite &= codes != CODES_FP8 || (code & 0x7f) != 0x7f;
            store_code(block, codes, at % PANEL, i, codes == CODES_INT8 ? code ^ 128 : code);
        }
    }
    return finite;
}

bool write_patch(void *address, const matrix *shape, const patch *where, const void *source) {
    weight_format format = shape->format;
    size_t size = dtype_size(format.dtype);
    bool finite = true;
    for (size_t row = 0; row < where->rows; row++) {
        if (where->part == PART_CODES) {
            finite &= write_codes(address, shape, where, row, source);
            continue;
        }
        for (size_t column = 0; column < where->columns; column++) {
            size_t index = host_index(where, row, column);
            size_t at = where->first_row + row, group = where->first_column + column;
            if (where->part == PART_SCALES) {
                finite &= isfinite(float_load(source, format.dtype, index)) != 0;
                memcpy((char *)address + group_offset(shape, at, group) + at % PANEL * size,
                       (const char *)source + index * size, size);
            } else {
                int byte = ((const uint8_t *)source)[index];
                int16_t zero = (int16_t)((format.codes == CODES_INT8 ? byte ^ 128 : byte) -
                                         middle_code(format.codes));
                memcpy((char *)address + zero_offset(shape, at, group), &zero, sizeof zero);
            }
        }
    }
    return finite;
}

static int zero_code(const matrix *packed, size_t row, size_t group) {
    int16_t zero = 0;
    if (packed->format.has_zeros)
        memcpy(&zero, (const char *)packed->data + zero_offset(packed, row, group), sizeof zero);
    return middle_code(packed->format.codes) + zero;
}

void read_patch(const matrix *packed, const patch *where, void *to) {
    const uint8_t *data = packed->data;
    weight_codes codes = packed->format.codes;
    size_t size = dtype_size(packed->format.dtype);
    for (size_t row = 0; row < where->rows; row++) {
        for (size_t column = 0; column < where->columns; column++) {
            size_t index = host_index(where, row, column);
            size_t at = where->first_row + row, along = where->first_column + column;
            if (where->part == PART_SCALES) {
                memcpy((char *)to + index * size,
                       data + group_offset(packed, at, along) + at % PANEL * size, size);
                continue;
            }
            int code = where->part == PART_ZEROS
                           ? zero_code(packed, at, along)
                           : stored_code(data + block_offset(packed, at, along / BLOCK), codes,
                                         at % PANEL, along % BLOCK);
            ((uint8_t *)to)[index] = (uint8_t)(codes == CODES_INT8 ? code ^ 128 : code);
        }
    }
}

coded_block find_block(const matrix *weights, size_t row, size_t block) {
    const uint8_t *data = weights->data;
    size_t group = block / group_blocks(weights);
    return (coded_block){.codes = data + block_offset(weights, row, block),
                         .scale = float_load(data + group_offset(weights, row, group),
                                             weights->format.dtype, row % PANEL),
                         .zero = zero_code(weights, row, group)};
}

void read_block(const matrix *weights, size_t row, size_t block, float values[BLOCK]) {
    weight_format format = weights->format;
    if (!format.codes) {
        const char *panel = (const char *)weights->data + row / PANEL * panel_bytes(weights);
        for (size_t i = 0; i < BLOCK; i++)
            values[i] = float_load(panel, format.dtype,
                                   panel_index(format.dtype, row % PANEL, block * BLOCK + i));
        return;
    }
    coded_block found = find_block(weights, row, block);
    for (size_t i = 0; i < BLOCK; i++) {
        int code = stored_code(found.codes, format.codes, row % PANEL, i);
        if (format.codes == CODES_FP8) /* as a float16 its bits are 1/256 of its value */
            values[i] = float16_widen((uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7)) *
                        (found.scale * 256);
        else
            values[i] = (float)(code - found.zero) * found.scale;
    }
}

void dequantize_rows(const matrix *packed, size_t first_row, size_t rows, void *to,
                     berth_dtype to_dtype) {
    for (size_t row = 0; row < rows; row++) {
        for (size_t column = 0; column < packed->columns; column += BLOCK) {
            float values[BLOCK];
            read_block(packed, first_row + row, column / BLOCK, values);
            floats_convert((char *)to + (row * packed->columns + column) * dtype_size(to_dtype),
                           to_dtype, values, BERTH_FLOAT32,
                           size_min(BLOCK, packed->columns - column));
        }
    }
}

/* Rounds to nearest even, and saturates. */
static int fp8_narrow(float value) {
    float size = fminf(fabsf(value), 448);
    uint32_t bits = float_bits(size);
    uint32_t code = size < 0x1p-6F ? (uint32_t)lrintf(size * 512)
                                   : (bits - (120U << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    return (int)(code | (float_bits(value) >> 24 & 0x80));
}

/* One group of one row of the source. */
typedef struct float_group {
    const char *values;
    berth_dtype dtype;
    size_t count;
} float_group;

static float rounded_to(berth_dtype dtype, float value) {
    float room = 0;
    float_store(&room, dtype, 0, value);
    return float_load(&room, dtype, 0);
}

static float inverse_of(float scale) {
    return fabsf(scale) >= FLT_MIN ? 1 / scale : 0;
}

/* Counted from the middle code. */
static float nearest_step(weight_codes codes, float value, float inverse) {
    float middle = (float)middle_code(codes);
    return fmaxf(fminf(fmaf(value, inverse, ROUNDER) - ROUNDER, middle - 1), -middle);
}

/* Not finite if a value isn't, or if the format can't hold the scale. */
static float choose_scale(weight_format format, float_group group) {
    float high = 0, low = 0;
    for (size_t i = 0; i < group.count; i++) {
        float value = float_load(group.values, group.dtype, i);
        if (!isfinite(value))
            return value;
        high = value > high ? value : high;
        low = value < low ? value : low;
    }
    float peak = high > -low ? high : low, best = 0, least = 0;
    if (format.codes == CODES_FP8)
        return rounded_to(format.dtype, fabsf(peak) / 448);
    for (size_t trial = 0; trial < SCALE_TRIALS; trial++) {
        float scale = rounded_to(format.dtype, peak * (-1 / trial_reach(format.codes, trial)));
        float inverse = inverse_of(scale), error = 0;
        for (size_t i = 0; i < group.count; i++) {
            float value = float_load(group.values, group.dtype, i);
            float miss = fmaf(-nearest_step(format.codes, value, inverse), scale, value);
            error = fmaf(miss, miss, error);
        }
        if (trial == 0 || error < least)
            best = scale, least = error;
    }
    return best;
}

bool quantize_panel(char *to, const matrix *shape, size_t rows, const char *source,
                    berth_dtype source_dtype) {
    weight_codes codes = shape->format.codes;
    size_t width = group_blocks(shape) * BLOCK;
    memset(to, 0, panel_bytes(shape));
    for (size_t row = 0; row < rows; row++) {
        for (size_t first = 0; first < shape->columns; first += width) {
            float_group group = {source + (row * shape->columns + first) * dtype_size(source_dtype),
                                 source_dtype, size_min(width, shape->columns - first)};
            float scale = choose_scale(shape->format, group), inverse = inverse_of(scale);
            if (!isfinite(scale))
                return false;
            char *header = to + group_offset(shape, 0, first / width);
            float_store(header, shape->format.dtype, row, scale);
            uint8_t *blocks = (uint8_t *)header + header_bytes(shape->format);
            for (size_t i = 0; i < group.count; i++) {
                float value = float_load(group.values, source_dtype, i);
                store_code(blocks + i / BLOCK * block_bytes(codes), codes, row, i % BLOCK,
                           codes == CODES_FP8
                               ? fp8_narrow(value * inverse)
                               : (int)nearest_step(codes, value, inverse) + middle_code(codes));
            }
        }
    }
    return true;
}
