#include "model/config_overrides.h"

#include <string.h>

#include "base/error.h"
#include "base/parse.h"
#include "base/sizes.h"

static void copy_member(json_reader *reader, json_object *to, const char *key, json_object *value) {
    json_object *copy = NULL;
    if ((value && json_object_deep_copy(value, &copy, NULL) != 0) ||
        json_object_object_add(to, key, copy) != 0) {
        json_object_put(copy);
        reader_fail(reader, BERTH_NO_MEMORY, "out of memory for %.100s", key);
    }
}

/* These two may be at the top or among RoPE's parameters, where they win. Moved to the top they
 * mean the same, yield to an override of their own, and survive one of the parameters. */
static void lift_rope_keys(json_reader *reader, json_object *config) {
    static const char *const keys[] = {"rope_theta", "partial_rotary_factor"};
    json_object *places[] = {json_member(config, "rope_parameters"),
                             json_member(config, "rope_scaling")};
    for (size_t place = 0; place < COUNT_OF(places); place++)
        for (size_t i = 0; i < COUNT_OF(keys); i++) {
            json_object *value = json_member(places[place], keys[i]);
            if (!value)
                continue;
            copy_member(reader, config, keys[i], value);
            if (json_object_object_length(places[place]) == 1) /* it still hides the other place */
                json_object_object_add(places[place], "type", json_object_new_string("default"));
            json_object_object_del(places[place], keys[i]);
        }
}

static void replace_keys(json_reader *reader, json_object *config, json_object *changes) {
    if (!config || !changes)
        return;
    lift_rope_keys(reader, config);
    /* They are one setting, under transformers 4's name and 5's. */
    if (json_object_object_get_ex(changes, "rope_parameters", NULL) ||
        json_object_object_get_ex(changes, "rope_scaling", NULL)) {
        json_object_object_del(config, "rope_parameters");
        json_object_object_del(config, "rope_scaling");
    }
    json_object_object_foreach(changes, key, value) {
        if (strcmp(key, "text_config") != 0)
            copy_member(reader, config, key, value);
    }
}

/* Berth goes by model_type, so it would not notice that a classifier is asked for. */
static void check_architectures(json_reader *reader, json_object *changes) {
    json_object *names = reader_array(reader, changes, "architectures");
    for (size_t i = 0; i < json_length(names); i++) {
        const char *name = json_object_to_json_string(json_object_array_get_idx(names, i));
        if (!strstr(name, "ForCausalLM") && !strstr(name, "ForConditionalGeneration"))
            reader_fail(reader, BERTH_UNSUPPORTED,
                        "architectures has %.100s, but Berth only generates text", name);
    }
}

berth_status config_override(json_object *config, const char *text, berth_error *error) {
    json_reader reader = {.source = "hf_overrides", .error = error};
    json_object *changes = NULL;
    TRY(json_load_text(text, strlen(text), reader.source, &changes, error));
    check_architectures(&reader, changes);
    /* A key is meant for the language model, whether or not either side nests that. */
    json_object *nested = reader_object(&reader, config, "text_config");
    replace_keys(&reader, config, changes);
    replace_keys(&reader, nested, changes);
    replace_keys(&reader, nested ? nested : config, reader_object(&reader, changes, "text_config"));
    json_object_put(changes);
    return reader.status;
}

berth_status suggestions_override(suggested_sampling *self, const char *text, berth_error *error) {
    static const char keys[] = "temperature|top_p|top_k|min_p|repetition_penalty|presence_penalty|"
                               "frequency_penalty|max_new_tokens";
    json_reader json = {.source = "override_generation_config", .error = error};
    json_object *root = NULL;
    TRY(json_load_text(text, strlen(text), json.source, &root, error));
    json_object_object_foreach(root, key, value) {
        if (value && word_position(keys, key) < 0)
            reader_fail(&json, BERTH_UNSUPPORTED, "found the key %.100s, but it takes %s", key,
                        keys);
    }
    self->temperature = reader_number(&json, root, "temperature", self->temperature, 0, 1e6);
    if (json_member(root, "temperature"))
        self->is_greedy = self->temperature == 0;
    self->top_p = reader_number(&json, root, "top_p", self->top_p, 1e-10, 1);
    self->min_p = reader_number(&json, root, "min_p", self->min_p, 0, 1);
    self->repetition_penalty =
        reader_number(&json, root, "repetition_penalty", self->repetition_penalty, 1e-10, 1e6);
    self->presence_penalty = reader_number(&json, root, "presence_penalty", 0, -2, 2);
    self->frequency_penalty = reader_number(&json, root, "frequency_penalty", 0, -2, 2);
    int64_t top_k = reader_integer(&json, root, "top_k", (int64_t)self->top_k, -1, INT32_MAX);
    self->top_k = top_k > 0 ? (size_t)top_k : 0;
    self->max_new_tokens = (size_t)reader_integer(&json, root, "max_new_tokens", 0, 1, INT32_MAX);
    json_object_put(root);
    return json.status;
}
