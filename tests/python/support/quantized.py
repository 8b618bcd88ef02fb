"""Makes quantized checkpoints with numpy, and says what weights they stand for.

As everywhere in these tests uint16 holds bfloat16, and here uint8 holds FP8."""

import dataclasses
import functools
import re
import shutil

import numpy as np

from support.checkpoints import (
    BYTES,
    E8M0,
    WEIGHTS_FILE,
    edit_json,
    read_tensors,
    widened,
    write_json,
    write_tensors,
)

PROJECTION = re.compile(r".*(?<!weights)(_proj|_mqa|\.w\d|\.wk|\.wq_b)\.weight")
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
# A family with biases, a shared expert and a dense layer, at sizes that every library accepts.
SHAPE = {
    "family": "qwen2_moe",
    "dtype": "bfloat16",
    "hidden_size": 96,
    "intermediate_size": 160,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 32,
    "mlp_only_layers": [1],
}

_exponents, _mantissas = np.divmod(np.arange(127), 8)
FP8_SIZES = np.where(_exponents, (8 + _mantissas) * 2.0 ** (_exponents - 10), _mantissas * 2.0**-9)
FP4_SIZES = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def narrowed(values, storage):
    values = np.ascontiguousarray(values, np.float32)
    if storage in (BYTES, E8M0):  # the next power of two
        return (np.ceil(np.log2(values)) + 127).astype(np.uint8).view(storage)
    if storage == np.uint16:
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(storage)


def packed(values, axis, order=range(8)):
    values = np.moveaxis(values, axis, -1).astype(np.uint32) & 15
    values = np.pad(values, [(0, 0), (0, -values.shape[1] % 8)]).reshape(len(values), -1, 8)
    words = sum(values[..., place] << np.uint32(4 * nibble) for nibble, place in enumerate(order))
    return np.ascontiguousarray(np.moveaxis(words, -1, axis)).view(np.int32)


@dataclasses.dataclass
class Format:
    kind: str  # "fp8", "int8", "int4" or "fp4"
    spell: object  # from codes, scales and zeros to {suffix: tensor}
    config: dict
    block: tuple = (1, None)  # the outputs and inputs that share a scale; None for all
    scales: object = np.float32
    has_zeros: bool = False

    def quantize(self, weight):
        """The matrix's tensors, and the float32 weights that they stand for."""
        sides = [side or whole for side, whole in zip(self.block, weight.shape, strict=True)]

        def spread(grid):
            return grid.repeat(sides[0], 0).repeat(sides[1], 1)[: len(weight), : weight.shape[1]]

        peaks = np.abs(weight)
        for axis, side in enumerate(sides):
            peaks = np.maximum.reduceat(peaks, range(0, weight.shape[axis], side), axis)
        low, high = {"fp8": (-448, 448), "int8": (-128, 127), "int4": (0, 15)}[self.kind]
        scales = narrowed(peaks / ((high - low) / 2), self.scales)
        steps = weight / spread(widened(scales))
        zeros = np.full(peaks.shape, 8 if self.kind == "int4" else 0)
        if self.has_zeros:
            random = np.random.default_rng(weight.view(np.uint32)[0, :2])
            zeros += random.integers(-2, 3, zeros.shape)
            zeros[0, 0], zeros[-1, -1] = low, high
        if self.kind == "fp8":
            sizes = np.searchsorted(FP8_SIZES, np.abs(steps)).clip(0, 126)
            codes, levels = sizes + 128 * (steps < 0), np.copysign(FP8_SIZES[sizes], steps)
        else:
            codes = (np.rint(steps).astype(int) + spread(zeros)).clip(low, high)
            levels = codes - spread(zeros)
        members = self.spell(self, codes, scales, zeros)
        if "deq_scale" in members:
            dividends = members["deq_scale"].view(np.float32).reshape(len(codes), -1)[:, :1]
            scales = dividends / members["input_scale"]
        members = {suffix: np.ascontiguousarray(array) for suffix, array in members.items()}
        return members, levels.astype(np.float32) * spread(widened(scales))


class Fp4Format(Format):
    """`spell` has the suffixes of the codes, the scales and any global scale."""

    def quantize(self, weight):
        group, inputs = self.block[1], weight.shape[1]
        peaks = np.maximum.reduceat(np.abs(weight), range(0, inputs, group), 1) / 6
        if len(self.spell) == 2:
            stored = [narrowed(peaks, self.scales)]
            scales = widened(stored[0])
        else:
            unit = peaks.max() / np.float32(448)
            stored = [np.searchsorted(FP8_SIZES, peaks / unit).clip(0, 126).astype(np.uint8)]
            scales, divides = FP8_SIZES[stored[0]].astype(np.float32), "global" in self.spell[2]
            stored.append(np.float32([1 / unit]) if divides else np.array(unit))
            scales = scales / stored[1] if divides else scales * stored[1]
        scales = scales.repeat(group, 1)[:, :inputs]
        sizes = np.searchsorted((FP4_SIZES[1:] + FP4_SIZES[:-1]) / 2, np.abs(weight) / scales)
        codes = np.pad(sizes + 8 * (weight < 0), [(0, 0), (0, inputs % 2)]).astype(np.uint8)
        pairs = (codes[:, ::2] | codes[:, 1::2] << 4).view(BYTES)
        members = dict(zip(self.spell, [pairs, *stored], strict=True))
        return members, np.where(weight < 0, -FP4_SIZES[sizes], FP4_SIZES[sizes]) * scales


