"""What a GPU computes, against transformers, and how it samples, against numpy."""

import numpy as np
import pytest
from support.checkpoints import read_json
from support.engine import Dtype, Logprobs
from support.gpus import gpu_of_each_vendor, on_one_card, some  # noqa: F401 (a fixture)
from support.models import FAMILIES, ROUTER_BIAS, VOCABULARY, Transformers, log_softmax
from support.quantized import SLOT_FORMATS
from support.sampling import PROMPT, SETTINGS, adjusted, filtered
from support.traffic import (
    COIN,
    DRAFTS,
    NO_DRAFTS,
    accepts_and_rejects,
    answers,
    distributions,
    prompt_of,
    submit,
    together,
)
from support.variants import VARIANTS

CASES = {
    f"{family}: {name}": (family, changes)
    for family, variants in VARIANTS.items()
    for name, changes in ({"plain": {}} | variants).items()
}


# Of a sigmoid router's scores. It is less than the seeded biases differ by.
NEAR_TIE = 0.02


def errors(engine, folder, prompt, max_tokens):
    """The engine's at each position, and those of transformers in BF16, both against float32.

    A sigmoid router's last choice weighs as much as its first, so a near tie that falls the other
    way would drown all else. So all three take the engine's routes, once float32 has shown that
    each is its own or a near tie."""
    request = submit(engine, prompt, max_tokens, top_logprobs=VOCABULARY, prompt_logprobs=True)
    output = request.result()
    tokens = prompt + output.tokens[:-1]
    found = distributions(np.concatenate([request.scores()[1][1:], output.top]))
    logits, routed = Transformers(folder).favour(output.routed, NEAR_TIE).run(tokens)
    if any(name.endswith(ROUTER_BIAS) for name in engine.names()):
        # Past its budget an indexer has near ties too. tests/gpu/operations checks its picks.
        sure = read_json(folder / "config.json").get("index_topk")
        np.testing.assert_array_equal(np.sort(output.routed[:sure]), np.sort(routed[:sure]))
    exact = log_softmax(logits)
    assert exact.std() > 1, "nearly uniform logits would hide a fault"
    rounded = log_softmax(
        Transformers(folder, "bfloat16").favour(output.routed, 9.0).run(tokens)[0]
    )
    return np.abs(found - exact).mean(-1), np.abs(rounded - exact).mean(-1)


def assert_within_twice(ours, theirs, folder):
    assert ours.mean() <= 2 * theirs.mean()
    # Either side may choose another expert at a near tie, which is a jump of any size.
    if "expert" not in (folder / "config.json").read_text():
        assert ours.max() <= 2 * theirs.max()


@pytest.mark.parametrize(
    "case", some(CASES, *(f"{family}: plain" for family in FAMILIES), "qwen3_5_moe: defaults")
)
def test_the_error_is_at_most_twice_that_of_transformers_in_bfloat16(models, on_gpu, case):
    family, changes = CASES[case]
    folder = models(family, dtype="bfloat16", **changes)
    ours, theirs = errors(on_gpu(folder), folder, prompt_of(41), 4)
    assert_within_twice(ours, theirs, folder)


@pytest.mark.real_gpu
@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("kv_dtype", [Dtype.FLOAT16, Dtype.BFLOAT16], ids=repr)
def test_so_it_is_far_into_a_sequence(models, on_gpu, window, kv_dtype):
    changes = {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 0}
    folder = models("qwen3", dtype="bfloat16", head_dim=128, **changes if window else {})
    engine = on_gpu(folder, kv_dtype=kv_dtype, max_batch_tokens=400)
    assert_within_twice(*errors(engine, folder, prompt_of(900), 24), folder)


@pytest.mark.parametrize("name", some(SLOT_FORMATS, "int4", "fp8 block", "awq", "modelopt nvfp4"))
def test_a_quantized_model_computes_with_the_values_that_it_holds(quantized, altered, on_gpu, name):
    made = quantized(name)
    engine = on_gpu(made.folder, **made.options)
    held = {tensor: engine.read(tensor, Dtype.FLOAT32) for tensor in engine.names()}
    folder = altered(quantized("float").folder, held)
    assert_within_twice(*errors(engine, folder, prompt_of(20), 3), folder)


