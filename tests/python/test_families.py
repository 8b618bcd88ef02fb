"""Every family, and every option that changes its arithmetic, against transformers."""

import numpy as np
import pytest
from checkpoints import write_json
from engine import Dtype
from models import FAMILIES, VOCABULARY, Transformers, log_softmax, present, published_config
from traffic import distributions, fresh, prompt_of, submit

TOLERANCE = 1e-3
FULL, SLIDING = "full_attention", "sliding_attention"
WINDOW = {"use_sliding_window": True, "sliding_window": 11}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 6.0,
    "original_max_position_embeddings": 96,
}
DEFAULTS = {"rms_norm_eps": ..., "rope_theta": ..., "hidden_act": ...}


def yarn(**options):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    return {"rope_scaling": present(scaling | options)}


def layers_of(*types):
    return WINDOW | {"layer_types": list(types)}


VARIANTS = {
    "qwen3_moe": {
        "defaults": DEFAULTS | {"norm_topk_prob": ..., "head_dim": ..., "hidden_size": 84},
        "biases, tied": {"attention_bias": True, "tie_word_embeddings": True},
        "dense first and last": {"mlp_only_layers": [0, 2]},
        "sparse step": {"decoder_sparse_step": 2},
        "window in every layer": WINDOW | {"max_window_layers": 2},
        "window not enabled": {"sliding_window": 11},
        "one expert a token": {"num_experts_per_tok": 1, "norm_topk_prob": False},
        "all experts a token": {"num_experts_per_tok": 7},
        "many experts": {"num_experts": 67, "num_experts_per_tok": 8, "num_hidden_layers": 1},
        "wide": {
            "hidden_size": 531,
            "moe_intermediate_size": 275,
            "head_dim": 64,
            "num_attention_heads": 9,
            "num_key_value_heads": 1,
            "num_hidden_layers": 1,
        },
        "yarn": yarn(),
    },
    "qwen2_moe": {
        "normalised, no biases": {"norm_topk_prob": True, "qkv_bias": False},
        "dense middle": {"mlp_only_layers": [1], "tie_word_embeddings": True},
        "window in even layers": WINDOW | {"max_window_layers": 2},
        "layer types": layers_of(FULL, SLIDING, FULL),
    },
    "mixtral": {
        "defaults": DEFAULTS,
        "window": {"sliding_window": 16},
        "window of one": {"sliding_window": 1},
        "head size": {"head_dim": 10, "num_key_value_heads": 6},
    },
    "olmoe": {
        "defaults": DEFAULTS | {"num_key_value_heads": None},
        "clipped": {"clip_qkv": 0.8},
        "biases, normalised": {"attention_bias": True, "norm_topk_prob": True},
    },
    "granitemoe": {
        "defaults": DEFAULTS | {key: ... for key in FAMILIES["granitemoe"] if "num_" not in key},
        "biases, tied": {"attention_bias": True, "tie_word_embeddings": True},
    },
    "qwen3": {
        "defaults": DEFAULTS | {"head_dim": ...},
        "biases, tied": {"attention_bias": True, "tie_word_embeddings": True},
        "window in late layers": WINDOW | {"max_window_layers": 1},
        "layer types": layers_of(SLIDING, FULL, SLIDING),
    },
    "qwen2": {
        "window in late layers": WINDOW | {"sliding_window": 17, "max_window_layers": 2},
        "window not enabled": {"sliding_window": 11, "max_window_layers": 0},
        "layer types": layers_of(SLIDING, SLIDING, FULL),
        "yarn under its old key": yarn(type="yarn", rope_type=...),
    },
    "llama": {
        "defaults": DEFAULTS | {"num_key_value_heads": ...},
        "biases": {"attention_bias": True, "mlp_bias": True},
        "head size, tied": {"head_dim": 34, "num_key_value_heads": 1, "tie_word_embeddings": True},
        "integer theta": {"rope_theta": 500000},
        "linear": {"rope_scaling": {"rope_type": "linear", "factor": 2.5}},
        "llama3": {"rope_scaling": LLAMA3},
        "yarn betas": yarn(beta_fast=8, beta_slow=0.25),
        "yarn untruncated": yarn(truncate=False),
        "yarn attention factor": yarn(attention_factor=0.8),
        "yarn mscale": yarn(mscale=2.0, mscale_all_dim=0.5),
        "yarn lone mscale": yarn(mscale=2.0),
        "yarn without an original length": yarn(original_max_position_embeddings=...),
    },
}
CASES = [
    pytest.param(family, changes, id=f"{family}: {name}")
    for family, variants in VARIANTS.items()
    for name, changes in ({"plain": {}} | variants).items()
]


