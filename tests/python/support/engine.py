"""The engine half of berth.h through ctypes. Tensors are numpy arrays; uint16 holds bfloat16."""

import contextlib
import ctypes
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from ctypes import (
    byref,
    c_char_p,
    c_int32,
    c_size_t,
    c_uint64,
    c_void_p,
)
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from support.checkpoints import BYTES, E8M0
from support.native import abi, call, library
from support.watched_ranks import WatchedRanks

Array = NDArray[Any]
Dtype: TypeAlias = abi.Dtype
Finish: TypeAlias = abi.Finish
Logprobs, Mode, Quantization, State = abi.LogprobsMode, abi.PauseMode, abi.Quantization, abi.State

WEIGHTS, KV_CACHE, MAX_SAMPLES = abi.WEIGHTS, abi.KV_CACHE, abi.MAX_SAMPLES
REST_OF_CONTEXT, MAX_TOP_LOGPROBS = abi.REST_OF_CONTEXT, abi.MAX_TOP_LOGPROBS
MAX_STOP_STRINGS, MAX_STOP_BYTES = abi.MAX_STOP_STRINGS, abi.MAX_STOP_BYTES
Notify = abi.field_type(abi.Sampling, "notify")

STORAGE = {Dtype.BFLOAT16: np.uint16, Dtype.FLOAT16: np.float16, Dtype.FLOAT32: np.float32}
STORAGE |= {Dtype.FLOAT8_E4M3: np.uint8, Dtype.INT8: np.int8}
STORAGE |= {Dtype.INT32: np.int32, Dtype.INT64: np.int64}
STORAGE |= {Dtype.UINT8: BYTES, Dtype.FLOAT8_E8M0: E8M0}
DTYPES = {np.dtype(storage): dtype for dtype, storage in STORAGE.items()}
TOP_ENTRY = np.dtype(abi.TokenValue)

# Only a hung engine reaches this limit.
PATIENCE = 120.0
DEFAULT_RANKS = int(os.environ.get("BERTH_RANKS", 1))


def encoded(value: Any) -> Any:
    return os.fsencode(value) if isinstance(value, str | os.PathLike) else value


