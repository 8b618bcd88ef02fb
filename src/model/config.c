#include "model/config.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/file.h"
#include "base/sizes.h"

enum { MAX_WIDTH = 1 << 20, MAX_VOCABULARY = 1 << 24, MAX_HEADS = 4096 };

/* One JSON file being read. */
typedef struct document {
    json_reader reader;
    json_object *root;
    const char *folder;
} document;

static size_t optional_size(document *file, const char *key, size_t fallback, int64_t least,
                            int64_t most) {
    return (size_t)reader_integer(&file->reader, file->root, key, (int64_t)fallback, least, most);
}

static size_t required_size(document *file, const char *key, int64_t most) {
    reader_require(&file->reader, file->root, key);
    return optional_size(file, key, 1, 1, most);
}

static float positive(document *file, const char *key, double fallback) {
    return (float)reader_number(&file->reader, file->root, key, fallback, 1e-30, 1e30);
}

static bool flag(document *file, setting which) {
    return which.key ? reader_boolean(&file->reader, file->root, which.key, which.usual)
                     : which.usual;
}

static const family *read_family(document *file) {
    reader_require(&file->reader, file->root, "model_type");
    const char *type = reader_string(&file->reader, file->root, "model_type", "");
    char known[256] = "";
    for (size_t i = 0; family_at(i); i++) {
        if (strcmp(type, family_at(i)->model_type) == 0)
            return family_at(i);
        size_t used = strlen(known);
        snprintf(known + used, sizeof known - used, "%s%s", i ? ", " : "",
                 family_at(i)->model_type);
    }
    reader_fail(&file->reader, BERTH_UNSUPPORTED,
                "model_type \"%s\" is not supported; these are: %s", type, known);
    return NULL;
}

static void refuse_variants(document *file) {
    json_reader *reader = &file->reader;
    const char *activation = reader_string(reader, file->root, "hidden_act", "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        reader_fail(reader, BERTH_UNSUPPORTED, "hidden_act \"%s\" is not supported; silu is",
                    activation);
    if (json_member(file->root, "transformers_weights"))
        reader_fail(reader, BERTH_UNSUPPORTED, "transformers_weights is not supported");
    if (!reader_boolean(reader, file->root, "is_causal", true))
        reader_fail(reader, BERTH_UNSUPPORTED, "is_causal false is not supported");
}

static berth_dtype read_dtype(document *file) {
    const char *name = reader_string(&file->reader, file->root, "torch_dtype", "bfloat16");
    name = reader_string(&file->reader, file->root, "dtype", name);
    return strcmp(name, "float32") == 0   ? BERTH_FLOAT32
           : strcmp(name, "float16") == 0 ? BERTH_FLOAT16
                                          : BERTH_BFLOAT16;
}

static void read_attention(document *file, model_config *config) {
    const family *kind = config->family;
    config->heads = required_size(file, "num_attention_heads", MAX_HEADS);
    config->kv_heads = optional_size(file, "num_key_value_heads", config->heads, 1, MAX_HEADS);
    size_t usual = kind->head_size ? kind->head_size : config->hidden / config->heads;
    config->head_size = optional_size(file, "head_dim", usual, 1, MAX_WIDTH);
    if (config->heads % config->kv_heads != 0)
        reader_fail(&file->reader, BERTH_INVALID,
                    "num_attention_heads (%zu) is not a multiple of num_key_value_heads (%zu)",
                    config->heads, config->kv_heads);
    if (config->head_size < 2 || config->head_size > MAX_HEAD_SIZE || config->head_size % 2 != 0) {
        reader_fail(&file->reader, BERTH_UNSUPPORTED,
                    "head_dim comes to %zu, but must be even and from 2 to %d", config->head_size,
                    MAX_HEAD_SIZE);
        return;
    }
    config->qkv_bias = flag(file, kind->qkv_bias);
    config->output_bias = flag(file, kind->output_bias);
    config->clip = kind->has_clip ? positive(file, "clip_qkv", 0) : 0;
    config->attention_scale = (float)(1 / sqrt((double)config->head_size));
    size_t positions =
        optional_size(file, "max_position_embeddings", kind->positions, 1, INT32_MAX);
    rope_read(&file->reader, file->root, config->head_size, kind->theta, positions, &config->rope);
}

static size_t read_window_size(document *file, window_rule rule) {
    if (rule == WINDOW_NEVER ||
        (rule != WINDOW_ALL && !flag(file, (setting){.key = "use_sliding_window"})))
        return 0;
    bool left_out = !json_object_object_get_ex(file->root, "sliding_window", NULL);
    return optional_size(file, "sliding_window", left_out && rule != WINDOW_ALL ? 4096 : 0, 1,
                         INT32_MAX);
}

