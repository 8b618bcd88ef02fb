"""PyTorch sends a model to `berth serve` by NCCL and by CUDA IPC, as slime does.

    PYTHONPATH=tests/python .venv/bin/python bench/gpu_sync.py [--stand-in]

The model is four layers of Qwen3-30B-A3B. Each transport must deliver the very bits, at 70% of the
rate at which PyTorch copies pinned memory to the GPU: the target of a reload from the host. The
exit status is 1 if it does not. On the stand-ins the model is tiny, and no figure is judged.

The trainer's NCCL rank is on the second GPU. If there is only one, both share it, which needs NCCL
2.30.
"""

import argparse
import base64
import contextlib
import datetime
import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from make_shape import BENCHMARK
from safetensors.torch import load
from support.native import ROOT

# The tests' helpers, which have no type annotations.
senders: Any = importlib.import_module("support.weight_senders")
stand_ins: Any = importlib.import_module("support.trainer_gpu")
servers: Any = importlib.import_module("support.server")

TINY_SHAPE = ROOT / "bench" / "shapes" / "tiny-qwen3-moe" / "config.json"
BUCKET_BYTES, LEAST_SHARE, ROUNDS = 512 * 2**20, 0.7, 3

Tensors = dict[str, Any]


def say(verdict: str, label: str, figure: str) -> None:
    print(f"{verdict:8}{label:26}{figure}", flush=True)


def new_weights(folder: Path, device: str) -> Tensors:
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config)
    return {
        name: torch.randn(each.shape, dtype=torch.bfloat16, device=device)
        for name, each in model.named_parameters()
    }


def in_buckets(tensors: Tensors) -> Iterator[Tensors]:
    bucket: Tensors = {}
    for name, tensor in tensors.items():
        if bucket and sum(each.nbytes for each in bucket.values()) + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket = {}
        bucket[name] = tensor
    yield bucket


def copy_rate() -> float:
    pinned = torch.empty(2**30, dtype=torch.uint8, pin_memory=True)
    target, best = pinned.cuda(), 0.0
    for _ in range(ROUNDS):
        start = time.perf_counter()
        target.copy_(pinned)
        torch.cuda.synchronize()
        best = max(best, pinned.nbytes / (time.perf_counter() - start))
    return best


def torch_group(store: Any, name: str, backend: str) -> Any:
    """A group of two beside the default one, as slime and AReaL make theirs."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    internals, timeout = dist.distributed_c10d, datetime.timedelta(minutes=2)
    group, _ = internals._new_process_group_helper(
        2, 0, [], dist.Backend(backend), dist.PrefixStore(name, store), name, timeout=timeout
    )
    internals._world.pg_group_ranks[group] = {0: 0, 1: 1}
    return group


class Check:
    def __init__(self, server: Any, folder: Path, stand_in: bool) -> None:
        self.server, self.folder, self.stand_in = server, folder, stand_in
        self.limit, self.failures = 0.0 if stand_in else copy_rate(), 0

    def measure(self, label: str, device: str, send: Callable[[Tensors], None]) -> None:
        tensors, best = new_weights(self.folder, "cpu" if self.stand_in else device), float("inf")
        for number in range(1 if self.stand_in else ROUNDS):  # the first also connects
            start = time.perf_counter()
            self.server.post("/begin_weight_update", {"weight_version": f"{label} {number}"})
            for bucket in in_buckets(tensors):
                send(bucket)
            self.server.post("/end_weight_update", {})
            best = min(best, time.perf_counter() - start)
        for name, sent in tensors.items():
            held = load(self.server.request("GET", f"/berth/weights/{name}").body)[name]
            if not torch.equal(held, sent.cpu()):
                sys.exit(f"FAILED: by {label}, {name} came with other values")
        rate = sum(each.nbytes for each in tensors.values()) / best
        if self.stand_in:
            say("ran", f"sync by {label}", f"{len(tensors)} tensors came whole")
            return
        met = rate >= LEAST_SHARE * self.limit
        self.failures += not met
        figure = f"{rate / 1e9:.1f} GB/s, {rate / self.limit:.1%} of {self.limit / 1e9:.1f} GB/s"
        say("met" if met else "MISSED", f"sync by {label}", f"{figure}; the target is 70%")

    def nccl(self) -> None:
        with senders.TorchTrainer(self.server) as trainer:
            senders.succeeds(trainer.init())
            if self.stand_in:
                self.measure("NCCL", "cpu", lambda each: senders.succeeds(trainer.update(each)))
                return
            index = min(1, torch.cuda.device_count() - 1)
            torch.cuda.set_device(index)
            group = torch_group(trainer.store, trainer.name, "nccl")

            def send(bucket: Tensors) -> None:
                body = senders.listing(bucket, "dtypes")
                call = self.server.send("POST", "/update_weights_from_distributed", body)
                for tensor in bucket.values():
                    dist.broadcast(tensor, 0, group=group)
                senders.succeeds(call.response())

            self.measure("NCCL", f"cuda:{index}", send)
            self.server.post("/destroy_weights_update_group", {})
            dist.destroy_process_group(group)
            torch.cuda.set_device(0)

    def ipc(self) -> None:
        with contextlib.closing(stand_ins.Exporter()) as exporter:

            def send(bucket: Tensors) -> None:
                named = list(bucket.items())
                if self.stand_in:
                    named = [(name, senders.sglang_tensor(exporter, t, 0)) for name, t in named]
                pickled = base64.b64encode(ForkingPickler.dumps(named)).decode()
                body = {"serialized_named_tensors": [pickled]}
                self.server.post("/update_weights_from_tensor", body)

            before = 0 if self.stand_in else torch.cuda.memory_allocated(0)
            self.measure("CUDA IPC", "cuda:0", send)
            if not self.stand_in:
                torch.cuda.ipc_collect()
            if exporter.unreleased() if self.stand_in else torch.cuda.memory_allocated(0) > before:
                sys.exit("FAILED: PyTorch still keeps tensors that it shared")


def torchs_nccl() -> str:
    found = (Path(each) / "nvidia/nccl/lib/libnccl.so.2" for each in sys.path)
    return str(next(filter(Path.exists, found), "libnccl.so.2"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="rehearse, without a GPU")
    stand_in = parser.parse_args().stand_in
    if not stand_in and torch.cuda.device_count() == 1:
        os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
    library = stand_ins.NCCL_LIBRARY if stand_in else torchs_nccl()
    flags = ["--device=cuda", "--load-format=dummy", "--nccl-library", library]
    flags += ["--max-total-tokens", 256, "--max-num-batched-tokens=64", "--update-timeout=50"]
    flags += ["--threads", 1 if stand_in else min(16, len(os.sched_getaffinity(0)))]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = TINY_SHAPE.read_text() if stand_in else json.dumps(BENCHMARK)
        (folder / "config.json").write_text(config)
        with servers.Server(folder, *flags, ranks=1) as server:
            check = Check(server, folder, stand_in)
            check.ipc()
            if stand_in or torch.cuda.device_count() > 1 or torch.cuda.nccl.version() >= (2, 30):
                check.nccl()
            else:
                say("SKIPPED", "sync by NCCL", "two ranks on one GPU need NCCL 2.30")
    sys.exit(check.failures > 0)


if __name__ == "__main__":
    main()
