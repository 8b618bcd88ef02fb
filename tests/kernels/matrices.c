/* Writing matrices in every format, and reading them back. */
#include "backend/cpu/codes.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/rounding.h"
#include "trial.h"

static size_t bytes_of(const matrix *shape) {
    return packed_matrix_bytes(shape->rows, shape->columns, shape->format);
}

/* Packs in pieces, from a source that is misaligned as a file's may be, after seeing a value that
 * isn't finite refused. */
void *pack_with(trial *self, const kernel_set *set, const matrix *shape, const float *plain,
                berth_dtype dtype, size_t spot) {
    size_t rows = shape->rows, columns = shape->columns;
    char *source = (char *)room_for(self, rows * columns * 4 + 1) + 1;
    floats_convert(source, dtype, plain, BERTH_FLOAT32, rows * columns);
    void *packed = room_for(self, bytes_of(shape));
    float_store(source, dtype, spot, spot % 2 ? NAN : -INFINITY);
    require(self, !set->pack(packed, shape, 0, rows, source, dtype), set->name, "packed a NaN");
    float_store(source, dtype, spot, plain[spot]);
    memset(packed, 0xff, bytes_of(shape));
    for (size_t row = 0; row < rows; row += 32)
        require(self,
                set->pack(packed, shape, row, size_min(32, rows - row),
                          source + row * columns * dtype_size(dtype), dtype),
                set->name, "refused to pack finite values");
    return packed;
}

static float *unpacked(trial *self, const matrix *packed) {
    float *values = room_for(self, packed->rows * packed->columns * sizeof *values);
    unpack_rows(packed, 0, packed->rows, values, BERTH_FLOAT32);
    return values;
}

static weight_format random_format(trial *self, weight_codes codes) {
    weight_format format = {.codes = codes, .dtype = pick_dtype(self)};
    format.group = codes ? (uint32_t)pick(self, 0, 6) * GROUP_MULTIPLE : 0;
    format.has_zeros = codes_are_integers(codes) && pick(self, 0, 1);
    format.keeps_grid = codes && pick(self, 0, 1);
    return format;
}

static size_t group_width(const matrix *shape) {
    return shape->format.group ? shape->format.group : shape->columns;
}

static void read_slice(const matrix *packed, const quant_slice *where, void *to) {
    size_t step = where->part == PART_CODES ? 1 : group_width(packed);
    uint8_t flip = packed->format.codes == CODES_INT8 ? 128 : 0;
    for (size_t row = 0; row < where->rows; row++)
        for (size_t column = 0; column < where->columns; column++) {
            size_t output = where->first_row + row, input = (where->first_column + column) * step;
            size_t index = row * where->row_stride + column * where->column_stride;
            quantized_line line;
            read_codes(&line, packed->format, find_block(packed, output, input / BLOCK),
                       output % PANEL);
            if (where->part == PART_SCALES)
                float_store(to, packed->format.dtype, index, line.scales[0]);
            else
                ((uint8_t *)to)[index] =
                    (where->part == PART_CODES ? line.codes[input % BLOCK] : (uint8_t)line.zero) ^
                    flip;
        }
}

/* Writes a part in four slices, last first, and reads it back transposed. */
static void write_part(trial *self, const matrix *shape, stored_part part, const void *values) {
    size_t rows = shape->rows, size = part == PART_SCALES ? dtype_size(shape->format.dtype) : 1;
    size_t columns =
        part == PART_CODES ? shape->columns : divide_up(shape->columns, group_width(shape));
    size_t multiple = part == PART_CODES ? GROUP_MULTIPLE : 1;
    size_t row_cuts[] = {0, pick(self, 0, rows), rows};
    size_t column_cuts[] = {0, pick(self, 0, columns) / multiple * multiple, columns};
    for (size_t i = 4; i-- > 0;) {
        size_t row = row_cuts[i / 2], column = column_cuts[i % 2];
        quant_slice where = {
            part,    row, row_cuts[i / 2 + 1] - row, column, column_cuts[i % 2 + 1] - column,
            columns, 1};
        require(self,
                write_slice((void *)shape->data, shape, &where,
                            (const char *)values + (row * columns + column) * size),
                "write_slice", "refused finite values");
    }
    char *back = room_for(self, rows * columns * size);
    read_slice(shape, &(quant_slice){part, 0, rows, 0, columns, 1, rows}, back);
    for (size_t i = 0; i < rows * columns; i++)
        require(self,
                memcmp(back + (i % columns * rows + i / columns) * size,
                       (const char *)values + i * size, size) == 0,
                "read_slice", "changed a value");
}

