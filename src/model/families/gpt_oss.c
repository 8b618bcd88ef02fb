/* gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped
 * activation. */
#include "model/layers/attention.h"
#include "model/layers/embedding.h"
#include "model/layers/moe.h"

static const attention_rules attention = {
    .qkv_bias = {"attention_bias", true},
    .output_bias = {"attention_bias", true},
    .has_sinks = true,
    .windows = WINDOW_EVEN,
    .head_size = 64,
    .theta = 1.5e5,
    .scaling = "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false,"
               " \"original_max_position_embeddings\": 4096}",
};

static const moe_rules moe = {
    .count_key = "num_experts",
    .width_key = "intermediate_size",
    .router = ROUTER_BIASED_SOFTMAX,
    .renormalize = {.usual = true},
    .activation = ACTIVATION_CLAMPED,
};

/* Checkpoints always stack the experts. The last four names are Berth's own, for one of them. */
static const tensor_name moe_names[] = {
    {"model.layers.@.post_attention_layernorm.weight", MOE_NORM, AS_LINEAR},
    {"model.layers.@.mlp.router.weight", MOE_ROUTER, AS_LINEAR},
    {"model.layers.@.mlp.router.bias", MOE_LOGIT_BIAS, AS_LINEAR},
    {"model.layers.@.mlp.experts.gate_up_proj", MOE_EXPERT_UP, AS_TRANSPOSED_EXPERTS},
    {"model.layers.@.mlp.experts.down_proj", MOE_EXPERT_DOWN, AS_TRANSPOSED_EXPERTS},
    {"model.layers.@.mlp.experts.gate_up_proj_bias", MOE_EXPERT_UP_BIAS, AS_STACKED_EXPERTS},
    {"model.layers.@.mlp.experts.down_proj_bias", MOE_EXPERT_DOWN_BIAS, AS_STACKED_EXPERTS},
    {"model.layers.@.mlp.experts.#.gate_up_proj.weight", MOE_EXPERT_UP, AS_LINEAR},
    {"model.layers.@.mlp.experts.#.down_proj.weight", MOE_EXPERT_DOWN, AS_LINEAR},
    {"model.layers.@.mlp.experts.#.gate_up_proj.bias", MOE_EXPERT_UP_BIAS, AS_LINEAR},
    {"model.layers.@.mlp.experts.#.down_proj.bias", MOE_EXPERT_DOWN_BIAS, AS_LINEAR},
    {0},
};

const family gpt_oss_family = {
    .model_type = "gpt_oss",
    .may_transpose_experts = true,
    .epsilon = 1e-5,
    .positions = 131072,
    .parts = {{&embedding_part, NULL, {llama_embedding_names}},
              {&attention_part, &attention, {llama_attention_names}},
              {&moe_part, &moe, {moe_names}},
              {&head_part, NULL, {llama_head_names}}},
};