static void read_windows(document *file, model_config *config) {
    window_rule rule = config->family->windows;
    size_t window = read_window_size(file, rule);
    bool by_layer = rule == WINDOW_LATE_IF_ON || rule == WINDOW_EVEN_IF_ON;
    size_t boundary = by_layer ? optional_size(file, "max_window_layers", 28, 0, INT32_MAX) : 0;
    json_object *types = by_layer ? reader_array(&file->reader, file->root, "layer_types") : NULL;
    if (types && json_length(types) != config->layers) {
        reader_fail(&file->reader, BERTH_INVALID,
                    "layer_types has %zu entries, but num_hidden_layers is %zu", json_length(types),
                    config->layers);
        return;
    }
    for (size_t i = 0; i < config->layers; i++) {
        bool slides = rule == WINDOW_EVEN_IF_ON ? i % 2 == 0 && i < boundary : i >= boundary;
        if (types) {
            const char *type = json_object_get_string(json_object_array_get_idx(types, i));
            slides = type && strcmp(type, "sliding_attention") == 0;
            if (!slides && (!type || strcmp(type, "full_attention") != 0))
                reader_fail(&file->reader, BERTH_UNSUPPORTED,
                            "layer_types has \"%s\", which is not supported", type ? type : "null");
        }
        config->layer[i].window = slides ? (uint32_t)window : 0;
    }
}

static void read_sparse_layers(document *file, model_config *config) {
    bool mixed = config->family->has_dense_layers;
    size_t step = mixed ? optional_size(file, "decoder_sparse_step", 1, 1, INT32_MAX) : 1;
    for (size_t i = 0; i < config->layers; i++)
        config->layer[i].sparse = config->experts > 0 && (i + 1) % step == 0;
    json_object *dense = mixed ? reader_array(&file->reader, file->root, "mlp_only_layers") : NULL;
    for (size_t i = 0; i < json_length(dense); i++) {
        int64_t layer = 0;
        if (!json_whole_number(json_object_array_get_idx(dense, i), &layer))
            reader_fail(&file->reader, BERTH_INVALID, "mlp_only_layers must list layer numbers");
        else if (layer >= 0 && (size_t)layer < config->layers)
            config->layer[layer].sparse = false;
    }
}

static void read_feed_forward(document *file, model_config *config) {
    const family *kind = config->family;
    if (kind->expert_width_key) {
        const char *key =
            json_member(file->root, "num_local_experts") ? "num_local_experts" : "num_experts";
        if (!json_member(file->root, key))
            reader_fail(&file->reader, BERTH_INVALID,
                        "num_experts or num_local_experts is missing");
        config->experts = optional_size(file, key, 0, kind->has_dense_layers ? 0 : 1, MAX_EXPERTS);
        read_sparse_layers(file, config);
    }
    size_t sparse = 0;
    for (size_t i = 0; i < config->layers; i++)
        sparse += config->layer[i].sparse;
    if (sparse < config->layers)
        config->dense_width = required_size(file, "intermediate_size", MAX_WIDTH);
    config->feed_bias = flag(file, kind->feed_bias);
    if (sparse == 0) {
        config->experts = 0;
        return;
    }
    config->per_token = required_size(file, "num_experts_per_tok",
                                      (int64_t)size_min(config->experts, MAX_EXPERTS_PER_TOKEN));
    config->expert_width = required_size(file, kind->expert_width_key, MAX_WIDTH);
    if (kind->shared_width_key)
        config->shared_width = required_size(file, kind->shared_width_key, MAX_WIDTH);
    config->renormalise = flag(file, kind->renormalise);
}

void config_add_end_token(model_config *config, int64_t token) {
    for (size_t i = 0; i < config->end_token_count; i++)
        if (config->end_tokens[i] == token)
            return;
    if (token >= 0 && (size_t)token < config->vocabulary &&
        config->end_token_count < COUNT_OF(config->end_tokens))
        config->end_tokens[config->end_token_count++] = (int32_t)token;
}

static void read_end_tokens(document *file, model_config *config) {
    json_object *given = json_member(file->root, "eos_token_id");
    bool listed = json_object_is_type(given, json_type_array);
    for (size_t i = 0; given && i < (listed ? json_length(given) : 1); i++) {
        int64_t token = -1;
        if (!json_whole_number(listed ? json_object_array_get_idx(given, i) : given, &token))
            reader_fail(&file->reader, BERTH_INVALID,
                        "eos_token_id must be an id or a list of ids");
        config_add_end_token(config, token);
    }
    if (config->end_token_count > MAX_END_TOKENS)
        reader_fail(&file->reader, BERTH_UNSUPPORTED, "eos_token_id has over %d ids",
                    MAX_END_TOKENS);
}

