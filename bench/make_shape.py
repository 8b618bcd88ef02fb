"""Writes the benchmark shape: four layers of Qwen3-30B-A3B's dimensions, with random weights.

    python bench/make_shape.py FOLDER && berth bench FOLDER

    --family       The first four layers of                            GB
    qwen3_moe      Qwen3-30B-A3B                                       5.1
    qwen3_5_moe    Qwen3.5-35B-A3B: three are Gated DeltaNet           6.9
    glm4_moe_lite  GLM-4.7-Flash: latent attention; one is dense       4.1
    gpt_oss        gpt-oss-20b, in BF16: two have a sliding window     6.8

The script holds only a few megabytes of the folder at a time.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import NormalDist
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

Config = dict[str, Any]

BENCHMARK: Config = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "torch_dtype": "bfloat16",
    "vocab_size": 16384,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}

HYBRID: Config = BENCHMARK | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "rope_theta": 1e7,
}

COMMON: Config = {
    key: BENCHMARK[key]
    for key in ("torch_dtype", "vocab_size", "num_hidden_layers", "tie_word_embeddings")
}

LATENT: Config = COMMON | {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "model_type": "glm4_moe_lite",
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_position_embeddings": 202752,
}

GPT_OSS: Config = COMMON | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1.5e5,
    "max_position_embeddings": 131072,
}

SHAPES = {
    "qwen3_moe": BENCHMARK,
    "qwen3_5_moe": HYBRID,
    "glm4_moe_lite": LATENT,
    "gpt_oss": GPT_OSS,
}

QUANTILES = 1 << 16
CHUNK_VALUES = 1 << 18

# Attention adds nearly the same vector to neighbouring tokens. Were it as large as their
# embeddings, the routers would send them all to the same experts, and the benchmark would read
# less than a trained model does.
WRITE_BACK_GAIN = 0.25


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    mean: float
    deviation: float


def is_hybrid(config: Config) -> bool:
    return bool(config["model_type"] == HYBRID["model_type"])


def is_latent(config: Config) -> bool:
    return bool(config["model_type"] == LATENT["model_type"])


def is_gpt_oss(config: Config) -> bool:
    return bool(config["model_type"] == GPT_OSS["model_type"])


def has_attention(config: Config, layer: int) -> bool:
    return bool((layer + 1) % config.get("full_attention_interval", 1) == 0)


def norm(config: Config, name: str, width: int) -> Tensor:
    """Qwen3.5 adds 1 to its norms' weights."""
    return Tensor(f"{name}.weight", (width,), 0.0 if is_hybrid(config) else 1.0, 0.05)


def matrix(name: str, outputs: int, inputs: int, gain: float = 1.0) -> Tensor:
    """A matrix whose outputs are `gain` times as large as its inputs."""
    return Tensor(f"{name}.weight", (outputs, inputs), 0.0, gain / math.sqrt(inputs))


def list_attention(config: Config, name: str) -> Iterator[Tensor]:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries = config["num_attention_heads"] * head
    keys = config["num_key_value_heads"] * head
    yield matrix(f"{name}.q_proj", queries * (2 if is_hybrid(config) else 1), hidden)
    yield matrix(f"{name}.k_proj", keys, hidden)
    yield matrix(f"{name}.v_proj", keys, hidden)
    yield norm(config, f"{name}.q_norm", head)
    yield norm(config, f"{name}.k_norm", head)
    yield matrix(f"{name}.o_proj", hidden, queries, WRITE_BACK_GAIN)


def list_delta_net(config: Config, name: str) -> Iterator[Tensor]:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    for part, outputs in {"qkv": channels, "z": values, "b": heads, "a": heads}.items():
        yield matrix(f"{name}.in_proj_{part}", outputs, hidden)
    yield Tensor(f"{name}.conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"]), 0.0, 0.5)
    yield Tensor(f"{name}.dt_bias", (heads,), 0.0, 0.3)
    yield Tensor(f"{name}.A_log", (heads,), -3.0, 1.0)
    yield Tensor(f"{name}.norm.weight", (config["linear_value_head_dim"],), 1.0, 0.05)
    yield matrix(f"{name}.out_proj", hidden, values, WRITE_BACK_GAIN)


def list_expert(name: str, width: int, hidden: int) -> Iterator[Tensor]:
    yield matrix(f"{name}.gate_proj", width, hidden)
    yield matrix(f"{name}.up_proj", width, hidden)
    yield matrix(f"{name}.down_proj", hidden, width)


def list_moe(config: Config, name: str, experts: int) -> Iterator[Tensor]:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    yield matrix(f"{name}.gate", experts, hidden)
    for expert in range(experts):
        yield from list_expert(f"{name}.experts.{expert}", width, hidden)


def list_qwen_layer(config: Config, layer: str, index: int) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    yield norm(config, f"{layer}.input_layernorm", hidden)
    if has_attention(config, index):
        yield from list_attention(config, f"{layer}.self_attn")
    else:
        yield from list_delta_net(config, f"{layer}.linear_attn")
    yield norm(config, f"{layer}.post_attention_layernorm", hidden)
    yield from list_moe(config, f"{layer}.mlp", config["num_experts"])
    if is_hybrid(config):
        yield from list_expert(
            f"{layer}.mlp.shared_expert", config["shared_expert_intermediate_size"], hidden
        )
        yield matrix(f"{layer}.mlp.shared_expert_gate", 1, hidden)


