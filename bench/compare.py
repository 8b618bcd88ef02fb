"""Compares Berth's speed with other engines' on one model, in runs that alternate.

    python bench/compare.py SHAPE_FOLDER --work FOLDER \\
        --peer 'ik=PATH/build/bin/llama-bench -rtr 1 -fa 1 -fmoe 1'

The exit status is 1 if a target against ik_llama.cpp is missed or a run was not fair. With
--beside FOLDER..., other families run in the same rounds. Each must keep 0.85 of the first model's
lead, or 0.9 if it has recurrent layers.

It needs tests/requirements.txt, a C compiler, and each peer's llama-bench and llama-quantize, left
in a CMake build folder with the defaults (-DGGML_NATIVE=ON, shared libraries). ik_llama.cpp may be
built without its attention kernels for heads that the models lack, as it was for docs/speed.md.
For a hybrid of four layers at batch 32, its limit on a graph's nodes must be raised (max_nodes).
With AMX and GCC 12, llama.cpp crashes until a compiler barrier is put before _tile_loadconfig.
The work folder keeps the GGUF files: 5.1 GB, and 4.2 GB for each peer.

    --rows   What is timed                               In a peer
    prefill  512 tokens; the median of three             llama-bench -p 512
    batch    16 steps of 32 sequences, after 8 tokens    peer/driver.c
    single   128 steps of one sequence                   llama-bench -n 128
    deep     The same after 4,096 tokens                 llama-bench -gp 4096,128, or -d 4096
    long     8,192 tokens; only if asked for, no target  llama-bench -p 8192 -ub 2048

ik_llama.cpp's own batched benchmark feeds every sequence token 0, so all would share their experts.
Hence peer/driver.c.

Every engine gets the same BF16 weights, quantizes them with its own defaults, and has float16 KV.
Bits a weight count every tensor and scale. transformers runs in the BF16 rows only. Tokens are
uniformly random. Berth's decode includes sampling; the others are handed their next tokens.

A round starts each engine once, in an order that reverses from round to round. The limits are those
that `berth bench` measures in the same rounds. Prefill credits every engine with Berth's count of
operations, and decode with the bytes of its own weights and KV.

A peer built without the machine's AVX2, FMA, AVX-512 or NEON is refused. A cell is NOT FAIR if:
- the peer ran fewer tokens than were asked for, or under 3/4 of the distinct ones that a uniform
  draw gives (peer/spy.c is preloaded to count them);
- at batch 32, the experts that a step reaches in a layer differ from Berth's by more than a tenth;
- Berth's weights are more than half a bit smaller than ik_llama.cpp's.
"""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from convert import Sizes, measure_folder, measure_gguf, read_config
from make_shape import Config, has_attention, is_hybrid, is_latent
from peers import (
    FORMATS,
    SOURCES,
    Peer,
    Unfair,
    at_least,
    execute,
    exit_status,
    make_parser,
    note,
    some_of,
)

KV_VALUE_BYTES = 2  # float16, every peer's default
MOST_EXPERT_GAP = 0.1
MOST_BITS_SAVED = 0.5
SHARE_OF_LEAD, HYBRID_SHARE_OF_LEAD = 0.85, 0.9


class Row(NamedTuple):
    label: str
    batch: int
    prompt: int
    steps: int  # 0 times the prompt instead
    targets: dict[str, float]  # times ik_llama.cpp's speed
    repeats: int = 1  # within a run, of which the first also faults its buffers in
    enough: float = math.inf  # a share of the limit at which quantized weights need no more lead


QUANTIZED = "int8", "int4"
SHORT_PROMPT = 8  # as in `berth bench`
ROWS = {
    "prefill": Row("Prefill 512", 1, 512, 0, {"bf16": 1.8, "int8": 2.2, "int4": 2.2}, 3),
    "batch": Row(
        "Decode, batch 32",
        32,
        SHORT_PROMPT,
        16,
        {"bf16": 1.4, "int8": 1.7, "int4": 2.0},
        enough=0.85,
    ),
    "single": Row(
        "Decode, batch 1",
        1,
        SHORT_PROMPT,
        128,
        {"bf16": 1.05, "int8": 1.25, "int4": 1.3},
        enough=0.9,
    ),
    "deep": Row("Decode at depth 4,096", 1, 4096, 128, {"bf16": 1.05, "int8": 1.1, "int4": 1.1}),
    "long": Row("Prefill 8,192", 1, 8192, 0, {}),
}


