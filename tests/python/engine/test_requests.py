"""A request's life: limits, refusals, cancelling, handles, and the prefix cache."""

import ctypes
import math
import threading

import numpy as np
import pytest
from support.engine import (
    MAX_SAMPLES,
    MAX_STOP_BYTES,
    MAX_STOP_STRINGS,
    MAX_TOP_LOGPROBS,
    REST_OF_CONTEXT,
    Finish,
    Mode,
)
from support.models import VOCABULARY
from support.native import Status
from support.server import eventually
from support.traffic import (
    LONG,
    PAGE,
    PROMPTS,
    answers,
    begins,
    braked,
    fresh,
    frozen,
    in_flight,
    prompt_of,
    refused,
    stands_still,
    submit,
    wait_for_tokens,
)

BAD_SAMPLING = [
    ("size", {"size": 4}),
    (str(MAX_SAMPLES), {"n": MAX_SAMPLES + 1}),
    ("min_tokens", {"min_tokens": 9}),
    ("temperature", {"temperature": -0.5}),
    ("temperature", {"temperature": math.nan}),
    ("temperature", {"temperature": math.inf}),
    ("top_p", {"top_p": 1.5}),
    ("top_p", {"top_p": -0.1}),
    ("top_p", {"top_p": math.nan}),
    ("min_p", {"min_p": 1.5}),
    ("min_p", {"min_p": -0.1}),
    ("repetition_penalty", {"repetition_penalty": -1.0}),
    ("presence_penalty", {"presence_penalty": math.nan}),
    ("frequency_penalty", {"frequency_penalty": math.inf}),
    ("bias", {"logit_bias": {VOCABULARY: 1.0}}),
    ("bias", {"logit_bias": {-1: 1.0}}),
    ("bias", {"logit_bias": {3: math.nan}}),
    ("bias", {"logit_bias": {3: math.inf}}),
    ("stop", {"stop_tokens": [VOCABULARY]}),
    ("stop", {"stop_tokens": [-1]}),
    ("stop", {"stop_strings": [""]}),
    ("stop", {"stop_strings": [None]}),
    ("stop", {"stop_strings": ["x" * (MAX_STOP_BYTES + 1)]}),
    ("stop", {"stop_strings": ["x"] * (MAX_STOP_STRINGS + 1)}),
    ("top_logprobs", {"top_logprobs": MAX_TOP_LOGPROBS + 1}),
    ("mask", {"sampling_mask": True}),
    ("logprobs_mode", {"logprobs_mode": 3}),
]


@pytest.mark.parametrize(("word", "sampling"), BAD_SAMPLING, ids=[row[0] for row in BAD_SAMPLING])
def test_bad_sampling_is_refused_by_name(start, model_a, word, sampling):
    engine = start(model_a)
    with refused(Status.INVALID, word):
        submit(engine, [1], **sampling)
    assert engine.report().requests == 0


def test_every_limit_can_be_reached(start, model_a):
    stops = [f"{index:0{MAX_STOP_BYTES}}" for index in range(MAX_STOP_STRINGS)]
    request = submit(start(model_a), [1], stop_strings=stops, top_logprobs=MAX_TOP_LOGPROBS)
    assert request.result().finish == Finish.LENGTH


@pytest.mark.parametrize(
    ("prompt", "word"), [([], "prompt"), ([1, VOCABULARY], str(VOCABULARY)), ([1, -7], "-7")]
)
def test_a_bad_prompt_is_refused(start, model_a, prompt, word):
    with refused(Status.INVALID, word):
        submit(start(model_a), prompt)


@pytest.mark.parametrize("limit", ["max_model_len", "max_total_tokens"])
def test_what_can_never_fit_is_refused_and_what_just_fits_is_served(start, model_a, limit):
    engine = start(model_a, **{limit: 64})
    assert engine.info.max_model_len == 64
    for length, max_tokens in [(65, 0), (64, 1), (40, 25), (70, REST_OF_CONTEXT), (2, 2**64 - 2)]:
        with refused(Status.INVALID, "64"):
            submit(engine, prompt_of(length), max_tokens)
    expected = fresh(model_a, [prompt_of(40)], 24)
    assert answers(engine, [prompt_of(40)], 24) == expected
    assert submit(engine, prompt_of(40), REST_OF_CONTEXT).results() == expected


