"""Live weights over HTTP: updates, uploads, reading tensors back, and moving experts."""

import os

import pytest
from safetensors import deserialize
from support.checkpoints import (
    EMBEDDING,
    NORM,
    WEIGHTS_FILE,
    buckets,
    fused,
    shuffled,
    spoiled,
    widened,
    without,
)
from support.rollouts import (
    answers,
    begin_upload,
    bits_of,
    condition,
    expected,
    generation,
    queued,
    refusal,
    safetensors,
)
from support.server import Call, eventually
from support.traffic import PROMPTS, fresh

EXPERT = "model.layers.1.mlp.experts.4.up_proj.weight"
UPDATES = {
    "vLLM": lambda folder: (
        "/collective_rpc",
        {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}},
    ),
    "prime-rl": lambda folder: ("/update_weights", {"weight_dir": str(folder)}),
    "SGLang": lambda folder: ("/update_weights_from_disk", {"model_path": str(folder)}),
    "upload": lambda folder: ("/berth/weights", (folder / WEIGHTS_FILE).read_bytes()),
}


def test_a_deep_sleep_refuses_until_a_reload(serve, model_a, fresh_a):
    server = serve(model_a)
    server.post("/sleep?level=2")
    server.post("/wake_up?tags=weights")
    early = queued(server)
    server.post("/wake_up?tags=kv_cache")
    assert EMBEDDING in refusal(server.request("POST", "/generate", generation()), 503)
    assert (server.status()["waiting"], server.get("/health")) == (1, "")
    assert server.post("/collective_rpc", {"method": "reload_weights"}) == {"results": [None]}
    assert bits_of(early.result()) == expected(fresh_a)[3]


@pytest.mark.parametrize("way", UPDATES)
def test_each_update_equals_a_fresh_start(serve, model_a, model_b, fresh_a, fresh_b, way):
    server = serve(model_a)
    started = server.status()
    for folder, outputs in (model_a, fresh_a), (model_b, fresh_b), (model_a, fresh_a):
        answers(server)
        assert server.post("/generate", generation())["meta_info"]["cached_tokens"] > 0
        server.post(*UPDATES[way](folder))
        assert server.post("/generate", generation())["meta_info"]["cached_tokens"] == 0
        assert answers(server) == expected(outputs)
    assert server.status() | {"weight_version": "default"} == started


@pytest.mark.parametrize("path", ["/flush_cache", "/reset_prefix_cache", "/pause"])
def test_a_flush_forgets_prefixes(serve, model_a, path):
    server = serve(model_a)
    server.post("/generate", generation())
    server.post(path)
    server.post("/resume")
    assert server.post("/generate", generation())["meta_info"]["cached_tokens"] == 0


def test_an_update_lets_a_running_request_finish_on_the_old_weights(serve, model_a, model_b):
    server = serve(model_a)
    server.post("/pause")
    call = queued(server, generation(tokens=300))
    server.post("/resume")
    server.post("/update_weights_from_disk", {"model_path": str(model_b), "weight_version": "b"})
    reply = call.result()
    assert reply["meta_info"]["weight_version"] == "default"
    assert [bits_of(reply)] == expected(fresh(model_a, PROMPTS[3:], 300))


@pytest.mark.parametrize("way", UPDATES)
def test_a_bad_update_leaves_the_old_weights(serve, altered, model_a, tensors_b, fresh_a, way):
    server = serve(model_a)
    short = altered(model_a, tensors_b)
    os.truncate(short / WEIGHTS_FILE, (short / WEIGHTS_FILE).stat().st_size - 1)
    faults = {
        "upload" if way == "upload" else WEIGHTS_FILE: short,
        "model.extra": altered(model_a, tensors_b | {"model.extra.weight": tensors_b[NORM]}),
        EXPERT: altered(model_a, tensors_b | {EXPERT: tensors_b[EXPERT][1:]}),
    }
    faults[NORM] = altered(model_a, without(tensors_b, NORM))
    for named, folder in faults.items():
        assert named in refusal(server.request("POST", *UPDATES[way](folder)), 400)
        assert condition(server) == ("serving", "default")
        assert answers(server) == expected(fresh_a)


