"""The language models of Qwen3.5 and Qwen3-VL, as they are published and as trainers save them."""

import functools

import numpy as np
import pytest
from support.agreement import TOLERANCE, largest_error
from support.checkpoints import fused, read_json, read_tensors, serialized, write_json
from support.command import berth
from support.engine import Dtype
from support.models import COMMON, FAMILIES, libraries, published_config, seeded, tiny_tokenizer
from support.native import Status
from support.quantized import FORMATS
from support.traffic import answers, fresh, prompt_of, refused, send, update_in_buckets

PREFIX = "model.language_model."
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
MROPE = {
    "mrope_interleaved": True,
    "mrope_section": [1, 1, 1],
    "rope_type": "default",
    "rope_theta": 3000.0,
}
TEXT = {
    "qwen3_5_moe": published_config("qwen3_5_moe"),
    "qwen3_5": published_config("qwen3_5"),
    "qwen3_vl_moe": COMMON | FAMILIES["qwen3_moe"] | {"model_type": "qwen3_vl_moe_text"},
}
DRAFT = {
    "v_head.summary.weight": np.zeros((1, 5), np.float32),
    "mtp.fc.weight": np.zeros((3, 5), np.float32),
    "mtp.layers.0.mlp.gate.weight": np.zeros(1, np.int32),
}


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    @functools.cache
    def save(family, seed=0, dtype="float32", **changes):
        _, transformers = libraries()
        text = TEXT[family] | {"rope_parameters": dict(MROPE)} | changes
        config = transformers.AutoConfig.for_model(
            family, text_config=text, vision_config=dict(VISION)
        )
        folder = tmp_path_factory.mktemp(family)
        seeded(
            transformers.AutoModelForImageTextToText.from_config(config), seed, dtype
        ).save_pretrained(folder)
        tiny_tokenizer().save(str(folder / "tokenizer.json"))
        return folder

    return save


def without_prefix(tensors):
    return {name.replace(PREFIX, "model."): array for name, array in tensors.items()}


def transposed(tensors):
    """As transformers 4 saved Qwen3-VL's experts, and Qwen published them."""
    return {
        name: np.ascontiguousarray(array.swapaxes(1, 2)) if ".experts." in name else array
        for name, array in tensors.items()
    }


def upright(folder):
    tensors = read_tensors(folder)
    down = tensors[PREFIX + "layers.0.mlp.experts.down_proj"]
    assert down.shape[1] == read_json(folder / "config.json")["text_config"]["hidden_size"]
    return tensors


@pytest.mark.parametrize("family", TEXT)
def test_text_gets_the_logprobs_of_the_whole_model(start, wrapped, family):
    folder = wrapped(family)
    engine = start(folder, kv_dtype=Dtype.FLOAT32)
    assert engine.info.family.decode() == family
    assert engine.info.skipped_tensors == sum("visual" in name for name in read_tensors(folder)) > 0
    assert (
        largest_error(engine, folder, prompt_of(41), 12, auto="AutoModelForImageTextToText")
        < TOLERANCE
    )


@pytest.mark.parametrize("family", TEXT)
@pytest.mark.parametrize("rename", [dict, without_prefix])
def test_either_prefix_goes_with_either_config_in_a_start_and_an_update(
    start, wrapped, altered, family, rename
):
    nested = altered(wrapped(family), rename(read_tensors(wrapped(family))) | DRAFT)
    flat = altered(nested)
    write_json(
        flat / "config.json",
        read_json(nested / "config.json")["text_config"] | {"tie_word_embeddings": False},
    )
    expected, engine = fresh(wrapped(family)), start(wrapped(family, seed=1))
    assert fresh(nested) == fresh(flat) == expected
    for update in (
        lambda: engine.update_folder(flat),
        lambda: engine.update(read_tensors(nested)),
        lambda: send(engine, serialized(read_tensors(nested))),
    ):
        engine.sleep(2)
        update()
        engine.wake()
        assert answers(engine) == expected


def test_one_tensor_under_both_prefixes_is_given_twice(start, wrapped):
    tensors = read_tensors(wrapped("qwen3_5"))
    with refused(Status.INVALID, "twice"):
        start(wrapped("qwen3_5")).update(tensors | without_prefix(tensors))


