"""Measures the planner on recorded and synthetic loads, beside DeepSeek's EPLB planner.

    python bench/plan.py [CASES.json] [--seeds FIRST LAST]

CASES.json is a list of cases. Each has a `name`, `ranks`, `nodes`, `groups`, `redundant`, a `load`,
a drifted `next_load`, and in `reference` what DeepSeek's planner reached. Each seed gives nine more
cases, of the kinds in plan_cases.py. Only the placements come from Berth: every figure is worked
out here. The exit status is 1 if any misses its target. BERTH_BUILD names the build folder, by
default `build`.
"""

import argparse
import ctypes
import json
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plan_cases import KINDS, deepseek_peak, draw_case
from support.native import abi, library

NOT_DRIFTS = ("readme", "zeros-4r-8x", "esft-shift-16r-16x")  # too small, idle, a change of task
TIMED = "lognormal1-full-8r-16x"  # 48 layers of 128 experts on 8 ranks
ROUNDING = 0.00005  # the reference's peaks have four decimals
LAYER_SHAPES = [(128, 16, 8), (256, 64, 64), (256, 64, 160), (4096, 4096, 1024), (8192, 0, 2)]

Load = list[list[float]]
Placement = list[list[int]]


@dataclass
class Planner:
    ranks: int
    redundant: int
    nodes: int = 1
    groups: int = 1

    def plan(self, load: Load, present: Placement | None = None) -> tuple[Placement, float]:
        """Returns the placement, and the seconds that the library took."""
        layers, experts = len(load), len(load[0])
        slots = experts + self.redundant
        counts = (ctypes.c_double * (layers * experts))(*(n for row in load for n in row))
        shape = {"layers": layers, "experts": experts, "slots": slots, "ranks": self.ranks}
        planning = abi.Planning(
            **shape, nodes=self.nodes, groups=self.groups, load=ctypes.addressof(counts)
        )
        rows = ctypes.c_int32 * (layers * slots)
        old, new = rows(*(e for row in present for e in row)) if present else None, rows()
        start = time.perf_counter()
        status = library.berth_plan_placement(ctypes.byref(planning), old, new, None)
        seconds = time.perf_counter() - start
        if status != 0:
            sys.exit(f"berth_plan_placement refused the shape {shape}")
        placement = [new[i * slots : (i + 1) * slots] for i in range(layers)]
        for row in placement:
            self.verify(row, experts)
        return placement, seconds

    def verify(self, row: list[int], experts: int) -> None:
        each = len(row) // self.ranks
        if set(row) != set(range(experts)):
            sys.exit("a plan leaves an expert out")
        if len({(slot // each, expert) for slot, expert in enumerate(row)}) < len(row):
            sys.exit("a plan has an expert twice on one rank")
        homes = {
            (e * self.groups // experts, p * self.nodes // len(row)) for p, e in enumerate(row)
        }
        if len(homes) > self.groups:
            sys.exit("a plan has a group on two nodes")

    def peaks(self, load: Load, placement: Placement) -> list[float]:
        peaks = []
        for counts, row in zip(load, placement, strict=True):
            copies, each = Counter(row), len(row) // self.ranks
            shares = [counts[expert] / copies[expert] for expert in row]
            peaks.append(max(sum(shares[at : at + each]) for at in range(0, len(row), each)))
        return peaks

    def balancedness(self, load: Load, placement: Placement) -> float:
        layers = zip(load, self.peaks(load, placement), strict=True)
        return statistics.mean(sum(row) / self.ranks / peak if peak else 1 for row, peak in layers)


@dataclass
class Outcome:
    name: str
    reference: dict[str, Any]
    balancedness: float
    peak: float  # over the reference's, on the worst layer, for both loads
    drifted_peak: float
    rewritten: int
    slots: int


def worst_ratio(peaks: list[float], reference: list[float]) -> float:
    pairs = zip(peaks, reference, strict=True)
    return max(ours / (theirs + ROUNDING) for ours, theirs in pairs)


def rewritten(old: Placement, new: Placement) -> int:
    return sum(a != b for rows in zip(old, new, strict=True) for a, b in zip(*rows, strict=True))


def planner_for(case: dict[str, Any]) -> Planner:
    return Planner(case["ranks"], case["redundant"], case["nodes"], case["groups"])


def run_case(case: dict[str, Any]) -> Outcome:
    planner = planner_for(case)
    load, drifted, reference = case["load"], case["next_load"], case["reference"]
    placement, _ = planner.plan(load)
    adjusted, _ = planner.plan(drifted, placement)
    afresh, _ = planner.plan(drifted)
    next_peaks = reference["next_max_rank_load_per_layer"]
    return Outcome(
        case["name"],
        reference,
        planner.balancedness(load, placement),
        max(
            worst_ratio(planner.peaks(load, placement), reference["max_rank_load_per_layer"]),
            worst_ratio(planner.peaks(drifted, afresh), next_peaks),
        ),
        worst_ratio(planner.peaks(drifted, adjusted), next_peaks),
        rewritten(placement, adjusted),
        len(placement) * len(placement[0]),
    )


def print_cases(outcomes: list[Outcome]) -> None:
    print(f"{'':24}{'balancedness':^27}{'peak / DeepSeek':^18}{'slots rewritten':^18}")
    heads = ("Berth", "DeepSeek", "ceiling", "fresh", "drifted", "Berth", "DeepSeek")
    print(f"{'case':24}" + "".join(f"{head:>9}" for head in heads))
    for o in outcomes:
        theirs = o.reference
        print(
            f"{o.name:24}{o.balancedness:9.4f}{theirs['balancedness']:9.4f}"
            f"{theirs['balancedness_ceiling']:9.4f}{o.peak:9.5f}{o.drifted_peak:9.5f}"
            f"{o.rewritten / o.slots:9.1%}{theirs['slots_changed_on_next_load'] / o.slots:9.1%}"
        )


@dataclass
class Figure:
    name: str
    value: float
    sense: str
    target: float

    @property
    def met(self) -> bool:
        return self.value <= self.target if self.sense == "at most" else self.value >= self.target


def share_rewritten(outcomes: Sequence[Outcome]) -> float:
    return sum(o.rewritten for o in outcomes) / sum(o.slots for o in outcomes)


def quality(outcomes: list[Outcome]) -> list[Figure]:
    drifts = [o for o in outcomes if o.name not in NOT_DRIFTS]
    mean = statistics.mean(o.balancedness for o in outcomes)
    least = min(o.balancedness for o in outcomes if o.reference["balancedness_ceiling"] == 1)
    moved = share_rewritten(drifts)
    return [
        Figure("Peak over DeepSeek's, worst layer", max(o.peak for o in outcomes), "at most", 1),
        Figure("Mean balancedness", mean, "at least", 0.915),
        Figure("Least where the ceiling is 1", least, "at least", 0.998),
        Figure(f"Slots rewritten in {len(drifts)} drifts, %", 100 * moved, "at most", 4),
        Figure("Their peak over DeepSeek's", max(o.drifted_peak for o in drifts), "at most", 1.01),
    ]


def agreement(cases: list[dict[str, Any]]) -> Figure:
    """The seeded cases rely on `deepseek_peak`, so it is held to what DeepSeek's code recorded."""
    errors = [
        abs(deepseek_peak(load, case) - peak) / peak
        for case in cases
        for load, peak in zip(
            case["next_load"], case["reference"]["next_max_rank_load_per_layer"], strict=True
        )
        if peak > 0
    ]
    return Figure("Error of the reference here, %", 100 * max(errors), "at most", 0.01)


def run_seeds(seeds: range) -> list[Figure]:
    runs = [[run_case(draw_case(kind, seed)) for kind in KINDS] for seed in seeds]
    print(f"\n{f'seeds {seeds[0]} to {seeds[-1]}':24}{'peak / DeepSeek':^18}")
    print(f"{'kind':24}{'fresh':>9}{'drifted':>9}{'rewritten':>11}")
    for alike in zip(*runs, strict=True):
        print(
            f"{alike[0].name:24}{max(o.peak for o in alike):9.5f}"
            f"{max(o.drifted_peak for o in alike):9.5f}{share_rewritten(alike):11.1%}"
        )
    shares = [share_rewritten(run) for run in runs]
    print(f"A seed's nine cases rewrite {min(shares):.1%} to {max(shares):.1%}")
    every = [outcome for run in runs for outcome in run]
    peak = max(max(o.peak, o.drifted_peak) for o in every)
    return [
        Figure("Seeded: slots rewritten, %", 100 * share_rewritten(every), "at most", 4),
        Figure("Seeded: peak over DeepSeek's", peak, "at most", 1.01),
    ]


def speed(case: dict[str, Any]) -> Figure:
    seconds = statistics.median(planner_for(case).plan(case["load"])[1] for _ in range(9))
    return Figure("Planning 48 x 128 on 8 ranks, ms", 1000 * seconds, "at most", 50)


def print_layer_times() -> None:
    """An engine plans one layer between two steps, so this is what a step may have to wait."""
    print("\nOne layer of lognormal(1) load, then a drift of lognormal(0.15); the slowest of 8")
    heads = ("experts", "spare", "ranks", "balance", "ms", "drifted", "ms", "rewritten")
    print("".join(f"{head:>10}" for head in heads))
    for experts, redundant, ranks in LAYER_SHAPES:
        planner, draws = Planner(ranks, redundant), random.Random(experts + ranks)
        trials = []
        for _ in range(8):
            load = [[1000 * draws.lognormvariate(0, 1) for _ in range(experts)]]
            drifted = [[count * draws.lognormvariate(0, 0.15) for count in load[0]]]
            placement, seconds = planner.plan(load)
            adjusted, more_seconds = planner.plan(drifted, placement)
            before = planner.balancedness(load, placement)
            after = planner.balancedness(drifted, adjusted)
            moved = rewritten(placement, adjusted) / (experts + redundant)
            trials.append((before, after, moved, seconds, more_seconds))
        columns = list(zip(*trials, strict=True))
        before, after, moved = map(statistics.mean, columns[:3])
        print(
            f"{experts:10}{redundant:10}{ranks:10}{before:10.4f}{max(columns[3]) * 1000:10.2f}"
            f"{after:10.4f}{max(columns[4]) * 1000:10.2f}{moved:10.1%}"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, nargs=2, default=(1, 20), metavar=("FIRST", "LAST"))
    settings = parser.parse_args()
    seeds, figures = range(settings.seeds[0], settings.seeds[1] + 1), []
    if not seeds:
        parser.error("--seeds: the last is below the first")
    if settings.cases:
        cases = json.loads(settings.cases.read_bytes())
        outcomes = [run_case(case) for case in cases]
        print_cases(outcomes)
        figures += [*quality(outcomes), agreement(cases)]
        figures += [speed(case) for case in cases if case["name"] == TIMED]
    figures += run_seeds(seeds)
    print()
    for f in figures:
        print(
            f"{f.name:36}{f.value:9.4f}   {f.sense:8} {f.target:<7}{'met' if f.met else 'MISSED'}"
        )
    print_layer_times()
    return 0 if all(figure.met for figure in figures) else 1


if __name__ == "__main__":
    sys.exit(main())
