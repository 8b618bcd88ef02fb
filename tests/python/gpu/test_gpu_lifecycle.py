"""Weights on a GPU: how they come, sleep, move and leave, bit for bit."""

import json
from ctypes import c_size_t, c_void_p

import numpy as np
import pytest
from berth import LLM
from support.checkpoints import EMBEDDING, HEAD, NORM, read_tensors, serialized, spoiled, widened
from support.command import ENVIRONMENT, berth
from support.engine import KV_CACHE, Dtype, Engine, State, inspect
from support.gpu_walk import SHORT, walk_on_gpu, walks
from support.gpus import (
    AND_AMD,
    GIB,
    ON_GPU,
    REAL,
    counts,
    device_name,
    environment,
    gpu_of_each_vendor,  # noqa: F401 (a fixture)
    on_device,
    on_one_card,
    set_gpus,
    some,
)
from support.models import libraries
from support.native import Status, call
from support.quantized import ON_WRITE, SLOT_FORMATS
from support.random_walk import WALKS
from support.traffic import (
    answers,
    condition,
    random_placement,
    refused,
    send,
    small_engine,
)


@pytest.fixture
def command(monkeypatch, gpu):
    monkeypatch.setattr("support.command.ENVIRONMENT", ENVIRONMENT | environment())
    return berth


def cpu_digest(folder):
    with small_engine(folder, dtype=Dtype.BFLOAT16, ranks=1) as engine:
        return engine.digest()


@pytest.mark.parametrize(("name", "ranks", "experts", "spare"), some(walks(1), WALKS[0]))
@on_one_card("h100", *AND_AMD)
def test_a_random_walk_always_equals_a_fresh_engine(
    on_gpu, altered, quantized, name, ranks, experts, spare
):
    walk_on_gpu(on_gpu, altered, quantized, name, ranks, experts, spare)


@pytest.mark.parametrize("name", [name for name in SLOT_FORMATS if name not in ON_WRITE])
def test_a_checkpoints_codes_are_held_exactly_awake_or_asleep(quantized, on_gpu, name):
    folder = quantized(name).folder
    engine, expected = on_gpu(folder, redundant_experts=2, threads=2), cpu_digest(folder)
    engine.sleep(1)
    engine.place(random_placement(engine.info, np.random.default_rng(0)))
    assert engine.digest() == expected
    if name == "awq" or REAL:
        engine.wake()
        assert engine.digest() == expected


def test_a_light_sleep_gives_back_the_gpu_and_an_update_wakes_the_weights_first(
    model_a, model_b, tensors_a, tensors_b, on_gpu, altered
):
    engine = on_gpu(model_a, redundant_experts=1)
    engine.sleep(1)
    report = engine.report()
    assert (report.weights_bytes, report.kv_bytes, report.missing_tensors) == (0, 0, 0)
    engine.place(engine.placement()[:, ::-1])
    np.testing.assert_array_equal(engine.read(NORM), tensors_a[NORM])
    engine.patch({HEAD: tensors_b[HEAD]}, "mixed")
    assert engine.report().asleep == KV_CACHE
    engine.wake()
    mixed = on_gpu(altered(model_a, tensors_a | {HEAD: tensors_b[HEAD]}))
    assert answers(engine, *SHORT) == answers(mixed, *SHORT)

    engine.sleep(1)
    engine.sleep(2)
    engine.wake()
    assert condition(engine) == (State.INCOMPLETE, "mixed", len(tensors_a))
    send(engine, serialized(tensors_b))
    assert engine.digest() == cpu_digest(model_b)


def test_a_tensor_of_many_buffers_is_written_compared_saved_and_read_whole(models, on_gpu):
    shape = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 1}
    shape |= {"head_dim": 2, "intermediate_size": 1, "num_hidden_layers": 1, "vocab_size": 2100}
    folder = models("llama", dtype="bfloat16", tie_word_embeddings=True, **shape)
    engine = on_gpu(folder, threads=3)
    embedding = read_tensors(folder)[EMBEDDING]
    engine.start(partial=True)
    for name in EMBEDDING, HEAD:
        with on_device({name: embedding}) as tensors:
            engine.update_structs(tensors)
    engine.sleep(1)
    engine.finish("b")
    engine.wake()
    np.testing.assert_array_equal(engine.read(EMBEDDING), embedding)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_trainers_tensors_are_taken_from_the_gpu(model_a, model_b, tensors_b, on_gpu, ranks):
    engine = on_gpu(model_a, ranks=ranks)
    with on_device(tensors_b) as tensors:
        before = None if REAL else counts()
        engine.update_structs(tensors, "b")
        if not REAL and ranks == 1:
            assert counts().bytes_to_host == before.bytes_to_host
        room = c_void_p(tensors[0].data), c_size_t(tensors[0].bytes)
        with refused(Status.INVALID, "host's memory"):
            call("berth_tensor_read", engine.handle, tensors[0].name, 0, *room)
    assert engine.digest() == cpu_digest(model_b)


