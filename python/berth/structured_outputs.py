"""What an answer must look like, under vLLM's names."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from .errors import invalid

_KINDS = "json", "regex", "choice", "grammar", "json_object", "structural_tag"


@dataclasses.dataclass
class StructuredOutputsParams:
    """Takes one of the first six. The engine checks it when a request is submitted."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # EBNF or Lark
    json_object: bool | None = None
    structural_tag: str | Mapping[str, Any] | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None  # refused

    # vLLM's, which change nothing.
    disable_additional_properties: bool = False
    disable_fallback: bool = False
    backend: str | None = None

    def __post_init__(self) -> None:
        given = [kind for kind in _KINDS if getattr(self, kind) not in (None, False)]
        if len(given) != 1:
            raise invalid(f"structured_outputs takes one of {', '.join(_KINDS)}, but has {given}")


GuidedDecodingParams = StructuredOutputsParams  # vLLM's earlier name


def checked(given: Any) -> StructuredOutputsParams | None:
    if isinstance(given, StructuredOutputsParams):
        return given
    if not given:
        return None
    try:
        return StructuredOutputsParams(**given)
    except TypeError as error:
        raise invalid(f"structured_outputs must be a StructuredOutputsParams: {error}") from None


def as_json(params: StructuredOutputsParams) -> bytes:
    try:
        return json.dumps(vars(params), allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise invalid(f"structured_outputs must hold only JSON: {error}") from None
