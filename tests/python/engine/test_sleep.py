"""Pausing, sleeping and waking: the state rules, and what stays where it is."""

import ctypes
import itertools
import mmap
from pathlib import Path

import pytest
from support.checkpoints import EMBEDDING, NORM, without
from support.engine import KV_CACHE, WEIGHTS, Finish, Mode, State
from support.native import Status
from support.traffic import (
    LONG,
    PROMPTS,
    answers,
    begins,
    condition,
    fixed_parts,
    fresh,
    frozen,
    in_flight,
    refused,
    stands_still,
    submit,
)

BOTH = WEIGHTS | KV_CACHE
PROMPT = PROMPTS[-1]


@pytest.fixture
def engine(start, model_a):
    return start(model_a)


@pytest.fixture(scope="module")
def long_a(model_a):
    return fresh(model_a, [PROMPT], LONG)[0]


def mappings():
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        yield *(int(end, 16) for end in span.split("-")), permissions


def regions(engine):
    """The ranges of an engine that is awake. Scratch also counts the threads' workspaces, which
    lie elsewhere, so its range ends where its mapping does."""
    report = engine.report()
    scratch = report.scratch_address
    scratch_end = next(end for begin, end, _ in mappings() if begin <= scratch < end)
    return {
        "weights": (report.weights_address, report.weights_bytes),
        "kv": (report.kv_address, report.kv_bytes),
        "scratch": (scratch, min(report.scratch_bytes, scratch_end - scratch)),
    }


def permissions_of(address, size):
    """The whole range must stay mapped, so that nothing else can take its place."""
    overlaps = [
        (min(end, address + size) - max(begin, address), permissions)
        for begin, end, permissions in mappings()
        if begin < address + size and address < end
    ]
    assert sum(length for length, _ in overlaps) == size > 0
    return {permissions for _, permissions in overlaps}


def poison(ranges):
    """Fills sleeping memory with NaNs, as another program may leave a GPU's. KV gets huge numbers
    instead, since a back end promises attention that the pages it wakes are finite."""
    mprotect = ctypes.CDLL(None).mprotect
    mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for name, (address, size) in ranges.items():
        assert mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE) == 0
        ctypes.memset(address, 0x7B if name == "kv" else 0xFF, size)
        assert mprotect(address, size, 0) == 0


def test_memory_comes_and_goes_at_the_same_addresses(engine, model_a, fresh_a):
    before, ranges, everything = fixed_parts(engine), regions(engine), {"weights", "kv", "scratch"}
    assert engine.report().plans_captured > 0
    steps = [
        (lambda: None, everything),
        (lambda: engine.sleep(1), {"weights"}),
        (engine.wake, everything),
        (lambda: engine.sleep(2), set()),
        (lambda: engine.wake(WEIGHTS), {"weights"}),
        (lambda: engine.wake(KV_CACHE), everything),
        (lambda: engine.release(WEIGHTS), {"kv", "scratch"}),
        (lambda: engine.update_folder(model_a), everything),
        (lambda: engine.release(KV_CACHE), {"weights"}),
        (engine.wake, everything),
    ]
    for step, held in steps:
        step()
        step()
        assert fixed_parts(engine) == before
        for name, (address, size) in ranges.items():
            assert permissions_of(address, size) == {"rw-p" if name in held else "---p"}
            reported = getattr(engine.report(), f"{name}_bytes")
            assert reported == getattr(engine.info, f"{name}_bytes") * (name in held)
    assert answers(engine) == fresh_a


def test_a_light_sleep_keeps_the_weights_and_drops_the_cache(engine, fresh_a):
    answers(engine)
    engine.sleep(1)
    assert condition(engine) == (State.ASLEEP, "default", 0)
    engine.wake()
    assert answers(engine) == fresh_a
    assert engine.report().cached_tokens == 0


