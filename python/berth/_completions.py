"""One request to a server's /v1/completions, and its reply as an embedded engine would give it."""

import base64
import dataclasses
import itertools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._http import Server
from ._prompts import RequestInputs
from ._sampling_fields import fields
from .outputs import CompletionOutput, Logprob, RequestOutput
from .sampling_params import SamplingParams


def _body(inputs: RequestInputs) -> dict[str, Any]:
    body = dataclasses.asdict(inputs.params)
    del body["output_kind"], body["truncate_prompt_tokens"]
    if body.pop("return_routed_experts"):
        body["routed_experts_format"] = "vllm"
    else:
        del body["routed_experts_prompt_start"]  # it would ask for them
    if inputs.uses_generation_config:
        body |= {field.name: None for field in fields() if field.is_suggested}
    # JSON has no infinity.
    biases = (inputs.params.logit_bias or {}).items()
    body["logit_bias"] = {token: max(bias, -1e30) for token, bias in biases}
    return body | {
        "prompt": inputs.tokens,
        "cache_salt": inputs.cache_salt,
        "return_token_ids": True,
        "return_token_ranks": True,
        "return_tokens_as_token_ids": True,
    }


def _as_float32(value: float) -> float:
    """The server prints nine digits, which identify a float32 but as a double differ from it."""
    return float(np.float32(value))


def _logprobs_at(entries: dict[str, float], own_rank: int, ranked: bool) -> dict[int, Logprob]:
    """The sampled token is first. If the rest are `ranked`, they are in that order."""
    others = (rank if ranked else None for rank in range(1, len(entries) + 1) if rank != own_rank)
    ranks = [own_rank, *others]
    return {
        int(key.removeprefix("token_id:")): Logprob(_as_float32(value), rank)
        for (key, value), rank in zip(entries.items(), ranks, strict=False)
    }


def _read_routes(npy: bytes) -> NDArray[np.int32]:
    """`np.load` reads the header with `ast`, which in some Pythons is not safe among threads."""
    start = 10 + int.from_bytes(npy[8:10], "little")
    dtype, *shape = re.findall(r"[|<]u\d|\d+", npy[10:start].decode())
    return np.frombuffer(npy[start:], dtype).reshape(list(map(int, shape))).astype(np.int32)


def _sample(choice: dict[str, Any], params: SamplingParams) -> CompletionOutput:
    scores, routes = choice["logprobs"], choice.get("routed_experts")
    values = np.array(scores["token_logprobs"], np.float32) if scores else None
    ranked = itertools.repeat(not params.logprob_token_ids)
    rows = scores and list(map(_logprobs_at, scores["top_logprobs"], scores["token_ranks"], ranked))
    if routes and params.return_routed_experts:
        routes = _read_routes(base64.b64decode(routes))
    else:
        routes = None
    return CompletionOutput(
        index=choice["index"],
        text=choice["text"] if params.detokenize else "",
        token_ids=choice["token_ids"],
        cumulative_logprob=None if values is None else float(values.sum(dtype=np.float64)),
        logprobs=rows,
        token_logprobs=values,
        routed_experts=routes,
        sampling_mask=choice.get("sampling_mask"),
        finish_reason=choice["finish_reason"],
        stop_reason=choice["stop_reason"],
        weight_version=choice["weight_version"],
        first_weight_version=choice.get("first_weight_version", choice["weight_version"]),
    )


def _prompt_logprobs_at(row: dict[str, Any]) -> dict[int, Logprob]:
    return {int(key): Logprob(_as_float32(at["logprob"]), at["rank"]) for key, at in row.items()}


class Completion:
    def __init__(self, server: Server, inputs: RequestInputs) -> None:
        self._inputs = inputs
        self._exchange = server.start("/v1/completions", _body(inputs))
        self.wait, self.close = self._exchange.wait, self._exchange.close

    def output(self) -> RequestOutput:
        reply, inputs = self._exchange.result(), self._inputs
        scores = reply["choices"][0].get("prompt_logprobs")
        return RequestOutput(
            request_id=inputs.request_id,
            prompt=inputs.text,
            prompt_token_ids=inputs.tokens,
            prompt_logprobs=scores and [row and _prompt_logprobs_at(row) for row in scores],
            outputs=[_sample(choice, inputs.params) for choice in reply["choices"]],
            finished=True,
            num_cached_tokens=reply["usage"]["prompt_tokens_details"]["cached_tokens"],
            weight_versions=reply.get("weight_versions", [reply["weight_version"]]),
        )
