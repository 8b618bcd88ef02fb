#include "model/config_reader.h"

#include <string.h>

#include <xxhash.h>

void config_note_value(config_reader *self, const char *key, const void *value, size_t bytes) {
    model_config *model = self->model;
    if (model->note_count < MAX_CONFIG_NOTES)
        model->notes[model->note_count++] = (config_note){key, XXH3_64bits(value, bytes)};
    else
        reader_fail(&self->json, BERTH_UNSUPPORTED, "the family reads over %d keys",
                    MAX_CONFIG_NOTES);
}

size_t config_size(config_reader *self, const char *key, size_t usual, size_t least, size_t most) {
    size_t value = (size_t)reader_integer(&self->json, self->root, key, (int64_t)usual,
                                          (int64_t)least, (int64_t)most);
    config_note_value(self, key, &value, sizeof value);
    return value;
}

size_t config_required_size(config_reader *self, const char *key, size_t most) {
    reader_require(&self->json, self->root, key);
    return config_size(self, key, 1, 1, most);
}

bool config_flag(config_reader *self, config_switch which) {
    if (!which.key)
        return which.usual;
    bool value = reader_boolean(&self->json, self->root, which.key, which.usual);
    config_note_value(self, which.key, &value, sizeof value);
    return value;
}

size_t config_part_layers(const config_reader *self) {
    size_t count = 0;
    for (size_t layer = 0; layer < self->model->layers; layer++)
        count += self->in_layer[layer];
    return count;
}

void config_require_activation(config_reader *self, const char *key, const char *activation) {
    const char *given = reader_string(&self->json, self->root, key, activation);
    if (strcmp(strcmp(given, "swish") == 0 ? "silu" : given, activation) != 0)
        reader_fail(&self->json, BERTH_UNSUPPORTED, "%s \"%s\" is not supported; %s is", key, given,
                    activation);
}

void config_allow_only(config_reader *self, const char *key, const char *value) {
    const char *given = reader_string(&self->json, self->root, key, value);
    if (strcmp(given, value) != 0)
        reader_fail(&self->json, BERTH_UNSUPPORTED, "%s \"%.100s\" is not supported; %s is", key,
                    given, value);
}

bool config_layer_list(config_reader *self, const char *key, const char *yes, const char *no,
                       bool answers[MAX_LAYERS]) {
    json_object *list = reader_array(&self->json, self->root, key);
    size_t layers = self->model->layers;
    if (list && json_length(list) != layers) {
        reader_fail(&self->json, BERTH_INVALID, "%s has %zu entries, but num_hidden_layers is %zu",
                    key, json_length(list), layers);
        return false;
    }
    for (size_t layer = 0; list && layer < layers; layer++) {
        const char *entry = json_object_get_string(json_object_array_get_idx(list, layer));
        answers[layer] = entry && strcmp(entry, yes) == 0;
        if (!answers[layer] && (!entry || strcmp(entry, no) != 0))
            reader_fail(&self->json, BERTH_UNSUPPORTED, "%s has \"%.100s\", which is not supported",
                        key, entry ? entry : "null");
    }
    return list != NULL;
}

float config_positive(config_reader *self, const char *key, double usual) {
    if (!key)
        return (float)usual;
    float value = (float)reader_number(&self->json, self->root, key, usual, 1e-30, 1e30);
    config_note_value(self, key, &value, sizeof value);
    return value;
}

void config_read_rope(config_reader *self, rope_defaults usual) {
    rope_config *rope = &self->model->rope;
    rope_read(&self->json, self->root, usual, &self->model->positions, rope);
    config_note_value(self, "partial_rotary_factor", &rope->pairs, sizeof rope->pairs);
    config_note_value(self, "rope_theta or the RoPE scaling", rope->frequencies,
                      sizeof rope->frequencies);
    config_note_value(self, "the RoPE scaling", &rope->scale, sizeof rope->scale);
}
