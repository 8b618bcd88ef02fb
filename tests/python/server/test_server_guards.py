"""What keeps the server right when calls are refused, crowd each other, or come at a bad time."""

import contextlib
import re
import secrets
import select
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkpoints import NORM, WEIGHTS_FILE
from support.rollouts import (
    LONGEST,
    ROOMY,
    answers,
    begin_upload,
    condition,
    endless,
    expected,
    finish_of,
    generation,
    queued,
    refusal,
    requests_in,
    safetensors,
)
from support.server import Call, eventually

ADMIN = {"Authorization": "Bearer admin"}


@contextlib.contextmanager
def crowd(server, method, path, headers=None):
    """Calls whose bodies never come, and so many that the next one is refused."""
    unsent = {"Content-Length": "1"} | (headers or {})
    calls = [server.send(method, path, None, unsent) for _ in range(128)]
    try:
        while server.request(method, path, None, headers).status != 429:
            calls.append(server.send(method, path, None, unsent))  # that may have had one's place
            assert len(calls) < 256
        yield
    finally:
        for call in calls:
            call.hang_up()


def test_a_part_that_the_server_refuses_fails_its_update(serve, model_a, tensors_b):
    server = serve(model_a, "--max-body-bytes", 1000)
    part = safetensors({NORM: tensors_b[NORM]})

    def finish_fails():
        finish = server.request("POST", "/finish_weight_update", {"weight_version": "b"})
        assert "was refused" in refusal(finish, 409)
        assert condition(server) == ("incomplete", "default")
        assert server.status()["missing_tensors"] == 1

    for path, body, status in [
        ("/update_weights", b"{}".ljust(1001), 413),
        ("/update_weights", b"{", 400),
        ("/update_weights", {"names": [NORM]}, 400),
        ("/collective_rpc", {"method": "reload_weights", "args": ["folder"]}, 400),
        ("/collective_rpc", {"method": "update_weights"}, 400),
        ("/update_weights_from_disk", {"model_path": ".", "load_format": "pt"}, 400),
    ]:
        server.post("/start_weight_update")
        server.post("/berth/weights", part)
        refusal(server.request("POST", path, body), status)
        finish_fails()

    server.post("/start_weight_update")
    server.post("/berth/weights", part)
    with crowd(server, "POST", "/flush_cache"):
        refusal(server.request("POST", "/berth/weights", part), 429)
    eventually(lambda: server.request("POST", "/flush_cache").status == 200)
    finish_fails()


def test_an_earlier_refusal_or_a_stranger_s_fails_no_update(serve, model_a, tensors_b):
    server = serve(model_a, "--admin-api-key=admin", "--max-body-bytes", 1000)
    refusal(server.request("POST", "/update_weights", b"{}".ljust(1001), ADMIN), 413)
    server.send("POST", "/start_weight_update", None, ADMIN).result()
    refusal(server.request("POST", "/berth/weights", b"weights"), 401)
    server.send("POST", "/berth/weights", safetensors(tensors_b), ADMIN).result()
    server.send("POST", "/finish_weight_update", {"weight_version": "b"}, ADMIN).result()
    assert condition(server) == ("serving", "b")


def test_an_update_whose_shard_had_a_stale_key_publishes_nothing(serve, model_a, checkpoints):
    server = serve(model_a, "--admin-api-key=admin")
    update = server.send("POST", "/start_weight_update", None, ADMIN).result()["update"]
    for index, shard in enumerate(checkpoints[1].shards):
        key = {"Authorization": "Bearer stale"} if index == 2 else ADMIN
        sent = server.request("POST", f"/berth/weights?update={update}", safetensors(shard), key)
        assert sent.status == (401 if index == 2 else 200)
    body = {"weight_version": "b", "update": update}
    finish = server.request("POST", "/finish_weight_update", body, ADMIN)
    assert "whole model" in refusal(finish, 409)
    assert condition(server) == ("incomplete", "default")


def test_a_refusal_fails_only_the_update_that_its_call_names(serve, model_a, tensors_b):
    server = serve(model_a, "--max-body-bytes", 1000)
    update = server.post("/start_weight_update", {"partial": True})["update"]
    part = f"/berth/weights?update={update}", safetensors({NORM: tensors_b[NORM]})
    server.post(*part)
    for query in "", f"?update={update - 1}", "?update=none", f"?update={update}":
        server.post(*part)
        refusal(server.request("POST", f"/update_weights{query}", b"{}".ljust(1001)), 413)
    assert "--max-body-bytes" in refusal(server.request("POST", *part), 409)


