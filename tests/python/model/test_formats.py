"""However a model is stored, it is the same model."""

import json

import numpy as np
import pytest
from support.checkpoints import (
    EMBEDDING,
    HEAD,
    INDEX_FILE,
    NORM,
    REMOVED,
    WEIGHTS_FILE,
    edit_json,
    header_for,
    read_json,
    read_tensors,
    shuffled,
    widened,
    without,
    write_shards,
    write_tensors,
)
from support.engine import Dtype
from support.models import MOE_FAMILIES, Transformers, log_softmax, rounded
from support.traffic import PROMPTS, answers, fresh

DTYPES = ["bfloat16", "float16", "float32"]


@pytest.mark.parametrize("family", sorted(set(MOE_FAMILIES) - {"gpt_oss"}))  # it has one form
def test_experts_saved_as_a_state_dict_load_the_same(models, family):
    original, raw = models(family), models(family, save={"save_original_format": False})
    assert set(read_tensors(raw)) != set(read_tensors(original))
    assert fresh(raw) == fresh(original)


def test_shards_saved_by_transformers_load_the_same(models, fresh_a):
    folder = models(dtype="bfloat16", save={"max_shard_size": "100KB"})
    assert len(set(read_json(folder / INDEX_FILE)["weight_map"].values())) > 3
    assert fresh(folder) == fresh_a


def test_only_the_index_is_followed(altered, model_a, tensors_a, tensors_b, fresh_a):
    folder = altered(model_a)
    write_shards(folder, tensors_a)
    write_tensors(folder / "consolidated.safetensors", tensors_b)
    (folder / "part-9.safetensors").write_text("a stale shard")
    assert fresh(folder) == fresh_a


def test_files_may_be_links_as_in_the_hub_cache(tmp_path, model_a, fresh_a):
    for path in model_a.iterdir():
        (tmp_path / path.name).symlink_to(path)
    assert fresh(tmp_path) == fresh_a


@pytest.mark.parametrize("misalignment", range(4))
def test_tensors_may_lie_in_any_order_and_alignment(altered, models, misalignment):
    folder = altered(models())
    tensors = shuffled(read_tensors(folder), misalignment)
    metadata = {"format": "pt"} if misalignment else None
    header = json.dumps(shuffled(header_for(tensors) | {"__metadata__": metadata}, 9))
    padding = " " * ((misalignment - len(header)) % 8)
    write_tensors(folder / WEIGHTS_FILE, tensors, (header + padding).encode())
    assert fresh(folder) == fresh(models())


def test_old_rope_buffers_are_passed_over(altered, model_a, tensors_a, fresh_a):
    extras = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(9, np.float32),
        "model.rotary_emb.inv_freq": np.ones((), np.float32),
        "model.layers.1.self_attn.rotary_emb.inv_freq": np.ones((0, 5), np.float16),
    }
    assert fresh(altered(model_a, extras | tensors_a)) == fresh_a


def test_each_tensor_keeps_the_type_that_it_is_stored_in(altered, models, start):
    def dtype_of(name):
        return "bfloat16" if ".experts." in name else "float16" if "attn" in name else "float32"

    source = read_tensors(models())
    mixed = {name: rounded(array, dtype_of(name)) for name, array in source.items()}
    engine = start(altered(models(), mixed, dtype="float16"), kernels="portable")
    for name, array in mixed.items():
        np.testing.assert_array_equal(engine.read(name), array, name, strict=True)
    wide = {name: widened(array) for name, array in mixed.items()}
    assert answers(engine) == fresh(altered(models(), wide))


@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("slots", DTYPES)
def test_a_chosen_dtype_rounds_as_torch_does(altered, models, start, stored, slots):
    folder = models(dtype=stored)
    expected = {
        name: rounded(widened(array), slots) for name, array in read_tensors(folder).items()
    }
    engine = start(folder, dtype=Dtype[slots.upper()])
    for name, array in expected.items():
        np.testing.assert_array_equal(widened(engine.read(name)), widened(array), name)
    assert answers(engine) == fresh(altered(folder, expected))