def test_the_bits_do_not_depend_on_batch_chunks_or_cache(model_a, on_gpu):
    prompts = [prompt_of(length) for length in (1, 7, 35)]
    alone = on_gpu(model_a, max_batch_tokens=9, no_prefix_cache=True)
    expected = [answers(alone, [prompt], 3)[0] for prompt in prompts]
    engine = on_gpu(model_a)
    assert together(engine, prompts, max_tokens=3) == expected
    assert answers(engine, prompts[-1:], 3) == expected[-1:]
    assert engine.report().cached_tokens == 32
    scored = submit(engine, prompts[1] + expected[1].tokens, 0, prompt_logprobs=True)
    assert scored.scores()[0][7:].tobytes() == expected[1].logprobs.tobytes()


@pytest.mark.parametrize(("family", "ranks"), [("qwen3_5_moe", 1), ("nemotron_h", 2)])
def test_nor_do_they_in_recurrent_layers_with_snapshots_that_are_evicted(
    models, on_gpu, family, ranks
):
    """On one GPU, steps run ahead of the host, so the state passes a token that ends the answer."""
    folder = models(
        family, dtype="bfloat16", hidden_size=24, **{} if ranks > 1 else {"num_hidden_layers": 2}
    )
    cold = on_gpu(folder, max_batch_tokens=9, no_prefix_cache=True)
    engine = on_gpu(folder, ranks=ranks, max_mamba_cache_size=5)
    prompt = prompt_of(41)
    (expected,) = answers(cold, [prompt], 9)
    assert submit(engine, prompt, 9, n=2).result() == expected
    assert engine.report().cached_tokens == 32
    turn = prompt + expected.tokens
    assert answers(engine, [turn], 2) == answers(cold, [turn], 2)
    others = [prompt_of(25, seed) for seed in range(4 * ranks)]
    assert together(engine, others, max_tokens=1)[-1:] == answers(cold, others[-1:], 1)
    assert engine.report().snapshots_evicted > 0


@pytest.mark.parametrize(("family", "ranks"), [("glm_moe_dsa", 1), ("gpt_oss", 2)])
@on_one_card("h100")
def test_nor_in_sparse_latent_attention_or_with_sinks(models, on_gpu, family, ranks):
    folder, prompt = models(family, dtype="bfloat16", hidden_size=24), prompt_of(35)
    (expected,) = answers(on_gpu(folder, max_batch_tokens=9, no_prefix_cache=True), [prompt], 3)
    engine = on_gpu(folder, ranks=ranks)
    assert together(engine, [prompt_of(3), prompt], max_tokens=3)[1] == expected
    (prefilled,) = answers(engine, [prompt + expected.tokens[:2]], 1)
    assert prefilled.top.tobytes() == expected.top[2:].tobytes()


def test_nor_on_the_kernels_that_only_a_long_prompt_reaches(models, on_gpu):
    """Chunks of 512 take the wide matmul. Past 1,024 positions, blocks share a row's attention."""
    shape = {"num_hidden_layers": 1, "mlp_only_layers": [], "hidden_size": 24, "head_dim": 8}
    folder = models(dtype="bfloat16", max_position_embeddings=2048, **shape)
    prompt, options = prompt_of(1030), {"max_total_tokens": 2048, "no_prefix_cache": True}
    engine = on_gpu(folder, max_batch_tokens=512, **options)
    (wide,) = answers(engine, [prompt], 2)
    assert answers(on_gpu(folder, **options), [prompt], 2) == [wide]
    (prefilled,) = answers(engine, [prompt + wide.tokens[:1]], 1)
    assert prefilled.top.tobytes() == wide.top[1:].tobytes()


def test_steps_that_start_ahead_equal_tokens_asked_for_one_at_a_time(models, on_gpu):
    """Samples stop while their next row runs, and that row's page goes to one that was waiting."""
    shape = {"num_hidden_layers": 1, "mlp_only_layers": [], "hidden_size": 24, "head_dim": 8}
    engine = on_gpu(models(dtype="bfloat16", **shape), max_total_tokens=64, max_num_seqs=3)
    rules = {"repetition_penalty": 1.5, "top_k": 9, "sampling_mask": True}
    cases = [(prompt_of(length), count) for length, count in [(14, 3), (13, 6), (15, 5), (9, 2)]]
    expected = []
    for prompt, count in cases:
        singles = []
        for _ in range(count):
            so_far = [token for single in singles for token in single.result().tokens]
            singles.append(submit(engine, prompt + so_far, 1, **rules))
        expected.append(singles)
    engine.flush_cache()

    engine.pause()
    requests = [
        submit(engine, prompt, 30, stop_tokens=singles[-1].result().tokens, **rules)
        for (prompt, _), singles in zip(cases, expected, strict=True)
    ]
    engine.resume()
    for request, singles in zip(requests, expected, strict=True):
        output, parts = request.result(), [single.result() for single in singles]
        assert output.tokens == [part.tokens[0] for part in parts]
        assert output.top.tobytes() == b"".join(part.top.tobytes() for part in parts)
        assert output.routed.tobytes() == parts[-1].routed.tobytes()
        assert request.masks() == [single.masks()[0] for single in singles]
    report = engine.report()
    assert report.preemptions > 0 and report.kv_tokens_used == 0


