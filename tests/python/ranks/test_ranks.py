"""An engine on several ranks is the same engine. The ranks here are threads; see test_mpi.py."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import (
    EMBEDDING,
    NORM,
    WEIGHTS_FILE,
    fused,
    read_tensors,
    serialized,
    spoiled,
    widened,
)
from support.engine import Dtype, Finish, State, inspect, options_for
from support.models import EXPERTS, FAMILIES, LAYERS, VOCABULARY
from support.native import BerthError, Status, abi, call
from support.server import eventually
from support.traffic import (
    PROMPTS,
    answers,
    computed,
    condition,
    fresh,
    in_flight,
    is_draining,
    prompt_of,
    random_placement,
    refused,
    send,
    submit,
    together,
)

LAST_EXPERT = f"model.layers.1.mlp.experts.{EXPERTS - 1}.up_proj.weight"


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_every_family_equals_one_process(start, models, family, ranks):
    engine = start(models(family), ranks=ranks, max_batch_tokens=20)
    assert together(engine, PROMPTS) == fresh(models(family))
    assert all(computed(engine))
    assert engine.digest() == start(models(family), ranks=1).digest()


def test_there_may_be_more_ranks_than_experts(start, model_a, fresh_a):
    engine = start(model_a, ranks=EXPERTS + 2)
    assert engine.placement().tolist() == [[*range(EXPERTS), 0, 1]] * LAYERS
    assert together(engine, PROMPTS) == fresh_a


def test_every_kind_of_sampling_is_done_on_the_rank_of_its_row(start, model_a):
    rules = [
        {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2},
        {"logit_bias": {5: 4.0, 9: -np.inf}, "min_tokens": 4, "stop_tokens": [5]},
        {"top_k": 9, "top_p": 0.8, "sampling_mask": True, "n": 3},
        {"min_p": 0.05, "sampling_mask": True, "top_logprobs": VOCABULARY},
        {"prompt_logprobs": True, "temperature": 0.0},
    ]

    def everything(engine):
        for rule in rules:
            for _ in range(3):  # each rank takes a turn
                request = submit(engine, prompt_of(9), **rule)
                yield request.results(), request.ranks().tolist()
                yield [part.tobytes() for part in request.scores()]
                yield rule.get("sampling_mask") and request.masks()

    engine = start(model_a, ranks=3)
    assert list(everything(engine)) == list(everything(start(model_a, ranks=1)))
    assert all(computed(engine))


def test_sampling_that_overflows_one_message_takes_several(start, models):
    folder = models(dtype="bfloat16", vocab_size=20011, seed=0, tie_word_embeddings=False)
    rules = {"n": 256, "top_p": 0.1, "sampling_mask": True, "max_tokens": 2}

    def drawn(**options):
        engine = start(folder, max_total_tokens=8192, **options)
        engine.generate([1], max_tokens=1)  # so that the next request goes to another rank
        request = submit(engine, [7], **rules)
        return request.results(), [request.masks(index) for index in (0, 200, 255)]

    assert drawn(ranks=2, max_num_seqs=256) == drawn(ranks=1, max_num_seqs=16)


def test_a_rank_holds_and_reads_only_its_own_experts(start, models):
    folder = models(dtype="bfloat16", seed=0, num_experts=12)
    tensors = read_tensors(folder)
    experts = sum(array.nbytes for name, array in tensors.items() if ".experts." in name)
    others = sum(array.nbytes for array in tensors.values()) - experts
    placement = np.tile(np.arange(12)[::-1], (LAYERS, 1))
    engine, whole = start(folder, ranks=4, placement=placement), inspect(folder)
    assert [rank.read_bytes for rank in engine.rank_reports()] == [others + experts // 4] * 4
    assert engine.info.weights_bytes == whole.weights_bytes - 9 * LAYERS * whole.expert_bytes
    assert engine.report().weights_bytes == 4 * engine.info.weights_bytes
    assert (engine.placement() == placement).all()
    assert [rank.block_bytes_sent for rank in engine.rank_reports()] == [0] * 4
    assert (answers(engine), engine.report().slots_moved) == (fresh(folder), 0)


def test_a_placement_that_leaves_a_rank_untouched_changes_its_maps_too(start, model_a, fresh_a):
    engine = start(model_a, ranks=3, no_prefix_cache=True)
    before, placement = engine.rank_reports()[0].map_digest, engine.placement()
    placement[:, [3, 6]] = placement[:, [6, 3]]
    assert engine.place(placement) == 2 * LAYERS
    reports = engine.rank_reports()
    moved = LAYERS * engine.info.expert_bytes
    assert [rank.block_bytes_sent for rank in reports] == [0, moved, moved]
    assert len({rank.map_digest for rank in reports} - {before}) == 1
    assert together(engine, PROMPTS) == fresh_a


def test_a_rank_that_every_token_visits_takes_them_in_rounds(start, models):
    """With as many choices as a rank has experts, and a router that likes those of rank 1."""
    folder = models(dtype="bfloat16", seed=0, num_experts=12)
    tensors = read_tensors(folder)
    zeros = {name: 0 * array for name, array in tensors.items() if name.endswith("mlp.gate.weight")}
    placement = np.tile(np.roll(np.arange(12), 3), (LAYERS, 1))
    engine = start(folder, ranks=4, max_batch_tokens=16, placement=placement)
    alone = start(folder, ranks=1)
    engine.patch(zeros), alone.patch(zeros)
    prompts = [prompt_of(40, seed) for seed in range(4)]
    assert together(engine, prompts) == together(alone, prompts)
    assert [rank.expert_rows > 0 for rank in engine.rank_reports()] == [False, True, False, False]


def test_an_experts_tokens_go_to_the_replica_with_less_to_do(start, models):
    """Every token chooses experts 0, 1 and 2. Rank 0 alone has 0 and 1, and both ranks have 2."""
    folder = models(dtype="bfloat16", seed=0)
    tensors = read_tensors(folder)
    engine = start(folder, ranks=2, placement=[[0, 1, 2, 3, 2, 4, 5, 6]] * LAYERS)
    engine.patch({name: 0 * x for name, x in tensors.items() if name.endswith("mlp.gate.weight")})
    submit(engine, prompt_of(100), 0, prompt_logprobs=True).result()
    assert [rank.expert_rows for rank in engine.rank_reports()] == [200 * LAYERS, 100 * LAYERS]


def test_tensors_are_read_from_the_ranks_that_hold_them(start, model_a, tensors_a):
    engine, alone = start(model_a, ranks=3), start(model_a, ranks=1)
    engine.place(random_placement(engine.info, np.random.default_rng(0)))
    for name, array in (tensors_a | fused(tensors_a)).items():
        assert engine.read(name, Dtype.FLOAT32).tobytes() == widened(array).tobytes()
        assert engine.digest(name) == alone.digest(name)


@pytest.mark.parametrize("name", [EMBEDDING, "model.layers.0.mlp.experts.0.up_proj.weight"])
def test_a_digest_notices_that_two_ranks_differ(start, model_a, tensors_a, name):
    engine = start(model_a, ranks=2)
    engine.patch({name: np.full_like(tensors_a[name], 0x4C4C)})
    memory = ctypes.c_uint16 * (engine.info.weights_bytes // 2)
    values = np.frombuffer(memory.from_address(engine.report().weights_address), np.uint16)
    values[np.flatnonzero(values == 0x4C4C)[0]] ^= 1
    for asked in name, None:
        with refused(Status.CONFLICT, name):
            engine.digest(asked)


@pytest.mark.parametrize("way", ["tensors", "upload", "folder"])
def test_a_nan_that_only_another_rank_sees_fails_the_update(
    start, altered, model_a, tensors_a, fresh_a, way
):
    engine = start(model_a, ranks=3)
    bad = tensors_a | {LAST_EXPERT: spoiled(tensors_a[LAST_EXPERT])}
    with refused(Status.INVALID, "rank 2", LAST_EXPERT, "NaN"):
        if way == "tensors":
            engine.update(bad, "never")
        elif way == "upload":
            send(engine, serialized(bad), version="never")
        else:
            engine.update_folder(altered(model_a, bad), "never")
    assert condition(engine) == (State.INCOMPLETE, "default", len(tensors_a))
    engine.update(tensors_a)
    assert together(engine, PROMPTS) == fresh_a


def update_from_two_folders(engine, link, first, second):
    """Rank 0 opens the folder at once, and the other ranks when the requests have drained."""
    link.symlink_to(first)
    with ThreadPoolExecutor(1) as pool:
        with in_flight(engine, PROMPTS[0]):
            update = pool.submit(engine.update_folder, link, "b")
            eventually(lambda: is_draining(engine))
            assert is_open(first / WEIGHTS_FILE)
            link.unlink()
            if second:
                link.symlink_to(second)
        update.result()


def test_an_equal_copy_of_a_folder_on_another_rank_is_accepted(
    start, altered, tmp_path, model_a, model_b, fresh_b
):
    engine = start(model_a, ranks=2)
    update_from_two_folders(engine, tmp_path / "latest", model_b, altered(model_b))
    assert answers(engine) == fresh_b


@pytest.mark.parametrize("other", ["gone", "other weights", "one other expert"])
def test_a_folder_that_differs_on_another_rank_is_refused_before_any_write(
    start, altered, tmp_path, model_a, model_b, tensors_a, tensors_b, fresh_a, other
):
    engine, link = start(model_a, ranks=2), tmp_path / "latest"
    name = "model.layers.1.mlp.experts.5.up_proj.weight"
    stale = altered(model_b, tensors_b | {name: tensors_a[name]})
    second = {"gone": None, "other weights": model_a, "one other expert": stale}[other]
    with refused([Status.INVALID, Status.NOT_FOUND], "rank 1", str(link)):
        update_from_two_folders(engine, link, model_b, second)
    assert condition(engine) == (State.SERVING, "default", 0)
    assert answers(engine) == fresh_a
    assert not is_open(model_a / WEIGHTS_FILE)


def is_open(path):
    return any(os.path.realpath(link) == str(path) for link in Path("/proc/self/fd").iterdir())


def lifecycle(engine, folder, tensors):
    if (outcome := submit(engine, PROMPTS[1], 2)).result().finish == Finish.FAILED:
        raise BerthError(outcome.reply().status, outcome.reply().message.decode())
    engine.place(np.roll(engine.placement(), 1, axis=1))
    engine.patch({NORM: tensors[NORM]})
    engine.digest(NORM)
    engine.sleep(2)
    engine.wake()
    engine.update_folder(folder)


@pytest.mark.parametrize("exchanges", [0, 1, 2, 3, 4, 11, 12, 28, 30, 33, 37, 41])
def test_a_rank_that_stops_at_any_point_fails_everything_visibly(
    start, model_a, tensors_a, exchanges
):
    engine = start(model_a, ranks=2, watched=True, rank_timeout_seconds=1)
    engine.ranks.stall(1, exchanges)
    with refused(Status.RANK_LOST, "rank"):
        while True:
            lifecycle(engine, model_a, tensors_a)
    assert engine.report().state == State.FAILED
    for command in engine.wake, engine.rebalance, engine.digest, lambda: submit(engine, [1]):
        with refused(Status.RANK_LOST, "rank 1 has been silent"):
            command()


def test_an_idle_engine_notices_a_stopped_rank_and_fails_what_waits(start, model_a):
    engine = start(model_a, ranks=3, watched=True, rank_timeout_seconds=0.5)
    engine.sleep(1)
    request = submit(engine, PROMPTS[0])
    pings = []
    engine.ranks.before_exchange = lambda: pings.append(engine.ranks.let_time_pass())
    eventually(lambda: len(pings) > 10)
    assert engine.report().state == State.ASLEEP, "silence from the caller is not a stall"
    engine.ranks.stall(2)
    assert (request.result().finish, request.reply().status) == (Finish.FAILED, Status.RANK_LOST)
    assert engine.report().state == State.FAILED


def test_a_rank_that_computes_is_waited_for_but_not_for_ever(start, model_a, fresh_a):
    engine = start(model_a, ranks=3, watched=True, rank_timeout_seconds=1)
    engine.ranks.stall(2, 3, lambda: engine.ranks.compute(4))
    assert answers(engine) == fresh_a
    engine.ranks.stall(2, 3, engine.ranks.compute)
    with refused(Status.RANK_LOST, "rank 2 has been computing without a word for 10 s"):
        while True:
            engine.digest()


def test_the_other_threads_wait_for_rank_0_as_long_as_it_takes(start, model_a, fresh_a):
    engine = start(model_a, ranks=3, watched=True, rank_timeout_seconds=0.2)
    engine.ranks.stall(0, 3, lambda: engine.ranks.compute(4))
    assert answers(engine) == fresh_a


def test_a_process_that_was_stopped_as_by_ctrl_z_blames_no_rank(start, model_a, fresh_a):
    def stopped():
        time.sleep(0.02)  # so that rank 0 is waiting before the hour, and looks after it
        engine.ranks.let_time_pass(3600)
        time.sleep(0.02)

    engine = start(model_a, ranks=2, watched=True, rank_timeout_seconds=2)
    engine.ranks.stall(1, 3, stopped)
    assert answers(engine) == fresh_a


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"count": 2}, "no exchange"),
        ({"count": 2, "rank": 2}, "only 2"),
        (
            {"count": 2, "rank": 1, "exchange": abi.field_type(abi.Ranks, "exchange")(1)},
            "berth_follow",
        ),
        ({"count": 1025}, "at most 1024"),
    ],
)
def test_a_bad_table_of_ranks_is_refused(model_a, table, words):
    options = options_for(model_a, {"ranks": ctypes.pointer(abi.Ranks(**table))})
    with refused(Status.INVALID, words):
        call("berth_open", ctypes.byref(options), ctypes.byref(ctypes.c_void_p()))
