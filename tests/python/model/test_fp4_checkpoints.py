"""MXFP4 and NVFP4 as their own libraries read them, and the ways that they are published."""

import numpy as np
import pytest
from berth import LLM
from support.checkpoints import BYTES, WEIGHTS_FILE, serialized, widened, write_json
from support.engine import Dtype
from support.models import libraries
from support.native import Status
from support.quantized import merged, narrowed
from support.traffic import answers, fresh, refused, send

QUERY = "model.layers.0.self_attn.q_proj."
GPT_OSS = {"family": "gpt_oss", "intermediate_size": 96}


def as_torch(array, dtype="uint8"):
    torch, _ = libraries()
    return torch.tensor(array.view(np.uint8)).view(getattr(torch, dtype))


@pytest.mark.parametrize(("name", "group"), [("ct mxfp4", 32), ("ct nvfp4", 16)])
def test_compressed_tensors_itself_reads_the_same_weights(start, quantized, name, group):
    """By its compressors' own steps, but in float32: they would round to bfloat16."""
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    torch, _ = libraries()
    made = quantized(name)
    engine, settings = (
        start(made.folder),
        QuantizationArgs(num_bits=4, type="float", group_size=group),
    )
    keys = [key for key, members in made.modules.items() if len(members) > 1]
    assert len(keys) > 60
    for key in keys:
        codes = unpack_fp4_from_uint8(
            as_torch(made.tensors[key + "_packed"]), *made.values[key].shape, dtype=torch.float32
        )
        scales, whole = made.tensors[key + "_scale"], made.tensors.get(key + "_global_scale")
        if whole is None:
            scales = decompress_mx_scale(as_torch(scales))
        else:
            scales, whole = as_torch(scales, "float8_e4m3fn"), torch.tensor(whole)
        expected = dequantize(codes, scales.float(), args=settings, global_scale=whole)
        assert np.array_equal(engine.read(key), expected.numpy()), key


def test_transformers_itself_reads_the_same_e8m0_scales(start, quantized):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    made = quantized("fp8 e8m0", hidden_size=192)  # the library takes only whole blocks
    codes, scales = made.tensors[QUERY + "weight"], made.tensors[QUERY + "scale"]
    state = {"weight": as_torch(codes, "float8_e4m3fn"), "weight_scale_inv": as_torch(scales)}
    expected = Fp8Dequantize(None).convert(state)["weight"].float().numpy()
    engine = start(quantized("fp8 e8m0", 1, hidden_size=192).folder)
    for suffix, given in [
        ("weight_scale_inv", scales.view(BYTES)),
        ("weight_scale_inv", widened(scales)),
        ("weight_scale", scales),
    ]:
        engine.patch({QUERY + "weight": 0 * expected})
        engine.patch({QUERY + "weight": codes, QUERY + suffix: given})
        assert np.array_equal(engine.read(QUERY + "weight"), expected)


@pytest.mark.parametrize("ranks", [1, 3])
def test_gpt_oss_is_held_as_transformers_reads_it_by_every_way_in(start, quantized, altered, ranks):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch, _ = libraries()
    made, other = (quantized("mxfp4", seed, **GPT_OSS) for seed in (0, 1))
    loaded = start(made.folder)
    assert loaded.info.quantization == b"MXFP4"
    keys = [key for key, members in made.modules.items() if len(members) > 1]
    assert len(keys) == 6
    for key in keys:
        parts = map(as_torch, made.modules[key].values())
        expected = convert_moe_packed_tensors(*parts, dtype=torch.float32).numpy()
        assert np.array_equal(loaded.read(key), expected), key

    (bare := altered(made.folder)).joinpath(WEIGHTS_FILE).unlink()
    engine = start(bare, dummy_weights=True, ranks=ranks, redundant_experts=2)
    floats = {key: narrowed(array, np.uint16) for key, array in made.values.items()}
    for write in (
        lambda: engine.update_folder(made.folder),
        lambda: send(engine, serialized(made.tensors), 9999),
        lambda: engine.update(floats),  # as a trainer has them
        lambda: send(engine, serialized(floats), 9999),
    ):
        engine.update(other.tensors)
        write()
        assert (engine.digest(), answers(engine)) == (loaded.digest(), answers(loaded))


def test_a_tensor_is_taken_from_torch_in_either_type_of_one_byte(start, quantized):
    made, other = quantized("ct mxfp4"), quantized("ct mxfp4", 1)
    key = QUERY + "weight"
    with LLM(str(made.folder), max_model_len=64) as llm:
        codes, scales = other.modules[key].values()
        given = {
            key + "_packed": as_torch(codes),
            key + "_scale": as_torch(scales, "float8_e8m0fnu"),
        }
        llm.load_weights(given, partial=True)
        engine = start(made.folder)
        engine.patch(other.modules[key])
        assert llm.digest() == engine.digest() != start(made.folder).digest()


def test_modelopts_side_file_may_mix_formats_and_bring_scales_for_the_cache(
    start, quantized, altered
):
    four, eight, floats = (quantized(name) for name in ("modelopt nvfp4", "modelopt fp8", "float"))
    side = {
        key: four if ".experts." in key else eight if "o_proj" in key else floats
        for key in four.modules
    }
    layers = {
        key.removesuffix(".weight"): {"quant_algo": "NVFP4" if made is four else "FP8"}
        for key, made in side.items()
        if made is not floats
    }
    cache = {f"model.layers.0.self_attn.{x}_proj.{x}_scale": np.ones((), np.float32) for x in "kv"}
    folder = altered(floats.folder, merged(made.modules[key] for key, made in side.items()) | cache)
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    write_json(folder / "hf_quant_config.json", {"quantization": settings})
    with refused(Status.INVALID, "k_scale"):
        start(folder)
    settings["kv_cache_quant_algo"] = "FP8"
    write_json(folder / "hf_quant_config.json", {"quantization": settings})
    engine = start(folder)
    for key, made in side.items():
        assert np.array_equal(engine.read(key, Dtype.FLOAT32), made.values[key]), key
    (bare := altered(folder)).joinpath(WEIGHTS_FILE).unlink()
    engine = start(bare, dummy_weights=True)
    engine.update_folder(folder)
    assert answers(engine) == fresh(folder)
