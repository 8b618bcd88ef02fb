"""Holds one GPU to its targets, against limits that are measured in the same run.

    .venv/bin/python bench/gpu.py [--only decode,...] [--models NAME...] [--config CONFIG.json]

The models are the shapes of Qwen3-30B-A3B, Qwen3.5-35B-A3B and GLM-4.7-Flash, with seeded weights.
The first gets every part, and the others decode, prefill and tail. A model that does not fit gets
as many of its layers as do. The exit status is 1 if a part fails, or a figure misses its target. On
the stand-in driver the shapes and sizes are tiny, and no figure is judged.

The level-1 sleep needs as much host memory as the weights. Decode at depth 8,192 has no target.
Seeded weights write no text, so for drafts each answer repeats an earlier one to the same prompt.
"""

import argparse
import contextlib
import ctypes
import json
import math
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_double, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from gpu_kernels import MODELS, print_tables
from gpu_peers import library_limits, time_transformers
from support.engine import Engine, Request, inspect, tensor_for
from support.native import ROOT, abi, call

TINY_SHAPE = ROOT / "bench" / "shapes" / "tiny-qwen3-moe" / "config.json"
TINY_SIZES: dict[str, Any] = {"batches": [1, 2], "depth": 16, "steps": 2, "prefill": 24}
TINY_SIZES |= {"deep": [2, 32], "tail": [2, 48], "drafting": 2, "repeats": 1}
# What TINY_SHAPE does not make small of the other two models.
TINY_WIDTHS = {"full_attention_interval": 2, "shared_expert_intermediate_size": 32}
TINY_WIDTHS |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "n_routed_experts": 8}
TINY_WIDTHS |= dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "v_head_dim"], 16)
TINY_WIDTHS |= dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim"], 16)
TINY_WIDTHS |= {"qk_rope_head_dim": 8}

# In the order in which they run: the quickest to tell something come first.
PARTS = ["kernels", "decode", "prefill", "deep", "tail", "lifecycle"]
PARTS += ["quantized", "drafts", "transformers"]
KERNEL_LAYERS = 16  # enough launches to share the cost of timing them
TOP_P = 0.95
SNAPSHOT_GAP = 32  # a recurrent state is cached at most so far before the end of a prompt
MIB, GIB = 2**20, 2**30
LEAST_SPEEDUPS = {abi.Quantization.INT8: 1.4, abi.Quantization.INT4: 1.8}


class Memory:
    """What is in use on the GPU, as the driver has it, above what was when this was made."""

    def __init__(self) -> None:
        self.driver, self.context = ctypes.CDLL("libcuda.so.1"), c_void_p()
        if self.driver.cuInit(0) or self.driver.cuDevicePrimaryCtxRetain(byref(self.context), 0):
            sys.exit("there is no GPU")
        self.bare = self.peak = 0
        self.bare = self.used()
        threading.Thread(target=self.watch, daemon=True).start()

    def used(self) -> int:
        free, total = c_size_t(), c_size_t()
        self.driver.cuCtxPushCurrent_v2(self.context)
        self.driver.cuMemGetInfo_v2(byref(free), byref(total))
        self.driver.cuCtxPopCurrent_v2(byref(c_void_p()))
        return total.value - free.value - self.bare

    def watch(self) -> None:
        while True:
            self.peak = max(self.peak, self.used())
            time.sleep(0.1)


def say(verdict: str, label: str, figure: str) -> None:
    print(f"{verdict:8}{label:26}{figure}", flush=True)


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def in_pages(tokens: int) -> int:
    return math.ceil(tokens / 16) * 16


def tiny_version(config: dict[str, Any]) -> dict[str, Any]:
    sizes = json.loads(TINY_SHAPE.read_text()) | TINY_WIDTHS
    if "kv_lora_rank" in config:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    return config | {key: sizes[key] for key in config if type(sizes.get(key)) is int}