class Run(NamedTuple):
    speed: float  # tokens a second
    bits: float  # a weight
    experts: float | None = None  # that a step reached in a layer, if they were counted
    sizes: Sizes | None = None  # of another engine's weights
    work: float = 0  # Berth's FLOPs or bytes a second
    limit: float = 0  # and the machine's


@dataclass
class Side:
    """One engine in one cell of the table."""

    name: str
    run: Callable[[], Run]
    has_targets: bool = False
    runs: list[Run] = field(default_factory=list)
    unfair: str = ""

    @property
    def speeds(self) -> list[float]:
        return [run.speed for run in self.runs]


class Runner:
    def __init__(self, settings: argparse.Namespace, model: Path) -> None:
        self.settings = settings
        self.model, self.work, self.threads = model, settings.work, settings.threads
        self.config = read_config(self.model)
        self.parameters = measure_folder(self.model, 2).parameters

    def write_tokens(self, sequences: int, length: int) -> Path:
        path: Path = self.work / f"random-{sequences}x{length}.tokens"
        random = np.random.default_rng(0)
        random.integers(self.config["vocab_size"], size=sequences * length, dtype="i4").tofile(path)
        return path

    def berth(self, row: Row, kind: str) -> Run:
        flags = [f"--quantization={FORMATS[kind].quantization}", f"--threads={self.threads}"]
        flags += [f"--kernels={self.settings.kernels}"]
        if not row.steps:
            flags += ["--only=prefill", f"--prefill={row.prompt}", f"--repeats={row.repeats}"]
            flags += [f"--max-total-tokens={max(2 * row.prompt, 4096)}"]
        else:
            flags += ["--only=decode", f"--batches={row.batch}", f"--decode={row.steps}"]
            flags += ["--repeats=1"]
            if row.prompt > SHORT_PROMPT:
                flags += [f"--depth={row.prompt}", f"--max-total-tokens={2 * row.prompt}"]
        reply = json.loads(
            execute(self.settings.berth, "bench", self.model, "--json", *flags).stdout
        )
        entry, unit = (reply["decode"][-1], "bytes") if row.steps else (reply["prefill"], "flops")
        return Run(
            entry["tokens_per_second"],
            8 * reply["weights_bytes"] / self.parameters,
            entry.get("experts_reached"),
            work=entry[f"{unit}_per_second"],
            limit=entry[f"peak_{unit}_per_second"],
        )

    def peer(self, peer: Peer, row: Row, kind: str) -> Run:
        gguf = peer.gguf(self.work, self.model, kind)
        sizes = measure_gguf(gguf)
        watch = partial(peer.watch, self.work, vocabulary=self.config["vocab_size"])
        if row.batch > 1:
            length = row.prompt + row.steps + 1
            tokens = self.write_tokens(row.batch, length)
            words = [peer.driver(self.work), "decode", gguf, tokens, row.batch, row.prompt]
            printed = watch([*words, "-t", self.threads], row.batch * length)
            reply = json.loads(printed.splitlines()[-1])
            return Run(
                reply["tokens_per_second"], sizes.bits_per_weight, reply["experts_reached"], sizes
            )
        if not row.steps:
            flags = f"-p {row.prompt} -n 0 -r {row.repeats} -ub {min(row.prompt, 2048)}"
            least = row.prompt * row.repeats
        elif row.prompt <= SHORT_PROMPT:
            flags, least = f"-p 0 -n {row.steps} -r 1", row.steps
        else:
            deep = "-n 0 -gp {},{}" if peer.is_ik else "-d {} -n {}"
            flags, least = f"-p 0 -r 1 {deep.format(row.prompt, row.steps)}", row.prompt + row.steps
        words = [peer.bench, "-m", gguf, "-t", self.threads, "-o", "json", *flags.split()]
        seconds = read_seconds(watch(words, least))
        return Run((row.steps or row.prompt) / seconds, sizes.bits_per_weight, sizes=sizes)

    def transformers(self, row: Row) -> Run:
        dtype = self.settings.transformers
        tokens = self.write_tokens(row.batch, row.prompt + row.steps)
        words = [self.model, tokens, dtype, row.batch, row.prompt, self.threads]
        printed = execute(sys.executable, SOURCES / "time_transformers.py", *words).stdout
        sizes = measure_folder(self.model, 4 if dtype == "float32" else 2)
        return Run(float(printed.split()[-1]), sizes.bits_per_weight, sizes=sizes)

    def sides(self, row: Row, kind: str) -> list[Side]:
        sides = [Side("Berth", partial(self.berth, row, kind))]
        for peer in self.settings.peer:
            sides.append(Side(peer.name, partial(self.peer, peer, row, kind), peer.is_ik))
        if self.settings.transformers and kind == "bf16":
            name = f"transformers {self.settings.transformers}"
            sides.append(Side(name, partial(self.transformers, row)))
        return sides


