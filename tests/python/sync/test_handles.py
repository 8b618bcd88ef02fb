"""Weights by CUDA IPC: every sender's pickles, what is done with their handles, and bad ones."""

import base64
import os
import pickle

import pytest
import torch
from support.checkpoints import NORM, buckets, fused, read_tensors
from support.trainer_gpu import Shared, uuid_of
from support.weight_senders import (
    LocalSerializedTensor,
    by_gpu,
    checksum,
    checksum_of,
    condition,
    encoded,
    fails,
    flattened,
    from_handles,
    from_tensor,
    gpu_server,
    ipc_chunks,
    listing,
    sglang_bucket,
    sglang_tensor,
    succeeds,
    to_torch,
    update,
)

pytestmark = pytest.mark.stand_in


def split_experts(tensors):
    """As colocated slime does: the rest to every rank, and then each expert to one."""
    experts = {name: each for name, each in tensors.items() if ".experts." in name}
    odd = {name: each for name, each in experts.items() if name.split(".")[5] in "13"}
    even = {name: each for name, each in experts.items() if name not in odd}
    return {name: each for name, each in tensors.items() if name not in experts}, odd, even


def test_experts_that_one_rank_is_given_reach_their_owners(two, exporter, new):
    rest, odd, even = split_experts(new.tensors)
    *some, last = buckets(even, 4)
    two.post("/pause_generation", {})
    for shares in [rest, rest], [odd, some[0]], [{}, last]:
        pickled = [sglang_bucket(exporter, share, gpu) for gpu, share in enumerate(shares)]
        succeeds(from_tensor(two, pickled, load_format="flattened_bucket", weight_version="7"))
        assert exporter.unreleased() == 0
        placed = two.get("/berth/experts")["physical_to_logical_map"][0]
        two.post("/berth/experts", {"physical_to_logical_map": [placed[1:] + placed[:1]]})
    two.post("/continue_generation", {})
    assert (checksum(two), condition(two)) == (new.checksum, ("serving", "7"))


def test_a_pickle_goes_to_the_rank_on_its_gpu_whatever_its_place(two, exporter, new):
    tensors = to_torch(fused(new.arrays))
    succeeds(from_tensor(two, [[(k, sglang_tensor(exporter, v, 1)) for k, v in tensors.items()]]))
    assert (checksum(two), exporter.unreleased()) == (new.checksum, 0)


def test_verl_nests_a_pickle_for_each_rank(two, exporter, new):
    def nested(tensor):
        shared = [Shared(exporter.arguments(tensor, gpu)) for gpu in (0, 1)]
        return LocalSerializedTensor([pickle.dumps(each, protocol=4) for each in shared])

    named = [(name, nested(tensor)) for name, tensor in new.tensors.items()]
    succeeds(from_tensor(two, [named, named]))
    assert (checksum(two), exporter.unreleased()) == (new.checksum, 0)


def test_vllm_gives_a_handle_for_each_tensor_and_other_engines_keep_theirs(two, exporter, new):
    two.post("/init_weight_transfer_engine", {"init_info": {"packed": False}})
    handles = [by_gpu(exporter, each, [0, 1, 5]) for each in new.tensors.values()]
    with update(two):
        succeeds(from_handles(two, new.tensors, handles, last=False))
    assert (checksum(two), exporter.unreleased()) == (new.checksum, len(handles))


