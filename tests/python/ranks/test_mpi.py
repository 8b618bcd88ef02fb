"""`berth` under a real mpirun."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import write_json
from support.command import ENVIRONMENT, all_held, berth, verdicts
from support.models import EXPERTS, LAYERS
from support.mpi import Job, needs_mpi
from support.mpi_jobs import HASTY, MAP, doomed, mpirun
from support.native import BUILD, COMMAND, SANITIZED
from support.rollouts import (
    ROOMY,
    answers,
    begin_upload,
    bits_of,
    endless,
    finish_of,
    generation,
    safetensors,
)
from support.server import PATIENCE, Server, eventually
from support.traffic import PROMPTS, prompt_of

pytestmark = needs_mpi


def complaints(text):
    return re.findall(r"^berth: (.*)", text, re.MULTILINE)


def absence(timeout, seconds, manner, expect):
    errors = mpirun(3, timeout, seconds, manner, program=BUILD / "slow_rank", expect=expect)[1]
    return set(re.findall(r"rank (\d) on \S+ has been (.*)", errors))


@pytest.fixture(scope="module")
def absences():
    """One takes ten timeouts. So the first test begins them, and the last one looks at them."""
    with ThreadPoolExecutor(2) as threads:
        yield {
            "slow": threads.submit(absence, 4, 6, "computes", 0),
            "looping": threads.submit(absence, 2.5, 100, "computes", 1),
        }


@pytest.mark.slow
@pytest.mark.usefixtures("absences")
def test_a_rank_that_sleeps_is_not_waited_for():
    assert absence(1, 100, "sleeps", 1) == {("2", "silent for 1 s")}


# ---- Starting


def test_help_and_errors_are_printed_once(tmp_path):
    assert mpirun(3, "run", "--help") == (berth("run", "--help").stdout, "")
    assert len(complaints(mpirun(3, "run", "--fly", expect=2)[1])) == 1
    write_json(tmp_path / "config.json", {"model_type": "mamba"})
    (complaint,) = complaints(mpirun(3, "check", tmp_path, expect=1)[1])
    assert "mamba" in complaint


def test_ranks_in_a_flag_must_be_those_of_the_job(model_a):
    found = json.loads(mpirun(2, "inspect", model_a, "--tp=2", "--json")[0])
    assert (found["ranks"], found["local_ranks"]) == (2, 1)
    (complaint,) = complaints(mpirun(2, "check", model_a, "--tp=4", expect=1)[1])
    assert "the job has 2 ranks, but" in complaint


def test_a_build_without_mpi_runs_only_alone(tmp_path):
    program = shutil.copy(COMMAND, tmp_path)
    assert b"libmpi" not in Path(program).read_bytes()
    assert mpirun(1, "--version", program=program)[0].startswith("berth ")
    (complaint,) = complaints(mpirun(3, "--version", program=program, expect=1)[1])
    assert "mpirun started 3 ranks, but this build runs only one" in complaint


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core can't be wasted")
def test_a_binding_that_wastes_cores_is_pointed_out(model_a):
    question = "run", model_a, "-p", "hi", "--max-tokens", 1
    bound = ["--bind-to", "hwthread"]
    assert "bound the ranks on this host to 1 of" in mpirun(1, *question, flags=bound)[1]
    assert "bound" not in mpirun(1, *question, "--threads", 1, flags=bound)[1]


@pytest.mark.parametrize(
    "network",
    [
        ["--mca", "btl_vader_single_copy_mechanism", "none"],
        ["--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"],
    ],
)
def test_messages_of_every_size_arrive_whole(network):
    """The benchmark compares every byte."""
    output, _ = mpirun(2, 1, program=BUILD / "bench_exchange", flags=network)
    assert json.loads(output.splitlines()[-1])["bytes"] == 16 << 20


# ---- Commands


def test_run_answers_as_one_process_does(model_a):
    question = "run", model_a, "-p", "hi", "--max-tokens", 30, "--temperature", 1, "--seed", 1
    letters = re.compile(r"[!-~]")  # mpirun gives a rank a terminal, which gets no control bytes
    output, errors = mpirun(2, *question)
    assert letters.findall(output) == letters.findall(berth(*question).stdout) != []
    assert "bound" not in errors


def test_check_holds_on_three_ranks(model_a):
    drill = json.loads(mpirun(3, "check", model_a, "--json")[0])
    assert drill["ranks"] == 3 and verdicts(drill) == all_held(same_bits_alone="held")
    assert drill["threads"] == max(1, berth_threads(model_a) // 3)
    figures = {entry["promise"]: entry["figures"] for entry in drill["promises"]}
    assert figures["expert_is_one_thing"]["bytes_between_ranks"] > 0
    if not SANITIZED:
        memory, weights = figures["one_copy"], drill["weights_bytes"]
        assert memory["allowed_bytes"] == weights + weights // 50 + drill["kv_bytes"] + (128 << 20)
        assert len(memory["rank_peak_bytes"]) == 3
        assert max(memory["rank_peak_bytes"]) == memory["peak_bytes"]


def berth_threads(model):
    return json.loads(berth("inspect", model, "--json").stdout)["threads"]


def test_bench_gives_no_share_of_one_ranks_limits(model_a):
    sizes = "--prefill=40", "--decode=5", "--batches=1,5", "--repeats=1"
    output, _ = mpirun(2, "bench", model_a, *sizes, "--json")
    found = json.loads(output)
    assert all(run["tokens_per_second"] > 0 for run in [found["prefill"], *found["decode"]])
    assert found["reload"].keys() == {"seconds"} and "_of_peak" not in output


# ---- Serving


def shuffled(server, random):
    slots = len(server.get("/berth/experts")[MAP][0])
    spare = random.integers(0, EXPERTS, (LAYERS, slots - EXPERTS))
    every = np.tile(np.arange(EXPERTS), (LAYERS, 1))
    return {MAP: random.permuted(np.hstack([every, spare]), axis=1).tolist()}


@pytest.mark.parametrize("processes", [3, 1])
def test_a_walk_on_three_ranks_equals_one(serve, model_a, model_b, tensors_a, tensors_b, processes):
    random = np.random.default_rng(0)
    automatic = "--enable-eplb", "--eplb-config", '{"step_interval": 7, "window_size": 16}'
    spread, alone = serve(model_a, "--tp=3", *automatic, ranks=processes), serve(model_a, ranks=1)

    def on_both(path, body=None):
        for server in spread, alone:
            server.post(path, body)

    def update():
        on_both("/update_weights_from_disk", {"model_path": str(random.choice([model_a, model_b]))})

    def upload():
        source = [tensors_a, tensors_b][random.integers(2)]
        names = random.choice(sorted(source), 12, replace=False)
        on_both("/berth/weights?partial=true", safetensors({name: source[name] for name in names}))

    def move():
        spread.post("/berth/experts", shuffled(spread, random))

    def rebalance():
        spread.post("/berth/rebalance")

    def doze():
        spread.post("/sleep?level=1&mode=keep")
        move()
        spread.post("/wake_up")

    def sleep_deeply():
        spread.post("/sleep?level=2")
        move()
        spread.post("/wake_up")
        update()

    def read():
        path = f"/berth/weights/{random.choice([x for x in sorted(tensors_a) if 'experts' in x])}"
        assert spread.request("GET", path).body == alone.request("GET", path).body

    for _ in range(4):
        for change, disturbance in zip(
            random.permutation([update, upload, sleep_deeply, upload]),
            random.permutation([move, rebalance, doze, read]),
            strict=True,
        ):
            change()
            bodies = [generation(prompt_of(n), 24) for n in random.integers(1, 60, 5)]
            calls = [spread.send("POST", "/generate", body) for body in bodies]
            disturbance()
            found = [bits_of(call.result()) for call in calls]
            assert found == [bits_of(alone.post("/generate", body)) for body in bodies]
    reports = spread.get("/berth/ranks")["ranks"]
    assert all(each["computed_tokens"] and each["block_bytes_sent"] for each in reports)


def test_ranks_start_from_a_plan_for_a_load(serve, model_a, shared_server, tmp_path):
    load = tmp_path / "load.json"
    write_json(load, {"logical_count": [[1, 1, 1, 100, 1, 1, 1]] * LAYERS})
    server = serve(model_a, "--init-expert-location", load, ranks=2)
    for row in server.get("/berth/experts")[MAP]:
        assert 3 in row[:4] and 3 in row[4:]
    assert not any(each["block_bytes_sent"] for each in server.get("/berth/ranks")["ranks"])
    assert answers(server) == answers(shared_server)


def test_idle_ranks_sleep(serve, model_a):
    def wakings(pid):
        status = Path(f"/proc/{pid}/status").read_text()
        return int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE)[1])

    follower = serve(model_a, ranks=2).pids()[1]
    start = wakings(follower)
    eventually(lambda: wakings(follower) > start + 100)  # one that spins or yields has none


# ---- Ending

AUDIT = BUILD / "tests" / "c" / "mpi_audit"


def test_every_heartbeat_is_received_before_mpi_ends():
    counts = re.findall(r"(\d+) sent, (\d+) received", mpirun(2, "leaves", program=AUDIT)[0])
    assert len(counts) == 2 and all(sent == received != "0" for sent, received in counts)


@pytest.mark.parametrize("transfer", ["small", "large", "receive"])
def test_a_failed_exchange_leaves_no_request_on_its_callers_memory(transfer):
    assert "it failed, and its memory is free" in mpirun(2, transfer, program=AUDIT, expect=1)[0]


STALLS = [(2, "busy"), (0, "busy"), (1, "asleep"), (0, "idle"), (2, "moving")]
TIMEOUT = 4  # which the ranks that are not stalled must keep to, on a busy machine too


@contextlib.contextmanager
def stalled_server(model, victim, state):
    flags = f"--rank-timeout={TIMEOUT}", *ROOMY
    with doomed(model, *flags, ranks=4, environment=HASTY) as (server, pids):
        call = endless(server) if state == "busy" else server.send("GET", "/health")
        if state == "asleep":
            server.post("/sleep?level=2")
        os.kill(pids[victim], signal.SIGSTOP)
        if state == "moving":  # rank 0 then waits for rank 1 too, which waits for its expert
            call.hang_up()
            call = server.send("POST", "/berth/experts", {MAP: [[0, 1, 4, 3, 2, 5, 6, 0]] * LAYERS})
        with contextlib.closing(call.connection):
            yield server, call


@contextlib.contextmanager
def stalled_chat(model):
    words = [COMMAND, "run", model, "--max-tokens=1", f"--rank-timeout={TIMEOUT}"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with Job(words, 2, ENVIRONMENT | HASTY, bufsize=0, **pipes) as job:
        try:
            job.stdin.write(b"hi\n")
            job.stdout.readline()
            os.kill(job.pids()[1], signal.SIGSTOP)
            yield job
        finally:
            job.kill()


@contextlib.contextmanager
def suspended_server(model):
    """Gives it with the time at which even a follower's longer timeout will have run out."""
    with Server(model, f"--rank-timeout={TIMEOUT}", ranks=2) as server:
        try:
            for pid in server.pids():
                os.kill(pid, signal.SIGSTOP)
            yield server, time.monotonic() + 1.6 * TIMEOUT
        finally:
            for pid in server.pids():
                os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def stalls(long_model):
    """All are begun together, so that their timeouts run at the same time."""
    with contextlib.ExitStack() as stack:
        jobs = {"suspended": stack.enter_context(suspended_server(long_model))}
        jobs |= {case: stack.enter_context(stalled_server(long_model, *case)) for case in STALLS}
        yield jobs | {"chat": stack.enter_context(stalled_chat(long_model))}