@pytest.mark.parametrize("layout", [dict, fused])
def test_uploads_between_start_and_finish_are_one_update(
    serve, model_a, tensors_b, fresh_b, layout
):
    server = serve(model_a)
    server.post("/start_weight_update", {"is_checkpoint_format": True})
    call = queued(server)
    for bucket in buckets(shuffled(layout(tensors_b), 0), 9):
        content = safetensors(bucket)
        chunks = (content[at : at + 4099] for at in range(0, len(content), 4099))
        reply = server.post("/berth/weights", chunks)
        assert reply == {"tensors_written": len(bucket), "weight_version": "default"}
    assert condition(server) == ("updating", "default")
    server.post("/finish_weight_update", {"weight_version": "7"})
    assert server.get("/weight_info") == {"weight_version": "7"}
    assert bits_of(call.result()) == expected(fresh_b)[3]


def test_an_update_that_holds_nan_publishes_nothing(serve, model_a, tensors_b, fresh_b):
    server = serve(model_a)
    server.post("/start_weight_update")
    server.post("/berth/weights", safetensors(without(tensors_b, NORM)))
    bad = safetensors({NORM: spoiled(tensors_b[NORM])})
    assert NORM in refusal(server.request("POST", "/berth/weights", bad), 400)
    refusal(server.request("POST", "/finish_weight_update", {"weight_version": "b"}), 409)
    assert condition(server) == ("incomplete", "default")
    refusal(server.request("POST", "/generate", generation()), 503)
    server.post("/berth/weights?weight_version=b", safetensors(tensors_b))
    assert answers(server) == expected(fresh_b)


def test_an_update_that_idles_fails(serve, model_a):
    server = serve(model_a, "--update-timeout", 0.05)
    server.post("/start_weight_update")
    eventually(lambda: server.status()["state"] != "updating")
    assert "idle" in refusal(server.request("POST", "/finish_weight_update"), 409)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/update_weights_from_ipc", {"zmq_handles": {}}),
        ("/collective_rpc", {"method": "update_weights_from_ipc"}),
        ("/update_named_param/", {"name": NORM}),
    ],
)
def test_an_absent_transport_names_the_others_and_fails_its_update(serve, model_a, path, body):
    server = serve(model_a)
    server.post("/start_weight_update")
    message = refusal(server.request("POST", path, body), 400)
    assert "/update_weights_from_disk" in message and "/berth/weights" in message
    refusal(server.request("POST", "/finish_weight_update", {"weight_version": "1"}), 409)
    assert condition(server) == ("serving", "default")


@pytest.fixture(scope="module")
def wide_model(models):
    """Its file is many times the buffers that an upload passes through."""
    return models(vocab_size=200_000, dtype="bfloat16")


@pytest.mark.parametrize("sent", [3_000_001, 5_000_000])
def test_an_upload_that_breaks_off_leaves_the_model_incomplete(serve, wide_model, sent):
    server = serve(wide_model)
    content = (wide_model / WEIGHTS_FILE).read_bytes()
    before = server.post("/generate", generation())
    call = begin_upload(server, content, 100_000, "/berth/weights?weight_version=1")
    call.connection.send(content[100_000:sent])
    call.hang_up()
    eventually(lambda: condition(server) == ("incomplete", "default"))
    assert server.post("/berth/weights?weight_version=2", content)["weight_version"] == "2"
    assert bits_of(server.post("/generate", generation())) == bits_of(before)