def fp8_block(_, codes, scales, zeros, name="weight_scale_inv"):
    return {"weight": codes.astype(np.uint8), name: scales}


def compressed(form, codes, scales, zeros):
    members = {"weight_scale": scales[0] if form.block == (None, None) else scales}
    if form.kind == "int4":
        members |= {"weight_packed": packed(codes, 1), "weight_shape": np.array(codes.shape)}
        return members | ({"weight_zero_point": packed(zeros, 0)} if form.has_zeros else {})
    members |= {"weight": codes.astype(np.uint8 if form.kind == "fp8" else np.int8)}
    members |= {"input_scale": np.float32([0.5])}
    return members | ({"weight_zero_point": zeros.astype(np.int8)} if form.has_zeros else {})


def ascend_dynamic(_, codes, scales, zeros):
    return {"weight": codes.astype(np.int8), "weight_scale": scales, "weight_offset": scales * 0}


def ascend_static(_, codes, scales, zeros, as_bits=False):
    divisor = np.float32([0.03 + codes[0, 0] % 7 / 100])
    dividends = scales[:, 0] * divisor
    return {
        "weight": codes.astype(np.int8),
        "deq_scale": dividends.view(np.int32).astype(np.int64) if as_bits else dividends,
        "input_scale": divisor,
        "input_offset": np.float32([3]),
        "quant_bias": (-3 * codes.sum(1)).astype(np.int32),
    }


def gptq(form, codes, scales, zeros):
    inputs, qzeros = codes.shape[1], packed(zeros.T, 1)
    if form.config.get("checkpoint_format") != "gptq_v2":  # as GPTQModel does it
        qzeros -= 0x11111111
    return {
        "qweight": packed(codes.T, 0),
        "scales": scales.T,
        "qzeros": qzeros,
        "g_idx": np.arange(inputs, dtype=np.int32) // (form.block[1] or inputs),
    }


def awq(_, codes, scales, zeros):
    qweight, qzeros = (packed(values.T, 1, AWQ_ORDER) for values in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}


def compressed_format(kind, strategy, block, scales, has_zeros=False):
    name = {"fp8": "float", "int8": "int", "int4": "pack"}[kind] + "-quantized"
    weights = {
        "num_bits": int(kind[-1]),
        "type": "float" if kind == "fp8" else "int",
        "symmetric": not has_zeros,
        "strategy": strategy,
        "group_size": block[1] if strategy == "group" else None,
        "block_structure": list(block) if strategy == "block" else None,
    }
    config = {
        "quant_method": "compressed-tensors",
        "format": name,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*mlp.gate$", "re:.*shared_expert_gate$"],
        "kv_cache_scheme": None,
        "sparsity_config": {},
    }
    return Format(kind, compressed, config, block, scales, has_zeros)


def compressed_fp4(name, strategy, group, *global_scale):
    config = compressed_format("int4", "group", (1, group), None).config
    settings = config["config_groups"]["group_0"]
    settings["weights"] |= {"type": "float", "strategy": strategy}
    settings["input_activations"] = settings["weights"]
    suffixes = "weight_packed", "weight_scale", *global_scale
    return Fp4Format(
        "fp4", suffixes, config | {"format": f"{name}-pack-quantized"}, (1, group), BYTES
    )


