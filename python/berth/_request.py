"""One request in an embedded engine."""

import contextlib
import ctypes
import dataclasses
import itertools
import sys
import time
from ctypes import byref, c_void_p, create_string_buffer
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _abi
from ._abi import Finish
from ._checks import c_text
from ._handle import Handle
from ._library import call_raw
from ._prompts import RequestInputs
from ._sampling_fields import fill_sampling, suggestions
from ._text import TextCodec
from .errors import ConflictError, failure
from .outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from .sampling_params import LOGPROBS_MODES

_TOKEN_VALUE = np.dtype(_abi.TokenValue)
_REASONS = {Finish.STOPPED: "stop", Finish.LENGTH: "length", Finish.ABORTED: "abort"}


@dataclasses.dataclass(frozen=True)
class Context:
    """What all of an engine's requests share."""

    handle: Handle
    info: _abi.Info
    text: TextCodec


def _copy_rows(pointer: Any, kind: Any, *shape: int, start: int = 0) -> NDArray[Any]:
    """The rows of a C array, from `start` on."""
    array = np.empty((max(shape[0] - start, 0), *shape[1:]), kind)
    if array.size:
        address = pointer if isinstance(pointer, int) else ctypes.addressof(pointer.contents)
        ctypes.memmove(array.ctypes.data, address + start * array[:1].nbytes, array.nbytes)
    return array


def _sampling(context: Context, inputs: RequestInputs, **notification: Any) -> _abi.Sampling:
    params, info = inputs.params, context.info
    if inputs.uses_generation_config:
        params = dataclasses.replace(params, **suggestions(info))
        room = max(info.max_model_len - len(inputs.tokens), 1)
        params.max_tokens = min(params.max_tokens or room, room)
    sampling = _abi.Sampling(
        logprobs_mode=LOGPROBS_MODES.get(params.logprobs_mode or "", _abi.LogprobsMode.RAW),
        top_logprobs=max(params.logprobs or 0, params.prompt_logprobs or 0),
        prompt_logprobs=params.prompt_logprobs is not None,
        routed_experts=params.return_routed_experts and info.experts > 0,
        sampling_mask=params.return_sampling_mask,
        cache_salt=c_text("cache_salt", inputs.cache_salt or ""),
        **notification,
    )
    fill_sampling(sampling, params)
    return sampling


def _masks(view: _abi.Sample, start: int) -> list[list[int]]:
    starts = _copy_rows(view.mask_starts, np.uintp, view.token_count + 1, start=start).tolist()
    return [
        _copy_rows(view.mask_tokens, np.int32, end, start=begin).tolist()
        for begin, end in itertools.pairwise(starts)
    ]


@dataclasses.dataclass
class _Progress:
    """How much of a sample has been read."""

    tokens: int = 0
    text_bytes: int = 0
    ended: bool = False
    logprobs: list[dict[int, Logprob]] = dataclasses.field(default_factory=list)


