"""Load is counted over a window, and experts move to level it, on request or by themselves."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.engine import State
from support.models import CHOSEN, LAYERS
from support.server import eventually
from support.traffic import LONG, answers, fresh, submit

EXPERTS, RANKS = 12, 4
CALL_EXCHANGES = 3  # at most, in one call of a move: message, expert and response
SKEWED = [[7] * 60, [9] * 50]


@pytest.fixture(scope="module")
def folder(models):
    return models(seed=0, dtype="bfloat16", num_experts=EXPERTS)


def balancedness(load, placement):
    def of_layer(counts, row):
        shares = counts[row] / np.bincount(row)[row]
        ranks = shares.reshape(RANKS, -1).sum(axis=1)
        return ranks.mean() / ranks.max()

    return np.mean([of_layer(*layer) for layer in zip(load, placement, strict=True)])


def score(engine, prompts):
    for prompt in prompts:
        submit(engine, prompt, 0, prompt_logprobs=True).result()
    rows = sum(rank.expert_rows for rank in engine.rank_reports())
    assert rows == sum(map(len, prompts)) * LAYERS * CHOSEN, "each choice ran once"


@pytest.mark.parametrize("spare", [0, 4])
def test_a_rebalance_levels_skewed_traffic_and_changes_no_bit(start, folder, spare):
    engine = start(folder, ranks=RANKS, redundant_experts=spare, no_prefix_cache=True)
    score(engine, SKEWED)
    load, old = engine.recent_load(), engine.placement()
    outcome, new = engine.rebalance(), engine.placement()
    assert outcome.balancedness_before == pytest.approx(balancedness(load, old))
    assert outcome.balancedness_after == pytest.approx(balancedness(load, new))
    assert outcome.balancedness_after > outcome.balancedness_before + 0.1
    assert outcome.slots_moved == (old != new).sum() == engine.report().slots_moved
    assert engine.report().balancedness == outcome.balancedness_after
    assert engine.rebalance().slots_moved == 0
    assert answers(engine, SKEWED) == fresh(folder, SKEWED)


class Intruder:
    """Has another thread ask for a reload during one exchange of a move, and notes what the engine
    reports at every exchange. A call that takes half of a turn's 20 ms is the turn's last, so with
    this call and the next held up, the reload comes right after those two."""

    def __init__(self):
        self.engine = None

    def rebalance(self, engine, stage, pause, *update):
        with ThreadPoolExecutor(1) as self.pool:
            self.stage, self.pause, self.update, self.seen = stage, pause, update, []
            self.engine, self.reload = engine, None
            moved = engine.rebalance().slots_moved
            self.engine = None
        if self.reload:
            self.reload.result()
        return moved

    def __call__(self):
        if engine := self.engine:
            if len(self.seen) == self.stage:
                self.reload = self.pool.submit(engine.update_folder, *self.update)
                time.sleep(self.pause)
            elif self.reload and len(self.seen) <= self.stage + CALL_EXCHANGES:
                time.sleep(0.011)
            report = engine.report()
            self.seen.append((report.weight_version.decode(), report.slots_moved))


def test_a_reload_at_each_stage_of_a_rebalance_reaches_every_replica(start, models, folder):
    folders = [folder, models(seed=1, dtype="bfloat16", num_experts=EXPERTS)]
    digests, intruder = [start(each, ranks=1).digest() for each in folders], Intruder()
    engine = start(folder, ranks=RANKS, redundant_experts=4, before_exchange=intruder)
    score(engine, SKEWED)
    first, versions, layers_done = engine.placement(), itertools.count(1), set()
    moved = intruder.rebalance(engine, None, 0)
    last, exchanges = engine.placement(), len(intruder.seen)

    for stage in range(0, exchanges - 2 * CALL_EXCHANGES, 2):
        for pause in 0.02 * 2.0 ** np.arange(10):  # until the reload was asked for in time
            engine.place(first)
            version, before = next(versions), engine.report().slots_moved
            update = folders[version % 2], str(version)
            assert intruder.rebalance(engine, stage, pause, *update) == moved
            assert (engine.placement() == last).all()
            assert engine.digest() == digests[version % 2]  # which compares the replicas
            # The move had begun at `stage`, and was still going on under the new version.
            after = [count - before for name, count in intruder.seen if name == str(version)]
            if after:
                break
        assert after and after[0] < moved, stage
        layers_done.add(after[0])
    assert len(layers_done) == LAYERS
    assert answers(engine) == fresh(folders[version % 2])


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_routers_groups_each_stay_on_one_host(start, models, hosts):
    """Each half of the ranks is a host. If all share one, the groups don't matter."""
    folder = models("deepseek_v3", n_routed_experts=EXPERTS, n_group=4, topk_group=2)
    engine = start(folder, ranks=RANKS, hosts=hosts, redundant_experts=4, no_prefix_cache=True)
    for prompt in SKEWED:
        submit(engine, prompt, 0, prompt_logprobs=True).result()
    assert engine.rebalance().slots_moved > 0
    halves = (engine.placement()[-1] // (EXPERTS // 4)).reshape(2, -1)
    assert set(halves[0]).isdisjoint(halves[1]) == (hosts == 2)
    assert answers(engine) == fresh(folder)


def test_an_idle_window_moves_nothing(start, folder):
    engine = start(folder, ranks=RANKS, redundant_experts=4)
    outcome = engine.rebalance()
    assert (outcome.balancedness_before, outcome.balancedness_after) == (1, 1)
    assert (outcome.slots_moved, engine.report().balancedness) == (0, 1)


def test_ranks_without_rows_add_nothing_to_the_load(start, folder):
    engine = start(folder, ranks=RANKS)
    submit(engine, [1, 2, 3], 5).result()
    assert engine.recent_load().sum(axis=1).tolist() == [7 * CHOSEN] * LAYERS


@pytest.mark.parametrize("level", [1, 2])
def test_a_rebalance_is_honoured_while_asleep(start, folder, level):
    engine = start(folder, ranks=RANKS)
    score(engine, SKEWED)
    engine.sleep(level)
    assert engine.rebalance().slots_moved > 0
    assert engine.report().state == State.ASLEEP
    assert any(rank.block_bytes_sent for rank in engine.rank_reports()) == (level == 1)
    engine.wake()
    if level == 2:
        engine.update_folder(None)
    assert answers(engine) == fresh(folder)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("window", "most"), [(1, 1), (10, 10), (48, 51), (1000, LONG)])