@on_one_card("h100")
def test_drafts_change_no_bit_and_no_load(models, on_gpu):
    """On one GPU, steps run ahead until there is a guess, and again at the end of a page."""
    folder = models("qwen3_5_moe", dtype="bfloat16", hidden_size=24, num_hidden_layers=2)
    engine = on_gpu(folder, ranks=1, speculative_tokens=3, **DRAFTS)
    plain = on_gpu(folder, ranks=1, **NO_DRAFTS)
    found, expected = (submit(each, prompt_of(5), 14, **COIN).result() for each in (engine, plain))
    assert found == expected and accepts_and_rejects(engine)
    np.testing.assert_array_equal(engine.expert_load(), plain.expert_load())


def test_every_rule_of_sampling_reaches_the_device(models, on_gpu):
    """All in one batch, each against numpy on the raw logprobs that the engine itself reports."""
    engine = on_gpu(models(dtype="bfloat16", num_hidden_layers=1))
    names = some(SETTINGS, "hot", "top-p", "all")
    # A repetition penalty scales logits, which can't be had from logprobs. It has the next test.
    cases = [{"temperature": 1.0} | SETTINGS[name] | {"repetition_penalty": 1} for name in names]
    engine.pause()
    requests = [
        [
            submit(engine, PROMPT, 3, top_logprobs=VOCABULARY, **rules | more)
            for more in ({}, {"logprobs_mode": Logprobs.PROCESSED, "sampling_mask": masked})
        ]
        for rules, name in zip(cases, names, strict=True)
        for masked in ["-" in name or name == "all"]
    ]
    engine.resume()
    for rules, (raw, processed) in zip(cases, requests, strict=True):
        tokens = raw.result().tokens
        rows = enumerate(distributions(raw.result().top))
        expected = np.array(
            [filtered(adjusted(row, tokens[:at], rules), rules) for at, row in rows]
        )
        assert processed.result().tokens == tokens
        np.testing.assert_allclose(distributions(processed.result().top), expected, atol=1e-3)
        if processed.sampling.sampling_mask:
            kept = [np.flatnonzero(np.isfinite(row)).tolist() for row in expected]
            assert [sorted(mask) for mask in processed.masks()] == kept


def test_given_tokens_get_the_logprobs_of_the_whole_list(models, on_gpu):
    engine, wanted = on_gpu(models(dtype="bfloat16", num_hidden_layers=1)), np.int32([9, 0, 200])
    listed = {"logprob_tokens": wanted.ctypes.data, "logprob_token_count": 3, "top_logprobs": 3}
    requests = [submit(engine, [1], 1, **each) for each in ({"top_logprobs": VOCABULARY}, listed)]
    whole, some = (request.result().top[0].tolist() for request in requests)
    assert some == [(token, dict(whole)[token]) for token in wanted]


def test_a_repetition_penalty_lowers_the_tokens_that_were_seen_and_no_others(models, on_gpu):
    engine, prompt = on_gpu(models(dtype="bfloat16", num_hidden_layers=1)), PROMPT[:5]
    rules = {"top_logprobs": VOCABULARY, "logprobs_mode": Logprobs.PROCESSED}
    (plain,), (penalised,) = (
        distributions(submit(engine, prompt, 1, repetition_penalty=each, **rules).result().top)
        for each in (1, 2)
    )
    change = penalised - plain
    assert set(np.flatnonzero(abs(change - change.max()) > 1e-4)) == set(prompt)


@on_one_card("h100")
def test_sampling_that_overflows_the_buffers_takes_turns(models, on_gpu):
    """Each of these masks has room for 1 MiB. The second step must wait for the last turn."""
    shape = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    engine = on_gpu(models("llama", dtype="bfloat16", vocab_size=2**18, **shape))
    rules = {"n": 6, "min_p": 0.5, "sampling_mask": True, "top_logprobs": 0}
    request = submit(engine, [1], 2, **rules)
    outputs = request.results()
    masks = [request.masks(index)[0] for index in range(6)]
    assert all(mask == masks[0] and len(mask) < 2**12 for mask in masks)
    assert {output.tokens[0] for output in outputs} <= set(masks[0])
