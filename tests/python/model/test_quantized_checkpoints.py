"""Stored codes, scales and zero points are kept exactly, or the checkpoint is refused by name."""

import copy
import re
import shutil

import numpy as np
import pytest
from support.checkpoints import (
    INDEX_FILE,
    WEIGHTS_FILE,
    fused,
    serialized,
    shuffled,
    spoiled,
    widened,
    without,
    write_json,
    write_shards,
)
from support.engine import Dtype, State, inspect
from support.models import EXPERTS, VOCABULARY, Transformers, libraries, log_softmax
from support.native import Status
from support.quantized import (
    AWQ,
    FORMATS,
    FP8,
    MODELOPT,
    PROJECTION,
    SHAPE,
    make_checkpoint,
    merged,
    narrowed,
    packed,
)
from support.traffic import (
    answers,
    condition,
    distributions,
    fresh,
    prompt_of,
    refused,
    send,
    submit,
)

QUERY = "model.layers.0.self_attn.q_proj."
EXPERT = "model.layers.2.mlp.experts.5.down_proj."
AWKWARD = {
    "family": "qwen3_moe",
    "hidden_size": 531,
    "moe_intermediate_size": 275,
    "head_dim": 18,
    "num_experts": 3,
    "num_hidden_layers": 1,
    "mlp_only_layers": [],
}


def assert_holds(engine, values):
    assert set(engine.names()) == set(values)
    for name, expected in values.items():
        assert np.array_equal(engine.read(name, Dtype.FLOAT32), expected), name


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_is_what_its_codes_stand_for_at_any_size(start, quantized, name):
    made = quantized(name, **AWKWARD)
    assert_holds(start(made.folder, threads=2), made.values)


@pytest.mark.parametrize("name", [name for name in FORMATS if re.match("ct (w|fp8)", name)])
def test_compressed_tensors_itself_reads_the_same_weights(start, quantized, name):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    torch, _ = libraries()
    made, config = quantized(name), QuantizationConfig.model_validate(FORMATS[name].config)
    compressor, engine = BaseCompressor.get_value_from_registry(config.format), start(made.folder)
    matrices = {key: members for key, members in made.modules.items() if len(members) > 1}
    assert len(matrices) > 60
    for key, members in matrices.items():
        state = {}
        for member, array in members.items():  # float32 scales, so that the library can't round
            tensor = torch.tensor(widened(array) if member.endswith("scale") else array)
            is_fp8 = tensor.dtype == torch.uint8
            state[member.split(".")[-1]] = tensor.view(torch.float8_e4m3fn) if is_fp8 else tensor
        expected = compressor.decompress(state, config.config_groups["group_0"])["weight"]
        assert np.array_equal(engine.read(key), expected.numpy()), key


def test_transformers_itself_reads_the_same_fp8_weights(start, quantized):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    torch, _ = libraries()
    sizes = {"hidden_size": 192, "intermediate_size": 128, "shared_expert_intermediate_size": 64}
    made = quantized("fp8 block", **sizes)  # the library takes only whole blocks
    engine, keys = start(made.folder), [key for key in made.values if PROJECTION.fullmatch(key)]
    assert len(keys) > 60
    for key in keys:
        state = {
            "weight": torch.tensor(made.tensors[key]).view(torch.float8_e4m3fn),
            "weight_scale_inv": torch.tensor(widened(made.tensors[key + "_scale_inv"])),
        }
        expected = Fp8Dequantize(None).convert(state)["weight"]
        assert np.array_equal(engine.read(key), expected.numpy()), key


