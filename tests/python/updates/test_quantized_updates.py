"""Quantized slots keep every promise that float ones do, through updates and moves."""

import itertools

import numpy as np
import pytest
import xxhash
from support.checkpoints import (
    EMBEDDING,
    HEAD,
    buckets,
    fused,
    serialized,
    shuffled,
    spoiled,
    widened,
    write_json,
)
from support.engine import Dtype, Quantization, State, inspect
from support.models import published_config
from support.native import Status
from support.quantized import FORMATS, ON_WRITE, SLOT_FORMATS, narrowed
from support.traffic import (
    PROMPTS,
    answers,
    condition,
    fixed_parts,
    fresh,
    in_flight,
    random_placement,
    refused,
    send,
    submit,
    update_in_buckets,
)

EXPERT = "model.layers.2.mlp.experts.5.down_proj."
LARGE = {"hidden_size": 2048, "moe_intermediate_size": 768, "head_dim": 128}


@pytest.mark.parametrize("name", [*ON_WRITE, *FORMATS])
def test_a_b_a_by_every_way_in_equals_a_fresh_start(start, quantized, name):
    a, b = quantized(name, 0), quantized(name, 1)
    expected = {}
    for made in (a, b):
        engine = start(made.folder, ranks=1, **made.options)
        expected[made.folder] = engine.digest(), answers(engine, PROMPTS[1:2], 3)
    assert expected[a.folder][0] != expected[b.folder][0]
    engine = start(a.folder, ranks=3, **a.options)
    before, random = fixed_parts(engine), np.random.default_rng(0)

    def in_parts(made, write):
        engine.begin()
        for bucket in buckets(shuffled(made.tensors, 1), 50):
            write(bucket)
            engine.place(random_placement(engine.info, random))
        engine.finish()

    for made, write in [
        (b, lambda made: engine.update_folder(made.folder)),
        (a, lambda made: engine.update(made.tensors)),
        (b, lambda made: in_parts(made, engine.update)),
        (a, lambda made: in_parts(made, lambda part: send(engine, serialized(part), 9999))),
    ]:
        write(made)
        assert (engine.digest(), answers(engine, PROMPTS[1:2], 3)) == expected[made.folder]
    assert fixed_parts(engine) == before


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", SLOT_FORMATS)
@pytest.mark.slow
def test_batches_threads_ranks_and_moves_at_every_step_change_no_bit(start, quantized, name, ranks):
    made, random = quantized(name), np.random.default_rng(ranks)
    peaks = [np.abs(made.values[EXPERT.replace("5", e) + "weight"]).max() for e in "0123456"]
    assert max(peaks) > 1000 * min(peaks)
    expected = fresh(made.folder, ranks=1, kernels="reference", max_tokens=6, **made.options)
    options = {"ranks": ranks, "redundant_experts": 2, "threads": 2, "max_batch_tokens": 7}
    engine = start(made.folder, kernels="portable", **made.options, **options)
    for _ in range(2):  # the second time, from the prefix cache
        with in_flight(engine, [1]):
            requests = [submit(engine, prompt, 6) for prompt in PROMPTS]
            moves = 0
            while not moves or not all(request.reply().ended for request in requests):
                moves += engine.place(random_placement(engine.info, random))
        assert [request.result() for request in requests] == expected
        engine.abort_all()


@pytest.mark.parametrize("name", ["awq", "ascend static"])
def test_codes_never_serve_with_the_scales_of_another_update(start, quantized, name):
    a, b, key = quantized(name, 0), quantized(name, 1), EXPERT + "weight"
    engine, needed = start(a.folder), list(a.modules[key])[:3]
    for order, made in zip(itertools.permutations(needed), itertools.cycle([b, a])):
        update_in_buckets(engine, {member: made.tensors[member] for member in order}, partial=True)
        assert np.array_equal(engine.read(key), made.values[key])

    # By itself, part of a matrix is refused before it is written.
    part = {member: b.tensors[member] for member in needed[:2]}
    for write in (engine.patch, lambda tensors: send(engine, serialized(tensors), partial=True)):
        with refused(Status.INVALID, needed[2], "one update"):
            write(part)
        assert np.array_equal(engine.read(key), a.values[key])

    version = condition(engine)[1]
    # An update that ends without the rest fails, and no later one can complete it.
    for tensors, lacking in [(part, needed[2]), ({needed[2]: a.tensors[needed[2]]}, needed[0])]:
        with refused(Status.CONFLICT, lacking, "one update"):
            update_in_buckets(engine, tensors, partial=True)
        assert condition(engine) == (State.INCOMPLETE, version, 1)
        with refused(Status.INCOMPLETE, EXPERT):
            submit(engine, [1])

    # A member may come twice only with the same values, whether or not the others have come.
    for member, first in itertools.product(needed, [a.modules[key], None]):
        engine.start(partial=True)
        for _ in range(2):
            engine.update(first or {member: a.tensors[member]})
        with refused(Status.CONFLICT, key, "twice"):
            send(engine, serialized({member: b.tensors[member]}))
    update_in_buckets(engine, b.modules[key], partial=True)
    assert np.array_equal(engine.read(key), b.values[key])