def largest_error(engine, folder, prompt, max_tokens):
    """Over the whole distribution at every position of the prefill and the decode."""
    request = submit(engine, prompt, max_tokens, top_logprobs=VOCABULARY, prompt_logprobs=True)
    output = request.result()
    prompt_logprobs, prompt_top = request.scores()
    tokens = prompt + output.tokens
    assert len(output.tokens) == max_tokens

    logits, routed = Transformers(folder).run(tokens[:-1])
    expected = log_softmax(logits)
    assert expected.std() > 1, "nearly uniform logits would hide a fault"
    if routed.size:
        np.testing.assert_array_equal(output.routed, routed)

    found = distributions(np.concatenate([prompt_top[1:], output.top]))
    chosen = np.concatenate([prompt_logprobs[1:], output.logprobs])
    np.testing.assert_array_equal(chosen, found[np.arange(len(found)), tokens[1:]])
    return np.abs(found - expected).max()


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_logprobs_and_routes_are_transformers(models, start, record_property, family, changes):
    folder = models(family, **changes)
    error = largest_error(start(folder, kv_dtype=Dtype.FLOAT32), folder, prompt_of(41), 12)
    record_property("logprob_error", float(error))
    assert error < TOLERANCE


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_both_config_generations_give_the_same_bits(models, altered, family, changes):
    saved = models(family, **changes)
    published = altered(saved)
    write_json(published / "config.json", published_config(family, **changes))
    assert fresh(published, [prompt_of(41)]) == fresh(saved, [prompt_of(41)])


@pytest.mark.parametrize("window", [None, 19, 256, 300])
@pytest.mark.parametrize("prompt_length", [250, 505])
def test_attention_is_transformers_far_into_a_sequence(models, start, window, prompt_length):
    folder = models("mixtral", sliding_window=window, num_hidden_layers=2)
    engine = start(folder, kv_dtype=Dtype.FLOAT32, max_batch_tokens=200)
    assert largest_error(engine, folder, prompt_of(prompt_length), 24) < TOLERANCE


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["qwen2_moe", "granitemoe"])
def test_sixteen_bit_weights_lose_nothing_more(models, start, family, dtype):
    folder = models(family, dtype=dtype)
    engine = start(folder, kv_dtype=Dtype.FLOAT32)
    assert engine.info.dtype == Dtype[dtype.upper()]
    assert largest_error(engine, folder, prompt_of(41), 12) < TOLERANCE


@pytest.mark.parametrize(("kv_dtype", "bits"), [(Dtype.FLOAT16, 11), (Dtype.BFLOAT16, 8)])
def test_sixteen_bit_kv_is_as_close_as_its_precision(models, start, kv_dtype, bits):
    # A dense model, since one changed choice of expert would be a jump of any size.
    folder = models("qwen3")
    engine, wide = start(folder, kv_dtype=kv_dtype), start(folder, kv_dtype=Dtype.FLOAT32)
    assert engine.info.kv_bytes < 0.6 * wide.info.kv_bytes
    assert 2**-bits < largest_error(engine, folder, prompt_of(41), 12) < 64 * 2**-bits