static void offer_nan(trial *self, const matrix *shape) {
    float scale = 0;
    float_store(&scale, shape->format.dtype, 0, pick(self, 0, 1) ? NAN : INFINITY);
    quant_slice where = {.part = PART_SCALES, .rows = shape->rows, .columns = 1};
    require(self, !write_slice((void *)shape->data, shape, &where, &scale), "write_slice",
            "took a scale that isn't finite");
    where.part = PART_CODES;
    uint8_t code = pick(self, 0, 1) ? 0x7f : 0xff;
    require(self,
            shape->format.codes != CODES_FP8 ||
                !write_slice((void *)shape->data, shape, &where, &code),
            "write_slice", "took a NaN");
}

static float code_value(weight_codes codes, uint8_t code) {
    if (codes != CODES_FP8)
        return codes == CODES_INT8 ? (float)(int8_t)code : (float)code;
    int exponent = code >> 3 & 15, mantissa = code & 7;
    float size = exponent ? ldexpf((float)(8 + mantissa), exponent - 10) : (float)mantissa / 512;
    return code & 0x80 ? -size : size;
}

static void write_codes(trial *self, known_matrix *made, bool extreme) {
    const matrix *shape = &made->packed;
    weight_format format = shape->format;
    bool nibbles = format.codes == CODES_UINT4;
    size_t count = shape->rows * shape->columns,
           groups = divide_up(shape->columns, group_width(shape));
    uint8_t *codes = room_for(self, count), *zeros = room_for(self, shape->rows * groups);
    for (size_t i = 0; i < count; i++) {
        codes[i] = (uint8_t)pick(self, 0, nibbles ? 15 : 255);
        size_t row = i / shape->columns, high = row % 3 == 2 ? codes[i] % 2 : row % 3;
        if (extreme && format.codes != CODES_FP8)
            codes[i] = (uint8_t)(nibbles ? 15 * high : 128 - high);
        if (format.codes == CODES_FP8 && (codes[i] & 0x7f) == 0x7f)
            codes[i]--;
    }
    void *scales = room_for(self, shape->rows * groups * sizeof(float));
    for (size_t i = 0; i < shape->rows * groups; i++) {
        float scale = ((float)pick(self, 0, 2000) - 1000) / (nibbles ? 8e3F : 2e5F);
        float_store(scales, format.dtype, i, scale);
        zeros[i] = format.has_zeros ? (uint8_t)pick(self, 0, nibbles ? 16 : 255) : nibbles ? 8 : 0;
    }
    offer_nan(self, shape);
    if (format.has_zeros)
        write_part(self, shape, PART_ZEROS, zeros);
    write_part(self, shape, PART_CODES, codes);
    write_part(self, shape, PART_SCALES, scales);
    for (size_t i = 0; i < count; i++) {
        size_t group = i / shape->columns * groups + i % shape->columns / group_width(shape);
        made->plain[i] =
            (code_value(format.codes, codes[i]) - code_value(format.codes, zeros[group])) *
            float_load(scales, format.dtype, group);
    }
}

known_matrix random_matrix(trial *self, size_t rows, size_t columns, weight_codes codes,
                           bool extreme) {
    if (CODES_ARE_FP4(codes))
        return random_fp4_matrix(self, rows, columns, codes, extreme);
    known_matrix made = {
        .packed = {.rows = rows, .columns = columns, .format = random_format(self, codes)}};
    matrix *shape = &made.packed;
    made.plain = random_floats(self, rows * columns, shape->format.dtype);
    if (codes) {
        shape->data = memset(room_for(self, bytes_of(shape)), 0, bytes_of(shape));
        write_codes(self, &made, extreme);
    } else {
        berth_dtype dtype = pick(self, 0, 1) ? shape->format.dtype : BERTH_FLOAT32;
        shape->data = pack_with(self, &reference_kernels, shape, made.plain, dtype,
                                pick(self, 0, rows * columns - 1));
    }
    const float *back = unpacked(self, shape);
    for (size_t i = 0; i < rows * columns; i++)
        require(self, float_bits(back[i]) == float_bits(made.plain[i]), "unpack",
                "changed a value");
    if (pick(self, 0, 1))
        shape->bias = random_floats(self, round_up(rows, OUT_TILE), BERTH_FLOAT32);
    return made;
}

/* A row's error is compared with that of rounding to even steps up to the row's peak. */
static void check_error(trial *self, const matrix *packed, const float *plain) {
    weight_codes codes = packed->format.codes;
    double steps = codes == CODES_INT8 ? 127 : codes == CODES_UINT4 ? 7 : 14, share = 0;
    const float *back = unpacked(self, packed);
    for (size_t row = 0; row < packed->rows; row++) {
        double peak = 0, squares = 0;
        for (size_t i = row * packed->columns; i < (row + 1) * packed->columns; i++) {
            peak = fmax(peak, fabsf(plain[i]));
            squares += pow((double)back[i] - plain[i], 2);
        }
        require(self, peak > 0 || squares == 0, "pack", "changed a row of zeros");
        share += peak > 0 ? squares / (pow(peak / steps, 2) / 12) : 0;
    }
    require(self, share < 1.1 * (double)(packed->rows * packed->columns), "pack", "lost accuracy");
}