class Request:
    """One thread reads it at a time. It is closed when it is dropped, if not before."""

    def __init__(self, context: Context, inputs: RequestInputs, **notification: Any) -> None:
        self._request, self._arrival_time = c_void_p(), time.time()
        self._context, self._inputs = context, inputs
        self._notification = notification  # the engine may call it until the close
        self._progress = [_Progress() for _ in range(inputs.params.n)]
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        sampling = _sampling(context, inputs, **notification)
        self._top_count: int = sampling.top_logprobs
        tokens = np.array(inputs.tokens, np.int32)
        arguments = tokens.ctypes.data, len(tokens), byref(sampling), byref(self._request)
        context.handle.call("submit", *arguments)

    def wait(self, seconds: float) -> bool:
        return bool(call_raw("request_wait", self._request, seconds))

    def cancel(self) -> None:
        if not self._context.handle.is_inherited:
            call_raw("request_cancel", self._request)

    def close(self) -> None:
        request, self._request = self._request, c_void_p()
        if request and not self._context.handle.is_inherited:
            call_raw("request_close", request)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()

    def reply(self) -> _abi.Reply:
        reply = _abi.Reply()
        call_raw("request_reply", self._request, byref(reply))
        return reply

    def output(self, delta: bool = False) -> RequestOutput:
        """All that there is so far; with `delta`, what is new in the samples that have news."""
        inputs = self._inputs
        read = [self._sample(index, delta) for index in range(inputs.params.n)]
        samples = [sample for sample in read if sample]
        reply = self.reply()  # last, so that it has all that came with those tokens
        if reply.status:
            raise failure(reply.status, reply.message.decode())
        had_prompt_logprobs = self._prompt_logprobs is not None
        if samples and reply.scored_tokens and not had_prompt_logprobs:
            self._prompt_logprobs = self._read_prompt_logprobs(reply)
        return RequestOutput(
            request_id=inputs.request_id,
            prompt=inputs.text,
            prompt_token_ids=inputs.tokens,
            prompt_logprobs=None if delta and had_prompt_logprobs else self._prompt_logprobs,
            outputs=samples,
            finished=all(progress.ended for progress in self._progress),
            num_cached_tokens=reply.cached_tokens,
            weight_versions=self._versions() or [self._current_version()],
            metrics=RequestMetrics(
                num_generation_tokens=sum(progress.tokens for progress in self._progress),
                num_preemptions=reply.preemptions,
                arrival_time=self._arrival_time,
                queued_ts=reply.queued_at,
                scheduled_ts=reply.scheduled_at,
                first_token_ts=reply.first_token_at,
                last_token_ts=reply.last_token_at,
                first_token_latency=max(reply.first_token_at - reply.queued_at, 0.0),
            ),
        )

    def _versions(self) -> list[str]:
        names: list[str] = []
        name = create_string_buffer(_abi.VERSION_BYTES)
        while call_raw("request_version", self._request, len(names), name):
            names.append(name.value.decode())
        return names

    def _sample(self, index: int, delta: bool) -> CompletionOutput | None:
        params, read, view = self._inputs.params, self._progress[index], _abi.Sample()
        call_raw("request_sample", self._request, index, byref(view))
        count, ended = view.token_count, view.finish != Finish.UNFINISHED
        if delta and (count, ended) == (read.tokens, read.ended):
            return None
        start, text_start = (read.tokens, read.text_bytes) if delta else (0, 0)
        tokens = _copy_rows(view.tokens, np.int32, count, start=start).tolist()
        text = _copy_rows(view.text, np.uint8, view.text_length, start=text_start).tobytes()
        values = None
        if params.logprobs is not None:
            values, known = _copy_rows(view.logprobs, np.float32, count), read.tokens
            top = _copy_rows(view.top, _TOKEN_VALUE, count, self._top_count, start=known)
            own = zip(tokens[known - start :], values[known:].tolist(), strict=True)
            ranks = _copy_rows(view.ranks, np.uint32, count, start=known).tolist()
            wanted, ranked = top[:, : params.logprobs].tolist(), not params.logprob_token_ids
            read.logprobs += map(self._logprobs_at, own, wanted, ranks, itertools.repeat(ranked))
        read.tokens, read.text_bytes, read.ended = count, view.text_length, ended
        version = view.last_version.decode() or self._current_version()
        return CompletionOutput(
            index=index,
            text=text.decode() if params.detokenize else "",
            token_ids=tokens,
            cumulative_logprob=None if values is None else float(values.sum(dtype=np.float64)),
            logprobs=None if values is None else read.logprobs[start:],
            token_logprobs=None if values is None else values[start:],
            routed_experts=self._routed_experts(view) if ended else None,
            sampling_mask=_masks(view, start) if params.return_sampling_mask else None,
            finish_reason=_REASONS.get(view.finish),
            stop_reason=self._stop_reason(view),
            weight_version=version,
            first_weight_version=view.first_version.decode() or version,
        )

    def _current_version(self) -> str:
        """Stands in for the version of a sample that never ran, as on the server."""
        report = _abi.Report()
        with contextlib.suppress(ConflictError):
            self._context.handle.call_raw("get_report", byref(report))
        return str(report.weight_version.decode())

    def _logprobs_at(
        self,
        own: tuple[int, float],
        top: list[tuple[int, float]],
        own_rank: int,
        ranked: bool = True,
    ) -> dict[int, Logprob]:
        decode = (
            self._context.text.decode_token if self._inputs.params.detokenize else lambda _: None
        )
        entries = {own[0]: Logprob(own[1], own_rank, decode(own[0]))}
        for rank, (token, value) in enumerate(top, 1):
            if token >= 0 and token != own[0]:
                entries[token] = Logprob(value, rank if ranked else None, decode(token))
        return entries

    def _read_prompt_logprobs(self, reply: _abi.Reply) -> list[dict[int, Logprob] | None]:
        count, inputs = reply.scored_tokens, self._inputs
        values = _copy_rows(reply.prompt_logprobs, np.float32, count, start=1).tolist()
        ranks = _copy_rows(reply.prompt_ranks, np.uint32, count, start=1).tolist()
        top = _copy_rows(reply.prompt_top, _TOKEN_VALUE, count, self._top_count, start=1)
        own = zip(inputs.tokens[1:count], values, strict=True)
        wanted = top[:, : inputs.params.prompt_logprobs].tolist()
        return [None, *map(self._logprobs_at, own, wanted, ranks)]

    def _routed_experts(self, view: _abi.Sample) -> NDArray[np.int32] | None:
        if not view.routed_rows:
            return None
        info, inputs = self._context.info, self._inputs
        rows = min(view.routed_rows, len(inputs.tokens) + view.token_count - 1)
        shape = rows, info.layers, info.experts_per_token
        start = inputs.params.routed_experts_prompt_start
        return _copy_rows(view.routed, np.uint16, *shape, start=start).astype(np.int32)

    def _stop_reason(self, view: _abi.Sample) -> int | str | None:
        params = self._inputs.params
        if view.stop_string >= 0:
            return str((params.stop or ())[view.stop_string])
        return view.stop_token if view.stop_token in (params.stop_token_ids or ()) else None
