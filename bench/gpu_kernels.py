"""The table of kernels, from what bench_kernels counts and measures. gpu.py prints it with times.

    .venv/bin/python bench/gpu_kernels.py [--model NAME] [--steps 1@512,8@512,...]

By itself it prints only the counts, which the stand-in driver gives too.

grid, KiB, regs  Blocks x threads, a block's shared memory, and a thread's registers
tasks            Of a matmul or of attention: the pieces of work, each of which is one block's
MB               Each input and output once, with the experts that the rows really reach
us               The median of five runs, with the gap between two launches of a CUDA graph
floor            The roofline, from the limits that Berth's own loops reach
share            floor over us. It can pass 100% where the L2 cache holds the activations

kernels/main.c says how a kernel is timed. Seeded routers spread rows more evenly than trained ones.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from make_shape import BENCHMARK, HYBRID, LATENT
from support.native import BUILD

MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B": BENCHMARK | {"num_hidden_layers": 48, "vocab_size": 151936},
    "Qwen3.5-35B-A3B": HYBRID | {"num_hidden_layers": 40, "vocab_size": 248320},
    "GLM-4.7-Flash": LATENT | {"num_hidden_layers": 47, "vocab_size": 154880},
}
# For counting: a layer of each kind, and the last, which is left out of a table.
FEWEST_LAYERS = {"qwen3_moe": 2, "qwen3_5_moe_text": 3, "glm4_moe_lite": 3}

Record = dict[str, Any]

NEGLIGIBLE = 10e-6  # seconds, for a kernel that runs once in a step
COUNTS_HEADING = f"{'':13}{'kernel':15}{'grid':>11} KiB regs tasks{'MB':>8}"
HEADING = f"{COUNTS_HEADING}{'us':>8}{'floor':>8} share"
LEGEND = """\
grid: blocks x threads. KiB: a block's shared memory. MB: each input and output, once.
floor: the larger of MB over the read bandwidth and, marked *, FLOPs over the matrix peak."""


def floor_of(kernel: Record, card: Record) -> tuple[float, bool]:
    """The roofline: the least seconds that the card's limits allow, and whether FLOPs set them."""
    reading = kernel["bytes"] / card["read_bandwidth"]
    multiplying = kernel["flops"] / card["matrix_peak"]
    return max(reading, multiplying), multiplying > reading


def times(seconds: float, floor: float, by_flops: bool = False) -> str:
    return f"{seconds * 1e6:8.1f}{floor * 1e6:8.1f}{'*' if by_flops else ' '}{floor / seconds:5.0%}"


def counts(kernel: Record) -> str:
    grid = f"{kernel['blocks']}x{kernel['threads']}"
    return (
        f"{kernel['operation']:13}{kernel['kernel']:15}{grid:>11}"
        f"{kernel['shared_bytes'] / 1024:4.0f}{kernel['registers']:5}{kernel['tasks'] or '':6}"
        f"{kernel['bytes'] / 1e6:8.2f}"
    )


def kernel_line(kernel: Record, card: Record) -> str:
    return counts(kernel) + times(kernel["seconds"], *floor_of(kernel, card))


def step_title(step: Record) -> str:
    cohorts = [part.partition("@") for part in step["step"].split("+")]
    words = [
        f"{count} at depth {depth}" if depth else f"a prompt of {count}"
        for count, _, depth in cohorts
    ]
    reached = max(kernel["experts"] for kernel in step["kernels"])
    rows = f"{step['rows']} row{'s' * (step['rows'] > 1)}"
    return f"{rows}: {' and '.join(words)}" + (f", on {reached} experts" if reached else "")


def step_lines(step: Record, card: Record, only_attention: bool) -> list[str]:
    """A layer's kernels, their sum, the layer as one graph, and then what a step runs once."""
    layered = [kernel for kernel in step["kernels"] if kernel["layers"]]
    once = [kernel for kernel in step["kernels"] if not kernel["layers"]]
    once = [each for each in once if each["seconds"] >= NEGLIGIBLE or each["kernel"] == "sampler"]
    total = sum(each["seconds"] * each["layers"] for each in layered) / card["layers"]
    floor = sum(floor_of(each, card)[0] * each["layers"] for each in layered) / card["layers"]
    if only_attention:
        layered, once = [each for each in layered if each["operation"] == "attention"], []
    return [
        f"-- {step_title(step)}",
        *(kernel_line(kernel, card) for kernel in layered),
        f"{'a layer':13}{'the sum of its kernels':49}{times(total, floor)}",
        f"{'':13}{'as one graph':49}{times(step['layer_seconds'], floor)}",
        *(kernel_line(kernel, card) for kernel in once),
    ]


def records(folder: Path, steps: Sequence[str], *flags: str) -> Iterator[Record]:
    """The card's, and then each step's as soon as it has been measured."""
    command = [BUILD / "bench_kernels", folder, "--steps", ",".join(steps)]
    with subprocess.Popen([*map(str, command), *flags], stdout=subprocess.PIPE) as program:
        yield from map(json.loads, program.stdout or ())
    if program.returncode:
        raise RuntimeError(f"bench_kernels ended with status {program.returncode}")


def print_tables(
    folder: Path, steps: Sequence[str], attention_steps: Sequence[str], *flags: str
) -> None:
    found = records(folder, [*steps, *attention_steps], *flags)
    card = next(found)
    print(
        f"Layers timed: {card['layers']}. The card's {card['processors']} multiprocessors "
        f"read {card['read_bandwidth'] / 1e9:.4g} GB/s and multiply at "
        f"{card['matrix_peak'] / 1e12:.4g} TFLOP/s.\n{LEGEND}\n{HEADING}"
    )
    for index, step in enumerate(found):
        print("\n".join(step_lines(step, card, index >= len(steps))), flush=True)


def write_layers(folder: Path, config: Record, layers: int) -> None:
    """With a small vocabulary, on which no layer depends."""
    sizes = {"num_hidden_layers": layers, "vocab_size": 512}
    (folder / "config.json").write_text(json.dumps(config | sizes))


def count_lines(step: Record, card: Record) -> list[str]:
    layered = [kernel for kernel in step["kernels"] if kernel["layers"]]
    launches = sum(each["layers"] for each in layered) / card["layers"]
    lines = [f"-- {step_title(step)}", *map(counts, layered), f"{launches:g} kernels a layer"]
    for each in (kernel for kernel in layered if kernel["kv_tiles"]):
        lines[-1] += f"; at most {each['most_kv_tiles']} of {each['kv_tiles']} KV tiles in a task"
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=next(iter(MODELS)))
    parser.add_argument("--steps", default="1@512,8@512,32@512,256@512,1@32000+63@512,4096")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = MODELS[asked.model] | {"full_attention_interval": 2}
        write_layers(Path(folder), config, FEWEST_LAYERS[str(config["model_type"])])
        card, *steps = records(Path(folder), [asked.steps], "--dry")
    print(f"{asked.model} on {card['card']}, with {card['processors']} multiprocessors")
    print(COUNTS_HEADING, *(line for step in steps for line in count_lines(step, card)), sep="\n")


if __name__ == "__main__":
    main()
