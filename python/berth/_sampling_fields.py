"""The library's table of sampling fields (src/config/sampling_fields.c), applied to the attributes
of a SamplingParams: first to check them, and then to fill a berth_sampling."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable
from ctypes import c_char_p, c_int32, c_void_p
from typing import Any

import numpy as np

from . import _abi
from ._checks import c_text, int32_array, one_of, real_number, whole_number
from ._library import listed_by
from .errors import invalid
from .structured_outputs import as_json

_Kind = _abi.FieldKind


@dataclasses.dataclass(frozen=True, slots=True)
class Field:
    """A berth_sampling_field, in a form that is quicker to read."""

    name: str
    kind: int
    member: str
    inverted: bool
    least: float
    most: float
    is_suggested: bool  # generation_config.json may give its default


@functools.cache
def fields() -> list[Field]:
    return [
        Field(
            name=row.name.decode(),
            kind=row.kind,
            member=(row.member or b"").decode(),
            inverted=row.inverted,
            least=row.least,
            most=row.most,
            is_suggested=bool(row.suggestion),
        )
        for row in listed_by("sampling_field", _abi.SamplingField)
    ]


def suggestions(info: _abi.Info) -> dict[str, Any]:
    """What the model's generation_config.json sets."""
    found = {field.name: getattr(info, field.member) for field in fields() if field.is_suggested}
    found["max_tokens"] = info.max_new_tokens
    greedy = {"temperature": 0.0} if info.suggests_greedy else {}
    return {name: value for name, value in found.items() if value} | greedy


# ---- Checking. Each function gives the one form in which the value is kept.


def _count(field: Field, value: Any) -> int | None:
    if value is None and field.name == "max_tokens":
        return None
    return whole_number(field.name, value, int(field.least), int(field.most))


def _seed(field: Field, value: Any) -> int | None:
    seed = -1 if value is None else whole_number(field.name, value, -(2**63), 2**64 - 1)
    return None if seed == -1 else seed


def _biases(field: Field, value: Any) -> dict[int, float] | None:
    if value is None:
        return None
    tokens = (whole_number("a token of logit_bias", token) for token in value)
    biases = (real_number("a logit_bias", each, field.least, field.most) for each in value.values())
    return dict(zip(tokens, biases, strict=True))


def _token_ids(field: Field, value: Any) -> list[int]:
    return [] if value is None else list(int32_array(field.name, value, 1).tolist())


def _allowed_tokens(field: Field, value: Any) -> list[int] | None:
    if (tokens := None if value is None else _token_ids(field, value)) == []:
        raise invalid(f"{field.name} is empty, which leaves no token")
    return tokens


def _stop_strings(field: Field, value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else list(value or ())
    for text in texts:
        c_text("a stop string", text)
    return texts


_CHECKS: dict[int, Callable[[Field, Any], Any]] = {
    _Kind.SWITCH: lambda field, value: one_of(field.name, value, {True: True, False: False}),
    _Kind.COUNT: _count,
    _Kind.REAL: lambda field, value: real_number(field.name, value, field.least, field.most),
    _Kind.SEED: _seed,
    _Kind.BIASES: _biases,
    _Kind.ALLOWED_TOKENS: _allowed_tokens,
    _Kind.STOP_STRINGS: _stop_strings,
    _Kind.STOP_TOKENS: _token_ids,
}


def check_fields(params: Any) -> None:
    for field in fields():
        setattr(params, field.name, _CHECKS[field.kind](field, getattr(params, field.name)))


# ---- Filling


def _array(kind: Any, items: list[Any]) -> Any:
    return (kind * len(items))(*items)


def fill_sampling(sampling: _abi.Sampling, params: Any) -> None:
    """From a checked `params`. `sampling` keeps the arrays that it then points to."""
    for field in fields():
        value = getattr(params, field.name)
        if field.kind == _Kind.SWITCH:
            setattr(sampling, field.member, value != field.inverted)
        elif field.kind == _Kind.COUNT:
            setattr(sampling, field.member, max(value, 0))
        elif field.kind == _Kind.REAL:
            setattr(sampling, field.member, value)
    sampling.has_seed, sampling.seed = params.seed is not None, params.seed or 0
    if texts := [c_text("a stop string", text) for text in params.stop]:
        sampling.stop_strings, sampling.stop_string_count = _array(c_char_p, texts), len(texts)
    if tokens := params.stop_token_ids:
        sampling.stop_tokens = ctypes.cast(_array(c_int32, tokens), c_void_p)
        sampling.stop_token_count = len(tokens)
    if biases := params.logit_bias:
        pairs = np.array(list(biases.items()), np.dtype(_abi.TokenValue))
        sampling.logit_bias = (_abi.TokenValue * len(pairs)).from_buffer(pairs)
        sampling.logit_bias_count = len(pairs)
    if tokens := params.allowed_token_ids:
        sampling.allowed_tokens = ctypes.cast(_array(c_int32, tokens), c_void_p)
        sampling.allowed_token_count = len(tokens)
    if tokens := params.logprob_token_ids:
        sampling.logprob_tokens = ctypes.cast(_array(c_int32, tokens), c_void_p)
        sampling.logprob_token_count = len(tokens)
    if params.thinking_token_budget is not None:
        sampling.has_thinking_budget, sampling.thinking_budget = True, params.thinking_token_budget
    if words := [word.encode() for word in params.bad_words]:
        sampling.bad_words, sampling.bad_word_count = _array(c_char_p, words), len(words)
    if params.structured_outputs:
        sampling.structured_outputs = as_json(params.structured_outputs)
