"""Reads, writes and alters model folders with numpy alone, so that files can be broken at will."""

import json
import re
import struct
from pathlib import Path

import numpy as np

STORAGE = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32, "I8": np.int8, "F64": float}
# uint8 stands for FP8, so the other types of one byte get dtypes of their own.
BYTES, E8M0 = np.dtype([("byte", "u1")]), np.dtype([("exponent", "u1")])
STORAGE |= {"F8_E4M3": np.uint8, "I32": np.int32, "I64": np.int64, "U8": BYTES, "F8_E8M0": E8M0}
DTYPE_NAMES = {np.dtype(storage): name for name, storage in STORAGE.items()}
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5e' * 32}\nsize 987654\n"
REMOVED = object()


def header_for(tensors):
    header, offset = {}, 0
    for name, array in tensors.items():
        header[name] = {
            "dtype": DTYPE_NAMES[array.dtype],
            "shape": list(array.shape),
            "data_offsets": [offset, offset + array.nbytes],
        }
        offset += array.nbytes
    return header


def framed(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def serialized(tensors):
    return framed(header_for(tensors)) + b"".join(array.tobytes() for array in tensors.values())


def write_tensors(path, tensors, header=None):
    with open(path, "wb") as file:
        file.write(framed(header_for(tensors) if header is None else header))
        for array in tensors.values():
            file.write(array.tobytes())


def read_tensors(folder):
    tensors = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        content = path.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        for name, entry in json.loads(content[8:start]).items():
            if name != "__metadata__":
                begin, end = (start + offset for offset in entry["data_offsets"])
                array = np.frombuffer(content[begin:end], STORAGE[entry["dtype"]])
                tensors[name] = array.reshape(entry["shape"])
    return tensors


def write_shards(folder, tensors, count=3):
    """Deals the tensors out in turn, so that every layer and expert spans the shards."""
    (folder / WEIGHTS_FILE).unlink(missing_ok=True)
    paths = [folder / f"part-{index}.safetensors" for index in range(count)]
    weight_map = {}
    for index, path in enumerate(paths):
        shard = dict(list(tensors.items())[index::count])
        write_tensors(path, shard)
        weight_map |= dict.fromkeys(shard, path.name)
    write_json(folder / INDEX_FILE, {"metadata": {}, "weight_map": weight_map})
    return paths


def read_json(path):
    return json.loads(path.read_text())


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2))
    return path


def edit_json(path, **changes):
    merged = read_json(path) | changes
    write_json(path, {key: value for key, value in merged.items() if value is not REMOVED})


def without(tensors, *names):
    assert set(names) <= set(tensors)
    return {name: array for name, array in tensors.items() if name not in names}


def widened(array):
    if array.dtype in (BYTES, E8M0):
        return np.ldexp(np.float32(1), array.view(np.uint8).astype(np.int32) - 127)
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32)


def spoiled(array, value=np.nan, at=-1):
    array = widened(array)
    array.flat[at] = value
    return array


def fused(tensors):
    """Experts that are one by one on disk, as a transformers state_dict holds them."""
    result, layers = {}, {}
    for name, array in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)_proj\.(weight|bias)", name):
            part = match[3] if match[4] == "weight" else f"{match[3]}_proj_bias"
            layers.setdefault(match[1], {}).setdefault(int(match[2]), {})[part] = array
        else:
            result[name] = array
    for prefix, by_index in layers.items():
        experts = [by_index[index] for index in range(len(by_index))]
        if "gate_up" in experts[0]:  # gpt-oss's, whose matrices are [inputs, outputs]
            for part in experts[0]:
                name = f"{prefix}.{part}" + ("" if part.endswith("bias") else "_proj")
                result[name] = np.ascontiguousarray([expert[part].T for expert in experts])
            continue
        if "gate" in experts[0]:
            gate_ups = [np.concatenate([expert["gate"], expert["up"]]) for expert in experts]
            result[f"{prefix}.gate_up_proj"] = np.stack(gate_ups)
        else:
            result[f"{prefix}.up_proj"] = np.stack([expert["up"] for expert in experts])
        result[f"{prefix}.down_proj"] = np.stack([expert["down"] for expert in experts])
    return result


def shuffled(tensors, seed):
    items = list(tensors.items())
    return dict(items[index] for index in np.random.default_rng(seed).permutation(len(items)))


def buckets(tensors, size):
    items = list(tensors.items())
    return [dict(items[start : start + size]) for start in range(0, len(items), size)]
