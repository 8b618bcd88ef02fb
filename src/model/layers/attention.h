/* Grouped-query attention with RoPE over a paged KV cache, after its RMSNorm. A layer sees every
 * earlier position, or a sliding window of them. */
#ifndef BERTH_MODEL_LAYERS_ATTENTION_H
#define BERTH_MODEL_LAYERS_ATTENTION_H

#include "model/family.h"

extern const layer_part attention_part;

/* Which layers have a sliding window. Under the last three rules, `layer_types` overrides it. */
typedef enum window_rule {
    WINDOW_NEVER,
    WINDOW_ALL,        /* all, if sliding_window is set */
    WINDOW_ALL_IF_ON,  /* all, if use_sliding_window is set too */
    WINDOW_LATE_IF_ON, /* those from max_window_layers on */
    WINDOW_EVEN_IF_ON, /* the even ones before max_window_layers */
    WINDOW_EVEN        /* all the even ones */
} window_rule;

typedef enum position_rule {
    POSITION_ROPE,
    POSITION_MROPE,       /* for text, that is RoPE */
    POSITION_NONE,        /* NoPE: the recurrent layers tell the order */
    POSITION_ROPE_IF_TYPE /* RoPE if position_embedding_type is "rope", and otherwise none */
} position_rule;

typedef struct attention_rules {
    config_switch qkv_bias, output_bias;
    config_switch qk_norm; /* an RMSNorm of each head's query and key, */
    bool qk_norm_is_whole; /* or of all the heads together */
    bool is_gated; /* q_proj also gives each head a gate, whose sigmoid multiplies its output */
    bool has_sinks;
    position_rule positions;
    window_rule windows;
    const char *clip_key;  /* bounds queries, keys and values; or NULL */
    const char *scale_key; /* takes the place of 1 / sqrt(head_dim); or NULL */
    /* For keys that config.json leaves out. */
    size_t head_size;       /* 0 for hidden_size / num_attention_heads */
    double theta;           /* rope_theta */
    double rotary_fraction; /* partial_rotary_factor; 0 if the family always rotates whole heads */
    const char *rotary_key; /* may give the values that rotate, in place of that; or NULL */
    const char *scaling;    /* rope_scaling, as JSON; or NULL */
} attention_rules;

/* The rules of a family whose `attention_bias` covers all four projections. */
#define ATTENTION_BIAS_KEY                                                                         \
    .qkv_bias = {"attention_bias", false}, .output_bias = {"attention_bias", false}

enum {
    ATTENTION_NORM,
    ATTENTION_QUERY,
    ATTENTION_KEY,
    ATTENTION_VALUE,
    ATTENTION_OUTPUT,
    ATTENTION_QUERY_BIAS,
    ATTENTION_KEY_BIAS,
    ATTENTION_VALUE_BIAS,
    ATTENTION_OUTPUT_BIAS,
    ATTENTION_QUERY_NORM,
    ATTENTION_KEY_NORM,
    ATTENTION_SINKS
};

extern const tensor_name llama_attention_names[];

#endif
