"""The server as an operator meets it: access, limits, metrics, the log and the way it ends."""

import contextlib
import http.client
import re
import signal
import socket

import pytest
from support.checkpoints import WEIGHTS_FILE
from support.rollouts import (
    LONGEST,
    RECORDS,
    ROOMY,
    begin_upload,
    bits_of,
    endless,
    expected,
    finish_of,
    generation,
    metric,
    queued,
    raw_request,
    refusal,
    requests_in,
)
from support.routes import OPEN, bearer, every_route, needs_admin
from support.server import PATIENCE, RANKS, Server, eventually


@pytest.mark.parametrize(("user", "admin"), [("user", None), (None, "admin"), ("user", "admin")])
def test_keys_cover_their_routes(serve, model_a, user, admin, tmp_path):
    keys = ["--api-key=user"] * bool(user) + ["--admin-api-key=admin"] * bool(admin)
    server = serve(model_a, *keys, environment={RECORDS: tmp_path})
    for method, path in [*every_route(server), ("GET", "/v1/absent")]:
        needed = None if path in OPEN else admin if admin and needs_admin(method, path) else user
        for given in None, "use", "users", "useruser", "USER", "user", "admin":
            status = server.request(method, path, headers=bearer(given)).status
            if needed in (None, given) or given == admin == "admin":
                assert status not in (401, 403), (path, given)
            else:
                assert status == (403 if given == user == "user" else 401), (path, given)
    assert "user" not in server.request("GET", "/server_info", headers=bearer(user)).text
    server.stop()
    assert "Bearer u" not in server.log()


def test_keys_come_from_the_environment_too(serve, model_a):
    server = serve(model_a, environment={"BERTH_API_KEY": "u", "BERTH_ADMIN_API_KEY": "a"})
    statuses = [server.request("POST", "/resume", None, bearer(key)).status for key in "xua"]
    assert statuses == [401, 403, 200]
    with pytest.raises(RuntimeError, match="BERTH_API_KEY is empty"):
        Server(model_a, environment={"BERTH_API_KEY": ""})


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://pages.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "127.0.0.1.rebound.example:80"},
        {"User-Agent": "Mozilla/5.0"},
    ],
)
def test_another_site_s_page_changes_nothing(shared_server, headers):
    refusal(shared_server.request("GET", "/release_memory_occupation", None, headers), 403)
    assert shared_server.status()["state"] == "serving"
    assert shared_server.request("GET", "/health", None, headers).status == 200


@pytest.mark.parametrize("host", ["localhost:9", "127.0.0.1", "[::1]:9"])
def test_the_server_s_own_page_may(shared_server, host):
    headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    assert shared_server.request("GET", "/flush_cache", None, headers).status == 200


@pytest.mark.parametrize(
    ("flags", "warns"),
    [([], False), (["--host=0.0.0.0"], True), (["--host=0.0.0.0", "--api-key=k"], False)],
)
def test_another_address_without_a_key_is_warned_of(tmp_path, flags, warns):
    """The folder is empty, so the server ends after the warning and before it listens."""
    with pytest.raises(RuntimeError, match="config.json") as ended:
        Server(tmp_path, *flags)
    assert ("warning: there is no --api-key" in str(ended.value)) == warns


def test_a_port_in_use_is_named(shared_server, model_a):
    with pytest.raises(RuntimeError, match=f"port {shared_server.port}: Address already in use"):
        Server(model_a, "--port", shared_server.port)


def test_errors_take_their_dialect_s_shape(shared_server):
    def error(path, body=b"["):
        return shared_server.request("POST", path, body).json()

    message = error("/v1/completions")["error"]["message"]
    openai = {"message": message, "type": "BadRequestError", "param": None, "code": 400}
    assert error("/collective_rpc") == {"error": openai}
    assert error("/pause_generation") == {"error": {"message": message}}
    assert error("/update_weights_from_disk") == {"success": False, "message": message}
    assert isinstance(error("/pause?mode=x")["error"], str)
    assert error("/absent")["error"]["code"] == 404
    wrong = shared_server.request("DELETE", "/berth/experts")
    assert (wrong.status, wrong.headers["Allow"]) == (405, "GET, POST")


def test_a_body_has_limits(serve, model_a):
    server = serve(model_a, "--max-body-bytes", 1000)
    exact = b"{}".ljust(1000)
    assert server.request("POST", "/abort_request", exact).status == 200
    assert "1000 bytes" in refusal(server.request("POST", "/generate", iter([exact, b" "])), 413)
    unsent = server.request("POST", "/generate", None, {"Content-Length": str(2**40)})
    assert "--max-body-bytes" in refusal(unsent, 413)
    server.post("/abort_request", b'{"a":' + b"[" * 63 + b"]" * 63 + b"}")
    deep = b'{"a":' + b"[" * 64 + b"]" * 64 + b"}"
    assert "deep" in refusal(server.request("POST", "/generate", deep), 400)
    assert server.request("GET", "/health", None, {"Padding": "x" * 16_000}).status == 200
    assert server.request("GET", "/health", None, {"Padding": "x" * 33_000}).status == 431
    server.post("/berth/weights", (model_a / WEIGHTS_FILE).read_bytes())


