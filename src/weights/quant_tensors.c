#include "weights/quant_tensors.h"

#include <math.h>

#include "backend/minifloats.h"
#include "base/sizes.h"

enum { OPERANDS_AT_ONCE = 256 }; /* values */

/* Values are decoded a tile at a time, in the order in which the tensor holds them. Both sides are
 * multiples of GROUP_MULTIPLE, because either may run along the inputs. */
typedef struct tile {
    size_t row, rows, column, columns; /* in the quant tensor's values */
    size_t stride;
} tile;

static const char not_finite[] = "holds NaN or infinity";

size_t quant_row_step(const scheme *stored, const quant_tensor *quant) {
    if (!stored->format->transposed)
        return PACK_ROWS;
    if (quant->use != USE_CODES)
        return 1;
    return quant->packing == PACKED_DOWN ? GROUP_MULTIPLE / WORD_VALUES : GROUP_MULTIPLE;
}

static uint32_t word_at(const char *words, size_t index) {
    uint32_t word;
    memcpy(&word, words + index * sizeof word, sizeof word);
    return word;
}

static void unpack_bytes(uint8_t *restrict to, const uint8_t *restrict bytes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        to[2 * i] = bytes[i] & 15;
        to[2 * i + 1] = bytes[i] >> 4;
    }
}

/* FP4's slots hold their scales as bytes. FP8's hold E8M0 as float32. */
static void convert_scales(void *to, berth_dtype dtype, const char *from, berth_dtype given,
                           size_t count) {
    if (!dtype_is_float(dtype))
        memcpy(to, from, count);
    else if (dtype_is_float(given))
        floats_convert(to, dtype, from, given, count);
    else
        for (size_t i = 0; i < count; i++)
            float_store(to, dtype, i, e8m0_widen((uint8_t)from[i]));
}

/* `line` is the stored row that holds the values. Whole words are unpacked, so `to` needs room. */
static void unpack_line(const quant_rows *given, const char *line, size_t row, tile at,
                        uint8_t *restrict to) {
    const uint8_t *restrict bytes = (const uint8_t *)line + at.column / 2;
    size_t words = divide_up(at.columns, WORD_VALUES);
    if (given->quant->packing == UNPACKED) {
        memcpy(to, line + at.column, at.columns);
    } else if (given->quant->packing >= PACKED_BYTES) {
        unpack_bytes(to, bytes, divide_up(at.columns, 2));
    } else if (given->quant->packing == PACKED_DOWN) {
        for (size_t i = 0; i < at.columns; i++)
            to[i] = word_at(line, at.column + i) >> row % WORD_VALUES * 4 & 15;
    } else if (given->place->stored->format->interleaved) {
        for (size_t i = 0; i < words; i++)
            for (size_t j = 0; j < WORD_VALUES; j++)
                to[i * WORD_VALUES + j] =
                    word_at((const char *)bytes, i) >> (j / 2 * 4 + j % 2 * 16) & 15;
    } else {
        unpack_bytes(to, bytes, words * WORD_VALUES / 2);
    }
}

static bool passes_through(const quant_rows *given, const quant_sink *sink) {
    return sink->stored && quant_passes_through(given->quant);
}

static bool send_slice(const quant_rows *given, quant_slice where, const char *values,
                       const quant_sink *sink) {
    if (!passes_through(given, sink))
        return sink->slice(sink->context, &where, values);
    const stored_format *format = given->place->stored->format;
    stored_form form = {.interleaved = format->interleaved, .scales = given->dtype};
    if (given->quant->packing >= PACKED_BYTES)
        form.column_shift = 1;
    else if (given->quant->packing == (format->transposed ? PACKED_DOWN : PACKED_ACROSS))
        form.column_shift = 3;
    else if (given->quant->packing != UNPACKED)
        form.row_shift = 3;
    return sink->stored(sink->context, &where, form, values);
}

