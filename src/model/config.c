#include "model/config.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"
#include "model/config_overrides.h"
#include "model/layer_types.h"

enum { MAX_VOCABULARY = 1 << 24 };

/* The build defines FAMILIES, with a FAMILY(name) for each file of families/. */
#define FAMILY(name) extern const family name##_family;
FAMILIES
#undef FAMILY
#define FAMILY(name) &name##_family,
static const family *const families[] = {FAMILIES NULL};

/* ---- config.json --------------------------------------------------------------------------- */

static const family *read_family(config_reader *reader) {
    reader_require(&reader->json, reader->root, "model_type");
    const char *type = reader_string(&reader->json, reader->root, "model_type", "");
    const family *found = NULL;
    for (const family *const *each = families; *each; each++) {
        const char *text = (*each)->text_model_type; /* which may be a family of its own */
        if (strcmp(type, (*each)->model_type) == 0 || (!found && text && strcmp(type, text) == 0))
            found = *each;
    }
    if (found) {
        const char *computes = found->same_as ? found->same_as : found->model_type;
        config_note_value(reader, "model_type", computes, strlen(computes));
        return found;
    }
    buffer known = {0};
    for (const family *const *each = families; *each; each++)
        buffer_format(&known, "%s%s", known.length ? ", " : "", (*each)->model_type);
    reader_fail(&reader->json, BERTH_UNSUPPORTED,
                "model_type \"%.100s\" is not supported; these are: %s", type,
                known.data ? known.data : "");
    buffer_free(&known);
    return NULL;
}

static void refuse_variants(json_reader *json, json_object *root) {
    if (json_member(root, "transformers_weights"))
        reader_fail(json, BERTH_UNSUPPORTED, "transformers_weights is not supported");
    if (!reader_boolean(json, root, "is_causal", true))
        reader_fail(json, BERTH_UNSUPPORTED, "is_causal false is not supported");
}

static const char *dtype_in(json_reader *json, json_object *object, const char *otherwise) {
    return reader_string(json, object, "dtype",
                         reader_string(json, object, "torch_dtype", otherwise));
}

static berth_dtype read_dtype(json_reader *json, json_object *outer, json_object *text) {
    const char *name = dtype_in(json, text, dtype_in(json, outer, "bfloat16"));
    return strcmp(name, "float32") == 0   ? BERTH_FLOAT32
           : strcmp(name, "float16") == 0 ? BERTH_FLOAT16
                                          : BERTH_BFLOAT16;
}

void config_add_end_token(model_config *config, int64_t token) {
    for (size_t i = 0; i < config->end_token_count; i++)
        if (config->end_tokens[i] == token)
            return;
    if (token >= 0 && (size_t)token < config->vocabulary &&
        config->end_token_count < COUNT_OF(config->end_tokens))
        config->end_tokens[config->end_token_count++] = (int32_t)token;
}

static void read_end_tokens(config_reader *reader) {
    json_object *given = json_member(reader->root, "eos_token_id");
    bool listed = json_object_is_type(given, json_type_array);
    for (size_t i = 0; given && i < (listed ? json_length(given) : 1); i++) {
        int64_t token = -1;
        if (!json_whole_number(listed ? json_object_array_get_idx(given, i) : given, &token))
            reader_fail(&reader->json, BERTH_INVALID,
                        "eos_token_id must be an id or a list of ids");
        config_add_end_token(reader->model, token);
    }
    if (reader->model->end_token_count > MAX_END_TOKENS)
        reader_fail(&reader->json, BERTH_UNSUPPORTED, "eos_token_id has over %d ids",
                    MAX_END_TOKENS);
}

/* Lets the family's next part read its keys, and adds its tensors to the table. */
static void read_part(config_reader *reader) {
    model_config *model = reader->model;
    size_t index = model->part_count++;
    const family_part *use = &model->family->parts[index];
    const layer_part *part = use->part;
    void *config = model->part_configs[index] = calloc(1, part->config_bytes);
    if (!config) {
        reader_fail(&reader->json, BERTH_NO_MEMORY, "out of memory for the model's config");
        return;
    }
    for (size_t layer = 0; layer < model->layers; layer++)
        reader->in_layer[layer] =
            part->stage == IN_LAYERS ? reader->blocks[layer] & part->block : layer == 0;
    memset(reader->lacks_extras, 0, sizeof reader->lacks_extras);
    if (config_part_layers(reader) > 0)
        part->read(reader, use->rules, config);
    for (size_t layer = 0; layer < model->layers; layer++) {
        model->tensors.has_part[layer][index] = reader->in_layer[layer];
        model->tensors.lacks_extras[layer][index] = reader->lacks_extras[layer];
    }
    if (!tensor_table_add(&model->tensors, index, part->tensors, part->tensor_count, config,
                          use->names))
        reader_fail(&reader->json, BERTH_UNSUPPORTED,
                    "the %s family has too many tensors, or one without a name",
                    model->family->model_type);
}