@pytest.mark.parametrize("flag", ["--max-connections", "--max-queued-requests"])
def test_a_full_server_refuses_generation_but_not_control(serve, model_a, flag):
    server = serve(model_a, flag, 3)
    server.post("/pause")
    calls = [queued(server) for _ in range(3)]
    response = server.request("POST", "/generate", generation())
    assert "3" in refusal(response, 429) and response.headers["Retry-After"] == "1"
    server.get("/health")
    server.post("/resume")
    assert [finish_of(call.result()) for call in calls] == ["length"] * 3
    server.post("/generate", generation())


def test_the_queue_is_bounded_in_samples_too(serve, model_a):
    server = serve(model_a, "--max-queued-requests", 3)
    server.post("/pause")
    body = generation([1], 1)
    body["sampling_params"]["n"] = 128
    call = queued(server, body)
    assert "128 samples" in refusal(server.request("POST", "/generate", body), 429)
    call.hang_up()


def test_connections_are_lowered_to_the_files_that_may_be_open(serve, model_a):
    server = serve(model_a, ranks=1, launcher=["prlimit", "--nofile=513"])
    assert "--max-connections is lowered to 1," in server.log()
    server.post("/pause")
    call = queued(server)
    assert "--max-connections" in refusal(server.request("POST", "/generate", generation()), 429)
    call.hang_up()


@pytest.mark.parametrize("sent", [b"", raw_request("/generate", {})[:-1]])
def test_idle_connections_never_lock_control_out(serve, model_a, sent):
    server = serve(model_a, "--max-connections", 1)
    server.post("/pause")
    call = queued(server)
    with contextlib.ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(server.connect()).sendall(sent)
        server.post("/resume")
    assert finish_of(call.result()) == "length"


def test_control_calls_have_a_limit(serve, long_model):
    server = serve(long_model, *ROOMY)
    call = endless(server)
    drains = [server.send("POST", "/pause?mode=wait") for _ in range(128)]
    while server.request("POST", "/flush_cache").status != 429:  # it may have had a drain's place
        drains.append(server.send("POST", "/pause?mode=wait"))
        assert len(drains) < 256
    server.get("/health")
    call.hang_up()
    assert {drain.response().status for drain in drains} <= {200, 429}


def test_the_idle_limit_spares_a_waiting_request(serve, model_a):
    server = serve(model_a, "--idle-timeout", 1)
    server.post("/pause")
    whole, stream = queued(server), queued(server, generation(stream=True))
    with server.connect() as silent:
        assert silent.recv(1) == b""
    server.post("/resume")
    assert bits_of(whole.result()) == bits_of(stream.response().events()[-1])


def test_the_idle_limit_ends_a_stream_that_is_not_read(serve, long_model):
    server = serve(long_model, *ROOMY, "--idle-timeout", 1)
    body = generation(tokens=LONGEST - 100, stream=True, top_logprobs_num=20)
    call = server.send("POST", "/generate", body)
    eventually(lambda: metric(server, "vllm:request_success_total", finished_reason="abort"))
    call.hang_up()


def test_one_connection_carries_requests_sent_ahead(shared_server):
    bodies = generation(), generation(stream=True), generation()
    with shared_server.connect() as link:
        link.sendall(b"".join(raw_request("/generate", body) for body in bodies))
        link.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        replies = b"".join(iter(lambda: link.recv(65536), b""))
    assert replies.count(b"HTTP/1.1 200 OK") == 4 and replies.count(b'"type":"length"') == 3


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_cancels_its_request(serve, long_model, paused, stream):
    server = serve(long_model, *ROOMY)
    call = endless(server, stream=stream, return_logprob=False)
    if paused:
        server.post("/pause?mode=keep")
    call.hang_up()
    eventually(lambda: requests_in(server) == 0)
    eventually(lambda: 'status="499"' in server.get("/metrics"))
    eventually(lambda: metric(server, "vllm:request_success_total", finished_reason="abort") == 1)
    assert metric(server, "berth:http_requests_total", status="499") == 1


