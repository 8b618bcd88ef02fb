"""How to sample, under vLLM's names."""

import copy
import dataclasses
import enum
from collections.abc import Mapping, Sequence
from dataclasses import InitVar
from typing import Any

from ._abi import LogprobsMode
from ._checks import c_text, int32_array, one_of, refuse_if_asked, whole_number
from ._sampling_fields import check_fields
from .errors import invalid
from .structured_outputs import GuidedDecodingParams as GuidedDecodingParams
from .structured_outputs import StructuredOutputsParams as StructuredOutputsParams
from .structured_outputs import checked

LOGPROBS_MODES = {f"{mode.name.lower()}_logprobs": mode for mode in LogprobsMode}
_MOST_SCORED_IDS = 256  # vLLM's limit


class RequestOutputKind(enum.Enum):
    """What each output of a stream holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclasses.dataclass(kw_only=True, slots=True)
class SamplingParams:
    """How to sample and what to report. The names, defaults and meanings are vLLM's."""

    n: int = 1
    max_tokens: int | None = 16  # cut to fit the context; None is all of it, and 0 only scores
    min_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 turn it off
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None  # the reasoning is closed after so many; -1 is None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # keeps that many from the end; -1, as many as fit

    # What to report.
    detokenize: bool = True
    logprobs: int | None = None  # likeliest tokens beside the sampled one
    logprob_token_ids: Sequence[int] | None = None  # these beside it, in place of the likeliest
    prompt_logprobs: int | None = None
    logprobs_mode: str | None = None  # one of LOGPROBS_MODES; by default, the engine's
    return_sampling_mask: bool = False
    return_routed_experts: bool = False
    routed_experts_prompt_start: int = 0
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    guided_decoding: InitVar[StructuredOutputsParams | None] = None  # structured_outputs' old name

    # vLLM's, which are not kept. The first changes nothing, and the rest must ask for nothing.
    spaces_between_special_tokens: InitVar[bool] = True
    best_of: InitVar[int | None] = None
    extra_args: InitVar[Any] = None
    logits_processors: InitVar[Any] = None

    def __post_init__(self, *unkept: Any) -> None:
        """Gives each field one form, and refuses what the engine would take for something else."""
        guided_decoding, _, best_of, *unsupported = unkept
        refuse_if_asked("best_of", None if best_of == self.n else best_of)
        for name, value in zip(_UNSUPPORTED.split(), unsupported, strict=True):
            refuse_if_asked(name, value)
        check_fields(self)
        self._check_constraints(guided_decoding)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise invalid(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})")
        self._check_output_options()

    def _check_constraints(self, guided_decoding: Any) -> None:
        if guided_decoding and self.structured_outputs:
            raise invalid("guided_decoding and structured_outputs are both given; use the second")
        self.structured_outputs = checked(self.structured_outputs or guided_decoding)
        if self.thinking_token_budget is not None:
            budget = whole_number("thinking_token_budget", self.thinking_token_budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget
        if isinstance(self.bad_words, str):
            raise invalid("bad_words is a string, but must be a list of them")
        self.bad_words = list(self.bad_words or ())
        for word in self.bad_words:
            c_text("one of bad_words", word)

    def _check_output_options(self) -> None:
        for name in "detokenize", "return_sampling_mask", "return_routed_experts":
            setattr(self, name, one_of(name, getattr(self, name), {True: True, False: False}))
        for name in "logprobs", "prompt_logprobs":
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name)))
        if self.logprob_token_ids is not None:
            ids = int32_array("logprob_token_ids", self.logprob_token_ids, 1).tolist()
            whole_number("the length of logprob_token_ids", len(ids), 0, _MOST_SCORED_IDS)
            self.logprob_token_ids = [whole_number("one of logprob_token_ids", id) for id in ids]
        if self.truncate_prompt_tokens not in (None, -1):
            kept = whole_number("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
            self.truncate_prompt_tokens = kept
        start = self.routed_experts_prompt_start
        self.routed_experts_prompt_start = whole_number("routed_experts_prompt_start", start)
        one_of("output_kind", self.output_kind, dict.fromkeys(RequestOutputKind))
        if self.logprobs_mode is not None:
            one_of("logprobs_mode", self.logprobs_mode, LOGPROBS_MODES)

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)


_UNSUPPORTED = "extra_args logits_processors"
