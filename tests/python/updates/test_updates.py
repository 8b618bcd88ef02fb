"""New weights arrive whole, or the engine says that they did not."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import (
    EMBEDDING,
    HEAD,
    NORM,
    buckets,
    fused,
    shuffled,
    spoiled,
    widened,
    without,
    write_shards,
)
from support.engine import Dtype, Finish, Mode, State, tensor_for
from support.native import Status, abi
from support.server import eventually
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
    prompt_of,
    refused,
    stands_still,
    submit,
    update_in_buckets,
)

PROMPT = PROMPTS[-1]
EXPERT = "model.layers.1.mlp.experts.4.down_proj.weight"
UNTOUCHED = (State.SERVING, "default", 0)


@pytest.fixture
def engine(start, model_a):
    return start(model_a, redundant_experts=2)


@pytest.mark.parametrize("dtype", list(Dtype)[: Dtype.FLOAT32 + 1], ids=repr)
def test_reloading_a_b_a_equals_fresh_engines_at_the_same_addresses(models, start, dtype):
    folders = {"a": models(seed=0), "b": models(seed=1)}
    expected = {name: fresh(folder, dtype=dtype) for name, folder in folders.items()}
    assert expected["a"] != expected["b"]
    engine = start(folders["a"], dtype=dtype)
    before = fixed_parts(engine)
    for name in "aaba":
        engine.update_folder(folders[name], name)
        outputs = answers(engine)
        assert outputs == expected[name]
        assert {output.versions for output in outputs} == {(name, name)}
        assert fixed_parts(engine) == before
    assert engine.report().cached_tokens == 0


def test_slots_keep_the_format_that_they_started_with(engine, models, fresh_b):
    engine.update_folder(models(seed=1, dtype="float32"))
    assert answers(engine) == fresh_b


def test_one_changed_tensor_retires_every_cached_prefix(engine, altered, model_a, tensors_a):
    answers(engine)
    change = {EXPERT: -widened(tensors_a[EXPERT])}
    engine.patch(change)
    assert answers(engine) == fresh(altered(model_a, tensors_a | change), dtype=Dtype.BFLOAT16)
    assert engine.report().cached_tokens == 0


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize("layout", [dict, fused], ids=["one by one", "fused"])
def test_any_layout_order_and_bucket_size_gives_the_same_model(
    engine, start, model_b, tensors_b, fresh_b, layout, size
):
    engine.sleep(2)
    engine.wake()
    engine.begin()
    for bucket in buckets(shuffled(layout(tensors_b), size), size):
        engine.update(bucket)
        assert condition(engine)[:2] == (State.UPDATING, "default")
    engine.finish("b")
    assert condition(engine) == (State.SERVING, "b", 0)
    assert engine.digest() == start(model_b).digest()
    assert answers(engine) == fresh_b


def test_a_version_is_published_when_its_update_finishes(engine, tensors_a):
    change = tensors_a
    engine.update(change, "one")
    engine.update(change)
    engine.begin()
    engine.begin()
    engine.update(change, "two")
    assert condition(engine)[1] == "one"
    engine.finish()
    engine.finish()
    engine.abandon()
    assert condition(engine) == (State.SERVING, "two", 0)
    with refused(Status.INVALID, "version"):
        engine.update(change, "v" * abi.VERSION_BYTES)
    engine.update(change, "v" * (abi.VERSION_BYTES - 1))
    assert condition(engine) == (State.SERVING, "v" * (abi.VERSION_BYTES - 1), 0)


def test_renaming_waits_for_requests_and_in_an_update_for_its_finish(engine, tensors_a):
    with in_flight(engine, PROMPT, may_end=True) as request:
        engine.set_version("one")
    assert (request.so_far().finish, request.so_far().versions) == (Finish.LENGTH, ("default",) * 2)
    engine.begin()
    engine.set_version("two")
    engine.update(tensors_a)
    assert condition(engine)[1] == "one"
    engine.finish()
    assert submit(engine, PROMPT).result().versions == ("two", "two")


def test_forgotten_weights_are_missing_but_keep_their_memory(engine, tensors_b, fresh_b):
    with in_flight(engine, PROMPT, may_end=True) as request:
        engine.forget_weights()
    assert request.so_far().finish == Finish.LENGTH
    assert condition(engine) == (State.INCOMPLETE, "default", len(tensors_b))
    assert engine.report().weights_bytes == engine.info.weights_bytes
    engine.patch(without(tensors_b, EXPERT))
    with refused(Status.INCOMPLETE, EXPERT):
        submit(engine, PROMPT)
    engine.patch({EXPERT: tensors_b[EXPERT]})
    assert answers(engine) == fresh_b


def test_a_folder_can_be_deleted_as_soon_as_it_is_read(start, altered, model_a, model_b, fresh_b):
    first, second = altered(model_a), altered(model_b)
    engine = start(first)
    engine.update_folder(second)
    descriptors = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    assert str(first.parent) not in Path("/proc/self/maps").read_text() + "".join(descriptors)

    shutil.rmtree(first)
    shutil.rmtree(second)
    with refused(Status.NOT_FOUND, str(second)):
        engine.update_folder(None)
    engine.sleep(1)
    engine.wake()
    engine.place(engine.placement()[:, ::-1])
    assert answers(engine) == fresh_b


def test_the_latest_folder_is_the_last_one_accepted(engine, tmp_path, model_b, tensors_a, fresh_b):
    engine.update_folder(model_b)
    with refused(Status.NOT_FOUND, str(tmp_path)):
        engine.update_folder(tmp_path)
    engine.update(tensors_a)
    engine.update_folder(None)
    assert answers(engine) == fresh_b


def misshapen(tensors, name):
    return tensors | {name: np.ascontiguousarray(tensors[name][..., 1:])}


def misnamed(tensors, name):
    items = list(tensors.items())
    items.insert(list(tensors).index(name), (f"{name}_v2", tensors[name]))
    return dict(items)


@pytest.mark.parametrize("fault", [misshapen, misnamed, without])
def test_a_folder_with_a_fault_in_any_tensor_changes_nothing(
    engine, altered, model_b, tensors_b, fresh_a, fault
):
    folder, digest = altered(model_b), engine.digest()
    for name in tensors_b:
        write_shards(folder, fault(tensors_b, name))
        with refused(Status.INVALID, name):
            engine.update_folder(folder, "b")
    assert (condition(engine), engine.digest()) == (UNTOUCHED, digest)
    assert answers(engine) == fresh_a


@pytest.mark.parametrize("shard", range(3))
def test_a_short_shard_changes_nothing(engine, altered, model_b, tensors_b, fresh_a, shard):
    folder = altered(model_b)
    path = write_shards(folder, tensors_b)[shard]
    for size in (path.stat().st_size - 1, path.stat().st_size // 2, 100, 7, 0):
        os.truncate(path, size)
        with refused(Status.INVALID, path.name):
            engine.update_folder(folder, "b")
    assert condition(engine) == UNTOUCHED
    assert answers(engine) == fresh_a


BAD_TENSORS = {
    "an unknown name": {"name": b"model.layers.1.mlp.experts.4.side_proj.weight"},
    "an expert past the last": {"name": b"model.layers.1.mlp.experts.7.down_proj.weight"},
    "a bias that the model lacks": {"name": b"model.layers.1.self_attn.q_proj.bias"},
    "a transposed shape": {"shape": (37, 77)},
    "another rank": {"rank": 1, "shape": (77 * 37,)},
    "an impossible rank": {"rank": 5},
    "too few bytes": {"bytes": 77 * 37 * 2 - 1},
    "bytes of another type": {"dtype": Dtype.FLOAT32},
    "no type": {"dtype": Dtype.AUTO},
    "an unknown type": {"dtype": 15},
    "no data": {"data": None},
}


@pytest.mark.parametrize("fault", BAD_TENSORS.values(), ids=BAD_TENSORS)
def test_a_bucket_with_a_bad_tensor_anywhere_changes_nothing(engine, tensors_b, fresh_a, fault):
    good = [tensor_for(name, array) for name, array in without(tensors_b, EXPERT).items()]
    bad = tensor_for(EXPERT, tensors_b[EXPERT])
    for field, value in fault.items():
        setattr(bad, field, value)
    for position in (0, len(good) // 2, len(good)):
        with refused(Status.INVALID, bad.name.decode()):
            engine.update_structs([*good[:position], bad, *good[position:]], "b")
    assert condition(engine) == UNTOUCHED
    assert answers(engine) == fresh_a


def test_a_refused_first_bucket_leaves_the_old_weights_serving(engine, tensors_b, fresh_a):
    engine.begin()
    with refused(Status.INVALID, NORM):
        engine.update(misshapen(tensors_b, NORM))
    engine.abandon()
    assert condition(engine) == UNTOUCHED
    assert answers(engine) == fresh_a


def test_a_refused_update_does_not_wake_the_weights(engine, tensors_b):
    engine.sleep(2)
    with refused(Status.INVALID, NORM):
        engine.update(misshapen(tensors_b, NORM))
    assert engine.report().weights_bytes == 0


def assert_missing_until_rewritten(engine, touched, tensors_a, fresh_a):
    assert condition(engine) == (State.INCOMPLETE, "default", len(touched))
    *others, last = touched
    engine.patch({name: tensors_a[name] for name in others})
    with refused(Status.INCOMPLETE, last):
        submit(engine, PROMPT)
    engine.patch({last: tensors_a[last]})
    assert answers(engine) == fresh_a


def test_a_bad_later_bucket_fails_the_whole_update(engine, tensors_a, tensors_b, fresh_a):
    engine.begin()
    engine.update({name: tensors_b[name] for name in (NORM, EXPERT)})
    with refused(Status.INVALID, HEAD):
        engine.update(misshapen(tensors_b, HEAD))
    with refused(Status.CONFLICT):
        engine.update({HEAD: tensors_b[HEAD]})
    with refused(Status.CONFLICT):
        engine.finish("b")
    assert_missing_until_rewritten(engine, [NORM, EXPERT], tensors_a, fresh_a)


def test_an_abandoned_update_counts_for_nothing(engine, tensors_a, tensors_b, fresh_a):
    for tensors in (tensors_b, tensors_a):
        engine.begin()
        engine.update({name: tensors[name] for name in (NORM, EXPERT)}, "b")
        engine.abandon()
    assert_missing_until_rewritten(engine, [NORM, EXPERT], tensors_a, fresh_a)


def test_a_new_update_can_begin_over_a_failed_one(engine, tensors_b, fresh_b):
    engine.begin()
    with refused(Status.INVALID, EXPERT):
        engine.update({NORM: tensors_b[NORM], EXPERT: spoiled(tensors_b[EXPERT])})
    engine.begin()
    engine.update(tensors_b)
    engine.finish("b")
    assert answers(engine) == fresh_b


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3.4e38], ids=str)
@pytest.mark.parametrize("at", [0, -1])
@pytest.mark.parametrize("name", [EMBEDDING, HEAD, EXPERT])
def test_a_value_that_is_not_finite_in_its_slot_fails_the_update(
    engine, tensors_a, tensors_b, fresh_a, name, at, value
):
    with refused(Status.INVALID, name):
        engine.patch({NORM: tensors_b[NORM], name: spoiled(tensors_b[name], value, at)}, "b")
    assert_missing_until_rewritten(engine, [NORM, name], tensors_a, fresh_a)


def test_a_folder_with_a_nan_is_never_served(engine, altered, model_b, tensors_b, fresh_b):
    bits = tensors_b[EXPERT].copy()
    bits[40, 20] = 0x7FC0
    with refused(Status.INVALID, EXPERT):
        engine.update_folder(altered(model_b, tensors_b | {EXPERT: bits}), "b")
    assert condition(engine)[:2] == (State.INCOMPLETE, "default")
    engine.update_folder(model_b)
    assert answers(engine) == fresh_b


def overflow(engine, tensors, part):
    """Finite weights whose matmuls are not, run over every page of the KV cache."""
    name = f"model.layers.0.self_attn.{part}.weight"
    engine.patch({name: np.sign(widened(tensors[name])) * np.float32(3e38)})
    request = submit(engine, prompt_of(engine.info.max_total_tokens - 1), 1)
    request.result()
    engine.patch({name: tensors[name]})
    return request


def test_logits_that_are_not_finite_fail_the_request(start, model_a, tensors_a):
    request = overflow(start(model_a, max_total_tokens=64), tensors_a, "o_proj")
    assert (request.result().finish, request.result().tokens) == (Finish.FAILED, [])
    assert request.reply().status != Status.OK and b"NaN" in request.reply().message


@pytest.mark.parametrize("kv_dtype", [Dtype.BFLOAT16, Dtype.FLOAT16, Dtype.FLOAT32], ids=repr)
@pytest.mark.parametrize("part", ["k_norm", "v_proj", "o_proj"])
def test_an_overflow_leaves_no_trace_in_reused_pages(start, model_a, tensors_a, part, kv_dtype):
    engine = start(model_a, max_total_tokens=64, kv_dtype=kv_dtype)
    overflow(engine, tensors_a, part)
    assert answers(engine) == fresh(model_a, kv_dtype=kv_dtype)


def test_an_idle_update_fails_and_a_queued_request_outlives_it(start, model_a, tensors_b, fresh_b):
    engine = start(model_a, update_idle_seconds=0.05)
    engine.pause()  # so that one call opens the update and writes, with no timeout between
    request = submit(engine, PROMPT)
    engine.update({NORM: tensors_b[NORM]})
    eventually(lambda: engine.report().state != State.UPDATING)
    assert condition(engine) == (State.INCOMPLETE, "default", 1)
    with refused(Status.CONFLICT, "idle"):
        engine.resume()
    with refused(Status.CONFLICT):
        engine.finish("b")
    engine.update(tensors_b)
    assert request.result() == fresh_b[-1]


def test_a_deep_sleep_fails_an_update_that_has_written(engine, tensors_a):
    update = engine.start()
    engine.update({NORM: tensors_a[NORM]})
    engine.sleep(2)
    engine.wake()
    with refused(Status.CONFLICT, "dropped"):
        engine.update(without(tensors_a, NORM), id=update)
    with refused(Status.INVALID, NORM):
        engine.update(without(tensors_a, NORM))
    with refused(Status.CONFLICT):
        engine.finish("b")
    assert condition(engine) == (State.INCOMPLETE, "default", len(tensors_a))


@pytest.mark.parametrize("way", ["folder", "tensors", "buckets"])
def test_earlier_requests_finish_on_the_old_weights(engine, model_a, model_b, tensors_b, way):
    with in_flight(engine, PROMPT, may_end=True) as earlier:
        if way == "folder":
            engine.update_folder(model_b)
        elif way == "tensors":
            engine.update(tensors_b)
        else:
            update_in_buckets(engine, tensors_b)
    assert earlier.so_far() == fresh(model_a, [PROMPT], LONG)[0]


def test_a_request_sent_during_an_update_waits_for_it_to_finish(engine, tensors_b, fresh_b):
    engine.begin()
    request = submit(engine, PROMPT)
    assert stands_still(request)
    engine.update(tensors_b)
    assert stands_still(request)
    engine.finish("b")
    assert (request.result(), request.result().versions) == (fresh_b[-1], ("b", "b"))


def test_a_retracted_request_keeps_its_past_and_goes_on_with_the_new_weights(
    engine, start, model_a, model_b
):
    request = frozen(engine, PROMPT, Mode.RETRACT)
    had = request.so_far()
    engine.update_folder(model_b, "b")
    engine.resume()
    output = request.result()
    assert (output.finish, output.versions) == (Finish.LENGTH, ("default", "b"))
    assert begins(fresh(model_a, [PROMPT], LONG)[0], had) and begins(output, had)

    rescored = submit(start(model_b), PROMPT + output.tokens, 1, prompt_logprobs=True)
    count, rows = len(had.tokens), len(had.routed)
    assert rescored.scores()[1][len(PROMPT) + count :].tobytes() == output.top[count:].tobytes()
    np.testing.assert_array_equal(rescored.result().routed[rows:-1], output.routed[rows:])
    assert (rescored.result().routed[:rows] != had.routed).any()


def test_a_request_kept_across_an_update_leaves_nothing_in_the_cache(engine, model_b):
    request = frozen(engine, PROMPT, Mode.KEEP)
    engine.update_folder(model_b, "b")
    engine.resume()
    output = request.result()
    assert (len(output.tokens), output.versions) == (LONG, ("default", "b"))
    assert engine.report().computed_tokens == len(PROMPT) + LONG - 1

    follower = submit(engine, PROMPT + output.tokens)
    assert follower.results() == fresh(model_b, [PROMPT + output.tokens])
    assert follower.reply().cached_tokens == 0