def test_no_output_tokens_only_scores_the_prompt(start, model_a):
    engine, prompt = start(model_a), PROMPTS[-1]
    request = submit(engine, prompt, 0, prompt_logprobs=True)
    assert (request.result().finish, request.result().tokens) == (Finish.LENGTH, [])
    expected = submit(start(model_a), prompt, 3, prompt_logprobs=True).scores()
    assert [part.tobytes() for part in request.scores()] == [part.tobytes() for part in expected]
    assert len(expected[0]) == len(prompt)


def test_a_full_queue_is_busy_until_a_request_ends(start, model_a, fresh_a):
    engine = start(model_a, max_requests=3)
    engine.pause()
    requests = [submit(engine, prompt) for prompt in PROMPTS[:3]]
    with refused(Status.BUSY):
        submit(engine, PROMPTS[3])
    requests[0].cancel()
    assert requests[0].result().finish == Finish.ABORTED
    requests.append(submit(engine, PROMPTS[3]))
    engine.resume()
    assert [request.result() for request in requests[1:]] == fresh_a[1:]


def test_a_cancelled_request_keeps_what_it_had_and_disturbs_no_other(start, model_a):
    engine = start(model_a)
    with in_flight(engine, PROMPTS[1]) as cancelled, in_flight(engine, PROMPTS[2]) as other:
        cancelled.cancel()
        part = cancelled.result()
    expected = fresh(model_a, PROMPTS[1:3], LONG)
    assert part.finish == Finish.ABORTED and 2 <= len(part.tokens) < LONG
    assert begins(expected[0], part)
    assert other.result() == expected[1]
    other.cancel()
    assert other.result() == expected[1]


def test_cancelling_a_preempted_request_returns_what_it_had(start, model_a):
    engine = start(model_a, max_total_tokens=4 * PAGE)
    engine.update_folder(model_a, "first")
    prompts = [prompt_of(20, seed) for seed in (0, 1)]
    with braked(44) as brake:
        engine.pause()
        submit(engine, prompts[0], 44, notify=brake)
        younger = submit(engine, prompts[1], 44)
        engine.resume()
        eventually(lambda: engine.report().preemptions)
        engine.pause(Mode.KEEP)
    had = younger.so_far()
    engine.update_folder(model_a, "second")
    younger.cancel()

    part = younger.result()
    assert (part.finish, part.versions) == (Finish.ABORTED, ("first", "first"))
    assert part.tokens == had.tokens != []
    assert younger.reply().preemptions == 1
    assert begins(fresh(model_a, prompts[1:], 44)[0], part)


def test_closing_a_request_gives_back_its_pages_and_silences_it(start, model_a, fresh_a):
    engine, calls = start(model_a), []
    request = submit(engine, PROMPTS[1], 900, n=3, notify=lambda: calls.append(None))
    wait_for_tokens(request, 1)
    request.close()
    count = len(calls)
    assert answers(engine) == fresh_a
    report = engine.report()
    assert (len(calls), report.requests, report.kv_tokens_used) == (count, 0, 0)


def test_closing_the_engine_aborts_requests_and_leaves_them_readable(start, model_a):
    engine = start(model_a)
    running = frozen(engine, PROMPTS[1])
    waiting = submit(engine, PROMPTS[2], n=2)
    engine.close()
    outputs = running.results() + waiting.results()
    assert [output.finish for output in outputs] == [Finish.ABORTED] * 3
    assert begins(fresh(model_a, PROMPTS[1:2], LONG)[0], outputs[0])
    running.cancel()


def test_the_last_notification_comes_when_the_request_has_ended(start, model_a):
    engine, news = start(model_a), threading.Semaphore(0)
    request = submit(engine, PROMPTS[1], 5, notify=news.release)
    while True:
        assert news.acquire(timeout=60)
        if request.reply().ended:
            break
    assert len(request.so_far().tokens) == 5


def test_a_view_stays_valid_while_the_sample_grows(start, model_a):
    engine = start(model_a)
    request = frozen(engine, PROMPTS[1], max_tokens=REST_OF_CONTEXT)
    early, had = request.view(), request.so_far()
    engine.resume()
    assert len(request.result().tokens) == engine.info.max_model_len - len(PROMPTS[1])
    pairs = [
        (early.tokens, np.int32(had.tokens).tobytes()),
        (early.logprobs, had.logprobs.tobytes()),
        (early.top, had.top.tobytes()),
        (early.routed, had.routed.tobytes()),
        (early.text, had.text.encode()),
    ]
    for address, content in pairs:
        assert ctypes.string_at(address, len(content)) == content
    with pytest.raises(IndexError):
        request.view(1)


