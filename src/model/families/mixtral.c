/* Mixtral. Its checkpoints have their own names for the experts; transformers uses Qwen's. */
#include "model/layers/attention.h"
#include "model/layers/embedding.h"
#include "model/layers/moe.h"

static const attention_rules attention = {
    .windows = WINDOW_ALL,
    .theta = 1e6,
};

static const moe_rules moe = {
    .count_key = "num_experts",
    .width_key = "intermediate_size",
    .renormalize = {.usual = true},
};

const family mixtral_family = {
    .model_type = "mixtral",
    .epsilon = 1e-5,
    .positions = 131072,
    .parts = {{&embedding_part, NULL, {llama_embedding_names}},
              {&attention_part, &attention, {llama_attention_names}},
              {&moe_part, &moe, {mixtral_moe_names, qwen_moe_names}},
              {&head_part, NULL, {llama_head_names}}},
};
