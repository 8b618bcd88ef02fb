"""Speculative decoding changes no bit: every result equals that of an engine without it."""

import json
from ctypes import c_char_p

import numpy as np
import pytest
from support.completions import COMPLETIONS, body_for
from support.engine import Finish, Logprobs, inspect
from support.models import encode
from support.rollouts import metric
from support.traffic import (
    COIN,
    DRAFTS,
    NO_DRAFTS,
    PAGE,
    accepts_and_rejects,
    prompt_of,
    submit,
    together,
)

PROMPT = prompt_of(21)
A, B, C = encode("abc")
FEW = {"logit_bias": {A: 30.0, B: 30.0, C: 30.0}, "temperature": 3.0}


@pytest.fixture
def pair(start):
    """An engine that drafts, and a plain one on one rank."""
    return lambda folder, **options: (
        start(folder, **DRAFTS | options),
        start(folder, ranks=1, **NO_DRAFTS),
    )


def everything(request):
    outputs = request.results()
    masked = range(len(outputs) * request.sampling.sampling_mask)
    stops = [(output.stop_token, output.stop_string) for output in outputs]
    ranks = [request.output_ranks(index) for index in range(len(outputs))]
    scores = [part.tobytes() for part in request.scores()]
    return outputs, stops, ranks, scores, [request.masks(index) for index in masked]


RULES = {
    "greedy": {"temperature": 0.0},
    "filters": {"top_k": 2, "top_p": 0.9, "sampling_mask": True},
    "penalties": {"repetition_penalty": 1.02, "presence_penalty": 0.5, "frequency_penalty": 0.3},
    "scoring": {"prompt_logprobs": True},
    "stop strings": {"stop_strings": ["abc", "ccb", "bba"], "min_tokens": 25},
    "stop tokens": {"stop_tokens": [C], "min_tokens": 25},
    "bad words": {"bad_words": (c_char_p * 1)(b"ab"), "bad_word_count": 1},
    "grammar": {"structured_outputs": json.dumps({"regex": "(a[bc]{2}|[bc]x){9,14}"})},
}


@pytest.mark.parametrize("name", RULES)
def test_every_rule_of_sampling_and_stopping_gives_the_same(pair, model_a, name):
    """The second time, the first answers are there to draft from, up to their very ends."""
    engine, plain = pair(model_a)
    rules = FEW | {"n": 3, "max_tokens": 50, "logprobs_mode": Logprobs.PROCESSED} | RULES[name]
    expected = everything(submit(plain, PROMPT, **rules))
    for _ in range(2):
        assert everything(submit(engine, PROMPT, **rules)) == expected
    assert accepts_and_rejects(engine)
    if "stop" in name:
        assert Finish.STOPPED in [output.finish for output in expected[0]]


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("qwen3_moe", 3),
        ("gpt_oss", 1),
        ("glm_moe_dsa", 1),
        ("qwen3_5_moe", 1),
        ("nemotron_h", 2),
        ("llama", 1),
    ],
)
def test_rejected_rows_leave_nothing_in_any_cache_or_in_the_load(pair, models, family, ranks):
    engine, plain = pair(models(family), ranks=ranks, threads=2)
    prompts = [prompt_of(length) for length in (1, 5, 13)]
    outputs, expected = (together(each, prompts, max_tokens=60, **COIN) for each in (engine, plain))
    assert outputs == expected and accepts_and_rejects(engine)
    found, wanted = engine.report(), plain.report()
    assert (found.computed_tokens, found.kv_tokens_used) == (wanted.computed_tokens, 0)
    assert found.steps < wanted.steps
    if engine.info.experts:
        np.testing.assert_array_equal(engine.expert_load(), plain.expert_load())

    for prompt, output in zip(prompts, outputs, strict=True):
        turns = [submit(each, prompt + output.tokens + [3]) for each in (engine, plain)]
        assert turns[0].result() == turns[1].result()
        assert turns[0].reply().cached_tokens == turns[1].reply().cached_tokens >= 3 * PAGE


def test_drafts_take_only_what_a_crowded_step_has_left(pair, model_a):
    engine, plain = pair(model_a, max_total_tokens=8 * PAGE, max_batch_tokens=8)
    prompts = [prompt_of(20, seed) for seed in range(4)]
    rules = COIN | {"n": 2, "max_tokens": 50}
    assert together(engine, prompts, **rules) == together(plain, prompts, **rules)
    assert engine.report().preemptions > 0 and accepts_and_rejects(engine)


@pytest.mark.parametrize(
    ("options", "salt", "shares"),
    [({}, "", True), ({}, "other", False), ({"no_prefix_cache": True}, "", False)],
)
def test_requests_draft_from_each_other_only_if_they_could_share_kv(
    start, model_a, options, salt, shares
):
    engine = start(model_a, speculative_tokens=7, **DRAFTS | options)
    first = submit(engine, PROMPT, 40, temperature=9.0).result()
    assert engine.report().steps == 40
    assert submit(engine, PROMPT, 40, temperature=9.0, cache_salt=salt).result() == first
    assert engine.report().steps - 40 == (5 if shares else 40)


def test_priced_drafts_give_the_same_too(pair, model_a):
    """How many there are depends on the machine, but the first step has only its prior to go by."""
    engine, plain = pair(model_a, draft_min_chance=0.0)
    rules = {"logit_bias": {A: 1e4}, "max_tokens": 100}
    assert submit(engine, [A] * 40, **rules).result() == submit(plain, [A] * 40, **rules).result()
    assert engine.report().accepted_tokens > 0


def test_the_table_of_suffixes_is_counted_and_bounded(model_a):
    sizes = [inspect(model_a, max_total_tokens=size, **DRAFTS).suffix_bytes for size in (64, 2**24)]
    assert sizes == [2**16, 2**24]
    assert inspect(model_a, **NO_DRAFTS).suffix_bytes == 0


def test_the_cpu_drafts_by_default(model_a):
    assert inspect(model_a).speculative_tokens == 15


def test_a_server_counts_drafts_under_vllms_names(serve, shared_server, model_a):
    config = {"method": "suffix", "suffix_decoding_min_token_prob": 0.001}
    server = serve(model_a, "--speculative-config", json.dumps(config), "--spec-tokens", 3)
    body = body_for(COMPLETIONS, PROMPT, 12, {"temperature": 9})
    expected = shared_server.post(COMPLETIONS, body)["choices"]
    assert [server.post(COMPLETIONS, body)["choices"] for _ in range(2)] == [expected] * 2
    names = "drafts", "draft_tokens", "accepted_tokens"
    assert [metric(server, f"vllm:spec_decode_num_{name}_total") for name in names] == [3, 9, 9]
    assert [server.get("/berth/status")[name] for name in names] == [3, 9, 9]
    assert "no effect" not in server.log()
