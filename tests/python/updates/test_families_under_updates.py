"""The families whose reloads go wrong elsewhere: absorbed weights, sinks, and experts' biases."""

import numpy as np
import pytest
from support.models import LATENT_FAMILIES, ROUTER_BIAS, seeded_model, to_numpy
from support.random_walk import unit_by_unit, walk_between
from support.traffic import answers, fresh, prompt_of, random_placement, together

FAMILIES = [*LATENT_FAMILIES, "minimax_m2", "gpt_oss"]
QUICK = [("glm_moe_dsa", 3)]


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        pytest.param(family, ranks, marks=[] if (family, ranks) in QUICK else pytest.mark.slow)
        for family in FAMILIES
        for ranks in (1, 3)
    ],
)
def test_a_random_walk_always_equals_a_fresh_engine(start, altered, models, family, ranks):
    folders = models(family), models(family, seed=1)
    a, b = (unit_by_unit(start(folder), folder) for folder in folders)
    seed = 2 * FAMILIES.index(family) + ranks // 3
    walk_between(start, altered, a, b, seed, 120, 15, ranks=ranks, redundant_experts=2)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_so_does_one_on_gpt_oss_in_mxfp4(start, altered, quantized, ranks):
    a, b = (quantized("mxfp4", seed, family="gpt_oss") for seed in (0, 1))
    walk_between(start, altered, a, b, ranks, 120, 15, ranks=ranks, redundant_experts=2)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_batches_chunks_threads_moves_and_cache_hits_change_no_bit(start, models, family, ranks):
    prompts = [prompt_of(length) for length in (1, 17, 270)]
    expected = fresh(models(family), prompts, no_prefix_cache=True, ranks=1)
    options = {"ranks": ranks, "redundant_experts": 2, "threads": 2, "max_batch_tokens": 150}
    engine, random = start(models(family), **options), np.random.default_rng(ranks)
    assert engine.place(random_placement(engine.info, random)) > 0
    assert together(engine, prompts) == answers(engine, prompts) == expected
    assert engine.report().cached_tokens > 0
    (prefilled,) = answers(engine, [prompts[-1] + expected[-1].tokens[:-1]], 1)
    assert prefilled.top.tobytes() == expected[-1].top[-1:].tobytes()


@pytest.mark.parametrize("family", FAMILIES)
def test_after_a_deep_sleep_the_parameters_alone_give_a_fresh_start(start, models, altered, family):
    """A router's bias is a buffer, so such a sender leaves it as it was loaded."""
    first, trained = (seeded_model(family, seed, {}) for seed in (0, 1))
    parameters = {name: to_numpy(value.detach()) for name, value in trained.named_parameters()}
    biases = {
        name: value.numpy() for name, value in first.state_dict().items() if ROUTER_BIAS in name
    }
    assert not biases.keys() & parameters.keys() and bool(biases) == (family != "gpt_oss")
    engine = start(models(family), ranks=3)
    before = answers(engine)
    engine.sleep(2)
    engine.update(parameters)
    engine.wake()
    assert answers(engine) == fresh(altered(models(family), parameters | biases)) != before