@pytest.mark.parametrize("name", ["fp8 block", "ct w4a16", "gptq", "awq"])
def test_a_checkpoints_codes_and_scales_stay_on_the_gpu(quantized, on_gpu, name):
    a, b = (quantized(name, seed) for seed in (0, 1))
    engine = on_gpu(a.folder, ranks=1)
    checked = [array for key, array in b.tensors.items() if key.endswith(("qzeros", "g_idx"))]
    with on_device(b.tensors) as tensors:
        before = None if REAL else counts()
        engine.update_structs(tensors, "b")
        if not REAL:
            fetched = counts().bytes_to_host - before.bytes_to_host
            assert fetched == sum(array.nbytes for array in checked)
    assert engine.digest() == cpu_digest(b.folder)


def test_a_trainers_tensors_may_be_on_another_gpu(quantized, on_gpu):
    if not REAL:
        set_gpus(2)
    elif libraries()[0].cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    a, b = (quantized("awq", seed) for seed in (0, 1))
    engine = on_gpu(a.folder, ranks=1)
    with on_device(b.tensors, 1) as tensors:
        engine.update_structs(tensors)
    assert engine.digest() == cpu_digest(b.folder)


class CudaTensor:
    """What DLPack shows of a tensor on the stand-in's GPU. A part of it comes from the host."""

    def __init__(self, array, address):
        self.array, self.shape = array, array.shape
        self.__array_interface__ = array.__array_interface__ | {"data": (address, False)}

    def __dlpack_device__(self):
        return {"cuda": 2, "rocm": 10}[device_name()], 0

    def __dlpack__(self, **request):
        return np.asarray(self).__dlpack__(**request)

    def __getitem__(self, index):
        return self.array[index]


def test_the_package_passes_a_cuda_tensor_as_it_is(model_a, tensors_a, tensors_b, altered, gpu):
    head = widened(tensors_b[HEAD])
    flags = {"max_total_tokens": 64, "max_num_batched_tokens": 2}
    with LLM(model_a, device=device_name(), **flags) as llm, on_device({HEAD: head}) as (struct,):
        if REAL:
            llm.load_weights(
                {HEAD: libraries()[0].from_numpy(head).cuda().bfloat16()}, partial=True
            )
        else:
            before = counts()
            llm.load_weights({HEAD: CudaTensor(head, struct.data)}, "b", partial=True)
            assert counts().bytes_to_device - before.bytes_to_device == 1 + head.nbytes  # its own
        assert llm.digest() == cpu_digest(altered(model_a, tensors_a | {HEAD: tensors_b[HEAD]}))


def test_a_tied_head_and_a_formats_own_tensors_may_be_on_the_gpu_too(quantized, on_gpu):
    a, b = (quantized("gptq", seed, tie_word_embeddings=True) for seed in (0, 1))
    engine = on_gpu(a.folder)
    with on_device(b.tensors | {HEAD: a.tensors[EMBEDDING]}) as tensors:  # noqa: SIM117
        with refused(Status.INVALID, "tied"):
            engine.update_structs(tensors)
    with on_device(b.tensors | {HEAD: b.tensors[EMBEDDING]}) as tensors:
        engine.update_structs(tensors)
    assert engine.digest() == cpu_digest(b.folder)


@pytest.mark.parametrize("quantization", [0, ON_WRITE["int8"]])
def test_a_tied_head_is_compared_on_the_gpu(models, on_gpu, quantization):
    a, b = (models(seed=seed, tie_word_embeddings=True, num_hidden_layers=1) for seed in (0, 1))
    engine = on_gpu(a, ranks=1, quantization=quantization)
    old, new = (read_tensors(folder)[EMBEDDING] for folder in (a, b))

    def update(*buckets):
        engine.start(partial=True)
        for bucket in buckets:
            with on_device(bucket) as tensors:
                engine.update_structs(tensors)
        engine.sleep(1)
        engine.finish("b")

    before = None if REAL else counts()
    with on_device({HEAD: old}) as tensors:
        engine.update_structs(tensors, "a", partial=True)
    with on_device({HEAD: widened(new), EMBEDDING: new}) as tensors:
        engine.update_structs(tensors, "b", partial=True)
    if not REAL:
        assert counts().bytes_to_host - before.bytes_to_host <= 4 * 8
    update({HEAD: old}, {EMBEDDING: old})
    with refused(Status.CONFLICT, "tied"):
        update({EMBEDDING: new}, {HEAD: new[::-1].copy()})


