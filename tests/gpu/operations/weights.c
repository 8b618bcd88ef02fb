/* Whatever is written to both back ends must read back the same from both, to the bit. */
#include "checkpoint/source.h"
#include "trial.h"

const named_format formats[FORMAT_COUNT] = {
    {"bfloat16", {CODES_NONE, BERTH_BFLOAT16, 0, false, false}},
    {"int8", {CODES_INT8, BERTH_BFLOAT16, 32, false, false}},
    {"int4", {CODES_UINT4, BERTH_BFLOAT16, 32, false, false}},
    {"fp8 in blocks", {CODES_FP8, BERTH_FLOAT32, 128, false, false}},
    {"fp8 by row", {CODES_FP8, BERTH_FLOAT32, 0, false, false}},
    {"int8 with zeros", {CODES_INT8, BERTH_FLOAT32, 96, true, false}},
    {"int4 with zeros", {CODES_UINT4, BERTH_BFLOAT16, 64, true, true}},
    {"int4 with float16 scales", {CODES_UINT4, BERTH_FLOAT16, 128, true, false}},
    {"mxfp4", {CODES_MXFP4, BERTH_FLOAT8_E8M0, 32, false, false}},
    {"nvfp4", {CODES_NVFP4, BERTH_FLOAT8_E4M3, NVFP4_GROUP, false, false}},
};

static twin_matrix empty_twins(trial *self, size_t rows, size_t columns, weight_format format) {
    return (twin_matrix){
        {zeros(self, self->cpu.matrix_bytes(rows, columns, format)), rows, columns, format, NULL},
        {zeros(self, gpu_matrix_bytes(rows, columns, format)), rows, columns, format, NULL}};
}

static void *random_array(trial *self, size_t count, berth_dtype dtype, float size) {
    void *values = zeros(self, count * dtype_size(dtype));
    for (size_t i = 0; i < count; i++)
        float_store(values, dtype, i, size * random_value(self, BERTH_FLOAT32));
    return values;
}

/* `cpu` may have no data. Returns whether the card found the values sound. */
static bool pack_twins(trial *self, const twin_matrix *twins, size_t first_row, size_t rows,
                       const void *values, berth_dtype dtype) {
    uint32_t *nonfinite = zeros(self, sizeof *nonfinite);
    gpu_launch_pack(&self->queue, (void *)twins->card.data, &twins->card, first_row, rows, values,
                    dtype, nonfinite);
    card_wait();
    if (twins->cpu.data)
        expect(self,
               self->cpu.pack(&self->cpu, (void *)twins->cpu.data, &twins->cpu, first_row, rows,
                              values, dtype) == !*nonfinite,
               "only one side refuses the values");
    return !*nonfinite;
}

static bool patch_twins(trial *self, const twin_matrix *twins, quant_slice where,
                        const void *values) {
    uint32_t *nonfinite = zeros(self, sizeof *nonfinite);
    gpu_launch_write_slice(&self->queue, (void *)twins->card.data, &twins->card, &where,
                           (stored_form){.scales = twins->card.format.dtype}, values, nonfinite);
    card_wait();
    if (twins->cpu.data)
        expect(self,
               self->cpu.write_slice(&self->cpu, (void *)twins->cpu.data, &twins->cpu, &where,
                                     values) == !*nonfinite,
               "only one side refuses the patch");
    return !*nonfinite;
}

static size_t group_count(const matrix *shape) {
    return shape->format.group ? divide_up(shape->columns, shape->format.group) : 1;
}

static uint8_t *random_codes(trial *self, size_t count, weight_codes codes) {
    uint8_t *values = zeros(self, count);
    for (size_t i = 0; i < count; i++)
        do
            values[i] = (uint8_t)pick(self, 0, CODES_ARE_NIBBLES(codes) ? 15 : 255);
        while (codes == CODES_FP8 && (values[i] & 0x7f) == 0x7f);
    return values;
}

