/* quant_method "compressed-tensors": groups of modules, each with its own scheme. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "model/quantization/reading.h"

static format_id read_compressed_format(quant_reader *self, const char *name,
                                        json_object *weights) {
    static const struct {
        const char *name, *type;
        int bits;
        format_id id;
    } known[] = {{"float-quantized", "float", 8, FORMAT_COMPRESSED_FP8},
                 {"naive-quantized", "float", 8, FORMAT_COMPRESSED_FP8},
                 {"naive-quantized", "int", 8, FORMAT_COMPRESSED_INT8},
                 {"int-quantized", "int", 8, FORMAT_COMPRESSED_INT8},
                 {"pack-quantized", "int", 4, FORMAT_COMPRESSED_INT4},
                 {"mxfp4-pack-quantized", "float", 4, FORMAT_COMPRESSED_MXFP4},
                 {"nvfp4-pack-quantized", "float", 4, FORMAT_COMPRESSED_NVFP4}};
    const char *type = text_of(self, weights, "type", "int");
    int bits = (int)reader_integer(&self->reader, weights, "num_bits", 8, 0, INT32_MAX);
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(name, known[i].name) == 0 && strcmp(type, known[i].type) == 0 &&
            bits == known[i].bits)
            return known[i].id;
    refuse(self, "format \"%.100s\" with weights of type %.20s and num_bits %d is not supported",
           name, type, bits);
    return FORMAT_COMPRESSED_INT8;
}

static scheme read_strategy(quant_reader *self, json_object *weights, format_id id) {
    scheme chosen = {format_at(id), .group_rows = 1,
                     .has_zeros = !reader_boolean(&self->reader, weights, "symmetric", true),
                     .usual_scales = self->dtype};
    weight_codes codes = chosen.format->codes;
    if (chosen.has_zeros && codes != CODES_INT8 && codes != CODES_UINT4)
        refuse(self, "symmetric false is not supported for %s", chosen.format->name);
    if (CODES_ARE_FP4(codes)) {
        allow_only(self, weights, "strategy", codes == CODES_NVFP4 ? "tensor_group" : "group");
        return read_fp4(self, weights, id);
    }
    const char *strategy =
        text_of(self, weights, "strategy", is_set(weights, "group_size") ? "group" : "tensor");
    if (strcmp(strategy, "block") == 0)
        read_block(self, weights, "block_structure", &chosen);
    else if (strcmp(strategy, "group") == 0)
        chosen.group = read_group(self, weights, "group_size");
    else if (strcmp(strategy, "tensor") == 0)
        chosen.group_rows = 0;
    else if (strcmp(strategy, "channel") != 0)
        refuse(self, "strategy \"%.100s\" is not supported", strategy);
    return chosen;
}

static scheme read_config_group(quant_reader *self, json_object *group, const char *format) {
    json_object *weights = reader_object(&self->reader, group, "weights");
    if (!weights)
        refuse(self, "config_groups has one without weights, which is not supported");
    scheme chosen = read_strategy(
        self, weights,
        read_compressed_format(self, text_of(self, group, "format", format), weights));
    const char *order = is_set(weights, "actorder")
                            ? json_object_get_string(json_member(weights, "actorder"))
                            : "static";
    if (strcmp(order, "static") != 0 && strcmp(order, "weight") != 0)
        refuse(self, "actorder \"%.100s\" is not supported; weight is", order);
    refuse_if_set(self, weights, "dynamic");
    refuse_if_set(self, group, "output_activations");
    json_object *inputs = reader_object(&self->reader, group, "input_activations");
    if (reader_integer(&self->reader, inputs, "num_bits", 8, 0, INT32_MAX) < 8 &&
        !CODES_ARE_FP4(chosen.format->codes))
        refuse(self, "input_activations of under 8 bits are supported only with FP4 weights");
    return chosen;
}

typedef struct target {
    const char *text;
    pattern_kind kind;
    uint8_t mark;
    size_t position;
} target;

static target target_at(quant_reader *self, json_object *names, const char *key, size_t index) {
    const char *name = name_at(self, names, key, index);
    if (strncmp(name, "re:", 3) == 0)
        return (target){name + 3, .kind = PATTERN_REGEX};
    return (target){name, .kind = name[0] >= 'A' && name[0] <= 'Z' ? PATTERN_CLASS : PATTERN_EXACT};
}

/* Weakest first, as the library has it. A name overrules a pattern, and a pattern a class; then
 * the text that sorts first wins; and if that is in two groups, the later. */
static int compare_targets(const void *first, const void *second) {
    const target *a = first, *b = second;
    int order = a->kind != b->kind ? (int)a->kind - (int)b->kind : strcmp(b->text, a->text);
    return order ? order : (a->position > b->position) - (a->position < b->position);
}

static void mark_targets(quant_reader *self, json_object *groups, const char *format) {
    size_t most = 0, count = 0;
    json_object_iter group;
    json_object_object_foreachC(groups, group) {
        most += json_length(json_member(group.val, "targets"));
    }
    target *targets = calloc(most + 1, sizeof *targets);
    if (!targets) {
        reader_fail(&self->reader, BERTH_NO_MEMORY, "out of memory for a list of targets");
        return;
    }
    json_object_object_foreachC(groups, group) {
        uint8_t mark = add_scheme(self, read_config_group(self, group.val, format));
        json_object *names = reader_array(&self->reader, group.val, "targets");
        for (size_t i = 0; i < json_length(names); i++, count++) {
            targets[count] = target_at(self, names, "targets", i);
            targets[count].mark = mark;
            targets[count].position = count;
        }
    }
    qsort(targets, count, sizeof *targets, compare_targets);
    for (size_t i = 0; i < count; i++)
        modules_mark(&self->modules, targets[i].kind, targets[i].text, targets[i].mark);
    free(targets);
}

void read_compressed_tensors(quant_reader *self, json_object *settings) {
    refuse_if_set(self, settings, "kv_cache_scheme");
    refuse_if_set(self, settings, "transform_config");
    refuse_if_set(self, settings, "moe_sparsity_config");
    if (!says(self, json_member(settings, "sparsity_config"), "format", "dense"))
        refuse_if_set(self, settings, "sparsity_config");
    reader_require(&self->reader, settings, "config_groups");
    json_object *groups = reader_object(&self->reader, settings, "config_groups");
    if (groups)
        mark_targets(self, groups, text_of(self, settings, "format", "fakequant"));
    json_object *ignored = reader_array(&self->reader, settings, "ignore");
    for (size_t i = 0; i < json_length(ignored); i++) {
        target one = target_at(self, ignored, "ignore", i);
        modules_mark(&self->modules, one.kind, one.text, 0);
    }
}
