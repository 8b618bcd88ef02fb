"""A broken checkpoint is refused at start and as an update, naming the file or the tensor."""

import json
import struct

import numpy as np
import pytest
from support.checkpoints import (
    EMBEDDING,
    HEAD,
    INDEX_FILE,
    LFS_POINTER,
    NORM,
    WEIGHTS_FILE,
    edit_json,
    framed,
    fused,
    header_for,
    read_json,
    spoiled,
    without,
    write_shards,
    write_tensors,
)
from support.engine import Engine, State
from support.native import Status
from support.traffic import condition, refused, small_engine

EXPERT = "model.layers.2.mlp.experts.6.up_proj.weight"
FUSED = "model.layers.2.mlp.experts.gate_up_proj"


@pytest.fixture(scope="module")
def assert_refused(model_a):
    with small_engine(model_a) as engine:
        digest = engine.digest()

        def check(folder, statuses, *words):
            for ask in (Engine, engine.update_folder):
                with refused(statuses, *words):
                    ask(folder)
            assert (condition(engine), engine.digest()) == ((State.SERVING, "default", 0), digest)

        yield check


def header_length(content):
    return struct.unpack("<Q", content[:8])[0]


BROKEN_FILES = {
    "empty": lambda content: b"",
    "half a length": lambda content: content[:4],
    "half a header": lambda content: content[:200],
    "no data": lambda content: content[: 8 + header_length(content)],
    "one byte short": lambda content: content[:-1],
    "one byte over": lambda content: content + b"\0",
    "zeros": lambda content: bytes(len(content)),
    "a header past the limit": lambda content: struct.pack("<Q", 100_000_001) + content[8:],
    "a length that wraps": lambda content: struct.pack("<Q", 2**64 - 4) + content[8:],
    "a length into the data": lambda content: (
        struct.pack("<Q", header_length(content) + 16) + content[8:]
    ),
    "a header that is not JSON": lambda content: framed(b"{tensors}"),
    "a header that is a list": lambda content: framed(b"[]"),
    "a header that is not UTF-8": lambda content: content.replace(b"format", b"fo\xff\xfeat", 1),
    "a pickle": lambda content: b"PK\x03\x04" + bytes(300),
}


@pytest.mark.parametrize("damage", BROKEN_FILES.values(), ids=BROKEN_FILES)
def test_a_broken_file_is_named(assert_refused, altered, model_b, damage):
    path = altered(model_b) / WEIGHTS_FILE
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(path.parent, Status.INVALID, WEIGHTS_FILE)


def moved(begin, end):
    return lambda entry: {"data_offsets": np.add(entry["data_offsets"], [begin, end]).tolist()}


BROKEN_ENTRIES = {
    "an overlap": moved(-2, -2),
    "a gap": moved(2, 2),
    "too few bytes": moved(0, -2),
    "offsets reversed": lambda entry: {"data_offsets": entry["data_offsets"][::-1]},
    "offsets past the file": moved(2**33, 2**33),
    "offsets that wrap at 32 bits": moved(2**32, 2**32),
    "negative offsets": lambda entry: {"data_offsets": [-154, 0]},
    "offsets past 64 bits": lambda entry: {"data_offsets": [2**64, 2**64 + 154]},
    "one offset": lambda entry: {"data_offsets": entry["data_offsets"][:1]},
    "three offsets": lambda entry: {"data_offsets": [*entry["data_offsets"], 0]},
    "no offsets": lambda entry: {"data_offsets": None},
    "no shape": lambda entry: {"shape": None},
    "a negative size": lambda entry: {"shape": [-77, -1]},
    "a fractional size": lambda entry: {"shape": [77.5]},
    "a size in quotes": lambda entry: {"shape": ["77"]},
    "a product that wraps": lambda entry: {"shape": [2**62 + 77, 2**62 + 1]},
    "forty dimensions": lambda entry: {"shape": [1] * 39 + [77]},
    "no type": lambda entry: {"dtype": None},
    "an unknown type": lambda entry: {"dtype": "F17"},
    "a type of another size": lambda entry: {"dtype": "F32"},
    "an integer type": lambda entry: {"dtype": "I16"},
    "half a byte": lambda entry: {"dtype": "F4"},
}


@pytest.mark.parametrize("damage", BROKEN_ENTRIES.values(), ids=BROKEN_ENTRIES)
def test_a_broken_entry_is_named(assert_refused, altered, model_b, tensors_b, damage):
    folder = altered(model_b)
    tensors = {HEAD: tensors_b[HEAD], NORM: tensors_b[NORM]} | tensors_b
    header = header_for(tensors)
    header[NORM] |= damage(header[NORM])
    write_tensors(folder / WEIGHTS_FILE, tensors, header)
    assert_refused(folder, (Status.INVALID, Status.UNSUPPORTED), WEIGHTS_FILE)


