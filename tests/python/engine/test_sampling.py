"""The distribution that tokens are drawn from, against numpy on transformers' logits."""

import numpy as np
import pytest
from support.engine import MAX_SAMPLES, Dtype, Logprobs
from support.models import END, VOCABULARY, Transformers, log_softmax
from support.sampling import PENALTIES, PROMPT, RECURRING, SETTINGS, adjusted, filtered
from support.traffic import PAGE, distributions, small_engine, submit


@pytest.fixture(scope="module")
def oracle(models):
    return Transformers(models())


@pytest.fixture(scope="module")
def engine(models):
    with small_engine(models(), kv_dtype=Dtype.FLOAT32) as engine:
        yield engine


def expected_distributions(oracle, tokens, settings):
    logits = oracle.run(PROMPT + tokens)[0][len(PROMPT) - 1 : -1]
    scaled = [adjusted(row, tokens[:index], settings) for index, row in enumerate(logits)]
    return {
        Logprobs.RAW: log_softmax(logits),
        Logprobs.TEMPERATURE: np.array(scaled),
        Logprobs.PROCESSED: np.array([filtered(row, settings) for row in scaled]),
    }


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_each_logprobs_mode_reports_its_stage_of_sampling(engine, oracle, settings):
    settings = {"temperature": 1.0} | settings
    requests = {
        mode: submit(engine, PROMPT, 16, logprobs_mode=mode, top_logprobs=VOCABULARY, **settings)
        for mode in Logprobs
    }
    outputs = {mode: request.result() for mode, request in requests.items()}
    tokens = outputs[Logprobs.RAW].tokens
    expected = expected_distributions(oracle, tokens, settings)
    assert np.isfinite(expected[Logprobs.PROCESSED][range(16), tokens]).all()
    for mode, output in outputs.items():
        assert output.tokens == tokens
        found = distributions(output.top)
        np.testing.assert_allclose(found, expected[mode], rtol=0, atol=1e-3, err_msg=mode.name)
        np.testing.assert_array_equal(output.logprobs, found[range(16), tokens])
        places = (output.top["token"] == np.array(tokens)[:, None]).argmax(1)
        assert requests[mode].output_ranks() == (places + 1).tolist()


@pytest.mark.parametrize("name", [name for name in SETTINGS if "-" in name or name == "all"])
def test_a_sampling_mask_is_what_the_filters_left(engine, oracle, name):
    settings = {"temperature": 1.0} | SETTINGS[name]
    request = submit(engine, PROMPT, 16, n=2, sampling_mask=True, **settings)
    assert request.results() == submit(engine, PROMPT, 16, n=2, **settings).results()
    for index, output in enumerate(request.results()):
        expected = expected_distributions(oracle, output.tokens, settings)[Logprobs.PROCESSED]
        kept = [np.flatnonzero(np.isfinite(row)).tolist() for row in expected]
        assert [sorted(mask) for mask in request.masks(index)] == kept


@pytest.mark.parametrize("settings", [{}, RECURRING | PENALTIES], ids=["plain", "penalised"])
def test_temperature_zero_takes_the_likeliest_token(engine, oracle, settings):
    settings = settings | {"temperature": 0.0}
    output = submit(engine, PROMPT, 16, **settings).result()
    expected = expected_distributions(oracle, output.tokens, settings)
    assert output.tokens == expected[Logprobs.TEMPERATURE].argmax(-1).tolist()
    raw = expected[Logprobs.RAW][range(16), output.tokens]
    np.testing.assert_allclose(output.logprobs, raw, rtol=0, atol=1e-3)


@pytest.mark.parametrize("temperature", [1e-4, 1e-30, 1e-300])
@pytest.mark.parametrize("mode", [Logprobs.TEMPERATURE, Logprobs.PROCESSED], ids=repr)
def test_a_tiny_temperature_is_greedy_and_does_not_overflow(engine, temperature, mode):
    output = submit(engine, PROMPT, temperature=temperature, logprobs_mode=mode).result()
    assert output.tokens == submit(engine, PROMPT, temperature=0.0).result().tokens
    assert np.isfinite(output.logprobs).all()
    assert not np.isnan(output.top["value"][output.top["token"] >= 0]).any()


def test_ties_go_to_the_lower_index(models, start):
    engine = start(models())
    routers = [name for name in engine.names() if name.endswith("mlp.gate.weight")]
    engine.patch({name: np.zeros_like(engine.read(name)) for name in ["lm_head.weight", *routers]})

    greedy = submit(engine, PROMPT, temperature=0.0).result()
    assert greedy.tokens == [0] * 8
    assert greedy.top["token"].tolist() == [[0, 1, 2, 3]] * 8
    assert (greedy.routed == [0, 1, 2]).all()
    assert set(submit(engine, PROMPT, 60, top_k=3).result().tokens) == {0, 1, 2}
    flat = submit(engine, PROMPT, 60)
    assert [token + 1 for token in flat.result().tokens] == flat.output_ranks()
    assert set(submit(engine, PROMPT, 60, top_p=2.5 / VOCABULARY).result().tokens) == {0, 1, 2}


