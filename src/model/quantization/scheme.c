#include "model/quantization/scheme.h"

#include <string.h>

#include "base/sizes.h"

/* clang-format off */
#define STORED(name, ...) {.suffix = (name), __VA_ARGS__}
#define IGNORED(name) {.suffix = (name)}
#define SCALES(name) {.suffix = (name), USE_SCALES, PER_GROUP}
/* Some packers give every matrix a bias. This is for those that have none in the model. */
#define IDLE_BIAS {.suffix = "bias", USE_ALL_ZERO, PER_OUTPUT}

static const stored_format formats[] = {
    [FORMAT_FP8_BLOCK] = {"fp8", CODES_FP8, .tensors = {
        STORED("weight", USE_CODES, PER_WEIGHT, BERTH_FLOAT8_E4M3, UNPACKED),
        /* It multiplies, despite its name. */
        {.suffix = "weight_scale_inv", USE_SCALES, PER_GROUP,
         .other_suffixes = {"weight_scale", "scale"}},
        IGNORED("input_scale"), IGNORED("activation_scale")}},
    [FORMAT_COMPRESSED_FP8] = {"compressed-tensors FP8", CODES_FP8, .tensors = {
        STORED("weight", USE_CODES, PER_WEIGHT, BERTH_FLOAT8_E4M3, UNPACKED),
        SCALES("weight_scale"),
        STORED("weight_zero_point", USE_ZEROS, PER_GROUP, BERTH_FLOAT8_E4M3, UNPACKED),
        IGNORED("input_scale"), IGNORED("input_zero_point")}},
    [FORMAT_COMPRESSED_INT8] = {"compressed-tensors W8A8", CODES_INT8, .tensors = {
        STORED("weight", USE_CODES, PER_WEIGHT, BERTH_INT8, UNPACKED),
        SCALES("weight_scale"),
        STORED("weight_zero_point", USE_ZEROS, PER_GROUP, BERTH_INT8, UNPACKED),
        IGNORED("input_scale"), IGNORED("input_zero_point")}},
    [FORMAT_COMPRESSED_INT4] = {"compressed-tensors W4A16", CODES_UINT4, .tensors = {
        STORED("weight_packed", USE_CODES, PER_WEIGHT, BERTH_INT32, PACKED_ACROSS),
        SCALES("weight_scale"),
        STORED("weight_zero_point", USE_ZEROS, PER_GROUP, BERTH_INT32, PACKED_DOWN),
        STORED("weight_g_idx", USE_GROUP_INDEX, PER_INPUT, BERTH_INT32, UNPACKED),
        IGNORED("weight_shape"), IGNORED("input_scale"), IGNORED("input_zero_point")}},
    [FORMAT_ASCEND_DYNAMIC] = {"Ascend W8A8_DYNAMIC", CODES_INT8, .tensors = {
        STORED("weight", USE_CODES, PER_WEIGHT, BERTH_INT8, UNPACKED),
        SCALES("weight_scale"),
        {.suffix = "weight_offset", USE_ALL_ZERO, PER_OUTPUT}}},
    /* quant_bias is the float bias, which is stored too, and a correction for input_offset. */
    [FORMAT_ASCEND_STATIC] = {"Ascend W8A8", CODES_INT8, .tensors = {
        STORED("weight", USE_CODES, PER_WEIGHT, BERTH_INT8, UNPACKED),
        {.suffix = "deq_scale", USE_DEQ_SCALES, PER_OUTPUT},
        {.suffix = "input_scale", USE_INPUT_SCALE, PER_MATRIX},
        {.suffix = "weight_offset", USE_ALL_ZERO, PER_OUTPUT},
        IGNORED("weight_scale"), IGNORED("input_offset"), IGNORED("quant_bias")}},
    [FORMAT_GPTQ] = {"GPTQ", CODES_UINT4, .transposed = true, .tensors = {
        STORED("qweight", USE_CODES, PER_WEIGHT, BERTH_INT32, PACKED_DOWN),
        SCALES("scales"),
        STORED("qzeros", USE_ZEROS, PER_GROUP, BERTH_INT32, PACKED_ACROSS),
        STORED("g_idx", USE_GROUP_INDEX, PER_INPUT, BERTH_INT32, UNPACKED),
        IDLE_BIAS}},
    [FORMAT_AWQ] = {"AWQ", CODES_UINT4, .transposed = true, .interleaved = true, .tensors = {
        STORED("qweight", USE_CODES, PER_WEIGHT, BERTH_INT32, PACKED_ACROSS),
        SCALES("scales"),
        STORED("qzeros", USE_ZEROS, PER_GROUP, BERTH_INT32, PACKED_ACROSS),
        IDLE_BIAS}},
    [FORMAT_MXFP4] = {"MXFP4", CODES_MXFP4, .tensors = {
        STORED("weight_blocks", USE_CODES, PER_WEIGHT, BERTH_UINT8, PACKED_BLOCKS),
        SCALES("weight_scales")}},
    [FORMAT_COMPRESSED_MXFP4] = {"compressed-tensors MXFP4", CODES_MXFP4, .tensors = {
        STORED("weight_packed", USE_CODES, PER_WEIGHT, BERTH_UINT8, PACKED_BYTES),
        SCALES("weight_scale"),
        IGNORED("input_scale"), IGNORED("input_global_scale")}},
    [FORMAT_COMPRESSED_NVFP4] = {"compressed-tensors NVFP4", CODES_NVFP4, .tensors = {
        STORED("weight_packed", USE_CODES, PER_WEIGHT, BERTH_UINT8, PACKED_BYTES),
        SCALES("weight_scale"),
        {.suffix = "weight_global_scale", USE_DIVISOR, PER_MATRIX},
        IGNORED("input_scale"), IGNORED("input_global_scale")}},
    [FORMAT_MODELOPT_NVFP4] = {"ModelOpt NVFP4", CODES_NVFP4, .tensors = {
        STORED("weight", USE_CODES, PER_WEIGHT, BERTH_UINT8, PACKED_BYTES),
        SCALES("weight_scale"),
        {.suffix = "weight_scale_2", USE_MULTIPLIER, PER_MATRIX},
        IGNORED("input_scale")}},
    [FORMAT_MODELOPT_FP8] = {"ModelOpt FP8", CODES_FP8, .tensors = {
        STORED("weight", USE_CODES, PER_WEIGHT, BERTH_FLOAT8_E4M3, UNPACKED),
        SCALES("weight_scale"),
        IGNORED("input_scale")}},
};
/* clang-format on */