def test_no_crowd_locks_out_the_calls_that_free_it(serve, model_a):
    server = serve(model_a, "--admin-api-key=admin")
    freeing = """/abort_requests /abort_request /resume /continue_generation /wake_up
    /resume_memory_occupation"""
    with crowd(server, "GET", "/berth/experts"):
        server.send("POST", "/pause", None, ADMIN).result()
        with crowd(server, "POST", "/flush_cache", ADMIN):
            for path in freeing.split():
                server.send("POST", path, {}, ADMIN).result()
    eventually(lambda: server.request("GET", "/berth/experts").status == 200)


@pytest.mark.parametrize(
    ("path", "key"),
    [("/update_weights_from_disk", "model_path"), ("/update_weights", "weight_dir")],
)
def test_a_whole_update_replaces_a_stale_one(serve, model_a, model_b, fresh_b, tmp_path, path, key):
    server = serve(model_a)
    content = (model_a / WEIGHTS_FILE).read_bytes()
    lone = begin_upload(server, content, 100_000)
    refusal(server.request("POST", path, {key: str(tmp_path)}), 400)
    lone.connection.send(content[100_000:])
    lone.result()

    for stale in "open", "failed":
        server.post("/start_weight_update")
        server.post("/berth/weights?weight_version=stale", content)
        if stale == "failed":
            refusal(server.request("POST", path, {}), 400)
            refusal(server.request("POST", "/berth/weights", content), 409)
        server.post(path, {key: str(model_b), "weight_version": stale})
        assert condition(server) == ("serving", stale)
        assert answers(server) == expected(fresh_b)
        server.post("/update_weight_version", {"new_version": "renamed"})
        refusal(server.request("POST", "/finish_weight_update"), 409)


BATCH_IDS = [str(number) for number in range(32)]


@pytest.mark.parametrize("abort", [{}, {"request_ids": BATCH_IDS}])
def test_an_abort_covers_a_batch_that_is_being_prepared(serve, long_model, abort):
    server = serve(long_model, *ROOMY)
    server.post("/pause")
    batch = generation([[1] * 30_000] * len(BATCH_IDS), rid=BATCH_IDS, return_logprob=False)
    call = server.send("POST", "/generate", batch)
    eventually(lambda: server.get("/v1/loads")["loads"][0]["num_total_reqs"])
    server.post("/abort_requests", abort)
    assert [finish_of(reply) for reply in call.result()] == ["abort"] * len(BATCH_IDS)
    server.post("/resume")
    assert finish_of(server.post("/generate", generation(rid="0"))) == "length"


def test_an_abort_of_many_ids_looks_at_each_request_once(serve, model_a):
    """Compared pair by pair, these would take minutes, and the client would give up."""
    server = serve(model_a)
    server.post("/pause")
    names = [f"request {number}" for number in range(300_000)]
    batches = [names[at : at + 4096] for at in range(0, 16_384, 4096)]
    bodies = [generation([[1]] * 4096, rid=ids, return_logprob=False) for ids in batches]
    calls = [server.send("POST", "/generate", body) for body in bodies]
    eventually(lambda: requests_in(server) == 16_384)
    spared, *named = names
    repeating = {"request_ids": named[:1] * 10 + named}
    assert server.post("/abort_requests", repeating)["aborted"] == 16_383
    eventually(lambda: requests_in(server) == 1)
    server.post("/resume")
    replies = [reply for call in calls for reply in call.result()]
    assert [one["meta_info"]["id"] for one in replies if finish_of(one) != "abort"] == [spared]


def test_a_client_that_dies_at_any_stage_leaves_nothing(serve, long_model, fresh_a):
    server = serve(long_model, *ROOMY)
    before = server.descriptors()
    for die in Call.hang_up, Call.reset:
        die(server.send("POST", "/generate", b'{"input_ids": [', {"Content-Length": "99"}))
        die(endless(server))
        eventually(lambda: requests_in(server) == 0)
        # Far more than a socket holds, so the rest is still being written.
        large = generation([1] * 500, 1, top_logprobs_num=250, logprob_start_len=0)
        large["sampling_params"]["n"] = 4
        for body in large, generation(tokens=LONGEST - 100, stream=True):
            call = server.send("POST", "/generate", body)
            assert call.connection.sock.recv(1) == b"H"
            die(call)
        eventually(lambda: requests_in(server) == 0)
    assert server.descriptors() == before
    assert server.status()["kv_tokens_used"] == 0
    assert answers(server) == expected(fresh_a)


