"""vLLM's way to carry an engine's keywords around: `EngineArgs` and `AsyncEngineArgs`.

They are dataclasses with a field for each of `LLM`'s keywords, all None by default. The library
lists most of those, so the classes are made on first use."""

import dataclasses
import functools
import inspect
from typing import Any

from ._options import known_options
from .llm import LLM

NAMES = "EngineArgs", "AsyncEngineArgs"


@functools.cache
def _make(name: str) -> type:
    parameters = inspect.signature(LLM).parameters.values()
    own = [each.name for each in parameters if each.kind != each.VAR_KEYWORD]
    keywords = filter(str.isidentifier, dict.fromkeys([*own, *known_options()]))
    made = dataclasses.make_dataclass(name, [(keyword, Any, None) for keyword in keywords])
    made.__module__ = __name__  # where pickle finds it
    return made


def __getattr__(name: str) -> Any:
    if name in NAMES:
        return _make(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