/* Row scales are powers of two here, so that the twin's weights are exact. */
static void write_fp4_scales(trial *self, const twin_matrix *twins, float size) {
    size_t rows = twins->card.rows, groups = group_count(&twins->card);
    bool is_nvfp4 = twins->card.format.codes == CODES_NVFP4;
    uint8_t *scales = zeros(self, rows * groups);
    for (size_t i = 0; i < rows * groups; i++)
        scales[i] = (uint8_t)(is_nvfp4 ? pick(self, 0, 64)
                                       : pick(self, 123, 126) + (size_t)(ilogbf(size) + 99) - 99);
    patch_twins(self, twins, (quant_slice){PART_SCALES, 0, rows, 0, groups, groups, 1}, scales);
    float *row_scales = zeros(self, rows * sizeof *row_scales);
    for (size_t i = 0; i < rows; i++) {
        int power = ilogbf(size) - (int)pick(self, 0, 2);
        row_scales[i] = i % 2 ? ldexpf(1, power) : -ldexpf(1, -power);
    }
    if (is_nvfp4)
        patch_twins(self, twins, (quant_slice){PART_ROW_SCALES, 0, rows, 0, 1, 1, 1}, row_scales);
}

/* Every code and zero occurs, and the weights come to about `size`. */
static void write_random(trial *self, const twin_matrix *twins, float size) {
    size_t rows = twins->card.rows, columns = twins->card.columns;
    weight_format format = twins->card.format;
    if (!format.codes) {
        pack_twins(self, twins, 0, rows, random_array(self, rows * columns, BERTH_BFLOAT16, size),
                   BERTH_BFLOAT16);
        return;
    }
    size_t groups = group_count(&twins->card);
    patch_twins(self, twins, (quant_slice){PART_CODES, 0, rows, 0, columns, columns, 1},
                random_codes(self, rows * columns, format.codes));
    if (CODES_ARE_FP4(format.codes)) {
        write_fp4_scales(self, twins, size);
        return;
    }
    /* A scale has more bits than a bfloat16, but so few more that a code times those is exact. So
     * the card rounds a weight only once, as its twin is rounded. */
    void *scales = random_array(self, rows * groups, format.dtype,
                                size / (format.codes == CODES_UINT4 ? 5.0F : 80.0F));
    uint32_t kept = UINT32_MAX << (format.codes == CODES_INT8 ? 15 : 12);
    for (size_t i = 0; i < rows * groups; i++)
        float_store(scales, format.dtype, i,
                    float_from_bits(float_bits(float_load(scales, format.dtype, i)) & kept));
    patch_twins(self, twins, (quant_slice){PART_SCALES, 0, rows, 0, groups, groups, 1}, scales);
    if (format.has_zeros)
        patch_twins(self, twins, (quant_slice){PART_ZEROS, 0, rows, 0, groups, groups, 1},
                    random_codes(self, rows * groups, format.codes));
}

static void *unpacked(trial *self, const matrix *packed, size_t first_row, berth_dtype dtype) {
    size_t rows = packed->rows - first_row;
    void *values = zeros(self, rows * packed->columns * dtype_size(dtype));
    gpu_launch_unpack(&self->queue, packed, first_row, rows, values, dtype);
    card_wait();
    return values;
}

size_t slot_stride(const trial *self, size_t rows, size_t columns) {
    weight_format widest = formats[0].format;
    return size_max(self->cpu.matrix_bytes(rows, columns, widest),
                    gpu_matrix_bytes(rows, columns, widest));
}

twin_matrix random_matrix(trial *self, size_t rows, size_t columns, weight_format format,
                          size_t count, size_t stride) {
    twin_matrix all = {{NULL, rows, columns, formats[0].format, NULL},
                       {NULL, rows, columns, format, NULL}};
    size_t others = (count - 1) * stride;
    char *cpu = zeros(self, others + self->cpu.matrix_bytes(rows, columns, all.cpu.format));
    char *card = zeros(self, others + gpu_matrix_bytes(rows, columns, format));
    for (size_t i = 0; i < count; i++) {
        size_t kept = self->block_count;
        twin_matrix one = {.card = all.card};
        one.card.data = card + i * stride;
        write_random(self, &one, 2 / sqrtf((float)columns));
        self->cpu.pack(&self->cpu, cpu + i * stride, &all.cpu, 0, rows,
                       unpacked(self, &one.card, 0, BERTH_BFLOAT16), BERTH_BFLOAT16);
        while (self->block_count > kept)
            card_free(self->blocks[--self->block_count]);
    }
    all.cpu.data = cpu;
    all.card.data = card;
    return all;
}