def test_skyrl_and_older_vllm_fill_a_buffer_for_each_call(two, exporter, new):
    first, second = buckets(new.tensors, len(new.tensors) // 2 + 1)
    with update(two):
        sizes = [each.nbytes for each in first.values()]
        handles = by_gpu(exporter, torch.cat([flattened(first), flattened(second)]), [0, 1])
        succeeds(from_handles(two, first, handles, tensor_sizes=sizes))
        handles = by_gpu(exporter, flattened(second).view(torch.bfloat16), [0, 1])
        handles = {gpu: (torch.Tensor, arguments) for gpu, arguments in handles.items()}
        info = listing(second) | {"sizes": [each.numel() for each in second.values()]}
        info["ipc_handles_pickled"] = encoded(handles)
        body = {"method": "update_weights_ipc", "kwargs": {"update_info": info}}
        two.post("/collective_rpc", body)
    assert (checksum(two), exporter.unreleased()) == (new.checksum, 0)


@pytest.mark.parametrize("size", [1504, 30_000, 2**30])
def test_chunks_cut_tensors_from_one_call_to_the_next(two, exporter, new, size):
    tensors = {"mtp.odd": torch.ones(5, dtype=torch.uint8)} | to_torch(fused(new.arrays))
    with update(two):
        for response in ipc_chunks(two, exporter, tensors, size, [0, 1]):
            succeeds(response)
    assert (checksum(two), exporter.unreleased()) == (new.checksum, 0)


def test_a_finish_before_a_tensors_last_chunk_publishes_nothing(one, exporter, new):
    """Every tensor has been begun by then."""
    tensors = dict(sorted(new.tensors.items(), key=lambda item: item[1].nbytes))
    size = sum(each.nbytes for each in tensors.values()) - 4096
    one.post("/start_weight_update", {})
    calls = ipc_chunks(one, exporter, tensors, size, [0])
    succeeds(next(calls))
    fails(one.request("POST", "/weights_checker", {}), 409, "can't be read")
    fails(one.request("POST", "/finish_weight_update", {}), 409, "before the last chunk")
    assert condition(one)[0] == "incomplete"
    one.post("/start_weight_update", {})
    fails(next(calls), 409, "another update")
    assert exporter.unreleased() == 0


def test_a_tensor_is_read_only_when_its_event_has_passed(one, exporter, new):
    event, whole = exporter.new_file(b""), flattened(new.tensors)
    bucket = sglang_bucket(exporter, new.tensors, 0)
    bucket["flattened_tensor"] = Shared(exporter.arguments(torch.zeros_like(whole), event=event))
    body = {"serialized_named_tensors": [encoded(bucket)]}
    call = one.send("POST", "/update_weights_from_tensor", body)
    for _ in range(20):  # each takes a turn of the engine's loop
        one.post("/flush_cache")
    exporter.fill(whole, exporter.files[-1])
    event.write_bytes(b"passed")
    succeeds(call.response())
    assert checksum(one) == new.checksum


@pytest.mark.slow
def test_quantized_tensors_pass_between_processes(quantized, exporter):
    shape = {"num_hidden_layers": 1, "num_experts": 4, "mlp_only_layers": []}
    first, second = (quantized("gptq", seed=seed, **shape).folder for seed in (0, 1))
    with gpu_server(first, ranks=2, by_mpi=True) as server, gpu_server(second) as fresh:
        bucket = sglang_bucket(exporter, to_torch(read_tensors(second)), 0)
        succeeds(from_tensor(server, [sglang_bucket(exporter, {}, 0), bucket]))
        assert checksum(server) == checksum(fresh)


# ---- Refusals

HANDLE, STORAGE_BYTES, STORAGE_OFFSET, COUNTER_FILE, COUNTER_INDEX = 7, 8, 9, 11, 12


@pytest.mark.parametrize(
    ("index", "value", "words"),
    [
        (HANDLE, b"\3e" + bytes(100), "expandable_segments:False"),
        (HANDLE, b"\3c" + bytes(64), "can't be opened on GPU 0"),
        (HANDLE, b"\3c", "of no known kind"),
        (STORAGE_OFFSET, 2**40, "of the trainer's allocation"),
        (STORAGE_BYTES, 8, "runs past the 8 bytes"),
        (2, (2,), "not contiguous"),
        (1, torch.Size([63]), "has the shape [63]"),
    ],
)
def test_a_bad_tensor_is_refused_and_released(one, exporter, new, index, value, words):
    before = condition(one)
    arguments = exporter.arguments(new.tensors[NORM])
    arguments[index] = value
    fails(from_tensor(one, [[(NORM, Shared(arguments))]], partial=True), 400, words)
    assert (condition(one), exporter.unreleased()) == (before, 0)


def test_only_a_file_of_counters_is_written(one, exporter, new):
    def send(file, index=0):
        arguments = exporter.arguments(new.tensors[NORM])
        arguments[COUNTER_FILE], arguments[COUNTER_INDEX] = file, index
        return from_tensor(one, [[(NORM, Shared(arguments))]], partial=True)

    ones = (1).to_bytes(8, "little") * 10008
    other = exporter.new_file(ones)
    fails(send(f"/{other.name}".encode()), 400, "PyTorch's are in /torch_")
    fails(send(exporter.counter_file, 10000), 400, "number 10000")
    tensor = exporter.new_file(ones * 2).rename(other.with_name(f"torch_{os.getpid()}_0_77"))
    exporter.files.append(tensor)
    succeeds(send(f"/{tensor.name}".encode()))
    assert (other.read_bytes(), tensor.read_bytes()) == (ones, ones * 2)


def test_ranks_must_agree_on_a_tensor_and_be_on_its_gpu(two, exporter, new):
    norm = new.tensors[NORM]
    unlike = [[(NORM, sglang_tensor(exporter, each, i))] for i, each in enumerate([norm, norm[1:]])]
    fails(from_tensor(two, unlike, partial=True), 400, "one shape or dtype for rank 0")
    fails(from_tensor(two, [unlike[0] * 2], partial=True), 400, "given twice")
    twice = {key: values * 2 for key, values in listing({NORM: norm}).items()}
    twice["ipc_handles_pickled"] = encoded(
        [by_gpu(exporter, each, [0, 1]) for each in (norm, -norm)]
    )
    fails(two.request("POST", "/update_weights", {"update_info": twice}), 400, "given twice")
    fails(from_tensor(two, [[(NORM, sglang_tensor(exporter, norm, 7))]]), 400, uuid_of(7))
    fails(from_handles(two, {NORM: norm}, [by_gpu(exporter, norm, [7])]), 400, "the same GPUs")


def test_a_pickle_is_never_run(one, tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    fails(from_tensor(one, [[(NORM, Maker())]]), 400, "does not hold a CUDA tensor")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"N" + b"\x85" * 33 + b".", "nested too deeply"),
        (b"(" * 33, "nested too deeply"),
        (b"Nr\xff\xff\xff\x7f.", "memo out of order"),
        (b"N" + b"\x94" * (2**21 + 1), "too large a memo"),
        (b"N\x94" + b"h\0" * 2**22, "too many values"),
        (b"h\0.", "not in its memo"),
        (b"X\xff\xff\xff\xff", "cut short"),
        (b"]\x94h\0a.", "does not hold a CUDA tensor"),
        (b"Pid\n.", "an opcode"),
        (b"", "is empty"),
        (pickle.dumps([("w", torch.ones(2))]), "not shared by CUDA IPC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pickle_past_a_limit_is_refused(one, data, words):
    body = {"serialized_named_tensors": [base64.b64encode(data).decode()]}
    fails(one.request("POST", "/update_weights_from_tensor", body), 400, words)


def test_an_engine_on_the_cpu_refuses_handles(shared_server, model_a):
    fails(from_tensor(shared_server, [[]]), 400, "needs an engine on a GPU")
    assert checksum(shared_server) == checksum_of(model_a)