# Eight outputs by eight inputs, and the words that each library packed them into.
TILE_CODES = (np.arange(64).reshape(8, 8) ** 2 // 5 + np.arange(8)) % 16
TILE_ZEROS = np.array([3, 0, 0, 1, 15, 0, 9, 0])
GPTQ_WORDS = "0DA74210 4D60B61C 06D4B2A3 7AD049E3 766789AC 0DA74210 4D60B61C 06D4B2A3"
LIBRARY_WORDS = {
    "gptqmodel 7.7.0": ("gptq zeros", GPTQ_WORDS, "F7FDFEF2"),
    "gptqmodel 7.7.0, v2": ("gptq v2 rows", GPTQ_WORDS, "090F1003"),
    "autoawq 0.2.9": (
        "awq",
        "303CCC30 A1E11AA1 22966922 B44BB8B4 47000747 DAD666DA 6DADD66D 00744700",
        "00109F03",
    ),
}


@pytest.mark.parametrize("library", LIBRARY_WORDS)
def test_words_that_a_library_packed_are_read_as_it_meant_them(start, quantized, library):
    name, codes, zeros = LIBRARY_WORDS[library]
    made = quantized(name)
    words = np.uint32([int(word, 16) for word in [*codes.split(), zeros]]).view(np.int32)
    members = made.modules[QUERY + "weight"]
    qweight, qzeros, scales = (members[QUERY + end] for end in ("qweight", "qzeros", "scales"))
    tiled = np.tile(words[:8, None], (12, 12)) if name == "awq" else np.tile(words[:8], (12, 12))
    assert tiled.shape == qweight.shape
    engine = start(made.folder)
    engine.patch(
        members
        | {
            QUERY + "qweight": tiled,
            QUERY + "qzeros": np.full_like(qzeros, words[8]),
            QUERY + "scales": narrowed(np.ones(scales.shape), scales.dtype),
        }
    )
    expected = np.tile(TILE_CODES - TILE_ZEROS[:, None], (12, 12))
    assert np.array_equal(engine.read(QUERY + "weight"), expected)


def test_zero_points_of_an_unknown_gptq_writer_are_taken_unless_ambiguous(
    start, quantized, altered
):
    made, config = quantized("gptq zeros"), without(FORMATS["gptq zeros"].config, "meta")
    with refused(Status.INVALID, "qzeros", "meta.quantizer"):
        start(altered(made.folder, quantization_config=config))
    zeros = np.array([1, 2, 15, 4, 5, 6, 7, 0])  # a word's last has no neighbour to spoil
    word = packed(zeros[None] - 1, 1)[0, 0]
    tensors = made.tensors | {
        key: np.full_like(array, word if "qzeros" in key else 0 if "qweight" in key else 1)
        for key, array in made.tensors.items()
        if key.endswith(("qzeros", "qweight", "scales"))
    }
    engine = start(altered(made.folder, tensors, quantization_config=config))
    assert np.array_equal(engine.read(QUERY + "weight"), np.tile(-zeros[:, None], (12, 96)))
    digest = engine.digest()
    with refused(Status.INVALID, QUERY + "qzeros", "meta.quantizer"):
        engine.patch(made.modules[QUERY + "weight"])
    with refused(Status.INVALID, "zero points"):
        engine.update_folder(made.folder)
    assert engine.digest() == digest


@pytest.mark.parametrize("name", FORMATS)
def test_logprobs_are_those_of_the_dequantized_model(start, models, altered, quantized, name):
    """Every expert runs, so that no near-tie in the router can hide or mimic a fault."""
    changes = {"num_experts_per_tok": EXPERTS}
    made, prompt = quantized(name, **changes), prompt_of(40)
    logits, _ = Transformers(altered(models(**SHAPE | changes), made.values)).run(prompt)
    engine = start(made.folder, kv_dtype=Dtype.FLOAT32, kernels="portable")
    _, top = submit(engine, prompt, 0, prompt_logprobs=True, top_logprobs=VOCABULARY).scores()
    errors = distributions(top[1:]) - log_softmax(logits[:-1])
    if FORMATS[name].kind == "fp8":
        assert np.abs(errors).max() < 1e-3
    else:  # activations are rounded to 8 bits, by 0.6% in each of a dozen matmuls in a row
        assert np.sqrt(np.mean(errors**2)) < 0.04 * logits.std()


@pytest.mark.parametrize("name", FORMATS)
def test_the_config_alone_gives_the_slots_that_the_files_do(start, quantized, tmp_path, name):
    made = quantized(name, num_experts_per_tok=EXPERTS)
    bare = shutil.copytree(made.folder, tmp_path / "bare")
    (bare / WEIGHTS_FILE).unlink()
    loaded, told = start(made.folder, ranks=1), inspect(bare)
    assert told.weights_bytes == loaded.info.weights_bytes
    assert told.quantization == loaded.info.quantization != b"none"
    engine = start(bare, dummy_weights=True)
    dummy, digest = engine.read(QUERY + "weight") * 96**0.5, engine.digest()
    assert (dummy.mean(), dummy.std()) == pytest.approx((0, 1), abs=0.04)
    assert answers(engine) != answers(loaded)
    engine.update(made.tensors)
    engine.update_folder()
    assert engine.digest() == digest
    engine.update_folder(made.folder)
    assert (engine.digest(), answers(engine)) == (loaded.digest(), answers(loaded))


LATER_LAYERS = r"model\.layers\.[^0]\..*_proj\.weight"
IN_BLOCK = [["self_attn.o_proj"], [f"mlp.experts.{index}.up_proj" for index in range(EXPERTS)]]
EXCEPTIONS = {
    "a trailing dot": ("awq", LATER_LAYERS, {"modules_to_not_convert": ["model.layers.0."]}),
    "two dots": ("fp8 block", LATER_LAYERS, {"modules_to_not_convert": [".layers.0."]}),
    "modules in a block": (
        "gptq",
        r".*(o_proj|experts\.\d+\.up_proj)\.weight",
        {"modules_in_block_to_quantize": IN_BLOCK},
    ),
    "granite, by class": ("ct w4a16", PROJECTION, {"ignore": ["lm_head"]}),
    "granite, by gptq's class": ("gptq", PROJECTION, {}),
    "granite, by name": ("fp8 block", PROJECTION, {"ignored_layers": ["block_sparse_moe"]}),
}


@pytest.mark.parametrize("case", EXCEPTIONS)
def test_the_config_alone_tells_which_matrices_are_floats(start, models, altered, tmp_path, case):
    name, chosen, settings = EXCEPTIONS[case]
    source = models("granitemoe", dtype="bfloat16") if "granite" in case else models(**SHAPE)
    made = make_checkpoint(source, tmp_path / "made", name, re.compile(chosen))
    folder = altered(made.folder, quantization_config=FORMATS[name].config | settings)
    (bare := altered(folder)).joinpath(WEIGHTS_FILE).unlink()
    engine = start(bare, dummy_weights=True)
    engine.update_folder(folder)
    assert engine.digest() == start(folder).digest()


def test_a_quantized_folders_floats_are_never_rounded(start, models, altered, tmp_path):
    made = make_checkpoint(models(**SHAPE), tmp_path / "made", "awq", re.compile(LATER_LAYERS))
    (bare := altered(made.folder)).joinpath(WEIGHTS_FILE).unlink()
    engine = start(bare, dummy_weights=True)  # the config does not tell of layer 0
    digest = engine.digest()
    with refused(Status.INVALID, "model.layers.0.", "floats", "AWQ"):
        engine.update_folder(made.folder)
    assert engine.digest() == digest


def test_dummy_weights_take_the_formats_of_files_that_are_there(start, models, altered, tmp_path):
    made = make_checkpoint(models(**SHAPE), tmp_path / "made", "awq", re.compile(LATER_LAYERS))
    scales = {key: array for key, array in made.tensors.items() if key.endswith("scales")}
    halves = {key: widened(array).astype(np.float16) for key, array in scales.items()}
    folder = altered(made.folder, made.tensors | halves)
    engine, loaded = start(folder, dummy_weights=True, ranks=2), start(folder)
    assert engine.digest() != loaded.digest()
    engine.update_folder(folder)
    assert (engine.digest(), answers(engine)) == (loaded.digest(), answers(loaded))


@pytest.mark.parametrize("name", ["ct w4a16 zeros", "gptq zeros", "awq"])
def test_codes_and_scales_larger_than_any_buffer_are_streamed_and_relayed(
    start, models, tmp_path, name
):
    source = models(
        "llama", dtype="bfloat16", vocab_size=9001, hidden_size=528, num_hidden_layers=1
    )
    made = make_checkpoint(source, tmp_path / "made", name, re.compile("lm_head.weight"))
    engine = start(made.folder, ranks=2, threads=2)
    digest = engine.digest()
    assert np.array_equal(engine.read("lm_head.weight"), made.values["lm_head.weight"])
    head = made.modules["lm_head.weight"]
    blank = {key: array if "g_idx" in key else array * 0 for key, array in head.items()}
    for write in (engine.patch, lambda part: send(engine, serialized(part), 700_001, partial=True)):
        engine.patch(blank)
        assert engine.digest() != digest
        write(head)
        assert engine.digest() == digest


@pytest.mark.parametrize("name", ["gptq", "fp8 block"])
def test_a_modules_own_tensors_say_whether_it_is_quantized(start, models, tmp_path, name):
    chosen = re.compile(r".*(embed_tokens|layers\.2\..*_proj|gate)\.weight")
    made = make_checkpoint(models(**SHAPE), tmp_path / "made", name, chosen)
    engine = start(made.folder, kernels="portable")
    assert_holds(engine, made.values)
    assert answers(engine) == fresh(made.folder, kernels="reference")


def test_float_modules_of_a_quantized_checkpoint_can_be_quantized_too(start, quantized):
    made = quantized("awq")
    engine = start(made.folder, quantization=1)
    assert np.array_equal(engine.read(QUERY + "weight"), made.values[QUERY + "weight"])
    assert engine.info.weights_bytes < start(made.folder).info.weights_bytes


def test_config_groups_may_mix_schemes(start, quantized, altered, tmp_path):
    eight, four = quantized("ct fp8 channel"), quantized("ct w4a16")
    config = copy.deepcopy(FORMATS["ct fp8 channel"].config)
    experts = FORMATS["ct w4a16"].config["config_groups"]["group_0"]
    config["config_groups"] = {
        "experts": experts | {"targets": [r"re:.*\.experts\."], "format": "pack-quantized"}
    } | config["config_groups"]
    side = {key: four if ".experts." in key else eight for key in eight.modules}
    tensors = merged(made.modules[key] for key, made in side.items())
    engine = start(altered(eight.folder, tensors, quantization_config=config))
    assert_holds(engine, {key: made.values[key] for key, made in side.items()})


@pytest.mark.parametrize(
    "targets",
    [
        (["re:.*down_proj$"], ["re:.*proj$"]),
        (["re:.*proj$"], ["re:.*down_proj$"]),
        (["re:.*_proj$", "re:.*q_proj$"], ["re:.*q_proj$", "re:.*.k_proj$", QUERY[:-1]]),
        (["Linear", "re:.*up_proj"], ["re:.*up_proj"]),
    ],
)
def test_overlapping_targets_are_settled_as_compressed_tensors_does(
    start, quantized, altered, targets
):
    from compressed_tensors.utils import match_targets

    names, linear = ("ct w8a8", "ct w4a16"), libraries()[0].nn.Linear(1, 1)
    groups, owners = {}, {}
    for name, listed in zip(names, targets, strict=True):
        config = FORMATS[name].config
        groups[name] = config["config_groups"]["group_0"] | {"targets": listed}
        groups[name]["format"] = config["format"]
        owners |= dict.fromkeys(listed, quantized(name))
    first = quantized(names[0])
    side = dict.fromkeys(first.values, first)
    for key in filter(PROJECTION.fullmatch, first.values):
        side[key] = owners[match_targets(key.removesuffix(".weight"), linear, owners)[0]]
    tensors = merged(made.modules[key] for key, made in side.items())
    folder = altered(first.folder, tensors, quantization_config=config | {"config_groups": groups})
    assert_holds(start(folder), {key: made.values[key] for key, made in side.items()})


def test_fused_fp8_experts_are_taken_as_transformers_names_them(start, quantized):
    engine, made = start(quantized("fp8 block").folder, ranks=3), quantized("fp8 block", 1)
    scales = {
        name.removesuffix("_scale_inv"): array
        for name, array in made.tensors.items()
        if name.endswith("_scale_inv")
    }
    rest = {name: array for name, array in made.tensors.items() if "_scale_inv" not in name}
    engine.update(fused(rest) | {f"{key}_scale_inv": array for key, array in fused(scales).items()})
    assert_holds(engine, made.values)


@pytest.mark.parametrize(
    ("description", "weights"),
    [("", "weights"), ("_w8a8", "weight_w8a8"), ("_w8a8_dynamic", "weight_w8a8_dynamic")],
)
def test_ascends_files_are_found(start, quantized, altered, description, weights):
    made = quantized("ascend static")
    folder = altered(made.folder)
    (folder / "quant_model_description.json").rename(
        folder / f"quant_model_description{description}.json"
    )
    single = (folder / WEIGHTS_FILE).rename(folder / f"quant_model_{weights}.safetensors")
    assert_holds(start(folder), made.values)
    single.unlink()
    write_shards(folder, shuffled(made.tensors, 0))
    (folder / INDEX_FILE).rename(f"{single}.index.json")
    assert_holds(start(folder), made.values)


def test_a_bias_that_ascend_folded_in_must_be_one_of_the_models(start, quantized, altered):
    made = quantized("ascend static")
    for name in (EXPERT + "bias", "model.layers.0.input_layernorm.bias"):
        with refused(Status.INVALID, name):
            start(altered(made.folder, made.tensors | {name: np.ones(96, np.float32)}))


def test_side_files_are_found(start, quantized, altered):
    old_awq = {"w_bit": 4, "q_group_size": 32.0, "zero_point": True}
    for name, file, settings in [
        ("gptq", "quantize_config.json", without(FORMATS["gptq"].config, "quant_method")),
        ("awq", "quant_config.json", old_awq),
    ]:
        folder = altered(quantized(name).folder, quantization_config=None)
        write_json(folder / file, settings)
        assert_holds(start(folder), quantized(name).values)


def changed_group(name, weights=None, **changes):
    config = copy.deepcopy(FORMATS[name].config)
    config["config_groups"]["group_0"] |= changes
    config["config_groups"]["group_0"]["weights"] |= weights or {}
    return config


GPTQ, W4A16 = FORMATS["gptq"].config, FORMATS["ct w4a16"].config
VARIANTS = {
    "bitsandbytes": {"quant_method": "bitsandbytes"},
    "NVFP4_AWQ": MODELOPT | {"quant_algo": "NVFP4_AWQ"},
    "group_size is 32": MODELOPT | {"quant_algo": "NVFP4", "group_size": 32},
    "expert_dtype": FP8 | {"expert_dtype": "fp4"},
    "ue4m3": FP8 | {"scale_fmt": "ue4m3"},
    "symmetric": changed_group("ct nvfp4", {"symmetric": False}),
    "e5m2": FP8 | {"fmt": "e5m2"},
    "weight_block_size": without(FP8, "weight_block_size"),
    "bits is 8": GPTQ | {"bits": 8},
    "bits is 3": AWQ | {"bits": 3},
    "groups of 16": GPTQ | {"group_size": 16},
    "desc_act": GPTQ | {"desc_act": True},
    "marlin": GPTQ | {"checkpoint_format": "marlin"},
    "dynamic": GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}},
    "gemv": AWQ | {"version": "gemv"},
    "zero_point": AWQ | {"zero_point": False},
    "nvfp4-pack-quantized": W4A16 | {"format": "nvfp4-pack-quantized"},
    "num_bits 8": changed_group("ct w4a16", {"num_bits": 8}),
    "tensor_group": changed_group("ct w4a16", {"strategy": "tensor_group"}),
    "actorder": changed_group("ct w4a16", {"actorder": "group"}),
    "input_activations": changed_group("ct w4a16", input_activations={"num_bits": 4}),
    "output_activations": changed_group("ct w8a8", output_activations={"num_bits": 8}),
    "kv_cache_scheme": W4A16 | {"kv_cache_scheme": {"num_bits": 8}},
    "sparsity_config": W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "transform_config": W4A16 | {"transform_config": {"config_groups": {"R1": {}}}},
    "too many patterns": W4A16 | {"ignore": ["re:x"] * 50000},
    "W4A8_DYNAMIC": {"quant_method": "ascend", QUERY + "weight": "W4A8_DYNAMIC"},
    "anti-outlier": {"quant_method": "ascend", "model.layers.0.input_layernorm.bias": "FLOAT"},
    "norm.module.weight": {"quant_method": "ascend", "model.norm.module.weight": "W8A8"},
    "kv_cache_type": {"quant_method": "ascend", "kv_cache_type": "C8"},
}


