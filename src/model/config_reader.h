/* What a layer part reads its keys of config.json with. The first failure stays in `json`, and
 * later calls are harmless.
 *
 * Every value that is read here is also noted. An update's config.json must have the same notes as
 * the running model's, so a part can't forget to compare one of its keys. */
#ifndef BERTH_MODEL_CONFIG_READER_H
#define BERTH_MODEL_CONFIG_READER_H

#include "base/json.h"
#include "model/model_config.h"

enum { MAX_WIDTH = 1 << 20 };

struct config_reader {
    json_reader json;
    json_object *root;
    const char *folder;
    model_config *model;
    uint8_t blocks[MAX_LAYERS]; /* that each layer may have */
    bool in_layer[MAX_LAYERS];  /* where the part that is reading goes: at first, wherever it may */
    bool lacks_extras[MAX_LAYERS]; /* and where it goes without its tensors that are `is_extra` */
};

size_t config_size(config_reader *self, const char *key, size_t usual, size_t least, size_t most);
size_t config_required_size(config_reader *self, const char *key, size_t most);
bool config_flag(config_reader *self, config_switch which);

/* The layers that the part is in. */
size_t config_part_layers(const config_reader *self);

/* Refuses any activation under `key` but this one. */
void config_require_activation(config_reader *self, const char *key, const char *activation);

/* Refuses any text under `key` but this one. The key may be left out. */
void config_allow_only(config_reader *self, const char *key, const char *value);

/* Reads a list with an entry for each layer, which is `yes` or `no`. False if there is no list. */
bool config_layer_list(config_reader *self, const char *key, const char *yes, const char *no,
                       bool answers[MAX_LAYERS]);

/* Gives `usual` for a NULL key. */
float config_positive(config_reader *self, const char *key, double usual);

/* Reads and notes the model's RoPE. */
void config_read_rope(config_reader *self, rope_defaults usual);

/* For a value that is worked out from several keys, which are then read through `json`. */
void config_note_value(config_reader *self, const char *key, const void *value, size_t bytes);

#endif
