/* What a folder says of how its matrices are quantized. */
#ifndef BERTH_MODEL_QUANTIZATION_QUANTIZATION_H
#define BERTH_MODEL_QUANTIZATION_QUANTIZATION_H

#include "model/quantization/modules.h"
#include "model/quantization/scheme.h"

enum { MAX_SCHEMES = 16 };

typedef struct quantization {
    scheme schemes[MAX_SCHEMES];
    size_t count;
    bool has_kv_scales;                   /* see tensor_table */
    layer_marks chosen[BERTH_MAX_LAYERS]; /* one more than a scheme's index, or 0 for floats */
} quantization;

/* Fills a zeroed struct from `config`, the folder's config.json or NULL, and from the files beside
 * it. Refuses, by its key, any variant that would not be read exactly. */
berth_status quantization_read(quantization *self, const char *folder, json_object *config,
                               const tensor_table *tensors, berth_dtype dtype, berth_error *error);

/* The scheme that the config gives a matrix, or NULL. */
const scheme *quantization_expected(const quantization *self, tensor_key key);

/* The scheme that it has if it turns out to be quantized, as lists of exceptions can be wrong. */
const scheme *quantization_possible(const quantization *self, tensor_key key);

#endif
