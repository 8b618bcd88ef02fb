"""Calls from several parties, in awkward orders, never publish mixed or misnamed weights."""

import concurrent.futures
import time

import pytest
from support.checkpoints import EMBEDDING, HEAD, NORM, buckets, read_tensors, serialized
from support.engine import Mode, State
from support.native import BerthError, Status
from support.server import eventually
from support.traffic import answers, condition, fresh, in_flight, prompt_of, refused, submit


@pytest.fixture
def halves(tensors_b):
    return buckets(tensors_b, len(tensors_b) // 2 + 1)


@pytest.fixture
def background():
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        yield executor.submit


def test_finish_waits_for_an_upload_whose_header_has_not_come(
    start, model_a, halves, fresh_b, background
):
    engine, content = start(model_a), serialized(halves[1])
    engine.begin()
    engine.update(halves[0])
    with engine.upload() as stream:
        stream.write(content[:100])
        finishing = background(engine.finish, "b")
        assert not concurrent.futures.wait([finishing], 0.05).done
        with refused(Status.CONFLICT, "upload"):
            engine.digest()
        stream.write(content[100:])
        stream.finish()
    finishing.result(60)
    assert condition(engine) == (State.SERVING, "b", 0)
    assert answers(engine) == fresh_b


def test_an_upload_dies_with_the_update_that_it_opened_in(start, model_a, halves, fresh_a):
    engine = start(model_a)
    engine.begin()
    with engine.upload() as stream:
        engine.abandon()
        with refused(Status.CONFLICT, "abandoned"):
            stream.write(serialized(halves[1]))
            stream.finish()
    assert answers(engine) == fresh_a


def test_an_upload_that_never_began_fails_no_other_update(start, model_a, tensors_b, fresh_b):
    engine = start(model_a)
    with engine.upload():
        engine.begin()
        engine.update(tensors_b)
    engine.finish("b")
    assert answers(engine) == fresh_b


def test_a_slow_upload_is_not_an_idle_one(start, model_a, tensors_b, fresh_b):
    """The engine is right to give up if a busy machine has kept two writes that far apart."""
    engine, content = start(model_a, update_idle_seconds=0.8), serialized(tensors_b)
    times = [time.monotonic()] * 2
    try:
        with engine.upload() as stream:
            for piece in content[:-20], *(bytes([byte]) for byte in content[-20:]):
                stream.write(piece)
                times.append(time.monotonic())
                time.sleep(0.05)
            stream.finish()
    except BerthError as error:
        times.append(time.monotonic())
        longest = max(end - begin for begin, end in zip(times, times[2:], strict=False))
        assert "idle" in str(error) and longest > 0.7
    else:
        assert answers(engine) == fresh_b


def test_the_rest_of_a_failed_update_is_refused_even_after_a_reload(
    start, model_a, halves, fresh_a
):
    engine = start(model_a)
    engine.begin()
    engine.update(halves[0])
    with refused(Status.INVALID):
        engine.update({"stray": next(iter(halves[0].values()))})
    for late_call in (lambda: engine.update(halves[1]), lambda: engine.set_version("b")):
        with refused(Status.CONFLICT, "stray"):
            late_call()
    engine.update_folder(model_a, "a")
    with refused(Status.INVALID, "whole model"):
        engine.update(halves[1])
    with refused(Status.CONFLICT):
        engine.finish("b")
    assert condition(engine) == (State.SERVING, "a", 0)
    assert answers(engine) == fresh_a


def test_finishing_nothing_publishes_nothing(start, model_a):
    engine = start(model_a)
    for version in None, "b":
        with refused(Status.CONFLICT, "no update is open"):
            engine.finish(version)
    assert condition(engine) == (State.SERVING, "default", 0)


def test_a_folder_that_is_read_again_gets_its_version_back(start, model_a, tensors_b, fresh_a):
    engine = start(model_a)
    engine.set_version("a")
    engine.update(tensors_b, "b")
    engine.patch({NORM: tensors_b[NORM]}, "c")
    engine.update_folder()
    assert condition(engine) == (State.SERVING, "a", 0)
    assert answers(engine) == fresh_a


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_experts_per_tok", 2),
        ("norm_topk_prob", False),
        ("rms_norm_eps", 1e-5),
        ("rope_parameters", {"rope_theta": 500}),
    ],
)
def test_a_folder_whose_config_computes_something_else_is_refused(
    start, model_a, model_b, altered, fresh_a, key, value
):
    engine = start(model_a)
    with refused(Status.INVALID, "config.json", key.replace("parameters", "theta")):
        engine.update_folder(altered(model_b, **{key: value}), "b")
    assert answers(engine) == fresh_a


