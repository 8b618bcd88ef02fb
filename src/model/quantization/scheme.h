/* Quantization schemes. A checkpoint stores a quantized matrix as a few tensors, such as GPTQ's
 * qweight, scales and qzeros. Each of those is a quant tensor here. */
#ifndef BERTH_MODEL_QUANTIZATION_SCHEME_H
#define BERTH_MODEL_QUANTIZATION_SCHEME_H

#include "backend/op.h"

typedef enum quant_use {
    USE_NONE, /* it describes activations, or repeats config.json */
    USE_CODES,
    USE_SCALES,
    USE_ZEROS,      /* of a symmetric scheme, they are only checked */
    USE_MULTIPLIER, /* of all of NVFP4's scales, */
    USE_DIVISOR,    /* or the same as its reciprocal */
    USE_DEQ_SCALES, /* Ascend W8A8 gives a row's scale as deq_scale / input_scale */
    USE_INPUT_SCALE,
    USE_GROUP_INDEX, /* only checked: each input must be in the group that its position implies */
    USE_ALL_ZERO     /* only checked: floats that must all be 0 */
} quant_use;

/* What a quant tensor has a value for. */
typedef enum quant_span { PER_MATRIX, PER_WEIGHT, PER_GROUP, PER_OUTPUT, PER_INPUT } quant_span;

typedef enum quant_packing {
    UNPACKED,
    PACKED_ACROSS, /* eight values of a row, as the tensor is stored, share a 32-bit word */
    PACKED_DOWN,   /* or eight of a column */
    PACKED_BYTES,  /* two of a row share a byte */
    PACKED_BLOCKS  /* the same, and the shape has a last dimension for each group's bytes */
} quant_packing;

enum { WORD_VALUES = 8, MAX_QUANT_TENSORS = 7 };

typedef struct quant_tensor {
    const char *suffix; /* in the place of "weight" */
    quant_use use;
    quant_span span;
    berth_dtype dtype; /* BERTH_DTYPE_AUTO for any float */
    quant_packing packing;
    const char *other_suffixes[2];
} quant_tensor;

typedef struct stored_format {
    const char *name;
    weight_codes codes;
    bool transposed;  /* its tensors' rows run along the inputs */
    bool interleaved; /* a word has its even values first */
    quant_tensor tensors[MAX_QUANT_TENSORS];
} stored_format;

typedef enum format_id {
    FORMAT_FP8_BLOCK,
    FORMAT_COMPRESSED_FP8,
    FORMAT_COMPRESSED_INT8,
    FORMAT_COMPRESSED_INT4,
    FORMAT_ASCEND_DYNAMIC,
    FORMAT_ASCEND_STATIC,
    FORMAT_GPTQ,
    FORMAT_AWQ,
    FORMAT_MXFP4,
    FORMAT_COMPRESSED_MXFP4,
    FORMAT_COMPRESSED_NVFP4,
    FORMAT_MODELOPT_NVFP4,
    FORMAT_MODELOPT_FP8
} format_id;

const stored_format *format_at(format_id id);

/* GPTQ v1 stores each zero point less one. Its writers disagree on a zero point of 0. */
typedef enum stored_zeros {
    ZEROS_PLAIN,
    ZEROS_BORROWED, /* GPTQModel subtracts from the word, so a 0 borrows from the next nibble */
    ZEROS_LESS_ONE  /* AutoGPTQ overwrites the nibbles above a 0, and others leave them alone */
} stored_zeros;

/* A format, and what config.json chooses within it. */
typedef struct scheme {
    const stored_format *format;
    uint32_t group, group_rows; /* the inputs and the outputs that share a scale; 0 for all */
    bool has_zeros;
    stored_zeros zeros;
    berth_dtype usual_scales; /* for when there are no files to tell */
} scheme;

/* An FP4 format leaves nothing to choose. */
scheme fp4_scheme(format_id id);

bool schemes_agree(const scheme *a, const scheme *b);

/* NULL if the format has no such quant tensor. */
const quant_tensor *scheme_tensor(const scheme *self, const char *suffix);

/* A scheme's quant tensors as a bit mask: one of them, and all that a matrix needs. */
uint8_t quant_tensor_bit(const scheme *self, const quant_tensor *which);
uint8_t scheme_needs(const scheme *self);

bool scheme_has_input_scale(const scheme *self);

/* The slot format that holds a matrix of the scheme exactly. */
weight_format scheme_slot_format(const scheme *self, size_t columns, berth_dtype scales);

/* A quant tensor of a matrix of `outputs` by `inputs`, as it is stored. A vector is one row. */
typedef struct quant_grid {
    size_t rows, columns;               /* in values */
    size_t stored_rows, stored_columns; /* in elements of the tensor */
} quant_grid;

quant_grid scheme_grid(const scheme *self, const quant_tensor *which, size_t outputs,
                       size_t inputs);

#endif