def test_a_name_given_twice_in_a_header_is_refused(assert_refused, altered, model_b, tensors_b):
    folder, tensors = altered(model_b), tensors_b | {"twin": tensors_b[NORM]}
    header = json.dumps(header_for(tensors)).replace("twin", NORM)
    write_tensors(folder / WEIGHTS_FILE, tensors, header.encode())
    assert_refused(folder, Status.INVALID, WEIGHTS_FILE)


WRONG_TENSORS = {
    "no tensors": (lambda tensors: {}, EMBEDDING),
    "no head on an untied model": (lambda tensors: without(tensors, HEAD), HEAD),
    "one expert's matrix missing": (lambda tensors: without(tensors, EXPERT), EXPERT),
    "transposed": (lambda tensors: tensors | {EXPERT: tensors[EXPERT].T}, EXPERT),
    "a scalar": (lambda tensors: tensors | {NORM: np.ones((), np.float32)}, NORM),
    "empty": (lambda tensors: tensors | {NORM: np.ones(0, np.float32)}, NORM),
    "integers": (lambda tensors: tensors | {EXPERT: tensors[EXPERT].astype(np.int8)}, EXPERT),
    "doubles": (lambda tensors: tensors | {NORM: np.ones(77)}, NORM),
    "a scale beside a matrix": (
        lambda tensors: tensors | {f"{EXPERT}_scale_inv": np.ones((1, 1), np.float32)},
        f"{EXPERT}_scale_inv",
    ),
    "a name that goes on after a NUL": (
        lambda tensors: without(tensors, NORM) | {f"{NORM}\0x": tensors[NORM]},
        "",
    ),
    "fused and transposed": (
        lambda tensors: fused(tensors) | {FUSED: fused(tensors)[FUSED].swapaxes(1, 2)},
        FUSED,
    ),
    "fused, one expert short": (
        lambda tensors: fused(tensors) | {FUSED: fused(tensors)[FUSED][1:]},
        FUSED,
    ),
    "both fused and alone": (
        lambda tensors: fused(tensors) | {EXPERT: tensors[EXPERT]},
        "model.layers.2.mlp.experts.",
    ),
}


@pytest.mark.parametrize(("change", "name"), WRONG_TENSORS.values(), ids=WRONG_TENSORS)
def test_a_tensor_that_does_not_fit_the_config_is_named(
    assert_refused, altered, model_b, tensors_b, change, name
):
    assert_refused(altered(model_b, change(tensors_b)), (Status.INVALID, Status.UNSUPPORTED), name)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_checkpoint_that_is_not_finite_does_not_start(altered, model_a, tensors_a, value):
    with refused(Status.INVALID, EXPERT):
        Engine(altered(model_a, tensors_a | {EXPERT: spoiled(tensors_a[EXPERT], value)}))


def test_an_lfs_pointer_is_called_one(assert_refused, altered, model_b, tensors_b):
    folder = altered(model_b)
    (folder / WEIGHTS_FILE).write_text(LFS_POINTER)
    assert_refused(folder, Status.INVALID, WEIGHTS_FILE, "LFS")
    shard = write_shards(folder, tensors_b)[1]
    shard.write_text(LFS_POINTER)
    assert_refused(folder, Status.INVALID, shard.name, "LFS")


def test_a_half_downloaded_or_absent_shard_is_called_so(
    assert_refused, altered, model_b, tensors_b
):
    shard = write_shards(altered(model_b), tensors_b)[2]
    shard.write_bytes(shard.read_bytes()[:-5000])
    assert_refused(shard.parent, Status.INVALID, shard.name, "download")
    shard.unlink()
    assert_refused(shard.parent, Status.NOT_FOUND, shard.name)
    shard.mkdir()
    assert_refused(shard.parent, (Status.INVALID, Status.IO), shard.name)


def test_a_folder_without_safetensors_says_what_it_lacks(assert_refused, altered, model_b):
    folder = altered(model_b)
    (folder / WEIGHTS_FILE).rename(folder / "pytorch_model.bin")
    assert_refused(folder, Status.NOT_FOUND, "has pytorch_model.bin")
    (folder / "pytorch_model.bin").unlink()
    assert_refused(folder, Status.NOT_FOUND, WEIGHTS_FILE)


def test_a_broken_index_is_named(assert_refused, altered, model_b, tensors_b):
    folder = altered(model_b)
    write_shards(folder, tensors_b)
    index = folder / INDEX_FILE
    good = read_json(index)["weight_map"]
    elsewhere = next(file for file in good.values() if file != good[NORM])
    outside = f"../{folder.name}/{good[NORM]}"
    for weight_map, word in [
        (None, INDEX_FILE),
        ([], INDEX_FILE),
        (good | {NORM: 1}, INDEX_FILE),
        (good | {NORM: outside}, INDEX_FILE),
        (good | {NORM: elsewhere}, NORM),
        (without(good, NORM), NORM),
    ]:
        edit_json(index, weight_map=weight_map)
        assert_refused(folder, Status.INVALID, word)
    index.write_text('{"weight_map": {')
    assert_refused(folder, Status.INVALID, INDEX_FILE)