def test_a_client_that_does_not_read_stalls_nobody(serve, long_model, fresh_a):
    server = serve(long_model, *ROOMY)
    with socket.socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        link.connect(("127.0.0.1", server.port))
        link.sendall(raw_request("/generate", generation(tokens=700, stream=True)))
        eventually(lambda: metric(server, "vllm:generation_tokens_total") == 700)
        assert bits_of(server.post("/generate", generation())) == expected(fresh_a)[3]
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**22)
        link.settimeout(PATIENCE)
        reply = http.client.HTTPResponse(link)
        reply.begin()
        assert reply.read().endswith(b"data: [DONE]\n\n")


def test_metrics_and_the_log_count_what_was_served(serve, model_a):
    server = serve(model_a)
    replies = [server.post("/generate", generation(rid=name)) for name in ("first", "second")]
    cached = replies[1]["meta_info"]["cached_tokens"]
    server.post("/sleep?level=2")
    waiting = queued(server)
    for name, value in {
        "prompt_tokens_total": 74,
        "generation_tokens_total": 16,
        "prefix_cache_hits_total": cached,
        "num_requests_running": 0,
        "num_requests_waiting": 1,
        "time_to_first_token_seconds_count": 2,
        "request_generation_tokens_sum": 16,
    }.items():
        assert metric(server, f"vllm:{name}") == value
    assert [metric(server, "vllm:request_prompt_tokens_bucket", le=le) for le in ("20", "50")] == [
        0,
        2,
    ]
    first, whole = "vllm:time_to_first_token_seconds_sum", "vllm:e2e_request_latency_seconds_sum"
    assert 0 < metric(server, first) < metric(server, whole)
    assert metric(server, "vllm:engine_sleep_state", sleep_state="discard_all") == 1
    assert metric(server, "vllm:cache_config_info", kv_cache_size_tokens=str(8192 * RANKS)) == 1
    line = rf"POST /generate 200 \S+ ms prompt=37 cached={cached} output=8 length=1 id=second\n"
    eventually(lambda: "GET /metrics" in server.log())
    assert cached > 0 and re.search(line, server.log())
    assert re.findall(r"berth: state (\w+)", server.log()) == ["serving", "asleep"]
    waiting.hang_up()


def test_a_quiet_log_keeps_failures(serve, model_a):
    server = serve(model_a, "--disable-access-log")
    server.get("/health")
    server.request("GET", "/absent")
    server.get("/health")
    server.stop()
    assert re.findall(r"GET (\S+)", server.log()) == ["/absent"]


def test_users_text_stays_text(serve, model_a):
    text = 'a"} 1\\ <script>'
    server = serve(model_a, "--served-model-name", text + "\nb")
    server.post("/update_weight_version", {"new_version": text})
    assert metric(server, "berth:weight_version", version=text, model_name=text + "\nb") == 1
    server.post("/generate", generation(rid="x\nforged \x1b[2J"))
    assert "forged" in refusal(server.request("GET", "/x%0Aforged%1B%FF"), 404)
    assert text not in server.get("/")
    server.stop()
    assert "\nforged" not in server.log() and "\x1b" not in server.log()


def terminate(server):
    server.process.send_signal(signal.SIGTERM)
    eventually(lambda: "shutting down" in server.log())


def test_sigterm_lets_a_running_request_finish(serve, model_a):
    server = serve(model_a, "--shutdown-timeout", 1000)
    server.post("/pause")
    call = queued(server, generation(tokens=300))
    server.post("/resume")
    terminate(server)
    assert len(bits_of(call.result())) == 300
    assert server.process.wait(PATIENCE) == 0


def test_sigterm_refuses_new_work_and_a_second_one_aborts(serve, long_model):
    server = serve(long_model, *ROOMY, "--shutdown-timeout", 1000)
    call = endless(server)
    terminate(server)
    for method, path in ("GET", "/health"), ("POST", "/generate"), ("POST", "/sleep"):
        assert "shutting down" in refusal(server.request(method, path), 503)
    assert server.status()["running"] == 1
    server.process.send_signal(signal.SIGTERM)
    assert finish_of(call.result()) == "abort"


@pytest.mark.parametrize("path", ["/pause", "/sleep", "/start_weight_update"])
def test_sigterm_does_not_wait_for_what_can_t_run(serve, model_a, path):
    server = serve(model_a, "--shutdown-timeout", 1000)
    server.post(path)
    call = queued(server, generation(stream=True))
    terminate(server)
    assert finish_of(call.response().events()[-1]) == "abort"


def test_the_drain_has_a_deadline(serve, model_a):
    server = serve(model_a, "--shutdown-timeout", 0)
    stalled = begin_upload(server, (model_a / WEIGHTS_FILE).read_bytes(), 100_000)
    waiting = queued(server)
    terminate(server)
    assert finish_of(waiting.result()) == "abort"
    assert server.process.wait(PATIENCE) == 0
    stalled.hang_up()