def test_after_a_deep_sleep_requests_are_refused_until_every_tensor_is_back(
    engine, tensors_a, fresh_a
):
    engine.sleep(2)
    engine.wake()
    assert condition(engine) == (State.INCOMPLETE, "default", len(tensors_a))
    with refused(Status.INCOMPLETE, "more") as caught:
        submit(engine, PROMPT)
    assert any(name in str(caught.value) for name in tensors_a)
    with refused(Status.INCOMPLETE, EMBEDDING):
        engine.read(EMBEDDING)
    with refused(Status.INCOMPLETE):
        engine.digest()

    last = "model.layers.2.mlp.experts.5.up_proj.weight"
    engine.patch(without(tensors_a, last), "default")
    assert condition(engine) == (State.INCOMPLETE, "default", 1)
    with refused(Status.INCOMPLETE, last):
        submit(engine, PROMPT)
    engine.patch({last: tensors_a[last]})
    assert answers(engine) == fresh_a


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "granitemoe"])
def test_nothing_relies_on_what_released_memory_holds(models, start, family):
    engine = start(models(family), redundant_experts=2)
    engine.place(engine.placement()[:, ::-1])
    placement, ranges = engine.placement(), regions(engine)
    engine.sleep(2)
    poison(ranges)
    engine.wake()
    engine.update_folder(None)
    assert answers(engine) == fresh(models(family))
    assert (engine.placement() == placement).all()


def test_a_request_waits_until_kv_is_awake_too(engine, model_b, fresh_b):
    engine.sleep(2)
    engine.wake(WEIGHTS)
    engine.update_folder(model_b)
    request = submit(engine, PROMPT)
    assert stands_still(request)
    assert (engine.report().state, engine.report().asleep) == (State.ASLEEP, KV_CACHE)
    engine.wake(KV_CACHE)
    assert request.result() == fresh_b[-1]


def test_a_request_queued_in_a_deep_sleep_waits_until_the_model_is_whole(engine, model_b, fresh_b):
    engine.sleep(2)
    request = submit(engine, PROMPT)
    engine.wake()
    assert stands_still(request)
    engine.update_folder(model_b, "b")
    assert request.result() == fresh_b[-1]
    assert request.result().versions == ("b", "b")


@pytest.mark.parametrize("level", [1, 2])
def test_an_update_wakes_the_weights_alone(engine, model_b, fresh_b, level):
    engine.sleep(level)
    engine.update_folder(model_b)
    assert (engine.report().asleep, engine.report().kv_bytes) == (KV_CACHE, 0)
    engine.wake()
    assert answers(engine) == fresh_b


def test_a_light_sleep_can_be_deepened_but_a_deep_one_restores_nothing(engine, tensors_a):
    engine.sleep(1)
    engine.sleep(2)
    engine.sleep(1)
    assert (engine.report().asleep, engine.report().missing_tensors) == (BOTH, len(tensors_a))


@pytest.mark.parametrize("order", list(itertools.permutations(["resume", "wake"])), ids=str)
def test_resume_and_wake_each_lift_only_their_own_condition(engine, fresh_a, order):
    engine.pause()
    engine.sleep(1)
    request = submit(engine, PROMPT)
    first, second = (getattr(engine, name) for name in order)
    first()
    first()
    assert engine.report().state == (State.ASLEEP if order[0] == "resume" else State.PAUSED)
    assert stands_still(request)
    second()
    second()
    assert request.result() == fresh_a[-1]


def test_the_state_is_the_first_that_holds(engine, model_a, tensors_a):
    engine.pause()
    engine.sleep(2)
    engine.start(partial=True)
    engine.update({NORM: tensors_a[NORM]})
    states = [engine.report().state]
    for step in (engine.finish, engine.wake, engine.update_folder, engine.resume):
        step()
        states.append(engine.report().state)
    assert states == [State.UPDATING, State.ASLEEP, State.INCOMPLETE, State.PAUSED, State.SERVING]