def test_a_nan_fails_the_update_and_not_the_gpu(model_a, tensors_a, on_gpu):
    engine = on_gpu(model_a)
    with refused(Status.INVALID, HEAD, "NaN"):
        engine.patch({HEAD: spoiled(tensors_a[HEAD])})
    assert condition(engine) == (State.INCOMPLETE, "default", 1)
    engine.patch({HEAD: tensors_a[HEAD]})
    assert engine.digest() == cpu_digest(model_a)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_floats_are_served_as_bfloat16_with_a_line_that_says_so(
    models, on_gpu, command, dtype
):
    folder = models(dtype=dtype, num_hidden_layers=1)
    engine = on_gpu(folder)
    assert (engine.info.dtype, engine.digest()) == (Dtype.BFLOAT16, cpu_digest(folder))
    flags = "--device", device_name(), "--max-total-tokens", 64, "--max-num-batched-tokens", 8
    said = command("run", folder, "-p", "a", "--max-tokens", 1, *flags).stderr
    assert f"the checkpoint's {dtype} weights are served as bfloat16" in said


REFUSALS = {
    "bfloat16": {"dtype": Dtype.FLOAT16},
    "float16 or bfloat16": {"kv_dtype": Dtype.FLOAT32},
    "avx2": {"kernels": "avx2"},
}


@pytest.mark.parametrize("word", REFUSALS)
def test_what_a_gpu_cannot_run_is_refused_by_name(model_a, gpu, word):
    with refused(Status.UNSUPPORTED, word):
        inspect(model_a, **ON_GPU | REFUSALS[word])


@pytest.mark.stand_in
def test_kv_gets_what_the_weights_leave_of_the_share(model_a, gpu):
    set_gpus(1, 2 * GIB)
    options = ON_GPU | {"max_num_seqs": 4096, "max_batch_tokens": 4096, "threads": 1}
    for share in (0.9, 0.6):
        info = inspect(model_a, gpu_memory_utilization=share, **options)
        left = share * 2 * GIB - info.weights_bytes - info.kv_bytes - info.scratch_bytes
        assert GIB <= left < 1.001 * GIB  # for the driver
    with refused(Status.NO_MEMORY, "gpu_memory_utilization"):
        Engine(model_a, gpu_memory_utilization=0.5, ranks=1, **options)
    with refused(Status.INVALID, "gpu_memory_utilization"):
        inspect(model_a, gpu_memory_utilization=1.5, **options)


def test_auto_stays_on_the_cpu_even_with_a_gpu(model_a, command):
    assert json.loads(command("inspect", model_a, "--json").stdout)["device"] == "cpu"
    found = command("inspect", model_a, "--device", device_name(), "--json").stdout
    assert json.loads(found)["device"] == device_name()


@pytest.mark.parametrize("device", ["cuda", "rocm"])
def test_a_device_without_a_gpu_is_a_plain_error(model_a, monkeypatch, device):
    monkeypatch.setitem(ENVIRONMENT, "CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setitem(ENVIRONMENT, "HIP_VISIBLE_DEVICES", "-1")
    said = berth("run", model_a, "--device", device, "-p", "a", expect=1).stderr
    assert said.startswith(f"berth: device {device}") and said.count("\n") == 1


@on_one_card("h100")
def test_constrained_samples_have_the_same_bits_beside_those_that_run_ahead(model_a, on_gpu):
    engine, options = on_gpu(model_a), {"temperature": 1, "seed": 1}
    cases = [{"max_tokens": 3, "structured_outputs": '{"regex": "[ab]+"}'}, {"max_tokens": 5}]
    requests = [engine.submit([1, 2], **options, **case) for case in cases]
    together = [request.result() for request in requests]
    assert together == [engine.submit([1, 2], **options, **case).result() for case in cases]
    assert together[0].text and set(together[0].text) <= set("ab")