def read_seconds(printed: str) -> float:
    """From llama-bench's JSON, among which a peer may print other things."""
    tests = re.findall(r'"samples_ns": (\[.*?\])', printed, re.DOTALL)
    if len(tests) != 1:
        raise RuntimeError(f"llama-bench ran {len(tests)} tests, but its options must leave one")
    return float(median(json.loads(tests[0]))) * 1e-9


def alternate(sides: list[Side], rounds: int) -> Iterator[Side]:
    """The order turns round each time, so that a drift in the machine's speed favours nobody."""
    for index in range(rounds):
        for side in reversed(sides) if index % 2 else sides:
            if not side.unfair:
                try:
                    side.runs.append(side.run())
                    yield side
                except Unfair as error:
                    side.unfair = str(error)


def step_bytes(config: Config, row: Row, sizes: Sizes, experts: float) -> float:
    """As `berth bench` counts them: each weight that a step needs once, the keys and values, and
    each recurrent state twice."""
    layers = config["num_hidden_layers"]
    attending = sum(has_attention(config, layer) for layer in range(layers))
    state = 0
    if is_hybrid(config):
        state = (
            4
            * config["linear_num_value_heads"]
            * config["linear_key_head_dim"]
            * config["linear_value_head_dim"]
        )
    values = 2 * config["num_key_value_heads"] * config["head_dim"]
    if is_latent(config):
        values = config["kv_lora_rank"] + config["qk_rope_head_dim"]
    depth = row.prompt + row.steps / 2
    windowed = (layers + 1) // 2 if config.get("sliding_window") else 0
    positions = (attending - windowed) * depth + windowed * min(
        depth, config.get("sliding_window", 0)
    )
    weights = sizes.dense + sizes.experts * experts / config["num_experts"]
    caches = positions * values * KV_VALUE_BYTES + 2 * (layers - attending) * state
    return float(weights + row.batch * caches)


def share_of_limit(config: Config, row: Row, side: Side, berth: Side) -> float:
    def work(run: Run, ours: Run) -> float:
        if not row.steps or run.sizes is None:
            return ours.work * run.speed / ours.speed
        experts = run.experts or ours.experts or 0
        return run.speed / row.batch * step_bytes(config, row, run.sizes, experts)

    return median(map(work, side.runs, berth.runs)) / median(run.limit for run in berth.runs)


def find_unfairness(side: Side, berth: Side) -> str:
    if side.unfair:
        return side.unfair
    ours, theirs = berth.runs[0], side.runs[0]
    if ours.experts and theirs.experts and abs(theirs.experts / ours.experts - 1) > MOST_EXPERT_GAP:
        return (
            f"a step reached {theirs.experts:.0f} experts a layer, and Berth's {ours.experts:.0f}"
        )
    if side.has_targets and theirs.bits - ours.bits > MOST_BITS_SAVED:
        return f"it has {theirs.bits:.2f} bits a weight, and Berth only {ours.bits:.2f}"
    return ""


