/* Nemotron-H and Nemotron 3. A layer is one norm and one block, which is always called its mixer:
 * Mamba-2, attention without RoPE, experts, or a dense MLP. No MLP or expert has a gate matrix. */
#include "model/layers/attention.h"
#include "model/layers/embedding.h"
#include "model/layers/mamba2.h"
#include "model/layers/mlp.h"
#include "model/layers/moe.h"

static const mamba_rules mamba = {
    .heads = {"mamba_num_heads", NULL, 128},
    .groups = {"n_groups", "mamba_n_groups", 8},
    .state_size = {"ssm_state_size", NULL, 128},
    .taps = {"conv_kernel", "mamba_d_conv", 4},
    .head_size = {"mamba_head_dim", NULL, 64},
    .conv_bias_key = "use_conv_bias",
    .bias = {"use_bias", false},
};

static const attention_rules attention = {.positions = POSITION_NONE, .head_size = 128};

static const moe_rules moe = {
    .count_key = "n_routed_experts",
    .width_key = "moe_intermediate_size",
    .router = ROUTER_SIGMOID,
    .renormalize = {"norm_topk_prob", true},
    .shared = SHARED_UNGATED,
    .shared_width_key = "moe_shared_expert_intermediate_size",
    .activation = ACTIVATION_RELU2,
    .latent_key = "moe_latent_size",
};

static const mlp_rules mlp = {.bias = {"mlp_bias", false}, .is_relu2 = true};

static const tensor_name embedding_names[] = {
    {"model.embeddings.weight", EMBEDDING_TABLE, AS_LINEAR},
    {0},
};

static const tensor_name mamba_names[] = {
    {"model.layers.@.norm.weight", MAMBA_NORM, AS_LINEAR},
    MAMBA_NAMES("model.layers.@.mixer"),
    {0},
};

static const tensor_name attention_names[] = {
    {"model.layers.@.norm.weight", ATTENTION_NORM, AS_LINEAR},
    {"model.layers.@.mixer.q_proj.weight", ATTENTION_QUERY, AS_LINEAR},
    {"model.layers.@.mixer.k_proj.weight", ATTENTION_KEY, AS_LINEAR},
    {"model.layers.@.mixer.v_proj.weight", ATTENTION_VALUE, AS_LINEAR},
    {"model.layers.@.mixer.o_proj.weight", ATTENTION_OUTPUT, AS_LINEAR},
    {0},
};

static const tensor_name moe_names[] = {
    {"model.layers.@.norm.weight", MOE_NORM, AS_LINEAR},
    {"model.layers.@.mixer.gate.weight", MOE_ROUTER, AS_LINEAR},
    {"model.layers.@.mixer.gate.e_score_correction_bias", MOE_ROUTER_BIAS, AS_LINEAR},
    {"model.layers.@.mixer.shared_experts.up_proj.weight", MOE_SHARED_UP, AS_LINEAR},
    {"model.layers.@.mixer.shared_experts.down_proj.weight", MOE_SHARED_DOWN, AS_LINEAR},
    {"model.layers.@.mixer.fc1_latent_proj.weight", MOE_TO_LATENT, AS_LINEAR},
    {"model.layers.@.mixer.fc2_latent_proj.weight", MOE_FROM_LATENT, AS_LINEAR},
    {"model.layers.@.mixer.experts.#.up_proj.weight", MOE_EXPERT_UP, AS_LINEAR},
    {"model.layers.@.mixer.experts.#.down_proj.weight", MOE_EXPERT_DOWN, AS_LINEAR},
    {"model.layers.@.mixer.experts.up_proj", MOE_EXPERT_UP, AS_STACKED_EXPERTS},
    {"model.layers.@.mixer.experts.down_proj", MOE_EXPERT_DOWN, AS_STACKED_EXPERTS},
    {0},
};

static const tensor_name mlp_names[] = {
    {"model.layers.@.norm.weight", MLP_NORM, AS_LINEAR},
    {"model.layers.@.mixer.up_proj.weight", MLP_UP, AS_LINEAR},
    {"model.layers.@.mixer.down_proj.weight", MLP_DOWN, AS_LINEAR},
    {"model.layers.@.mixer.up_proj.bias", MLP_UP_BIAS, AS_LINEAR},
    {"model.layers.@.mixer.down_proj.bias", MLP_DOWN_BIAS, AS_LINEAR},
    {0},
};

static const tensor_name head_names[] = {
    {"model.norm_f.weight", HEAD_NORM, AS_LINEAR},
    {"lm_head.weight", HEAD_MATRIX, AS_LINEAR},
    {0},
};

const family nemotron_h_family = {
    .model_type = "nemotron_h",
    .prefix = "backbone.",
    .layers = LAYERS_OF_ONE_BLOCK,
    .epsilon_key = "layer_norm_epsilon",
    .epsilon = 1e-5,
    .positions = 4096,
    .parts = {{&embedding_part, NULL, {embedding_names}},
              {&mamba2_part, &mamba, {mamba_names}},
              {&attention_part, &attention, {attention_names}},
              {&moe_part, &moe, {moe_names}},
              {&mlp_part, &mlp, {mlp_names}},
              {&head_part, NULL, {head_names}}},
};
