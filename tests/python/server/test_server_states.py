"""The state rules, over HTTP: every control route in every state, and a walk among them."""

import collections
import contextlib
import random
import re
import select
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.checkpoints import NORM
from support.models import EXPERTS, FAMILIES, LAYERS
from support.rollouts import (
    RECORDS,
    ROOMY,
    answers,
    bits_of,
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
from support.server import RANKS, eventually
from support.traffic import PROMPTS, fresh

LAST_PROMPT = 3
# Ranks have equal numbers of slots, and the spare ones hold copies.
ROW = [slot % EXPERTS for slot in range(EXPERTS + -EXPERTS % RANKS)]


def restore(server, folder, version="default"):
    server.request("POST", "/finish_weight_update")
    server.post("/update_weights", {"weight_dir": str(folder), "weight_version": version})
    server.post("/wake_up")
    server.post("/resume")


NOT_A_NUMBER = safetensors(
    {NORM: np.full(FAMILIES["qwen3_moe"]["hidden_size"], np.nan, np.float32)}
)
# What the status calls each state, and the calls that lead to it.
STATES = {
    "serving": ("serving", []),
    "paused": ("paused", [["/pause"]]),
    "level 0": ("paused", [["/sleep?level=0"]]),
    "level 1": ("asleep", [["/sleep"]]),
    "level 2": ("asleep", [["/sleep?level=2"]]),
    "paused asleep": ("asleep", [["/pause?mode=keep"], ["/sleep?level=2"]]),
    "weights awake": ("asleep", [["/sleep?level=2"], ["/wake_up?tags=weights"]]),
    "KV awake": ("asleep", [["/release_memory_occupation", {"tags": ["weights"]}]]),
    "woken empty": ("incomplete", [["/sleep?level=2"], ["/wake_up"]]),
    "updating": ("updating", [["/start_weight_update"]]),
    "failed update": ("incomplete", [["/start_weight_update"], ["/berth/weights", NOT_A_NUMBER]]),
}
NO_WEIGHTS = {"level 2", "paused asleep", "weights awake", "KV awake", "woken empty"}
NO_NORM = NO_WEIGHTS | {"failed update"}
REFUSED_GROUPS = """/init_weight_transfer_engine /init_broadcaster /init_weights_update_group
/init_communicator/"""
REFUSED_WEIGHTS = """/update_weights_from_distributed /update_weights_from_tensor
/update_weights_from_ipc /update_named_param/"""
IDLE = "/destroy_weights_update_group /shutdown_weight_transfer_engine /post_process_weights"
ASKED = """/health /health_generate /metrics /version /v1/models /berth/status /is_sleeping
/is_paused /get_world_size /weight_info /get_weight_version /model_info /get_model_info /server_info
/get_server_info /v1/loads /berth/experts /flush_cache / /health/ /get_world_size/
/berth/history /berth/ranks /start_expert_distribution_record /stop_expert_distribution_record
/dump_expert_distribution_record /ping /load /tokenizer_info"""
BARE = """/sleep /sleep?level=0 /sleep?level=2&mode=keep /sleep?mode=wait /wake_up
/wake_up?tags=weights /wake_up?tags=kv_cache&tags=scheduling /pause /pause?mode=wait
/pause?mode=keep /resume /abort_requests /reset_prefix_cache /reset_mm_cache /reset_encoder_cache
/reset_prefix_cache?reset_running_requests=true /start_weight_update /release_memory_occupation
/resume_memory_occupation /pause_generation /continue_generation /abort_request /berth/rebalance
/berth/abandon_update /release_kv_cache_memory /begin_weight_update"""


ALWAYS_400 = dict.fromkeys(STATES, 400)
# Method, path, body, and the status in each state where it is not 200. These change no state.
QUESTIONS = [
    *(("GET", path, None, {}) for path in ASKED.split()),
    ("GET", f"/v1/models/{NORM}", None, dict.fromkeys(STATES, 404)),
    ("GET", "/ready", None, dict.fromkeys(STATES.keys() - {"serving"}, 503)),
    *(("POST", path, {}, ALWAYS_400) for path in REFUSED_GROUPS.split()),
    *(("POST", path, {}, {}) for path in IDLE.split()),
    ("POST", "/weight_checker", {"action": "checksum"}, dict.fromkeys(NO_NORM, 400)),
    ("GET", f"/berth/weights/{NORM}", None, dict.fromkeys(NO_NORM, 503)),
    ("POST", "/get_weights_by_name", {"name": NORM}, dict.fromkeys(NO_NORM, 503)),
    ("POST", "/weights_checker", {"action": "snapshot"}, dict.fromkeys(NO_NORM, 400)),
]


def commands(folder, tensors):
    """Rows like those above, for the calls that may change the state."""
    reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    placement = {"physical_to_logical_map": [ROW[::-1]] * LAYERS}
    return [
        *(("POST", path, {}, {}) for path in BARE.split()),
        *(("POST", path, {}, ALWAYS_400) for path in REFUSED_WEIGHTS.split()),
        ("POST", "/update_weights", {"update_info": []}, ALWAYS_400),
        ("POST", "/pause_generation", {"mode": "retract"}, {}),
        ("POST", "/pause_generation", {"mode": "in_place"}, {}),
        ("POST", "/release_memory_occupation", {"tags": ["kv_cache"]}, {}),
        ("POST", "/abort_request", {"abort_all": True}, {}),
        ("POST", "/collective_rpc", reload, {}),
        ("POST", "/update_weights", {"weight_dir": str(folder)}, {}),
        ("POST", "/update_weights_from_disk", {"model_path": str(folder)}, {}),
        ("POST", "/update_weight_version", {"new_version": "renamed"}, {"failed update": 409}),
        ("POST", "/finish_weight_update", {}, dict.fromkeys(STATES, 409)),
        ("POST", "/end_weight_update", {}, dict.fromkeys(STATES, 409)),
        ("POST", "/berth/weights", safetensors(tensors), {"failed update": 409}),
        ("POST", "/berth/experts", placement, {}),
        ("POST", "/weights_checker", {"action": "reset_tensors"}, {}),
    ]


@contextlib.contextmanager
def visit(server, state, folder, wanted):
    """Enters a state, and afterwards sees that the server can be brought back from it."""
    name, steps = STATES[state]
    for step in steps:
        server.request("POST", *step)
    entered = server.status()
    assert (entered["state"], entered["weight_version"]) == (name, "default")
    yield entered
    restore(server, folder)
    assert condition(server) == ("serving", "default")
    assert bits_of(server.post("/generate", generation(PROMPTS[1]))) == wanted


@pytest.mark.parametrize("state", STATES)
def test_every_control_route_in_every_state(serve, model_a, tensors_a, fresh_a, state, tmp_path):
    wanted = expected(fresh_a)[1]
    with serve(model_a, environment={RECORDS: str(tmp_path)}).session() as server:
        with visit(server, state, model_a, wanted) as entered:
            for method, path, body, statuses in QUESTIONS:
                for _ in range(2):
                    assert server.request(method, path, body).status == statuses.get(state, 200), (
                        path
                    )
                assert server.status() == entered, f"{path} changed something"

        for method, path, body, statuses in commands(model_a, tensors_a):
            print(path)  # the last line of a failure's output names the call
            with visit(server, state, model_a, wanted):
                status = statuses.get(state, 200)
                assert server.request(method, path, body).status == status
                after = server.status()
                server.request(method, path, body)
                if status == 200:
                    assert server.status() == after, "repeating the call changed something"


def test_the_table_above_has_every_control_route(serve, model_a, tensors_a):
    listed = set(re.findall("<code>(.*?)</code>", serve(model_a).get("/").split(">Asking")[1]))
    rows = QUESTIONS + commands("", tensors_a)
    tried = {path.split("?")[0].replace(NORM, "*") for _, path, *_ in rows}
    assert listed == tried


@pytest.mark.parametrize(
    ("stop", "start"),
    [
        ("/pause", "/resume"),
        ("/pause_generation", "/continue_generation"),
        ("/sleep?level=0", "/wake_up"),
        ("/sleep", "/wake_up"),
        ("/start_weight_update", "/berth/abandon_update"),
    ],
)
def test_a_request_waits_and_fails_no_flush(serve, model_a, fresh_a, stop, start):
    server = serve(model_a)
    server.post(stop)
    call = queued(server)
    server.post(stop)
    assert server.get("/flush_cache").startswith("Cache flushed.")
    assert server.post("/reset_prefix_cache") == {"success": True}
    assert server.status()["waiting"] == 1
    server.post(start)
    assert bits_of(call.result()) == expected(fresh_a)[LAST_PROMPT]

    server.post(stop)
    call = queued(server)
    assert server.post("/abort_requests", {}) == {"status": "aborted", "aborted": 1}
    assert finish_of(call.result()) == "abort"


@pytest.mark.parametrize("level", [0, 1])
def test_resume_and_wake_each_lift_only_their_own_condition(serve, model_a, level):
    server = serve(model_a)

    def holds():
        flags = server.get("/is_paused") | server.get("/is_sleeping")
        return flags["is_paused"], flags["is_sleeping"], server.status()["state"] == "serving"

    for first, second, between in [
        ("/resume", "/wake_up", (False, True, False)),
        ("/wake_up", "/resume", (True, False, False)),
    ]:
        server.post("/pause")
        server.post(f"/sleep?level={level}")
        assert holds() == (True, True, False)
        server.post(first)
        assert holds() == between
        server.post(second)
        assert holds() == (False, False, True)


@pytest.mark.parametrize(
    ("path", "body", "running", "waiting"),
    [
        ("/pause", None, 0, 0),
        ("/pause?mode=keep", None, 0, 1),
        ("/pause?mode=keep&clear_cache=false", None, 1, 0),
        ("/pause_generation", {}, 0, 0),
        ("/pause_generation", {"mode": "retract"}, 0, 1),
        ("/pause_generation", {"mode": "in_place"}, 1, 0),
        ("/sleep", None, 0, 0),
        ("/sleep?mode=keep", None, 0, 1),
        ("/release_memory_occupation", {}, 0, 1),
    ],
)
def test_what_each_mode_does_to_a_running_request(
    serve, long_model, fresh_a, path, body, running, waiting
):
    server = serve(long_model, *ROOMY)
    call = endless(server)
    server.post(path, body)
    assert (server.status()["running"], server.status()["waiting"]) == (running, waiting)
    server.post("/abort_request", {"abort_all": True})
    reply = call.result()
    assert (finish_of(reply), reply["meta_info"]["weight_version"]) == ("abort", "default")
    kept = bits_of(reply)[:8]
    assert kept and kept == expected(fresh_a)[LAST_PROMPT][: len(kept)]


def test_a_drain_holds_up_no_other_call_and_ends_with_its_requests(serve, long_model):
    server = serve(long_model, *ROOMY)
    call = endless(server, rid="slow")
    drains = [server.send("POST", "/pause?mode=wait") for _ in range(20)]
    server.get("/health")
    server.get("/flush_cache")
    assert server.status()["running"] == 1
    assert server.post("/abort_requests", {"request_ids": ["other"]})["aborted"] == 0
    assert server.post("/abort_requests", {"request_ids": ["slow"]})["aborted"] == 1
    assert [drain.result() for drain in drains] == [{"status": "paused"}] * 20
    assert finish_of(call.result()) == "abort"


def test_a_resume_calls_off_a_pause_that_is_still_draining(serve, long_model):
    server = serve(long_model, *ROOMY)
    call = endless(server)
    drain = server.send("POST", "/pause?mode=wait")
    eventually(
        lambda: server.post("/resume") and select.select([drain.connection.sock], [], [], 0)[0]
    )
    refusal(drain.response(), 409)
    assert (server.status()["state"], server.status()["running"]) == ("serving", 1)
    call.hang_up()


def test_an_abort_by_id_spares_the_others(serve, model_a):
    server = serve(model_a)
    server.post("/pause")
    calls = [queued(server, generation(rid=name)) for name in ("one", "one more")]
    server.post("/abort_request", {"rid": "one"})
    assert finish_of(calls[0].result()) == "abort"
    server.post("/resume")
    assert finish_of(calls[1].result()) == "length"


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/sleep?level=3", None, 'level is "3"'),
        ("/sleep?mode=later", None, "abort, wait, keep"),
        ("/wake_up?tags=weights&tags=cache", None, '"cache"'),
        ("/pause?clear_cache=perhaps", None, "clear_cache"),
        ("/pause_generation", {"mode": "wait"}, "abort, retract, in_place"),
        ("/release_memory_occupation", {"tags": ["weights", 3]}, "tags[1] is int"),
        ("/release_memory_occupation", {"tags": "weights"}, "must be a list"),
        ("/abort_requests", None, "empty"),
        ("/abort_requests", {"request_ids": [None]}, "request_ids[0]"),
        ("/collective_rpc", {}, "method is missing"),
        ("/collective_rpc", {"method": "eval"}, "reload_weights"),
        ("/collective_rpc", {"method": "reload_weights", "args": ["x"]}, "weights_path"),
        ("/update_weights", {"weight_dir": None}, "weight_dir is missing"),
        ("/update_weights_from_disk", {"model_path": ".", "load_format": "pt"}, "load_format"),
        ("/update_weight_version", {"new_version": "v" * 200}, "version"),
        ("/berth/weights?weight_version=%FF", b"", "version"),
        ("/weights_checker", {"action": "mend"}, "snapshot"),
    ],
)
def test_a_bad_control_call_is_named_and_changes_nothing(shared_server, path, body, words):
    before = shared_server.status()
    assert words in refusal(shared_server.request("POST", path, body), 400)
    assert shared_server.status() == before


