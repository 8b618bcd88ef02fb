"""The half of `Engine` that tokenizes and submits prompts, and waits for their outputs."""

from __future__ import annotations

import abc
import dataclasses
import itertools
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tqdm.auto import tqdm

from ._checks import c_text, int32_array, one_of, refuse_if_asked, whole_number
from ._prompts import Conversation, Prompt, RequestInputs, as_prompt_list
from ._threads import POLL_SECONDS
from .errors import BusyError, invalid, logger
from .outputs import EngineStatus, RequestOutput
from .sampling_params import LOGPROBS_MODES, SamplingParams

_WARN_AFTER_SECONDS = (
    5.0  # that generate waits for an engine that is not serving, before it says so
)


class PendingRequest(Protocol):
    """A request that has been submitted."""

    def wait(self, seconds: float) -> bool: ...
    def output(self) -> RequestOutput: ...
    def close(self) -> None: ...


class Generating(abc.ABC):
    max_model_len: int
    _max_pending: int

    def __init__(self, seed: int | None, logprobs_mode: str | None, routed_experts: bool) -> None:
        if logprobs_mode is not None:
            one_of("logprobs_mode", logprobs_mode, LOGPROBS_MODES)
        self._logprobs_mode, self._routed_experts = logprobs_mode, routed_experts
        self._seeds = (
            None if seed is None else random.Random(whole_number("seed", seed, 0, 2**64 - 1))
        )
        self._request_numbers = itertools.count()

    @abc.abstractmethod
    def status(self) -> EngineStatus: ...

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers each prompt, in order. Any exception, Ctrl-C too, cancels them all."""
        refuse_if_asked("lora_request", lora_request)
        tokenizing = dict(tokenization_kwargs or {})
        kept = tokenizing.pop("truncate_prompt_tokens", None)
        refuse_if_asked("tokenization_kwargs", tokenizing)
        prompts = as_prompt_list(prompts)
        each: Sequence[SamplingParams | None] = (
            sampling_params
            if isinstance(sampling_params, Sequence)
            else [sampling_params] * len(prompts)
        )
        if len(each) != len(prompts):
            raise invalid(f"there are {len(prompts)} prompts, but {len(each)} sampling_params")
        names = map(str, self._request_numbers)
        batch = list(map(self._prepare, prompts, each, names, itertools.repeat(kept)))
        if not use_tqdm:
            return self._run(batch)
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        with make_bar(total=len(batch), desc="Processed prompts") as bar:
            return self._run(batch, lambda: bar.update(1))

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

    def _prepare(
        self, prompt: Prompt, given: SamplingParams | None, request_id: str, kept: int | None = None
    ) -> RequestInputs:
        """`kept` is a truncate_prompt_tokens that wins over that of `given`."""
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

        changes: dict[str, Any] = {} if kept is None else {"truncate_prompt_tokens": kept}
        params = dataclasses.replace(given or SamplingParams(), **changes)  # checks it again
        if params.truncate_prompt_tokens == -1:
            output = params.max_tokens
            fits = output is not None and output < self.max_model_len
            params.truncate_prompt_tokens = self.max_model_len - ((output or 0) if fits else 1)
        tokens = tokens[-(params.truncate_prompt_tokens or len(tokens)) :]
        room = max(self.max_model_len - len(tokens), 1)
        params.max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        params.min_tokens = min(params.min_tokens, room)
        params.logprobs_mode = params.logprobs_mode or self._logprobs_mode
        params.return_routed_experts = bool(params.return_routed_experts or self._routed_experts)
        if params.seed is None and self._seeds:
            params.seed = self._seeds.getrandbits(63)
        if params.logprob_token_ids:
            params.logprobs = len(params.logprob_token_ids)
        return RequestInputs(request_id, text, tokens, salt, params, given is None)

    def _run(
        self, batch: list[RequestInputs], advance: Callable[[], object] = lambda: None
    ) -> list[RequestOutput]:
        pending: dict[int, PendingRequest] = {}
        outputs: dict[int, RequestOutput] = {}
        warn_at = time.monotonic() + _WARN_AFTER_SECONDS
        try:
            while len(outputs) < len(batch):
                self._submit_more(pending, batch, len(outputs))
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
        return [outputs[index] for index in range(len(batch))]

    def _submit_more(
        self, pending: dict[int, PendingRequest], batch: list[RequestInputs], done: int
    ) -> None:
        """Submits as many as the queue takes."""
        for index in range(done + len(pending), min(len(batch), done + self._max_pending)):
            try:
                pending[index] = self._submit(batch[index])
            except BusyError:
                return

    @abc.abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def _render(self, chat: Mapping[str, Any]) -> Prompt: ...

    @abc.abstractmethod
    def _submit(self, inputs: RequestInputs) -> PendingRequest: ...
