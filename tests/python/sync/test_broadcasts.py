"""Weights by NCCL's broadcast: every rendezvous and framing, and all that can come between."""

import contextlib

import numpy as np
import pytest
import torch
from support.checkpoints import EMBEDDING, HEAD, NORM, buckets, fused, read_tensors, without
from support.weight_senders import (
    PrimeTrainer,
    TorchTrainer,
    VllmTrainer,
    checksum,
    checksum_of,
    condition,
    fails,
    flattened,
    gpu_server,
    joined,
    listing,
    logprobs,
    packed_buckets,
    packed_chunks,
    succeeds,
    to_torch,
    update,
)

pytestmark = pytest.mark.stand_in


def chunks_of(tensors, size):
    return [chunk for chunk, _ in packed_chunks(tensors, size)]


# ---- Framings


def test_vllm_sends_one_by_one_and_then_repeats_its_list(two, new, newer):
    with joined(VllmTrainer(two)) as trainer:
        with update(two, "1"):
            succeeds(trainer.update(new.tensors))
        assert (checksum(two), condition(two)) == (new.checksum, ("serving", "1"))
        with update(two, "2"):
            succeeds(trainer.update({}, newer.tensors.values()))
    assert checksum(two) == newer.checksum


@pytest.mark.parametrize("size", [1000, 30_001, 2**30])
def test_chunks_cut_through_rows_and_fused_experts(two, new, size):
    """The odd tensor is one that the model skips, and leaves padding behind it."""
    tensors = {"mtp.odd": torch.ones(5, dtype=torch.uint8)} | to_torch(fused(new.arrays))
    with joined(VllmTrainer(two), packed=True, packed_buffer_size_bytes=size) as trainer:
        succeeds(trainer.update(tensors, chunks_of(tensors, size)))
    assert checksum(two) == new.checksum


def test_packed_in_the_call_means_the_older_layout(one, new):
    with joined(VllmTrainer(one), by_id=True) as trainer:
        sent = packed_buckets(new.tensors, 9000)
        succeeds(trainer.update(new.tensors, sent, packed=True, packed_buffer_size_bytes=9000))
        assert len(trainer.nccl.sizes) > 3
    assert checksum(one) == new.checksum