/* The parts see only the language model's config. `outer` is all of the file. */
static void read_text_model(config_reader *reader, json_object *outer) {
    json_reader *json = &reader->json;
    json_object *root = reader->root;
    model_config *model = reader->model;
    const family *kind = model->family;
    const char *epsilon_key = kind->epsilon_key ? kind->epsilon_key : "rms_norm_eps";
    refuse_variants(json, root);
    if (kind->layers != LAYERS_OF_ONE_BLOCK) /* where each block has a key of its own */
        config_require_activation(reader, "hidden_act", "silu");
    model->vocabulary = config_required_size(reader, "vocab_size", MAX_VOCABULARY);
    model->hidden = config_required_size(reader, "hidden_size", MAX_WIDTH);
    layer_types_read(reader, kind->layers);
    model->norm_offset = kind->has_zero_centred_norms ? 1 : 0;
    model->tensors.prefix = kind->prefix;
    model->tensors.respellings = kind->respellings;
    model->tensors.may_transpose_experts = kind->may_transpose_experts;
    model->epsilon = (float)reader_number(json, root, epsilon_key, kind->epsilon, 0, 1e30);
    config_note_value(reader, epsilon_key, &model->epsilon, sizeof model->epsilon);
    model->residual_scale = config_positive(reader, kind->residual_scale_key, 1);

    /* An update's config.json may differ in these. */
    model->dtype = read_dtype(json, outer, root);
    model->tied = reader_boolean(json, outer, "tie_word_embeddings",
                                 reader_boolean(json, root, "tie_word_embeddings", false));
    model->positions = (size_t)reader_integer(json, root, "max_position_embeddings",
                                              (int64_t)kind->positions, 1, INT32_MAX);
    if (kind->draft_layers_key)
        model->tensors.draft_layers =
            (size_t)reader_integer(json, root, kind->draft_layers_key, 1, 0, MAX_LAYERS);
    read_end_tokens(reader);

    while (json->status == BERTH_OK && model->part_count < MAX_PARTS &&
           kind->parts[model->part_count].part)
        read_part(reader);
    model->tensors.layers = model->layers;
    model->tensors.experts = model->experts;
    if (json->status == BERTH_OK)
        json->status = quantization_read(&model->stored, reader->folder,
                                         json_member(root, "quantization_config") ? root : outer,
                                         &model->tensors, model->dtype, json->error);
    model->tensors.has_kv_scales = model->stored.has_kv_scales;
}

static void read_model(config_reader *reader) {
    json_object *outer = reader->root;
    if (reader->model->overrides[0])
        reader->json.status = config_override(outer, reader->model->overrides, reader->json.error);
    const family *kind = reader->model->family = read_family(reader);
    if (!kind)
        return;
    json_object *text =
        kind->text_model_type ? reader_object(&reader->json, outer, "text_config") : NULL;
    reader->root = text ? text : outer;
    read_text_model(reader, outer);
    reader->root = outer;
    read_end_tokens(reader);
}

/* ---- generation_config.json ---------------------------------------------------------------- */

static void read_generation(config_reader *reader) {
    json_reader *json = &reader->json;
    json_object *root = reader->root;
    suggested_sampling *suggested = &reader->model->suggested;
    read_end_tokens(reader);
    suggested->repetition_penalty = reader_number(json, root, "repetition_penalty", 0, 0, 1e6);
    if (!reader_boolean(json, root, "do_sample", false))
        return;
    suggested->temperature = reader_number(json, root, "temperature", 1, 0, 1e6);
    suggested->is_greedy = suggested->temperature == 0;
    suggested->top_p = reader_number(json, root, "top_p", 0, 0, 1);
    suggested->min_p = reader_number(json, root, "min_p", 0, 0, 1);
    int64_t top_k = reader_integer(json, root, "top_k", 0, -1, INT32_MAX);
    suggested->top_k = top_k > 0 ? (size_t)top_k : 0;
}