const stored_format *format_at(format_id id) {
    return &formats[id];
}

scheme fp4_scheme(format_id id) {
    bool is_nvfp4 = formats[id].codes == CODES_NVFP4;
    return (scheme){&formats[id], is_nvfp4 ? NVFP4_GROUP : GROUP_MULTIPLE, .group_rows = 1,
                    .usual_scales = is_nvfp4 ? BERTH_FLOAT8_E4M3 : BERTH_FLOAT8_E8M0};
}

bool schemes_agree(const scheme *a, const scheme *b) {
    return a->format == b->format && a->group == b->group && a->group_rows == b->group_rows &&
           a->has_zeros == b->has_zeros && a->zeros == b->zeros;
}

static bool goes_by(const quant_tensor *self, const char *suffix) {
    for (size_t i = 0; i < COUNT_OF(self->other_suffixes) && self->other_suffixes[i]; i++)
        if (strcmp(self->other_suffixes[i], suffix) == 0)
            return true;
    return strcmp(self->suffix, suffix) == 0;
}

const quant_tensor *scheme_tensor(const scheme *self, const char *suffix) {
    const quant_tensor *tensors = self->format->tensors;
    for (size_t i = 0; i < MAX_QUANT_TENSORS && tensors[i].suffix; i++)
        if (goes_by(&tensors[i], suffix))
            return &tensors[i];
    return NULL;
}

uint8_t quant_tensor_bit(const scheme *self, const quant_tensor *which) {
    return (uint8_t)(1 << (which - self->format->tensors));
}

uint8_t scheme_needs(const scheme *self) {
    uint8_t needs = 0;
    for (size_t i = 0; i < MAX_QUANT_TENSORS; i++) {
        quant_use use = self->format->tensors[i].use;
        if (use == USE_ZEROS ? self->has_zeros : use >= USE_CODES && use <= USE_INPUT_SCALE)
            needs |= (uint8_t)(1 << i);
    }
    return needs;
}

bool scheme_has_input_scale(const scheme *self) {
    for (size_t i = 0; i < MAX_QUANT_TENSORS; i++)
        if (self->format->tensors[i].use == USE_INPUT_SCALE)
            return true;
    return false;
}

/* Scales of 8-bit codes are few, so they get float32, and an update may bring them in any dtype. */
weight_format scheme_slot_format(const scheme *self, size_t columns, berth_dtype scales) {
    if (CODES_ARE_FP4(self->format->codes))
        return (weight_format){self->format->codes, self->usual_scales, .group = self->group};
    return (weight_format){.codes = self->format->codes,
                           .dtype = self->format->codes != CODES_UINT4 ? BERTH_FLOAT32
                                    : scales != BERTH_DTYPE_AUTO       ? scales
                                                                       : self->usual_scales,
                           .group = self->group < columns ? self->group : 0,
                           .has_zeros = self->has_zeros,
                           .keeps_grid = true};
}

static size_t count_groups(size_t length, size_t group) {
    return group ? divide_up(length, group) : 1;
}

quant_grid scheme_grid(const scheme *self, const quant_tensor *which, size_t outputs,
                       size_t inputs) {
    if (which->span == PER_GROUP) {
        outputs = count_groups(outputs, self->group_rows);
        inputs = count_groups(inputs, self->group);
    }
    quant_grid grid = {.rows = 1, .columns = 1};
    if (which->span == PER_WEIGHT || which->span == PER_GROUP) {
        grid.rows = self->format->transposed ? inputs : outputs;
        grid.columns = self->format->transposed ? outputs : inputs;
    } else if (which->span != PER_MATRIX) {
        grid.columns = which->span == PER_OUTPUT ? outputs : inputs;
    }
    grid.stored_rows = divide_up(grid.rows, which->packing == PACKED_DOWN ? WORD_VALUES : 1);
    grid.stored_columns =
        which->packing == PACKED_BLOCKS ? round_up(grid.columns, self->group) / 2
        : which->packing == PACKED_BYTES
            ? divide_up(grid.columns, 2)
            : divide_up(grid.columns, which->packing == PACKED_ACROSS ? WORD_VALUES : 1);
    return grid;
}
