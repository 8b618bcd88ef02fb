/* GLM-4.7-Flash: DeepSeek-V3's layers, with wider heads. */
#include "model/layers/embedding.h"
#include "model/layers/latent_attention.h"
#include "model/layers/mlp.h"
#include "model/layers/moe.h"

static const latent_rules attention = {.query_rank = 768, .key_size = 192, .value_size = 256};

static const moe_rules moe = {
    DEEPSEEK_MOE_RULES,
    .layers = MOE_AS_LISTED,
    .usual = {.scale = 1.8},
};

const family glm4_moe_lite_family = {
    .model_type = "glm4_moe_lite",
    .epsilon = 1e-5,
    .positions = 202752,
    .draft_layers_key = "num_nextn_predict_layers",
    .parts = {{&embedding_part, NULL, {llama_embedding_names}},
              {&latent_attention_part, &attention, {latent_attention_names}},
              {&moe_part, &moe, {deepseek_moe_names, qwen_moe_names}},
              {&mlp_part, NULL, {llama_mlp_names}},
              {&head_part, NULL, {llama_head_names}}},
};