def list_latent_layer(config: Config, layer: str, index: int) -> Iterator[Tensor]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    queries, latent = config["q_lora_rank"], config["kv_lora_rank"]
    key, rotary, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    yield norm(config, f"{layer}.input_layernorm", hidden)
    name = f"{layer}.self_attn"
    yield matrix(f"{name}.q_a_proj", queries, hidden)
    yield norm(config, f"{name}.q_a_layernorm", queries)
    yield matrix(f"{name}.q_b_proj", heads * (key + rotary), queries)
    yield matrix(f"{name}.kv_a_proj_with_mqa", latent + rotary, hidden)
    yield norm(config, f"{name}.kv_a_layernorm", latent)
    yield matrix(f"{name}.kv_b_proj", heads * (key + value), latent)
    yield matrix(f"{name}.o_proj", hidden, heads * value, WRITE_BACK_GAIN)
    yield norm(config, f"{layer}.post_attention_layernorm", hidden)
    name, experts = f"{layer}.mlp", config["n_routed_experts"]
    if index < config["first_k_dense_replace"]:
        yield from list_expert(name, config["intermediate_size"], hidden)
        return
    yield from list_moe(config, name, experts)
    yield Tensor(f"{name}.gate.e_score_correction_bias", (experts,), 0.0, 0.002)
    width = config["n_shared_experts"] * config["moe_intermediate_size"]
    yield from list_expert(f"{name}.shared_experts", width, hidden)


def list_gpt_oss_layer(config: Config, layer: str, index: int) -> Iterator[Tensor]:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    heads, experts = config["num_attention_heads"], config["num_local_experts"]
    queries, keys = heads * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
    yield norm(config, f"{layer}.input_layernorm", hidden)
    yield norm(config, f"{layer}.post_attention_layernorm", hidden)
    yield Tensor(f"{layer}.self_attn.sinks", (heads,), 0.0, 1.0)
    for name, outputs, inputs, gain in [
        ("self_attn.q_proj", queries, hidden, 1),
        ("self_attn.k_proj", keys, hidden, 1),
        ("self_attn.v_proj", keys, hidden, 1),
        ("self_attn.o_proj", hidden, queries, WRITE_BACK_GAIN),
        ("mlp.router", experts, hidden, 1),
    ]:
        yield matrix(f"{layer}.{name}", outputs, inputs, gain)
        yield Tensor(f"{layer}.{name}.bias", (outputs,), 0.0, 0.02)
    for part, inputs, outputs in [("gate_up", hidden, 2 * width), ("down", width, hidden)]:
        name = f"{layer}.mlp.experts.{part}_proj"
        yield Tensor(name, (experts, inputs, outputs), 0.0, 1 / math.sqrt(inputs))
        yield Tensor(f"{name}_bias", (experts, outputs), 0.0, 0.02)


def list_tensors(config: Config) -> Iterator[Tensor]:
    hidden = config["hidden_size"]
    yield Tensor("model.embed_tokens.weight", (config["vocab_size"], hidden), 0.0, 1.0)
    others = {"glm4_moe_lite": list_latent_layer, "gpt_oss": list_gpt_oss_layer}
    list_layer = others.get(config["model_type"], list_qwen_layer)
    for index in range(config["num_hidden_layers"]):
        yield from list_layer(config, f"model.layers.{index}", index)
    yield norm(config, "model.norm", hidden)
    yield matrix("lm_head", config["vocab_size"], hidden)


def to_bfloat16(values: NDArray[np.float64]) -> NDArray[np.uint16]:
    """The bits of the nearest bfloat16, with ties to even."""
    bits = values.astype(np.float32).view(np.uint32)
    rounded: NDArray[np.uint32] = bits + 0x7FFF + (bits >> 16 & 1)
    return (rounded >> 16).astype("<u2")


def write_header(file: BinaryIO, tensors: list[Tensor]) -> None:
    entries: Config = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in tensors:
        end = offset + 2 * math.prod(tensor.shape)
        entries[tensor.name] = {
            "dtype": "BF16",
            "shape": tensor.shape,
            "data_offsets": [offset, end],
        }
        offset = end
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)


def write_values(file: BinaryIO, tensors: list[Tensor], seed: int) -> None:
    # Looking 16 random bits up in a table of quantiles is several times faster than drawing a
    # normal number and rounding it, and the table is finer than bfloat16.
    normal = NormalDist()
    quantiles = np.array([normal.inv_cdf((i + 0.5) / QUANTILES) for i in range(QUANTILES)])
    generator = np.random.default_rng(seed)
    for tensor in tensors:
        table = to_bfloat16(tensor.mean + tensor.deviation * quantiles)
        total = math.prod(tensor.shape)
        for start in range(0, total, CHUNK_VALUES):
            count = min(CHUNK_VALUES, total - start)
            file.write(table.take(generator.integers(QUANTILES, size=count, dtype=np.uint16)).data)


def write_folder(folder: Path, config: Config, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = list(list_tensors(config))
    with (folder / "model.safetensors").open("wb") as file:
        write_header(file, tensors)
        write_values(file, tensors, seed)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where to write the model")
    parser.add_argument("--family", choices=SHAPES, default="qwen3_moe", help="default: qwen3_moe")
    parser.add_argument("--config", type=Path, help="the config.json of another shape")
    parser.add_argument("--seed", type=int, default=0, help="of the weights (default: 0)")
    arguments = parser.parse_args()
    config = (
        json.loads(arguments.config.read_text()) if arguments.config else SHAPES[arguments.family]
    )
    write_folder(arguments.folder, config, arguments.seed)


if __name__ == "__main__":
    main()
