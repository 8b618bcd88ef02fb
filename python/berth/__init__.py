"""Berth: Mixture-of-Experts inference on weights that change while it runs."""

from typing import Any

from . import engine_args, inputs
from ._library import call_raw
from ._prompts import TextPrompt, TokensPrompt
from .async_llm import AsyncLLM
from .errors import BerthError, BusyError, ConflictError, IncompleteError, InvalidError
from .interface import Engine
from .llm import LLM
from .outputs import CompletionOutput, EngineStatus, Logprob, Rebalancing, RequestOutput
from .remote import RemoteLLM
from .sampling_params import RequestOutputKind, SamplingParams
from .structured_outputs import StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BerthError",
    "BusyError",
    "CompletionOutput",
    "ConflictError",
    "Engine",
    "EngineArgs",
    "EngineStatus",
    "IncompleteError",
    "InvalidError",
    "Logprob",
    "Rebalancing",
    "RemoteLLM",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "inputs",
]

AsyncLLMEngine = AsyncLLM


def __getattr__(name: str) -> Any:
    """These need the library, which an import does not load."""
    if name == "__version__":
        return call_raw("version").decode()
    if name in engine_args.NAMES:
        return getattr(engine_args, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
