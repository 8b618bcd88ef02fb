"""The README's and the manual's examples, run as they are printed, on a tiny model."""

import ast
import asyncio
import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess

import berth
import datasets
import pytest
import transformers
from support.checkpoints import edit_json
from support.mpi import LOCAL, needs_mpi
from support.native import COMMAND, ROOT
from support.server import Server
from support.trainers import trainable

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HUB_IDS = (
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "Qwen/Qwen3-30B-A3B",
    "Qwen/Qwen3-30B-A3B-FP8",
    "Qwen/Qwen3.5-35B-A3B",
    "OWNER/NAME",
)

# What an example holds that keeps it from running here, and why.
NOT_RUN = {
    "--device cuda": "needs a GPU",
    "--device rocm": "needs a GPU",
    "make gpu-check": "needs a GPU",
    "compare_gpu.py": "takes many minutes; test_trained.py",
    "bench_kernels": "needs a GPU; test_bench_gpu.py",
    "bench/gpu_kernels.py": "takes 3 GB; test_bench_gpu.py",
    "--peer": "needs another engine",
    "--host 10.0.0.1": "test_hosts.py",
    "cmake --install": "test_install.py",
    "pip install": "installs packages; test_install.py and test_trl.py",
    "verl.trainer": "needs verl",
    "bench/make_shape.py": "takes 5 GB; test_benchmarks.py",
    "bench/plan.py": "test_benchmarks.py",
    "bench/structured.py": "needs a folder of schemas; test_benchmarks.py",
    "bench/rollout.py": "needs vLLM; test_benchmarks.py",
    "bench/rl.py": "takes minutes; test_trl.py has its measures",
    "pytest": "runs these tests",
}

# A server that is started in the foreground is stopped once it listens. `make` has been run.
BERTH = """#!/bin/bash
[ "$1" = serve ] || exec {command} "$@"
set -- "$@" --max-total-tokens 4096
[[ "$*" = *--port* ]] || set -- "$@" --port {port}
[ -z "$LEAVE_SERVING" ] && [ "${{OMPI_COMM_WORLD_RANK:-0}}" = 0 ] || exec {command} "$@"
exec {command} "$@" > >(sed -n '/^listening on/{{p;q}}' | grep . && kill $$)
"""
SHELL = """set -euo pipefail
make() { :; }
curl() { command curl --fail-with-body "$@"; }
"""

ONE_SHORT_STEP = {"use_cpu": True, "bf16": False, "max_steps": 1, "max_completion_length": 4}

pytestmark = pytest.mark.unsanitized


def examples(language):
    for page in PAGES:
        for found in re.finditer(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S):
            line = found.string.count("\n", 0, found.start()) + 1
            if not any(words in found[1] for words in NOT_RUN):
                marks = [needs_mpi] if "mpirun" in found[1] else []
                yield pytest.param(found[1], id=f"{page.name}:{line}", marks=marks)


@pytest.fixture
def free_port():
    """While it is bound the kernel gives it to nobody, but a server that names it may listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def cache(hub, name, model):
    repository, commit = hub / f"models--{name.replace('/', '--')}", "0" * 40
    shutil.copytree(model, repository / "snapshots" / commit)
    for reference in "main", "refs/pr/1":
        (repository / "refs" / reference).parent.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / reference).write_text(commit)


@pytest.fixture(scope="module")
def model(models, tmp_path_factory):
    """Of widths that transformers' grouped matmuls accept."""
    source = models(dtype="bfloat16", hidden_size=64, moe_intermediate_size=32)
    folder = trainable(source, tmp_path_factory.mktemp("manual") / "model")
    edit_json(folder / "config.json", max_position_embeddings=1024)
    return folder


@pytest.fixture
def shell(model, tmp_path, free_port):
    """Runs a script in a folder that looks like a built checkout, with the Hub's models cached."""
    for name in HUB_IDS:
        cache(tmp_path / "hub", name, model)
    for name in "model", "MODEL", "FOLDER", "checkpoints/step_1", "checkpoints/step_2":
        shutil.copytree(model, tmp_path / name)
    (tmp_path / "build").mkdir()
    environment = os.environ | LOCAL | {"MODEL": "model", "HF_HUB_OFFLINE": "1"}
    environment["PATH"] = f"{tmp_path / 'build'}:{os.environ['PATH']}"
    environment["HF_HUB_CACHE"] = str(tmp_path / "hub")

    def run(script, port=None):
        port = port or (free_port if ":8000" in script else 0)
        (tmp_path / "build/berth").write_text(BERTH.format(command=COMMAND, port=port))
        (tmp_path / "build/berth").chmod(0o755)
        script = script.replace(":8000", f":{port}").replace(
            "/checkpoints", f"{tmp_path}/checkpoints"
        )
        script = script.replace(" --host 0.0.0.0", "")  # a test stays on loopback
        script = re.sub(r"^(.* &)$", r"LEAVE_SERVING=1 \1", script, flags=re.M)
        with (tmp_path / "printed").open("w+", errors="replace") as printed:
            process = subprocess.Popen(
                ["bash", "-c", SHELL + script],
                cwd=tmp_path,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=printed,
                start_new_session=True,
            )
            try:
                status = process.wait(120)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
            printed.seek(0)
            text = printed.read()
        assert status == 0, text
        return text

    return run


def test_no_example_is_passed_over_for_its_language():
    fences = {name for page in PAGES for name in re.findall(r"^```(.+)", page.read_text(), re.M)}
    assert fences == {"sh", "console", "python", "yaml"}


@pytest.mark.parametrize("script", list(examples("sh")))
def test_commands_succeed(shell, script, model):
    if "$URL" not in script:
        shell(script)
        return
    with Server(model) as server:
        shell(f"URL={server.url}\n{script}", server.port)
        assert server.status()["state"] == "serving"
        assert server.status()["weight_version"] in ("1", "2")


@pytest.mark.parametrize("session", list(examples("console")))
def test_sessions_print_what_is_shown(shell, session):
    lines = session.splitlines()
    printed = shell("\n".join(line[2:] for line in lines if line.startswith("$ ")))
    assert printed.splitlines() == [line for line in lines if not line.startswith("$ ")]


def taken_for_granted(code, model):
    """The names that a Python example uses and does not define."""
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    weights, prompts = list(network.state_dict().items()), ["Hello", "Hi"]
    return {name: getattr(berth, name) for name in ("LLM", "AsyncLLM", "RemoteLLM")} | {
        "model": network if "model.state_dict" in code else str(model),
        "llm": None if "LLM(" in code else berth.LLM(model),
        "ids": [40, 71, 9],
        "prompt": prompts[0],
        "prompts": prompts,
        "params": berth.SamplingParams(),
        "key": None,
        "weights": weights,
        "buckets": [weights[::2], weights[1::2]],
        "dataset": datasets.Dataset.from_dict({"prompt": prompts}),
        "reward": lambda completions, **_: [float(len(text)) for text in completions],
    }


@pytest.mark.parametrize("code", list(examples("python")))
def test_python_runs(code, model, shared_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = code.replace("path/or/hub-id", str(model))
    code = code.replace("http://127.0.0.1:8000", shared_server.url)
    code = code.replace('GRPOConfig("output",', f'GRPOConfig("output", **{ONE_SHORT_STEP},')
    compiled = compile(code, "the manual", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if coroutine := eval(compiled, taken_for_granted(code, model)):
        asyncio.run(coroutine)
