#include "backend/cpu/codes.h"

#include <math.h>

#include "backend/cpu/quads.h"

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

static size_t row_scales_offset(const matrix *shape, size_t row) {
    return (row / PANEL + 1) * panel_bytes(shape) - row_scales_bytes(shape->format.codes);
}

/* Of what a slice has in one `column`, for the first row of a panel. */
static size_t header_offset(const matrix *shape, stored_part part, size_t row, size_t column) {
    if (part == PART_ROW_SCALES)
        return row_scales_offset(shape, row);
    if (shape->format.codes == CODES_NVFP4)
        return group_offset(shape, row, column / 2) + column % 2 * PANEL;
    return group_offset(shape, row, column);
}

static berth_dtype part_dtype(weight_format format, stored_part part) {
    return part == PART_SCALES       ? format.dtype
           : part == PART_ROW_SCALES ? BERTH_FLOAT32
                                     : BERTH_UINT8;
}

static float load_scale(const uint8_t *scales, berth_dtype dtype, size_t index) {
    return dtype_is_float(dtype) ? float_load(scales, dtype, index)
                                 : byte_scale_widen(dtype, scales[index]);
}

static size_t zero_offset(weight_format format, size_t output) {
    return scales_bytes(format) + output * sizeof(int16_t);
}

void store_codes(uint8_t *block, weight_codes codes, size_t output, const uint8_t line[BLOCK]) {
    if (codes == CODES_FP8) {
        for (size_t i = 0; i < BLOCK; i++)
            block[code_index(codes, output, i)] = line[i];
        return;
    }
    for (size_t i = 0; i < BLOCK; i += 8) {
        uint32_t words[2];
        memcpy(words, line + i, sizeof words);
        if (CODES_ARE_NIBBLES(codes))
            words[0] = (words[0] & 0x0f0f0f0f) | (words[1] & 0x0f0f0f0f) << 4;
        else
            memcpy(block + code_index(codes, output, i + 4), &words[1], 4);
        memcpy(block + code_index(codes, output, i), &words[0], 4);
    }
}

static void load_codes(const uint8_t *block, weight_codes codes, size_t output,
                       uint8_t line[BLOCK]) {
    if (codes == CODES_FP8) {
        for (size_t i = 0; i < BLOCK; i++)
            line[i] = block[code_index(codes, output, i)];
        return;
    }
    for (size_t i = 0; i < BLOCK; i += 16) {
        quad words = {0};
        for (int word = 0; word < 4; word++) {
            uint32_t four;
            memcpy(&four, block + code_index(codes, output, i + (size_t)word * 4), 4);
            words[word] =
                (int32_t)(CODES_ARE_NIBBLES(codes) ? four >> word % 2 * 4 & 0x0f0f0f0f : four);
        }
        quad_store(line + i, words);
    }
}

static size_t host_index(const quant_slice *where, size_t row, size_t column) {
    return row * where->row_stride + column * where->column_stride;
}

/* Writes the `count` codes from `source` on, for `rows` outputs of one block. */
static bool write_block(uint8_t *block, weight_codes codes, size_t output, size_t rows,
                        size_t count, const quant_slice *where, const uint8_t *source) {
    uint8_t lines[PANEL][BLOCK], flip = codes == CODES_INT8 ? 128 : 0, highest = 0;
    memset(lines, flip, sizeof lines);
    if (where->column_stride == 1 && count == BLOCK)
        for (size_t row = 0; row < rows; row++)
            memcpy(lines[row], source + row * where->row_stride, BLOCK);
    else
        for (size_t i = 0; i < count; i++)
            for (size_t row = 0; row < rows; row++)
                lines[row][i] = source[host_index(where, row, i)];
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < BLOCK; i++) {
            uint8_t magnitude = lines[row][i] & 0x7f;
            highest = magnitude > highest ? magnitude : highest;
            lines[row][i] ^= flip;
        }
    for (size_t row = 0; row < rows; row++)
        store_codes(block, codes, output + row, lines[row]);
    return codes != CODES_FP8 || highest < 0x7f;
}

/* Writes a column of scales or zeros, for `rows` outputs of one group. */
static bool write_header(uint8_t *header, weight_format format, size_t output, size_t rows,
                         const quant_slice *where, const uint8_t *source) {
    berth_dtype dtype = part_dtype(format, where->part);
    size_t size = scale_size(dtype);
    bool finite = true;
    for (size_t row = 0; row < rows; row++) {
        size_t index = row * where->row_stride;
        if (where->part != PART_ZEROS) {
            finite &= isfinite(load_scale(source, dtype, index)) != 0;
            memcpy(header + (output + row) * size, source + index * size, size);
        } else {
            int16_t zero =
                (int16_t)(format.codes == CODES_INT8 ? (int8_t)source[index]
                                                     : source[index] - middle_code(format.codes));
            memcpy(header + zero_offset(format, output + row), &zero, sizeof zero);
        }
    }
    return finite;
}

