"""The requests that tests compare, and ways to catch requests in flight."""

import contextlib
import threading

import numpy as np
import pytest

from support.engine import Engine, Finish, Mode, State
from support.native import BerthError, abi
from support.server import PATIENCE, eventually

PAGE = 16
SMALL = {"threads": 1, "max_total_tokens": 1024, "max_num_seqs": 16}
DETAILED = {"ignore_eos": True, "top_logprobs": 4, "routed_experts": True, "temperature": 1.0}

# An engine that drafts whenever it has a guess, and one that never does.
DRAFTS = {"speculation": abi.Speculation.SUFFIX, "draft_min_chance": 0.001}
NO_DRAFTS = {"speculation": abi.Speculation.NONE}
# Each token is one of two at random, so there is always a guess, and half of them are right.
COIN = {"logit_bias": {1: 1e4, 2: 1e4}, "temperature": 50.0}


def prompt_of(length, seed=0):
    return np.random.default_rng([length, seed]).integers(0, 256, length).tolist()


PROMPTS = [prompt_of(length) for length in (1, 7, 16, 37)]


def small_engine(folder, **options):
    return Engine(folder, **SMALL | options)


def submit(engine, prompt, max_tokens=8, **sampling):
    """A seeded request whose output shows any change in the logits or the routing."""
    return engine.submit(prompt, **DETAILED | {"seed": 1, "max_tokens": max_tokens} | sampling)


def answers(engine, prompts=PROMPTS, max_tokens=8):
    requests = [submit(engine, prompt, max_tokens) for prompt in prompts]
    outputs = [request.result() for request in requests]
    assert all(len(output.tokens) == max_tokens for output in outputs)
    return outputs


def computed(engine):
    return [rank.computed_tokens for rank in engine.rank_reports()]


def accepts_and_rejects(engine):
    report = engine.report()
    return 0 < report.accepted_tokens < report.draft_tokens


def together(engine, prompts, **sampling):
    engine.pause()
    requests = [submit(engine, prompt, **sampling) for prompt in prompts]
    engine.resume()
    return [request.result() for request in requests]


def fresh(folder, prompts=PROMPTS, max_tokens=8, **options):
    """What a new engine answers, one prompt at a time and with nothing cached or drafted."""
    plain = {"no_prefix_cache": True, "ranks": 1} | NO_DRAFTS
    with small_engine(folder, **plain | options) as engine:
        return [answers(engine, [prompt], max_tokens)[0] for prompt in prompts]


def distributions(top):
    """Rows of top logprobs that cover the vocabulary, in the order of their tokens."""
    table = np.full(top.shape, -np.inf)
    for row, entries in zip(table, top, strict=True):
        entries = entries[entries["token"] >= 0]
        row[entries["token"]] = entries["value"]
    return table


def begins(whole, part):
    """Whether `part` has the same bits as the start of `whole`."""
    pairs = (whole.logprobs, part.logprobs), (whole.top, part.top), (whole.routed, part.routed)
    return whole.tokens[: len(part.tokens)] == part.tokens and all(
        longer.tobytes().startswith(shorter.tobytes()) for longer, shorter in pairs
    )


def wait_for_tokens(request, count):
    while True:
        reply = request.reply()
        if request.view().token_count >= count:
            return
        assert not reply.ended
        assert request.wait_for_news(reply.news)


class Brake:
    """A notify callback that holds up every step until it is released, each `growth` times as long
    as the one before.

    A tiny model would otherwise finish before the test's next line has run."""

    def __init__(self, seconds, growth=1):
        self.seconds, self.growth = seconds, growth
        self.steps, self.released = 0, threading.Event()

    def __call__(self):
        self.steps += 1
        self.released.wait(self.seconds)
        self.seconds *= self.growth


LONG = 150
FIRST_HOLD = 0.001


@contextlib.contextmanager
def braked(steps):
    """A Brake that makes so many steps outlast the block, though the first of them are quick."""
    brake = Brake(FIRST_HOLD, (PATIENCE / FIRST_HOLD) ** (1 / (steps - 1)))
    try:
        yield brake
    finally:
        brake.released.set()


@contextlib.contextmanager
def in_flight(engine, prompt, max_tokens=LONG, may_end=False, **sampling):
    """A request that has a few tokens, and crawls for as long as the block lasts. It does not end
    in the block, unless it `may_end`, as it must if the block waits for it."""
    with braked(min(max_tokens, engine.info.max_model_len - len(prompt))) as brake:
        if may_end:
            brake.growth = 1
        request = submit(engine, prompt, max_tokens, notify=brake, **sampling)
        eventually(lambda: brake.steps >= 2)  # reading the request would wait for its callback
        yield request


def is_draining(engine):
    """Whether the engine has a call that waits for the running requests, and so starts no other."""
    with contextlib.closing(submit(engine, [1], 1)) as probe:
        for _ in range(3):
            engine.placement()  # the engine takes a step between two commands
        return not probe.reply().ended


def frozen(engine, prompt, mode=Mode.KEEP, **sampling):
    """Pauses the engine with a request part of the way through its output."""
    with in_flight(engine, prompt, **sampling) as request:
        engine.pause(mode)
    assert request.so_far().finish == Finish.UNFINISHED
    return request


def stands_still(request):
    """Gives the request the time for hundreds of steps, and says whether it took none."""
    seen = request.reply().news
    request.wait_for_news(seen, 0.03)
    reply = request.reply()
    return reply.news == seen and not reply.ended


@contextlib.contextmanager
def refused(statuses, *words):
    """Expects a failure with one of the statuses, whose message has all of the words."""
    with pytest.raises(BerthError) as caught:
        yield caught
    message = str(caught.value)
    assert caught.value.status in np.atleast_1d(statuses), f"{caught.value.status.name}: {message}"
    for word in words:
        assert word in message


def condition(engine):
    report = engine.report()
    return State(report.state), report.weight_version.decode(), report.missing_tensors


def fixed_parts(engine):
    report = engine.report()
    return report.weights_address, report.kv_address, report.scratch_address, report.plans_captured


def update_in_buckets(engine, tensors, partial=False):
    update = engine.start(partial=partial)
    for name, array in tensors.items():
        engine.update({name: array}, id=update)
    engine.finish(id=update)


def send(engine, content, piece=2**16, version=None, sized=True, between=lambda: None, **fields):
    """Uploads a file in pieces, and returns the number of its tensors."""
    with engine.upload(len(content) if sized else None, version, **fields) as upload:
        for start in range(0, len(content), piece):
            upload.write(content[start : start + piece])
            between()
        return upload.finish()


def random_placement(info, random):
    """Every expert once, the spare slots given to any of them, all in a random order."""
    spare = random.integers(0, info.experts, (info.layers, info.expert_slots - info.experts))
    every = np.tile(np.arange(info.experts), (info.layers, 1))
    return random.permuted(np.hstack([every, spare]), axis=1)
