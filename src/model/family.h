/* A model family is data: a list of layer parts, each with the family's rules and tensor names.
 *
 * families/ has one file for each, which is named for its `model_type` and defines
 * MODEL_TYPE_family. The build finds it. No other code asks which family a model is of. */
#ifndef BERTH_MODEL_FAMILY_H
#define BERTH_MODEL_FAMILY_H

#include "model/tensor_table.h"

typedef struct config_reader config_reader; /* config_reader.h */
typedef struct graph_builder graph_builder; /* builder.h */

typedef enum part_stage { IN_LAYERS, BEFORE_LAYERS, AFTER_LAYERS } part_stage;

/* What a layer of a hybrid model may have; see layer_types.h. */
enum { BLOCK_ATTENTION = 1, BLOCK_RECURRENT = 2, BLOCK_EXPERTS = 4, BLOCK_MLP = 8 };

typedef enum layer_rule {
    LAYERS_TRANSFORMER,
    /* Each layer has attention or a recurrent mixer, as `layer_types` says, and then its MLP or
     * experts. Without that key, attention is in every full_attention_interval-th, or in none. */
    LAYERS_BY_INTERVAL,
    LAYERS_RECURRENT,
    /* Each is only one block, as hybrid_override_pattern or layers_block_type says. */
    LAYERS_OF_ONE_BLOCK
} layer_rule;

/* A building block, such as attention or the experts. It owns its tensors and its keys of
 * config.json, and it asks for its scratch and its share of the KV cache as it lists its
 * operations. layers/ has one file for each. */
typedef struct layer_part {
    part_stage stage;
    unsigned block;       /* it goes only in layers that have this */
    bool is_feed_forward; /* no row's result depends on another row */
    const tensor_spec *tensors;
    size_t tensor_count;
    size_t config_bytes;
    /* Fills in its zeroed `config`, and takes itself out of the layers that don't have it. Parts
     * read in their family's order, and only if some layer may have them and nothing has failed. */
    void (*read)(config_reader *reader, const void *rules, void *config);
    /* Adds its operations for one layer. */
    void (*build)(graph_builder *graph, const void *config);
} layer_part;

enum { MAX_NAME_LISTS = 3 };

typedef struct family_part {
    const layer_part *part;
    const void *rules; /* of the type that the part's header gives */
    /* Every name that it takes. The first for each tensor is the checkpoint's. */
    const tensor_name *names[MAX_NAME_LISTS + 1];
} family_part;

/* A yes or no that config.json may set: its key, if it has one, and its value otherwise. */
typedef struct config_switch {
    const char *key;
    bool usual;
} config_switch;

typedef struct family {
    const char *model_type;
    /* For a multimodal model, whose language model is described in `text_config`: the model_type
     * there, which a trainer's flat config.json has too. Otherwise NULL. */
    const char *text_model_type;
    /* A family that computes the same, and whose name a trainer may save it under; or NULL. */
    const char *same_as;
    /* What its checkpoints have for "model." in the tensors' names; or NULL. Either is taken. */
    const char *prefix;
    const respelling *respellings; /* further starts of names; or NULL */
    bool may_transpose_experts;    /* stacked experts may come as [experts, inputs, outputs] */
    layer_rule layers;
    bool has_zero_centred_norms;    /* RMSNorm multiplies by 1 + weight */
    const char *epsilon_key;        /* NULL for rms_norm_eps */
    double epsilon;                 /* unless that key is given */
    size_t positions;               /* unless max_position_embeddings is */
    const char *residual_scale_key; /* multiplies each part's output; or NULL */
    const char *draft_layers_key;   /* counts the layers for multi-token prediction; or NULL */
    family_part parts[MAX_PARTS];   /* in the order in which they run */
} family;

#endif