@pytest.mark.parametrize("word", VARIANTS)
def test_a_variant_that_is_not_supported_is_refused_by_name(altered, model_a, word):
    with refused(Status.UNSUPPORTED, "config.json", word):
        inspect(altered(model_a, quantization_config=VARIANTS[word]))


@pytest.mark.parametrize(
    "settings",
    [
        W4A16 | {"ignore": ["re:("]},
        W4A16 | {"ignore": ["re:(.*)*(.*)*(.*)*\\d{9}"]},
        W4A16 | {"ignore": [None]},
        without(W4A16, "config_groups"),
        without(GPTQ, "group_size"),
        GPTQ | {"modules_in_block_to_quantize": ["self_attn.q_proj"]},
        "gptq",
    ],
)
def test_a_malformed_quantization_config_is_refused(altered, model_a, settings):
    with refused(Status.INVALID, "config.json"):
        inspect(altered(model_a, quantization_config=settings))


def test_a_folder_that_lacks_zero_points_or_mixes_experts_is_refused(start, quantized, altered):
    made = quantized("awq")
    with refused(Status.INVALID, "missing", EXPERT + "qzeros"):
        start(altered(made.folder, without(made.tensors, EXPERT + "qzeros")))
    key = EXPERT + "weight"
    with refused(Status.UNSUPPORTED, "some of a layer's experts"):
        start(
            altered(made.folder, merged((made.modules | {key: {key: made.values[key]}}).values()))
        )


