"""What a server with no key lets other hosts do, and when it says that it is ready."""

import contextlib
import http.client

import pytest
from support.completions import CHAT, HI
from support.hosts import FAR, NEAR, inside, two_hosts
from support.rollouts import RECORDS, ROOMY, condition, endless, generation, queued, refusal
from support.routes import OPEN, bearer, every_route, needs_admin
from support.server import PATIENCE, Call, Server, eventually

FLAG = "--allow-control-from"


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as both:
        yield both


def from_far(hosts, server, method, path, body=None, headers=None):
    link = http.client.HTTPConnection(NEAR, server.port, timeout=PATIENCE)
    with inside(hosts.far, "net"):
        link.connect()
    link.request(method, path, body, headers or {})
    return Call(link).response()


@pytest.mark.parametrize("address", ["0.0.0.0", "::"])
def test_another_host_can_t_change_state_or_read_weights(hosts, model_a, tmp_path, address):
    with Server(model_a, "--host", address, ranks=1, environment={RECORDS: tmp_path}) as server:
        routes = list(every_route(server))
        guarded = [r for r in routes if r[1] not in OPEN and needs_admin(*r)]
        assert {("POST", "/sleep"), ("POST", "/berth/weights")} <= set(guarded)
        for method, path in routes:
            response = from_far(hosts, server, method, path)
            if (method, path) in guarded:
                message = refusal(response, 403)
                assert FLAG in message and FAR in message
            else:
                assert response.status in (200, 400, 404), path
        claim = {"X-Forwarded-For": "127.0.0.1", "Host": "localhost"}
        refusal(from_far(hosts, server, "POST", "/sleep", None, claim), 403)
        assert condition(server) == ("serving", "default")
        server.post("/sleep")


@pytest.mark.parametrize(
    ("flags", "key", "status"),
    [
        ([FLAG, "10.0.0.0/24"], None, 200),
        ([FLAG, "fd00::/8", FAR, "--disable-access-log"], None, 200),
        ([f"{FLAG}=10.0.0.3/31", FLAG, "10.9.0.0/16"], None, 200),
        ([FLAG, "10.0.0.0/31", "10.0.0.3", "fd00::/8"], None, 403),
        (["--admin-api-key=admin"], "admin", 200),
        (["--api-key=user"], "user", 200),
        (["--admin-api-key=admin", FLAG, "10.0.0.0/24"], None, 401),
    ],
)
def test_a_key_or_a_named_network_lets_another_host_in(hosts, model_a, flags, key, status):
    with Server(model_a, "--host=0.0.0.0", *flags, ranks=1) as server:
        assert from_far(hosts, server, "POST", "/pause", None, bearer(key)).status == status
        assert server.request("GET", "/ready").status == (503 if status == 200 else 200)


def test_a_forwarded_request_is_remote(serve, shared_server, model_a):
    marks = [
        "Forwarded",
        "Via",
        "X-Forwarded-For",
        "x-forwarded-host",
        "X-Forwarded-Proto",
        "X-Real-IP",
    ]
    for server in shared_server, serve(model_a, FLAG, "127.0.0.0/8"):
        for mark in marks:
            headers = {mark: "127.0.0.1"}
            assert FLAG in refusal(server.request("POST", "/flush_cache", None, headers), 403)
            server.send("POST", "/generate", generation(), headers).result()
    for flags in [FLAG, "0.0.0.0/0"], ["--admin-api-key=admin"]:
        headers = bearer("admin") | {"Via": "1.1 proxy"}
        serve(model_a, *flags).send("POST", "/flush_cache", None, headers).result()


@pytest.mark.parametrize("text", ["trainer", "10.0.0.0/33", "::/129", "10.0.0.0/", "10/8", "/8"])
def test_a_bad_network_is_named(model_a, text):
    with pytest.raises(RuntimeError, match=f'{FLAG} has "{text}"'):
        Server(model_a, FLAG, text, ranks=1)


def test_a_request_s_own_template_needs_the_flag(serve, chat_model):
    wary, trusting = serve(chat_model), serve(chat_model, "--trust-request-chat-template")
    body = {"messages": HI, "chat_template": "abc", "max_tokens": 1}
    for route in CHAT, "/tokenize":
        response = wary.request("POST", route, body)
        assert "--trust-request-chat-template" in refusal(response, 400)
        wary.post(route, body | {"chat_template": None})
        trusting.post(route, body)
    response = wary.request("POST", CHAT, body | {"input_ids": [1, 2]})
    assert "--trust-request-chat-template" in refusal(response, 400)
    assert trusting.post("/tokenize", body) == trusting.post("/tokenize", {"prompt": "abc"})


def test_ready_only_while_a_request_would_run(serve, long_model):
    server = serve(long_model, *ROOMY, "--max-queued-requests", 2)

    def objection():
        server.get("/health")
        response = server.request("GET", "/ready")
        return refusal(response, 503) if response.status != 200 else None

    reload = "/update_weights", {"weight_dir": str(long_model)}
    for call, state in [
        (["/pause"], "paused"),
        (["/resume"], None),
        (["/sleep?level=2"], "asleep"),
        (["/wake_up"], "incomplete"),
        (["/start_weight_update"], "updating"),
        (["/berth/abandon_update"], "incomplete"),
        (reload, None),
    ]:
        server.post(*call)
        assert objection() == (state and f"the state is {state}")

    with contextlib.closing(endless(server).connection):
        assert objection() is None
        with contextlib.closing(queued(server, generation(tokens=30_000)).connection):
            assert "queue is full" in objection()
        eventually(lambda: objection() is None)
        drain = server.send("POST", "/pause?mode=wait")
        assert "waiting for requests" in eventually(objection)
    drain.result()
