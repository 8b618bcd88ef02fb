"""Writes a BF16 Hugging Face folder as a GGUF file for token ids, without a tokenizer."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf_families import FAMILIES, Bits, rename, widened
from make_shape import Config


@dataclass(frozen=True)
class Sizes:
    """The bytes of a model's weights, by how much of them a step reads."""

    dense: float
    experts: float
    unread: float  # an embedding table that is not also the head
    parameters: int

    @property
    def bits_per_weight(self) -> float:
        return 8 * (self.dense + self.experts + self.unread) / self.parameters


def read_config(folder: Path) -> Config:
    config: Config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    if config.get("model_type") not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise ValueError(f"{folder} is {config.get('model_type')}, but only {known} are converted")
    derived = {
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        "num_experts": config.get("num_local_experts", config.get("n_routed_experts")),
        "rope_theta": (config.get("rope_parameters") or {}).get("rope_theta"),
    }
    return derived | {key: value for key, value in config.items() if value is not None}


def map_tensors(folder: Path) -> dict[str, Bits]:
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        file = np.memmap(path, np.uint8, "r")
        start = 8 + int.from_bytes(file[:8].tobytes(), "little")
        header = json.loads(file[8:start].tobytes())
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] != "BF16":
                raise ValueError(f"{name} in {path} is {entry['dtype']}, but must be BF16")
            begin, end = entry["data_offsets"]
            tensors[name] = file[start + begin : start + end].view("<u2").reshape(entry["shape"])
    if not tensors:
        raise ValueError(f"{folder} has no safetensors file")
    return tensors


def describe(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    FAMILIES[config["model_type"]].describe(writer, config)


def is_float32(name: str) -> bool:
    """Norms, routers and the like, as in the files that the peers' own converters write."""
    return name.endswith(
        ("_norm", ".bias", "sinks", "ffn_gate_inp", "inp_shexp", "ssm_conv1d", "ssm_a")
    )


def write_gguf(folder: Path, path: Path) -> None:
    config = read_config(folder)
    tensors = dict(rename(config, map_tensors(folder)))
    writer = gguf.GGUFWriter(path, FAMILIES[config["model_type"]].architecture)
    describe(writer, config)
    for name, tensor in tensors.items():
        shape = (len(tensor), *tensor[0].shape)
        kind = gguf.GGMLQuantizationType["F32" if is_float32(name) else "BF16"]
        dtype = np.dtype("<u4" if is_float32(name) else "<u2")
        size = math.prod(shape) * dtype.itemsize
        ending = "" if name.endswith((".bias", "ssm_a")) else ".weight"
        writer.add_tensor_info(name + ending, shape, dtype, size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tensors.items():
        bits = np.ascontiguousarray(tensor)
        writer.write_tensor_data(widened(bits) if is_float32(name) else bits)
    writer.close()


def add_up(sizes: dict[str, int], parameters: int) -> Sizes:
    experts = sum(size for name, size in sizes.items() if "_exps" in name)
    unread = sizes["token_embd"] if "output" in sizes else 0
    return Sizes(sum(sizes.values()) - experts - unread, experts, unread, parameters)


def measure_gguf(path: Path) -> Sizes:
    tensors = gguf.GGUFReader(path).tensors
    sizes = {tensor.name.removesuffix(".weight"): int(tensor.n_bytes) for tensor in tensors}
    return add_up(sizes, sum(int(tensor.n_elements) for tensor in tensors))


def measure_folder(folder: Path, value_bytes: int) -> Sizes:
    tensors = rename(read_config(folder), map_tensors(folder))
    counts = {name: len(tensor) * tensor[0].size for name, tensor in tensors}
    sizes = {name: count * value_bytes for name, count in counts.items()}
    return add_up(sizes, sum(counts.values()))
