/* The language model of Kimi K2.5, which is Kimi K2's. */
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

static const tensor_name head_names[] = {
    {"language_model.lm_head.weight", HEAD_MATRIX, AS_LINEAR},
    {0},
};

/* As transformers saves it, and as its state dict has it. */
static const respelling respellings[] = {
    {"language_model.model.blocks.", "model.layers."},
    {"model.language_model.", "model."},
    {0},
};

const family kimi_k25_family = {
    .model_type = "kimi_k25",
    .text_model_type = "kimi_k2",
    .same_as = "deepseek_v3",
    .prefix = "language_model.model.",
    .respellings = respellings,
    .epsilon = 1e-6,
    .positions = 4096,
    .draft_layers_key = "num_nextn_predict_layers",
    .parts = {{&embedding_part, NULL, {llama_embedding_names}},
              {&latent_attention_part, &attention, {latent_attention_names}},
              {&moe_part, &moe, {deepseek_moe_names, qwen_moe_names}},
              {&mlp_part, NULL, {llama_mlp_names}},
              {&head_part, NULL, {head_names, llama_head_names}}},
};