@pytest.mark.parametrize(
    ("running", "offered", "words"),
    [
        ("int8", "ct w8a8", ["its slot holds int8"]),
        ("int4", "gptq", ["holds int4"]),
        ("ct w8a8", "ct fp8 channel", ["F8_E4M3", "W8A8"]),
        ("gptq", "awq", ["q_proj.qweight", "shape"]),
        ("gptq", "gptq zeros", ["q_proj.scales", "shape"]),
        ("awq", "ct w4a16", ["holds AWQ"]),
        ("ct mxfp4", "ct nvfp4", ["F8_E4M3", "MXFP4"]),
        ("ct nvfp4", "ct mxfp4", ["U8", "NVFP4"]),
        ("modelopt nvfp4", "fp8 block", ["F8_E4M3", "U8"]),
        ("ascend static", "ct w8a8", ["q_proj.deq_scale is lacking"]),
        ("ct w8a8 zeros", "ct w8a8", ["q_proj.weight_zero_point is lacking"]),
        ("ct w8a8", "ct w8a8 zeros", ["q_proj.weight_zero_point", "symmetric"]),
        ("ct w4a16", "ct w4a16 zeros", ["q_proj.weight_zero_point", "symmetric"]),
    ],
)
def test_codes_of_another_format_are_refused_before_anything_is_written(
    start, quantized, running, offered, words
):
    made, other = quantized(running), quantized(offered)
    engine = start(made.folder, **made.options)
    before = engine.digest()
    members = other.modules[QUERY + "weight"]
    codes_first = dict(sorted(members.items(), key=lambda item: -item[1].nbytes))
    statuses = Status.INVALID, Status.UNSUPPORTED
    with refused(statuses, *words):
        engine.patch({"model.norm.weight": -made.values["model.norm.weight"]} | codes_first)
    with refused(statuses):
        engine.update_folder(other.folder)
    assert (engine.digest(), condition(engine)) == (before, (State.SERVING, "default", 0))


