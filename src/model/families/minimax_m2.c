/* MiniMax-M2 and its successors: OLMoE's QK-norm, partial RoPE, and a sigmoid router. Its
 * checkpoints name the experts as Mixtral's do. */
#include "model/layers/attention.h"
#include "model/layers/embedding.h"
#include "model/layers/moe.h"

static const attention_rules attention = {
    .qk_norm = {.usual = true},
    .qk_norm_is_whole = true,
    .head_size = 128,
    .theta = 5e6,
    .rotary_key = "rotary_dim",
};

static const moe_rules moe = {
    .count_key = "num_experts",
    .width_key = "intermediate_size",
    .router = ROUTER_UNGROUPED_SIGMOID,
    .renormalize = {.usual = true},
};

static const tensor_name bias_names[] = {
    {"model.layers.@.block_sparse_moe.e_score_correction_bias", MOE_ROUTER_BIAS, AS_LINEAR},
    {"model.layers.@.mlp.e_score_correction_bias", MOE_ROUTER_BIAS, AS_LINEAR},
    {0},
};

const family minimax_m2_family = {
    .model_type = "minimax_m2",
    .epsilon = 1e-6,
    .positions = 196608,
    .draft_layers_key = "num_mtp_modules",
    .parts = {{&embedding_part, NULL, {llama_embedding_names}},
              {&attention_part, &attention, {llama_attention_names}},
              {&moe_part, &moe, {bias_names, mixtral_moe_names, qwen_moe_names}},
              {&head_part, NULL, {llama_head_names}}},
};
