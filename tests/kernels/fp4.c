/* MXFP4 and NVFP4 matrices, and the small float formats, against tables of their values. */
#include "backend/cpu/codes.h"
#include "backend/cpu/pack.h"
#include "trial.h"

static float e2m1_value(size_t code) {
    static const float sizes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    return code & 8 ? -sizes[code & 7] : sizes[code & 7];
}

static float e4m3_value(size_t code) {
    int exponent = (int)(code >> 3);
    return exponent ? ldexpf((float)(8 + code % 8), exponent - 10) : (float)code / 512;
}

/* Each value is its own code. Halfway to the next goes to the even one, and all else to the
 * nearer. */
static void check_rounding(const trial *self, size_t count, float (*value)(size_t),
                           uint32_t (*narrow)(float), float (*widen)(uint32_t)) {
    for (uint32_t code = 0; code < count; code++) {
        float own = value(code), half = (own + value(size_min(code + 1, count - 1))) / 2;
        uint32_t next = (uint32_t)size_min(code + 1, count - 1);
        require(self,
                widen(code) == own && widen(narrow(-own)) == -own && narrow(own) == code &&
                    narrow(half) == (code % 2 ? next : code) &&
                    narrow(nextafterf(half, 0)) == code && narrow(nextafterf(half, 1e9F)) == next,
                "a small float", "rounds wrongly");
    }
    require(self, narrow(1e30F) == count - 1, "a small float", "does not saturate");
}

void try_minifloats(trial *self) {
    check_rounding(self, 8, e2m1_value, e2m1_narrow, e2m1_widen);
    check_rounding(self, 127, e4m3_value, e4m3_narrow, e4m3_widen);
    for (uint32_t code = 0; code < 255; code++) {
        float scale = ldexpf(1, (int)code - 127);
        require(self, e8m0_widen(code) == scale, "E8M0", "has a wrong value");
        require(self,
                code < 1 || code > 251 ||
                    (fp4_scale_code(CODES_MXFP4, 6 * scale, 1) == code &&
                     fp4_scale_code(CODES_MXFP4, nextafterf(6 * scale, INFINITY), 1) == code + 1),
                "MXFP4", "does not take the least scale that clips nothing");
    }
}

static void put_part(const trial *self, const matrix *shape, stored_part part, size_t columns,
                     const void *values) {
    quant_slice all = {part, 0, shape->rows, 0, columns, columns, 1};
    require(self, write_slice((void *)shape->data, shape, &all, values), "write_slice",
            "refused finite values");
}

static weight_format fp4_format(weight_codes codes) {
    bool is_nvfp4 = codes == CODES_NVFP4;
    return (weight_format){codes, is_nvfp4 ? BERTH_FLOAT8_E4M3 : BERTH_FLOAT8_E8M0,
                           .group = is_nvfp4 ? NVFP4_GROUP : BLOCK};
}

/* Rows of any size, of zeros, and with halves that differ much. Some are too long for the tuned
 * code to hold at once. */
void try_quantizing_fp4(trial *self, size_t round) {
    matrix shape = {.rows = pick(self, 16, 36),
                    .columns = (round % 3 ? pick(self, 1, 4) : 18) * BLOCK,
                    .format = fp4_format(round % 2 ? CODES_NVFP4 : CODES_MXFP4)};
    berth_dtype dtype = pick_dtype(self);
    size_t count = shape.rows * shape.columns;
    float *plain = random_floats(self, count, dtype);
    for (size_t row = 0; row < shape.rows; row++) {
        int power = dtype == BERTH_FLOAT16 ? 0 : (int)pick(self, 0, 250) - 130;
        for (size_t i = row * shape.columns; i < (row + 1) * shape.columns; i++)
            plain[i] =
                row % 9 == 0 ? plain[i] * 0 : ldexpf(plain[i], power - (int)(i / 16 % 5 * 4));
    }
    size_t bytes = packed_matrix_bytes(shape.rows, shape.columns, shape.format);
    size_t spot = pick(self, 0, count - 1);
    const void *expected = pack_with(self, self->sets[0], &shape, plain, dtype, spot);
    for (size_t set = 1; set < self->set_count; set++) {
        const void *packed = pack_with(self, self->sets[set], &shape, plain, dtype, spot);
        require(self, memcmp(packed, expected, bytes) == 0, self->sets[set]->name,
                "quantizes to FP4 otherwise than the reference");
    }
}

known_matrix random_fp4_matrix(trial *self, size_t rows, size_t columns, weight_codes codes,
                               bool extreme) {
    bool is_nvfp4 = codes == CODES_NVFP4;
    weight_format format = fp4_format(codes);
    size_t bytes = packed_matrix_bytes(rows, columns, format),
           groups = divide_up(columns, format.group);
    known_matrix made = {{memset(room_for(self, bytes), 0, bytes), rows, columns, format, NULL},
                         room_for(self, rows * columns * sizeof(float))};
    uint8_t *nibbles = room_for(self, rows * columns), *scales = room_for(self, rows * groups);
    float *row_scales = random_floats(self, rows, BERTH_FLOAT32);
    for (size_t i = 0; i < rows * groups; i++)
        scales[i] = (uint8_t)(is_nvfp4           ? pick(self, 0, 126)
                              : pick(self, 0, 9) ? pick(self, 120, 125)
                                                 : 0);
    for (size_t row = 0; row < rows; row++) /* a multiplier, or a divisor */
        row_scales[row] =
            row_scales[row] < 0 ? row_scales[row] * 1000 - 2000 : row_scales[row] / 2000;
    for (size_t i = 0; i < rows * columns; i++) {
        size_t row = i / columns, scale = scales[row * groups + i % columns / format.group];
        nibbles[i] = (uint8_t)(extreme ? 7 + 8 * (row % 3 == 2 ? pick(self, 0, 1) : row % 3)
                                       : pick(self, 0, 15));
        made.plain[i] =
            e2m1_value(nibbles[i]) * (!is_nvfp4             ? ldexpf(1, (int)scale - 127)
                                      : row_scales[row] < 0 ? e4m3_value(scale) / -row_scales[row]
                                                            : e4m3_value(scale) * row_scales[row]);
    }
    put_part(self, &made.packed, PART_SCALES, groups, scales);
    put_part(self, &made.packed, PART_CODES, columns, nibbles);
    if (is_nvfp4)
        put_part(self, &made.packed, PART_ROW_SCALES, 1, row_scales);
    float *back = room_for(self, rows * columns * sizeof *back);
    unpack_rows(&made.packed, 0, rows, back, BERTH_FLOAT32);
    for (size_t i = 0; i < rows * columns; i++)
        require(self, float_bits(back[i]) == float_bits(made.plain[i]), "unpack",
                "changed a value");
    if (pick(self, 0, 1))
        made.packed.bias = random_floats(self, round_up(rows, OUT_TILE), BERTH_FLOAT32);
    return made;
}
