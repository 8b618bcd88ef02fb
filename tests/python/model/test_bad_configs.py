"""A config or an option that Berth cannot honour is refused, and the error says which."""

import math

import pytest
from support.checkpoints import LFS_POINTER, REMOVED, edit_json, write_json
from support.engine import Engine, inspect
from support.models import published_config
from support.native import Status
from support.traffic import refused


def assert_refused(folder, statuses, *words, **options):
    for ask in (inspect, Engine):
        with refused(statuses, *words):
            ask(folder, **options)


SIZES = [
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "moe_intermediate_size",
    "num_local_experts",
    "num_experts_per_tok",
    "max_position_embeddings",
    "decoder_sparse_step",
]


@pytest.mark.parametrize("key", SIZES)
def test_a_size_must_be_a_positive_integer(altered, model_a, key):
    folder = altered(model_a)
    for value in (-1, 2.5, "8", True, [8], 2**63, 10**30, math.nan, math.inf):
        edit_json(folder / "config.json", **{key: value})
        assert_refused(folder, Status.INVALID, "config.json", key)


BAD_VALUES = [
    ("model_type", REMOVED),
    ("model_type", 3),
    ("hidden_size", REMOVED),
    ("hidden_size", 0),
    ("vocab_size", None),
    ("num_hidden_layers", 0),
    ("num_attention_heads", 0),
    ("num_key_value_heads", 4),
    ("head_dim", 17),
    ("num_experts_per_tok", 0),
    ("num_experts_per_tok", 8),
    ("decoder_sparse_step", 0),
    ("rms_norm_eps", -1e-6),
    ("rms_norm_eps", math.nan),
    ("rms_norm_eps", "small"),
    ("tie_word_embeddings", "yes"),
    ("mlp_only_layers", 1),
    ("mlp_only_layers", ["first"]),
    ("rope_parameters", "default"),
    ("eos_token_id", "end"),
]


@pytest.mark.parametrize(("key", "value"), BAD_VALUES, ids=[key for key, _ in BAD_VALUES])
def test_an_impossible_value_is_refused_by_its_key(altered, model_a, key, value):
    folder = altered(model_a, **{key: value})
    with refused((Status.INVALID, Status.UNSUPPORTED), "config.json", key):
        Engine(folder)


BAD_ROPES = [
    ("rope_theta", {"rope_theta": 0}),
    ("rope_theta", {"rope_theta": "high"}),
    ("factor", {"rope_type": "linear"}),
    ("factor", {"rope_type": "linear", "factor": 0}),
    ("factor", {"rope_type": "yarn", "factor": -2}),
    ("freq_factor", {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64}),
]


@pytest.mark.parametrize(("word", "rope"), BAD_ROPES, ids=str)
def test_bad_rope_parameters_are_refused_by_their_key(altered, model_a, word, rope):
    assert_refused(altered(model_a, rope_parameters=rope), Status.INVALID, "config.json", word)


BAD_LAYERS = [
    ("layer_types", {"layer_types": ["full_attention"] * 2}),
    ("linear_attention", {"layer_types": ["full_attention"] * 2 + ["linear_attention"]}),
    ("sliding_window", {"use_sliding_window": True, "sliding_window": -4}),
]


@pytest.mark.parametrize(("word", "changes"), BAD_LAYERS, ids=[word for word, _ in BAD_LAYERS])
def test_bad_layer_types_and_windows_are_refused(altered, models, word, changes):
    folder = altered(models("qwen3"), **changes)
    assert_refused(folder, (Status.INVALID, Status.UNSUPPORTED), "config.json", word)


UNSUPPORTED = {
    "gemma3": {"model_type": "gemma3"},
    "granitemoeshared": {"model_type": "granitemoeshared"},
    "gelu": {"hidden_act": "gelu"},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "longrope": {"rope_scaling": {"type": "longrope", "factor": 2.0}},
    "partial_rotary_factor": {"partial_rotary_factor": 0.5},
    "gptq": {"quantization_config": {"quant_method": "gptq", "bits": 2}},
    "quantization_config": {"quantization_config": {"load_in_4bit": True}},
}


@pytest.mark.parametrize("word", UNSUPPORTED)
def test_what_berth_does_not_run_is_refused_by_name(altered, model_a, word):
    assert_refused(altered(model_a, **UNSUPPORTED[word]), Status.UNSUPPORTED, word)


BAD_FOR_A_FAMILY = [
    ("deepseek_v3", "scoring_func", "softmax"),
    ("deepseek_v3", "topk_method", "greedy"),
    ("deepseek_v3", "moe_layer_freq", 2),
    ("deepseek_v3", "kv_lora_rank", 1024),
    ("deepseek_v3", "qk_rope_head_dim", 7),
    ("deepseek_v32", "q_lora_rank", None),
    ("deepseek_v32", "index_head_dim", 4),
    ("deepseek_v32", "index_topk", 0),
    ("glm4_moe_lite", "mlp_layer_types", ["dense", "sparse"]),
    ("glm_moe_dsa", "indexer_types", ["shared", "full", "full"]),
    ("glm_moe_dsa", "indexer_types", ["full", "full", "half"]),
    ("glm_moe_dsa", "index_topk_pattern", "FS"),
    ("glm_moe_dsa", "index_topk_pattern", "FSX"),
    ("minimax_m2", "rotary_dim", 22),
    ("gpt_oss", "swiglu_limit", 0),
]