def gptq_format(group, sym, **more):
    config = {"quant_method": "gptq", "bits": 4, "group_size": group or -1, "sym": sym} | more
    return Format("int4", gptq, config, (1, group), np.float16, not sym)


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 64]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head"]}
# gpt-oss's, which only its stacked experts have.
MXFP4 = Fp4Format("fp4", ("blocks", "scales"), {"quant_method": "mxfp4"}, (1, 32), BYTES)
FORMATS = {
    "fp8 block": Format("fp8", fp8_block, FP8, (32, 64), np.uint16),
    "fp8 e8m0": Format(
        "fp8",
        functools.partial(fp8_block, name="scale"),
        FP8 | {"fmt": "float8_e4m3fn", "scale_fmt": "ue8m0"},
        (32, 64),
        E8M0,
    ),
    "ct fp8 tensor": compressed_format("fp8", "tensor", (None, None), np.float32),
    "ct fp8 channel": compressed_format("fp8", "channel", (1, None), np.uint16),
    "ct fp8 block": compressed_format("fp8", "block", (32, 32), np.float32),
    "ct w8a8": compressed_format("int8", "channel", (1, None), np.uint16),
    "ct w8a8 zeros": compressed_format("int8", "channel", (1, None), np.float16, True),
    "ct w4a16": compressed_format("int4", "group", (1, 32), np.uint16),
    "ct w4a16 zeros": compressed_format("int4", "group", (1, 32), np.uint16, True),
    "ascend dynamic": Format("int8", ascend_dynamic, {"kind": "W8A8_DYNAMIC"}),
    "ascend static": Format("int8", ascend_static, {"kind": "W8A8"}),
    "ascend static bits": Format(
        "int8", functools.partial(ascend_static, as_bits=True), {"kind": "W8A8"}
    ),
    "gptq": gptq_format(32, True),
    "gptq zeros": gptq_format(64, False, meta={"quantizer": ["optimum:2.0", "gptqmodel:7.7.0"]}),
    "gptq v2 rows": gptq_format(None, False, checkpoint_format="gptq_v2", desc_act=True),
    "awq": Format("int4", awq, AWQ, (1, 32), np.uint16, True),
    "ct mxfp4": compressed_fp4("mxfp4", "group", 32),
    "ct nvfp4": compressed_fp4("nvfp4", "tensor_group", 16, "weight_global_scale"),
    "modelopt nvfp4": Fp4Format(
        "fp4",
        ("weight", "weight_scale", "weight_scale_2"),
        MODELOPT | {"quant_algo": "NVFP4"},
        (1, 16),
    ),
    "modelopt fp8": Format("fp8", compressed, MODELOPT | {"quant_algo": "FP8"}, (None, None)),
}
# One for each way that a slot can hold a matrix. The first two are quantized as they are written.
SLOT_FORMATS = ["int8", "int4", "fp8 block", "ct w8a8 zeros", "ascend static", "gptq", "awq"]
SLOT_FORMATS += ["ct mxfp4", "modelopt nvfp4"]
ON_WRITE = {"int8": 1, "int4": 2}


def uneven(name, weight):
    """Experts' scales come to differ a thousandfold, while the model computes much the same."""
    if match := re.search(r"experts\.(\d+)\.(up|down)_proj", name):
        factor = np.float32(32.0 ** (int(match[1]) % 3 - 1))
        return weight * factor if match[2] == "up" else weight / factor
    return weight


@dataclasses.dataclass
class Checkpoint:
    folder: object
    options: dict  # for the engine
    modules: dict  # for each of the model's tensors, the tensors that hold it
    values: dict  # and what they stand for

    @property
    def tensors(self):
        return merged(self.modules.values())


def merged(groups):
    return {name: array for group in groups for name, array in group.items()}


def stacked_mxfp4(key, weights):
    """Floats are [experts, inputs, outputs], but blocks [experts, outputs, groups, 16]."""
    experts, inputs, outputs = weights.shape
    members, values = MXFP4.quantize(weights.swapaxes(1, 2).reshape(-1, inputs))
    return {
        f"{key}_blocks": members["blocks"].reshape(experts, outputs, -1, 16),
        f"{key}_scales": members["scales"].reshape(experts, outputs, -1),
    }, np.ascontiguousarray(values.reshape(experts, outputs, inputs).swapaxes(1, 2))


def make_checkpoint(source, folder, name, chosen=PROJECTION):
    """A name that is neither one of FORMATS nor "mxfp4" gives floats."""
    form, modules, values = FORMATS.get(name), {}, {}
    for key, array in read_tensors(source).items():
        values[key] = uneven(key, widened(array))
        modules[key] = {key: narrowed(values[key], array.dtype)}
        if name == "mxfp4" and key.endswith("_proj"):
            modules[key], values[key] = stacked_mxfp4(key, values[key])
        elif form and chosen.fullmatch(key):
            members, values[key] = form.quantize(values[key])
            modules[key] = {key.removesuffix("weight") + end: members[end] for end in members}
    made = Checkpoint(folder, {"quantization": ON_WRITE.get(name, 0)}, modules, values)
    shutil.copytree(source, folder)
    write_tensors(folder / WEIGHTS_FILE, made.tensors)
    if form and "kind" in form.config:
        kinds = {
            member: form.config["kind"] if len(members) > 1 else "FLOAT"
            for members in modules.values()
            for member in members
        }
        write_json(folder / "quant_model_description.json", kinds | {"version": "1.0.0"})
    elif form or name == "mxfp4":
        edit_json(folder / "config.json", quantization_config=(form or MXFP4).config)
    return made


class Checkpoints:
    """Makes each once. Tests must not change them."""

    def __init__(self, models, root):
        self.models, self.root, self.made = models, root, {}

    def __call__(self, name, seed=0, **changes):
        source = self.models(seed=seed, **SHAPE | changes)
        if (name, source) not in self.made:
            folder = self.root / str(len(self.made))
            self.made[name, source] = make_checkpoint(source, folder, name)
        return self.made[name, source]
