"""The routes about experts and ranks, held against recounts from the experts that replies name."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import write_json
from support.models import CHOSEN, LAYERS
from support.native import COMMAND
from support.rollouts import (
    RECORDS,
    answers,
    expected,
    generation,
    metric,
    raw_request,
    refusal,
    requests_in,
    routed_load,
)
from support.server import PATIENCE, SMALL, Server, eventually
from support.traffic import PROMPTS, fresh

MAP = "physical_to_logical_map"
START, STOP, DUMP = (f"/{verb}_expert_distribution_record" for verb in ["start", "stop", "dump"])
SKEWED = [7] * 300


def rank_loads(placement, load, ranks):
    shares = [(counts / np.bincount(row))[row] for row, counts in zip(placement, load, strict=True)]
    return np.reshape(shares, (len(shares), ranks, -1)).sum(axis=2)


def balancedness(loads):
    return np.mean(loads.mean(axis=1) / loads.max(axis=1))


def dumped(server):
    (line,) = server.post(DUMP).splitlines()
    assert line.startswith("Dump expert distribution record.")
    return Path(line.split(" is in ")[1])


def load_in(path):
    return json.loads(path.read_text())["logical_count"]


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_load_is_a_recount_of_the_routed_experts(serve, model_a, ranks):
    server = serve(model_a, ranks=ranks)
    load = routed_load(server, *PROMPTS)
    found = server.get("/berth/experts")
    loads = rank_loads(found[MAP], load, ranks)
    assert found["logical_count"] == load.tolist()
    assert np.allclose(found["rank_load"], loads, rtol=1e-12)
    assert found["balancedness"] == pytest.approx(balancedness(loads))


def test_a_rebalance_evens_the_ranks_and_changes_no_bit(serve, model_a, fresh_a):
    server = serve(model_a, ranks=3)
    load = routed_load(server, SKEWED)
    old = server.get("/berth/experts")[MAP]
    outcome = server.post("/berth/rebalance")
    new = server.get("/berth/experts")[MAP]
    before, after = (balancedness(rank_loads(rows, load, 3)) for rows in (old, new))
    moved = np.not_equal(old, new).sum()
    assert after > before + 0.05
    assert outcome == pytest.approx(
        {"balancedness_before": before, "balancedness_after": after, "slots_moved": moved}
    )
    assert server.post("/berth/rebalance")["slots_moved"] == 0

    assert metric(server, "berth:rebalances_total") == 2
    assert metric(server, "berth:slots_moved_total") == moved
    eventually(lambda: metric(server, "berth:balancedness") == pytest.approx(after))
    eventually(lambda: server.get("/berth/history")["moments"][-1]["slots_moved"] == moved)
    assert answers(server) == expected(fresh_a)
    steps = metric(server, "sglang:eplb_balancedness_count", forward_mode="mixed")
    assert steps == metric(server, "berth:steps_total")
    assert 1 / 3 <= metric(server, "sglang:eplb_balancedness_sum") / steps < 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_idle_window_moves_nothing_and_gives_no_nan(serve, model_a, ranks):
    server = serve(model_a, ranks=ranks)
    found = server.get("/berth/experts")
    assert (found["balancedness"], found["rank_load"]) == (1, [[0] * ranks] * LAYERS)
    outcome = server.post("/berth/rebalance")
    assert outcome == {"balancedness_before": 1, "balancedness_after": 1, "slots_moved": 0}
    assert server.get("/berth/experts") == found
    assert metric(server, "berth:balancedness") == 1
    assert "nan" not in [
        line.split()[-1].strip("-") for line in server.get("/metrics").splitlines()
    ]


def test_what_is_reported_covers_every_rank(serve, model_a):
    server, alone = serve(model_a, ranks=2), serve(model_a, ranks=1)
    load = routed_load(server, *PROMPTS)
    status, settings = server.status(), server.get("/server_info")
    assert status["ranks"] == metric(server, "berth:ranks") == 2
    assert status["memory"]["kv_bytes"] == 2 * alone.status()["memory"]["kv_bytes"]
    assert [settings[f"{kind}_size"] for kind in ["tp", "pp", "dp", "ep"]] == [2, 1, 2, 2]
    assert [state["world_size"] for state in settings["internal_states"]] == [2, 2]
    assert settings["quantization"] is None
    assert server.get("/get_world_size") == {"world_size": 2}
    assert server.get("/get_world_size?include_dp=false") == {"world_size": 1}
    tokens = 2 * SMALL["--max-total-tokens"]
    assert server.get("/v1/loads")["loads"][0]["max_total_num_tokens"] == tokens
    assert metric(server, "vllm:cache_config_info", kv_cache_size_tokens=str(tokens)) == 1

    first, second = server.get("/berth/ranks")["ranks"]
    assert (first["rank"], second["rank"], first["map_digest"]) == (0, 1, second["map_digest"])
    assert first["computed_tokens"] + second["computed_tokens"] == load[0].sum() / CHOSEN
    for rank in first, second:
        assert 0 < rank["expert_seconds"] < rank["step_seconds"]
        assert 0 < rank["resident_bytes"] <= rank["peak_bytes"]


def test_a_lost_rank_is_a_503_and_then_an_exit(model_a):
    """The server answers for only a second more, so every request is sent ahead."""
    paths = "/health", "/berth/experts", "/berth/ranks", "/berth/status"
    questions = "".join(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n" for path in paths)
    server = Server(model_a, "--rank-timeout=1.5", ranks=2)
    with server.errors, server.connect() as link:
        try:
            server.post("/pause")
            link.sendall(raw_request("/generate", generation()) + questions.encode())
            eventually(lambda: requests_in(server))
            os.kill(server.pids()[1], signal.SIGSTOP)
            replies = b"".join(iter(lambda: link.recv(65536), b"")).decode().split("HTTP/1.1 ")[1:]
            assert [reply[:3] for reply in replies] == ["503"] * 4 + ["200"]
            assert "rank 1" in replies[2] and "rank 1" in replies[3]
            assert json.loads(replies[4].partition("\r\n\r\n")[2])["state"] == "failed"
            assert server.process.wait(PATIENCE) != 0
        finally:
            server.process.kill()
        assert re.search(r"^berth: (?!127).*rank 1 .*silent", server.log(), re.MULTILINE)


def test_a_placement_goes_live_in_each_format(serve, models, tmp_path):
    folder = models(mlp_only_layers=[1])
    wanted = expected(fresh(folder))
    first, last = [6, 5, 4, 3, 2, 1, 0, 3], [1, 2, 3, 4, 5, 6, 0, 0]
    write_json(tmp_path / "start.json", {MAP: [first, last]})
    server = serve(folder, "--init-expert-location", tmp_path / "start.json", ranks=2)
    assert answers(server) == wanted
    placed = server.get("/berth/experts")
    assert (placed[MAP][::2], placed["layers_with_experts"]) == ([first, last], [0, 2])
    assert placed["balancedness"] == pytest.approx(balancedness(np.array(placed["rank_load"][::2])))
    assert server.post("/berth/experts", placed) == {"slots_moved": 0}

    moved = {"slots_moved": 2 * np.not_equal(first, last).sum()}
    assert server.post("/berth/experts", {MAP: [last, [0] * 8, first]}) == moved
    assert answers(server) == wanted
    layers = [
        {"device_count": 2, "device_list": [{"device_expert": row[:4]}, {"device_expert": row[4:]}]}
        for row in (first, last)
    ]
    assert server.post("/berth/experts", {"moe_layer_count": 2, "layer_list": layers}) == moved

    for body, words in [
        ({MAP: [first]}, "1 row"),
        ({MAP: [first, last[1:]]}, "[1] has 7 slots"),
        ({MAP: [first, [7, *last[1:]]]}, "is 7"),
        ({MAP: [first, [0.5, *last[1:]]]}, "[1][0] is 0.5"),
        ({MAP: [first, [0] * 8]}, "expert 1"),
        ({"logical_count": placed["logical_count"]}, MAP),
    ]:
        assert words in refusal(server.request("POST", "/berth/experts", body), 400)
    assert server.get("/berth/experts")[MAP] == placed[MAP]


def test_a_dense_model_is_told_that_it_has_no_experts(serve, models):
    server = serve(models("llama"), ranks=1)
    for path in "/berth/experts", "/berth/rebalance", START, STOP, DUMP:
        assert "dense" in refusal(server.request("POST", path), 400)
    assert "dense" in refusal(server.request("GET", "/berth/experts"), 400)
    assert len(server.get("/berth/ranks")["ranks"]) == 1


def test_a_record_has_what_was_routed_between_start_and_stop(serve, model_a, tmp_path):
    folder = tmp_path / "not" / "yet"
    server = serve(model_a, environment={RECORDS: str(folder)})
    server.post(START)
    early = routed_load(server, PROMPTS[0])
    assert server.get(START) == "Start recording the expert distribution.\n"
    recorded = routed_load(server, SKEWED)
    assert server.get(STOP) == "Stop recording the expert distribution.\n"
    late = routed_load(server, PROMPTS[1])
    server.post(STOP)
    path = dumped(server)
    assert (path.parent, load_in(path)) == (folder, recorded.tolist())
    assert server.get("/berth/experts")["logical_count"] == (early + recorded + late).tolist()

    server.post(START)
    unstopped = routed_load(server, PROMPTS[2])
    assert load_in(dumped(server)) == unstopped.tolist()
    routed_load(server, PROMPTS[3])
    assert not np.any(load_in(dumped(server)))
    assert len(list(folder.iterdir())) == 3

    command = [COMMAND, "plan", path, "--ranks=2", "--redundant=1"]
    planned = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    started = serve(model_a, "--init-expert-location", path, ranks=2)
    assert started.get("/berth/experts")[MAP] == planned[MAP]


def test_other_users_can_t_read_a_dump_in_the_default_folder(serve, model_a, tmp_path):
    before = os.umask(0o022)
    try:
        servers = [serve(model_a, environment={RECORDS: folder}) for folder in ("", str(tmp_path))]
    finally:
        os.umask(before)
    default, chosen = map(dumped, servers)
    modes = [path.stat().st_mode & 0o777 for path in (default, chosen)]
    default.unlink()
    assert (default.parent, modes) == (Path("/tmp"), [0o600, 0o644])


def test_a_dump_that_fails_keeps_the_record(serve, model_a, tmp_path):
    (folder := tmp_path / "records").write_text("a file in the way")
    server = serve(model_a, environment={RECORDS: str(folder)})
    server.post(START)
    load = routed_load(server, SKEWED)
    assert str(folder) in refusal(server.request("POST", DUMP), 500)
    folder.unlink()
    assert load_in(dumped(server)) == load.tolist()


def test_the_history_is_kept_unasked_and_read_in_parts(serve, model_a):
    server = serve(model_a)
    server.post("/generate", generation(tokens=5))
    server.post("/sleep")
    first = server.get("/berth/history")
    rest = eventually(lambda: server.get(f"/berth/history?from={first['next']}")["moments"])
    assert (first["moments"][0]["state"], first["moments"][0]["steps"]) == ("serving", 0)
    assert (rest[0]["state"], rest[0]["sampled_tokens"]) == ("asleep", 5)
    assert rest[0]["uptime_ms"] >= first["moments"][-1]["uptime_ms"] + 999
    assert server.get(f"/berth/history?from={2**63}")["moments"] == []
    assert "whole number" in refusal(server.request("GET", "/berth/history?from=-1"), 400)