def test_a_few_top_logprobs_are_the_start_of_all_of_them(engine):
    whole = submit(engine, PROMPT, top_logprobs=VOCABULARY + 5).result().top
    assert (whole["token"][:, VOCABULARY:] == -1).all()
    assert (np.diff(whole["value"][:, :VOCABULARY]) <= 0).all()
    for count in (1, 5, 64):
        few = submit(engine, PROMPT, top_logprobs=count).result().top
        np.testing.assert_array_equal(few, whole[:, :count])


def assert_frequencies(tokens, probabilities):
    """Pearson's test, five deviations wide, with the rare tokens pooled."""
    observed, expected = np.bincount(tokens, minlength=VOCABULARY), probabilities * len(tokens)
    assert observed[expected == 0].sum() == 0
    common = expected >= 8
    assert common.sum() >= 5
    statistic = ((observed - expected)[common] ** 2 / expected[common]).sum()
    statistic += (observed - expected)[~common].sum() ** 2 / max(expected[~common].sum(), 1)
    assert statistic < common.sum() + 5 * np.sqrt(2 * common.sum())


@pytest.mark.parametrize("name", ["hot", "top-p after top-k", "min-p"])
def test_tokens_are_sampled_as_often_as_their_probability(engine, oracle, name):
    tokens = []
    for seed in (1, 2):
        request = engine.submit(PROMPT, n=MAX_SAMPLES, max_tokens=1, seed=seed, **SETTINGS[name])
        tokens += [output.tokens[0] for output in request.results()]
    expected = expected_distributions(oracle, [0], SETTINGS[name])[Logprobs.PROCESSED][0]
    assert_frequencies(tokens, np.exp(expected))


def test_sampling_is_independent_across_positions_and_neighbouring_seeds(models, start):
    engine = start(models())
    engine.patch({"lm_head.weight": np.zeros_like(engine.read("lm_head.weight"))})
    draws = np.array(
        [
            output.tokens
            for seed in (0, 1, 2, 2**32)
            for output in submit(engine, [1], 100, n=3, top_k=8, seed=seed).results()
        ]
    )
    pairs = draws[:, 0::2] * 8 + draws[:, 1::2]
    assert_frequencies(pairs.ravel(), (np.arange(VOCABULARY) < 64) / 64)
    for shift in (0, 1, 2):
        agreement = (draws[:, None, shift:] == draws[None, :, : 100 - shift]).mean(-1)
        assert agreement[~np.eye(len(draws), dtype=bool)].max() < 0.35


def test_a_request_without_a_seed_gets_a_fresh_one_that_replays_it(engine, models, start):
    sampling = {"max_tokens": 24, "temperature": 1.5, "ignore_eos": True}
    engines = engine, engine, start(models(), kv_dtype=Dtype.FLOAT32), start(models())
    requests = [each.submit(PROMPT, **sampling) for each in engines]
    assert len({request.reply().seed for request in requests}) == 4
    assert len({tuple(request.result().tokens) for request in requests}) == 4
    for request in requests[:3]:
        assert engine.generate(PROMPT, seed=request.reply().seed, **sampling) == request.result()


def test_a_bias_can_force_or_ban_a_token(engine):
    likeliest = submit(engine, PROMPT, 1, temperature=0.0).result().top["token"][0]
    banned = submit(engine, PROMPT, 1, temperature=0.0, logit_bias={int(likeliest[0]): -100.0})
    assert banned.result().tokens == [likeliest[1]]
    assert submit(engine, PROMPT, logit_bias={END: 100.0}).result().tokens == [END] * 8


def test_a_prompts_logprobs_are_raw_whatever_the_sampling(engine, oracle):
    request = submit(
        engine, PROMPT, 2, prompt_logprobs=True, logprobs_mode=Logprobs.PROCESSED, **SETTINGS["all"]
    )
    logprobs, top = request.scores()
    expected = log_softmax(oracle.run(PROMPT)[0][:-1])
    assert np.isnan(logprobs[0]) and (top["token"][0] == -1).all()
    np.testing.assert_allclose(
        logprobs[1:], expected[range(3 * PAGE), PROMPT[1:]], rtol=0, atol=1e-3
    )
    np.testing.assert_array_equal(top["token"][1:], np.argsort(-expected)[:, :4])
    places = np.argsort(np.argsort(-expected))[range(3 * PAGE), PROMPT[1:]]
    assert request.ranks().tolist() == [0, *(places + 1)]
