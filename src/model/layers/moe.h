/* A mixture of experts, after its RMSNorm: a top-k router, the routed experts, and perhaps
 * a shared expert that every token uses. */
#ifndef BERTH_MODEL_LAYERS_MOE_H
#define BERTH_MODEL_LAYERS_MOE_H

#include "model/family.h"

extern const layer_part moe_part;

/* With expert parallelism on the CPU, each layer that has experts ends three segments of the graph.
 * The host counts the router's choices after the first, and does an all-to-all after each of the
 * others. */
enum { SEGMENT_ROUTE, SEGMENT_PERMUTE, SEGMENT_EXPERTS, SEGMENTS_IN_A_LAYER };

/* Which layers have experts. */
typedef enum moe_layer_rule {
    MOE_IN_ALL,
    MOE_IN_ALL_IF_ANY,     /* the count of experts may be 0 */
    MOE_BY_STEP,           /* every decoder_sparse_step-th, but for mlp_only_layers */
    MOE_AFTER_FIRST_DENSE, /* from first_k_dense_replace on */
    MOE_AS_LISTED          /* as mlp_layer_types says, or else likewise */
} moe_layer_rule;

typedef enum router_rule {
    ROUTER_SOFTMAX,
    ROUTER_BIASED_SOFTMAX,    /* its logits have a bias */
    ROUTER_UNGROUPED_SIGMOID, /* as the next, but with no groups and no scaling */
    /* DeepSeek-V3's: sigmoid scores, a bias that steers the choice but not the weights, the best
     * topk_group of n_group groups, and a routed_scaling_factor. */
    ROUTER_SIGMOID
} router_rule;

typedef enum shared_expert_rule {
    SHARED_NONE,
    SHARED_GATED, /* times a sigmoid gate */
    SHARED_UNGATED
} shared_expert_rule;

typedef enum activation_rule {
    ACTIVATION_SWIGLU,
    ACTIVATION_RELU2, /* down(relu(up x) squared), with no gate */
    /* gpt-oss's clamped_swiglu. Its gate and up rows alternate in one matrix, and both of an
     * expert's matrices have biases. */
    ACTIVATION_CLAMPED
} activation_rule;

/* For keys that config.json leaves out. Each is 1 unless it is set here. */
typedef struct moe_defaults {
    size_t dense_layers;       /* first_k_dense_replace */
    size_t groups, top_groups; /* n_group and topk_group */
    double scale;              /* routed_scaling_factor */
} moe_defaults;

typedef struct moe_rules {
    const char *count_key; /* of the experts; transformers also takes num_local_experts */
    const char *width_key; /* of one expert */
    moe_layer_rule layers;
    router_rule router;
    config_switch renormalize; /* the chosen experts' weights add up to 1 */
    shared_expert_rule shared;
    const char *shared_width_key; /* NULL if it is as wide as n_shared_experts routed ones */
    activation_rule activation;
    /* If this key is set, the routed experts work on rows of that width, between two projections.
     * May be NULL. */
    const char *latent_key;
    moe_defaults usual;
} moe_rules;

/* The experts of DeepSeek-V3, and of the families that took them over. */
#define DEEPSEEK_MOE_RULES                                                                         \
    .count_key = "n_routed_experts", .width_key = "moe_intermediate_size",                         \
    .router = ROUTER_SIGMOID, .renormalize = {"norm_topk_prob", true}, .shared = SHARED_UNGATED

enum {
    MOE_NORM,
    MOE_ROUTER,
    MOE_ROUTER_BIAS,
    MOE_LOGIT_BIAS,
    MOE_SHARED_GATE,
    MOE_SHARED_UP,
    MOE_SHARED_DOWN,
    MOE_SHARED_SCORE,
    MOE_TO_LATENT,
    MOE_FROM_LATENT,
    MOE_EXPERT_GATE,
    MOE_EXPERT_UP,
    MOE_EXPERT_DOWN,
    MOE_EXPERT_UP_BIAS,
    MOE_EXPERT_DOWN_BIAS
};

/* The norm, the router and the routed experts, as Qwen's checkpoints and transformers' state dicts
 * name them. A family whose stacked experts are laid out otherwise must not list these. */
extern const tensor_name qwen_moe_names[];

/* The gated shared expert of Qwen's families. */
extern const tensor_name qwen_shared_expert_names[];

/* DeepSeek-V3's router bias and shared expert, and Mixtral's router and experts in its checkpoints.
 * List qwen_moe_names after either. */
extern const tensor_name deepseek_moe_names[], mixtral_moe_names[];

/* Granite's router and stacked experts, in its checkpoints and in transformers' state dicts. List
 * qwen_moe_names after them. */
extern const tensor_name granite_moe_names[];

#endif
