/* A model as its config.json and generation_config.json describe it. config.h reads one. */
#ifndef BERTH_MODEL_MODEL_CONFIG_H
#define BERTH_MODEL_MODEL_CONFIG_H

#include "model/family.h"
#include "model/quantization/quantization.h"
#include "model/rope.h"

enum {
    MAX_LAYERS = BERTH_MAX_LAYERS,
    MAX_EXPERTS = 4096,
    MAX_END_TOKENS = 64,
    MAX_POSITIONS = 1 << 24,
    MAX_CONFIG_NOTES = 64,
    MAX_OVERRIDES_BYTES = 4096
};

typedef struct suggested_sampling {
    double temperature, top_p, min_p, repetition_penalty;
    double presence_penalty, frequency_penalty;
    size_t top_k, max_new_tokens;
    bool is_greedy; /* the temperature of 0 was given */
} suggested_sampling;

/* Something in config.json that decides what the model computes from its weights. */
typedef struct config_note {
    const char *key;
    uint64_t hash; /* of its value */
} config_note;

/* Of attending to one earlier position. */
typedef struct position_cost {
    size_t flops, cached_values;
} position_cost;

static inline void add_position_cost(position_cost *total, size_t layers, position_cost each) {
    total->flops += layers * each.flops;
    total->cached_values += layers * each.cached_values;
}

typedef struct model_config {
    const family *family;
    berth_dtype dtype; /* what the config claims; the tensors' own formats count */
    size_t vocabulary, hidden, layers;
    size_t positions; /* the longest sequence that it was trained for */
    bool tied;
    float epsilon, norm_offset, residual_scale;

    /* What the parts tell the rest of the engine. */
    size_t experts, per_token; /* 0 for a dense model */
    size_t expert_groups;      /* that routing is limited by, or 0 */
    bool has_experts[MAX_LAYERS];
    size_t picked_positions; /* the most that an indexer picks for a row, or 0 */
    position_cost attending; /* in all layers */
    size_t reach;            /* the most positions that a window or an indexer allows, or 0 */
    position_cost reaching;  /* in the layers that it limits */
    size_t recurrence_flops; /* for one token, in all layers */
    rope_config rope;
    tensor_table tensors;

    size_t part_count;
    void *part_configs[MAX_PARTS];
    size_t note_count;
    config_note notes[MAX_CONFIG_NOTES];

    int32_t end_tokens[MAX_END_TOKENS + 1]; /* with room for the tokenizer's */
    size_t end_token_count;
    suggested_sampling suggested;
    quantization stored;
    char overrides[MAX_OVERRIDES_BYTES + 1]; /* hf_overrides, or "" */
} model_config;

#endif
