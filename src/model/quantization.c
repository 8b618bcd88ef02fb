#include "model/quantization.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/file.h"
#include "base/model_files.h"
#include "base/sizes.h"

typedef struct reading {
    json_reader reader;
    module_list modules;
    quantization *result;
    berth_dtype dtype;
} reading;

#define refuse(self, ...) reader_fail(&(self)->reader, BERTH_UNSUPPORTED, __VA_ARGS__)

static const char *text_of(reading *self, json_object *object, const char *key, const char *usual) {
    return reader_string(&self->reader, object, key, usual);
}

static bool says(reading *self, json_object *object, const char *key, const char *value) {
    return strcasecmp(text_of(self, object, key, ""), value) == 0;
}

/* The value may be absent. */
static void allow_only(reading *self, json_object *object, const char *key, const char *value) {
    if (json_member(object, key) && !says(self, object, key, value))
        refuse(self, "%s \"%.100s\" is not supported; %s is", key, text_of(self, object, key, ""),
               value);
}

/* Savers write null, false, "" or {} for what they don't use. */
static bool is_set(json_object *object, const char *key) {
    json_object *value = json_member(object, key);
    return json_object_is_type(value, json_type_object)  ? json_object_object_length(value) > 0
           : json_object_is_type(value, json_type_array) ? json_length(value) > 0
                                                         : json_object_get_boolean(value);
}

static void refuse_if_set(reading *self, json_object *object, const char *key) {
    if (is_set(object, key))
        refuse(self, "%s is not supported", key);
}

static void require_bits(reading *self, json_object *object, const char *key, int64_t bits,
                         const char *format) {
    reader_require(&self->reader, object, key);
    int64_t given = reader_integer(&self->reader, object, key, bits, 0, INT32_MAX);
    if (given != bits)
        refuse(self, "%s is %d, but %s is supported only at %d bits", key, (int)given, format,
               (int)bits);
}

static uint32_t check_group(reading *self, const char *key, int64_t group) {
    if (group != -1 && (group <= 0 || group % GROUP_MULTIPLE != 0))
        refuse(self, "%s has groups of %d inputs, but only multiples of %d are supported", key,
               (int)group, GROUP_MULTIPLE);
    return group > 0 ? (uint32_t)group : 0;
}

static uint32_t read_group(reading *self, json_object *object, const char *key) {
    reader_require(&self->reader, object, key);
    return check_group(self, key, reader_integer(&self->reader, object, key, -1, -1, INT32_MAX));
}

