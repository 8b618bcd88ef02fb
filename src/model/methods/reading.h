/* What the readers of quantization configs share. Each quant_method is a file of this folder and a
 * row in quantization.c. The first failure stays in `reader`, and later calls are harmless. */
#ifndef BERTH_MODEL_METHODS_READING_H
#define BERTH_MODEL_METHODS_READING_H

#include "model/quantization.h"

typedef struct reading {
    json_reader reader;
    module_list modules;
    quantization *result;
    berth_dtype dtype; /* the config's */
} reading;

/* Adds the schemes of `settings`, and marks each module with its own. */
typedef void method_reader(reading *self, json_object *settings);
method_reader read_fp8, read_awq, read_gptq, read_compressed_tensors, read_ascend;

#define refuse(self, ...) reader_fail(&(self)->reader, BERTH_UNSUPPORTED, __VA_ARGS__)

/* The first of two spellings, unless only the second is there. */
const char *either_key(json_object *object, const char *first, const char *second);

/* Savers write null, false, "" or {} for what they don't use. */
bool is_set(json_object *object, const char *key);
void refuse_if_set(reading *self, json_object *object, const char *key);

const char *text_of(reading *self, json_object *object, const char *key, const char *usual);
const char *name_at(reading *self, json_object *names, const char *key, size_t index);

/* These two ignore case. The second also allows no value. */
bool says(reading *self, json_object *object, const char *key, const char *value);
void allow_only(reading *self, json_object *object, const char *key, const char *value);

void require_bits(reading *self, json_object *object, const char *key, int64_t bits,
                  const char *format);
uint32_t read_group(reading *self, json_object *object, const char *key);
void read_block(reading *self, json_object *object, const char *key, scheme *into);

/* Returns its mark. */
uint8_t add_scheme(reading *self, scheme added);

/* For lists of pieces of names. The exceptions stay floats. */
void mark_pieces(reading *self, json_object *names, const char *key, uint8_t mark);
void mark_exceptions(reading *self, json_object *settings, const char *key);

#endif
