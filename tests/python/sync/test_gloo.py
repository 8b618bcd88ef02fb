"""Weights by real gloo, through the Python package's relay."""

import contextlib
from pathlib import Path

import pytest
import torch
from support.checkpoints import NORM, buckets
from support.server import eventually
from support.weight_senders import (
    WITH_RELAY,
    GlooTrainer,
    checksum,
    condition,
    fails,
    flattened,
    joined,
    succeeds,
)

# A sanitizer that this process has preloaded is no use to the relay.
pytestmark = pytest.mark.unsanitized


def relays(server):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(path.read_text().rpartition(")")[2].split()[1]) == server.pids()[0]:
                found.append(path)
    return found


def test_buckets_arrive_a_refused_one_is_discarded_and_a_death_is_named(serve, tiny, new, newer):
    server = serve(tiny, "--tensor-parallel-size", 2, environment=WITH_RELAY)
    first, *rest = buckets(new.tensors, 8)
    with joined(GlooTrainer(server)) as trainer:
        for tensors, fields, words in [
            (new.tensors | {NORM: torch.ones(3)}, {}, "has the shape [3]"),
            (new.tensors, {"weight_version": ""}, "printable"),
        ]:
            call = trainer.announce(tensors, **fields)
            for tensor in tensors.values():
                trainer.group.broadcast(tensor, 0).wait()
            fails(call.response(), 400, words)
        assert condition(server) == ("serving", "default")
        server.post("/pause_generation", {})
        succeeds(trainer.update(first, [flattened(first)], load_format="flattened_bucket"))
        for bucket in rest:
            succeeds(trainer.update(bucket, abort_all_requests=True))
        server.post("/continue_generation", {})
        assert checksum(server) == new.checksum

        server.post("/begin_weight_update", {})
        call = trainer.announce(newer.tensors)
        trainer.group.broadcast(next(iter(newer.tensors.values())), 0).wait()
    fails(call.response(), 400, "the trainer has died")
    fails(server.request("POST", "/end_weight_update", {}), 409, "the trainer has died")
    assert (checksum(server), relays(server)) == (new.checksum, [])


@pytest.mark.slow
def test_other_counts_and_a_stall_are_named(serve, tiny, new):
    server = serve(tiny, "--update-timeout", 4, environment=WITH_RELAY)
    norm = {NORM: new.tensors[NORM]}
    for sent, words in [
        ([norm[NORM][:40]], "other counts"),
        ([norm[NORM].repeat(2)], "other counts"),
        ([], "after 4 seconds"),
    ]:
        with joined(GlooTrainer(server)) as trainer:
            fails(trainer.update(norm, sent, partial=True), 400, words)
        assert (condition(server), relays(server)) == (("serving", "default"), [])


def test_leaving_the_group_ends_an_init_that_waits(serve, tiny):
    server = serve(tiny, environment=WITH_RELAY)
    with GlooTrainer(server) as trainer:
        body = trainer.init_body() | {"backend": "gloo"}
        call = server.send("POST", "/init_weights_update_group", body)
        eventually(lambda: relays(server))
        server.post("/destroy_weights_update_group", {})
        fails(call.response(), 409, "another call has left")
    assert relays(server) == []


def test_the_bare_command_says_how_to_get_gloo(shared_server):
    with GlooTrainer(shared_server) as trainer:
        body = trainer.init_body() | {"backend": "gloo"}
        response = shared_server.request("POST", "/init_weights_update_group", body)
    fails(response, 400, "the Python package's `berth serve`")
