"""The methods that an embedded engine and a remote one share."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import itertools
import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tqdm.auto import tqdm

from . import _abi
from ._checks import c_text, int32_array, one_of, refuse_if_asked, whole
from ._prompts import Conversation, Order, Prompt, listed
from ._tensors import Source, Weights, buckets
from ._threads import POLL_SECONDS, check_stop, interruptibly
from .errors import BerthError, BusyError, ConflictError, Status, failure, invalid
from .outputs import EngineStatus, Rebalancing, RequestOutput
from .sampling_params import LOGPROBS_MODES, SamplingParams

if TYPE_CHECKING:
    from typing import Self

MODES = {"abort": _abi.Mode.ABORT, "wait": _abi.Mode.DRAIN, "keep": _abi.Mode.KEEP}
TAGS = {"weights": _abi.WEIGHTS, "kv_cache": _abi.KV_CACHE}
SCHEDULING = "scheduling"  # the tag of a level-0 sleep
_QUIET_SECONDS = 5.0  # that generate waits for an engine that is not serving, before it says so

logger = logging.getLogger("berth")


def _tags(given: Sequence[str] | None, *more: str) -> list[str]:
    tags = [given] if isinstance(given, str) else list(TAGS if given is None else given)
    for tag in tags:
        one_of("a tag", tag, dict.fromkeys([*TAGS, *more]))
    return tags


@dataclasses.dataclass
class Update:
    """One that is open."""

    of_one_call: bool
    ticket: int | None  # a server's name for it
    failure: str | None = None
    waiting: list[None] = dataclasses.field(default_factory=list)  # buckets; a list needs no lock

    def check(self) -> None:
        if self.failure is not None:
            message = f"the update has failed, and must be begun again: {self.failure}"
            raise failure(Status.CONFLICT, message)


class Pending(Protocol):
    """A request that has been submitted."""

    def wait(self, seconds: float) -> bool: ...
    def output(self) -> RequestOutput: ...
    def close(self) -> None: ...


class Engine(abc.ABC):
    """`LLM` or `RemoteLLM`. Any method may be called from any thread."""

    max_model_len: int
    _most_pending: int

    def __init__(self, seed: int | None, logprobs_mode: str | None, routed_experts: bool) -> None:
        if logprobs_mode is not None:
            one_of("logprobs_mode", logprobs_mode, LOGPROBS_MODES)
        self._logprobs_mode, self._routed_experts = logprobs_mode, routed_experts
        self._seeds = None if seed is None else random.Random(whole("seed", seed, 0, 2**64 - 1))
        self._update_lock = threading.RLock()
        self._update: Update | None = None
        self._request_numbers = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abc.abstractmethod
    def close(self) -> None: ...

    # ---- Generating

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Answers each prompt, in order. Any exception, Ctrl-C too, cancels them all."""
        refuse_if_asked("lora_request", lora_request)
        prompts = listed(prompts)
        each: Sequence[SamplingParams | None] = (
            sampling_params
            if isinstance(sampling_params, Sequence)
            else [sampling_params] * len(prompts)
        )
        if len(each) != len(prompts):
            raise invalid(f"there are {len(prompts)} prompts, but {len(each)} sampling_params")
        names = map(str, self._request_numbers)
        orders = list(map(self._order, prompts, each, names))
        if not use_tqdm:
            return self._run(orders, lambda: None)
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        with make_bar(total=len(orders), desc="Processed prompts") as bar:
            return self._run(orders, lambda: bar.update(1))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        lora_request: None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Renders one conversation or several with the chat template, and answers them."""
        settings = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        chats = [messages] if messages and isinstance(messages[0], Mapping) else messages
        prompts = [self._render({"messages": chat} | settings) for chat in chats]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request)

    def _order(self, prompt: Prompt, given: SamplingParams | None, request_id: str) -> Order:
        if not isinstance(given, SamplingParams | None):
            kind = f"{type(given).__module__}.{type(given).__name__}"
            raise invalid(f"sampling_params is a {kind}, but must be a berth.SamplingParams")
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        for key in prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
            if prompt[key] is not None:
                raise invalid(f"a prompt has {key}, but Berth takes only text and token ids")
        text, ids, salt = map(prompt.get, ("prompt", "prompt_token_ids", "cache_salt"))
        if ids is not None:
            tokens = int32_array("prompt_token_ids", ids, 1).tolist()
        elif isinstance(text, str):
            tokens = self._encode(text)
        else:
            raise invalid("a prompt needs prompt_token_ids, or a string as its prompt")
        if salt is not None:
            c_text("cache_salt", salt)

        params = dataclasses.replace(given or SamplingParams())  # checks what was set since
        room = max(self.max_model_len - len(tokens), 1)
        params.max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        params.min_tokens = min(params.min_tokens, room)
        params.logprobs_mode = params.logprobs_mode or self._logprobs_mode
        params.return_routed_experts = bool(params.return_routed_experts or self._routed_experts)
        if params.seed is None and self._seeds:
            params.seed = self._seeds.getrandbits(63)
        return Order(request_id, text, tokens, salt, params, given is None)

    def _run(self, orders: list[Order], advance: Callable[[], object]) -> list[RequestOutput]:
        pending: dict[int, Pending] = {}
        outputs: dict[int, RequestOutput] = {}
        warn_at = time.monotonic() + _QUIET_SECONDS
        try:
            while len(outputs) < len(orders):
                self._fill(pending, orders, len(outputs))
                if (oldest := next(iter(pending), None)) is None:
                    time.sleep(POLL_SECONDS)  # other callers have filled the queue
                    ended = []
                elif pending[oldest].wait(POLL_SECONDS):
                    ended = [oldest]
                else:
                    ended = [index for index, request in pending.items() if request.wait(0)]
                for index in ended:
                    outputs[index] = pending[index].output()
                    pending.pop(index).close()
                    advance()
                if not ended and time.monotonic() > warn_at:
                    warn_at = float("inf")
                    if (state := self.status().state) != "serving":
                        logger.warning("generate is waiting, because the engine is %s", state)
        finally:
            for request in pending.values():
                request.close()
        return [outputs[index] for index in range(len(orders))]

    def _fill(self, pending: dict[int, Pending], orders: list[Order], done: int) -> None:
        """Submits as many as the queue takes."""
        for index in range(done + len(pending), min(len(orders), done + self._most_pending)):
            try:
                pending[index] = self._submit(orders[index])
            except BusyError:
                return

    @abc.abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def _render(self, chat: Mapping[str, Any]) -> Prompt: ...

    @abc.abstractmethod
    def _submit(self, order: Order) -> Pending: ...

    # ---- States

    @abc.abstractmethod
    def status(self) -> EngineStatus:
        """Never waits for a step or a command."""

    @abc.abstractmethod
    def is_sleeping(self) -> bool: ...

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Level 1 gives back the KV cache. Level 2 gives back the weights too, and every tensor is
        then missing until it is loaded. Level 0 only stops scheduling.
        Requests in flight "abort", "wait" or "keep"."""
        one_of("mode", mode, MODES)
        self._sleep(one_of("level", level, {0: 0, 1: 1, 2: 2}), mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Wakes "weights", "kv_cache" or "scheduling"; by default, all."""
        if tags := _tags(tags, SCHEDULING):
            self._wake(tags)

    def release(self, tags: Sequence[str] | None = None) -> None:
        """Like a level-2 sleep with "keep", for "weights" or "kv_cache" alone."""
        if tags := _tags(tags):
            self._release(tags)

    def pause_generation(self, mode: str = "abort", clear_cache: bool = True) -> None:
        """With "keep", requests go on after the resume: on their old KV, unless `clear_cache`."""
        one_of("mode", mode, MODES)
        self._pause(mode, clear_cache)

    @abc.abstractmethod
    def resume_generation(self) -> None: ...

    @abc.abstractmethod
    def abort_all(self) -> int:
        """Ends every request with what it has, and says how many there were."""

    @abc.abstractmethod
    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """An update does this by itself. The result is always true.
        With `reset_running_requests`, those in flight compute their KV again."""

    @abc.abstractmethod
    def _sleep(self, level: int, mode: str) -> None: ...

    @abc.abstractmethod
    def _wake(self, tags: list[str]) -> None: ...

    @abc.abstractmethod
    def _release(self, tags: list[str]) -> None: ...

    @abc.abstractmethod
    def _pause(self, mode: str, clear_cache: bool) -> None: ...

    # ---- Weights

    def load_weights(self, weights: Weights, version: str | None = None) -> int:
        """Writes a state_dict, or pairs of a name and a tensor, and says how many there were.
        It is part of the open update, or else an update of its own."""
        return self._load(self._join(), weights, version)

    def _join(self) -> Update | None:
        """The open update, which now can't succeed unless `_load` follows."""
        update = self._update
        if not update or update.of_one_call:
            return None
        update.waiting.append(None)
        return update

    def _load(self, meant: Update | None, weights: Weights, version: str | None) -> int:
        """`meant` was open when the call was made. A bucket that waited for its turn until that had
        ended must not become an update of its own, which would serve part of a model."""
        with self._update_lock:
            if meant and meant is not self._update:
                raise failure(Status.CONFLICT, "the update has ended, and this bucket is too late")
            if meant:
                meant.waiting.pop()
            if self._update:
                return self._write_all(self._update, weights, version)
            update = self._open(None, of_one_call=True)
            with self._abandoned_on_error():
                if not (count := self._write_all(update, weights, version)):
                    raise invalid("there are no tensors to load; has an iterator been used up?")
            self.finish_weight_update()
            return count

    def _write_all(self, update: Update, weights: Weights, version: str | None) -> int:
        update.check()
        try:
            if version is not None:
                self.set_weight_version(version)
            count = 0
            for bucket in buckets(weights):
                check_stop()
                self._write(bucket)
                count += len(bucket)
                bucket.clear()  # before the next tensor is made
            check_stop()
        except BaseException as error:
            # The engine knows nothing of a tensor that never reached it.
            update.failure = str(error) or type(error).__name__
            with contextlib.suppress(BerthError):  # so that no request waits for it
                self._abandon()
            raise
        return count

    @contextlib.contextmanager
    def update(self, version: str | None = None) -> Iterator[Self]:
        """Makes the `load_weights` calls inside it one update. An exception abandons it."""
        self.start_weight_update(version)
        with self._abandoned_on_error():
            yield self
        self.finish_weight_update()

    @contextlib.contextmanager
    def _abandoned_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # If the engine has gone, the first error says more.
            with contextlib.suppress(BerthError):
                self.abandon_weight_update()
            raise

    def start_weight_update(self, version: str | None = None) -> None:
        """Returns once the requests that can run have finished. New ones wait for its end."""
        self._open(version, of_one_call=False)

    def _open(self, version: str | None, of_one_call: bool) -> Update:
        with self._update_lock:
            if self._update and (self._update.failure or self.status().state != "updating"):
                self.abandon_weight_update()
            if self._update or self._is_updated_by_another():
                whose = "" if self._update else " for another client"
                message = f"an update is open{whose}; finish or abandon it first"
                raise failure(Status.CONFLICT, message)
            ticket = interruptibly(self._begin, undo=self._abandon)
            with self._abandoned_on_error():
                self._update = update = Update(of_one_call, ticket)
                if version is not None:
                    self.set_weight_version(version)
            return update

    def _is_updated_by_another(self) -> bool:
        return False

    def finish_weight_update(self, version: str | None = None) -> None:
        """Publishes the update's version, or raises if any part of it failed."""
        with self._update_lock:
            if not self._update:
                raise failure(Status.CONFLICT, "no update is open, so there is nothing to publish")
            if self._update.waiting and not self._update.failure:
                self._update.failure = "it was finished before all its buckets had been written"
            with self._abandoned_on_error():
                self._update.check()
            if version is not None:
                try:
                    self.set_weight_version(version)
                except ConflictError:
                    self.abandon_weight_update()
                    raise
            with self._abandoned_on_error():
                self._finish()
            self._update = None

    def abandon_weight_update(self) -> None:
        """Whatever the update wrote is missing until a later one writes it."""
        with self._update_lock:
            try:
                self._abandon()
            finally:
                self._update = None

    @abc.abstractmethod
    def reload_weights(
        self, folder: str | os.PathLike[str] | None = None, version: str | None = None
    ) -> None:
        """Reads a whole model from a folder on the engine's machine; by default, the latest."""

    def collective_rpc(self, method: str, *, kwargs: Mapping[str, Any] | None = None) -> list[None]:
        """Only "reload_weights", which is how vLLM's scripts come back from a level-2 sleep."""
        rest = dict(kwargs or {})
        folder, version = rest.pop("weights_path", None), rest.pop("weight_version", None)
        if method != "reload_weights" or rest:
            raise failure(
                Status.UNSUPPORTED,
                f"collective_rpc has {min(rest, default=method)!r}, but takes only reload_weights, "
                "with weights_path and weight_version; pass tensors to load_weights",
            )
        self.reload_weights(folder, version)
        return [None]

    @abc.abstractmethod
    def set_weight_version(self, version: str) -> None:
        """Renames the weights. In an open update, it sets the version to publish."""

    @abc.abstractmethod
    def digest(self) -> int:
        """A hash of all the weights in memory, whatever their placement."""

    @abc.abstractmethod
    def _begin(self) -> int | None: ...

    @abc.abstractmethod
    def _write(self, sources: list[Source]) -> None: ...

    @abc.abstractmethod
    def _finish(self) -> None: ...

    @abc.abstractmethod
    def _abandon(self) -> None: ...

    # ---- Experts

    @abc.abstractmethod
    def placement(self) -> NDArray[np.int32]:
        """[layers, slots]: the logical expert in each slot."""

    @abc.abstractmethod
    def set_placement(self, placement: ArrayLike) -> int:
        """Moves experts, in any state, and says how many slots changed."""

    @abc.abstractmethod
    def expert_load(self) -> NDArray[np.int64]:
        """[layers, experts]: the tokens routed to each in the last `window_size` steps."""

    @abc.abstractmethod
    def rebalance(self) -> Rebalancing:
        """Plans a placement for that load, and moves to it."""
