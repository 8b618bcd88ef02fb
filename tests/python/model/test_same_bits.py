"""A token's logits depend on the weights and the tokens before it, and on nothing else."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.engine import Dtype, inspect
from support.models import FAMILIES, VOCABULARY
from support.native import BerthError, Status
from support.processor import (
    EXACT,
    ROUNDING,
    available,
    fastest,
    portable,
    require,
    tuned_kernel_sets,
)
from support.traffic import NO_DRAFTS, PAGE, answers, fresh, prompt_of, submit

LENGTHS = [1, 2, 15, 16, 17, 33, 70, 270]
MIXED = [prompt_of(length) for length in LENGTHS]
WIDE = {"hidden_size": 531, "moe_intermediate_size": 275, "head_dim": 128, "num_hidden_layers": 1}
MODELS = {
    "qwen3_moe": {"dtype": "bfloat16"},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 2},
}


@functools.cache
def alone(folder):
    return fresh(folder, MIXED, 20)


@pytest.fixture(params=MODELS)
def folder(request, models):
    return models(request.param, **MODELS[request.param])


def test_the_default_kernel_set_is_the_fastest_that_linux_reports(model_a):
    assert inspect(model_a).kernels.decode() == fastest()
    assert inspect(model_a, kernels="portable").kernels.decode() == portable()


def test_a_kernel_set_that_the_processor_lacks_is_refused_by_name(model_a):
    for kernels in (EXACT | ROUNDING).keys() - available(EXACT | ROUNDING):
        with pytest.raises(BerthError, match=kernels) as refusal:
            inspect(model_a, kernels=kernels)
        assert refusal.value.status in (Status.UNSUPPORTED, Status.INVALID)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kernel_set_gives_the_references_bits(models, family):
    expected = fresh(models(family), kernels="reference")
    for kernels in tuned_kernel_sets():
        assert fresh(models(family), kernels=kernels) == expected, kernels


@pytest.mark.parametrize("dtype", [Dtype.BFLOAT16, Dtype.FLOAT16, Dtype.FLOAT32], ids=repr)
@pytest.mark.parametrize(("changes", "length"), [({}, 270), (WIDE, 21)], ids=["long", "wide"])
def test_kernel_sets_agree_in_every_format(models, start, dtype, changes, length):
    folder, prompts = models(**changes), [prompt_of(length), prompt_of(3)]
    expected = fresh(folder, prompts, kernels="reference", dtype=dtype, kv_dtype=dtype)
    for kernels in tuned_kernel_sets():
        engine = start(folder, kernels=kernels, dtype=dtype, kv_dtype=dtype, threads=2)
        assert answers(engine, prompts) == expected, kernels


@pytest.mark.parametrize("kernels", ROUNDING)
def test_a_set_that_rounds_inputs_has_its_own_bits_at_every_batch(models, start, kernels):
    folder, rounding = models(dtype="bfloat16"), {"kernels": kernels}
    require(kernels)
    expected = [fresh(folder, [prompt], 20, **rounding)[0] for prompt in MIXED]
    assert expected != fresh(folder, MIXED, 20, kernels="portable")
    for options in {"threads": 2}, {"max_batch_tokens": 7}, {"ranks": 3}:
        assert answers(start(folder, **rounding, **options), MIXED, 20) == expected, options


SETTINGS = [
    {"max_num_seqs": 8},
    {"max_num_seqs": 3},
    {"max_num_seqs": 1, "max_batch_tokens": 1},
    {"max_num_seqs": 4, "max_batch_tokens": 7},
    {"max_batch_tokens": 16},
    {"max_batch_tokens": 101},
    {"threads": 2},
    {"threads": 5, "max_batch_tokens": 64},
    {"redundant_experts": 4},
]


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_batches_chunks_and_threads_change_no_bit(start, folder, options):
    engine = start(folder, **options, **NO_DRAFTS)
    engine.pause()
    requests = [submit(engine, prompt, 20) for prompt in MIXED]
    engine.resume()
    assert [request.result() for request in requests] == alone(folder)

    report, info = engine.report(), engine.info
    assert report.computed_tokens == sum(LENGTHS) + 19 * len(LENGTHS)
    assert report.steps >= report.computed_tokens / info.max_batch_tokens
    assert report.steps >= report.sampled_tokens / info.max_num_seqs
    assert (report.steps < report.sampled_tokens) == (info.max_num_seqs > 1)


def test_callers_on_many_threads_get_their_own_answers(start, folder):
    engine = start(folder)
    with ThreadPoolExecutor(len(MIXED)) as pool:
        outputs = list(pool.map(lambda prompt: submit(engine, prompt, 20).result(), MIXED * 2))
    assert outputs == alone(folder) * 2


def test_prefill_gives_the_bits_of_decode(start, folder):
    engine, prompt = start(folder, no_prefix_cache=True), prompt_of(245)
    decoded = submit(engine, prompt, 30, top_logprobs=VOCABULARY).result()
    request = submit(
        engine, prompt + decoded.tokens, 1, top_logprobs=VOCABULARY, prompt_logprobs=True
    )
    logprobs, top = request.scores()
    assert logprobs[len(prompt) :].tobytes() == decoded.logprobs.tobytes()
    assert top[len(prompt) :].tobytes() == decoded.top.tobytes()
    np.testing.assert_array_equal(request.result().routed[:-1], decoded.routed)


def test_cache_hits_change_no_bit(start, folder):
    engine = start(folder)
    answers(engine, MIXED, 20)
    requests = [submit(engine, prompt, 20) for prompt in MIXED]
    assert [request.result() for request in requests] == alone(folder)
    cached = [request.reply().cached_tokens for request in requests]
    assert cached == [(length - 1) // PAGE * PAGE for length in LENGTHS]


@pytest.mark.parametrize("no_prefix_cache", [False, True])
def test_preemption_changes_no_bit(start, folder, no_prefix_cache):
    prompts = [prompt_of(length) for length in (5, 9, 14, 20, 27)]
    engine = start(folder, max_total_tokens=8 * PAGE, no_prefix_cache=no_prefix_cache)
    engine.pause()
    requests = [submit(engine, prompt, 70) for prompt in prompts]
    engine.resume()
    assert [request.result() for request in requests] == fresh(folder, prompts, 70)

    report = engine.report()
    assert report.preemptions == sum(request.reply().preemptions for request in requests) > 0
    assert (report.kv_tokens_used, report.running, report.waiting) == (0, 0, 0)


@pytest.mark.parametrize("length", [1, 48, 53])
def test_samples_that_share_a_prefill_equal_requests_that_do_not(start, folder, length):
    engine, prompt = start(folder), prompt_of(length)
    outputs = submit(engine, prompt, 20, n=5).results()
    assert engine.report().computed_tokens <= length + 4 * PAGE + 5 * 20
    assert len({tuple(output.tokens) for output in outputs}) == 5
    assert outputs[:1] == fresh(folder, [prompt], 20)

    scorer = start(folder, no_prefix_cache=True)
    for output in outputs:
        request = submit(scorer, prompt + output.tokens, 1, prompt_logprobs=True)
        assert request.scores()[1][length:].tobytes() == output.top.tobytes()
        np.testing.assert_array_equal(request.result().routed[:-1], output.routed)


@pytest.mark.parametrize(
    "options",
    [{"max_num_seqs": 2}, {"max_total_tokens": 6 * PAGE}, {"no_prefix_cache": True}],
    ids=str,
)
def test_samples_are_the_same_when_they_cannot_run_together(start, folder, options):
    expected = submit(start(folder), prompt_of(37), 40, n=6).results()
    assert submit(start(folder, **options), prompt_of(37), 40, n=6).results() == expected


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe_lite", "gpt_oss"])
def test_samples_that_read_a_prefix_together_equal_those_that_run_alone(
    start, models, family, threads
):
    """The prompts part after zero, one and two blocks of attention, and arrive out of order. The
    samples of the first fill their second block while they decode."""
    stem, other = prompt_of(530), prompt_of(290)
    prompts = [stem[:509], other, stem, stem[:300] + other[:230], stem[:515] + other[:9]]

    def samples(**options):
        engine = start(models(family), **options)
        answers(engine, [stem], 1)
        engine.pause()
        requests = [submit(engine, prompt, 6, n=5) for prompt in prompts]
        engine.resume()
        return [request.results() for request in requests]

    assert samples(threads=threads) == samples(max_num_seqs=1)


def test_a_step_may_have_more_sequences_than_attention_sorts_at_once(start, model_a):
    prompts = [prompt_of(257), prompt_of(258)]

    def samples(max_num_seqs):
        engine = start(
            model_a, max_num_seqs=max_num_seqs, max_batch_tokens=2048, max_total_tokens=2**16
        )
        engine.pause()
        requests = [submit(engine, prompt, 4, n=520) for prompt in prompts]
        engine.resume()
        return [request.results() for request in requests], engine.report().steps

    together, steps = samples(1040)
    assert steps < 8
    assert together == samples(64)[0]
