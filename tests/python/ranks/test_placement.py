"""Experts move between slots, and nothing that leaves the engine shows it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.checkpoints import buckets, fused, spoiled
from support.engine import Mode, State
from support.models import EXPERTS, LAYERS, MOE_FAMILIES
from support.native import Status
from support.processor import require
from support.server import eventually
from support.traffic import (
    LONG,
    PAGE,
    PROMPTS,
    answers,
    condition,
    fixed_parts,
    fresh,
    frozen,
    in_flight,
    prompt_of,
    random_placement,
    refused,
    submit,
)

SPARE = 5


@pytest.fixture(params=[1, 3], ids=["1 rank", "3 ranks"])
def ranks(request):
    return request.param


@pytest.fixture
def engine(start, model_a, ranks):
    return start(model_a, ranks=ranks, redundant_experts=SPARE)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def rotated(engine):
    return np.roll(engine.placement(), 1, axis=1)


def test_slots_start_with_the_experts_in_turn(engine):
    assert engine.placement().tolist() == [[0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3, 4]] * LAYERS


@pytest.mark.parametrize("kernels", [None, "reference"])
@pytest.mark.parametrize("spare", [0, SPARE])
@pytest.mark.parametrize("family", MOE_FAMILIES)
@pytest.mark.slow
def test_any_placement_gives_the_same_bits(models, start, random, family, spare, kernels, ranks):
    engine = start(
        models(family), ranks=ranks, redundant_experts=spare, kernels=kernels, no_prefix_cache=True
    )
    expected, before = fresh(models(family)), (fixed_parts(engine), engine.digest())
    dense = ~np.array(list(engine.info.has_experts)[:LAYERS])
    for _ in range(3):
        old, new = engine.placement(), random_placement(engine.info, random)
        new[dense] = old[dense]
        assert engine.place(new) == (old != new).sum()
        assert answers(engine) == expected
        assert engine.place(new) == 0
        assert (engine.placement() == new).all()
        assert (fixed_parts(engine), engine.digest()) == before


@pytest.mark.parametrize(
    "kernels", ["avx512", "avx2-vnni", "avx2", "neon", "avx512-bf16", "amx-bf16"]
)
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_every_kernel_set_follows_the_placement(models, start, random, family, kernels):
    require(kernels)
    folder = models(family, dtype="bfloat16")
    engine = start(folder, redundant_experts=SPARE, kernels=kernels)
    engine.place(random_placement(engine.info, random))
    assert answers(engine) == fresh(folder, kernels=kernels)


def test_one_expert_after_another_can_hold_every_spare_slot(engine, fresh_a):
    for hot in range(EXPERTS):
        engine.place(np.tile([hot] * SPARE + list(range(EXPERTS)), (LAYERS, 1)))
        engine.flush_cache()
        assert answers(engine) == fresh_a


def test_a_move_keeps_the_prefix_cache_and_the_version(engine, fresh_a):
    answers(engine)
    engine.place(rotated(engine))
    assert answers(engine) == fresh_a
    assert engine.report().cached_tokens == 2 * PAGE
    assert condition(engine) == (State.SERVING, "default", 0)


def test_a_request_in_flight_never_notices_moves(engine, model_a, random):
    with in_flight(engine, PROMPTS[1]) as request:
        for _ in range(6):
            engine.place(random_placement(engine.info, random))
            tokens = engine.report().sampled_tokens
            eventually(lambda tokens=tokens: engine.report().sampled_tokens > tokens)
        assert engine.report().requests == 1, "a move does not wait for requests to end"
    assert request.results() == fresh(model_a, PROMPTS[1:2], LONG)


def test_every_slot_moves_while_kv_is_full(start, model_a, ranks):
    engine, prompt = (
        start(model_a, ranks=ranks, max_total_tokens=20 * PAGE),
        prompt_of(19 * PAGE + 1),
    )
    request = frozen(engine, prompt, Mode.KEEP, max_tokens=PAGE - 1)
    assert engine.report().kv_tokens_used >= len(prompt)
    assert engine.place(rotated(engine)) == LAYERS * engine.info.expert_slots
    engine.resume()
    assert request.results() == fresh(model_a, [prompt], PAGE - 1)
    assert request.reply().preemptions == 0


def assert_every_replica_serves(engine, start, folder, expected):
    assert engine.digest() == start(folder).digest()
    assert answers(engine) == expected
    engine.place(engine.placement()[:, ::-1])
    engine.flush_cache()
    assert answers(engine) == expected


def test_a_reload_after_a_move_equals_a_fresh_start(engine, start, model_b, fresh_b, random):
    placement = random_placement(engine.info, random)
    engine.place(placement)
    engine.update_folder(model_b)
    assert (engine.placement() == placement).all()
    assert_every_replica_serves(engine, start, model_b, fresh_b)


def test_moves_between_the_buckets_of_an_update_lose_nothing(
    engine, start, model_b, tensors_b, fresh_b, random
):
    engine.begin()
    for bucket in buckets(tensors_b, 5):
        engine.update(bucket)
        engine.place(random_placement(engine.info, random))
    engine.finish()
    assert_every_replica_serves(engine, start, model_b, fresh_b)


def test_moves_that_race_with_updates_never_restore_old_bytes(
    engine, start, model_a, model_b, tensors_a, tensors_b, random
):
    sources = [(fused(tensors_b), start(model_b).digest()), (tensors_a, start(model_a).digest())]
    placements = [random_placement(engine.info, random) for _ in range(150)]
    with ThreadPoolExecutor(2) as pool:
        moves = pool.map(engine.place, placements)
        for tensors, digest in sources * 10:
            engine.update(tensors)
            assert engine.digest() == digest
    assert sum(moves) > 0
    assert any((engine.placement() == placement).all() for placement in placements)
    assert engine.digest() == sources[-1][1]


@pytest.mark.parametrize("level", [1, 2])
def test_a_move_is_honoured_while_asleep(engine, start, model_a, fresh_a, random, level):
    placement = random_placement(engine.info, random)
    engine.sleep(level)
    held = engine.report().weights_bytes
    engine.place(placement)
    assert (engine.report().state, engine.report().weights_bytes) == (State.ASLEEP, held)
    engine.wake()
    if level == 2:
        engine.update_folder(None)
    assert (engine.placement() == placement).all()
    assert_every_replica_serves(engine, start, model_a, fresh_a)


def test_what_is_missing_moves_with_its_expert(engine, start, model_a, tensors_a, fresh_a):
    name = "model.layers.0.mlp.experts.2.gate_proj.weight"
    with refused(Status.INVALID, name):
        engine.patch({name: spoiled(tensors_a[name])})
    engine.place(rotated(engine))
    assert engine.report().missing_tensors == 1
    with refused(Status.INCOMPLETE, name):
        submit(engine, PROMPTS[0])
    engine.patch({name: tensors_a[name]})
    assert_every_replica_serves(engine, start, model_a, fresh_a)


@pytest.mark.parametrize(("slot", "expert"), [(5, 0), (10, EXPERTS), (10, -1)])
def test_a_bad_last_row_is_refused_before_anything_moves(engine, fresh_a, slot, expert):
    before = engine.placement()
    placement = rotated(engine)
    placement[-1] = before[-1]
    placement[-1, slot] = expert
    with refused(Status.INVALID, f"layer {LAYERS - 1}"):
        engine.place(placement)
    assert (engine.placement() == before).all()
    assert answers(engine) == fresh_a


def test_a_placement_of_the_wrong_size_is_refused(engine):
    with refused(Status.INVALID, str(LAYERS * EXPERTS)):
        engine.place(engine.placement()[:, :EXPERTS])


def test_the_rows_of_dense_layers_are_ignored(models, start, random, ranks):
    folder = models(mlp_only_layers=[0, 2])
    engine = start(folder, ranks=ranks, redundant_experts=1)
    old, new = engine.placement(), random_placement(engine.info, random)
    new[[0, 2]] = -1
    assert engine.place(new) == (old[1] != new[1]).sum()
    assert answers(engine) == fresh(folder)
    assert engine.expert_load().any(axis=1).tolist() == [False, True, False]


def test_load_is_a_recount_of_the_routed_experts(engine, random):
    assert not engine.expert_load().any()
    skewed = [[7] * 45, [7] * 3, prompt_of(29)]
    routed = []
    for prompt in skewed:
        routed += [output.routed for output in answers(engine, [prompt, prompt_of(5)])]
        engine.place(random_placement(engine.info, random))
        engine.sleep(1)
        engine.wake()
    by_layer = np.concatenate(routed).swapaxes(0, 1)
    recount = [np.bincount(layer.ravel(), minlength=EXPERTS).tolist() for layer in by_layer]
    assert engine.expert_load().tolist() == recount
    assert engine.expert_load(reset=True).tolist() == recount
    assert not engine.expert_load().any()
    assert engine.recent_load().tolist() == recount