@pytest.mark.parametrize("slots", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", [HEAD, EMBEDDING])
def test_ties_subnormals_and_signed_zeros_round_as_in_torch(models, start, name, slots):
    engine = start(models(), dtype=Dtype[slots.upper()])
    shape = engine.read(name).shape
    random = np.random.default_rng(0)
    exponents = random.choice([0, 1, *range(100, 142)], shape).astype(np.uint32)
    tails = np.array([0, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    fractions = random.choice([0, 1, 0x40, 0x55, 0x7F], shape).astype(np.uint32) << 16
    signs = random.integers(0, 2, shape, np.uint32) << 31
    source = (signs | exponents << 23 | fractions | random.choice(tails, shape)).view(np.float32)
    engine.patch({name: source})
    expected = rounded(source, slots)
    np.testing.assert_array_equal(engine.read(name).view(np.uint16), expected.view(np.uint16))


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_a_tied_config_gets_the_head_that_transformers_uses(altered, models, start, head):
    tensors = read_tensors(models())
    stored = {"absent": {}, "equal": {HEAD: tensors[EMBEDDING]}, "different": {HEAD: tensors[HEAD]}}
    folder = altered(models(), without(tensors, HEAD) | stored[head], tie_word_embeddings=True)
    engine, prompt = start(folder, kv_dtype=Dtype.FLOAT32), PROMPTS[-1]

    found, _ = engine.submit(prompt, prompt_logprobs=True).scores()
    expected = log_softmax(Transformers(folder).run(prompt)[0])[range(len(prompt) - 1), prompt[1:]]
    np.testing.assert_allclose(found[1:], expected, rtol=0, atol=1e-3)
    saving = start(models()).info.weights_bytes - engine.info.weights_bytes
    assert (saving > 0) == (head != "different")


SAME_CONFIGS = {
    "theta nested, null scaling": {"rope_scaling": None},
    "theta nested, scaling added": {"rope_scaling": {"rope_type": "linear", "factor": 1.0}},
    "theta at the top": {"rope_parameters": REMOVED, "rope_theta": 3000},
    "experts as published": {"num_local_experts": REMOVED, "num_experts": 7},
    "no float type": {"dtype": REMOVED},
    "the wrong float type": {"dtype": REMOVED, "torch_dtype": "float16"},
    "null quantization": {"quantization_config": None},
    "leftovers": {
        "auto_map": {"AutoConfig": "elsewhere.Config"},
        "shared_expert_intermediate_size": 0,
        "time_step_limit": [0.0, float("inf"), float("nan"), {"__float__": "Infinity"}],
    },
}


@pytest.mark.parametrize("changes", SAME_CONFIGS.values(), ids=SAME_CONFIGS)
def test_other_spellings_of_a_config_mean_the_same(altered, model_a, fresh_a, changes):
    assert fresh(altered(model_a, **changes)) == fresh_a


def test_json_written_on_windows_means_the_same(altered, model_a, tensors_a, fresh_a):
    folder = altered(model_a)
    write_shards(folder, tensors_a)
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert fresh(folder) == fresh_a


def test_a_folder_without_a_tokenizer_serves_token_ids(altered, start, model_a, fresh_a):
    folder = altered(model_a)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).unlink()
    engine = start(folder)
    assert start(model_a).has_tokenizer() and not engine.has_tokenizer()
    outputs = answers(engine)
    assert [output.tokens for output in outputs] == [output.tokens for output in fresh_a]
    assert [output.text for output in outputs] == [""] * len(outputs)


def test_suggested_sampling_is_reported_and_never_applied(altered, start, model_a, fresh_a):
    folder = altered(model_a)
    suggested = dict(temperature=0.6, top_k=2, top_p=0.5, min_p=0.25, repetition_penalty=1.5)
    edit_json(folder / "generation_config.json", do_sample=True, **suggested)
    engine = start(folder)
    assert {key: getattr(engine.info, key) for key in suggested} == suggested
    assert answers(engine) == fresh_a


def test_dummy_weights_need_only_a_config_and_never_vary(tmp_path, start, model_a):
    (tmp_path / "config.json").write_bytes((model_a / "config.json").read_bytes())
    engine = start(tmp_path, dummy_weights=True)
    expected = fresh(tmp_path, dummy_weights=True, threads=3, redundant_experts=2)
    assert answers(engine) == expected
    assert engine.expert_load().min() > 0, "dummy weights spread tokens over every expert"

    engine.patch({NORM: -widened(engine.read(NORM))})
    assert answers(engine) != expected
    engine.sleep(2)
    engine.wake()
    engine.update_folder(None)
    assert answers(engine) == expected
