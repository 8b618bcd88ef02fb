/* GLM-4.5, 4.6 and 4.7: DeepSeek-V3's experts behind ordinary attention, which rotates half of each
 * head. */
#include "model/layers/attention.h"
#include "model/layers/embedding.h"
#include "model/layers/mlp.h"
#include "model/layers/moe.h"

static const attention_rules attention = {
    .qkv_bias = {"attention_bias", false},
    .qk_norm = {"use_qk_norm", false},
    .theta = 1e4,
    .rotary_fraction = 0.5,
};

static const moe_rules moe = {DEEPSEEK_MOE_RULES, .layers = MOE_AFTER_FIRST_DENSE};

const family glm4_moe_family = {
    .model_type = "glm4_moe",
    .epsilon = 1e-5,
    .positions = 131072,
    .draft_layers_key = "num_nextn_predict_layers",
    .parts = {{&embedding_part, NULL, {llama_embedding_names}},
              {&attention_part, &attention, {llama_attention_names}},
              {&moe_part, &moe, {deepseek_moe_names, qwen_moe_names}},
              {&mlp_part, NULL, {llama_mlp_names}},
              {&head_part, NULL, {llama_head_names}}},
};