def test_what_would_change_the_meaning_of_codes_is_refused(start, quantized, altered):
    made = quantized("gptq zeros")
    engine, second = start(made.folder), FORMATS["gptq zeros"].config | {"format": "gptq_v2"}
    with refused(Status.INVALID, "zero points"):
        engine.update_folder(altered(made.folder, quantization_config=second))
    with refused(Status.UNSUPPORTED, QUERY + "scales", "F32", "F16"):
        engine.patch({QUERY + "scales": widened(made.tensors[QUERY + "scales"])})
    with refused(Status.INVALID, "k_scale"):
        engine.patch({"model.layers.0.self_attn.k_proj.k_scale": np.float32([1])})
    with refused(Status.INVALID, "twice"):
        engine.patch(
            made.modules[QUERY + "weight"] | {QUERY + "weight": made.values[QUERY + "weight"]}
        )
    engine.patch({EXPERT + "bias": np.zeros(96, np.float16)} | made.modules[QUERY + "weight"])
    assert_holds(engine, made.values)


OTHER_SCHEMES = [
    ("gptq", "g_idx", lambda groups: groups[::-1].copy(), "desc_act"),
    ("gptq", "qzeros", lambda zeros: zeros + 1, "symmetric"),
    ("gptq", "bias", lambda _: np.ones(96, np.float16), "zeros"),
    ("ascend dynamic", "weight_offset", lambda offsets: offsets + 1, "zeros"),
]
BAD_VALUES = [
    ("fp8 block", "weight", lambda codes: codes | 0x7F, "NaN"),
    ("fp8 block", "weight_scale_inv", spoiled, "NaN"),
    ("ascend static", "input_scale", lambda scale: scale * 0, "is 0"),
    ("ascend static", "deq_scale", spoiled, "NaN"),
    ("fp8 e8m0", "scale", lambda scales: (scales.view("u1") | 255).view(scales.dtype), "NaN"),
    (
        "ct mxfp4",
        "weight_scale",
        lambda scales: (scales.view("u1") | 255).view(scales.dtype),
        "NaN",
    ),
    ("modelopt nvfp4", "weight_scale", lambda scales: scales | 0x7F, "NaN"),
    ("modelopt nvfp4", "weight_scale_2", lambda scale: np.array(-scale), "not positive"),
    ("ct nvfp4", "weight_global_scale", lambda scale: scale * 0, "not positive"),
]


