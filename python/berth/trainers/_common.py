"""What the adapters share."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from ..async_llm import AsyncLLM
from ..errors import invalid
from ..outputs import CompletionOutput, RequestOutput
from ..sampling_params import RequestOutputKind, SamplingParams


def start_engine(model: str, flags: dict[str, Any]) -> AsyncLLM:
    """Dummy weights are dropped, so that no rollout comes from them before the first update."""
    engine = AsyncLLM(model, **flags)
    if flags.get("load_format") == "dummy":
        engine.llm.release(["weights"])
        engine.llm.wake_up()
    return engine


def engine_device(platform: str) -> str:
    """A trainer that hands its engine GPUs means it to use them."""
    return "cuda" if platform == "cuda" else "cpu"


def check_one_host(hosts: Iterable[object], setting: str) -> None:
    if (count := len(set(hosts))) > 1:
        raise invalid(
            f"an engine's devices are on {count} hosts, but an embedded one spans only one; "
            f"lower {setting}"
        )


def drawn_logprobs(sample: CompletionOutput) -> list[float]:
    """Empty if they were not asked for."""
    return [] if sample.token_logprobs is None else list(sample.token_logprobs.tolist())


async def answer(
    engine: AsyncLLM, prompt: list[int], params: SamplingParams, request_id: str | None = None
) -> RequestOutput:
    """Submits before it first waits, so that an abort which comes later finds the request."""
    params = dataclasses.replace(params, output_kind=RequestOutputKind.FINAL_ONLY, detokenize=False)
    stream = engine.generate({"prompt_token_ids": prompt}, params, request_id)
    (output,) = [output async for output in stream]
    return output