/* The slot has scales and zeros for every row, so those that rows share are repeated. */
static bool send_tile(const quant_rows *given, tile at, const char *values, size_t size,
                      const quant_sink *sink) {
    const scheme *stored = given->place->stored;
    quant_use use = given->quant->use;
    stored_part part = use == USE_CODES ? PART_CODES : use == USE_SCALES ? PART_SCALES : PART_ZEROS;
    if (stored->format->transposed)
        return send_slice(given,
                          (quant_slice){part, at.column, at.columns, at.row, at.rows, 1, at.stride},
                          values, sink);
    if (use == USE_CODES || stored->group_rows == 1)
        return send_slice(given,
                          (quant_slice){part, at.row, at.rows, at.column, at.columns, at.stride, 1},
                          values, sink);
    size_t outputs = given->place->rows, height = stored->group_rows ? stored->group_rows : outputs;
    bool finite = true;
    for (size_t i = 0; i < at.rows; i++) {
        size_t first = (at.row + i) * height;
        quant_slice where = {part, first, size_min(height, outputs - first), at.column, at.columns,
                             0,    1};
        finite &= send_slice(given, where, values + i * at.stride * size, sink);
    }
    return finite;
}

/* Makes stored zeros, from the start of a word, into zero points. Returns as quant_decode does. */
static const char *settle_zeros(const scheme *stored, uint8_t *zeros, size_t count) {
    bool centred = true, carried = false;
    for (size_t i = 0, sum = 0; stored->zeros != ZEROS_PLAIN && i < count; i++) {
        size_t carry = i % WORD_VALUES ? sum >> 4 : 0;
        sum = zeros[i] + 1 + carry;
        zeros[i] = sum & 15;
        carried |= carry != 0;
    }
    for (size_t i = 0; !stored->has_zeros && i < count; i++)
        centred &= zeros[i] == (stored->format->codes == CODES_UINT4 ? 8 : 0);
    if (!centred)
        return "has zero points, but the config says that the codes are symmetric";
    if (carried && stored->zeros != ZEROS_BORROWED)
        return "has a zero point of 0, which writers of the format gptq pack in different ways, "
               "and the config's meta.quantizer does not name gptqmodel";
    return NULL;
}

static const char *decode_tile(const quant_rows *given, size_t line_bytes, tile at,
                               const quant_sink *sink) {
    const tensor_place *place = given->place;
    quant_use use = given->quant->use;
    size_t size = use == USE_SCALES ? scale_size(place->format.dtype) : 1;
    size_t depth = given->quant->packing == PACKED_DOWN ? WORD_VALUES : 1;
    for (size_t row = at.row; row < at.row + at.rows; row++) {
        const char *line = given->bytes + (row / depth - given->first_row) * line_bytes;
        uint8_t *to = (uint8_t *)sink->room + (row - at.row) * at.stride * size;
        if (use == USE_SCALES)
            convert_scales(to, place->format.dtype, line + at.column * scale_size(given->dtype),
                           given->dtype, at.columns);
        else
            unpack_line(given, line, row, at, to);
        const char *problem = use == USE_ZEROS ? settle_zeros(place->stored, to, at.columns) : NULL;
        if (problem)
            return problem;
    }
    if (!sink->slice || (use == USE_ZEROS && !place->stored->has_zeros))
        return NULL;
    return send_tile(given, at, sink->room, size, sink) ? NULL : not_finite;
}

static const char *decode_grid(const quant_rows *given, quant_grid grid, const quant_sink *sink) {
    size_t depth = given->quant->packing == PACKED_DOWN ? WORD_VALUES : 1;
    size_t end = size_min((given->first_row + given->rows) * depth, grid.rows);
    size_t size = element_size(given->dtype), line_bytes = grid.stored_columns * size;
    if (passes_through(given, sink)) {
        size_t first = given->first_row * depth;
        tile all = {first, end - first, 0, grid.columns, grid.stored_columns};
        return send_tile(given, all, given->bytes, size, sink) ? NULL : not_finite;
    }
    const char *problem = NULL;
    size_t height = sink->staging.slice_rows;
    size_t width = size_min(sink->staging.slice_columns, round_up(grid.columns, GROUP_MULTIPLE));
    for (tile at = {.row = given->first_row * depth, .stride = width}; at.row < end;
         at.row += height)
        for (at.column = 0; at.column < grid.columns && !problem; at.column += width) {
            at.rows = size_min(height, end - at.row);
            at.columns = size_min(width, grid.columns - at.column);
            problem = decode_tile(given, line_bytes, at, sink);
        }
    return problem;
}