static berth_status read_file(const char *folder, const char *name, void (*read)(config_reader *),
                              model_config *config, berth_error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, error));
    config_reader reader = {
        .json = {.source = path, .error = error}, .folder = folder, .model = config};
    TRY(json_load_file(path, 16 * MIB, &reader.root, error));
    read(&reader);
    json_object_put(reader.root);
    return reader.json.status;
}

/* As in vLLM, the model's own end tokens count whichever sampling is chosen. */
static berth_status read_suggestions(const berth_options *options, model_config *config,
                                     berth_error *error) {
    const char *name = "generation_config.json", *source = options->generation_config;
    berth_status status = read_file(options->model, name, read_generation, config, error);
    if (status != BERTH_NOT_FOUND)
        TRY(status);
    if (source && strcmp(source, "auto") != 0) {
        config->suggested = (suggested_sampling){0};
        if (strcmp(source, "vllm") != 0)
            TRY(read_file(source, name, read_generation, config, error));
    }
    const char *changes = options->override_generation_config;
    return changes ? suggestions_override(&config->suggested, changes, error) : BERTH_OK;
}

berth_status config_read(const berth_options *options, model_config *config, berth_error *error) {
    *config = (model_config){0};
    const char *overrides = options->hf_overrides ? options->hf_overrides : "";
    if (strlen(overrides) > MAX_OVERRIDES_BYTES)
        return fail(error, BERTH_INVALID, "hf_overrides has %zu bytes, but can have at most %d",
                    strlen(overrides), MAX_OVERRIDES_BYTES);
    memcpy(config->overrides, overrides, strlen(overrides) + 1);
    TRY(read_file(options->model, "config.json", read_model, config, error));
    TRY(tensor_table_ignore(&config->tensors, options->ignore_tensors, options->ignore_tensor_count,
                            error));
    return read_suggestions(options, config, error);
}

void config_free(model_config *config) {
    while (config->part_count > 0)
        free(config->part_configs[--config->part_count]);
}

/* ---- An update's folder -------------------------------------------------------------------- */

/* Which keys are read depends only on the values before, so the two lists stay in step up to their
 * first difference. */
static berth_status check_same_notes(const char *folder, const model_config *running,
                                     const model_config *other, berth_error *error) {
    for (size_t i = 0; i < other->note_count; i++)
        if (running->notes[i].hash != other->notes[i].hash)
            return fail(error, BERTH_INVALID,
                        "%s/config.json differs from the running model's in %s, and an update "
                        "changes only weights",
                        folder, other->notes[i].key);
    return BERTH_OK;
}

/* A slot reads codes by its own scheme, and tensors don't always show that they have another. */
static berth_status check_same_schemes(const char *folder, const model_config *running,
                                       const model_config *other, berth_error *error) {
    for (tensor_key key = {0}; key.layer < running->layers; key.layer++)
        for (key.tensor = 0; key.tensor < running->tensors.count; key.tensor++) {
            const scheme *ours = quantization_possible(&running->stored, key);
            const scheme *theirs = quantization_expected(&other->stored, key);
            if (ours && theirs && !schemes_agree(ours, theirs))
                return fail(
                    error, BERTH_INVALID, "%s is quantized as %s, but the running model as %s%s",
                    folder, theirs->format->name, ours->format->name,
                    ours->format == theirs->format ? " with other groups or zero points" : "");
        }
    return BERTH_OK;
}

berth_status config_check_same(const char *folder, const model_config *running, bool *quantized,
                               berth_error *error) {
    model_config other = {0};
    memcpy(other.overrides, running->overrides, sizeof other.overrides);
    berth_status status = read_file(folder, "config.json", read_model, &other, error);
    config_free(&other);
    if (status == BERTH_NOT_FOUND)
        status = quantization_read(&other.stored, folder, NULL, &running->tensors, running->dtype,
                                   error);
    TRY(status);
    *quantized = other.stored.count > 0;
    TRY(check_same_notes(folder, running, &other, error));
    return check_same_schemes(folder, running, &other, error);
}
