"""What calls return. The outputs of generation have vLLM's names, and a few more."""

import dataclasses

import numpy as np
from numpy.typing import NDArray


@dataclasses.dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # from 1 for the likeliest
    decoded_token: str | None = None


@dataclasses.dataclass(eq=False)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    # These three are None unless `logprobs` was asked for. In each, the sampled token is first.
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    token_logprobs: NDArray[np.float32] | None
    # [prompt + output - 1, layers, experts per token], once the sample has ended
    routed_experts: NDArray[np.int32] | None
    sampling_mask: list[list[int]] | None  # for each token, those that it was sampled from
    finish_reason: str | None  # "stop", "length" or "abort"
    stop_reason: int | str | None  # the request's own stop token or string
    weight_version: str  # of the weights that gave its last token
    first_weight_version: str  # and of those that it began on

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclasses.dataclass(frozen=True)
class RequestMetrics:
    """Over all samples. A `_ts` is of `time.monotonic`, or 0 for what has not happened yet."""

    num_generation_tokens: int
    num_preemptions: int
    arrival_time: float  # of `time.time`
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float
    first_token_latency: float


@dataclasses.dataclass(eq=False)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    weight_versions: list[str]  # all that have run any of it, oldest first
    metrics: RequestMetrics | None = None  # None from a server

    @property
    def weight_version(self) -> str:
        """That of the longest sample, which ran last."""
        return max(self.outputs, key=lambda sample: len(sample.token_ids)).weight_version


@dataclasses.dataclass(frozen=True)
class EngineStatus:
    state: str  # "serving", "paused", "asleep", "updating", "incomplete" or "failed"
    paused: bool
    asleep: list[str]  # "weights", "kv_cache"
    weight_version: str
    missing_tensors: int
    plans_captured: int
    ranks: int
    running: int  # samples
    waiting: int
    kv_tokens_used: int
    weights_bytes: int  # held now
    kv_bytes: int
    scratch_bytes: int
    drafts: int  # of speculative decoding, since the start
    draft_tokens: int
    accepted_tokens: int


@dataclasses.dataclass(frozen=True)
class Rebalancing:
    balancedness_before: float
    balancedness_after: float
    slots_moved: int