/* The same codes through slices, which is how a checkpoint would bring them. */
static void check_padding(trial *self, const matrix *packed) {
    void *copy = memset(room_for(self, bytes_of(packed)), 0, bytes_of(packed));
    void *values = room_for(self, packed->rows * packed->columns * sizeof(float));
    for (stored_part part = PART_CODES; part <= PART_SCALES; part++) {
        size_t columns = divide_up(packed->columns, part == PART_CODES ? 1 : group_width(packed));
        quant_slice all = {part, 0, packed->rows, 0, columns, columns, 1};
        read_slice(packed, &all, values);
        write_slice(copy, packed, &all, values);
    }
    require(self, memcmp(copy, packed->data, bytes_of(packed)) == 0, "pack", "left other padding");
}

/* Every set takes or refuses a value at the edge of what a float16 scale can reach. */
static void check_largest(trial *self, const matrix *shape, float *plain) {
    float range = shape->format.codes == CODES_FP8 ? 448 : trial_steps(shape->format, 0);
    char *packed = room_for(self, bytes_of(shape)), *other = room_for(self, bytes_of(shape));
    for (size_t over = 0; over < 2; over++) {
        plain[0] = range * (over ? 65521.0F : 65519.0F);
        for (size_t set = 0; set < self->set_count; set++)
            require(self,
                    self->sets[set]->pack(set ? other : packed, shape, 0, shape->rows, plain,
                                          BERTH_FLOAT32) == !over &&
                        (over || set == 0 || memcmp(packed, other, bytes_of(shape)) == 0),
                    self->sets[set]->name, "is wrong about the largest scale");
    }
}

/* Rounds go through the kinds of codes, and then through the dtypes of scales. */
static matrix quantized_shape(trial *self, size_t round) {
    static const berth_dtype scales[] = {BERTH_BFLOAT16, BERTH_FLOAT16, BERTH_FLOAT32};
    weight_codes codes = (weight_codes)(CODES_FP8 + round % 3);
    matrix shape = {.rows = pick(self, 16, 70), .format = random_format(self, codes)};
    shape.columns = round % 5 < 4 ? pick(self, 1, 6) * BLOCK : pick(self, 8, 200);
    shape.format.dtype = scales[round / 3 % 3];
    if (round / 9 == 0) { /* groups too long for the tuned code to hold */
        shape.rows = PANEL;
        shape.columns = pick(self, 18, 35) * BLOCK;
        shape.format.group = round % 2 * 17 * BLOCK;
    } else if (round / 9 >= 5 && codes != CODES_FP8) {
        shape.format = quantized_format(codes);
    }
    return shape;
}

void try_quantizing(trial *self, size_t round) {
    matrix shape = quantized_shape(self, round);
    berth_dtype dtype = pick_dtype(self);
    bool narrow_scales = shape.format.dtype == BERTH_FLOAT16;
    bool faint = narrow_scales && round % 2 == 0; /* so that its scales are subnormal */
    float *plain = random_floats(self, shape.rows * shape.columns, dtype);
    for (size_t row = 0; row < shape.rows; row++) {
        int power = faint                                     ? -(int)pick(self, 0, 24)
                    : narrow_scales || dtype == BERTH_FLOAT16 ? 0
                                                              : (int)pick(self, 0, 200) - 100;
        for (size_t i = row * shape.columns; i < (row + 1) * shape.columns; i++)
            plain[i] = row % 9 == 0 ? plain[i] * 0
                                    : ldexpf(row % 9 == 1 ? fabsf(plain[i]) : plain[i], power);
    }
    size_t spot = pick(self, 0, shape.rows * shape.columns - 1);
    for (size_t set = 0; set < self->set_count; set++) {
        const uint8_t *packed = pack_with(self, self->sets[set], &shape, plain, dtype, spot);
        shape.data = set == 0 ? packed : shape.data;
        require(self, memcmp(packed, shape.data, bytes_of(&shape)) == 0, self->sets[set]->name,
                "quantizes otherwise than the reference");
        for (size_t i = 0; i < bytes_of(&shape); i++)
            self->hashes[set] = random_at(self->hashes[set], packed[i]);
    }
    if (!faint)
        check_error(self, &shape, plain);
    check_padding(self, &shape);
    if (narrow_scales && !faint)
        check_largest(self, &shape, plain);
}