/* An int64 holds a float32's bits in its low half. */
static float value_at(const quant_rows *given, size_t index) {
    return given->dtype == BERTH_INT64 ? float_from_bits(word_at(given->bytes, 2 * index))
                                       : float_load(given->bytes, given->dtype, index);
}

static const char *fill_annex(const quant_rows *given, size_t count, const quant_sink *sink) {
    bool is_divisor = given->quant->use == USE_INPUT_SCALE;
    for (size_t first = 0; first < count; first += OPERANDS_AT_ONCE) {
        float values[OPERANDS_AT_ONCE];
        size_t some = size_min(OPERANDS_AT_ONCE, count - first);
        for (size_t i = 0; i < some; i++) {
            values[i] = value_at(given, first + i);
            if (!isfinite(values[i]))
                return not_finite;
            if (is_divisor && values[i] == 0)
                return "is 0";
        }
        if (sink->operands)
            sink->operands(sink->context, is_divisor ? given->place->rows : first, some, values);
    }
    return NULL;
}

/* See with_row_scale. */
static const char *send_row_scale(const quant_rows *given, const quant_sink *sink) {
    bool divides = given->quant->use == USE_DIVISOR;
    float value = value_at(given, 0), stored = divides ? -value : value;
    if (!isfinite(value))
        return not_finite;
    if (value < 0 || (divides && value < FLT_MIN))
        return "is not positive";
    if (sink->slice)
        sink->slice(sink->context,
                    &(quant_slice){PART_ROW_SCALES, 0, given->place->rows, 0, 1, 0, 0}, &stored);
    return NULL;
}

const char *quant_decode(const quant_rows *given, const quant_sink *sink) {
    const tensor_place *place = given->place;
    quant_grid grid = scheme_grid(place->stored, given->quant, place->rows, place->columns);
    switch (given->quant->use) {
    case USE_MULTIPLIER:
    case USE_DIVISOR:
        return send_row_scale(given, sink);
    case USE_DEQ_SCALES:
    case USE_INPUT_SCALE:
        return fill_annex(given, grid.columns, sink);
    case USE_GROUP_INDEX:
        for (size_t i = 0; i < grid.columns; i++)
            if (word_at(given->bytes, i) != (place->format.group ? i / place->format.group : 0))
                return "puts the inputs in another order (desc_act, or actorder \"group\"), which "
                       "is not supported";
        return NULL;
    case USE_ALL_ZERO:
        for (size_t i = 0; i < grid.columns; i++)
            if (value_at(given, i) != 0)
                return "is not all zeros, which is not supported";
        return NULL;
    default:
        return decode_grid(given, grid, sink);
    }
}

bool quant_shows_scheme(const scheme *stored, const quant_tensor *quant) {
    if (quant->use == USE_ZEROS)
        return !stored->has_zeros || stored->zeros == ZEROS_LESS_ONE;
    return quant->use == USE_GROUP_INDEX || quant->use == USE_ALL_ZERO;
}

const char *quant_check(const quant_rows *given) {
    float room[GROUP_MULTIPLE * GROUP_MULTIPLE] = {0};
    staging_sizes tiles = {.slice_rows = GROUP_MULTIPLE, .slice_columns = GROUP_MULTIPLE};
    return quant_decode(given, &(quant_sink){.staging = tiles, .room = room});
}

const char *quant_derive_scales(const tensor_place *place, const float *operands,
                                const quant_sink *sink) {
    float divisor = operands[place->rows];
    for (size_t first = 0; divisor != 0 && first < place->rows; first += OPERANDS_AT_ONCE) {
        float scales[OPERANDS_AT_ONCE];
        quant_slice where = {
            PART_SCALES, first, size_min(OPERANDS_AT_ONCE, place->rows - first), 0, 1, 1, 1};
        for (size_t i = 0; i < where.rows; i++)
            scales[i] = operands[first + i] / divisor;
        if (!sink->slice(sink->context, &where, scales))
            return "gives scales too large for float32";
    }
    return NULL;
}