@pytest.mark.parametrize(("victim", "state"), STALLS)
@pytest.mark.slow
def test_a_stalled_rank_ends_the_job_and_is_named(stalls, victim, state):
    server, call = stalls[victim, state]
    assert server.process.wait(PATIENCE) != 0
    named = re.findall(r"rank (\d+) on \S+ has been silent", server.log())
    assert set(named) == {str(victim)}, server.log()
    if victim == 0:
        assert len(named) == 1
    elif state == "busy":
        assert call.response().status == 503


def test_a_stall_ends_a_chat_that_waits_for_its_user(stalls):
    assert stalls["chat"].wait(PATIENCE) != 0
    assert b"berth: rank 1 on " in stalls["chat"].stderr.read()


def test_a_job_that_was_suspended_goes_on(stalls):
    server, long_enough = stalls["suspended"]
    time.sleep(max(long_enough - time.monotonic(), 0))
    for pid in reversed(server.pids()):
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.02)
    assert answers(server)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_ends_the_job_and_is_named(model_a, victim):
    with doomed(model_a, "--rank-timeout=1000", ranks=3, environment=HASTY) as (server, pids):
        os.kill(pids[victim], signal.SIGKILL)
        assert server.process.wait(PATIENCE) != 0
        assert f"rank {victim} " in server.log()


