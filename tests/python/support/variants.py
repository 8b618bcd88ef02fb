"""For each family, the config options that change its arithmetic."""

from support.models import FAMILIES, present

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
WINDOW = {"use_sliding_window": True, "sliding_window": 11}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 6.0,
    "original_max_position_embeddings": 96,
}
DEFAULTS = {"rms_norm_eps": ..., "rope_theta": ..., "hidden_act": ...}


def yarn(**options):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    return {"rope_scaling": present(scaling | options)}


def layers_of(*types):
    return WINDOW | {"layer_types": list(types)}


VARIANTS = {
    "qwen3_moe": {
        "defaults": DEFAULTS | {"norm_topk_prob": ..., "head_dim": ..., "hidden_size": 84},
        "biases, tied": {"attention_bias": True, "tie_word_embeddings": True},
        "dense first and last": {"mlp_only_layers": [0, 2]},
        "sparse step": {"decoder_sparse_step": 2},
        "window in every layer": WINDOW | {"max_window_layers": 2},
        "window not enabled": {"sliding_window": 11},
        "one expert a token": {"num_experts_per_tok": 1, "norm_topk_prob": False},
        "all experts a token": {"num_experts_per_tok": 7},
        "many experts": {"num_experts": 67, "num_experts_per_tok": 8, "num_hidden_layers": 1},
        "wide": {
            "hidden_size": 531,
            "moe_intermediate_size": 275,
            "head_dim": 64,
            "num_attention_heads": 9,
            "num_key_value_heads": 1,
            "num_hidden_layers": 1,
        },
        "yarn": yarn(),
    },
    "qwen2_moe": {
        "normalised, no biases": {"norm_topk_prob": True, "qkv_bias": False},
        "dense middle": {"mlp_only_layers": [1], "tie_word_embeddings": True},
        "window in even layers": WINDOW | {"max_window_layers": 2},
        "layer types": layers_of(FULL, SLIDING, FULL),
    },
    "mixtral": {
        "defaults": DEFAULTS,
        "window": {"sliding_window": 16},
        "window of one": {"sliding_window": 1},
        "head size": {"head_dim": 10, "num_key_value_heads": 6},
    },
    "olmoe": {
        "defaults": DEFAULTS | {"num_key_value_heads": None},
        "clipped": {"clip_qkv": 0.8},
        "biases, normalised": {"attention_bias": True, "norm_topk_prob": True},
    },
    "granitemoe": {
        "defaults": DEFAULTS | {key: ... for key in FAMILIES["granitemoe"] if "num_" not in key},
        "biases, tied": {"attention_bias": True, "tie_word_embeddings": True},
    },
    "glm4_moe": {
        "defaults": DEFAULTS
        | dict.fromkeys(["n_group", "topk_group", "routed_scaling_factor", "use_qk_norm"], ...)
        | {"attention_bias": ..., "head_dim": ..., "hidden_size": 72},
        "two shared experts, no dense layer": {"n_shared_experts": 2, "first_k_dense_replace": 0},
        "not normalised, one group of many": {"norm_topk_prob": False, "topk_group": 1},
        "whole heads rotated": {"partial_rotary_factor": 1.0},
        "a fifth rotated, yarn": {"partial_rotary_factor": 0.2} | yarn(),
    },
    "deepseek_v3": {
        "defaults": DEFAULTS
        | dict.fromkeys(["n_group", "topk_group", "routed_scaling_factor", "q_lora_rank"], ...)
        | dict.fromkeys(["first_k_dense_replace", "v_head_dim", "qk_nope_head_dim"], ...)
        | {"n_routed_experts": 16, "num_hidden_layers": 4, "kv_lora_rank": ...},
        "no query rank, halves rotated": {"q_lora_rank": None, "rope_interleave": False},
        "biases, tied": {"attention_bias": True, "tie_word_embeddings": True},
        "yarn, as published": yarn(factor=40.0, mscale=1.0, mscale_all_dim=1.0),
        "many heads": {"num_attention_heads": 42, "num_key_value_heads": 42},
    },
    "glm4_moe_lite": {
        "defaults": DEFAULTS
        | dict.fromkeys(["n_group", "topk_group", "routed_scaling_factor", "q_lora_rank"], ...)
        | dict.fromkeys(["first_k_dense_replace", "v_head_dim", "qk_nope_head_dim"], ...),
        "dense middle": {"mlp_layer_types": ["sparse", "dense", "sparse"]},
    },
    "deepseek_v32": {
        "defaults": DEFAULTS | dict.fromkeys(["index_n_heads", "index_head_dim"], ...),
        "one position, yarn": {"index_topk": 1} | yarn(mscale=2.0, mscale_all_dim=0.5),
        "more picks than positions": {"index_topk": ...},
    },
    "glm_moe_dsa": {
        "defaults": DEFAULTS | dict.fromkeys(["index_n_heads", "index_topk_pattern"], ...),
        "indexer types": {"indexer_types": ["full", "shared", "shared"]},
        "every other": {"index_topk_pattern": ..., "index_topk_freq": 2, "num_hidden_layers": 4},
    },
    "minimax_m2": {"defaults": DEFAULTS | {"head_dim": ..., "rotary_dim": ...}},
    "gpt_oss": {
        "defaults": DEFAULTS | dict.fromkeys(["head_dim", "sliding_window", "swiglu_limit"], ...),
        "layer types, no biases": {
            "layer_types": [FULL, SLIDING, SLIDING],
            "attention_bias": False,
        },
        "square experts, alpha": {"intermediate_size": 84, "swiglu_alpha": 0.8},
        "yarn, as published": yarn(truncate=False),
    },
    "qwen3_5_moe": {
        "defaults": DEFAULTS
        | dict.fromkeys(["full_attention_interval", "head_dim", "linear_key_head_dim"], ...)
        | {"num_hidden_layers": 4, "num_attention_heads": 2},
        "attention first, two taps": {
            "layer_types": [FULL, LINEAR, LINEAR],
            "linear_conv_kernel_dim": 2,
        },
        "half rotated, yarn": {"partial_rotary_factor": 0.5} | yarn(),
    },
    "qwen3_5": {
        "biases, tied": {"attention_bias": True, "tie_word_embeddings": True},
        "wide values, a key head each": {"linear_value_head_dim": 70, "linear_num_key_heads": 6},
    },
    "qwen3_next": {
        "dense middle, not normalised": {"mlp_only_layers": [1], "norm_topk_prob": False},
        "one key head": {"linear_num_key_heads": 1, "linear_value_head_dim": 100},
    },
    "nemotron_h": {
        "every block, no latent": {"hybrid_override_pattern": "ME*-EM", "moe_latent_size": None},
        "dense, with biases": {
            "hybrid_override_pattern": "M-*-",
            "mlp_bias": True,
            "use_bias": True,
            "use_conv_bias": False,
        },
        "older keys": {"mamba_n_groups": 3, "mamba_d_conv": 3, "layer_norm_epsilon": ...},
    },
    "granitemoehybrid": {
        "rope, two groups": {"position_embedding_type": "rope", "mamba_n_groups": 2},
        "dense, tied": {
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "tie_word_embeddings": True,
        },
        "no attention, biases": {"layer_types": ..., "mamba_proj_bias": True, "mamba_expand": 1},
    },
    "qwen3": {
        "defaults": DEFAULTS | {"head_dim": ...},
        "biases, tied": {"attention_bias": True, "tie_word_embeddings": True},
        "window in late layers": WINDOW | {"max_window_layers": 1},
        "layer types": layers_of(SLIDING, FULL, SLIDING),
    },
    "qwen2": {
        "window in late layers": WINDOW | {"sliding_window": 17, "max_window_layers": 2},
        "window not enabled": {"sliding_window": 11, "max_window_layers": 0},
        "layer types": layers_of(SLIDING, SLIDING, FULL),
        "yarn under its old key": yarn(type="yarn", rope_type=...),
    },
    "llama": {
        "defaults": DEFAULTS | {"num_key_value_heads": ...},
        "biases": {"attention_bias": True, "mlp_bias": True},
        "head size, tied": {"head_dim": 34, "num_key_value_heads": 1, "tie_word_embeddings": True},
        "integer theta": {"rope_theta": 500000},
        "linear": {"rope_scaling": {"rope_type": "linear", "factor": 2.5}},
        "llama3": {"rope_scaling": LLAMA3},
        "yarn betas": yarn(beta_fast=8, beta_slow=0.25),
        "yarn untruncated": yarn(truncate=False),
        "yarn attention factor": yarn(attention_factor=0.8),
        "yarn mscale": yarn(mscale=2.0, mscale_all_dim=0.5),
        "yarn lone mscale": yarn(mscale=2.0),
        "yarn without an original length": yarn(original_max_position_embeddings=...),
    },
}
