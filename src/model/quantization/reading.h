/* What the readers of quantization configs share. Each quant_method is a file of this folder and a
 * row in quantization.c. The first failure stays in `reader`, and later calls are harmless. */
#ifndef BERTH_MODEL_QUANTIZATION_READING_H
#define BERTH_MODEL_QUANTIZATION_READING_H

#include "model/quantization/quantization.h"

typedef struct quant_reader {
    json_reader reader;
    module_list modules;
    quantization *result;
    berth_dtype dtype; /* the config's */
} quant_reader;

/* Adds the schemes of `settings`, and marks each module with its own. */
typedef void method_reader(quant_reader *self, json_object *settings);
method_reader read_fp8, read_awq, read_gptq, read_compressed_tensors, read_ascend, read_modelopt,
    read_mxfp4;

#define refuse(self, ...) reader_fail(&(self)->reader, BERTH_UNSUPPORTED, __VA_ARGS__)

/* The first of two spellings, unless only the second is there. */
const char *either_key(json_object *object, const char *first, const char *second);

/* Savers write null, false, "" or {} for what they don't use. */
bool is_set(json_object *object, const char *key);
void refuse_if_set(quant_reader *self, json_object *object, const char *key);

const char *text_of(quant_reader *self, json_object *object, const char *key, const char *usual);
const char *name_at(quant_reader *self, json_object *names, const char *key, size_t index);

/* These two ignore case. The second also allows no value. */
bool says(quant_reader *self, json_object *object, const char *key, const char *value);
void allow_only(quant_reader *self, json_object *object, const char *key, const char *value);

void require_bits(quant_reader *self, json_object *object, const char *key, int64_t bits,
                  const char *format);
uint32_t read_group(quant_reader *self, json_object *object, const char *key);
void read_block(quant_reader *self, json_object *object, const char *key, scheme *into);

/* Refuses a group_size that is not the format's. */
scheme read_fp4(quant_reader *self, json_object *object, format_id id);

/* Returns its mark. */
uint8_t add_scheme(quant_reader *self, scheme added);

/* For lists of pieces of names. The exceptions stay floats. */
void mark_pieces(quant_reader *self, json_object *names, const char *key, uint8_t mark);
void mark_exceptions(quant_reader *self, json_object *settings, const char *key);

#endif
