"""Berth: Mixture-of-Experts inference on weights that change while it runs."""

from ._prompts import TextPrompt, TokensPrompt
from .async_llm import AsyncLLM
from .errors import BerthError, BusyError, ConflictError, IncompleteError, InvalidError
from .interface import Engine
from .llm import LLM
from .outputs import CompletionOutput, EngineStatus, Logprob, Rebalancing, RequestOutput
from .remote import RemoteLLM
from .sampling_params import RequestOutputKind, SamplingParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "BerthError",
    "BusyError",
    "CompletionOutput",
    "ConflictError",
    "Engine",
    "EngineStatus",
    "IncompleteError",
    "InvalidError",
    "Logprob",
    "Rebalancing",
    "RemoteLLM",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
]
