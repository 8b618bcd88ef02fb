/* Kimi K2, which is DeepSeek-V3 under a name of its own. */
#include "model/layers/embedding.h"
#include "model/layers/latent_attention.h"
#include "model/layers/mlp.h"
#include "model/layers/moe.h"

static const latent_rules attention = {.query_rank = 1536, .key_size = 128, .value_size = 128};

static const moe_rules moe = {
    DEEPSEEK_MOE_RULES,
    .layers = MOE_AFTER_FIRST_DENSE,
    .usual = {.dense_layers = 3, .groups = 8, .top_groups = 4, .scale = 2.5},
};

const family kimi_k2_family = {
    .model_type = "kimi_k2",
    .same_as = "deepseek_v3",
    .epsilon = 1e-6,
    .positions = 4096,
    .draft_layers_key = "num_nextn_predict_layers",
    .parts = {{&embedding_part, NULL, {llama_embedding_names}},
              {&latent_attention_part, &attention, {latent_attention_names}},
              {&moe_part, &moe, {deepseek_moe_names, qwen_moe_names}},
              {&mlp_part, NULL, {llama_mlp_names}},
              {&head_part, NULL, {llama_head_names}}},
};