@pytest.mark.parametrize("doing", ["generating", "uploading"])
def test_a_rank_killed_part_way_leaves_no_call_to_succeed(long_model, tensors_b, doing):
    flags = "--rank-timeout=1000", *ROOMY
    with doomed(long_model, *flags, ranks=3, environment=HASTY) as (server, pids):
        content = safetensors(tensors_b)
        half = len(content) // 2
        call = endless(server) if doing == "generating" else begin_upload(server, content, half)
        os.kill(pids[2], signal.SIGKILL)
        with contextlib.suppress(ConnectionError), contextlib.closing(call.connection):
            if doing == "uploading":
                call.connection.send(content[half:])
            response = call.response()
            assert response.status == 503 or finish_of(response.json()) == "abort"
        assert server.process.wait(PATIENCE) != 0
        assert "rank 2 " in server.log()


def test_sigusr1_to_mpirun_drains_the_server(long_model):
    with doomed(long_model, "--shutdown-timeout", PATIENCE, ranks=2) as (server, _):
        server.post("/pause?mode=keep")
        call = server.send("POST", "/generate", generation(PROMPTS[1], 500))
        eventually(lambda: server.status()["waiting"])
        server.post("/resume")
        os.kill(server.process.pid, signal.SIGUSR1)
        assert len(bits_of(call.result())) == 500
        assert server.process.wait(PATIENCE) == 0


def test_sigterm_to_mpirun_leaves_no_rank_behind(model_a):
    with doomed(model_a, ranks=2) as (server, _):
        os.kill(server.process.pid, signal.SIGTERM)
        server.process.wait(PATIENCE)
        assert complaints(server.log()) == server.log().replace("berth: ", "").splitlines()
        assert "a second signal aborts" in server.log().splitlines()[-1]


@pytest.mark.slow
def test_a_rank_that_computes_is_waited_for_but_not_for_ever(absences):
    assert absences["slow"].result() == set()
    assert absences["looping"].result() == {("2", "computing without a word for 25 s")}
