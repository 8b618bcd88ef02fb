"""Each family's tensors and settings, as a GGUF file names and arranges them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gguf
import numpy as np
from make_shape import Config, has_attention, is_hybrid
from numpy.typing import NDArray

Bits = NDArray[Any]  # uint16 holds bfloat16; a few small tensors are float32
Layer = dict[str, Bits]  # by the names of the checkpoint, without the layer's prefix or ".weight"
Block = dict[str, Bits | list[Bits]]  # a list is of experts, which are stacked as they are written

PROJECTIONS = ("gate", "up", "down")


def pair_rotary_rows(matrix: Bits, head: int) -> Bits:
    """Granite's RoPE turns rows i and i + head / 2 together; in GGUF it turns neighbours."""
    return matrix.reshape(-1, 2, head // 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


def widened(tensor: Bits) -> Bits:
    return tensor if tensor.dtype == np.float32 else (tensor.astype("<u4") << 16).view("<f4")


def rename_delta_net(config: Config, layer: Layer) -> Block:
    """In GGUF, value head j has key head j modulo the key heads, and not j divided by the ratio."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    head_order = np.arange(heads).reshape(key_heads, -1).T.ravel()
    values = (
        np.arange(heads * config["linear_value_head_dim"]).reshape(heads, -1)[head_order].ravel()
    )
    keys = 2 * key_heads * config["linear_key_head_dim"]
    channels = np.concatenate([np.arange(keys), keys + values])
    return {
        "attn_qkv": layer["linear_attn.in_proj_qkv"][channels],
        "attn_gate": layer["linear_attn.in_proj_z"][values],
        "ssm_beta": layer["linear_attn.in_proj_b"][head_order],
        "ssm_alpha": layer["linear_attn.in_proj_a"][head_order],
        "ssm_conv1d": widened(layer["linear_attn.conv1d"][channels, 0]),
        "ssm_dt.bias": widened(layer["linear_attn.dt_bias"][head_order]),
        "ssm_a": -np.exp(widened(layer["linear_attn.A_log"][head_order])),
        "ssm_norm": layer["linear_attn.norm"],
        "ssm_out": layer["linear_attn.out_proj"][:, values],
    }


def norm(config: Config, tensor: Bits) -> Bits:
    return 1 + widened(tensor) if is_hybrid(config) else tensor


def rename_moe(config: Config, layer: Layer) -> Block:
    experts = range(config["num_experts"])
    block: Block = {"ffn_gate_inp": layer["mlp.gate"]}
    for part in PROJECTIONS:
        block[f"ffn_{part}_exps"] = [layer[f"mlp.experts.{i}.{part}_proj"] for i in experts]
    return block


def rename_qwen(config: Config, layer: Layer, index: int) -> Block:
    block = rename_moe(config, layer)
    second_norm = "post_attention_norm" if is_hybrid(config) else "ffn_norm"
    block[second_norm] = norm(config, layer["post_attention_layernorm"])
    if has_attention(config, index):
        block |= {f"attn_{part}": layer[f"self_attn.{part}_proj"] for part in "qkv"}
        block["attn_output"] = layer["self_attn.o_proj"]
        for part in "qk":
            block[f"attn_{part}_norm"] = norm(config, layer[f"self_attn.{part}_norm"])
    else:
        block |= rename_delta_net(config, layer)
    if is_hybrid(config):
        block["ffn_gate_inp_shexp"] = widened(layer["mlp.shared_expert_gate"][0])
        for part in PROJECTIONS:
            block[f"ffn_{part}_shexp"] = layer[f"mlp.shared_expert.{part}_proj"]
    return block


def rename_granite(config: Config, layer: Layer, index: int) -> Block:
    gate, up = np.split(layer["block_sparse_moe.input_linear"], 2, axis=1)
    return {
        "attn_q": pair_rotary_rows(layer["self_attn.q_proj"], config["head_dim"]),
        "attn_k": pair_rotary_rows(layer["self_attn.k_proj"], config["head_dim"]),
        "attn_v": layer["self_attn.v_proj"],
        "attn_output": layer["self_attn.o_proj"],
        "ffn_norm": layer["post_attention_layernorm"],
        "ffn_gate_inp": layer["block_sparse_moe.router.layer"],
        "ffn_gate_exps": gate,
        "ffn_up_exps": up,
        "ffn_down_exps": layer["block_sparse_moe.output_linear"],
    }


def rename_latent(config: Config, layer: Layer, index: int) -> Block:
    """kv_b_proj is split by head, and its key rows are transposed for absorption."""
    heads = layer["self_attn.kv_b_proj"].reshape(
        config["num_attention_heads"], -1, config["kv_lora_rank"]
    )
    keys, values = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
    block: Block = {
        "attn_q_a": layer["self_attn.q_a_proj"],
        "attn_q_a_norm": layer["self_attn.q_a_layernorm"],
        "attn_q_b": layer["self_attn.q_b_proj"],
        "attn_kv_a_mqa": layer["self_attn.kv_a_proj_with_mqa"],
        "attn_kv_a_norm": layer["self_attn.kv_a_layernorm"],
        "attn_k_b": keys.swapaxes(1, 2),
        "attn_v_b": values,
        "attn_output": layer["self_attn.o_proj"],
        "ffn_norm": layer["post_attention_layernorm"],
    }
    if index < config["first_k_dense_replace"]:
        return block | {f"ffn_{part}": layer[f"mlp.{part}_proj"] for part in PROJECTIONS}
    block["exp_probs_b.bias"] = layer["mlp.gate.e_score_correction_bias"]
    for part in PROJECTIONS:
        block[f"ffn_{part}_shexp"] = layer[f"mlp.shared_experts.{part}_proj"]
    return block | rename_moe(config, layer)


def rename_gpt_oss(config: Config, layer: Layer, index: int) -> Block:
    """The checkpoint's experts are transposed, with the gate's and the up's outputs in turn."""
    block: Block = {
        "post_attention_norm": layer["post_attention_layernorm"],
        "attn_sinks": layer["self_attn.sinks"],
    }
    linears = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
    linears |= {"attn_output": "self_attn.o_proj", "ffn_gate_inp": "mlp.router"}
    for name, source in linears.items():
        block[name], block[f"{name}.bias"] = layer[source], layer[f"{source}.bias"]
    for part, source, outputs in [
        ("gate", "gate_up", slice(0, None, 2)),
        ("up", "gate_up", slice(1, None, 2)),
        ("down", "down", slice(None)),
    ]:
        block[f"ffn_{part}_exps"] = layer[f"mlp.experts.{source}_proj"].swapaxes(1, 2)[:, outputs]
        block[f"ffn_{part}_exps.bias"] = layer[f"mlp.experts.{source}_proj_bias"][:, outputs]
    return block


def describe_heads(writer: gguf.GGUFWriter, kv_heads: int, key: int, value: int) -> None:
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(key)
    writer.add_value_length(value)


def describe_plain_heads(writer: gguf.GGUFWriter, config: Config) -> None:
    describe_heads(writer, config["num_key_value_heads"], config["head_dim"], config["head_dim"])


def describe_qwen(writer: gguf.GGUFWriter, config: Config) -> None:
    describe_plain_heads(writer, config)
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def describe_hybrid(writer: gguf.GGUFWriter, config: Config) -> None:
    describe_qwen(writer, config)
    pairs = int(config["head_dim"] * config["partial_rotary_factor"]) // 2
    writer.add_rope_dimension_count(2 * pairs)
    writer.add_rope_dimension_sections([(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0])
    writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def describe_granite(writer: gguf.GGUFWriter, config: Config) -> None:
    describe_plain_heads(writer, config)
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def describe_latent(writer: gguf.GGUFWriter, config: Config) -> None:
    latent, rotary = config["kv_lora_rank"], config["qk_rope_head_dim"]
    describe_heads(writer, 1, latent + rotary, latent)
    writer.add_key_length_mla(config["qk_nope_head_dim"] + rotary)
    writer.add_value_length_mla(config["v_head_dim"])
    writer.add_rope_dimension_count(rotary)
    writer.add_q_lora_rank(config["q_lora_rank"])
    writer.add_kv_lora_rank(latent)
    writer.add_leading_dense_block_count(config["first_k_dense_replace"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_shared_count(config["n_shared_experts"])
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    writer.add_expert_weights_norm(config["norm_topk_prob"])
    writer.add_expert_weights_scale(config["routed_scaling_factor"])


def describe_gpt_oss(writer: gguf.GGUFWriter, config: Config) -> None:
    describe_plain_heads(writer, config)
    writer.add_expert_feed_forward_length(config["intermediate_size"])
    writer.add_sliding_window(config["sliding_window"])
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(32.0)
    writer.add_rope_scaling_orig_ctx_len(4096)


class Family(NamedTuple):
    architecture: str
    rename_layer: Callable[[Config, Layer, int], Block]
    describe: Callable[[gguf.GGUFWriter, Config], None]


FAMILIES = {
    "qwen3_moe": Family("qwen3moe", rename_qwen, describe_qwen),
    "qwen3_5_moe_text": Family("qwen35moe", rename_qwen, describe_hybrid),
    "granitemoe": Family("granitemoe", rename_granite, describe_granite),
    "glm4_moe_lite": Family("deepseek2", rename_latent, describe_latent),
    "gpt_oss": Family("gpt-oss", rename_gpt_oss, describe_gpt_oss),
}


def rename(config: Config, source: dict[str, Bits]) -> Iterator[tuple[str, Bits | list[Bits]]]:
    yield "token_embd", source["model.embed_tokens.weight"]
    yield "output_norm", norm(config, source["model.norm.weight"])
    if not config.get("tie_word_embeddings"):
        yield "output", source["lm_head.weight"]
    for index in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{index}."
        layer = {
            name.removeprefix(prefix).removesuffix(".weight"): tensor
            for name, tensor in source.items()
            if name.startswith(prefix)
        }
        block = FAMILIES[config["model_type"]].rename_layer(config, layer, index)
        block["attn_norm"] = norm(config, layer["input_layernorm"])
        yield from ((f"blk.{index}.{name}", tensor) for name, tensor in block.items())
