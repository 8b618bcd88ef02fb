"""Several ranks without mpirun, as the commands and the package start them."""

import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from berth import LLM, SamplingParams
from support.command import ENVIRONMENT, all_held, berth, verdicts
from support.models import EXPERTS
from support.mpi_jobs import MAP
from support.native import SANITIZED
from support.rollouts import answers
from support.traffic import PROMPTS


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ("--tensor-parallel-size 2", 2),
        ("-tp 2 -dp 3 -pp 1 -ep", 6),
        ("--tensor_parallel_size=2 --data-parallel-size 2 --enable-expert-parallel", 4),
        ("--tp 3 --dp 2 --nnodes 1", 6),
        ("--dp-size 3", 3),
        ("--tp-size 4 --dp-size 2 --ep-size 4 --enable-dp-attention", 4),
        ("--tp 4 --attn-dp-size 2 --ep 4 --dp 2", 8),
        ("--tp 2 --ranks 2", 2),
    ],
)
def test_ranks_are_counted_as_vllm_and_sglang_count_gpus(model_a, line, ranks):
    assert json.loads(berth("inspect", model_a, "--json", *line.split()).stdout)["ranks"] == ranks


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("--tp 0", 2, "from 1 to 1024"),
        ("-pp 2", 2, "splits experts and not layers"),
        ("--nnodes 2", 2, "mpirun"),
        ("--tp 64 --dp 32", 1, "is 2048, but can be at most 1024"),
        ("--tp 3 --dp 2 --enable-dp-attention", 1, "(2) must divide tensor_parallel_size (3)"),
        ("--tp 2 --ranks 3", 1, "has 3 ranks, but"),
    ],
)
def test_counts_that_cannot_be_met_are_refused(model_a, line, status, words):
    assert words in berth("inspect", model_a, *line.split(), expect=status).stderr


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "PMI_SIZE"])
def test_two_tasks_of_another_launcher_do_not_each_run_alone(model_a, monkeypatch, variable):
    question = "run", model_a, "-p", "hi", "--max-tokens=1"
    monkeypatch.setitem(ENVIRONMENT, variable, "2")
    for command in question, ("serve", model_a, "--port=0"):
        assert re.search(f"started 2 tasks.*unset {variable}", berth(*command, expect=1).stderr)
    berth("inspect", model_a)
    monkeypatch.setitem(ENVIRONMENT, variable, "1")
    monkeypatch.setitem(ENVIRONMENT, "SLURM_NTASKS", "2")  # which a batch script has too
    berth(*question)


def test_check_holds_on_three_ranks(model_a):
    drill = json.loads(berth("check", model_a, "--tp", 3, "--json").stdout)
    assert drill["ranks"] == drill["local_ranks"] == 3
    assert verdicts(drill) == all_held(same_bits_alone="held")
    figures = {entry["promise"]: entry["figures"] for entry in drill["promises"]}
    assert figures["expert_is_one_thing"]["bytes_between_ranks"] > 0
    assert SANITIZED or len(figures["one_copy"]["rank_peak_bytes"]) == 1


def test_bench_says_how_the_model_is_split_and_gives_one_ranks_bits(model_a):
    flags = "bench", model_a, "--prefill=40", "--decode=5", "--batches=3", "--repeats=1"
    alone, split = berth(*flags, "--json").stdout, berth(*flags, "--tp=2").stdout
    assert json.loads(alone)["logprobs_hash"] in split
    half = (EXPERTS + 1) // 2
    assert "2 ranks in one process with data-parallel attention" in split
    assert f"each with {half} of a layer's {2 * half} expert slots and all else" in split


def test_a_server_reports_its_ranks_and_answers_as_one_does(serve, model_a, shared_server):
    server = serve(model_a, "--tp=2", "--dp=2", ranks=1)
    assert server.get("/get_world_size") == {"world_size": 4}
    assert server.get("/get_world_size?include_dp=false") == {"world_size": 2}
    info = server.get("/server_info")
    assert (info["tp_size"], info["pp_size"], info["nnodes"]) == (4, 1, 1)
    placement = np.roll(server.get("/berth/experts")[MAP], 1, axis=1).tolist()
    server.post("/berth/experts", {MAP: placement})
    server.process.send_signal(signal.SIGSTOP)  # as by Ctrl-Z
    os.waitpid(server.process.pid, os.WUNTRACED)
    server.process.send_signal(signal.SIGCONT)
    assert answers(server) == answers(shared_server)
    assert any(each["block_bytes_sent"] for each in server.get("/berth/ranks")["ranks"])


def own_threads():
    return {int(each.name) for each in Path("/proc/self/task").iterdir()}


def test_the_package_runs_ranks_on_their_own_cores_and_leaves_no_thread(model_a):
    params = SamplingParams(n=3, max_tokens=6, seed=1, logprobs=0)
    prompts, mine = [{"prompt_token_ids": ids} for ids in PROMPTS], os.sched_getaffinity(0)

    def drawn(llm):
        outputs = llm.generate(prompts, params, use_tqdm=False)
        return [(x.token_ids, x.cumulative_logprob) for each in outputs for x in each.outputs]

    with LLM(model_a, max_total_tokens=1024) as llm:
        expected = drawn(llm)
    before = own_threads()
    with LLM(model_a, tensor_parallel_size=2, max_total_tokens=1024) as llm:
        assert (llm.status().ranks, drawn(llm)) == (2, expected)
        shares = {}
        for thread in own_threads() - before:
            name = Path(f"/proc/self/task/{thread}/comm").read_text().strip()
            shares.setdefault(frozenset(os.sched_getaffinity(thread)), set()).add(name)
        if len(mine) > 1:
            (second,) = (cores for cores, names in shares.items() if "berth-rank-1" in names)
            assert shares[second] == {"berth-rank-1"} and frozenset(mine - second) in shares
    assert os.sched_getaffinity(0) == mine
    names = [Path(f"/proc/self/task/{x}/comm").read_text() for x in own_threads() - before]
    assert not any(re.match("berth-rank", name) for name in names)