@pytest.mark.parametrize("die", [Call.hang_up, Call.reset])
def test_an_uploader_that_dies_lets_no_request_see_its_half(serve, wide_model, die):
    content = (wide_model / WEIGHTS_FILE).read_bytes()
    server = serve(wide_model, "--load-format", "dummy")
    before = server.descriptors()
    server.post("/start_weight_update")
    waiting = queued(server)
    call = server.send("POST", "/berth/weights", None, {"Transfer-Encoding": "chunked"})
    call.connection.send(b"%x\r\n" % len(content) + content[:-1])
    die(call)
    eventually(lambda: condition(server) == ("incomplete", "default"))
    refusal(server.request("POST", "/finish_weight_update", {"weight_version": "half"}), 409)
    refusal(server.request("POST", "/generate", generation()), 503)
    server.post("/berth/weights?weight_version=whole", content)
    reply = waiting.result()
    assert reply["meta_info"]["weight_version"] == "whole"
    assert [bits_of(reply)] == expected(fresh(wide_model, PROMPTS[3:]))
    assert server.descriptors() == before


def test_an_upload_that_stalls_is_cut_off(serve, model_a, fresh_a):
    server = serve(model_a, "--idle-timeout", 1)
    content = (model_a / WEIGHTS_FILE).read_bytes()
    call = server.send(
        "POST", "/berth/weights", content[:100_000], {"Content-Length": str(len(content))}
    )
    eventually(lambda: "state updating" in server.log() or "/berth/weights" in server.log())
    assert answers(server) == expected(fresh_a)
    call.hang_up()


def test_a_large_upload_that_is_refused_still_gets_its_answer(serve, model_a, wide_model):
    response = serve(model_a).request("POST", *UPDATES["upload"](wide_model))
    assert "200000" in refusal(response, 400)


def test_an_upload_that_must_wait_is_held_back_not_buffered(serve, altered, wide_model):
    server = serve(altered(wide_model, max_position_embeddings=8192))
    running = server.send("POST", "/generate", generation(tokens=8000))
    eventually(lambda: server.status()["running"])
    content = (wide_model / WEIGHTS_FILE).read_bytes()
    call = server.send("POST", "/berth/weights", b"", {"Content-Length": str(len(content))})
    link, sent = call.connection.sock, 0
    link.settimeout(0.3)
    with pytest.raises(TimeoutError):
        while sent < len(content):
            sent += link.send(content[sent : sent + 2**20])
    link.settimeout(60)
    running.hang_up()
    link.sendall(content[sent:])
    assert call.result()["tensors_written"] > 0


def test_cycles_leave_no_descriptor_open(serve, model_a):
    server = serve(model_a)
    counts = []
    for _ in range(2):
        for way in [*UPDATES] * 5:
            server.post("/sleep?level=2")
            server.post("/wake_up")
            server.post(*UPDATES[way](model_a))
        counts.append(server.descriptors())
    assert counts[0] == counts[1]


def test_tensors_read_back_in_any_layout(shared_server, tensors_a):
    both = tensors_a | fused(tensors_a)
    for name in NORM, EMBEDDING, EXPERT, "model.layers.2.mlp.experts.gate_up_proj":
        ((key, tensor),) = deserialize(shared_server.request("GET", f"/berth/weights/{name}").body)
        assert (key, tensor["dtype"], tensor["shape"]) == (name, "BF16", list(both[name].shape))
        assert tensor["data"] == both[name].tobytes()
        rows = shared_server.post("/get_weights_by_name", {"name": name, "truncate_size": 2})
        assert rows == widened(both[name])[:2].tolist()
    assert "absent" in refusal(shared_server.request("GET", "/berth/weights/absent"), 404)
    unknown = shared_server.request("POST", "/get_weights_by_name", {"name": "absent"})
    assert "absent" in refusal(unknown, 400)


def test_a_list_of_too_many_values_is_refused(serve, wide_model):
    body = {"name": EMBEDDING, "truncate_size": 200_000}
    response = serve(wide_model).request("POST", "/get_weights_by_name", body)
    assert f"/berth/weights/{EMBEDDING}" in refusal(response, 400)