def array_of(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def span(array: Array) -> tuple[int, int]:
    return array.ctypes.data, array.size


def copied(pointer: Any, kind: Any, *shape: int) -> Array:
    size = np.dtype(kind).itemsize * math.prod(shape)
    return np.frombuffer(ctypes.string_at(pointer, size), kind).reshape(shape)


def options_for(model: Any, options: Mapping[str, Any]) -> abi.Options:
    return abi.Options(
        model=encoded(model), **{key: encoded(value) for key, value in options.items()}
    )


def inspect(model: Any, **options: Any) -> abi.Info:
    info = abi.Info()
    call("berth_inspect", byref(options_for(model, options)), byref(info))
    return info


def tensor_for(name: str, array: Array, **overrides: Any) -> abi.Tensor:
    assert array.flags.c_contiguous
    values = {"dtype": DTYPES[array.dtype], "rank": array.ndim, "shape": array.shape[:4]}
    values |= {"data": array.ctypes.data, "bytes": array.nbytes}
    return abi.Tensor(name=encoded(name), **values | overrides)


def about(version: str | None = None, **fields: Any) -> Any:
    """What a call says about its update: `id`, `partial`, `lone` and `sender`."""
    return byref(abi.Update(version=encoded(version), **fields))


@dataclasses.dataclass(eq=False)
class Output:
    """A copy of one sample. Two are equal if they have the same bits, whatever their versions."""

    finish: Finish
    tokens: list[int]
    text: str
    logprobs: Array
    top: Array
    routed: Array
    stop_token: int
    stop_string: int
    versions: tuple[str, str]

    def bits(self) -> list[Any]:
        arrays = self.logprobs, self.top, self.routed
        return [self.finish, self.tokens, self.text, *(array.tobytes() for array in arrays)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Output) and self.bits() == other.bits()

    def __repr__(self) -> str:
        return f"<{self.finish.name} {self.tokens} logprob {self.logprobs.sum()!r}>"


class Request:
    def __init__(self, engine: "Engine", prompt: Sequence[int], **values: Any) -> None:
        bias = list(values.pop("logit_bias", {}).items())
        strings = [encoded(string) for string in values.pop("stop_strings", ())]
        tokens = values.pop("stop_tokens", ())
        notify = values.pop("notify", None)
        self.sampling = abi.Sampling(
            **{
                "logit_bias": array_of(abi.TokenValue, bias),
                "logit_bias_count": len(bias),
                "stop_strings": array_of(c_char_p, strings),
                "stop_string_count": len(strings),
                "stop_tokens": ctypes.cast(array_of(c_int32, tokens), c_void_p),
                "stop_token_count": len(tokens),
                "has_seed": "seed" in values,
                "notify": Notify(lambda _: notify()) if notify else Notify(),
                **{key: encoded(value) for key, value in values.items()},
            }
        )
        self.prompt = list(prompt)
        self.routes = engine.info.layers, engine.info.experts_per_token
        self.handle = c_void_p()
        ids = np.array(prompt, np.int32)
        call("berth_submit", engine.handle, *span(ids), byref(self.sampling), byref(self.handle))

    def wait(self, seconds: float) -> bool:
        return bool(library.berth_request_wait(self.handle, seconds))

    def wait_for_news(self, seen: int, seconds: float = PATIENCE) -> bool:
        arguments = self.handle, seen, seconds
        return bool(library.berth_request_wait_for_news(*arguments))

    def cancel(self) -> None:
        library.berth_request_cancel(self.handle)

    def close(self) -> None:
        if self.handle:
            library.berth_request_close(self.handle)
            self.handle = c_void_p()

    def reply(self) -> abi.Reply:
        reply = abi.Reply()
        library.berth_request_reply(self.handle, byref(reply))
        return reply

    def view(self, index: int = 0) -> abi.Sample:
        sample = abi.Sample()
        if not library.berth_request_sample(self.handle, index, byref(sample)):
            raise IndexError(index)
        return sample

    def versions(self) -> list[str]:
        names: list[str] = []
        name = ctypes.create_string_buffer(abi.VERSION_BYTES)
        while library.berth_request_version(self.handle, len(names), name):
            names.append(name.value.decode())
        return names

    def so_far(self, index: int = 0) -> Output:
        view = self.view(index)
        return Output(
            finish=Finish(view.finish),
            tokens=copied(view.tokens, np.int32, view.token_count).tolist(),
            text=ctypes.string_at(view.text or 0, view.text_length).decode(),
            logprobs=copied(view.logprobs, np.float32, view.token_count),
            top=copied(view.top, TOP_ENTRY, view.token_count, self.sampling.top_logprobs),
            routed=copied(view.routed, np.uint16, view.routed_rows, *self.routes),
            stop_token=view.stop_token,
            stop_string=view.stop_string,
            versions=(view.first_version.decode(), view.last_version.decode()),
        )

    def result(self, index: int = 0) -> Output:
        assert self.wait(PATIENCE), "the request never ended"
        return self.so_far(index)

    def results(self) -> list[Output]:
        return [self.result(index) for index in range(self.sampling.n or 1)]

    def masks(self, index: int = 0) -> list[list[int]]:
        """For each output token, the tokens that it was drawn from."""
        view = self.view(index)
        starts = copied(view.mask_starts, np.uintp, view.token_count + 1).tolist()
        tokens = copied(view.mask_tokens, np.int32, starts[-1]).tolist()
        return [tokens[begin:end] for begin, end in zip(starts, starts[1:], strict=False)]

    def ranks(self) -> Array:
        reply = self.reply()
        return copied(reply.prompt_ranks, np.uint32, reply.scored_tokens)

    def output_ranks(self, index: int = 0) -> list[int]:
        view = self.view(index)
        return list(copied(view.ranks, np.uint32, view.token_count).tolist())

    def scores(self) -> tuple[Array, Array]:
        """The prompt's logprobs, and the likeliest tokens at each of its positions."""
        assert self.wait(PATIENCE), "the request never ended"
        reply = self.reply()
        return (
            copied(reply.prompt_logprobs, np.float32, reply.scored_tokens),
            copied(reply.prompt_top, TOP_ENTRY, reply.scored_tokens, self.sampling.top_logprobs),
        )


class Upload:
    def __init__(self, engine: "Engine", size: int | None, version: str | None, **fields: Any):
        self.handle = c_void_p()
        length, result = -1 if size is None else size, byref(self.handle)
        if fields:
            call("berth_update_upload", engine.handle, about(version, **fields), length, result)
        else:
            call("berth_upload_open", engine.handle, length, encoded(version), result)

    def write(self, data: bytes) -> None:
        call("berth_upload_write", self.handle, data, len(data))

    def finish(self) -> int:
        tensors = c_size_t()
        call("berth_upload_finish", self.handle, byref(tensors))
        return tensors.value

    def close(self) -> None:
        library.berth_upload_close(self.handle)


class Engine:
    """As a context manager it closes its requests too; close() alone leaves them readable."""

    def __init__(self, model: Any, **options: Any) -> None:
        self.handle = c_void_p()
        self.requests: list[Request] = []
        if (placement := options.get("placement")) is not None:
            placement = np.ascontiguousarray(placement, np.int32)
            options |= {"placement": placement.ctypes.data, "placement_count": placement.size}
        if frozen := [encoded(pattern) for pattern in options.get("frozen_tensors", ())]:
            options |= {"frozen_tensors": array_of(c_char_p, frozen)}
            options |= {"frozen_tensor_count": len(frozen)}
        with contextlib.ExitStack() as stack:
            count, callback = (
                options.pop("ranks", DEFAULT_RANKS),
                options.pop("before_exchange", None),
            )
            hosts = options.pop("hosts", 1)
            if options.pop("watched", False) or callback or hosts > 1:
                watched = WatchedRanks(count, callback, hosts)
                self.ranks = stack.enter_context(contextlib.closing(watched))
                options["ranks"] = self.ranks.leader
            else:
                options["tensor_parallel_size"] = count
            call("berth_open", byref(options_for(model, options)), byref(self.handle))
            self.held = stack.pop_all()
        self.info = abi.Info()
        library.berth_get_info(self.handle, byref(self.info))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close_requests()
        self.close()

    def close(self) -> None:
        if self.handle:
            library.berth_close(self.handle)
            self.handle = c_void_p()
            self.held.close()

    def close_requests(self) -> None:
        while self.requests:
            self.requests.pop().close()

    def has_tokenizer(self) -> bool:
        return library.berth_get_tokenizer(self.handle) is not None

    def submit(self, prompt: Sequence[int], **sampling: Any) -> Request:
        request = Request(self, prompt, **sampling)
        self.requests.append(request)
        return request

    def generate(self, prompt: Sequence[int], **sampling: Any) -> Output:
        return self.submit(prompt, **sampling).result()

    def report(self) -> abi.Report:
        report = abi.Report()
        library.berth_get_report(self.handle, byref(report))
        return report

    def pause(self, mode: int = Mode.KEEP) -> None:
        call("berth_pause", self.handle, mode)

    def resume(self) -> None:
        call("berth_resume", self.handle)

    def sleep(self, level: int, mode: int = Mode.RETRACT) -> None:
        call("berth_sleep", self.handle, level, mode)

    def release(self, tags: int, mode: int = Mode.RETRACT) -> None:
        call("berth_release", self.handle, tags, mode)

    def wake(self, tags: int = 0) -> None:
        call("berth_wake", self.handle, tags)

    def abort_all(self) -> int:
        count = c_size_t()
        call("berth_abort_all", self.handle, byref(count))
        return count.value

    def flush_cache(self) -> None:
        call("berth_flush_cache", self.handle)

    # With `fields` of a berth_update, these make the full call; otherwise, its short form.

    def update_folder(self, folder: Any = None, version: str | None = None, **fields: Any) -> None:
        if fields:
            call("berth_update_load", self.handle, about(version, **fields), encoded(folder))
        else:
            call("berth_update_folder", self.handle, encoded(folder), encoded(version))

    def update(
        self, tensors: Mapping[str, Array], version: str | None = None, **fields: Any
    ) -> None:
        structs = [tensor_for(name, array) for name, array in tensors.items()]
        self.update_structs(structs, version, **fields)

    def patch(self, tensors: Mapping[str, Array], version: str | None = None) -> None:
        self.update(tensors, version, partial=True)

    def update_structs(
        self, tensors: Sequence[abi.Tensor], version: str | None = None, **fields: Any
    ) -> None:
        arguments = array_of(abi.Tensor, tensors), len(tensors)
        if fields:
            call("berth_update_write", self.handle, about(version, **fields), *arguments)
        else:
            call("berth_update_tensors", self.handle, *arguments, encoded(version))

    def begin(self) -> None:
        call("berth_update_begin", self.handle)

    def start(self, version: str | None = None, **fields: Any) -> int:
        update = abi.Update(version=encoded(version), **fields)
        call("berth_update_start", self.handle, byref(update))
        return int(update.id)

    def finish(self, version: str | None = None, **fields: Any) -> None:
        if fields:
            call("berth_update_publish", self.handle, about(version, **fields))
        else:
            call("berth_update_finish", self.handle, encoded(version))

    def abandon(self, **fields: Any) -> None:
        if fields:
            call("berth_update_cancel", self.handle, about(**fields), None)
        else:
            call("berth_update_abandon", self.handle)

    def fail(self, reason: str, **fields: Any) -> None:
        library.berth_update_fail(self.handle, about(**fields), encoded(reason))

    def upload(
        self, size: int | None = None, version: str | None = None, **fields: Any
    ) -> contextlib.closing[Upload]:
        return contextlib.closing(Upload(self, size, version, **fields))

    def set_version(self, version: str, **fields: Any) -> None:
        if fields:
            call("berth_update_name", self.handle, about(version, **fields))
        else:
            call("berth_set_version", self.handle, encoded(version))

    def forget_weights(self) -> None:
        call("berth_forget_weights", self.handle)

    def names(self) -> Iterator[str]:
        name, index = ctypes.create_string_buffer(abi.NAME_BYTES), 0
        while library.berth_tensor_name(self.handle, index, name):
            yield name.value.decode()
            index += 1

    def describe(self, name: str) -> abi.Tensor:
        tensor = abi.Tensor()
        call("berth_tensor_describe", self.handle, encoded(name), byref(tensor))
        return tensor

    def read(self, name: str, dtype: Dtype = Dtype.AUTO) -> Array:
        tensor = self.describe(name)
        array = np.empty(tensor.shape[: tensor.rank], STORAGE[dtype or tensor.dtype])
        self.read_into(array, name, dtype)
        return array

    def read_into(self, array: Array, name: str, dtype: int = Dtype.AUTO) -> None:
        target = array.ctypes.data, array.nbytes
        call("berth_tensor_read", self.handle, encoded(name), dtype, *target)

    def digest(self, name: str | None = None) -> int:
        digest = c_uint64()
        call("berth_digest", self.handle, encoded(name), byref(digest))
        return digest.value

    def placement(self) -> Array:
        placement = np.empty((self.info.layers, self.info.expert_slots), np.int32)
        call("berth_get_placement", self.handle, *span(placement))
        return placement

    def place(self, placement: Array) -> int:
        placement, moved = np.ascontiguousarray(placement, np.int32), c_size_t()
        call("berth_set_placement", self.handle, *span(placement), byref(moved))
        return moved.value

    def expert_load(self, reset: bool = False) -> Array:
        load = np.empty((self.info.layers, self.info.experts), np.uint64)
        call("berth_get_expert_load", self.handle, *span(load), reset)
        return load

    def recent_load(self) -> Array:
        load = np.empty((self.info.layers, self.info.experts), np.uint64)
        call("berth_get_recent_load", self.handle, *span(load))
        return load

    def rebalance(self) -> abi.Rebalancing:
        outcome = abi.Rebalancing()
        call("berth_rebalance", self.handle, byref(outcome))
        return outcome

    def rank_reports(self) -> list[abi.RankReport]:
        count = self.info.ranks
        reports = (abi.RankReport * count)(abi.RankReport())
        call("berth_get_rank_reports", self.handle, 0, count, reports)
        return list(reports)
