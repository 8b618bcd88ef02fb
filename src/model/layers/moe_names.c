/* The names of the experts' tensors that several families share. */
#include "model/layers/moe.h"

const tensor_name qwen_moe_names[] = {
    {"model.layers.@.post_attention_layernorm.weight", MOE_NORM, AS_LINEAR},
    {"model.layers.@.mlp.gate.weight", MOE_ROUTER, AS_LINEAR},
    {"model.layers.@.mlp.experts.#.gate_proj.weight", MOE_EXPERT_GATE, AS_LINEAR},
    {"model.layers.@.mlp.experts.#.up_proj.weight", MOE_EXPERT_UP, AS_LINEAR},
    {"model.layers.@.mlp.experts.#.down_proj.weight", MOE_EXPERT_DOWN, AS_LINEAR},
    {"model.layers.@.mlp.experts.gate_up_proj", MOE_EXPERT_GATE, AS_STACKED_GATE_UP},
    {"model.layers.@.mlp.experts.down_proj", MOE_EXPERT_DOWN, AS_STACKED_EXPERTS},
    {0},
};

const tensor_name qwen_shared_expert_names[] = {
    {"model.layers.@.mlp.shared_expert.gate_proj.weight", MOE_SHARED_GATE, AS_LINEAR},
    {"model.layers.@.mlp.shared_expert.up_proj.weight", MOE_SHARED_UP, AS_LINEAR},
    {"model.layers.@.mlp.shared_expert.down_proj.weight", MOE_SHARED_DOWN, AS_LINEAR},
    {"model.layers.@.mlp.shared_expert_gate.weight", MOE_SHARED_SCORE, AS_LINEAR},
    {0},
};

const tensor_name deepseek_moe_names[] = {
    {"model.layers.@.mlp.gate.e_score_correction_bias", MOE_ROUTER_BIAS, AS_LINEAR},
    {"model.layers.@.mlp.shared_experts.gate_proj.weight", MOE_SHARED_GATE, AS_LINEAR},
    {"model.layers.@.mlp.shared_experts.up_proj.weight", MOE_SHARED_UP, AS_LINEAR},
    {"model.layers.@.mlp.shared_experts.down_proj.weight", MOE_SHARED_DOWN, AS_LINEAR},
    {0},
};

const tensor_name mixtral_moe_names[] = {
    {"model.layers.@.block_sparse_moe.gate.weight", MOE_ROUTER, AS_LINEAR},
    {"model.layers.@.block_sparse_moe.experts.#.w1.weight", MOE_EXPERT_GATE, AS_LINEAR},
    {"model.layers.@.block_sparse_moe.experts.#.w3.weight", MOE_EXPERT_UP, AS_LINEAR},
    {"model.layers.@.block_sparse_moe.experts.#.w2.weight", MOE_EXPERT_DOWN, AS_LINEAR},
    {0},
};

const tensor_name granite_moe_names[] = {
    {"model.layers.@.block_sparse_moe.router.layer.weight", MOE_ROUTER, AS_LINEAR},
    {"model.layers.@.block_sparse_moe.input_linear.weight", MOE_EXPERT_GATE, AS_STACKED_GATE_UP},
    {"model.layers.@.block_sparse_moe.output_linear.weight", MOE_EXPERT_DOWN, AS_STACKED_EXPERTS},
    {"model.layers.@.block_sparse_moe.router.weight", MOE_ROUTER, AS_LINEAR},
    {"model.layers.@.block_sparse_moe.experts.gate_up_proj", MOE_EXPERT_GATE, AS_STACKED_GATE_UP},
    {"model.layers.@.block_sparse_moe.experts.down_proj", MOE_EXPERT_DOWN, AS_STACKED_EXPERTS},
    {0},
};
