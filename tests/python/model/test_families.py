"""Every family, and every option that changes its arithmetic, against transformers."""

import numpy as np
import pytest
from support.agreement import TOLERANCE, largest_error
from support.checkpoints import write_json
from support.engine import Dtype
from support.models import (
    HYBRIDS,
    VOCABULARY,
    published_config,
)
from support.traffic import distributions, fresh, prompt_of, submit
from support.variants import LINEAR, VARIANTS

CASES = [
    pytest.param(family, changes, id=f"{family}: {name}")
    for family, variants in VARIANTS.items()
    for name, changes in ({"plain": {}} | variants).items()
]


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


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {}),
        ("deepseek_v32", {"index_topk": 270}),
        ("glm_moe_dsa", {}),
        ("gpt_oss", {"sliding_window": 128}),
    ],
    ids=str,
)
def test_so_it_is_far_past_an_indexers_budget_or_a_window_with_sinks(
    models, start, family, changes
):
    folder = models(family, **changes)
    engine = start(folder, kv_dtype=Dtype.FLOAT32, max_batch_tokens=200, threads=2)
    assert largest_error(engine, folder, prompt_of(505), 24) < TOLERANCE


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_recurrent_state_is_transformers_over_a_thousand_positions(
    models, start, record_property, family
):
    """In float64, since transformers' own chunked form and recurrence drift apart in float32."""
    folder = models(family)
    engine = start(folder, kv_dtype=Dtype.FLOAT32, max_batch_tokens=200)
    error = largest_error(engine, folder, prompt_of(900), 100, dtype="float64")
    record_property("logprob_error", float(error))
    assert error < TOLERANCE


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_seeded_states_remember(models, start, family):
    """With no attention, only the state can carry a token past the convolutions."""
    only = (
        {"hybrid_override_pattern": "MEM"}
        if family == "nemotron_h"
        else {"layer_types": [LINEAR] * 3}
    )
    engine, rest = start(models(family, **only)), prompt_of(60)
    first, second = (
        distributions(submit(engine, [token, *rest], 1, top_logprobs=VOCABULARY).result().top)
        for token in (1, 2)
    )
    assert np.abs(first - second).max() > 10 * TOLERANCE


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["qwen2_moe", "granitemoe"])
def test_sixteen_bit_weights_lose_nothing_more(models, start, family, dtype):
    folder = models(family, dtype=dtype)
    engine = start(folder, kv_dtype=Dtype.FLOAT32, kernels="portable")
    assert engine.info.dtype == Dtype[dtype.upper()]
    assert largest_error(engine, folder, prompt_of(41), 12) < TOLERANCE


@pytest.mark.parametrize(("kv_dtype", "bits"), [(Dtype.FLOAT16, 11), (Dtype.BFLOAT16, 8)])
def test_sixteen_bit_kv_is_as_close_as_its_precision(models, start, kv_dtype, bits):
    # A dense model, since one changed choice of expert would be a jump of any size.
    folder = models("qwen3")
    engine, wide = start(folder, kv_dtype=kv_dtype), start(folder, kv_dtype=Dtype.FLOAT32)
    assert engine.info.kv_bytes < 0.6 * wide.info.kv_bytes
    assert 2**-bits < largest_error(engine, folder, prompt_of(41), 12) < 64 * 2**-bits
