"""The forms of a prompt, and the one form in which a request goes to an engine."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from .sampling_params import SamplingParams


class _WithCacheSalt(TypedDict, total=False):
    cache_salt: str


class TextPrompt(_WithCacheSalt):
    prompt: str


class TokensPrompt(_WithCacheSalt):
    prompt_token_ids: Sequence[int]


Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class RequestInputs:
    """A checked and tokenized prompt, with its parameters."""

    request_id: str
    text: str | None
    tokens: list[int]
    cache_salt: str | None
    params: SamplingParams  # its own copy, whose max_tokens fits the context
    uses_generation_config: bool  # the caller gave no params, so the model's defaults apply


def as_prompt_list(prompts: Any) -> list[Any]:
    """One prompt, or any number of them."""
    if isinstance(prompts, str | bytes | Mapping):
        return [prompts]
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    is_token = bool(items) and hasattr(items[0], "__index__") and not getattr(items[0], "ndim", 0)
    return [items] if is_token else items
