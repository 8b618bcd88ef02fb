"""An embedded engine for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import os
import threading
import time
import uuid
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from ._bell import Bell
from ._checks import refuse_if_asked
from ._prompts import Prompt
from ._request import Request
from ._tensors import Weights
from ._threads import in_background
from .errors import BerthError, invalid
from .llm import LLM
from .outputs import RequestOutput
from .sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from typing import Self

P = ParamSpec("P")
T = TypeVar("T")
_POLL_SHARE = 0.1  # at most this much of a loop's time goes on finding the streams with new output


def _awaitable(
    method: Callable[Concatenate[LLM, P], T],
) -> Callable[Concatenate[AsyncLLM, P], Coroutine[Any, Any, T]]:
    """Cancelling it ends the wait, but not the call."""

    @functools.wraps(method)
    async def run(self: AsyncLLM, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        work = functools.partial(method, self.llm, *arguments, **keywords)
        return await asyncio.wrap_future(in_background(work))

    return run


async def _stoppable(work: Callable[[], T], undo: Callable[[T], None] | None = None) -> T:
    """Cancelling it interrupts the work as Ctrl-C would, and waits for that. If the work succeeds
    all the same, `undo` follows it, and is given its result."""
    stop = threading.Event()
    future = in_background(work, stop)

    def clean_up(stopped: Future[T]) -> None:
        if not stopped.exception() and undo:
            undo(stopped.result())

    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        stop.set()
        await asyncio.wrap_future(in_background(functools.partial(clean_up, future)))
        raise
    finally:
        del future  # the traceback holds this frame, and a cycle would keep the caller's tensors


@dataclasses.dataclass
class _LoopPoller:
    """The tasks of one event loop that wait for output. Every step rings the bell, and a poll
    checks every task. So rings are coalesced and polls rate-limited, or the loop would starve."""

    loop: asyncio.AbstractEventLoop
    checks: dict[asyncio.Future[None], Callable[[], bool]] = dataclasses.field(default_factory=dict)
    is_due: bool = False
    not_before: float = 0.0

    def ring(self) -> None:
        if not self.is_due:
            self.is_due = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._schedule_poll)

    def _schedule_poll(self) -> None:
        self.loop.call_at(self.not_before, self._poll)

    def _poll(self) -> None:
        self.is_due, began = False, time.thread_time()
        for waiter, is_ready in list(self.checks.items()):
            if not waiter.done() and is_ready():
                waiter.set_result(None)
        self.not_before = self.loop.time() + (time.thread_time() - began) / _POLL_SHARE


class _Waiters:
    def __init__(self) -> None:
        self._pollers: dict[asyncio.AbstractEventLoop, _LoopPoller] = {}

    async def until(self, is_ready: Callable[[], bool]) -> None:
        loop = asyncio.get_running_loop()
        waiter, checks = (
            loop.create_future(),
            self._pollers.setdefault(loop, _LoopPoller(loop)).checks,
        )
        checks[waiter] = is_ready
        try:
            if is_ready():  # only now, so that no ring falls between the check and the wait
                await asyncio.sleep(0)
            else:
                await waiter
        finally:
            del checks[waiter]
            if not checks:
                del self._pollers[loop]

    def ring(self) -> None:
        for poller in self._pollers.copy().values():
            poller.ring()


class AsyncLLM:
    """Takes an `LLM`, or the arguments for one. `llm` is that engine, for blocking calls."""

    def __init__(self, model: LLM | str | os.PathLike[str], **engine_flags: Any) -> None:
        if isinstance(model, LLM) and engine_flags:
            raise TypeError(f"the LLM has started, so it can't take {', '.join(engine_flags)}")
        self.llm = model if isinstance(model, LLM) else LLM(model, **engine_flags)
        self.model_config = self.llm.model_config
        self._requests: weakref.WeakValueDictionary[str, Request] = weakref.WeakValueDictionary()
        self._waiters = _Waiters()
        self._bell = Bell(self._waiters.ring)
        weakref.finalize(self, self._bell.close).atexit = False

    @classmethod
    def from_engine_args(cls, engine_args: Any) -> Self:
        """Takes an `AsyncEngineArgs`."""
        return cls(LLM.from_engine_args(engine_args))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Submits the prompt at once, and yields its output as it grows.
        Closing or dropping the stream, or cancelling its reader, cancels the request."""
        refuse_if_asked("lora_request", lora_request)
        inputs = self.llm._prepare(prompt, sampling_params, request_id or uuid.uuid4().hex)
        earlier = self._requests.get(inputs.request_id)
        if earlier and not earlier.wait(0):
            raise invalid(f"the request_id {request_id!r} is that of a request in flight")
        request = Request(self.llm._context, inputs, **self._bell.fields())
        self._requests[inputs.request_id] = request
        return self._stream(request, inputs.params.output_kind)

    async def _stream(
        self, request: Request, kind: RequestOutputKind
    ) -> AsyncGenerator[RequestOutput, None]:
        seen = 0

        def has_news() -> bool:
            streams = kind != RequestOutputKind.FINAL_ONLY
            return request.wait(0) or (streams and request.reply().news > seen)

        try:
            while True:
                await self._waiters.until(has_news)
                seen = request.reply().news
                output = request.output(delta=kind == RequestOutputKind.DELTA)
                if output.outputs:
                    yield output
                if output.finished:
                    return
        finally:
            request.cancel()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Returns once they have ended. Their streams end with what they have, and the
        `finish_reason` "abort". An id that is not in flight is ignored."""
        names = [request_id] if isinstance(request_id, str) else request_id
        requests = [request for name in names if (request := self._requests.get(name))]
        for request in requests:
            request.cancel()
        for request in requests:
            await self._waiters.until(functools.partial(request.wait, 0))

    async def start_weight_update(
        self, version: str | None = None, *, partial: bool = False
    ) -> int:
        """Returns once the requests that can run have finished. Cancelling it calls it off."""
        start = functools.partial(self.llm.start_weight_update, version, partial=partial)
        return await _stoppable(start, lambda id: self.llm.abandon_weight_update(update=id))

    def load_weights(
        self,
        weights: Weights,
        version: str | None = None,
        *,
        partial: bool = False,
        update: int | None = None,
    ) -> Coroutine[Any, Any, int]:
        """It belongs to the update that is open when it is called, not when it is awaited.
        Cancelling it fails the update, and returns only once the tensors are no longer read."""
        call = self.llm._register_bucket(version, partial, update)
        return _stoppable(functools.partial(self.llm._load, call, weights))

    @contextlib.asynccontextmanager
    async def update(
        self, version: str | None = None, *, partial: bool = False
    ) -> AsyncIterator[Self]:
        """Makes the `load_weights` calls inside it one update. An exception abandons it."""
        update = await self.start_weight_update(version, partial=partial)
        try:
            yield self
        except BaseException:
            with contextlib.suppress(BerthError):  # as in Engine.update
                await self.abandon_weight_update(update=update)
            raise
        await self.finish_weight_update(update=update)

    close = _awaitable(LLM.close)
    status = _awaitable(LLM.status)
    is_sleeping = _awaitable(LLM.is_sleeping)
    sleep = _awaitable(LLM.sleep)
    wake_up = _awaitable(LLM.wake_up)
    release = _awaitable(LLM.release)
    pause_generation = _awaitable(LLM.pause_generation)
    resume_generation = _awaitable(LLM.resume_generation)
    abort_all = _awaitable(LLM.abort_all)
    reset_prefix_cache = _awaitable(LLM.reset_prefix_cache)
    finish_weight_update = _awaitable(LLM.finish_weight_update)
    abandon_weight_update = _awaitable(LLM.abandon_weight_update)
    reload_weights = _awaitable(LLM.reload_weights)
    collective_rpc = _awaitable(LLM.collective_rpc)
    set_weight_version = _awaitable(LLM.set_weight_version)
    digest = _awaitable(LLM.digest)
    placement = _awaitable(LLM.placement)
    set_placement = _awaitable(LLM.set_placement)
    expert_load = _awaitable(LLM.expert_load)
    total_expert_load = _awaitable(LLM.total_expert_load)
    rebalance = _awaitable(LLM.rebalance)
