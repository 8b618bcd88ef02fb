"""The Python package's two engines, and ways to compare their outputs with the library's."""

import contextlib
import itertools
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from berth import LLM, RemoteLLM, SamplingParams

from support.server import Server, eventually
from support.traffic import PROMPTS, SMALL

KINDS = ["embedded", "remote"]
SERVER_FLAGS = ["--trust-request-chat-template"]


@contextlib.contextmanager
def opened(kind, folder, **flags):
    flags = SMALL | flags
    if kind == "embedded":
        with LLM(folder, **flags) as llm:
            yield llm
    else:
        words = [word for key, value in flags.items() for word in (f"--{key}", value)]
        words = [word.replace("_", "-") if str(word)[:2] == "--" else word for word in words]
        with Server(folder, *words, *SERVER_FLAGS) as server, RemoteLLM(server.url) as llm:
            yield llm


def detailed(**changes):
    """What traffic.submit asks for."""
    usual = {"seed": 1, "max_tokens": 8, "ignore_eos": True, "logprobs": 4}
    return SamplingParams(**usual | {"return_routed_experts": True} | changes)


def endless():
    return SamplingParams(max_tokens=None, ignore_eos=True, n=8)


def bits(sample):
    return sample.token_ids, sample.token_logprobs.tobytes(), sample.routed_experts.tolist()


def library_bits(output):
    return output.tokens, output.logprobs.tobytes(), output.routed.tolist()


def equals_fresh(llm, fresh):
    outputs = llm.generate(PROMPTS, detailed(), use_tqdm=False)
    return [bits(output.outputs[0]) for output in outputs] == list(map(library_bits, fresh))


def condition(llm):
    status = llm.status()
    return status.state, status.weight_version, status.missing_tensors


def in_flight(llm):
    status = llm.status()
    return status.running + status.waiting


@contextlib.contextmanager
def kept_busy(llm):
    """A request that outlasts the block, on a model with room for it."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(llm.generate, [1, 2, 3], endless(), use_tqdm=False)
        try:
            eventually(lambda: llm.status().running)
            yield future
        finally:
            if not future.done():
                llm.abort_all()


def is_draining(llm):
    """Whether the engine has a call that waits for the running requests, and so starts no other."""
    inputs = llm._prepare([1], SamplingParams(max_tokens=1), "probe")
    with contextlib.closing(llm._submit(inputs)) as probe:
        eventually(lambda: probe.wait(0) or llm.status().waiting)
        for _ in range(3):
            llm.placement()  # the engine takes a step between two commands
        return llm.status().waiting > 0


def main_thread_waits():
    """Whether it is inside a call of the package, and has nothing left to do there but wait."""
    top = sys._current_frames()[threading.main_thread().ident]
    return any(
        callee.f_code.co_name == "wait" and caller.f_globals.get("__package__") == "berth"
        for (callee, _), (caller, _) in itertools.pairwise(traceback.walk_stack(top))
    )


@contextlib.contextmanager
def interrupted(when):
    """Presses Ctrl-C once `when` holds, and the block's call waits with the GIL released."""

    def press():
        eventually(when)
        eventually(main_thread_waits)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)  # the worse case: not on main

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(press)
            yield
    finally:
        signal.signal(signal.SIGINT, before)