def write_what_fits(folder: Path, config: dict[str, Any], options: dict[str, Any]) -> None:
    """Writes config.json, with as many of its layers as the card has room for."""
    wanted = config["num_hidden_layers"]
    for layers in range(wanted, 0, -1):
        (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
        info = inspect(folder, **options)
        spare = GIB + info.available_bytes / 64  # for finding the limits, and flushing the cache
        if info.weights_bytes + info.kv_bytes + info.scratch_bytes + spare < info.available_bytes:
            break
    if layers < wanted:
        room = f"{info.available_bytes / GIB:.1f} GiB"
        say("note", "a smaller model", f"{layers} of {wanted} layers, for a card with {room} free")


class Bench:
    def __init__(self, settings: argparse.Namespace, folder: Path, stand_in: bool) -> None:
        self.settings, self.folder, self.stand_in = settings, folder, stand_in
        self.peer_device = "cpu" if stand_in else "cuda"
        self.shapes = {name: MODELS[name] for name in settings.models}
        if settings.config:
            self.shapes = {str(settings.config): json.loads(settings.config.read_text())}
        elif stand_in:
            self.shapes = {name: tiny_version(shape) for name, shape in self.shapes.items()}
        self.middle_batch = settings.batches[len(settings.batches) // 2]
        # The depth of each sequence, in the two cases that have long ones.
        self.deep_depths = [settings.deep[1]] * settings.deep[0]
        self.tail_depths = [settings.tail[1]] + [settings.depth] * settings.tail[0]
        self.drafting_depths = [settings.depth] * settings.drafting
        self.failures = 0
        self.limits: dict[int, float] = {}
        self.has_own_limits = False
        self.speeds: dict[int, float] = {}
        if "transformers" in settings.only:  # before the bare context is measured
            with self.attempt("PyTorch's limits"):
                self.limits = library_limits(self.peer_device)
        self.memory = Memory()

    def judge(self, label: str, figure: str, met: bool, target: str) -> None:
        self.failures += not met and not self.stand_in
        verdict = "ran" if self.stand_in else "met" if met else "MISSED"
        say(verdict, label, f"{figure}; the target is {target}")

    def share(self, figure: str, rate: float, limit: int) -> str:
        return f"{figure}, {rate / self.limits[limit]:.1%} of the limit"

    def judge_share(self, label: str, figure: str, rate: float, limit: int, least: float) -> None:
        met = rate >= least * self.limits[limit]
        self.judge(label, self.share(figure, rate, limit), met, f"{least:.0%}")

    @contextlib.contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        """What breaks is a failure, and the rest still runs."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failures += 1
            say("FAILED", label, repr(error))

    def options(self, *cases: Sequence[int]) -> dict[str, Any]:
        """For an engine whose KV cache holds any of these batches, given by their depths."""
        added, prefill = 1 + self.settings.steps, self.settings.prefill
        tokens = max(sum(in_pages(depth + added) for depth in depths) for depths in cases)
        return {
            "device": abi.Device.CUDA,
            "dummy_weights": True,
            "gpu_memory_utilization": 1.0,
            "max_total_tokens": max(tokens, prefill + 1),
            "max_batch_tokens": prefill,
            # A recurrent state for each sequence, one for its prompt, and a few to spare.
            "max_mamba_cache_size": 2 * max(map(len, cases)) + 8,
        }

    def all_options(self) -> dict[str, Any]:
        """The same whichever parts run, so that their figures are of the same model."""
        widest = [self.settings.depth] * max(self.settings.batches)
        return self.options(widest, self.deep_depths, self.tail_depths, self.drafting_depths)

    def write_shape(self, config: dict[str, Any], most_layers: int = sys.maxsize) -> None:
        layers = min(config["num_hidden_layers"], most_layers)
        write_what_fits(self.folder, config | {"num_hidden_layers": layers}, self.all_options())

    def kernels(self, config: dict[str, Any]) -> None:
        settings = self.settings
        self.write_shape(config, KERNEL_LAYERS)
        steps = [f"{batch}@{settings.depth}" for batch in settings.batches] + [
            f"{settings.prefill}"
        ]
        deep = "{}@{}".format(*settings.deep)
        tail = f"1@{settings.tail[1]}+{settings.tail[0]}@{settings.depth}"
        flags = ["--repeats=1", "--flush=1"] if self.stand_in else []
        print_tables(self.folder, steps, [deep, tail], *flags)

    def measure_limits(self, engine: Engine) -> None:
        """The better of Berth's own loop and PyTorch's."""
        self.has_own_limits = True
        for limit in abi.Limit:
            rate = c_double()
            call("berth_measure_gpu", engine.handle, limit, byref(rate))
            self.limits[limit] = max(rate.value, self.limits.get(limit, 0))
            unit = "GFLOP/s" if limit == abi.Limit.MATRIX_PEAK else "GB/s"
            figure = f"{self.limits[limit] / 1e9:.1f} {unit}; Berth's loop {rate.value / 1e9:.1f}"
            say("limit", limit.name.lower().replace("_", " "), figure)

    def run(self, engine: Engine, prompts: Any, **rules: Any) -> tuple[float, list[Request]]:
        engine.close_requests()
        engine.pause()
        rules |= {"temperature": 1.0, "ignore_eos": True}
        requests = [engine.submit(prompt, seed=at, **rules) for at, prompt in enumerate(prompts)]

        def finish() -> None:
            engine.resume()
            for request in requests:
                request.wait(math.inf)

        seconds = timed(finish)
        for reply in (request.reply() for request in requests):
            if reply.status or reply.preemptions:
                raise RuntimeError(f"a timed request failed, or was preempted: {reply.message!r}")
        return seconds, requests

    def prompts(self, engine: Engine, lengths: Sequence[int]) -> list[Any]:
        engine.flush_cache()
        random = np.random.default_rng(len(lengths))
        return [random.integers(engine.info.vocabulary, size=length) for length in lengths]

    def cached_prompts(self, engine: Engine, depths: Sequence[int]) -> list[Any]:
        """All of each but its last token is in the prefix cache, so every step of it decodes."""
        prompts = self.prompts(engine, [depth + 1 for depth in depths])
        self.run(engine, prompts, max_tokens=1)
        return prompts

    def steps_a_second(self, engine: Engine, prompts: list[Any], **rules: Any) -> float:
        """A recurrent model computes its prompts' last tokens again, so that time is taken off."""
        steps, gap = self.settings.steps, SNAPSHOT_GAP if engine.info.state_bytes else 0

        def seconds_for(tokens: int) -> float:
            seconds, requests = self.run(engine, prompts, max_tokens=tokens, **rules)
            if any(each.reply().cached_tokens + gap < len(each.prompt) - 1 for each in requests):
                raise RuntimeError("a prompt was computed again, in a run that should only decode")
            return seconds

        times = [
            seconds_for(1 + steps) - seconds_for(1) if gap else seconds_for(steps)
            for _ in range(self.settings.repeats)
        ]
        return float(steps / statistics.median(times))

    def step_bytes(self, engine: Engine, prompts: list[Any]) -> float:
        """What a step must move: dense weights, the experts that it reaches, KV, and any states."""
        info, steps = engine.info, self.settings.steps
        requests = self.run(engine, prompts, max_tokens=steps, routed_experts=True)[1]
        layers = np.flatnonzero(info.has_experts[: info.layers])
        routes = [each.result().routed[-steps:, layers] for each in requests]
        reached = (np.diff(np.sort(np.concatenate(routes, -1))) != 0).sum(-1).mean() + 1
        experts = len(layers) * (reached - info.experts_per_token) * info.expert_bytes
        positions = sum(len(prompt) - 1 + steps / 2 for prompt in prompts)
        caches = positions * info.position_bytes + 2 * len(prompts) * info.state_bytes
        return float(info.decode_bytes + experts + caches)

    def decode(self, engine: Engine) -> None:
        for batch in self.settings.batches:
            prompts = self.cached_prompts(engine, [self.settings.depth] * batch)
            speed = self.speeds[batch] = self.steps_a_second(engine, prompts)
            self.judge_share(
                f"decode, batch {batch}",
                f"{batch * speed:.0f} tokens/s",
                speed * self.step_bytes(engine, prompts),
                abi.Limit.READ_BANDWIDTH,
                0.7 if batch == 1 else 0.65,
            )
            nucleus = self.steps_a_second(engine, prompts, top_p=TOP_P)
            figure = f"{batch * nucleus:.0f} tokens/s, {nucleus / speed:.1%} of that"
            self.judge(f"  with top-p {TOP_P}", figure, nucleus >= 0.95 * speed, "95%")

    def decode_long(self, engine: Engine, depths: Sequence[int]) -> tuple[str, float]:
        """The figure, and the bytes a second."""
        prompts = self.cached_prompts(engine, depths)
        speed = self.steps_a_second(engine, prompts)
        figure = f"{len(depths) * speed:.0f} tokens/s, {1e3 / speed:.1f} ms a step"
        return figure, speed * self.step_bytes(engine, prompts)

    def deep(self, engine: Engine) -> None:
        batch, depth = self.settings.deep
        figure, rate = self.decode_long(engine, self.deep_depths)
        say("", f"depth {depth}, batch {batch}", self.share(figure, rate, abi.Limit.READ_BANDWIDTH))

    def tail(self, engine: Engine) -> None:
        others, depth = self.settings.tail
        figure, rate = self.decode_long(engine, self.tail_depths)
        excess = self.limits[abi.Limit.READ_BANDWIDTH] / rate
        figure += f", {excess:.2f} times what its bytes need"
        self.judge(f"one of {depth} among {others}", figure, excess <= 1.3, "1.3")

    def prefill(self, engine: Engine) -> None:
        info, length = engine.info, self.settings.prefill
        seconds = statistics.median(
            self.run(engine, self.prompts(engine, [length]), max_tokens=1)[0]
            for _ in range(self.settings.repeats)
        )
        flops = length * (info.token_flops + (length + 1) / 2 * info.position_flops)
        rate, figure = (flops + info.logits_flops) / seconds, f"{length / seconds:.0f} tokens/s"
        self.judge_share(f"prefill {length}", figure, rate, abi.Limit.MATRIX_PEAK, 0.45)

    def host_tensors(self, engine: Engine) -> tuple[Any, list[Any]]:
        """Views that walk through 2 GiB of small values, so that no cache holds them."""
        values = np.full(min(GIB, engine.info.parameters), 0x3C00, np.uint16)
        tensors, at = [], 0
        for name in engine.names():
            found = engine.describe(name)
            size = found.bytes // 2
            at = at if at + size <= values.size else 0
            tensors.append(
                tensor_for(name, values[at : at + size].reshape(found.shape[: found.rank]))
            )
            at += size
        return values, tensors

    def lifecycle(self, engine: Engine) -> None:
        info, bus = engine.info, abi.Limit.HOST_BANDWIDTH
        asleep = 0
        with self.attempt("wake from level 1"):  # the host may lack the room
            say("", "sleep, level 1", f"{timed(lambda: engine.sleep(1)):.2f} s")
            asleep, seconds = self.memory.used(), timed(engine.wake)
            rate = info.weights_bytes / seconds
            self.judge_share("wake from level 1", f"{seconds:.2f} s", rate, bus, 0.7)

        seconds = timed(lambda: engine.sleep(2))
        asleep, seconds = max(asleep, self.memory.used()), seconds + timed(engine.wake)
        self.judge("sleep 2 and wake", f"{seconds:.2f} s", seconds < 1, "1 s")
        _values, tensors = self.host_tensors(engine)
        seconds = timed(lambda: engine.update_structs(tensors))
        rate = sum(tensor.bytes for tensor in tensors) / seconds
        self.judge_share("reload from host memory", f"{seconds:.2f} s", rate, bus, 0.7)

        self.judge("memory asleep", f"{asleep / MIB:.0f} MiB", asleep <= 256 * MIB, "256 MiB")
        peak = max(self.memory.peak, self.memory.used())
        most = 1.02 * info.weights_bytes + info.kv_bytes + 2 * GIB
        self.judge("memory at its peak", f"{peak / GIB:.2f} GiB", peak <= most, f"{most / GIB:.2f}")

    def batch_speed(self, engine: Engine, batch: int) -> float:
        depths = [self.settings.depth] * batch
        return self.steps_a_second(engine, self.cached_prompts(engine, depths))

    def bfloat16(self, only: set[str]) -> None:
        start = time.perf_counter()
        with Engine(self.folder, **self.all_options()) as engine:
            size = f"{engine.info.layers} layers, {engine.info.weights_bytes / GIB:.1f} GiB"
            say("", "start", f"{time.perf_counter() - start:.1f} s for {size}")
            if not self.has_own_limits:
                self.measure_limits(engine)
            self.memory.peak = 0
            if "quantized" in only and "decode" not in only:
                self.speeds[self.middle_batch] = self.batch_speed(engine, self.middle_batch)
            if "drafts" in only:
                self.speeds[self.settings.drafting] = self.batch_speed(
                    engine, self.settings.drafting
                )
            for part in (self.decode, self.prefill, self.deep, self.tail, self.lifecycle):
                if part.__name__ in only:
                    with self.attempt(part.__name__):
                        part(engine)

    def plain_speed(self, batch: int) -> float:
        if batch not in self.speeds:
            raise RuntimeError("there is no speed in BF16 to compare with")
        return self.speeds[batch]

    def quantized(self) -> None:
        batch = self.middle_batch
        plain = self.plain_speed(batch)
        options = self.options([self.settings.depth] * batch)
        for quantization, least in LEAST_SPEEDUPS.items():
            label = f"{quantization.name.lower()}, batch {batch}"
            with (
                self.attempt(label),
                Engine(self.folder, quantization=quantization, **options) as engine,
            ):
                speedup = self.batch_speed(engine, batch) / plain
                self.judge(label, f"{speedup:.2f} times BF16", speedup >= least, str(least))

    def drafts(self) -> None:
        batch = self.settings.drafting
        plain, options = self.plain_speed(batch), self.options(self.drafting_depths)
        with Engine(self.folder, speculation=abi.Speculation.SUFFIX, **options) as engine:
            prompts = self.cached_prompts(engine, self.drafting_depths)
            self.run(engine, prompts, max_tokens=1 + self.settings.steps)
            speedup, report = self.steps_a_second(engine, prompts) / plain, engine.report()
        figure = f"{speedup:.2f} times, with {report.accepted_tokens} of {report.draft_tokens} kept"
        self.judge(f"drafts, batch {batch}", figure, speedup >= 1.4, "1.4")

    def transformers(self) -> None:
        for label, figure in time_transformers(self.folder, self.settings, self.peer_device):
            say("peer", label, f"{figure} in transformers, on the device {self.peer_device}")

    def one_model(self, config: dict[str, Any], only: set[str]) -> None:
        if "kernels" in only:
            with self.attempt("kernels"):
                self.kernels(config)
        if only - {"kernels"}:
            self.write_shape(config)
        if only - {"kernels", "transformers"}:
            with self.attempt("bfloat16"):
                self.bfloat16(only)
        for part in (self.quantized, self.drafts, self.transformers):
            if part.__name__ in only:
                with self.attempt(part.__name__):
                    part()

    def everything(self) -> None:
        only = set(self.settings.only)
        for name, config in self.shapes.items():
            if only:
                say("model", name, "")
                self.one_model(config, only)
            only &= {"decode", "prefill", "tail"}


def parse_settings(stand_in: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=lambda text: text.split(","), default=PARTS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--config", type=Path, help="another shape with experts, in their place")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--depth", type=int, default=512)
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--prefill", type=int, default=4096)
    # Neither needs more KV than the widest batch, which with the weights fills an 80 GB card.
    parser.add_argument("--deep", type=int, nargs=2, default=[16, 8192], metavar=("BATCH", "DEPTH"))
    parser.add_argument(
        "--tail", type=int, nargs=2, default=[63, 32000], metavar=("OTHERS", "DEPTH")
    )
    parser.add_argument("--drafting", type=int, default=64, metavar="BATCH")
    parser.add_argument("--repeats", type=int, default=3)
    parser.set_defaults(**TINY_SIZES if stand_in else {})
    settings = parser.parse_args()
    if unknown := set(settings.only) - set(PARTS):
        parser.error(f"{min(unknown)} is not one of {', '.join(PARTS)}")
    if any(depth % 16 for depth in (settings.depth, settings.deep[1], settings.tail[1])):
        parser.error("a depth must be a multiple of 16, since the prefix cache holds whole pages")
    return settings


def is_stand_in() -> bool:
    with contextlib.suppress(OSError):
        return hasattr(ctypes.CDLL("libcuda.so.1"), "fake_get_counts")
    return False


def main() -> None:
    stand_in = is_stand_in()
    settings = parse_settings(stand_in)
    if stand_in:
        print("This is the stand-in driver: no figure below is a GPU's, and none is judged.")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(settings, Path(folder), stand_in)
        bench.everything()
    sys.exit(bench.failures > 0)


if __name__ == "__main__":
    main()