static void read_block(reading *self, json_object *object, const char *key, scheme *into) {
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

/* Returns its mark. */
static uint8_t add_scheme(reading *self, scheme added) {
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

static const char *name_at(reading *self, json_object *names, const char *key, size_t index) {
    json_object *name = json_object_array_get_idx(names, index);
    if (json_object_is_type(name, json_type_string))
        return json_object_get_string(name);
    reader_fail(&self->reader, BERTH_INVALID, "%s must list the names of modules", key);
    return "";
}

static void mark_pieces(reading *self, json_object *names, const char *key, uint8_t mark) {
    for (size_t i = 0; i < json_length(names); i++)
        modules_mark(&self->modules, PATTERN_PIECE, name_at(self, names, key, i), mark);
}

static void mark_exceptions(reading *self, json_object *settings, const char *key) {
    mark_pieces(self, reader_array(&self->reader, settings, key), key, 0);
}

/* The first of two spellings, unless only the second is there. */
static const char *either(json_object *object, const char *first, const char *second) {
    return !json_member(object, first) && json_member(object, second) ? second : first;
}

static void read_fp8(reading *self, json_object *settings) {
    scheme chosen = {.format = format_at(FORMAT_FP8_BLOCK)};
    allow_only(self, settings, "fmt", "e4m3");
    refuse_if_set(self, settings, "kv_cache_scheme");
    read_block(self, settings, "weight_block_size", &chosen);
    modules_mark(&self->modules, PATTERN_LAYERS, "", add_scheme(self, chosen));
    mark_exceptions(self, settings, either(settings, "modules_to_not_convert", "ignored_layers"));
}

static void read_awq(reading *self, json_object *settings) {
    require_bits(self, settings, either(settings, "bits", "w_bit"), 4, "awq");
    allow_only(self, settings, "version", "gemm");
    allow_only(self, settings, "format", "gemm");
    allow_only(self, settings, "checkpoint_format", "gemm");
    if (says(self, settings, "backend", "llm-awq"))
        refuse(self, "backend \"llm-awq\" is not supported");
    if (!reader_boolean(&self->reader, settings, "zero_point", true))
        refuse(self, "zero_point false is not supported");
    scheme chosen = {format_at(FORMAT_AWQ),
                     read_group(self, settings, either(settings, "group_size", "q_group_size")), 1,
                     .has_zeros = true, .usual_scales = self->dtype};
    modules_mark(&self->modules, PATTERN_LAYERS, "Linear", add_scheme(self, chosen));
    mark_exceptions(self, settings, "modules_to_not_convert");
}

static void mark_gptq_modules(reading *self, json_object *settings, uint8_t mark) {
    static const char key[] = "modules_in_block_to_quantize";
    json_object *stages = reader_array(&self->reader, settings, key);
    if (json_length(stages) == 0)
        modules_mark(&self->modules, PATTERN_LAYERS, "Linear", mark);
    for (size_t i = 0; i < json_length(stages); i++) {
        json_object *names = json_object_array_get_idx(stages, i);
        if (!json_object_is_type(names, json_type_array))
            reader_fail(&self->reader, BERTH_INVALID, "%s must be a list of lists", key);
        mark_pieces(self, names, key, mark);
    }
    if (is_set(settings, "lm_head"))
        modules_mark(&self->modules, PATTERN_EXACT, "lm_head", mark);
    json_object *rules = reader_object(&self->reader, settings, "dynamic");
    if (!rules)
        return;
    json_object_iter rule;
    json_object_object_foreachC(rules, rule) {
        if (strncmp(rule.key, "-:", 2) == 0)
            modules_mark(&self->modules, PATTERN_REGEX, rule.key + 2, 0);
        else if (is_set(rules, rule.key))
            refuse(self, "dynamic changes the scheme of \"%.200s\", which is not supported",
                   rule.key);
    }
}

/* meta.quantizer is "name:version", or a list of those. */
static bool is_by_gptqmodel(json_object *settings) {
    json_object *writers = json_member(json_member(settings, "meta"), "quantizer");
    return writers && strcasestr(json_object_to_json_string(writers), "\"gptqmodel:");
}

static void read_gptq(reading *self, json_object *settings) {
    require_bits(self, settings, "bits", 4, "gptq");
    const char *layout_key = either(settings, "checkpoint_format", "format");
    bool second_layout = says(self, settings, layout_key, "gptq_v2");
    if (!second_layout)
        allow_only(self, settings, layout_key, "gptq");
    refuse_if_set(self, settings, "is_marlin_format");
    refuse_if_set(self, settings, "rotation");
    scheme chosen = {format_at(FORMAT_GPTQ), read_group(self, settings, "group_size"), 1,
                     .has_zeros = !reader_boolean(&self->reader, settings, "sym", true),
                     .usual_scales = BERTH_FLOAT16};
    bool groups_in_order = chosen.group == 0 || is_set(settings, "static_groups") ||
                           is_set(json_member(settings, "meta"), "static_groups");
    if (!groups_in_order)
        refuse_if_set(self, settings, "desc_act");
    if (!second_layout)
        chosen.zeros =
            chosen.has_zeros && is_by_gptqmodel(settings) ? ZEROS_BORROWED : ZEROS_LESS_ONE;
    mark_gptq_modules(self, settings, add_scheme(self, chosen));
}

static const stored_format *read_compressed_format(reading *self, const char *name,
                                                   json_object *weights) {
    static const struct {
        const char *name, *type;
        int bits;
        format_id id;
    } known[] = {{"float-quantized", "float", 8, FORMAT_COMPRESSED_FP8},
                 {"naive-quantized", "float", 8, FORMAT_COMPRESSED_FP8},
                 {"naive-quantized", "int", 8, FORMAT_COMPRESSED_INT8},
                 {"int-quantized", "int", 8, FORMAT_COMPRESSED_INT8},
                 {"pack-quantized", "int", 4, FORMAT_COMPRESSED_INT4}};
    const char *type = text_of(self, weights, "type", "int");
    int bits = (int)reader_integer(&self->reader, weights, "num_bits", 8, 0, INT32_MAX);
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(name, known[i].name) == 0 && strcmp(type, known[i].type) == 0 &&
            bits == known[i].bits)
            return format_at(known[i].id);
    refuse(self, "format \"%.100s\" with weights of type %.20s and num_bits %d is not supported",
           name, type, bits);
    return format_at(FORMAT_COMPRESSED_INT8);
}

static scheme read_config_group(reading *self, json_object *group, const char *format) {
    json_object *weights = reader_object(&self->reader, group, "weights");
    if (!weights)
        refuse(self, "config_groups has one without weights, which is not supported");
    scheme chosen = {read_compressed_format(self, text_of(self, group, "format", format), weights),
                     .group_rows = 1,
                     .has_zeros = !reader_boolean(&self->reader, weights, "symmetric", true),
                     .usual_scales = self->dtype};
    if (chosen.has_zeros && chosen.format->codes == CODES_FP8)
        refuse(self, "symmetric false is not supported for FP8");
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
    const char *order = is_set(weights, "actorder")
                            ? json_object_get_string(json_member(weights, "actorder"))
                            : "static";
    if (strcmp(order, "static") != 0 && strcmp(order, "weight") != 0)
        refuse(self, "actorder \"%.100s\" is not supported; weight is", order);
    refuse_if_set(self, weights, "dynamic");
    refuse_if_set(self, group, "output_activations");
    json_object *inputs = reader_object(&self->reader, group, "input_activations");
    if (reader_integer(&self->reader, inputs, "num_bits", 8, 0, INT32_MAX) < 8)
        refuse(self, "input_activations of under 8 bits are not supported");
    return chosen;
}

typedef struct target {
    const char *text;
    pattern_kind kind;
    uint8_t mark;
    size_t position;
} target;

static target target_at(reading *self, json_object *names, const char *key, size_t index) {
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

static void mark_targets(reading *self, json_object *groups, const char *format) {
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

static void read_compressed_tensors(reading *self, json_object *settings) {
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

/* It gives the kind of every tensor. */
static void read_ascend(reading *self, json_object *settings) {
    refuse_if_set(self, settings, "kv_cache_type");
    refuse_if_set(self, settings, "kv_quant_type");
    refuse_if_set(self, settings, "fa_quant_type");
    json_object_iter entry;
    json_object_object_foreachC(settings, entry) {
        if (strstr(entry.key, "norm.bias") || strstr(entry.key, "norm.module."))
            refuse(self, "%.200s is of an anti-outlier norm, which is not supported", entry.key);
        tensor_key key;
        if (!name_parse(entry.key, &key) || key.layer >= BERTH_MAX_LAYERS ||
            says(self, settings, entry.key, "FLOAT"))
            continue;
        bool is_static = says(self, settings, entry.key, "W8A8");
        if (!is_static && !says(self, settings, entry.key, "W8A8_DYNAMIC"))
            refuse(self, "%s is %.100s, but only W8A8 and W8A8_DYNAMIC are supported", entry.key,
                   text_of(self, settings, entry.key, "null"));
        scheme chosen = {format_at(is_static ? FORMAT_ASCEND_STATIC : FORMAT_ASCEND_DYNAMIC),
                         .group_rows = 1};
        layer_marks *marks = &self->result->chosen[key.layer];
        (*marks)[key.part] = add_scheme(self, chosen);
        if (key.fused && key.part == ROLE_EXPERT_GATE)
            (*marks)[ROLE_EXPERT_UP] = (*marks)[key.part];
    }
}

static void read_modelopt(reading *self, json_object *settings) {
    json_object *inner = json_member(settings, "quantization");
    refuse(self, "modelopt checkpoints are not supported; this one's quant_algo is \"%.100s\"",
           text_of(self, inner ? inner : settings, "quant_algo", ""));
}

static void read_by_method(reading *self, json_object *settings, const char *method) {
    static const struct {
        const char *name;
        void (*read)(reading *self, json_object *settings);
    } methods[] = {{"fp8", read_fp8},       {"compressed-tensors", read_compressed_tensors},
                   {"gptq", read_gptq},     {"awq", read_awq},
                   {"ascend", read_ascend}, {"modelopt", read_modelopt}};
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        if (strcasecmp(method, methods[i].name) == 0) {
            methods[i].read(self, settings);
            return;
        }
    refuse(self,
           "quantization_config has quant_method \"%.100s\", but only fp8, compressed-tensors, "
           "gptq, awq and ascend are supported",
           method);
}

berth_status quantization_read(quantization *self, const char *folder, json_object *config,
                               spelling style, size_t layers, berth_dtype dtype,
                               berth_error *error) {
    char path[PATH_MAX];
    reading state = {.reader = {.source = path, .error = error}, .result = self, .dtype = dtype};
    TRY(path_join(path, folder, "config.json", error));
    json_object *settings = reader_object(
        &state.reader, config, either(config, "quantization_config", "compression_config"));
    TRY(state.reader.status);
    const char *method = NULL;
    json_object *side = NULL;
    for (size_t i = 0; i < COUNT_OF(quantization_files) && !side; i++) {
        const quantization_file *file = &quantization_files[i];
        if (settings && file->yields)
            continue;
        char side_path[PATH_MAX];
        TRY(path_join(side_path, folder, file->name, error));
        berth_status status = json_load_file(side_path, 128 * MIB, &side, error);
        if (status == BERTH_NOT_FOUND)
            continue;
        TRY(status);
        memcpy(path, side_path, sizeof path);
        settings = side;
        if (!file->yields || !json_member(side, "quant_method"))
            method = file->method;
    }
    if (settings) {
        modules_list(&state.modules, &state.reader, style, layers, self->chosen);
        read_by_method(&state, settings,
                       method ? method : text_of(&state, settings, "quant_method", ""));
        modules_free(&state.modules);
    }
    json_object_put(side);
    return state.reader.status;
}

const scheme *quantization_expected(const quantization *self, tensor_key key) {
    uint8_t mark = self->chosen[key.layer][key.part];
    return mark ? &self->schemes[mark - 1] : NULL;
}

const scheme *quantization_possible(const quantization *self, tensor_key key) {
    uint8_t mark = self->chosen[key.layer][key.part];
    return self->count > 0 ? &self->schemes[mark ? mark - 1 : 0] : NULL;
}
