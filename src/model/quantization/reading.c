#include "model/quantization/reading.h"

#include <strings.h>

#include "base/sizes.h"

const char *text_of(quant_reader *self, json_object *object, const char *key, const char *usual) {
    return reader_string(&self->reader, object, key, usual);
}

bool says(quant_reader *self, json_object *object, const char *key, const char *value) {
    return strcasecmp(text_of(self, object, key, ""), value) == 0;
}

void allow_only(quant_reader *self, json_object *object, const char *key, const char *value) {
    if (json_member(object, key) && !says(self, object, key, value))
        refuse(self, "%s \"%.100s\" is not supported; %s is", key, text_of(self, object, key, ""),
               value);
}

bool is_set(json_object *object, const char *key) {
    json_object *value = json_member(object, key);
    return json_object_is_type(value, json_type_object)  ? json_object_object_length(value) > 0
           : json_object_is_type(value, json_type_array) ? json_length(value) > 0
                                                         : json_object_get_boolean(value);
}

void refuse_if_set(quant_reader *self, json_object *object, const char *key) {
    if (is_set(object, key))
        refuse(self, "%s is not supported", key);
}

void require_bits(quant_reader *self, json_object *object, const char *key, int64_t bits,
                  const char *format) {
    reader_require(&self->reader, object, key);
    int64_t given = reader_integer(&self->reader, object, key, bits, 0, INT32_MAX);
    if (given != bits)
        refuse(self, "%s is %d, but %s is supported only at %d bits", key, (int)given, format,
               (int)bits);
}

static uint32_t check_group(quant_reader *self, const char *key, int64_t group) {
    if (group != -1 && (group <= 0 || group % GROUP_MULTIPLE != 0))
        refuse(self, "%s has groups of %d inputs, but only multiples of %d are supported", key,
               (int)group, GROUP_MULTIPLE);
    return group > 0 ? (uint32_t)group : 0;
}

uint32_t read_group(quant_reader *self, json_object *object, const char *key) {
    reader_require(&self->reader, object, key);
    return check_group(self, key, reader_integer(&self->reader, object, key, -1, -1, INT32_MAX));
}

void read_block(quant_reader *self, json_object *object, const char *key, scheme *into) {
    json_object *sides = reader_array(&self->reader, object, key);
    int64_t side[2] = {0};
    for (size_t i = 0; i < COUNT_OF(side); i++)
        if (json_length(sides) != 2 ||
            !json_whole_number(json_object_array_get_idx(sides, i), &side[i]) || side[i] < 1 ||
            side[i] > INT32_MAX)
            refuse(self, "%s must give a block's rows and columns", key);
    into->group_rows = (uint32_t)side[0];
    into->group = check_group(self, key, side[1]);
}

scheme read_fp4(quant_reader *self, json_object *object, format_id id) {
    scheme fixed = fp4_scheme(id);
    int64_t group = reader_integer(&self->reader, object, "group_size", fixed.group, -1, INT32_MAX);
    if (group != fixed.group)
        refuse(self, "group_size is %d, but %s has groups of %d", (int)group, fixed.format->name,
               (int)fixed.group);
    return fixed;
}

uint8_t add_scheme(quant_reader *self, scheme added) {
    quantization *result = self->result;
    size_t index = 0;
    while (index < result->count && !schemes_agree(&result->schemes[index], &added))
        index++;
    if (index == MAX_SCHEMES) {
        refuse(self, "over %d schemes of quantization are not supported", MAX_SCHEMES);
        return 0;
    }
    result->schemes[index] = added;
    result->count = size_max(result->count, index + 1);
    return (uint8_t)(index + 1);
}

const char *name_at(quant_reader *self, json_object *names, const char *key, size_t index) {
    json_object *name = json_object_array_get_idx(names, index);
    if (json_object_is_type(name, json_type_string))
        return json_object_get_string(name);
    reader_fail(&self->reader, BERTH_INVALID, "%s must list the names of modules", key);
    return "";
}

void mark_pieces(quant_reader *self, json_object *names, const char *key, uint8_t mark) {
    for (size_t i = 0; i < json_length(names); i++)
        modules_mark(&self->modules, PATTERN_PIECE, name_at(self, names, key, i), mark);
}

void mark_exceptions(quant_reader *self, json_object *settings, const char *key) {
    mark_pieces(self, reader_array(&self->reader, settings, key), key, 0);
}

const char *either_key(json_object *object, const char *first, const char *second) {
    return !json_member(object, first) && json_member(object, second) ? second : first;
}