static void expect_twins(trial *self, const twin_matrix *twins, const char *after) {
    for (berth_dtype dtype = BERTH_BFLOAT16; dtype <= BERTH_FLOAT32; dtype++) {
        size_t first = dtype == BERTH_FLOAT16 ? PACK_ROWS : 0, rows = twins->cpu.rows - first;
        size_t bytes = rows * twins->cpu.columns * dtype_size(dtype);
        void *expected = zeros(self, bytes);
        self->cpu.unpack(&self->cpu, &twins->cpu, first, rows, expected, dtype);
        expect(self, memcmp(unpacked(self, &twins->card, first, dtype), expected, bytes) == 0,
               "after %s, the weights differ as %s", after, dtype_name(dtype));

        matrix rest = twins->card;
        rest.data = (const char *)rest.data + gpu_matrix_bytes(first, rest.columns, rest.format);
        rest.rows = rows;
        expect(self, memcmp(unpacked(self, &rest, 0, dtype), expected, bytes) == 0,
               "the rows from %zu on are not a matrix of their own", first);
    }
}

static void try_packing(trial *self, const twin_matrix *twins, berth_dtype dtype) {
    size_t rows = twins->cpu.rows, columns = twins->cpu.columns;
    char *values = random_array(self, rows * columns, dtype, 3);
    for (size_t i = 0; i < columns; i++) { /* a row of zeros, and one of very different sizes */
        float_store(values, dtype, columns + i, 0);
        float_store(values, dtype, i, ldexpf(float_load(values, dtype, i), -(int)(i % 20)));
    }
    expect(self,
           pack_twins(self, twins, PACK_ROWS, rows - PACK_ROWS,
                      values + PACK_ROWS * columns * dtype_size(dtype), dtype) &&
               pack_twins(self, twins, 0, PACK_ROWS, values, dtype),
           "sound values are refused");
    expect_twins(self, twins, "a pack");
    const float nonfinite[] = {NAN, -INFINITY};
    for (size_t i = 0; i < COUNT_OF(nonfinite); i++) {
        void *spoiled = copy_of(self, values, rows * columns * dtype_size(dtype));
        float_store(spoiled, dtype, pick(self, 0, rows * columns - 1), nonfinite[i]);
        expect(self, !pack_twins(self, twins, 0, rows, spoiled, dtype), "%g is taken",
               nonfinite[i]);
    }
    for (size_t i = 0; i < rows * columns; i++)
        float_store(values, dtype, i, NAN);
    expect(self, !pack_twins(self, twins, 0, rows, values, dtype), "a matrix of NaN is taken");
}

/* Rectangles inside the matrix, from sources that are transposed or repeat a value. */
static void try_patching(trial *self, const twin_matrix *twins) {
    weight_format format = twins->cpu.format;
    size_t columns = twins->cpu.columns - GROUP_MULTIPLE, groups = group_count(&twins->cpu);
    uint8_t *codes = random_codes(self, 11 * columns, format.codes);
    bool is_fp4 = CODES_ARE_FP4(format.codes);
    void *scales = is_fp4 ? random_codes(self, groups, CODES_UINT4)
                          : random_array(self, groups, format.dtype, 1);
    quant_slice some_codes = {PART_CODES, 3, 11, GROUP_MULTIPLE, columns, 1, 11};
    quant_slice some_scales = {PART_SCALES, 7, 10, groups / 2, groups - groups / 2, 0, 1};
    expect(self,
           patch_twins(self, twins, some_codes, codes) &&
               patch_twins(self, twins, some_scales, scales),
           "a sound patch is refused");
    if (format.has_zeros)
        patch_twins(self, twins, (quant_slice){PART_ZEROS, 5, 9, 0, groups, 1, 0}, codes);
    expect_twins(self, twins, "small patches");
    if (is_fp4)
        *(uint8_t *)scales = 0xff;
    else
        float_store(scales, format.dtype, 0, INFINITY);
    expect(self, !patch_twins(self, twins, some_scales, scales), "an infinite scale is taken");
    codes[17] = 0xff;
    if (format.codes == CODES_FP8)
        expect(self, !patch_twins(self, twins, some_codes, codes), "a code that is NaN is taken");
}