@pytest.mark.parametrize(("name", "suffix", "spoil", "word"), OTHER_SCHEMES)
def test_values_that_show_another_scheme_are_refused_before_anything_is_written(
    start, quantized, altered, name, suffix, spoil, word
):
    made, other = quantized(name), quantized(name, 1)
    engine = start(made.folder, ranks=2)
    tensors = other.tensors | {EXPERT + suffix: spoil(other.tensors.get(EXPERT + suffix))}
    with refused(Status.INVALID, EXPERT + suffix, word):
        engine.update(tensors)
    with refused(Status.INVALID, EXPERT + suffix, word):
        engine.update_folder(altered(other.folder, tensors))
    assert condition(engine) == (State.SERVING, "default", 0)
    assert_holds(engine, made.values)


@pytest.mark.parametrize(("name", "suffix", "spoil", "word"), OTHER_SCHEMES + BAD_VALUES)
def test_an_upload_with_bad_values_leaves_their_matrix_missing(
    start, quantized, name, suffix, spoil, word
):
    made = quantized(name)
    engine = start(made.folder, ranks=3)
    bad = {EXPERT + suffix: spoil(made.tensors.get(EXPERT + suffix))}
    with refused(Status.INVALID, EXPERT + suffix, word):
        send(engine, serialized(made.modules[EXPERT + "weight"] | bad), partial=True)
    assert condition(engine) == (State.INCOMPLETE, "default", 1)
    engine.patch(made.modules[EXPERT + "weight"])
    assert_holds(engine, made.values)