def test_waiting_gives_up_at_its_time_limit(start, model_a):
    engine = start(model_a)
    engine.pause()
    request = submit(engine, PROMPTS[0])
    assert not request.wait(0) and not request.wait(0.01) and stands_still(request)
    engine.resume()
    assert request.wait(math.inf)


def cached(engine, prompt, **sampling):
    request = submit(engine, prompt, **sampling)
    request.result()
    return request.reply().cached_tokens


def test_the_cache_holds_whole_pages_of_equal_prefixes(start, model_a):
    engine, prompt = start(model_a), prompt_of(70)
    output = submit(engine, prompt, 30).result()
    followers = {
        64: prompt,
        96: prompt + output.tokens + [1],
        32: prompt[:47] + [300] + prompt[48:],
        0: prompt[PAGE:],
    }
    for count, follower in followers.items():
        request = submit(engine, follower)
        assert request.results() == fresh(model_a, [follower])
        assert request.reply().cached_tokens == count
    assert engine.report().cached_tokens == sum(followers)


def test_only_equal_salts_share_a_prefix(start, model_a):
    engine, prompt = start(model_a), prompt_of(40)
    salts = ["one", "two", None, "one", None, "one "]
    assert [cached(engine, prompt, cache_salt=salt) for salt in salts] == [0, 0, 0, 32, 32, 0]


def test_a_flushed_or_disabled_cache_has_no_hits(start, model_a):
    engine, prompt = start(model_a), prompt_of(40)
    assert [cached(engine, prompt), cached(engine, prompt)] == [0, 32]
    engine.flush_cache()
    assert [cached(engine, prompt), cached(engine, prompt)] == [0, 32]
    disabled = start(model_a, no_prefix_cache=True)
    assert [cached(disabled, prompt), cached(disabled, prompt)] == [0, 0]


def test_a_full_cache_gives_way_to_new_prompts(start, model_a):
    engine = start(model_a, max_total_tokens=8 * PAGE)
    prompts = [prompt_of(50, seed) for seed in (0, 1, 2, 3, 0, 3, 1)]
    assert [answers(engine, [prompt])[0] for prompt in prompts] == fresh(model_a, prompts)
    assert 0 < engine.report().cached_tokens < 3 * 48


def test_cached_tokens_have_routes_that_nobody_had_asked_for(start, model_a):
    engine, prompt = start(model_a), prompt_of(70)
    assert len(submit(engine, prompt, routed_experts=False).result().routed) == 0
    request = submit(engine, prompt)
    assert request.results() == fresh(model_a, [prompt])
    assert (request.reply().cached_tokens, len(request.result().routed)) == (64, 70 + 7)


@pytest.mark.parametrize("options", [{}, {"max_batch_tokens": 23}], ids=str)
def test_a_cached_prompt_is_scored_in_full(start, model_a, options):
    prompt = prompt_of(300)
    expected = submit(start(model_a), prompt, prompt_logprobs=True).scores()
    engine = start(model_a, **options)
    assert [cached(engine, prompt), cached(engine, prompt)] == [0, 288]
    found = submit(engine, prompt, prompt_logprobs=True, n=2).scores()
    assert [part.tobytes() for part in found] == [part.tobytes() for part in expected]
    assert len(found[0]) == 300


@pytest.mark.parametrize(("length", "samples"), [(1000, 1), (5, 64)], ids=["prefill", "samples"])
def test_a_small_request_is_not_held_behind_a_large_one(start, model_a, fresh_a, length, samples):
    engine = start(model_a, ranks=1, max_total_tokens=2048, max_batch_tokens=32)
    events = []
    engine.pause()
    large = submit(engine, prompt_of(length), 20, n=samples, notify=lambda: events.append("large"))
    small = submit(engine, PROMPTS[2], notify=lambda: events.append("small"))
    engine.resume()
    assert small.result() == fresh_a[2]
    assert large.results() == submit(start(model_a), prompt_of(length), 20, n=samples).results()
    after_small = events[::-1].index("small")
    assert after_small >= 0.75 * events.count("large")