static void try_vector(trial *self, berth_dtype dtype, berth_dtype given) {
    enum { COUNT = 301 };
    begin(self, 1, "a vector of %s, from %s", dtype_name(dtype), dtype_name(given));
    void *values = random_array(self, COUNT, given, 3);
    const float lasts[] = {1, 1e5F, NAN};
    for (size_t i = 0; i < COUNT_OF(lasts); i++) {
        float_store(values, given, COUNT - 1, lasts[i]);
        activations cpu = blank_rows(self, 2, COUNT), card = blank_rows(self, 2, COUNT);
        uint32_t *nonfinite = zeros(self, sizeof *nonfinite);
        gpu_launch_write_vector(&self->queue, card.data, COUNT, dtype, values, given, nonfinite);
        card_wait();
        bool sound = self->cpu.write_vector(&self->cpu, cpu.data, COUNT, dtype, values, given);
        if (expect(self, sound == !*nonfinite, "only one side refuses %g", lasts[i]) && sound)
            expect_same(self, card, cpu, 2, cpu.stride, "against the CPU");
    }
}

static void try_checksum(trial *self, berth_dtype dtype, berth_dtype given) {
    enum { COUNT = 20003, CUT = 3 * CHECKSUM_STEP };
    begin(self, 1, "a checksum as %s, of %s", dtype_name(dtype), dtype_name(given));
    const char *values = random_array(self, COUNT, given, 3);
    uint64_t *sum = zeros(self, sizeof *sum);
    gpu_launch_checksum(&self->queue, sum, dtype, values + CUT * dtype_size(given), given, CUT,
                        COUNT - CUT);
    gpu_launch_checksum(&self->queue, sum, dtype, values, given, 0, CUT);
    card_wait();
    expect(self, *sum == checksum_values(dtype, values, given, 0, COUNT), "it is not the host's");
}

static void try_moving(trial *self) {
    begin(self, 1, "moving bytes");
    enum { BYTES = 16 * 301 };
    uint8_t *before = random_codes(self, (size_t)3 * BYTES, CODES_INT8);
    uint8_t *after = copy_of(self, before, (size_t)3 * BYTES);
    gpu_launch_swap(&self->queue, after, after + BYTES, BYTES);
    const char *starts[] = {(char *)before + 50, (char *)before + 2};
    strided_runs shape = {.runs = 13, .run_bytes = 6, .stride = 100, .room_bytes = 80};
    card_wait();
    char *gathered = zeros(self, 2 * shape.room_bytes), expected[2 * 80] = {0};
    gpu_launch_gather(&self->queue, copy_of(self, starts, sizeof starts), 2, shape, gathered);
    card_wait();
    expect(self,
           memcmp(after, before + BYTES, BYTES) == 0 && memcmp(after + BYTES, before, BYTES) == 0 &&
               memcmp(after + (size_t)2 * BYTES, before + (size_t)2 * BYTES, BYTES) == 0,
           "a swap went wrong");
    for (size_t i = 0; i < 2 * shape.runs; i++)
        memcpy(expected + i % 2 * shape.room_bytes + i / 2 * shape.run_bytes,
               starts[i % 2] + i / 2 * shape.stride, shape.run_bytes);
    expect(self, memcmp(gathered, expected, sizeof expected) == 0, "a gather went wrong");
}

void try_weights(trial *self) {
    for (const named_format *kind = formats; kind < formats + FORMAT_COUNT; kind++) {
        for (berth_dtype dtype = BERTH_BFLOAT16; dtype <= BERTH_FLOAT32; dtype++) {
            size_t rows = 14 + 7 * (size_t)dtype,
                   columns = dtype == BERTH_BFLOAT16 ? 256 : 70U * dtype + 1;
            begin(self, 1, "%s, %zu by %zu, from %s", kind->name, rows, columns, dtype_name(dtype));
            twin_matrix twins = empty_twins(self, rows, columns, kind->format);
            write_random(self, &twins, 1);
            expect_twins(self, &twins, "whole patches");
            if (kind->format.codes)
                try_patching(self, &twins);
            try_packing(self, &twins, dtype);
        }
    }
    for (berth_dtype dtype = BERTH_BFLOAT16; dtype <= BERTH_FLOAT32; dtype++)
        for (berth_dtype given = BERTH_BFLOAT16; given <= BERTH_FLOAT32; given++) {
            try_vector(self, dtype, given);
            try_checksum(self, dtype, given);
        }
    try_moving(self);
}