def test_the_window_holds_the_latest_steps(start, folder, ranks, window, most):
    engine = start(folder, ranks=ranks, window_steps=window)
    routed = submit(engine, [1], LONG - 1).result().routed
    load = engine.recent_load()
    steps = int(load[0].sum()) // CHOSEN
    assert min(window, LONG - 1) <= steps <= most
    latest = routed[-steps:].swapaxes(0, 1)
    assert load.tolist() == [np.bincount(x.ravel(), minlength=EXPERTS).tolist() for x in latest]


def test_experts_move_by_themselves_under_traffic(start, folder):
    options = {"ranks": RANKS, "redundant_experts": 4, "no_prefix_cache": True}
    still, moving = start(folder, **options), start(folder, rebalance_steps=10, **options)
    prompts = [[7] * 200] * 4
    assert answers(moving, prompts, 45) == answers(still, prompts, 45)
    eventually(lambda: moving.report().rebalances > 0)
    assert moving.report().slots_moved > 0
    assert still.report().rebalances == 0
    load = moving.recent_load()
    assert balancedness(load, moving.placement()) > balancedness(load, still.placement()) + 0.1


def test_a_few_tokens_move_experts_on_request_but_not_by_themselves(start, folder):
    engine = start(folder, ranks=RANKS, rebalance_steps=3)
    submit(engine, [1], 3).result()
    eventually(lambda: engine.report().rebalances == 1)
    assert engine.report().slots_moved == 0
    assert engine.rebalance().slots_moved > 0
