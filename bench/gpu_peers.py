"""What PyTorch and transformers do on the same GPU, for gpu.py. They are imported on first use."""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from native import abi

DECODE_STEPS = 4


def seconds_for(action: Callable[[], object], times: int) -> float:
    """Each, after one to warm up."""
    import torch

    action()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        action()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / times


def library_limits() -> dict[int, float]:
    import torch

    def measure() -> dict[int, float]:
        side, size = 8192, 2**30
        square = torch.randn(side, side, dtype=torch.bfloat16, device="cuda")
        words = torch.ones(size, device="cuda")
        pinned = torch.ones(size // 4).pin_memory()
        copy = seconds_for(lambda: words[: size // 4].copy_(pinned, non_blocking=True), 3)
        return {
            abi.Limit.READ_BANDWIDTH: 4 * size / seconds_for(words.sum, 10),
            abi.Limit.MATRIX_PEAK: 2 * side**3 / seconds_for(lambda: square @ square, 10),
            abi.Limit.HOST_BANDWIDTH: size / copy,
        }

    limits = measure()
    torch.cuda.empty_cache()
    return limits


def time_transformers(folder: Path, settings: argparse.Namespace) -> Iterator[tuple[str, str]]:
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("cuda"):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def step(batch: int, length: int, cache: Any = None) -> Any:
        tokens = torch.randint(config.vocab_size, (batch, length), device="cuda")
        with torch.inference_mode():
            return network(tokens, past_key_values=cache, logits_to_keep=1).past_key_values

    def decode(batch: int) -> float:
        cache = step(1, settings.depth)
        with torch.inference_mode():
            cache.batch_repeat_interleave(batch)
        return batch / seconds_for(lambda: step(batch, 1, cache), DECODE_STEPS)

    speed = settings.prefill / seconds_for(lambda: step(1, settings.prefill), 2)
    yield f"prefill {settings.prefill}", f"{speed:.0f} tokens/s"
    for batch in settings.batches:
        try:
            yield f"decode, batch {batch}", f"{decode(batch):.0f} tokens/s"
        except torch.OutOfMemoryError:
            yield f"decode, batch {batch}", "out of memory"
