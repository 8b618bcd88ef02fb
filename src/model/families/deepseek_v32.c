/* DeepSeek-V3.2: DeepSeek-V3 with an indexer in every layer. */
#include "model/layers/embedding.h"
#include "model/layers/latent_attention.h"
#include "model/layers/mlp.h"
#include "model/layers/moe.h"

static const latent_rules attention = {
    .query_rank = 1536, .key_size = 128, .value_size = 128, .index_heads = 64};

static const moe_rules moe = {
    DEEPSEEK_MOE_RULES,
    .layers = MOE_AS_LISTED,
    .usual = {.dense_layers = 3, .groups = 8, .top_groups = 4, .scale = 2.5},
};

const family deepseek_v32_family = {
    .model_type = "deepseek_v32",
    .epsilon = 1e-6,
    .positions = 163840,
    .draft_layers_key = "num_nextn_predict_layers",
    .parts = {{&embedding_part, NULL, {llama_embedding_names}},
              {&latent_attention_part, &attention, {latent_attention_names}},
              {&moe_part, &moe, {deepseek_moe_names, qwen_moe_names}},
              {&mlp_part, NULL, {llama_mlp_names}},
              {&head_part, NULL, {llama_head_names}}},
};
