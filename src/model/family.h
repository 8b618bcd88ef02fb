/* What sets one model family apart from another. */
#ifndef BERTH_MODEL_FAMILY_H
#define BERTH_MODEL_FAMILY_H

#include "checkpoint/names.h"

typedef enum qk_norm { QK_NORM_NONE, QK_NORM_PER_HEAD, QK_NORM_WHOLE } qk_norm;

/* Which layers have a sliding window, unless `layer_types` says. */
typedef enum window_rule {
    WINDOW_NEVER,
    WINDOW_ALL,        /* all, if sliding_window is set */
    WINDOW_ALL_IF_ON,  /* all, if use_sliding_window is set too */
    WINDOW_LATE_IF_ON, /* those from max_window_layers on */
    WINDOW_EVEN_IF_ON  /* the even ones before max_window_layers */
} window_rule;

/* A yes or no that config.json may set: its key, if it has one, and its value otherwise. */
typedef struct setting {
    const char *key;
    bool usual;
} setting;

typedef struct family {
    const char *model_type;
    spelling names;
    qk_norm qk_norm;
    window_rule windows;
    bool has_dense_layers; /* by mlp_only_layers and decoder_sparse_step */
    bool has_multipliers;
    bool has_clip;
    setting qkv_bias, output_bias, feed_bias, renormalise;
    const char *expert_width_key; /* NULL in a dense family */
    const char *shared_width_key;
    /* For keys that config.json leaves out. */
    double epsilon, theta;
    size_t head_size, positions;
} family;

/* NULL past the last. */
const family *family_at(size_t index);

#endif
