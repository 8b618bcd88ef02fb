"""Seeded cases for bench/plan.py, each with what DeepSeek's EPLB algorithm reaches on it."""

import heapq
import random
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Shares = Callable[[random.Random, int], list[float]]


def lognormal(sigma: float) -> Shares:
    return lambda draws, experts: [draws.lognormvariate(0, sigma) for _ in range(experts)]


def zipf(exponent: float) -> Shares:
    return lambda draws, experts: [
        n**-exponent for n in draws.sample(range(1, experts + 1), experts)
    ]


def one_takes_half(draws: random.Random, experts: int) -> list[float]:
    return draws.sample([1.0] * (experts - 1) + [experts - 1.0], experts)


@dataclass
class Kind:
    name: str
    shares: Shares
    layers: int
    experts: int
    ranks: int
    redundant: int
    drift: float = 0.15  # each count is multiplied by a lognormal number with this sigma
    nodes: int = 1
    groups: int = 1


# Those of the nine recorded cases that drift. The first two have the spread and the drift that
# were measured on ESFT's routing.
KINDS = [
    Kind("like-esft-law-8r-8x", lognormal(0.6), 8, 64, 8, 8, drift=0.14),
    Kind("like-esft-intent-4r-0x", lognormal(0.9), 8, 64, 4, 0, drift=0.1),
    Kind("lognormal1-full-8r-16x", lognormal(1), 48, 128, 8, 16),
    Kind("lognormal0.5-4r-0x", lognormal(0.5), 8, 128, 4, 0),
    Kind("zipf1-16r-0x", zipf(1), 8, 128, 16, 0),
    Kind("zipf1.2-8r-32x", zipf(1.2), 8, 128, 8, 32),
    Kind("zipf0.8-32r-32x-hier", zipf(0.8), 8, 256, 32, 32, nodes=4, groups=8),
    Kind("onehot50-8r-8x", one_takes_half, 8, 128, 8, 8),
    Kind("uniform-8r-8x", lognormal(0), 4, 128, 8, 8),
]
TOKENS_PER_EXPERT = 1000


def pack(weights: list[float], bins: int) -> list[list[int]]:
    """Heaviest first, each into the lightest bin that has room."""
    packed: list[list[int]] = [[] for _ in range(bins)]
    with_room = [(0.0, number) for number in range(bins)]
    for item in sorted(range(len(weights)), key=lambda item: -weights[item]):
        load, number = heapq.heappop(with_room)
        packed[number].append(item)
        if len(packed[number]) < len(weights) // bins:
            heapq.heappush(with_room, (load + weights[item], number))
    return packed


def deepseek_peak(load: list[float], case: dict[str, Any]) -> float:
    """Groups are packed into nodes. In each node, every spare slot goes to the expert with most
    load for a replica, and the replicas are packed into ranks."""
    size, nodes, peak = len(load) // case["groups"], case["nodes"], 0.0
    groups = [load[at : at + size] for at in range(0, len(load), size)]
    for members in pack([sum(group) for group in groups], nodes):
        counts = [count for member in members for count in groups[member]]
        copies = Counter(range(len(counts)))
        for _ in range(case["redundant"] // nodes):
            copies[max((counts[e] / n, e) for e, n in copies.items())[1]] += 1
        shares = [counts[expert] / copies[expert] for expert in copies.elements()]
        for rank in pack(shares, case["ranks"] // nodes):
            peak = max(peak, sum(shares[replica] for replica in rank))
    return peak


def draw_case(kind: Kind, seed: int) -> dict[str, Any]:
    draws, load, drifted = random.Random(f"{kind.name} {seed}"), [], []
    for _ in range(kind.layers):
        shares = kind.shares(draws, kind.experts)
        scale = TOKENS_PER_EXPERT / statistics.fmean(shares)
        means = [scale * share for share in shares]
        load.append([float(max(0, round(draws.gauss(mean, mean**0.5)))) for mean in means])
        drifted.append([float(round(n * draws.lognormvariate(0, kind.drift))) for n in load[-1]])
    case = vars(kind) | {"load": load, "next_load": drifted}
    case["reference"] = {
        "max_rank_load_per_layer": [deepseek_peak(row, case) for row in load],
        "next_max_rank_load_per_layer": [deepseek_peak(row, case) for row in drifted],
    }
    return case
