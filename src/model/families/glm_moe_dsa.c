/* GLM-5 and its successors: DeepSeek-V3.2's layers, some of which may share an indexer. */
#include "model/layers/embedding.h"
#include "model/layers/latent_attention.h"
#include "model/layers/mlp.h"
#include "model/layers/moe.h"

static const latent_rules attention = {
    .query_rank = 2048,
    .key_size = 192,
    .value_size = 256,
    .index_heads = 32,
    .index_turns_neighbours = true,
    .shares_picks = true,
};

static const moe_rules moe = {
    DEEPSEEK_MOE_RULES,
    .layers = MOE_AS_LISTED,
    .usual = {.dense_layers = 3, .scale = 2.5},
};

const family glm_moe_dsa_family = {
    .model_type = "glm_moe_dsa",
    .epsilon = 1e-5,
    .positions = 202752,
    .draft_layers_key = "num_nextn_predict_layers",
    .parts = {{&embedding_part, NULL, {llama_embedding_names}},
              {&latent_attention_part, &attention, {latent_attention_names}},
              {&moe_part, &moe, {deepseek_moe_names, qwen_moe_names}},
              {&mlp_part, NULL, {llama_mlp_names}},
              {&head_part, NULL, {llama_head_names}}},
};