def test_a_checkpoint_with_more_layers_is_refused(start, model_a, altered):
    with refused(Status.INVALID, "model.layers.2."):
        start(altered(model_a, num_hidden_layers=2))


def test_a_config_that_names_another_weights_file_is_refused(start, model_a, altered):
    with refused(Status.UNSUPPORTED, "transformers_weights"):
        start(altered(model_a, transformers_weights="other.safetensors"))


def test_a_head_from_an_earlier_update_does_not_fail_a_whole_new_pair(start, models):
    first, second = (models(seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    engine, tensors = start(first), read_tensors(second)
    engine.sleep(2)
    engine.patch({HEAD: read_tensors(first)[EMBEDDING]})
    engine.update(tensors | {HEAD: tensors[EMBEDDING]})
    engine.wake()
    assert answers(engine) == fresh(second)


@pytest.mark.parametrize(
    ("draining", "undo"),
    [
        (lambda engine: engine.pause(Mode.DRAIN), lambda engine: engine.resume()),
        (lambda engine: engine.sleep(1, Mode.DRAIN), lambda engine: engine.wake()),
        (lambda engine: engine.begin(), lambda engine: engine.abandon()),
    ],
)
def test_a_call_that_is_undone_while_it_drains_does_not_happen_later(
    start, model_a, background, draining, undo
):
    engine = start(model_a)
    with in_flight(engine, prompt_of(5), 900) as request:
        waiting = background(draining, engine)
        while not concurrent.futures.wait([waiting], 0.01).done:
            undo(engine)
        with refused(Status.CONFLICT, "undid"):
            waiting.result()
        request.cancel()
    assert engine.report().state == State.SERVING


def test_a_release_must_name_its_tags(start, model_a, fresh_a):
    engine = start(model_a)
    with refused(Status.INVALID, "tags"):
        engine.release(0)
    assert answers(engine) == fresh_a


def test_a_request_that_could_outgrow_the_address_space_is_refused(start, model_a, altered):
    folder = altered(model_a, vocab_size=150000)
    engine = start(folder, dummy_weights=True)
    with refused(Status.INVALID, "top_k"):
        submit(engine, [1], 1000, n=1024, top_p=0.9, sampling_mask=True)


def test_a_request_frozen_inside_its_prompt_names_the_weights_that_it_began_on(
    start, model_a, model_b
):
    engine = start(model_a, max_batch_tokens=4)
    with in_flight(engine, prompt_of(2)):
        request = submit(engine, prompt_of(600), 2)
        eventually(lambda: engine.report().running == 2)
        engine.pause(Mode.KEEP)
    assert request.so_far().tokens == []
    engine.update_folder(model_b, "b")
    engine.resume()
    assert request.result().versions == ("default", "b")


def test_the_queue_is_bounded_in_samples_too(start, model_a):
    engine = start(model_a, max_requests=4)
    engine.pause()
    submit(engine, [1], n=300)
    with refused(Status.BUSY, "300 samples"):
        submit(engine, [1], n=300)
    engine.abort_all()
    submit(engine, [1], n=300)


def test_a_version_is_never_empty(start, model_a):
    with refused(Status.INVALID, "version"):
        start(model_a).set_version("")