@pytest.mark.parametrize("name", SLOT_FORMATS)
def test_floats_are_quantized_into_any_slot(start, quantized, name):
    made, floats = quantized(name), quantized("int8", 1)
    engine = start(made.folder, **made.options)
    engine.update_folder(floats.folder)
    digest = engine.digest()
    most = 0.12 if name in ("int4", "gptq", "awq") else 0.04 if "fp8" in name else 0.01
    most = 0.13 if "fp4" in name else most  # its steps are uneven, and MXFP4's scales coarse
    for key, given in floats.values.items():
        error = np.linalg.norm(engine.read(key, Dtype.FLOAT32) - given) / np.linalg.norm(given)
        stays_float = given.ndim == 1 or key.endswith("gate.weight")
        stays_float |= name not in ON_WRITE and key in (EMBEDDING, HEAD)
        assert error == 0 if stays_float else 0 < error < most, key
    engine.update(made.tensors)
    engine.update(fused(floats.values))
    assert engine.digest() == digest
    key = EXPERT + "weight"
    assert engine.digest(key) == xxhash.xxh3_64_intdigest(engine.read(key).tobytes())
    for value in (np.nan, np.inf):
        with refused(Status.INVALID, key, "NaN"):
            engine.patch({key: spoiled(floats.values[key], value)})


def test_mxfp4_weights_that_come_back_as_bfloat16_keep_their_values(start, quantized):
    engine, made = start(quantized("ct mxfp4").folder), quantized("ct mxfp4", 1)
    engine.update({key: narrowed(array, np.uint16) for key, array in made.values.items()})
    assert all(
        np.array_equal(engine.read(key, Dtype.FLOAT32), made.values[key]) for key in made.values
    )


@pytest.mark.parametrize("lowest", [-7, -8])
def test_int4_weights_from_quantization_aware_training_stay_on_their_grid(start, quantized, lowest):
    """The trainer's floats are codes times a scale, and a group's largest is 7 or 8 steps out."""
    random, key = np.random.default_rng(0), EXPERT + "weight"
    codes = random.integers(-6, 7, (96, 2, 32))
    codes[..., 5] = random.choice([lowest, 7], (96, 2))
    given = np.float32(codes * random.integers(8, 16, (96, 2, 1)) / 1024).reshape(96, 64)
    engine = start(quantized("ct w4a16").folder)
    engine.patch({key: narrowed(given, np.uint16)})
    assert np.array_equal(engine.read(key), given)


@pytest.mark.parametrize("name", ON_WRITE)
def test_a_tied_head_is_compared_with_a_quantized_embedding(start, quantized, name):
    a, b = (quantized(name, seed, tie_word_embeddings=True) for seed in (0, 1))
    engine = start(a.folder, **a.options)
    for write, made, status in [
        (engine.update, b, Status.INVALID),
        (lambda tensors: update_in_buckets(engine, tensors), a, Status.CONFLICT),
        (lambda tensors: send(engine, serialized(tensors), 9999), b, Status.CONFLICT),
    ]:
        head = widened(made.tensors[EMBEDDING])
        # Once one of the two is written, only what changes a code can be seen.
        other = np.nextafter(head[-1, -1], 9) if write == engine.update else -head[-1, -1]
        with refused(status, HEAD):
            write({HEAD: spoiled(head, other)} | made.tensors)
        write({HEAD: head} | made.tensors)
        assert answers(engine) == fresh(made.folder, **made.options)


def test_inspect_gives_the_quantized_sizes(tmp_path):
    write_json(tmp_path / "config.json", published_config("qwen3_moe", **LARGE))
    plain = inspect(tmp_path)
    assert plain.quantization == b"none"
    at_eight_bits = 2048 * (plain.vocabulary + plain.layers * 2 * 256)  # the head, keys and values
    for quantization, bits in [(Quantization.INT8, 8.5), (Quantization.INT4, 4.5)]:
        info = inspect(tmp_path, quantization=quantization)
        assert info.quantization.decode() == quantization.name.lower()
        more = at_eight_bits * (8.5 - bits) / 8
        assert info.weights_bytes == pytest.approx(plain.weights_bytes * bits / 16 + more, rel=0.01)
        assert info.decode_bytes == pytest.approx(plain.decode_bytes * bits / 16 + more, rel=0.01)
    with refused(Status.INVALID, "quantization"):
        inspect(tmp_path, quantization=3)