INTERRUPTIONS = {
    "pause": (lambda engine, mode: engine.pause(mode), lambda engine: engine.resume()),
    "light sleep": (lambda engine, mode: engine.sleep(1, mode), lambda engine: engine.wake()),
    "deep sleep": (
        lambda engine, mode: engine.sleep(2, mode),
        lambda engine: (engine.wake(), engine.update_folder(None)),
    ),
    "release of weights": (
        lambda engine, mode: engine.release(WEIGHTS, mode),
        lambda engine: engine.update_folder(None),
    ),
}


@pytest.mark.parametrize("mode", Mode, ids=repr)
@pytest.mark.parametrize("name", INTERRUPTIONS)
def test_a_request_in_flight_meets_the_fate_that_the_mode_names(engine, long_a, name, mode):
    interrupt, restore = INTERRUPTIONS[name]
    with in_flight(engine, PROMPT, may_end=mode == Mode.DRAIN) as request:
        interrupt(engine, mode)
    had, kept = request.so_far(), (name, mode) == ("pause", Mode.KEEP)
    fates = {Mode.ABORT: Finish.ABORTED, Mode.DRAIN: Finish.LENGTH}
    assert had.finish == fates.get(mode, Finish.UNFINISHED)
    assert begins(long_a, had)
    assert (engine.report().kv_tokens_used > 0) == kept
    assert had.finish or stands_still(request)

    restore(engine)
    assert request.result() == (had if mode == Mode.ABORT else long_a)
    if kept:
        assert engine.report().computed_tokens == len(PROMPT) + LONG - 1


@pytest.mark.parametrize("name", INTERRUPTIONS)
def test_a_repeated_abort_spares_what_has_been_queued_since(engine, fresh_a, name):
    interrupt, restore = INTERRUPTIONS[name]
    interrupt(engine, Mode.ABORT)
    request = submit(engine, PROMPT)
    interrupt(engine, Mode.ABORT)
    restore(engine)
    assert request.result() == fresh_a[-1]


HOLDS = {
    "paused": lambda engine: engine.pause(),
    "asleep": lambda engine: engine.sleep(1),
    "deeply asleep": lambda engine: engine.sleep(2),
    "updating": lambda engine: engine.begin(),
}


@pytest.mark.parametrize("hold", HOLDS.values(), ids=HOLDS)
def test_held_requests_block_no_command_and_end_when_aborted(engine, tensors_b, hold):
    hold(engine)
    requests = [submit(engine, prompt, n=2) for prompt in PROMPTS]
    engine.flush_cache()
    engine.update(tensors_b)
    engine.place(engine.placement()[:, ::-1])
    engine.pause(Mode.DRAIN)
    engine.sleep(1, Mode.DRAIN)
    report = engine.report()
    assert (report.requests, report.running, report.steps) == (4, 0, 0)

    requests[0].cancel()
    requests[0].result()
    assert [engine.abort_all(), engine.abort_all()] == [3, 0]
    for request in requests:
        assert request.reply().ended
        assert [(out.finish, out.tokens) for out in request.results()] == [(Finish.ABORTED, [])] * 2


def test_a_frozen_request_survives_a_flush_and_a_later_sleep(engine, long_a):
    request = frozen(engine, PROMPT, Mode.KEEP)
    engine.flush_cache()
    engine.sleep(1, Mode.DRAIN)
    engine.wake()
    engine.resume()
    assert request.result() == long_a


BAD_COMMANDS = {
    "level": lambda engine: engine.sleep(3),
    "mode": lambda engine: engine.pause(4),
    "tags": lambda engine: engine.release(4),
}


@pytest.mark.parametrize("word", BAD_COMMANDS)
def test_a_bad_command_is_refused_and_changes_nothing(engine, fresh_a, word):
    with refused(Status.INVALID, word.rstrip("s")):
        BAD_COMMANDS[word](engine)
    assert answers(engine) == fresh_a
