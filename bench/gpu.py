"""Holds one GPU to its targets, against limits that are measured in the same run.

    PYTHONPATH=tests/python python bench/gpu.py [--only decode,...] [--config CONFIG.json]

The model is Qwen3-30B-A3B's shape with seeded weights, so it needs an 80 GB card and as much host
memory. The exit status is 1 if any figure misses its target.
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
from collections.abc import Callable, Iterator
from ctypes import byref, c_double, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from engine import Engine, Request, tensor_for
from gpu_peers import library_limits, time_transformers
from make_shape import BENCHMARK
from native import abi, call

FULL_SHAPE = BENCHMARK | {"num_hidden_layers": 48, "vocab_size": 151936}
PARTS = ["decode", "prefill", "lifecycle", "quantized", "transformers"]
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


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


class Bench:
    def __init__(self, settings: argparse.Namespace, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        self.missed = 0
        self.limits = library_limits() if "transformers" in settings.only else {}
        self.memory = Memory()
        self.speeds: dict[int, float] = {}

    def judge(self, label: str, figure: str, met: bool, target: str) -> None:
        self.missed += not met
        print(f"{'met' if met else 'FAILED':8}{label:24}{figure}; the target is {target}")

    def judge_share(self, label: str, figure: str, rate: float, limit: int, least: float) -> None:
        share = rate / self.limits[limit]
        self.judge(label, f"{figure}, {share:.1%} of the limit", share >= least, f"{least:.0%}")

    @contextlib.contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        """What breaks counts as a miss, and the rest still runs."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.missed += 1
            print(f"{'FAILED':8}{label:24}{error!r}")

    def open(self, batch: int, **options: Any) -> Engine:
        settings = self.settings
        room = math.ceil((settings.depth + 1 + settings.steps) / 16) * 16
        return Engine(
            self.folder,
            device=abi.Device.CUDA,
            dummy_weights=True,
            gpu_memory_utilization=1.0,
            max_total_tokens=max(batch * room, settings.prefill + 1),
            max_batch_tokens=settings.prefill,
            **options,
        )

    def measure_limits(self, engine: Engine) -> None:
        """The better of Berth's own loop and PyTorch's."""
        for limit in abi.Limit:
            rate = c_double()
            call("berth_measure_gpu", engine.handle, limit, byref(rate))
            self.limits[limit] = max(rate.value, self.limits.get(limit, 0))
            print(f"{'limit':8}{limit.name.lower():24}{self.limits[limit] / 1e9:.1f} G/s")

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

    def prompts(self, engine: Engine, count: int, length: int) -> Any:
        engine.flush_cache()
        return np.random.default_rng(count).integers(engine.info.vocabulary, size=(count, length))

    def time_decode(self, engine: Engine, batch: int) -> tuple[float, float]:
        """Steps a second, and the bytes that one needs. The prompts come from the prefix cache."""
        info, depth, steps = engine.info, self.settings.depth, self.settings.steps
        prompts = self.prompts(engine, batch, depth + 1)
        self.run(engine, prompts, max_tokens=1)
        runs = range(self.settings.repeats)
        seconds = statistics.median(self.run(engine, prompts, max_tokens=steps)[0] for _ in runs)
        requests = self.run(engine, prompts, max_tokens=steps, routed_experts=True)[1]
        chosen = np.sort(np.concatenate([each.result().routed[depth:] for each in requests], -1))
        reached = (np.diff(chosen) != 0).sum(-1).mean() + 1
        experts = info.layers * (reached - info.experts_per_token) * info.expert_bytes
        kv = batch * (depth + steps / 2) * info.kv_bytes / info.max_total_tokens
        return steps / seconds, info.decode_bytes + experts + kv

    def decode(self, engine: Engine) -> None:
        for batch in self.settings.batches:
            self.speeds[batch], step_bytes = self.time_decode(engine, batch)
            figure = f"{batch * self.speeds[batch]:.0f} tokens/s"
            rate, least = self.speeds[batch] * step_bytes, 0.6 if batch == 1 else 0.65
            self.judge_share(
                f"decode, batch {batch}", figure, rate, abi.Limit.READ_BANDWIDTH, least
            )

    def prefill(self, engine: Engine) -> None:
        info, length = engine.info, self.settings.prefill
        seconds = statistics.median(
            self.run(engine, self.prompts(engine, 1, length), max_tokens=1)[0]
            for _ in range(self.settings.repeats)
        )
        flops = length * (info.token_flops + (length + 1) / 2 * info.position_flops)
        rate, figure = (flops + info.logits_flops) / seconds, f"{length / seconds:.0f} tokens/s"
        self.judge_share(f"prefill {length}", figure, rate, abi.Limit.MATRIX_PEAK, 0.35)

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
            print(f"{'':8}{'sleep, level 1':24}{timed(lambda: engine.sleep(1)):.2f} s")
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

    def quantized(self, batch: int) -> None:
        for quantization, least in LEAST_SPEEDUPS.items():
            label = f"{quantization.name.lower()}, batch {batch}"
            with self.attempt(label), self.open(batch, quantization=quantization) as engine:
                speedup = self.time_decode(engine, batch)[0] / self.speeds[batch]
                self.judge(label, f"{speedup:.2f} times BF16", speedup >= least, str(least))

    def everything(self) -> None:
        only, batches = self.settings.only, self.settings.batches
        middle = batches[len(batches) // 2]
        with self.attempt("bfloat16"), self.open(max(batches)) as engine:
            self.measure_limits(engine)
            self.memory.peak = 0
            if "quantized" in only and "decode" not in only:
                self.speeds[middle] = self.time_decode(engine, middle)[0]
            for part in (self.decode, self.prefill, self.lifecycle):
                if part.__name__ in only:
                    with self.attempt(part.__name__):
                        part(engine)
        if "quantized" in only:
            self.quantized(middle)
        if "transformers" in only:
            for label, figure in time_transformers(self.folder, self.settings):
                print(f"{'peer':8}{label:24}{figure} in transformers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=lambda text: text.split(","), default=PARTS)
    parser.add_argument("--config", type=Path, help="another shape, with experts in every layer")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--depth", type=int, default=512, help="a multiple of 16")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--prefill", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    settings = parser.parse_args()
    if unknown := set(settings.only) - set(PARTS):
        parser.error(f"{min(unknown)} is not one of {', '.join(PARTS)}")
    with tempfile.TemporaryDirectory() as folder:
        config = settings.config.read_text() if settings.config else json.dumps(FULL_SHAPE)
        Path(folder, "config.json").write_text(config)
        bench = Bench(settings, Path(folder))
        bench.everything()
    sys.exit(bench.missed > 0)


if __name__ == "__main__":
    main()