class Walk:
    """Controllers that call what they like, among clients that never stop generating."""

    TOKENS, CONTROLLERS = 24, 3

    def __init__(self, server, folders, tensors):
        self.server, self.folders = server, folders
        self.files = {name: safetensors(tensors[name]) for name in folders}
        self.wanted = {
            name: expected(fresh(folder, max_tokens=self.TOKENS))
            for name, folder in folders.items()
        }
        self.over = threading.Event()

    def control(self, seed, number):
        rng = random.Random(f"{seed} {number}")
        halts = [path for path in BARE.split() if path != "/start_weight_update"]
        for step in range(150):
            name = rng.choice("ab")
            version = f"{name}-{number}-{step}"
            folder = {"model_path": str(self.folders[name]), "weight_version": version}
            rows = [rng.sample(ROW, len(ROW)) for _ in range(LAYERS)]
            calls = rng.choice(
                [
                    [(rng.choice(halts), {})],
                    [(rng.choice(halts), {})],
                    [("/pause_generation", {"mode": rng.choice(["retract", "in_place"])})],
                    [("/wake_up", None), ("/resume", None)],
                    [("/wake_up", None), ("/resume", None)],
                    [("/update_weights_from_disk", folder)],
                    [(f"/berth/weights?weight_version={version}", self.files[name])],
                    [
                        ("/start_weight_update", None),
                        (f"/berth/weights?weight_version={version}", self.files[name]),
                        ("/finish_weight_update", None),
                    ],
                    [("/berth/experts", {"physical_to_logical_map": rows})],
                    [("/abort_request", {"rid": str(rng.randrange(4))})],
                    [("/weights_checker", {"action": rng.choice(["checksum", "reset_tensors"])})],
                ]
            )
            for path, body in calls:
                self.command(path, body)
            self.server.get(rng.choice(["/metrics", "/berth/status", "/v1/loads"]))

    def command(self, path, body):
        """Another controller may overrule the call, or drop the weights under it."""
        response = self.server.request("POST", path, body)
        allowed = (200, 409, 400) if path == "/weights_checker" else (200, 409)
        assert response.status in allowed, (path, response.text)

    def generate(self, seed):
        rng, tally = random.Random(seed), collections.Counter()
        while not self.over.is_set() or not tally["compared"]:
            index, streamed = rng.randrange(len(PROMPTS)), rng.random() < 0.5
            body = generation(PROMPTS[index], self.TOKENS, stream=streamed, rid=str(seed))
            response = self.server.request("POST", "/generate", body)
            if response.status == 503:
                self.over.wait(0.002)
                continue
            assert response.status == 200, response.text
            replies = response.events() if streamed else [response.json()]
            endings = [reply for reply in replies if reply["meta_info"]["finish_reason"]]
            assert endings == replies[-1:]
            tally[finish_of(replies[-1])] += 1
            tally["compared"] += self.compare(replies[-1], index)
        return tally

    def compare(self, reply, index):
        """A request that a controller carried across an update is outside the promise."""
        details, got = reply["meta_info"], bits_of(reply)
        assert finish_of(reply) == "abort" or len(got) == self.TOKENS
        version = details["weight_version"]
        if not got or details.get("first_weight_version", version) != version:
            return False
        assert got == self.wanted[version[0]][index][: len(got)], version
        return True


@pytest.mark.parametrize("seed", range(3))
def test_a_random_walk_answers_as_fresh_starts(
    serve, model_a, model_b, tensors_a, tensors_b, fresh_b, seed
):
    server = serve(model_a, "--threads", 2)
    server.post("/update_weight_version", {"new_version": "a"})
    walk = Walk(server, {"a": model_a, "b": model_b}, {"a": tensors_a, "b": tensors_b})
    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(walk.generate, index) for index in range(4)]
        controllers = [pool.submit(walk.control, seed, index) for index in range(Walk.CONTROLLERS)]
        try:
            for controller in controllers:
                controller.result()
        finally:
            walk.over.set()
            restore(server, model_b, "b")
        tally = sum((client.result() for client in clients), collections.Counter())

    eventually(lambda: requests_in(server) == 0)
    families = {each.name: each for each in text_string_to_metric_families(server.get("/metrics"))}
    ended = families["vllm:request_success"].samples
    counted = {sample.labels["finished_reason"]: sample.value for sample in ended if sample.value}
    assert counted == {"length": tally["length"], "abort": tally["abort"]}
    assert answers(server) == expected(fresh_b)
    assert server.status()["plans_captured"] == serve(model_a).status()["plans_captured"]