def spread(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def leads(side: Side, berth: Side) -> list[float]:
    return [ours / theirs for ours, theirs in zip(berth.speeds, side.speeds, strict=True)]


def target_beside(config: Config, sides: list[Side]) -> float:
    """From the first model's sides. NaN, which nothing meets, if it has no lead to keep."""
    found = [
        median(leads(side, sides[0])) for side in sides if side.has_targets and not side.unfair
    ]
    share = HYBRID_SHARE_OF_LEAD if is_hybrid(config) else SHARE_OF_LEAD
    return share * min(found, default=math.nan)


def judge(
    side: Side, berth: Side, target: float | None, at_limit: bool = False
) -> tuple[bool, str, str]:
    """Whether all is well, and the cells of the ratio and the target."""
    if problem := find_unfairness(side, berth):
        return False, f"NOT FAIR: {problem}", ""
    ratios = leads(side, berth)
    if not side.has_targets or target is None:
        return True, spread(ratios, 2), ""
    met = median(ratios) >= target or at_limit
    return met, spread(ratios, 2), f"{target:.3g}: {'met' if met else 'MISSED'}"


def report(
    config: Config, row: Row, kind: str, sides: list[Side], target: float | None
) -> tuple[bool, list[str]]:
    berth, passed, lines = sides[0], True, []
    for side in sides:
        figures, verdict = ["", "", ""], ["", ""]
        if not side.unfair:
            share = share_of_limit(config, row, side, berth)
            figures = [f"{side.runs[0].bits:.2f}", spread(side.speeds, 1), f"{share:.0%}"]
        if side is berth:
            limit = median(run.limit for run in berth.runs) * 1e-9
            figures[2] += f" of {limit:.1f} {'GB/s' if row.steps else 'Gop/s'}"
        else:
            at_limit = kind in QUANTIZED and share_of_limit(config, row, berth, berth) >= row.enough
            well, *verdict = judge(side, berth, target, at_limit)
            passed &= well
        cell = [row.label, kind] if side is berth else ["", ""]
        lines.append(f"| {' | '.join([*cell, side.name, *figures, *verdict])} |")
    return passed, lines


def compare(settings: argparse.Namespace) -> bool:
    runners = [Runner(settings, model) for model in (settings.model, *settings.beside)]
    for peer in settings.peer:
        peer.check_build(settings.work)
        for runner, kind in product(runners, settings.formats):
            peer.gguf(settings.work, runner.model, kind)
        print(f"{peer.name}: llama-bench {' '.join(peer.options)}")
    os.sync()  # or the kernel would write new files out during the first runs
    print(f"{settings.threads} threads; medians of {settings.rounds} rounds (least to most)\n")
    print(
        "| | Format | Engine | Bits a weight | Tokens/s | Share of the limit "
        "| Berth, times this | Target |\n|---|---|---|---|---|---|---|---|"
    )
    passed = True
    for row in (ROWS[name] for name in settings.rows):
        for kind in settings.formats:
            models = [runner.sides(row, kind) for runner in runners]
            for side in alternate(list(chain(*models)), settings.rounds):
                if settings.verbose:
                    note(f"{row.label}, {kind}, {side.name}: {side.runs[-1]}")
            for runner, sides in zip(runners, models, strict=True):
                label, target = kind, row.targets.get(kind)
                if runner is not runners[0]:
                    label += f", {runner.config['model_type']}"
                    target = target and target_beside(runner.config, models[0])
                well, lines = report(runner.config, row, label, sides, target)
                print("\n".join(lines), flush=True)
                passed &= well
    return passed


def main() -> int:
    parser = make_parser(__doc__, list(FORMATS))
    add = parser.add_argument
    add("--berth", default=SOURCES.parents[1] / "build" / "berth", help="default: build/berth")
    add("--beside", type=Path, nargs="+", default=[], help="folders of other families' shapes")
    add("--transformers", choices=["float32", "bfloat16"], help="run it too, in the BF16 rows")
    usual = [name for name, row in ROWS.items() if row.targets]
    add("--rows", type=some_of(list(ROWS)), default=usual, help=f"of {','.join(ROWS)}")
    add("--rounds", type=at_least(1), default=3, help="runs of each engine (default: 3)")
    add("--verbose", action="store_true", help="print every run")
    return exit_status(compare, parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