def test_pipeline_stages_are_senders_in_one_vllm_group(two, new):
    with joined(VllmTrainer(two, senders=2)) as trainer, update(two):
        for src, stage in enumerate(buckets(new.tensors, len(new.tensors) // 2 + 1)):
            succeeds(trainer.update(stage, src=src))
    assert checksum(two) == new.checksum


def test_skyrl_goes_through_collective_rpc(two, new):
    info = listing(new.tensors) | {"packed": True}
    body = {"method": "update_weights_nccl", "kwargs": {"update_info": info}}
    with joined(VllmTrainer(two)) as trainer:
        two.post("/collective_rpc", {"method": "skyrl_start_weight_update", "kwargs": {}})
        succeeds(trainer.send("/collective_rpc", body, [flattened(new.tensors)]))
        assert condition(two)[0] == "updating"
        two.post("/collective_rpc", {"method": "skyrl_finish_weight_update"})
    assert (checksum(two), condition(two)[0]) == (new.checksum, "serving")


def test_prime_rl_describes_its_layers_in_broadcasts(two, new, newer, tiny):
    tensors = new.tensors | {NORM: new.tensors[NORM].float()}
    with joined(PrimeTrainer(two)) as trainer:
        two.post("/pause?mode=keep&clear_cache=false")
        succeeds(trainer.update(buckets(tensors, 9)))
        two.post("/resume")
        assert (checksum(two), condition(two)[0]) == (new.checksum, "serving")
        before = condition(two)
        wrong = [{NORM: torch.ones(3)}, newer.tensors]
        fails(trainer.update(wrong), 400, NORM, "shape")
        assert (checksum(two), condition(two)) == (new.checksum, before)
        fails(trainer.update([without(newer.tensors, NORM)]), 409, NORM)
        succeeds(trainer.update([newer.tensors]))
    assert checksum(two) == newer.checksum
    two.post("/shutdown_weight_transfer_engine")
    two.post("/update_weights", {"weight_dir": str(tiny)})
    assert checksum(two) == checksum_of(tiny)


@pytest.mark.parametrize("backend", ["old", "nccl2"])
def test_sglang_takes_buckets_while_paused(two, new, backend):
    first, *rest = buckets(new.tensors, 8)
    with joined(TorchTrainer(two, backend=backend)) as trainer:
        two.post("/pause_generation", {})
        fields = {"weight_version": backend}
        succeeds(
            trainer.update(first, [flattened(first)], load_format="flattened_bucket", **fields)
        )
        for bucket in rest:
            succeeds(trainer.update(bucket, **fields))
        two.post("/post_process_weights", {"post_process_quantization": True})
        two.post("/continue_generation", {})
        two.post("/destroy_weights_update_group", {})
    assert (checksum(two), condition(two)) == (new.checksum, ("serving", backend))


def test_two_groups_receive_at_once_and_experts_move_meanwhile(two, new):
    halves = buckets(new.tensors, len(new.tensors) // 2 + 1)
    with joined(TorchTrainer(two, "pp_0")) as first, joined(TorchTrainer(two, "pp_1")) as second:
        assert two.post("/begin_weight_update", {"selector": "all"})["success"]
        waiting = first.announce(halves[0], weight_version="both")
        succeeds(second.update(halves[1], weight_version="both"))
        before = two.get("/berth/experts")["physical_to_logical_map"]
        two.post("/berth/experts", {"physical_to_logical_map": [before[0][::-1]]})
        for tensor in halves[0].values():
            first.nccl.broadcast(tensor)
        succeeds(waiting.response())
        assert two.post("/end_weight_update", {})["success"]
    assert (checksum(two), condition(two)) == (new.checksum, ("serving", "both"))


@pytest.mark.slow
def test_ranks_under_mpirun_answer_as_a_fresh_start(tiny, new, altered):
    config = '{"backend": "nccl", "packed_layout": "buckets"}'
    with (
        gpu_server(tiny, "--weight-transfer-config", config, ranks=2, by_mpi=True) as live,
        joined(VllmTrainer(live), packed=True, packed_buffer_size_bytes=5000) as trainer,
        gpu_server(altered(tiny, new.arrays)) as fresh,
    ):
        succeeds(trainer.update(new.tensors, packed_buckets(new.tensors, 5000)))
        assert logprobs(live, 1) == logprobs(fresh, 1)
        assert checksum(live) == new.checksum


@pytest.mark.slow
def test_a_tied_head_must_equal_its_embedding_across_chunks(models):
    shape = {"num_hidden_layers": 1, "num_experts": 4, "tie_word_embeddings": True}
    first, second = (models(seed=seed, dtype="bfloat16", **shape) for seed in (0, 1))
    tensors = to_torch(read_tensors(second))
    with (
        gpu_server(first) as server,
        joined(VllmTrainer(server), packed=True, packed_buffer_size_bytes=20_000) as trainer,
    ):
        untied = tensors | {HEAD: -tensors[EMBEDDING]}
        fails(trainer.update(untied, chunks_of(untied, 20_000)), 409, "must be equal")
        tied = tensors | {HEAD: tensors[EMBEDDING]}
        succeeds(trainer.update(tied, chunks_of(tied, 20_000)))
        assert checksum(server) == checksum_of(second)


# ---- Refusals: the sender's broadcasts all return, and the group stays in step


@pytest.mark.parametrize(
    ("extra", "fields", "words"),
    [
        ({"model.unknown.weight": torch.ones(7)}, {}, "is not a tensor of this"),
        ({NORM: torch.ones(64, dtype=torch.float64)}, {}, "is F64"),
        ({}, {"weight_version": "\n"}, "printable"),
        ({}, {"selector": "draft"}, "selector"),
    ],
)
def test_a_refused_bucket_is_received_and_discarded(two, new, extra, fields, words):
    before, tensors = (checksum(two), condition(two)), new.tensors | extra
    with joined(TorchTrainer(two)) as trainer:
        call = trainer.announce(tensors, **fields)
        for tensor in tensors.values():
            trainer.nccl.broadcast(tensor)
        fails(call.response(), 400, words)
        assert (checksum(two), condition(two)) == before
        succeeds(trainer.update(new.tensors))
    assert checksum(two) == new.checksum


def test_a_part_that_fails_midway_publishes_no_mix(two, new):
    spoiled = new.tensors | {EMBEDDING: new.tensors[EMBEDDING] * np.inf}
    with joined(VllmTrainer(two), packed=True, packed_buffer_size_bytes=8192) as trainer:
        two.post("/start_weight_update", {})
        sent = chunks_of(spoiled, 8192)
        fails(trainer.update(spoiled, sent), 400, EMBEDDING, "NaN or infinity")
        fails(trainer.update(new.tensors, chunks_of(new.tensors, 8192)), 409, "has failed")
        assert len(trainer.nccl.sizes) == 2 * len(sent)
        fails(two.request("POST", "/finish_weight_update", {}), 409, "NaN or infinity")
        assert condition(two)[0] == "incomplete"
        with update(two):
            succeeds(trainer.update({}, chunks_of(new.tensors, 8192)))
    assert checksum(two) == new.checksum


@pytest.mark.parametrize(
    "body",
    [
        {"update_info": {"names": ["a"], "dtype_names": ["quaternion"], "shapes": [[1]]}},
        {"update_info": {"names": ["a"], "dtype_names": [], "shapes": [[1]]}},
        {"update_info": {"names": ["a"], "dtype_names": ["int8"], "shapes": [[2**40, 2**40]]}},
        {"update_info": {"src": 1}},
        b"{",
    ],
    ids=["dtype", "lengths", "huge", "src", "no JSON"],
)
def test_a_call_whose_broadcasts_are_unknown_ends_the_group(one, new, body):
    """They would be taken for the next call's."""
    with joined(VllmTrainer(one)) as trainer:
        assert one.request("POST", "/update_weights", body).status == 400
        fails(trainer.update(new.tensors), 409, "init call again")
    assert condition(one)[0] == "serving"


# ---- Trainers that fail


def test_another_nccl_version_is_named(two, new):
    with VllmTrainer(two, version=23203) as trainer:
        fails(trainer.init(), 400, "NCCL 2.30.7", "23203", "--nccl-library")
    with joined(TorchTrainer(two, version=23203)) as trainer:
        fails(trainer.update(new.tensors), 400, "same NCCL version")
    assert condition(two)[0] == "serving"


def test_other_counts_fail_the_update(two, new):
    with joined(VllmTrainer(two), packed=True, packed_buffer_size_bytes=9000) as trainer:
        response = trainer.update(new.tensors, packed_buckets(new.tensors, 9000))
    fails(response, 400, "instead of 8992")
    assert condition(two)[0] == "serving"


def test_a_trainer_dies_and_its_successor_starts_again(two, new, newer):
    first, second = buckets(new.tensors, len(new.tensors) // 2 + 1)
    with joined(TorchTrainer(two)) as trainer:
        two.post("/begin_weight_update", {})
        succeeds(trainer.update(first))
        call = trainer.announce(second)
        trainer.nccl.broadcast(next(iter(second.values())))
    fails(call.response(), 400, "the trainer has died")
    assert condition(two)[0] == "incomplete"
    with joined(TorchTrainer(two)) as trainer:  # which dies between two calls
        two.post("/begin_weight_update", {})
        succeeds(trainer.update(first))
    with joined(TorchTrainer(two)) as trainer, update(two):
        succeeds(trainer.update(newer.tensors))
    assert checksum(two) == newer.checksum


def test_each_wait_ends_in_the_stated_time_and_says_what_it_was_for(tiny, new):
    with gpu_server(tiny, "--update-timeout", 3) as server, contextlib.ExitStack() as stack:
        absent, idless, stalled = (
            stack.enter_context(TorchTrainer(server, name)) for name in "abc"
        )
        never_met = server.send("POST", "/init_weights_update_group", absent.init_body())
        succeeds(idless.init())
        succeeds(stalled.init())
        server.post("/begin_weight_update", {})
        never_sent = stalled.announce(new.tensors)
        body = listing(new.tensors, "dtypes") | {"group_name": "b"}
        never_formed = server.send("POST", "/update_weights_from_distributed", body)
        fails(never_met.response(), 400, "after 3 seconds", f"port {absent.port}, has not answered")
        fails(never_sent.response(), 400, "after 3 seconds", "has stalled, or sends other counts")
        fails(never_formed.response(), 400, "after 3 seconds", "no NCCL id for the group b")
        assert condition(server) == ("serving", "default")


@contextlib.contextmanager
def in_the_middle(server, tensors):
    """Of a call whose first chunks have been written. Gives the rest of them."""
    with joined(VllmTrainer(server), packed=True, packed_buffer_size_bytes=8192) as trainer:
        server.post("/start_weight_update", {})
        call = server.send("POST", "/update_weights", {"update_info": listing(tensors)})
        chunks = chunks_of(tensors, 8192)
        for chunk in chunks[:4]:
            trainer.nccl.broadcast(chunk)
        yield trainer.nccl, call, chunks[4:]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/berth/abandon_update", "was abandoned"), ("/sleep?level=2", "were dropped")],
)
def test_an_update_that_ends_in_a_receive_still_takes_the_rest(two, new, path, cause):
    with in_the_middle(two, new.tensors) as (nccl, call, rest):
        two.post(path, {})
        for chunk in rest:
            nccl.broadcast(chunk)
        fails(call.response(), 409, cause)
    assert two.request("POST", "/finish_weight_update", {}).status == 409
    assert two.status()["missing_tensors"] > 0


def test_a_light_sleep_in_a_receive_loses_nothing(two, new):
    with in_the_middle(two, new.tensors) as (nccl, call, rest):
        two.post("/sleep?level=1")
        for chunk in rest:
            nccl.broadcast(chunk)
        succeeds(call.response())
    two.post("/finish_weight_update", {})
    two.post("/wake_up")
    assert checksum(two) == new.checksum


def test_a_call_whose_client_hangs_up_is_still_carried_out(two, new):
    """The trainer may well be alive, and waiting in its next broadcast."""
    with in_the_middle(two, new.tensors) as (nccl, call, rest):
        call.hang_up()
        two.get("/health")
        for chunk in rest:
            nccl.broadcast(chunk)
        two.post("/finish_weight_update", {})
    assert checksum(two) == new.checksum


def test_a_new_init_ends_the_call_that_the_old_trainer_left_waiting(two, new, newer):
    with in_the_middle(two, new.tensors) as (_, call, _), joined(VllmTrainer(two)) as trainer:
        fails(call.response(), 409, "joined it anew")
        with update(two):
            succeeds(trainer.update(newer.tensors))
    assert checksum(two) == newer.checksum


def test_a_shutdown_does_not_wait_for_a_stalled_trainer(tiny, new):
    server = gpu_server(tiny, "--shutdown-timeout", 0)
    with server, in_the_middle(server, new.tensors) as (_, call, _):
        server.stop()
        call.hang_up()


# ---- Inits that are refused


def test_an_engine_on_the_cpu_refuses_nccl_and_lets_the_trainer_hear_it(shared_server):
    with TorchTrainer(shared_server) as trainer:
        fails(trainer.init(), 400, "needs an engine on a GPU", "gloo")


def test_a_group_with_several_ids_names_the_remedy(one, new):
    with joined(TorchTrainer(one, "wide")) as trainer:
        trainer.group_store().set("wide/nccl_storekey_0_0", trainer.nccl.id)
        body = listing(new.tensors, "dtypes") | {"group_name": "wide"}
        response = one.request("POST", "/update_weights_from_distributed", body)
    fails(response, 400, "TORCH_NCCL_RANKS_PER_ROOT")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"world_size": 2}, "2 ranks must fit"),
        ({"rank_offset": 0}, "the sender comes first"),
        ({"master_port": "80x"}, "master_port"),
        ({"master_address": ""}, "the trainer's address"),
        ({"group_name": "g" * 128}, "a group's name"),
        ({"backend": "mpi"}, "nccl, gloo"),
    ],
)
def test_a_bad_init_dials_nobody(two, change, words):
    with TorchTrainer(two) as trainer:
        trainer.socket.listen()
        trainer.socket.setblocking(False)
        body = trainer.init_body() | change
        fails(two.request("POST", "/init_weights_update_group", body), 400, words)
        with pytest.raises(BlockingIOError):
            trainer.socket.accept()
