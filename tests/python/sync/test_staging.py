"""The library's own calls, where the stand-in's counters show which way the bytes go."""

import contextlib
import ctypes
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.checkpoints import buckets, fused, read_tensors, write_json
from support.engine import about, array_of, encoded
from support.gpus import counts, on_one_card, set_gpus
from support.native import abi, call
from support.trainer_gpu import NCCL_LIBRARY, Communicator
from support.weight_senders import listing, packed_chunks, sglang_bucket, sglang_tensor, to_torch

pytestmark = [pytest.mark.stand_in, on_one_card("h100")]

CHUNK = 6000


@pytest.fixture
def on_two(on_gpu):
    set_gpus(2)
    return lambda folder: on_gpu(folder, ranks=2, max_batch_tokens=8)


@contextlib.contextmanager
def group_of(engine):
    """The engine is left to leave it, as it closes."""
    world_size = 1 + engine.info.ranks
    with contextlib.closing(Communicator(world_size)) as nccl, ThreadPoolExecutor(1) as thread:
        unique_id = ctypes.create_string_buffer(nccl.id)
        group = abi.Group(name=b"g", rendezvous=abi.Rendezvous.VLLM_GROUP, rank_offset=1)
        group.world_size, group.unique_id = world_size, ctypes.addressof(unique_id)
        group.nccl_library = encoded(NCCL_LIBRARY)
        joining = thread.submit(call, "berth_group_join", engine.handle, ctypes.byref(group))
        nccl.join()
        nccl.warm_up()
        joining.result()
        yield nccl, thread


def broadcast(engine, group, tensors, framing=abi.Framing.PACKED_CHUNKS):
    """Gives the most memory that the first GPU had mapped meanwhile."""
    (nccl, thread), peak = group, 0
    names, dtypes, shapes = listing(tensors).values()
    shapes = [np.array(each, np.uintp) for each in shapes]
    entries = [
        abi.SentTensor(encoded(name), encoded(dtype), shape.ctypes.data, shape.size)
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True)
    ]
    asked = abi.Broadcast(group=b"g", framing=framing, buffer_bytes=CHUNK, count=len(entries))
    asked.tensors = array_of(abi.SentTensor, entries)
    arguments = engine.handle, about("new"), ctypes.byref(asked)
    receiving = thread.submit(call, "berth_update_receive", *arguments)
    chunks = (chunk for chunk, _ in packed_chunks(tensors, CHUNK))
    for each in tensors.values() if framing == abi.Framing.ONE_BY_ONE else chunks:
        peak = max(peak, counts().mapped_bytes[0])
        nccl.broadcast(each)
    receiving.result()
    return peak


def share(engine, value):
    data = ctypes.create_string_buffer(pickle.dumps(value))
    handles = abi.Handles(framing=abi.Framing.SGLANG_PICKLES, pickle_count=1)
    handles.pickles = array_of(abi.Pickle, [abi.Pickle(ctypes.addressof(data), len(data) - 1)])
    call("berth_update_import", engine.handle, about("new"), ctypes.byref(handles))


def test_broadcasts_never_visit_the_host_and_take_the_same_staging_for_any_model(
    on_two, start, models
):
    staging = []
    for layers in 1, 3:
        shape = {"dtype": "bfloat16", "num_hidden_layers": layers, "num_experts": 4}
        engine, other = on_two(models(**shape)), models(seed=1, **shape)
        with group_of(engine) as group:
            before = counts()
            peak = broadcast(engine, group, to_torch(read_tensors(other)))
            after = counts()
        assert after.bytes_to_host == before.bytes_to_host
        assert after.bytes_to_device == before.bytes_to_device
        assert after.mapped_bytes[:] == before.mapped_bytes[:]
        assert engine.digest() == start(other).digest()
        staging.append(peak - before.mapped_bytes[0])
    assert staging[0] == staging[1] > 0


def test_transposed_experts_are_cut_and_passed_on_whole(
    on_two, start, tiny, new, exporter, altered
):
    """Only Qwen3-VL takes them, so the tiny model is dressed as its text model."""
    folder = altered(tiny)
    text = json.loads((tiny / "config.json").read_text()) | {"model_type": "qwen3_vl_moe_text"}
    write_json(folder / "config.json", {"model_type": "qwen3_vl_moe", "text_config": text})
    turned = {
        name: np.ascontiguousarray(array.swapaxes(1, 2)) if ".experts." in name else array
        for name, array in fused(new.arrays).items()
    }
    engine, expected = on_two(folder), start(folder)
    expected.update(new.arrays)
    with group_of(engine) as group:
        broadcast(engine, group, to_torch(turned))
    assert engine.digest() == expected.digest()
    engine.sleep(2)
    share(engine, sglang_bucket(exporter, to_torch(turned), 1))
    assert engine.digest() == expected.digest()


@pytest.mark.slow
def test_more_tensors_than_one_message_holds(on_gpu, start, models, exporter):
    shape = {"dtype": "bfloat16", "num_hidden_layers": 1, "num_experts": 345}
    shape |= {"hidden_size": 8, "moe_intermediate_size": 2}
    first, second = models(**shape), models(seed=1, **shape)
    engine = on_gpu(first, max_batch_tokens=8)
    with group_of(engine) as group:
        broadcast(engine, group, to_torch(read_tensors(second)), abi.Framing.ONE_BY_ONE)
    assert engine.digest() == start(second).digest()
    most, rest = buckets(to_torch(read_tensors(first)), 780)
    assert len(rest) > 256
    engine.begin()
    share(engine, sglang_bucket(exporter, most, 0))
    share(engine, [(name, sglang_tensor(exporter, each, 0)) for name, each in rest.items()])
    engine.finish()
    assert (engine.digest(), exporter.unreleased()) == (start(first).digest(), 0)