def test_a_client_that_asks_first_is_told_whether_to_send(shared_server):
    for length, status in (2**40, b"413"), (2, b"100"):
        asking = {"Expect": "100-continue", "Content-Length": str(length)}
        call = shared_server.send("POST", "/abort_request", None, asking)
        assert call.connection.sock.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL)[9:] == status
        if status == b"100":
            call.connection.send(b"{}")
        assert call.response().status == (200 if status == b"100" else 413)


def test_a_checksum_is_of_one_version(serve, model_a, model_b):
    server = serve(model_a)

    def checksum():
        return server.post("/weights_checker")["per_engine_checksum"]

    def update(folder):
        server.post("/update_weights", {"weight_dir": str(folder)})

    whole = {checksum()}
    update(model_b)
    whole.add(checksum())
    with ThreadPoolExecutor(1) as pool:
        updates = [pool.submit(update, folder) for folder in [model_a, model_b] * 20]
        while not updates[-1].done():
            assert checksum() in whole
        for each in updates:
            each.result()


def test_resetting_running_requests_leaves_a_drain_waiting(serve, long_model):
    server = serve(long_model, *ROOMY)
    call = endless(server)
    drain = server.send("POST", "/pause?mode=wait")
    for _ in range(10):
        server.post("/reset_prefix_cache?reset_running_requests=true")
    assert not select.select([drain.connection.sock], [], [], 0)[0]
    call.hang_up()
    assert drain.result() == {"status": "paused"}


def test_a_log_that_nobody_reads_stalls_nothing(serve, model_a):
    # mpirun would read the pipe in its ranks' place.
    server = serve(model_a, stderr=subprocess.PIPE, ranks=1)
    with server.process.stderr, server.session() as client:

        def flood_drops_lines():
            for _ in range(500):
                client.request("GET", "/" + "absent" * 40)
            return re.search(
                r"^berth:log_lines_dropped_total.* [1-9]\d*$", server.get("/metrics"), re.M
            )

        eventually(flood_drops_lines)
        server.get("/health")
        server.stop()


def test_a_rebound_name_is_refused_on_every_address(serve, model_a):
    server = serve(model_a, "--host=0.0.0.0", "--admin-api-key", secrets.token_hex())
    named = {"Host": "rebound.example"}
    assert server.request("GET", "/v1/models", None, named).status == 200
    for browser in (
        {"Origin": "http://rebound.example"},
        {"Sec-Fetch-Site": "same-origin"},
        {"User-Agent": "Mozilla/5.0"},
    ):
        assert "Host" in refusal(server.request("GET", "/v1/models", None, named | browser), 403)
    assert server.request("GET", "/v1/models", None, {"User-Agent": "Mozilla/5.0"}).status == 200


def test_chunks_without_an_end_are_cut_off(serve, model_a):
    server = serve(model_a, "--max-body-bytes", 1000)
    with server.connect() as link, pytest.raises(ConnectionError):
        link.sendall(
            b"POST /generate HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        for _ in range(1024):
            link.sendall(b"10000\r\n" + b" " * 0x10000 + b"\r\n")


@pytest.mark.parametrize("path", ["/resume%00x", "/resume?a=b%00", "/resume?a%00=b"])
def test_a_nul_in_the_target_is_refused(shared_server, path):
    call = shared_server.send("POST", path)
    reply = call.connection.getresponse()
    # The second is libmicrohttpd's own refusal of such a path, which its later releases have.
    assert reply.status == 400 and re.search(b"%00|invalid characters", reply.read())
    call.connection.request("POST", "/resume?a=%2500")
    call.result()


@pytest.mark.parametrize("path", ["/init_communicator/", "/update_named_param/"])
def test_trl_s_own_routes_name_the_transports(shared_server, path):
    assert "/berth/weights" in refusal(shared_server.request("POST", path, {}), 400)


def test_an_empty_version_is_refused_before_anything_is_done(serve, model_a, model_b):
    server = serve(model_a)
    server.post("/pause")
    call, before = queued(server), server.post("/weights_checker")
    folder, empty = str(model_b), {"weight_version": "", "abort_all_requests": True}
    for path, body in [
        ("/update_weights_from_disk", {"model_path": folder} | empty),
        ("/update_weights", {"weight_dir": folder} | empty),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": empty}),
        ("/finish_weight_update", empty),
        ("/update_weight_version", {"new_version": ""} | empty),
        ("/berth/weights?weight_version=", (model_b / WEIGHTS_FILE).read_bytes()),
    ]:
        assert "version" in refusal(server.request("POST", path, body), 400)
        assert (condition(server), requests_in(server)) == (("paused", "default"), 1), path
    assert server.post("/weights_checker") == before
    call.hang_up()