static void read_model(document *file, model_config *config) {
    config->family = read_family(file);
    if (!config->family)
        return;
    refuse_variants(file);
    config->dtype = read_dtype(file);
    config->vocabulary = required_size(file, "vocab_size", MAX_VOCABULARY);
    config->hidden = required_size(file, "hidden_size", MAX_WIDTH);
    config->layers = required_size(file, "num_hidden_layers", MAX_LAYERS);
    config->tied = flag(file, (setting){.key = "tie_word_embeddings"});
    config->epsilon = (float)reader_number(&file->reader, file->root, "rms_norm_eps",
                                           config->family->epsilon, 0, 1e30);
    read_attention(file, config);
    read_windows(file, config);
    read_feed_forward(file, config);
    read_end_tokens(file, config);
    config->embedding_scale = config->residual_scale = config->logits_scale = 1;
    if (config->family->has_multipliers) {
        config->embedding_scale = positive(file, "embedding_multiplier", 1);
        config->attention_scale = positive(file, "attention_multiplier", 1);
        config->residual_scale = positive(file, "residual_multiplier", 1);
        config->logits_scale = 1 / positive(file, "logits_scaling", 1);
    }
    if (file->reader.status == BERTH_OK)
        file->reader.status =
            quantization_read(&config->stored, file->folder, file->root, config->family->names,
                              config->layers, config->dtype, file->reader.error);
}

static void read_generation(document *file, model_config *config) {
    json_reader *reader = &file->reader;
    read_end_tokens(file, config);
    config->suggested.repetition_penalty =
        reader_number(reader, file->root, "repetition_penalty", 0, 0, 1e6);
    if (!flag(file, (setting){.key = "do_sample"}))
        return;
    config->suggested.temperature = reader_number(reader, file->root, "temperature", 1, 0, 1e6);
    config->suggested.top_p = reader_number(reader, file->root, "top_p", 0, 0, 1);
    config->suggested.min_p = reader_number(reader, file->root, "min_p", 0, 0, 1);
    int64_t top_k = reader_integer(reader, file->root, "top_k", 0, -1, INT32_MAX);
    config->suggested.top_k = top_k > 0 ? (size_t)top_k : 0;
}

static berth_status read_file(const char *folder, const char *name,
                              void (*read)(document *, model_config *), model_config *config,
                              berth_error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, error));
    document file = {.reader = {.source = path, .error = error}, .folder = folder};
    TRY(json_load_file(path, 16 * MIB, &file.root, error));
    read(&file, config);
    json_object_put(file.root);
    return file.reader.status;
}

berth_status config_read(const char *folder, model_config *config, berth_error *error) {
    *config = (model_config){0};
    TRY(read_file(folder, "config.json", read_model, config, error));
    berth_status status =
        read_file(folder, "generation_config.json", read_generation, config, error);
    return status == BERTH_NOT_FOUND ? BERTH_OK : status;
}

/* The first key that changes the arithmetic and differs, or NULL. Shapes speak for themselves. */
static const char *first_difference(const model_config *a, const model_config *b) {
    bool same_rope = a->rope.scale == b->rope.scale, same_windows = true;
    for (size_t i = 0; i < a->head_size / 2; i++)
        same_rope &= a->rope.frequencies[i] == b->rope.frequencies[i];
    for (size_t i = 0; i < size_min(a->layers, b->layers); i++)
        same_windows &= a->layer[i].window == b->layer[i].window;
    const struct {
        bool same;
        const char *key;
    } keys[] = {
        {a->family == b->family, "model_type"},
        {a->heads == b->heads, "num_attention_heads"},
        {a->head_size == b->head_size, "head_dim"},
        {a->per_token == b->per_token, "num_experts_per_tok"},
        {a->renormalise == b->renormalise, "norm_topk_prob"},
        {a->epsilon == b->epsilon, "rms_norm_eps"},
        {a->clip == b->clip, "clip_qkv"},
        {a->embedding_scale == b->embedding_scale, "embedding_multiplier"},
        {a->attention_scale == b->attention_scale, "attention_multiplier"},
        {a->residual_scale == b->residual_scale, "residual_multiplier"},
        {a->logits_scale == b->logits_scale, "logits_scaling"},
        {same_rope, "rope_theta or the RoPE scaling"},
        {same_windows, "sliding_window"},
    };
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (!keys[i].same)
            return keys[i].key;
    return NULL;
}

/* A slot reads codes by its own scheme, and tensors don't always show that they have another. */
static berth_status check_same_schemes(const char *folder, const model_config *running,
                                       const model_config *other, berth_error *error) {
    for (tensor_key key = {0}; key.layer < running->layers; key.layer++)
        for (key.part = 0; key.part < ROLE_COUNT; key.part++) {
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
    berth_status status = read_file(folder, "config.json", read_model, &other, error);
    bool has_config = status != BERTH_NOT_FOUND;
    if (!has_config)
        status = quantization_read(&other.stored, folder, NULL, running->family->names,
                                   running->layers, running->dtype, error);
    TRY(status);
    *quantized = other.stored.count > 0;
    const char *key = has_config ? first_difference(running, &other) : NULL;
    if (key)
        return fail(error, BERTH_INVALID,
                    "%s/config.json differs from the running model's in %s, and an update changes "
                    "only weights",
                    folder, key);
    return check_same_schemes(folder, running, &other, error);
}