bool write_slice(void *address, const matrix *shape, const quant_slice *where, const void *source) {
    size_t size = scale_size(part_dtype(shape->format, where->part));
    size_t step = where->part == PART_CODES ? BLOCK : 1;
    bool finite = true;
    for (size_t row = 0, rows; row < where->rows; row += rows) {
        size_t at = where->first_row + row;
        rows = size_min(PANEL - at % PANEL, where->rows - row);
        for (size_t column = 0; column < where->columns; column += step) {
            const uint8_t *from = (const uint8_t *)source + host_index(where, row, column) * size;
            size_t along = (where->first_column + column) / step;
            if (where->part == PART_CODES)
                finite &= write_block((uint8_t *)address + block_offset(shape, at, along),
                                      shape->format.codes, at % PANEL, rows,
                                      size_min(BLOCK, where->columns - column), where, from);
            else
                finite &=
                    write_header((uint8_t *)address + header_offset(shape, where->part, at, along),
                                 shape->format, at % PANEL, rows, where, from);
        }
    }
    return finite;
}

static int zero_code(const uint8_t *header, weight_format format, size_t output) {
    int16_t zero = 0;
    if (format.has_zeros)
        memcpy(&zero, header + zero_offset(format, output), sizeof zero);
    return middle_code(format.codes) + zero;
}

block_place find_block(const matrix *weights, size_t row, size_t block) {
    const uint8_t *data = weights->data;
    if (!weights->format.codes)
        return (block_place){.body =
                                 data + row / PANEL * panel_bytes(weights) +
                                 block * (BLOCK / K_TILE) * k_tile_bytes(weights->format.dtype)};
    return (block_place){data + group_offset(weights, row, block / group_blocks(weights)),
                         data + block_offset(weights, row, block),
                         data + row_scales_offset(weights, row)};
}

void read_codes(quantized_line *line, weight_format format, block_place place, size_t output) {
    load_codes(place.body, format.codes, output, line->codes);
    line->scales[0] = line->scales[1] = load_scale(place.header, format.dtype, output);
    if (format.codes == CODES_NVFP4)
        line->scales[1] = e4m3_widen(place.header[PANEL + output]);
    line->zero = zero_code(place.header, format, output);
}

void read_weights(float values[BLOCK], weight_format format, block_place place, size_t output) {
    if (!format.codes) {
        for (size_t i = 0; i < BLOCK; i++)
            values[i] = float_load(place.body, format.dtype, panel_index(format.dtype, output, i));
        return;
    }
    quantized_line line;
    read_codes(&line, format, place, output);
    for (size_t i = 0; format.codes == CODES_NVFP4 && i < 2; i++)
        line.scales[i] =
            with_row_scale(line.scales[i], float_load(place.row_scales, BERTH_FLOAT32, output));
    if (CODES_ARE_FP4(format.codes))
        for (size_t half = 0; half < 2; half++)
            for (size_t i = half * BLOCK / 2; i < (half + 1) * BLOCK / 2; i++)
                values[i] = e2m1_widen(line.codes[i]) * line.scales[half];
    else if (format.codes == CODES_FP8) /* as a float16, its bits are 1/256 of its value */
        for (size_t i = 0; i < BLOCK; i++)
            values[i] = float16_widen(
                            (uint16_t)((line.codes[i] & 0x80) << 8 | (line.codes[i] & 0x7f) << 7)) *
                        (line.scales[0] * 256);
    else
        for (size_t i = 0; i < BLOCK; i++)
            values[i] = (float)(line.codes[i] - line.zero) * line.scales[0];
}

void dequantize_rows(const matrix *packed, size_t first_row, size_t rows, void *to,
                     berth_dtype to_dtype) {
    for (size_t panel = 0; panel < rows; panel += PANEL) {
        for (size_t column = 0; column < packed->columns; column += BLOCK) {
            block_place place = find_block(packed, first_row + panel, column / BLOCK);
            for (size_t row = panel; row < size_min(panel + PANEL, rows); row++) {
                float values[BLOCK];
                read_weights(values, packed->format, place, row % PANEL);
                floats_convert((char *)to + (row * packed->columns + column) * dtype_size(to_dtype),
                               to_dtype, values, BERTH_FLOAT32,
                               size_min(BLOCK, packed->columns - column));
            }
        }
    }
}
