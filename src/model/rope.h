/* Rotary position embeddings: from a config's parameters to one frequency for each pair. */
#ifndef BERTH_MODEL_ROPE_H
#define BERTH_MODEL_ROPE_H

#include "backend/op.h"
#include "base/json.h"

typedef struct rope_config {
    size_t pairs; /* of a head's values that turn: half of the rotary dimension */
    float frequencies[MAX_HEAD_SIZE / 2];
    float scale;       /* of the cosines and sines */
    float score_scale; /* what YaRN's mscale_all_dim does to latent attention's scores */
} rope_config;

typedef struct rope_defaults {
    size_t head_size;
    double theta;
    double rotary_fraction; /* 0 if a partial_rotary_factor below 1 is refused */
    bool takes_mrope;       /* M-RoPE, whose three positions are the same for text */
    const char *scaling;    /* as JSON, for a config that has no parameters; or NULL */
} rope_defaults;

/* Scaling may lengthen `positions`, the longest sequence. */
void rope_read(json_reader *reader, json_object *config, rope_defaults usual, size_t *positions,
               rope_config *result);

#endif