@pytest.mark.parametrize(("family", "key", "value"), BAD_FOR_A_FAMILY, ids=str)
def test_a_familys_own_keys_are_checked(tmp_path, family, key, value):
    write_json(tmp_path / "config.json", published_config(family, **{key: value}))
    with refused((Status.INVALID, Status.UNSUPPORTED), "config.json", key):
        inspect(tmp_path)


SIDE_FILES = {
    "hf_quant_config.json": {"quantization": {"quant_algo": "W4A8_AWQ"}},
    "quant_model_description.json": {"model.layers.0.self_attn.q_proj.weight": "W4A8_DYNAMIC"},
}


@pytest.mark.parametrize("name", SIDE_FILES)
def test_quantization_named_only_in_a_side_file_is_never_read_as_floats(
    altered, start, model_a, name
):
    folder = altered(model_a)
    write_json(folder / name, SIDE_FILES[name])
    assert_refused(folder, Status.UNSUPPORTED, name)
    with refused(Status.UNSUPPORTED, name):
        start(model_a).update_folder(folder)


NOT_CONFIGS = {
    "empty": b"",
    "cut short": b'{"model_type": "qwen3_moe", "hidden_si',
    "a list": b"[]",
    "two objects": b"{} {}",
    "a web page": b"<!doctype html><title>401</title>",
    "UTF-16": '{"model_type": "llama"}'.encode("utf-16"),
    "nested without end": b"[" * 100_000,
    "an LFS pointer": LFS_POINTER.encode(),
}


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
@pytest.mark.parametrize("content", NOT_CONFIGS.values(), ids=NOT_CONFIGS)
def test_a_file_that_is_not_a_json_object_is_named(altered, model_a, name, content):
    folder = altered(model_a)
    (folder / name).write_bytes(content)
    with refused(Status.INVALID, name):
        Engine(folder)


def test_a_missing_folder_or_config_is_named(tmp_path):
    assert_refused(tmp_path / "nowhere", Status.NOT_FOUND, "nowhere")
    assert_refused(tmp_path, Status.NOT_FOUND, "config.json")
    assert_refused(None, Status.INVALID, "model")


def test_sizes_whose_product_overflows_are_refused(altered, model_a):
    folder = altered(model_a, **dict.fromkeys(SIZES[:8], 2**24))
    with refused((Status.INVALID, Status.UNSUPPORTED, Status.NO_MEMORY)):
        Engine(folder, dummy_weights=True)


BAD_OPTIONS = [
    ("size", {"size": 4}),
    ("quantum", {"kernels": "quantum"}),
    ("device", {"device": 7}),
    ("dtype", {"dtype": 7}),
    ("kv_dtype", {"kv_dtype": -1}),
    ("threads", {"threads": 2**40}),
    ("max_model_len", {"max_model_len": 1025}),
    ("max_model_len", {"max_model_len": 512, "max_total_tokens": 256}),
    ("max_total_tokens", {"max_total_tokens": 2**64 - 1}),
    ("max_batch_tokens", {"max_batch_tokens": 2**64 - 1}),
    ("redundant_experts", {"redundant_experts": 2**64 - 1}),
    ("update_idle_seconds", {"update_idle_seconds": -1.0}),
    ("update_idle_seconds", {"update_idle_seconds": math.nan}),
]


@pytest.mark.parametrize(("word", "options"), BAD_OPTIONS, ids=[word for word, _ in BAD_OPTIONS])
def test_a_bad_option_is_refused_by_name(model_a, word, options):
    assert_refused(model_a, (Status.INVALID, Status.UNSUPPORTED), word, **options)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        (
            "qwen3_5",
            {"layer_types": ["linear_attention", "sliding_attention", "moe"]},
            'layer_types has "sliding_attention"',
        ),
        ("qwen3_5", {"layer_types": ["linear_attention"]}, "layer_types has 1 entries"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "(6) is not a multiple of linear_num_key_heads"),
        ("qwen3_5", {"linear_conv_kernel_dim": 9}, "linear_conv_kernel_dim"),
        ("qwen3_next", {"rope_scaling": {"mrope_section": [1, 1, 1]}}, "mrope_section"),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, "may have only M, *, E and -"),
        ("nemotron_h", {"hybrid_override_pattern": ""}, "must give from 1 to 512 layers"),
        ("nemotron_h", {"time_step_limit": [0.0, 100.0]}, "time_step_limit"),
        ("nemotron_h", {"time_step_limit": [0.001, float("inf")]}, "time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, 'mlp_hidden_act "gelu"'),
        ("nemotron_h", {"mlp_bias": True}, "mlp_bias"),
        ("granitemoehybrid", {"mamba_n_heads": 11}, "11 Mamba heads"),
    ],
)
def test_what_a_hybrid_cannot_be_is_refused_by_name(tmp_path, family, changes, words):
    for no_limit in (math.inf, 1e308):
        config = published_config(family, time_step_limit=[0.0, no_limit])
        write_json(tmp_path / "config.json", config)
        assert inspect(tmp_path).state_bytes > 0
    edit_json(tmp_path / "config.json", **changes)
    with refused([Status.INVALID, Status.UNSUPPORTED], words):
        inspect(tmp_path)