def test_the_outer_config_says_what_is_tied_and_what_ends_an_answer(start, wrapped, altered):
    tensors = read_tensors(wrapped("qwen3_5"))
    del tensors["lm_head.weight"]
    every_token_ends = {"tie_word_embeddings": True, "eos_token_id": list(range(40))}
    engine = start(altered(wrapped("qwen3_5"), tensors, **every_token_ends))
    assert "lm_head.weight" not in engine.names()
    assert len(engine.submit([1], max_tokens=9, logit_bias={7: 100}).result().tokens) == 1


def test_the_command_says_what_it_skips(wrapped):
    said = berth("run", wrapped("qwen3_5"), "--raw", "-p", "a", "--max-tokens=1").stderr
    assert said.count("tensors of a vision tower") == 1


SHAPES = {
    "odd": {},
    "square": {"hidden_size": 74},
    "many pieces": {"hidden_size": 531, "moe_intermediate_size": 275, "num_hidden_layers": 1},
}


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    ("shape", "dtype"), list(zip(SHAPES, ["float32", "bfloat16", "bfloat16"], strict=True))
)
def test_transposed_experts_come_by_every_way_in(start, wrapped, altered, shape, dtype, ranks):
    folder = wrapped("qwen3_vl_moe", dtype=dtype, **SHAPES[shape])
    tensors = transposed(upright(folder))
    published, expected = altered(folder, tensors), start(folder).digest()
    engine = start(published, ranks=ranks, redundant_experts=2)
    assert engine.digest() == expected
    for update in (
        lambda: engine.update(tensors),
        lambda: send(engine, serialized(tensors), 50_001),
    ):
        engine.sleep(2)
        update()
        assert engine.digest() == expected


def block_fp8(tensors):
    """Every projection but those that Qwen leaves alone, and what the codes stand for."""
    stored, values = {}, {}
    for name, array in tensors.items():
        stored[name] = values[name] = array
        if (
            array.ndim == 2
            and "proj" in name
            and not name.endswith(("_a.weight", "_b.weight"))
            and "visual" not in name
        ):
            members, values[name] = FORMATS["fp8 block"].quantize(array)
            stored |= {name.removesuffix("weight") + end: members[end] for end in members}
    return stored, values


def test_block_fp8_loads_from_a_nested_config(start, wrapped, altered):
    folder = wrapped("qwen3_5_moe")
    stored, values = block_fp8(read_tensors(folder))
    skipped = [f"{PREFIX}layers.0.linear_attn.in_proj_a", "model.visual", "lm_head"]
    config = FORMATS["fp8 block"].config | {"modules_to_not_convert": skipped}
    engine = start(altered(folder, stored, quantization_config=config), kv_dtype=Dtype.FLOAT32)
    assert engine.info.quantization.decode().lower().count("fp8")
    oracle = altered(folder, values)
    assert (
        largest_error(engine, oracle, prompt_of(41), 4, auto="AutoModelForImageTextToText")
        < TOLERANCE
    )


def test_transposed_fp8_experts_have_transposed_scales(start, wrapped, altered):
    form = FORMATS["fp8 block"]
    folder = wrapped(
        "qwen3_vl_moe",
        hidden_size=4 * form.block[1] + 8,
        moe_intermediate_size=form.block[0],
        num_hidden_layers=1,
    )
    tensors = upright(folder)
    for name in [name for name in tensors if ".experts." in name]:
        members = [form.quantize(expert)[0] for expert in tensors[name]]
        for end in members[0]:
            tensors[name + end.removeprefix("weight")] = np.stack([each[end] for each in members])
    usual, engine = (
        start(altered(folder, each, quantization_config=form.config))
        for each in (tensors, transposed(tensors))
    )
    assert engine.digest() == usual.digest()
    engine.sleep(2)
    update_in_buckets(engine, transposed(tensors))
    assert engine.digest() == usual.digest()


def test_no_other_family_takes_them_transposed(start, model_a, tensors_b):
    with refused(Status.INVALID, "has the shape"):
        start(model_a).update(transposed(fused(tensors_b)))
