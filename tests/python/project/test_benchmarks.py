"""The manual's benchmarks run to their end on a tiny shape. Only what is not a speed is judged."""

import json
import os
import subprocess
import sys

import pytest
from support.checkpoints import write_json
from support.command import berth_json
from support.mpi import LOCAL, needs_mpi
from support.native import BUILD, COMMAND, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.unsanitized]

SMALL = json.loads((ROOT / "bench/shapes/small-qwen3-moe/config.json").read_text())
TINY = SMALL | {"vocab_size": 512, "hidden_size": 64, "moe_intermediate_size": 32}
TINY |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}


def printed(*command):
    """A missed target is exit status 1, and so is an exception."""
    words = [str(word) for word in command]
    done = subprocess.run(words, env=os.environ | LOCAL, capture_output=True, text=True)
    assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
    return done.stdout


def script(name, *arguments):
    return printed(sys.executable, ROOT / "bench" / name, *arguments)


def measurements(name, *arguments):
    return [
        json.loads(line) for line in script(name, f"--berth={COMMAND}", *arguments).splitlines()
    ]


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    script("make_shape.py", folder / "shape", "--config", write_json(folder / "tiny.json", TINY))
    return folder / "shape"


def test_the_engine_takes_the_shape(shape):
    found = berth_json("bench", shape, "--only=decode", "--batches=8", "--decode=4", "--repeats=1")
    assert found["weights_bytes"] >= 0.99 * sum(
        file.stat().st_size for file in shape.glob("*.safetensors")
    )


def test_the_servers_benchmark(shape):
    sizes = "--cycles=12", "--streams=20", "--batch=4", "--decode=8", "--repeats=1"
    found = {row["measurement"]: row for row in measurements("server.py", shape, *sizes)}
    assert set(found) == {"cycles", "streams", "throughput", "upload"}
    assert found["streams"]["complete"] == 20 and found["upload"]["same_checksum"]


@needs_mpi
def test_the_ranks_benchmark(shape):
    gain, *memory = measurements("ranks.py", shape, "--only=gain,memory", "--repeats=1")
    assert gain["balancedness_before"] < gain["balancedness_after"] and gain["slots_moved"] > 0
    assert [(row["ranks"], row["held"]) for row in memory] == [(2, True), (4, True)]


@needs_mpi
def test_the_transports_benchmark():
    lines = printed("mpirun", "-n", 2, "--oversubscribe", BUILD / "bench_exchange").splitlines()
    rows = [json.loads(line) for line in lines]
    assert (rows[0]["bytes"], rows[-1]["bytes"]) == (8, 2**24)


def test_the_growth_benchmark():
    found = measurements("growth.py", "--only=text,chat,queue")
    assert [row["sizes"][1] / row["sizes"][0] for row in found] == [10] * 3


def test_the_planners_benchmark(public_data):
    lines = script("plan.py", public_data / "eplb-cases.json", "--seeds", 1, 4).splitlines()
    verdicts = [line for line in lines if " at most " in line or " at least " in line]
    assert [line.split()[-1] for line in verdicts if ", ms" not in line] == ["met"] * 8


def test_the_drafts_benchmark(chat_model):
    sizes = "--only=groups", "--batches=1,16", "--tokens=8", "--repeats=2", "--threads=1"
    rows = map(json.loads, script("drafts.py", chat_model, *sizes).splitlines())
    assert [(row["batch"], len(row["ratios"])) for row in rows] == [(1, 2), (16, 2)]


def test_the_attention_benchmark():
    found = json.loads(printed(BUILD / "bench_attention", 3, 300))
    assert min(found["peak_gflops"], found["shared"], found["apart"]) > 0


def test_the_rollout_benchmark(shape, tmp_path, monkeypatch):
    """The package follows vLLM's API, so under that name it stands in for the peer."""
    (tmp_path / "vllm.py").write_text("from berth import LLM, SamplingParams\nprint('a log line')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT / 'python'}:{ROOT / 'tests/python'}")
    sizes = "--prompts=2", "--prompt-tokens=8", "--samples=3", "--tokens=4", "--rounds=2"
    lines = script("rollout.py", shape, *sizes, "--vllm", sys.executable).splitlines()
    ours, theirs, compared = map(json.loads, lines)
    assert (ours["engine"], theirs["engine"]) == ("berth", "vllm")
    assert len(ours["sleep_and_reload_seconds"]) == len(compared["ratios"]["step"]) == 2


def test_the_structured_output_benchmark(chat_model, tmp_path):
    write_json(tmp_path / "choice.json", {"enum": ["yes", "no"]})
    write_json(tmp_path / "refused.json", {"type": "array", "uniqueItems": True})
    found = json.loads(script("structured.py", "valid", chat_model, tmp_path, "--threads=1"))
    assert (found["accepted"], found["answers that ended"], found["invalid"]) == (1, 2, 0)
    assert found["refusals"] == {"uniqueItems": 1}


def test_the_flood():
    (found,) = measurements("flood.py", "--clients=2", "--shrink=16", "--seconds=30")
    assert found["alive"] and found["peak_bytes"] <= found["cap_bytes"]
    assert found["still_held_bytes"] == 0 and not found["failed_probes"]
    assert found["statuses"]["unread"]["429"] > 0
    assert set(found["statuses"]["template"]) <= {"400", "429"}
